"""The blocks of X that the ranks of a node hold side by side. Call these inside `agreed`."""

from typing import Any

import numpy as np

from psfit.comm.base import Subgroup
from psfit.estimators.targets import has_names
from psfit.problems.digest import digest


def joined_columns(
    X: Any, names: list[str] | None, shared: dict[str, Any], node: Subgroup
) -> tuple[int, list[str] | None]:
    """The number and names of the node's columns, once its ranks' `shared` arrays prove equal."""
    if has_names(X):
        raise ValueError(
            "on a Grid, X must be numeric and in memory: encode its text columns first"
        )
    own = {"number of rows": X.shape[0]} | {name: _digest(shared[name]) for name in shared}
    widths, lists, digests = zip(*node.collect((X.shape[1], names, own)), strict=True)
    for name in own:
        if own[name] != digests[0][name]:
            raise ValueError(
                f"the ranks of a node hold different columns of the same rows, but this "
                f"one's {name} differs from that of the node's first rank"
            )
    if not sum(widths):
        raise ValueError("X has 0 features, but at least 1 is required")
    named = [part for part, width in zip(lists, widths, strict=True) if width]
    if all(part is None for part in named):
        return sum(widths), None
    if None in named:
        raise ValueError("X has column names on some ranks of a node, but not on all")
    joined = [name for part in named for name in part]
    if len(set(joined)) < len(joined):
        raise ValueError("the ranks of a node must hold different columns, but names repeat")
    return sum(widths), joined


def own_columns(width: int, node: Subgroup) -> slice:
    """This rank's range of the node's columns, given that it holds `width` of them."""
    first = sum(node.collect(width)[: node.rank])
    return slice(first, first + width)


def _digest(values: Any) -> str:
    """The same for equal numbers of any type."""
    values = np.asarray(values)
    numeric = values.dtype.kind in "fiub"
    return digest((values + 0.0).astype(np.float64) if numeric else repr(values.tolist()))
