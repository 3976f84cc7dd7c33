"""Bounds for the squared loss that need no ridge: no support beats one that holds it."""

import math
from dataclasses import dataclass

import numpy as np

from psfit import kernels
from psfit.kernels.arrays import DEPENDENT, NOISE, Floats, Indices
from psfit.problems.factor import Cholesky
from psfit.solvers.bounds.dual import is_confined
from psfit.solvers.bounds.gram import GramObjective, uncertainty
from psfit.solvers.bounds.nodes import Node, Verdict
from psfit.solvers.bounds.objective import Aim, Bounder
from psfit.solvers.bounds.perspective import perspective_verdict

# Below this curvature, first-order steps cost more than the perspective adds to the plain fit.
_WEAK_CURVATURE = 1e-3
# Up to this many columns, the fit on all of them is always worth its factorisation.
_CHEAP_COLUMNS = 100
# The work allowed for finishing a node by leaps and bounds, and what is too little to avoid.
_LEAPS_WORK, _NO_WORK = 2e7, 3e5


@dataclass(frozen=True, eq=False)
class LeastSquares:
    """The ways to bound a node of a `GramObjective`."""

    objective: GramObjective

    def bounders(self) -> list[Bounder]:
        """In the order in which to try them."""
        confined = is_confined(self.objective.curvature, self.objective.sparsity)
        boxed = self.objective.sparsity.box is not None
        return [
            *[self._perspective] * confined,
            self._all_allowed,
            *[self._all_within_bounds] * boxed,
            self._leaps,
        ]

    def _perspective(self, node: Node, aim: Aim) -> Verdict | None:
        size = self._columns_in(node.allowed)
        if self._leaps_cost(node) <= _NO_WORK or (self._is_weak() and self._can_fit(size, aim)):
            return None
        return perspective_verdict(self.objective, node, aim)

    def _all_allowed(self, node: Node, aim: Aim) -> Verdict | None:
        """The fit on every allowed column, and each free group's drop cost."""
        objective, sparsity = self.objective, self.objective.sparsity
        places = sparsity.entries(node.allowed)
        wanted = len(places) <= _CHEAP_COLUMNS or (self._is_weak() and node.slots > 1)
        if not (wanted and self._can_fit(len(places), aim)):
            return None
        objective.spend(_factor_cost(len(places)))
        block, linear = objective.block(places), objective.linear[places]
        factor = Cholesky(block)
        coef, root, drop_costs = factor(linear), factor.inverse_root(), np.zeros(len(places))
        drop_costs[factor.kept] = coef[factor.kept] ** 2 / (2 * np.einsum("ij,ij->j", root, root))
        if sparsity.grouped:  # a group's drop cost is at least any of its columns'
            sizes = sparsity.sizes[node.allowed]
            drop_costs = np.maximum.reduceat(drop_costs, np.cumsum(sizes) - sizes)
        drop_costs = drop_costs[len(node.inside) :]
        bound = objective.constant - float(coef @ linear) / 2 - uncertainty(coef)
        if len(factor.kept) < len(places):
            # Another column may stand in for one that leaves.
            sure = objective.is_noise(np.delete(block @ coef - linear, factor.kept))
            return Verdict(bound if sure else -np.inf, sizes=drop_costs)
        without = bound + drop_costs * (1 - 1e-13 * float(np.abs(root).max()) ** 2)
        # Of the slots + 1 most costly groups, one must leave.
        return Verdict(float(np.sort(without)[-node.slots - 1]), without=without, sizes=drop_costs)

    def _all_within_bounds(self, node: Node, aim: Aim) -> Verdict | None:
        size = self._columns_in(node.allowed)
        if size > _CHEAP_COLUMNS or not aim.affords(10 * _factor_cost(size)):
            return None
        fit, sparsity = (
            self.objective.fit(node.allowed, node.start, np.inf),
            self.objective.sparsity,
        )
        sizes = sparsity.lengths(fit.coef.dense(len(sparsity.columns)))[node.free]
        return Verdict(fit.lower, sizes=sizes)

    def _leaps(self, node: Node, aim: Aim) -> Verdict | None:
        """The node's own minimum, if it is small. Bounds on coefficients are left out."""
        objective, sparsity = self.objective, self.objective.sparsity
        budget = _LEAPS_WORK if sparsity.box is None else _NO_WORK
        while budget > _NO_WORK and not aim.affords(budget):
            budget /= 2
        last_column = node.slots == 1 and not sparsity.grouped
        small = self._leaps_cost(node) <= budget * self._hope(node)
        if not (small or last_column or aim.sizes is None):
            return None
        order = (
            np.arange(len(node.free)) if aim.sizes is None else np.argsort(-aim.sizes[node.free])
        )
        free = node.free[order]
        places = sparsity.entries(free)
        value, explained, linear = self._given(node.inside, places)
        diagonal = objective.gram.diagonal()[places]
        pivots, floor = diagonal - np.einsum("ij,ij->j", explained, explained), DEPENDENT * diagonal
        each = np.divide(linear**2, 2 * pivots, out=np.zeros_like(linear), where=pivots > floor)
        gains = sparsity.restrict(free).totals(each)
        sizes = gains[np.argsort(order)] if aim.sizes is None else None
        if last_column:
            bound = value - gains.max() if objective.is_noise(linear[pivots <= floor]) else -np.inf
            return Verdict(bound, sizes=sizes, suggestion=free[[gains.argmax()]])
        if not small:
            return Verdict(-np.inf, sizes=sizes)
        gain, chosen, work = kernels.leaps(
            objective.block(places) - explained.T @ explained,
            linear,
            floor,
            NOISE * objective.constant,
            np.append(0, np.cumsum(sparsity.sizes[free])),
            node.slots,
            value - aim.best if value > -np.inf else np.inf,
            budget,
        )
        objective.spend(work)
        suggestion = free[chosen] if chosen[0] >= 0 else None
        return Verdict(value - gain, sizes=sizes, suggestion=suggestion)

    def _given(self, inside: Indices, places: Indices) -> tuple[float, Floats, Floats]:
        """The objective of the groups `inside`, their part in `places`, and the gradient left."""
        objective, own = self.objective, self.objective.sparsity.entries(inside)
        objective.spend(1e5 + (10 + 3 * len(own)) * len(places))
        block, linear = objective.block(own), objective.linear[own]
        factor = Cholesky(block)
        root = factor.inverse_root()
        explained = root @ objective.gram[own[factor.kept, None], places]
        solved = root @ linear[factor.kept]
        sure = objective.is_noise(np.delete(block @ factor(linear) - linear, factor.kept))
        value = objective.constant - float(solved @ solved) / 2 if sure else -np.inf
        return value, explained, objective.linear[places] - solved @ explained

    def _leaps_cost(self, node: Node) -> float:
        """The work of trying every support, if none were skipped."""
        m, size = len(node.free), self._columns_in(node.free)
        each = 60 * (size / m) ** 3 if self.objective.sparsity.grouped else 3
        return each * min(math.comb(m, node.slots), 10**30) + (4 + node.slots) * size**2

    def _hope(self, node: Node) -> float:
        """How many times less work the leaps can be expected to take."""
        return 1.0 if len(node.free) > 40 or node.slots < 4 else 4.0 ** min(node.slots - 3, 6)

    def _columns_in(self, groups: Indices) -> int:
        return int(self.objective.sparsity.sizes[groups].sum())

    def _is_weak(self) -> bool:
        return bool(self.objective.curvature.max() < _WEAK_CURVATURE)

    def _can_fit(self, size: int, aim: Aim) -> bool:
        return size < self.objective.saturated and aim.affords(_factor_cost(size))


def _factor_cost(size: int) -> float:
    return 1e5 + size**2 * (10 + size / 40)
