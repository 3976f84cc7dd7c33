"""The NumPy kernels of `solvers.many_targets`: its projections, and the steps around its product.

Matrices are contiguous and float32, and masks are uint8. Scores are never negative, so they are
ordered like their bits. Among equal scores the lowest positions stay.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Singles = NDArray[np.float32]
Flags = NDArray[np.uint8]

#: A score's bits are settled this many at a time.
DIGIT_BITS = 11
#: In a run of up to this length, comparing all pairs is the quickest way to rank.
SHORT_RUN = 16


def largest_in_runs(scores: Singles, n: int, m: int) -> Flags:
    """The mask of the n largest in each run of m consecutive scores."""
    runs = scores.reshape(-1, m)
    mask = np.zeros(runs.shape, np.uint8)
    np.put_along_axis(mask, np.argsort(-runs, axis=1, kind="stable")[:, :n], 1, axis=1)
    return mask.reshape(scores.shape)


def digit_counts(scores: Singles, prefix: NDArray[np.int64], shift: int) -> Any:
    """How often each digit stands at bit `shift`, under the higher bits ``prefix[0]``; float64."""
    heads = scores.reshape(-1).view(np.int32) >> shift
    digits = heads[heads >> DIGIT_BITS == prefix[0]] % (1 << DIGIT_BITS)
    return np.bincount(digits, minlength=1 << DIGIT_BITS).astype(np.float64)


def above_threshold(scores: Singles, threshold: NDArray[np.int64], room: Any) -> Flags:
    """The mask of the scores whose bits exceed ``threshold[0]``, and of ``room[0]`` equal to it."""
    bits = scores.view(np.int32)
    tied = bits == threshold[0]
    admitted = tied & (np.cumsum(tied).reshape(bits.shape) <= room[0])
    return ((bits > threshold[0]) | admitted).astype(np.uint8)


def reflect(V: Singles, mask: Flags, centre: Singles, out: Singles) -> None:
    """``out = 2 Z - V - centre``, where ``Z = mask * V``."""
    out[...] = np.where(mask, V, -V) - centre


def advance(
    V: Singles, mask: Flags, W0: Singles, step: float, factors: Singles, move: Singles
) -> None:
    """``V += step (W0 + move - mask * V)``. Then `move` becomes the scores of the new V.

    They are ``|V|`` times ``factors[1]`` where the mask is set, and ``factors[0]`` elsewhere.
    """
    V += np.float32(step) * (W0 + move - mask * V)
    move[...] = np.abs(V) * np.where(mask, factors[1], factors[0])
