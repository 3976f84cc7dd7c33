"""An exact median of values that are spread over ranks."""

import numpy as np

from psfit.comm.base import Communicator
from psfit.kernels.arrays import Floats

_SIGN = np.uint64(1 << 63)


def median_deviation(y: Floats, weights: Floats, comm: Communicator) -> float:
    """The median absolute deviation of y, (n,) or (outputs, n); 0 if it is constant. Collective."""
    rows = np.atleast_2d(y)
    away = np.concatenate([np.abs(row - weighted_median(row, weights, comm)) for row in rows])
    weights = np.tile(weights, len(rows))
    # If most targets are equal, the others give the scale.
    return weighted_median(away, weights, comm) or weighted_median(away, weights * (away > 0), comm)


def weighted_median(values: Floats, weights: Floats, comm: Communicator) -> float:
    """The least value with half the weight at or below it; 0 without any weight. Collective.

    Its bits are settled a byte at a time, from histograms, so no value travels.
    """
    bits = np.ascontiguousarray(values + 0.0).view(np.uint64)
    keys = np.where(bits & _SIGN, ~bits, bits | _SIGN)  # ordered like the values
    found, wanted = 0, np.nan
    for shift in range(56, -1, -8):
        digits = ((keys >> np.uint64(shift)) & np.uint64(255)).astype(np.intp)
        counts = np.bincount(digits, weights, 256).astype(np.float64)
        below = np.cumsum(comm.broadcast(comm.sum(counts)))
        if not below[-1]:
            return 0.0
        # A little under half, so that rounding never decides between two middle values.
        wanted = below[-1] * (0.5 - 1e-11) if shift == 56 else min(wanted, below[-1])
        digit = int(np.searchsorted(below, wanted))
        found, wanted = found << 8 | digit, wanted - (below[digit - 1] if digit else 0.0)
        keys, weights = keys[digits == digit], weights[digits == digit]
    key = np.uint64(found)
    return float((key ^ _SIGN if key & _SIGN else ~key).view(np.float64))
