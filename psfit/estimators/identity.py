"""What a run must share with an earlier one to use its checkpoint. All is collective."""

import re
from dataclasses import fields
from typing import Any

import numpy as np

from psfit.comm.grid import GridCommunicator
from psfit.estimators.blocks import own_columns
from psfit.estimators.fingerprint import part_of_fingerprint
from psfit.estimators.stored_settings import stored
from psfit.estimators.training import Training
from psfit.kernels.arrays import Floats
from psfit.problems.digest import digest
from psfit.solvers import FederatedGates, TrackingAL

# A run may go on under other limits.
_LIMITS = ("time_limit", "node_limit", "max_memory")


def fingerprint(ready: Training, *vectors: Floats, with_x: bool = False) -> str:
    """Of some vectors over all ranks' rows, and perhaps of X beside them."""
    comm, first = ready.comm, ready.own_rows()[0].start
    with comm.agreed():
        node = comm.node if isinstance(comm, GridCommunicator) else None
        column = own_columns(ready.X.shape[1], node).start if node else 0
        width = None if node else ready.encoding.n_reported
        total = part_of_fingerprint(ready.X, first, len(vectors) + column, width) if with_x else 0
        for column, vector in enumerate(() if node and node.rank else vectors):
            total += part_of_fingerprint(vector[:, None], first, column)
    return f"{sum(comm.collect(total)) % 2**64:016x}"


def identity_of(ready: Training) -> dict[str, Any]:
    """The data and the settings, by the words for them in a message."""
    target, settings = ready.target, stored(ready.settings)
    solver: Any = ready.settings.solver_object()
    vectors = [target.weights, *np.atleast_2d(target.y), target.offset]
    vectors += [target.times, target.strata, target.clients, target.entry]
    heights = ready.comm.by_shard(len(target.weights))[0]
    identity = {
        "the number of rows": sum(heights),
        "the number of columns": ready.encoding.n_inputs,
        "data": fingerprint(ready, *(v for v in vectors if v is not None), with_x=True),
        "the number of ranks": len(heights) if _follows_split(solver) else None,
        "the split of the rows": digest(heights) if _follows_split(solver) else None,
    }
    if isinstance(settings["loss"], dict) and "class" in settings["loss"]:
        settings["loss"] = re.sub(r" at 0x\w+", "", repr(ready.settings.loss))
    del settings["missing"]  # the data show what it did
    if ready.early:  # so that the next resumption knows it too
        del settings["reference"]
    # A solver's name and its object with a limit are the same method.
    settings |= {"solver": type(solver).__name__} | {
        f"the solver's {field.name}": getattr(solver, field.name)
        for field in fields(solver)
        if field.compare and field.name not in _LIMITS
    }
    return identity | {name: value for name, value in settings.items() if name not in _LIMITS}


def _follows_split(solver: Any) -> bool:
    """Whether its answer depends on how the ranks share the rows, by more than rounding."""
    by_rank = isinstance(solver, TrackingAL | FederatedGates)
    return by_rank or getattr(solver, "route", None) == "consensus"
