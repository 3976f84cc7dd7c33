"""``psfit fit``."""

import json
from argparse import Namespace
from contextlib import nullcontext

import numpy as np

from psfit.cli.report import as_json, print_table
from psfit.cli.terminal import note
from psfit.comm.base import Communicator
from psfit.comm.launch import launcher_size, mark_shared
from psfit.comm.mpi import connect
from psfit.estimators.settings import CLASSIFIER_L2, Settings
from psfit.estimators.targets import distinct_values
from psfit.estimators.training import Data, train
from psfit.io.atomic import require_writable
from psfit.io.csv_reader import read_csv
from psfit.io.model_file import write_model
from psfit.io.progress import ProgressDisplay, log_step
from psfit.io.table import Table, Text, require_columns
from psfit.solvers import TrackingAL


def run(args: Namespace) -> int:
    """Read, fit, print and save."""
    comm = connect("world" if launcher_size() > 1 else None)
    speaks = comm.rank == 0
    with comm.agreed():
        _settings(args, "squared")  # a bad option should not wait for a long read
        if both := sorted({*args.include, args.sample_weight} & set(args.exclude)):
            raise ValueError(f"column {both[0]!r} is in --exclude, so no other option can use it")
        if args.out and speaks:
            require_writable(args.out, sparing=[args.data])

    display = ProgressDisplay("reading")
    with display if speaks and not args.verbose else nullcontext():
        data, loss, dropped = _read(args, comm)
        display.activity = "first pass"
        progress = log_step if args.verbose else display
        model = train(
            data,
            _settings(args, loss),
            comm,
            device=args.device,
            n_threads=args.n_threads,
            progress=progress,
        )
    if not speaks:
        return 0

    if dropped:
        note(f"dropped {dropped} row{'s' * (dropped > 1)} without {args.target!r}")
    for message in model.result.warnings:
        note(f"warning: {message}")
    try:
        if args.json:
            print(
                json.dumps(as_json(model) | {"n_dropped": dropped, "n_ranks": comm.size}, indent=1)
            )
        else:
            print_table(model, comm.size)
    finally:  # a closed pipe must not cost the model
        if args.out:
            try:
                write_model(model, args.out)
            except OSError as error:
                raise mark_shared(error) from None  # the others are done; nothing needs aborting
            note(f"saved the model to {args.out}")
    return 0


def _settings(args: Namespace, loss: str) -> Settings:
    if args.graph and args.solver != "tracking":
        raise ValueError("--graph needs --solver tracking")
    default_l2 = CLASSIFIER_L2 if loss == "logistic" else 0.0
    return Settings(
        k=args.k,
        loss=loss,
        l2=default_l2 if args.l2 is None else args.l2,
        fit_intercept=args.fit_intercept,
        standardize=args.standardize,
        include=args.include or None,
        solver=TrackingAL(graph=args.graph) if args.graph else args.solver,
        effort=args.effort,
        time_limit=args.time_limit,
        random_state=args.random_state,
    )


def _read(args: Namespace, comm: Communicator) -> tuple[Data, str, int]:
    """This rank's data, the loss that suits it, and the number of rows dropped."""
    share = read_csv(args.data, comm, target=args.target, exclude=args.exclude, text=args.text)
    columns, y, weights = dict(share.table.columns), share.target, None
    assert y is not None
    values, is_text = distinct_values(y, comm, 2), y.dtype.kind == "U"
    loss = args.loss or ("logistic" if is_text or len(values) == 2 else "squared")
    with comm.agreed():
        if not len(values):
            raise ValueError(f"{args.data} has no row with a value of {args.target!r}")
        if is_text and loss == "squared":
            raise ValueError(f"--loss squared needs a numeric target, but {args.target!r} is text")
        if loss == "logistic" and len(values) > 2:
            some = ", ".join(f"{value!r:.30}" for value in values[:3].tolist())
            raise ValueError(
                f"a classifier needs two classes, but {args.target!r} has more: {some}, ..."
            )
        if args.sample_weight:
            require_columns([args.sample_weight], columns, "--sample-weight: column")
            weights = share.table.column(args.sample_weight)
            del columns[args.sample_weight]
            if isinstance(weights, Text):
                raise ValueError(f"--sample-weight: column {args.sample_weight!r} is not numeric")
            if (weights < 0).any():
                raise ValueError(
                    f"--sample-weight is negative at row {share.table.rows[np.argmax(weights < 0)]}"
                )
        if not columns:
            raise ValueError(f"{args.data} has no column to choose from besides the target")
    if (
        loss == "logistic"
        and not is_text
        and (values == np.round(values)).all()
        and np.abs(values).max() < 2**53
    ):
        y = y.astype(np.int64)
    return (
        Data(Table(columns, share.table.rows), y, weights, target=args.target),
        loss,
        share.dropped,
    )
