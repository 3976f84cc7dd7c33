"""The best fit of each size: it grows the working set, and calls the compiled search.

A single fit is a path of one size.
"""

from collections.abc import Iterable
from functools import partial
from itertools import count

import numpy as np

from psfit.kernels.arrays import Floats, Indices, top_k
from psfit.problems.factor import LARGEST_FACTOR
from psfit.problems.problem import ProblemSummary
from psfit.solvers.search import constants as c
from psfit.solvers.search.budget import Restarts, share_spent
from psfit.solvers.search.fits import polished, refit
from psfit.solvers.search.series import Series
from psfit.solvers.search.sharing import Sharing
from psfit.solvers.search.state import DESCEND, SIZES, TRIAL
from psfit.solvers.search.working_set import WorkingSet
from psfit.solvers.sums.row_sums import Fit, RowSums


def can_swap(problem: ProblemSummary) -> bool:
    """Whether a tableau on k groups is small enough to hold."""
    left_out = sum(len(own) - c.MOST_COMBINATIONS for own in problem.many_levels)
    return problem.by_feature.widest_support - left_out <= LARGEST_FACTOR


def promises(problem: ProblemSummary, gradient: Floats) -> Floats:
    """Each group's squared gradient norm, in the directions that its bounds allow."""
    sparsity = problem.sparsity
    own = gradient[sparsity.columns]
    if sparsity.box is not None:
        own = np.where(np.where(own > 0, *sparsity.box), own, 0.0)
    return sparsity.totals(own * own)


class Search:
    """Fits of the ascending sizes `ks`, the largest from the groups `start`.

    Call `descend`, and then `verify` or `perturb`. Unless it is `restricted`, the working set is
    every group. A `draft` is only to be scored. `care` scales what each size gets in any case.
    """

    def __init__(
        self,
        sums: RowSums,
        ks: list[int],
        start: Indices,
        *,
        restricted: bool = True,
        draft: bool = False,
        care: float = 1.0,
        sharing: Sharing | None = None,
    ) -> None:
        self._sharing = sharing
        self.sums, self._driver, self._ks, self._draft = sums, sums.driver, ks, draft
        # High effort goes on from where normal effort ends, and so is never worse.
        name = sums.driver.control.effort
        self._efforts = [c.EFFORTS[each] for each in ["normal"] * (name == "high") + [name]]
        self._effort, self._rows = self._efforts[0], range(SIZES, SIZES + len(ks))
        self._all = sums.problem.by_feature
        self._seeds = count(sums.driver.control.seed % 2**31 * 1000)
        lead, slots = sums.problem.lead, SIZES + len(ks)
        # What the compiled search keeps for each size. It outlasts a working set.
        self._origins, self._gained, self._downwards, self._upwards = np.zeros((4, slots), np.intp)
        self._drop_costs, self._add_gains = np.zeros((2, slots))
        self._by_size = {
            "ks": np.array([0] * SIZES + ks) + lead,
            "origins": self._origins,
            "gained": self._gained,
            "downwards": self._downwards,
            "upwards": self._upwards,
            "drop_costs": self._drop_costs,
            "add_gains": self._add_gains,
        }
        self._descent_work, self._care = 0.0, care
        # Until its own cost is that of a pass over X, a larger working set saves time.
        width = len(self._all.columns) // (1 if self._all.parents is None else c.PAIR_DISCOUNT)
        self._step = max(c.FREE_WORK * min(len(ks), 2), sums.work.evaluation_cost(width))
        size = max(
            c.FIRST_GROUPS_PER_MEMBER * self._all.k + c.SPARE_GROUPS,
            self._affordable(self._step, 0),
        )
        ids, self._scores = self._all.ids, np.zeros(len(self._all))
        # The loss's gradient does not show which groups linear constraints call for.
        restricted &= not self._all.linear
        if restricted and max(1.25 * size, self._affordable(4 * self._step, 0)) < len(ids):
            self._scores = promises(sums.problem, sums.problem.null_gradient)
            ids = self._with_best(start, size)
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
        late = self._driver.timed_out and self._driver.overtime() > c.GRACE
        if late and not self.working.state.smoothing:
            return self.fit(index)
        with self._driver.phase("refit"):
            return polished(self.working, self._rows[index])

    def stands_out(self, index: int = -1) -> bool:
        """Whether each member of a fit is worth far more than any other group would add."""
        row = self._rows[index]
        return bool(self._add_gains[row] < c.STANDS_OUT * self._drop_costs[row])

    def descend(self) -> None:
        """Swap, and bring in the groups that the gradient favours, until neither helps."""
        with self._driver.phase("swaps"):
            before = self.sums.work.spent
            self._effort = self._efforts[0]
            self._extend_for(self._descend(self._rows, c.QUICK_TRIES))
            self._descent_work = self.sums.work.spent - before
        # The groups that are best on their own make a second start, far from forward selection's.
        cheap = self._descent_work <= c.SECOND_START and len(self._ks) == 1
        if cheap and not (self.working.state.exact or self.stands_out() or self._driver.expired()):
            self.offer(self._marginal(self._ks[-1]))

    def offer(self, ids: Indices) -> None:
        """Descend from another method's support, within the working set, for the largest size."""
        with self._driver.phase("swaps"):
            self.working.put(TRIAL, ids, self.fit().point)
            self._origins[-1] = TRIAL
            self._extend_for(self._descend([], c.QUICK_TRIES))

    def verify(self) -> None:
        """Descend with all the effort's tries, among as many groups as it affords."""
        for effort in self._efforts:
            self._effort = effort
            self._verify(0.0)

    def perturb(self, share: float = 1.0, indices: list[int] | None = None) -> None:
        """Restart for a short while, `verify`, and go on where that promises much.

        The sizes at these `indices` have this `share` of one fit's effort between them.
        """
        indices = list(range(len(self._ks))) if indices is None else indices
        with self._driver.phase("perturbation"):
            for effort in self._efforts:
                self._effort = effort
                restarts = [self._restarts(index, share / len(self._ks)) for index in indices]
                part = effort.most / self._efforts[-1].most if effort.most else 1.0
                with self._driver.course.part(share=part, gauge=partial(share_spent, restarts)):
                    self._perturb(restarts)

    @property
    def _tries(self) -> int:
        return max(int(self._effort.tries * min(self._care, 1.0) ** 0.5), c.QUICK_TRIES)

    def _verify(self, width: float) -> None:
        size, now = self._affordable(max(width, self._effort.width), 0), len(self.working.sparsity)
        widens = now < len(self._all) and size >= min(2 * now, len(self._all))
        with self._driver.phase("swaps"):
            if widens and not self._driver.expired():
                self._grow(size)
            unsure = self._tries > c.QUICK_TRIES and not self.working.state.exact
            unsure &= self._tableau_work() < c.DEAR_TABLEAU * self._effort.persistence
            if widens or unsure or self._upwards.any():
                self._extend_for(self._descend(self._rows, self._tries))

    def _perturb(self, restarts: list[Restarts]) -> None:
        by_size = partial(self._driver.course.each, "size", restarts)
        self._mark([each.row for each in by_size() if each.run(self.working, briefly=True)])
        before = len(self.working.sparsity)
        self._verify(c.DESCENT_SHARE * sum(each.budget for each in restarts))
        anew = len(self.working.sparsity) > before
        if gained := [each.row for each in by_size() if each.run(self.working, anew=anew)]:
            self._mark(gained)
            self._extend_for(sorted({*gained, *self._descend(gained, self._tries)}))

    def _restarts(self, index: int, share: float) -> Restarts:
        effort, row, k = self._effort, self._rows[index], self._ks[index]
        brief, longer = effort.least * self._care, 0.0
        if self._all.linear:
            brief *= c.CONSTRAINED_RESTARTS
        if not self.stands_out(index):
            again = min(effort.again * self._descent_work, 5 * effort.persistence)
            brief += again * share / len(self._ks) ** 0.5
            # One more group's gain is about what separates local optima, and so what is at stake.
            stake = self._add_gains[row] / (abs(self.working.state.values[row]) + 1e-300)
            longer = effort.at_stake * min(stake / c.HIGH_STAKE, 1.0) ** 2 * min(share, 1.0)
        most = effort.most * min(share, 1.0) * min(k / c.HARD_SIZE, 1.0) ** 3
        # A restart that can afford no more than its first tableaus gains nothing.
        tableaus = self._tableau_work() * (1 if self.working.state.exact else 3)
        if brief + longer < c.LEAST_RESTART + tableaus:
            brief = longer = 0.0
        series = Series(row, next(self._seeds), effort)
        return Restarts(series, self._sharing, brief, brief + longer, most)

    def _tableau_work(self) -> float:
        state, size = self.working.state, self._all.widest_support
        return state.m * size * (size / 4 + (not state.quadratic) * self.sums.work.per_entry)

    def _mark(self, rows: list[int]) -> None:
        """Have the neighbouring sizes start from these fits in the next descent."""
        self._downwards[rows] = self._upwards[rows] = 1

    def _descend(self, rows: Iterable[int], tries: int) -> list[int]:
        """Descend from these fits, unless a size has another origin; gives those that gained."""
        for row in rows:
            if self._origins[row] < 0:
                self._origins[row] = row
        effort, state = self._effort, self.working.state
        # The Hessian that many classes share ranks swaps poorly, so they need more refits.
        classes = max(state.q * state.softmax / c.FEW_CLASSES, 1.0)
        state.slight, state.persistence = (
            effort.slight,
            effort.persistence * classes / len(self._ks) ** 0.5,
        )
        self._gained[:], both_ways = 0, self.working.state.exact or not self._draft
        self.sums.work.spent += self.working.run(
            task=DESCEND, tries=tries, both_ways=both_ways, limit=np.inf
        )
        self._upwards[-1] = 0
        self._complete()
        self._driver.record(float(self.working.state.values[-1]))
        return self._gained.nonzero()[0].tolist()

    def _complete(self) -> None:
        """Whatever the clock has cut short, each size has a fit, and none worse than a smaller."""
        working, values = self.working, self.working.state.values
        if values[SIZES] == np.inf:
            ids = self._marginal(self._ks[0])
            fit = refit(self.sums, ids, self.sums.null)
            working.put(SIZES, fit.ids, fit.point)
            values[SIZES] = fit.objective
        if (values[SIZES + 1 :] > values[SIZES:-1]).any():
            for row in self._rows[1:]:
                if self.sums.better(values[row - 1], values[row]):
                    working.copy_fit(row, row - 1)

    def _marginal(self, k: int) -> Indices:
        """The k groups of the working set that are best on their own."""
        ids = self.working.sparsity.ids
        scores = promises(self.sums.problem, self.sums.problem.null_gradient)[ids]
        scores[: self._all.n_forced] = np.inf
        return ids[self.working.sparsity.admitted(top_k(scores, k))]

    def _extend_for(self, rows: list[int]) -> None:
        """Add the outside groups whose gradient at these fits promises a gain, while that helps."""
        sums = self.sums
        while rows and not self.covers_all and not self._driver.expired():
            inside = self.working.sparsity.ids
            some = rows[:: -((len(rows) - 1) // c.SIZES_PER_PASS + 1)]
            fits = [self.working.fit(row) for row in some]
            promising = np.zeros(len(self._all), dtype=bool)
            self._scores = np.zeros(len(self._all))
            for row, fit, gradient in zip(some, fits, sums.gradients(fits), strict=True):
                scores = promises(sums.problem, gradient)
                scores[inside] = 0.0
                promising |= scores > max(self._bar(row, fit), c.RUNNER_UP * scores.max())
                np.maximum(self._scores, scores / (scores.max() or 1.0), out=self._scores)
            self._scores += promising
            if not (wanted := int(promising.sum())):
                return
            most = (len(some) + 1) // 2 * self._all.k + c.SPARE_GROUPS
            free = min(
                self._affordable(self._step, len(inside)), len(inside) + c.SPARE_GROUPS + 4 * wanted
            )
            self._grow(max(len(inside) + min(wanted + c.SPARE_GROUPS // 2, most), free))
            before = self.working.state.values.copy()
            rows, values = self._descend(self._rows, c.QUICK_TRIES), self.working.state.values
            rows = [
                row
                for row in rows
                if before[row] - values[row] > self._effort.slight * abs(values[row])
            ]
            if self._draft:
                return

    def _bar(self, row: int, fit: Fit) -> float:
        """The squared gradient norm above which a group may improve a fit."""
        sums, state = self.sums, self.working.state
        if not sums.better(state.least, fit.objective):
            return np.inf
        curvatures = state.request.blocks[state.starts[state.lead : -1], 0]
        full = len(fit.ids) == self._ks[row - SIZES]
        gain = c.PROMISE * self._drop_costs[row] if full else sums.tolerance(fit.objective)
        return 2 * gain * float(curvatures.sum()) / len(curvatures)

    def _affordable(self, work: float, now: int) -> int:
        """To how many groups this work takes a set of `now`: copied, and descended on once."""
        prices, problem, size = self.sums.work, self.sums.problem, self._all.widest_support
        rows = (size + problem.n_outputs) * prices.per_entry
        sweeps = (size + problem.n_outputs) * size
        moves = (
            sweeps + size * prices.per_column / len(self._ks) / 2
            if problem.quadratic
            else c.MODELS_PER_DESCENT * (rows + sweeps + prices.per_diagonal)
        )
        widths = max(len(self._all.columns), 1) / max(len(self._all), 1)
        columns = now * widths + work / (3 * prices.per_column + rows + len(self._ks) * moves)
        if problem.quadratic:  # if rows are dear, it gets the whole Gram matrix
            whole = np.sqrt((now * widths) ** 2 + 2 * work / prices.per_entry)
            columns = min(columns, max(whole, c.CHEAP_ROW / prices.height))
        entries = prices.height * len(self._all.columns)
        if not now and entries > c.SMALL_X and self._effort is not c.EFFORTS["high"]:
            columns = min(columns, max(0.4 * c.SMALL_X, c.COPIED_SHARE * entries) / prices.height)
        return int(columns / widths)

    def _with_best(self, ids: Indices, size: int) -> Indices:
        scores = self._scores.copy()
        scores[ids] = np.inf
        return self._all.with_parents(top_k(scores, max(size, len(ids))))

    def _working_set(self, ids: Indices) -> WorkingSet:
        working = WorkingSet(self.sums, ids, len(self._ks))
        working.state.set(**self._by_size)
        return working

    def _grow(self, size: int) -> None:
        (earlier := self.working).release()
        self.working = self._working_set(self._with_best(earlier.sparsity.ids, size))
        self.working.take_fits(earlier)
        self.working.form_gram(earlier)
