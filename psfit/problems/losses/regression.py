"""Losses for numbers. Those with a likelihood are half its deviance."""

from psfit.comm.base import Communicator
from psfit.comm.quantiles import median_deviation
from psfit.kernels.arrays import LEFT_CURVATURE, Floats, Mask
from psfit.kernels.device import device_of
from psfit.problems.checks import require_number
from psfit.problems.losses.base import BuiltInLoss, bounded_exp, mean_of

# Huber's constant for 95% efficiency, times the standard deviations in a median absolute deviation.
_DELTA_PER_DEVIATION = 1.345 * 1.4826


class Squared(BuiltInLoss):
    """``(y - eta)^2 / 2``."""

    name = "squared"
    quadratic = has_dispersion = of_residuals = True

    def derivatives(self, y: Floats, eta: Floats) -> tuple[Floats, Floats, Floats]:
        residual = eta - y
        return residual * residual / 2, residual, device_of(y).xp.ones(len(y))


class Huber(BuiltInLoss):
    """``r^2 / 2`` for a residual r within `delta`, and ``delta (|r| - delta / 2)`` beyond.

    Parameters
    ----------
    delta : float, optional
        In the units of y. By default 1.345 robust standard deviations of y, from its median
        absolute deviation. If the features explain most of y, a smaller one is more robust.
    """

    name, setting = "huber", "delta"
    self_concordant, has_dispersion, most_curvature = False, True, 1.0
    of_residuals = True

    def __init__(self, delta: float | None = None) -> None:
        if delta is not None:
            require_number("delta", delta, positive=True)
        self.delta = None if delta is None else float(delta)

    def prepared(self, y: Floats, weights: Floats, comm: Communicator) -> "Huber":
        if self.delta is not None:
            return self
        return Huber(_DELTA_PER_DEVIATION * median_deviation(y, weights, comm) or 1.0)

    def derivatives(self, y: Floats, eta: Floats) -> tuple[Floats, Floats, Floats]:
        assert self.delta is not None
        xp, residual = device_of(y).xp, eta - y
        slope = xp.clip(residual, -self.delta, self.delta)
        share = self.delta / xp.maximum(xp.abs(residual), self.delta)
        return (
            slope * (residual - slope / 2),
            slope,
            xp.where(share < 1, LEFT_CURVATURE * share, 1.0),
        )


class Poisson(BuiltInLoss):
    """``y log(y / mu) - y + mu``, with ``mu = exp(eta)``."""

    name, link, may_diverge = "poisson", "log", True
    knows_intercepts = True

    def outside_domain(self, y: Floats) -> tuple[Mask, str]:
        return y < 0, "y >= 0"

    def usual_curvature(self, y: Floats, weights: Floats, comm: Communicator) -> float:
        return mean_of(y, weights, comm)

    def derivatives(self, y: Floats, eta: Floats) -> tuple[Floats, Floats, Floats]:
        xp, mean = device_of(y).xp, bounded_exp(eta)
        slope = mean - y
        return y * (xp.log(xp.maximum(y, 1e-300)) - eta) + slope, slope, mean


class Gamma(BuiltInLoss):
    """``y / mu - log(y / mu) - 1``, with ``mu = exp(eta)``."""

    name, link, has_dispersion = "gamma", "log", True
    knows_intercepts = True

    def outside_domain(self, y: Floats) -> tuple[Mask, str]:
        return y <= 0, "y > 0"

    def derivatives(self, y: Floats, eta: Floats) -> tuple[Floats, Floats, Floats]:
        excess = device_of(y).xp.log(y) - eta
        ratio = bounded_exp(excess)
        return ratio - excess - 1, 1 - ratio, ratio
