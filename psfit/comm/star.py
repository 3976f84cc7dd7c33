"""Values that pass between rank 0 and one other rank, and that the rest need not hear."""

import pickle
from contextlib import closing
from typing import TypeVar

from psfit.comm.base import Communicator
from psfit.comm.messages import packed

T = TypeVar("T")


def gather(comm: Communicator, value: T) -> list[T]:
    """Every rank's value, in rank order, on rank 0; nothing on the others. Collective."""
    arrived = _exchange(comm, [packed(value)] if comm.rank else [b""] * (comm.size - 1))
    return [] if comm.rank else [value, *map(pickle.loads, arrived)]


def scatter(comm: Communicator, values: list[T]) -> T:
    """This rank's entry in rank 0's list. Collective."""
    arrived = _exchange(comm, [b""] if comm.rank else list(map(packed, values[1:])))
    return pickle.loads(arrived[0]) if comm.rank else values[0]


def _exchange(comm: Communicator, messages: list[bytes]) -> list[bytes]:
    with closing(comm.links([0] if comm.rank else list(range(1, comm.size)))) as links:
        return links.exchange(messages)
