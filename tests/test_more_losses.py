"""The quantile, Tweedie, negative binomial and ordinal losses, against independent fits."""

import json
from functools import cache
from itertools import combinations

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse, special, stats
from sklearn.base import clone
from sklearn.linear_model import QuantileRegressor
from sklearn.metrics import mean_pinball_loss, mean_tweedie_deviance
from sklearn.model_selection import KFold
from statsmodels.miscmodels.ordinal_model import OrderedModel

import psfit
from psfit import SparseClassifier, SparseRegressor, run_agents
from psfit.losses import NegativeBinomial, Quantile, Tweedie
from psfit.problems.synthetic import planted
from tests.truth import assert_same_model

LOSSES = {
    "quantile": Quantile(0.8),
    "tweedie": Tweedie(1.3),
    "given dispersion": NegativeBinomial(0.5),
    "negative_binomial": "negative_binomial",
    "ordinal": "ordinal",
}
every_kind = pytest.mark.parametrize("kind", LOSSES)


def drawn(kind, n=120, p=7, seed=0):
    data, rng = planted(n, p, 3, correlation=0.6, seed=seed), np.random.default_rng(seed)
    X = data.X + rng.normal(size=p)
    eta = 0.8 * stats.zscore(X @ data.coef)
    if kind == "quantile":
        return X, eta + rng.standard_t(3, n)
    if kind == "tweedie":
        return X, rng.gamma(rng.poisson(np.exp(eta)), 3.0)
    if kind == "ordinal":
        return X, np.digitize(2 * eta + rng.logistic(size=n), [-1.5, 0, 2])
    return X, rng.poisson(np.exp(1 + eta) * rng.gamma(2, 0.5, n))


def estimator(kind, k=3, *, tuned=False, **settings):
    name = ("SparseClassifier" if kind == "ordinal" else "SparseRegressor") + "CV" * tuned
    size = {"ks": k, "l2s": 0.0} if tuned else {"k": k, "l2": 0.0}
    return getattr(psfit, name)(loss=LOSSES[kind], **size | settings)


def row_losses(kind, y, eta, own):
    """`own` is the dispersion, or the thresholds."""
    if kind == "quantile":
        return np.maximum(0.8 * (y - eta), 0.2 * (eta - y))
    if kind == "tweedie":
        return y * np.exp(-0.3 * eta) / 0.3 + np.exp(0.7 * eta) / 0.7 - y**0.7 / 0.21
    if kind == "ordinal":
        cuts = np.concatenate([[-np.inf], own, [np.inf]])
        return -np.log(special.expit(cuts[y + 1] - eta) - special.expit(cuts[y] - eta))
    size = 2.0 if kind == "given dispersion" else 1 / own
    given = stats.nbinom.logpmf(y, size, size / (size + y))
    perfect = given if kind == "given dispersion" else stats.poisson.logpmf(y, y)
    return perfect - stats.nbinom.logpmf(y, size, size / (size + np.exp(eta)))


def losses_of(model, kind, X, y):
    own = getattr(model, "thresholds_", getattr(model, "dispersion_", None))
    return row_losses(kind, y, X @ model.coef_.ravel() + model.intercept_, own)


def least_objective(kind, X, y, weights, l2=0.0):
    """By a linear program, or by BFGS on the textbook formula."""
    w, p = weights / weights.sum(), X.shape[1]
    if kind == "quantile":
        fit = QuantileRegressor(quantile=0.8, alpha=0).fit(X, y, weights)
        return mean_pinball_loss(y, fit.predict(X), alpha=0.8, sample_weight=w)
    Z = (X - w @ X) / np.sqrt(w @ (X - w @ X) ** 2)

    def objective(x):
        own = np.append(0, np.exp(x[p + 1 :]).cumsum()) if kind == "ordinal" else np.exp(x[-1])
        return w @ row_losses(kind, y, Z @ x[:p] + x[p], own) + l2 * x[:p] @ x[:p] / 2

    return optimize.minimize(objective, np.zeros(p + 2 + (kind == "ordinal"))).fun


@cache
def published(folder):
    return json.loads((folder / "published.json").read_text())


def test_engels_published_quantile_fits(data_dir):
    frame, known = pd.read_csv(data_dir / "engel.csv"), published(data_dir)["engel"]
    X, y = frame[["income"]], frame["foodexp"]
    median = SparseRegressor(1, loss="quantile").fit(X, y)
    expected = known["median"]["intercept"], known["median"]["slope"]
    assert_allclose([median.intercept_, *median.coef_], expected, rtol=1e-6)
    for tau, *expected in zip(
        *map(known["centred"].get, ("tau", "intercept", "slope")), strict=True
    ):
        model = SparseRegressor(1, loss=Quantile(tau)).fit(X - X.mean(), y)
        assert_allclose([model.intercept_, *model.coef_], expected, rtol=0, atol=5.1e-4)


def test_the_published_ordinal_fit_of_wine(data_dir):
    frame, known = pd.read_csv(data_dir / "wine_ordinal.csv"), published(data_dir)["wine_ordinal"]
    X, y = frame[["temp", "contact"]], frame["rating"]
    model = SparseClassifier(2, loss="ordinal", l2=0).fit(X, y)
    assert_allclose(model.coef_[0], list(known["coefficients"].values()), atol=5e-5)
    assert_allclose(model.thresholds_, known["thresholds"], atol=5e-5)
    likelihood = model.predict_log_proba(X)[np.arange(len(y)), y - 1].sum()
    assert likelihood == pytest.approx(known["log_likelihood"], abs=5e-3)
    chosen = psfit.SparseClassifierCV(loss="ordinal", l2s=0, criterion="aic").fit(X, y)
    assert chosen.validation_.scores[0, -1] == pytest.approx(known["aic"], abs=5e-3)


@pytest.mark.parametrize("power", [1, 1.05, 1.5, 1.95, 2])
def test_tweedie_is_statsmodels(power):
    (X, y), rng = drawn("tweedie", 300), np.random.default_rng(1)
    y, weights, offset = 1000 * y + (power == 2), rng.uniform(0.5, 2, 300), rng.normal(size=300) / 3
    model = SparseRegressor(7, loss=Tweedie(power)).fit(X, y, weights, offset=offset)
    family = sm.families.Tweedie(var_power=power) if power > 1 else sm.families.Poisson()
    fit = sm.GLM(y, sm.add_constant(X), family, offset, var_weights=weights).fit(tol=1e-14)
    assert_allclose([model.intercept_, *model.coef_], fit.params, atol=1e-6)
    mean = model.predict(X, offset=offset)
    deviance = mean_tweedie_deviance(y, mean, sample_weight=weights, power=power)
    assert model.result_.objective == pytest.approx(deviance / 2)


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_the_negative_binomial_is_statsmodels(fit_intercept):
    X, y = drawn("negative_binomial", 700)
    A, offset = sm.add_constant(X) if fit_intercept else X, np.linspace(-0.3, 0.3, 700)
    model = SparseRegressor(7, loss=NegativeBinomial(), fit_intercept=fit_intercept)
    model.fit(X, y, offset=offset)
    truth = sm.NegativeBinomial(y, A, offset=offset)
    start = truth.fit(disp=0, maxiter=200).params
    found = [model.intercept_] * fit_intercept + [*model.coef_, model.dispersion_]
    assert_allclose(found, truth.fit(start, method="newton", disp=0).params, atol=1e-7)
    model.set_params(loss=NegativeBinomial(0.2)).fit(X, y, offset=offset)
    fit = sm.GLM(y, A, sm.families.NegativeBinomial(alpha=0.2), offset).fit(tol=1e-14)
    assert_allclose(model.coef_, fit.params[-7:], atol=1e-6)
    assert model.dispersion_ == 0.2


def test_counts_that_vary_little_give_the_poisson_fit():
    X, _ = drawn("negative_binomial")
    y = np.random.default_rng(0).binomial(40, special.expit(X[:, 0] - X[:, 5]) / 2 + 0.3)
    model, plain = (SparseRegressor(2, loss=x).fit(X, y) for x in ("negative_binomial", "poisson"))
    assert model.dispersion_ < 1e-6
    assert_same_model(model, plain, 1e-6)


@pytest.mark.parametrize("n_classes", [2, 4])
def test_ordinal_probabilities_are_statsmodels(n_classes):
    X, y = drawn("ordinal", 700)
    model = estimator("ordinal", 7).fit(X, y := np.minimum(y, n_classes - 1))
    fit = OrderedModel(y, X, distr="logit").fit(method="newton", disp=0)
    assert_allclose(model.predict_proba(X), fit.predict(X), atol=1e-5)
    assert_allclose(model.thresholds_, fit.model.transform_threshold_params(fit.params)[1:-1], 1e-4)
    assert_array_equal(model.predict(X), model.predict_proba(X).argmax(axis=1))
    assert np.isfinite(model.predict_log_proba(1e4 * X)).all()


@every_kind
@pytest.mark.parametrize(("k", "l2"), [(2, 0.0), (4, 0.05)])
def test_a_subset_is_the_enumerated_one(kind, k, l2):
    (X, y), l2 = drawn(kind, 80, 6, seed=k), l2 * (kind != "quantile")
    weights = np.random.default_rng(k).uniform(0.2, 2, 80)
    best = min(least_objective(kind, X[:, s], y, weights, l2) for s in combinations(range(6), k))
    for solver in ["auto"] + ["exact"] * (kind != "negative_binomial" and l2 > 0):
        model = estimator(kind, k, l2=l2, solver=solver)
        result = model.fit(sparse.csr_array(X) if l2 else X, y, weights).result_
        assert result.objective == pytest.approx(best, rel=1e-6)
        assert solver == "auto" or result.status == "optimal"


@every_kind
def test_a_working_set_finds_the_planted_features(kind):
    X, y = drawn(kind, 700, 900)
    model = estimator(kind, effort="low").fit(X, y)
    assert_array_equal(model.support_, planted(700, 900, 3, correlation=0.6).coef != 0)


@pytest.mark.parametrize("unit", [1e-8, 1e9])
def test_a_quantile_fit_follows_the_units_of_y(unit):
    X, y = drawn("quantile")
    plain, scaled = (estimator("quantile").fit(X, own) for own in (y, unit * (y + 50)))
    assert_allclose(scaled.coef_ / unit, plain.coef_, atol=1e-5)


@every_kind
def test_folds_are_scored_with_their_own_parameters(kind):
    (X, y), folds = drawn(kind), KFold(2, shuffle=True, random_state=0)
    model = estimator(kind, [0, 3, 7], tuned=True, cv=folds).fit(X, y)
    for (train, test), scores in zip(folds.split(X), model.validation_.fold_scores, strict=True):
        fits = (estimator(kind, k).fit(X[train], y[train]) for k in (0, 7))
        expected = [losses_of(fit, kind, X[test], y[test]).mean() for fit in fits]
        assert_allclose(scores[0, ::2], expected, rtol=5e-3 if kind == "quantile" else 1e-4)
    for k in (0, 3, 7):
        own = model.path_.estimator(k)
        assert losses_of(own, kind, X, y).mean() == pytest.approx(own.result_.objective)


@every_kind
def test_bic_and_the_default_ridges_find_the_planted_size(kind):
    X, y = drawn(kind, 600)
    assert estimator(kind, 6, tuned=True, criterion="bic", l2s=None).fit(X, y).k_ == 3


@every_kind
@pytest.mark.parametrize("tuned", [False, True])
def test_ranks_agree_with_one_process(kind, tuned, monkeypatch):
    monkeypatch.setattr("psfit.solvers.search.sharing.Sharing.offer_rows", lambda *_: None)
    X, y = drawn(kind)
    X, y = X[y.argsort()], np.sort(y)  # no rank has every class, and one has no rows
    shares = slice(0, 45), slice(0, 0), slice(45, None)
    settings = {"effort": "low"} | ({"cv": KFold(3, shuffle=True, random_state=0)} if tuned else {})

    def agent(comm):
        own = shares[comm.rank]
        return estimator(kind, tuned=tuned, comm=comm, **settings).fit(X[own], y[own])

    alone = estimator(kind, tuned=tuned, **settings).fit(X, y)
    for model in run_agents(3, agent):
        assert_same_model(model, alone, 1e-6)
        assert_allclose(losses_of(model, kind, X, y), losses_of(alone, kind, X, y), atol=1e-5)


@every_kind
def test_a_saved_model_predicts_and_fits_alike(kind, tmp_path):
    X, y = drawn(kind)
    frame = pd.DataFrame(X).add_prefix("x").assign(site=np.array(list("abc"))[np.arange(120) % 3])
    model = estimator(kind, l2=0.01, include=["site"]).fit(frame, y)
    psfit.save(model, tmp_path / "model.json")
    loaded, method = psfit.load(tmp_path / "model.json"), "predict" + "_proba" * (kind == "ordinal")
    assert json.loads((tmp_path / "model.json").read_text())["version"] == 5
    assert repr(loaded.summary()) == repr(model.summary())
    assert_array_equal(getattr(loaded, method)(frame), getattr(model, method)(frame))
    assert_same_model(clone(loaded).fit(frame, y), model)
    encoded = pd.get_dummies(frame, drop_first=True, dtype=float).to_numpy()
    assert 0 < model.result_.objective - losses_of(model, kind, encoded, y).mean() < 0.03


def test_an_ordered_categorical_keeps_its_order():
    X, y = drawn("ordinal")
    names = ["none", "mild", "unseen", "bad", "awful"]
    labels = pd.Series(pd.Categorical.from_codes(y + (y > 1), names, ordered=True))
    model, plain = estimator("ordinal").fit(X, labels), estimator("ordinal").fit(X, y)
    assert list(model.classes_) == ["none", "mild", "bad", "awful"]
    assert_allclose(model.predict_proba(X), plain.predict_proba(X))
    assert_array_equal(model.predict(X), model.classes_[plain.predict(X)])
    assert "(threshold mild | bad)" in repr(model.summary())
    with pytest.warns(UserWarning, match="alphabetical order: 'awful < bad < mild < none'"):
        model.fit(X, labels.astype(str))

    def agent(comm):
        own = labels.cat.reorder_categories(names[:: 1 - 2 * comm.rank])
        with pytest.raises(ValueError, match="same order on every rank"):
            estimator("ordinal", comm=comm).fit(X, own)

    run_agents(2, agent)


def test_a_scorer_gets_each_folds_thresholds_and_the_classes_in_order():
    X, y = drawn("ordinal")
    labels = pd.Categorical.from_codes(y, ["none", "mild", "bad", "awful"], ordered=True)
    own, scored = (
        estimator("ordinal", 4, tuned=True, scoring=scoring).fit(X, labels).validation_.scores
        for scoring in (None, "neg_log_loss")
    )
    assert_allclose(scored, own)


def test_a_users_loss_keeps_its_own_constants():
    class Scaled(psfit.losses.Loss):
        def __init__(self):
            self.constants, self.convex = {"scale": 2.0}, True

        def derivatives(self, y, eta):
            return (eta - y) ** 2, 2 * (eta - y), np.full(len(y), self.constants["scale"])

    X, y = drawn("quantile")
    assert_same_model(*(SparseRegressor(2, loss=x).fit(X, y) for x in (Scaled(), "squared")))


def test_a_quantile_fit_with_a_ridge_and_an_offset_is_proven():
    (X, y), offset = drawn("quantile", 50, 4), np.linspace(-1, 1, 50)

    def least(columns):
        coef, intercept = cp.Variable(2), cp.Variable()
        r = y - offset - stats.zscore(X[:, columns]) @ coef - intercept
        objective = cp.mean(cp.maximum(0.8 * r, -0.2 * r)) + 0.05 * cp.sum_squares(coef)
        return cp.Problem(cp.Minimize(objective)).solve("CLARABEL")

    result = estimator("quantile", 2, l2=0.1, solver="exact").fit(X, y, offset=offset).result_
    assert result.objective == pytest.approx(min(map(least, combinations(range(4), 2))))
    assert result.status == "optimal"


def test_a_quantile_fit_finds_weak_features_beside_a_strong_one():
    X, y = drawn("quantile", 40, 8, seed=3)
    y += 300 * X[:, 1]
    others = combinations([0, *range(2, 8)], 4)
    best = min(least_objective("quantile", X[:, (1, *own)], y, np.ones(40)) for own in others)
    assert estimator("quantile", 5).fit(X, y).result_.objective == pytest.approx(best)


def test_separated_ordinal_classes_warn():
    X, _ = drawn("ordinal")
    with pytest.warns(UserWarning, match="separate the classes"):
        estimator("ordinal", 1).fit(X, np.digitize(X[:, 2], np.quantile(X[:, 2], [0.3, 0.6])))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("quantile", ["--loss", "quantile", "--quantile", "0.8"]),
        ("tweedie", ["--loss", "tweedie", "--power", "1.3"]),
        ("given dispersion", ["--loss", "negative_binomial", "--dispersion", "0.5"]),
        ("negative_binomial", ["--loss", "negative_binomial"]),
    ],
)
def test_the_command_fits_as_the_estimator_does(kind, options, command, tmp_path):
    X, y = drawn(kind)
    pd.DataFrame(X).add_prefix("x").assign(y=y).to_csv(path := tmp_path / "data.csv", index=False)
    found = json.loads(command("fit", path, "--target", "y", "-k", 3, "--json", *options).out)
    model = estimator(kind).fit(X, y)
    assert_allclose(found["coef"], model.coef_[model.support_], rtol=1e-6)
    assert found.get("dispersion") == pytest.approx(getattr(model, "dispersion_", None))


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_the_command_takes_the_order_from_an_option_or_the_file(kind, command, tmp_path):
    (X, y), names = drawn("ordinal"), ["none", "mild", "bad", "awful"]
    frame = pd.DataFrame(X).add_prefix("x").assign(y=pd.Categorical.from_codes(y, names, True))
    getattr(frame, f"to_{kind}")(path := tmp_path / f"data.{kind}", index=False)
    options = ["--out", tmp_path / "model.json", *["--order", *names] * (kind == "csv")]
    command("fit", path, "--target", "y", "-k", 3, "--loss", "ordinal", "--l2", 0, *options)
    command("predict", tmp_path / "model.json", path, "--proba", "--out", tmp_path / "new.csv")
    found, model = pd.read_csv(tmp_path / "new.csv"), estimator("ordinal").fit(X, y)
    assert_allclose(found[[f"p({name})" for name in names]], model.predict_proba(X), atol=1e-8)
    assert_array_equal(found["prediction"], np.array(names)[model.predict(X)])
    if kind == "parquet":
        assert list(estimator("ordinal").fit(*psfit.read(path, target="y")).classes_) == names


@pytest.mark.parametrize(
    ("kind", "settings", "change", "message"),
    [
        ("tweedie", {}, np.negative, "needs y >= 0"),
        ("negative_binomial", {}, np.negative, "needs y >= 0"),
        ("negative_binomial", {}, lambda y: np.c_[y, y], "single output; or give"),
        ("negative_binomial", {"solver": "exact"}, np.array, "solver 'auto'; or give"),
        ("ordinal", {"solver": "gates"}, np.array, "solver 'auto' or 'exact'"),
        ("ordinal", {"fit_intercept": False}, np.array, "needs fit_intercept"),
        ("ordinal", {}, lambda y: np.c_[y > 0, y > 1], "not several labels"),
    ],
)
def test_what_a_loss_cannot_do_is_refused(kind, settings, change, message):
    X, y = drawn(kind)
    with pytest.raises(ValueError, match=message):
        estimator(kind, **settings).fit(X, change(y))


@pytest.mark.parametrize(
    ("kind", "value"),
    [(Quantile, 0), (Quantile, 1), (Tweedie, 0.5), (Tweedie, 3), (NegativeBinomial, 0)],
)
def test_a_setting_out_of_range_is_refused(kind, value):
    with pytest.raises(ValueError, match="must be"):
        kind(value)
