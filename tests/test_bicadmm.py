"""The solver's settings, limits and reports."""

from itertools import pairwise

import numpy as np
import pytest
from scipy import special
from sklearn.exceptions import ConvergenceWarning

from psfit import SparseRegressor
from psfit.comm.base import Communicator
from psfit.problems import proximal
from psfit.problems.first_pass import Specification, build_problem
from psfit.problems.losses import LOSSES
from psfit.problems.synthetic import planted
from psfit.solvers import BiCADMM
from tests import models
from tests.truth import assert_same_model, estimator, problem


@pytest.mark.parametrize("penalty", [None, 1e-4, 1e3])
def test_the_bare_iteration_adapts_from_any_penalty(loss, penalty):
    data, states = planted(800, 40, 5, loss=loss, correlation=0.3, snr=10), []
    bare = BiCADMM.bare(rho_c=penalty, rho_b=penalty and penalty / 100, callback=states.append)
    model = estimator(loss, 5, solver=bare).fit(data.X, data.y)
    np.testing.assert_array_equal(model.support_, data.coef != 0)
    assert model.result_.method == "bicadmm (consensus)"
    assert len(states) < 300
    assert len({(state.rho_c, state.rho_b) for state in states}) > 1


@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("kind", ["squared", "outputs", "logistic"])
def test_a_wide_shard_takes_exact_proximal_steps(kind, standardize):
    case, states = models.case(kind, n=30, p=2100, weighted=True), []
    case.X *= np.linspace(1, 3, 2100)
    solver = BiCADMM.bare(rho_c=0.02, tol=1e-5, max_iter=25, callback=states.append)
    with pytest.warns(ConvergenceWarning):
        case.fit(3, solver=solver, standardize=standardize)
    assert len({state.rho_c for state in states}) > 1
    weights, y = case.by_row["sample_weight"], case.y.reshape(30, -1)
    weights = weights[:, None] / weights.sum()
    Z = case.X - weights.T @ case.X
    Z /= (spread := np.sqrt(weights.T @ Z**2))
    ridge = 0.02 / (np.ones((2100, 1)) if standardize else spread.T**2)
    if kind == "logistic":
        Z, ridge = np.c_[np.ones(30), Z], np.r_[[[0]], ridge]
    for before, after in pairwise(states):
        x, centre = (v.reshape(len(ridge), -1) for v in (after.x, before.z - before.u))
        slopes = special.expit(Z @ x) - y if kind == "logistic" else Z @ x - (y - weights.T @ y)
        gradient = Z.T @ (weights * slopes) + ridge * x + before.rho_c * (x - centre)
        assert np.abs(gradient).max() < 1e-6


def test_the_bare_iteration_ends_on_the_refit_of_its_support():
    X, y = problem("squared")
    X, states = (X - X.mean(0)) / X.std(0), []
    model = SparseRegressor(4, l2=0.1, solver=BiCADMM.bare(tol=1e-10, callback=states.append))
    np.testing.assert_allclose(states[-1].z if model.fit(X, y) else None, model.coef_, atol=1e-8)
    last = [step for step in model.result_.history if step.phase == "admm"][-1]
    assert set(last.residuals) == {"consensus", "dual", "bilinear"}


@pytest.mark.parametrize("widest_hessian", [5, 2048])
@pytest.mark.parametrize("scale", [1.0, 300.0])
def test_fixed_steps_settle_on_the_exact_proximal_point(monkeypatch, loss, widest_hessian, scale):
    monkeypatch.setattr(proximal, "_LARGEST_LOCAL_HESSIAN", widest_hessian)
    local = build_problem(
        *problem(loss), None, Communicator(), Specification(loss=LOSSES[loss]), k=4, l2=0
    ).local
    ridge, centre = np.full(local.size, 0.01), scale * np.linspace(-1, 1, local.size)
    stepped = proximal.SteppedProximal(local, ridge)
    for _ in range(300):
        x = stepped(centre, 0.1)
    optimality = local.gradient(local.row_terms(x)[1]) + ridge * x + 0.1 * (x - centre)
    np.testing.assert_allclose(optimality, 0, atol=1e-8)


def test_the_bare_iteration_respects_groups_and_forced_columns(loss):
    X, y = problem(loss, n=400)
    groups = np.arange(12) % 4
    model = estimator(loss, 2, feature_groups=groups, include=[3], solver=BiCADMM.bare()).fit(X, y)
    assert model.support_.sum() == 6
    assert model.support_[groups == 3].all()


@pytest.mark.parametrize("route", ["consensus", "auto"])
def test_running_out_of_iterations_warns(loss, route):
    model = estimator(loss, 4, solver=BiCADMM(route=route, max_iter=2, perturb=False))
    with pytest.warns(ConvergenceWarning, match="max_iter=2"):
        model.fit(*problem(loss))
    assert model.result_.status == "max_iter"
    assert model.support_.sum() == 4


def test_each_part_only_improves_a_hard_problem():
    X, y = problem("squared", n=50, p=400, k=10, correlation=0.9)
    solvers = [BiCADMM.bare(), BiCADMM(perturb=False), BiCADMM()]
    bare, swapped, perturbed = (
        SparseRegressor(8, solver=s).fit(X, y).result_.objective for s in solvers
    )
    assert bare > swapped > perturbed


def test_results_repeat_whatever_the_threads():
    X, y = problem("squared", n=50, p=400, k=10, correlation=0.9)
    one, two = (SparseRegressor(8, effort="low", n_threads=n).fit(X, y) for n in (1, 2))
    assert_same_model(one, two)
    assert len(one.result_.history) == len(two.result_.history)


def test_effort_and_seed_steer_the_search():
    X, y = problem("squared", n=50, p=1000, k=10, correlation=0.9)
    low = [SparseRegressor(10, effort="low", random_state=seed).fit(X, y) for seed in range(3)]
    objectives = {model.result_.objective for model in low}
    assert len(objectives) > 1
    assert SparseRegressor(10).fit(X, y).result_.objective < max(objectives)


@pytest.mark.parametrize("seed", range(2))
def test_high_effort_goes_on_from_normal_effort(seed):
    X, y = problem("logistic", n=40, p=60, k=6, correlation=0.9, seed=seed)
    normal, high = (
        estimator("logistic", 4, effort=e).fit(X, y).result_ for e in ("normal", "high")
    )
    steps = [step.objective for step in normal.history[:-1]]
    assert [step.objective for step in high.history[: len(steps)]] == steps
    assert high.objective <= normal.objective * (1 + 1e-9)


def test_a_time_limit_still_gives_a_whole_model(loss, solver):
    model = estimator(loss, 4, solver=solver, time_limit=1e-9).fit(*problem(loss))
    assert model.result_.status == "time_limit"
    assert model.support_.sum() == 4


def test_a_warm_start_keeps_a_better_support():
    X, y = problem("squared", n=50, p=400, k=10, correlation=0.9)
    model = SparseRegressor(8).fit(X, y)
    best = model.result_.objective
    model.set_params(solver=BiCADMM(perturb=False), warm_start=True)
    assert model.fit(X, y).result_.objective == pytest.approx(best)
    assert model.set_params(k=3).fit(X, y).support_.sum() == 3
    assert model.set_params(k=8, warm_start=False).fit(X, y).result_.objective > best


def test_the_result_says_what_ran_and_claims_no_proof(capsys):
    result = SparseRegressor(4, verbose=True).fit(*problem("squared", p=600)).result_
    assert result.method == "working set + swaps + perturbation"
    assert (result.status, result.lower_bound, result.gap) == ("converged", None, None)
    assert (result.traffic.rounds, result.traffic.bytes) == (0, 0)
    assert {"first pass", "swaps", "perturbation"} < set(result.phases)
    assert result.history[-1].objective == result.objective
    printed = capsys.readouterr()
    assert "objective" in printed.err
    assert not printed.out


@pytest.mark.parametrize(
    "settings",
    [
        {"route": "x"},
        {"rho_c": 0},
        {"rho_b": -1},
        {"tol": np.nan},
        {"max_iter": 0},
        {"swaps": False},
        {"adapt": 1},
    ],
)
def test_bad_settings_are_refused_by_name(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        BiCADMM(**settings)
