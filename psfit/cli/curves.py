"""What ``psfit predict`` adds for a Cox model: survival at some times, and its median."""

from argparse import Namespace

import numpy as np

from psfit.io.baseline import NO_BASELINE
from psfit.io.model_file import Model
from psfit.io.table import Table, Text, level_name
from psfit.kernels.arrays import Floats


def curve_columns(model: Model, args: Namespace) -> tuple[list[str], list[str]]:
    """The columns that the options need besides the features, and which of those are text."""
    if not (args.times or args.median):
        if args.strata or args.entry:
            raise ValueError("--strata and --entry need --times or --median")
        return [], []
    if model.loss != "cox":
        raise ValueError(f"--times and --median need a Cox model, but {args.model} is not one")
    if model.baseline is None:
        raise ValueError(f"{args.model} {NO_BASELINE}")
    if not np.isfinite(args.times).all():
        raise ValueError("--times must be finite")
    labels, strata = model.baseline.labels, args.strata or model.baseline.column
    if labels and not strata:
        raise ValueError(f"{args.model} has strata: say with --strata which column holds them")
    if strata and not labels:
        raise ValueError(f"{args.model} was fitted without strata, so --strata does not apply")
    # A label such as 01 must not be read as a number just because its fellows are absent.
    is_text = not all(map(_is_number, labels or ()))
    return [*filter(None, [strata, args.entry])], [strata] if strata and is_text else []


def curves(model: Model, scores: Floats, table: Table, args: Namespace) -> dict[str, Floats]:
    """The output's further columns by name, for complete rows."""
    if not (args.times or args.median):
        return {}
    baseline, strata, entry = model.baseline, np.zeros(len(scores), np.intp), None
    assert baseline
    if baseline.labels:
        strata = baseline.strata_of(table.cells(str(args.strata or baseline.column)))
    if args.entry:
        if isinstance(cells := table.cells(args.entry), Text):
            raise ValueError(f"--entry: column {args.entry!r} is not numeric")
        entry = cells
    hazards = baseline.cumulative_hazards(scores, strata, np.array(args.times), entry)
    names = (f"survival({level_name(time)})" for time in args.times)
    found = dict(zip(names, np.exp(-hazards.T), strict=True))
    return found | ({"median": baseline.medians(scores, strata, entry)} if args.median else {})


def _is_number(label: str) -> bool:
    try:
        return level_name(float(label)) == label
    except ValueError:
        return False
