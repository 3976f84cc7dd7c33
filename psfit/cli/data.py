"""From the command's files to a fit's `Data`: the target, its loss, and the other roles."""

from argparse import Namespace
from typing import Any

import numpy as np

from psfit.cli.events import censoring_notes, events_in
from psfit.comm.base import Communicator
from psfit.estimators.targets import MOST_CLASSES, Data, distinct_values
from psfit.io.names import listing
from psfit.io.readers.options import Reading
from psfit.io.readers.share import open_source, read_share
from psfit.io.table import Table, Text
from psfit.problems.losses import LOSSES

# The options that name a column with a job other than being a feature.
_ROLES = ("sample_weight", "offset", "event", "strata", "entry", "clients", "fold_groups")
# With more classes than this, and one for every other row, a text target is an identifier.
_FEW_CLASSES = 20


def require_roles(args: Namespace) -> None:
    """The options that name columns agree with each other."""
    roles = _role_columns(args)
    if both := sorted({*args.include, *args.unpenalized, *roles} & set(args.exclude)):
        raise ValueError(f"column {both[0]!r} is in --exclude, so no other option can use it")
    for flag, forced in (("--include", args.include), ("--unpenalized", args.unpenalized)):
        if args.columns and (unlisted := [name for name in forced if name not in args.columns]):
            raise ValueError(f"column {unlisted[0]!r} is in {flag}, so it must be in --columns too")
    if len(set(roles)) < len(roles):
        raise ValueError("two options name the same column, but each needs its own")
    if args.loss and (args.loss == "cox") != bool(args.event):
        raise ValueError("--loss cox and --event go together")
    if (args.strata or args.entry or args.ties or args.unpenalized) and not args.event:
        raise ValueError("--strata, --entry, --ties and --unpenalized need --event")
    if args.order and args.loss != "ordinal":
        raise ValueError("--order needs --loss ordinal")
    if args.order and len(set(args.order)) < len(args.order):
        raise ValueError("--order names a class twice")


def read_data(
    args: Namespace, reading: Reading, comm: Communicator
) -> tuple[Data, str, int, list[str]]:
    """This rank's data, the loss that suits it, the number of rows dropped, and any notes."""
    roles = _role_columns(args)
    source = open_source(
        args.data,
        comm,
        reading,
        target=args.target,
        wanted=roles,
        text=args.text,
        exclude=args.exclude,
        n_threads=args.n_threads,
        fits=True,
    )
    with comm.agreed():
        if not (args.target or source.target):
            columns = source.all_names()
            raise ValueError(f"say with --target which column to predict. {listing(columns)}")
    share = read_share(source, roles=roles)
    notes = share.notes + (censoring_notes(share, args.event, comm) if args.event else [])
    y, target, path = share.y(), share.target, args.data[0]
    n_rows, is_text = comm.sum(np.array([float(len(y))]))[0], y.dtype.kind == "U"
    most = max(_FEW_CLASSES, int(n_rows) // 2) if is_text or args.loss else 2
    values = distinct_values(y, comm, min(most, MOST_CLASSES))
    loss = args.loss or ("logistic" if is_text or len(values) == 2 else "squared")
    loss = "cox" if args.event else "squared" if args.offset and not args.loss else loss
    with comm.agreed():
        if not len(values):
            kind = "complete row" if args.missing == "drop" else "row"
            raise ValueError(f"{path} has no {kind} with a value of {target!r}")
        if is_text and not LOSSES[loss].classifies:
            raise ValueError(f"--loss {loss} needs a numeric target, but {target!r} is text")
        if LOSSES[loss].classifies and len(values) > most:
            some = ", ".join(f"{value!r:.30}" for value in values[:3].tolist())
            raise ValueError(f"{target!r} has too many values to be classes: {some}, ...")
        if args.offset and LOSSES[loss].classifies:
            raise ValueError(f"--offset does not apply to the {loss} loss")
        given = {role: _role(share.aside, role, getattr(args, role, None)) for role in _ROLES}
        given["groups"] = given.pop("fold_groups")
        order = _order(args.order, is_text) if args.order else share.order()
        if target in roles:
            raise ValueError(f"column {target!r} is the target, so no other option can use it")
        if not share.X.shape[1]:
            raise ValueError(f"{path} has no column to choose from besides the target")
    if (
        LOSSES[loss].classifies
        and not is_text
        and (values == values.clip(-(2**53), 2**53).round()).all()
    ):
        y = y.astype(np.int64)
    if (events := given.pop("event")) is not None:
        y = np.column_stack([y, events])
    data = Data(
        share.X,
        y,
        **given,
        order=order,
        target=target,
        offset_name=args.offset,
        strata_name=args.strata,
        origin=share.origin,
        n_dropped=share.dropped,
    )
    return data, loss, share.dropped, notes


def _order(names: list[str], is_text: bool) -> list[Any]:
    try:
        return names if is_text else list(map(float, names))
    except ValueError as error:
        raise ValueError(f"--order must list numbers, as the target has: {error}") from error


def _role_columns(args: Namespace) -> list[str]:
    return [name for role in _ROLES if (name := getattr(args, role, None))]


def _role(table: Table, role: str, name: str | None) -> Any:
    if not name:
        return None
    flag = f"--{role.replace('_', '-')}"
    column = events_in(table, name) if role == "event" else table.cells(name)
    if isinstance(column, Text):
        if role not in ("strata", "clients", "fold_groups"):
            raise ValueError(f"{flag}: column {name!r} is not numeric")
        return column.strings()
    if role == "sample_weight" and (column < 0).any():
        raise ValueError(f"{flag} is negative at {table.places.name(np.argmax(column < 0))}")
    return column.astype(np.float64, copy=False)
