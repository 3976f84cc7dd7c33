"""Reading CSV files, and saving and loading models."""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.csv
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.exceptions import NotFittedError

import psfit
from psfit.comm.base import Communicator
from psfit.io import csv_reader
from psfit.solvers import BiCADMM
from tests.truth import estimator, problem

STORED = Path(__file__).parent / "stored"


@pytest.fixture
def written(tmp_path):
    def write(content):
        (tmp_path / "data.csv").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return tmp_path / "data.csv"

    return write


def test_read_types_columns_and_drops_rows_without_a_target(written, caplog):
    path = written(
        '\ufeffx , town,zip,y\r\n 1.5,"a\nb",01,1\r\n2,gone,02,NA\r\n\r\nNA, c ,03,3\r\n4,,04,\r\n'
    )
    X, y = psfit.read(path, target="y", text="zip")
    assert_array_equal(X["x"], [1.5, np.nan])
    assert list(X["town"].cat.categories) == ["a\nb", "c"]
    assert list(X["zip"]) == ["01", "03"]
    assert y.to_dict() == {0: 1.0, 2: 3.0}
    assert X.attrs["dropped_rows"] == 2
    assert "dropped 2 rows" in caplog.text
    assert psfit.read(path)[1] is None


@pytest.mark.parametrize("size", [1, 2, 7, 300])
def test_shares_cover_the_file_in_order(monkeypatch, written, size):
    monkeypatch.setattr(csv_reader, "_READ", pyarrow.csv.ReadOptions(block_size=100))
    path = written("x,note\n" + "".join(f'{row},"line\nbreak"\n' for row in range(200)))
    shares = []
    for rank in range(size):
        comm = Communicator()
        comm.rank, comm.size = rank, size
        shares.append(csv_reader.read_csv(path, comm).table)
    assert_array_equal(np.concatenate([share.columns["x"] for share in shares]), np.arange(200))
    assert_array_equal(np.concatenate([share.rows for share in shares]), np.arange(200) + 1)
    assert np.ptp([len(share.rows) for share in shares]) <= 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "cannot be read as CSV"),
        ("x,y\n1,2\n3\n", "Expected 2 columns"),
        ("x;y\n1;2\n", "commas"),
        ("x,x,y\n1,2,3\n", "2 columns named 'x'"),
        ("x,y\n1,inf\n", "infinite at row 1"),
        ("x,y\ncafé,1\n".encode("latin-1"), "not UTF-8"),
        ("x,y\n" + "1,2\n" * 30 + "1O,2\n", "'x' .* holds numbers, but also '1O' at row 31"),
    ],
)
def test_bad_files_are_refused_by_cause(written, content, message):
    with pytest.raises(ValueError, match=message):
        psfit.read(written(content), target="y")


def test_an_empty_line_of_a_single_column_is_a_missing_cell(written):
    assert_array_equal(psfit.read(written("a\n1\n\n3\n"))[0]["a"], [1, np.nan, 3])


def test_hitters_csv_equals_the_prepared_matrix(data_dir, dataset):
    X, y = psfit.read(data_dir / "hitters.csv", target="Salary")
    assert X.attrs["dropped_rows"] == 59
    expected = psfit.SparseRegressor(7).fit(*dataset("hitters"))
    assert_allclose(psfit.SparseRegressor(7).fit(X, y).coef_, expected.coef_)


@pytest.mark.parametrize(
    "form", [np.asarray, sparse.csr_array, lambda X: pd.DataFrame(X).add_prefix("é")]
)
def test_a_saved_model_comes_back_whole(tmp_path, loss, form):
    X, y = problem(loss)
    solver = BiCADMM(tol=1e-4, perturb=False)
    model = estimator(
        loss, np.int64(3), solver=solver, feature_groups=np.arange(12) % 5, include=[0]
    )
    psfit.save(model.fit(form(X), y), tmp_path / "model.json")
    loaded = psfit.load(tmp_path / "model.json")
    assert (type(loaded), loaded.solver, loaded.k) == (type(model), solver, 3)
    for name in ("coef_", "intercept_", "support_", "coef_names_", "n_features_in_"):
        assert_array_equal(getattr(loaded, name), getattr(model, name), strict=True)
    assert_array_equal(loaded.predict(form(X)), model.predict(form(X)), strict=True)
    assert repr(loaded.result_) == repr(model.result_)
    assert_allclose(loaded.fit(form(X), y).coef_, model.coef_)


@pytest.mark.parametrize(
    "labels", [np.array(["a", "bc"]), np.array(["1", "2"], dtype=object), np.array([False, True])]
)
def test_labels_keep_their_type(tmp_path, labels):
    X, y = problem("logistic")
    psfit.save(psfit.SparseClassifier(2).fit(X, labels[y.astype(int)]), tmp_path / "model.json")
    assert_array_equal(psfit.load(tmp_path / "model.json").classes_, labels, strict=True)


def test_format_version_1_opens():
    model = psfit.load(STORED / "model-v1.json")
    X = pd.DataFrame({"dose": [0.0, 2.0], "site": ["north", "west"]})
    assert_allclose(model.decision_function(X), [-1.0, 2.25])
    assert list(model.predict(X)) == ["ill", "well"]
    assert (model.k, model.result_.objective, list(model.support_)) == (2, 0.5, [True, False, True])


def test_a_failed_write_leaves_the_old_model(monkeypatch, tmp_path):
    model, path = psfit.SparseRegressor(2).fit(*problem("squared")), tmp_path / "model.json"
    path.write_text("old")

    def full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        psfit.save(model, path)
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])
    with pytest.raises(NotFittedError):
        psfit.save(psfit.SparseRegressor(), path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "version 3.*Upgrade"),
        ({"format": "other"}, "not a psfit model"),
        ({"loss": "other"}, "damaged"),
        ({"intercept": [float("nan")]}, "not finite"),
        ({"features": [{"column": 99, "name": "x", "coef": [1]}]}, "damaged"),
        ({"features": [{"column": 0, "name": "age", "coef": [1]}]}, "disagree"),
        ({"classes": None}, "damaged"),
        ({"result": {}}, "'objective' is missing"),
        ({"settings": {"solver": {"name": "os.system"}}}, "damaged"),
    ],
)
def test_a_damaged_or_later_model_is_refused(tmp_path, change, message):
    document = json.loads((STORED / "model-v1.json").read_text())
    (tmp_path / "model.json").write_text(json.dumps(document | change))
    with pytest.raises(ValueError, match=message):
        psfit.load(tmp_path / "model.json")


def test_a_truncated_model_is_refused(written):
    with pytest.raises(ValueError, match="not valid JSON"):
        psfit.load(written((STORED / "model-v1.json").read_text()[:200]))


def test_a_stored_model_of_version_2_opens_whole():
    model = psfit.load(STORED / "model-v2.json")
    row = pd.DataFrame({"size": [1.0], "town": ["a"], "noise": [3.0]})
    assert model.classes_.tolist() == ["high", "low", "mid"]
    assert model.predict_proba(row)[0] == pytest.approx([0.03883889, 0.84735, 0.11381112])
    assert (model.bounds, model.class_weight) == ((None, [0.2, None, 1.0]), {"low": 2.0})
