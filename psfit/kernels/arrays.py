"""Array types and the tolerances that decide ties and rank."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]

#: The types in which a dense X is used as it is.
STORED_TYPES = tuple(map(np.dtype, ("float64", "float32", "int8", "uint8", "int16", "uint16")))

# Values this close, relatively, tie, so that rounding (which varies with ranks and threads)
# never decides between them.
TIE = 1e-9
# A column is dependent once the others leave less than this share of its squared length.
DEPENDENT = 1e-11
# A dependent column's squared gradient is rounding error below this share of the null objective.
NOISE = 1e-24
# Exponentials are cut off here, where their squares are still finite.
LARGEST_EXPONENT = 250.0
# Beyond delta, Huber's curvature is zero. A little keeps Newton's steps finite.
LEFT_CURVATURE = 1e-4
# An estimated dispersion times the mean count stops at about this: Poisson's variance, or nearly.
LEAST_DISPERSION = 1e-7
# Ordinal thresholds that are closer than this, or out of order, cost much but not infinitely much.
LEAST_GAP = 1e-9
# Stirling's series for log Gamma(x), in odd powers of 1 / x, and where it is right to rounding.
STIRLING, STIRLING_FROM = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360), 12.0
# Products with this many vectors cost little more than reading the matrix.
FEW_PRODUCTS = 4


def lies_by_columns(X: NDArray[Any]) -> bool:
    """Whether a matrix's columns, and not its rows, are the runs in memory."""
    return abs(X.strides[0]) < abs(X.strides[1])


def is_sparse(X: Any) -> bool:
    """Whether a matrix is sparse, be it SciPy's or CuPy's."""
    return hasattr(X, "tocsc")


def top_k(values: Floats, k: int) -> Indices:
    """Ascending positions of the k largest values: the support of the l0 projection.

    Among values that tie with the k-th, the lowest positions win.
    """
    if k <= 0 or k >= len(values):
        return np.arange(min(max(k, 0), len(values)))
    edge = np.partition(values, len(values) - k)[len(values) - k]
    slack = TIE * abs(edge) if np.isfinite(edge) else 0.0
    chosen = values > edge + slack
    tied = np.flatnonzero(~chosen & (values >= edge - slack))
    chosen[tied[: k - chosen.sum()]] = True
    return np.flatnonzero(chosen)
