"""Graphs, the network built on them, and agents in one process."""

import networkx as nx
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from psfit import run_agents
from psfit.comm.graph import GRAPHS, Graph, graph_spec
from psfit.comm.network import Network
from psfit.solvers import TrackingAL
from tests.truth import assert_same_model, estimator, problem


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.parametrize("size", [1, 2, 3, 10])
def test_metropolis_weights_average(name, size):
    graph = Graph.build(name, size)
    W = graph.weights
    assert_allclose(W, W.T)
    assert_allclose(W.sum(axis=1), 1)
    assert_array_equal(W > 0, graph.linked | np.eye(size, dtype=bool))
    assert_allclose(np.linalg.matrix_power(W, int(30 / graph.gap)), 1 / size)
    assert graph.depth == nx.eccentricity(nx.from_numpy_array(graph.linked), 0)


@pytest.mark.parametrize(
    ("name", "known"),
    [
        ("ring", nx.cycle_graph(9)),
        ("path", nx.path_graph(9)),
        ("star", nx.star_graph(8)),
        ("grid", nx.grid_2d_graph(3, 3)),
        ("complete", nx.complete_graph(9)),
    ],
)
def test_named_graphs_equal_networkx(name, known):
    matrix = nx.to_numpy_array(known)
    for form in (known, matrix, matrix + np.eye(9), sparse.csr_array(matrix), matrix.tolist()):
        assert_array_equal(Graph.build(graph_spec(form), 9).linked, Graph.build(name, 9).linked)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"graph": nx.Graph([(0, 1), (2, 3)])}, r"disconnected: agents \[2, 3\]"),
        ({"graph": nx.DiGraph([(0, 1)])}, "undirected"),
        ({"graph": "torus"}, "graph must be one of"),
        ({"graph": np.ones((2, 3))}, "square"),
        ({"drop_rate": 1}, "drop_rate"),
    ],
)
def test_bad_graphs_are_refused_by_name(settings, message):
    with pytest.raises(ValueError, match=message):
        TrackingAL(**settings)


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.parametrize("drop_rate", [0, 0.6])
def test_relayed_collectives_are_exact_and_mixing_keeps_the_sum(name, drop_rate):
    def agent(comm):
        with Network.over(comm, Graph.build(name, 6), numbers=4, drop_rate=drop_rate) as network:
            assert_array_equal(network.sum(np.full((30, 5), comm.rank)), np.full((30, 5), 15))
            assert network.broadcast(comm.rank + 7) == 7
            assert network.collect("x" * comm.rank) == ["x" * rank for rank in range(6)]
            value = np.array([comm.rank**2.0])
            for _ in range(60):
                value, _ = network.gossip(value)
        return value[0], comm.traffic.rounds

    values, rounds = zip(*run_agents(6, agent), strict=True)
    assert sum(values) == pytest.approx(55)
    assert np.ptp(values) < 5
    assert len(set(rounds)) == 1


def test_every_solver_runs_on_agents_in_one_process(loss, solver):
    X, y = problem(loss)

    def agent(comm):
        return estimator(loss, 4, solver=solver, comm=comm).fit(
            X[comm.rank :: 3], y[comm.rank :: 3]
        )

    for model in run_agents(3, agent):
        assert_same_model(model, estimator(loss, 4).fit(X, y))
        assert model.result_.traffic.bytes > 0


def test_an_agent_that_fails_or_leaves_stops_the_others():
    def agent(comm, fail):
        if comm.rank == 2:
            return 1 / (1 - fail)
        return estimator("squared", 2, comm=comm).fit(*problem("squared"))

    with pytest.raises(ZeroDivisionError):
        run_agents(4, lambda comm: agent(comm, True))
    with pytest.raises(RuntimeError, match="agent 2 ended while"):
        run_agents(4, lambda comm: agent(comm, False))
