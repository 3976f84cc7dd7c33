"""Outputs that each keep hundreds of features: one ADMM chooses for many of them at once."""

from dataclasses import dataclass

import numpy as np

from psfit.comm.base import Communicator
from psfit.kernels.arrays import Floats, Indices, Mask
from psfit.kernels.lazy import cached_property
from psfit.problems.factor import Solve, shifted_solver
from psfit.problems.patterns import Pattern
from psfit.problems.problem import Problem
from psfit.solvers.bicadmm.solver import BiCADMM
from psfit.solvers.driver import Driver, Solver
from psfit.solvers.many_targets import ManyTargets
from psfit.solvers.result import Result
from psfit.solvers.search.refine import refine
from psfit.solvers.sums.row_sums import RowSums, with_row_sums

# From this k on, the ADMM's support is a better start than forward selection's, and a cheaper one.
_LEAST_K = 128
# Enough outputs for a product at full speed, and few enough for a time limit to be noticed.
_BATCH = 128
# A ridge for the ADMM alone, which keeps the dense fit small where columns are nearly copies.
_DAMPING = 1e-4


def is_large(solver: Solver, problem: Problem, driver: Driver) -> bool:
    """Whether the ADMM suits these outputs, if their Gram matrix is known."""
    own = problem.by_feature
    plain = not (own.grouped or own.n_forced or own.linear or own.limits) and own.box is None
    # With fewer rows than columns, the dense fit from which it starts says little.
    sized = _LEAST_K <= own.k < len(own) <= problem.n_samples
    return solver == BiCADMM(route="auto") and driver.control.start is None and plain and sized


class Supports:
    """Each output's k features. They are found as they are asked for, a batch at a time."""

    def __init__(self, problem: Problem, gram: Floats) -> None:
        self._problem, self._gram = problem, gram
        self._batch: tuple[int, Mask] | None = None

    def of(self, output: int) -> Indices:
        """Positions in the problem's `by_feature`."""
        first = output - output % _BATCH
        if self._batch is None or self._batch[0] != first:
            self._batch = first, self._masks(first)
        return np.flatnonzero(self._batch[1][output - first])

    @cached_property
    def _solvers(self) -> tuple[Solve, ManyTargets]:
        problem, columns = self._problem, self._problem.by_feature.columns
        hessian = self._gram[np.ix_(columns, columns)]
        hessian.flat[:: len(columns) + 1] += problem.ridge[:: problem.n_outputs][columns]
        dense = shifted_solver(hessian, _DAMPING * hessian.diagonal())
        # Even the longest schedule costs less than the outputs' refits.
        return dense, ManyTargets(hessian, _DAMPING, "high")

    def _masks(self, first: int) -> Mask:
        (dense, admm), own = self._solvers, self._problem.by_feature
        gradients = self._problem.null_gradient.reshape(-1, self._problem.n_outputs)
        W0 = -dense(gradients[own.columns, first : first + _BATCH]).T
        W0 /= np.abs(W0).max(axis=1, keepdims=True).clip(min=np.finfo(float).tiny)  # for float32
        pattern = Pattern("per_output", 1 - own.k / len(own))
        return admm.solve(W0, pattern, Communicator().subgroup()) != 0


@dataclass(frozen=True)
class FromSupports:
    """The solver of one output: swaps from its support."""

    supports: Supports
    output: int

    def solve(self, problem: Problem, comm: Communicator, driver: Driver) -> Result:
        """The same result on every rank. Collective."""
        return with_row_sums(problem, comm, driver, self._on_root)

    def _on_root(self, sums: RowSums) -> Result:
        driver, ids = sums.driver, np.zeros(0, np.intp)
        if not (self.output and driver.expired()):
            with driver.phase("admm"):
                ids = sums.problem.sparsity.ids[self.supports.of(self.output)]
        perturb = driver.control.effort == "high"
        return refine(sums, ids, "admm (many outputs)", swaps=True, perturb=perturb, exhausted=None)
