"""The ADMM for least squares with many targets and a large budget; see docs/one-shot.md.

    minimise  trace((W - W0) H (W - W0)')  subject to a `Pattern` on W

Weights are outputs by inputs here. The iteration is kept in its Douglas-Rachford form, whose one
variable V is the weights where the mask is set and the scaled dual elsewhere.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from psfit.comm.base import Subgroup
from psfit.kernels.device import device_of
from psfit.problems.factor import shifted_inverse
from psfit.problems.patterns import Pattern


@dataclass(frozen=True)
class Schedule:
    """What an effort buys."""

    iterations: int
    #: Conjugate-gradient steps on the final mask.
    refits: int
    #: Whether each input gets a penalty of its own, at the price of a second inverse.
    own_penalties: bool
    #: The factor on the scores of the weights left out, at the first and the last projection.
    entering: tuple[float, float]


SCHEDULES = {
    "low": Schedule(3, 1, False, (1.6, 1.15)),
    "normal": Schedule(10, 2, True, (1.8, 0.95)),
    "high": Schedule(70, 10, True, (2.2, 0.85)),
}
# The penalty, for a unit diagonal, and a penalty of an input's own as a share of its curvature.
_PENALTY, _OWN_PENALTY = 0.45, 0.83
_RELAXATION = 1.55
# The powers of an input's curvature in the scores of weights that are left out, and of those kept.
_POWERS = -0.3, 0.35
# Below this many multiply-adds in a product, iterations cost so little that more are taken.
_CHEAP_PRODUCT, _MOST_REPEATS = 1e8, 6
# An input that is always zero counts as this small beside the others, so its weights go first.
_DEAD = 1e-6
# Smaller entries of the inverse would only give denormal numbers, which are slow.
_NEGLIGIBLE = 1e-20
# A curvature below this is float32's rounding.
_FLAT = 1e-5


class ManyTargets:
    """One Gram matrix H, made ready for any weights on its inputs. Arrays stay on its device.

    `damping` times the diagonal is added to H. All arithmetic is in float32.
    """

    def __init__(self, gram: Any, damping: float, effort: str) -> None:
        self._device, self._schedule = device_of(gram), SCHEDULES[effort]
        xp = self._device.xp
        H, self._scale = unit_diagonal(gram)
        penalty = xp.full(len(H), _PENALTY, np.float32)
        inverse = shifted_inverse(H, penalty + damping)
        if self._schedule.own_penalties:
            penalty = _OWN_PENALTY * _curvatures(inverse, penalty)
            inverse = shifted_inverse(H, penalty + damping)
        curvature = _curvatures(inverse, penalty)
        self._factors = xp.stack([penalty * curvature ** _POWERS[0], curvature ** _POWERS[1]])
        inverse *= penalty[:, None]
        inverse *= xp.abs(inverse) > _NEGLIGIBLE
        H.reshape(-1)[:: len(H) + 1] += damping
        self._proximal, self._hessian = inverse, H

    def solve(self, W0: Any, pattern: Pattern, ranks: Subgroup) -> Any:
        """The sparse weights, in float32. Collective: each rank takes some rows."""
        xp, n = self._device.xp, len(W0)
        rows = slice(n * ranks.rank // ranks.size, n * (ranks.rank + 1) // ranks.size)
        start = xp.ascontiguousarray(W0[rows] * self._scale, np.float32)
        repeats = np.clip(_CHEAP_PRODUCT / (n * self._proximal.size), 1, _MOST_REPEATS)
        count = int(self._schedule.iterations * repeats)
        own, mask = self._iterate(start, count, lambda x: pattern.largest(x, n, ranks))
        self._refit(own, mask, start, int(self._schedule.refits * repeats))
        own /= self._scale
        own += 0.0  # no negative zeros
        if ranks.size == 1:
            return own
        whole = xp.zeros(W0.shape)
        whole[rows] = own
        return ranks.sum(whole).astype(np.float32)

    def _iterate(self, W0: Any, count: int, project: Callable[[Any], Any]) -> tuple[Any, Any]:
        """The weights and their mask."""
        xp, kernels = self._device.xp, self._device.kernels
        V, reflected, factors = W0.copy(), xp.empty_like(W0), self._factors.copy()
        work = xp.abs(V) * factors[1]
        mask = project(work)
        for entering in np.geomspace(*self._schedule.entering, count + 1)[1:].tolist():
            factors[0] = entering * self._factors[0]
            kernels.reflect(V, mask, W0, reflected)
            xp.matmul(reflected, self._proximal, out=work)
            kernels.advance(V, mask, W0, _RELAXATION, factors, work)
            mask = project(work)
        V *= mask
        return V, mask

    def _refit(self, W: Any, mask: Any, W0: Any, steps: int) -> None:
        """Conjugate gradients for each output, in place.

        The projection leaves its error in all directions alike. The first steps take it out of
        the inputs' strongest ones, such as their mean, where it does a model the most harm.
        """
        xp, residual = self._device.xp, (W0 - W) @ self._hessian
        residual *= mask
        direction, size = residual.copy(), _row_products(residual, residual)
        for step in range(steps):
            bent = direction @ self._hessian
            curvature = _row_products(direction, bent)
            is_curved = curvature > _FLAT * _row_products(direction, direction)
            length = is_curved * size / xp.where(is_curved, curvature, 1)
            W += length * direction
            if step + 1 == steps:
                break
            bent *= length
            residual -= bent
            residual *= mask
            before, size = size, _row_products(residual, residual)
            direction *= size / xp.where(before > 0, before, 1)
            direction += residual


def _row_products(left: Any, right: Any) -> Any:
    return (left[:, None, :] @ right[:, :, None])[:, 0]


def unit_diagonal(gram: Any) -> tuple[Any, Any]:
    """H and s such that `gram` is a multiple of ``H * outer(s, s)``, apart from dead inputs.

    H has a unit diagonal, and the largest of s is 1. Both are float32.
    """
    xp = device_of(gram).xp
    squares = xp.diag(gram).astype(np.float64)
    unit = xp.where(squares.max() > 0, squares.max(), 1.0)
    least = xp.where(squares > 0, squares, unit).min()
    lengths = xp.sqrt(xp.where(squares > 0, squares, _DEAD**2 * least))
    scale = lengths / xp.sqrt(unit)
    H = xp.multiply(gram, 1 / (unit * scale), out=xp.empty(gram.shape, np.float32))
    H *= (1 / scale).astype(np.float32)[:, None]
    H.reshape(-1)[:: len(H) + 1] = 1
    return H, scale.astype(np.float32)


def _curvatures(inverse: Any, penalty: Any) -> Any:
    """For each input, the curvature that is left when the others, penalised, make up for it."""
    xp = device_of(inverse).xp
    return xp.maximum(1 / xp.diag(inverse) - penalty, 1e-3)
