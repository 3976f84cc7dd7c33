"""Restarts dealt out among the ranks.

Each rank works through its numbers on a thread, without waiting for the others. Now and then the
ranks hand in what they have finished, and the numbers not yet begun are dealt again, so that a slow
rank holds nobody up. Rank 0 takes the outcomes in order, as it would its own.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from contextvars import copy_context
from functools import partial
from itertools import count, filterfalse, islice, tee
from typing import Any, TypeVar

import numpy as np

from psfit.comm.base import Communicator
from psfit.comm.coordinator import Coordinator
from psfit.comm.launch import is_shared
from psfit.kernels.arrays import Floats, Indices
from psfit.problems.objective import LocalObjective
from psfit.problems.problem import Problem
from psfit.solvers.driver import Control, Driver
from psfit.solvers.search import constants as c
from psfit.solvers.search.replica import all_rows, needs_rows, replica
from psfit.solvers.search.series import Outcome, Series
from psfit.solvers.search.working_set import WorkingSet
from psfit.solvers.sums.row_sums import RowSums

T = TypeVar("T")

# All that a restart reads of the search so far.
_FITS = "ridge", "theta", "chosen", "values", "converged", "corrections"


class _Numbers:
    """This rank's share of the numbers from `first` on, if `n_ranks` take them in turn."""

    def __init__(self, first: int, comm: Communicator, n_ranks: int) -> None:
        self._lowest, self._comm, self._n_ranks = first, comm, n_ranks
        self._lock, self._begun = threading.Lock(), set[int]()
        self._deal()

    def __iter__(self) -> Iterator[int]:
        while self._comm.rank < self._n_ranks:
            with self._lock:
                self._taken.append(number := next(self._own))
            yield number

    def deal_again(self, finished: list[T]) -> list[T]:
        """Gives all ranks' `finished`, which share the message. Collective."""
        with self._lock:
            reports = self._comm.collect((self._taken, finished))
            self._begun.update(*(taken for taken, _ in reports))
            self._deal()
        return [each for _, part in reports for each in part]

    def _deal(self) -> None:
        while self._lowest in self._begun:
            self._lowest += 1
        free = filterfalse(self._begun.__contains__, count(self._lowest))
        self._own, self._taken = islice(free, self._comm.rank, None, self._n_ranks), list[int]()


class Sharing:
    """Every rank has one, and serves its `routines`. Rows travel only if they `may_travel`."""

    def __init__(self, problem: Problem, comm: Communicator, *, may_travel: bool) -> None:
        self._problem, self._comm, self._may_travel = problem, comm, may_travel
        #: On rank 0, the groups of the ranks' replicas.
        self._replicated = b""
        self._replica: WorkingSet
        self._numbers: _Numbers
        self._thread: Future[None] | None = None
        self._finished = deque[tuple[int, Outcome]]()
        self._limit = 0.0

    def routines(self) -> dict[str, Callable[..., Any]]:
        """The requests that a coordinator can make, by name."""
        own = self._all_rows, self._replicate, self._start, self._hand_in, self._stop
        return {routine.__name__: routine for routine in own}

    def offer_rows(self, sums: RowSums) -> None:
        """Let rank 0 fetch few rows, once its requests have cost more than that would."""
        n, width = self._problem.n_samples, len(self._problem.factor)
        if self._may_travel and n <= c.FEW_ROWS and n * width <= c.SMALL_PROBLEM:
            fetch = partial(self._ask, "_all_rows", np.arange(width))
            sums.copy_rows_after(c.USUAL_REQUESTS + n * width / c.ENTRIES_PER_REQUEST, fetch)

    def pays(self, working: WorkingSet, work: float) -> bool:
        """Whether restarts of this much work are worth a replica on every rank."""
        if working.sparsity.ids.tobytes() == self._replicated:
            return work >= c.LEAST_SHARED
        rows = self._problem.n_samples * working.state.m * needs_rows(working)
        if rows > c.REPLICATED_ENTRIES * self._may_travel:
            return False
        gram = 0 if working.gram is None else working.gram.size
        return work >= c.LEAST_SHARED + c.PER_ENTRY_SENT * (rows + gram)

    def outcomes(
        self, working: WorkingSet, series: Series, first: int, limit: Callable[[], float]
    ) -> Generator[Outcome, None, None]:
        """On rank 0, `Series.outcomes` from the number `first` on."""
        ask, driver = self._ask, working.sums.driver
        if (ids := working.sparsity.ids).tobytes() != self._replicated:
            ask("_replicate", ids, working.n_sizes, working.gram, needs_rows(working))
            self._replicated = ids.tobytes()
        fits = {name: getattr(working.state, name) for name in _FITS}
        ask("_start", series, first, working.state.ks, fits, limit(), driver.seconds_left())
        began, exchange, done, running = time.perf_counter(), 0.0, dict[int, Outcome](), True
        try:
            for number in count(first):
                while number not in done:
                    if driver.overtime() > 3 * c.GRACE:
                        return
                    asked = time.perf_counter()
                    pause = max(c.PAUSE_SHARE * (asked - began), c.PAUSE_PER_EXCHANGE * exchange)
                    most = min(c.MOST_PAUSE, max(driver.seconds_left(), c.GRACE))
                    pause = min(max(pause, c.LEAST_PAUSE), most)
                    done |= ask("_hand_in", pause, limit())
                    exchange = time.perf_counter() - asked - pause
                yield done.pop(number)
        except Exception as error:
            running = not is_shared(error)
            raise
        finally:
            if running:
                ask("_stop")

    def _ask(self, name: str, *arguments: Any) -> Any:
        """Not through the search's own coordinator, which may answer from a checkpoint."""
        return Coordinator(self._comm, self.routines()).together(name, *arguments)

    def _all_rows(self, features: Indices) -> LocalObjective:
        return all_rows(self._problem, features, self._comm)

    def _replicate(self, ids: Indices, n_sizes: int, gram: Floats | None, with_rows: bool) -> None:
        features = self._problem.by_feature.restrict(ids).columns
        rows = self._all_rows(features) if with_rows else None
        with self._comm.agreed():
            self._replica = replica(self._problem, ids, n_sizes, gram, rows)

    def _start(
        self,
        series: Series,
        first: int,
        ks: Indices,
        fits: dict[str, Floats],
        limit: float,
        seconds: float,
    ) -> None:
        working = self._replica
        self._numbers = _Numbers(first, self._comm, min(self._comm.size, series.most_at_once))
        working.state.set(ks=ks)
        for name, values in fits.items():
            getattr(working.state, name)[:] = values
        working.sums.driver = driver = Driver(Control(time_limit=max(seconds, 1e-9)))
        working.cancelled, self._limit = False, limit

        def work() -> None:
            numbers, labels = tee(self._numbers)
            with closing(series.outcomes(working, numbers, lambda: self._limit)) as outcomes:
                for numbered in zip(labels, outcomes, strict=True):
                    self._finished.append(numbered)
                    if working.cancelled or driver.expired():
                        return

        pool = ThreadPoolExecutor(1)
        self._thread = pool.submit(copy_context().run, work)
        pool.shutdown(wait=False)

    def _hand_in(self, pause: float, limit: float) -> dict[int, Outcome]:
        """After a pause, since a rank that waited in MPI would spin on the thread's core."""
        self._limit = limit
        try:
            time.sleep(pause)
            with self._comm.agreed():
                if self._thread and self._thread.done():
                    self._thread.result()
            own = [self._finished.popleft() for _ in range(len(self._finished))]
            return dict(self._numbers.deal_again(own))
        except BaseException:
            self._stop()
            raise

    def _stop(self) -> None:
        self._replica.cancelled = True
        if self._thread:
            self._thread.exception()  # waits for it
        self._thread = None
        self._finished.clear()
