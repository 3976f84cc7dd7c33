"""A result for each of several sizes and ridges, by any solver."""

from dataclasses import replace
from functools import partial

import numpy as np

from psfit.comm.base import Communicator
from psfit.problems.problem import Problem
from psfit.solvers.bicadmm.solver import run_of_paths
from psfit.solvers.driver import Driver, Solver
from psfit.solvers.exact.all_sizes import all_sizes
from psfit.solvers.exact.solver import BranchAndBound
from psfit.solvers.models import Models
from psfit.solvers.plan import PathPlan
from psfit.solvers.result import Compact


def paths_of(
    solver: Solver, problem: Problem, comm: Communicator, driver: Driver, plan: PathPlan
) -> list[list[Compact]]:
    """Results by ridge and then by size, none worse than a smaller one. Collective.

    `problem` is for the largest size. Sizes share a search or a tree where the solver has one.
    """
    if run := run_of_paths(solver, problem, comm, driver):
        return run.solve_paths(plan)
    paths = []
    for l2 in driver.course.each("ridge", plan.l2s):
        path: list[Compact] = []
        known = {}
        # The shared tree bypasses `solve`, so a subclass that has its own fits each size apart.
        if isinstance(solver, BranchAndBound) and type(solver).solve is BranchAndBound.solve:
            known = all_sizes(solver, problem.with_l2(l2), comm, driver, plan)
        for k in driver.course.each("size", plan.limits(problem.sparsity)):
            sized = partial(replace, problem.with_l2(l2), sparsity=replace(problem.sparsity, k=k))
            name = f"k = {k}, l2 = {l2!r}"
            result = known.get(k) or Compact.of(driver.solved(name, solver, sized, comm))
            if result.result.objective == np.inf:  # a path holds it as the model without features
                empty = replace(
                    result.result, coef=result.result.coef[:0], intercept=0 * problem.level
                )
                result = replace(result, rows=result.rows[:0], result=empty)
            if path and path[-1].result.objective < result.result.objective:
                result = _in_place_of(result, path[-1])
            path.append(result)
        paths.append(path)
    return paths


def drafts_of(
    solver: Solver, problem: Problem, comm: Communicator, driver: Driver, plan: PathPlan
) -> list[Models]:
    """`paths_of`, for models that are only to be scored."""
    if run := run_of_paths(solver, problem, comm, driver):
        return run.draft_paths(plan)
    return [Models.of(problem, path) for path in paths_of(solver, problem, comm, driver, plan)]


def _in_place_of(larger: Compact, better: Compact) -> Compact:
    """A smaller size's better model, with what the solver said of the larger size."""
    own, model = larger.result, better.result
    bound = None if own.lower_bound is None else min(own.lower_bound, model.objective)
    result = replace(own, coef=model.coef, intercept=model.intercept, objective=model.objective)
    return replace(better, result=replace(result, lower_bound=bound, parameters=model.parameters))
