"""The minimum of a loss with a kink, as the limit of its smoothed minima."""

from collections.abc import Callable

import numpy as np

from psfit.kernels.arrays import Floats
from psfit.problems.newton import Minimum

# Each width is this many times narrower than the last. Below the least, Hessians lose their rank.
_NARROWING, _LEAST_WIDTH = 6.0, 2e-8


def sharpen(
    minimum_at: Callable[[float, Floats], Minimum],
    width: float,
    point: Floats,
    value: float,
    *,
    tolerance: float,
    cutoff: float,
) -> tuple[Floats, float, bool]:
    """From the minimum at one width: the point and value at width 0, and whether they are final.

    `minimum_at` takes a width and a starting point. The least value is convex in the width, so
    the line through two of them gives a lower bound at 0; the search ends if that is above
    `cutoff`. The same line through the points gives each next start, and the answer.
    """
    start, bound = point, -np.inf
    while width > _LEAST_WIDTH:
        width /= _NARROWING
        found = minimum_at(width, start)
        rest = (found.point - point) / (_NARROWING - 1)
        bound, before = found.value - (value - found.value) / (_NARROWING - 1), bound
        point, value = found.point, found.value
        start = point + rest * (1 - 1 / _NARROWING)
        if bound > cutoff:
            return point, bound, False
        if abs(bound - before) <= tolerance:
            break
    return point + rest, bound, True
