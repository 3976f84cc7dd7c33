"""P-values and intervals after selection, against statsmodels, the paper's rule and simulation."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from sklearn.base import clone
from sklearn.model_selection import KFold
from statsmodels.miscmodels.ordinal_model import OrderedModel

import psfit
from benchmarks.inference import Case, rates
from psfit import SparseClassifier, SparseCox, SparseRegressor, infer, run_agents
from psfit.estimators.aggregation import Splits
from tests import launching

N, RNG = 300, np.random.default_rng(0)
X = RNG.normal(size=(N, 6)) * [1, 10, 1, 1, 0.1, 1] + 3
ETA = (X[:, :2] - 3) @ [1.0, -0.1]
Y = ETA + RNG.normal(size=N)
LABELS = ETA + RNG.logistic(size=N) > 0
CLASSES = (np.outer(ETA, [1, 0, -1]) + RNG.gumbel(size=(N, 3))).argmax(axis=1)
COUNTS = RNG.poisson(np.exp(ETA / 2))
SURVIVAL = np.column_stack([RNG.exponential(np.exp(-ETA)), RNG.random(N) < 0.8])
WEIGHTS, TEXT = RNG.uniform(0.2, 3, N), RNG.choice(list("abcdefghijk"), N)
# The rows that test in the first split of random_state=0.
HELD = np.random.Generator(np.random.PCG64([0, 0])).random(N) >= 0.5
A, DF = sm.add_constant(X[HELD]), HELD.sum() - 7
FIELDS = "p_values", "lower", "upper", "estimates", "frequencies"


def assert_same(one, other):
    for name in FIELDS:
        assert_allclose(getattr(one, name), getattr(other, name), rtol=1e-5, atol=1e-9)


def assert_one_split(report, coef, errors):
    """With every feature in, it is a Bonferroni-adjusted t test on the held rows."""
    reach = stats.t.isf(0.025 / coef.size, DF) * errors
    assert_allclose(report.estimates.reshape(coef.shape), coef, rtol=1e-5)
    assert_allclose((report.upper - report.estimates).reshape(coef.shape), reach, rtol=1e-4)
    assert_allclose(report.upper + report.lower, 2 * report.estimates, rtol=1e-9)
    expected = np.minimum(2 * coef.size * stats.t.sf(np.abs(coef) / errors, DF), 1)
    assert_allclose(report.p_values.reshape(coef.shape), expected, rtol=1e-2)


def test_one_split_of_least_squares():
    fit = sm.OLS(Y[HELD], A).fit()
    report = infer(SparseRegressor(6, l2=1.0, bounds=(-0.01, 0.01)), X, Y, n_splits=1)
    assert_one_split(report, fit.params[1:], np.maximum(fit.bse, fit.HC1_se)[1:])


def test_one_split_with_weights_and_two_outputs():
    both, w = np.column_stack([Y, 50.0 * COUNTS]), WEIGHTS[HELD]
    fits = [sm.WLS(y, A, w).fit() for y in both[HELD].T]
    own = [np.diag(f.normalized_cov_params) * np.sum((w * f.resid) ** 2) / w.sum() for f in fits]
    errors = np.maximum(np.sqrt(np.array(own) * len(A) / DF), [fit.HC1_se for fit in fits])
    report = infer(SparseRegressor(6), X, both, n_splits=1, sample_weight=WEIGHTS)
    assert_one_split(report, np.array([fit.params[1:] for fit in fits]), errors[:, 1:])


@pytest.mark.parametrize("kind", ["logistic", "poisson"])
def test_one_split_of_a_generalised_linear_model(kind):
    if kind == "logistic":
        report, model = infer(SparseClassifier(6), X, LABELS, n_splits=1), sm.Logit(LABELS[HELD], A)
    else:
        report = infer(SparseRegressor(6, loss=kind), X, COUNTS, n_splits=1, offset=np.log(WEIGHTS))
        model = sm.Poisson(COUNTS[HELD], A, exposure=WEIGHTS[HELD])
    fit, robust = model.fit(disp=0), model.fit(disp=0, cov_type="HC0")
    mean = fit.predict()
    scale = np.sum((model.endog - mean) ** 2) / np.sum(mean * (1 - mean * (kind == "logistic")))
    own = fit.bse * np.sqrt(max(scale, kind == "logistic"))
    assert_one_split(report, fit.params[1:], np.maximum(own, robust.bse)[1:] * (len(A) / DF) ** 0.5)


def test_one_split_of_softmax_tests_the_centred_coefficients():
    model = sm.MNLogit(CLASSES[HELD], A)
    fit, robust = model.fit(disp=0), model.fit(disp=0, cov_type="HC0")
    centring, chances = np.kron((np.eye(3) - 1 / 3)[:, 1:], np.eye(7)), fit.predict()
    scale = np.sum((model.wendog - chances) ** 2) / np.sum(chances * (1 - chances))
    own, other = (np.diag(centring @ f.cov_params() @ centring.T) for f in (fit, robust))
    errors = np.sqrt(np.maximum(own * max(scale, 1), other) * len(A) / DF).reshape(3, 7)
    coef = (centring @ fit.params.T.ravel()).reshape(3, 7)
    assert_one_split(infer(SparseClassifier(6), X, CLASSES, n_splits=1), coef[:, 1:], errors[:, 1:])


def test_one_split_of_cox_with_late_entry_and_an_offset():
    times, events = SURVIVAL[HELD].T
    given = {"entry": SURVIVAL[:, 0] * WEIGHTS / 6, "offset": np.log(WEIGHTS)}
    entry, offset = (each[HELD] for each in given.values())
    fit = sm.PHReg(times, X[HELD], events, entry=entry, offset=offset).fit()
    hazards = np.exp(X[HELD] @ fit.params + offset)
    # Row i's expected events at the time of row j, and the mean of X among those then at risk.
    shares = hazards[:, None] * (times[:, None] >= times) * (entry[:, None] < times)
    shares /= shares.sum(axis=0)
    means, expected = shares.T @ X[HELD], shares @ events
    scores = events[:, None] * (X[HELD] - means) - expected[:, None] * X[HELD]
    scores += (shares * events) @ means
    robust = np.linalg.norm(scores @ fit.cov_params(), axis=0)
    own = fit.bse * np.sqrt(max(np.sum((events - expected) ** 2) / events.sum(), 1))
    errors = np.maximum(own, robust) * (len(A) / DF) ** 0.5
    assert_one_split(infer(SparseCox(6), X, SURVIVAL, n_splits=1, **given), fit.params, errors)


@pytest.mark.parametrize("name", ["ordinal", "negative_binomial", "tweedie"])
def test_one_split_of_other_likelihoods(name):
    """Their standard errors are near the larger of statsmodels' two."""
    rng = np.random.default_rng(2)
    if name == "ordinal":
        y = np.digitize(ETA + rng.logistic(size=N), [-1, 0, 1.5])
        model, ours, own = OrderedModel(y[HELD], X[HELD], distr="logit"), SparseClassifier, slice(6)
        fit = model.fit(method="newton", disp=0)
    else:
        y, ours, own = (
            rng.poisson(np.exp(ETA / 2) * rng.gamma(2, 1, N)),
            SparseRegressor,
            slice(1, 7),
        )
        model = sm.GLM(y[HELD], A, sm.families.Tweedie(var_power=1.5))
        model = model if name == "tweedie" else sm.NegativeBinomial(y[HELD], A)
        fit = model.fit(method="newton", disp=0)
    robust = model.fit(fit.params, method="newton", disp=0, cov_type="HC0")
    reach = stats.t.isf(0.025 / 6, DF) * np.maximum(fit.bse, robust.bse)[own]
    report = infer(ours(6, loss=name), X, y, n_splits=1)
    assert_allclose(report.estimates.ravel(), fit.params[own], rtol=1e-3)
    ratios = (report.upper - report.estimates).ravel() / reach
    assert 0.9 < ratios.min() <= ratios.max() < 1.15


def test_splits_are_combined_by_the_adaptive_quantile():
    rng = np.random.default_rng(1)
    errors = np.where(rng.random((40, 5)) < [1, 0.7, 0.3, 0.2, 0], 0.5, np.inf)
    estimates = np.where(errors < np.inf, 2.0 + 0.3 * rng.normal(size=(40, 5)), 0.0)
    df, sizes = np.full((40, 1), 30.0), rng.integers(1, 6, (40, 1)) * 1.0

    def paper(value):
        each = np.minimum(2 * sizes * stats.t.sf(np.abs(estimates - value) / errors, df), 1)
        shares = np.arange(2, 41) / 40
        quantiles = np.quantile(each, shares - 1e-9, axis=0, method="inverted_cdf")
        return np.minimum((1 - np.log(0.05)) * (quantiles / shares[:, None]).min(axis=0), 1)

    splits = Splits(estimates, errors, df, sizes)
    assert_allclose(splits.p_values(), paper(0.0))
    for end in splits.intervals(0.1):
        assert_allclose(paper(np.nan_to_num(end, posinf=0, neginf=0))[:4], 0.1)
        assert np.isinf(end[4])


@pytest.mark.parametrize(
    "case",
    [
        Case("linear", 200, 40, 0.75),
        Case("logistic", 600, 40, 1.25),
        Case("Cox", 400, 40, 0.75),
        Case("linear", 200, 40, 0.6, 0.9, clear=False),
    ],
    ids=lambda case: f"{case.kind}-{case.effect}",
)
def test_error_rate_coverage_and_power(case):
    errs, covers, power, _ = rates(case, 20, n_splits=4)
    assert errs <= 0.05
    assert covers >= 0.95
    assert power >= 0.8 or not case.clear


def test_a_copy_of_a_column_is_no_finding_and_a_constant_has_no_interval():
    report = infer(SparseRegressor(3), np.column_stack([X, X[:, 0], np.ones(N)]), Y, n_splits=5)
    assert np.flatnonzero(report.p_values < 0.05).tolist() == [1]
    assert np.isinf(report.upper[[0, 6, 7]]).all()


def test_neither_rounding_nor_separation_makes_a_finding():
    exact = infer(SparseRegressor(4), X, ETA, n_splits=5)
    assert np.flatnonzero(exact.p_values < 0.05).tolist() == [0, 1]
    separated = infer(SparseClassifier(4), X, ETA > 0, n_splits=5)
    assert (separated.p_values[0, 2:] == 1).all()
    assert infer(SparseRegressor(0), X, Y, n_splits=2).p_values.tolist() == [1] * 6


FRAME = pd.DataFrame(X).add_prefix("x").assign(site=TEXT, arm=np.where(WEIGHTS > 1, "u", "v"))
MODELS = {
    "text": (SparseRegressor(4, l2=0.1), FRAME, Y + 3.0 * (TEXT == "c")),
    "cv": (psfit.SparseRegressorCV(ks=3, l2s=[0, 0.1], shuffle=True, scoring="r2"), X, Y),
    "bic": (psfit.SparseClassifierCV(ks=3, criterion="bic", l2s=1e-3), X, LABELS),
    "classes": (SparseClassifier(3, class_weight="balanced"), FRAME, CLASSES),
    "labels": (SparseClassifier(3), X, np.column_stack([LABELS, Y > 0])),
    "apart": (SparseRegressor(2, shared_support=False), X, np.column_stack([Y, X[:, 5] + WEIGHTS])),
    "ordinal": (SparseClassifier(3, loss="ordinal"), X, np.digitize(Y, [-1, 0, 1])),
    "dispersed": (SparseRegressor(3, loss="negative_binomial"), X, COUNTS),
    "huber": (SparseRegressor(3, loss="huber", feature_groups=[0, 1, 2, 2, 3, 3]), X, Y),
    "gamma": (SparseRegressor(3, loss="gamma", include=[4]), X, 1 / SURVIVAL[:, 0] ** 0.3),
    "cox": (psfit.SparseCoxCV(ks=3, l2s=0, cv=2, ties="efron"), X, SURVIVAL),
}


@pytest.mark.parametrize("name", MODELS)
def test_each_kind_of_model_on_any_ranks(name):
    model, data, y = MODELS[name]
    report, fitted = infer(model, data, y, n_splits=3), clone(model).fit(data, y)
    assert not hasattr(model, "n_features_in_")
    assert {getattr(report, field).shape for field in FIELDS} == {fitted.coef_.shape}
    assert_array_equal(report.names, fitted.coef_names_)
    assert_array_equal(report.p_values < 0.05, (report.lower > 0) | (report.upper < 0))
    found = set(report.names[np.atleast_2d(report.p_values < 0.05).any(axis=0)])
    assert found == {"x0", "x1", *{"text": ["site=c"], "apart": ["x5"]}.get(name, [])}
    assert_same(pickle.loads(pickle.dumps(report)), report)

    def agent(comm):
        rows = slice(*[0, 77, 77, N][comm.rank :][:2])
        return infer(clone(model).set_params(comm=comm), data[rows], y[rows], n_splits=3)

    assert_same(run_agents(3, agent)[2], report)


@pytest.mark.parametrize("name", ["text", "classes", "ordinal", "cox", "grid"])
def test_rows_that_stay_on_their_ranks(name, tmp_path):
    model, data, y = MODELS["cv" if name == "grid" else name]

    def agent(comm):
        if name == "grid":
            rows, columns = (grid := psfit.Grid(comm, ranks_per_node=2)).block(*X.shape)
            own = clone(model).set_params(comm=grid)
            return infer(own, X[rows, columns], y[rows], n_splits=2)
        rows = slice(*[0, 77, N][comm.rank :][:2])
        own = clone(model).set_params(comm=comm, checkpoint=tmp_path / "run.ckpt")
        return infer(own, data[rows], y[rows], n_splits=2)

    alone = infer(model, data, y, n_splits=2)
    for _ in range(2):  # the second run reads the checkpoint
        assert_same(run_agents(2, agent)[1], alone)


def test_sparse_columns_and_gaps():
    model = SparseRegressor(3, missing="drop")
    plain, gaps = infer(model, X[1:], Y[1:], n_splits=2), np.vstack([X[:1] * np.nan, X[1:]])
    assert_same(infer(model, sparse.csr_array(X[1:]), Y[1:], n_splits=2), plain)
    assert_same(infer(model, gaps, Y, n_splits=2), plain)


def test_warnings():
    with pytest.warns(UserWarning, match="left out a feature with a clear effect"):
        infer(SparseRegressor(1), X, Y, n_splits=2)
    with pytest.warns(UserWarning, match="after 1 of 50 splits"):
        assert infer(SparseRegressor(3, time_limit=1e-9), X, Y).n_splits == 1
    with pytest.warns(UserWarning, match="could test nothing"):
        assert (
            infer(SparseRegressor(6), X[:8], Y[:8], n_splits=3, fraction=0.7).p_values == 1
        ).all()


def test_splits_that_contradict_each_other_widen_the_interval():
    rng = np.random.default_rng(0)
    a, b, c, noise = rng.normal(size=(4, 4000))
    data = np.column_stack([a, b + 0.3 * a, c - 0.3 * a])
    with pytest.warns(UserWarning, match="Raise k") as caught:
        report = infer(
            SparseRegressor(2, include=[0]),
            data,
            data @ [3, 1, 1] + noise,
            n_splits=20,
            fraction=0.1,
        )
    assert "The estimates of x0 depend" in str(caught[-1].message)
    assert 2 < report.lower[0] < 2.7 < 3.3 < report.upper[0] < 4


@pytest.mark.parametrize(
    ("model", "y", "options", "message"),
    [
        (SparseClassifier(2, loss="hinge"), LABELS, {}, "classes' probabilities"),
        (SparseClassifier(2, loss="squared_hinge"), LABELS, {}, "classes' probabilities"),
        (SparseRegressor(2, loss="quantile"), Y, {}, "curvature of a smooth loss"),
        (SparseClassifier(2), np.arange(N) == 0, {}, "no split has rows of every class"),
        (psfit.SparseRegressorCV(), Y, {"groups": TEXT[:150]}, "independent rows"),
        (SparseRegressor(2), Y, {"alpha": 1}, "alpha must be below 1"),
        (SparseRegressor(2), Y, {"fraction": 0}, "fraction must be"),
        (SparseRegressor(2), Y, {"n_splits": 2.5}, "n_splits must be"),
    ],
)
def test_refusals_reach_every_rank(model, y, options, message):
    def agent(comm):
        with pytest.raises(ValueError, match=message):
            infer(
                clone(model).set_params(comm=comm), X[comm.rank :: 2], y[comm.rank :: 2], **options
            )

    run_agents(2, agent)


def test_a_gram_matrix_a_generator_and_another_estimator_are_refused():
    with pytest.raises(ValueError, match="splits need rows"):
        infer(SparseRegressor(2), X.T @ X, X.T @ Y, n_samples=N)
    with pytest.raises(ValueError, match="make cv a list"):
        infer(psfit.SparseRegressorCV(cv=KFold(3).split(X)), X, Y)
    with pytest.raises(TypeError, match="not KFold"):
        infer(KFold(), X, Y)


def test_the_table_and_the_plot_keep_names_as_text():
    frame = pd.DataFrame(X, columns=["<b>$a^$", *"bcdef"])
    report = infer(SparseRegressor(3), frame, Y, n_splits=4, alpha=0.1)
    assert repr(report).startswith("2 of 6 coefficients have p < 0.1")
    assert "&lt;b&gt;$a^$" in report._repr_html_()
    for standardize, unit in ((False, 1), (True, X[:, :2].std(axis=0))):
        ax = Figure().subplots()
        psfit.plots.plot_inference(report, most=2, standardize=standardize, ax=ax)
        ax.figure.draw_without_rendering()
        order = [list(frame).index(label.get_text()) for label in ax.get_yticklabels()]
        drawn = np.array(ax.collections[0].get_segments())[np.argsort(order), :, 0].T
        assert_allclose(drawn / unit, [report.lower[:2], report.upper[:2]], rtol=0.1)
    psfit.plots.plot_inference(infer(SparseRegressor(0), X, Y, n_splits=1), ax=Figure().subplots())


@pytest.fixture
def table(tmp_path):
    pd.DataFrame(X).add_prefix("x").assign(y=Y).to_csv(tmp_path / "data.csv", index=False)
    return "fit", tmp_path / "data.csv", "--target", "y"


def assert_printed(text, report):
    found = json.loads(text, parse_constant=pytest.fail)["inference"]
    used = report.frequencies > 0
    assert found["features"] == report.names[used].tolist()
    for name in FIELDS:
        own = getattr(report, name)[used]
        assert_allclose(np.array(found[name], float), np.where(np.isinf(own), np.nan, own), 1e-5)


def test_the_command(table, command, tmp_path):
    printed = command(*table, "-k", 3, "--infer", "--splits", 21, "--alpha", 0.2, "--json")
    assert_printed(printed.out, infer(SparseRegressor(3), X, Y, n_splits=21, alpha=0.2))
    printed = command(*table, "--max-k", 3, "--infer", "--splits", 2, "--plot", tmp_path)
    assert "2 of 6 coefficients have p < 0.05" in printed.out
    assert (tmp_path / "inference.png").read_bytes().startswith(b"\x89PNG")
    assert "need --infer" in command(*table, "--alpha", 0.1, status=2).err


@pytest.mark.mpi
def test_the_command_on_ranks(table):
    job = launching.psfit(*table, "-k", 3, "--infer", "--splits", 4, "--json", ranks=2)
    assert job.returncode == 0, job.stderr
    assert_printed(job.stdout, infer(SparseRegressor(3), X, Y, n_splits=4))


def test_a_fitted_models_offset_and_strata_are_missed():
    by_row = {"offset": X[:, 2], "strata": X[:, 3] > 3}
    model = SparseCox(4).fit(X, SURVIVAL, **by_row)
    with pytest.warns(UserWarning, match="fitted with offset and strata, but this call has none"):
        infer(model, X, SURVIVAL, n_splits=2)
    assert_same(*(infer(each, X, SURVIVAL, n_splits=2, **by_row) for each in (model, clone(model))))
