"""The best fit of each size: it grows the working set, and deals out the budget for restarts.

A single fit is a path of one size.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from queue import SimpleQueue
from typing import Any

import numpy as np

from psfit import kernels
from psfit.kernels import threads
from psfit.kernels.arrays import Floats, Indices
from psfit.problems.factor import LARGEST_FACTOR
from psfit.problems.problem import ProblemSummary
from psfit.solvers.result import Result
from psfit.solvers.search import constants as c
from psfit.solvers.search.fits import finish, polished, refit, report
from psfit.solvers.search.state import BEST, DESCEND, RESTART, SIZES, TRIAL
from psfit.solvers.search.working_set import WorkingSet
from psfit.solvers.sums.row_sums import Fit, RowSums

# Knuth's multiplier, which spreads consecutive seeds.
_MIXER = 6364136223846793005


def can_swap(problem: ProblemSummary) -> bool:
    """Whether a tableau on k groups is small enough to hold."""
    return problem.by_feature.widest_support <= LARGEST_FACTOR


def promises(problem: ProblemSummary, gradient: Floats) -> Floats:
    """Each group's squared gradient norm, in the directions that its bounds allow."""
    sparsity = problem.sparsity
    own = gradient[sparsity.columns]
    if sparsity.box is not None:
        own = np.where(np.where(own > 0, *sparsity.box), own, 0.0)
    return sparsity.totals(own * own)


@dataclass(frozen=True, eq=False)
class _Outcome:
    """The best fit of a restart, and what the restart took and saw."""

    theta: Floats
    chosen: Floats
    value: float
    converged: float
    work: float
    n_descents: int
    spread: float


class Search:
    """Fits of the ascending sizes `ks`, the largest from the groups `start`.

    Call `descend`, and then `perturb`. Unless it is `restricted`, the working set is every group.
    """

    def __init__(
        self, sums: RowSums, ks: list[int], start: Indices, *, restricted: bool = True
    ) -> None:
        self.sums, self._driver, self._ks = sums, sums.driver, ks
        self._effort, self._rows = (
            c.EFFORTS[sums.driver.control.effort],
            range(SIZES, SIZES + len(ks)),
        )
        self._all, self._seeds = (
            sums.problem.by_feature,
            count(sums.driver.control.seed % 2**31 * 1000),
        )
        #: How much each group promised at the last pass over X.
        self.scores = np.zeros(len(self._all))
        size = c.FIRST_GROUPS_PER_MEMBER * self._all.k + c.SPARE_GROUPS
        size = max(size, self._affordable(c.FREE_WORK)) if restricted else len(self._all)
        ids = self._all.ids
        if 2 * size < len(ids):
            self.scores = promises(sums.problem, sums.problem.null_gradient)
            ids = self._with_best(start, size)
        lead, slots = min(len(sums.problem.null_theta), 1), SIZES + len(ks)
        # What the compiled search keeps for each size. It outlasts a working set.
        self._origins, self._gained, *pending = np.zeros((4, slots), np.intp)
        self._drop_costs, self._descent_work = np.zeros(slots), 0.0
        self._by_size = dict(zip(("downwards", "upwards"), pending, strict=True)) | {
            "ks": np.array([0] * SIZES + ks) + lead,
            "origins": self._origins,
            "gained": self._gained,
            "drop_costs": self._drop_costs,
        }
        self.working = self._working_set(ids)
        self.working.form_gram(None)
        self.working.put(SIZES, ids[: self._all.n_forced], sums.null.point)
        self._origins[SIZES:] = SIZES, *self._rows[:-1]
        if len(start) > self._all.n_forced:
            self.working.put(self._rows[-1], start, sums.null.point)
            self._origins[-1] = self._rows[-1]

    @property
    def covers_all(self) -> bool:
        """Whether no group is outside the working set."""
        return len(self.working.sparsity) == len(self._all)

    def fit(self, index: int = -1) -> Fit:
        """The best so far of ``ks[index]``."""
        return self.working.fit(self._rows[index])

    def polished(self, index: int = -1) -> Fit:
        """`fit`, to rounding level."""
        with self._driver.phase("refit"):
            return polished(self.working, self._rows[index])

    def descend(self) -> None:
        """Swap, and bring in the groups that the gradient favours, until neither helps."""
        with self._driver.phase("swaps"):
            self._extend_for(self._descend(self._rows))

    def widen(self) -> None:
        """Descend among as many groups as the effort affords: all, on a small problem."""
        with self._driver.phase("swaps"):
            if self._widen(self._least() * c.WIDEN_SHARE / len(self._ks)):
                self._extend_for(self._descend(self._rows))

    def offer(self, ids: Indices) -> None:
        """Descend from another method's support, within the working set, for the largest size."""
        with self._driver.phase("swaps"):
            self.working.put(TRIAL, ids, self.fit().point)
            self._origins[-1] = TRIAL
            self._extend_for(self._descend([]))

    def perturb(self, share: float = 1.0, rows: list[int] | None = None) -> None:
        """Restart for a short while, and for longer where the local optima lie far apart."""
        effort, each = self._effort, share / len(self._ks)
        again = (self.working.state.closeness >= c.CLEAR) * effort.again * self._descent_work
        least = effort.least * min(1.0, max(each, share * c.LEAST_SHARE)) + again * each / (
            1 + c.PATH * (len(self._ks) > 1)
        )
        most = effort.most * min(each, 1.0)
        with self._driver.phase("perturbation"):
            before, budgets = self.working.state.values.copy(), {}
            for row in self._rows if rows is None else [self._rows[index] for index in rows]:
                agreed, spread = self._restart(row, least)
                if not agreed or not self.covers_all:
                    budgets[row] = most * min(spread / c.WIDE_SPREAD, 1.0) ** 2
            budgets = {row: budget for row, budget in budgets.items() if budget > least}
            wanted = max(
                [least * c.WIDEN_SHARE, *(c.DESCENT_SHARE * each for each in budgets.values())]
            )
            if self._widen(wanted):
                self._descend(self._rows)
            for row, budget in budgets.items():
                self._restart(row, budget)
            values = self.working.state.values
            if gained := [row for row in self._rows if self.sums.better(values[row], before[row])]:
                self._by_size["downwards"][gained] = self._by_size["upwards"][gained] = 1
                self._extend_for(sorted({*gained, *self._descend(gained)}))

    def _least(self) -> float:
        clear = self.working.state.closeness < c.CLEAR
        return self._effort.least + (not clear) * self._effort.again * self._descent_work

    # The working set.

    def _affordable(self, work: float) -> int:
        """For how many groups a tableau, with its rows of the Hessian, takes this work."""
        prices, size, q = self.sums.work, self._all.widest_support, self.sums.problem.n_outputs
        per_column = prices.per_column + (size + q) * (prices.per_entry + size)
        return int(work / per_column * len(self._all) / max(len(self._all.columns), 1))

    def _with_best(self, ids: Indices, size: int) -> Indices:
        scores = self.scores.copy()
        scores[ids] = np.inf
        return kernels.top_k(scores, max(size, len(ids)))

    def _working_set(self, ids: Indices, twin: WorkingSet | None = None) -> WorkingSet:
        working = WorkingSet(self.sums, ids, len(self._ks), twin)
        working.state.set(**self._by_size)
        return working

    def _grow(self, size: int) -> None:
        earlier = self.working
        self.working = self._working_set(self._with_best(earlier.sparsity.ids, size))
        self.working.take_fits(earlier)
        self.working.form_gram(earlier)

    def _widen(self, work: float) -> bool:
        """Grow as far as this work affords, if that is much."""
        size, now = self._affordable(work), len(self.working.sparsity)
        if self.covers_all or size < min(2 * now, len(self._all)) or self._driver.expired():
            return False
        self._grow(size)
        return True

    def _extend_for(self, rows: list[int]) -> None:
        """Add the outside groups whose gradient at these fits promises a gain, while that helps."""
        sums = self.sums
        while rows and not self.covers_all and not self._driver.expired():
            working, some = self.working, sorted(rows)
            some = some[:: -((len(some) - 1) // c.SIZES_PER_PASS + 1)]
            fits, wanted = [working.fit(row) for row in some], 0
            self.scores = np.zeros(len(self._all))
            for row, fit, gradient in zip(some, fits, sums.gradients(fits), strict=True):
                scores, inside = promises(sums.problem, gradient), working.sparsity.ids
                scores[inside] = 0.0
                wanted += int((scores > self._bar(row, fit)).sum())
                np.maximum(self.scores, scores / (scores.max() or 1.0), out=self.scores)
            if not wanted:
                return
            most = len(some) * (self._all.k + c.SPARE_GROUPS) // (1 + (len(some) > 1))
            self._grow(
                len(inside)
                + max(min(2 * wanted + c.SPARE_GROUPS // 2, most), self._affordable(c.FREE_WORK))
            )
            rows = self._descend(self._rows)

    def _bar(self, row: int, fit: Fit) -> float:
        """The squared gradient norm above which a group may improve a fit."""
        sums, state = self.sums, self.working.state
        curvatures = state.request.blocks[state.lead :, 0]
        typical = float(curvatures.sum()) / len(curvatures)
        if fit.objective - sums.problem.least_objective <= sums.tolerance(fit.objective):
            return np.inf
        if len(fit.ids) < self._ks[row - SIZES]:
            return 2 * typical * sums.tolerance(fit.objective)
        return 2 * typical * c.PROMISE * self._drop_costs[row]

    def _descend(self, rows: Iterable[int]) -> list[int]:
        """Descend from these fits, unless a size has another origin; gives those that gained."""
        for row in rows:
            if self._origins[row] < 0:
                self._origins[row] = row
        self._gained[:] = 0
        work = self.working.run(task=DESCEND, tries=self._effort.tries, limit=np.inf)
        self.sums.work.spent, self._descent_work = (
            self.sums.work.spent + work,
            self._descent_work + work,
        )
        self._driver.record(float(self.working.state.values[-1]))
        return self._gained.nonzero()[0].tolist()

    # Restarts.

    def _restart(self, row: int, budget: float) -> tuple[bool, float]:
        """Iterated local search from the fit, and then from random supports.

        Gives whether they agreed on the best, and how far from it their optima were on average.
        """
        sums, state, k = self.sums, self.working.state, self._ks[row - SIZES]
        if k in (self._all.n_forced, len(self._all)) or not sums.better(
            state.least, state.values[row]
        ):
            return True, 0.0
        end, seed, needed = sums.work.spent + budget, next(self._seeds), self._effort.agreements
        done, agreements, n_descents, spread, gained = 0, 0, 0, 0.0, True
        while gained and sums.work.spent < end and not self._driver.expired():
            for outcome in self._outcomes(row, seed, done, budget / 2):
                sums.work.spent += outcome.work
                done, n_descents = done + 1, n_descents + outcome.n_descents
                spread += outcome.spread
                agrees = np.array_equal(outcome.chosen, state.chosen[row])
                if gained := not agrees and sums.better(outcome.value, state.values[row]):
                    state.theta[row], state.chosen[row] = outcome.theta, outcome.chosen
                    state.values[row], state.converged[row] = outcome.value, outcome.converged
                agrees = done > 1 and (agrees or not sums.better(state.values[row], outcome.value))
                agreements = 0 if gained else agreements + agrees
                self._driver.record(float(state.values[row]), keep=gained)
                # After a gain, any restarts that threads have made ahead are out of date.
                if (
                    gained
                    or agreements == needed
                    or sums.work.spent >= end
                    or self._driver.expired()
                ):
                    break
        return agreements == needed, spread / max(n_descents, 1)

    def _outcomes(self, row: int, seed: int, first: int, limit: float) -> Iterator[_Outcome]:
        """Restarts in order from number `first` on. Threads can work ahead, as none needs another."""
        main, idle, twins = self.working, SimpleQueue[WorkingSet](), []
        n_threads = (
            1 if main.Z is None else threads.parts(self._effort.agreements * 4, int(limit / 2))
        )
        for _ in range(n_threads if n_threads > 1 else 0):
            twins.append(twin := self._working_set(main.sparsity.ids, main))
            twin.take_fits(main)
        for working in twins or [main]:
            idle.put(working)

        learned = main.state.surcharges.copy()

        def restart(number: int) -> _Outcome:
            state = (working := idle.get()).state
            try:
                working.forget_model()
                state.surcharges[:] = learned
                own = 1 + (seed * 100_003 + number) * _MIXER % 2**64 // 2**33 % (2**31 - 2)
                task = {"source": -1 if number else row, "target": row, "seed": own, "limit": limit}
                work = working.run(
                    task=RESTART, tries=c.RESTART_TRIES, patience=self._effort.patience, **task
                )
                best = state.theta[BEST].copy(), state.chosen[BEST].copy(), state.values[BEST]
                return _Outcome(*best, state.converged[BEST], work, state.n_descents, state.spread)
            finally:
                idle.put(working)

        ahead = threads.ahead(restart, count(first), n_threads)
        try:
            yield from (each for _, each in ahead) if twins else map(restart, count(first))
        finally:
            for twin in twins:
                twin.cancelled = True
            main.forget_model()
            main.state.surcharges[:] = learned


def refine(
    sums: RowSums, ids: Indices, method: str, *, swaps: bool, perturb: bool, exhausted: Any
) -> Result:
    """The result of a `method` that has proposed the groups `ids`."""
    problem, sparsity = sums.problem, sums.problem.by_feature
    with sums.driver.phase("refit"):
        fit = refit(sums, ids, sums.null)
    held = (
        can_swap(problem) and sparsity.widest_support * len(sparsity.columns) <= c.LARGEST_TABLEAU
    )
    if not (swaps and held and fit.converged and sparsity.n_forced < sparsity.k < len(sparsity)):
        return finish(sums, fit, method, exhausted)
    search = Search(sums, [sparsity.k], ids, restricted=False)
    search.working.put(SIZES, ids, fit.point)
    search.descend()
    if perturb:
        search.perturb()
    return report(
        sums, search.polished(), method + " + swaps" + " + perturbation" * perturb, exhausted
    )
