"""Files that earlier versions wrote keep opening. Those in tests/stored are never written again."""

import json
import re
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_equal
from sklearn.base import clone

import psfit
from psfit.io import checkpoint_file, model_file
from psfit.solvers import BranchAndBound, DiHOA
from tests.truth import enumerated

STORED = Path(__file__).parent / "stored"
# Whole numbers, so that the data are the same on any machine.
X = (np.arange(1, 41)[:, None] * np.arange(3, 17) ** 2 + np.arange(40)[:, None] ** 2) % 23
Y = np.arange(40) ** 2 % 7


def model_version(path):
    return json.loads(path.read_text())["version"]


def checkpoint_version(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("checkpoint.json"))["version"]


def plain_arguments(model):
    """SciPy's constraints have no equality of their own."""
    return model.get_params() | {"constraints": list(map(vars, model.constraints or ()))}


def torch_version(path):
    states = pytest.importorskip("torch").load(path, weights_only=True)
    parts = [states] if "format" in states else [states["pruner"], states["gates"]]
    (version,) = {part["version"] for part in parts}
    return version


@pytest.mark.parametrize("kind", ["model", "checkpoint", "torch", "pruned-block"])
def test_every_version_of_a_format_has_a_file_that_a_test_opens(kind):
    if kind in ("torch", "pruned-block"):
        pytest.importorskip("torch_pruning")
        from psfit.torch import saving

        latest, version_of = saving.VERSION, torch_version
    elif kind == "model":
        latest, version_of = model_file.VERSION, model_version
    else:
        latest, version_of = checkpoint_file.VERSION, checkpoint_version
    files = sorted(STORED.glob(f"{kind}-v*"))
    assert set(map(version_of, files)) == set(range(1, latest + 1)), (
        f"keep the files in tests/stored, and add {kind}-v{latest} as this version writes it"
    )
    modules = "stored", "torch", "one_shot"
    tests = "".join((STORED.parent / f"test_{name}.py").read_text() for name in modules)
    for file in files:
        assert re.match(rf"{kind}-v{version_of(file)}\b", file.name)
        assert f'"{file.name}"' in tests, f"add a test that opens {file.name} and uses it"


@pytest.mark.parametrize("path", sorted(STORED.glob("model-*")), ids=lambda path: path.name)
def test_a_stored_model_keeps_its_settings_and_can_be_saved_again(tmp_path, path):
    model, stored = psfit.load(path), json.loads(path.read_text())
    assert all(feature["name"] in repr(model.summary()) for feature in stored["features"])
    psfit.save(model, tmp_path / "again.json")
    again = json.loads((tmp_path / "again.json").read_text())
    for field in stored.keys() - {"version", "written_by", "result", "settings", "checksum"}:
        assert again[field] == stored[field]
    for field in ("objective", "lower_bound", "status", "method", "n_samples"):
        assert again["result"][field] == getattr(model.result_, field) == stored["result"][field]
    assert (model.k, model.l2) == (stored["settings"]["k"], stored["settings"]["l2"])
    assert_equal(plain_arguments(psfit.load(tmp_path / "again.json")), plain_arguments(model))


def test_a_model_of_version_1_predicts():
    model = psfit.load(STORED / "model-v1.json")
    rows = pd.DataFrame({"dose": [0.0, 2.0], "site": ["north", "west"]})
    assert_allclose(model.decision_function(rows), [-1.0, 2.25])
    assert list(model.predict(rows)) == ["ill", "well"]
    assert list(model.support_) == [True, False, True]


def test_models_of_version_5_keep_their_losses_parameters():
    rows = pd.DataFrame({"dose": [0.0, 2.0], "age": [40.0, 50.0]})
    model = psfit.load(STORED / "model-v5-ordinal.json")
    assert list(model.classes_) == ["none", "mild", "bad"]
    at_most = 1 / (1 + np.exp(rows.to_numpy() @ model.coef_.T - model.thresholds_))
    assert_allclose(model.predict_proba(rows).cumsum(axis=1)[:, :-1], at_most)
    assert_allclose(model.thresholds_, [1.7871, 3.653], atol=1e-4)
    model = psfit.load(STORED / "model-v5-counts.json")
    assert_allclose([model.dispersion_, *model.predict(rows)], [0.427, 1.033, 7.4681], atol=1e-4)


def test_a_model_of_version_2_predicts():
    model = psfit.load(STORED / "model-v2.json")
    row = pd.DataFrame({"size": [1.0], "town": ["a"], "noise": [3.0]})
    assert model.classes_.tolist() == ["high", "low", "mid"]
    assert model.predict_proba(row)[0] == pytest.approx([0.03883889, 0.84735, 0.11381112])
    assert (model.bounds, model.class_weight) == ((None, [0.2, None, 1.0]), {"low": 2.0})


def test_a_model_of_version_3_predicts(command, written):
    printed = command("predict", STORED / "model-v3.json", written("a,g\n-999,NA\n3,\n"))
    assert_allclose(np.array(printed.out.split()[1:], float), [6, 3])
    assert list(psfit.load(STORED / "model-v3.json").result_.timings)[:2] == ["reading", "compute"]


def test_models_of_version_4_predict():
    rows = pd.DataFrame({"shift": ["early", "night"], "wait": pd.to_timedelta(["12h", None])})
    model = psfit.load(STORED / "model-v4.json")
    assert list(model.coef_names_[:3]) == ["shift=early", "shift=late", "shift=night"]
    assert_allclose(model.predict(rows), [11, 46])
    model = psfit.load(STORED / "model-v4-reference.json")
    assert (model.reference, model.intercept_) == ({"shift": "late"}, pytest.approx(20))
    assert_allclose(model.predict(rows), [11, np.nan])


def test_a_model_of_version_5_predicts_and_keeps_its_constraints():
    model = psfit.load(STORED / "model-v5.json")
    assert_allclose(model.predict(np.eye(3)), [[2, 0], [0, 0], [0, 3]], atol=1e-9)
    assert (model.shared_support, model.group_limits) == (False, (["a", "a", "b"], {"a": 1}))
    (constraint,) = model.constraints
    assert_equal((constraint.A, constraint.lb, constraint.ub), ([[1, 1, 1]], [-np.inf], [5]))


def test_a_cox_model_of_version_5_has_its_curves():
    model = psfit.load(STORED / "model-v5-cox.json")
    assert (model.unpenalized, model.coef_[0]) == ([0], pytest.approx(np.log(2) / 2))
    curves = model.predict_cumulative_hazard_function([[0], [1]], [0, 1, 9], strata=["a", "b"])
    assert_allclose(curves, [[0, 1 / (2 + 2**0.5), 1 / (2 + 2**0.5) + 1 / (1 + 2**0.5)], [0, 0, 1]])


def test_a_model_with_pairs_predicts():
    model = psfit.load(STORED / "model-v5-pairs.json")
    assert list(model.pair_names_) == ["dose:site=west"]
    assert_allclose(model.predict(pd.DataFrame({"dose": 2.0, "site": ["east", "west"]})), [3, 9])


def test_an_old_model_counts_durations_as_its_fit_did(tmp_path):
    psfit.save(psfit.load(STORED / "model-v3-dihoa.json"), tmp_path / "again.json")
    for path in (STORED / "model-v3-dihoa.json", tmp_path / "again.json"):
        model, seconds = psfit.load(path), X.astype("timedelta64[s]")
        assert_allclose(model.predict(seconds), model.predict(X))
        assert_allclose(model.predict(pd.DataFrame(seconds)), model.predict(X))
        with pytest.raises(ValueError, match="did not count them in days"):
            model.predict(pd.DataFrame(seconds).astype({0: int}))


def test_a_model_whose_solver_had_one_more_option_predicts_and_fits_again():
    model = psfit.load(STORED / "model-v3-dihoa.json")
    assert model.solver == DiHOA(gap=1e-5)
    assert_allclose(model.predict(X), clone(model).fit(X, Y).predict(X))


@pytest.fixture
def copy_of(tmp_path):
    return lambda name: psfit.Checkpoint(shutil.copy(STORED / name, tmp_path), resume=True)


def stored_proof(checkpoint, **limits):
    solver = BranchAndBound(**limits)
    return psfit.SparseClassifier(4, l2=0.1, solver=solver, checkpoint=checkpoint).fit(X, Y > 1)


def test_a_tree_goes_on(copy_of):
    checkpoint = copy_of("checkpoint-v1.ckpt")
    assert stored_proof(checkpoint, node_limit=1).result_.nodes == 5
    result = stored_proof(checkpoint).result_
    assert result.status == "optimal"
    assert result.objective == pytest.approx(stored_proof(None).result_.objective)


def test_a_search_goes_on_although_its_sums_are_those_of_earlier_code(copy_of):
    checkpoint = copy_of("checkpoint-v1-search.ckpt")
    model = psfit.SparseClassifier(2, l2=0.1, solver="bicadmm", effort="low", checkpoint=checkpoint)
    best = enumerated(X, Y > 1, 2, "logistic", 0.1)
    assert model.fit(X, Y > 1).result_.objective == pytest.approx(best)


def test_a_choice_goes_on_from_its_finished_folds(copy_of):
    model = psfit.SparseRegressorCV(ks=3, l2s=0.1, cv=3)
    resumed = clone(model).set_params(checkpoint=copy_of("checkpoint-v1-folds.ckpt")).fit(X, Y)
    assert_allclose(resumed.validation_.fold_scores, model.fit(X, Y).validation_.fold_scores)


def test_a_proof_whose_solver_had_one_more_option_goes_on(copy_of):
    checkpoint = copy_of("checkpoint-v1-dihoa.ckpt")
    model = psfit.SparseRegressor(2, l2=1.0, solver=DiHOA(gap=1e-5), checkpoint=checkpoint)
    result = model.fit(X, Y).result_
    assert result.status == "optimal"
    assert result.objective == pytest.approx(enumerated(X, Y, 2, "squared", 1.0))


def test_a_tree_over_a_text_column_goes_on_with_the_levels_that_it_began_with(copy_of, caplog):
    checkpoint = copy_of("checkpoint-v1-text.ckpt")
    kinds = pd.Categorical.from_codes(np.arange(40) % 7 % 3, list("cab"), ordered=True)
    frame = pd.DataFrame(X).add_prefix("x").assign(g=kinds)
    model = psfit.SparseClassifier(4, l2=0.1, checkpoint=checkpoint)
    with pytest.raises(ValueError, match="another run"):
        clone(model).set_params(solver="exact", reference={"g": "a"}).fit(frame, Y > 1)
    assert (
        model.set_params(solver=BranchAndBound(node_limit=1)).fit(frame, Y > 1).result_.nodes == 3
    )
    assert "first sorted level" in caplog.text
    result = model.set_params(solver="exact").fit(frame, Y > 1).result_
    assert (result.status, result.objective) == ("optimal", pytest.approx(0.49836157))
    assert list(model.coef_names_[-2:]) == ["g=b", "g=c"]
    model.set_params(k=3, checkpoint=checkpoint.path).fit(frame, Y > 1)  # another run replaces it
    assert list(model.coef_names_[-2:]) == ["g=a", "g=b"]
