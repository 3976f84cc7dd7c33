"""The estimators check, store and pass on `constraints` and `group_limits`."""

import json
import pickle
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.optimize import LinearConstraint

import psfit
from psfit import SparseClassifier, SparseRegressor, SparseRegressorCV
from psfit.estimators.settings import SOLVERS
from tests.truth import assert_same_model, problem

X, Y = problem("squared", p=4, k=2)
BUDGET = LinearConstraint(np.ones(4), 1, 1)


def test_they_are_stored_only_if_they_are_used(tmp_path):
    path, labels = tmp_path / "model.json", [("a", 1), ("a", 1), ("b", 2), ("b", 2)]
    psfit.save(SparseRegressor(2, constraints=[]).fit(X, Y), path)
    stored = json.loads(path.read_text())
    assert stored["version"] == 4
    assert stored["settings"].keys().isdisjoint({"constraints", "group_limits", "shared_support"})
    constraints = [BUDGET, LinearConstraint(sparse.eye_array(4).tocsr(), ub=0.9)]
    model = SparseRegressor(2, constraints=constraints, group_limits=(labels, {("a", 1): 1}))
    psfit.save(model.fit(X, Y), path)
    assert json.loads(path.read_text())["version"] == 5
    assert psfit.load(path).group_limits == model.group_limits
    assert_same_model(psfit.load(path).fit(X, Y), model)


@pytest.mark.parametrize("name", [name for name in psfit.__all__ if name.startswith("Sparse")])
def test_a_pickle_from_before_them_has_their_defaults(name):
    old = getattr(psfit, name)()
    for argument in ("constraints", "group_limits", "shared_support"):
        vars(old).pop(argument, None)
    assert pickle.loads(pickle.dumps(old)).get_params() == getattr(psfit, name)().get_params()


@pytest.mark.parametrize(
    "argument",
    [{"constraints": BUDGET}, {"group_limits": ([0, 0, 1, 1], 1)}, {"shared_support": False}],
    ids=" ".join,
)
def test_a_checkpoint_is_only_for_the_same_arguments(tmp_path, argument):
    for index, (first, second) in enumerate([({}, argument), (argument, {})]):
        checkpoint = psfit.Checkpoint(tmp_path / f"{index}.ckpt", resume=True)
        model = SparseRegressor(2, checkpoint=checkpoint, **first)
        assert_allclose(model.fit(X, Y).coef_, model.fit(X, Y).coef_)
        with pytest.raises(ValueError, match=f"another run: {next(iter(argument))} is"):
            SparseRegressor(2, checkpoint=checkpoint, **second).fit(X, Y)


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ({"constraints": np.ones(4)}, "LinearConstraint"),
        ({"constraints": [{"type": "eq"}]}, "LinearConstraint"),
        ({"constraints": LinearConstraint(np.ones(3), 1, 1)}, "3 columns, but there are 4"),
        ({"constraints": [LinearConstraint(np.ones(3), 1, 1), BUDGET]}, "they differ"),
        ({"group_limits": 2}, "must be a pair"),
        ({"group_limits": ([0, 1], 1)}, "one label for each of the 4"),
        ({"group_limits": ([0, 0, 1, 1], 0.5)}, "must be an integer"),
        ({"shared_support": "no"}, "True or False"),
    ],
)
def test_bad_arguments_are_named(argument, cause):
    with pytest.raises(ValueError, match=cause):
        SparseRegressor(2, **argument).fit(X, Y)


def test_constraints_are_refused_where_coef_has_several_rows():
    with pytest.raises(ValueError, match="coef_ has 3 rows"):
        SparseClassifier(2, constraints=BUDGET).fit(X, np.arange(120) % 3)


@pytest.mark.parametrize("l2", [0, 0.1])
def test_constraints_hold_for_the_reported_levels_of_a_text_column(l2):
    frame = pd.DataFrame({"site": list("abc") * 40, "x": X[:, 0]})
    budget = LinearConstraint([1, 2, 3], 1, 1)
    model = SparseRegressor(2, l2=l2, constraints=budget).fit(frame, Y + np.arange(120) % 3)
    assert model.coef_.all()
    assert model.coef_ @ [1, 2, 3] == pytest.approx(1)


@dataclass(frozen=True)
class NeedsTwo:
    """Calls every smaller size infeasible."""

    def solve(self, problem, comm, driver):
        if problem.sparsity.k < 2:
            return driver.infeasible(4, "test", "it takes two")
        return SOLVERS["auto"].solve(problem, comm, driver)


def test_an_infeasible_fit_raises_and_an_infeasible_size_stays(monkeypatch):
    monkeypatch.setitem(SOLVERS, "two", NeedsTwo())

    def agent(comm):
        with pytest.raises(ValueError, match="Infeasible: it takes two"):
            SparseRegressor(1, solver="two", comm=comm).fit(X[comm.rank :: 2], Y[comm.rank :: 2])

    psfit.run_agents(2, agent)
    path = psfit.fit_path(SparseRegressor(3, solver="two"), X, Y)
    assert np.isinf(path.objectives).tolist() == [True, True, False, False]
    assert not path.coefs[:2].any()
    assert path.summary().rows[1] == ["1", "infeasible", "", ""]
    noise = np.cos(np.arange(120))
    assert SparseRegressorCV(criterion="bic", l2s=0, solver="two").fit(X, noise).k_ == 2
    with pytest.raises(ValueError, match="Infeasible"):
        psfit.best_subsets(SparseRegressor(1, solver="two"), X, Y)
