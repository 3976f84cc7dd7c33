"""Parquet and Feather files, and the folders that data lakes make of them."""

import datetime as dt
import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

import psfit
from tests.reading import cells, predictions, read_on, shares


def arrow_file(opener):
    def write(table, path):
        with opener(str(path), table.schema) as writer:
            writer.write_table(table, max_chunksize=2)

    return write


WRITERS = {
    "parquet": lambda table, path: pq.write_table(table, path, row_group_size=2),
    "feather": arrow_file(pa.ipc.new_file),
    "stream": arrow_file(pa.ipc.new_stream),
}
SALES = pd.DataFrame({"x": np.arange(12.0) % 5, "city": ["São Paulo", "a/b", "Oslo"] * 4})
SALES["y"] = SALES["x"] + 10 * (SALES["city"] == "Oslo")


@pytest.fixture(params=WRITERS)
def saved(request, tmp_path):
    def save(**columns):
        WRITERS[request.param](pa.table(columns), tmp_path / "data")
        return tmp_path / "data"

    return save


def coded(indices, values, ordered=False):
    return pa.DictionaryArray.from_arrays(pa.array(indices, pa.int8()), values, ordered=ordered)


def test_dates_and_durations_are_days(saved, caplog):
    path = saved(
        day=pa.array([dt.date(1969, 12, 31), None, dt.date(1970, 1, 11)]),
        moment=pa.array([0, 43_200, None], pa.timestamp("s", "Asia/Tokyo")),
        wait=pa.array([None, dt.timedelta(hours=6), dt.timedelta(-2)], pa.duration("ns")),
        clock=pa.array([dt.time(18), None, dt.time(0)], pa.time32("ms")),
    )
    assert cells(read_on(2, path)[0]) == {
        "day": [-1, None, 10],
        "moment": [0, 0.5, None],
        "wait": [None, 0.25, -2],
        "clock": [0.75, None, 0],
    }
    assert "'day', 'moment' as days since 1970-01-01" in caplog.text


def test_a_dictionary_holds_what_its_values_are(saved):
    path = saved(
        dose=coded([1, 0, None], [2.5, 10.0]),
        town=coded([2, 1, 0], [b"Gen\xc3\xa8ve", b"Bern", b"Gen\xc3\xa8ve"]),
        day=coded([0, 0, 1], [dt.date(1970, 1, 2), dt.date(1970, 1, 5)]),
    )
    expected = {"dose": [10, 2.5, None], "town": ["Genève", "Bern", "Genève"], "day": [1, 1, 4]}
    assert cells(read_on(2, path)[0]) == expected


def test_nulls_in_a_dictionary_and_runs(tmp_path):
    runs = pa.RunEndEncodedArray.from_arrays
    columns = {"a": coded([0, 1, 1], ["u", None]), "b": runs([2, 3], [7, None])}
    WRITERS["feather"](pa.table(columns | {"c": runs([1, 3], ["v", "w"])}), tmp_path / "data")
    expected = {"a": ["u", None, None], "b": [7, 7, None], "c": ["v", "w", "w"]}
    assert cells(read_on(2, tmp_path / "data")[0]) == expected


def test_an_ordered_dictionary_keeps_its_order(saved, command):
    path = saved(size=coded([2, 2, 1, 1, 0, 0], ["low", "mid", "high"], True), y=[3, 3, 2, 2, 1, 1])
    for X, _ in shares(path, 3, target="y"):
        assert X["size"].dtype == pd.CategoricalDtype(["low", "mid", "high"], ordered=True)
    fitted = json.loads(command("fit", path, "--target", "y", "-k", 1, "--json").out)
    assert fitted["features"] == ["size=mid", "size=high"]


@pytest.mark.parametrize("kind", [pa.binary(), pa.large_binary(), pa.binary(2)])
def test_strings_stored_as_bytes(saved, kind):
    path = saved(word=pa.array(["да".encode("cp1251"), None, b"no"], kind))
    assert cells(read_on(2, path, encoding="cp1251")[0]) == {"word": ["да", None, "no"]}


def test_what_pandas_and_polars_write(tmp_path):
    grade = pl.Series(["b", "a", "b"], dtype=pl.Enum(["b", "a"]))
    frame = pl.DataFrame({"word": ["u", None, "v"], "grade": grade, "flag": [True, False, None]})
    frame.write_ipc(tmp_path / "a.arrow", compression="zstd")
    X = psfit.read(tmp_path / "a.arrow")[0]
    assert cells(X) == {"word": ["u", None, "v"], "grade": ["b", "a", "b"], "flag": [1, 0, None]}
    assert list(X["grade"].cat.categories) == ["b", "a"]
    pd.DataFrame({"code": pd.Categorical([30, 4])}, [5, 3]).to_feather(tmp_path / "b.feather")
    assert cells(psfit.read(tmp_path / "b.feather")[0]) == {"code": ["30", "4"]}


def test_a_page_that_fails_its_checksum_is_refused(tmp_path):
    path, table = tmp_path / "a.parquet", pa.table({"x": [1.25, 777.5]})
    pq.write_table(table, path, compression="none", write_page_checksum=True)
    path.write_bytes(path.read_bytes().replace(np.float64(777.5).tobytes(), bytes(8), 1))
    with pytest.raises(ValueError, match=r"a.parquet is damaged.*checksum"):
        shares(path, 2)


@pytest.mark.parametrize("kind", ["parquet", "feather", "csv"])
def test_partitions_are_columns(tmp_path, command, kind):
    from pyarrow.dataset import write_dataset

    folder, model = tmp_path / "run=1" / "sales", tmp_path / "model.json"
    table = pa.table(SALES.assign(year=[2023, 2024, 2024, None] * 3))
    write_dataset(
        table, folder, format=kind, partitioning=["year", "city"], partitioning_flavor="hive"
    )
    X, y = read_on(3, folder, target="y")
    assert list(X) == ["x", "year", "city"]
    assert X["year"].value_counts().to_dict() == {2024: 6, 2023: 3}
    assert_allclose(X["x"] + 10 * (X["city"] == "Oslo"), y)
    assert set(psfit.read(folder / "*" / "*" / "*", target="city")[1]) == set(SALES["city"])
    assert list(psfit.read(folder / "year=2023", exclude="city")[0]) == ["x", "y"]
    command("fit", folder, "--target", "y", "-k", 2, "--exclude", "year", "--out", model)
    assert_allclose(predictions(command("predict", model, folder)), y, atol=1e-9)


@pytest.fixture
def delta(tmp_path):
    """Three files with one value each, and a way to add a version to their log."""
    (tmp_path / "_delta_log").mkdir()
    for number in range(3):
        pq.write_table(pa.table({"x": [number]}), tmp_path / f"part {number}.parquet")

    def commit(version, *actions, **more):
        lines = [json.dumps({verb: {"path": f"part%20{n}.parquet", **more}}) for verb, n in actions]
        (tmp_path / "_delta_log" / f"{version:020}.json").write_text("\n".join(lines))

    return commit


def test_a_delta_table_is_read_as_its_log_leaves_it(tmp_path, delta):
    delta(0, ("add", 0), ("add", 1))
    delta(1, ("add", 1), ("remove", 1), ("remove", 0))
    for path in (tmp_path, tmp_path / "*.parquet"):
        assert cells(read_on(2, path)[0]) == {"x": [1]}
    delta(2, ("add", 2), deletionVector={"cardinality": 1})
    with pytest.raises(ValueError, match="Delta table with deletion vectors"):
        shares(tmp_path, 2)


def test_a_delta_log_may_begin_at_a_checkpoint(tmp_path, delta):
    delta(11, ("add", 2))
    with pytest.raises(ValueError, match="lacks version 0"):
        psfit.read(tmp_path)
    checkpoint = pa.table({"add": [{"path": "part%200.parquet"}, None]})
    pq.write_table(checkpoint, tmp_path / "_delta_log" / f"{10:020}.checkpoint.parquet")
    assert cells(psfit.read(tmp_path)[0]) == {"x": [0, 2]}


def test_the_log_of_another_lake_is_pointed_out(tmp_path, caplog):
    (tmp_path / ".hoodie").mkdir()
    SALES.to_parquet(tmp_path / "a.parquet")
    assert len(psfit.read(tmp_path)[0]) == len(SALES)
    assert "Iceberg or Hudi table" in caplog.text
