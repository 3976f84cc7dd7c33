"""The estimators' `missing`, against tables that were completed beforehand."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.model_selection import GroupKFold, KFold, PredefinedSplit, cross_val_score

import psfit
from psfit import SparseClassifier, SparseCox, SparseRegressor, SparseRegressorCV
from tests.shops import ESTIMATORS, on_agents, shops, target_for

X, Y = shops()
ROWS = np.arange(len(X))
X = X.assign(area=X["area"].mask(ROWS % 17 == 1), town=X["town"].mask(ROWS % 23 == 2))
Y = Y.mask(ROWS == 4)
NUMBERS = X.drop(columns="town")
COMPLETE = X.notna().all(axis=1) & Y.notna()
every_estimator = pytest.mark.parametrize("model", ESTIMATORS, ids=lambda x: type(x).__name__)


def imputed(frame):
    seen = frame[Y.notna()]
    return frame.fillna({"area": seen["area"].mean(), "town": X["town"][Y.notna()].mode()[0]})


@every_estimator
@pytest.mark.parametrize("missing", ["drop", "impute"])
def test_a_fit_is_that_of_the_completed_table(model, missing, tmp_path):
    frame, kept = (X, COMPLETE) if missing == "drop" else (imputed(X), Y.notna())
    y, weights = target_for(model, Y), pd.Series(1 + ROWS % 3)
    expected = clone(model).fit(frame[kept], y[kept], weights[kept])
    model = clone(model).set_params(missing=missing).fit(X, y, weights)
    assert_allclose(model.coef_, expected.coef_, atol=1e-7)
    assert model.result_.n_samples == kept.sum()
    score = expected.score(frame[kept], y[kept], weights[kept])
    assert model.score(X, y, weights) == pytest.approx(score)
    assert model.global_score(X, y, weights) == pytest.approx(score)
    assert_allclose(on_agents(model, X, y, sample_weight=weights)[0].coef_, model.coef_, atol=1e-5)

    psfit.save(model, tmp_path / "model.json")
    loaded = psfit.load(tmp_path / "model.json")
    predicted, known = pd.Series(loaded.predict(X)), frame.notna().all(axis=1)
    assert loaded.missing == missing
    assert_array_equal(predicted.notna(), known)
    assert list(predicted[known]) == pytest.approx(list(expected.predict(frame[known])), abs=1e-6)


@pytest.mark.parametrize("form", [np.array, sparse.csr_array, sparse.csc_matrix, np.ndarray.tolist])
@pytest.mark.parametrize("missing", ["drop", "impute"])
def test_matrices_are_completed_and_never_changed(form, missing):
    given, expected = form(NUMBERS.to_numpy()), SparseRegressor(2, missing=missing).fit(NUMBERS, Y)
    model = clone(expected).fit(given, Y)
    assert_allclose(model.predict(given), expected.predict(NUMBERS))
    assert_array_equal(given.toarray() if sparse.issparse(given) else given, NUMBERS)
    assert NUMBERS["area"].isna().sum() == 7


@pytest.mark.parametrize("missing", ["drop", "impute"])
def test_the_command_and_rows_on_disk_give_the_same_model(missing, command, tmp_path):
    noise = pd.DataFrame(np.random.default_rng(1).normal(size=(30 * len(X), 40))).add_prefix("n")
    frame, y = (pd.concat([part] * 30, ignore_index=True) for part in (X, Y))
    frame, path = frame.join(noise), tmp_path / "shops.parquet"
    frame.assign(sales=y).to_parquet(path)
    expected = SparseRegressor(3, missing=missing).fit(frame, y)
    options = "--target", "sales", "-k", 3, "--missing", missing, "--out", tmp_path / "model.json"
    printed = json.loads(command("fit", path, *options, "--json").out)
    assert printed["n_samples"] == expected.result_.n_samples
    assert_allclose(psfit.load(tmp_path / "model.json").predict(frame), expected.predict(frame))
    on_disk, targets = psfit.read(path, target="sales", max_memory="4M")
    assert not isinstance(on_disk, pd.DataFrame)
    predicted = clone(expected).fit(on_disk, targets).predict(on_disk)
    assert_allclose(predicted, expected.predict(frame[y.notna()]))


def test_a_lone_row_and_a_rank_may_lack_a_text_column_wholly():
    frame = X.assign(town=X["town"].mask(ROWS < 25))
    model = SparseRegressor(3, missing="impute").fit(frame, Y)
    row = pd.DataFrame({"area": [None], "staff": [5.0], "town": [np.nan]})
    assert_allclose(model.predict(row), model.predict(X.iloc[[1]].assign(staff=5.0, town=None)))

    def fit(comm, missing):
        own = frame[25:] if comm.rank else frame[:25].assign(town=np.nan)
        return SparseRegressor(3, missing=missing, comm=comm).fit(own, Y[own.index]).coef_

    for missing in ("drop", "impute"):
        expected = model.set_params(missing=missing).fit(frame, Y).coef_
        assert_allclose(psfit.run_agents(2, lambda comm, how=missing: fit(comm, how))[0], expected)


def test_a_dropped_row_has_no_class_and_no_probability():
    model = SparseClassifier(3, missing="drop").fit(X, (Y // 4).clip(3, 5).astype("Int64"))
    gaps = X.isna().any(axis=1)
    assert_array_equal(np.isnan(model.predict(X)), gaps)
    assert_array_equal(np.isnan(model.predict_proba(X)).all(axis=1), gaps)


def test_weights_and_offsets_are_dropped_but_not_imputed():
    extra = np.where(ROWS == 9, np.nan, 1.0)
    for name in ("sample_weight", "offset"):
        with pytest.raises(ValueError, match=f"{name} is missing at row 9"):
            SparseRegressor(3, missing="impute").fit(X, Y, **{name: extra})
        model = SparseRegressor(3, missing="drop").fit(X, Y, **{name: extra})
        assert model.result_.n_samples == COMPLETE.sum() - 1
    assert np.isnan(model.predict(X, offset=extra)[8:11]).tolist() == [False, True, False]


def test_folds_and_groups_count_rows_as_the_user_does():
    groups, model = ROWS // 40, SparseRegressorCV(ks=3, l2s=0, missing="drop")
    whole = clone(model).set_params(cv=PredefinedSplit(groups[COMPLETE]))
    expected = whole.fit(X[COMPLETE], Y[COMPLETE]).validation_.scores
    for cv in (PredefinedSplit(groups), list(KFold(3).split(X)), GroupKFold(3)):
        fitted = model.set_params(cv=cv).fit(X, Y, groups=groups)
        assert_allclose(fitted.validation_.scores, expected)
    # The first agent drops no row of its own.
    model.set_params(cv=list(KFold(3).split(X)))
    assert_allclose(on_agents(model, X, Y, cuts=(1, 50))[0].validation_.scores, expected)
    assert cross_val_score(SparseRegressor(3, missing="drop"), X, Y).min() > 0.7


def test_paths_and_subsamples_take_it_too():
    model = SparseRegressor(3, missing="impute")
    assert_allclose(psfit.fit_path(model, X, Y).estimator(3).predict(X), model.fit(X, Y).predict(X))
    assert psfit.selection_frequencies(model, X, Y, n_subsamples=2).frequencies[0] == 1


@pytest.mark.parametrize(
    ("missing", "frame", "message"),
    [
        ("keep", X, "missing must be one of"),
        ("drop", X.assign(noise=np.nan), "no row is left.*'noise' is mostly missing"),
        ("impute", X.assign(noise=np.nan), "'noise' has no value to impute from"),
        ("drop", NUMBERS.assign(noise=np.where(ROWS == 20, np.inf, 0)), "infinity at row 20"),
    ],
)
def test_what_cannot_be_completed_is_refused_on_every_rank(missing, frame, message):
    with pytest.raises(ValueError, match=message):
        on_agents(SparseRegressor(3, missing=missing), frame, Y)


def test_ranks_must_treat_gaps_alike():
    def fit(comm):
        SparseRegressor(missing=["error", "drop"][comm.rank], comm=comm).fit(X, Y)

    with pytest.raises(ValueError, match="missing must be the same on every rank"):
        psfit.run_agents(2, fit)


def test_censored_rows_without_a_time_are_not_lost_unsaid():
    model, y = SparseCox(2, missing="drop"), target_for(SparseCox(), Y.mask(ROWS == 5))
    with pytest.warns(UserWarning, match="1 of the rows without a time are censored"):
        model.fit(X, y)
    with pytest.raises(ValueError, match="only the events would be fitted"):
        model.fit(X, y.assign(time=y["time"].where(y["event"])))
