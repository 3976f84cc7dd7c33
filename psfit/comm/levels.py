"""Ranks on several nodes: sums within each node first, and then between the nodes' leaders."""

import copy
from numbers import Integral
from typing import Any, TypeVar

import numpy as np

from psfit.comm.base import Communicator, Links, Traffic
from psfit.kernels.arrays import Floats
from psfit.kernels.host import Device

T = TypeVar("T")


def leaders_of(world: Communicator, ranks_per_node: Any = None) -> list[int]:
    """For every rank, the first of its node: of its host, or of its run of ranks. Collective."""
    world.require_same({"ranks_per_node": ranks_per_node})
    with world.agreed():
        count = 1 if ranks_per_node is None else ranks_per_node
        if not isinstance(count, Integral) or count < 1 or world.size % count:
            raise ValueError(
                f"ranks_per_node must be an integer that divides the {world.size} ranks, "
                f"not {ranks_per_node!r}"
            )
    if ranks_per_node is None:
        return world.nodes()
    return [rank - rank % ranks_per_node for rank in range(world.size)]


def split_by_node(world: Communicator, leaders: list[int]) -> tuple[Communicator, Communicator]:
    """This rank's node, and the leaders; a rank that is none must not use those. Collective."""
    follows = [int(rank != leader) for rank, leader in enumerate(leaders)]
    return world.split(leaders), world.split(follows)


class TwoLevels(Communicator):
    """Only a node's first rank sends sums and broadcasts to other nodes.

    `traffic` counts each exchange once, as on one level, and its `levels` count the steps.
    """

    def __init__(self, world: Communicator, node: Communicator, leaders: Communicator) -> None:
        super().__init__()
        self.world, self.node, self.leaders = parts = [copy.copy(c) for c in (world, node, leaders)]
        self.rank, self.size, self.leads = world.rank, world.size, node.rank == 0
        levels = self.traffic.levels = {"within nodes": Traffic(), "between nodes": Traffic()}
        for part, traffic in zip(parts, (self.traffic, *levels.values()), strict=True):
            part.traffic, part.clock = traffic, self.clock

    @classmethod
    def of(cls, world: Communicator, ranks_per_node: Any = None) -> "TwoLevels":
        """Collective."""
        return cls(world, *split_by_node(world, leaders_of(world, ranks_per_node)))

    def afresh(self) -> "TwoLevels":
        return TwoLevels(self.world, self.node, self.leaders)

    def sum(self, array: Floats) -> Floats:
        self.count(8 * array.size)
        total = self.node.sum_to_root(array)
        return self.node.sum(self.leaders.sum(total) if self.leads else np.zeros(array.shape))

    def sum_singles(self, array: Any) -> Any:
        self.count(array.nbytes)
        total = self.node.sum_singles(array)
        return self.node.broadcast(self.leaders.sum_singles(total) if self.leads else None)

    def sum_to_root(self, array: Floats) -> Floats:
        self.count(8 * array.size)
        total = self.node.sum_to_root(array)
        return self.leaders.sum_to_root(total) if self.leads else total

    def broadcast(self, value: T) -> T:
        before = self.leaders.traffic.bytes
        value = self.leaders.broadcast(value) if self.leads else value
        self.count(self.leaders.traffic.bytes - before)
        return self.node.broadcast(value)

    def collect(self, value: T) -> list[T]:
        return self.world.collect(value)

    def union(self, items: set[T]) -> set[T]:
        return self.world.union(items)

    def share_of_cores(self) -> int:
        return self.world.share_of_cores()

    def nodes(self) -> list[int]:
        return self.world.nodes()

    def split(self, colours: list[int]) -> Communicator:
        return self.world.split(colours)

    def use_device(self, device: Device) -> None:
        self.world.use_device(device)  # NCCL and MPI know the nodes themselves
        self.gpu_sums = self.world.gpu_sums

    def links(self, neighbours: list[int]) -> Links:
        return self.world.links(neighbours)
