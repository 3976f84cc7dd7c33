"""What travels must not grow with the ranks, the rows or the features without need."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import KFold, StratifiedKFold

import psfit
from psfit.comm.coordinator import Coordinator
from psfit.comm.levels import TwoLevels
from psfit.comm.messages import packed
from tests.truth import estimator, problem


def traffic(loss, X, y, ranks):
    def agent(comm):
        own = slice(comm.rank, None, ranks)
        return estimator(loss, 3, effort="low", comm=comm).fit(X[own], y[own]).result_.traffic

    return psfit.run_agents(ranks, agent)[0]


@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_counts_depend_on_neither_ranks_nor_rows(loss):
    X, y = problem(loss, n=400, p=12, k=3)
    few = traffic(loss, X, y, 2)
    assert traffic(loss, X, y, 12) == few
    taller = traffic(loss, np.tile(X, (20, 1)), np.tile(y, 20), 2)
    assert 0 < taller.rounds <= 1.05 * few.rounds
    assert 0 < taller.bytes <= 1.05 * few.bytes


def test_a_model_and_a_run_of_columns_cost_the_same_at_any_width():
    def sent(width):
        coef = np.zeros((width, 1))
        coef[[3, 70, 200], 0] = -0.0, np.nan, 2.5
        value = coef, np.delete(np.arange(5, width), [9, 100])

        def agent(comm):
            return comm.broadcast(None if comm.rank else value), comm.traffic.bytes

        (_, size), (received, _) = psfit.run_agents(2, agent)
        assert [part.tobytes() for part in received] == [part.tobytes() for part in value]
        return size

    assert sent(100_000) == sent(1_000_000) < 400


@pytest.mark.parametrize(
    "array",
    [
        np.arange(600).reshape(20, 30),
        np.arange(600).reshape(20, 30).T,
        np.eye(40)[::2],
        np.zeros(300, ">f8"),
        np.zeros(300, np.float32),
        np.append(np.arange(300), [np.iinfo(np.int64).min, np.iinfo(np.int64).max]),
        np.random.default_rng(0).permutation(300),
    ],
)
def test_any_array_arrives_whole_and_no_larger(array):
    arrived = pickle.loads(packed(array))
    assert_array_equal(arrived, array)
    assert arrived.dtype == pickle.loads(pickle.dumps(array)).dtype
    assert arrived.flags.writeable
    assert len(packed(array)) <= len(pickle.dumps(array))


@pytest.mark.parametrize("levels", [1, 2])
def test_a_short_answer_rides_on_the_agreement_and_errors_still_reach_all(levels):
    def agent(world):
        comm = TwoLevels.of(world, 2) if levels == 2 else world

        def part(shape, culprit=None):
            if comm.rank == culprit:
                raise ZeroDivisionError("unexpected")
            return np.full(shape, comm.rank + 1.0)

        def rounds_for(shape):
            before = comm.traffic.rounds
            assert_array_equal(coordinator.sum("part", shape), np.full(shape, 10.0), strict=True)
            return comm.traffic.rounds - before

        coordinator, shapes = Coordinator(comm, {"part": part}), [0, (2, 3), (3, 2), 5000, 4, 5, 5]
        rounds = coordinator.run_on_root(lambda: list(map(rounds_for, shapes)))
        for shape in (5, 5000):
            with pytest.raises(ZeroDivisionError, match=r"^rank 3: unexpected"):
                coordinator.run_on_root(lambda shape=shape: coordinator.sum("part", shape, 3))
        return [*rounds, coordinator.run_on_root(lambda: rounds_for(5))]

    assert psfit.run_agents(4, agent) == [[2, 3, 2, 3, 2, 3, 2, 2]] * 4


def test_a_union_holds_each_item_once():
    def agent(world):
        comm = TwoLevels.of(world, 3)
        return comm.union({"shared", comm.rank % 2} if comm.rank else set())

    assert psfit.run_agents(6, agent) == [{"shared", 0, 1}] * 6


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("classes", [0, 3])
def test_folds_dealt_from_counts_are_those_of_scikit_learn(classes, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(83, 4))
    y = rng.choice(["b", "c", "a"], 83, p=[0.3, 0.2, 0.5]) if classes else rng.normal(size=83)
    shares = np.split(np.arange(83), np.sort([*rng.integers(84, size=2), 83]))
    kind = psfit.SparseClassifierCV if classes else psfit.SparseRegressorCV

    def agent(comm):
        own = shares[comm.rank]
        model = kind(ks=[1], l2s=0.1, cv=4, effort="low", comm=comm).fit(X[own], y[own])
        return model.validation_.fold_scores

    splits = list((StratifiedKFold if classes else KFold)(4).split(X, y))
    alone = kind(ks=[1], l2s=0.1, cv=splits, effort="low").fit(X, y)
    assert_allclose(psfit.run_agents(4, agent)[0], alone.validation_.fold_scores)
