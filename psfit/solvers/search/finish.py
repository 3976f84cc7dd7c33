"""From the best fit of a search to a result."""

from typing import Any

import numpy as np

from psfit.solvers.driver import Driver
from psfit.solvers.result import Result
from psfit.solvers.search.oracle import Fit, Oracle


def finish(oracle: Oracle, driver: Driver, found: Fit, method: str, exhausted: Any) -> Result:
    """Polish a fit and report it. `exhausted` is the solver if it ran out of iterations."""
    problem = oracle.problem
    with driver.phase("refit"):
        fit = oracle.polish(found)
        driver.record(fit.objective)
    coef, intercept = problem.in_user_units(fit.point.columns, fit.point.theta)
    result = driver.result(coef, fit.objective, method, exhausted)
    result.intercept, result.n_samples, result.passes = (
        intercept,
        problem.n_samples,
        problem.passes(),
    )
    # A classifier without a ridge has no optimum if it fits perfectly, or moves when polished.
    growth = np.linalg.norm(fit.point.theta) - np.linalg.norm(found.point.theta)
    if problem.may_separate() and (fit.objective <= 1e-8 * problem.null_objective or growth > 0.05):
        result.warnings.append(
            "The chosen features separate the classes, so the coefficients have no finite "
            "optimum and their size is arbitrary. Set l2 above 0."
        )
    return result
