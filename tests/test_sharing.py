"""Ranks share restarts, folds, subsamples and ridges, and end where one process does."""

import time

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

import psfit
from psfit import SparseClassifierCV, SparseCoxCV, SparseRegressor, SparseRegressorCV, run_agents
from psfit.losses import Loss
from tests import models
from tests.truth import assert_same_model

HARD = models.case("squared", n=40, p=300, true=12, correlation=0.9)


class Watched(Loss):
    """The squared loss, which notes on how many rows it is called, and may fail on so many."""

    def __init__(self, fails_on=None):
        self.fails_on, self._heights = fails_on, set()

    def derivatives(self, y, eta):
        self._heights.add(len(y))
        if len(y) == self.fails_on:
            raise ArithmeticError("too many rows")
        return (eta - y) ** 2 / 2, eta - y, np.ones(len(y))


def shared(n_ranks, model, case, fit=lambda model, **rows: model.fit(**rows)):
    """On uneven shares. Of three ranks, the first has no rows."""
    edges = len(case.y) * np.array({2: [0, 1, 3], 3: [0, 0, 1, 3]}[n_ranks]) // 3

    def agent(comm):
        rows = case.rows(slice(*edges[comm.rank : comm.rank + 2]))
        return fit(clone(model).set_params(comm=comm), **rows)

    return run_agents(n_ranks, agent)


@pytest.mark.parametrize("kind", ["squared", "outputs", "poisson", "softmax", "efron"])
def test_restarts_end_as_in_one_process(kind):
    case = models.case(kind, n=45, p=150, true=10, weighted=True)
    effort = "high" if kind in ("squared", "softmax") else "normal"  # enough to be worth sharing
    alone = case.fit(9, effort=effort)
    for n_ranks, n_threads in ((2, 2), (3, 1)):
        model, *_, last = shared(
            n_ranks, case.estimator(9, effort=effort, n_threads=n_threads), case
        )
        assert_same_model(model, alone, 1e-4)
        assert last.result_.traffic.bytes > case.X.nbytes / 2  # its rows went to the others


@pytest.mark.parametrize("solver", ["auto", "bicadmm"])
def test_a_gram_matrix_spares_the_rows_the_trip(solver):
    case = models.case("squared", n=30_000, p=120, true=110, correlation=0.95)
    case.y += 30 * np.random.default_rng(0).normal(size=len(case.y))
    settings = {"solver": solver, "effort": "high", "l2": 0}
    first, second = shared(2, case.estimator(30, **settings), case)
    assert_same_model(first, case.fit(30, **settings))
    assert second.result_.traffic.bytes < case.X.nbytes / 20


@pytest.mark.parametrize(("solver", "travel"), [("auto", True), ("bicadmm", False)])
def test_only_the_default_solver_copies_rows(solver, travel):
    for model in (
        SparseRegressor(2, loss=Watched(), solver=solver, effort="high"),
        SparseRegressorCV(ks=2, l2s=0.1, cv=2, loss=Watched(), solver=solver),
    ):
        assert (40 in shared(2, model, HARD)[1].loss._heights) == travel


@pytest.mark.parametrize("kind", ["logistic", "hinge", "poisson", "softmax"])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_rows_that_stay_give_the_same_model(kind, fit_intercept):
    case = models.case(kind, n=1500, p=30, true=6, weighted=True)
    settings = {"solver": "bicadmm", "fit_intercept": fit_intercept}
    model = shared(3, case.estimator(6, **settings), case)[0]
    assert_same_model(model, case.fit(6, **settings), 1e-4)


def test_rows_are_fetched_for_a_hard_fit_alone():
    easy = models.case("squared", n=41, p=300, true=2)
    for case, k, travel in ((HARD, 6, True), (easy, 1, False)):
        model = shared(2, case.estimator(k, loss=Watched(), effort="low"), case)[0]
        assert (len(case.y) in model.loss._heights) == travel
        assert_same_model(model, case.fit(k, loss=Watched(), effort="low"))


def test_a_bad_cell_is_named_by_its_own_rank():
    case = models.case("squared", n=90, p=10)
    case.X[70, 3] = np.nan
    with pytest.raises(ValueError, match=r"rank 1: X contains NaN at row 40"):
        shared(2, SparseRegressorCV(ks=2), case)


def test_a_failed_restart_on_one_rank_is_an_error_on_all():
    def agent(comm):
        loss, rows = Watched(), HARD.rows(slice(comm.rank, None, 2))
        loss.derivatives = Watched(40 if comm.rank else None).derivatives
        with pytest.raises(ArithmeticError, match="rank 1: too many rows"):
            SparseRegressor(2, loss=loss, effort="high", comm=comm).fit(**rows)
        return SparseRegressor(2, comm=comm).fit(**rows)

    assert_same_model(run_agents(2, agent)[1], SparseRegressor(2).fit(HARD.X, HARD.y))


def test_a_time_limit_ends_shared_restarts():
    case = models.case("squared", n=70, p=3000, true=30)
    model = SparseRegressor(15, effort="high", time_limit=0.3)
    for fitted in shared(2, model, case):
        assert (fitted.result_.status, fitted.support_.sum()) == ("time_limit", 15)


@pytest.mark.parametrize("criterion", ["cv", "bic"])
@pytest.mark.parametrize(
    ("kind", "model"),
    [
        ("outputs", SparseRegressorCV()),
        ("poisson", SparseRegressorCV(loss="poisson")),
        ("softmax", SparseClassifierCV(class_weight="balanced")),
        ("efron", SparseCoxCV(ties="efron")),
    ],
)
def test_folds_and_ridges_end_as_in_one_process(kind, model, criterion):
    case = models.case(kind, n=90, p=12, weighted=True)
    model = clone(model).set_params(ks=5, l2s=[0.01, 0.03, 0.1, 1.0], criterion=criterion)
    alone = clone(model).fit(**case.rows(slice(None)))
    for n_ranks in (2, 3):
        for fitted in shared(n_ranks, model, case):
            assert_allclose(fitted.validation_.scores, alone.validation_.scores, 1e-5)
            assert_same_model(fitted, alone, 1e-5)


def with_text(X):
    return pd.DataFrame(X).add_prefix("x").assign(town=[f"t{i % 11}" for i in range(len(X))])


@pytest.mark.parametrize("form", [np.float32, sparse.csr_array, with_text])
def test_subsamples_end_as_in_one_process(form):
    case, model = models.case("squared", n=90, p=12), SparseRegressor(5)
    case.X = form(case.X)

    def study(model, X, y):
        return psfit.selection_frequencies(model, X, y, n_subsamples=30).frequencies

    for found in shared(3, model, case, study):
        assert_array_equal(found, study(model, case.X, case.y))


class Slow(Watched):
    def derivatives(self, y, eta):
        time.sleep(0.002)
        return super().derivatives(y, eta)


def test_a_time_limit_ends_shared_folds():
    model = SparseRegressorCV(ks=4, cv=40, loss=Slow(), time_limit=0.2)
    with pytest.warns(ConvergenceWarning) as caught:
        first, second = shared(2, model, HARD)
    assert any("The time limit ended the choice" in str(each.message) for each in caught)
    assert first.result_.status == "time_limit"
    assert_same_model(first, second)
