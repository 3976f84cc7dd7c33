"""What `fit` and `path` share: from the options and the file to a `Training`."""

import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from psfit.cli.data import read_data, require_roles
from psfit.cli.figures import require_folder
from psfit.cli.reading import reading_of
from psfit.cli.settings import checkpoint_of, settings_of
from psfit.cli.terminal import note
from psfit.comm.base import Communicator
from psfit.comm.launch import launched
from psfit.comm.mpi import connect
from psfit.estimators.checkpoints import Checkpoint, require_usable
from psfit.estimators.preparing import training
from psfit.estimators.training import Resources, Training
from psfit.io.atomic import require_writable
from psfit.io.progress import Progress
from psfit.io.readers.paths import files_in
from psfit.problems.checks import require_integer
from psfit.solvers.meter import Meter


def ranks() -> Communicator:
    """Those that the launcher started."""
    return connect("world" if launched() else None)


@contextmanager
def job(args: Namespace, comm: Communicator, k: int, n_fits: int) -> Iterator[tuple[Training, int]]:
    """The file's rows ready for fits of up to k features, and how many were dropped."""
    speaks = comm.rank == 0
    with comm.agreed():  # a bad option should not wait for a long read
        settings_of(args, args.loss or "logistic", k)
        require_roles(args)
        if args.n_threads is not None:
            require_integer("--n-threads", args.n_threads, least=1)
        reading, checkpoint = reading_of(args), checkpoint_of(args)
        if speaks:
            _check_outputs(args, checkpoint)

    display, meter = Progress(2 * args.verbose, "reading"), Meter(comm)
    with display.shown() if speaks else nullcontext():
        with meter.timing("reading"):
            data, loss, dropped, notes = read_data(args, reading, comm)
        display.activity = "first pass"
        resources = Resources(comm, meter, args.device, args.n_threads, display, checkpoint)
        with training(data, settings_of(args, loss, k), resources, n_fits=n_fits) as ready:
            del data  # once it is encoded
            notes += [f"warning: {message}" for message in ready.notes]
            for message in notes if speaks else ():
                note(message)
            yield ready, dropped


def _check_outputs(args: Namespace, checkpoint: Checkpoint | None) -> None:
    if out := getattr(args, "out", None):
        inputs = files_in(args.data) if os.path.exists(out) else []
        require_writable(out, sparing=[*inputs, args.target or ""])
    if checkpoint:
        if out and os.path.realpath(out) == os.path.realpath(checkpoint.path):
            raise ValueError("--out and --checkpoint need different files")
        require_usable(checkpoint)
    if args.plot:
        require_folder(args.plot)
