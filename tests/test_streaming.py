"""Fits on rows that stay on disk."""

import json
import os
import tracemalloc

import h5py
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import psfit
from psfit.io.on_disk import OnDisk
from psfit.io.readers.budget import Budget
from psfit.problems.synthetic import planted

DATA = planted(1500, 150, 5, seed=3)
# A quarter of it is left for the data, of which X would need 2.5 MB.
SMALL = "3M"


def saved(folder, kind, X=DATA.X, y=DATA.y):
    path = folder / f"data.{kind.split()[0]}"
    if kind == "parquet":
        pd.DataFrame(X).add_prefix("x").assign(y=y).to_parquet(path, row_group_size=len(y) // 2)
    elif kind == "feather":
        pd.DataFrame(X).add_prefix("x").assign(y=y).to_feather(path, chunksize=400)
    elif kind == "h5":
        with h5py.File(path, "w") as file:
            file.update(X=X, y=y)
    elif kind == "npz":
        np.savez_compressed(path, X=X, y=y)
    else:
        np.save(path, np.c_[X, y.astype(X.dtype)].copy("F" if "columns" in kind else "C"))
    return path, -1 if kind.startswith("npy") else "y"


def streamed(path, target, **options):
    X, y = psfit.read(path, target=target, **{"max_memory": SMALL} | options)
    assert isinstance(X, OnDisk)
    return X, y


@pytest.fixture(params=["copies", "no copies"])
def room(request, monkeypatch):
    monkeypatch.setattr(Budget, "for_columns", lambda *_: 10**7 * (request.param == "copies"))
    monkeypatch.setattr(Budget, "block", 400_000)
    return request.param


@pytest.mark.parametrize("kind", ["npy", "npy by columns", "parquet", "feather", "h5", "npz"])
def test_a_streamed_fit_equals_one_in_memory(tmp_path, kind, room):
    X, y = streamed(*saved(tmp_path, kind))
    model, expected = (
        psfit.SparseRegressor(5).fit(X, y),
        psfit.SparseRegressor(5).fit(DATA.X, DATA.y),
    )
    assert_allclose(model.coef_, expected.coef_, rtol=1e-9)
    assert_allclose(model.predict(X), expected.predict(DATA.X))
    assert model.result_.timings["reading"] > 0


@pytest.mark.parametrize(
    ("model", "target"),
    [
        (psfit.SparseClassifier(3, effort="low"), DATA.y > 0),
        (psfit.SparseClassifier(2, effort="low"), np.digitize(DATA.y, [-1, 1])),
        (psfit.SparseRegressor(3, solver="bicadmm", effort="low"), DATA.y),
        (psfit.SparseRegressor(3, solver="exact"), DATA.y),
        (psfit.SparseRegressor(3, feature_groups=np.arange(150) % 70, include=[9]), DATA.y),
        (psfit.SparseRegressorCV(ks=6, l2s=0.01, cv=2), DATA.y),
    ],
)
def test_other_models_stream_too(tmp_path, model, target, room):
    X, weights = streamed(*saved(tmp_path, "npy"))[0], np.arange(1500) % 3 * (np.arange(1500) > 700)
    expected = model.fit(DATA.X, target, weights).coef_
    assert_allclose(model.fit(X, target, weights).coef_, expected, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("missing", ["drop", "impute"])
def test_text_gaps_and_far_columns_on_three_ranks(tmp_path, missing, room):
    frame = pd.DataFrame(DATA.X).add_prefix("x").assign(still=7e8, town=list("abcde") * 300)
    frame["y"] = DATA.y + 3 * (frame["town"] == "c")
    frame["x0"] += 1e9
    for step, name in ((7, "y"), (11, "town"), (13, f"x{np.flatnonzero(DATA.coef)[1]}")):
        frame.loc[::step, name] = None
    frame.to_parquet(path := tmp_path / "data.parquet")
    expected = psfit.SparseRegressor(6).fit(*psfit.read(path, target="y", missing=missing))

    def fit(comm):
        X, y = streamed(path, "y", missing=missing, comm=comm, max_memory="1M")
        return psfit.SparseRegressor(6, comm=comm).fit(X, y)

    assert_allclose(psfit.run_agents(3, fit)[2].coef_, expected.coef_, rtol=1e-7)


@pytest.mark.parametrize("kind", ["npy", "parquet"])
def test_memory_and_passes_stay_within_bounds(tmp_path, kind):
    data = planted(20_000, 400, 8)
    path, target = saved(tmp_path, kind, data.X, data.y)
    psfit.SparseRegressor(8).fit(*streamed(path, target, max_memory="80M"))  # compiles
    tracemalloc.start()
    model = psfit.SparseRegressor(8).fit(*streamed(path, target, max_memory="80M"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6 < data.X.nbytes / 3
    assert model.result_.passes <= 10
    assert_allclose(model.coef_, psfit.SparseRegressor(8).fit(data.X, data.y).coef_, rtol=1e-9)


def test_the_command_streams_and_names_a_gap(command, tmp_path):
    path, _ = saved(tmp_path, "npy", DATA.X.astype(np.float32))
    options = "fit", path, "--target", "x150", "-k", 5, "--json"
    found, whole = command(*options, "--max-memory", SMALL), command(*options)
    assert "streamed from disk" in found.err
    assert_allclose(json.loads(found.out)["coef"], json.loads(whole.out)["coef"], rtol=1e-9)
    assert "needs about" in command(*options, "--max-memory", "100k", status=2).err
    for row in (0, 1200):
        saved(tmp_path, "npy", np.where(np.arange(1500)[:, None] == row, np.nan, DATA.X))
        printed = command(*options, "--max-memory", SMALL, status=2)
        assert f"row {row + 1} of {path}, column 'x0'" in printed.err


def test_rows_on_disk_can_be_neither_shuffled_nor_changed(tmp_path):
    X, y = streamed(*(saved_as := saved(tmp_path, "npy")))
    with pytest.raises(TypeError, match="cannot be indexed"):
        X[np.arange(len(X))[::-1]]
    os.utime(saved_as[0], (0, 0))
    with pytest.raises(ValueError, match="has changed"):
        psfit.SparseRegressor(2).fit(X, y)
