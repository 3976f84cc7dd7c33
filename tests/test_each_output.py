"""With shared_support=False, a fit of several outputs equals a fit of each."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.linear_model import Ridge

import psfit
from psfit import SparseRegressor, SparseRegressorCV
from psfit.losses import Huber
from psfit.solvers import BranchAndBound
from tests.test_gram import from_sums
from tests.truth import assert_same_model, enumerated

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(80, 9)) * np.arange(1, 10) + 1
Y = 20 + X[:, [0, 2, 4]] - X[:, [1, 3, 5]] / 3 + RANDOM.normal(size=(80, 3)) / 2


def apart(k=2, **settings):
    return SparseRegressor(k, shared_support=False, **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"l2": 0.1, "standardize": False, "fit_intercept": False},
        {"bounds": (0, None), "include": [8]},
        {"feature_groups": np.arange(9) // 2},
        {"loss": "poisson"},
        {"loss": Huber(0.5)},
        {"solver": "bicadmm"},
    ],
    ids=lambda settings: " ".join(settings),
)
def test_it_equals_a_fit_of_each(settings):
    weights = 1 + np.arange(80) % 3
    model = apart(**settings).fit(X, Y, weights)
    each = [SparseRegressor(2, **settings).fit(X, y, weights) for y in Y.T]
    assert_allclose(model.coef_, [own.coef_ for own in each], atol=1e-7)
    assert_allclose(model.intercept_, [own.intercept_ for own in each], atol=1e-7)
    assert model.result_.objective == pytest.approx(sum(own.result_.objective for own in each))
    assert model.result_.history[-1].objective == pytest.approx(model.result_.objective)
    assert model.support_.sum() > 2


def test_bounds_add_up_and_every_output_must_be_proven():
    best = sum(enumerated(X, y, 3, "squared", 0.0) for y in Y.T)
    result = apart(3, solver="exact").fit(X, np.column_stack([Y, np.full(80, 0.1)])).result_
    assert (result.status, result.objective) == ("optimal", pytest.approx(best))
    assert result.lower_bound == pytest.approx(best, rel=1e-4)
    assert not result.coef[:, 3].any()
    hasty = BranchAndBound(node_limit=1, local_search=False)
    result = apart(4, loss=Huber(0.5), l2=1e-3, solver=hasty).fit(X, Y).result_
    assert result.status == "node_limit"


def test_other_forms_of_the_same_data(tmp_path):
    plain = apart().fit(X, Y)
    assert_same_model(from_sums(apart(), X, Y), plain)
    assert_same_model(apart().fit(sparse.csr_array(X), Y), plain)
    assert_same_model(apart(warm_start=True).fit(X, Y[:, ::-1]).fit(X, Y), plain)
    assert_same_model(apart().fit(X, Y[:, 0]), SparseRegressor(2).fit(X, Y[:, 0]))
    for _ in range(2):
        assert_same_model(apart(checkpoint=tmp_path / "run.ckpt").fit(X, Y), plain)


def test_paths_and_choices(tmp_path):
    path = psfit.fit_path(apart(3), X, Y)
    each = [psfit.fit_path(SparseRegressor(3), X, y) for y in Y.T]
    assert_allclose(path.coefs, np.stack([own.coefs for own in each], axis=1), atol=1e-9)
    assert path.estimator(2).shared_support is False
    choosing = {"ks": 4, "l2s": [0, 0.1], "cv": 3}
    model = SparseRegressorCV(shared_support=False, checkpoint=tmp_path / "run.ckpt", **choosing)
    scores = sum(SparseRegressorCV(**choosing).fit(X, y).validation_.scores for y in Y.T)
    assert_allclose(model.fit(X, Y).validation_.scores, scores)
    model = SparseRegressorCV(shared_support=False, criterion="ebic").fit(X, Y)
    assert (model.k_, model.support_.sum()) == (2, 6)
    assert psfit.selection_frequencies(apart(), X, Y, n_subsamples=3).frequencies.sum() == 6
    with pytest.raises(ValueError, match="one at a time"):
        psfit.best_subsets(apart(), X, Y)


def test_ranks_agree_with_one_process():
    def agent(comm):
        own = [slice(0, 30), slice(0), slice(30, None)][comm.rank]
        with pytest.raises(ValueError, match="shared_support must be the same"):
            SparseRegressor(2, shared_support=comm.rank > 0, comm=comm).fit(X[own], Y[own])
        chosen = SparseRegressorCV(ks=2, l2s=0, shared_support=False, comm=comm)
        return apart(comm=comm).fit(X[own], Y[own]), chosen.fit(X[own], Y[own])

    for models in psfit.run_agents(3, agent):
        for model in models:
            assert_same_model(model, apart().fit(X, Y))


def large(n=400, p=200, q=4):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p)) + rng.normal(size=(n, p)).cumsum(axis=1) / 4
    return X, X @ rng.normal(size=(p, q)) + rng.normal(size=(n, q))


@pytest.mark.parametrize("settings", [{}, {"effort": "low"}, {"l2": 0.1, "standardize": False}])
def test_large_fits_are_chosen_by_the_admm_and_refitted_exactly(settings):
    X, Y = large()
    X[:, 7], Y[:, 1], Y[:, 2] = 1, 5, Y[:, 2] * 1e-60
    model = apart(128, **settings).fit(X, Y)
    assert "admm (many outputs)" in model.result_.method
    assert np.count_nonzero(model.coef_, axis=1).tolist() == [128, 0, 128, 128]
    for output in (0, 2, 3):
        kept, y = model.coef_[output] != 0, Y[:, output]
        exact = Ridge(400 * settings.get("l2", 0)).fit(X[:, kept], y)
        assert_allclose(model.coef_[output, kept], exact.coef_, rtol=1e-6)
    each = sum(SparseRegressor(128, **settings).fit(X, y).result_.objective for y in Y.T)
    assert model.result_.objective < 1.005 * each


def test_large_fits_in_batches_on_ranks_from_sums_and_under_a_limit(tmp_path):
    X, Y = large(q=2)
    plain = apart(128, effort="low").fit(X, Y)
    many = apart(128, effort="low").fit(X, np.repeat(Y, [129, 1], axis=1))
    assert_allclose(many.coef_[-2:], plain.coef_, atol=1e-8)
    assert_same_model(from_sums(apart(128, effort="low"), X, Y), plain)
    for _ in range(2):
        assert_same_model(apart(128, effort="low", checkpoint=tmp_path / "c").fit(X, Y), plain)

    def agent(comm):
        return apart(128, effort="low", comm=comm).fit(X[comm.rank :: 2], Y[comm.rank :: 2])

    for model in psfit.run_agents(2, agent):
        assert_same_model(model, plain)
    assert apart(128, time_limit=1e-6).fit(X, Y).result_.status == "time_limit"


@pytest.mark.parametrize(
    ("n", "settings"), [(150, {}), (400, {"include": [3]}), (400, {"bounds": (-1, 1)})]
)
def test_other_large_fits_keep_the_search(n, settings):
    model = apart(128, effort="low", l2=0.1, **settings).fit(*large(n, q=2))
    assert "many outputs" not in model.result_.method
