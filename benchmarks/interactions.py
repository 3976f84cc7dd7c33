"""Planted pairs of columns. ``python -m benchmarks.interactions CASE N P SEEDS`` measures one."""

import json
import sys
import tracemalloc
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.light_jobs import peak
from benchmarks.measuring import Times, header, repeated, row, sized, verdict
from psfit import SparseClassifier, SparseCox, SparseRegressor, SparseRegressorCV

# Among ten columns, the first seven of which are parents.
PAIRS, K = ((0, 1), (2, 3), (4, 5), (0, 6)), 14


class Case(NamedTuple):
    loss: str = "squared"
    #: The coefficients of the pairs and of the parents, and the correlation of adjacent columns.
    pair: float = 0.5
    parent: float = 0.0
    correlation: float = 0.0
    criterion: str | None = None


CASES = {
    "parents as strong as pairs": Case(parent=0.5),
    "weak parents": Case(parent=0.05),
    "no main effects": Case(),
    "no main effects, correlation 0.7": Case(correlation=0.7),
    "no main effects, pairs of 0.15": Case(pair=0.15),
    "no main effects, logistic": Case("logistic", pair=1.0),
    "no main effects, Cox": Case("cox"),
    "no main effects, k by EBIC": Case(criterion="ebic"),
    "no main effects, k and ridge by 5 folds": Case(criterion="cv"),
}


def planted(case, n, p, seed):
    """X, y, and the names of the pairs."""
    rng = np.random.default_rng(seed)
    X, own = rng.normal(size=(n, p)), rng.permutation(p)[:10]
    for j in range(1, p):
        X[:, j] = case.correlation * X[:, j - 1] + np.sqrt(1 - case.correlation**2) * X[:, j]
    pairs = np.sort(own[np.array(PAIRS)])
    eta = X[:, pairs].prod(axis=2) @ (case.pair * np.array([1, -1, 1, -1]))
    eta += X[:, own] @ np.repeat([case.parent, 0.5], [7, 3])
    targets = {
        "squared": eta + rng.normal(size=n),
        "logistic": eta + rng.logistic(size=n) > 0,
        "cox": np.c_[rng.exponential(np.exp(-eta)), rng.random(n) < 0.8],
    }
    return X, targets[case.loss], {f"x{i}:x{j}" for i, j in pairs}


def measure(case, n, p, n_seeds):
    kind = {"squared": SparseRegressor, "logistic": SparseClassifier, "cox": SparseCox}[case.loss]
    model, times, found, others = kind(K, interactions=True), [], 0, 0
    if case.criterion:
        ridges = None if case.criterion == "cv" else 0.0
        model = SparseRegressorCV(ks=20, l2s=ridges, criterion=case.criterion, interactions=True)
    model.fit(*planted(case, 200, 20, 0)[:2])  # compile
    for seed in range(n_seeds):
        X, y, truth = planted(case, n, p, seed)
        times += repeated(partial(model.fit, X, y), 1, warm=False)[0]
        found += len(truth & set(model.pair_names_))
        others += len(set(model.pair_names_) - truth)
    whole = peak()
    tracemalloc.start()
    model.fit(X, y)
    own = tracemalloc.get_traced_memory()[1]
    return {"times": times, "found": found, "others": others, "own": own, "whole": whole}


def planted_pairs():
    from benchmarks.resources import job

    (n, p), met, missed = sized((2000, 1000), (500, 60)), True, []
    header("case", "planted pairs found", "other pairs", "fit", "allocated", "whole process")
    for name, case in CASES.items():
        n_seeds = sized(1 if case.criterion == "cv" else 5, 1)
        fit = job(name, *map(str, (n, p, n_seeds)), module="interactions")
        memory = (f"{fit[key] / 1e6:.0f} MB" for key in ("own", "whole"))
        wanted = n_seeds * len(PAIRS)
        row(name, f"{fit['found']} of {wanted}", fit["others"], Times(fit["times"]), *memory)
        if not case.criterion:
            met &= max(fit["times"]) < 5 and fit["whole"] < 5e8
        if fit["found"] < wanted:
            missed.append(f'"{name}"')
    print("\n" + verdict("With k given, under 5 s and 500 MB", met) + ".")
    print("Every planted pair was found" + f", except in {', '.join(missed)}" * bool(missed) + ".")


if __name__ == "__main__":
    print(json.dumps(measure(CASES[sys.argv[1]], *map(int, sys.argv[2:]))))
