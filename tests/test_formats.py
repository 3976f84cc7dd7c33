"""Every format, shards, missing values, and the limits on what is read."""

import json
import os

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.datasets import dump_svmlight_file

import psfit
from psfit.kernels import memory
from tests.reading import predictions, read_on, shares
from tests.truth import problem

X, Y = problem("squared")
FRAME = pd.DataFrame(X).add_prefix("x").assign(y=Y)


def hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        file.create_group("run").update(arrays)


def in_file(write):
    def save(path, rows):
        with open(path, "wb") as file:
            write(file, rows)

    return save


def csr_parts(matrix):
    return {name: getattr(matrix, name) for name in ("data", "indices", "indptr", "shape")}


#: By name: how to write some rows, and the target.
WRITERS = {
    "csv": (lambda path, rows: FRAME[rows].to_csv(path, index=False), "y"),
    "parquet": (lambda path, rows: FRAME[rows].to_parquet(path, index=True, row_group_size=7), "y"),
    "feather": (lambda path, rows: FRAME[rows].to_feather(path, chunksize=7), "y"),
    "libsvm": (in_file(lambda file, rows: dump_svmlight_file(X[rows], Y[rows], file)), None),
    "npy": (in_file(lambda file, rows: np.save(file, np.c_[X, Y][rows])), -1),
    "npy by columns": (
        in_file(lambda file, rows: np.save(file, np.c_[X, Y][rows].copy("F"))),
        "x12",
    ),
    "npy records": (in_file(lambda file, rows: np.save(file, FRAME[rows].to_records(False))), "y"),
    "npz": (in_file(lambda file, rows: np.savez(file, X=X[rows], y=Y[rows], z=Y[rows])), None),
    "npz by columns": (
        in_file(lambda file, rows: np.savez_compressed(file, a=X[rows].copy("F"), y=Y[rows])),
        None,
    ),
    "npz of vectors": (in_file(lambda file, rows: np.savez(file, **FRAME[rows])), "y"),
    "npz sparse": (
        in_file(lambda f, rows: np.savez(f, **csr_parts(sparse.csr_array(X[rows])), y=Y[rows])),
        None,
    ),
    "hdf5": (lambda path, rows: hdf5(path, X=X[rows], y=Y[rows, None]), None),
}


def dense(matrix):
    return matrix.toarray() if sparse.issparse(matrix) else np.asarray(matrix)


@pytest.mark.parametrize("kind", WRITERS)
def test_a_file_or_its_shards_on_any_ranks(tmp_path, kind):
    (write, target), folder = WRITERS[kind], tmp_path / "shards [1]"
    write(tmp_path / "whole", slice(None))
    folder.mkdir()
    for number, rows in ((2, slice(5)), (10, slice(5, 40)), (11, slice(40, None))):
        write(folder / f"part-{number}", rows)
    (folder / "_SUCCESS").write_text("done")
    (folder / "part-3").touch()
    for path, n_ranks in [("whole", 1), ("whole", 4), (folder, 2), ("sh*/part-*", 5)]:
        found, y = read_on(n_ranks, tmp_path / path, target=target)
        assert_allclose(dense(found), X, rtol=1e-15)
        assert_allclose(y, Y, rtol=1e-15)
        assert_array_equal(y.index, np.arange(len(Y)))


@pytest.mark.parametrize("kind", WRITERS)
def test_the_command_fits_and_predicts_every_format(command, tmp_path, kind):
    (write, target), path, model = WRITERS[kind], tmp_path / "data", tmp_path / "model.json"
    write(path, slice(None))
    options = ["-k", 3, "--json", "--out", model, *([] if target is None else ["--target", target])]
    expected = psfit.SparseRegressor(3).fit(X, Y)
    fitted = json.loads(command("fit", path, *options).out)
    assert fitted["features"] == list(expected.coef_names_[expected.support_])
    np.save(tmp_path / "new.npy", X)
    for data in (path, tmp_path / "new.npy"):
        assert_allclose(predictions(command("predict", model, data)), expected.predict(X))


def test_libsvm_indices_mean_the_same_in_a_narrower_file(command, written, tmp_path):
    model = tmp_path / "model.json"
    for first in (0, 1):
        rows = [f"{2 * i} {first}:1 {first + 1}:{i} {first + 4}:{i % 2}\n" for i in range(9)]
        printed = command("fit", written("".join(rows), "a.svm"), "-k", 1, "--json", "--out", model)
        assert json.loads(printed.out)["features"] == [f"x{first + 1}"]
        new = written(f"0 {first + 1}:5\n0 {first + 1}:1 {first + 20}:1\n", "b.svm")
        assert_allclose(predictions(command("predict", model, new)), [10, 2])


def test_a_matrix_of_another_width_is_refused(command, tmp_path):
    psfit.save(psfit.SparseRegressor(2).fit(X, Y), tmp_path / "model.json")
    np.save(tmp_path / "new.npy", np.c_[Y, X])
    printed = command("predict", tmp_path / "model.json", tmp_path / "new.npy", status=2)
    assert "13 columns, but the model expects 12" in printed.err


def test_a_target_in_its_own_file_and_names_beside_a_matrix(tmp_path):
    np.save(tmp_path / "X.npy", X.astype(np.float32))
    np.save(tmp_path / "y.npy", np.where(Y > 0, "up", "down"))
    found, y = read_on(2, tmp_path / "X.npy", target=tmp_path / "y.npy")
    assert_array_equal(found, X.astype(np.float32), strict=True)
    assert_array_equal(y == "up", Y > 0)
    hdf5(
        tmp_path / "a.h5", X=X[:, :2], y=Y, feature_names=np.array(["é", "b"], h5py.string_dtype())
    )
    assert list(psfit.read(tmp_path / "a.h5")[0]) == ["é", "b"]


def test_parquet_types(tmp_path):
    columns = {
        "flag": [True, None, False],
        "count": [1, 2**40, None],
        "zip": ["01", None, "01"],
        "town": pa.array(["b", "a", None]).dictionary_encode(),
        "when": [[0], [1], [2]],
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    with pytest.raises(ValueError, match=r"'when' holds values of the type list.*exclude"):
        psfit.read(tmp_path / "a.parquet")
    found = read_on(4, tmp_path / "a.parquet", exclude="when")[0]
    assert_array_equal(found[["flag", "count"]], [[1, 1], [np.nan, 2**40], [0, np.nan]])
    assert (found["zip"].cat.codes.tolist(), found["town"].cat.codes.tolist()) == (
        [0, -1, 0],
        [1, 0, -1],
    )


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("save", [np.save, lambda file, array: np.savez(file, X=array)])
def test_arrays_of_objects_are_never_unpickled(tmp_path, save):
    with open(tmp_path / "data", "wb") as file:
        save(file, np.array([[Trap(tmp_path / "ran")] * 2] * 2))
    with pytest.raises(ValueError, match="Python objects"):
        psfit.read(tmp_path / "data")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", ["parquet", "feather", "npy", "npz", "hdf5"])
def test_a_truncated_file_is_refused_by_name(tmp_path, kind):
    WRITERS[kind][0](path := tmp_path / "data", slice(None))
    path.write_bytes(path.read_bytes()[:-600])
    with pytest.raises(ValueError, match=r"data is (damaged or )?cut short"):
        shares(path, 2)


def test_shards_must_agree_but_may_order_their_columns_freely(tmp_path, written):
    written("a,b\n1,2\n", "1.csv"), written("b;a\n4;3\n", "2.csv"), written("notes", "README")
    assert_array_equal(read_on(2, tmp_path)[0], [[1, 2], [3, 4]])
    written("a,c\n1,2\n", "3.csv")
    with pytest.raises(ValueError, match=r"3.csv and .*1.csv differ in the column 'c'"):
        shares(tmp_path, 2)
    np.save(tmp_path / "4.npy", X)
    with pytest.raises(ValueError, match="one format"):
        shares(tmp_path, 2)
    with pytest.raises(ValueError, match="delimiter applies to csv files"):
        psfit.read(tmp_path / "4.npy", delimiter=";")


GAPS = "a,town,y\n1,n,2\n,s,9\n3,,6\n8,s,16\n4,n,8\n100,s,\n2,s,4\n"


@pytest.mark.parametrize("n_ranks", [1, 3])
def test_missing_features_are_refused_dropped_or_imputed(written, n_ranks):
    path = written(GAPS)
    with pytest.raises(ValueError, match=r"line 3 of .*, column 'a'. --missing drop"):
        shares(path, n_ranks, target="y", missing="error")
    assert read_on(n_ranks, path, target="y", missing="drop")[1].tolist() == [2, 16, 8, 4]
    found = read_on(n_ranks, path, target="y", missing="impute")[0]
    assert (found["a"][1], found["town"][2]) == (pytest.approx(3.6), "s")
    path = written("1 1:NA 2:1\n2 1:6\n3 2:2\n", "a.svm")
    assert_array_equal(dense(read_on(n_ranks, path, missing="impute")[0])[:, 0], [3, 6, 0])


def test_a_model_imputes_as_its_fit_did(command, written, tmp_path):
    data, model = written(GAPS), tmp_path / "model.json"
    printed = command("fit", data, "--target", "y", "-k", 2, "--missing", "impute", "--out", model)
    assert "imputed 2 missing values" in printed.err
    whole = pd.DataFrame({"a": [3.6, 1.0], "town": ["n", "s"]})
    new, expected = written("town,a\nn,\n,1\n", "new.csv"), psfit.load(model).predict(whole)
    assert_allclose(predictions(command("predict", model, new)), expected)
    assert_allclose(psfit.load(model).predict(pd.read_csv(new)), expected)
    command("predict", model, new, "--missing", "error", status=2)

    command("fit", data, "--target", "y", "-k", 1, "--missing", "drop", "--out", model)
    assert "line 2 of" in command("predict", model, new, status=2).err
    assert_allclose(predictions(command("predict", model, new, "--missing", "drop")), [np.nan, 2])


@pytest.mark.parametrize("n", [60, 3000])
def test_an_identifier_is_refused_until_it_is_excluded(command, written, n):
    path = written("id,x,y\n" + "".join(f"p{i},{i % 7},{i % 5}\n" for i in range(n)))
    assert "is an identifier" in command("fit", path, "--target", "y", "-k", 1, status=2).err
    command("fit", path, "--target", "y", "-k", 1, "--exclude", "id")


def test_what_cannot_fit_in_memory_is_refused_with_its_size(command, written, monkeypatch):
    path = written("x,y\n" + "1,2\n" * 100_000)
    printed = command("fit", path, "--target", "y", "-k", 1, "--max-memory", "1M", status=2)
    assert "needs about 1.6 MB of memory" in printed.err
    assert "Parquet" in printed.err
    monkeypatch.setattr(memory, "available_bytes", lambda: 1e9)
    printed = command("fit", written("1 1:1\n2 90000000:1\n5 2:1\n", "a.svm"), "-k", 1, status=2)
    assert "3 rows by 90,000,000 columns needs about" in printed.err


@pytest.mark.parametrize(
    ("group", "files"),
    [
        ("0::/job/step", {"job/memory.max": "9000", "job/memory.stat": "file 7\nanon 1000"}),
        (
            "4:memory:/job",
            {
                "memory/job/memory.limit_in_bytes": "9000",
                "memory/job/memory.stat": "total_rss 1000",
            },
        ),
    ],
)
def test_a_scheduler_limits_the_free_memory(monkeypatch, tmp_path, group, files):
    for name, content in (files | {"self/cgroup": group, "job/step/memory.max": "max"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(memory, "_PROC", tmp_path)
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    assert memory.available_bytes() == 8000


def test_predict_reads_as_its_fit_did_and_keeps_every_row(command, written, tmp_path):
    data, model = (
        written("a,g,y\n" + "1,NA,5\n2,EU,2\n-999.0,NA,6\n3,EU,3\n" * 3),
        tmp_path / "m.json",
    )
    reading = "--na-values", -999, "--no-default-na", "--missing", "impute"
    command("fit", data, "--target", "y", "-k", 2, *reading, "--out", model)
    printed = command("predict", model, written("a,g\n-999,NA\n,\n3,EU\n,\n", "new.csv"))
    assert_allclose(predictions(printed), [6, 2, 3])
    assert "imputed missing values in 2 of 3 rows" in printed.err


def test_what_a_folder_leaves_out_or_adds_is_said(tmp_path, caplog):
    (tmp_path / "year=2020").mkdir()
    FRAME.rename_axis("id").to_parquet(tmp_path / "year=2020" / "a.parquet", index=True)
    (tmp_path / "b.txt").write_text("more rows")
    assert list(psfit.read(tmp_path)[0]) == [*FRAME, "year"]
    assert all(words in caplog.text for words in ("skipped", "b.txt", "'year'", "left out 'id'"))


@pytest.mark.parametrize("fitted_on", ["a.csv", "upper.csv", "a.parquet"])
def test_true_and_false_predict_alike_from_any_format(command, tmp_path, fitted_on):
    frame = pd.DataFrame({"flag": X[:, 0] > 0, "x": X[:, 1]})
    frame["y"] = 3 * frame["flag"] + frame["x"]
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_parquet(tmp_path / "a.parquet")
    upper = frame.assign(flag=np.where(frame["flag"], "TRUE", "FALSE"))
    upper.to_csv(tmp_path / "upper.csv", index=False)
    model = tmp_path / "model.json"
    command("fit", tmp_path / fitted_on, "--target", "y", "-k", 2, "--out", model)
    for name in ("a.csv", "upper.csv", "a.parquet"):
        assert_allclose(predictions(command("predict", model, tmp_path / name)), frame["y"])
    assert_allclose(psfit.load(model).predict(frame[["flag", "x"]]), frame["y"])
