"""The sparse aggregative solver; docs/networks.md gives its sources.

It minimises ``sum_i f_i(x_i, s)``, where ``s = sum_i phi_i(x_i)``. Agent i tracks s, and the total
gradient y in s. With the graph's weights W and the Jacobian J_i of phi_i, a step is::

    x_i = clip(x_i - step (D1 f_i(x_i, s_i) + J_i' y_i) + momentum)
    s_i = W (s_i + N * change of phi_i)
    y_i = W y_i + N * change of D2 f_i

After each block of steps, exact sums reset the trackers. Sparsity comes from a split ``x = v``: a
block also minimises ``u'(x - v) + (rho/2) |x - v|^2``, and is followed by::

    v = the k largest groups of x + u / rho, within the bounds
    u += rho (x - v)

Then rho grows. Once x is near v, swaps follow, each confirmed by a refit.
"""

import zlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from psfit.comm.base import Communicator
from psfit.comm.coordinator import Coordinator
from psfit.comm.network import Network
from psfit.kernels.arrays import Floats, Mask, top_k
from psfit.problems.aggregative import Agent, AggregativeProblem
from psfit.problems.columns import ColumnSplitProblem
from psfit.solvers.aggregative.tracking import Standing, Tracker
from psfit.solvers.driver import Driver
from psfit.solvers.on_graph import OnGraph
from psfit.solvers.refit_swaps import Refit, RefitSwaps, Support
from psfit.solvers.result import Result

# The penalty starts at this share of the mean curvature, and grows by this factor each block.
_FIRST_PENALTY = 0.02
_GROWTH = 1.3
# The splitting ends when x is this close, relatively, to a sparse point.
_NEARLY_SPARSE = 1e-2


@dataclass(frozen=True, kw_only=True)
class AggregativeAL(OnGraph):
    """Projected aggregative tracking inside an augmented Lagrangian, with neighbour messages only.

    It solves an `AggregativeProblem` or a `ColumnSplitProblem`.

    Parameters
    ----------
    graph, drop_rate
        As for `TrackingAL`.
    swaps : bool
        Swap entries in and out afterwards, each swap confirmed by a refit.
    tol : float
        The last refit ends when a block of steps lowers the cost by less than this share of its
        whole gain from x = 0.
    max_iter : int
        Blocks of steps allowed in each phase. Running out of them warns.
    """

    tol: float = 1e-10

    def solve(
        self,
        problem: AggregativeProblem | ColumnSplitProblem,
        comm: Communicator,
        driver: Driver,
    ) -> Result:
        """The result, with this agent's own x. Collective."""
        if isinstance(problem, ColumnSplitProblem):
            return self._solve_columns(problem, comm, driver)
        with comm.agreed():
            agent = Agent(problem)
        shared_k = problem.k if problem.budget == "shared" else None
        comm.require_same(
            {"budget": problem.budget, "a shared k": shared_k, "the length of s": agent.width}
        )
        counts, limits = np.array(comm.collect((len(agent.counted), problem.k))).T
        with self._network(comm, driver, 2 * agent.width) as network:
            run = _Run(self, agent, counts, network, driver)
            coordinator = Coordinator(network, {"split": run.split, "refit": run.refit})
            owners = np.repeat(np.arange(comm.size), counts) * (shared_k is None)
            support, result = coordinator.run_on_root(
                lambda: self._lead(coordinator, owners, limits, driver)
            )
        return replace(result, coef=run.solutions[support][:, None])

    def _lead(
        self, coordinator: Coordinator, owners: Any, limits: Any, driver: Driver
    ) -> tuple[Support, Result]:
        with driver.phase("tracking"):
            support, converged, at_zero = coordinator.together("split")
        if self.swaps:
            rough = max(self.tol, 1e-6)
            search = RefitSwaps(
                lambda trial: coordinator.together("refit", trial, rough),
                owners,
                limits,
                frozenset(),
                driver,
            )
            with driver.phase("swaps"):
                support = search.descend(support, at_zero).support
        with driver.phase("refit"):
            best = coordinator.together("refit", support, self.tol)
        method = "aggregative tracking" + " + swaps" * self.swaps
        exhausted = None if converged and best.converged else self
        return support, driver.result(np.zeros((0, 1)), best.objective, method, exhausted)

    def _solve_columns(
        self, problem: ColumnSplitProblem, comm: Communicator, driver: Driver
    ) -> Result:
        with comm.agreed():
            own = problem.standardised()
        target = zlib.crc32(np.array(problem.y, dtype=np.float64).tobytes())
        shared = {name: getattr(problem, name) for name in ("loss", "l2", "fit_intercept")}
        comm.require_same(
            {"the number of rows": own.n_samples, "the checksum of y": target, **shared}
        )
        result = self.solve(
            problem.aggregative(own, comm.size, with_intercept=comm.rank == 0), comm, driver
        )
        theta = np.zeros(own.local.size)
        theta[len(theta) - len(result.x) :] = result.x
        result.coef, intercept = own.in_user_units(np.arange(len(own.factor)), theta)
        result.intercept = comm.sum(intercept - own.level) + own.level
        result.n_samples = own.n_samples
        return result


class _Run:
    """One agent's part. Groups are numbered across the network, in rank order."""

    def __init__(
        self, settings: AggregativeAL, agent: Agent, counts: Any, network: Network, driver: Driver
    ) -> None:
        self._settings, self._agent, self._network, self._driver = settings, agent, network, driver
        self._n_groups, first = int(counts.sum()), int(counts[: network.rank].sum())
        self._own = slice(first, first + len(agent.counted))
        self._tracker = Tracker(agent, network)
        #: This agent's x on each support that has been fitted.
        self.solutions: dict[Support, Floats] = {}

    def split(self) -> tuple[Support, bool, float]:
        """Pull x towards a sparse copy v, ever harder.

        Returns v's support, whether the two met, and the objective at the origin.
        """
        agent, tracker, driver = self._agent, self._tracker, self._driver
        at, counted = tracker.origin, ~self._allowed(frozenset())
        v, u, rho = at.x, np.zeros(len(at.x)), _FIRST_PENALTY * tracker.typical
        support, met = frozenset[int](), False
        for _ in range(self._settings.max_iter):
            at, gain = tracker.improve(
                at, agent.lower, agent.upper, np.where(counted, rho, 0.0), v - u / rho
            )
            if gain < 0:
                continue
            target = at.x + u / rho
            v = np.clip(target, agent.lower, agent.upper)
            support = self._largest(target**2 - (target - v) ** 2)
            v *= self._allowed(support)
            u += rho * (at.x - v)
            rho *= _GROWTH
            gap, length, n_late = self._network.sum(
                np.array([(at.x - v) @ (at.x - v), v @ v, driver.expired()])
            )
            met, driver.timed_out = (
                gap <= _NEARLY_SPARSE**2 * (length or tracker.typical**-2),
                n_late > 0,
            )
            driver.record(at.objective, keep=False)
            if met or n_late:
                break
        self.solutions[support] = v
        return support, met, tracker.origin.objective

    def refit(self, support: Support, tol: float) -> Refit:
        """The best x on a support, from the most similar one so far."""
        agent, tracker = self._agent, self._tracker
        allowed, nothing = self._allowed(support), np.zeros(len(agent.lower))
        nearest = min(self.solutions, key=lambda known: len(known ^ support))
        at = tracker.standing(self.solutions[nearest] * allowed)
        lower, upper = np.where(allowed, agent.lower, 0.0), np.where(allowed, agent.upper, 0.0)
        converged = False
        for _ in range(self._settings.max_iter):
            at, gain = tracker.improve(at, lower, upper, nothing, nothing)
            if converged := 0 <= gain <= tol * abs(tracker.origin.objective - at.objective):
                break
        self.solutions[support] = at.x
        gradient_norms, sizes = self._by_group(self._gradient_norms(at) ** 2, at.x**2)
        return Refit(support, at.objective, gradient_norms, sizes, converged=converged)

    def _gradient_norms(self, at: Standing) -> Floats:
        """The gradient, where the bounds let an entry at zero follow it."""
        blocked = np.where(at.gradient > 0, self._agent.lower, self._agent.upper) == 0
        return np.where(blocked, 0.0, at.gradient)

    def _by_group(self, *values: Floats) -> Floats:
        """Each vector's totals over every agent's groups. Collective."""
        counted, totals = self._agent.counted, np.zeros((len(values), self._n_groups))
        totals[:, self._own] = [counted.totals(vector[counted.columns]) for vector in values]
        return self._network.sum(totals)

    def _largest(self, worth: Floats) -> Support:
        """The groups that the budget keeps. Collective."""
        problem, counted = self._agent.problem, self._agent.counted
        if problem.budget == "shared":
            return frozenset(top_k(self._by_group(worth)[0], problem.k).tolist())
        own = self._own.start + top_k(counted.totals(worth[counted.columns]), problem.k)
        return frozenset().union(*self._network.collect(own.tolist()))

    def _allowed(self, support: Support) -> Mask:
        """This agent's entries that may be nonzero."""
        counted, allowed = self._agent.counted, np.ones(len(self._agent.lower), dtype=bool)
        chosen = np.isin(np.arange(self._own.start, self._own.stop), list(support))
        allowed[counted.columns] = np.repeat(chosen, counted.sizes)
        return allowed
