"""The best few subsets by any solver, through Lawler's partition of the others.

Once the best model of a part is listed, the rest of the part splits by the first of that model's
features that a subset lacks. A part is solved only when its bound could be the next objective.
"""

import heapq
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from psfit.comm.base import Communicator
from psfit.kernels.arrays import TIE, Floats
from psfit.problems.digest import digest
from psfit.problems.problem import MANY_LEVELS, Problem
from psfit.solvers.driver import Driver, Solver
from psfit.solvers.known_gram import shared_gram
from psfit.solvers.result import DEFAULT_GAP, Compact, Result, Status, relative_gap


@dataclass(frozen=True, eq=False)
class _Part:
    """The subsets with all the groups at some positions, and none at some others."""

    forced: tuple[int, ...] = ()
    excluded: tuple[int, ...] = ()
    #: No model in it is below this, and why the solver that gave the bound stopped.
    bound: float = -np.inf
    status: Status = Status.CONVERGED
    #: Once it is solved: its best model, and the positions of that model's nonzero groups.
    best: Compact | None = None
    support: tuple[int, ...] = ()


def runners_up(
    solver: Solver,
    problem: Problem,
    comm: Communicator,
    driver: Driver,
    n_best: int,
    first: Result | None = None,
) -> tuple[list[Result], bool]:
    """Up to `n_best` different models, best first, and whether a limit cut that short. Collective.

    Each one's bound holds for all models that are not before it. `first` is the solver's result for
    the whole problem, if that is known. An infeasible problem gives its one result.
    """
    if problem.n_outputs == 1 and problem.gram is None:
        n_fits = (n_best - 1) * (problem.sparsity.k - problem.sparsity.n_forced)
        problem = replace(problem, gram=shared_gram(problem, comm, driver, n_fits))
    partition = _Partition(solver, problem, comm, driver)
    driver.course.begin_anew()
    with driver.course.part(share=1 / n_best):
        first = first or partition.result_of(_Part())
    if not np.isfinite(first.objective):
        return [first], False
    partition.take(_Part(), first)
    with driver.course.part("runners-up", gauge=lambda: partition.share_listed(n_best)):
        partition.list_up_to(n_best)
    return partition.results(), partition.cut


class _Partition:
    """Every subset is a listed model, or in a part that is waiting or unsettled."""

    def __init__(
        self, solver: Solver, problem: Problem, comm: Communicator, driver: Driver
    ) -> None:
        self._solver, self._problem, self._comm, self._driver = solver, problem, comm, driver
        self._listed: dict[tuple[int, ...], Compact] = {}
        #: A heap by the objective, which until a part is solved is that of its parent.
        self._waiting: list[tuple[float, int, _Part]] = []
        #: Parts that will not be looked at again, but may hold a better model.
        self._unsettled: list[_Part] = []
        self._numbers, self.cut = count(), False

    def list_up_to(self, n_best: int) -> None:
        while self._waiting and len(self._listed) < n_best:
            objective, _, part = heapq.heappop(self._waiting)
            if part.best is not None:
                self._listed.setdefault(part.support, part.best)  # a bound may hold a group at zero
                self._split(part, objective)
            elif self.cut or self._comm.broadcast(self._driver.expired()):
                self.cut = True
                self._unsettled.append(part)
            else:
                self.take(part, self.result_of(part))

    def share_listed(self, n_best: int) -> float:
        """Of the models after the first."""
        return max(len(self._listed) - 1, 0) / max(n_best - 1, 1)

    def result_of(self, part: _Part) -> Result:
        problem = self._problem
        name = f"subsets {digest([problem.sparsity.k, problem.ridge, part.forced, part.excluded])}"
        return self._driver.solved(name, self._solver, lambda: _within(problem, part), self._comm)

    def take(self, part: _Part, result: Result) -> None:
        """Let a part wait with its solver's result."""
        own = -np.inf if result.lower_bound is None else result.lower_bound
        part = replace(part, bound=max(part.bound, own), status=result.status)
        if np.isfinite(result.objective):
            best, support = Compact.of(result), self._support(result.coef)
            self._wait(result.objective, replace(part, best=best, support=support))
        else:
            self._unsettled.append(part)

    def results(self) -> list[Result]:
        """The listed models, under the least bound of all the others."""
        others = [*self._unsettled, *(part for *_, part in self._waiting)]
        weakest = min(others, key=lambda part: part.bound, default=_Part(bound=np.inf))
        ranked = sorted(self._listed.values(), key=lambda compact: compact.result.objective)
        return [self._bounded(compact.whole(), weakest) for compact in ranked]

    def _bounded(self, result: Result, weakest: _Part) -> Result:
        objective = result.objective
        tied = weakest.bound >= objective - self._rounding(objective)
        bound = objective if tied else weakest.bound
        if relative_gap(objective, bound) <= getattr(self._solver, "gap", DEFAULT_GAP):
            result.status = Status.OPTIMAL
        elif result.status == Status.OPTIMAL and self.cut:
            result.status = Status.TIME_LIMIT
        elif result.status == Status.OPTIMAL:
            said_why = weakest.status not in (Status.OPTIMAL, Status.INFEASIBLE)
            result.status = weakest.status if said_why else Status.CONVERGED
        result.lower_bound = bound if tied or bound > self._problem.least_objective else None
        return result

    def _split(self, part: _Part, objective: float) -> None:
        sparsity, forced = self._problem.sparsity, part.forced
        free = [g for g in part.support if g >= sparsity.n_forced and g not in forced]
        unsolved = replace(part, best=None, support=())
        for place, group in enumerate(free):
            kept, lacking = (*forced, *free[:place]), (*part.excluded, group)
            if len(sparsity.admitted(np.delete(np.arange(len(sparsity)), lacking))) >= sparsity.k:
                self._wait(objective, replace(unsolved, forced=kept, excluded=lacking))
        # The subsets with all of the model's groups are left. If none is better, they are it.
        if part.bound >= objective - self._rounding(objective):
            return
        full = sparsity.n_forced + len(forced) + len(free) == sparsity.k
        if free and not full:
            self._wait(objective, replace(unsolved, forced=(*forced, *free)))
        elif not (full and part.status == Status.OPTIMAL):
            self._unsettled.append(unsolved)

    def _wait(self, objective: float, part: _Part) -> None:
        heapq.heappush(self._waiting, (objective, next(self._numbers), part))

    def _support(self, coef: Floats) -> tuple[int, ...]:
        lengths = self._problem.sparsity.lengths(self._problem.internal(coef))
        return tuple(np.flatnonzero(lengths).tolist())

    def _rounding(self, objective: float) -> float:
        return 4 * TIE * abs(objective) + 1e-20 * self._problem.null_objective


def _within(problem: Problem, part: _Part) -> Problem:
    forced, excluded = (np.array(groups, np.intp) for groups in (part.forced, part.excluded))
    sparsity = problem.sparsity.narrowed(forced, excluded)
    left = (
        np.intersect1d(own, sparsity.columns // problem.n_outputs) for own in problem.many_levels
    )
    texts = tuple(own for own in left if len(own) > MANY_LEVELS)
    return replace(problem, sparsity=sparsity, many_levels=texts)
