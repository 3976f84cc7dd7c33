"""Sparse portfolios of least variance on the OR-Library's sets, beside SCIP."""

import json
import time
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.optimize import LinearConstraint

from benchmarks.measuring import (
    PATIENCE,
    Times,
    above,
    data_folder,
    figure,
    header,
    repeated,
    row,
    sized,
)
from psfit import QuadraticProblem, solve
from psfit.solvers import BranchAndBound


@dataclass(frozen=True)
class Case:
    name: str
    mean: np.ndarray
    covariance: np.ndarray
    k: int
    floor: float
    best_known: float

    def problem(self):
        budget = LinearConstraint(np.ones(len(self.mean)), 1, 1)
        constraints = [budget, LinearConstraint(self.mean, self.floor, np.inf)]
        return QuadraticProblem(
            2 * self.covariance, k=self.k, bounds=(0, 1), constraints=constraints
        )


def cases(folder):
    for case in json.loads((folder / "portfolios.json").read_text())["cases"]:
        size, *numbers = (folder / case["file"]).read_text().split()
        n, numbers = int(size), np.array(numbers, float)
        mean, spread = 100 * numbers[: 2 * n].reshape(n, 2).T
        *places, entries = numbers[2 * n :].reshape(-1, 3).T
        (i, j), correlation = np.array(places, int) - 1, np.zeros((n, n))
        correlation[i, j] = correlation[j, i] = entries
        covariance, name = correlation * np.outer(spread, spread), case["file"].removesuffix(".txt")
        yield Case(name, mean, covariance, case["k"], case["floor"], case["best_known"])


def _scip(case, factored, seconds):
    """The seconds, gap and variance of the big-M model, with M = 1."""
    from pyscipopt import Model, quicksum

    model, assets = Model(), range(len(case.mean))
    x, on = [model.addVar(ub=1) for _ in assets], [model.addVar(vtype="B") for _ in assets]

    def times_x(weights):
        return quicksum(weight * own for weight, own in zip(weights, x, strict=True) if weight)

    for j in assets:
        model.addCons(x[j] <= on[j])
    model.addCons(quicksum(on) <= case.k)
    model.addCons(quicksum(x) == 1)
    model.addCons(times_x(case.mean) >= case.floor)
    variance, terms = model.addVar(obj=1), []
    for j, weights in enumerate(
        np.linalg.cholesky(case.covariance).T if factored else case.covariance
    ):
        if factored:
            model.addCons((root := model.addVar(lb=None)) == times_x(weights))
        terms.append(root * root if factored else x[j] * times_x(weights))
    model.addCons(quicksum(terms) <= variance)
    model.hideOutput()
    model.setParams({"limits/time": seconds, "limits/gap": 1e-4})
    began = time.perf_counter()
    model.optimize()
    found = model.getPrimalbound() if model.getNSols() else np.inf
    return time.perf_counter() - began, 1 - max(model.getDualbound(), 0) / found, found


def against_scip():
    limit = sized(60, 1) * PATIENCE
    header(
        *("set", "assets", "k", "default", "above the best known", "exact", "nodes"),
        *("SCIP", "times", "its variance"),
    )
    for case in cases(data_folder()):
        quick, found = repeated(partial(solve, case.problem()))
        times, proof = repeated(partial(solve, case.problem(), BranchAndBound(time_limit=limit)))
        runs = [_scip(case, factored, limit) for factored in (False, True)]
        seconds, gap, variance = min(runs, key=lambda run: (max(run[1], 1.001e-4), run[0]))
        ours = f"{times}" + f", gap {proof.gap:.2%}" * (proof.status != "optimal")
        is_open = gap > 1.001e-4
        row(
            *(case.name, len(case.mean), case.k, quick, above(found.objective, case.best_known)),
            *(ours, proof.nodes, f"{Times([seconds])}" + f", gap {gap:.2%}" * is_open),
            "more than " * is_open + figure(seconds / times.median),
            above(variance, proof.objective) if variance < np.inf else "none",
        )
