"""Ranks connected by MPI, which starts only when it is asked for."""

import pickle
import sys
from collections import Counter
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import numpy as np

from psfit.comm import messages
from psfit.comm.base import Communicator, Links
from psfit.comm.clock import BULK_BYTES
from psfit.comm.gpu_sums import choose_gpu_sums
from psfit.comm.launch import (
    MPIUnavailableError,
    abort_job_on_uncaught_error,
    launcher_size,
    leave_the_shells_step,
    mark_shared,
)
from psfit.comm.levels import TwoLevels, split_by_node
from psfit.comm.messages import packed, pieces
from psfit.kernels import threads
from psfit.kernels.arrays import Floats
from psfit.kernels.host import Device

T = TypeVar("T")

# A broadcast begins with this many bytes: its length, and then as much of it as fits.
_FIRST_BYTES, _LENGTH_BYTES = 1024, 8


def load_mpi() -> Any:
    """Start MPI and return ``mpi4py.MPI``."""
    if "mpi4py.MPI" not in sys.modules:
        leave_the_shells_step()
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        message = (
            "no MPI library could be loaded. On a laptop run `pip install mpich`, which is "
            "psfit's `mpich` extra; on a cluster load the site's MPI module"
        )
        raise MPIUnavailableError(message) from error
    return MPI


def library_name() -> str:
    """The first line of the MPI library's description of itself."""
    return " ".join(load_mpi().Get_library_version().splitlines()[0].strip("\0").split())


def connect(comm: Any) -> Communicator:
    """A communicator, with a fresh traffic count, for None, "world" or an mpi4py communicator.

    The first call for an mpi4py communicator is collective.
    """
    if comm is None:
        return Communicator()
    if isinstance(comm, Communicator):  # from run_agents
        return comm.afresh() if comm.size > 1 else Communicator()
    if isinstance(comm, str) and comm == "world":
        comm = load_mpi().COMM_WORLD
        if comm.size == 1 and launcher_size() > 1:
            raise mark_shared(
                MPIUnavailableError(
                    "the launcher started several ranks, but each is alone in "
                    f"{library_name()}. The launcher belongs to another MPI: use the mpirun "
                    "that came with this library (`psfit doctor` shows both), or give srun the "
                    "library's --mpi, which is pmix for Open MPI and pmi2 for MPICH"
                )
            )
    elif not hasattr(comm, "Allreduce"):
        raise ValueError(f"comm must be None, 'world' or an mpi4py communicator, not {comm!r}")
    if comm.size == 1:
        return Communicator()
    world = MPICommunicator(comm)
    leaders = world.nodes()
    flat = len(set(leaders)) in (1, world.size)
    return world if flat else TwoLevels(world, *split_by_node(world, leaders))


@dataclass
class _Splits:
    """What an mpi4py communicator keeps until it is freed, since splits are slow and scarce."""

    #: The ranks on this host, and for every rank the lowest on its own.
    host: Any
    nodes: list[int]
    #: A duplicate, on which messages between two ranks cannot be mistaken for the user's.
    private: Any
    by_colours: dict[tuple[int, ...], Any] = field(default_factory=dict)

    @classmethod
    def of(cls, comm: Any) -> "_Splits":
        """Collective, the first time."""
        if (splits := comm.Get_attr(_splits_key())) is None:
            host = comm.Split_type(load_mpi().COMM_TYPE_SHARED, comm.rank)
            splits = cls(host, comm.allgather(host.bcast(comm.rank)), _unlimited(comm.Dup()))
            comm.Set_attr(_splits_key(), splits)
        return splits

    def free(self) -> None:
        for part in (self.host, self.private, *self.by_colours.values()):
            part.Free()


@cache
def _splits_key() -> int:
    return load_mpi().Comm.Create_keyval(delete_fn=lambda comm, key, splits: splits.free())


def _unlimited(comm: Any) -> Any:
    """The same communicator, whose pickles may exceed 2 GiB."""
    from mpi4py.util import pkl5

    return pkl5.Intracomm(comm)


class MPICommunicator(Communicator):
    """The ranks of an mpi4py communicator."""

    def __init__(self, comm: Any) -> None:
        super().__init__()
        self._mpi = load_mpi()
        self._comm = comm
        self.rank, self.size = comm.rank, comm.size
        abort_job_on_uncaught_error()

    def sum(self, array: Floats) -> Floats:
        return self._sum_in_place(np.ascontiguousarray(array, dtype=np.float64))

    def sum_singles(self, array: Any) -> Any:
        return self._sum_in_place(array)

    def _sum_in_place(self, array: Any) -> Any:
        with self._summing(array):
            for piece in pieces(array):
                self._comm.Allreduce(self._mpi.IN_PLACE, piece)
        return array

    def sum_to_root(self, array: Floats) -> Floats:
        array = np.ascontiguousarray(array, dtype=np.float64)
        with self._summing(array):
            for piece in pieces(array):
                self._comm.Reduce(*((piece, None) if self.rank else (self._mpi.IN_PLACE, piece)))
        return array

    def _summing(self, array: Floats) -> AbstractContextManager[None]:
        self.count(array.nbytes)
        if bulk := array.nbytes > BULK_BYTES:
            with self.clock.exchange():
                self._comm.Barrier()
        return self.clock.exchange(bulk=bulk)

    def broadcast(self, value: T) -> T:
        payload = b"" if self.rank else packed(value)
        self.count(len(payload))
        return self._spread(value, payload)

    def _spread(self, value: T, payload: bytes) -> T:
        room = _FIRST_BYTES - _LENGTH_BYTES
        first = bytearray(len(payload).to_bytes(_LENGTH_BYTES) + payload[:room].ljust(room))
        with self.clock.exchange():
            self._comm.Bcast(first)
        if (size := int.from_bytes(first[:_LENGTH_BYTES])) <= room:
            return pickle.loads(first[_LENGTH_BYTES:]) if self.rank else value
        with self.clock.exchange(bulk=size > BULK_BYTES):
            whole = self._bytes_of(0, payload, size)
        return pickle.loads(whole) if self.rank else value

    def _bytes_of(self, root: int, payload: bytes, size: int) -> Any:
        """The payload of `root`, whose size every rank knows."""
        whole = np.frombuffer(payload, np.uint8) if self.rank == root else np.empty(size, np.uint8)
        for piece in pieces(whole):
            self._comm.Bcast(piece, root)
        return whole

    def collect(self, value: T) -> list[T]:
        payload, lengths = packed(value), np.empty(self.size, np.int64)
        self.count(len(payload))
        with self.clock.exchange():
            self._comm.Allgather(np.array([len(payload)], np.int64), lengths)
            starts = [0, *accumulate(sizes := lengths.tolist())]
            if starts[-1] > messages.MOST_BYTES:
                parts = [self._bytes_of(root, payload, size) for root, size in enumerate(sizes)]
            else:
                self._comm.Allgatherv(payload, (whole := bytearray(starts[-1]), sizes))
                parts = [memoryview(whole)[start:end] for start, end in pairwise(starts)]
        return list(map(pickle.loads, parts))

    def union(self, items: set[T]) -> set[T]:
        self.count(len(packed(items)))
        private, merged, step = _Splits.of(self._comm).private, set(items), 1
        with self.clock.exchange():  # merged up a binomial tree
            while step < self.size and not self.rank & step:
                if self.rank + step < self.size:
                    merged |= private.recv(source=self.rank + step)
                step *= 2
            if self.rank:
                private.send(merged, self.rank - step)
        return self._spread(merged, b"" if self.rank else packed(merged))

    def nodes(self) -> list[int]:
        return list(_Splits.of(self._comm).nodes)

    def split(self, colours: list[int]) -> Communicator:
        known, key = _Splits.of(self._comm).by_colours, tuple(colours)
        if key not in known:
            known[key] = self._comm.Split(colours[self.rank], self.rank)
        return MPICommunicator(known[key]) if known[key].size > 1 else Communicator()

    def use_device(self, device: Device) -> None:
        self.gpu_sums = choose_gpu_sums(self, self._mpi, self._comm, device)

    def links(self, neighbours: list[int]) -> Links:
        graph = self._comm.Create_dist_graph_adjacent(neighbours, neighbours, reorder=False)
        # The collective counts all of a rank's messages together, so long ones go on their own.
        direct, most = _unlimited(graph), messages.MOST_BYTES // self.size
        self.count(0)

        def exchange(outgoing: list[bytes]) -> list[bytes]:
            self.count(sum(map(len, outgoing)))
            with self.clock.exchange():
                short = graph.neighbor_alltoall([m if len(m) <= most else None for m in outgoing])
                pairs = zip(outgoing, neighbours, strict=True)
                sending = [direct.isend(m, other) for m, other in pairs if len(m) > most]
                pairs = zip(short, neighbours, strict=True)
                arrived = [direct.recv(source=other) if m is None else m for m, other in pairs]
                for request in sending:
                    request.wait()
            return arrived

        return Links(exchange, graph.Free)

    def share_of_cores(self) -> int:
        # A core is split among the ranks that may use it, so pinned ranks keep all of theirs.
        host, mine = MPICommunicator(_Splits.of(self._comm).host), threads.usable_cores()
        host.traffic, host.clock = self.traffic, self.clock
        users = Counter(core for cores in host.collect(mine) for core in cores)
        return max(1, int(sum(1 / users[core] for core in mine) + 1e-9))
