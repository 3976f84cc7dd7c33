"""NumPy kernels: the specification of the compiled ones, and their fallback.

Groups of entries are given by `starts`: group g is ``starts[g]:starts[g + 1]``.
"""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from psfit.kernels.arrays import Floats, Indices, top_k
from psfit.kernels.reference_bounds import leaps, relax
from psfit.kernels.reference_thresholds import (
    above_threshold,
    advance,
    digit_counts,
    largest_in_runs,
    reflect,
)

__all__ = [
    "above_threshold",
    "advance",
    "bilinear_step",
    "dense_moments",
    "dense_products",
    "dense_times",
    "digit_counts",
    "gather",
    "genotype_sums",
    "l0_proximal",
    "largest_in_runs",
    "leaps",
    "logistic_rows",
    "picked_times",
    "reflect",
    "relax",
    "running_totals",
    "sparse_gram",
    "sparse_moments",
    "sparse_times",
    "sparse_transposed_times",
    "sums_by_code",
]

_BLOCK_ENTRIES = 1 << 17


def dense_moments(X: NDArray[Any], shift: Floats, weights: Floats, values: Floats) -> Floats:
    """Rows ``weights'D``, ``weights'D^2`` and ``values'D`` of ``D = X - shift``; shape (3, p).

    A NaN or infinity anywhere in a column shows in its sums, whatever the weights.
    """
    sums = np.zeros((3, X.shape[1]))
    step = max(1, _BLOCK_ENTRIES // max(1, X.shape[1]))
    with np.errstate(invalid="ignore", over="ignore"):
        for start in range(0, len(X), step):
            rows = slice(start, start + step)
            block = X[rows] - shift
            weighted = weights[rows, None] * block
            sums[0] += weighted.sum(axis=0)
            sums[1] += (weighted * block).sum(axis=0)
            sums[2] += values[rows] @ block
    return sums


def dense_products(X: NDArray[Any], shift: Floats, values: Floats) -> Floats:
    """``values @ (X - shift)`` in float64, for up to `FEW_PRODUCTS` vectors as rows."""
    sums = np.zeros((len(values), X.shape[1]))
    step = max(1, _BLOCK_ENTRIES // max(1, X.shape[1]))
    for start in range(0, len(X), step):
        sums += values[:, start : start + step] @ (X[start : start + step] - shift)
    return sums


def dense_times(X: NDArray[Any], shift: Floats, coef: Floats) -> Floats:
    """``(X - shift) @ coef`` for a vector `coef`, in float64."""
    out = np.empty(len(X))
    step = max(1, _BLOCK_ENTRIES // max(1, X.shape[1]))
    for start in range(0, len(X), step):
        out[start : start + step] = (X[start : start + step] - shift) @ coef
    return out


def picked_times(X: NDArray[Any], columns: Indices, shift: Floats, coef: Floats) -> Floats:
    """``(X[:, columns] - shift) @ coef`` in float64, for a few vectors, if X lies by columns."""
    out = np.empty((len(X), coef.shape[1]))
    step = max(1, _BLOCK_ENTRIES // max(1, len(columns)))
    for start in range(0, len(X), step):
        out[start : start + step] = (X[start : start + step, columns] - shift) @ coef
    return out


def gather(
    X: NDArray[Any],
    start: int,
    columns: Indices,
    centre: Floats,
    factor: Floats,
    scale: Floats,
    out: Floats,
) -> None:
    """``out = scale[:, None] * (X[start:start + len(out), columns] - centre) * factor``."""
    step = max(1, _BLOCK_ENTRIES // max(1, len(columns)))
    for first in range(0, len(out), step):
        last = min(first + step, len(out))
        block = X[start + first : start + last, columns] - centre
        out[first:last] = block * factor * scale[first:last, None]


def sparse_moments(X: Any, weights: Floats, values: Floats) -> Floats:
    """`dense_moments` of a CSC matrix, without a shift."""
    with np.errstate(invalid="ignore", over="ignore"):
        return np.stack([X.T @ weights, X.power(2).T @ weights, X.T @ values])


def sparse_times(X: Any, coef: Floats) -> Floats:
    """``X @ coef`` for a CSC matrix."""
    return X @ coef


def sparse_transposed_times(X: Any, values: Floats) -> Floats:
    """``X' @ values`` for a CSC matrix."""
    return X.T @ values


def sparse_gram(left: Any, weights: Floats, right: Any) -> Floats:
    """Dense ``left' diag(weights) right``, for a CSC `left` and a CSR `right`."""
    return (left.multiply(weights[:, None]).T @ right).toarray()


def sums_by_code(codes: NDArray[np.int32], values: Floats, size: int) -> Floats:
    """Each row of `values` summed over the entries of each code below `size`."""
    return np.array([np.bincount(codes, row, size) for row in values], float).reshape(-1, size)


def genotype_sums(content: NDArray[np.uint8], starts: Indices, values: Floats) -> Floats:
    """Each row of `values` summed by code, for each variant; shape (rows, variants, 4).

    Sample 4b + s has its code in bits 2s and 2s + 1 of byte b from the variant's start.
    """
    sums, shifts = np.empty((len(values), len(starts), 4)), np.arange(0, 8, 2)
    for variant, start in enumerate(starts.tolist()):
        codes = content[start : start + values.shape[1] // 4, None] >> shifts & 3
        sums[:, variant] = sums_by_code(codes.ravel(), values, 4)
    return sums


def logistic_rows(y: Floats, eta: Floats) -> tuple[Floats, Floats, Floats]:
    """Value, slope and curvature in eta of ``log(1 + exp(eta)) - y eta``, for y in {0, 1}."""
    # In terms of exp(-|eta|), nothing overflows and small slopes keep all their digits.
    sign = 1 - 2 * y
    wrong = sign * eta
    odds = np.exp(-np.abs(eta))
    likelier = 1 / (1 + odds)
    rarer = odds * likelier
    value = np.log1p(odds) + np.maximum(wrong, 0)
    return value, sign * np.where(wrong > 0, likelier, rarer), rarer * likelier


def running_totals(values: Floats, starts: Indices, backwards: bool) -> Floats:
    """Cumulative sums of the rows of a matrix, which begin afresh in each group of rows."""
    totals, order = np.empty_like(values), slice(None, None, -1 if backwards else 1)
    for a, z in pairwise(starts):
        totals[a:z][order] = np.cumsum(values[a:z][order], axis=0)
    return totals


def l0_proximal(vector: Floats, starts: Indices, k: int) -> tuple[Floats, Floats]:
    """`vector` with all but its `top_k` longest groups zeroed, and that at unit group lengths."""
    lengths = np.sqrt(np.add.reduceat(vector * vector, starts[:-1]))
    chosen = np.zeros(len(lengths), dtype=bool)
    chosen[top_k(lengths, k)] = True
    kept = vector * np.repeat(chosen, np.diff(starts))
    return kept, kept / np.repeat(np.where(lengths > 0, lengths, 1.0), np.diff(starts))


def bilinear_step(
    w: Floats, s: Floats, v: float, ratio: float, starts: Indices
) -> tuple[Floats, float]:
    """Minimise ``|z - w|^2 + ratio (z's - t + v)^2`` subject to ``|z|_1 <= t``; return z and t.

    ``|z|_1`` is the sum of the groups' lengths. If the constraint binds, ``z = soft(w + h s, h)``
    where the threshold h is the root of ``h = ratio (|z|_1 - z's - v)``.
    """
    from scipy.optimize import brentq

    def shrink(threshold: float) -> tuple[Floats, float]:
        moved = w + threshold * s
        lengths = np.sqrt(np.add.reduceat(moved * moved, starts[:-1]))
        kept = np.maximum(lengths - threshold, 0.0)
        share = kept / np.where(lengths > 0, lengths, 1.0)
        return moved * np.repeat(share, np.diff(starts)), float(kept.sum())

    def excess(threshold: float) -> float:
        z, length = shrink(threshold)
        return float(ratio * (length - z @ s - v) - threshold)

    upper = excess(0.0)
    if upper <= 0:
        return w.copy(), float(w @ s + v)
    if excess(upper) >= 0:
        return shrink(upper)
    return shrink(brentq(excess, 0.0, upper, xtol=1e-15 * upper))
