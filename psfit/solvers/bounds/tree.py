"""Branch and bound over supports."""

from dataclasses import replace
from functools import partial

import numpy as np

from psfit.kernels.arrays import TIE, Floats, Indices, top_k
from psfit.solvers.bounds.constrained import ConstrainedObjective
from psfit.solvers.bounds.gram import GramObjective
from psfit.solvers.bounds.least_squares import LeastSquares
from psfit.solvers.bounds.nodes import Candidate, Coefficients, Node, OpenNodes, Verdict
from psfit.solvers.bounds.objective import Affords, Aim, Bounder, Objective
from psfit.solvers.bounds.perspective import perspective_verdict

# With one slot and this few groups for it, their fits cost less than more relaxations.
_FEW_LEAVES = 24
# Counted work for the bookkeeping of a node.
_NODE_WORK = 6e4


def cutoff_for(best: float, gap: float, rounding: float) -> float:
    """The bound that proves the objective `best` to within `gap`, with a little to spare."""
    slack = max(0.999 * gap * abs(best) - rounding, TIE * abs(best) + rounding)
    return best - slack if best < np.inf else best


class Tree:
    """Every support is in an open node, or has an objective of at least `floor`."""

    def __init__(self, objective: Objective, best: Candidate, gap: float, capacity: float) -> None:
        self.objective, self.best, self.gap = objective, best, gap
        self.open, self.floor, self.n_nodes = OpenNodes(capacity), np.inf, 0
        self._bounders: list[Bounder] = [partial(perspective_verdict, objective)]
        if isinstance(objective, ConstrainedObjective):
            self._bounders = [objective.verdict]
        elif isinstance(objective, GramObjective):
            self._bounders = LeastSquares(objective).bounders()
        #: With least sizes, a support may be worse than a part of it.
        self._is_monotone = objective.sparsity.min_size is None

    @property
    def bound(self) -> float:
        """No support has a lower objective."""
        return min(self.floor, self.open.least(), self.best.objective)

    @property
    def cutoff(self) -> float:
        """The bound at which a node is closed."""
        return cutoff_for(self.best.objective, self.gap, self.objective.rounding)

    def offer(self, candidate: Candidate) -> None:
        """Keep a model if it is really better than the best."""
        if candidate.objective < cutoff_for(self.best.objective, 0.0, self.objective.rounding):
            self.best = candidate

    def step(self, affords: Affords) -> None:
        """Close the next open node, or divide it."""
        self._examine(self.open.pop(), affords)
        self.open.settle()

    def _examine(self, node: Node, affords: Affords) -> None:
        sizes = priority = None
        if self._closes(node.bound) or not (admitted := self._admitted(node)):
            return
        node, self.n_nodes = admitted, self.n_nodes + 1
        self.objective.spend(_NODE_WORK)
        for bounder in self._bounders:
            if self._is_leaf(node):
                break
            verdict = bounder(node, Aim(self.best.objective, self.cutoff, affords, sizes))
            if verdict is None:
                continue
            if verdict.sizes is not None:
                sizes, priority = np.zeros((2, len(self.objective.sparsity)))
                sizes[node.free] = verdict.sizes
                priority[node.free] = (
                    verdict.sizes if verdict.priority is None else verdict.priority
                )
            if verdict.suggestion is not None:
                self._try(node, verdict.suggestion, affords)
            if not (narrower := self._screened(node, verdict)):
                return
            node = narrower
        if self._is_leaf(node):
            cutoff = np.inf if self._is_monotone else self.cutoff
            fit = self._fit(np.sort(node.allowed), node.start, cutoff, affords)
            self.offer(fit)
            bound = max(fit.lower, node.bound)
            if self._is_monotone or bound >= self.cutoff or affords(0):
                self.floor = min(self.floor, bound)
            else:  # time ran out among its signs
                self.open.push(replace(node, bound=bound))
            return
        assert sizes is not None
        assert priority is not None
        if affords(3 * self.objective.step_cost(self.objective.sparsity.widest_support)):
            chosen = node.free[top_k(sizes[node.free], node.slots)]
            self._try(node, chosen if self._is_monotone else chosen[sizes[chosen] > 0], affords)
        if not self._closes(node.bound):
            self._branch(node, priority[node.free])

    def _is_leaf(self, node: Node) -> bool:
        return node.is_leaf if self._is_monotone else not (node.slots and len(node.free))

    def _admitted(self, node: Node) -> Node | None:
        if (parents := self.objective.sparsity.parents) is not None:
            return node.beside(parents)
        limits = self.objective.sparsity.limits
        return node.within(limits) if limits else node

    def _closes(self, bound: float) -> bool:
        if bound >= self.cutoff:
            self.floor = min(self.floor, bound)
        return bound >= self.cutoff

    def _fit(
        self, groups: Indices, start: Coefficients, cutoff: float, affords: Affords
    ) -> Candidate:
        if isinstance(self.objective, ConstrainedObjective):
            return self.objective.fit_within(groups, start, cutoff, affords)
        return self.objective.fit(groups, start, cutoff)

    def _try(self, node: Node, chosen: Indices, affords: Affords) -> None:
        groups = np.sort(self.objective.sparsity.admitted(np.concatenate([node.inside, chosen])))
        if not np.array_equal(groups, self.best.groups):
            self.offer(self._fit(groups, node.start, self.best.objective, affords))

    def _screened(self, node: Node, verdict: Verdict) -> Node | None:
        """The node without the supports that a verdict rules out; None if that is all of them."""
        bound = verdict.bound if verdict.bound > node.bound else node.bound
        if self._closes(bound):
            return None
        taken, dropped = (
            self._ruled_out(bounds, len(node.free)) for bounds in (verdict.without, verdict.within)
        )
        slots = node.slots - int(taken.sum())
        if slots < 0 or (taken & dropped).any():
            return None
        inside, free = (
            np.concatenate([node.inside, node.free[taken]]),
            node.free[~(taken | dropped)],
        )
        return self._admitted(Node(inside, free, slots, bound, verdict.start or node.start))

    def _ruled_out(self, bounds: Floats | None, size: int) -> np.ndarray:
        if bounds is None:
            return np.zeros(size, dtype=bool)
        out = bounds >= self.cutoff
        self.floor = min(self.floor, float(bounds[out].min(initial=np.inf)))
        return out

    def _branch(self, node: Node, sizes: Floats) -> None:
        """On the group that matters most, since the node without it is the likeliest to close."""
        places = [int(np.argmax(sizes >= sizes.max() * (1 - TIE)))]
        if node.slots == 1 and len(node.free) <= _FEW_LEAVES:
            places = np.argsort(sizes, kind="stable").tolist()
        free = np.delete(node.free, places)
        if len(free) or not self._is_monotone:
            self.open.push(replace(node, free=free))
        for place in places:
            inside = np.append(node.inside, node.free[place])
            self.open.push(Node(inside, free, node.slots - 1, node.bound, node.start))
