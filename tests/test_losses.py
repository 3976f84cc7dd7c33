"""Every loss against enumeration, scikit-learn, statsmodels and CVXPY."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse, stats
from sklearn import linear_model, svm
from sklearn.exceptions import ConvergenceWarning

import psfit
from psfit import Grid, SparseClassifier, SparseCox, SparseRegressor, run_agents
from psfit.losses import Huber, Loss
from psfit.solvers import BiCADMM
from tests.models import DELTA, KINDS, SURVIVAL, case, enumerated, least_objective, random_options
from tests.truth import assert_same_model

every_kind = pytest.mark.parametrize("kind", KINDS)
ALL = slice(None)


def close(found, expected):
    assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


@every_kind
@pytest.mark.parametrize("seed", [0, 9, 2, 11, 4, 13, 14, 7])
def test_reaches_the_enumerated_optimum(kind, seed):
    p = 12 if seed == 2 else 7
    data, options = case(kind, p=p, seed=seed, weighted=seed > 7), random_options(seed, p)
    options["k"] = min(options["k"], 3)
    best = enumerated(data, **options)
    data.X = sparse.csr_array(data.X) if seed % 3 == 1 else data.X
    model = data.fit(**options)
    assert model.result_.objective == pytest.approx(best, rel=1e-7)
    lower, upper = options.get("bounds", (-np.inf, np.inf))
    assert ((lower <= model.coef_) & (model.coef_ <= upper)).all()
    assert model.support_[options.get("include", [])].all()


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in SURVIVAL])
@pytest.mark.parametrize("solver", ["bicadmm", "tracking"])
def test_the_other_solvers_reach_it_too(kind, solver):
    data, options = case(kind, p=6, seed=1), {"k": 2, "l2": 0.05, "bounds": (-0.2, np.inf)}

    def agent(comm):
        model = data.estimator(**options, solver=solver, comm=comm, effort="low")
        return model.fit(**data.rows(slice(comm.rank, None, 2))).result_.objective

    assert run_agents(2, agent)[0] == pytest.approx(enumerated(data, **options), rel=1e-7)


@every_kind
@pytest.mark.parametrize("bounds", [(-np.inf, np.inf), (0, np.inf)])
def test_a_working_set_finds_the_planted_features(kind, bounds):
    data = case(kind, n=400, p=1500, true=3, correlation=0.5)
    planted = np.flatnonzero(psfit.problems.synthetic.planted(400, 1500, 3, correlation=0.5).coef)
    model = data.fit(3, bounds=bounds, effort="low")
    assert model.result_.objective <= least_objective(data, planted, 0.02, bounds) * (1 + 1e-7)


@pytest.mark.parametrize(
    ("kind", "peer"),
    [
        ("outputs", linear_model.Ridge(alpha=0.02)),
        ("poisson", linear_model.PoissonRegressor(alpha=0.02, solver="newton-cholesky", tol=1e-12)),
        ("gamma", linear_model.GammaRegressor(alpha=0.01 * 2, solver="newton-cholesky", tol=1e-12)),
        ("softmax", linear_model.LogisticRegression(C=50, solver="newton-cg", tol=1e-12)),
        ("hinge", svm.SVC(kernel="linear", C=50, tol=1e-9)),
    ],
)
def test_all_features_equal_scikit_learn(kind, peer):
    data = case(kind, weighted=True, extras=False)
    data.by_row["sample_weight"] /= data.by_row["sample_weight"].sum()
    model, peer = data.fit(8, standardize=False), peer.fit(**data.rows(ALL))
    tolerance = 1e-3 if kind == "hinge" else 1e-6  # LIBSVM keeps its kernel in float32
    assert_allclose(model.coef_, peer.coef_, atol=tolerance)
    assert_allclose(model.intercept_, peer.intercept_, atol=tolerance)
    assert_allclose(model.predict(data.X), peer.predict(data.X), rtol=1e-5)
    if kind == "softmax":
        close(model.predict_proba(data.X), peer.predict_proba(data.X))


@pytest.mark.parametrize("kind", ["huber", "hinge", "squared_hinge"])
@pytest.mark.parametrize("lower", [None, -0.05])
def test_all_features_equal_cvxpy(kind, lower):
    data, coef, intercept = case(kind, n=150), cp.Variable(8), cp.Variable()
    eta = data.X @ coef + intercept
    short = cp.pos(1 - cp.multiply(2 * data.y - 1, eta))
    rows = {"huber": cp.huber(eta - data.y, DELTA) / 2, "hinge": short, "squared_hinge": short**2}
    goal = cp.Minimize(cp.mean(rows[kind]) + 0.01 * cp.sum_squares(coef))
    best = cp.Problem(goal, [coef >= lower] if lower else []).solve(
        "CLARABEL", tol_gap_abs=1e-12, tol_gap_rel=1e-12
    )
    model = data.fit(8, standardize=False, bounds=(lower, None))
    close(np.append(model.coef_, model.intercept_), np.append(coef.value, intercept.value))
    assert model.result_.objective == pytest.approx(best, rel=1e-8)


@pytest.mark.parametrize("kind", ["poisson", "gamma"])
def test_offsets_equal_statsmodels(kind):
    data, log = case(kind), sm.families.links.Log()
    family = sm.families.Poisson() if kind == "poisson" else sm.families.Gamma(log)
    peer = sm.GLM(data.y, sm.add_constant(data.X), family, **data.by_row).fit(tol=1e-13)
    model = data.fit(8, l2=0)
    close(np.append(model.intercept_, model.coef_), peer.params)
    close(model.predict(data.X, **data.by_row), peer.mu)
    assert 2 * 60 * model.result_.objective == pytest.approx(peer.deviance)
    with pytest.raises(ValueError, match="fitted with an offset"):
        model.predict(data.X)


@pytest.mark.parametrize("ties", SURVIVAL)
@pytest.mark.parametrize("stratified", [False, True])
def test_cox_equals_statsmodels(ties, stratified):
    data = case(ties, n=120, extras=stratified)
    times, events = data.y.T
    peer = sm.PHReg(times, data.X, events, ties=ties, **data.by_row).fit()
    close(data.fit(8, l2=0).coef_, peer.params)
    records = np.rec.fromarrays([events > 0, times], names="status,days")
    close(data.estimator(8, l2=0).fit(data.X, records, **data.by_row).coef_, peer.params)


@pytest.mark.parametrize("seed", range(4))
def test_concordance_counts_pairs(seed):
    data = case("breslow", seed=seed, weighted=True)
    data.X = np.round(data.X)
    model, (times, events) = data.fit(1), data.y.T
    risk, (w, strata) = model.predict(data.X), data.by_row.values()
    later = (times > times[:, None]) | ((times == times[:, None]) & (events == 0))
    pairs = later * (strata == strata[:, None]) * np.outer(w * events, w)
    right = pairs * (np.sign(risk[:, None] - risk) + 1) / 2
    assert model.score(**data.rows(ALL)) == pytest.approx(right.sum() / pairs.sum())


@every_kind
def test_ranks_and_grids_do_not_change_a_model(kind):
    data = case(kind, n=80, p=7, weighted=True)
    alone = data.fit(3, effort="low")

    def agent(comm):
        grid = Grid(comm, ranks_per_node=2)
        rows, columns = grid.block(80, 7)
        own = data.rows(rows) | {"X": data.X[rows, columns]}
        model = data.estimator(3, effort="low", comm=grid).fit(**own)
        return model, model.global_score(**own)

    model, score = run_agents(4, agent)[3]
    assert_same_model(model, alone, 1e-6)
    assert score == pytest.approx(alone.score(**data.rows(ALL)), rel=1e-5)


@pytest.mark.parametrize("calls", [0, 3, 20])
@pytest.mark.parametrize("per_node", [1, 2])
def test_a_failure_between_sums_over_risk_sets_reaches_everyone(calls, per_node):
    data, counts = case("efron"), iter(range(10**6))

    def agent(comm):
        grid = Grid(comm, ranks_per_node=per_node)
        rows, columns = grid.block(60, 8)
        with pytest.raises(ArithmeticError, match="rank 3: out of the blue"):
            data.estimator(3, comm=grid).fit(**data.rows(rows) | {"X": data.X[rows, columns]})

    def flaky(sets, values, totals=psfit.problems.losses.cox.RiskSets.totals):
        if sets._subgroup.rank == 3 and next(counts) == calls:
            raise ArithmeticError("out of the blue")
        return totals(sets, values)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("psfit.problems.losses.cox.RiskSets.totals", flaky)
        run_agents(4, agent)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "efron"])
def test_integer_weights_repeat_rows(kind):
    data, counts = case(kind), np.arange(60) % 3
    weighted = data.estimator(3, effort="low").fit(**data.rows(ALL), sample_weight=counts)
    repeated = data.estimator(3, effort="low").fit(**data.rows(np.repeat(np.arange(60), counts)))
    assert_same_model(weighted, repeated, 1e-6)


@every_kind
@pytest.mark.parametrize("k", [0, 5])
def test_awkward_columns_without_a_ridge(kind, k):
    data = case(kind, n=200, p=4, true=2)
    plain = data.fit(k, l2=0, effort="low")
    data.X = np.column_stack(
        [data.X * [1e-8, 1, 1e8, 1] + [0, 1e6, 0, 0], data.X[:, 3], 0 * data.X[:, 0]]
    )
    model = data.fit(k, l2=0, effort="low")
    assert model.result_.objective == pytest.approx(plain.result_.objective, rel=1e-7)
    assert model.support_.sum() == min(k, 4)


@pytest.mark.parametrize("kind", ["poisson", "gamma", "softmax", "breslow"])
def test_huge_entries_do_not_overflow(kind):
    data = case(kind)
    data.X[:3] *= 1e9
    model = data.fit(3, standardize=False, effort="low")
    assert model.result_.objective < data.fit(0).result_.objective
    assert np.isfinite(model.coef_).all()


@pytest.mark.parametrize(
    ("model", "y", "message"),
    [
        (SparseClassifier(1, l2=0), np.arange(30) // 10, "separate the classes"),
        (SparseCox(1), np.column_stack([np.arange(30), np.ones(30)]), "events in order"),
        (SparseRegressor(1, loss="poisson"), np.arange(30) // 29, "zero counts"),
    ],
)
def test_a_minimum_at_infinity_warns(model, y, message):
    with pytest.warns(ConvergenceWarning, match=f"{message}.*Set l2 above 0"):
        model.fit(np.arange(30.0)[:, None], y)
    assert np.isfinite(model.coef_).all()


def test_non_negative_fits_equal_nnls_also_beyond_a_factor(monkeypatch):
    data = case("squared", n=200, p=40, true=20)
    expected, model = optimize.nnls(data.X, data.y)[0], data.estimator(40, l2=0, bounds=(0, None))
    close(model.set_params(fit_intercept=False).fit(data.X, data.y).coef_, expected)
    assert_array_equal(model.support_, expected > 0)
    monkeypatch.setattr("psfit.solvers.search.working_set.LARGEST_FACTOR", 5)
    close(model.fit(data.X, data.y).coef_, expected)


def test_the_bare_iteration_keeps_within_bounds():
    data, states = case("squared", n=300), []
    data.fit(3, bounds=(0, 0.05), solver=BiCADMM.bare(callback=states.append))
    z = np.array([state.z for state in states]) / data.X.std(axis=0)
    assert (z.min(), z.max()) == pytest.approx((0, 0.05))


@pytest.mark.parametrize("wanted", ["balanced", {"b": 3.0}])
def test_class_weights_equal_scikit_learn(wanted):
    data = case("softmax", weighted=True)
    y, weights = np.array(list("abc"))[data.y], data.by_row["sample_weight"]
    model = SparseClassifier(8, l2=0, class_weight=wanted).fit(data.X, y, weights)
    peer = linear_model.LogisticRegression(
        C=np.inf, class_weight=wanted, solver="newton-cg", tol=1e-12
    )
    close(model.predict_proba(data.X), peer.fit(data.X, y, weights).predict_proba(data.X))


def test_hubers_default_delta_follows_the_targets_scale_on_any_ranks():
    data = case("huber", n=61)
    delta = 1.345 * 1.4826 * stats.median_abs_deviation(data.y)
    expected = SparseRegressor(3, loss=Huber(delta)).fit(data.X, data.y)

    def agent(comm):
        rows = slice(comm.rank, None, 3)
        return SparseRegressor(3, loss="huber", comm=comm).fit(data.X[rows], 1e6 * data.y[rows])

    close(run_agents(3, agent)[0].coef_ / 1e6, expected.coef_)
    nearly_absolute = SparseRegressor(8, loss=Huber(1e-4)).fit(data.X, data.y)
    peer = linear_model.QuantileRegressor(alpha=0).fit(data.X, data.y)
    assert_allclose(nearly_absolute.coef_, peer.coef_, atol=2e-3)


class Counts(Loss):
    link = "log"

    def derivatives(self, y, eta):
        return np.exp(eta) - y * eta, np.exp(eta) - y, np.exp(eta)


def test_a_loss_of_ones_own(tmp_path):
    data = case("poisson")
    model = data.fit(3, loss=Counts())
    assert_same_model(model, data.fit(3), 1e-7)
    psfit.save(model, tmp_path / "model.json")
    loaded = psfit.load(tmp_path / "model.json")
    assert_array_equal(loaded.predict(data.X, offset=0), model.predict(data.X, offset=0))
    with pytest.raises(ValueError, match="set loss to your Counts again"):
        loaded.fit(data.X, data.y)


def faulty(derivatives):
    return type("Faulty", (Loss,), {"derivatives": staticmethod(derivatives)})()


@pytest.mark.parametrize(
    ("model", "change", "message"),
    [
        (SparseRegressor(loss="hinge"), {}, "loss must be one of 'squared', 'huber'"),
        (SparseClassifier(loss=Counts()), {}, "classifies = True"),
        (SparseRegressor(loss=faulty(lambda y, eta: (y, y, 1.0))), {}, "three arrays of the shape"),
        (SparseRegressor(loss=faulty(lambda y, eta: (y, y, 0 * y - 1))), {}, "finite and convex"),
        (SparseRegressor(loss="poisson"), {"y": [1, -1] * 3}, "y >= 0, but y is not at row 1"),
        (SparseRegressor(loss="gamma"), {}, "y > 0, but y is not at row 0"),
        (SparseRegressor(), {"offset": [1, 2]}, "offset has shape"),
        (SparseRegressor(), {"y": [[1, 2], [1, np.nan]] * 3}, "y contains NaN at row 1"),
        (SparseRegressor(bounds=(1, 2)), {}, "must admit 0"),
        (SparseRegressor(bounds=(np.nan, 2)), {}, "must admit 0"),
        (SparseRegressor(bounds=0), {}, "a pair"),
        (SparseRegressor(bounds=([0, 0], None)), {}, "each of the 6 columns"),
        (SparseClassifier(class_weight={5: 1}), {}, "class_weight has 5"),
        (SparseClassifier(class_weight={1: -1}), {}, "class_weight must be"),
        (SparseCox(), {}, "two columns, time and event"),
        (SparseCox(), {"y": [[1, 2.5]] * 6}, "event must be 0 or 1"),
        (SparseCox(), {"y": [[1, 0]] * 6}, "no event"),
        (SparseCox(), {"y": [[1, 1]] * 6, "strata": [1, None] * 3}, "strata contains a missing"),
        (SparseCox(ties="exact"), {}, "ties must be"),
        (SparseCox(2, solver="bicadmm"), {"y": [[1, 1], [2, 1]] * 3}, "Use solver='auto'"),
        (SparseCox(solver="tracking"), {"y": [[1, 1]] * 6}, "cannot fit the Cox loss"),
    ],
)
def test_bad_input_is_named(model, change, message):
    with pytest.raises(ValueError, match=message):
        model.fit(**{"X": np.eye(6), "y": [0, 1] * 3, **change})


@every_kind
def test_every_model_is_saved_whole(kind, tmp_path):
    data = case(kind)
    data.X = pd.DataFrame(data.X).add_prefix("x").assign(kind=["u", "v", "w"] * 20)
    settings = {"class_weight": {1: 2.0}} if kind == "softmax" else {}
    settings |= {"reference": {"kind": "v"}}
    model = data.estimator(3, bounds=(None, [np.inf, 0.1, 0] * 3), effort="low", **settings)
    psfit.save(model.fit(data.X, data.y), tmp_path / "model.json")
    loaded = psfit.load(tmp_path / "model.json")
    assert type(loaded) is type(model)
    assert_array_equal(loaded.predict(data.X), model.predict(data.X))
    assert str(loaded.summary()) == str(model.summary())
    assert_same_model(loaded.fit(data.X, data.y), model)
