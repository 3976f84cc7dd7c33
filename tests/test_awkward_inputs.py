"""Inputs that break tools of this kind, through both losses and every solver."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning

from psfit import SparseClassifier, SparseRegressor
from tests.truth import assert_same_model, estimator, objective_on, problem


@pytest.fixture(params=["auto", "bicadmm", "tracking"])
def solver(request):
    return request.param


@pytest.fixture
def make(loss, solver):
    return partial(estimator, loss, solver=solver)


@pytest.fixture
def data(loss):
    return problem(loss)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("k", [4, 20])
def test_constant_columns_are_never_chosen(make, data, form, k):
    X, y = data
    constants = np.tile([0.0, 0.1, 1e15 / 3], (len(y), 1))
    model = make(k).fit(form(np.hstack([constants, X])), y)
    assert not model.support_[:3].any()
    assert_allclose(model.coef_[..., 3:], make(k).fit(X, y).coef_, atol=1e-8)


def test_a_constant_column_can_be_forced_or_stand_in_for_the_intercept(make, data):
    X, y = np.insert(data[0], 0, 7.0, axis=1), data[1]
    forced = make(4, include=[0]).fit(X, y)
    assert forced.support_[0]
    assert_allclose(forced.coef_[..., 1:], make(3).fit(*data).coef_, atol=1e-8)
    assert make(13, fit_intercept=False).fit(X, y).support_[0]


def test_only_constant_columns(make, data):
    assert not make(2).fit(np.ones((120, 3)), data[1]).support_.any()


@pytest.mark.parametrize("k", [3, 12, 14, 40])
def test_redundant_columns_stay_out_without_a_ridge(make, loss, k):
    X, y = problem(loss, n=400, snr=1)
    model = make(k, l2=0).fit(np.hstack([X, -3 * X]), y)
    assert_array_equal(model.support_, np.append(make(k, l2=0).fit(X, y).support_, [False] * 12))
    collinear = np.column_stack([X, X[:, 0] + X[:, 1], X[:, 2] - X[:, 5]])
    chosen = collinear[:, make(k, l2=0).fit(collinear, y).support_]
    assert np.linalg.matrix_rank(chosen) == chosen.shape[1] == min(k, 12)


def test_with_a_ridge_a_duplicate_is_worth_having(make, data):
    X, y = data
    assert make(2, l2=1.0).fit(X[:, [0, 0]], y).support_.all()


def test_a_group_of_all_the_levels_of_a_factor(make, loss):
    X, y = problem(loss, n=300, snr=1)
    levels = np.digitize(X[:, 0], [-0.5, 0.5])
    X = np.column_stack([np.eye(3)[levels], X[:, 1:]])
    model = make(12, l2=0, feature_groups=[0, 0, 0, *range(1, 12)]).fit(X, y)
    assert model.support_[:3].sum() == 2
    assert model.result_.objective == pytest.approx(objective_on(range(14), X, y, loss, 0))


@pytest.mark.parametrize("k", [9, 20, 100])
def test_more_features_than_rows(solver, k):
    X, y = problem("squared", n=10, p=40)
    model = SparseRegressor(k, solver=solver).fit(X, y)
    assert model.support_.sum() <= 9
    assert_allclose(model.predict(X), y, atol=1e-5)
    assert SparseRegressor(k, l2=0.1, solver=solver).fit(X, y).support_.sum() == min(k, 40)


def test_an_exact_fit_takes_no_more_features_than_it_needs(solver):
    X, _ = problem("squared", p=30, correlation=0.9)
    model = SparseRegressor(10, solver=solver).fit(X, X[:, [3, 5, 9]] @ [1, -2, 3])
    assert model.get_support(indices=True).tolist() == [3, 5, 9]


def test_extreme_sizes(make, data, loss):
    X, y = data
    nothing = make(0).fit(X, y)
    assert not nothing.support_.any()
    mean = y.mean() if loss == "squared" else np.log(y.mean() / (1 - y.mean()))
    assert_allclose(nothing.intercept_, mean)
    assert nothing.predict(X).shape == y.shape
    assert make(99).fit(X, y).support_.all()
    assert make(3).fit(X[:, :1], y).coef_.shape == ((1,) if loss == "squared" else (1, 1))


@pytest.mark.parametrize("value", [0, 0.1, 1e9 / 7])
def test_a_constant_target(solver, value):
    model = SparseRegressor(3, solver=solver).fit(problem("squared")[0], np.full(120, value))
    assert not model.support_.any()
    assert model.intercept_ == pytest.approx(value)


def test_a_single_row(solver):
    assert SparseRegressor(3, solver=solver).fit([[1.0, 2.0]], [5.0]).predict([[0, 0]]) == [5]


@pytest.mark.parametrize("form", [np.asarray, sparse.csc_array])
def test_units_and_offsets_do_not_change_the_answer(make, data, form):
    X, y = data
    units = 10.0 ** np.linspace(-100, 100, 12)
    offsets = np.where(np.arange(12) % 2, 1e9, -1e4)
    plain, odd = make(4).fit(X, y), make(4).fit(form((X + offsets) * units), y)
    assert_array_equal(odd.support_, plain.support_)
    assert_allclose(odd.coef_ * units, plain.coef_, atol=1e-5)


@pytest.mark.parametrize("shift", [1e3, 1e10])
def test_shifting_the_target_moves_only_the_intercept(solver, shift):
    X, y = problem("squared")
    plain, moved = (SparseRegressor(4, l2=10, solver=solver).fit(X, y + by) for by in (0, shift))
    assert_allclose(moved.coef_, plain.coef_, atol=1e-15 * shift + 1e-12)
    assert moved.intercept_ - plain.intercept_ == pytest.approx(shift)


@pytest.mark.parametrize("scale", [1e-80, 1e80])
def test_the_scale_of_the_target_is_irrelevant(solver, scale):
    X, y = problem("squared")
    plain, scaled = (SparseRegressor(4, solver=solver).fit(X, y * by) for by in (1, scale))
    assert_allclose(scaled.coef_ / scale, plain.coef_, atol=1e-10)


@pytest.mark.parametrize("standardize", [True, False])
def test_huge_entries_do_not_overflow_a_classifier(solver, standardize):
    X, y = problem("logistic", snr=1)
    X[:3] *= 1e8
    model = SparseClassifier(4, solver=solver, standardize=standardize).fit(X, y)
    assert model.result_.objective < np.log(2)
    assert np.isfinite(model.predict_log_proba(X * 1e6)).all()
    assert_allclose(model.predict_proba(X * 1e6).sum(axis=1), 1)


@pytest.mark.parametrize("k", [1, 3, 12])
@pytest.mark.parametrize("completely", [True, False])
def test_separable_classes_warn_only_without_a_ridge(solver, k, completely):
    X, y = problem("logistic", snr=0.1)
    X[:, 5] = y + 0.1 * X[:, 5] if completely else y * (np.arange(120) % 2)
    with pytest.warns(ConvergenceWarning, match="Set l2 above 0"):
        model = SparseClassifier(k, l2=0, solver=solver).fit(X, y)
    assert np.isfinite(model.coef_).all()
    assert model.support_[5]
    assert SparseClassifier(k, solver=solver).fit(X, y).support_[5]


@pytest.mark.parametrize("labels", [("no", "yes"), (False, True), (10, 50), (-1.0, 1.0)])
def test_any_two_labels(solver, labels):
    X, y = problem("logistic")
    plain = SparseClassifier(4, solver=solver).fit(X, y)
    model = SparseClassifier(4, solver=solver).fit(X, np.array(labels)[y.astype(int)])
    assert_same_model(model, plain)
    assert_array_equal(
        model.predict(X), np.array(labels)[plain.predict(X).astype(int)], strict=True
    )


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_weights_act_as_repeated_or_dropped_rows(make, data, form):
    X, y = data
    counts = np.random.default_rng(0).integers(0, 4, len(y))
    X = np.column_stack([X, np.where(counts, 1e9, 0), X[:, 0] + np.where(counts, 1e7, 0)])[:, 1:]
    repeated = make(13).fit(X.repeat(counts, axis=0), y.repeat(counts))
    assert_same_model(make(13).fit(form(X), y, counts), repeated, 1e-7)
    assert not repeated.support_[11]


def read_only(X):
    X = X.copy()
    X.flags.writeable = False
    return X


def with_duplicate_entries(X):
    halves = sparse.csr_array(np.hstack([X, X]) / 2)
    return sparse.csr_array((halves.data, halves.indices % X.shape[1], halves.indptr), X.shape)


FORMS = [
    np.asfortranarray,
    read_only,
    lambda X: np.repeat(X[::-1], 2, axis=1)[::-1, ::2],
    lambda X: X.astype(">f8"),
    np.ndarray.tolist,
    pd.DataFrame,
    sparse.csr_matrix,
    sparse.csc_array,
    sparse.coo_array,
    with_duplicate_entries,
]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_matrix_gives_one_answer_and_is_left_alone(make, data, form):
    X, y = data
    X = np.where(np.abs(X) > 0.4, X, 0) + 5 * (np.arange(12) == 2)
    given, weights = form(X), read_only(np.linspace(1, 2, len(y)))
    assert_same_model(make(4).fit(given, read_only(y), weights), make(4).fit(X, y, weights))
    assert_array_equal(given.toarray() if sparse.issparse(given) else given, X)


def test_float32_is_fitted_as_exactly_as_float64(make, data):
    X = (data[0] + 1e4).astype(np.float32)
    assert_same_model(make(4).fit(X, data[1]), make(4).fit(X.astype(float), data[1]))


def test_groups_need_not_be_adjacent(make, data):
    X, y = data
    groups, order = np.repeat(list("abcdef"), 2), np.random.default_rng(0).permutation(12)
    adjacent = make(2, feature_groups=groups).fit(X, y)
    scattered = make(2, feature_groups=groups[order]).fit(X[:, order], y)
    assert_allclose(scattered.coef_, adjacent.coef_[..., order], atol=1e-8)


@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, sparse.csr_array, np.float32])
@pytest.mark.parametrize("row", [0, 7])
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_a_bad_entry_is_located(loss, data, form, row, value, word):
    X, y = data
    X[row, 3] = value
    with pytest.raises(ValueError, match=f"X contains {word} at row {row}, column 3"):
        estimator(loss, 4).fit(form(X), y)


def changed(values, row, value):
    values = np.array(values)
    values[row] = value
    return values


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda X, y: (X, changed(y, 5, np.nan)), "y contains NaN at row 5"),
        (lambda X, y: (X, y, changed(y * 0 + 1, 6, -1)), "sample_weight is negative at row 6"),
        (
            lambda X, y: (X, y, changed(y * 0, 6, np.inf)),
            "sample_weight contains infinity at row 6",
        ),
        (lambda X, y: (X, y, y * 0), "sample_weight .* all zero"),
        (lambda X, y: (X, y, [1, 2]), "sample_weight has shape"),
        (lambda X, y: (X, y[1:]), "inconsistent numbers of samples"),
        (lambda X, y: (X[:0], y[:0]), "0 samples"),
        (lambda X, y: (X * 1e200, y), "column 0 of X is too large"),
        (
            lambda X, y: (pd.DataFrame(changed(X, (2, 1), np.nan)).add_prefix("c"), y),
            "row 2, column 'c1'",
        ),
    ],
)
def test_bad_data_is_refused_by_name(loss, data, arguments, message):
    with pytest.raises(ValueError, match=message):
        estimator(loss, 4).fit(*arguments(*data))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a"] * 6, "only one class, 'a'"),
        (["a", "b", None] * 2, "missing label .* row 2"),
        (np.array(["a", 1] * 3, dtype=object), "different types"),
    ],
)
def test_bad_labels(labels, message):
    with pytest.raises(ValueError, match=message):
        SparseClassifier().fit(np.eye(6), labels)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("k", value) for value in (-1, 2.5, None, True)],
        *[("l2", value) for value in (-1, np.nan, np.inf, "1")],
        *[(name, "other") for name in ("loss", "solver", "effort", "comm", "standardize")],
        *[(name, -1) for name in ("time_limit", "n_threads", "random_state")],
        *[("include", value) for value in ([12], ["name"], range(5), [True])],
        *[("feature_groups", value) for value in ([0, 1], [np.nan] * 12, dict.fromkeys(range(12)))],
    ],
)
def test_bad_settings_are_refused_by_name(loss, data, name, value):
    with pytest.raises(ValueError, match=name):
        estimator(loss, 4).set_params(**{name: value}).fit(*data)
