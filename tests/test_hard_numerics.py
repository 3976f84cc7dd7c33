"""Heavy tails, far centres and steep losses, against enumeration."""

import json
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import PolynomialFeatures

import psfit
from psfit.solvers import BiCADMM
from tests.models import KINDS, SURVIVAL, Case, _hinge, loss_of

SEVERAL = ("outputs", "softmax", "one_vs_rest")


def least(data, columns, l2, intercept):
    """By BFGS on orthonormal columns, where far centres do no harm."""
    X, q = data.X[:, columns], 3 if data.kind in SEVERAL else 1
    w, centred = np.full(len(X), 1 / len(X)), intercept or data.kind in SURVIVAL
    Z = X - centred * X.mean(axis=0)
    Z = Z / np.sqrt(np.mean(Z**2, axis=0))
    if data.kind == "hinge":
        return _hinge(
            Z, data.y, w, l2, np.full((2, len(columns)), [[-np.inf], [np.inf]]), intercept
        )
    basis, triangle = np.linalg.qr(np.column_stack([np.ones((len(X), int(intercept))), Z]))
    to_coef = np.linalg.inv(triangle)[int(intercept) :]

    def objective(flat):
        theta = flat.reshape(-1, q)
        with np.errstate(all="ignore"):
            value, slopes = loss_of(data, np.clip(basis @ theta, -300, 300), w)
        gradient = basis.T @ slopes + l2 * to_coef.T @ to_coef @ theta
        total = value + l2 / 2 * np.sum((to_coef @ theta) ** 2) + 1
        return np.log(total), gradient.ravel() / total  # the logarithm tames an exponential

    found = optimize.minimize(objective, np.zeros(basis.shape[1] * q), jac=True, tol=1e-9)
    return np.expm1(found.fun)


def enumerated(data, k, l2, intercept=True):
    supports = combinations(range(data.X.shape[1]), k)
    return min(least(data, list(support), l2, intercept) for support in supports)


def awkward(kind, seed, n=40, p=6):
    rng = np.random.default_rng([seed, list(KINDS).index(kind)])
    X = rng.standard_t(2, size=(n, p))
    X[:, 1:] += 0.7 * X[:, :1]
    scores = np.clip(X[:, :3] @ rng.normal(size=(3, 3)), -6, 6)
    if kind == "poisson":
        y = rng.poisson(np.exp(2 + scores[:, 0])).astype(float)
    elif kind == "gamma":
        y = rng.gamma(2, np.exp(scores[:, 0]))
    elif kind in ("squared", "huber", "outputs"):
        y = (5 + scores + rng.standard_t(2, size=(n, 3)))[
            :, slice(None) if kind == "outputs" else 0
        ]
    elif kind in SURVIVAL:
        y = np.column_stack(
            [np.ceil(20 * rng.exponential(np.exp(-scores[:, 0] / 2))), rng.random(n) < 0.8]
        )
    else:
        classes = 3 if kind in SEVERAL else 2
        y = np.argmax((scores + rng.gumbel(size=(n, 3)))[:, :classes], axis=1)
        y[:classes] = range(classes)
    return Case(kind, X * 10 ** rng.uniform(-2, 2, p) + rng.choice([0, 3, 50], p), y)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("kind", "intercept"),
    [(kind, both) for kind in KINDS for both in (True, False) if not (both and kind in SURVIVAL)],
)
def test_every_loss_on_heavy_tailed_uncentred_columns(kind, intercept, seed):
    data, l2 = awkward(kind, seed), 1e-3
    model = data.fit(2, l2=l2, **{} if kind in SURVIVAL else {"fit_intercept": intercept})
    assert model.result_.status in ("converged", "optimal")
    assert model.result_.objective == pytest.approx(enumerated(data, 2, l2, intercept), rel=1e-5)


@pytest.mark.parametrize(
    ("change", "level"), [(lambda Z: Z + 50, 6), (lambda Z: np.exp(2 * Z), 6), (np.asarray, 12)]
)
def test_large_counts_without_an_intercept(change, level):
    rng = np.random.default_rng(0)
    Z = rng.normal(size=(60, 6))
    data = Case("poisson", change(Z), rng.poisson(np.exp(level + Z[:, 0] / 2)).astype(float))
    found = data.fit(2, l2=0, fit_intercept=False).result_.objective
    assert found == pytest.approx(enumerated(data, 2, 0, intercept=False), rel=1e-5)


@pytest.mark.parametrize("seed", [0, 3])
def test_amounts_that_span_many_orders_of_magnitude(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(60, 6))
    data = Case("gamma", X, rng.gamma(2, np.exp(8 * X[:, 0]) / 2))
    model = data.fit(2, l2=0)
    assert model.support_[0]
    assert model.result_.objective == pytest.approx(enumerated(data, 2, 0), rel=1e-5)


@pytest.mark.parametrize("seed", [5, 8, 17, 34])
def test_amounts_with_outlying_rows(seed):
    rng = np.random.default_rng(seed)
    X = rng.standard_t(3, size=(40, 10))
    data = Case("gamma", X, rng.gamma(2, np.exp((X[:, :4] @ rng.normal(size=4)).clip(-10, 10)) / 2))
    assert data.fit(2, l2=0).result_.objective == pytest.approx(enumerated(data, 2, 0), rel=1e-5)


def test_a_loss_without_curvature_finds_a_clear_signal_and_says_what_it_lacks():
    class Pinball(psfit.losses.Loss):
        def derivatives(self, y, eta):
            slope = 0.2 - (eta < y)
            return slope * (eta - y), slope, 0 * y

    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 6))
    y = X @ [0, 3, 0, 0, -2, 0] + rng.normal(size=100) / 10
    with pytest.warns(ConvergenceWarning, match="smooth"):
        model = psfit.SparseRegressor(2, loss=Pinball(), effort="low").fit(X, y)
    assert model.result_.status == "max_iter"
    assert_allclose(model.coef_, [0, 3, 0, 0, -2, 0], atol=0.1)


@pytest.mark.parametrize("criterion", ["bic", "ebic"])
def test_a_criterion_that_fits_rounding_says_so(criterion):
    X = 8 * np.random.default_rng(1).normal(size=(300, 3))
    X = PolynomialFeatures(4, include_bias=False).fit_transform(X)
    X, y = (np.char.mod("%.6g", a).astype(float) for a in (X, 2.7 * X[:, 1] - 1.3 * X[:, 4]))
    with pytest.warns(ConvergenceWarning, match="k = 2 already fits .* rounding"):
        psfit.SparseRegressorCV(ks=8, criterion=criterion).fit(X, y)


def test_a_subclass_of_a_solver_is_one_and_is_saved_as_its_base(tmp_path):
    @dataclass(frozen=True, kw_only=True)
    class Labelled(BiCADMM):
        label: str = ""

    X = np.random.default_rng(0).normal(size=(40, 5))
    model = psfit.SparseRegressor(1, solver=Labelled(tol=0.01)).fit(X, 2 * X[:, 3])
    assert_allclose(model.coef_, [0, 0, 0, 2, 0], atol=1e-12)
    psfit.save(model, tmp_path / "model.json")
    assert psfit.load(tmp_path / "model.json").solver == BiCADMM(tol=0.01)


def test_a_subclass_of_a_built_in_loss_keeps_its_own_derivatives():
    class Shifted(psfit.losses.Huber):
        def derivatives(self, y, eta):
            return super().derivatives(y + 5, eta)

    data = awkward("huber", 0)
    plain, shifted = (data.fit(2, loss=kind(1.0)) for kind in (psfit.losses.Huber, Shifted))
    assert shifted.intercept_ == pytest.approx(plain.intercept_ + 5)


@pytest.mark.parametrize("name", ["housing", "servo", "auto-mpg", "solarflareC", "forestfires"])
def test_aic_reaches_the_published_value(data_dir, dataset, name):
    published = json.loads((data_dir / "published.json").read_text())["aic"]["sets"][name]
    X, y = dataset(f"aic_{name}")
    model = psfit.SparseRegressorCV(criterion="aic", l2s=0).fit(X, y)
    squares = np.sum((model.predict(X) - y) ** 2) / y.var(ddof=1)
    assert len(y) * np.log(squares) + 2 * model.k_ <= published["published"]["objective"] + 1e-4
