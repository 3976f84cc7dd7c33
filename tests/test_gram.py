"""Fits from a Gram matrix equal fits from the rows."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import psfit
from psfit import SparseRegressor, SparseRegressorCV
from tests.truth import assert_same_model, problem


def sums(X, y, means=True):
    """The arguments of `fit_gram`."""
    A, b = X - X.mean(axis=0), y - y.mean(axis=0)
    more = {"X_mean": X.mean(axis=0), "y_mean": y.mean(axis=0)} if means else {}
    return (A.T @ A, A.T @ b), {"n_samples": len(y), "yy": (b * b).sum(axis=0), **more}


def from_sums(model, X, y, **changes):
    matrices, others = sums(X, y)
    return model.fit_gram(*matrices, **others | changes)


@pytest.fixture
def rows():
    X, y = problem("squared")
    return X * np.geomspace(1e-3, 1e3, 12) + 5, y + 3


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"l2": 0.3, "standardize": False},
        {"fit_intercept": False},
        {"bounds": (0, None), "include": [1]},
        {"feature_groups": np.arange(12) // 2},
        {"solver": "exact"},
        {"solver": "bicadmm"},
    ],
    ids=str,
)
def test_it_equals_fit(rows, settings):
    model, plain = (SparseRegressor(3, **settings) for _ in range(2))
    assert_same_model(from_sums(model, *rows), plain.fit(*rows))
    assert model.result_.objective == pytest.approx(plain.result_.objective, rel=1e-10)
    assert (model.result_.n_samples, model.result_.status) == (120, plain.result_.status)


@pytest.mark.parametrize("known", [True, False])
def test_wide_data_with_a_copy_and_a_constant(known):
    X, y = problem("squared", n=15, p=25, k=2)
    X[:, 7], X[:, 8] = X[:, 3], 2.0
    model = from_sums(SparseRegressor(2, solver="exact"), X, y, **{} if known else {"yy": None})
    assert_same_model(model, SparseRegressor(2, solver="exact").fit(X, y))
    assert model.result_.status == "optimal"


def test_a_perfect_fit_is_optimal():
    for seed in range(5):
        X = problem("squared", seed=seed)[0]
        assert from_sums(SparseRegressor(2), X, X[:, 1] - X[:, 5]).result_.status == "optimal"


def test_frames_give_names_to_several_outputs(rows, tmp_path):
    X = pd.DataFrame(rows[0]).add_prefix("g")
    Y = pd.DataFrame({"first": rows[1], "second": rows[1][::-1] + X["g6"]})
    model, plain = from_sums(SparseRegressor(3), X, Y), SparseRegressor(3).fit(X, Y)
    assert_same_model(model, plain)
    psfit.save(model, tmp_path / "model.json")
    assert_allclose(psfit.load(tmp_path / "model.json").predict(X), plain.predict(X))
    assert (model.summary().header, model.summary().title) == (
        ["feature", "first", "second"],
        plain.summary().title,
    )
    assert list(model.feature_names_in_) == list(X.columns)
    matrices, others = sums(X, Y, means=False)
    assert not SparseRegressor(3).fit_gram(*matrices, **others).intercept_.any()
    with pytest.raises(ValueError, match="another order"):
        model.fit_gram(matrices[0], matrices[1][::-1], **others)


@pytest.mark.parametrize("criterion", ["aic", "ebic", lambda m: m.deviance + m.size * m.n_samples])
def test_criteria_count_the_real_rows(rows, criterion):
    model, plain = (SparseRegressorCV(criterion=criterion, l2s=[0, 0.1]) for _ in range(2))
    assert_same_model(from_sums(model, *rows), plain.fit(*rows))
    assert_allclose(model.validation_.scores, plain.validation_.scores)


def test_paths_and_runners_up(rows):
    model, (matrices, others) = SparseRegressor(4), sums(*rows)
    path, plain = psfit.fit_path(model, *matrices, **others), psfit.fit_path(model, *rows)
    assert_allclose(path.objectives, plain.objectives)
    assert_allclose(path.intercepts, plain.intercepts)
    assert path.estimator(2).result_.n_samples == 120
    best = psfit.best_subsets(model, *matrices, n_best=3, **others)
    for one, other in zip(best, psfit.best_subsets(model, *rows, n_best=3), strict=True):
        assert_same_model(one, other)


def test_each_rank_passes_its_share(rows):
    (X, y), cuts = rows, [0, 5, 5, 120]

    def agent(comm):
        model = SparseRegressorCV(criterion="bic", l2s=0, comm=comm)
        own = slice(cuts[comm.rank], cuts[comm.rank + 1])
        matrices, others = sums(X[own], y[own]) if len(y[own]) else sums(0 * X, 0 * y)
        others["n_samples"] = len(y[own])
        with pytest.raises(ValueError, match="rank 2: gram is not positive"):
            model.fit_gram(matrices[0] * (-1 if comm.rank == 2 else 1), matrices[1], **others)
        return model.fit_gram(*matrices, **others)

    plain = SparseRegressorCV(criterion="bic", l2s=0).fit(X, y)
    for model in psfit.run_agents(3, agent):
        assert_same_model(model, plain)
        assert_allclose(model.validation_.scores, plain.validation_.scores)


@pytest.mark.parametrize("yy", [40, None])
@pytest.mark.parametrize(("digits", "error"), [(2, 0.1), (4, 1e-3), (None, 1e-5)])
def test_a_rounded_singular_correlation_matrix_is_tolerated(digits, error, yy):
    X, y = problem("squared", n=40, p=60, k=2)
    X, y = X / X.std(axis=0), y / y.std()
    both = np.corrcoef(X.T, y)
    both = both.astype(np.float32) if digits is None else both.round(digits)
    assert np.linalg.eigvalsh(both[:-1, :-1].astype(float))[0] < -1e-8
    model = SparseRegressor(2).fit_gram(
        40 * both[:-1, :-1], 40 * both[-1, :-1], n_samples=40, yy=yy
    )
    assert_allclose(model.coef_, SparseRegressor(2).fit(X, y).coef_, rtol=error)


GOOD = {"gram": [[2.0, 1.0], [1.0, 2.0]], "Xy": [1.0, 1.0], "n_samples": 9, "yy": 4.0}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"gram": [[2.0, 1.0], [0.0, 2.0]]}, "not symmetric"),
        ({"gram": [[2.0, 3.0], [3.0, 2.0]]}, "eigenvalue -0.5"),
        ({"gram": [[1.0, 1.000123], [1.000123, 1.0]]}, "rounding does not explain"),
        ({"gram": [[2.0, 1.0], [1.0, 0.0]]}, "column 1 has 0 on the diagonal"),
        ({"gram": [[2.0, 0.0], [0.0, 0.0]]}, "column 1 is zero in gram only"),
        ({"gram": [[2.0, np.nan], [1.0, 2.0]]}, r"gram contains NaN at \[0, 1\]"),
        ({"gram": np.ones((3, 2))}, "square"),
        ({"gram": np.ones((2, 2)), "Xy": [1.0, -1.0], "yy": None}, "do not agree with gram"),
        ({"yy": 0.5}, "do not agree with gram"),
        ({"yy": -1.0}, "cannot be negative"),
        ({"yy": [4.0, 4.0]}, "one for each output"),
        ({"Xy": [1.0]}, "Xy must have shape"),
        ({"n_samples": 0}, "n_samples is 0"),
        ({"n_samples": 2.5}, "n_samples must be an integer"),
        ({"X_mean": [0.0, 1.0]}, "both X_mean and y_mean"),
    ],
)
def test_sums_that_no_rows_have_are_refused(changes, cause):
    with pytest.raises(ValueError, match=cause):
        SparseRegressor(1).fit_gram(**GOOD | changes)


def test_what_needs_rows_is_refused():
    for model, changes, cause in [
        (SparseRegressor(1, loss="huber"), {}, "squared loss only"),
        (SparseRegressorCV(), {}, "cross-validation needs rows"),
        (SparseRegressorCV(criterion="bic"), {"yy": None}, "pass yy"),
    ]:
        with pytest.raises(ValueError, match=cause):
            model.fit_gram(**GOOD | changes)
    with pytest.raises(ValueError, match="subsamples need rows"):
        psfit.selection_frequencies(SparseRegressor(1), GOOD["gram"], GOOD["Xy"], n_samples=9)
    with pytest.raises(TypeError, match="needs a SparseRegressor"):
        psfit.fit_path(psfit.SparseClassifier(1), GOOD["gram"], GOOD["Xy"], n_samples=9)
