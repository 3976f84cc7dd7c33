"""Timing within an MPI job. Importing this starts MPI."""

import time

import numpy as np
from mpi4py.MPI import COMM_WORLD as WORLD

from benchmarks.measuring import Times


def share(*arrays, rank=WORLD.rank, size=WORLD.size):
    """A rank's own copy of its rows."""
    return [np.array(np.array_split(values, size)[rank]) for values in arrays]


def seconds_of(run, ranks=WORLD.size):
    """Until the first `ranks` have finished `run`. The others sleep, where MPI would spin."""
    WORLD.Barrier()
    began = time.perf_counter()
    if WORLD.rank < ranks:
        run()
    seconds, finished = time.perf_counter() - began, WORLD.Ibarrier()
    while not finished.Test():
        time.sleep(0.01)
    return max(WORLD.allgather(seconds))


def in_turns(runs, repeats, warm=True):
    """The `Times` of each (run, ranks). Taking turns, all meet the same drift in speed."""
    rounds = [[seconds_of(*run) for run in runs] for _ in range(repeats + warm)]
    return [Times(column) for column in zip(*rounds[warm:], strict=True)]
