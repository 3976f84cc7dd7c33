"""The ``psfit`` command. Each subcommand imports what it needs, so that ``--help`` is instant."""

import logging
import os
import sys
import traceback
from argparse import Namespace
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout, suppress
from importlib import import_module
from io import StringIO

from psfit.cli.parser import build_parser
from psfit.cli.terminal import Notes, note
from psfit.comm.launch import (
    MPIUnavailableError,
    abort_job,
    is_shared,
    launched,
    launcher_rank,
    let_the_reporter_end_first,
    reports_a_foreign_launcher,
)
from psfit.kernels.cuda.library import GpuUnavailableError

_USER_ERRORS = (ValueError, OSError, MemoryError, MPIUnavailableError, GpuUnavailableError)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status: 2 for bad input, 1 for any other failure."""
    speaks = launcher_rank() == 0
    args = _parsed(argv, speaks)
    logging.getLogger("psfit").addHandler(notes := Notes())
    try:
        status: int = import_module(f"psfit.cli.{args.command}").run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        abort_job(130)
        return 130
    except Exception as error:
        status = 2 if isinstance(error, _USER_ERRORS) else 1
        foreign = isinstance(error, MPIUnavailableError)
        if reports_a_foreign_launcher() if foreign else speaks or not is_shared(error):
            if status == 2:
                note(f"error: {str(error) or type(error).__name__}")
            else:
                traceback.print_exc()
        elif foreign:
            let_the_reporter_end_first()
        if not is_shared(error):
            abort_job(status)
    finally:
        logging.getLogger("psfit").removeHandler(notes)
    return status


def _parsed(argv: Sequence[str] | None, speaks: bool) -> Namespace:
    try:
        if speaks:
            return build_parser().parse_args(argv)
        with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
            return build_parser().parse_args(argv)
    except SystemExit as stop:
        # The first rank to fail ends the job, so none may leave before rank 0 has said why.
        if stop.code and launched():
            from psfit.comm.mpi import connect

            sys.stderr.flush()
            with suppress(ValueError, MPIUnavailableError), connect("world").agreed():
                raise ValueError("the command's options are not valid") from None
        raise
