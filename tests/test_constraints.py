"""Estimators under linear constraints and limits within groups, against enumeration."""

import numpy as np
import pytest
from scipy.optimize import LinearConstraint, minimize
from sklearn.exceptions import ConvergenceWarning

import psfit
from psfit import (
    SparseClassifier,
    SparseClassifierCV,
    SparseCox,
    SparseCoxCV,
    SparseRegressor,
    SparseRegressorCV,
)
from tests.quadratics import assert_feasible, keeps_limits, least, supports
from tests.truth import assert_same_model, estimator, objective_on, problem

P = 7
SECTORS = np.arange(P) % 3, 1


def data_of(loss, seed=0, n=80):
    rng = np.random.default_rng(seed)
    X = (rng.normal(size=(n, P)) + rng.normal(size=(n, 1))) * rng.uniform(0.5, 2, P) + 1
    eta = (X - 1) @ np.array([0.6, -0.5, 0, 0.5, 0, 0.2, 0])
    if loss == "poisson":
        return X, rng.poisson(np.exp(eta / 2))
    y = eta + rng.normal(size=n)
    return X, y > 0 if loss in ("logistic", "hinge") else y


def rows_of(seed):
    ranges = np.random.default_rng(seed).normal(size=P)
    return [LinearConstraint(np.ones(P), 0.3, 0.3), LinearConstraint(ranges, -np.inf, -0.1)]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("loss", ["squared", "logistic", "poisson", "hinge"])
def test_constraints_match_enumeration(loss, seed):
    cp = pytest.importorskip("cvxpy")
    (X, y), l2, coef = data_of(loss, seed), 0.05, cp.Variable(P)
    eta, sign = X @ coef + cp.Variable(), 2.0 * y - 1
    terms = {
        "squared": cp.square(eta - y) / 2,
        "logistic": cp.logistic(-cp.multiply(sign, eta)),
        "poisson": cp.exp(eta) - cp.multiply(y, eta) + y * np.log(np.maximum(y, 1)) - y,
        "hinge": cp.pos(1 - cp.multiply(sign, eta)),
    }[loss]
    objective = cp.sum(terms) / len(y) + l2 / 2 * cp.sum_squares(cp.multiply(X.std(axis=0), coef))
    limits = {"constraints": rows_of(seed), "bounds": (-0.4, 2)}
    limits |= {"group_limits": SECTORS} if seed else {}
    best = least(objective, coef, 3, **limits)
    kind = SparseClassifier if loss in ("logistic", "hinge") else SparseRegressor
    for solver in ("auto", "bicadmm", "exact"):
        model = kind(3, loss=loss, l2=l2, solver=solver, **limits).fit(X, y)
        assert_feasible(model.coef_.ravel(), 3, **limits)
        assert model.result_.objective == pytest.approx(best, rel=1e-6)
        assert (model.result_.lower_bound or 0) <= best * (1 + 1e-6)
    assert model.result_.status == "optimal"


def test_cox_under_a_constraint():
    X, y = data_of("squared")
    outcome, contrast = np.column_stack([np.exp(-y), np.ones(len(y))]), np.ones(P)
    model = SparseCox(P, l2=0, constraints=LinearConstraint(contrast, 0, 0)).fit(X, outcome)
    ordered = X[np.argsort(y)]

    def loss(coef):
        return np.mean(np.log(np.cumsum(np.exp(ordered @ coef))) - ordered @ coef)

    found = minimize(loss, np.zeros(P), constraints=LinearConstraint(contrast, 0, 0), tol=1e-13)
    np.testing.assert_allclose(model.coef_, found.x, atol=1e-5)


@pytest.mark.parametrize("k", [2, 4, 12])
@pytest.mark.parametrize("solver", ["auto", "exact"])
def test_group_limits_match_enumeration(loss, solver, k):
    X, y = problem(loss, p=9, k=6)[:2]
    limits = np.array(list("aaaabbbcc")), {"a": 1, "b": 2}
    model = estimator(loss, k, l2=0.01, solver=solver, group_limits=limits).fit(X, y)
    masks = [m for m in supports(9, k, group_limits=limits) if m.sum() == min(k, 5)]
    best = min(objective_on(np.flatnonzero(mask), X, y, loss, 0.01) for mask in masks)
    assert keeps_limits(model.support_, limits)
    assert model.result_.objective == pytest.approx(best, rel=1e-6)
    assert model.result_.status == "optimal" or solver == "auto"


def test_wide_data_keeps_to_both_kinds(loss):
    X, y = problem(loss, n=150, p=5000, k=8)[:2]
    limits, zero_sum = (np.arange(5000) % 3, 2), LinearConstraint(np.ones(5000), 0, 0)
    free = estimator(loss, 6, l2=0.01, group_limits=limits).fit(X, y)
    bound = estimator(loss, 6, l2=0.01, group_limits=limits, constraints=zero_sum).fit(X, y)
    assert_feasible(free.coef_.ravel(), 6, group_limits=limits)
    assert_feasible(bound.coef_.ravel(), 6, group_limits=limits, constraints=[zero_sum])
    assert free.support_.sum() == bound.support_.sum() == 6


def test_ranks_and_checkpoints_give_the_same_model(loss, tmp_path):
    X, y = data_of(loss)
    settings = {"l2": 0.05, "constraints": rows_of(0), "group_limits": SECTORS}
    whole = estimator(loss, 3, **settings).fit(X, y)

    def agent(comm):
        rows = slice(comm.rank, None, 2)
        return estimator(loss, 3, comm=comm, **settings).fit(X[rows], y[rows])

    for model in psfit.run_agents(2, agent):
        assert_same_model(model, whole)
    for _ in range(2):
        saved = estimator(loss, 3, checkpoint=tmp_path / "fit", **settings)
        assert_same_model(saved.fit(X, y), whole)


@pytest.mark.filterwarnings("ignore:.*nfeasible", "ignore:The best ridge")
@pytest.mark.parametrize("criterion", ["cv", "bic"])
def test_a_choice_passes_over_infeasible_sizes(criterion):
    X, _ = data_of("squared")
    noise = np.random.default_rng(1).normal(size=len(X))
    limits = {"constraints": [LinearConstraint(np.ones(P), 1, 1)], "bounds": (0, 0.4)}
    model = SparseRegressorCV(ks=5, criterion=criterion, **limits).fit(X, noise)
    assert np.isinf(model.path_.objectives).tolist() == [True] * 3 + [False] * 3
    assert_feasible(model.coef_, model.k_, **limits)
    with pytest.raises(ValueError, match="nfeasible"):
        SparseRegressor(2, **limits).fit(X, noise)


SUM_TO_ONE = LinearConstraint(np.ones(P), 1, 1)


@pytest.mark.parametrize("solver", ["auto", "exact"])
@pytest.mark.parametrize("loss", ["squared", "huber", "logistic", "poisson", "hinge", "cox"])
def test_an_infeasible_size_has_no_score_under_any_loss(loss, solver):
    X, y = data_of(loss)
    settings = {"ks": 3, "l2s": 0.05, "cv": 2, "solver": solver, "constraints": SUM_TO_ONE}
    if loss == "cox":
        model, y = SparseCoxCV(**settings), np.column_stack([np.exp(-y), np.ones(len(y))])
    else:
        kind = SparseClassifierCV if y.dtype == bool else SparseRegressorCV
        model = kind(loss=loss, **settings)
    model.set_params(bounds=(-0.6, 0.6)).fit(X, y)
    assert np.isnan(model.validation_.fold_scores[..., :2]).all()
    assert (model.validation_.fold_scores[..., 2:] > 0).all()
    assert model.coef_.sum() == pytest.approx(1)
    assert not model.path_.coefs[:2].any()


@pytest.mark.parametrize("criterion", ["cv", "bic"])
def test_a_choice_among_infeasible_sizes_blames_the_constraints(criterion):
    model = SparseRegressorCV(ks=2, criterion=criterion, constraints=SUM_TO_ONE, bounds=(0, 0.4))
    with pytest.raises(ValueError, match=r"nfeasible.*meets"):
        model.fit(*data_of("squared"))


def test_the_only_feasible_size_wins_though_it_has_room_to_spare():
    X, _ = data_of("squared")
    model = SparseRegressorCV(ks=[0, 5], l2s=0, constraints=SUM_TO_ONE, bounds=(0, 1))
    model.fit(X, 3 * X[:, 0] - X[:, 1:].sum(axis=1))
    np.testing.assert_allclose(model.coef_, np.eye(P)[0], atol=1e-9)


def test_infeasible_subsamples_are_left_out():
    X, y = data_of("squared")
    X[1:, 6] = 0  # constant without the first row, and then its coefficient is zero
    model = SparseRegressor(2, constraints=LinearConstraint(np.eye(P)[6], 1, 1))
    with pytest.warns(ConvergenceWarning, match="of 10 subsamples were left out"):
        found = psfit.selection_frequencies(model, X, y, n_subsamples=10)
    assert 0 < found.n_subsamples < 10
    assert found.frequencies[6] == 1
    with pytest.raises(ValueError, match=r"nfeasible.*meets"):
        psfit.selection_frequencies(model.set_params(k=0), X, y, n_subsamples=3)


def test_the_runners_up_keep_to_the_constraints():
    X, y = data_of("squared")
    limits = {"constraints": rows_of(0), "group_limits": SECTORS}
    listed = psfit.best_subsets(SparseRegressor(3, solver="exact", **limits), X, y, n_best=5)
    fits = {}
    for mask in supports(P, 3, group_limits=SECTORS):
        own = [LinearConstraint(each.A[:, mask], each.lb, each.ub) for each in rows_of(0)]
        if mask.sum() == 3:
            fit = SparseRegressor(3, constraints=own).fit(X[:, mask], y)
            fits[tuple(np.flatnonzero(mask)[fit.support_])] = fit.result_.objective
    assert [tuple(each.get_support(True)) for each in listed] == sorted(fits, key=fits.get)[:5]
    assert {each.result_.status for each in listed} == {"optimal"}


def test_each_output_is_constrained():
    (X, y), (_, other) = data_of("squared"), data_of("squared", 1)
    model = SparseRegressor(3, constraints=rows_of(0), shared_support=False)
    for coef, own in zip(model.fit(X, np.column_stack([y, other])).coef_, (y, other), strict=True):
        alone = SparseRegressor(3, constraints=rows_of(0)).fit(X, own)
        np.testing.assert_allclose(coef, alone.coef_, atol=1e-9)


@pytest.mark.parametrize("solver", ["tracking", "gates", "dipoa"])
def test_other_solvers_refuse(solver):
    with pytest.raises(ValueError, match="need solver 'auto'"):
        SparseRegressor(2, solver=solver, group_limits=SECTORS).fit(*data_of("squared"))


@pytest.mark.parametrize("spread", [1e-9, 1e-7])
def test_a_column_with_almost_no_variance_takes_its_share(spread):
    cp = pytest.importorskip("cvxpy")
    rng = np.random.default_rng(0)
    X, coef = rng.normal(size=(40, P)), cp.Variable(P)
    X[:, 0], y = 0.05 + spread * X[:, 0], X[:, 1:].mean(axis=1) / 2
    limits = {"constraints": [LinearConstraint(np.ones(P), 1, 1)], "bounds": (0, 0.6)}
    best = least(cp.sum_squares(X @ coef + cp.Variable() - y) / 80, coef, 3, **limits)
    model = SparseRegressor(3, solver="exact", **limits).fit(X, y)
    assert_feasible(model.coef_, 3, **limits)
    assert np.mean((model.predict(X) - y) ** 2) / 2 == pytest.approx(best, rel=1e-5)


@pytest.mark.filterwarnings("ignore:The gap stays open")
def test_a_signal_between_two_near_copies_is_not_proven_away():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(40, P)), rng.normal(size=40)
    X[:, 1] = X[:, 0] + 2e-8 * y
    loose = [LinearConstraint(np.eye(P)[-1], -9, 9)]
    result = SparseRegressor(3, solver="exact", constraints=loose).fit(X, y).result_
    assert (result.lower_bound or 0) < 1e-3
