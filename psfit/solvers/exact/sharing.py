"""Ranks that each hold the Gram matrix share out a tree, whose open nodes stay on rank 0."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from psfit.comm.base import Communicator
from psfit.comm.coordinator import Coordinator
from psfit.solvers.bounds.nodes import Candidate, Node
from psfit.solvers.bounds.objective import Objective
from psfit.solvers.bounds.tree import Tree

# In a round, a rank gets up to this many nodes, and spends this much counted work below them.
_HAND, _ROUND_WORK = 64, 1e8


@dataclass(frozen=True, eq=False)
class _Deal:
    hands: list[list[Node]]
    best: Candidate
    gap: float
    #: For each rank.
    room: float
    most_nodes: float
    seconds: float


class SharedTree:
    """Every rank serves its `routines`, and rank 0 calls `round`."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._objective: Objective | None = None

    def routines(self) -> dict[str, Callable[..., Any]]:
        """The requests that a coordinator can make, by name."""
        return {"hold": self._hold, "explore": self._explore}

    def round(
        self, tree: Tree, coordinator: Coordinator, most_nodes: float, seconds: float
    ) -> None:
        """Deal out the best nodes, and take back what is left of them."""
        size = self._comm.size
        if self._objective is None:
            coordinator.together("hold", tree.objective)
        nodes = [tree.open.pop() for _ in range(min(len(tree.open), _HAND * size))]
        hands = [nodes[rank::size] for rank in range(size)]
        deal = _Deal(hands, tree.best, tree.gap, tree.open.room / size, most_nodes / size, seconds)
        for left, best, floor, n_nodes in coordinator.together("explore", deal):
            tree.offer(best)
            tree.floor, tree.n_nodes = min(tree.floor, floor), tree.n_nodes + n_nodes
            for node in reversed(left):
                tree.open.push(node)
        tree.open.settle()

    def _hold(self, objective: Objective) -> None:
        self._objective = objective

    def _explore(self, deal: _Deal) -> list[tuple[list[Node], Candidate, float, int]]:
        objective, hand = self._objective, deal.hands[self._comm.rank]
        assert objective is not None
        with self._comm.agreed():
            tree = Tree(objective, deal.best, deal.gap, deal.room + sum(n.nbytes for n in hand))
            for node in reversed(hand):
                tree.open.push(node)
            end, deadline = objective.spent + _ROUND_WORK, time.perf_counter() + deal.seconds
            while tree.open and objective.spent < end and tree.n_nodes + 1 <= deal.most_nodes:
                tree.step(lambda work: time.perf_counter() < deadline)
                if time.perf_counter() >= deadline:
                    break
            left = [tree.open.pop() for _ in range(len(tree.open))]
        return self._comm.collect((left, tree.best, tree.floor, tree.n_nodes))
