"""The outer-approximation solvers; docs/proofs.md compares them with their authors' code.

The master has an indicator d for each group, x, and a variable t_i for each term f_i of the
objective. It minimises the sum of the t_i, subject to a cut at each subproblem's solution y::

    t_i >= f_i(y) + grad f_i(y)'(x - y)  [ + (m_i/2) |x - y|^2 ]

Its support is the next subproblem, and its value a lower bound. The second-order terms share
variables above ``x_j^2 / 2``, to which HiGHS gets tangents. Indicator cuts are the dual bound
``objective >= S(y) - g'y - w'd``, in the terms of docs/proofs.md. Each M of "big-m" is how far x_j
can go before the first cut passes the incumbent.

The feasibility pump solves without the limit, and keeps the k largest groups. While that support is
infeasible, it takes the k largest of the agents' nearest points. Constraints reach the master as
the bounds that they imply on x, and as halfspaces that cut off a point that breaks them.
"""

from dataclasses import dataclass

import numpy as np

from psfit.comm.base import Communicator
from psfit.comm.coordinator import Coordinator
from psfit.problems.checks import require_choice, require_flag, require_number
from psfit.problems.cone_program import InfeasibleError
from psfit.problems.consensus import ConsensusProblem
from psfit.problems.problem import Problem, ProblemSummary
from psfit.problems.sparsity import Sparsity
from psfit.solvers.driver import Driver
from psfit.solvers.outer.approximation import NEEDS_M, Approximation
from psfit.solvers.outer.constrained import ConstrainedAgent, ConstrainedSubproblems
from psfit.solvers.outer.subproblems import DataSubproblems, SmoothSubproblems, Subproblems
from psfit.solvers.proving import Proving, first_groups
from psfit.solvers.result import Result
from psfit.solvers.sums.differences import DifferenceSums
from psfit.solvers.sums.row_sums import RowSums, with_row_sums


@dataclass(frozen=True, kw_only=True)
class OuterApproximation(Proving):
    """What `DiPOA` and `DiHOA` share."""

    formulation: str = "auto"
    indicator_cuts: bool = True
    trigger: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("formulation", self.formulation, ("auto", "big-m", "sos1", "indicators"))
        require_flag("indicator_cuts", self.indicator_cuts)
        require_number("trigger", self.trigger)
        if self.formulation == "indicators" and not self.indicator_cuts:
            raise ValueError("formulation='indicators' needs indicator_cuts=True")

    @property
    def _master(self) -> str:
        """The mixed-integer solver."""
        return "scip"

    def _is_second_order(self, progress: float) -> bool:
        """Whether the next cuts are quadratic, given the gap's last relative change."""
        return progress <= self.trigger

    def _is_single_tree(self, progress: float) -> bool:
        """Whether to go on in one tree, given the gap's last relative change."""
        return False

    def solve(
        self, problem: Problem | ConsensusProblem, comm: Communicator, driver: Driver
    ) -> Result:
        """The same result on every rank. Collective."""
        with driver.interruptible(self.time_limit):
            if isinstance(problem, Problem):
                return self._on_data(problem, comm, driver)
            if problem.smooth:
                return self._on_smooth(problem, comm, driver)
            return self._on_constrained(problem, comm, driver)

    def _on_data(self, problem: Problem, comm: Communicator, driver: Driver) -> Result:
        has_ridge = bool(problem.ridge.any())
        self._require_m(problem.sparsity, has_ridge, comm)
        searched = self._searched(problem, comm, driver)

        def task(sums: RowSums) -> Result:
            subproblems = DataSubproblems(problem, sums, driver)
            return self._lead(subproblems, problem, searched, driver, has_ridge)

        return with_row_sums(problem, comm, driver, task)

    def _on_smooth(self, problem: ConsensusProblem, comm: Communicator, driver: Driver) -> Result:
        local, summary = DifferenceSums.prepare(problem, comm)
        has_ridge = any(comm.collect(problem.strong_convexity > 0))
        self._require_m(summary.sparsity, has_ridge, comm)
        searched = self._searched(problem, comm, driver)
        coordinator = Coordinator(
            comm, local.routines() | SmoothSubproblems.routines(problem, comm)
        )
        return coordinator.run_on_root(
            lambda: self._lead(
                SmoothSubproblems(RowSums(summary, coordinator, driver), driver),
                summary,
                searched,
                driver,
                has_ridge,
            )
        )

    def _on_constrained(
        self, problem: ConsensusProblem, comm: Communicator, driver: Driver
    ) -> Result:
        sparsity = problem.agreed_sparsity(comm)
        has_ridge = any(comm.collect(problem.strong_convexity > 0))
        searched = self._searched(problem, comm, driver)
        coordinator = Coordinator(comm, ConstrainedAgent(problem, sparsity, comm).routines())
        try:
            return coordinator.run_on_root(
                lambda: self._lead(
                    ConstrainedSubproblems(sparsity, coordinator, driver),
                    None,
                    searched,
                    driver,
                    has_ridge,
                )
            )
        except InfeasibleError as error:
            return driver.infeasible(len(sparsity.columns), type(self).__name__.lower(), str(error))

    def _require_m(self, sparsity: Sparsity, has_ridge: bool, comm: Communicator) -> None:
        """Refuse before any search what would be refused after it."""
        with comm.agreed():
            by_default = self.formulation == "auto" and self._master == "highs"
            needed = by_default or self.formulation == "big-m"
            if needed and not has_ridge and not sparsity.is_bounded:
                raise ValueError(f"the big-m formulation, HiGHS's default, {NEEDS_M}")

    def _lead(
        self,
        subproblems: Subproblems,
        summary: ProblemSummary | None,
        searched: Result | None,
        driver: Driver,
        has_ridge: bool,
    ) -> Result:
        sparsity, method = subproblems.sparsity, type(self).__name__.lower()
        start = None
        if summary and (searched or driver.control.start is not None):
            start = first_groups(summary, searched, driver)
        elif searched and searched.objective < np.inf:
            start = sparsity.largest(searched.x[sparsity.columns])
        method = f"{searched.method} + {method}" if searched else method
        return Approximation(self, subproblems, driver).run(
            start, searched, method, has_ridge=has_ridge
        )


@dataclass(frozen=True, kw_only=True)
class DiPOA(OuterApproximation):
    """Distributed primal outer approximation. ``solver="dipoa"`` is ``DiPOA()``.

    A mixed-integer master on rank 0 proposes a support, the ranks solve the convex problem on it,
    and their cuts raise the master's bound. Each round solves the master afresh. It takes the
    estimators' problems and any `ConsensusProblem`.

    Parameters
    ----------
    gap, time_limit, local_search
        As for `BranchAndBound`.
    node_limit : int, optional
        The most nodes in all of the master's trees together.
    formulation : "auto", "big-m", "sos1" or "indicators"
        How the master ties x to the support. "big-m" derives M, and needs a ridge or bounds;
        "auto" takes it if it can, and else "sos1". "indicators" has no x at all.
    indicator_cuts : bool
        Add the dual bound's cuts in the support indicators, wherever curvature or bounds give any.
    master : "scip" or "highs"
    trigger : float
        The cuts are second-order after a round that changes the gap by at most this share.
    """

    master: str = "scip"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("master", self.master, ("scip", "highs"))
        if self.master == "highs" and self.formulation == "sos1":
            raise ValueError("HiGHS has no SOS1 sets: formulation='sos1' needs master='scip'")

    @property
    def _master(self) -> str:
        return self.master


@dataclass(frozen=True, kw_only=True)
class DiHOA(OuterApproximation):
    """Distributed hybrid outer approximation. ``solver="dihoa"`` is ``DiHOA()``.

    It begins like `DiPOA`, with second-order cuts in every round, and ends in a single tree to
    which the subproblems add lazy cuts. Its master is SCIP, since HiGHS takes none.

    Parameters
    ----------
    gap, time_limit, node_limit, local_search, formulation, indicator_cuts
        As for `DiPOA`.
    trigger : float
        The single tree begins after a round that changes the gap by at most this share.
    """

    trigger: float = 0.1

    def _is_second_order(self, progress: float) -> bool:
        return True

    def _is_single_tree(self, progress: float) -> bool:
        return progress <= self.trigger
