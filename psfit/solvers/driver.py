"""The loop that every solver runs in: limits, history, phases, progress and checkpoints."""

import copy
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar

import numpy as np

from psfit.comm.base import Communicator
from psfit.comm.coordinator import Coordinator
from psfit.kernels.arrays import Floats
from psfit.solvers.checkpoint import CheckpointingCoordinator, CheckpointState
from psfit.solvers.course import Course
from psfit.solvers.result import Compact, Result, Status, Step

T = TypeVar("T")


@dataclass(frozen=True)
class Control:
    """What the user asks of a fit, whichever solver runs it."""

    effort: str = "normal"
    seed: int = 0
    time_limit: float | None = None
    #: Coefficients (features, outputs) whose support is a starting point.
    start: Floats | None = None
    progress: Callable[[Step], None] | None = None
    #: An earlier result's `state`.
    state: dict[str, Floats] | None = None


class Driver:
    """One fit's clock and record."""

    def __init__(self, control: Control | None = None) -> None:
        self.control = control or Control()
        self.history: list[Step] = []
        self.phases: dict[str, float] = {}
        self.course = Course()
        #: Whether a time limit or Ctrl-C has cut anything short, and whether Ctrl-C was pressed.
        self.timed_out = self.interrupted = False
        #: How often a limit has been found to be reached.
        self.n_cuts = 0
        #: On every rank, if there is a checkpoint.
        self.checkpoint: CheckpointState | None = None
        self._deadline = self._expired_at = np.inf
        #: Whether a block that was `leaving` time has been cut short.
        self.cut_early, self._reserve = False, 0.0
        self._began = self._switched = time.perf_counter()
        self._phase = ""

    @property
    def activity(self) -> str:
        """The name of the current phase."""
        return self._phase

    def elapsed(self) -> float:
        """Seconds since the fit began."""
        return time.perf_counter() - self._began

    def expired(self) -> bool:
        """Whether this rank's clock has passed the time limit. Ask only with work left to do."""
        self.timed_out = self.timed_out or self.interrupted or self.seconds_left() < 0
        self.n_cuts += self.timed_out
        return self.timed_out

    def overtime(self) -> float:
        """Seconds since the time limit was first found to have passed; negative until then."""
        if not self.expired():
            self._expired_at = np.inf
            return -1.0
        self._expired_at = min(self._expired_at, self.elapsed())
        return self.elapsed() - self._expired_at

    def seconds_left(self) -> float:
        """By this rank's clock; infinite without a limit."""
        return (
            min((self.control.time_limit or np.inf) - self._reserve, self._deadline)
            - self.elapsed()
        )

    @contextmanager
    def interruptible(self, time_limit: float | None) -> Iterator[None]:
        """Give the block a time limit of its own, and let the first Ctrl-C act like that limit."""
        self._deadline, before = self.elapsed() + (time_limit or np.inf), self.timed_out
        try:
            with self.catching_ctrl_c():
                yield
        finally:
            self._deadline, self.timed_out = np.inf, before

    @contextmanager
    def catching_ctrl_c(self) -> Iterator[None]:
        """In the block, the first Ctrl-C acts like the time limit."""

        def interrupt(*_: Any) -> None:
            self.interrupted = True
            signal.signal(signal.SIGINT, signal.default_int_handler)

        on_main = threading.current_thread() is threading.main_thread()
        listens = on_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if listens and not self.interrupted:
            signal.signal(signal.SIGINT, interrupt)
        try:
            yield
        finally:
            if listens:
                signal.signal(signal.SIGINT, signal.default_int_handler)

    @contextmanager
    def leaving(self, share: float) -> Iterator[None]:
        """Let the block's time run out early, so that this share of the limit is left."""
        self._reserve, deadline = share * (self.control.time_limit or 0.0), self._deadline
        self._deadline = (1 - share) * deadline + share * self.elapsed()
        try:
            yield
        finally:
            self._reserve, self._deadline, self._expired_at = 0.0, deadline, np.inf
            self.cut_early, self.timed_out = self.cut_early or self.timed_out, False

    def rounds(self, limit: int, stop: Callable[[], bool] | None = None) -> Iterator[int]:
        """Count up to `limit`, ending early on the time limit but never before the first round.

        Clocks differ, so a loop that several ranks run passes its own agreed `stop` test.
        """
        stop = stop or self.expired
        for index in range(limit):
            if index and stop():
                return
            yield index

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Name the work in the block; time in a nested phase counts for that phase alone."""
        outer = self._switch(name)
        try:
            yield
        finally:
            self._switch(outer)

    def record(
        self,
        objective: float | None = None,
        *,
        keep: bool = True,
        lower_bound: float | None = None,
        **residuals: float,
    ) -> None:
        """Report progress, and `keep` it in the history."""
        step = Step(self._phase, self.elapsed(), objective, residuals, lower_bound)
        if keep:
            self.history.append(step)
        if self.control.progress:
            self.control.progress(step)
        if self.checkpoint:
            self.checkpoint.tick()

    def stage(self, name: str, comm: Communicator, compute: Callable[[], T]) -> T:
        """What `compute` returns, unless an earlier run has finished this stage. Collective.

        The name must settle the value, given the data, the settings and any outer stages.
        """
        if not (checkpoint := self.checkpoint):
            return compute()
        if (known := comm.broadcast(checkpoint.recall(name))) is not None:
            return known[0]
        cuts = self.n_cuts
        with checkpoint.within(name):
            value = compute()
        if comm.rank == 0 and cuts == self.n_cuts and not self.timed_out:
            checkpoint.finish(name, [copy.deepcopy(value)])
        return value

    def solved(
        self, name: str, solver: "Solver", problem: Callable[[], Any], comm: Communicator
    ) -> Result:
        """A solver's result, as a `stage`. The problem is built only if it is needed."""
        if not self.checkpoint:
            return solver.solve(problem(), comm, self)
        compact = self.stage(name, comm, lambda: Compact.of(solver.solve(problem(), comm, self)))
        return replace(compact.whole(), history=self.history)

    def coordinator(
        self, comm: Communicator, routines: Mapping[str, Callable[..., Any]]
    ) -> Coordinator:
        """One whose answers go into the checkpoint. They must depend on its requests alone."""
        if not self.checkpoint:
            return Coordinator(comm, routines)
        return CheckpointingCoordinator(comm, routines, self.checkpoint, lambda: self.timed_out)

    def result(self, coef: Floats, objective: float, method: str, exhausted: Any) -> Result:
        """The result of this run. `exhausted` is the solver, if it ran out of iterations."""
        result = Result(
            coef, np.zeros(1), objective, Status.CONVERGED, method, 0, history=self.history
        )
        if self.timed_out or self.cut_early:
            result.status = Status.INTERRUPTED if self.interrupted else Status.TIME_LIMIT
        elif exhausted:
            result.status = Status.MAX_ITER
            result.warnings.append(
                f"{type(exhausted).__name__} ran out of iterations (max_iter={exhausted.max_iter}),"
                " so a better answer may have been missed. Raise its max_iter or tol."
            )
        return result

    def infeasible(self, size: int, method: str, cause: str) -> Result:
        """The result when no point was found that meets the constraints."""
        result = self.result(np.full((size, 1), np.nan), np.inf, method, None)
        result.status, result.warnings = Status.INFEASIBLE, [f"Infeasible: {cause}."]
        return result

    def _switch(self, name: str) -> str:
        now, previous = time.perf_counter(), self._phase
        if previous:
            self.phases[previous] = self.phases.get(previous, 0.0) + now - self._switched
        self._phase, self._switched = name, now
        return previous


class Solver(Protocol):
    """Frozen settings with one method."""

    def solve(self, problem: Any, comm: Communicator, driver: Driver) -> Result:
        """The same result on every rank. Collective."""
