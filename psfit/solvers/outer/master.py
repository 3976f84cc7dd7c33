"""The master problem: a mixed-integer model that lies below the objective on unvisited supports.

It has an indicator d for each group and, unless it is in the indicators alone, x and a variable
for each term of the objective. Inside, the objective is in units of `scale` and x of `unit`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from psfit.kernels.arrays import Floats, Indices
from psfit.kernels.lazy import cached_property
from psfit.problems.sparsity import Sparsity
from psfit.solvers.bounds.dual import Minorant
from psfit.solvers.outer.mip import Mip, Monitor, Outcome
from psfit.solvers.outer.subproblems import Cut, Halfspace

# The solvers meet constraints to about this much, so their bounds are lowered by it.
_SLACK = 2e-6
# Without a known floor, the objective is kept above minus this many times its scale.
_DEPTH = 1e7
# A cut with a larger number is left out, which can only weaken the bound.
_LARGEST = 1e12


@dataclass(frozen=True, eq=False)
class Proposal:
    """How a solve ended; if at an optimum, its groups, and its x if it has one."""

    bound: float
    nodes: int
    groups: Indices | None = None
    x: Floats | None = None


def bounded_by(total: Minorant, best: float, sparsity: Sparsity) -> Sparsity:
    """The set with the bounds M that hold wherever a minorant is at most `best`.

    With ``m`` the minorant's lowest point, ``curvature (x - m)^2 / 2`` cannot exceed what the
    other coordinates leave at their best.
    """
    curved, middle = total.curvature > 0, total.lowest_point()
    lowest = sparsity.clipped(middle)
    slack = max(best - total(lowest), 0.0) + 1e-9 * abs(best)
    reach = np.sqrt(2 * slack / np.where(curved, total.curvature, 1.0) + (lowest - middle) ** 2)
    box = np.where(curved, [middle - reach, middle + reach], [[-np.inf], [np.inf]])
    return sparsity.within(np.array([box[0].clip(max=0), box[1].clip(min=0)]))


class Master:
    """`formulation` is "big-m", "sos1" or "indicators"."""

    def __init__(
        self,
        mip: Mip,
        formulation: str,
        sparsity: Sparsity,
        *,
        floor: float,
        scale: float,
        unit: Floats,
    ) -> None:
        # Only SCIP has the methods beyond `Mip`, and only it is given the work that needs them.
        self._mip: Any = mip
        self._sparsity, self._scale, self._unit = sparsity, scale, unit
        self._floor, self._has_floor = max(floor / scale, -_DEPTH), floor / scale > -_DEPTH
        self._objective = mip.variable(self._floor, np.inf)
        forced = sparsity.n_forced
        self._on = np.array(
            [mip.variable(g < forced, 1, binary=True) for g in range(len(sparsity))]
        )
        self._owner = np.repeat(self._on, sparsity.sizes)
        # A larger support is never worse, so only the full ones need be considered.
        for sign in (1.0, -1.0):
            self._row(self._on, np.full(len(self._on), sign), sign * sparsity.k)
        self._x = np.zeros(0, np.intp) if formulation == "indicators" else self._linked(formulation)
        self._terms: list[int] = []
        self._has_squares = False

    def _linked(self, formulation: str) -> Indices:
        mip, box = self._mip, self._sparsity.box
        sides = np.full((2, len(self._owner)), [[-np.inf], [np.inf]]) if box is None else box
        variables = []
        for on, (lower, upper) in zip(self._owner, (sides / self._unit).T.tolist(), strict=True):
            variables.append(x := mip.variable(lower, upper))
            if formulation == "big-m":
                self._row([x, on], [1.0, -lower], 0.0)
                self._row([x, on], [-1.0, upper], 0.0)
            else:
                off = mip.variable(0, 1, binary=True)
                self._row([off, on], [1.0, 1.0], 1.0)
                mip.exclusive(x, off)
        return np.array(variables)

    @cached_property
    def _squares(self) -> Indices:
        """Variables above ``x^2 / 2``. All second-order cuts share them, and are then linear."""
        squares = np.array([self._mip.variable(0, np.inf) for _ in self._x])
        if hasattr(self._mip, "half_square"):
            for x, square in zip(self._x, squares, strict=True):
                self._mip.half_square(x, square)
        self._has_squares = True
        return squares

    def exclude(self, groups: Indices) -> None:
        """Cut off one full support, whose own optimum is known."""
        self._row(self._on[groups], np.full(len(groups), -1.0), 1.0 - len(groups))

    def add_cuts(self, cuts: list[Cut], *, second_order: bool) -> None:
        """One cut for each term of the objective."""
        if not len(self._x) or not cuts:
            return
        if not self._terms:
            self._terms = [self._mip.variable(-np.inf, np.inf) for _ in cuts]
            self._row([self._objective, *self._terms], [1.0, *[-1.0] * len(cuts)], 0.0)
        for term, cut in zip(self._terms, cuts, strict=True):
            own = cut.minorant if second_order else cut.linearised()
            variables, weights = [term, *self._x], [self._scale, *(-self._unit * own.linear)]
            if own.curvature.any():
                variables += [*self._squares]
                weights += [*(-(self._unit**2) * own.curvature)]
            if np.abs([*weights, own.constant]).max() < _LARGEST * self._scale:
                self._row(variables, np.array(weights) / self._scale, own.constant / self._scale)
        if second_order:
            self.support_squares(cuts[0].point)

    def support_squares(self, x: Floats) -> None:
        """Add the tangents of the squares at x, which vanish with their indicators."""
        for j in np.flatnonzero(np.abs(x) > 1e-6 * self._unit) if self._has_squares else ():
            touch = x[j] / self._unit[j]
            self._row([self._squares[j], self._x[j], self._owner[j]], [1, -touch, touch**2 / 2], 0)

    def add_indicator_cut(self, total: Minorant) -> None:
        """``objective >= constant - sum_g gain_g d_g``, from a minorant of the whole objective."""
        gains, constant = total.gains(self._sparsity) / self._scale, total.constant / self._scale
        forced = self._sparsity.n_forced
        constant -= gains[:forced].sum()
        if self._floor < constant < _LARGEST:
            # Any gain that reaches the floor by itself says the same.
            weights = np.minimum(gains[forced:], constant - self._floor)
            self._row([self._objective, *self._on[forced:]], [1.0, *weights], constant)

    def add_halfspaces(self, halfspaces: list[Halfspace]) -> None:
        for normal, offset in halfspaces if len(self._x) else ():
            self._row(self._x, -normal * self._unit / self._unit.max(), -offset / self._unit.max())

    def solve(
        self,
        cutoff: float,
        monitor: Monitor,
        lazy: Callable[[Proposal], float | None] | None = None,
    ) -> Proposal:
        """The best support by the cuts so far; or with `lazy`, one tree over all of them."""

        def watch(bound: float, nodes: int) -> bool:
            return monitor(self._proposal(Outcome(bound, nodes), cutoff).bound, nodes)

        def at_integer_point(values: Floats) -> float | None:
            nonlocal cutoff
            assert lazy
            if (limit := lazy(self._proposal(Outcome(-np.inf, 0, values), cutoff))) is None:
                return None
            cutoff = limit
            return self._limit(cutoff)

        if self._limit(cutoff) < self._floor:
            return Proposal(self._floor * self._scale, 0)
        if lazy:
            outcome = self._mip.solve_lazily(self._limit(cutoff), watch, at_integer_point)
        else:
            outcome = self._mip.solve(self._limit(cutoff), watch)
        return self._proposal(outcome, cutoff)

    def _limit(self, cutoff: float) -> float:
        return cutoff / self._scale + _SLACK

    def _proposal(self, outcome: Outcome, cutoff: float) -> Proposal:
        bound = min((outcome.bound - _SLACK) * self._scale, cutoff)
        if not self._has_floor and outcome.bound < self._floor / 2:
            bound = -np.inf
        if (values := outcome.values) is None:
            return Proposal(bound, outcome.nodes)
        x = values[self._x] * self._unit if len(self._x) else None
        return Proposal(bound, outcome.nodes, np.flatnonzero(values[self._on] > 0.5), x)

    def _row(self, variables: Any, weights: Any, limit: float) -> None:
        kept = np.flatnonzero(weights)
        pair = (np.asarray(values)[kept].tolist() for values in (variables, weights))
        self._mip.at_least(*pair, float(limit))
