"""Dropping or imputing what is missing in all ranks' rows, in memory or on disk."""

from collections import Counter
from collections.abc import Collection, Iterable
from itertools import chain

import numpy as np

from psfit.comm.base import Communicator
from psfit.io.inspection import mostly_missing
from psfit.io.missing import Fills, complete_rows, typical_values
from psfit.io.names import Names
from psfit.io.on_disk import OnDisk
from psfit.io.table import Table
from psfit.kernels.arrays import Mask


class Gaps:
    """The missing cells of one rank's X, counted by column on the way through it."""

    def __init__(self) -> None:
        self._counts, self._n_rows = Counter[str](), 0

    def complete_rows(self, X: Table | OnDisk) -> Mask:
        """The rows without a missing cell."""
        self._n_rows, complete = X.shape[0], np.ones(X.shape[0], dtype=bool)
        for blocks in _strips(X):
            parts = (complete_rows(block, self._counts) for block in blocks)
            complete &= np.concatenate([complete[:0], *parts])
        return complete

    def fills(
        self, X: Table | OnDisk, names: Names, text: Collection[str], comm: Communicator
    ) -> tuple[Fills, int]:
        """`typical_values` of X, and how many cells they fill on all ranks. Collective."""
        self._n_rows, blocks = X.shape[0], chain.from_iterable(_strips(X))
        names = X.non_variants if isinstance(X, OnDisk) else names
        fills, self._counts = typical_values(blocks, names, sorted(text), comm)
        return fills, int(comm.sum(np.array([float(self._counts.total())]))[0])

    def warnings(self, comm: Communicator) -> list[str]:
        """Of the columns that are mostly missing, once X has been gone through. Collective."""
        return mostly_missing(self._counts, self._n_rows, comm)


def dropped_notes(untargeted: int, incomplete: int, target: str | None) -> list[str]:
    """What to tell of the rows that lacked the target, and of those that lacked something else."""
    notes = _counted("dropped", untargeted, "row", f" without {target!r}")
    return notes + _counted("dropped", incomplete, "row", " with a missing value")


def imputed_notes(n_filled: int) -> list[str]:
    """What to tell of the cells that were filled in."""
    return _counted("imputed", n_filled, "missing value")


def _counted(verb: str, count: int, thing: str, rest: str = "") -> list[str]:
    return [f"{verb} {count:,} {thing}{'s' * (count > 1)}{rest}"] if count else []


def _strips(X: Table | OnDisk) -> Iterable[Iterable[Table]]:
    return X.strips() if isinstance(X, OnDisk) else [[X]]
