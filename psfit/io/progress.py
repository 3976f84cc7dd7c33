"""Showing how far a fit has come, and how much is left."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from numbers import Integral
from typing import Any

from psfit.io.screens import Reading, Screen, live_screen
from psfit.solvers.driver import Driver
from psfit.solvers.result import Step, relative_gap

# Seconds before an unasked display appears, between redrawings, and between lines of a log.
_DELAY, _REDRAW_EVERY, _LINE_EVERY = 1.5, 0.25, 5.0


class Progress:
    """A bar in a terminal or a notebook, and elsewhere a line every few seconds.

    A thread draws it, so that it stays alive during a long pass over X. At `verbose` 0 a short fit
    shows nothing. At 1 a log has a line for each change too, and 2 makes any screen a log.
    """

    def __init__(self, verbose: int = 0, activity: str = "") -> None:
        self.activity, self._verbose = activity, verbose
        self._driver: Driver | None = None
        self._figures, self._place, self._logged = "", "", ("", "")
        self._began = self._written = time.monotonic()
        self._is_shown = self._logs = False

    def __call__(self, step: Step) -> None:
        """Note the latest step."""
        self.activity, course = step.phase, self._driver.course if self._driver else None
        if figures := _figures(step, course.goal if course else None):
            self._figures, self._place = figures, course.place() if course else ""
            if self._logs and self._logged != (figures, self._place):
                self._logged = figures, self._place
                self._write_line()

    @contextmanager
    def shown(self, driver: Driver | None = None) -> Iterator[None]:
        """Show it during the block, following `driver`. Blocks may be nested."""
        self._driver = driver
        if self._is_shown:
            yield
            return
        with ExitStack() as stack:
            screen = stack.enter_context(live_screen()) if self._verbose < 2 else None
            self._is_shown, self._logs = True, bool(self._verbose) and not screen
            if screen and self._verbose:
                screen(self.reading())  # from this thread, which a notebook knows the cell of
            over, ending = threading.Event(), "stopped after"
            thread = threading.Thread(target=self._show, args=(screen, over), daemon=True)
            thread.start()
            try:
                yield
                ending = "finished in"
            finally:
                over.set()
                thread.join()
                self._is_shown, self._driver = False, None
                if screen and self._verbose:
                    text = f"psfit: {ending} {_duration(time.monotonic() - self._began)}"
                    screen(Reading(None, text, is_last=True))

    def reading(self) -> Reading:
        """The state of things, with what matters most first, since a terminal cuts the line."""
        driver, seconds = self._driver, time.monotonic() - self._began
        clock = f"{seconds:.{2 * self._logs}f} s"
        done, left = _outlook(driver) if driver else (None, "")
        place = driver.course.place() if driver else ""
        activity = (driver.activity if driver else "") or self.activity
        activity = "preparing kernels" if _is_compiling() else activity
        figures = self._figures if place == self._place else ""  # not another fold's
        outlook = [] if done is None else [f"{int(100 * done)}% done"]
        where = ", ".join(filter(None, [place, activity, figures]))
        return Reading(done, f"{clock}: {', '.join(filter(None, [*outlook, left, where]))}")

    def _show(self, screen: Screen | None, over: threading.Event) -> None:
        if not screen:
            while not over.wait(max(self._written + _LINE_EVERY - time.monotonic(), 0.0)):
                if time.monotonic() >= self._written + _LINE_EVERY:
                    self._write_line()
        elif self._verbose or not over.wait(_DELAY):
            while not over.wait(_REDRAW_EVERY):
                screen(self.reading())

    def _write_line(self) -> None:
        self._written = time.monotonic()
        if sys.stderr:
            print(f"psfit: {self.reading().text}\n", end="", file=sys.stderr, flush=True)


def progress_for(verbose: Any) -> Progress | None:
    """What an estimator's `verbose` asks for."""
    if not verbose:
        return None
    return Progress(int(verbose) if isinstance(verbose, Integral) else 1)


def showing(driver: Driver) -> AbstractContextManager[None]:
    """Show the driver's course during a block, if it has a display."""
    progress = driver.control.progress
    return progress.shown(driver) if isinstance(progress, Progress) else nullcontext()


def _is_compiling() -> bool:
    """Whether another thread holds Numba's compiler."""
    compiler = getattr(sys.modules.get("numba.core.compiler_lock"), "global_compiler_lock", None)
    if (lock := getattr(compiler, "_lock", None)) is None:
        return False
    if is_free := lock.acquire(blocking=False):
        lock.release()
    return not is_free


def _outlook(driver: Driver) -> tuple[float | None, str]:
    """The share that is done and the time left, by the pace or by a limit if that comes first."""
    done, left = driver.course.done(), driver.course.seconds_left()
    # A solver's own limit is for one model, which is the whole job only outside any loop.
    most = (driver.control.time_limit or float("inf")) - driver.elapsed()
    if not driver.course.place():
        most = driver.seconds_left() if most == float("inf") else most
    text = "" if left is None else f"about {_duration(left, rough=True)} left"
    if most < (float("inf") if left is None else left):
        most = max(most, 0.0)
        done = max(done or 0.0, driver.elapsed() / (driver.elapsed() + most))
        text = f"at most {_duration(most, rough=True)} left" if most else "finishing"
    return None if done is None else min(done, 0.99), text


def _figures(step: Step, goal: float | None) -> str:
    objective, bound, parts = step.objective, step.lower_bound, []
    if objective is not None and bound is not None:
        aim = "" if goal is None else f" (ends at {100 * goal:g}%)"
        parts.append(f"gap {relative_gap(objective, bound):.3%}{aim}")
    if objective is not None:
        parts.append(f"objective {objective:.8g}")
    if bound is not None:
        parts.append(f"bound {bound:.8g}")
    return ", ".join(parts)


def _duration(seconds: float, *, rough: bool = False) -> str:
    if seconds < 9.95 and not rough:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(max(round(seconds), 1), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    if rough and minutes >= 2:
        return f"{round(seconds / 60)} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"
