"""Relaxed hybrid consensus ADMM; docs/networks.md compares it with RH-ADMM's code.

Agent i is in d_i fusion centres, and its link to centre j has a vector z_ij::

    centre j:  y_j  = mean of z_ij / rho, and not below 0 for an inequality
    agent i:   s_i  = sum_j (2 rho y_j - z_ij)
               w_i  = argmin f_i(w) + |M_i w - b/N + s_i|^2 / (2 rho d_i)
               x_i  = (M_i w_i - b/N + s_i) / (rho d_i)
    link ij:   z_ij += 2 relaxation rho (x_i - y_j)

Here ``M_i w`` is the agent's term of the coupling, b is its bound, and y converges to the prices.
For consensus on x itself, ``x_i = argmin f_i(x) + rho d_i |x|^2 / 2 - s_i'x``.
"""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from psfit.comm.base import Communicator
from psfit.comm.graph import Graph
from psfit.comm.network import Network
from psfit.kernels.arrays import Floats
from psfit.problems.checks import require_choice, require_integer, require_number
from psfit.problems.cone_program import InfeasibleError
from psfit.problems.consensus import ConsensusProblem
from psfit.problems.coupled import CoupledProblem
from psfit.solvers.driver import Driver
from psfit.solvers.hybrid.variants import Decision, Prices, Variant
from psfit.solvers.result import Result, Status

_METHOD = "hybrid admm"
# Residuals need a sum over the network, so they are taken only this often, ...
_CHECK_EVERY = 5
# ... and the penalty may change at this many checks, so that it ends up fixed.
_CHANGES = 40
# The ratio of the residuals at which it changes.
_IMBALANCE = 2.0


@dataclass(frozen=True, kw_only=True)
class HybridADMM:
    """Relaxed consensus ADMM over local fusion centres, for convex problems.

    It solves a `CoupledProblem`, and a `ConsensusProblem` with ``k=None``.

    Parameters
    ----------
    centres : "star", "path" or list of lists of ranks
        The agents attached to each fusion centre; the first of them hosts it. "star" is one centre
        for all, and "path" one between each agent and the next.
    relaxation : float in (0, 1)
        0.5 is plain ADMM.
    rho : float, optional
        The first penalty, unless there is a warm start. By default it follows the objectives'
        curvature. It adapts by itself.
    tol : float
        Bound on the relative primal and dual residuals, and on the coupling's violation.
    max_iter : int
        Running out of iterations warns.
    """

    centres: Any = "star"
    relaxation: float = 0.8
    rho: float | None = None
    tol: float = 1e-8
    max_iter: int = 5000

    def __post_init__(self) -> None:
        if isinstance(self.centres, str):
            require_choice("centres", self.centres, ("star", "path"))
        else:
            object.__setattr__(self, "centres", _checked_centres(self.centres))
        require_number("relaxation", self.relaxation, positive=True)
        if self.relaxation >= 1:
            raise ValueError(f"relaxation must be below 1, not {self.relaxation!r}")
        if self.rho is not None:
            require_number("rho", self.rho, positive=True)
        require_number("tol", self.tol)
        require_integer("max_iter", self.max_iter, least=1)

    def solve(
        self,
        problem: CoupledProblem | ConsensusProblem,
        comm: Communicator,
        driver: Driver,
    ) -> Result:
        """The result, with the shared x, or this agent's own and the prices. Collective."""
        if isinstance(problem, CoupledProblem):
            return iterate(self, Prices(problem, comm), comm, driver, problem.variable)
        sparsity = problem.agreed_sparsity(comm)
        with comm.agreed():
            if sparsity.k < len(sparsity):
                raise ValueError(
                    "HybridADMM solves convex problems only: pass k=None, or use BiCADMM"
                )
        result = iterate(self, Decision(problem, len(sparsity.columns), comm), comm, driver)
        if not problem.smooth and result.status in (Status.CONVERGED, Status.MAX_ITER):
            problem.model.require_bounded(result.x / problem.model.unit, comm)
        return result

    def _centres(self, size: int) -> tuple[tuple[int, ...], ...]:
        if self.centres == "path" and size > 1:
            return tuple((agent, agent + 1) for agent in range(size - 1))
        if isinstance(self.centres, str):
            return (tuple(range(size)),)
        if (highest := max(map(max, self.centres))) >= size:
            raise ValueError(f"centres names agent {highest}, but there are only {size} agents")
        return self.centres


def iterate(
    settings: HybridADMM, variant: Variant, comm: Communicator, driver: Driver, variable: Any = None
) -> Result:
    """Reach a consensus. The answer is `variable`, by default the shared vector. Collective."""
    with comm.agreed():
        centres = settings._centres(comm.size)
        graph = Graph.of_links(
            ((host, agent) for host, *agents in centres for agent in agents), comm.size
        )
        links = np.zeros((sum(comm.rank in centre for centre in centres), variant.size))
        state = driver.control.state or {"links": links, "rho": np.array(settings.rho or 0.0)}
        if state["links"].shape != links.shape:
            raise ValueError(
                "warm_start comes from a problem of another size, or from other centres"
            )
    comm.require_same({"the warm start's penalty": float(state["rho"])})
    with (
        Network.over(comm, graph, numbers=len(centres) * (variant.size + 32)) as network,
        driver.phase("admm"),
    ):
        try:
            return _Run(settings, variant, centres, state, network).run(driver)
        except InfeasibleError as error:
            size = variant.size if variable is None else variable.size
            return driver.infeasible(size, _METHOD, str(error))


def _checked_centres(centres: Any) -> tuple[tuple[int, ...], ...]:
    listed = (
        [list(centre) if np.iterable(centre) else [] for centre in centres]
        if np.iterable(centres)
        else []
    )
    ranks = all(
        isinstance(agent, Integral) and int(agent) >= 0 for centre in listed for agent in centre
    )
    if not (listed and ranks and all(0 < len(centre) == len(set(centre)) for centre in listed)):
        raise ValueError(
            f"centres must be 'star', 'path' or lists of distinct ranks, not {centres!r:.100}"
        )
    return tuple(tuple(map(int, centre)) for centre in listed)


class _Run:
    """One agent, and the centres that it hosts."""

    def __init__(
        self,
        settings: HybridADMM,
        variant: Variant,
        centres: tuple[tuple[int, ...], ...],
        state: dict[str, Floats],
        network: Network,
    ) -> None:
        self._settings, self._variant, self._network = settings, variant, network
        self._centres = [centre for centre in centres if network.rank in centre]
        # One row for each of this agent's centres: the link variable z, and the centre's y.
        self._z, self._rho = state["links"].copy(), float(state["rho"])
        self._y = self._earlier_y = np.zeros_like(self._z)
        self._x, self._unit = np.zeros(variant.size), 1.0
        self._failure: Exception | None = None

    def run(self, driver: Driver) -> Result:
        settings, network = self._settings, self._network
        self._unit = self._variant.first_penalty(network)
        self._rho = self._rho or self._unit
        objective, converged, late, changes = np.nan, False, False, 0
        for index in range(settings.max_iter):
            self._step()
            if (index + 1) % _CHECK_EVERY and index + 1 < settings.max_iter:
                continue
            primal, dual, late = self._residuals(driver)
            objective, violation, infeasible = self._variant.assess(network, self._x)
            if infeasible:
                raise InfeasibleError("the agents' constraints cannot all be met together")
            driver.record(objective, primal=primal, dual=dual, violation=violation)
            converged = max(primal, dual, violation) <= settings.tol
            if converged or late:
                break
            imbalance = max(primal, settings.tol, 1e-12) / max(dual, violation, settings.tol, 1e-12)
            if changes < _CHANGES and not 1 / _IMBALANCE < imbalance < _IMBALANCE:
                rho = self._rho * float(np.clip(imbalance**0.5, 0.2, 5))
                self._z += (rho - self._rho) * self._y  # z is rho y plus the multiplier
                self._rho, changes = rho, changes + 1
        driver.timed_out = late and not converged
        x, prices = self._variant.answer(network.sum(self._y.mean(axis=0)) / network.size)
        result = driver.result(x[:, None], objective, _METHOD, None if converged else settings)
        result.prices, result.state = prices, {"links": self._z, "rho": np.array(self._rho)}
        return result

    def _step(self) -> None:
        network, rho = self._network, self._rho
        own = self._z - self._variant.share / len(self._z)
        for (host, *_), z in zip(self._centres, own, strict=True):
            if host != network.rank:
                network.send(host, z.tobytes())
        self._earlier_y, self._y = self._y, np.empty_like(self._y)
        hosted = [row for row, centre in enumerate(self._centres) if centre[0] == network.rank]
        for row in hosted:
            links = [
                own[row],
                *(np.frombuffer(network.receive(agent)) for agent in self._centres[row][1:]),
            ]
            self._y[row] = self._variant.project(np.mean(links, axis=0)) / rho
            for agent in self._centres[row][1:]:
                network.send(agent, self._y[row].tobytes())
        for row, (host, *_) in enumerate(self._centres):
            if host != network.rank:
                self._y[row] = np.frombuffer(network.receive(host))
        if self._failure is None:
            try:
                self._x = self._variant.step(
                    np.sum(2 * rho * self._y - self._z, axis=0), rho * len(self._z)
                )
            except Exception as error:  # the others hear of it at the next check
                self._failure = error
        self._z += 2 * self._settings.relaxation * rho * (self._x - self._y)

    def _residuals(self, driver: Driver) -> tuple[float, float, bool]:
        """The relative primal and dual residuals, and whether any agent is out of time."""
        y, rho = self._y, self._rho

        def squares() -> Floats:
            if self._failure:
                raise self._failure
            parts = self._x - y, y - self._earlier_y, y, self._z / rho - y
            return np.array([*(np.sum(part**2) for part in parts), driver.expired()])

        apart, moved, size, multiplier, late = np.sqrt(self._network.sum_of(squares, 5))
        # Either y or the multipliers can vanish, so both residuals are relative to the larger,
        # with the objectives' curvature to convert between them.
        scale = max(size, multiplier * rho / self._unit, 1e-300)
        return float(apart / scale), float(moved * rho / self._unit / scale), bool(late)
