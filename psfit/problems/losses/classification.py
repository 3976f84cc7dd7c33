"""Losses for classes. y is 0 or 1; with more than two classes it has a row for each."""

import numpy as np

from psfit.kernels.arrays import Floats
from psfit.kernels.device import device_of
from psfit.problems.curvature import OutputCurvature
from psfit.problems.losses.base import BuiltInLoss, Terms

# A class without rows, as in some folds, would have an intercept of minus infinity.
_RAREST = 1e-15


class Logistic(BuiltInLoss):
    """``log(1 + exp(eta)) - y eta``; for more classes, softmax: ``log sum exp(eta) - y'eta``."""

    name = "logistic"
    classifies = may_diverge = knows_intercepts = True

    def first_intercepts(self, mean: Floats) -> Floats:
        """The last class's intercept is held at zero."""
        shares = np.maximum(np.append(mean, 1 - mean) if len(mean) == 1 else mean, _RAREST)
        return np.log(shares[:-1] / shares[-1])

    def derivatives(self, y: Floats, eta: Floats) -> tuple[Floats, Floats, Floats]:
        return device_of(y).kernels.logistic_rows(y, eta)

    def terms(self, y: Floats, eta: Floats, weights: Floats) -> Terms:
        if eta.ndim == 1:
            return super().terms(y, eta, weights)
        xp = device_of(y).xp
        below = eta - eta.max(axis=0)
        odds, leads = xp.exp(below), below == 0
        # Without the leader's 1, a confident row keeps the digits of its loss and its curvature.
        trailing = xp.where(leads, 0.0, odds).sum(axis=0) + (leads.sum(axis=0) - 1)
        shares = odds / (1 + trailing)
        rest = xp.where(leads, trailing / (1 + trailing), 1 - shares)
        value = weights @ (xp.log1p(trailing) - (y * below).sum(axis=0))
        curvature = OutputCurvature(weights * shares * rest, xp.sqrt(weights) * shares)
        return value, weights * xp.where(y > 0, -rest, shares), curvature

    def normalised(self, coef: Floats, intercept: Floats, bounded: bool) -> None:
        if len(intercept) > 1:
            intercept -= intercept.mean()
            coef -= 0.0 if bounded else coef.mean(axis=1, keepdims=True)


class LogisticLabels(BuiltInLoss):
    """The logistic loss of each of several labels, added up. A row may have any number of them."""

    name = "logistic"
    classifies = may_diverge = knows_intercepts = True
    derivatives = Logistic.derivatives

    def first_intercepts(self, mean: Floats) -> Floats:
        return np.log(np.maximum(mean, _RAREST) / np.maximum(1 - mean, _RAREST))


class SquaredHinge(BuiltInLoss):
    """``max(0, 1 - s eta)^2``, where s is 1 for the class and -1 for the rest."""

    name = "squared_hinge"
    classifies, self_concordant, most_curvature = True, False, 2.0

    def derivatives(self, y: Floats, eta: Floats) -> tuple[Floats, Floats, Floats]:
        sign = 2 * y - 1
        short = device_of(y).xp.maximum(1 - sign * eta, 0.0)
        return short * short, -2 * sign * short, 2.0 * (short > 0)


class Hinge(BuiltInLoss):
    """``max(0, m)`` for ``m = 1 - s eta``, as the limit of ``(m + sqrt(m^2 + 4 width^2)) / 2``."""

    name = "hinge"
    classifies, self_concordant = True, False

    def __init__(self, width: float = 0.25) -> None:
        self.smoothing, self.most_curvature = width, 0.25 / max(width, 1e-100)

    def smoothed(self, width: float) -> "Hinge":
        return Hinge(width)

    def derivatives(self, y: Floats, eta: Floats) -> tuple[Floats, Floats, Floats]:
        xp, sign, square = device_of(y).xp, 2 * y - 1, self.smoothing**2
        short = 1 - sign * eta
        root = xp.sqrt(short * short + (4 * square + 1e-200))
        value = xp.maximum(short, 0.0) + 2 * square / (root + xp.abs(short))
        return value, -sign * value / root, 2 * square / (root * root * root)

    def excess(self, y: Floats, eta: Floats) -> Floats:
        short, square = 1 - (2 * y - 1) * eta, self.smoothing**2
        return 2 * square / device_of(y).xp.sqrt(short * short + (4 * square + 1e-200))


def probabilities(eta: Floats, *, log: bool = False) -> Floats:
    """Each class's probability, (n, classes), from log-odds (n,) or softmax scores (n, classes)."""
    if eta.ndim == 1:
        logs = -np.logaddexp(0, np.outer(eta, [1.0, -1.0]))
    else:
        logs = eta - np.logaddexp.reduce(eta, axis=1, keepdims=True)
    return logs if log else np.exp(logs)


def likeliest(eta: Floats) -> np.ndarray:
    """The position of each row's predicted class."""
    return (eta > 0).astype(np.intp) if eta.ndim == 1 else eta.argmax(axis=1)
