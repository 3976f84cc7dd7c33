"""Saving and loading models."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.exceptions import NotFittedError

import psfit
from psfit.solvers import BiCADMM
from tests.truth import estimator, problem

STORED = Path(__file__).parent / "stored"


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
        ({"version": 99}, "version 99.*Upgrade"),
        ({"inputs": None, "n_inputs": 10**14}, "damaged.*memory"),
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


def test_a_truncated_model_is_refused(tmp_path):
    (tmp_path / "model.json").write_text((STORED / "model-v1.json").read_text()[:200])
    with pytest.raises(ValueError, match="not valid JSON"):
        psfit.load(tmp_path / "model.json")


def test_any_changed_digit_is_refused(tmp_path):
    text = (STORED / "model-v4.json").read_text()
    digits = [match.start() for match in re.finditer(r"(?<!\d)\d", text)]
    for place in digits:
        other = str((int(text[place]) + 1) % 10)
        (tmp_path / "model.json").write_text(text[:place] + other + text[place + 1 :])
        with pytest.raises(ValueError, match=r"damaged|Upgrade|not valid JSON"):
            psfit.load(tmp_path / "model.json")
    assert len(digits) > 40


def test_a_model_may_be_laid_out_anew_or_edited_on_purpose(tmp_path):
    document, path = json.loads((STORED / "model-v4.json").read_text()), tmp_path / "model.json"
    path.write_text(json.dumps(document, sort_keys=True).replace('"l2": 0.0', '"l2": 0'))
    assert psfit.load(path).intercept_ == 0
    path.write_text(json.dumps(document := document | {"intercept": [5.0]}))
    with pytest.raises(ValueError, match=r"checksum is wrong.*delete that field"):
        psfit.load(path)
    del document["checksum"]
    path.write_text(json.dumps(document))
    assert psfit.load(path).intercept_ == 5


def test_only_the_used_columns_keep_their_fills_and_alleles(tmp_path):
    X, y = problem("squared")
    model = psfit.SparseRegressor(2, missing="impute").fit(pd.DataFrame(X).add_prefix("rs"), y)
    psfit.save(model, path := tmp_path / "model.json")
    document = json.loads(path.read_text())
    del document["checksum"]
    document["origin"]["alleles"] = {name: ["A", "G"] for name in model.feature_names_in_}
    path.write_text(json.dumps(document))
    psfit.save(psfit.load(path), path)
    origin, used = json.loads(path.read_text())["origin"], model.feature_names_in_[model.support_]
    assert list(origin["fills"]) == list(used)
    assert origin["alleles"] == {name: ["A", "G"] for name in used}
