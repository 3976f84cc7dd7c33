"""Ranks in a grid: rows of X across nodes, and its columns across the ranks of a node."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from psfit.comm.base import Communicator, Links, Subgroup
from psfit.comm.levels import TwoLevels, leaders_of, split_by_node
from psfit.comm.mpi import connect
from psfit.kernels.arrays import Floats
from psfit.kernels.device import to_host
from psfit.kernels.host import Device

T = TypeVar("T")


class Grid:
    """Ranks that each hold a block of X. Pass it to an estimator as `comm`. Collective.

    The ranks of a node hold the same rows, with the same y and weights, and consecutive ranges
    of the columns in the order of their ranks.

    Parameters
    ----------
    comm : "world", an mpi4py communicator, or the one from `run_agents`
    ranks_per_node : int, optional
        Treat each run of this many consecutive ranks as a node. By default nodes are hosts.

    Attributes
    ----------
    rank, size : int
    shape : (int, int)
        The number of nodes, and of ranks on this one.
    position : (int, int)
        This rank's node, and its place on that node.
    """

    rank: int
    size: int
    shape: tuple[int, int]
    position: tuple[int, int]
    _parts: tuple[Communicator, Communicator, Communicator]

    def __init__(self, comm: Any = "world", *, ranks_per_node: int | None = None) -> None:
        world = connect(comm)
        world = world.world if isinstance(world, TwoLevels) else world
        leaders = leaders_of(world, ranks_per_node)
        own, distinct = leaders[world.rank], sorted(set(leaders))
        self.rank, self.size = world.rank, world.size
        self.shape = len(distinct), leaders.count(own)
        self.position = distinct.index(own), leaders[: world.rank].count(own)
        self._parts = world, *split_by_node(world, leaders)

    def block(self, n_samples: int, n_features: int) -> tuple[slice, slice]:
        """This rank's rows and columns in an even split of a matrix of this shape."""
        sizes = zip((n_samples, n_features), self.position, self.shape, strict=True)
        rows, columns = (slice(n * i // parts, n * (i + 1) // parts) for n, i, parts in sizes)
        return rows, columns

    def __repr__(self) -> str:
        return f"<Grid of {self.shape[0]} x {self.shape[1]} ranks>"


def connect_any(comm: Any) -> Communicator:
    """`connect`, which also takes a `Grid`."""
    if not isinstance(comm, Grid):
        return connect(comm)
    world, node, leaders = comm._parts
    if comm.shape[0] == comm.size:
        return connect(world)
    return GridCommunicator(world, node, leaders, comm.shape[0])


class GridCommunicator(Communicator):
    """The ranks of a node compute the same sums over its rows, so only its first one's count."""

    def __init__(
        self, world: Communicator, node: Communicator, leaders: Communicator, n_nodes: int
    ) -> None:
        super().__init__()
        self._world, node, self._leaders = parts = [copy.copy(c) for c in (world, node, leaders)]
        for part in parts:
            part.traffic, part.clock = self.traffic, self.clock
        self.rank, self.size, self._n_nodes = world.rank, world.size, n_nodes
        self.node, self._leads = Subgroup(node), node.rank == 0
        self.subgroups = (self.node,)

    @property
    def n_shards(self) -> int:
        return self._n_nodes

    def sum(self, array: Floats) -> Floats:
        total = self._leaders.sum(array) if self._leads else np.zeros(array.shape)
        return self.node.comm.sum(total)

    def sum_to_root(self, array: Floats) -> Floats:
        return self._leaders.sum_to_root(array) if self._leads else array

    def broadcast(self, value: T) -> T:
        return self._world.broadcast(value)

    def collect(self, value: T) -> list[T]:
        return self._world.collect(value)

    def union(self, items: set[T]) -> set[T]:
        return self._world.union(items)

    def by_shard(self, value: T) -> tuple[list[T], int]:
        leader, values = self.node.comm.broadcast(self.rank), self.collect([value] * self._leads)
        return [part[0] for part in values if part], sum(map(len, values[:leader]))

    def share_of_cores(self) -> int:
        return self._world.share_of_cores()

    def nodes(self) -> list[int]:
        return self._world.nodes()

    def links(self, neighbours: list[int]) -> Links:
        return self._world.links(neighbours)

    def use_device(self, device: Device) -> None:
        for part, takes_part in ((self.node.comm, True), (self._leaders, self._leads)):
            # An error is shared within the part first, and here with the other parts.
            with self._world.agreed():
                if takes_part:
                    part.use_device(device)

    def answer(self, compute: Callable[[], Floats]) -> Floats:
        with self.agreed():
            part = compute()
            part = self._leaders.outgoing(part) if self._leads else part
        total = self._leaders.sum_in_place(part, to_root=True) if self._leads else part
        return total if self.rank else to_host(total)
