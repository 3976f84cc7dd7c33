"""Answers that do not use psfit's solvers, and small helpers around its estimators."""

from itertools import combinations

import numpy as np
from scipy.special import expit

from psfit import SparseClassifier, SparseRegressor
from psfit.problems.synthetic import planted


def estimator(loss, k, **settings):
    if loss == "squared":
        return SparseRegressor(k, **settings)
    return SparseClassifier(k, **{"l2": 1e-2, **settings})


def problem(loss, n=120, p=12, k=4, seed=0, **options):
    data = planted(n, p, k, loss=loss, seed=seed, **options)
    return data.X, data.y


def assert_same_model(one, other, tolerance=1e-8):
    np.testing.assert_array_equal(one.support_, other.support_)
    np.testing.assert_allclose(one.coef_, other.coef_, rtol=tolerance, atol=tolerance)
    np.testing.assert_allclose(one.intercept_, other.intercept_, rtol=tolerance, atol=tolerance)


def objective_on(columns, X, y, loss, l2, weights=None, fit_intercept=True, standardize=True):
    """The least objective on these columns, by plain Newton steps."""
    w = np.ones(len(y)) / len(y) if weights is None else weights / weights.sum()
    A = X[:, list(columns)]
    A = A - w @ A if fit_intercept else A
    ridge = l2 * (w @ A**2 if standardize else np.ones(A.shape[1]))
    if fit_intercept:
        A, ridge = np.column_stack([A, np.ones(len(y))]), np.append(ridge, 0)
    theta = np.zeros(A.shape[1])
    for _ in range(1 if loss == "squared" else 12):
        mean = A @ theta if loss == "squared" else expit(A @ theta)
        curvature = w if loss == "squared" else w * mean * (1 - mean)
        gradient = A.T @ (w * (mean - y)) + ridge * theta
        theta -= np.linalg.lstsq((A.T * curvature) @ A + np.diag(ridge), gradient)[0]
    eta = A @ theta
    values = (y - eta) ** 2 / 2 if loss == "squared" else np.logaddexp(0, eta) - y * eta
    return w @ values + ridge @ theta**2 / 2


def enumerated(X, y, k, loss, l2, groups=None, include=(), **options):
    """The least objective over every choice of k groups."""
    return ranked(X, y, k, loss, l2, groups, include, **options)[0][0]


def ranked(X, y, k, loss, l2, groups=None, include=(), **options):
    """The objective and the columns of every choice of k groups, the best first."""
    groups = np.arange(X.shape[1]) if groups is None else np.asarray(groups)
    forced = set(groups[list(include)])
    free = sorted(set(groups) - forced)
    choices = ([*forced, *choice] for choice in combinations(free, k - len(forced)))
    supports = (np.flatnonzero(np.isin(groups, choice)) for choice in choices)
    return sorted((objective_on(own, X, y, loss, l2, **options), tuple(own)) for own in supports)
