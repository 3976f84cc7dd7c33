"""What the agents agree on: a shared decision, or the prices of coupling constraints."""

from typing import Protocol

import numpy as np

from psfit.comm.base import Communicator
from psfit.kernels.arrays import Floats
from psfit.problems.cone_program import RAY
from psfit.problems.consensus import ConsensusProblem
from psfit.problems.coupled import CoupledProblem, right_side
from psfit.problems.proximal import Proximal, SmoothProximal, curvature_of


class Variant(Protocol):
    """One agent's side of a consensus on a vector of length `size`."""

    size: int
    #: The agent's share of the coupling's bound. Links are stored with it added, so that a loose
    #: or infinite bound swamps neither their digits nor the residuals' scale.
    share: Floats

    def first_penalty(self, comm: Communicator) -> float:
        """A penalty on the scale of the agents' curvature. Collective."""

    def step(self, linear: Floats, weight: float) -> Floats:
        """The agent's copy ``argmin g(x) + weight |x|^2 / 2 - (linear + share)'x``."""

    def project(self, y: Floats) -> Floats:
        """The nearest vector that a fusion centre may hold."""

    def assess(self, comm: Communicator, x: Floats) -> tuple[float, float, bool]:
        """Objective, relative violation, and whether infeasibility is proven. Collective.

        It raises if the objective turns out to be unbounded.
        """

    def answer(self, mean: Floats) -> tuple[Floats, Floats | None]:
        """The decision and the prices to report, given the mean of the centres."""


class _Drift:
    """The moves of a vector between checks. If there is no minimum, they come to follow a ray."""

    def __init__(self, size: int) -> None:
        self._x = self.move = np.zeros(size)

    def follow(self, x: Floats) -> Floats:
        """The squared lengths of the move to x and of the one before, and their product."""
        move, before = x - self._x, self.move
        self._x, self.move = x, move
        return np.array([move @ move, before @ before, move @ before])

    @staticmethod
    def is_steady(products: Floats, violation: float) -> bool:
        """Whether it goes straight on without slowing, and the squared `violation` is slight."""
        now, before, both = products
        straight = both > (1 - 1e-6) * np.sqrt(now * before)
        return bool(straight and now > 0.999 * before and violation <= RAY**2 * now)


class Decision:
    """Consensus on x itself."""

    def __init__(self, problem: ConsensusProblem, size: int, comm: Communicator) -> None:
        self._problem, self.size = problem, size
        self._proximal: Proximal = SmoothProximal(problem.evaluate, self.size)
        if not problem.smooth:
            problem.model.prepare(comm)
            self._proximal = problem.model.proximal
        self._apart = self.share = np.zeros(self.size)
        self._drift = _Drift(self.size)

    def first_penalty(self, comm: Communicator) -> float:
        if not self._problem.smooth:
            return self._problem.model.curvature(comm) / comm.size
        total = comm.sum_of(
            lambda: np.array([curvature_of(self._proximal, self._value, self.size)]), 1
        )
        return float(total[0] / comm.size) or 1.0

    def _value(self, x: Floats) -> float:
        problem = self._problem
        return problem.evaluate(x)[0] if problem.smooth else problem.model.value()

    def step(self, linear: Floats, weight: float) -> Floats:
        return self._proximal(linear / weight, weight)

    def project(self, y: Floats) -> Floats:
        return y

    def assess(self, comm: Communicator, x: Floats) -> tuple[float, float, bool]:
        problem = self._problem

        total = comm.sum_of(lambda: np.append(x, [x @ x, self._value(x)]), self.size + 2)
        if problem.smooth:
            return float(total[-1]), 0.0, False
        # The agents' sets have no common point if directions that sum to zero all lead outwards.
        mean = total[:-2] / comm.size
        apart, before = x - mean, self._apart
        self._apart = apart
        squares = comm.sum(np.array([apart @ apart, (apart - before) @ (apart - before)]))
        proven = _settled(squares[0], squares[1], total[-2]) and _separates(
            problem, comm, apart, 0.0, squares[0], total[-2]
        )
        moves = self._drift.follow(mean)
        if not proven and _Drift.is_steady(moves, squares[0]):
            problem.model.require_no_ray(self._drift.move / moves[0] ** 0.5, comm)
        return float(total[-1]), 0.0, proven

    def answer(self, mean: Floats) -> tuple[Floats, Floats | None]:
        if self._problem.smooth:
            return mean, None
        model = self._problem.model
        model.publish(model.solution)
        return mean * model.unit, None


class Prices:
    """Consensus on the multipliers of the coupling constraints."""

    def __init__(self, problem: CoupledProblem, comm: Communicator) -> None:
        with comm.agreed():
            self.size = problem.model.size
            self._bound, self._inequality = right_side(problem)
        comm.require_same(
            {
                "the coupling's rows": self._inequality.tolist(),
                "limit and demand": self._bound.tolist(),
            }
        )
        # Zero may meet an inequality, however far off its limit is.
        demand = np.where(self._inequality, np.minimum(self._bound, 0), self._bound)
        problem.model.prepare(comm, np.abs(demand) / comm.size)
        self._bound = self._bound / problem.model.unit
        self._problem, self.share, self._most_used = problem, self._bound / comm.size, 0.0
        self._used = self._excess = self._total = np.zeros(self.size)
        self._drift = _Drift(self.size)

    def first_penalty(self, comm: Communicator) -> float:
        return comm.size / self._problem.model.curvature(comm)

    def step(self, linear: Floats, weight: float) -> Floats:
        self._used = self._problem.model.proximal(-linear, 1 / weight)
        return (self._used + linear) / weight

    def project(self, y: Floats) -> Floats:
        return np.where(self._inequality, np.maximum(y, 0), y)

    def assess(self, comm: Communicator, x: Floats) -> tuple[float, float, bool]:
        used, model = self._used, self._problem.model
        own = self._drift.follow(used)
        sums = comm.sum_of(lambda: np.r_[own, used, used @ used, model.value()], self.size + 5)
        moves, total = sums[:3], sums[3:]
        excess, before = self.project(total[:-2] - self._bound), self._excess
        self._excess = excess
        # The use may tend to zero, so it is measured against the most there has been.
        self._most_used = max(self._most_used, total[-2])
        square = float(excess @ excess)
        scale = max(total[-2], 1e-2 * self._most_used, square, 1e-300)
        # The coupling cannot be met if even the least use, priced by the excess, is too much.
        proven = _settled(square, float(np.sum((excess - before) ** 2)), scale) and _separates(
            self._problem,
            comm,
            excess,
            float(excess @ np.where(excess != 0, self._bound, 0.0)),
            square,
            scale,
        )
        # The agents' rays must together keep to the coupling, however far off its limit is.
        towards = self.project(total[:-2] - self._total)[np.isfinite(self._bound)]
        self._total = total[:-2]
        if not proven and _Drift.is_steady(moves, square + float(towards @ towards)):
            model.require_no_ray(self._drift.move / moves[0] ** 0.5, comm)
        return float(total[-1]), (square / scale) ** 0.5, proven

    def answer(self, mean: Floats) -> tuple[Floats, Floats | None]:
        model = self._problem.model
        return model.publish(model.solution), mean / model.unit


def _settled(square: float, change: float, scale: float) -> bool:
    """Whether a violation is real and has stopped changing; all three are squared lengths."""
    return bool(square > 1e-12 * scale and change <= 1e-4 * square)


def _separates(
    problem: ConsensusProblem | CoupledProblem,
    comm: Communicator,
    direction: Floats,
    offset: float,
    square: float,
    scale: float,
) -> bool:
    """Whether the agents' least ``direction'shared`` add up to clearly more than `offset`.

    Only points up to 10,000 times as large as the present ones are considered, so that rounding
    in the direction cannot make the least value infinite.
    """
    length, reach = square**0.5, 1e4 * scale**0.5
    least = comm.sum_of(lambda: np.array([problem.model.least_along(direction / length, reach)]), 1)
    return bool(least[0] - offset / length > 0.1 * length)
