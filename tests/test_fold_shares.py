"""A splitter's folds, which rank 0 makes and deals out."""

import pickle
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.model_selection import GroupShuffleSplit, KFold

import psfit
from tests.truth import problem


def validated(X, y, comm=None, cv=None, groups=None, **settings):
    cv = cv or GroupShuffleSplit(3, random_state=0)
    return psfit.SparseRegressorCV(ks=3, cv=cv, comm=comm, **settings).fit(X, y, groups=groups)


@pytest.mark.parametrize("ranks_per_node", [1, 2])
def test_they_are_those_of_one_process(ranks_per_node):
    (X, y), groups = problem("squared"), np.arange(120) % 17
    ends = [0, 0, 50, 120]

    def agent(comm):
        grid = psfit.Grid(comm, ranks_per_node=ranks_per_node)
        rows, columns = slice(*ends[grid.position[0] :][:2]), grid.block(*X.shape)[1]
        return validated(X[rows, columns], y[rows], grid, groups=groups[rows])

    expected = validated(X, y, groups=groups).validation_.fold_scores
    for model in psfit.run_agents(3 * ranks_per_node, agent):
        assert_allclose(model.validation_.fold_scores, expected)


def test_a_rank_is_sent_only_its_own_rows(monkeypatch):
    X, y = problem("squared", n=40_000)
    loads, longest = pickle.loads, {}

    def spy(message):
        name = threading.current_thread().name
        longest[name] = max(longest.get(name, 0), len(message))
        return loads(message)

    def agent(comm):
        rows = slice(39_000 * comm.rank, 39_000 + 1000 * comm.rank)
        splitter = KFold(5, shuffle=True, random_state=0)
        validated(X[rows], y[rows], comm, splitter, solver="bicadmm")  # it copies no rows
        return longest[threading.current_thread().name]

    monkeypatch.setattr(pickle, "loads", spy)
    assert 10 * 1000 < psfit.run_agents(2, agent)[1] < 40_000  # two bytes a row and fold
