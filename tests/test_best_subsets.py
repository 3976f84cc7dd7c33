"""The runners-up equal enumeration, and their bounds hold."""

import json
import pickle
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy.optimize import nnls
from sklearn.exceptions import ConvergenceWarning

import psfit
from psfit import SparseRegressor, best_subsets
from psfit.solvers import BiCADMM, BranchAndBound
from tests.truth import assert_same_model, estimator, problem, ranked


def supports(best):
    return [tuple(model.get_support(indices=True)) for model in best]


def objectives(best):
    return [model.result_.objective for model in best]


@pytest.mark.parametrize("solver", ["auto", "exact"])
@pytest.mark.parametrize("grouped", [False, True])
def test_it_equals_enumeration(loss, solver, grouped):
    X, y = problem(loss, p=9)
    groups, include = ([0, 1, 2, 1, 3, 4, 4, 5, 6], [2]) if grouped else (None, [])
    model = estimator(loss, 3, l2=0.05, solver=solver, feature_groups=groups, include=include)
    best, truth = best_subsets(model, X, y, 7), ranked(X, y, 3, loss, 0.05, groups, include)[:7]
    assert supports(best) == [support for _, support in truth]
    assert_allclose(objectives(best), [objective for objective, _ in truth])
    assert_same_model(best[0], model.fit(X, y), 1e-6)
    if solver == "exact" or loss == "squared":
        assert {each.result_.status for each in best} == {"optimal"}


@pytest.mark.parametrize(("k", "count"), [(0, 1), (2, 10), (4, 5), (5, 1), (9, 1)])
def test_there_are_only_so_many(k, count):
    best = best_subsets(SparseRegressor(k), *problem("squared", p=5, k=2), n_best=30)
    assert len(set(supports(best))) == len(best) == count


@pytest.mark.parametrize("seed", range(3))
def test_a_model_that_bounds_make_of_several_subsets_is_listed_once(seed):
    X, y = problem("squared", p=7, seed=seed)
    A, b, truth = X - X.mean(axis=0), y - y.mean(), {}
    for subset in map(np.array, combinations(range(7), 3)):
        coef, length = nnls(A[:, subset], b)
        truth[tuple(subset[coef > 0])] = length**2 / 240
    assert len(truth) < 35
    best = best_subsets(SparseRegressor(3, bounds=(0, None), solver="exact"), X, y, 40)
    assert supports(best) == sorted(truth, key=truth.get)
    assert {each.result_.status for each in best} == {"optimal"}


@pytest.mark.parametrize(
    "solver",
    [BranchAndBound(node_limit=1, local_search=False), BiCADMM(swaps=False, perturb=False)],
    ids=["one node", "no swaps"],
)
def test_a_bound_holds_for_all_that_is_not_listed_before(solver):
    X, y = problem("logistic", n=40, p=9, correlation=0.9)
    truth = ranked(X, y, 3, "logistic", 0.02)
    best = best_subsets(estimator("logistic", 3, l2=0.02, solver=solver), X, y, 5)
    assert objectives(best) == sorted(objectives(best))
    assert best[-1].result_.status != "optimal"
    for place, model in enumerate(best):
        least = next(value for value, own in truth if own not in supports(best)[:place])
        assert (model.result_.lower_bound or 0) <= least * (1 + 1e-9)


def test_ranks_agree_with_one_process(loss):
    X, y = problem(loss, p=8)

    def agent(comm):
        own = [slice(0, 50), slice(0), slice(50, None)][comm.rank]
        model = estimator(loss, 2, comm=comm)
        with pytest.raises(ValueError, match="n_best must be the same"):
            best_subsets(model, X[own], y[own], 2 + comm.rank)
        return best_subsets(model, X[own], y[own], 3)

    alone = best_subsets(estimator(loss, 2), X, y, 3)
    for best in psfit.run_agents(3, agent):
        assert supports(best) == supports(alone)
        assert_allclose(objectives(best), objectives(alone))


@pytest.mark.parametrize("levels", [3, 140])
def test_a_text_column_is_one_feature(levels):
    X, y = problem("squared", n=300, p=3, k=2)
    codes = np.arange(300) % levels
    X, y = pd.DataFrame(X).add_prefix("x").assign(site=codes.astype(str)), y + codes % 3
    best = best_subsets(SparseRegressor(2, l2=0.01), X, y)
    plain = SparseRegressor(2, l2=0.01)
    pairs = [plain.fit(X[list(pair)], y).result_.objective for pair in combinations(X, 2)]
    assert_allclose(objectives(best), sorted(pairs), rtol=1e-6)


def test_limits_and_checkpoints(tmp_path):
    X, y = problem("squared")
    with pytest.warns(ConvergenceWarning, match="time limit ended the search, with 1 of 4"):
        best_subsets(SparseRegressor(3, time_limit=1e-9), X, y, 4)
    model = SparseRegressor(3, checkpoint=tmp_path / "run.ckpt")
    best_subsets(model, X, y, 2)
    assert supports(best_subsets(model, X, y, 4)) == [
        support for _, support in ranked(X, y, 3, "squared", 0.0)[:4]
    ]
    with pytest.raises(ValueError, match="n_best must be an integer of at least 1"):
        best_subsets(model, X, y, 0)


@pytest.fixture
def twins():
    """b and c are alike, and a is needed."""
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 4)), columns=list("abcd"))
    return X.assign(c=X.b + 0.01 * X.c), 2 * X.a + X.b + 0.1 * np.cos(np.arange(60))


def test_the_table_and_the_plot_show_what_is_shared(twins):
    best = pickle.loads(pickle.dumps(best_subsets(SparseRegressor(2), *twins, n_best=3)))
    assert best.summary().facts == {"in all": "a"}
    assert [row[-1] for row in best.summary().rows] == ["b", "c", "d"]
    assert repr(best) == repr(best.summary())
    assert "The 3 best subsets with k = 2" in repr(best)
    assert "The best subset with k = 2" in repr(best_subsets(SparseRegressor(2), *twins, n_best=1))
    assert best[1].score(*twins) > 0.99
    ax = psfit.plots.plot_best_subsets(best[:2], ax=Figure().subplots())
    assert [label.get_text() for label in ax.get_yticklabels()] == ["a (2)", "b (1)", "c (1)"]
    assert ax.collections[0].get_offsets().tolist() == [[1, 0], [1, 1], [2, 0], [2, 2]]
    with pytest.raises(TypeError, match="result of best_subsets"):
        psfit.plots.plot_best_subsets(best[0])


def test_the_command(twins, tmp_path, command):
    twins[0].assign(y=twins[1], e=list("pqr") * 20).to_csv(data := tmp_path / "a.csv", index=False)
    fit = "fit", data, "--target", "y", "--n-best"
    assert "in all     a" in command(*fit, 2, "-k", 2, "--plot", tmp_path).out
    assert (tmp_path / "best_subsets.png").stat().st_size > 5000
    printed = json.loads(command(*fit, 2, "--max-k", 2, "--json").out)
    assert [each["features"] for each in printed["best_subsets"]] == [["a", "b"], ["a", "c"]]
    assert printed["features"] == ["a", "b"]
    assert "--n-best must be" in command(*fit, 0, status=2).err
