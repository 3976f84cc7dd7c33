"""Projected aggregative tracking: minimising over a box with neighbour messages."""

import math
from dataclasses import dataclass

import numpy as np

from psfit.comm.network import Network
from psfit.kernels.arrays import Floats
from psfit.problems.aggregative import Agent

_MOMENTUM = 0.8


@dataclass(frozen=True, eq=False)
class Standing:
    """An agent's x, with exact network sums there. Scalars are the same on every agent."""

    x: Floats
    aggregate: Floats
    #: The total cost's gradient in s, and in this agent's x.
    slope: Floats
    gradient: Floats
    objective: float


class Tracker:
    """Runs blocks of tracking steps. Between blocks, relayed sums check them and set the step."""

    def __init__(self, agent: Agent, network: Network) -> None:
        self._agent, self._network = agent, network
        self._n_steps = math.ceil(20 / math.sqrt(network.graph.gap))
        self._damping = 1.0
        self.origin = self.standing(agent.origin)
        self.steepest, self.typical = self._curvatures()

    def standing(self, x: Floats) -> Standing:
        """Everything at x, exactly. Collective."""
        agent, network = self._agent, self._network
        s = network.sum_of(lambda: agent.contribution(x), agent.width)
        in_x, jacobians = np.zeros(len(x)), []

        def terms() -> Floats:
            in_x[:], in_s = agent.gradient(x, s)
            jacobians.append(agent.jacobian(x))
            return np.append(in_s, agent.cost(x, s))

        total = network.sum_of(terms, agent.width + 1)
        return Standing(x, s, total[:-1], in_x + total[:-1] @ jacobians[0], float(total[-1]))

    def norm(self, own: Floats) -> float:
        """The length of a vector of which each agent holds a part. Collective."""
        return math.sqrt(self._network.sum(np.array([own @ own]))[0])

    def improve(
        self, at: Standing, lower: Floats, upper: Floats, rho: Floats, centre: Floats
    ) -> tuple[Standing, float]:
        """One block on the cost plus ``sum(rho (x - centre)^2) / 2``; also the gain in that sum.

        A block that does not lower it is undone, and later steps are shorter. Collective.
        """
        reach = 100 * self.norm(at.gradient + rho * (at.x - centre)) / self.steepest
        # Errors wait for the end of the block, since a relayed sum cannot interrupt it.
        x = at.x.copy()

        def block() -> Floats:
            x[:] = self._block(at, lower, upper, rho, centre, reach)
            return np.array([rho @ ((at.x - centre) ** 2 - (x - centre) ** 2) / 2])

        penalty_gain = self._network.sum_of(block, 1)[0]
        after = self.standing(x)
        gain = at.objective - after.objective + penalty_gain
        if gain < -1e-13 * abs(at.objective):
            self._damping /= 2
            return at, gain
        self._damping = min(1.0, 1.05 * self._damping)
        return after, max(gain, 0.0)

    def _block(
        self, at: Standing, lower: Floats, upper: Floats, rho: Floats, centre: Floats, reach: float
    ) -> Floats:
        agent, size, width = self._agent, self._network.size, self._agent.width
        step = self._damping / (self.steepest + rho)
        x = before = at.x
        s, y = at.aggregate, at.slope
        own, (in_x, in_s) = agent.contribution(x), agent.gradient(x, s)
        for _ in range(self._n_steps):
            gradient = in_x + y @ agent.jacobian(x) + rho * (x - centre)
            move = x - before
            move = _MOMENTUM * move * (move @ gradient < 0) - step * gradient
            # Too long a step must not overflow the user's functions before it is noticed.
            move *= min(1.0, reach / max(float(np.linalg.norm(move)), 1e-300))
            before, x = x, np.clip(x + move, lower, upper)
            own, earlier = agent.contribution(x), own
            mixed, _ = self._network.gossip(np.concatenate([s + size * (own - earlier), y]))
            s, earlier = mixed[:width], in_s
            in_x, in_s = agent.gradient(x, s)
            y = mixed[width:] + size * (in_s - earlier)
        return x

    def _curvatures(self) -> tuple[float, float]:
        """The Hessian's largest and mean eigenvalue at the origin, by power iteration."""
        origin, agent = self.origin, self._agent
        vector = np.random.default_rng(self._network.rank).choice([-1.0, 1.0], len(origin.x))
        length, typical = self.norm(vector), 0.0
        for index in range(8):
            unit = vector / max(length, 1e-300)
            # A central difference, each half of which stays within the bounds.
            ends = [np.clip(origin.x + h * unit, agent.lower, agent.upper) for h in (1e-5, -1e-5)]
            ahead, behind = (self.standing(end).gradient for end in ends)
            move = ends[0] - ends[1]
            vector = (ahead - behind) / max(self.norm(move), 1e-300)
            length = self.norm(vector)
            if index == 0:
                typical = self._network.sum(np.array([unit @ vector]))[0]
        return length or 1.0, max(float(typical), 1e-6 * length) or 1.0
