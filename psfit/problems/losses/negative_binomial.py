"""The negative binomial loss, for counts that vary more than Poisson's."""

import copy

import numpy as np
from scipy import special

from psfit.comm.base import Communicator
from psfit.kernels.arrays import LEAST_DISPERSION, STIRLING, STIRLING_FROM, Floats, Mask
from psfit.kernels.device import device_of
from psfit.problems.checks import require_number
from psfit.problems.losses.base import BuiltInLoss, ParameterTerms, bounded_exp, mean_of, tally


class NegativeBinomial(BuiltInLoss):
    """For the variance ``mu + dispersion * mu^2``, with ``mu = exp(eta)``.

    With a given dispersion it is half the deviance. Otherwise it is minus the log-likelihood, less
    that of a perfect Poisson fit, and each subset is judged at its own best dispersion.

    Parameters
    ----------
    dispersion : float, optional
        Above zero. It is statsmodels' `alpha`, and 1 over R's `theta`. By default it is estimated.
    """

    name, link = "negative_binomial", "log"
    setting = parameter_name = "dispersion"
    may_diverge = True
    _mean = _guess = 1.0

    def __init__(self, dispersion: float | None = None) -> None:
        if dispersion is not None:
            require_number("dispersion", dispersion, positive=True)
        self.dispersion = None if dispersion is None else float(dispersion)
        # The parameter is its logarithm.
        self.n_parameters, self.convex = int(dispersion is None), dispersion is not None

    def outside_domain(self, y: Floats) -> tuple[Mask, str]:
        return y < 0, "y >= 0"

    def prepared(self, y: Floats, weights: Floats, comm: Communicator) -> "NegativeBinomial":
        ready = copy.copy(self)
        ready._mean = mean = mean_of(y, weights, comm)
        ready._guess = max(mean_of((y / mean - 1) ** 2, weights, comm) - 1 / mean, 0.1 / mean)
        ready.constants = self.dispersion or 0.0, LEAST_DISPERSION**2 / mean
        return ready

    def usual_curvature(self, y: Floats, weights: Floats, comm: Communicator) -> float:
        ready = self.prepared(y, weights, comm)
        return 1 / (1 / ready._mean + (self.dispersion or ready._guess))

    def first_parameters(self) -> Floats:
        return np.full(self.n_parameters, np.log(self._guess))

    def reported(self, parameters: Floats) -> Floats:
        return np.exp(parameters) if self.dispersion is None else np.array([self.dispersion])

    def internal(self, reported: Floats) -> Floats:
        return np.log(reported[: self.n_parameters])

    def derivatives(self, y: Floats, eta: Floats) -> tuple[Floats, Floats, Floats]:
        assert self.dispersion is not None
        return _half_deviance(y, eta, self.dispersion)[:3]

    def with_parameters(
        self, y: Floats, eta: Floats, weights: Floats, parameters: Floats
    ) -> ParameterTerms:
        """The Hessian between eta and the dispersion is left out: its expectation is zero."""
        alpha = float(bounded_exp(parameters)[0]) + 1e-100
        values, slopes, curvatures, logs, share = _half_deviance(y, eta, alpha)
        by_row = values, logs + slopes, -logs - slopes * (share + 1 / (1 + alpha * y))
        counts, totals = tally(y, weights)
        # Without this, counts that vary less than Poisson's would have their minimum at infinity.
        floor = self.constants[1] / alpha * totals.sum() * np.array([1.0, -1.0, 1.0])
        value, slope, bend = np.array(by_row) @ weights + _at_counts(counts, alpha) @ totals + floor
        # Where it is not convex, a step changes the dispersion by a factor of e.
        rest = np.array([[slope], [max(bend, abs(slope))]])
        return ParameterTerms(value, slopes, curvatures, np.zeros((1, len(y))), rest)


def _half_deviance(
    y: Floats, eta: Floats, alpha: float
) -> tuple[Floats, Floats, Floats, Floats, Floats]:
    """Value, slope and curvature; and two parts of the derivatives in ``log(alpha)``."""
    xp, mean = device_of(y).xp, bounded_exp(eta)
    inverse = 1 / (1 + alpha * mean)
    logs = (xp.log1p(alpha * y) - xp.log1p(alpha * mean)) / alpha
    value = y * (xp.log(xp.maximum(y, 1e-300)) - xp.log(mean + 1e-300)) - (1 + alpha * y) * logs
    curvature = mean * inverse * (1 + alpha * y) * inverse
    return value, (mean - y) * inverse, curvature, logs, alpha * mean * inverse


def _at_counts(y: Floats, alpha: float) -> Floats:
    """The loss where ``mu = y``, and its two derivatives in ``log(alpha)``; shape (3, n)."""
    size, share = 1 / alpha, alpha * y / (1 + alpha * y)
    value, slope, bend = _stirling(np.array([size])) - _stirling(size + y)
    parts = np.log1p(alpha * y), share, share * (1 - share)
    return np.array(parts) / 2 + [value, -size * slope, size * (slope + size * bend)]


def _stirling(x: Floats) -> Floats:
    """``log Gamma(x)`` less Stirling's formula, and two derivatives, without cancellation."""
    direct = [
        special.gammaln(x) - (x - 0.5) * np.log(x) + x - np.log(2 * np.pi) / 2,
        special.digamma(x) - np.log(x) + 0.5 / x,
        special.polygamma(1, x) - (1 + 0.5 / x) / x,
    ]
    large, odd = np.maximum(x, STIRLING_FROM), np.arange(1, 2 * len(STIRLING), 2)
    terms = np.array(STIRLING)[:, None] * (1 / large) ** odd[:, None]
    series = terms.sum(axis=0), -odd @ terms / large, (odd * (odd + 1)) @ terms / large / large
    return np.where(x < STIRLING_FROM, direct, series)
