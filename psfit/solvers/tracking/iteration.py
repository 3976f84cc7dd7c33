"""One agent's tracking iteration; docs/networks.md compares it with DiSGT's.

An agent keeps x, a tracker t of the mean gradient, a sparse point y and a multiplier u. With the
graph's weights W and ``g(x) = grad f_i(x) + (u + rho (x - y)) / N``, a round is a few steps of::

    t += g(x) - (the last g)
    x, t = W (x - step t + momentum (x - last x)),  W t

and then ``y = the k largest of x + u / rho`` and ``u += rho (x - y)``.

The step is the inverse of the largest local curvature. All agents halve it, and the momentum, if a
tracker blows up or a move meets much more curvature. To stop without a coordinator, agents pass on
how long everyone that they have heard of has been converged.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from psfit.comm.network import Network
from psfit.kernels.arrays import Floats
from psfit.problems.callables import NonFiniteError
from psfit.problems.sparsity import Sparsity
from psfit.solvers.driver import Driver

# The penalty starts at this share of the mean curvature, and grows by this factor each round.
_FIRST_PENALTY = 0.05
_GROWTH = 1.2
# Tracking steps in a round, on a graph that averages in one exchange.
_STEPS = 2.5
_MOMENTUM = 0.6
# A tracker this many times its first size means that the step is too long.
_BLOW_UP = 30.0
_RETREATS = 30


@dataclass(frozen=True)
class Scales:
    """What all agents know of the curvature and the gradient at the start."""

    #: The largest eigenvalue of any one agent's Hessian.
    steepest: float
    #: The mean eigenvalue of the whole network's Hessian.
    typical: float
    #: The longest gradient of any one agent.
    gradient: float

    @classmethod
    def measure(
        cls, gradient: Callable[[Floats], Floats], start: Floats, network: Network
    ) -> "Scales":
        """By power iteration on differences of gradients. Collective."""
        with network.agreed():
            base, rng = gradient(start), np.random.default_rng(0)

            def times(unit: Floats) -> Floats:
                return (gradient(start + 1e-5 * unit) - base) / 1e-5

            probes = rng.choice([-1.0, 1.0], (8, len(start))) / math.sqrt(len(start))
            mean, vector = np.mean([probe @ times(probe) for probe in probes]), probes[0]
            for _ in range(20):
                vector = times(vector / max(float(np.linalg.norm(vector)), 1e-300))
        own = [float(np.linalg.norm(vector)), float(mean), float(np.linalg.norm(base))]
        steepest, means, lengths = zip(*network.collect(own), strict=True)
        # An objective that is flat at the start gives no scale, and any will do.
        return cls(max(steepest) or 1.0, max(sum(means), 0.0) or 1.0, max(lengths))


class Tracking:
    """Minimises the agents' sum plus ``u'(x - y) + (rho/2) |x - y|^2``, with y sparse."""

    def __init__(
        self,
        gradient: Callable[[Floats], Floats],
        start: Floats,
        sparsity: Sparsity,
        network: Network,
        scales: Scales,
    ) -> None:
        self._gradient, self._sparsity, self._network, self._scales = (
            gradient,
            sparsity,
            network,
            scales,
        )
        self._lead = len(start) - len(sparsity.columns)
        self.x, self._y, self._u = start.copy(), start.copy(), np.zeros(len(start))
        self._before = start.copy()
        self._last: Floats | None = None
        self._rho = _FIRST_PENALTY * scales.typical
        self._local, self._tracker = np.zeros(len(start)), np.zeros(len(start))
        self._disagreement, self._halvings, self._alarm = 0.0, 0, _BLOW_UP * scales.gradient
        # Steps for which this agent, and as far as it has heard every other, has been converged.
        self._calm, self._converged = 0, False
        self._their_calm = dict.fromkeys(network.neighbours, 0)
        #: Whether this agent ran out of iterations, and any error from its objective.
        self.exhausted = False
        self.failure: Exception | None = None

    def run(self, driver: Driver, tol: float, max_iter: int) -> None:
        """Iterate until all are converged. An agent that stops, for any reason, stops the rest."""
        network = self._network
        try:
            self._iterate(driver, tol, max_iter)
        except Exception as error:
            self.failure = error
        for neighbour in network.neighbours:
            network.send(neighbour, "stop")
        for neighbour in network.neighbours:
            network.receive(neighbour)

    def _iterate(self, driver: Driver, tol: float, max_iter: int) -> None:
        graph = self._network.graph
        for _ in driver.rounds(max_iter):
            for _ in range(math.ceil(_STEPS / math.sqrt(graph.gap))):
                self._step()
                if self._network.has_mail() or self._calm > 2 * graph.depth:
                    return
            residuals = self._update_multiplier()
            self._converged = max(residuals.values()) <= tol
            driver.record(None, keep=True, **residuals)
        self.exhausted = not driver.timed_out

    def vote(self) -> Floats:
        """The vector whose projection is this agent's sparse point."""
        return (self.x + self._u / self._rho)[self._lead :]

    def _cautious_gradient(self) -> Floats:
        """The gradient at x, after taking back as much of the last move as was too long.

        The step was set by the curvature at the start, which may be far less than it is here.
        """
        for retries_left in range(_RETREATS, -1, -1):
            try:
                gradient = self._gradient(self.x)
            except NonFiniteError:
                if not retries_left:
                    raise
            else:
                allowed = 4 * self._scales.steepest * 2.0**self._halvings
                change = 0.0 if self._last is None else float(np.abs(gradient - self._last).max())
                if (
                    change
                    <= allowed * np.linalg.norm(self.x - self._before)
                    + 1e-9 * self._scales.gradient
                ):
                    break
            self.x, self._halvings = (self.x + self._before) / 2, self._halvings + 1
        self._last = gradient
        return gradient

    def _step(self) -> None:
        gradient = self._cautious_gradient()
        size, x = self._network.size, self.x
        local = gradient + (self._u + self._rho * (x - self._y)) / size
        # Adding every change of the local gradient keeps the trackers' sum equal to the gradients'.
        self._tracker += local - self._local
        self._local = local
        if (length := float(np.linalg.norm(self._tracker))) > self._alarm:
            self._halvings, self._alarm = self._halvings + 1, 3 * length
        damping = 0.5**self._halvings
        step = damping / (self._scales.steepest + self._rho / size)
        moved = x - step * self._tracker + damping * _MOMENTUM * (x - self._before)
        own = np.concatenate([moved, self._tracker, [self._calm, self._halvings]])
        mixed, heard = self._network.gossip(own)
        self._before, self.x, self._tracker = x, mixed[: len(x)], mixed[len(x) : -2]
        if heard:
            self._disagreement = float(np.linalg.norm(self.x - moved))
        for neighbour, theirs in heard.items():
            self._their_calm[neighbour] = int(theirs[-2])
            self._halvings = max(self._halvings, int(theirs[-1]))
        self._calm = (min([self._calm, *self._their_calm.values()]) + 1) * self._converged

    def _update_multiplier(self) -> dict[str, float]:
        lead, target = self._lead, self.x + self._u / self._rho
        self._y = np.append(target[:lead], self._sparsity.project(target[lead:]))
        self._u += self._rho * (self.x - self._y)
        self._rho = min(self._rho * _GROWTH, 1e6 * self._scales.typical)
        scale = max(float(np.linalg.norm(self.x)), 1e-300)
        return {
            "sparsity": float(np.linalg.norm(self.x - self._y)) / scale,
            "consensus": self._disagreement / scale,
        }
