"""The blocks of X that the ranks of a node hold side by side."""

import hashlib
from typing import Any

import numpy as np

from psfit.comm.grid import GridCommunicator, Node
from psfit.io.table import Table
from psfit.kernels.arrays import Floats


def joined_columns(
    X: Any, names: list[str] | None, y: np.ndarray, weights: Floats, comm: GridCommunicator
) -> tuple[int, list[str] | None]:
    """The number and names of the columns of the node's blocks together. Collective."""
    with comm.agreed():
        if isinstance(X, Table):
            raise ValueError("on a Grid, X must be numeric: encode its text columns first")
        own = X.shape[1], names, len(y), _digest(y), _digest(weights)
        widths, lists, heights, targets, weightings = zip(*comm.node.collect(own), strict=True)
        shared = {"number of rows": heights, "y": targets, "sample_weight": weightings}
        for name, values in shared.items():
            if values[comm.node.rank] != values[0]:
                raise ValueError(
                    f"the ranks of a node hold different columns of the same rows, but this "
                    f"one's {name} differs from that of the node's first rank"
                )
        if not sum(widths):
            raise ValueError("X has 0 features, but at least 1 is required")
        named = [part for part, width in zip(lists, widths, strict=True) if width]
        unnamed = all(part is None for part in named)
        if None in named and not unnamed:
            raise ValueError("X has column names on some ranks of a node, but not on all")
        joined = [name for part in named for name in part or ()]
        if len(set(joined)) < len(joined):
            raise ValueError("the ranks of a node must hold different columns, but names repeat")
    return sum(widths), None if unnamed else joined


def own_columns(width: int, total: int, node: Node) -> slice:
    """This rank's range of the `total` columns, given that it holds `width` of them."""
    widths = node.collect(width)
    if sum(widths) != total:
        raise ValueError(
            f"the node's blocks have {sum(widths)} features, but the model has {total}"
        )
    first = sum(widths[: node.rank])
    return slice(first, first + width)


def _digest(values: np.ndarray) -> bytes:
    numeric = values.dtype.kind in "fiub"
    content = (values + 0.0).astype(np.float64).tobytes() if numeric else repr(values.tolist())
    return hashlib.sha256(content.encode() if isinstance(content, str) else content).digest()
