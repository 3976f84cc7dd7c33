"""Fitting a model of every size."""

from dataclasses import replace
from typing import Any

import numpy as np

from psfit.estimators.dealing import dealt
from psfit.estimators.interactions import rows_with
from psfit.estimators.sizes import Sizes, sizes_for
from psfit.estimators.training import Training
from psfit.kernels.arrays import Floats, Indices
from psfit.problems.factor import LARGEST_FACTOR, Cholesky
from psfit.problems.problem import Problem
from psfit.solvers.each_output import paths_by_output
from psfit.solvers.plan import PathPlan
from psfit.solvers.result import Compact
from psfit.solvers.search.constants import RIDGES_IN_A_RUN, SMALL_PROBLEM


def fit_paths(ready: Training, plan: PathPlan, problem: Problem) -> list[list[Compact]]:
    """The results by ridge and size, given the problem of the largest size. Collective."""
    plan, solver = replace(plan, n_forced=ready.n_forced), ready.solver
    comm, driver = ready.comm, ready.driver

    runs = [plan.l2s[i : i + RIDGES_IN_A_RUN] for i in range(0, len(plan.l2s), RIDGES_IN_A_RUN)]

    def of_run(own: Training, index: int) -> list[list[Compact]]:
        part = problem if own is ready else problem_for(own, plan)
        return paths_by_output(solver, part, own.comm, driver, replace(plan, l2s=runs[index]))

    def paths() -> list[list[Compact]]:
        if len(runs) == 1 or problem.n_samples * len(problem.factor) > SMALL_PROBLEM:
            return paths_by_output(solver, problem, comm, driver, plan)
        # Then no run starts from another's fits, on any number of ranks.
        return [path for run, _ in dealt(ready, of_run, [()] * len(runs)) for path in run]

    return driver.stage(f"paths {plan.key}", comm, paths)


def problem_for(ready: Training, plan: PathPlan, counts: Floats | None = None) -> Problem:
    """The problem that `fit_paths` takes, on the rows with `counts`. Collective."""
    with ready.comm.agreed():
        if plan.ks[0] < ready.n_forced:
            raise ValueError(
                f"include forces {ready.n_forced} features, but k is only {plan.ks[0]}"
            )
    return ready.problem(plan.ks[-1], max(plan.l2s), counts)


def sizes_of(
    ready: Training, problem: Problem, ks: list[int], l2: float, results: list[Compact]
) -> Sizes:
    """A path's results as models."""
    baselines = ready.baselines(problem, results)
    template = ready.model(results[0].whole(), pairs := ready.pairs_among(used_columns(results)))
    spreads = 1 / np.where(problem.factor > 0, problem.factor, np.inf)
    results = [Compact.of(ready.reported(each.whole(), pairs)) for each in results]
    spreads = spreads[rows_with(ready.encoding, pairs)]
    return Sizes(ks, l2, results, template, ready.forced, spreads, baselines)


def path_of(ready: Training, ks: Any, l2: float) -> Sizes:
    """The path on all rows. Collective."""
    plan = PathPlan(sizes_for(ready, ks), [float(l2)])
    ready.comm.require_same({"ks": plan.ks})
    (results,) = fit_paths(ready, plan, problem := problem_for(ready, plan))
    return sizes_of(ready, problem, plan.ks, float(l2), results)


def used_columns(results: list[Compact]) -> Indices:
    """The columns in any of these models."""
    return np.unique(np.concatenate([result.rows for result in results]))


def rank_of(ready: Training, problem: Problem, columns: Indices) -> int:
    """The rank of these columns of X, after any centring. Collective."""
    size = len(columns)
    if not 0 < size <= LARGEST_FACTOR:
        return min(size, problem.n_samples)

    def gram() -> Floats:
        return problem.device.get(problem.features.select(columns).gram(problem.local.weights))

    total = ready.comm.sum_of(lambda: gram().ravel(), size * size).reshape(size, size)
    return ready.comm.broadcast(len(Cholesky(total).kept))
