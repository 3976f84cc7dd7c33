"""The global objective as rank 0 sees it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from psfit.comm.base import Communicator
from psfit.comm.coordinator import Coordinator
from psfit.kernels.arrays import TIE, Floats, Indices
from psfit.problems.objective import LocalObjective
from psfit.problems.problem import Problem, ProblemSummary
from psfit.solvers.driver import Driver
from psfit.solvers.sums.gram import GramSums
from psfit.solvers.sums.local import Combination, LocalSums, Point
from psfit.solvers.sums.work import Work

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Fit:
    """The best model on the groups with these ascending ids."""

    ids: Indices
    point: Point
    objective: float
    converged: bool = True
    #: For a loss with a kink, `point` minimises the smoothed loss, and this theta the loss itself.
    sharp: Floats | None = None
    #: Whether columns that are nearly, but not exactly, dependent may hide a better model.
    doubtful: bool = False

    @property
    def lower(self) -> float:
        """A lower bound for every model on these groups."""
        return self.objective if self.converged and not self.doubtful else -np.inf


class RowSums:
    """Asks the ranks for sums over their rows, and counts the work.

    `local` is given if this process has all the rows, and may read them without a request. The
    problem's last features may be `combinations` of others.
    """

    def __init__(
        self,
        problem: ProblemSummary,
        coordinator: Coordinator,
        driver: Driver,
        local: LocalSums | None = None,
        combinations: Sequence[Combination] = (),
    ) -> None:
        if problem.gram is not None:
            coordinator, local = GramSums(problem, coordinator), None
        self.problem, self.coordinator, self.driver = problem, coordinator, driver
        self.local, self.work, self.combinations = local, Work(problem), combinations
        nothing = np.zeros(0, np.intp)
        #: The model without features. A kink is smoothed in its objective.
        self.null = Fit(nothing, Point(nothing, problem.null_theta), problem.null_objective)
        self._requests_left = np.inf
        self._all_rows: Callable[[], LocalObjective]

    def copy_rows_after(self, n_requests: float, all_rows: Callable[[], LocalObjective]) -> None:
        """Once the search has made so many, fetch `all_rows`, and ask the other ranks no more."""
        self._requests_left, self._all_rows = n_requests, all_rows

    def count_requests(self, number: int) -> None:
        """This may set `local`."""
        self._requests_left -= number
        if self._requests_left <= 0:
            self._requests_left, self.local = np.inf, LocalSums(self._all_rows())
            self.coordinator = Coordinator(Communicator(), self.local.routines())

    def tolerance(self, objective: float) -> float:
        """The least gain from `objective` that is not a tie or rounding error."""
        return TIE * abs(objective) + 1e-13 * abs(self.null.objective) + self.problem.resolution

    def better(self, one: float, other: float) -> bool:
        """Whether the objective `one` is really below `other`."""
        return one < other - self.tolerance(other) if other < np.inf else one < other

    def gradient(self, fit: Fit) -> Floats:
        """The loss's gradient in every coefficient: one pass over X."""
        if not len(fit.point.columns):
            return self.problem.null_gradient
        return self.gradients([fit])[0]

    def gradients(self, fits: list[Fit]) -> Floats:
        """`gradient` of several fits, as rows. They share the pass."""
        self.work.evaluation(len(self.problem.ridge))
        return self.coordinator.sum("gradients", [fit.point for fit in fits])


def local_sums(problem: ProblemSummary) -> LocalSums | None:
    """This rank's, if the problem has rows."""
    return LocalSums(problem.local) if isinstance(problem, Problem) else None


def with_row_sums(
    problem: ProblemSummary,
    comm: Communicator,
    driver: Driver,
    task: Callable[[RowSums], T],
    *,
    local: LocalSums | None = None,
    routines: Mapping[str, Callable[..., Any]] | None = None,
) -> T:
    """Run `task` on rank 0 while all ranks serve its sums, and any other `routines`. Collective."""
    local = local or local_sums(problem)
    own = local.routines() if local else {}
    coordinator = driver.coordinator(comm, {**own, **(routines or {})})
    alone = comm.size == 1 and not driver.checkpoint
    return coordinator.run_on_root(
        lambda: task(RowSums(problem, coordinator, driver, local if alone else None))
    )
