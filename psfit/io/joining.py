"""Putting blocks of rows together, and taking rows out, without holding the numbers twice."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter

import numpy as np

from psfit.io.names import Names
from psfit.io.table import Places, Table, Text
from psfit.kernels.arrays import Mask, is_sparse

# Entries that are moved at a time.
_BLOCK_ENTRIES = 1 << 18


def joined_text(parts: Sequence[Text]) -> Text:
    """The cells of these, end to end."""
    ordered = any(p.ordered for p in parts) and all(p.ordered or not p.levels for p in parts)
    known = merged_order([part.levels for part in parts]) if ordered else []
    place = {level: code for code, level in enumerate(known)}
    codes = [np.zeros(0, np.int32)]
    for part in parts:
        own = [place.setdefault(level, len(place)) for level in part.levels]
        codes.append(np.array([*own, -1], np.int32)[part.codes])
    return Text(np.concatenate(codes), list(place), ordered)


def merged_order(orders: Sequence[Sequence[str]]) -> list[str]:
    """All the levels, in an order that agrees with each list. If none does, as they first occur."""
    graph = TopologicalSorter[str]()
    for order in orders:
        for position, level in enumerate(order):
            graph.add(level, *order[max(0, position - 1) : position])
    try:
        return list(graph.static_order())
    except CycleError:
        return list(dict.fromkeys(level for order in orders for level in order))


def joined_places(parts: Sequence[Places]) -> Places:
    """The rows of these, end to end."""
    if not parts:
        return Places(np.zeros(0, np.intp))
    files = joined_text([part.files for part in parts if part.files])
    return Places(np.concatenate([part.numbers for part in parts]), files, parts[0].unit)


def joined(blocks: list[Table], names: Names, text: Collection[str]) -> Table:
    """Blocks of rows, end to end. The list is emptied on the way, to free each block in turn."""
    if len(blocks) == 1:
        return blocks.pop()
    texts = {name: joined_text([b.texts[name] for b in blocks]) for name in text if name in names}
    places = joined_places([block.places for block in blocks])
    parts = [block.numbers for block in reversed(blocks)]
    blocks.clear()
    if parts and is_sparse(parts[0]):
        from scipy import sparse

        return Table(names, sparse.vstack(parts[::-1], format="csr"), texts, places)
    numbers, start = np.empty((len(places), len(names) - len(texts))), 0
    while parts:
        numbers[start : (start := start + len(parts[-1]))] = parts[-1]
        parts.pop()
    return Table(names, numbers, texts, places)


class Pile:
    """Takes dense blocks whose number is not known, and holds them as a few long runs of rows."""

    def __init__(self, names: Names) -> None:
        self._names, self._runs = names, list[Table]()
        self._numbers, self._height, self._blocks = np.empty((0, 0)), 0, list[Table]()

    def add(self, block: Table, expected: int) -> None:
        """A new run has room for the `expected` rows. Memory that stays unused costs nothing."""
        n, width = block.numbers.shape
        alike = self._blocks and self._blocks[0].texts.keys() == block.texts.keys()
        if not alike or self._height + n > len(self._numbers):
            self._end_run()
            self._numbers = np.empty((n + expected, width))
        self._numbers[self._height : self._height + n] = block.numbers
        self._height += n
        self._blocks.append(replace(block, numbers=None))

    def runs(self) -> list[Table]:
        """All the rows so far. Within a run, the same columns are text."""
        self._end_run()
        return self._runs

    def _end_run(self) -> None:
        if blocks := self._blocks:
            texts = {n: joined_text([block.texts[n] for block in blocks]) for n in blocks[0].texts}
            places = joined_places([block.places for block in blocks])
            self._numbers.resize((self._height, self._numbers.shape[1]), refcheck=False)
            self._runs.append(Table(self._names, self._numbers, texts, places))
        self._numbers, self._height, self._blocks = np.empty((0, 0)), 0, []


def compacted(table: Table, rows: Mask) -> Table:
    """``table[rows]``, moved up within the table's own memory. That one must not be used again."""
    X, kept = table.numbers, np.flatnonzero(rows)
    if is_sparse(X) or rows.all():
        return table[rows]
    if X.flags.c_contiguous:
        step = max(1, _BLOCK_ENTRIES // max(1, X.shape[1]))
        for start in range(0, len(kept), step):
            X[start : min(start + step, len(kept))] = X[kept[start : start + step]]
        numbers = X[: len(kept)]
    else:
        numbers = X.T.reshape(-1)[: len(kept) * X.shape[1]].reshape(X.shape[1], len(kept)).T
        for column in range(X.shape[1]):
            numbers[:, column] = X[kept, column]
    return table.with_rows(rows, numbers)
