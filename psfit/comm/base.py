"""The communicator of a lone process, and the agreements built on any communicator."""

import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from psfit.comm.launch import mark_shared
from psfit.kernels import threads
from psfit.kernels.arrays import Floats

T = TypeVar("T")


@dataclass
class Traffic:
    """Collective calls made, and payload bytes that this rank handed to the network."""

    rounds: int = 0
    bytes: int = 0


@dataclass(frozen=True)
class Links:
    """A rank's connections to its neighbours."""

    #: Sends one message to each neighbour, and returns one from each, in the same order.
    exchange: Callable[[list[bytes]], list[bytes]]
    close: Callable[[], None] = lambda: None


class Communicator:
    """A single process. Subclasses connect several, by overriding the first six methods."""

    rank = 0
    size = 1

    def __init__(self) -> None:
        self.traffic = Traffic()

    def sum(self, array: Floats) -> Floats:
        """The sum over ranks, on every rank. May overwrite `array`."""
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

    def share_of_cores(self) -> int:
        """How many of the host's cores fall to this rank."""
        return len(threads.usable_cores())

    def links(self, neighbours: list[int]) -> Links:
        """Connections to these ranks, each of which names this one in turn. Collective."""
        return Links(lambda messages: [])

    def count(self, payload: int) -> None:
        """Count one round in which this rank sends `payload` bytes."""
        self.traffic.rounds += 1
        self.traffic.bytes += payload

    def answer(self, compute: Callable[[], Floats]) -> Floats:
        """`sum_to_root` of an array; if computing it fails anywhere, rank 0 at least raises."""
        with self.agreed():
            part = compute()
        return self.sum_to_root(part)

    def sum_of(self, compute: Callable[[], Floats], size: int) -> Floats:
        """The sum over ranks of a vector; if computing it fails anywhere, the error everywhere."""
        if self.size == 1:
            return compute()
        failure = None
        try:
            part = compute()
        except Exception as error:
            part, failure = np.zeros(size), error
        total = self.sum(np.append(part, failure is not None))
        if total[-1]:
            raise self.shared_error(failure) from failure
        return total[:-1]

    @contextmanager
    def agreed(self) -> Iterator[None]:
        """Make an error in the block, on any rank, the same error on every rank.

        The block itself must not communicate.
        """
        if self.size == 1:
            yield
            return
        failure = None
        try:
            yield
        except Exception as error:
            failure = error
        if self.sum(np.array([float(failure is not None)]))[0]:
            raise self.shared_error(failure) from failure

    def shared_error(self, failure: Exception | None) -> BaseException:
        """The first failing rank's error, naming that rank unless all failed alike. Collective."""
        reports = self.collect(None if failure is None else portable(failure))
        rank, (kind, message) = next((i, report) for i, report in enumerate(reports) if report)
        if any(report != (kind, message) for report in reports) and not message.startswith("rank "):
            message = f"rank {rank}: {message}"
        return mark_shared(kind(message))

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
