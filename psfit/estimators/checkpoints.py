"""Keeping a run's checkpoint in a file: opening it, writing it, and stopping on SIGTERM."""

import json
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from psfit.comm.base import Communicator
from psfit.comm.launch import TerminatedError, is_shared, termination
from psfit.io.atomic import remove_drafts, require_writable
from psfit.io.checkpoint_file import Saved, read_checkpoint, write_checkpoint
from psfit.io.model_file import LATER_SETTINGS
from psfit.problems.checks import require_flag, require_number
from psfit.solvers.checkpoint import CheckpointState
from psfit.solvers.driver import Driver

_log = logging.getLogger("psfit")


@dataclass(frozen=True)
class Checkpoint:
    """Where a fit keeps its progress. ``checkpoint="run.ckpt"`` means ``Checkpoint("run.ckpt")``.

    Rank 0 writes the file at intervals, at the end, and on SIGTERM, which then ends the program
    with the status 143. The file of an unfinished fit is never replaced by that of another.

    Parameters
    ----------
    path : path-like
    every : float, default 60
        Seconds between writes.
    resume : bool, optional
        By default a fit goes on from the file if it is for the same data and settings, and
        replaces that of another, finished fit. True refuses that too. False always starts afresh.
    """

    path: str | os.PathLike[str]
    _: KW_ONLY
    every: float = 60.0
    resume: bool | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.path, str | os.PathLike):
            raise ValueError(f"checkpoint must be a path or a Checkpoint, not {self.path!r:.60}")
        require_number("a checkpoint's interval", self.every)
        if self.resume is not None:
            require_flag("resume", self.resume)


def require_usable(checkpoint: Checkpoint) -> None:
    """This run may write the file: it is new, or a checkpoint that is to go on or has finished."""
    require_writable(path := checkpoint.path)
    if os.path.exists(path):
        finished = read_checkpoint(path, with_entries=False).finished
        if not finished and checkpoint.resume is False:
            raise FileExistsError(
                f"{path} holds an unfinished run. Go on with --resume, or delete it"
            )


def checkpoint_of(given: Any) -> Checkpoint | None:
    """From an estimator's argument."""
    return given if isinstance(given, Checkpoint | None) else Checkpoint(given)


@contextmanager
def checkpointing(
    checkpoint: Checkpoint, identity: dict[str, Any], driver: Driver, comm: Communicator
) -> Iterator[None]:
    """Keep the driver's progress in the file. Collective."""
    fresh = Saved(_as_json(identity), driver.control.seed, False, {})
    saved, path, finished, written = fresh, checkpoint.path, False, True

    def resumed() -> int:
        nonlocal saved
        saved = _matching(checkpoint, fresh) or fresh
        remove_drafts(path)
        return saved.seed

    def write(entries: dict[str, Any]) -> None:
        nonlocal written
        try:
            if comm.rank == 0:
                write_checkpoint(
                    replace(fresh, seed=seed, finished=finished, entries=entries), path
                )
            written = True
        except OSError as error:  # the fit is worth more than its checkpoint
            if written:
                _log.warning("warning: %s. Any earlier checkpoint is intact", error)
            written = False

    seed = comm.from_rank_0(resumed)
    driver.control = replace(driver.control, seed=seed)
    driver.checkpoint = state = CheckpointState(saved.entries, write, checkpoint.every)
    saved = fresh  # so that the state can free its entries
    try:
        with _on_sigterm(state.save, at_once=comm.size == 1):
            yield
            finished = not driver.n_cuts
    except (TerminatedError, _Stopped) as error:
        state.save()
        if comm.rank == 0:
            outcome = (
                f"{path} holds the progress, to resume from" if written else "nothing new is saved"
            )
            _log.warning("stopped by SIGTERM; %s", outcome)
        if is_shared(error):
            comm.broadcast(None)  # a launcher kills the job when its first rank leaves
        raise SystemExit(128 + signal.SIGTERM) from None
    except BaseException:
        state.save()
        raise
    state.save()


def early_identity(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """That of a run to go on from, if it began before a text column's reference could be chosen."""
    if checkpoint.resume is False or not os.path.isfile(checkpoint.path):
        return None
    identity = read_checkpoint(checkpoint.path, with_entries=False).identity
    return None if "reference" in identity else identity


def difference_of(saved: dict[str, Any], identity: dict[str, Any]) -> str | None:
    """In words, the first way in which a run is not the saved one."""
    identity, saved = LATER_SETTINGS | _as_json(identity), LATER_SETTINGS | saved
    # A setting that the file lacks came with a later version, and has its default.
    for name, there in (saved | {"reference": saved.get("reference")}).items():
        if there != (here := identity.get(name)):
            if name == "data":
                return "the data differ, in a value or in the order of the rows"
            return f"{name} is {there!r:.100} there and {here!r:.100} here"
    return None


def _as_json(identity: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(identity, default=repr))


def _matching(checkpoint: Checkpoint, fresh: Saved) -> Saved | None:
    strict = checkpoint.resume is True
    require_usable(checkpoint)
    if checkpoint.resume is False or not os.path.exists(checkpoint.path):
        if strict:
            _log.warning("%s does not exist yet, so this run starts afresh", checkpoint.path)
        return None
    saved = read_checkpoint(checkpoint.path)
    if difference := difference_of(saved.identity, fresh.identity):
        if saved.finished and not strict:
            return None
        raise ValueError(
            f"{checkpoint.path} is the checkpoint of another run: {difference}. Give that run's "
            "data and settings, or another checkpoint file"
        )
    if strict:
        _log.warning("resuming from %s", checkpoint.path)
    return saved


class _Stopped(BaseException):
    """Raised from the handler, in the middle of anything, so nothing may swallow it."""


@contextmanager
def _on_sigterm(save: Callable[[], None], *, at_once: bool) -> Iterator[None]:
    """Stop `at_once`; or else save, and stop at the next point where the ranks agree on errors."""

    def handle(*_: Any) -> None:
        if termination.is_set():  # a scheduler and its launcher may each send one
            return
        termination.set()
        if at_once:
            raise _Stopped
        save()

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, handle)
    try:
        yield
    except (TerminatedError, _Stopped):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the program is on its way out
        raise
    finally:
        if signal.getsignal(signal.SIGTERM) is handle:
            signal.signal(signal.SIGTERM, before or signal.SIG_DFL)
        termination.clear()
