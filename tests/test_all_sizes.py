"""One tree for every size, and for the best model by a criterion."""

import json

import numpy as np
import pytest

import psfit
from psfit import SparseRegressor, SparseRegressorCV, fit_path
from psfit.solvers import BranchAndBound
from tests.truth import enumerated


def data_of(seed, n, p):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p)) + 2 * rng.normal(size=(n, 3)) @ rng.normal(size=(3, p))
    return X, X @ (rng.normal(size=p) * (rng.random(p) < 0.3)) + 3 * rng.normal(size=n)


def results_of(path):
    return [path.estimator(k).result_ for k in path.ks]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("case", ["plain", "ridge", "forced", "dummies", "copy"])
def test_every_size_matches_enumeration(case, seed):
    (X, y), l2 = data_of(seed, 30, 9), 0.1 * (case == "ridge")
    include = [2, 5] if case == "forced" else []
    if case == "dummies":
        X[:, :3], X[:, 3:5] = np.eye(3)[np.arange(30) % 3], np.eye(2)[np.arange(30) % 2]
    elif case == "copy":
        X[:, 4], X[:, 7] = X[:, 0], X[:, 0] - X[:, 1]
    path = fit_path(SparseRegressor(9, l2=l2, include=include, solver="exact"), X, y)
    for k, result in zip(path.ks, results_of(path), strict=True):
        best = enumerated(X, y, k, "squared", l2, include=include)
        assert (result.status, result.objective) == ("optimal", pytest.approx(best, rel=1e-9))
        assert result.lower_bound <= best * (1 + 1e-9)
        assert "all sizes" in result.method


@pytest.mark.parametrize("seed", range(4))
def test_it_finds_what_each_size_s_own_tree_finds(seed):
    X, y = data_of(seed, 32, 24)
    joint = fit_path(SparseRegressor(24, effort="low", solver="exact"), X, y)
    apart = fit_path(SparseRegressor(24, solver=BranchAndBound(gap=0, node_limit=10**9)), X, y)
    np.testing.assert_allclose(joint.objectives, apart.objectives, rtol=1e-8)


def test_ranks_agree():
    X, y = data_of(0, 60, 15)

    def agent(comm):
        rows = slice(comm.rank, None, 2)
        return fit_path(SparseRegressor(15, solver="exact", comm=comm), X[rows], y[rows]).objectives

    whole = fit_path(SparseRegressor(15, solver="exact"), X, y).objectives
    np.testing.assert_allclose(psfit.run_agents(2, agent), [whole, whole], rtol=1e-9)


def test_a_criterion_is_proven_where_all_sizes_are_too_many():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, 70))
    y = X[:, :6].sum(axis=1) + rng.normal(size=500)
    model = SparseRegressorCV(ks=70, l2s=0, criterion="ebic", solver="exact").fit(X, y)
    assert model.get_support(True).tolist() == list(range(6))
    assert model.validation_.lower_bound == pytest.approx(np.nanmin(model.validation_.scores))
    assert model.result_.status == "optimal"
    assert all(each.lower_bound <= each.objective for each in results_of(model.path_))


def test_a_time_limit_leaves_valid_bounds():
    X, y = data_of(0, 200, 100)
    path = fit_path(SparseRegressor(40, solver=BranchAndBound(time_limit=0.05)), X, y, ks=[30, 40])
    better = fit_path(SparseRegressor(40), X, y, ks=[30, 40])
    for result, objective in zip(results_of(path), better.objectives, strict=True):
        assert result.status == "time_limit"
        assert 0 < result.lower_bound < objective


@pytest.mark.parametrize("name", ["housing", "servo", "auto-mpg", "solarflareC"])
def test_the_published_aic_optima_are_proven(name, dataset, data_dir):
    known = json.loads((data_dir / "published.json").read_text())["aic"]["sets"][name]
    X, y = dataset(f"aic_{name}")
    model = SparseRegressorCV(ks=X.shape[1], l2s=0, criterion="aic", solver="exact").fit(X, y)
    # The source standardises y, takes the sum of squares, and does not count the intercept.
    bound = model.validation_.lower_bound + len(y) * np.log(len(y) / y.var(ddof=1)) - 2
    assert bound == pytest.approx(known["published"]["objective"], abs=1e-4)
    assert (model.k_, model.result_.status) == (known["computed"]["size"], "optimal")


@pytest.mark.parametrize("case", ["best_bic", "best_bic_forced"])
def test_the_published_temperature_models(case, dataset, data_dir):
    known = json.loads((data_dir / "published.json").read_text())["ibk_temperature"][case]
    X, y = dataset("ibk_temperature")
    with np.load(data_dir / "ibk_temperature.npz") as file:
        names = file["feature_names"].tolist()
    include = [names.index(name) for name in known.get("forced", [])]
    model = SparseRegressorCV(ks=41, l2s=0, criterion="bic", include=include, solver="exact")
    assert {names[j] for j in model.fit(X, y).get_support(True)} == set(known["features"])
    assert {result.status for result in results_of(model.path_)} == {"optimal"}
