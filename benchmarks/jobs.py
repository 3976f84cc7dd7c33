"""Measurements that need a process of their own. Each prints one JSON object."""

import json
import sys
from functools import partial

import numpy as np

from benchmarks.cases import generated, scattered
from benchmarks.light_jobs import peak
from benchmarks.measuring import ESTIMATORS, repeated, timed
from psfit.solvers import BranchAndBound


def proof(loss, n, p, k, l2, gap, snr):
    from benchmarks.on_ranks import WORLD, share

    case = generated(int(n), int(p), int(k), loss, snr=float(snr))
    X, y = share(case.X, case.y)
    solver = BranchAndBound(gap=float(gap), time_limit=120)
    model = ESTIMATORS[loss](2, l2=float(l2), solver=solver, comm=WORLD, n_threads=1)
    model.fit(X[:500, :10], y[:500])  # compile
    seconds, _ = timed(partial(model.set_params(k=case.k).fit, X, y), 1, warm=False)
    result = model.result_
    report = {"name": case.name, "seconds": seconds, "gap": result.gap, "nodes": result.nodes}
    return report if WORLD.rank == 0 else None


def wide(loss):
    case = scattered(100_000, 1_000_000, 50, loss)
    times, result = repeated(case.fit, 3)
    found = f"{np.count_nonzero(result.coef[: case.k])} of {case.k}"
    return {"name": case.name, "times": times, "peak": peak(), "found": found}


if report := globals()[sys.argv[1]](*sys.argv[2:]):
    print(json.dumps(report))
