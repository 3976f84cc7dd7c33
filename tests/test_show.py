"""A fitted model in a notebook, and a stored one through ``psfit show``."""

import csv
import io
import json

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_array_equal

import psfit
from tests.launching import ROOT

STORED = sorted((ROOT / "tests" / "stored").glob("model-*.json"))
FORMULAS = ["=1+1", "+1", "-2+3", "@SUM(A1)", "\t=A1", " =A1", "\r=A1", "\uff1d1+1"]
OTHERS = ["'=1+1", "'s", 'a,"b"\nc', "a;=1", "(intercept)", "größe", "\x1b[2J", "<script>x"]


@pytest.fixture(scope="module")
def awkward():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(90, 16)), columns=FORMULAS + OTHERS)
    return psfit.SparseClassifier(16, l2=0.1).fit(X, rng.choice(["=a", "b", "-1"], 90))


def rows_of(text):
    return list(csv.reader(io.StringIO(text, newline=""), quoting=csv.QUOTE_NONNUMERIC))


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.stem)
def test_a_model_of_any_version_is_shown(command, path):
    features = json.loads(path.read_text())["features"]
    assert command("show", path).out == f"{psfit.load(path).summary()}\n"
    names = json.loads(command("show", path, "--json").out)["features"]
    assert names == [feature["name"] for feature in features]
    rows = rows_of(command("show", path, "--csv").out)
    assert rows[1 : len(features) + 1] == [[each["name"], *each["coef"]] for each in features]


def test_names_stay_text_and_can_be_read_back(command, awkward, tmp_path):
    psfit.save(awkward, model := tmp_path / "model.json")
    command("show", model, "--csv", tmp_path / "out.csv")
    text = (tmp_path / "out.csv").read_bytes().decode()
    assert text == command("show", model, "--csv").out
    header, *rows, intercept = rows_of(text)
    assert header == ["feature", "'-1", "'=a", "b"]
    assert all(row[0].startswith("'") for row in rows[: len(FORMULAS)])
    assert [row[0].removeprefix("'") for row in rows] == FORMULAS + OTHERS
    assert_array_equal([row[1:] for row in rows], awkward.coef_.T)
    assert [row for row in (*rows, intercept) if row[0] == "(intercept)"] == [intercept]
    assert_array_equal(intercept[1:], awkward.intercept_)
    assert "\x1b" not in command("show", model).out


def test_what_cannot_be_shown(command, tmp_path):
    document = json.loads(STORED[0].read_text())
    (model := tmp_path / "model.json").write_text(json.dumps(document))
    assert "an input of this command" in command("show", model, "--csv", model, status=2).err
    del document["settings"]["l2"]
    model.write_text(json.dumps(document))
    assert "in its settings, 'l2' is missing" in command("show", model, status=2).err
    model.write_text("a,b\n")
    assert "not a psfit model" in command("show", model, status=2).err


def test_a_text_columns_reference_is_named(command):
    shown = command("show", ROOT / "tests" / "stored" / "model-v1.json").out
    assert "reference  site=north" in shown


def test_a_notebook_shows_the_features_as_text(awkward):
    shown = awkward._repr_mimebundle_()["text/html"]
    for html in (shown, awkward._repr_html_()):
        assert "&lt;script&gt;x</td>" in html
        assert f">{awkward.coef_[0, 0]:.6g}</td>" in html
        assert "<script>x" not in html
    assert "coefficient</th>" not in psfit.SparseRegressor(2)._repr_html_()
    with sklearn.config_context(display="text"):
        assert awkward._repr_mimebundle_() == {"text/plain": repr(awkward)}


def test_a_notebook_shortens_a_large_model():
    rng = np.random.default_rng(0)
    model = psfit.SparseRegressor(70).fit(rng.normal(size=(99, 70)), rng.normal(size=(99, 20)))
    html = model._repr_html_().partition("</div>")[0]  # what is above the diagram
    assert "71 rows by 20; summary() shows them all" in html
    assert all(f">{name}</t" in html for name in ("x0", "x69", "(intercept)", "y0"))
    assert not any(f">{name}</t" in html for name in ("x35", "y19"))


@pytest.mark.parametrize(
    ("loss", "setting", "words"),
    [
        ("tweedie", {"power": 1.5}, "power      1.5"),
        (psfit.losses.Tweedie(1.2), {"power": 1.2}, "power      1.2"),
        (psfit.losses.Quantile(0.9), {"quantile": 0.9}, "0.9 quantile of y"),
    ],
)
def test_a_stored_model_names_its_power_or_quantile(command, tmp_path, loss, setting, words):
    X, path = np.random.default_rng(0).uniform(size=(50, 3)), tmp_path / "model.json"
    psfit.save(psfit.SparseRegressor(1, loss=loss).fit(X[:, 1:], X[:, 0]), path)
    assert words in command("show", path).out
    assert setting.items() <= json.loads(command("show", path, "--json").out).items()
