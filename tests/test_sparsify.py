"""Pruning one matrix, against enumeration, exact refits and greedy removal."""

from itertools import combinations

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import psfit
from benchmarks import pruning_peers
from psfit import sparsify
from psfit.kernels import compiled, reference
from tests.layers import BUDGETS, SCORES, assert_budget, error, largest, layer, refitted

W, X = layer(32, 21)
GRAM = X.T @ X
budgets = pytest.mark.parametrize("budget", BUDGETS, ids=lambda budget: budget["pattern"])


@budgets
@pytest.mark.parametrize("effort", ["low", "normal", "high"])
def test_the_budget_is_met_and_the_weights_are_near_an_exact_refit(budget, effort):
    V = sparsify(W, GRAM, **budget, effort=effort, damping=0)
    assert_budget(V, **budget)
    assert error(V, W, GRAM) < 1.03 * error(refitted(V != 0, W, GRAM), W, GRAM)


@budgets
def test_with_orthogonal_inputs_the_largest_contributions_stay(budget):
    lengths = np.geomspace(1e-3, 1e3, 32)[:, None]
    V = sparsify(W / lengths, np.diagflat(lengths**2), **budget)
    pattern, scores = budget["pattern"], W.T**2
    if pattern == "inputs":
        scores = np.broadcast_to(scores.sum(axis=0), scores.shape)
    run = {"unstructured": W.size, "2:4": 4, "1:8": 8}.get(pattern, 32)
    best = largest(scores, np.count_nonzero(V) * run // W.size, run).T * W / lengths
    gram = np.diagflat(lengths**2)
    assert error(V, W / lengths, gram) < 1.02 * error(best, W / lengths, gram)


@pytest.mark.parametrize("pattern", ["per_output", "2:4", "inputs"])
def test_it_comes_near_the_best_of_all_masks(pattern):
    W, X = layer(8, 40)
    gram, masks = X.T @ X, [np.isin(range(8), kept) for kept in combinations(range(8), 4)]
    masks = [mask for mask in masks if pattern != "2:4" or mask[:4].sum() == 2]
    misses = [refitted(np.tile(mask[:, None], 40), W, gram) - W for mask in masks]
    errors = np.array([(D * (gram @ D)).sum(axis=0) for D in misses])
    best = errors.sum(axis=1).min() if pattern == "inputs" else errors.min(axis=0).sum()
    found = error(sparsify(W, gram, 0.5, pattern=pattern, damping=0, effort="high"), W, gram)
    assert 1 - 1e-9 <= found / best < 1.15


def test_it_beats_greedy_removal_and_sparsegpt():
    W, X = layer(256, 12)
    gram = X.T @ X
    ours = error(sparsify(W, gram, 0.75, pattern="per_output"), W, gram)
    assert ours <= error(pruning_peers.greedy(W.T, gram, 64).T, W, gram)
    (theirs,) = pruning_peers.sparsegpt([W.T], gram, 0.5, (2, 4))
    assert error(sparsify(W, gram, pattern="2:4", effort="low"), W, gram) < error(theirs.T, W, gram)


def test_the_benchmarks_sparsegpt_is_exact_removal_from_left_to_right():
    W, X = layer(136, 3)
    gram = X.T @ X
    damped, expected = gram + 0.01 * gram.diagonal().mean() * np.eye(136), W.copy()
    inverses = [np.linalg.inv(damped[j:, j:]) for j in range(136)]
    pivots = np.array([inverse[0, 0] for inverse in inverses])
    for w in expected.T:
        for first in range(0, 136, 4):
            for j in first + np.sort(np.argsort((w**2 / pivots)[first : first + 4])[:2]):
                w[j:] -= w[j] * inverses[j][0] / pivots[j]
    assert_allclose(pruning_peers.sparsegpt([W.T], gram, 0.5, (2, 4))[0].T, expected, atol=1e-3)


@pytest.mark.parametrize("unit", [2.0**-200, 2.0**200])
def test_units_do_not_matter(unit):
    V, lengths = sparsify(W, GRAM, 0.7), 2.0 ** np.arange(-16, 16)[:, None]
    assert_array_equal(sparsify(W * unit, GRAM * unit, 0.7), V * unit)
    assert_allclose(sparsify(W / lengths, GRAM * lengths * lengths.T, 0.7) * lengths, V, atol=1e-5)


def test_shapes_and_types_are_kept_and_the_arguments_left_alone():
    for dtype in (np.float16, np.float32, np.float64):
        weights, gram = np.asfortranarray(W, dtype), GRAM.copy()
        weights.flags.writeable = gram.flags.writeable = False
        assert sparsify(weights, gram, 0.5).dtype == dtype
    assert np.count_nonzero(sparsify(W[:, 0].tolist(), GRAM, 0.75)) == 8
    assert sparsify(W[:, :0], GRAM, 0.5).shape == (32, 0)
    assert_array_equal(sparsify(W, GRAM, 0), W)
    for pattern in ("unstructured", "per_output", "inputs"):
        assert not sparsify(W, GRAM, 0.9999, pattern=pattern).any()
    assert not sparsify(0 * W, GRAM, 0.5).any()


@budgets
def test_few_rows_copies_ties_and_no_data_at_all(budget):
    for rows in (X[:3], X[:, np.arange(32) // 2]):
        V = sparsify(W, gram := rows.T @ rows, **budget)
        assert_budget(V, **budget)
        assert error(V, W, gram) < error(W * (V != 0), W, gram)
    assert_budget(sparsify(np.ones_like(W), np.eye(32), **budget), **budget)
    assert_budget(sparsify(W, 0 * GRAM, **budget), **budget)


@pytest.mark.parametrize("pattern", ["unstructured", "per_output", "inputs", "2:4"])
def test_dead_inputs_go_first(pattern):
    alive = np.arange(32)[:, None] % 2
    V = sparsify(W * (100 - 99 * alive), GRAM * alive * alive.T, 0.5, pattern=pattern)
    assert_allclose(V, W * alive, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"sparsity": None}, "give a sparsity"),
        ({"sparsity": 70}, "from 0 to below 1"),
        ({"sparsity": np.nan}, "from 0 to below 1"),
        ({"pattern": "rows"}, "'per_output'"),
        ({"pattern": "5:4"}, "N <= M"),
        ({"pattern": "1:4"}, "Give only one"),
        ({"pattern": "3:6"}, "multiple of 6 inputs, but W has 32"),
        ({"effort": "most"}, "effort"),
        ({"damping": -1}, "damping"),
        ({"W": W.T}, "Transpose it"),
        ({"W": [[1, 2], [3]]}, "W must be a NumPy or CuPy array"),
        ({"gram": GRAM[:9]}, "Give X.T @ X"),
        ({"W": W[..., None]}, "inputs by outputs"),
        ({"W": W * np.nan}, "W contains NaN"),
        ({"W": W * 1j}, "real numbers"),
        ({"W": np.full((32, 2), 6e4, np.float16), "gram": np.ones((32, 32))}, "overflow"),
        ({"gram": GRAM + np.inf}, "gram contains NaN"),
        ({"gram": np.triu(GRAM)}, "not symmetric"),
        ({"gram": 3 * np.ones((32, 32)) - 2 * np.eye(32)}, "semi-definite"),
    ],
)
def test_bad_input(changes, cause):
    with pytest.raises(ValueError, match=cause):
        sparsify(**{"W": W, "gram": GRAM, "sparsity": 0.5} | changes)


@budgets
@pytest.mark.parametrize("weights", [W, W[:, :2]], ids=["uneven", "a rank without outputs"])
def test_ranks_agree_with_one_process(budget, weights):
    def agent(comm):
        rows = X[[slice(50), slice(0), slice(50, None)][comm.rank]]
        tied = sparsify(np.ones_like(weights), np.eye(32), **budget, comm=comm, effort="low")
        return sparsify(weights, rows.T @ rows, **budget, comm=comm, effort="low"), tied

    for V, tied in psfit.run_agents(3, agent):
        assert_allclose(V, sparsify(weights, GRAM, **budget, effort="low"), atol=1e-4)
        assert_budget(tied, **budget)


def test_one_ranks_mistake_is_every_ranks_error():
    def agent(comm):
        with pytest.raises(ValueError, match="rank 1: gram contains NaN"):
            sparsify(W, GRAM * [1, np.nan][comm.rank], 0.5, comm=comm)
        with pytest.raises(ValueError, match="must be the same on every rank"):
            sparsify(W + comm.rank, GRAM, 0.5, comm=comm)

    psfit.run_agents(2, agent)


@pytest.mark.parametrize("module", [reference, compiled], ids=["numpy", "numba"])
@pytest.mark.parametrize("kind", SCORES)
def test_the_largest_in_runs(module, kind):
    for m in (1, 4, 16, 17, 300):
        scores = SCORES[kind](m * 263)
        for n in {0, 1, m // 2, m}:
            assert_array_equal(module.largest_in_runs(scores, n, m), largest(scores, n, m))


@budgets
def test_the_numpy_kernels_give_the_same(budget, request):
    V = sparsify(W, GRAM, **budget, effort="low")
    request.getfixturevalue("numpy_kernels")
    assert_allclose(sparsify(W, GRAM, **budget, effort="low"), V, atol=1e-4)
