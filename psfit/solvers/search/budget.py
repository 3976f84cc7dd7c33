"""One size's restarts: how long they go on, and how threads share them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from queue import SimpleQueue

import numpy as np

from psfit.kernels import threads
from psfit.kernels.arrays import Floats
from psfit.solvers.search.constants import QUICK_TRIES, WIDE_SPREAD, Effort
from psfit.solvers.search.state import BEST, RESTART
from psfit.solvers.search.working_set import WorkingSet

# Knuth's multiplier, which spreads consecutive seeds.
_MIXER = 6364136223846793005


@dataclass(frozen=True, eq=False)
class _Outcome:
    """A restart's best fit, and what the restart took and saw."""

    theta: Floats
    chosen: Floats
    value: float
    converged: float
    work: float
    limit: float
    n_descents: int
    spread: float


@dataclass
class Restarts:
    """Iterated local search from the fit in `row`, and then from random supports.

    They end when enough agree, or after `least` work. If the local optima lie far apart, there is
    more to gain, and they get up to `most` besides.
    """

    row: int
    seed: int
    effort: Effort
    brief: float
    least: float
    most: float
    _count: int = 0
    #: The number of the restart that begins at the fit itself.
    _first: int = 0
    _agreements: int = 0
    _work: float = 0.0
    _n_descents: int = 0
    _spread: float = 0.0

    @property
    def budget(self) -> float:
        spread = self._spread / (self._n_descents + 1)
        return self.least + self.most * min(spread / WIDE_SPREAD, 1.0) ** 2

    def run(self, working: WorkingSet, *, briefly: bool = False, anew: bool = False) -> bool:
        """Go on, for `brief` work or to the end; whether the fit gains. The set may be `anew`."""
        sums, state, row, improved = working.sums, working.state, self.row, False
        if state.ks[row] in (state.n_forced, state.n_groups) or not sums.better(
            state.least, state.values[row]
        ):
            return False
        if anew:
            self._first, self._agreements = self._count, 0

        def goes_on() -> bool:
            wanted = self._agreements < self.effort.agreements and self._left(briefly) > 0
            return wanted and not sums.driver.expired()

        while goes_on():
            for outcome in self._outcomes(working, briefly):
                # A thread that worked ahead had to guess its limit, which matters if it was met.
                if outcome.limit != (left := self._left(briefly)) and outcome.work > min(
                    outcome.limit, left
                ):
                    break
                gained = self._take(working, outcome)
                improved |= gained
                sums.driver.record(float(state.values[row]), keep=gained)
                if gained or not goes_on():
                    break
        return improved

    def _left(self, briefly: bool) -> float:
        return (self.brief if briefly else self.budget) - self._work

    def _take(self, working: WorkingSet, outcome: _Outcome) -> bool:
        sums, state, row = working.sums, working.state, self.row
        same = np.array_equal(outcome.chosen, state.chosen[row])
        if gained := not same and sums.better(outcome.value, state.values[row]):
            state.theta[row], state.chosen[row] = outcome.theta, outcome.chosen
            state.values[row], state.converged[row] = outcome.value, outcome.converged
            self._agreements = 0
        elif self._count > self._first:
            self._agreements += same or not sums.better(state.values[row], outcome.value)
        sums.work.spent += outcome.work
        self._count, self._work = self._count + 1, self._work + outcome.work
        self._n_descents = self._n_descents + outcome.n_descents
        self._spread = self._spread + outcome.spread
        return gained

    def _outcomes(self, main: WorkingSet, briefly: bool) -> Iterator[_Outcome]:
        """The next restarts in order. None depends on another, so threads can work ahead."""
        n_threads = (
            1
            if main.Z is None
            else threads.parts(4 * self.effort.agreements, int(self._left(briefly) / 2))
        )
        twins = [main.twin() for _ in range(n_threads if n_threads > 1 else 0)]
        idle, learned = SimpleQueue[WorkingSet](), main.state.corrections.copy()
        for working in twins or [main]:
            idle.put(working)

        def restart(number: int) -> _Outcome:
            state, limit = (working := idle.get()).state, self._left(briefly)
            try:
                working.forget_model()
                state.corrections[:] = learned
                work = working.run(
                    task=RESTART,
                    source=-1 if number > self._first else self.row,
                    target=self.row,
                    seed=1 + (self.seed * 100_003 + number) * _MIXER % 2**64 // 2**33 % (2**31 - 2),
                    tries=QUICK_TRIES,
                    patience=self.effort.patience,
                    slight=self.effort.slight,
                    persistence=self.effort.persistence,
                    limit=limit,
                )
                best = state.theta[BEST].copy(), state.chosen[BEST].copy(), state.values[BEST]
                return _Outcome(
                    *best, state.converged[BEST], work, limit, state.n_descents, state.spread
                )
            finally:
                idle.put(working)

        numbers = count(self._count)
        ahead = threads.ahead(restart, numbers, n_threads)
        try:
            yield from (each for _, each in ahead) if twins else map(restart, numbers)
        finally:
            for twin in twins:
                twin.cancelled = True
            main.forget_model()
            main.state.corrections[:] = learned
