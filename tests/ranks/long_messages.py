"""``python -m tests.ranks.long_messages BYTES [PIECE]``: every exchange, with that many bytes."""

import sys
from contextlib import closing

import numpy as np
from mpi4py import MPI

from psfit.comm import messages
from psfit.comm.mpi import connect

LENGTH, comm = int(sys.argv[1]), connect("world")
if sys.argv[2:]:
    messages.MOST_BYTES = int(sys.argv[2])
LAST, STRIDE = comm.size - 1, max(1, LENGTH // 1000)


def message(rank):
    """Long on the last rank alone, to save memory. No piece of it equals another."""
    period = bytes(range(251))
    return period * (LENGTH // 251 + 1) if rank == LAST else period[: rank + 1]


def check(received, rank):
    size = 251 * (LENGTH // 251 + 1) if rank == LAST else rank + 1
    assert len(received) == size
    assert received[::STRIDE] == bytes(place % 251 for place in range(0, size, STRIDE))
    assert received[-1] == (size - 1) % 251


def broadcast():
    check(comm.broadcast(None if comm.rank else message(LAST)), LAST)


def collect():
    collected = comm.collect(message(comm.rank))
    for rank in range(comm.size):
        check(collected[rank], rank)


def union():
    merged = sorted(comm.union({message(comm.rank), message(0)}), key=len)
    for rank, received in zip(range(comm.size), merged, strict=True):
        check(received, rank)


def neighbours():
    others = [rank for rank in range(comm.size) if rank != comm.rank]
    with closing(comm.links(others)) as links:
        arrived = links.exchange([message(comm.rank)] * len(others))
    for rank, received in zip(others, arrived, strict=True):
        check(received, rank)


def sums():
    for add, kind in ((comm.sum, "f8"), (comm.sum_to_root, "f8"), (comm.sum_singles, "f4")):
        array = np.full((LENGTH // np.dtype(kind).itemsize // 3 + 1, 3), comm.rank + 1, kind)
        array = add(array)
        if add != comm.sum_to_root or comm.rank == 0:
            assert array.min() == array.max() == sum(range(comm.size + 1))
        del array


# The user's own receive must not catch any of these messages.
pending = MPI.COMM_WORLD.irecv()
for exchange in (broadcast, collect, union, neighbours, sums):
    exchange()
MPI.COMM_WORLD.send("mine", comm.rank)
assert pending.wait() == "mine"
if MPI.COMM_WORLD.allreduce(1) == comm.size and comm.rank == 0:
    print("all ranks passed")
