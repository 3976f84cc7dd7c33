"""A fit of given columns on some of the rows, and its standard errors."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from psfit.estimators.training import Training
from psfit.kernels.arrays import Floats, Indices
from psfit.problems.curvature import OutputCurvature, RowCurvature
from psfit.problems.factor import Cholesky
from psfit.problems.losses import Cox
from psfit.problems.problem import Problem
from psfit.solvers.search.fits import polish, refit
from psfit.solvers.sums.local import LocalSums, Point
from psfit.solvers.sums.row_sums import Fit, RowSums, with_row_sums

T = TypeVar("T")

# Residuals below this share of the loss without features are rounding, and not noise.
_PERFECT = 1e-20
# A fit has converged if Newton's next step is shorter than this, in standard errors.
_SETTLED = 0.05
# A coefficient is not identified if the Hessian's null space has more than this of it.
_UNSEEN = 1e-5


class Wald(NamedTuple):
    """Estimates and standard errors in the user's units, as (columns, outputs).

    The error of a coefficient that these rows do not identify is infinite.
    """

    estimates: Floats
    errors: Floats
    #: Each column's standard deviation.
    spreads: Floats
    df: float


def require_testable(ready: Training) -> None:
    """Raise a ValueError unless the model has standard errors. Collective."""
    loss = ready.spec.loss
    with ready.comm.agreed():
        if ready.fold_groups is not None:
            raise ValueError("inference needs independent rows, so it takes no groups of them")
        if ready.spec.interactions:
            raise ValueError(
                "inference does not take interactions, since a column's coefficient changes its "
                "meaning with the pairs beside it. Add the products of interest to X as columns"
            )
        if loss.classifies and not loss.may_diverge:  # as every likelihood of classes may
            raise ValueError(
                f"inference needs a model of the classes' probabilities, which the {loss.name} "
                "loss is not. Use the logistic loss"
            )
        if loss.smoothing or not (loss.separable or isinstance(loss, Cox)):
            raise ValueError(
                f"inference takes standard errors from the curvature of a smooth loss, which the "
                f"{loss.name} loss is not"
            )


def with_fit_of(
    ready: Training, columns: Indices, rows: Floats, l2: float, task: Callable[[RowSums, Fit], T]
) -> T:
    """Fit these columns on these rows, without bounds, and run `task` on rank 0. Collective."""
    free = replace(ready.spec, groups=None, bounds=None, linear=None, limits=None)
    spec = replace(free, forced=columns.tolist(), standardize=True)
    problem = ready.like(spec=spec).problem(len(columns), l2, rows)
    local = LocalSums(problem.local)
    routines = {each.__name__: partial(each, local) for each in (_noise, _score_products)}

    def fitted(sums: RowSums) -> T:
        ids = problem.sparsity.ids[: problem.sparsity.n_forced]
        return task(sums, polish(sums, refit(sums, ids, sums.null)) if len(ids) else sums.null)

    with ready.driver.phase("inference"):
        return with_row_sums(
            problem, ready.comm, ready.driver, fitted, local=local, routines=routines
        )


def wald(sums: RowSums, fit: Fit, columns: Indices, n_rows: int) -> Wald:
    """For the `columns` of an unpenalised fit on `n_rows` rows.

    A variance is the larger of the model's own, ``scale * inv(H)``, and the sandwich
    ``inv(H) J inv(H)``. The first is exact for least squares with normal noise. The second also
    holds if the noise differs between rows, or they have weights, but needs more of them.
    """
    problem, point = sums.problem, fit.point
    assert isinstance(problem, Problem)
    q, lead, size = problem.n_outputs, len(problem.null_theta), len(point.theta)
    factor, errors = problem.factor[columns], np.full((len(problem.factor), q), np.inf)
    spreads = 1 / np.where(factor > 0, factor, np.inf)
    df = n_rows - len(point.columns) // q - 1
    if df < 1 or not len(point.columns):
        return Wald(np.zeros((len(columns), q)), errors[columns], spreads, 1.0)

    terms = sums.coordinator.sum("derivatives", point, True)
    gradient, hessian = terms[1 : 1 + size], terms[1 + size :].reshape(size, size)
    products = sums.coordinator.sum("_score_products", point).reshape(size, size)
    scales = noise_scales(sums, point)
    contrasts = np.eye(size)[:, lead:]
    if problem.softmax:  # a feature's coefficients are reported with a mean of zero
        contrasts[lead:] -= np.kron(np.eye(len(point.columns) // q), np.full((q, q), 1 / q))
    if np.isfinite(terms).all():
        solved = Cholesky(hessian)(contrasts)
        own = (contrasts * solved).sum(axis=0) * scales[point.columns % q]
        robust = (solved * (products @ solved)).sum(axis=0)
        error = np.sqrt(np.maximum(np.maximum(own, robust), 0) * n_rows / df)
        identified = np.abs(hessian @ solved - contrasts).max(axis=0) < _UNSEEN
        known = identified & (np.abs(gradient @ solved) < _SETTLED * error)
        errors.flat[point.columns[known]] = (error * problem.factor[point.columns // q])[known]
    coef = problem.in_user_units(point.columns, point.theta)[0]
    return Wald(coef[columns], errors[columns], spreads, float(df))


def noise_scales(sums: RowSums, point: Point) -> Floats:
    """For each output, the variance of the gradient as a multiple of the Hessian.

    It is the dispersion over the number of rows. Classes and events have a known dispersion, which
    is the least that is taken: a fit that nearly separates them would show none.
    """
    problem = sums.problem
    assert isinstance(problem, Problem)
    loss, noise = problem.local.loss, sums.coordinator.sum("_noise", point)
    squares, expected, curvature = noise.reshape(3, -1)
    if problem.softmax:
        squares, expected, curvature = noise.reshape(3, -1).sum(axis=1, keepdims=True)
    if loss.classifies or not loss.separable:
        squares = np.maximum(squares, expected)
    least = _PERFECT * abs(problem.null_objective) * loss.quadratic
    return np.maximum(squares / np.maximum(curvature, 1e-300), least) + np.zeros(problem.n_outputs)


def _terms(local: LocalSums, point: Point) -> tuple[Any, Floats, Any]:
    objective = local.restricted(point.columns)
    return objective, *objective.row_terms(objective.device.put(point.theta))[1:]


def _noise(local: LocalSums, point: Point) -> Floats:
    """By output: sums of the squared slopes, of their mean under a likelihood, and of curvature."""
    objective, slopes, curvature = _terms(local, point)
    xp = objective.device.xp
    bends = xp.stack([own.shared().weights for own in curvature.by_output()])
    squares = (objective.by_row(slopes) ** 2).reshape(bends.shape)
    return xp.concatenate([squares.sum(axis=1), bends @ objective.weights, bends.sum(axis=1)])


def _score_products(local: LocalSums, point: Point) -> Floats:
    """J: the sum over rows of the outer product of each row's part in the gradient."""
    objective, slopes, curvature = _terms(local, point)
    if not objective.loss.separable:
        return _score_residuals(objective, curvature)
    if objective.n_parameters:
        # What acts on the parameters alone has no slope by row, so its expectation stands in.
        weights, rows = objective.weights, RowCurvature(objective.by_row(slopes) ** 2)
        rest = curvature.rest * (weights @ weights) / (weights.sum() + 1e-300)
        return objective.hessian(replace(curvature, rows=rows, rest=rest))
    if slopes.ndim == 1:
        return objective.hessian(RowCurvature(slopes * slopes))
    # With a root, an OutputCurvature has the products of two outputs' slopes, but negated.
    apart, coupled = (OutputCurvature(slopes * slopes, root) for root in (None, slopes))
    return 2 * objective.hessian(apart) - objective.hessian(coupled)


def _score_residuals(objective: Any, curvature: Any) -> Floats:
    """J for Cox's model, in which a row also acts through the risk sets (Lin and Wei, 1989)."""
    device, sets, hazards = objective.device, curvature.sets, curvature.hazards[:, None]
    Z = device.get(objective.design.times(device.xp.eye(objective.size)))
    totals = sets.totals(np.hstack([hazards, hazards * Z]))[0]
    means = np.vstack([totals[:, 1:] / totals[:, :1], np.zeros(objective.size)])
    residuals = sets.died[:, None] * (Z - means[sets.death]) - curvature.times(Z.T).T
    return residuals.T @ residuals
