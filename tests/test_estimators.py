"""The scikit-learn contract, and data frames with text columns."""

import doctest
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from sklearn.feature_selection import SelectFromModel
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)
from threadpoolctl import threadpool_info, threadpool_limits

from psfit import SparseClassifier, SparseClassifierCV, SparseRegressor, SparseRegressorCV
from psfit.estimators import regressor
from tests.launching import run
from tests.truth import estimator, problem


@parametrize_with_checks(
    [
        SparseRegressor(),
        SparseRegressor(solver="bicadmm", effort="low"),
        SparseRegressor(missing="impute", effort="low"),
        SparseClassifier(effort="low"),
        SparseClassifier(solver="bicadmm", effort="low", loss="squared_hinge", l2=0.01),
        SparseRegressorCV(ks=3, l2s=[0.01], cv=3, effort="low"),
        SparseClassifierCV(ks=2, l2s=[0.01], cv=2, effort="low"),
    ]
)
@pytest.mark.filterwarnings("ignore:The rows look sorted")
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_column_names_are_checked(loss):
    check_dataframe_column_names_consistency("model", estimator(loss, 3))


def test_docstring_example():
    assert doctest.testmod(regressor) == (0, 3)


def test_pipeline_and_grid_search():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 4))
    y = X[:, 0] * X[:, 1] + X[:, 2] + 0.1 * rng.normal(size=200)
    for model, target in ((SparseRegressor(), y), (SparseClassifier(), y > 0)):
        pipeline = make_pipeline(PolynomialFeatures(2), model)
        search = GridSearchCV(pipeline, {f"{pipeline.steps[-1][0]}__k": [0, 1, 2]}).fit(X, target)
        best = search.best_estimator_
        assert list(best[0].get_feature_names_out()[best[-1].support_]) == ["x2", "x0 x1"]
    assert SelectFromModel(SparseRegressor(1), threshold=1e-12).fit(X, y).transform(X).shape[1] == 1


def test_a_failed_fit_leaves_the_earlier_one_whole(loss):
    X, y = problem(loss)
    model = estimator(loss, 3).fit(X, y)
    before = model.predict(X)
    with pytest.raises(ValueError, match="NaN"):
        model.fit(X[:, :5] * np.nan, y)
    assert_allclose(model.predict(X), before)


def test_global_score_on_one_process_is_the_score(loss):
    X, y = problem(loss)
    model, weights = estimator(loss, 3).fit(X, y), np.linspace(0, 1, len(y))
    assert model.global_score(X, y, weights) == pytest.approx(model.score(X, y, weights))


@pytest.fixture
def shop():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "size": rng.normal(size=200),
            "town": rng.choice(["Ys", "Avalon", "Camelot"], 200),
            "open": rng.random(200) < 0.5,
            "floor": pd.Categorical(rng.choice([1, 2], 200)),
            "staff": pd.array(rng.integers(0, 9, 200), dtype="Int64"),
        }
    )
    y = (
        X["size"]
        + X["town"].map({"Avalon": 0, "Camelot": 3, "Ys": -3})
        + 0.1 * rng.normal(size=200)
    )
    return X, y


def test_a_text_column_is_one_group_of_indicators(shop):
    X, y = shop
    model = SparseRegressor(2).fit(X, y)
    assert list(model.coef_names_) == [
        "size",
        "town=Camelot",
        "town=Ys",
        "open",
        "floor=2",
        "staff",
    ]
    assert list(X.columns[model.support_]) == ["size", "town"]
    assert_allclose(model.coef_, [1, 3, -3, 0, 0, 0], atol=0.05)
    dummies = pd.get_dummies(X[["size", "town"]], drop_first=True).to_numpy(float)
    expected = SparseRegressor(3).fit(dummies, y).predict(dummies)
    assert_allclose(model.predict(X[X.columns[::-1]]), expected)
    with pytest.raises(ValueError, match="must be a data frame"):
        model.predict(np.column_stack([dummies, np.zeros((200, 3))]))
    assert_allclose(pickle.loads(pickle.dumps(model)).predict(X.iloc[:1]), expected[:1])
    assert_allclose(SparseRegressor(2).fit(pa.table(X), y).coef_, model.coef_)


def test_numeric_categories_match_whatever_their_type(shop):
    X, y = shop
    model = SparseRegressor(2, include="floor").fit(X, y)
    for floor in (X["floor"].astype(int), X["floor"].astype(float).astype("category")):
        assert_allclose(model.predict(X.assign(floor=floor)), model.predict(X))


def test_concurrent_fits_leave_blas_as_they_found_it():
    X, y = problem("squared")
    with threadpool_limits(2):
        before = threadpool_info()
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda k: SparseRegressor(k).fit(X, y), [2, 3, 4] * 3))
        assert threadpool_info() == before


def test_include_takes_names(shop):
    X, y = shop
    assert list(X.columns[SparseRegressor(2, include="floor").fit(X, y).support_]) == [
        "town",
        "floor",
    ]
    with pytest.raises(ValueError, match="Did you mean 'floor'"):
        SparseRegressor(2, include=["flor"]).fit(X, y)


def test_trouble_with_text_columns(shop):
    X, y = shop
    model = SparseRegressor(2).fit(X, y)
    with pytest.warns(UserWarning, match="'Lyonesse'.*treated like 'Avalon'"):
        assert_allclose(
            model.predict(X.assign(town="Lyonesse")), model.predict(X.assign(town="Avalon"))
        )
    with pytest.raises(ValueError, match="'size' was numeric in the fit, but is text"):
        model.predict(X.assign(size="big"))
    with pytest.raises(ValueError, match=r"'name' has 200 different values.*identifier"):
        model.fit(X.assign(name=X.index.astype(str)), y)
    with pytest.raises(ValueError, match="'town' is not in the data"):
        model.predict(X.drop(columns="town"))
    with pytest.raises(ValueError, match=r"missing value .* row 4, column 'town'"):
        model.fit(X.assign(town=X["town"].mask(X.index == 4)), y)
    with pytest.raises(ValueError, match="'blob' of X holds bytes values"):
        model.fit(X.assign(blob=[b"\\x00"] * len(X)), y)


def test_a_time_of_day_is_a_share_of_a_day(shop):
    hours = np.arange(200) % 24
    X = shop[0].assign(hour=pd.to_datetime(hours, unit="h").time)
    model = SparseRegressor(1).fit(X, 2.0 * hours)
    assert_allclose(model.coef_[model.coef_ != 0], [48], rtol=1e-2)


def test_importing_psfit_loads_nothing_heavy():
    heavy = {"numpy", "sklearn", "numba", "mpi4py"}
    code = f"import sys, psfit, psfit.cli; print(*{heavy} & set(sys.modules))"
    assert run("-c", code).stdout == "\n"
