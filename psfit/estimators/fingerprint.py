"""A number that changes with any entry of the data, and not with how ranks share the rows.

It is ``sum_ij r_i c_j h(x_ij)`` modulo 2^64, where r and c are odd numbers that depend on the row's
and the column's position, and h mixes a float's bits one to one, with ``h(0) = 0``. It guards
against mistakes, not against forgery.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from psfit.kernels.arrays import is_sparse
from psfit.problems.blocks import Blocks
from psfit.problems.levels import Codes
from psfit.problems.streamed import is_streamed

_BLOCK_ENTRIES = 1 << 17


def part_of_fingerprint(X: Any, first_row: int, first_column: int, width: int | None = None) -> int:
    """The terms of a block of a matrix of any kind, or of its first `width` columns."""
    positions = first_column + np.arange(X.shape[1])
    positions[X.shape[1] if width is None else width :] = -1
    return _terms(X, first_row, positions)


def _terms(X: Any, first_row: int, positions: np.ndarray) -> int:
    total = 0
    if isinstance(X, Blocks):
        pairs = zip(X.blocks, X.places, strict=True)
        return sum(_terms(block, first_row, positions[own]) for block, own in pairs) % 2**64
    X, by_column = (
        X.indicators() if isinstance(X, Codes) else X,
        _odd(positions, 2) * (positions >= 0),
    )
    if is_sparse(X):
        entries = (X.get() if hasattr(X, "get") and X.format != "dok" else X).tocoo()
        for start in range(0, entries.nnz, _BLOCK_ENTRIES):
            part = slice(start, start + _BLOCK_ENTRIES)
            rows = _odd(entries.row[part].astype(np.int64) + first_row, 1)
            total += int((rows * by_column[entries.col[part]]) @ _mixed(entries.data[part]))
        return total % 2**64
    for row, column, tile in _tiles(X):
        columns = by_column[column : column + tile.shape[1]]
        step = max(1, _BLOCK_ENTRIES // max(1, tile.shape[1]))
        for start in range(0, len(tile), step):
            block = tile[start : start + step]
            block = _mixed(block if isinstance(block, np.ndarray) else block.get())
            total += int(
                _odd(first_row + row + start + np.arange(len(block)), 1) @ (block @ columns)
            )
    return total % 2**64


def _tiles(X: Any) -> Iterator[tuple[int, int, Any]]:
    if not is_streamed(X):
        yield 0, 0, X
        return
    for column in range(0, X.shape[1], X.widest):
        row = 0
        for block in X.blocks(np.arange(column, min(column + X.widest, X.shape[1]))):
            yield row, column, block
            row += len(block)


def _mixed(values: np.ndarray) -> np.ndarray:
    bits = np.add(values, 0.0, dtype=np.float64).view(np.uint64)  # -0.0 becomes 0.0
    return bits ^ (bits >> np.uint64(32))


def _odd(positions: np.ndarray, kind: int) -> np.ndarray:
    """Scrambled by the finaliser of SplitMix64 (Steele, Lea and Flood, 2014)."""
    bits = (2 * positions + kind).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return (bits ^ (bits >> np.uint64(31))) | np.uint64(1)
