"""Forming the Gram matrix once, for many fits of the squared loss on the same rows."""

import numpy as np

from psfit.comm.base import Communicator
from psfit.kernels.arrays import Floats
from psfit.problems.factor import LARGEST_FACTOR
from psfit.problems.problem import Problem
from psfit.solvers.driver import Driver

# Each search reads X often enough to pay for the products of about this many columns.
_COLUMNS_PER_FIT = 128


def shared_gram(problem: Problem, comm: Communicator, driver: Driver, n_fits: int) -> Floats | None:
    """A `ProblemSummary.gram` for any one output; None if it would not pay. Collective."""
    size = len(problem.factor)
    pays = size <= min(LARGEST_FACTOR, _COLUMNS_PER_FIT * n_fits) and not problem.many_levels
    if not (problem.quadratic and pays):
        return None

    def own() -> Floats:
        features = problem.features.select(np.arange(size))
        return problem.device.get(features.gram(problem.local.weights)).ravel()

    with driver.phase("gram"):
        return comm.sum_of(own, size * size).reshape(size, size)
