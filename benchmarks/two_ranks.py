"""Two ranks against one. Run as a module, this is the job of two ranks."""

import json
import sys
from functools import partial

import numpy as np
from sklearn.base import clone

from benchmarks.cases import generated, hard
from benchmarks.measuring import Times, header, load, row, sized, verdict
from benchmarks.resources import job
from psfit import SparseClassifierCV, SparseRegressorCV


def _planted(*problem, **options):
    case = generated(*problem)
    return case.name, case.model(**options), case.X, case.y


def _hard(name):
    case = hard()[name]
    return name, case.model(effort=sized("high", "low")), case.X, case.y


def _cross_validated(name, estimator):
    return f"{name}, k up to 10", estimator(ks=sized(10, 2), n_threads=1), *load(name)


#: What is fitted, how to make it, the runs, and any target.
TASKS = [
    ("squared", partial(_planted, 200_000, 500, 30), 15, 1.8),
    ("logistic", partial(_planted, 200_000, 500, 30, "logistic"), 7, 1.8),
    ("squared, `bicadmm`", partial(_planted, 200_000, 500, 30, solver="bicadmm"), 7, None),
    ("squared", partial(_planted, 1_000_000, 400, 20), 3, None),
    ('squared, `effort="high"`', partial(_hard, "riboflavin, k = 10"), 3, 1.7),
    ('logistic, `effort="high"`', partial(_hard, "colon, k = 6"), 3, None),
    ("squared, CV", partial(_cross_validated, "diabetes64", SparseRegressorCV), 7, None),
    ("logistic, CV", partial(_cross_validated, "spambase", SparseClassifierCV), 3, None),
]


def against_one():
    header("problem", "fit", "1 rank", "2 ranks", "speed-up", "target", "the machine's limit")
    for index, (kind, _, _, target) in enumerate(TASKS):
        name, *times = job(str(index), ranks=2, module="two_ranks")
        one, two, twice = map(Times, times)
        gain, limit = one.median / two.median, 2 * one.median / twice.median
        met = verdict(target, gain >= target) if target else ""
        row(name, kind, one, two, f"{gain:.2f}x", met, f"{limit:.2f}x")


def _measure(index):
    from benchmarks.on_ranks import WORLD, in_turns, share

    _, make, repeats, _ = TASKS[index]
    name, alone, X, y = make()
    together = clone(alone).set_params(comm=WORLD)
    whole, shared = partial(alone.fit, X, y), partial(together.fit, *share(X, y))
    clone(alone).set_params(effort="low").fit(X, y)  # load the kernels
    times = in_turns([(whole, 1), (shared, 2), (whole, 2)], sized(repeats, 1), warm=False)
    assert np.array_equal(alone.support_, together.support_)
    if WORLD.rank == 0:
        print(json.dumps([name, *times]))


if __name__ == "__main__":
    _measure(int(sys.argv[1]))
