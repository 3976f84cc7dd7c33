"""Numbered restarts from one fit. None depends on another, so threads and ranks can work ahead."""

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from queue import SimpleQueue

from psfit.kernels import threads
from psfit.kernels.arrays import Floats
from psfit.solvers.search.constants import QUICK_TRIES, Effort
from psfit.solvers.search.state import BEST, RESTART
from psfit.solvers.search.working_set import WorkingSet

# Knuth's multiplier, which spreads consecutive seeds.
_MIXER = 6364136223846793005


@dataclass(frozen=True, eq=False)
class Outcome:
    """A restart's best fit, and what the restart took and saw."""

    theta: Floats
    chosen: Floats
    value: float
    converged: float
    work: float
    limit: float
    n_descents: int
    spread: float


@dataclass(frozen=True)
class Series:
    """Restart `first` begins at the fit in `row`, and the later ones at random supports."""

    row: int
    seed: int
    effort: Effort
    first: int = 0

    @property
    def most_at_once(self) -> int:
        """More would seldom be needed before enough of them agree."""
        return 4 * self.effort.agreements

    def outcomes(
        self, main: WorkingSet, numbers: Iterable[int], limit: Callable[[], float]
    ) -> Generator[Outcome, None, None]:
        """Those of these restarts, in order. Each may take the work that `limit` then gives."""
        n_threads = 1 if main.Z is None else threads.parts(self.most_at_once, int(limit() / 2))
        twins = [main.twin() for _ in range(n_threads if n_threads > 1 else 0)]
        idle, learned = SimpleQueue[WorkingSet](), main.state.corrections.copy()
        for working in twins or [main]:
            idle.put(working)

        def restart(number: int) -> Outcome:
            working = idle.get()
            try:
                working.state.corrections[:] = learned
                return self._restart(working, number, limit())
            finally:
                idle.put(working)

        ahead = threads.ahead(restart, numbers, n_threads)
        try:
            yield from (each for _, each in ahead) if twins else map(restart, numbers)
        finally:
            for twin in twins:
                twin.cancelled = True
            main.forget_model()
            main.state.corrections[:] = learned

    def _restart(self, working: WorkingSet, number: int, limit: float) -> Outcome:
        state, effort = working.state, self.effort
        working.forget_model()
        work = working.run(
            task=RESTART,
            source=-1 if number > self.first else self.row,
            target=self.row,
            seed=1 + (self.seed * 100_003 + number) * _MIXER % 2**64 // 2**33 % (2**31 - 2),
            tries=QUICK_TRIES,
            patience=effort.patience,
            slight=effort.slight,
            persistence=effort.persistence,
            limit=limit,
        )
        best = state.theta[BEST].copy(), state.chosen[BEST].copy(), state.values[BEST]
        return Outcome(*best, state.converged[BEST], work, limit, state.n_descents, state.spread)
