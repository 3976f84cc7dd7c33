"""Survival curves, late entry, offsets and unpenalized covariates, against their definitions."""

import json
import pickle
from io import StringIO
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import KFold, cross_val_score

import psfit
from psfit import Grid, SparseCox, SparseCoxCV, run_agents
from psfit.solvers import BranchAndBound
from tests import launching

TIES = "breslow", "efron"
TIMES = np.array([9.0, -1, 3, 5.5, 1e9])


def cohort(n=70, p=5, seed=0):
    """X, y and every argument by row. Times are whole, so that events tie, also with entries."""
    rng = np.random.default_rng(seed)
    X, offset = rng.normal(size=(n, p)) + np.arange(p), rng.normal(size=n) / 2
    entry = rng.integers(0, 12, n) * (rng.random(n) < 0.7) * 1.0
    stay = np.ceil(rng.exponential(3 * np.exp(1 - X[:, 1] + (X[:, 2] - 2) / 2 - offset)))
    by_row = {"entry": entry, "offset": offset, "strata": rng.choice(["a", "b"], n)}
    by_row["sample_weight"] = rng.integers(0, 4, n) / 1.3
    return X, np.c_[entry + stay, rng.random(n) < 0.75], by_row


X, Y, BY_ROW = cohort()
NEW = {name: BY_ROW[name] for name in ("strata", "offset")}
FOLD = next(KFold(2).split(X))


def take(by_row, rows):
    return {name: values[rows] for name, values in by_row.items()}


def risk_sets(y, entry, strata, sample_weight, **_):
    """Each event time's stratum and time, and who is at risk and who dies."""
    dead = (y[:, 1] > 0) & (sample_weight > 0)
    for stratum, time in sorted(set(zip(strata[dead], y[dead, 0], strict=True))):
        at_risk = (strata == stratum) & (entry < time) & (time <= y[:, 0])
        yield stratum, time, at_risk, at_risk & dead & (y[:, 0] == time)


def loss_of(y, by_row, ties):
    """The documented loss, summed over the rows, as a function of ``X @ coef``."""
    w, terms = by_row["sample_weight"], []
    for _, _, at_risk, dying in risk_sets(y, **by_row):
        d = dying.sum() if ties == "efron" else 1
        terms += [
            (at_risk - i / d * dying, w @ dying / d, w @ dying * (1 - i / d)) for i in range(d)
        ]
    shares, mass, least = map(np.array, zip(*terms, strict=True))

    def loss(eta):
        hazards = w * np.exp(eta := eta + by_row["offset"])
        value = mass @ np.log(shares @ hazards / least) - (w * y[:, 1]) @ eta
        return value, hazards * (mass / (shares @ hazards) @ shares) - w * y[:, 1]

    return loss


def best_of(X, y, by_row, ties, k, l2=0.0, unpenalized=()):
    """The least objective over all subsets, and its coefficients."""
    w, loss = by_row["sample_weight"], loss_of(y, by_row, ties)
    ridge = l2 * np.cov(X.T, aweights=w, ddof=0).diagonal()
    ridge[list(unpenalized)] = 0

    def fitted(subset):
        def objective(b):
            value, slopes = loss(X[:, subset] @ b)
            shrinkage = ridge[subset] * b
            return value / w.sum() + shrinkage @ b / 2, slopes @ X[:, subset] / w.sum() + shrinkage

        found = optimize.minimize(objective, np.zeros(k), jac=True, tol=1e-9)
        return found.fun, np.bincount(subset, found.x, X.shape[1])

    subsets = (list(s) for s in combinations(range(X.shape[1]), k) if set(unpenalized) <= set(s))
    return min(map(fitted, subsets), key=lambda pair: pair[0])


def breslow(risks, y, by_row, times):
    w, curves = by_row["sample_weight"], np.zeros((len(y), len(times)))
    for stratum, time, at_risk, dying in risk_sets(y, **by_row):
        jump = w @ dying / (w * np.exp(risks) @ at_risk)
        curves += jump * np.outer((by_row["strata"] == stratum) * np.exp(risks), times >= time)
    return curves


def assert_curves(model, X=X, y=Y, by_row=BY_ROW):
    expected = breslow(model.predict(X, offset=by_row["offset"]), y, by_row, TIMES)
    new = {name: by_row[name] for name in NEW}
    assert_allclose(model.predict_cumulative_hazard_function(X, TIMES, **new), expected, 1e-9)
    assert_allclose(model.predict_survival_function(X, TIMES, **new), np.exp(-expected), atol=1e-9)


@pytest.fixture(scope="module")
def model():
    return SparseCox(3, ties="efron", l2=0.1, unpenalized=[0]).fit(X, Y, **BY_ROW)


@pytest.mark.parametrize("ties", TIES)
@pytest.mark.parametrize(("k", "l2", "unpenalized"), [(2, 0, []), (5, 0, []), (3, 0.3, [0, 4])])
@pytest.mark.parametrize("compiled", [True, False])
def test_a_fit_matches_enumeration(ties, k, l2, unpenalized, compiled, request):
    if not compiled:
        request.getfixturevalue("numpy_kernels")
    model = SparseCox(k, ties=ties, l2=l2, unpenalized=unpenalized, effort="low")
    objective, coef = best_of(X, Y, BY_ROW, ties, k, l2, unpenalized)
    assert model.fit(X, Y, **BY_ROW).result_.objective == pytest.approx(objective, rel=1e-9)
    assert_allclose(model.coef_, coef, atol=1e-6)
    assert_curves(model)


@pytest.mark.parametrize("solver", [BranchAndBound(local_search=False), "dipoa"])
def test_a_proof_with_unpenalized_covariates(solver):
    X, y, by_row = cohort(p=8)
    model = SparseCox(4, l2=0.2, unpenalized=[0, 2], solver=solver).fit(X, y, **by_row)
    best = best_of(X, y, by_row, "breslow", 4, 0.2, [0, 2])[0]
    assert (model.result_.status, model.result_.objective) == ("optimal", pytest.approx(best))
    assert model.result_.lower_bound <= best * (1 + 1e-9)


def test_the_first_bound_with_unpenalized_covariates_is_valid_and_close():
    X, y, by_row = cohort(p=9)
    model = SparseCox(4, l2=0.01, unpenalized=[0, 5], solver=BranchAndBound(node_limit=1))
    best = best_of(X, y, by_row, "breslow", 4, 0.01, [0, 5])[0]
    assert 0.9 * best < model.fit(X, y, **by_row).result_.lower_bound < best


def test_an_unpenalized_text_column_escapes_any_ridge():
    frame = pd.DataFrame({"x": X[:, 1], "site": np.array(list("uvw"))[np.arange(70) % 3]})
    plain = SparseCox(1).fit(frame[["site"]], Y, **BY_ROW)
    model = SparseCox(2, l2=1e9, unpenalized="site").fit(frame, Y, **BY_ROW)
    assert_allclose(model.coef_, [0, *plain.coef_], atol=1e-7)
    shrunk = SparseCox(2, l2=0.5, include="site").fit(frame, Y, **BY_ROW)
    assert np.linalg.norm(shrunk.coef_[1:]) < 0.9 * np.linalg.norm(plain.coef_)
    assert_curves(shrunk, frame)


def test_an_unpenalized_covariate_can_diverge():
    with pytest.warns(ConvergenceWarning, match="Give them a ridge too"):
        SparseCox(2, l2=0.1, unpenalized=0).fit(np.c_[1 - Y[:, 1], X], Y)


@pytest.mark.parametrize("compiled", [True, False])
def test_late_rows_with_vast_hazards_cost_no_digits(compiled, request):
    """A later cohort shares no risk set with the first, so its level cannot matter."""
    if not compiled:
        request.getfixturevalue("numpy_kernels")
    later = np.arange(70) % 2 == 0
    y, entry = Y + np.outer(later, [1e4, 0]), BY_ROW["entry"] + 1e4 * later
    apart = SparseCox(5).fit(X, Y, entry=BY_ROW["entry"], strata=later)
    for level in (-80, 80):
        model = SparseCox(5).fit(X, y, entry=entry, offset=1e3 + level * later)
        assert_allclose(model.coef_, apart.coef_, 1e-8)


def test_splitting_rows_in_time_changes_nothing():
    entry, whole = BY_ROW["entry"], SparseCox(2, ties="efron")
    middle = (entry + Y[:, 0]) / 2
    pieces = np.r_[X, X], np.r_[np.c_[middle, np.zeros(70)], Y]
    split = SparseCox(2, ties="efron").fit(*pieces, entry=np.r_[entry, middle])
    whole.fit(sparse.csr_array(X), Y, entry=entry)
    assert_allclose(split.predict_survival_function(X), whole.predict_survival_function(X), 1e-8)
    assert split.score(*pieces, entry=np.r_[entry, middle]) == whole.score(X, Y, entry=entry)


def test_curves_after_entry_their_medians_and_the_baseline(model):
    times, entry = model.event_times_, BY_ROW["entry"]
    assert_array_equal(times, np.unique(Y[Y[:, 1] * BY_ROW["sample_weight"] > 0, 0]))
    whole = model.predict_cumulative_hazard_function(X, **NEW)
    spent = model.predict_cumulative_hazard_function(X, entry, **NEW).diagonal()
    later = model.predict_survival_function(X, entry=entry, **NEW)
    assert_allclose(later, np.exp(-np.maximum(whole - spent[:, None], 0)))
    medians = np.where(later <= 0.5, times, np.inf).min(axis=1)
    assert_array_equal(model.predict_median(X, entry=entry, **NEW), medians)
    *mean, offset = np.average(np.c_[X, NEW["offset"]], 0, BY_ROW["sample_weight"])
    at_mean = model.predict_survival_function([mean], strata="b", offset=offset)
    assert_allclose(model.baseline_survival_["b"], at_mean[0])


def test_a_stratum_without_events_survives_and_a_dropped_row_has_no_curve():
    strata = np.where(Y[:, 1], 2, 1 + np.arange(70) % 2)
    model = SparseCox(2, missing="drop").fit(X, Y, strata=strata)
    new = {"strata": [1.0, np.nan, 2.0, 2.0], "entry": [0, 0, np.nan, 0]}
    rows = np.r_[X[:3], np.full((1, 5), np.nan)]
    assert_array_equal(model.predict_survival_function(rows, 5, **new).T, [[1] + [np.nan] * 3])
    assert_array_equal(model.predict_median(rows, **new), [np.inf] + [np.nan] * 3)


def test_durations_and_missing_entries():
    days = pd.to_timedelta(np.where(np.arange(70) == 3, np.nan, BY_ROW["entry"]), unit="D")
    y = pd.DataFrame({"time": pd.to_timedelta(Y[:, 0], unit="D"), "event": Y[:, 1]})
    model, kept = SparseCox(2, missing="drop").fit(X, y, entry=days), np.arange(70) != 3
    plain = SparseCox(2).fit(X[kept], Y[kept], entry=BY_ROW["entry"][kept])
    found = model.predict_survival_function(X, pd.to_timedelta(["84h"]))
    assert_allclose(found, plain.predict_survival_function(X, 3.5))
    assert model.score(X, y, entry=days) == plain.score(X[kept], Y[kept], entry=days[kept])


def test_concordance_compares_only_rows_at_risk(model):
    (times, events), w, strata = Y.T, BY_ROW["sample_weight"], BY_ROW["strata"]
    risks = model.predict(X, offset=NEW["offset"])
    later = (times > times[:, None]) | ((times == times[:, None]) & (events == 0))
    at_risk = later & (BY_ROW["entry"] < times[:, None]) & (strata == strata[:, None])
    pairs = at_risk * np.outer(w * events, w)
    right = pairs * (np.sign(risks[:, None] - risks) + 1) / 2
    assert model.score(X, Y, **BY_ROW) == pytest.approx(right.sum() / pairs.sum())
    one_by_one = np.c_[np.arange(70) + 1, events]
    assert np.isnan(model.score(X, one_by_one, w, entry=np.arange(70), offset=0))


def test_folds_are_scored_with_entry_and_offset_and_every_size_has_curves():
    arguments = {"ties": "efron", "unpenalized": [0]}
    tuned = SparseCoxCV(ks=[1, 3], l2s=0.1, cv=KFold(2), **arguments).fit(X, Y, **BY_ROW)
    train, test = FOLD
    own = take(BY_ROW, train)
    eta = X @ best_of(X[train], Y[train], own, "efron", 3, 0.1, [0])[1]
    added = loss_of(Y, BY_ROW, "efron")(eta)[0] - loss_of(Y[train], own, "efron")(eta[train])[0]
    expected = added / BY_ROW["sample_weight"][test].sum()
    assert tuned.validation_.fold_scores[0, 0, 1] == pytest.approx(expected, rel=1e-4)
    listed = psfit.best_subsets(SparseCox(2, **arguments), X, Y, 2, **BY_ROW)
    for model in (tuned, tuned.path_.estimator(1), tuned.path_.estimator(3), *listed):
        assert_curves(model)


def test_concordance_on_folds_heeds_strata_entry_and_offset():
    by_row, (train, test) = {name: BY_ROW[name] for name in (*NEW, "entry")}, FOLD
    with sklearn.config_context(enable_metadata_routing=True):
        (score,) = cross_val_score(SparseCox(2), X, Y, cv=[FOLD], params=by_row)
    model = SparseCox(2).fit(X[train], Y[train], **take(by_row, train))
    assert score == model.score(X[test], Y[test], **take(by_row, test))
    tuned = SparseCoxCV(ks=[2], l2s=0, cv=[FOLD], scoring="concordance").fit(X, Y, **by_row)
    assert abs(tuned.validation_.scores.item()) == pytest.approx(score)
    with pytest.raises(ValueError, match="needs a Cox model"):
        psfit.SparseRegressorCV(ks=1, scoring="concordance").fit(X, Y[:, 0])


@pytest.mark.parametrize("per_node", [1, 2])
def test_ranks_and_grids_agree_with_one_process(per_node):
    arguments = {"ks": [1, 3], "l2s": 0.1, "cv": 2, "ties": "efron", "unpenalized": [0]}
    alone = SparseCoxCV(**arguments).fit(X, Y, **BY_ROW)

    def agent(comm):
        grid = Grid(comm, ranks_per_node=per_node)
        cuts = [0, 0, 25, 70] if per_node == 1 else [0, 25, 70]
        rows, columns = slice(*cuts[grid.position[0] :][:2]), grid.block(70, 5)[1]
        own = {"X": X[rows, columns], "y": Y[rows], **take(BY_ROW, rows)}
        model = SparseCoxCV(comm=grid, **arguments).fit(**own)
        return model, model.global_score(**own)

    for model, score in run_agents(2 + per_node, agent):
        assert_allclose(model.validation_.scores, alone.validation_.scores, 1e-5)
        assert_allclose(model.baseline_survival_, alone.baseline_survival_, 1e-6)
        assert score == pytest.approx(alone.score(X, Y, **BY_ROW))


@pytest.mark.parametrize(
    ("entry", "message"), [(None, "use of entry"), (1e3, "rank 1: 35 rows leave no later")]
)
def test_one_ranks_bad_entry_stops_all(entry, message):
    def agent(comm):
        with pytest.raises(ValueError, match=message):
            SparseCox(1, comm=comm).fit(X[:35], Y[:35], entry=entry if comm.rank else 0)

    run_agents(2, agent)


def test_curves_are_saved_pickled_and_resumed(model, tmp_path):
    psfit.save(model, path := tmp_path / "model.json")
    assert psfit.load(path).get_params() == model.get_params()
    resumed = SparseCox(2, checkpoint=psfit.Checkpoint(tmp_path / "fit.ckpt", resume=True))
    resumed.fit(X, Y, **BY_ROW).fit(X, Y, **BY_ROW)
    for twin in (psfit.load(path), pickle.loads(pickle.dumps(model)), resumed):
        assert_curves(twin)
    with pytest.raises(ValueError, match="another run"):
        resumed.fit(X, Y, **BY_ROW | {"entry": BY_ROW["entry"] / 2})

    document = json.loads(path.read_text())
    del document["checksum"]
    document["baseline"]["strata"][0]["times"].reverse()
    path.write_text(json.dumps(document))
    with pytest.raises(ValueError, match=r"damaged.*ascending times"):
        psfit.load(path)
    del document["baseline"]
    path.write_text(json.dumps(document))
    with pytest.raises(ValueError, match="no baseline hazard"):
        psfit.load(path).predict_survival_function(X, **NEW)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"strata": None}, "fitted with strata"),
        ({"strata": "c"}, "stratum 'c' has no baseline"),
        ({"strata": ["a"]}, "strata has shape"),
        ({"strata": ["a", None] * 35}, "strata contains a missing"),
        ({"offset": None}, "fitted with an offset"),
        ({"entry": [1, 2]}, "entry has shape"),
        ({"times": [1, np.nan]}, "times contains NaN"),
        ({"times": [[1, 2]]}, "times must be a number or a vector"),
    ],
)
def test_bad_rows_to_predict(model, change, message):
    with pytest.raises(ValueError, match=message):
        model.predict_survival_function(X, **NEW | change)


@pytest.mark.parametrize(
    ("settings", "entry", "message"),
    [
        ({}, [0, 1], "entry has shape"),
        ({}, np.nan, "entry contains NaN"),
        ({}, Y[:, 0] * (np.arange(70) == 4), "1 row leaves no later than it enters.*row 4"),
        ({"unpenalized": [9]}, None, "unpenalized must hold"),
        ({"k": 1, "unpenalized": [0], "include": [1]}, None, "unpenalized force 2 features"),
    ],
)
def test_bad_fits(settings, entry, message):
    with pytest.raises(ValueError, match=message):
        SparseCox(**settings).fit(X, Y, entry=entry)


FIT = (
    "-k 3 --l2 0.1 --ties efron --unpenalized x0 --target time --event seen --entry entry "
    "--offset offset --strata strata --sample-weight sample_weight"
)


def table(labels=("a", "b")):
    frame = pd.DataFrame(X).add_prefix("x").assign(time=Y[:, 0], seen=Y[:, 1], **BY_ROW)
    return frame.assign(strata=np.where(frame.strata == "a", *labels))


@pytest.mark.parametrize("labels", [("01", "b"), (1, 2.5), ("2020-01-01", "2021-01-01")])
def test_the_command(model, command, written, tmp_path, labels):
    frame, out = table(labels), tmp_path / "model.json"
    options = FIT.split() + ["--text", "strata"] * ("01" in labels)
    command("fit", written(frame.to_csv(index=False)), *options, "--out", out)
    for rows in (np.arange(70), NEW["strata"] == "a"):
        data, new = written(frame.loc[rows].to_csv(index=False)), take(NEW, rows)
        printed = command("predict", out, data, "--times", 9, 5.5, "--median", "--entry", "entry")
        found, entry = pd.read_csv(StringIO(printed.out)), BY_ROW["entry"][rows]
        assert list(found) == ["prediction", "survival(9)", "survival(5.5)", "median"]
        curves = model.predict_survival_function(X[rows], [9, 5.5], entry=entry, **new)
        medians = model.predict_median(X[rows], entry=entry, **new)
        assert_allclose(found, np.c_[model.predict(X[rows], offset=new["offset"]), curves, medians])


def test_the_command_refuses(model, command, written, tmp_path):
    psfit.save(model, out := tmp_path / "model.json")
    data = written(table().to_csv(index=False))
    assert "say with --strata" in command("predict", out, data, "--median", status=2).err
    assert "need --times" in command("predict", out, data, "--entry", "entry", status=2).err
    refused = command("fit", data, "--target", "time", "--entry", "entry", status=2)
    assert "need --event" in refused.err


@pytest.mark.mpi
def test_the_command_on_ranks(written, tmp_path):
    data, out = written(table().to_csv(index=False)), tmp_path / "model.json"
    job = launching.psfit("fit", data, *FIT.split(), "--out", out, ranks=2)
    assert job.returncode == 0, job.stderr
    assert_curves(psfit.load(out), table().iloc[:, :5])


@pytest.fixture(scope="module")
def channing(data_dir):
    return pd.read_csv(data_dir / "channing.csv").assign(age=lambda rows: rows.entry / 12)


def test_channing_has_five_rows_that_are_never_at_risk(channing, data_dir, command):
    with pytest.raises(ValueError, match=r"5 rows leave no later.*row 433 \(entry 959, time 912\)"):
        SparseCox(1).fit(channing[["sex"]], channing[["exit", "cens"]], entry=channing.entry)
    fit = "fit", data_dir / "channing.csv", "-k", 1, "--columns", "sex", "--ties", "efron", "--json"
    fit += "--target", "exit", "--event", "cens", "--entry", "entry"
    assert "line 435 of" in command(*fit, status=2).err
    printed = command(*fit, "--missing", "drop")
    assert "5 rows leave no later" in printed.err
    assert_allclose(json.loads(printed.out)["coef"], [0.3219035539])


def test_channing_equals_lifelines_with_late_entry(channing):
    """The figures are from lifelines 0.30.3's CoxTimeVaryingFitter, whose baseline heeds entry."""
    model = SparseCox(2, ties="efron", missing="drop")
    with pytest.warns(UserWarning, match="5 rows leave no later"):
        model.fit(channing[["sex", "age"]], channing[["exit", "cens"]], entry=channing.entry)
    assert_allclose(model.coef_, [0.3441750042, -0.0416408357])
    survival = model.baseline_survival_.asof([840, 960, 1080, 1200])["baseline"]
    assert_allclose(survival, [0.8318882237, 0.6616605487, 0.2177045037, 0.0057755144])


def test_channing_equals_lifelines_with_strata(channing):
    """The figures are from lifelines 0.30.3's CoxPHFitter, on the time since entry."""
    rows = channing[channing.exit > channing.entry]
    X, y = rows[["age"]], np.c_[rows.exit - rows.entry, rows.cens]
    model = SparseCox(1, ties="efron").fit(X, y, strata=rows.sex)
    curves = model.predict_survival_function(X, [24, 60, 120], strata=rows.sex)
    assert_allclose(model.coef_, [0.0863387123])
    assert_allclose(curves[0], [0.9739215504, 0.8959911571, 0.7067208070])
    assert_allclose(curves[-1], [0.9001091311, 0.7512453608, 0.4246422393])
    assert_array_equal(model.predict_median(X, strata=rows.sex)[[0, 1, -1]], [np.inf, 66, 111])
    assert model.score(X, y, strata=rows.sex) == pytest.approx(0.6563819530)
