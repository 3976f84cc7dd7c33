"""What the launcher says about this process, and ending the whole job. Neither starts MPI."""

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from functools import cache
from types import TracebackType

_SHARED = "_psfit_raised_on_every_rank"


class MPIUnavailableError(RuntimeError):
    """MPI was asked for, and is missing or does not match the launcher."""


class TerminatedError(Exception):
    """A rank has been asked to stop."""


#: Once set, this rank raises that at the next point where the ranks agree on errors.
termination = threading.Event()


def _number(name: str) -> int | None:
    value = os.environ.get(name, "")
    return int(value) if value.isdigit() else None


def _at_a_prompt() -> bool:
    """Whether the shell of `srun --pty` started this process, which then has no peers.

    SLURM_PTY_PORT alone does not tell, since the tasks of an srun typed there inherit it. But only
    a task with the terminal leads a session, and a shell gives each command a group of its own.
    """
    task = _number("SLURM_TASK_PID")
    with suppress(OSError):  # a container may hide the task
        if task and "SLURM_PTY_PORT" in os.environ:
            return os.getsid(task) == task != os.getpgrp()
    return False


def _placement() -> tuple[int, int | None] | None:
    """The rank, and the number of ranks if the launcher tells it; None without a launcher."""
    pmi, slurm = ("PMI_RANK", "PMI_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    # A launcher within an allocation passes Slurm's variables on, so its own come first.
    launchers = [("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")]
    launchers += [pmi] * ("MPI_LOCALNRANKS" in os.environ)  # MPICH's
    rank = _number("PMIX_RANK")
    by_pmix = rank is not None and not os.environ.get("PMIX_NAMESPACE", "").startswith("slurm.")
    if not by_pmix and not _at_a_prompt():
        # SLURM_NTASKS is no guide: it is also set in a batch script that starts a single process.
        launchers += [pmi, slurm]
    for rank_name, size_name in launchers:
        if size := _number(size_name):
            return _number(rank_name) or 0, size
    return (rank or 0, None) if by_pmix else None


def launched() -> bool:
    """Whether a launcher may have started other ranks. Under PMIx only MPI can say how many."""
    placement = _placement()
    return placement is not None and placement[1] != 1


def launcher_size() -> int:
    """How many ranks the launcher is known to have started; 1 without a launcher."""
    rank, size = _placement() or (0, 1)
    return size or rank + 1


def launcher_rank() -> int:
    """This process's rank according to the launcher; 0 without one."""
    return (_placement() or (0, 1))[0]


def reports_a_foreign_launcher() -> bool:
    """Whether this rank tells the user. Under PMIx, rank 0 cannot know that it has peers."""
    return launcher_rank() == 0 or _placement() == (1, None)


def leave_the_shells_step() -> None:
    """At the prompt of `srun --pty`, keep MPI from waiting for the other tasks, which have left."""
    if _at_a_prompt() and _placement() is None:
        for name in [name for name in os.environ if name.startswith(("PMI_", "PMIX_"))]:
            del os.environ[name]


def mark_shared(error: BaseException) -> BaseException:
    """Note that every rank raises `error`, so that one of them is enough to report it."""
    setattr(error, _SHARED, True)
    return error


def is_shared(error: BaseException) -> bool:
    """Whether every rank raises `error`."""
    return hasattr(error, _SHARED)


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    time.sleep(0.2)  # the launcher drops output that it has not forwarded yet


def let_the_reporter_end_first() -> None:
    """Where ranks cannot wait for each other: the first to fail takes the others with it."""
    time.sleep(3)


def abort_job(code: int) -> None:
    """End every rank. Does nothing if MPI is not running or this rank is alone."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.size > 1:
        _flush()
        mpi.COMM_WORLD.Abort(code)


@cache
def abort_job_on_uncaught_error() -> None:
    """Chain ``sys.excepthook``; otherwise the other ranks wait for a failed one for ever."""
    report = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if is_shared(error) and launcher_rank() > 0:
            let_the_reporter_end_first()  # unless it has caught the error
        report(kind, error, trace)
        abort_job(1)
        if launched() and "mpi4py.MPI" not in sys.modules:
            # The others may wait in MPI's start-up, which a launcher ends only after a signal.
            _flush()
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)

    sys.excepthook = hook
