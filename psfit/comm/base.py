"""The communicator of a lone process, and the agreements built on any communicator."""

import copy
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import numpy as np

from psfit.comm.clock import BULK_BYTES, Clock
from psfit.comm.launch import TerminatedError, mark_shared, termination
from psfit.kernels import threads
from psfit.kernels.arrays import Floats
from psfit.kernels.device import device_of, to_host
from psfit.kernels.host import Device

T = TypeVar("T")


@dataclass
class Traffic:
    """Collective calls made, and payload bytes that this rank handed to the network."""

    rounds: int = 0
    bytes: int = 0
    #: Where they apply: the parts "within nodes" and "between nodes", and what would pass between
    #: a server and this rank's "clients", in both directions.
    levels: dict[str, "Traffic"] = field(default_factory=dict)

    def __copy__(self) -> "Traffic":
        levels = {name: copy.copy(level) for name, level in self.levels.items()}
        return Traffic(self.rounds, self.bytes, levels)


@dataclass(frozen=True)
class Links:
    """A rank's connections to its neighbours."""

    #: Sends one message to each neighbour, and returns one from each, in the same order.
    exchange: Callable[[list[bytes]], list[bytes]]
    close: Callable[[], None] = lambda: None


class GpuSums(Protocol):
    """A way to add up arrays on GPUs without copying them to the host."""

    name: str
    #: Whether the host has to wait for the device first.
    waits: bool

    def sum(self, array: Any, to_root: bool) -> None:
        """Overwrite a contiguous float64 array with its sum over ranks, perhaps on rank 0 only."""


class PeerFailedError(Exception):
    """Another rank of a subgroup, the argument, has failed. Its error is the one reported."""


class Subgroup:
    """Ranks that may exchange sums inside `Communicator.caught`.

    Each exchange begins with a roll call, after that of any `inner` subgroup. A rank that has
    failed answers the next one from the end of its block, so that the others never wait for it.
    """

    def __init__(self, comm: "Communicator", inner: "Subgroup | None" = None) -> None:
        self.comm, self.rank, self.size, self._inner = comm, comm.rank, comm.size, inner

    def anyone_failed(self, failed: bool) -> bool:
        """One roll call."""
        return bool(self.comm.sum(np.array([float(failed)]))[0])

    def sum(self, array: Floats) -> Floats:
        """The sum over the subgroup, on the array's device. May overwrite `array`."""
        if self.size == 1:
            return array
        part = self.comm.outgoing(array)
        self._call_roll()
        return device_of(array).put(self.comm.sum_in_place(part))

    def collect(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        self._call_roll()
        return self.comm.collect(value)

    def _call_roll(self) -> None:
        if self._inner:
            self._inner._call_roll()
        if self.anyone_failed(False):
            raise PeerFailedError(self)


class Communicator:
    """A single process. Subclasses connect several, by overriding the methods down to `links`."""

    rank = 0
    size = 1
    #: Without this, arrays on a GPU are summed through pinned host buffers.
    gpu_sums: GpuSums | None = None
    #: The subgroups that this rank is in, innermost first.
    subgroups: tuple[Subgroup, ...] = ()
    #: How many numbers of an `answer` can travel with the agreement on its errors.
    _room = 0

    def __init__(self) -> None:
        self.traffic, self.clock = Traffic(), Clock()

    def afresh(self) -> "Communicator":
        """The same ranks, with nothing counted yet."""
        twin = copy.copy(self)
        twin.traffic, twin.clock, twin._room = Traffic(), Clock(), 0
        return twin

    def sum(self, array: Floats) -> Floats:
        """The sum over ranks, on every rank. May overwrite `array`."""
        return array

    def sum_singles(self, array: Any) -> Any:
        """`sum` of a contiguous float32 array, in that precision."""
        return array

    def sum_to_root(self, array: Floats) -> Floats:
        """The sum over ranks, valid on rank 0 only. May overwrite `array`."""
        return array

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""
        return value

    def collect(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        return [value]

    def union(self, items: set[T]) -> set[T]:
        """The items of all ranks. Unlike `collect`, what they share is not received many times."""
        return set[T]().union(*self.collect(items))

    def by_shard(self, value: T) -> tuple[list[T], int]:
        """The value of each shard of rows, in order, and the position of this rank's."""
        return self.collect(value), self.rank

    def share_of_cores(self) -> int:
        """How many of the host's cores fall to this rank."""
        return len(threads.usable_cores())

    def nodes(self) -> list[int]:
        """For every rank, the lowest rank on its host. Collective."""
        return [0] * self.size

    def split(self, colours: list[int]) -> "Communicator":
        """The ranks of this one's colour, given all ranks' colours, in order. Collective."""
        return Communicator()

    def use_device(self, device: Device) -> None:
        """Choose how to sum arrays on each rank's device. Collective."""

    def links(self, neighbours: list[int]) -> Links:
        """Connections to these ranks, each of which names this one in turn. Collective."""
        return Links(lambda messages: [])

    def count(self, payload: int) -> None:
        """Count one round in which this rank sends `payload` bytes."""
        self.traffic.rounds += 1
        self.traffic.bytes += payload

    @property
    def n_shards(self) -> int:
        """Into how many parts the rows are split, which is how many terms a sum has."""
        return self.size

    @property
    def sums_without_waiting(self) -> bool:
        """Whether `sum_in_place` on a GPU only queues work."""
        return self.size == 1 or (self.gpu_sums is not None and not self.gpu_sums.waits)

    def outgoing(self, array: Floats) -> Floats:
        """An array from either device, in the place from which it will be sent."""
        device = device_of(array)
        if device.is_gpu and self.gpu_sums and array.size:
            return device.xp.ascontiguousarray(array)
        return device.get(array)

    def sum_in_place(self, array: Floats, *, to_root: bool = False) -> Floats:
        """`sum` or `sum_to_root` of an array on either device, left on that device."""
        if self.size == 1:
            return array
        device, array = device_of(array), self.outgoing(array)
        if self.gpu_sums is None or isinstance(array, np.ndarray):
            return device.put(self.sum_to_root(array) if to_root else self.sum(array))
        self.count(array.nbytes)
        with self.clock.exchange(bulk=True):
            self.gpu_sums.sum(array, to_root)
        return array

    def answer(self, compute: Callable[[], Floats]) -> Floats:
        """The sum of an array, on rank 0's host; if computing it fails, rank 0 at least raises.

        A rank that has failed does not know the array's size, so the ranks agree on errors first.
        That message has room for an answer as long as the last short one, which saves a round.
        """
        message, part = np.zeros(1 + self._room), np.zeros(0)
        with self.caught() as failures:
            part = self.outgoing(compute())
            if part.size <= self._room:
                message[1 : 1 + part.size] = to_host(part).ravel()
        message[0] = len(failures)
        message = self.sum(message)
        if message[0]:
            raise self.shared_error(*failures)
        rode = part.size <= self._room
        if 0 < part.size < BULK_BYTES // 8 and not self.gpu_sums:
            self._room = part.size
        if rode:
            return message[1 : 1 + part.size].reshape(part.shape)
        total = self.sum_in_place(part, to_root=True)
        return total if self.rank else to_host(total)

    def sum_of(self, compute: Callable[[], Floats], size: int) -> Floats:
        """The sum over ranks of a vector; if computing it fails anywhere, the error everywhere."""
        part = np.zeros(size)
        with self.caught() as failures:
            part = compute()
        total = self.sum(np.append(part, len(failures)))
        if total[-1]:
            raise self.shared_error(*failures)
        return total[:-1]

    @contextmanager
    def caught(self) -> Iterator[list[Exception]]:
        """Put an error in the block into the list, for the caller to report in its next sum.

        A lone process raises it. The block itself may communicate only through `subgroups`.
        """
        failures: list[Exception] = []
        try:
            yield failures
            if termination.is_set() and self.size > 1:
                raise TerminatedError
        except Exception as error:
            if self.size == 1:
                raise
            failures.append(error)
        unanswered = self.subgroups
        if failures and isinstance(failures[0], PeerFailedError):
            unanswered = unanswered[unanswered.index(failures[0].args[0]) + 1 :]
        for subgroup in unanswered:
            if subgroup.anyone_failed(bool(failures)) and not failures:
                failures.append(PeerFailedError(subgroup))

    def subgroup(self) -> Subgroup:
        """The subgroup of all ranks. Every rank must first ask for it at the same point."""
        if not self.subgroups or self.subgroups[-1].comm is not self:
            self.subgroups = (*self.subgroups, Subgroup(self, *self.subgroups))
        return self.subgroups[-1]

    def agreed(self) -> AbstractContextManager[None]:
        """Make an error in the block, on any rank, the same error on every rank.

        The block itself may communicate only through `subgroups`.
        """
        return nullcontext() if self.size == 1 else self._agreed()

    @contextmanager
    def _agreed(self) -> Iterator[None]:
        with self.caught() as failures:
            yield
        if self.sum(np.array([float(len(failures))]))[0]:
            raise self.shared_error(*failures)

    def from_rank_0(self, compute: Callable[[], T]) -> T:
        """What rank 0 alone computes, or its error, on every rank. It must not communicate."""
        if self.size == 1:
            return compute()
        value: Any = None
        failure = None
        try:
            value = None if self.rank else compute()
        except Exception as error:
            failure = error
        value, report = self.broadcast((value, failure and portable(failure)))
        if report:
            raise mark_shared(report[0](report[1])) from failure
        return value

    def shared_error(self, failure: Exception | None = None) -> BaseException:
        """The first failing rank's error, naming that rank unless all failed alike. Collective."""
        failure = None if isinstance(failure, PeerFailedError) else failure
        reports = self.collect(None if failure is None else portable(failure))
        rank, (kind, message) = next((i, report) for i, report in enumerate(reports) if report)
        if any(report != (kind, message) for report in reports) and not message.startswith("rank "):
            message = f"rank {rank}: {message}"
        error = kind(message)
        error.__cause__ = failure
        return mark_shared(error)

    def require_same(self, values: Mapping[str, Any]) -> None:
        """Raise a ValueError on every rank if a named value differs from rank 0's."""
        if self.size == 1:
            return
        expected = self.broadcast(dict(values))
        with self.agreed():
            for name, value in values.items():
                if value != expected.get(name):
                    raise ValueError(
                        f"{name} must be the same on every rank, but is {value!r:.200} here "
                        f"and {expected.get(name)!r:.200} on rank 0"
                    )


def portable(error: Exception) -> Any:
    """The nearest type of `error` that other ranks can rebuild from a message, and the message."""
    message = str(error)
    for kind in type(error).__mro__:
        try:
            rebuilt = pickle.loads(pickle.dumps(kind))(message)
        except Exception:
            continue
        if message in str(rebuilt) or kind is KeyError:
            return kind, message
    return RuntimeError, message
