"""The tracking augmented Lagrangian solver."""

from dataclasses import dataclass

import numpy as np

from psfit.comm.base import Communicator
from psfit.comm.coordinator import Coordinator
from psfit.comm.network import Network
from psfit.kernels.arrays import Floats
from psfit.problems.consensus import ConsensusProblem
from psfit.problems.problem import Problem, ProblemSummary
from psfit.solvers.driver import Driver
from psfit.solvers.on_graph import OnGraph
from psfit.solvers.result import Result
from psfit.solvers.search.refine import refine
from psfit.solvers.sums.differences import DifferenceSums
from psfit.solvers.sums.local import LocalSums, Point
from psfit.solvers.sums.row_sums import RowSums
from psfit.solvers.tracking.iteration import Scales, Tracking


@dataclass(frozen=True, kw_only=True)
class TrackingAL(OnGraph):
    """Gradient tracking inside an augmented Lagrangian, with neighbour messages only.

    ``solver="tracking"`` is ``TrackingAL()``. It solves the estimators' problems and a smooth
    `ConsensusProblem`. The step size and the penalty choose themselves.

    Parameters
    ----------
    graph : str, adjacency matrix or NetworkX graph
        "ring", "path", "star", "grid", "complete" or "random", or your own.
    drop_rate : float
        The chance that a link is down in a round, to simulate a lossy network.
    swaps : bool
        Swap features in and out after the agents have agreed on a support. With
        ``effort="high"`` the support is perturbed as well.
    tol : float
        Bound on each agent's relative distance from its sparse point and from its neighbours.
    max_iter : int
        Updates of the multiplier allowed. Running out of them warns.
    """

    def solve(
        self, problem: Problem | ConsensusProblem, comm: Communicator, driver: Driver
    ) -> Result:
        """The same result on every agent. Collective."""
        local: LocalSums | DifferenceSums
        summary: ProblemSummary
        if isinstance(problem, Problem):
            with comm.agreed():
                if not problem.local.loss.separable:
                    raise ValueError(
                        "TrackingAL cannot fit the Cox loss, whose risk sets need all ranks"
                    )
            local, summary = LocalSums(problem.local), problem
        else:
            with comm.agreed():
                if not problem.smooth:
                    raise ValueError(
                        "TrackingAL needs value and gradient callables; "
                        "BiCADMM solves CVXPY objectives"
                    )
            local, summary = DifferenceSums.prepare(problem, comm)

        sparsity = summary.sparsity
        numbers = max(2 * len(summary.ridge), (sparsity.widest_support + 2) ** 2)
        with self._network(comm, driver, numbers) as network:
            with driver.phase("tracking"):
                votes, exhausted = self._track(local, summary, network, driver)
            coordinator = Coordinator(network, local.routines())
            return coordinator.run_on_root(
                lambda: refine(
                    RowSums(summary, coordinator, driver),
                    sparsity.largest(votes),
                    "tracking",
                    swaps=self.swaps,
                    perturb=driver.control.effort == "high",
                    exhausted=self if exhausted else None,
                )
            )

    def _track(
        self,
        local: LocalSums | DifferenceSums,
        summary: ProblemSummary,
        network: Network,
        driver: Driver,
    ) -> tuple[Floats, bool]:
        """The sum of the agents' votes for a support, and whether the iterations ran out."""
        sparsity = summary.sparsity
        if sparsity.k in (sparsity.n_forced, len(sparsity)):
            return np.zeros(len(sparsity.columns)), False
        ridge = summary.ridge_in_theta(sparsity.columns) / network.size

        def gradient(theta: Floats) -> Floats:
            return local.slope(Point(sparsity.columns, theta)) + ridge * theta

        start = np.append(summary.null_theta, np.zeros(len(sparsity.columns)))
        scales = Scales.measure(gradient, start, network)
        tracking = Tracking(gradient, starting_point(summary, driver), sparsity, network, scales)
        tracking.run(driver, self.tol, self.max_iter)
        with network.agreed():
            if tracking.failure:
                raise tracking.failure
        total = network.sum_to_root(
            np.append(tracking.vote(), [tracking.exhausted, driver.timed_out])
        )
        driver.timed_out = bool(total[-1])
        return total[:-2], bool(total[-2])


def starting_point(summary: ProblemSummary, driver: Driver) -> Floats:
    """Theta of the null model, with the coefficients of a warm start if there is one."""
    start = driver.control.start
    coef = np.zeros(len(summary.sparsity.columns)) if start is None else summary.internal(start)
    return np.append(summary.null_theta, coef)
