"""The pinball loss of quantile regression."""

import copy

import numpy as np

from psfit.comm.base import Communicator
from psfit.comm.quantiles import median_deviation
from psfit.kernels.arrays import Floats
from psfit.kernels.device import device_of
from psfit.problems.checks import require_number
from psfit.problems.losses.base import BuiltInLoss


class Quantile(BuiltInLoss):
    """``quantile * r`` for a residual ``r = y - eta`` above zero, and ``(quantile - 1) r`` below.

    Parameters
    ----------
    quantile : float, default 0.5
        Between 0 and 1: the share of the targets that are to lie below their predictions.
    """

    name, setting = "quantile", "quantile"
    self_concordant, has_dispersion, of_residuals = False, True, True
    # The kink is rounded as the hinge's is. Its width is in median absolute deviations of y. A
    # narrower one ranks swaps by too few rows, and finds worse subsets.
    smoothing, _unit = 0.4, 1.0

    def __init__(self, quantile: float = 0.5) -> None:
        require_number("quantile", quantile, positive=True)
        if quantile >= 1:
            raise ValueError(f"quantile must be between 0 and 1, not {quantile!r}")
        self.quantile = float(quantile)

    def prepared(self, y: Floats, weights: Floats, comm: Communicator) -> "Quantile":
        ready = copy.copy(self)
        ready._unit = median_deviation(y, weights, comm) or 1.0
        ready.constants = self.quantile, ready._unit
        ready.most_curvature = 0.25 / (self.smoothing * ready._unit)
        return ready

    def smoothed(self, width: float) -> "Quantile":
        other = copy.copy(self)
        other.smoothing = width
        return other

    def usual_curvature(self, y: Floats, weights: Floats, comm: Communicator) -> float:
        """The density of y at the quantile, roughly."""
        return self.quantile * (1 - self.quantile) / (median_deviation(y, weights, comm) or 1.0)

    def dispersion_counts(self, y: Floats) -> Floats:
        """The asymmetric Laplace density has the scale itself where the normal has its root."""
        return np.full(y.shape, 2.0)

    def derivatives(self, y: Floats, eta: Floats) -> tuple[Floats, Floats, Floats]:
        xp, residual, square = device_of(y).xp, y - eta, (self.smoothing * self._unit) ** 2
        root = xp.sqrt(residual * residual + (4 * square + 1e-200))
        above = xp.maximum(residual, 0.0) + 2 * square / (root + xp.abs(residual))
        rest = 1 - self.quantile
        return above - rest * residual, rest - above / root, 2 * square / (root * root * root)

    def excess(self, y: Floats, eta: Floats) -> Floats:
        square = (self.smoothing * self._unit) ** 2
        return 2 * square / device_of(y).xp.sqrt((y - eta) ** 2 + (4 * square + 1e-200))
