"""The logistic loss of each row.

Calls to exp and log1p do not vectorise and were most of a Newton step, so both are series here,
accurate to rounding on the ranges that occur.
"""

import math

import numpy as np

from psfit.kernels.arrays import Floats, Indices
from psfit.kernels.compiled.jit import jit

_LN2 = math.log(2)
_EXP_SERIES = np.array([1 / math.factorial(power) for power in range(13, -1, -1)])
_ATANH_SERIES = 2 / np.arange(33.0, 0.0, -2.0)
_LARGEST_EXPONENT = 700.0


@jit
def logistic_rows(y: Floats, eta: Floats) -> tuple[Floats, Floats, Floats]:
    n = len(y)
    value, slope, curvature = np.empty(n), np.empty(n), np.empty(n)
    # exp(-|eta|) = 2^-halvings exp(rest); the power of two is written straight into its bits.
    bits = curvature.view(np.int64)
    for i in range(n):
        size = min(abs(eta[i]), _LARGEST_EXPONENT)
        halvings = np.int32(size / _LN2 + 0.5)
        rest, series = halvings * _LN2 - size, 0.0
        for term in range(len(_EXP_SERIES)):
            series = series * rest + _EXP_SERIES[term]
        slope[i], bits[i] = series, np.int64(1023 - halvings) << 52
    for i in range(n):
        odds, sign = slope[i] * curvature[i], 1 - 2 * y[i]
        wrong, likelier = sign * eta[i], 1 / (1 + odds)
        # log1p(odds) = 2 atanh(ratio), with ratio at most 1/3.
        ratio, series = odds / (2 + odds), 0.0
        for term in range(len(_ATANH_SERIES)):
            series = series * (ratio * ratio) + _ATANH_SERIES[term]
        value[i] = series * ratio + max(wrong, 0.0)
        slope[i] = sign * (likelier if wrong > 0 else odds * likelier)
        curvature[i] = odds * likelier * likelier
    return value, slope, curvature


@jit
def running_totals(values: Floats, starts: Indices, backwards: bool) -> Floats:
    totals = values.copy()
    for group in range(len(starts) - 1):
        a, z = starts[group], starts[group + 1]
        for count in range(1, z - a):
            row = z - 1 - count if backwards else a + count
            before = row + 1 if backwards else row - 1
            for j in range(values.shape[1]):
                totals[row, j] += totals[before, j]
    return totals
