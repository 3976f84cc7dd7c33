"""What NumPy and HDF5 allow beyond a plain matrix of floats."""

import json
import tracemalloc

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import psfit
from tests.reading import cells, predictions, read_on, shares

RNG = np.random.default_rng(0)
X = RNG.integers(0, 3, (30, 4))
Y = X @ [2.0, 0, -1, 0] + 0.1 * RNG.normal(size=30)


def saved(folder, kind, **arrays):
    path = folder / f"data.{kind}"
    if kind == "h5":
        with h5py.File(path, "w") as file:
            file.update(arrays)
    elif kind == "npz":
        np.savez(path, **arrays)
    else:
        np.save(path, arrays["X"])
    return path


@pytest.mark.filterwarnings("ignore:Stored array in format")
@pytest.mark.parametrize("kind", ["npy", "npz"])
@pytest.mark.parametrize("names", [["цена", "größe\u00a0€"], [f"gene_{i}" for i in range(4000)]])
def test_records_with_any_names_and_any_width(tmp_path, kind, names):
    values = np.arange(3.0 * len(names)).reshape(3, -1)
    found = read_on(2, saved(tmp_path, kind, X=np.rec.fromarrays(values.T, names=names)))[0]
    assert list(found) == names
    assert_array_equal(found, values)


def test_dates_and_durations_are_days(tmp_path):
    day, wait = np.array(["1970-01-03", "NaT"], "M8[D]"), np.array(["NaT", 36], "m8[h]")
    records = np.rec.fromarrays([day, wait], names="day,wait")
    for path in saved(tmp_path, "npz", day=day, wait=wait), saved(tmp_path, "npy", X=records):
        assert cells(read_on(2, path)[0]) == {"day": [2, None], "wait": [None, 1.5]}


@pytest.mark.parametrize(
    ("kind", "dtype"), [("npy", "int8"), ("npz", "bool"), ("h5", "uint8"), ("h5", ">i2")]
)
def test_small_integers_fit_like_floats(tmp_path, command, kind, dtype):
    matrix, model = (60 * X).astype(dtype), tmp_path / "model.json"
    path, expected = saved(tmp_path, kind, X=matrix), psfit.SparseRegressor(2).fit(1.0 * matrix, Y)
    np.save(tmp_path / "y.npy", Y)
    command("fit", path, "--target", tmp_path / "y.npy", "-k", 2, "--out", model)
    assert_allclose(predictions(command("predict", model, path)), expected.predict(1.0 * matrix))
    assert psfit.read(path)[0].dtype == np.float64


def test_small_integers_stay_small_in_a_fit(tmp_path, command):
    matrix = RNG.integers(0, 3, (4000, 2000), np.int8)
    matrix[:, -1] = 50 * matrix[:, 7]
    options = "fit", saved(tmp_path, "npy", X=matrix), "--target", -1, "-k", 1, "--json"
    assert "streamed" in command(*options, "--max-memory", "30M").err
    tracemalloc.start()
    printed = command(*options, "--max-memory", "100M")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_allclose(json.loads(printed.out)["coef"], [50])
    assert "streamed" not in printed.err
    assert peak < 3 * matrix.nbytes


@pytest.mark.parametrize("kind", ["npy", "npz", "h5"])
@pytest.mark.parametrize("order", "CF")
def test_a_matrix_with_its_variables_in_rows(tmp_path, kind, order):
    path = saved(tmp_path, kind, X=X.T.copy(order), y=Y)
    assert_array_equal(read_on(3, path, transpose=True)[0], X)
    assert_array_equal(read_on(3, path, transpose=True, columns=[3, 0, 1])[0], X[:, [0, 1, 3]])
    if kind != "npy":
        with pytest.raises(ValueError, match="give --transpose"):
            shares(path, 2)


@pytest.mark.parametrize("size", [512, 4096])
def test_hdf5_after_a_user_block_and_from_matlab(tmp_path, size):
    with h5py.File(tmp_path / "data", "w", userblock_size=size) as file:
        file.update(X=X.T, y=Y[None], age=X[None, :, 0])
        for dataset in file.values():
            dataset.attrs["MATLAB_class"] = b"double"
    with open(tmp_path / "data", "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file, Platform: GLNXA64\n")
    found, y = read_on(2, tmp_path / "data", target="age")
    assert_array_equal(found, X)
    assert_array_equal(y, X[:, 0])


def test_hdf5_links_are_followed(tmp_path):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["outcome"] = Y
    with h5py.File(path := tmp_path / "data.h5", "w") as file:
        file.update({"raw/counts": X, "raw/noise": -X, "raw/up": h5py.SoftLink("/")})
        file.update(X=h5py.SoftLink("/raw/counts"), y=h5py.ExternalLink("other.h5", "outcome"))
    found, y = read_on(2, path)
    assert_array_equal(np.c_[found, y], np.c_[X, Y])
    (tmp_path / "other.h5").unlink()
    with pytest.raises(ValueError, match=r"'y' in .* is a link to something that is not there"):
        shares(path, 2)


def test_another_name_for_the_target_is_no_feature(tmp_path):
    with h5py.File(path := tmp_path / "data.h5", "w") as file:
        file.update(a=X[:, 0], outcome=Y, soft=h5py.SoftLink("/a"))
        file["y"] = file["outcome"]
    found, y = psfit.read(path)
    assert list(found) == ["a"]
    assert_array_equal(y, Y)


@pytest.mark.parametrize(
    ("layout", "n_rows", "attributes"),
    [
        ("csc", 4, {"encoding-type": "csc_matrix"}),
        ("csr", 4, {"encoding-type": "csr_matrix"}),
        ("csc", 4, {"h5sparse_format": b"csc"}),
        ("csc", 9, {}),
    ],
)
def test_a_sparse_matrix_by_rows_or_by_columns(tmp_path, layout, n_rows, attributes):
    matrix = sparse.csr_array(X[:n_rows]).asformat(layout)
    with h5py.File(path := tmp_path / "data.h5", "w") as file:
        file.update({f"X/{part}": getattr(matrix, part) for part in ("data", "indices", "indptr")})
        file["X"].attrs.update(attributes, shape=matrix.shape)
    assert_array_equal(read_on(2, path)[0].toarray(), X[:n_rows])
    assert_array_equal(read_on(2, path, transpose=True)[0].toarray(), X[:n_rows].T)


def test_a_square_sparse_matrix_that_does_not_say_is_pointed_out(tmp_path, caplog):
    psfit.read(saved(tmp_path, "npz", data=[5.0], indices=[1], indptr=[0, 1, 1], shape=[2, 2]))
    assert "to be CSR, and not CSC" in caplog.text
