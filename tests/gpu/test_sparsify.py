"""Pruning a matrix on a GPU."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import psfit
from psfit.comm.base import Communicator
from psfit.kernels.cuda.gpu import open_gpu
from psfit.kernels.host import HOST
from psfit.problems.patterns import Pattern
from psfit.solvers.many_targets import ManyTargets
from tests.layers import BUDGETS, SCORES, assert_budget, error, largest, layer

W, X = layer(32, 5)
GRAM = X.T @ X


@pytest.mark.parametrize("kind", SCORES)
def test_the_largest_in_runs(gpu, kind):
    for m, runs in ((1, 3), (4, 131), (16, 17), (17, 3), (2101, 2), (40, 0)):
        scores = SCORES[kind](m * runs)
        for n in {0, 1, m // 2, m}:
            found = gpu.kernels.largest_in_runs(gpu.put(scores), n, m)
            assert_array_equal(gpu.get(found), largest(scores, n, m))


@pytest.mark.parametrize("kind", SCORES)
@pytest.mark.parametrize("sparsity", [0.0, 0.1, 0.7, 0.99995])
def test_one_threshold_for_all(gpu, kind, sparsity):
    scores, pattern = SCORES[kind](21 * 1001).reshape(21, -1), Pattern.of(sparsity, "unstructured")
    for device in (gpu, HOST):
        found = pattern.largest(device.put(scores), 21, Communicator().subgroup())
        assert_array_equal(
            device.get(found), largest(scores, pattern.kept(scores.size), scores.size)
        )


@pytest.mark.parametrize("budget", BUDGETS[:4], ids=lambda budget: budget["pattern"])
def test_it_equals_the_host(gpu, budget):
    V = psfit.sparsify(gpu.put(W), gpu.put(GRAM), **budget)
    assert not isinstance(V, np.ndarray)
    assert_budget(V := gpu.get(V), **budget)
    expected = error(psfit.sparsify(W, GRAM, **budget), W, GRAM)
    assert_allclose(error(V, W, GRAM), expected, rtol=0.02)


@pytest.mark.parametrize("budget", BUDGETS[:4], ids=lambda budget: budget["pattern"])
def test_solving_never_waits_or_transfers(machine, budget):
    weights, gram = map(open_gpu().put, (W.T, GRAM))
    machine.downloads.clear()
    machine.uploads.clear()
    waits = machine.waits
    ManyTargets(gram, 0.01, "low").solve(weights, Pattern.of(**budget), Communicator().subgroup())
    assert (machine.waits, machine.downloads, machine.uploads) == (waits, [], [])


def test_bad_input(gpu):
    with pytest.raises(ValueError, match="semi-definite"):
        psfit.sparsify(gpu.put(W), 3 * np.ones((32, 32)) - 2 * np.eye(32), 0.5)
    with pytest.raises(ValueError, match="but W is on cpu"):
        psfit.sparsify(W, gpu.put(GRAM), 0.5)


def test_two_ranks(gpu):
    def agent(comm):
        rows = X[comm.rank :: 2]
        return psfit.sparsify(gpu.put(W), rows.T @ rows, 0.7, effort="low", comm=comm)

    expected = error(psfit.sparsify(W, GRAM, 0.7, effort="low"), W, GRAM)
    for V in map(gpu.get, psfit.run_agents(2, agent)):
        assert_budget(V, 0.7)
        assert_allclose(error(V, W, GRAM), expected, rtol=0.02)
