"""The convex problems on one support, and the cuts that they give."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from psfit.comm.base import Communicator
from psfit.kernels.arrays import Floats, Indices
from psfit.problems.consensus import ConsensusProblem
from psfit.problems.problem import Problem
from psfit.problems.sparsity import Sparsity
from psfit.solvers.bounds.dual import Minorant, is_confined
from psfit.solvers.bounds.nodes import Coefficients, Node
from psfit.solvers.bounds.objective import Aim
from psfit.solvers.bounds.perspective import relaxed
from psfit.solvers.bounds.proof import objective_for
from psfit.solvers.driver import Driver
from psfit.solvers.result import Result
from psfit.solvers.search.fits import finish, refit
from psfit.solvers.sums.row_sums import RowSums

#: ``normal'x <= offset`` holds wherever the agents' constraints do.
Halfspace = tuple[Floats, float]


@dataclass(frozen=True, eq=False)
class Cut:
    """A minorant of one term of the objective, and the point at which it touches."""

    minorant: Minorant
    point: Floats

    @classmethod
    def at(cls, point: Floats, value: float, slope: Floats, modulus: Any) -> "Cut":
        """``value + slope'(x - point) + sum(modulus (x - point)^2) / 2``."""
        constant = value - point @ (slope - modulus * point / 2)
        curvature = np.full(len(point), modulus, np.float64)
        return cls(Minorant(float(constant), slope - modulus * point, curvature), point)

    def linearised(self) -> Minorant:
        """Its tangent at the point."""
        own, shrinkage = self.minorant, self.minorant.curvature * self.point
        return Minorant(
            own.constant - float(shrinkage @ self.point) / 2, own.linear + shrinkage, 0 * shrinkage
        )


@dataclass(frozen=True, eq=False)
class Visit:
    """A subproblem's outcome. Vectors follow the columns of the sparsity set."""

    groups: Indices
    #: Infinite if no feasible point was found; x is then the nearest to one.
    objective: float
    x: Floats
    #: No point on these groups has a lower objective.
    lower: float
    #: One for each term of the objective, or none.
    cuts: list[Cut] = field(default_factory=list)


class Subproblems(Protocol):
    """Rank 0's way to solve them."""

    sparsity: Sparsity
    #: A value that the objective cannot go below, and the size of its rounding errors.
    least: float
    rounding: float
    #: An entry of x below this share of the largest may really be zero.
    noise: float

    def visit(self, groups: Indices) -> Visit:
        """The best point on these ascending groups."""

    def relaxation(self, best: float) -> Minorant | None:
        """The whole objective's minorant at the perspective relaxation, if there is one."""

    def separate(self, x: Floats) -> list[Halfspace]:
        """What cuts x off from the constraints that it breaks."""

    def result(self, best: Visit, method: str) -> Result:
        """The report of a feasible visit."""


class _ByNewton:
    """Subproblems without constraints, solved by Newton's method on the ranks' sums."""

    noise = 0.0

    def __init__(self, sums: RowSums, driver: Driver) -> None:
        self._sums, self._driver, problem = sums, driver, sums.problem
        self.sparsity, self.least = problem.sparsity, problem.least_objective
        self.rounding = sums.tolerance(0.0)

    def relaxation(self, best: float) -> Minorant | None:
        return None

    def separate(self, x: Floats) -> list[Halfspace]:
        return []

    def result(self, best: Visit, method: str) -> Result:
        fit = refit(self._sums, self.sparsity.ids[best.groups], self._sums.null)
        return finish(self._sums, fit, method, None)


class DataSubproblems(_ByNewton):
    """A loss on sharded rows. It is one term, so the master does not grow with the ranks."""

    def __init__(self, problem: Problem, sums: RowSums, driver: Driver) -> None:
        super().__init__(sums, driver)
        self._objective = objective_for(problem, sums)
        self._start = Coefficients.of(np.zeros(0))

    def visit(self, groups: Indices) -> Visit:
        objective = self._objective
        fit = objective.fit(groups, self._start, np.inf)
        x, self._start = fit.coef.dense(len(self.sparsity.columns)), fit.coef
        cut = Cut(objective.tangent(x, fit.coef.places), x)
        if self._sums.problem.smoothing:  # at a kink, the slopes of the fit itself say little
            cut = self._relaxed(Node(groups, groups[:0], 0, self.least, fit.coef), fit.objective)
        cuts = [cut] if np.isfinite(cut.minorant.constant) else []
        return Visit(groups, fit.objective, x, fit.lower, cuts)

    def relaxation(self, best: float) -> Minorant | None:
        if not is_confined(self._objective.curvature, self.sparsity):
            return None
        return self._relaxed(Node.root(self.sparsity, self.least, self._start), best).minorant

    def _relaxed(self, node: Node, best: float) -> Cut:
        aim = Aim(best, best, lambda work: not self._driver.expired())
        found = relaxed(self._objective, node, aim)
        return Cut(found.minorant, found.x)


class SmoothSubproblems(_ByNewton):
    """The agents' own smooth objectives, each a term."""

    @staticmethod
    def routines(problem: ConsensusProblem, comm: Communicator) -> dict[str, Callable[..., Any]]:
        """What every agent serves, besides a `DifferenceSums`'s requests."""

        def cuts(x: Floats, columns: Indices) -> list[Cut]:
            with comm.agreed():
                value, slope = problem.evaluate(x)
            return comm.collect(Cut.at(x[columns], value, slope[columns], problem.strong_convexity))

        return {"cuts": cuts}

    def visit(self, groups: Indices) -> Visit:
        sums, columns = self._sums, self.sparsity.columns
        fit, x = refit(sums, self.sparsity.ids[groups], sums.null), np.zeros(len(columns))
        x[fit.point.columns] = fit.point.theta
        if not fit.converged:
            return Visit(groups, fit.objective, x[columns], -np.inf)
        cuts = sums.coordinator.together("cuts", x, columns)
        stuck = self._is_stuck(cuts, self.sparsity.entries(groups))
        return Visit(groups, fit.objective, x[columns], -np.inf if stuck else fit.lower, cuts)

    def _is_stuck(self, cuts: list[Cut], places: Indices) -> bool:
        """Whether a free variable kept its slope, being too flat for Newton's method to move."""
        slope, box = sum(cut.linearised().linear[places] for cut in cuts), self.sparsity.box
        first = self._sums.problem.null_gradient[self.sparsity.columns[places]]
        free = True if box is None else np.isinf(box[:, places]).all(axis=0)
        return bool((free & (np.abs(slope - first) < 1e-3 * np.abs(first))).any())
