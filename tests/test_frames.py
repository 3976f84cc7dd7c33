"""Data frames as users have them: reference levels, dates, other libraries, and small integers."""

import datetime as dt
import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import psfit
from psfit import SparseCox, SparseRegressor
from tests.shops import ESTIMATORS, on_agents, shops, target_for
from tests.test_design import peak_bytes

X, Y = shops()
NUMBERS = X.drop(columns="town")
DAYS = (10 * X["area"]).round()


@pytest.mark.parametrize("model", ESTIMATORS, ids=lambda model: type(model).__name__)
def test_a_reference_changes_the_report_and_not_the_model(model, tmp_path):
    y, named = target_for(model, Y), clone(model).set_params(reference={"town": "Ys"})
    usual, named = clone(model).fit(X, y), named.fit(X, y)
    assert list(named.coef_names_[3:]) == ["town=Avalon", "town=Camelot"]
    camelot, ys = usual.coef_.ravel()[3:]
    assert_allclose(named.coef_.ravel()[3:], [-ys, camelot - ys], rtol=1e-4)
    assert_allclose(on_agents(named, X, y)[0].coef_, named.coef_, atol=1e-5)
    psfit.save(named, tmp_path / "model.json")
    loaded = psfit.load(tmp_path / "model.json")
    assert loaded.reference == {"town": "Ys"}
    assert_array_equal(loaded.predict(X), named.predict(X))


def test_a_reference_may_be_a_number():
    frame = X.assign(town=pd.Categorical(X["town"].map({"Avalon": 1.0, "Camelot": 2.0, "Ys": 3.0})))
    model = SparseRegressor(3, reference={3: np.int64(2)}).fit(frame.set_axis(range(4), axis=1), Y)
    assert list(model.coef_names_[3:]) == ["3=1", "3=3"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reference": "Ys"}, "must be a dict"),
        ({"reference": {"twon": "Ys"}}, "Did you mean 'town'"),
        ({"reference": {"area": 1}}, "'area' is not text"),
        ({"reference": {"town": "Troy"}}, "no level 'Troy'"),
        ({"reference": {"town": "Ys"}, "fit_intercept": False}, "without an intercept"),
    ],
)
def test_a_bad_reference_is_refused_on_every_rank(settings, message):
    with pytest.raises(ValueError, match=message):
        on_agents(SparseRegressor(3, **settings), X, Y)


def test_the_command_takes_a_reference(command, written):
    path = written(X.assign(y=Y).replace("Ys", "<=5").to_csv(index=False))
    fit = "fit", path, "--target", "y", "-k", 3
    printed = command(*fit, "--reference", "town=<=5", "--lower", -9, "--json")
    assert json.loads(printed.out)["features"][2:] == ["town=Avalon", "town=Camelot"]
    assert not printed.err
    assert "COLUMN=LEVEL" in command(*fit, "--reference", "town", status=2).err
    twice = "--reference", "town=Avalon", "--reference", "town=Camelot"
    assert "two levels of 'town'" in command(*fit, *twice, status=2).err
    assert "warning: the bounds on 'town'" in command("path", *fit[1:], "--lower", 0).err


def in_polars(frame):
    order = pl.Enum(list(frame["town"].cat.categories))
    return pl.from_pandas(frame.astype({"town": str})).cast({"town": order, "opened": pl.Date})


@pytest.mark.parametrize(
    "form",
    [
        lambda frame: frame,
        in_polars,
        pa.table,
        pa.RecordBatch.from_pandas,
        lambda frame: pa.table(frame).to_pandas(types_mapper=pd.ArrowDtype),
        lambda frame: frame.convert_dtypes(),
    ],
    ids=["pandas", "polars", "arrow", "batch", "arrow_in_pandas", "nullable"],
)
def test_every_kind_of_frame_gives_one_model(form):
    plain = X.assign(opened=DAYS, big=(X["noise"] > 5) * 1.0).drop(columns="area")
    plain["staff"] = plain["staff"].round().mask(X.index == 3)
    frame = plain.assign(
        town=pd.Categorical(X["town"], ["Ys", "Troy", "Camelot", "Avalon"], ordered=True),
        opened=pd.to_datetime(DAYS, unit="D"),
        staff=plain["staff"].astype("Int64"),
        big=plain["big"] > 0,
    )
    expected = SparseRegressor(3, reference={"town": "Ys"}, missing="impute").fit(plain, Y)
    model = SparseRegressor(3, missing="impute").fit(form(frame), pl.Series("sales", Y))
    assert list(model.coef_names_[2:4]) == ["town=Camelot", "town=Avalon"]
    assert model.intercept_ == pytest.approx(expected.intercept_)
    assert_allclose(model.predict(form(frame)), expected.predict(plain))
    assert model.score(form(frame), pa.array(Y)) == pytest.approx(expected.score(plain, Y))


def test_a_lazy_frame_is_refused_with_the_remedy():
    with pytest.raises(TypeError, match=r"X\.collect\(\)"):
        SparseRegressor().fit(pl.from_pandas(X).lazy(), Y)


TIMES = {
    "seconds": lambda days: pd.to_timedelta(days, unit="D").astype("timedelta64[s]"),
    "nanoseconds": lambda days: pd.to_timedelta(days, unit="D").astype("timedelta64[ns]"),
    "timedelta": lambda days: pd.to_timedelta(days, unit="D").astype(object),
    "dates": lambda days: pd.to_datetime(days, unit="D"),
    "date": lambda days: pd.to_datetime(days, unit="D").dt.date,
    "zoned": lambda days: pd.to_datetime(days, unit="D", utc=True).dt.tz_convert(
        dt.timezone(dt.timedelta(hours=9))
    ),
    "periods": lambda days: pd.to_datetime(days, unit="D").dt.to_period("D"),
}


@pytest.mark.parametrize("convert", TIMES.values(), ids=TIMES)
def test_dates_and_durations_are_days(convert):
    expected = SparseRegressor(1).fit(DAYS.to_frame(), Y)
    frame, with_gap = convert(DAYS).to_frame(), convert(DAYS.mask(X.index == 7))
    for form in (lambda x: x, pd.DataFrame.to_numpy):
        model = SparseRegressor(1).fit(form(frame), Y)
        assert_allclose(model.predict(form(frame)), expected.predict(DAYS.to_frame()))
        assert (model.coef_, model.intercept_) == (expected.coef_, expected.intercept_)
        assert " in days" in str(model.summary())
        with pytest.raises(ValueError, match=r"NaN.* row 7"):
            clone(model).fit(form(with_gap.to_frame()), Y)
        with pytest.raises(ValueError, match="NaN"):
            model.predict(form(with_gap.to_frame()))
    model = SparseRegressor(1).fit(NUMBERS, convert(DAYS))
    assert_allclose(model.predict(NUMBERS), DAYS, atol=0.6)
    assert model.score(NUMBERS, convert(DAYS)) == model.score(NUMBERS, DAYS)
    with pytest.raises(ValueError, match="y contains NaN at row 7"):
        model.fit(NUMBERS, with_gap)


@pytest.mark.parametrize("form", [lambda y: y, lambda y: y.iloc[:, ::-1].to_records(index=False)])
def test_survival_times_may_be_durations(form):
    y = pd.DataFrame({"time": (10 * Y).round(), "event": X.index % 3 > 0})
    timed = y.assign(time=pd.to_timedelta(y["time"], unit="D"))
    model, expected = SparseCox(2).fit(X, form(timed)), SparseCox(2).fit(X, y)
    assert_array_equal(model.coef_, expected.coef_)
    assert model.score(X, form(timed)) == expected.score(X, y)
    with pytest.raises(ValueError, match="time in y contains NaN at row 7"):
        model.fit(X, form(timed.assign(time=timed["time"].mask(X.index == 7))))


def test_dates_where_the_fit_had_numbers_or_durations_are_pointed_out():
    for fitted in (DAYS, TIMES["seconds"](DAYS)):
        model = SparseRegressor(1).fit(fitted.to_frame(), Y)
        with pytest.warns(UserWarning, match="'area' is counted in days since 1970"):
            model.predict(TIMES["dates"](DAYS).to_frame())


@pytest.mark.parametrize("fitted_on_text", [False, True])
def test_dates_may_be_text_in_the_fit_or_in_new_rows(tmp_path, fitted_on_text):
    text = pd.DataFrame({"day": ["2020-01-01", "2020-01-03", "2020-02-01"] * 3})
    text.to_csv(tmp_path / "days.csv", index=False)
    days, y = psfit.read(tmp_path / "days.csv")[0], [0.0, 2.0, 31.0] * 3
    model = SparseRegressor(1).fit(text if fitted_on_text else days, y)
    for X in (text, days, text.apply(pd.to_datetime)):
        assert_allclose(model.predict(X), y, atol=1e-6)


@pytest.mark.parametrize("cell", [20200714, "20200714", 1.6e18, "14/07/2020"])
def test_a_date_in_another_form_is_refused_by_predict(cell):
    X = pd.DataFrame({"day": pd.date_range("2020", periods=4)})
    with pytest.raises(ValueError, match="'day' held dates in the fit"):
        SparseRegressor(1).fit(X, [1.0, 2, 3, 5]).predict(pd.DataFrame({"day": [cell]}))


def test_a_time_of_day_is_days():
    X = pl.DataFrame({"at": [dt.time(6), dt.time(12), dt.time(18)]})
    assert_allclose(SparseRegressor(1).fit(X, [1.0, 2, 3]).coef_, [4])


@pytest.mark.parametrize("dtype", [float, np.int16])
def test_masked_entries_are_missing(dtype):
    x = np.ma.masked_equal(np.array([1, 2, -999, 4], dtype), -999)
    plain = np.array([2.0, 4, 50, 8])
    assert_allclose(SparseRegressor(1, missing="drop").fit(x[:, None], plain).coef_, [2])
    assert_allclose(SparseRegressor(1, missing="drop").fit(plain[:, None], x).coef_, [0.5])
    classifier = psfit.SparseClassifier(1, missing="drop").fit(plain[:, None], x)
    assert_array_equal(classifier.classes_, [1, 2, 4])
    with pytest.raises(ValueError, match="NaN"):
        SparseRegressor(1).fit(x[:, None], plain)


def test_all_ranks_know_the_units():
    frame = X.assign(area=pd.to_timedelta(DAYS, unit="D").astype(object))
    assert all("area in days" in str(m.summary()) for m in on_agents(SparseRegressor(3), frame, Y))


@pytest.mark.parametrize("form", [lambda frame: frame, pl.from_pandas, pa.table])
@pytest.mark.parametrize("frame", [X, NUMBERS], ids=["text", "numbers"])
def test_predict_needs_only_the_columns_that_are_used(frame, form):
    model = SparseRegressor(frame.shape[1] - 1).fit(frame, Y)
    expected, used = model.predict(frame), frame.drop(columns="noise")
    odd = used.assign(noise=np.nan), used.assign(noise="?"), used.assign(other=dt.time(9))
    for rows in (used, used.iloc[:, ::-1], frame.assign(y=Y), *odd):
        assert_array_equal(model.predict(form(rows)), expected)
    with pytest.raises(ValueError, match="staff"):
        model.predict(form(frame.drop(columns="staff")))
    with pytest.raises(ValueError, match="row 2, column 'staff'"):
        model.predict(form(frame.assign(staff=X["staff"].mask(X.index == 2))))
    with pytest.raises(ValueError, match="same name, 'area'"):
        model.predict(pd.concat([frame, frame["area"]], axis=1))


def test_integer_labels_are_never_mistaken_silently():
    frame = NUMBERS.set_axis([1, 2, 3], axis=1)
    with pytest.warns(UserWarning, match="1 in include is ambiguous.*position of column 2"):
        assert SparseRegressor(1, include=[1]).fit(frame, Y).support_[1]
    with pytest.raises(ValueError, match="positions from 0 to 2, not 3"):
        SparseRegressor(1, include=[3]).fit(frame, Y)
    assert SparseRegressor(1, include=[2]).fit(frame.set_axis(range(3), axis=1), Y).support_[2]
    model = SparseRegressor(2).fit(frame, Y)
    assert_array_equal(model.predict(frame[[2, 1]]), model.predict(frame))
    with pytest.warns(UserWarning, match="another order"):
        model.predict(frame[[3, 2, 1]])


@pytest.mark.parametrize("name", ["feature_groups", "bounds"])
def test_a_series_by_column_in_another_order_is_pointed_out(name):
    values = pd.Series({"staff": 1, "area": 2, "noise": 3})
    with pytest.warns(UserWarning, match=rf"{name}.*another order than X\.columns"):
        SparseRegressor(2, **{name: (None, values) if name == "bounds" else values}).fit(NUMBERS, Y)


@pytest.mark.parametrize(
    ("dtype", "missing"), [(np.int8, "error"), (np.uint16, "drop"), (bool, "impute")]
)
@pytest.mark.parametrize("form", [np.asarray, pd.DataFrame])
def test_small_integers_are_never_widened_whole(dtype, missing, form):
    rng = np.random.default_rng(0)
    values = rng.integers(0, 2, (3000, 4000), np.uint8).astype(dtype)
    y, given = values[:, :3] @ [1.0, 2.0, 3.0], form(values)
    model = SparseRegressor(3, effort="low", missing=missing).fit(given[:99], y[:99])
    assert peak_bytes(lambda: model.fit(given, y).predict(given)) < values.nbytes
    assert_allclose(model.predict(given), y, atol=1e-9)
    model.coef_[:] = 1
    assert peak_bytes(lambda: model.predict(given)) < 3 * values.nbytes
