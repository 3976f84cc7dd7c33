"""The tracking solver against the central fit."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

import psfit
from psfit.comm.graph import GRAPHS
from psfit.comm.local_agents import ThreadCommunicator, _Post
from psfit.solvers import TrackingAL
from psfit.solvers.tracking import iteration
from tests.truth import assert_same_model, estimator, problem


def on_agents(model, X, y, n_agents=8, order=None):
    shards = np.array_split(np.argsort(y, kind="stable") if order is None else order, n_agents)

    def agent(comm):
        return clone(model).set_params(comm=comm).fit(X[shards[comm.rank]], y[shards[comm.rank]])

    first, *others = psfit.run_agents(n_agents, agent)
    for other in others:
        assert_same_model(other, first, 0)
    return first


@pytest.mark.parametrize(
    ("name", "loss", "k", "l2"),
    [
        ("diabetes64", "squared", 8, 0),
        ("spambase", "logistic", 10, 0.01),
        ("spambase", "logistic", 10, 1e-4),
    ],
)
@pytest.mark.parametrize("shuffled", [True, False], ids=["shuffled", "sorted by target"])
def test_a_ring_of_8_comes_within_a_percent_of_the_central_fit(
    dataset, name, loss, k, l2, shuffled
):
    X, y = dataset(name)
    order = np.random.default_rng(0).permutation(len(y)) if shuffled else None
    model = on_agents(estimator(loss, k, l2=l2, solver="tracking"), X, y, order=order)
    assert model.result_.objective <= 1.01 * estimator(loss, k, l2=l2).fit(X, y).result_.objective
    assert model.result_.status == "converged"


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize("drop_rate", [0, 0.4])
def test_tracking_alone_finds_a_planted_support(loss, graph, drop_rate):
    X, y = problem(loss, n=1200, p=30, correlation=0.3, snr=10)
    solver = TrackingAL(graph=graph, drop_rate=drop_rate, swaps=False)
    model = on_agents(estimator(loss, 4, solver=solver), X, y, 6)
    assert_same_model(model, estimator(loss, 4).fit(X, y))
    assert model.result_.method == "tracking"


def test_groups_forced_columns_sparse_input_and_empty_agents(loss):
    X, y = problem(loss, n=300, p=20)
    settings = {"feature_groups": np.arange(20) % 11, "include": [3], "effort": "high"}
    central = estimator(loss, 4, **settings).fit(X, y)
    assert_same_model(
        on_agents(estimator(loss, 4, solver="tracking", **settings), sparse.csr_array(X), y, 3),
        central,
    )
    few = np.array([np.argmin(y), np.argmax(y), 7])
    tiny = on_agents(estimator(loss, 1, l2=0.1, solver="tracking"), X[few], y[few], 5)
    assert_same_model(tiny, estimator(loss, 1, l2=0.1).fit(X[few], y[few]))


def test_only_neighbours_are_spoken_to_after_set_up(monkeypatch, loss):
    on_network, sent, put, links = set(), [], _Post.put, ThreadCommunicator.links

    def spy(post, sender, receiver, message):
        if sender in on_network:
            sent.append((sender, receiver, len(message)))
        put(post, sender, receiver, message)

    def connect(comm, neighbours):
        on_network.add(comm.rank)
        for collective in ("sum", "sum_to_root", "broadcast", "collect"):
            setattr(comm, collective, None)
        return links(comm, neighbours)

    monkeypatch.setattr(_Post, "put", spy)
    monkeypatch.setattr(ThreadCommunicator, "links", connect)
    on_agents(estimator(loss, 5, solver="tracking"), *problem(loss, n=400, p=200, k=5))
    assert len(sent) > 1000
    assert {(sender - receiver) % 8 for sender, receiver, _ in sent} == {1, 7}
    assert max(size for *_, size in sent) < 8 * (4 * 200 + 100)  # O(p)


def test_a_step_that_is_too_long_corrects_itself(monkeypatch):
    measure = iteration.Scales.measure

    def too_flat(*arguments):
        scales = measure(*arguments)
        return iteration.Scales(scales.steepest / 30, scales.typical, scales.gradient)

    monkeypatch.setattr(iteration.Scales, "measure", too_flat)
    X, y = problem("squared", n=800, p=30, correlation=0.3, snr=10)
    model = on_agents(estimator("squared", 4, solver=TrackingAL(swaps=False)), X, y)
    assert_same_model(model, estimator("squared", 4).fit(X, y))


def test_limits():
    X, y = problem("squared")
    timed = on_agents(estimator("squared", 4, solver="tracking", time_limit=1e-9), X, y, 4)
    assert (timed.result_.status, timed.support_.sum()) == ("time_limit", 4)
    with pytest.warns(ConvergenceWarning, match="TrackingAL ran out of iterations"):
        short = on_agents(estimator("squared", 4, solver=TrackingAL(max_iter=2)), X, y, 4)
    assert short.result_.status == "max_iter"
    with pytest.raises(ValueError, match="graph has 2 nodes, but there are 4 agents"):
        on_agents(estimator("squared", 4, solver=TrackingAL(graph=[[0, 1], [1, 0]])), X, y, 4)


def test_its_settings_are_saved(tmp_path):
    solver = TrackingAL(graph=np.ones((3, 3)), drop_rate=0.1)
    psfit.save(
        on_agents(estimator("squared", 4, solver=solver), *problem("squared"), 3),
        tmp_path / "m.json",
    )
    assert psfit.load(tmp_path / "m.json").solver == solver
