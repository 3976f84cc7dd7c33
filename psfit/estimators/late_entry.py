"""Rows that leave no later than they enter, and so are never at risk."""

import numpy as np

from psfit.comm.base import Communicator
from psfit.io.table import Places
from psfit.kernels.arrays import Floats

_MOST_NAMED = 5


def weights_at_risk(
    weights: Floats, times: Floats, entry: Floats, missing: str, places: Places, comm: Communicator
) -> tuple[Floats, list[str]]:
    """Under ``missing="drop"``, no weight on them, and a warning; else an error. Collective."""
    empty = (times <= entry) & (weights > 0)
    if not (count := int(comm.sum(np.array([float(empty.sum())]))[0])):
        return weights, []
    subject = "1 row leaves no later than it enters, so it is"
    if count > 1:
        subject = f"{count:,} rows leave no later than they enter, so they are"
    if missing == "drop":
        return weights * ~empty, [f"{subject} never at risk, and left out"]
    rows = np.flatnonzero(empty)[:_MOST_NAMED]
    named = [f"{places.name(i)} (entry {entry[i]:.12g}, time {times[i]:.12g})" for i in rows]
    with comm.agreed():
        if named:
            raise ValueError(
                f"{subject} never at risk: {', '.join(named)}{', ...' * (count > len(named))}. "
                "Entry and time must be on one clock, such as age. Correct such rows, or leave "
                "them out with missing='drop' (--missing drop in the command)"
            )
    return weights, []
