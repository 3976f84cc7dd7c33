"""Rows across nodes and columns across a node's ranks, on agents in one process."""

import itertools
import pickle
import threading

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone

import psfit
from psfit import Grid, run_agents
from psfit.problems.dense import DenseDesign
from psfit.problems.losses import Logistic
from psfit.solvers import BiCADMM
from tests.truth import assert_same_model, estimator, problem


def on_grid(shape, agent):
    return run_agents(np.prod(shape), lambda comm: agent(Grid(comm, ranks_per_node=shape[1])))


@pytest.mark.parametrize("shape", [(2, 2), (1, 3), (3, 1), (1, 1)])
@pytest.mark.parametrize(
    ("form", "settings"),
    [
        (np.asarray, {}),
        (sparse.csr_array, {"solver": "bicadmm"}),
        (np.float32, {"feature_groups": np.arange(13) % 6, "include": [12], "k": 3}),
        (np.asfortranarray, {"solver": BiCADMM.bare(), "fit_intercept": False}),
        (np.asarray, {"k": 13, "standardize": False}),
    ],
    ids=["plain", "sparse", "groups across ranks", "bare", "all"],
)
def test_the_same_as_one_process(loss, shape, form, settings):
    X, y = problem(loss, n=301, p=13, correlation=0.3)
    X, weights = form(X * np.arange(1, 14) + (np.arange(13) == 8)), np.linspace(0, 2, 301)
    alone = estimator(loss, 4, effort="low").set_params(**settings).fit(X, y, weights)

    def agent(grid):
        rows, columns = grid.block(*X.shape)
        data = X[rows, columns], y[rows], weights[rows]
        model = clone(alone).set_params(comm=grid).fit(*data)
        assert_same_model(model, alone)
        assert model.result_.n_samples == 301
        assert model.global_score(*data) == pytest.approx(alone.score(X, y, weights))
        assert_allclose(pickle.loads(pickle.dumps(model)).predict(X), alone.predict(X), atol=1e-7)

    on_grid(shape, agent)


def test_a_working_set_whose_columns_visit_in_batches(monkeypatch, loss):
    monkeypatch.setattr("psfit.problems.split._LEAST_VISITING", 1)
    X, y = problem(loss, n=1100, p=1000, k=16)
    alone = estimator(loss, 16, effort="low").fit(X, y)

    def agent(grid):
        rows, columns = grid.block(*X.shape)
        return clone(alone).set_params(comm=grid).fit(X[rows, columns], y[rows])

    assert_same_model(on_grid((2, 2), agent)[3], alone)


@pytest.mark.parametrize("form", [np.asarray, sparse.csc_array])
def test_uneven_and_empty_blocks(loss, solver, form):
    X, y = problem(loss)
    alone = estimator(loss, 4, effort="low", solver=solver).fit(X, y)

    def agent(grid):
        node, place = grid.position
        rows = slice(*[0, 0, 50, 120][node : node + 2])
        columns = slice(*[[0, 5, 12], [0, 0, 12], [0, 11, 12]][node][place : place + 2])
        return clone(alone).set_params(comm=grid).fit(form(X[rows, columns]), y[rows])

    assert_same_model(on_grid((3, 2), agent)[0], alone)


def test_names_are_joined():
    X, y = problem("squared")
    frame = pd.DataFrame(X).add_prefix("x")
    alone = estimator("squared", 4, include=["x11"]).fit(frame, y)

    def agent(grid):
        rows, columns = grid.block(*X.shape)
        return clone(alone).set_params(comm=grid).fit(frame.iloc[rows, columns], y[rows])

    model = on_grid((1, 2), agent)[0]
    assert list(model.feature_names_in_) == list(frame.columns)
    assert_allclose(model.predict(frame), alone.predict(frame))


def test_bad_blocks_give_one_error_on_every_rank():
    X, y = problem("squared")

    def agent(grid):
        rows, columns = grid.block(*X.shape)
        own = {"X": X[rows, columns], "y": y[rows]}

        def refused(pattern, solver="auto", **on_rank_3):
            model = estimator("squared", 4, comm=grid, solver=solver)
            with pytest.raises(ValueError, match=pattern):
                model.fit(**own | (on_rank_3 if grid.rank == 3 else {}))

        refused("rank 3: .* y differs", y=own["y"] + 1)
        refused("rank 3: .* sample_weight differs", sample_weight=2.0)
        refused("rank 3: .* number of rows differs", X=own["X"][1:], y=own["y"][1:])
        refused("number of columns must be the same", X=own["X"][:, 1:])
        refused("NaN at row 0, column 6", X=own["X"] * np.nan)
        refused("names on some ranks", X=pd.DataFrame(own["X"]).add_prefix("x"))
        refused("rank 3: .* text columns", X=pd.DataFrame(own["X"]).astype(str))
        refused("cannot take a Grid", solver="tracking")
        frame = pd.DataFrame(X).add_prefix("x").iloc[rows, columns]
        model, odd = estimator("squared", 4, comm=grid).fit(frame, own["y"]), grid.rank == 3
        for pattern, scored in [
            ("in its order", (frame.iloc[:, ::-1], own["y"])),
            ("y differs", (frame, own["y"][:: 1 - 2 * odd])),
            ("number of rows differs", (frame[int(odd) :], own["y"][int(odd) :])),
        ]:
            with pytest.raises(ValueError, match=pattern):
                model.global_score(*scored)
        with pytest.raises(ValueError, match="comm must be"):
            psfit.read("data.csv", comm=grid)

    on_grid((2, 2), agent)


@pytest.mark.parametrize("count", [0, 3, 1.5])
def test_a_bad_node_size(count):
    with pytest.raises(ValueError, match="divides the 4 ranks"):
        run_agents(4, lambda comm: Grid(comm, ranks_per_node=count))


@pytest.mark.parametrize("culprit", [0, 3])
@pytest.mark.parametrize("calls", [0, 1, 5, 30])
@pytest.mark.parametrize("where", [(DenseDesign, "times"), (Logistic, "derivatives")])
def test_a_failure_between_a_nodes_exchanges_reaches_everyone(monkeypatch, culprit, calls, where):
    X, y = problem("logistic")
    own, method = threading.local(), getattr(*where)

    def flaky(*arguments):
        if next(own.calls) == calls and own.rank == culprit:
            raise ArithmeticError("out of the blue")
        return method(*arguments)

    def agent(grid):
        own.rank, own.calls = grid.rank, itertools.count()
        rows, columns = grid.block(*X.shape)
        model = estimator("logistic", 4, comm=grid, solver="bicadmm", effort="low")
        with pytest.raises(ArithmeticError, match=f"rank {culprit}: out of the blue"):
            model.fit(X[rows, columns], y[rows])
        assert model.fit(X[rows, columns], y[rows]).support_.sum() == 4

    monkeypatch.setattr(*where, flaky)
    on_grid((2, 2), agent)
