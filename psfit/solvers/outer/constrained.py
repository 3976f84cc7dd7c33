"""Subproblems of the agents' CVXPY models, solved by hybrid ADMM, or at once by a lone agent.

A proximal step returns a point together with a subgradient there, of the agent's objective with its
constraints and with its private variables minimised out. So each cut is valid however far the
agents still are from agreeing.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from psfit.comm.base import Communicator
from psfit.comm.coordinator import Coordinator
from psfit.kernels.arrays import Floats, Indices, Mask
from psfit.problems.cone_program import InfeasibleError, Solution, SubproblemError, UnboundedError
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
# Near zero, its error is this share of a typical term.
_ROUNDING = 1e-11
# A point counts as outside a set from this relative distance on, where the normal is accurate.
_OUTSIDE = 1e-3


class _Repeated(Decision):
    """Consensus that is run again and again, with other entries held at zero."""

    def __init__(self, problem: ConsensusProblem, comm: Communicator) -> None:
        super().__init__(problem, problem.model.size, comm)
        #: The last proximal point.
        self.x = np.zeros(self.size)
        self._penalty = 0.0

    def first_penalty(self, comm: Communicator) -> float:
        self._penalty = self._penalty or super().first_penalty(comm)
        return self._penalty

    def step(self, linear: Floats, weight: float) -> Floats:
        self.x = super().step(linear, weight)
        return self.x

    def answer(self, mean: Floats) -> tuple[Floats, Floats | None]:
        return mean, None


class ConstrainedAgent:
    """What every agent serves. Points are in the model's units, except in `_answer`."""

    def __init__(self, problem: ConsensusProblem, sparsity: Sparsity, comm: Communicator) -> None:
        self._problem, self._sparsity, self._comm = problem, sparsity, comm
        self._model, self._form = problem.model, _Repeated(problem, comm)
        self._state: dict[str, Floats] | None = None
        #: The lowest objective on a support so far, and this agent's solution there.
        self._best: tuple[float, Solution | None] = np.inf, None

    def routines(self) -> dict[str, Callable[..., Any]]:
        """The requests that a coordinator can make, by name."""
        return {
            "visit": self._visit,
            "separate": self._separate,
            "box": self._box,
            "answer": self._answer,
        }

    def _visit(self, groups: Indices, seconds: float) -> tuple[Visit, float]:
        """The visit, and the size of the objective's terms if it found a point."""
        model, columns = self._model, self._sparsity.columns
        held = ~np.isin(np.arange(model.size), columns[self._sparsity.entries(groups)])
        model.hold_at_zero(held)
        try:
            if self._comm.size == 1 and (x := model.minimiser()) is not None:
                visit = self._fitted(groups, model.value(), x, x)
            else:
                visit = self._by_consensus(groups, held, seconds)
        except (InfeasibleError, SubproblemError) as error:
            visit = self._unfitted(groups, infeasible=isinstance(error, InfeasibleError))
        except UnboundedError:
            if len(groups) <= self._sparsity.k:
                raise
            visit = self._unfitted(groups, infeasible=False)
        if visit.objective == np.inf:
            return visit, 0.0
        if len(groups) <= self._sparsity.k and visit.objective < self._best[0]:
            self._best = visit.objective, model.solution
        return visit, sum(self._comm.collect(model.solution.magnitude))

    def _by_consensus(self, groups: Indices, held: Mask, seconds: float) -> Visit:
        form, comm, state = self._form, self._comm, self._state
        state = state and {**state, "links": state["links"] * ~held}
        driver = Driver(Control(time_limit=max(seconds, 1e-3), state=state))
        found = iterate(_ADMM, form, comm, driver)
        if found.status == Status.CONVERGED and all(comm.collect(self._model.solution.accurate)):
            self._model.require_bounded(found.x, comm)
            self._state = found.state
            return self._fitted(groups, found.objective, found.x, form.x)
        return self._unfitted(groups, infeasible=found.status == Status.INFEASIBLE)

    def _unfitted(self, groups: Indices, *, infeasible: bool) -> Visit:
        mean = self._comm.sum_of(self._model.least_outside, self._model.size) / self._comm.size
        return Visit(
            groups, np.inf, mean[self._sparsity.columns], np.inf if infeasible else -np.inf
        )

    def _fitted(self, groups: Indices, objective: float, x: Floats, own: Floats) -> Visit:
        """With the cuts at the agents' `own` last points, lowered by their duality gaps."""
        model, columns = self._model, self._sparsity.columns
        moduli, gap = self._problem.strong_convexity * model.unit**2, model.solution.gap
        cut = Cut.at(own[columns], model.value() - gap, model.slopes()[columns], moduli[columns])
        cuts, gaps = zip(*self._comm.collect((cut, gap)), strict=True)
        lower = objective - _ACCURACY * abs(objective) - sum(gaps)
        return Visit(groups, objective, x[columns], lower, list(cuts))

    def _separate(self, point: Floats) -> list[Halfspace]:
        columns, x = self._sparsity.columns, np.zeros(len(point))
        x[columns] = point
        with self._comm.agreed():
            found = self._model.nearest(x)
        own = []
        if found:
            nearest, error = found[0][columns], found[1]
            distance, size = (float(np.linalg.norm(v)) for v in (point - nearest, nearest))
            if distance > _OUTSIDE * size + error:
                normal = (point - nearest) / distance
                own = [(normal, float(normal @ nearest) + 1e-5 * (size + distance))]
        return [halfspace for part in self._comm.collect(own) for halfspace in part]

    def _box(self, seconds: float) -> Floats:
        clock = Driver(Control(time_limit=max(seconds, 1e-3)))
        with self._comm.agreed():
            own = self._model.extent(clock.expired)[:, self._sparsity.columns]
        boxes = np.array(self._comm.collect(own))
        return np.array([boxes[:, 0].max(axis=0).clip(max=0), boxes[:, 1].min(axis=0).clip(min=0)])

    def _answer(self, point: Floats) -> Floats:
        """A point in the user's units. The best solution is left in the CVXPY variables."""
        if self._best[1]:
            self._model.publish(self._best[1])
        x = np.zeros(len(point))
        x[self._sparsity.columns] = point
        return x * self._model.unit


class ConstrainedSubproblems:
    """See `Subproblems`. The sparsity set gains the bounds that the constraints imply."""

    least, rounding, noise = -np.inf, 0.0, 1e-6

    def __init__(self, sparsity: Sparsity, coordinator: Coordinator, driver: Driver) -> None:
        self._coordinator, self._driver = coordinator, driver
        # The bounds only strengthen the master, so they may take just half of the time.
        self.sparsity = sparsity.within(coordinator.together("box", driver.seconds_left() / 2))
        self._lowest = np.inf

    def visit(self, groups: Indices) -> Visit:
        visit, magnitude = self._coordinator.together("visit", groups, self._driver.seconds_left())
        if len(groups) <= self.sparsity.k and visit.objective < self._lowest:
            self._lowest, self.rounding = visit.objective, _ROUNDING * magnitude
        return visit

    def relaxation(self, best: float) -> Minorant | None:
        return None

    def separate(self, x: Floats) -> list[Halfspace]:
        halfspaces: list[Halfspace] = self._coordinator.together("separate", x)
        return halfspaces

    def result(self, best: Visit, method: str) -> Result:
        x = self._coordinator.together("answer", best.x)
        return self._driver.result(x[:, None], best.objective, method, None)
