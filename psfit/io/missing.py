"""Missing features: the rows that have any, and values to put in their place."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from psfit.comm.base import Communicator
from psfit.io.encoding import MOST_LEVELS
from psfit.io.names import Names
from psfit.io.table import Table, Text
from psfit.kernels.arrays import Floats, Indices, Mask, is_sparse

MISSING_REMEDY = ". --missing drop leaves such rows out, and --missing impute fills them in"
#: By a column's name, what stands for its missing cells.
Fills = Mapping[str, float | str]


def _holes(table: Table) -> tuple[Indices, Indices]:
    rows, slots, values = table.non_finite()
    return rows[np.isnan(values)], slots[np.isnan(values)]


def complete_rows(table: Table, counts: Counter[str] | None = None) -> Mask:
    """The rows without a missing cell. Each column's missing cells are added to any `counts`."""
    complete, (rows, slots) = np.ones(table.shape[0], dtype=bool), _holes(table)
    complete[rows] = False
    for text in table.texts.values():
        complete &= text.codes >= 0
    if counts is not None:
        counts.update(_by_name(table, slots))
    return complete


def _by_name(table: Table, slots: Indices) -> dict[str, int]:
    """How many cells each column lacks, given the `slots` of the missing numbers."""
    slots, counts = np.unique(slots, return_counts=True)
    found = dict(zip(map(table.numeric.__getitem__, slots.tolist()), counts.tolist(), strict=True))
    return found | {name: int((text.codes < 0).sum()) for name, text in table.texts.items()}


def filled(table: Table, fills: Fills) -> Table:
    """The table with its gaps filled, in the columns that have a fill. It may be overwritten."""
    if not fills:
        return table
    (rows, slots), numbers, texts = _holes(table), table.numbers, dict(table.texts)
    if len(rows):
        distinct, which = np.unique(slots, return_inverse=True)
        found = (fills.get(table.numeric[slot]) for slot in distinct.tolist())
        values = np.array([fill if isinstance(fill, float) else np.nan for fill in found])
        numbers = numbers if is_sparse(numbers) or numbers.flags.writeable else numbers.copy()
        numbers[rows, slots] = values[which]
    for name in fills.keys() & texts.keys():
        codes, levels = texts[name].codes, texts[name].levels
        texts[name] = Text.spelled(
            np.where(codes < 0, len(levels), codes),
            [*levels, str(fills[name])],
            texts[name].ordered,
        )
    return replace(table, numbers=numbers, texts=texts)


def _finite_sums(X: Any) -> Floats:
    if is_sparse(X):
        sums = np.bincount(X.indices, np.where(np.isfinite(X.data), X.data, 0), X.shape[1])
        return sums.astype(np.float64)
    return X.sum(axis=0, dtype=np.float64, where=X.dtype.kind != "f" or np.isfinite(X))


def typical_values(
    blocks: Iterable[Table], names: Names, text: Iterable[str], comm: Communicator
) -> tuple[Fills, Counter[str]]:
    """Each column's mean or commonest level over all ranks, and its gaps here. Collective.

    The blocks cover every cell once.
    """
    tallies = {name: Counter[str]() for name in text if name in names}
    numeric, gaps = names.without(tallies), Counter[str]()
    sums, strip, places = np.zeros((2, len(numeric))), None, list[int]()
    with comm.agreed():
        for block in blocks:
            _, slots, values = block.non_finite()
            if block.names is not strip:
                strip, places = block.names, [numeric.index(name) for name in block.numeric]
            sums[0, places] += _finite_sums(block.numbers)
            sums[1, places] += block.shape[0] - np.bincount(slots, minlength=len(places))
            gaps.update(_by_name(block, slots[np.isnan(values)]))
            for name, column in block.texts.items():
                tallies[name].update(
                    dict(zip(column.levels, column.counts().tolist(), strict=True))
                )
    own = {name: Counter(dict(tally.most_common(MOST_LEVELS))) for name, tally in tallies.items()}
    everyone, sums = comm.collect(own), comm.broadcast(comm.sum(sums))
    tallies = {name: sum((part[name] for part in everyone), Counter()) for name in tallies}
    with comm.agreed():
        empty = [numeric[slot] for slot in np.flatnonzero(sums[1] == 0)[:1]]
        if empty := empty + [name for name, tally in tallies.items() if not tally]:
            raise ValueError(f"column {empty[0]!r} has no value to impute from: exclude it")
    fills: dict[str, float | str] = dict(zip(numeric, (sums[0] / sums[1]).tolist(), strict=True))
    fills |= {name: max(sorted(tally), key=tally.__getitem__) for name, tally in tallies.items()}
    return fills, gaps
