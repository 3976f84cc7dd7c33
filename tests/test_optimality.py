"""Fits against enumeration, scikit-learn and published answers."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.optimize import nnls
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.preprocessing import StandardScaler

from psfit import SparseClassifier, SparseRegressor
from psfit.problems.synthetic import planted
from psfit.solvers import BiCADMM
from tests.truth import assert_same_model, enumerated, estimator, objective_on, problem


def random_case(loss, seed):
    """Correlated columns in odd units, with a random choice of the options."""
    rng = np.random.default_rng(seed)
    X, y = problem(loss, n=50, p=10, k=5, seed=seed, correlation=0.9, snr=2)
    X = X * rng.uniform(0.2, 5, 10) + rng.normal(size=10)
    options = {
        "fit_intercept": bool(rng.random() < 0.7),
        "standardize": bool(rng.random() < 0.7),
        "include": [int(rng.integers(10))] if rng.random() < 0.3 else [],
    }
    groups = rng.permutation(np.arange(10) % 7) if rng.random() < 0.4 else None
    weights = rng.uniform(0.1, 3, 50) if rng.random() < 0.5 else None
    l2 = rng.choice([0.01, 0.3] if loss == "logistic" else [0, 0, 0.01, 0.3])
    return X, y, int(rng.integers(2, 6)), l2, groups, weights, options


@pytest.mark.parametrize("seed", range(25))
def test_reaches_the_enumerated_optimum(loss, solver, seed):
    X, y, k, l2, groups, weights, options = random_case(loss, seed)
    model = estimator(loss, k, l2=l2, solver=solver, feature_groups=groups, **options)
    if seed % 5 and loss == "squared":  # no proof then makes up for a fault of the search
        model.set_params(effort="low")
    model.fit(sparse.csr_array(X) if seed % 3 == 0 else X, y, weights)
    best = enumerated(X, y, k, loss, l2, groups, weights=weights, **options)
    assert model.result_.objective == pytest.approx(best, rel=1e-8)
    assert model.support_[options["include"]].all()
    assert model.result_.status in ("converged", "optimal")


@pytest.mark.parametrize("seed", range(5))
def test_the_numpy_fallback_finds_the_same_model(loss, solver, seed, request):
    X, y, k, l2, groups, weights, options = random_case(loss, seed)
    X = sparse.csc_array(X) if seed % 2 else X
    settings = {"l2": l2, "solver": solver, "feature_groups": groups, **options}
    compiled = estimator(loss, k, **settings).fit(X, y, weights)
    request.getfixturevalue("numpy_kernels")
    assert_same_model(estimator(loss, k, **settings).fit(X, y, weights), compiled)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_no_single_swap_helps(loss, grouped, seed):
    X, y = problem(loss, n=300, p=180, k=6, seed=seed, correlation=0.9)
    groups = np.arange(180) // (2 if grouped else 1)
    model = estimator(loss, 4, feature_groups=groups, include=[7], solver=BiCADMM(perturb=False))
    chosen = set(groups[model.fit(X, y).support_])
    assert len(chosen) == 4
    supports = [chosen - {i} | {j} for i in chosen - {groups[7]} for j in set(groups)]
    columns = [np.flatnonzero(np.isin(groups, list(support))) for support in supports]
    best = min(objective_on(support, X, y, loss, model.l2) for support in columns)
    assert model.result_.objective == pytest.approx(best, rel=1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_a_noisy_copy_gives_way_to_its_original(loss, seed):
    data = planted(3000, 1500, 20, loss=loss, seed=seed, snr=20)
    noisy = data.X[:, data.coef != 0] + 0.5 * np.random.default_rng(seed).normal(size=(3000, 20))
    X, model = np.hstack([noisy, data.X]), estimator(loss, 20, warm_start=True, effort="low")
    assert model.fit(np.hstack([noisy, 0 * data.X]), data.y).support_[:20].all()
    best = objective_on(20 + np.flatnonzero(data.coef), X, data.y, loss, model.l2)
    assert model.fit(X, data.y).result_.objective <= best * (1 + 1e-9)


@pytest.mark.parametrize("seed", range(6))
def test_groups_whose_gain_the_bounds_forbid_do_not_crowd_out_one_that_helps(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(300, 400))
    y = 1.8 * X[:, 399] - X[:, :320:4].sum(axis=1) + rng.normal(size=300)
    model = SparseRegressor(1, feature_groups=np.arange(400) // 4, bounds=(0, None)).fit(X, y)
    lengths = [nnls(part - part.mean(axis=0), y - y.mean())[1] for part in np.hsplit(X, 100)]
    assert model.result_.objective == pytest.approx(min(lengths) ** 2 / 600)


def test_recovers_a_planted_support_through_a_working_set(loss, solver):
    data = planted(2000, 1500, 8, loss=loss, snr=10)
    model = estimator(loss, 8, solver=solver).fit(data.X, data.y)
    np.testing.assert_array_equal(model.support_, data.coef != 0)
    assert model.result_.passes < 10


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_without_a_limit_it_equals_scikit_learn(solver, fit_intercept):
    X, y = problem("squared")
    X, weights = X * np.arange(1, 13) + 3, np.linspace(0.5, 2, len(y))
    shared = {"fit_intercept": fit_intercept}
    ours = {"solver": solver, "standardize": False, **shared}
    pairs = [
        (SparseRegressor(12, **ours), LinearRegression(**shared), y),
        (SparseRegressor(99, l2=0.5, **ours), Ridge(0.5 * weights.sum(), **shared), y),
        (
            SparseClassifier(12, l2=0.1, **ours),
            LogisticRegression(C=10 / weights.sum(), solver="newton-cholesky", tol=1e-13, **shared),
            y > 0,
        ),
    ]
    for model, peer, target in pairs:
        model.fit(X, target, weights), peer.fit(X, target, weights)
        assert_allclose(model.coef_, peer.coef_, atol=1e-8, strict=True)
        assert_allclose(model.intercept_, peer.intercept_, atol=1e-8)


def test_standardize_equals_a_scaler_in_front(loss):
    X, y = problem(loss)
    X = X * np.arange(1, 13) + 3
    scaler = StandardScaler().fit(X)
    model = estimator(loss, 4, l2=0.2).fit(X, y)
    scaled = estimator(loss, 4, l2=0.2, standardize=False).fit(scaler.transform(X), y)
    assert_allclose(model.coef_ * scaler.scale_, scaled.coef_, atol=1e-10)


def test_a_support_too_large_for_a_tableau_is_fitted_by_consensus(monkeypatch, loss):
    for module in ("search", "working_set"):
        monkeypatch.setattr(f"psfit.solvers.search.{module}.LARGEST_FACTOR", 3)
    monkeypatch.setattr("psfit.problems.proximal._LARGEST_LOCAL_HESSIAN", 3)
    X, y = problem(loss, n=2000, p=300, k=6, correlation=0.3)
    model = estimator(loss, 6).fit(X, y)
    assert model.result_.method == "working set + bicadmm (consensus)"
    monkeypatch.undo()
    assert_same_model(model, estimator(loss, 6).fit(X, y))


def test_hitters_matches_exhaustive_search_at_every_size(data_dir, dataset, solver):
    X, y = dataset("hitters")
    subsets = json.loads((data_dir / "best_subsets.json").read_text())["hitters"]["subsets"]
    assert len(subsets) == 19
    for best in subsets:
        model = SparseRegressor(best["k"], solver=solver).fit(X, y)
        assert model.get_support(indices=True).tolist() == best["indices"]
        assert_allclose(model.coef_[model.support_], best["coef"], rtol=1e-8)
        assert model.result_.objective == pytest.approx(best["rss"] / 2 / len(y))


def test_hard_real_cases_are_never_behind_a_peer(data_dir, dataset):
    excess = []
    for case in json.loads((data_dir / "best_known.json").read_text())["cases"]:
        model = estimator(case["loss"], case["k"], l2=case["l2"]).fit(*dataset(case["data"]))
        assert model.result_.objective <= min(case["peers"].values()) * (1 + 1e-9), case
        excess.append(model.result_.objective / case["best_known"] - 1)
    assert np.mean(excess) < 0.005


@pytest.mark.parametrize("seed", [24, 1072])
def test_a_small_classifier_does_not_trust_its_quadratic_model(seed):
    """With these seeds every descent in that model agrees on a support that is 1.5% too high."""
    X, y = problem("logistic", n=100, p=20, k=6, seed=seed, correlation=0.9, snr=2)
    found = SparseClassifier(3, l2=1e-4).fit(X, y).result_.objective
    assert found == pytest.approx(enumerated(X, y, 3, "logistic", 1e-4), rel=1e-8)


def test_a_tiny_regression_is_proved_without_the_admm():
    data = planted(100, 20, 10, snr=0.5, seed=0)
    quick, full = (SparseRegressor(10, solver=s).fit(data.X, data.y) for s in ("auto", "bicadmm"))
    assert quick.result_.method == "working set + swaps + proof"
    assert quick.result_.status == "optimal"
    assert_allclose(quick.coef_, full.coef_)
