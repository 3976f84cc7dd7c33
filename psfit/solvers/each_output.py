"""Several outputs that each choose their own features, by any solver."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from psfit.comm.base import Communicator
from psfit.kernels.arrays import Floats
from psfit.problems.first_pass import CONSTANT
from psfit.problems.null_model import terms_without_features
from psfit.problems.objective import LocalObjective
from psfit.problems.problem import Problem
from psfit.solvers.bicadmm.on_data import nothing_to_choose
from psfit.solvers.driver import Driver, Solver
from psfit.solvers.known_gram import shared_gram
from psfit.solvers.large_outputs import FromSupports, Supports, is_large
from psfit.solvers.models import Models
from psfit.solvers.paths import drafts_of, paths_of
from psfit.solvers.plan import PathPlan
from psfit.solvers.result import Compact, Result, Status

T = TypeVar("T")


@dataclass(frozen=True)
class EachOutput:
    """Solves one problem for each output. Their objectives and bounds add up."""

    solver: Solver

    def solve(self, problem: Problem, comm: Communicator, driver: Driver) -> Result:
        """The same result on every rank. Collective."""
        total, supports = problem.null_objective, None
        gram = shared_gram(problem, comm, driver, problem.n_outputs)
        if gram is not None and is_large(self.solver, problem, driver):
            supports = Supports(problem, gram)

        def one(own: Problem, output: int) -> Compact:
            nonlocal total
            n_steps, solver = len(driver.history), self.solver
            if supports and not nothing_to_choose(own):
                solver = FromSupports(supports, output)
            result = driver.solved("fit", solver, lambda: own, comm)
            del driver.history[n_steps:]  # one output's objective is not the fit's
            total += result.objective - own.null_objective
            with driver.phase("outputs"):
                driver.record(total)
            return Compact.of(result)

        joined = _joined(_for_each(one, problem, comm, driver, gram))
        return replace(joined.whole(), history=driver.history)


def paths_by_output(
    solver: Solver, problem: Problem, comm: Communicator, driver: Driver, plan: PathPlan
) -> list[list[Compact]]:
    """`paths_of`, in which an `EachOutput`'s sizes share their work too."""
    if not isinstance(solver, EachOutput):
        return paths_of(solver, problem, comm, driver, plan)
    by_ridge = _by_ridge(paths_of, solver, problem, comm, driver, plan)
    return [[_joined(list(size)) for size in zip(*ridge, strict=True)] for ridge in by_ridge]


def drafts_by_output(
    solver: Solver, problem: Problem, comm: Communicator, driver: Driver, plan: PathPlan
) -> list[Models]:
    """`drafts_of`, likewise."""
    if not isinstance(solver, EachOutput):
        return drafts_of(solver, problem, comm, driver, plan)
    drafts = []
    for ridge in _by_ridge(drafts_of, solver, problem, comm, driver, plan):
        columns, coef = _side_by_side([(own.columns, own.coef) for own in ridge])
        drafts.append(Models(columns, coef, np.hstack([own.intercepts for own in ridge])))
    return drafts


def _by_ridge(
    task: Callable[..., list[T]],
    solver: EachOutput,
    problem: Problem,
    comm: Communicator,
    driver: Driver,
    plan: PathPlan,
) -> Iterator[tuple[T, ...]]:
    """For each ridge of the plan, what the task gives for each output."""

    def one(own: Problem, output: int) -> list[T]:
        return task(solver.solver, own, comm, driver, plan)

    gram = shared_gram(problem, comm, driver, problem.n_outputs * len(plan.l2s))
    return zip(*_for_each(one, problem, comm, driver, gram), strict=True)


def _for_each(
    task: Callable[[Problem, int], T],
    problem: Problem,
    comm: Communicator,
    driver: Driver,
    gram: Floats | None,
) -> list[T]:
    """A task on each output's problem, with its own start and its own part of the checkpoint."""
    q, control, found = problem.n_outputs, driver.control, []

    def null_objectives() -> Floats:
        values = (terms_without_features(*_local(problem, output))[0] for output in range(q))
        return problem.device.get(problem.device.xp.stack(list(values)))

    nulls = comm.broadcast(comm.sum_of(null_objectives, q))
    try:
        for output in driver.course.each("output", range(q)):
            start = None if control.start is None else control.start[:, [output]]
            driver.control, saved = replace(control, start=start), driver.checkpoint
            with saved.within(f"output {output}") if saved else nullcontext():
                found.append(task(_alone(problem, output, float(nulls[output]), gram), output))
    finally:
        driver.control = control
    return found


def _local(problem: Problem, output: int) -> tuple[LocalObjective, Floats]:
    """One output's objective on this rank, and its intercept in the model without features."""
    local = replace(problem.local.one_output(), y=problem.local.y[output])
    return local, problem.null_theta[output : output + 1]


def _alone(problem: Problem, output: int, null_objective: float, gram: Floats | None) -> Problem:
    q, (local, null_theta) = problem.n_outputs, _local(problem, output)
    gradient = problem.null_gradient[output::q].copy()
    if problem.quadratic and null_objective <= (CONSTANT * problem.level[output]) ** 2:
        null_objective, gradient = 0.0, np.zeros_like(gradient)
        local = replace(local, y=problem.device.xp.zeros_like(local.y))
    return replace(
        problem,
        local=local,
        sparsity=problem.by_feature,
        bounds=None if problem.bounds is None else problem.bounds[:, ::q].copy(),
        ridge=problem.ridge[::q].copy(),
        ridge_shape=problem.ridge_shape[::q].copy(),
        level=problem.level[output : output + 1],
        null_theta=null_theta,
        null_objective=null_objective,
        null_gradient=gradient,
        entries=problem.entries // q,
        n_outputs=1,
        gram=gram,
    )


def _joined(parts: list[Compact]) -> Compact:
    """One result from each output's. Its status is the weakest of theirs."""
    results = [part.result for part in parts]
    rows, coef = _side_by_side([(part.rows, part.result.coef) for part in parts])
    bounds = [result.lower_bound for result in results if result.lower_bound is not None]
    strength = {Status.INFEASIBLE: -1, Status.CONVERGED: 1, Status.OPTIMAL: 2}
    joined = replace(
        min(results, key=lambda result: strength.get(result.status, 0)),
        coef=coef,
        intercept=np.concatenate([result.intercept for result in results]),
        objective=sum(result.objective for result in results),
        lower_bound=sum(bounds) if len(bounds) == len(results) else None,
        warnings=list(dict.fromkeys(text for result in results for text in result.warnings)),
        nodes=sum(result.nodes for result in results),
        passes=results[-1].passes,
    )
    return Compact(rows, parts[0].size, joined)


def _side_by_side(parts: list[tuple[np.ndarray, Floats]]) -> tuple[np.ndarray, Floats]:
    """All features and their coefficients (features, ..., outputs), from each output's."""
    rows = np.unique(np.concatenate([own for own, _ in parts]))
    coef = np.zeros((len(rows), *parts[0][1].shape[1:-1], len(parts)))
    for output, (own, values) in enumerate(parts):
        coef[np.searchsorted(rows, own), ..., output] = values[..., 0]
    return rows, coef
