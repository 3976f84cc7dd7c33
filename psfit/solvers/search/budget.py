"""One size's restarts: how long they go on, and which of their outcomes to keep."""

from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

import numpy as np

from psfit.solvers.search.constants import WIDE_SPREAD
from psfit.solvers.search.series import Outcome, Series
from psfit.solvers.search.sharing import Sharing
from psfit.solvers.search.working_set import WorkingSet


@dataclass
class Restarts:
    """Iterated local search from one fit, and then from random supports.

    They end when enough agree, or after `least` work. If the local optima lie far apart, there is
    more to gain, and they get up to `most` besides.
    """

    series: Series
    sharing: Sharing | None
    brief: float
    least: float
    most: float
    _count: int = 0
    _agreements: int = 0
    _work: float = 0.0
    _n_descents: int = 0
    _spread: float = 0.0

    @property
    def row(self) -> int:
        return self.series.row

    @property
    def budget(self) -> float:
        spread = self._spread / (self._n_descents + 1)
        return self.least + self.most * min(spread / WIDE_SPREAD, 1.0) ** 2

    @property
    def work_left(self) -> float:
        """At most, unless the budget grows."""
        agreed = self._agreements >= self.series.effort.agreements
        return 0.0 if agreed else max(self._left(briefly=False), 0.0)

    def run(self, working: WorkingSet, *, briefly: bool = False, anew: bool = False) -> bool:
        """Go on, for `brief` work or to the end; whether the fit gains. The set may be `anew`."""
        sums, state, row, improved = working.sums, working.state, self.row, False
        has_choice = working.sparsity.has_choice(state.ks[row] - state.lead)
        if not (has_choice and sums.better(state.least, state.values[row])):
            return False
        if anew:
            self.series, self._agreements = replace(self.series, first=self._count), 0
        left = partial(self._left, briefly)

        def goes_on() -> bool:
            wanted = self._agreements < self.series.effort.agreements and left() > 0
            return wanted and not sums.driver.expired()

        def worth_sharing() -> Sharing | None:
            return self.sharing if self.sharing and self.sharing.pays(working, left()) else None

        while goes_on():
            if sharing := worth_sharing():
                outcomes = sharing.outcomes(working, self.series, self._count, left)
            else:
                outcomes = self.series.outcomes(working, count(self._count), left)
            with closing(outcomes):
                for outcome in outcomes:
                    # Whoever worked ahead had to guess the limit, which matters if it was met.
                    if outcome.limit != left() and outcome.work > min(outcome.limit, left()):
                        break
                    gained = self._take(working, outcome)
                    improved |= gained
                    sums.driver.record(float(state.values[row]), keep=gained)
                    if gained or not goes_on() or worth_sharing() is not sharing:
                        break
        return improved

    def _left(self, briefly: bool) -> float:
        return (self.brief if briefly else self.budget) - self._work

    def _take(self, working: WorkingSet, outcome: Outcome) -> bool:
        sums, state, row = working.sums, working.state, self.row
        same = np.array_equal(outcome.chosen, state.chosen[row])
        if gained := not same and sums.better(outcome.value, state.values[row]):
            state.theta[row], state.chosen[row] = outcome.theta, outcome.chosen
            state.values[row], state.converged[row] = outcome.value, outcome.converged
            self._agreements = 0
        elif self._count > self.series.first:
            self._agreements += same or not sums.better(state.values[row], outcome.value)
        sums.work.spent += outcome.work
        self._count, self._work = self._count + 1, self._work + outcome.work
        self._n_descents = self._n_descents + outcome.n_descents
        self._spread = self._spread + outcome.spread
        return gained


def share_spent(restarts: list[Restarts]) -> float:
    """How much of their work these have behind them."""
    spent = sum(each._work for each in restarts)
    return spent / (spent + sum(each.work_left for each in restarts) or 1.0)
