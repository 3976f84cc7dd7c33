"""The warnings of what is probably not data, and silence on what is."""

import warnings
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import psfit
from psfit import SparseClassifier, SparseCox, SparseRegressor
from tests.shops import ESTIMATORS, on_agents, shops, target_for

X, Y = shops()
N, RNG = len(X), np.random.default_rng(1)
MODEL = SparseRegressor(2, effort="low")


def said(call, *arguments, **options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        call(*arguments, **options)
    return [str(warning.message) for warning in caught]


def the_warning(frame, y, model=MODEL, **by_row):
    """The only one of a fit, of which three agents each give one too."""
    (message,) = said(clone(model).fit, frame, y, **by_row)
    ((shared, count),) = Counter(said(on_agents, model, frame, y, **by_row)).items()
    assert count == 3
    assert shared.split(" looks like a row")[-1] == message.split(" looks like a row")[-1]
    return message


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("Unnamed: 0", np.arange(N)),
        ("Zeile", np.arange(N, 0, -1.0)),
        ("编号", 50_000 + RNG.permutation(N)),
        ("filtered", np.sort(RNG.permutation(2 * N)[:N])),
        ("customerID", RNG.permutation(10**6)[:N]),
        ("policy_no", 10**12 + RNG.permutation(10**6)[:N]),
        ("index", np.arange(N) % 40),
    ],
)
def test_row_numbers_and_identifiers(name, values):
    for frame in (X, X.drop(columns="town")):
        message = the_warning(frame.assign(**{name: values}), Y)
        assert message.startswith(f"column {name!r} looks like row numbers or an identifier.")
    assert not said(SparseRegressor(2, include=[name]).fit, X.assign(**{name: values}), Y)


def test_a_large_table_is_judged_by_a_sample():
    frame, y = shops(20_000)
    rows = np.arange(len(y))
    frame = frame.assign(a=rows // 3, b=rows, c=RNG.permutation(rows), d=RNG.choice(rows, len(y)))
    assert "'b' looks like row numbers or an identifier, and so does 'c'." in the_warning(frame, y)
    assert "row 20000 looks" in the_warning(*with_totals(frame[["area", "staff", "d"]], y))


def test_columns_that_only_resemble_identifiers():
    frame = X.assign(
        year=1900 + np.arange(N),
        day=pd.date_range("2020-01-01", periods=N),
        hour=np.arange(N) % 24,
        income=np.sort(RNG.permutation(10**6)[:N]),
        paid=RNG.permutation(10**6)[:N],
        shop_id=RNG.integers(0, 30, N),
        dose=np.arange(N) / 4,
    )
    assert not said(MODEL.fit, frame, Y)
    assert not said(MODEL.fit, np.arange(N)[:, None], Y)


def with_totals(frame, y, place=None, also=()):
    table = frame.assign(sales=y)
    rows = table.select_dtypes("number").agg(["sum", *also])
    rows = rows.assign(town="合计") if "town" in frame else rows
    place = len(table) if place is None else place
    table = pd.concat([table[:place], rows, table[place:]], ignore_index=True).round(1)
    return table.drop(columns="sales"), table["sales"]


@pytest.mark.parametrize("place", [0, 50, N])
@pytest.mark.parametrize("also", [(), ("mean",)])
def test_a_row_of_totals(place, also):
    frame, y = with_totals(X, Y, place, also)
    assert the_warning(frame, y).startswith(f"row {place} looks like a row of totals")


def test_totals_of_every_kind():
    frame, y = with_totals(X, Y)
    assert "totals" in the_warning(frame[["town"]], y)
    assert "totals" in the_warning(frame.assign(noise=frame["noise"].clip(0, 5)), y)
    assert "totals" in the_warning(frame, y > 15, SparseClassifier(2))
    assert "totals" in the_warning(*with_totals(X.assign(area=X["area"] - 5.2), -Y))
    parts = [with_totals(X[rows], Y[rows]) for rows in (slice(60), slice(60, N))]
    parts.append((frame[-1:], y[-1:]))
    joined = (pd.concat(each, ignore_index=True) for each in zip(*parts, strict=True))
    assert f"row {N + 2} looks" in the_warning(*joined)
    frame.loc[::10, "area"] = frame["area"][-1:]
    for missing in ("drop", "impute"):
        assert f"row {N} looks" in the_warning(frame, y, SparseRegressor(2, missing=missing))


def test_a_row_that_is_merely_large_is_no_total():
    for seed in range(100):
        rng = np.random.default_rng(seed)
        n = rng.integers(10, 60)
        sizes = np.sort(rng.lognormal(0, 2, n))[:, None] * rng.lognormal(0, 0.3, (n, 3))
        values = rng.integers(-2, 3, (n, 3)) if seed % 2 else sizes.round()
        assert not said(SparseRegressor(0).fit, pd.DataFrame(values[:, 1:]), values[:, 0])


@pytest.mark.parametrize(
    "pair",
    [
        ("North", "north"),
        ("north", "north "),
        ("New York", "New\u00a0York"),
        ("New York", "NewYork"),
        ("Caf\u00e9", "Cafe\u0301"),
        ("STRASSE", "Straße"),
        ("Киев", "киев"),
        ("A1", "\uff21\uff11"),
        ("east", "\ufeffeast"),
    ],
)
def test_levels_that_look_alike(pair):
    towns = pd.Series(np.repeat([*pair, "Other", "Other"], N // 4))
    message = the_warning(X.assign(town=towns), Y)
    assert message.startswith("column 'town' has levels that differ only in case, spaces or")
    first, second = message.split("such as ")[1].split(". ")[0].split(" and ")
    assert first != second
    assert "target 'y' has levels" in the_warning(X, towns, SparseClassifier(1))


@pytest.mark.parametrize("missing", ["drop", "impute"])
def test_a_column_that_is_mostly_missing(missing, command, written):
    model, frame = SparseRegressor(2, missing=missing), X.assign(noise=X["noise"][80:])
    message = the_warning(frame, Y, model)
    assert message.startswith("column 'noise' is mostly missing (80 of 120 rows). Exclude it")
    path = written(frame.assign(y=Y).to_csv(index=False))
    assert message in command("fit", path, "--target", "y", "-k", 2, "--missing", missing).err
    assert not said(on_agents, model, X.assign(noise=X["noise"][25:]), Y)


@pytest.mark.parametrize("name", ["y", "sample_weight", "offset"])
def test_an_index_in_another_order(name):
    for index in (X.index, "r" + X.index.astype(str)):
        frame, y = X.set_axis(index), Y.set_axis(index)
        message = the_warning(frame, **{"y": y, name: y.sort_values()})
        assert f"index of {name} is in another order than X.index" in message


def test_an_index_that_was_reset_or_lagged_is_no_fault():
    rows, days = RNG.permutation(N)[:90], pd.date_range("2020-01-01", periods=N)
    assert not said(MODEL.fit, X.iloc[rows].reset_index(drop=True), Y.iloc[rows])
    assert not said(MODEL.fit, X.set_axis(days)[:-1], Y.set_axis(days)[1:])


def test_negative_survival_times(command, written):
    y = target_for(SparseCox(), Y)
    y.loc[[3, 90], "time"] = -1, -999
    assert "time is negative in 2 rows, down to -999" in the_warning(X, y, SparseCox(2))
    path = written(X.join(y).to_csv(index=False))
    printed = command("fit", path, "--target", "time", "--event", "event", "-k", 2)
    assert "warning: the survival time 'time' is negative in 2 rows" in printed.err


def test_every_way_to_fit_warns_once_from_the_callers_line():
    frame = X.assign(id=X.index)
    with pytest.warns(UserWarning, match="'id' looks like") as caught:  # noqa: PT031
        for model in ESTIMATORS:
            clone(model).fit(frame, target_for(model, Y))
        psfit.fit_path(MODEL, frame, Y)
        psfit.selection_frequencies(MODEL, frame, Y, n_subsamples=2)
    assert [warning.filename for warning in caught] == [__file__] * (len(ESTIMATORS) + 2)


@pytest.mark.parametrize("action", ["fit", "path"])
def test_the_command_warns_and_keeps_every_row(action, command, written):
    frame, y = with_totals(X, Y)
    frame = frame.assign(town=frame["town"].mask(frame.index == 0, "YS"), row=frame.index, y=y)
    path = written(frame.to_csv(index=False))
    printed = command(action, path, "--target", "y", "-k", 2, "--json")
    assert f'"n_samples": {N + 1}' in printed.out
    for words in (
        "column 'town' has levels",
        "column 'row' looks",
        f"line {N + 2} of {path} looks",
    ):
        assert printed.err.count(f"psfit: warning: {words}") == 1


def test_a_run_of_dates_in_a_file_is_meant(command, written):
    path = written(X.assign(day=pd.date_range("2020-01-01", periods=N), y=Y).to_csv(index=False))
    assert "warning" not in command("fit", path, "--target", "y", "-k", 2).err
    assert not said(MODEL.fit, *psfit.read(path, target="y"))


TARGETS = {
    "barro.csv": "y.net",
    "bemtpl97.parquet": "nclaims",
    "bikeshare.csv": "bikers",
    "channing.csv": "time --event cens",
    "engel.csv": "foodexp",
    "hitters.csv": "Salary",
    "prostate.csv": "lpsa",
    "publication.csv": "time --event status",
    "spambase.csv": "type",
    "wine_ordinal.csv": "rating",
}


def test_public_data_draw_no_warning(data_dir, dataset, command):
    for name, target in TARGETS.items():
        assert (
            "warning"
            not in command("fit", data_dir / name, "-k", 0, "--target", *target.split()).err
        )
    for path in data_dir.glob("*.npz"):
        values, y = dataset(path.stem)
        if isinstance(values, np.ndarray):
            assert not said(SparseRegressor(0).fit, pd.DataFrame(values, copy=False), y), path
