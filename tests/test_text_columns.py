"""Text columns of few and of many levels, against their indicators written out."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LinearRegression, LogisticRegression, PoissonRegressor, Ridge
from sklearn.preprocessing import scale

import psfit
from psfit import SparseClassifier, SparseCox, SparseRegressor, SparseRegressorCV

# Written out, as codes, and too many for a square Hessian.
LEVELS = [4, 20, 150]


def table(n_levels, seed=0, n=1500, strength=0.7):
    """Columns that the levels explain not at all, in part and wholly; and a linear predictor."""
    rng = np.random.default_rng(seed)
    codes = rng.permutation(np.arange(n) % n_levels)
    effect, place = rng.normal(size=(2, n_levels))
    X = pd.DataFrame(rng.normal(size=(n, 4)), columns=list("abcd"))
    X["b"] += X["a"] + place[codes]
    X["town"] = [f"t{code:03}" for code in codes]
    X["latitude"] = (place + effect)[codes]
    X["kind"] = rng.choice(["x", "y", "z"], n)
    eta = X.iloc[:, :4] @ (0.4 * rng.normal(size=4)) + 0.3 * (X["kind"] == "y")
    return X, (eta + strength * effect[codes]).to_numpy(), rng


def written_out(X, drop_first=False):
    return pd.get_dummies(X, drop_first=drop_first, dtype=float).to_numpy()


@pytest.mark.parametrize("n_levels", LEVELS)
@pytest.mark.parametrize("n_outputs", [1, 3])
def test_a_ridge_acts_on_every_level(n_levels, n_outputs):
    X, eta, rng = table(n_levels)
    y = np.squeeze(eta[:, None] + rng.normal(size=(len(X), n_outputs)))
    model, Z = SparseRegressor(7, l2=0.3).fit(X, y), scale(written_out(X))
    assert_allclose(model.predict(X), Ridge(0.3 * len(X)).fit(Z, y).predict(Z), atol=1e-7)
    assert len(model.coef_names_) == 5 + n_levels - 1 + 2


@pytest.mark.parametrize("n_levels", LEVELS)
@pytest.mark.parametrize("n_classes", [2, 3])
def test_classes_match_scikit_learn(n_levels, n_classes):
    X, eta, rng = table(n_levels)
    y = np.digitize(eta + rng.logistic(size=len(X)), [0, 1][: n_classes - 1])
    model, Z = SparseClassifier(7, l2=1e-3).fit(X, y), scale(written_out(X))
    truth = LogisticRegression(C=1e3 / len(X), solver="newton-cg", tol=1e-11).fit(Z, y)
    assert_allclose(model.predict_proba(X), truth.predict_proba(Z), atol=1e-5)


@pytest.mark.parametrize("n_levels", LEVELS)
def test_counts_and_survival_match_statsmodels(n_levels):
    X, eta, rng = table(n_levels)
    X = X[["a", "b", "c", "d", "town", "kind"]]
    Z, offset = written_out(X, drop_first=True), rng.random(len(X))
    y = rng.poisson(np.exp(1 + eta + offset))
    truth = sm.GLM(y, sm.add_constant(Z), sm.families.Poisson(), offset=offset).fit(tol=1e-12)
    model = SparseRegressor(6, loss="poisson").fit(X, y, offset=offset)
    assert_allclose([model.intercept_, *model.coef_], truth.params, atol=1e-6)
    X, Z, times = X[:600], Z[:600], rng.exponential(np.exp(-eta))[:600]
    model = SparseCox(6).fit(X, np.column_stack([times, np.ones(600)]))
    score = sm.PHReg(times, Z[:, Z.any(axis=0)]).score(model.coef_)
    assert np.abs(score).max() < 1e-4


@pytest.mark.parametrize("n_levels", LEVELS)
def test_without_an_intercept_every_level_has_a_coefficient(n_levels):
    X, eta, _ = table(n_levels)
    model = SparseRegressor(1, fit_intercept=False).fit(X[["town"]], 10 + eta)
    means = pd.Series(10 + eta).groupby(X["town"]).mean()
    assert list(model.coef_names_) == list("town=" + means.index)
    assert_allclose(model.coef_, means, atol=1e-7)
    assert model.intercept_ == 0


@pytest.mark.parametrize("n_levels", LEVELS)
@pytest.mark.parametrize("standardize", [True, False])
def test_the_names_of_levels_do_not_matter(n_levels, standardize):
    X, eta, rng = table(n_levels)
    y, other = eta + rng.normal(size=len(X)), X.replace({"t000": "zz", "x": "zz"})
    model = SparseRegressor(3, l2=0.01, standardize=standardize)
    assert_allclose(model.fit(X, y).predict(X), model.fit(other, y).predict(other), atol=1e-7)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("loss", ["squared", "poisson"])
def test_many_levels_match_enumeration(seed, loss):
    X, eta, rng = table(140, seed, 900, strength=[0.1, 0.5][seed % 2])
    X = X.drop(columns="d")
    y = eta + rng.normal(size=len(X)) if loss == "squared" else rng.poisson(np.exp(eta))
    k, l2 = 1 + seed // 2, 0.01

    def objective(names):
        Z = scale(written_out(X[list(names)]))
        if loss == "squared":
            fit = Ridge(l2 * len(X)).fit(Z, y)
            return np.mean((y - fit.predict(Z)) ** 2) / 2 + l2 * fit.coef_ @ fit.coef_ / 2
        fit = PoissonRegressor(alpha=l2, solver="newton-cholesky", tol=1e-10).fit(Z, y)
        mean = fit.predict(Z)
        return np.mean(mean - y * np.log(mean)) + l2 * fit.coef_ @ fit.coef_ / 2

    model = SparseRegressor(k, loss=loss, l2=l2).fit(X, y)
    assert tuple(X.columns[model.support_]) == min(combinations(X, k), key=objective)


def test_a_column_that_the_levels_span_is_not_chosen_beside_them():
    X, eta, rng = table(150)
    model = SparseRegressor(6).fit(X, eta + rng.normal(size=len(X)))
    assert list(X.columns[~model.support_]) == ["latitude"]


def test_two_columns_of_many_levels():
    X, eta, rng = table(150)
    shop = rng.permutation(np.arange(len(X)) % 130)
    X = X.assign(shop=pd.Categorical(shop))[["a", "b", "town", "shop"]]
    y = eta + np.sin(shop) + rng.normal(size=len(X))
    truth = LinearRegression().fit(Z := written_out(X), y).predict(Z)
    assert_allclose(SparseRegressor(4).fit(X, y).predict(X), truth, atol=1e-5)
    for k in (1, 2, 3):
        fits = (written_out(X[list(names)]) for names in combinations(X, k))
        best = max(LinearRegression().fit(Z, y).score(Z, y) for Z in fits)
        assert SparseRegressor(k).fit(X, y).score(X, y) == pytest.approx(best)


def test_a_level_without_counts_is_pointed_out():
    X, eta, rng = table(150)
    y = rng.poisson(np.exp(1 + eta)) * (X["town"] != "t007")
    with pytest.warns(ConvergenceWarning, match="single out the zero counts"):
        model = SparseRegressor(2, loss="poisson").fit(X, y)
    assert model.predict(X)[X["town"] == "t007"].max() < 1e-6
    assert model.result_.status == "converged"


@pytest.mark.parametrize("n_levels", LEVELS)
def test_bounds_limit_the_differences_from_the_reference(n_levels):
    X, eta, _ = table(n_levels)
    X = X[["a", "b", "town"]]
    with pytest.warns(UserWarning, match="reference level, 't000'"):
        model = SparseRegressor(3, bounds=(0, None)).fit(X, eta)
    truth = LinearRegression(positive=True).fit(written_out(X, drop_first=True), eta)
    assert_allclose(model.coef_, truth.coef_, atol=1e-5)


@pytest.mark.parametrize("n_levels", LEVELS)
@pytest.mark.parametrize("solver", ["bicadmm", "tracking", "gates", "exact"])
def test_every_solver_on_three_agents(n_levels, solver):
    X, eta, rng = table(n_levels)
    X, y = X.drop(columns="latitude"), eta + 0.3 * rng.normal(size=len(X))
    alone, parts = SparseRegressor(2, l2=0.01).fit(X, y), np.split(np.arange(len(X)), [90, 800])

    def fit(comm):
        rows = parts[comm.rank]
        model = SparseRegressor(2, l2=0.01, solver=solver, comm=comm)
        return model.fit(X.iloc[rows], y[rows]).coef_

    assert_allclose(psfit.run_agents(3, fit)[2], alone.coef_, atol=1e-6)


@pytest.mark.parametrize("n_levels", LEVELS)
def test_streamed_and_resumed_fits_are_the_same(n_levels, tmp_path):
    X, eta, rng = table(n_levels, n=4000)
    X = X.join(pd.DataFrame(rng.normal(size=(len(X), 30))).add_prefix("noise"))
    y = rng.poisson(np.exp(1 + eta))
    X.assign(y=y).to_parquet(tmp_path / "a.parquet")
    model = SparseRegressor(3, loss="poisson", l2=1e-3)
    expected = model.fit(X, y).predict(X)
    on_disk, _ = psfit.read(tmp_path / "a.parquet", target="y", max_memory="4M")
    assert not isinstance(on_disk, pd.DataFrame)
    assert_allclose(model.fit(on_disk, y).predict(on_disk), expected, rtol=1e-6)
    model.set_params(checkpoint=tmp_path / "progress")
    for _ in range(2):
        assert_allclose(model.fit(X, y).predict(X), expected, rtol=1e-6)


@pytest.mark.parametrize("n_levels", LEVELS)
def test_a_path_and_its_folds_match_single_fits(n_levels):
    X, eta, rng = table(n_levels)
    y, half = eta + rng.normal(size=len(X)), np.arange(len(X)) < 1100
    split = [(np.flatnonzero(half), np.flatnonzero(~half))]
    tuned = SparseRegressorCV(ks=[1, 2, 4], l2s=0.05, cv=split).fit(X, y)
    for k, score in zip([1, 2, 4], tuned.validation_.scores[0], strict=True):
        model = SparseRegressor(k, l2=0.05)
        assert_allclose(tuned.path_.estimator(k).coef_, model.fit(X, y).coef_, atol=1e-6)
        errors = model.fit(X[half], y[half]).predict(X[~half]) - y[~half]
        assert score == pytest.approx(np.mean(errors**2) / 2, rel=1e-4)


def test_thousands_of_levels_are_fitted_but_an_identifier_is_refused():
    X, eta, rng = table(4000, n=12_000)
    y = eta + rng.normal(size=len(X))
    model = SparseRegressor(1).fit(X, y)
    assert_allclose(model.predict(X), pd.Series(y).groupby(X["town"]).transform("mean"), atol=1e-6)
    with pytest.raises(ValueError, match=r"'town' has 4000 different values.*identifier"):
        model.fit(X.drop_duplicates("town"), y[:4000])
