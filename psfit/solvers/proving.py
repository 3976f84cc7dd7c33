"""What the solvers that prove their answers share: limits, a first model, and the report."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from psfit.comm.base import Communicator
from psfit.kernels.arrays import Indices
from psfit.problems.checks import require_flag, require_integer, require_number
from psfit.problems.problem import ProblemSummary
from psfit.solvers.bicadmm.solver import BiCADMM
from psfit.solvers.driver import Driver
from psfit.solvers.result import DEFAULT_GAP, Result, Status, relative_gap

# Seconds between reports of progress: at first, and at most.
_REPORT_EVERY = 0.2, 2.0


@dataclass(frozen=True, kw_only=True)
class Proving:
    """`BranchAndBound` documents these."""

    gap: float = DEFAULT_GAP
    time_limit: float | None = None
    node_limit: int | None = None
    local_search: bool = True

    def __post_init__(self) -> None:
        require_number("gap", self.gap)
        if self.gap >= 1:
            raise ValueError(f"gap is a share of the objective, below 1, not {self.gap!r}")
        if self.time_limit is not None:
            require_number("time_limit", self.time_limit, positive=True)
        if self.node_limit is not None:
            require_integer("node_limit", self.node_limit, least=1)
        require_flag("local_search", self.local_search)

    def _searched(self, problem: Any, comm: Communicator, driver: Driver) -> Result | None:
        """The local search's result, if there is to be one. Collective."""
        if not self.local_search:
            return None
        with driver.course.part(share=0.0):
            return driver.solved("local search", BiCADMM(route="auto"), lambda: problem, comm)


def first_groups(problem: ProblemSummary, searched: Result | None, driver: Driver) -> Indices:
    """The groups of the local search's model, or else of a warm start, or else the forced ones."""
    found = searched is not None and searched.objective < np.inf
    return problem.support_of(searched.coef if searched and found else driver.control.start)


class Watch:
    """Rank 0's view of a proof's limits and progress."""

    def __init__(self, settings: Proving, driver: Driver, least: float) -> None:
        self._settings, self._driver, self._next_report = settings, driver, 0.0
        self._least, self._first_gap, self._n_nodes = least, 0.0, 0

    def nodes_left(self, n_nodes: int) -> float:
        return (self._settings.node_limit or np.inf) - n_nodes

    def must_stop(self, n_nodes: int) -> bool:
        self._n_nodes = n_nodes
        return self._driver.expired() or self.nodes_left(n_nodes) <= 0

    def is_due(self) -> bool:
        """Whether it is time to `report`."""
        return self._driver.elapsed() >= self._next_report

    def report(self, objective: float, bound: float) -> None:
        now, (first, most) = self._driver.elapsed(), _REPORT_EVERY
        self._next_report = now + min(max(first, now / 20), most)
        self._driver.course.close_in(self._closed(objective, bound), self._settings.gap)
        self._driver.record(
            objective if objective < np.inf else None,
            lower_bound=float(min(bound, objective)) if bound > -np.inf else None,
        )

    def _closed(self, objective: float, bound: float) -> float:
        """The share of the first gap that is gone, or of the nodes allowed if that is more."""
        spent = self._n_nodes / (self._settings.node_limit or np.inf)
        if not -np.inf < bound <= objective < np.inf:
            return spent
        if not 0 < (gap := relative_gap(objective, bound) - self._settings.gap) < np.inf:
            return 1.0 if gap <= 0 else spent
        self._first_gap = self._first_gap or gap
        return max(1 - gap / self._first_gap, spent)

    def concluded(self, result: Result, bound: float, rounding: float, n_nodes: int) -> Result:
        """The result with its bound, and the status that says why the proof ended."""
        result.nodes = n_nodes
        if result.status == Status.CONVERGED and self.nodes_left(n_nodes) <= 0:
            result.status = Status.NODE_LIMIT
            self._driver.n_cuts += 1
        result.bound_by(bound, rounding, self._least, self._settings.gap)
        if result.status == Status.CONVERGED:
            result.warnings.append(
                "The gap stays open although every support was covered, because some could not be "
                "fitted or told apart accurately. A larger ridge, or better scaling, helps."
            )
        elif result.status == Status.INTERRUPTED:
            result.warnings.append("Ctrl-C ended the proof, with the best model so far.")
        self.report(result.objective, -np.inf if result.lower_bound is None else result.lower_bound)
        return result
