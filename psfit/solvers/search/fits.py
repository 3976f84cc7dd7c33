"""Refits of a given support, for any solver, and the result that is made of one."""

from dataclasses import replace
from typing import Any

import numpy as np

from psfit.kernels.arrays import TIE, Indices
from psfit.problems.factor import LARGEST_FACTOR, Cholesky
from psfit.solvers.result import Result, Status
from psfit.solvers.search.constants import LEVELS_ACCURACY
from psfit.solvers.search.refit import SHARP
from psfit.solvers.search.state import REFIT
from psfit.solvers.search.working_set import WorkingSet
from psfit.solvers.sums.elimination import Elimination, has_many_levels
from psfit.solvers.sums.local import Point
from psfit.solvers.sums.row_sums import Fit, RowSums

# A decrement below this share of the objective leaves the coefficients right to rounding.
_POLISHED = 1e-22


def refit(sums: RowSums, ids: Indices, start: Fit, *, cutoff: float = np.inf) -> Fit:
    """The best model on these groups, from the model `start`.

    A fit that cannot get below `cutoff` is abandoned, with an objective still above it.
    """
    working = WorkingSet(sums, ids)
    working.put(0, ids, start.point)
    return _refitted(working, 0, TIE, cutoff)


def polish(sums: RowSums, fit: Fit) -> Fit:
    """The same model to rounding level, its objective computed from the rows themselves."""
    working = WorkingSet(sums, fit.ids)
    # Going on from a fit that has run away would only overflow.
    working.put(0, fit.ids, fit.point if fit.converged else sums.null.point)
    return polished(working, 0)


def polished(working: WorkingSet, row: int) -> Fit:
    """`polish` for a fit of a working set."""
    sums, state = working.sums, working.state
    fit = _refitted(working, row, _POLISHED, np.inf)
    if state.dependent and fit.converged and not (state.bounded or state.stop):
        # A redundant column keeps the coefficient that it began with.
        working.put(row, fit.ids, sums.null.point)
        lean = _refitted(working, row, _POLISHED, np.inf)
        fit = fit if sums.better(fit.objective, lean.objective) else lean
    if fit.sharp is None or fit.objective == np.inf:
        return fit
    point = Point(fit.point.columns, fit.sharp, 0.0)
    ridge = sums.problem.ridge_in_theta(point.columns)
    value = sums.coordinator.sum("newton_terms", point, 0)[0] + ridge @ fit.sharp**2 / 2
    return Fit(fit.ids, point, float(value), fit.converged)


def _refitted(working: WorkingSet, row: int, accuracy: float, cutoff: float) -> Fit:
    state, point = working.state, working.state.request.point
    accuracy = max(accuracy, LEVELS_ACCURACY * state.eliminates)
    working.sums.work.spent += working.run(task=REFIT, target=row, accuracy=accuracy, cutoff=cutoff)
    fit, sharp = working.fit(row), None
    if state.smoothing:
        places, theta = point.places[: point.size], state.vectors[SHARP, : state.q * point.size]
        used = state.chosen[row, state.group_of[places]] > 0
        sharp = working.point(places[used], theta.reshape(state.q, -1)[:, used]).theta
    unseen = not (state.request.n_hessians or state.ridge[state.lead :].all())
    unseen |= working.sparsity.min_size is not None or not working.sums.problem.convex
    return Fit(
        fit.ids, fit.point, fit.objective, fit.converged, sharp, bool(state.doubtful or unseen)
    )


def finish(
    sums: RowSums, fit: Fit, method: str, exhausted: Any, *, bound: float = -np.inf
) -> Result:
    """Polish a fit and `report` it."""
    with sums.driver.phase("refit"):
        fit = polish(sums, fit)
    return report(sums, fit, method, exhausted, bound=bound)


def report(
    sums: RowSums, fit: Fit, method: str, exhausted: Any, *, bound: float = -np.inf
) -> Result:
    """The result for a polished fit, with its lower `bound` if that says anything.

    `exhausted` is the solver if it ran out of iterations.
    """
    problem, driver = sums.problem, sums.driver
    if fit.objective == np.inf and problem.sparsity.linear:
        return _without_model(sums, method, proven=bound == np.inf)
    if abs(fit.objective) <= problem.resolution:
        fit = replace(fit, objective=0.0)
    with driver.phase("refit"):
        driver.record(fit.objective)
    coef, intercept = problem.in_user_units(fit.point.columns, fit.point.theta)
    result = driver.result(coef, fit.objective, method, exhausted)
    result.intercept, result.parameters = intercept, problem.parameters_of(fit.point.theta)
    result.n_samples = problem.n_samples
    result.passes = problem.passes()
    perfect = fit.objective <= 1e-8 * problem.null_objective
    cause = problem.divergence()
    diverges = cause and not driver.timed_out and (perfect or _has_gone_flat(sums, fit))
    if not (fit.converged or driver.timed_out or diverges):
        result.status = Status.MAX_ITER
        result.warnings.append(
            "The refit found no minimum. Look for columns that are nearly copies of each other. An "
            "objective of your own must be convex, smooth and bounded below, and its gradient and "
            "curvature must match it."
        )
    result.bound_by(bound, sums.tolerance(0.0), problem.least_objective)
    if (result.gap or 0) >= 1:
        result.lower_bound = None
    if result.status == Status.OPTIMAL:  # however the search ended, it has missed nothing
        result.warnings.clear()
    result.warnings += problem.cautions(fit.point.columns)
    if diverges:
        remedy = "Give them a ridge too" if problem.ridge.any() else "Set l2 above 0"
        result.warnings.append(
            f"The chosen features {cause}, at least in part, so some coefficients "
            f"have no finite optimum and their size is arbitrary. {remedy}."
        )
    return result


def _without_model(sums: RowSums, method: str, *, proven: bool) -> Result:
    """For constraints that no fit has met. If none can, the lower bound is infinite."""
    problem, driver = sums.problem, sums.driver
    # Among a path's models, it is the one without features.
    coef = np.full((len(problem.ridge), 1), 0.0 if problem.n_samples else np.nan)
    result = driver.result(coef, np.inf, method, None)
    result.n_samples, result.lower_bound = problem.n_samples, np.inf if proven else None
    if proven or result.status == Status.CONVERGED:
        result.status = Status.INFEASIBLE
    result.warnings.append(
        "Infeasible: no choice of at most k nonzero entries meets the constraints."
        if proven
        else "The constraints may be infeasible: no choice of at most k nonzero entries was found "
        "that meets them. solver='exact', without a limit, settles whether there is one."
    )
    return result


def _has_gone_flat(sums: RowSums, fit: Fit) -> bool:
    """Whether an output has lost nearly all of the null model's curvature in some direction."""
    problem, columns, q = sums.problem, fit.point.columns, sums.problem.n_outputs
    size = len(columns) // q + problem.lead
    null = replace(fit.point, theta=np.append(problem.null_theta, np.zeros(len(columns))))
    if has_many_levels(sums, features := columns[::q] // q):
        hessian = Elimination(sums, features)
        hessian.renew(fit.point, whole=False)
        flattened = hessian.diagonal
        hessian.renew(null, whole=False)
        return bool((flattened < 1e-7 * hessian.diagonal).any())
    if not 0 < len(columns) * size < LARGEST_FACTOR**2:
        return False
    at_null, at_fit = (
        sums.coordinator.sum("newton_terms", point, q)[1 + q * size :].reshape(q, size, size)
        for point in (null, fit.point)
    )
    own = slice(0 if problem.convex else problem.n_parameters, None)  # a dispersion may vanish
    for before, after in zip(at_null[:, own, own], at_fit[:, own, own], strict=True):
        factor = Cholesky(before)
        root = factor.inverse_root()
        if (
            np.linalg.eigvalsh(root @ after[np.ix_(factor.kept, factor.kept)] @ root.T).min(
                initial=1
            )
            < 1e-8
        ):
            return True
    return False
