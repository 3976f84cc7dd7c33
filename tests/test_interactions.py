"""Pairs of columns under strong hierarchy, against enumeration and against explicit products."""

import json
import pickle
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import KFold

import psfit
from psfit import SparseClassifier, SparseCox, SparseRegressor, SparseRegressorCV
from psfit.solvers import BiCADMM, BranchAndBound
from tests import launching
from tests.test_design import peak_bytes
from tests.truth import assert_same_model, estimator, objective_on


def planted(n=150, p=8, seed=0):
    """Two pairs whose parents have no effect of their own, and one lone column."""
    rng = np.random.default_rng(seed)
    Z = rng.normal(size=(n, p))
    eta = Z[:, 0] * Z[:, 1] - 0.8 * Z[:, 2] * Z[:, 4] + 0.7 * Z[:, 5]
    return (Z + 2) * (1 + np.arange(p)), eta, rng


def noisy(**sizes):
    X, eta, rng = planted(**sizes)
    return X, eta + 0.3 * rng.normal(size=len(eta))


def table(n=200):
    rng = np.random.default_rng(1)
    X = pd.DataFrame(rng.normal(3, 1, (n, 4)), columns=["age", "dose", "bmi", "noise"])
    X.insert(1, "site", rng.choice(["east", "north", "west"], n))
    y = (X.dose - 3) * (2 * (X.site == "west") - (X.site == "north")) + (X.age - 3) * (X.bmi - 3)
    return X, y + 0.1 * rng.normal(size=n)


def products(X, names):
    """The columns with these names, such as x1 and x1:x4."""
    factors = ([int(part[1:]) for part in name.split(":")] for name in names)
    return np.column_stack([X[:, own].prod(axis=1) for own in factors])


def enumerated(X, y, k, loss, l2, groups=None, include=(), **options):
    """The least objective over all choices of k groups and pairs of chosen groups."""
    groups = np.arange(X.shape[1]) if groups is None else np.array(groups)
    if options.get("fit_intercept", True):
        X = X - np.average(X, axis=0, weights=options.get("weights"))
    blocks, values = [X[:, groups == label] for label in range(groups.max() + 1)], []
    for size in range(1, k + 1):
        for parents in combinations(range(len(blocks)), size):
            if not set(groups[list(include)]) <= set(parents):
                continue
            for pairs in combinations(combinations(parents, 2), k - size):
                crossed = [u[:, None] * blocks[j] for i, j in pairs for u in blocks[i].T]
                A = np.hstack([*(blocks[i] for i in parents), *crossed])
                values.append(objective_on(range(A.shape[1]), A, y, loss, l2, **options))
    return min(values)


@pytest.mark.parametrize("k", range(1, 7))
def test_small_problems_match_enumeration(loss, k):
    X, eta, rng = planted(n=60, p=6, seed=k)
    X += 2 * rng.normal(size=(60, 1))
    y = eta + rng.normal(size=60)
    y, l2 = (y, 0.1 * (k % 2)) if loss == "squared" else (1.0 * (y > 0), 0.05)
    best = enumerated(X, y, k, loss, l2)
    for solver in ("auto", "bicadmm", BranchAndBound(local_search=False)):
        model = estimator(loss, k, l2=l2, interactions=True, solver=solver).fit(X, y)
        assert model.result_.objective == pytest.approx(best, rel=1e-6)
        assert (model.result_.lower_bound or 0) <= best * (1 + 1e-9)
        assert model.support_.sum() + len(model.pair_names_) <= k
    assert model.result_.status == "optimal"


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"include": [3]}, {"include": [3]}),
        ({"feature_groups": [0, 1, 2, 1, 3, 4]}, {"groups": [0, 1, 2, 1, 3, 4]}),
        ({"fit_intercept": False}, {"fit_intercept": False}),
        ({"standardize": False}, {"standardize": False}),
        ({}, {"weights": np.arange(150.0) % 4}),
    ],
)
@pytest.mark.parametrize("solver", ["auto", "exact"])
def test_other_settings_match_enumeration(settings, options, solver):
    X, y = noisy(p=6)
    model = SparseRegressor(4, l2=0.1, interactions=True, solver=solver, **settings)
    model.fit(X, y, options.get("weights"))
    assert model.result_.objective == pytest.approx(enumerated(X, y, 4, "squared", 0.1, **options))


@pytest.mark.parametrize("seed", range(3))
def test_copies_constants_and_indicators_keep_the_hierarchy(seed, numpy_kernels):
    X, y = noisy(n=40, p=6, seed=seed)
    X[:, 3], X[:, 5] = X[:, 0] + X[:, 1], X[:, 2] > 6
    X = np.c_[X, np.ones(40), 1 - X[:, 5]]
    model = SparseRegressor(5, interactions=True, effort="low").fit(X, y + X[:, 3] * X[:, 4] / 9)
    best = enumerated(X[:, :6], y + X[:, 3] * X[:, 4] / 9, 5, "squared", 0)
    assert model.result_.objective == pytest.approx(best)


def test_pairs_without_main_effects_are_found_among_many_and_never_all_built():
    X, y = noisy(n=2000, p=400)
    model = SparseRegressor(7, interactions=True)
    assert peak_bytes(lambda: model.fit(X, y)) < 8 * 2000 * (400 * 399 / 2) / 10
    assert list(model.pair_names_) == ["x0:x1", "x2:x4"]
    assert list(model.get_support(indices=True)) == [0, 1, 2, 4, 5]
    assert model.result_.status == "converged"


def _targets(name, eta, rng):
    n = len(eta)
    if name == "cox":
        return SparseCox, {}, np.c_[rng.exponential(np.exp(-eta)), rng.random(n) < 0.8]
    if name in ("logistic", "ordinal"):
        grades = np.digitize(eta + rng.logistic(size=n) / 2, [-0.5, 0.5])
        return SparseClassifier, {"loss": name, "l2": 0}, grades
    if name == "negative_binomial":
        return SparseRegressor, {"loss": name}, rng.poisson(np.exp(eta / 2) * rng.gamma(4, size=n))
    if name == "outputs":
        return SparseRegressor, {}, np.c_[eta, -eta] + rng.normal(size=(n, 2))
    return SparseRegressor, {"loss": name}, rng.gamma(9, np.exp(eta / 2))


@pytest.mark.parametrize(
    "name",
    [
        "huber",
        "quantile",
        "poisson",
        "gamma",
        "tweedie",
        "negative_binomial",
        "cox",
        "logistic",
        "ordinal",
        "outputs",
    ],
)
def test_a_model_is_the_plain_fit_on_its_raw_products(name):
    X, eta, rng = planted(n=500, p=12)
    kind, settings, y = _targets(name, eta, rng)
    model = kind(7, interactions=True, **settings).fit(X, y)
    assert list(model.pair_names_) == ["x0:x1", "x2:x4"]
    assert_allclose(model.pair_values(X), products(X, model.pair_names_))
    used = np.atleast_2d(model.coef_).any(axis=0)
    A = products(X, model.coef_names_[used])
    plain = kind(7, **settings).fit(A, y)
    assert_allclose(model.coef_[..., used], plain.coef_, rtol=1e-4, atol=1e-6)
    assert_allclose(model.intercept_, plain.intercept_, rtol=1e-4, atol=1e-6)
    assert_allclose(model.predict(X), plain.predict(A), rtol=1e-4, atol=1e-6)


def test_survival_curves_are_those_of_the_raw_products():
    X, y = table()
    times = np.c_[np.random.default_rng(0).exponential(np.exp(-y)), np.arange(200) % 5 > 0]
    model = SparseCox(6, l2=1e-9, interactions=True).fit(X, times)
    A = X.drop(columns="noise").join(pd.DataFrame(model.pair_values(X)).add_prefix("pair"))
    expected = SparseCox(7, l2=1e-9).fit(A, times).predict_survival_function(A, [0.5, 2])
    for each in (model, psfit.fit_path(model, X, times).estimator(6)):
        assert_allclose(each.predict_survival_function(X, [0.5, 2]), expected, atol=1e-4)


def test_outputs_may_choose_their_own_pairs():
    X, y = noisy()
    Y = np.c_[y, (X[:, 6] - 14) * (X[:, 7] - 16)]
    model = SparseRegressor(3, interactions=True, shared_support=False).fit(X, Y)
    assert list(model.pair_names_) == ["x0:x1", "x6:x7"]
    assert_allclose(model.predict(X)[:, 1], Y[:, 1], atol=1e-8)


def test_the_form_and_the_units_of_the_columns_do_not_matter():
    X, y = noisy()
    X = X.round()
    model = SparseRegressor(7, l2=0.05, interactions=True).fit(X, y)
    for form in (sparse.csr_array(X), X.astype(np.int8), np.asfortranarray(X, np.float32)):
        assert_same_model(other := clone(model).fit(form, y), model)
        assert_allclose(other.predict(form), model.predict(X))
    moved = 1000 - 3 * X
    assert_allclose(clone(model).fit(moved, y).predict(moved), model.predict(X), atol=1e-7)
    with pytest.warns(ConvergenceWarning, match="Subtract their means"):
        clone(model).fit(X + 1e9, y)


@pytest.mark.parametrize("l2", [0, 1e-9])
def test_a_text_column_pairs_with_all_its_levels(l2, tmp_path):
    X, y = table()
    model = SparseRegressor(6, l2=l2, interactions=True).fit(X, y)
    assert list(model.pair_names_) == ["age:bmi", "site=north:dose", "site=west:dose"]
    levels = np.c_[X.site == "north", X.site == "west"]
    A = np.c_[X.age, levels, X.dose, X.bmi, X.age * X.bmi, levels * X[["dose"]].to_numpy()]
    truth = LinearRegression().fit(A, y)
    assert_allclose(model.coef_[model.coef_ != 0], truth.coef_, atol=1e-5)
    assert "4 of 5 features and 2 pairs" in str(model.summary())
    psfit.save(model, tmp_path / "model.json")
    for each in (model, psfit.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(model))):
        assert each.interactions
        assert_allclose(each.predict(X.drop(columns="noise")), truth.predict(A), atol=1e-5)
        assert_allclose(each.pair_values(X), A[:, -3:])


def test_a_missing_parent_is_imputed_or_leaves_its_row_out():
    X, y = table()
    gaps = X.assign(age=X.age.mask(X.index == 0))
    model = SparseRegressor(6, interactions=True, missing="impute").fit(gaps, y)
    assert_allclose(model.predict(gaps), model.predict(gaps.fillna({"age": gaps.age.mean()})))
    assert list(np.isnan(model.set_params(missing="drop").predict(gaps[:2]))) == [True, False]


def test_cross_validation_scores_each_fold_as_a_fit_of_its_own():
    X, y = noisy()
    model = SparseRegressorCV(ks=[3, 7], l2s=0.1, cv=3, interactions=True).fit(X, y)
    for scores, (train, test) in zip(model.validation_.fold_scores, KFold(3).split(X), strict=True):
        for k, score in zip((3, 7), scores[0], strict=True):
            own = SparseRegressor(k, l2=0.1, interactions=True).fit(X[train], y[train])
            assert score == pytest.approx(np.mean((own.predict(X[test]) - y[test]) ** 2) / 2)
    assert list(model.pair_names_) == ["x0:x1", "x2:x4"]


def test_a_criterion_chooses_among_the_sizes_of_a_path():
    X, y = noisy(p=20)
    model = SparseRegressorCV(ks=12, criterion="ebic", interactions=True).fit(X, y)
    assert (model.k_, list(model.pair_names_)) == (7, ["x0:x1", "x2:x4"])
    path = model.path_
    assert "+x0:x1" in str(path)
    for k, coef, intercept in zip(path.ks, path.coefs, path.intercepts, strict=True):
        assert_allclose(
            products(X, path.coef_names) @ coef + intercept, path.estimator(k).predict(X)
        )


def test_subsamples_count_pairs_and_a_warm_start_keeps_them():
    X, y = noisy()
    model = SparseRegressor(7, interactions=True, warm_start=True).fit(X, y)
    found = psfit.selection_frequencies(model, X, y, n_subsamples=4)
    assert dict(zip(found.names, found.frequencies, strict=True))["x2:x4"] == 1
    unsearched = BranchAndBound(local_search=False, node_limit=1)
    assert list(model.set_params(solver=unsearched).fit(X, y).pair_names_) == ["x0:x1", "x2:x4"]
    assert model.set_params(interactions=False, solver="auto").fit(X, y).coef_.shape == (8,)
    assert model.pair_values(X).shape == (150, 0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bounds": (0, None)}, "cannot have bounds"),
        ({"group_limits": (range(8), 1)}, "cannot have bounds"),
        ({"solver": "dihoa"}, "need solver"),
        ({"solver": BiCADMM.bare()}, "need solver"),
        ({"device": "cuda"}, "need the CPU"),
        ({"interactions": "yes"}, "interactions must be"),
    ],
)
def test_what_does_not_go_with_pairs_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        SparseRegressor(3, **{"interactions": True} | settings).fit(*noisy())


def test_data_that_cannot_have_pairs_are_refused():
    (X, y), model = noisy(), SparseRegressor(3, interactions=True)
    with pytest.raises(ValueError, match="a Gram matrix does not have"):
        model.fit_gram(X.T @ X, X.T @ y, n_samples=150)
    with pytest.raises(ValueError, match="cannot be listed"):
        psfit.best_subsets(model, X, y)
    with pytest.raises(ValueError, match="not a Grid"):
        psfit.run_agents(2, lambda comm: clone(model).set_params(comm=psfit.Grid(comm)).fit(X, y))
    levels = pd.DataFrame({"a": np.arange(150) % 30, "b": np.arange(150) % 31}).astype(str)
    with pytest.raises(ValueError, match="of 'a' and 'b' would have 870 coefficients"):
        model.fit(levels, y)
    with pytest.raises(MemoryError, match="a search among 499,999,500,000 pairs"):
        model.fit(sparse.csr_array((150, 10**6)), y)


@pytest.fixture
def file(tmp_path):
    X, y = table()
    X.assign(y=y).to_csv(tmp_path / "data.csv", index=False)
    return tmp_path / "data.csv"


def test_the_command_fits_saves_and_predicts(command, file, tmp_path):
    out, (X, y) = tmp_path / "model.json", table()
    printed = command("fit", file, "--target", "y", "-k", 6, "--interactions", "--out", out).out
    assert "site=west:dose" in printed
    predicted = np.array(command("predict", out, file).out.split()[1:], float)
    assert_allclose(predicted, SparseRegressor(6, interactions=True).fit(X, y).predict(X))
    assert "+site:dose" in command("path", file, "--target", "y", "-k", 6, "--interactions").out
    stored = json.loads(out.read_text())
    del stored["checksum"], stored["features"][0]
    out.write_text(json.dumps(stored))
    assert "a pair lacks a parent" in command("predict", out, file, status=2).err


@pytest.mark.mpi
@pytest.mark.parametrize("options", [("--max-k", 7), ("-k", 4, "--solver", "exact")])
def test_ranks_find_what_one_process_does(command, file, options):
    arguments = "fit", file, "--target", "y", "--interactions", "--json", *options
    job, alone = launching.psfit(*arguments, ranks=2), json.loads(command(*arguments).out)
    assert job.returncode == 0, job.stderr
    assert json.loads(job.stdout)["features"] == alone["features"]
    assert_allclose(json.loads(job.stdout)["coef"], alone["coef"], rtol=1e-6)
