"""The estimators as a selection step, and under scikit-learn's searches."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from scipy import sparse
from sklearn.base import TransformerMixin, clone
from sklearn.feature_selection import SelectFromModel
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

import psfit
from psfit import SparseRegressor, SparseRegressorCV


def table():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(100, 8)), columns=list("abcdefgh"))
    return X, X.to_numpy()[:, :5] @ [50, 20, 2, 1, 0.5] + 0.1 * rng.normal(size=100)


def with_shops():
    X, y = table()
    X.insert(1, "shop", np.tile(["east", "north", "south", "west"], 25))
    return X, y + 30 * (X["shop"] == "west")


@pytest.mark.parametrize("form", [pd.DataFrame, np.asarray, sparse.csr_array])
def test_a_refit_of_the_chosen_columns_is_the_model(form):
    X, y = table()
    pipeline = make_pipeline(SparseRegressor(4), LinearRegression(tol=1e-12)).fit(form(X), y)
    np.testing.assert_allclose(pipeline[-1].coef_, pipeline[0].coef_[:4], rtol=1e-6)
    names = [*"abcd"] if form is pd.DataFrame else ["x0", "x1", "x2", "x3"]
    assert pipeline[:1].get_feature_names_out().tolist() == names


@pytest.mark.parametrize("form", [pd.DataFrame, np.asarray, sparse.csr_array])
def test_pairs_follow_the_chosen_columns(form):
    X, y = table()
    y = y + 40 * X["a"] * X["b"]
    model = SparseRegressor(3, interactions=True)
    pipeline = make_pipeline(model, LinearRegression(tol=1e-12)).fit(form(X), y)
    np.testing.assert_allclose(pipeline.predict(form(X)), model.predict(form(X)), atol=1e-5)
    assert model.get_feature_names_out(X.columns).tolist() == ["a", "b", "a:b"]
    with pytest.raises(ValueError, match="does not take interactions"):
        psfit.infer(model, form(X), y)


def test_a_text_column_passes_as_it_is(tmp_path):
    X, y = with_shops()
    psfit.save(model := SparseRegressor(3).fit(X, y), tmp_path / "model.json")
    for each in (model, psfit.load(tmp_path / "model.json")):
        pd.testing.assert_frame_equal(each.transform(X), X[["a", "shop", "b"]])
        assert each.get_feature_names_out().tolist() == ["a", "shop", "b"]


@pytest.mark.parametrize(
    "check",
    [
        "check_set_output_transform_pandas",
        "check_global_output_transform_pandas",
        "check_transformer_get_feature_names_out_pandas",
    ],
)
@pytest.mark.filterwarnings("ignore:X .* feature names")
def test_scikit_learns_checks_of_frames(check):
    getattr(estimator_checks, check)("SparseRegressor", SparseRegressor(2))


def test_a_clone_keeps_its_output():
    X, y = table()
    model = clone(SparseRegressorCV(ks=[2], l2s=0).set_output(transform="pandas"))
    assert model.fit_transform(X.to_numpy(), y).columns.tolist() == ["x0", "x1"]


def test_select_from_model_keeps_what_was_chosen():
    selector = SelectFromModel(SparseRegressor(5)).fit(*table())
    assert selector.get_feature_names_out().tolist() == list("abcde")
    selector = SelectFromModel(SparseRegressor(3), importance_getter="support_").fit(*with_shops())
    assert selector.get_feature_names_out().tolist() == ["a", "shop", "b"]


def counts():
    rng = np.random.default_rng(0)
    X, offset, weights = rng.normal(size=(200, 6)), rng.uniform(0, 3, 200), rng.uniform(1, 3, 200)
    return X, rng.poisson(np.exp(offset + 0.6 * X[:, 0] - 0.6 * X[:, 1])), offset, weights


@pytest.mark.parametrize("scaled", [False, True])
def test_a_search_routes_offsets_and_weights(scaled):
    X, y, offset, weights = counts()
    model = SparseRegressor(2, loss="poisson")
    expected = [
        model.fit(X[a], y[a], weights[a], offset=offset[a]).score(
            X[b], y[b], weights[b], offset=offset[b]
        )
        for a, b in KFold(3).split(X)
    ]
    with sklearn.config_context(enable_metadata_routing=True):
        model.set_fit_request(sample_weight=True).set_score_request(sample_weight=True)
        if scaled:
            model = make_pipeline(StandardScaler().set_fit_request(sample_weight=False), model)
        search = GridSearchCV(model, {}, cv=KFold(3))
        search.fit(X, y, offset=offset, sample_weight=weights)
    assert search.best_score_ == pytest.approx(np.mean(expected))


def test_without_routing_a_search_says_what_an_offset_needs():
    X, y, offset, _ = counts()
    search = GridSearchCV(SparseRegressor(2, loss="poisson"), {}, error_score="raise")
    with pytest.raises(ValueError, match="enable_metadata_routing"):
        search.fit(X, y, offset=offset)


def test_a_subclass_may_bring_its_own_transformer_mixin():
    class Predictions(TransformerMixin, psfit.SparseRegressor):
        def transform(self, X):
            return self.predict(X)[:, None]

    X = np.random.default_rng(0).normal(size=(30, 4))
    np.testing.assert_allclose(Predictions(1).fit_transform(X, 2 * X[:, 1]), 2 * X[:, [1]])


def test_columns_in_another_order_get_a_remedy():
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 3)), columns=list("abc"))
    model = psfit.SparseRegressor(1).fit(X, X["b"])
    with pytest.raises(ValueError, match=r"Pass X\[model.feature_names_in_\]"):
        model.predict(X[list("cab")])
