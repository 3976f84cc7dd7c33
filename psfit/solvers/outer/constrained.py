"""Subproblems of the agents' CVXPY models, solved by hybrid ADMM.

A proximal step returns a point together with a subgradient there, of the agent's objective with its
constraints and with its private variables minimised out. So each cut is valid however far the
agents still are from agreeing.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from psfit.comm.base import Communicator
from psfit.comm.coordinator import Coordinator
from psfit.kernels.arrays import Floats, Indices
from psfit.problems.consensus import ConsensusProblem
from psfit.problems.sparsity import Sparsity
from psfit.solvers.bounds.dual import Minorant
from psfit.solvers.driver import Control, Driver
from psfit.solvers.hybrid.solver import HybridADMM, iterate
from psfit.solvers.hybrid.variants import Decision
from psfit.solvers.outer.subproblems import Cut, Halfspace, Visit
from psfit.solvers.result import Result, Status

_ADMM = HybridADMM(tol=1e-7, max_iter=1500)
# The objective at which it ends is within this share of the true one.
_ACCURACY = 2e-6
# A point counts as outside a set from this relative distance on, where the normal is accurate.
_OUTSIDE = 1e-3


class _OnSupport(Decision):
    """Consensus in which the fusion centre holds some entries at zero."""

    def __init__(self, problem: ConsensusProblem) -> None:
        super().__init__(problem, problem.model.size)
        self.allowed = np.ones(self.size)
        #: The last proximal point, the objective there, and a subgradient.
        self.touch: tuple[Floats, float, Floats]
        self._penalty = 0.0

    def first_penalty(self, comm: Communicator) -> float:
        self._penalty = self._penalty or super().first_penalty(comm)
        return self._penalty

    def step(self, linear: Floats, weight: float) -> Floats:
        x = super().step(linear, weight)
        self.touch = x, self._problem.model.value(), linear - weight * x
        return x

    def project(self, y: Floats) -> Floats:
        return y * self.allowed


class ConstrainedAgent:
    """What every agent serves."""

    def __init__(self, problem: ConsensusProblem, sparsity: Sparsity, comm: Communicator) -> None:
        self._problem, self._sparsity, self._comm = problem, sparsity, comm
        self._form = _OnSupport(problem)
        self._state: dict[str, Floats] | None = None

    def routines(self) -> dict[str, Callable[..., Any]]:
        """The requests that a coordinator can make, by name."""
        return {"visit": self._visit, "separate": self._separate, "box": self._box}

    def _visit(self, groups: Indices, seconds: float) -> Visit:
        form, columns, comm = self._form, self._sparsity.columns, self._comm
        form.allowed = np.zeros(form.size)
        form.allowed[columns[self._sparsity.entries(groups)]] = 1.0
        driver = Driver(Control(time_limit=max(seconds, 1e-3), state=self._state))
        found = iterate(_ADMM, form, comm, driver)
        x, value, slope = form.touch
        cuts = comm.collect(
            Cut.at(x[columns], value, slope[columns], self._problem.strong_convexity)
        )
        if found.status != Status.CONVERGED:
            mean = np.mean([cut.point for cut in cuts], axis=0)
            return Visit(groups, np.inf, mean, np.inf if found.status == "infeasible" else -np.inf)
        self._state, objective = found.state, found.objective
        return Visit(
            groups, objective, found.x[columns], objective - _ACCURACY * abs(objective), cuts
        )

    def _separate(self, point: Floats) -> list[Halfspace]:
        columns, x = self._sparsity.columns, np.zeros(len(point))
        x[columns] = point
        with self._comm.agreed():
            nearest = self._problem.model.nearest(x)[columns]
        distance, size = (float(np.linalg.norm(v)) for v in (point - nearest, nearest))
        own = []
        if distance > _OUTSIDE * size + 1e-6:
            normal = (point - nearest) / distance
            own = [(normal, float(normal @ nearest) + 1e-5 * (size + distance))]
        return [halfspace for part in self._comm.collect(own) for halfspace in part]

    def _box(self) -> Floats:
        with self._comm.agreed():
            own = self._problem.model.extent()[:, self._sparsity.columns]
        boxes = np.array(self._comm.collect(own))
        return np.array([boxes[:, 0].max(axis=0).clip(max=0), boxes[:, 1].min(axis=0).clip(min=0)])


class ConstrainedSubproblems:
    """See `Subproblems`. The sparsity set gains the bounds that the constraints imply."""

    least, rounding = -np.inf, 1e-9

    def __init__(self, sparsity: Sparsity, coordinator: Coordinator, driver: Driver) -> None:
        self._coordinator, self._driver = coordinator, driver
        self.sparsity = sparsity.within(coordinator.together("box"))

    def visit(self, groups: Indices) -> Visit:
        visit: Visit = self._coordinator.together("visit", groups, self._driver.seconds_left())
        return visit

    def relaxation(self, best: float) -> Minorant | None:
        return None

    def separate(self, x: Floats) -> list[Halfspace]:
        halfspaces: list[Halfspace] = self._coordinator.together("separate", x)
        return halfspaces

    def result(self, best: Visit, method: str) -> Result:
        x = np.zeros((len(best.x), 1))
        x[self.sparsity.columns, 0] = best.x
        return self._driver.result(x, best.objective, method, None)
