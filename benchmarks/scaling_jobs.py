"""What `scaling` measures on real ranks. Rank 0 prints one JSON object."""

import copy
import json
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.on_ranks import WORLD, in_turns, share
from benchmarks.scaling import CASES
from psfit import run_agents
from psfit.comm.coordinator import Coordinator
from psfit.comm.mpi import MPICommunicator
from psfit.solvers.sums.local import Point

COLLECTIVES = ("sum", "sum_to_root", "broadcast", "collect", "union")
_REPEATS, _BRIEF_REPEATS, _IN_A_ROW = 7, 15, 10


def recorded(run):
    """The `Traffic` of ``run(comm)``, and a function that makes its collectives again."""
    comm, calls = MPICommunicator(WORLD), []

    def record(method, value):
        calls.append(partial(method, copy.deepcopy(value)))
        return method(value)

    listener = copy.copy(comm)
    for name in COLLECTIVES:
        setattr(listener, name, partial(record, getattr(comm, name)))
    run(listener)
    return vars(comm.traffic).copy(), lambda: [call() for call in calls * _IN_A_ROW]


def requests(size, comm):
    """Five like the search's, for a model of 20 features, whose answers have `size` numbers."""
    coordinator = Coordinator(comm, {"terms": lambda *_: np.zeros(size)})
    point = Point(np.arange(20), np.ones(21))
    coordinator.run_on_root(lambda: [coordinator.sum("terms", point, 1) for _ in range(5)])


def serial_seconds(case, X, y):
    """What is left for a rank 0 without rows is the part that more ranks cannot shorten."""

    def busy(comm):
        own, began = slice(len(y) * comm.rank), time.thread_time()
        case.estimator(comm).fit(X[own], y[own])
        return time.thread_time() - began

    return median(run_agents(2, busy)[0] for _ in range(5))


def fit(case, folder):
    X, y = (np.load(path, mmap_mode="r") for path in case.files(folder))
    own, pilot = (
        share(X[: case.rows], y[: case.rows]),
        share(X[case.rows :], y[case.rows :], rank=0, size=1),
    )
    model, alone = case.estimator(WORLD), case.estimator()
    runs = [(partial(alone.fit, *pilot),), (partial(model.fit, *own),)]
    piloted, seconds = (times.median for times in in_turns(runs, _REPEATS))
    report = {"pilot": piloted, "seconds": seconds, "support": model.get_support(True).tolist()}
    if WORLD.size == 1:
        return report | {"serial": serial_seconds(case, *pilot)}, None
    traffic, replay = recorded(lambda comm: case.estimator(comm).fit(*own))
    return report | traffic, replay


def measured(folder):
    fits, replays = zip(*(fit(case, folder) for case in CASES), strict=True)
    if WORLD.size == 1:
        return {"fits": fits}
    trials, more = zip(*(recorded(partial(requests, 8**power)) for power in range(6)), strict=True)
    times = in_turns([(replay,) for replay in replays + more], _BRIEF_REPEATS)
    for report, each in zip(fits + trials, times, strict=True):
        report["replayed"] = each.median / _IN_A_ROW
    return {"fits": fits, "requests": trials}


if __name__ == "__main__":
    found = measured(Path(sys.argv[1]))
    if WORLD.rank == 0:
        print(json.dumps(found))
