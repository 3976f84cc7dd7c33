"""``python -m tests.ranks.scenarios NAME``: assertions that every rank makes."""

import copy
import os
import pickle
import sys
import warnings
from functools import partial

import numpy as np
import pandas as pd
import pytest
from mpi4py import MPI
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

import psfit
from psfit.comm.levels import TwoLevels
from psfit.comm.mpi import MPICommunicator, connect
from psfit.kernels import threads
from psfit.problems.dense import DenseDesign
from psfit.problems.synthetic import planted
from psfit.solvers import BiCADMM, TrackingAL
from tests import models
from tests.test_design import peak_bytes
from tests.truth import assert_same_model, estimator, problem

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
LOSSES = ("squared", "logistic")


def uneven(n, empty=None):
    """This rank's rows, when the shares differ and rank `empty` has none."""
    shares = np.array([0 if rank == empty else 1 + 2 * rank for rank in range(SIZE)])
    edges = n * np.append(0, np.cumsum(shares)) // shares.sum()
    return slice(edges[RANK], edges[RANK + 1])


def assert_identical_on_all_ranks(model):
    state = model.coef_.tobytes(), model.intercept_.tobytes(), model.result_.objective
    assert len(set(WORLD.allgather(state))) == 1


def same_as_one_process():
    for loss in LOSSES:
        X, y = problem(loss, n=400, p=20, k=4)
        X, weights = X * np.arange(1, 21) + 100, np.linspace(0, 2, 400)
        order = np.argsort(y, kind="stable")  # so that a rank may see one class only
        X, y = X[order], y[order]
        X[:50, 0], X[:, 1] = 3.0, 0.1  # constant on one rank, and on all
        variants = [
            (X, {}, 0),
            (sparse.csr_array(X), {"solver": "bicadmm", "effort": "low"}, SIZE - 1),
            (
                X,
                {
                    "solver": "bicadmm",
                    "feature_groups": np.arange(20) % 9,
                    "include": [2],
                    "effort": "low",
                },
                None,
            ),
            (X.astype(np.float32), {"fit_intercept": False, "standardize": False, "k": 30}, None),
        ]
        for matrix, settings, empty in variants:
            rows = uneven(400, empty if SIZE > 1 else None)
            alone = estimator(loss, 4).set_params(**settings).fit(matrix, y, weights)
            model = clone(alone).set_params(comm="world").fit(matrix[rows], y[rows], weights[rows])
            assert_same_model(model, alone)
            assert_identical_on_all_ranks(model)
            assert model.result_.n_samples == 400
            score = model.global_score(matrix[rows], y[rows], weights[rows])
            assert_allclose(score, alone.score(matrix, y, weights))

        X, y = problem(loss, n=1500, p=1000, k=6)  # wide enough for a working set
        for solver in ("auto", "bicadmm"):
            model = estimator(loss, 6, solver=solver, comm=WORLD).fit(
                X[uneven(1500)], y[uneven(1500)]
            )
            assert_same_model(model, estimator(loss, 6).fit(X, y))

    X, y = np.array([[0.0, 1], [2, 1]]), np.array([1.0, 5])
    model = psfit.SparseRegressor(1, comm=WORLD).fit(X[RANK::SIZE][:2], y[RANK::SIZE][:2])
    assert_allclose(model.coef_, [2, 0])


def transcribed(shards, k, rc, rb, n_steps):
    """The published equations for mean squared loss, with every rank in one process."""
    N, p, n = len(shards), shards[0][0].shape[1], sum(len(y) for _, y in shards)
    z, s, u, v = np.zeros(p), np.zeros(p), np.zeros((N, p)), 0.0

    def z_at(a, w, s):
        moved = w + a * s / (N * rc)
        return np.sign(moved) * np.maximum(np.abs(moved) - a / (N * rc), 0)

    def equation(a, w, s, v):
        return a - rb * (np.abs(z_at(a, w, s)).sum() - z_at(a, w, s) @ s - v)

    for _ in range(n_steps):
        x = np.array(
            [
                np.linalg.solve(X.T @ X / n + rc * np.eye(p), X.T @ y / n + rc * (z - u[i]))
                for i, (X, y) in enumerate(shards)
            ]
        )
        w = (x + u).mean(axis=0)
        if np.abs(w).sum() - w @ s - v <= 0:
            z, t = w, w @ s + v
        else:
            z = z_at(optimize.brentq(equation, 0, 1e3, (w, s, v), xtol=1e-15), w, s)
            t = np.abs(z).sum()
        s = np.sign(z) * np.isin(np.arange(p), np.argsort(-np.abs(z), kind="stable")[:k])
        u = u + x - z
        v = v + z @ s - t
        yield x, z, u, s, t, v


def published_iteration():
    data, states = planted(300, 25, 5, correlation=0.3, snr=20), []
    X, y = (data.X - data.X.mean(0)) / data.X.std(0), data.y - data.y.mean()
    shards = [(X[rows], y[rows]) for rows in WORLD.allgather(uneven(300))]
    bare = BiCADMM.bare(rho_c=0.4, rho_b=0.02, adapt=False, tol=1e-8, callback=states.append)
    model = psfit.SparseRegressor(5, solver=bare, comm=WORLD).fit(*shards[RANK])
    assert len(states) > 30
    for state, (x, z, u, s, t, v) in zip(
        states, transcribed(shards, 5, 0.4, 0.02, len(states)), strict=True
    ):
        assert_allclose([state.x, state.z, state.u, state.s], [x[RANK], z, u[RANK], s], atol=1e-10)
        assert_allclose([state.t, state.v], [t, v], atol=1e-10)
    assert_array_equal(model.support_, data.coef != 0)
    assert_allclose(model.coef_, states[-1].z, atol=1e-6)

    rounds = []
    for max_iter in (10, 20):
        model.set_params(
            solver=BiCADMM.bare(rho_c=0.4, rho_b=0.02, adapt=False, tol=0, max_iter=max_iter)
        )
        with pytest.warns(ConvergenceWarning):
            rounds.append(model.fit(*shards[RANK]).result_.traffic.rounds)
    assert rounds[1] - rounds[0] == 10  # one all-reduce in each iteration


def traffic():
    for loss in LOSSES:
        for solver in ("auto", "bicadmm"):
            X, y = problem(loss, n=500, p=30, k=5)
            X, y = X[uneven(500)], y[uneven(500)]
            model = estimator(loss, 5, solver=solver, comm=WORLD)
            few = model.fit(X, y).result_.traffic
            many = model.fit(np.tile(X, (100, 1)), np.tile(y, 100)).result_.traffic
            assert 0 < many.bytes <= 1.05 * few.bytes
            assert 0 < many.rounds <= 1.05 * few.rounds

    sent = []
    for name in ("sum", "sum_to_root", "broadcast", "collect", "union"):

        def spy(self, value, method=getattr(MPICommunicator, name)):  # noqa: B008
            sent.append(pickle.dumps(value))
            return method(self, value)

        setattr(MPICommunicator, name, spy)
    X, y = problem("squared", n=40, seed=RANK)
    psfit.SparseRegressor(3, comm=WORLD).fit(X, y)
    wire = b"".join(sent)
    assert not any(
        value.tobytes() in wire or value.byteswap().tobytes() in wire for value in [*X.flat, *y]
    )


def text_and_labels():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.normal(size=90), "town": np.repeat(["c", "a", "b"], 30)})
    y = np.where(X["x"] + 2 * (X["town"] == "b") + rng.normal(size=90) > 1, "yes", "no")
    alone = psfit.SparseClassifier(2).fit(X, y)
    for rows in (slice(30 * RANK, 30 * RANK + 30), uneven(90, empty=0)):
        model = psfit.SparseClassifier(2, comm=WORLD).fit(X[rows], y[rows].tolist())
        assert_same_model(model, alone)
        assert list(model.coef_names_) == ["x", "town=b", "town=c"]
        assert list(model.classes_) == ["no", "yes"]
    own = (X, y) if RANK else (np.empty((0, 2)), [])
    assert psfit.SparseClassifier(2, include={"x", "town"}, comm=WORLD).fit(*own).support_.all()

    X = X.assign(x=X["x"].mask(X.index % 9 == 0), row=X.index)
    rows, model = uneven(90, empty=0), psfit.SparseClassifier(2, reference={"town": "b"})
    for missing in ("drop", "impute"):
        with pytest.warns(UserWarning, match="'row' looks like row numbers"):
            alone = clone(model).set_params(missing=missing).fit(X, y)
        with pytest.warns(UserWarning, match="'row' looks like row numbers"):
            shared = clone(alone).set_params(comm=WORLD).fit(X[rows], y[rows])
        assert_same_model(shared, alone)
        assert shared.global_score(X[rows], y[rows]) == pytest.approx(alone.score(X, y))


def communicators():
    half = WORLD.Split(RANK % 2)
    X, y = problem("squared", seed=RANK % 2)
    model = psfit.SparseRegressor(3, comm=half)
    assert clone(model).comm is copy.copy(model).comm is copy.deepcopy(model).comm is half
    model.fit(X[half.rank :: half.size], y[half.rank :: half.size])
    assert_same_model(model, psfit.SparseRegressor(3).fit(X, y))
    assert pickle.loads(pickle.dumps(model)).comm is None
    assert model.comm is half

    comm = connect(own := WORLD.Dup())
    assert comm.union({"shared", RANK}) == {"shared", *range(SIZE)}
    for size in (0, *range(990, 1030), 20_000):  # around what the first message has room for
        assert comm.broadcast(None if RANK else b"x" * size) == b"x" * size
    first, second = (TwoLevels.of(connect(own), SIZE).node._comm for _ in range(2))
    assert first is second
    own.Free()
    assert first == MPI.COMM_NULL

    counts = []
    watch = BiCADMM(callback=lambda _: counts.append(threads.parts(10**9, 10**12)))
    model = psfit.SparseRegressor(3, solver=watch, comm=WORLD, random_state=None).fit(X, y)
    assert max(counts) <= max(1, os.cpu_count() // SIZE)
    model.set_params(solver="bicadmm", time_limit=1e-9).fit(X, y)
    assert model.result_.status == "time_limit"
    assert_identical_on_all_ranks(model)


def errors():
    X, y = problem("logistic")
    odd = RANK == 1

    def refused(kind, pattern, X=X, y=y, weights=None, **settings):
        with pytest.raises(kind, match=pattern) as caught:
            psfit.SparseClassifier(**{"k": 3, "comm": WORLD, **settings}).fit(X, y, weights)
        assert len(set(WORLD.allgather(str(caught.value)))) == 1

    refused(ValueError, "^rank 1: X contains NaN at row 0, column 0", X=X * np.nan if odd else X)
    refused(ValueError, "^rank 1: the number of columns must be the same", X=X[:, odd:])
    refused(ValueError, "^rank 1: k must be the same", k=3 + odd)
    refused(ValueError, "^rank 1: solver must be the same", solver=BiCADMM(tol=0.1 + odd))
    refused(ValueError, "^rank 1: l2 must be a finite", l2=-1 if odd else 1)
    refused(ValueError, "^rank 1: sample_weight is negative", weights=-y if odd else None)
    refused(ValueError, "^rank 1: Expected 2D", X=X[0] if odd else X)
    refused(
        ValueError, "^rank 1: the list of column names", X=pd.DataFrame(X).add_prefix("ab"[odd])
    )
    refused(
        ValueError,
        "^rank 1: column 'a' is numeric here",
        X=pd.DataFrame({"a": y if odd else y.astype(str)}),
    )
    refused(ValueError, "strings on some ranks", y=y.astype(str) if odd else y)
    refused(ValueError, "^y has only one class", y=0 * y)
    refused(ValueError, "^X has 0 samples", X=X[:0], y=y[:0])

    def fail(*_):
        raise ZeroDivisionError("unexpected")

    for culprit, target, solver in [
        (1, "psfit.solvers.sums.in_memory.CompiledShare.newton_terms", "auto"),
        (0, "psfit.solvers.search.search.Search.descend", "auto"),
        (2, "psfit.problems.proximal.NewtonProximal.__call__", "bicadmm"),
    ]:
        with pytest.MonkeyPatch.context() as patch:
            if culprit == RANK:
                patch.setattr(target, fail)
            refused(ZeroDivisionError, f"^rank {culprit}: unexpected", solver=solver)
    refused(
        ZeroDivisionError, "^rank 1: unexpected", solver=BiCADMM(callback=fail if odd else None)
    )
    logged = BiCADMM(callback=[].append if odd else None)
    assert_identical_on_all_ranks(psfit.SparseClassifier(3, solver=logged, comm=WORLD).fit(X, y))


class NeighboursOnly:
    """The world, refusing every global call once a neighbourhood has been made."""

    def __init__(self):
        self.neighbours = None

    def Create_dist_graph_adjacent(self, sources, destinations, **options):
        self.neighbours = sources
        return WORLD.Create_dist_graph_adjacent(sources, destinations, **options)

    def __getattr__(self, name):
        assert self.neighbours is None, f"{name} after set-up"
        return getattr(WORLD, name)


def networks():
    for loss, drop_rate in zip(LOSSES, (0, 0.3), strict=True):
        X, y = problem(loss, n=400, p=20)
        comm, rows = NeighboursOnly(), uneven(400, empty=2)
        model = estimator(loss, 4, solver=TrackingAL(drop_rate=drop_rate), comm=comm)
        assert_same_model(model.fit(X[rows], y[rows]), estimator(loss, 4).fit(X, y))
        assert comm.neighbours == sorted({(RANK - 1) % SIZE, (RANK + 1) % SIZE})

    def gradient(x):
        return (x - [1, 2]) * (np.nan if RANK == 2 and x[1] > 1 else 1)

    task = psfit.ConsensusProblem(
        k=1, n_variables=2, value=lambda x: x @ (x / 2 - [1, 2]), gradient=gradient
    )
    for solver in ("tracking", "bicadmm"):
        with pytest.raises(ValueError, match="rank 2: the problem's gradient returned NaN"):
            psfit.solve(task, solver, comm=WORLD)


def every_model():
    for index, kind in enumerate(models.KINDS):
        data = models.case(kind, n=90, seed=index, weighted=True)
        options = models.random_options(index, 8) | {"effort": "low", "k": 2}
        options["solver"] = BiCADMM(route="auto", perturb=False)  # ranks that share cores are slow
        rows = data.rows(uneven(90, empty=index % 4))
        model = data.estimator(**options, comm=WORLD).fit(**rows)
        assert_same_model(model, alone := data.fit(**options), 1e-6)
        assert_identical_on_all_ranks(model)
        assert_allclose(model.global_score(**rows), alone.score(**data.rows(slice(None))), 1e-5)

    data = models.case("squared", n=90)
    alone = psfit.SparseRegressorCV(l2s=[0, 0.1], effort="low").fit(data.X, data.y)
    model = clone(alone).set_params(comm=WORLD).fit(**data.rows(uneven(90)))
    assert_allclose(model.validation_.fold_scores, alone.validation_.fold_scores)
    assert_same_model(model, alone)


def grid():
    """Two nodes of two ranks."""
    grid = psfit.Grid()
    assert (grid.shape, grid.position) == ((2, 2), (RANK % 2, RANK // 2))
    for loss in LOSSES:
        X, y = problem(loss, n=1500, p=1001, k=6)
        rows, columns = grid.block(*X.shape)
        for solver in ("auto", "bicadmm"):
            alone = estimator(loss, 6, solver=solver, effort="low").fit(X, y)
            model = clone(alone).set_params(comm=grid).fit(X[rows, columns], y[rows])
            assert_same_model(model, alone)
            assert_identical_on_all_ranks(model)

        X, y = problem(loss, n=8000, p=3000, k=5)
        rows, columns = grid.block(*X.shape)
        block, model = X[rows, columns].copy(), estimator(loss, 5, effort="low", comm=grid)
        del X
        assert peak_bytes(partial(model.fit, block, y[rows])) < block.nbytes / 3


def uncaught_on_one_rank():
    if RANK == 1:
        raise KeyError("only here")
    psfit.SparseRegressor(3, comm=WORLD).fit(*problem("squared"))


def uncaught_on_all_ranks():
    psfit.SparseRegressor(3 + (RANK == 1), comm=WORLD).fit(*problem("squared"))


def proofs():
    X, y = problem("squared", n=60, p=60, k=8, correlation=0.9, snr=1)
    cases = [("squared", X, y, 6, "exact")]
    X, y = problem("logistic", n=200, p=10, k=4)
    cases += [("logistic", X, y, 3, solver) for solver in ("exact", "dipoa", "dihoa")]
    for loss, X, y, k, solver in cases:
        alone = estimator(loss, k, l2=0.01, solver=solver, effort="low").fit(X, y)
        for comm in ("world", psfit.Grid())[: 1 + (solver == "exact")]:
            rows = uneven(len(y), 0) if comm == "world" else slice(None)
            block = X[rows] if comm == "world" else np.array_split(X, SIZE, axis=1)[RANK]
            model = clone(alone).set_params(comm=comm).fit(block, y[rows])
            assert model.result_.status == "optimal"
            assert_same_model(model, alone, 1e-6)
            assert_identical_on_all_ranks(model)


def shared_search():
    hard = models.case("squared", n=40, p=300, true=12, correlation=0.9)
    choices = (psfit.SparseRegressorCV(ks=6, criterion=name) for name in ("cv", "ebic"))
    for model in (psfit.SparseRegressor(10, effort="high"), *choices):
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            alone = clone(model).fit(hard.X, hard.y)
            model.set_params(comm="world").fit(**hard.rows(uneven(40)))
        assert_same_model(model, alone)
        assert_identical_on_all_ranks(model)


def crash_in_the_command():
    from psfit.cli import main

    if RANK == 1:
        DenseDesign.standardised = None
    sys.exit(main(sys.argv[2:]))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    if WORLD.allreduce(1) == SIZE and RANK == 0:
        print("all ranks passed")
