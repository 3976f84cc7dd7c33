"""The proportional odds model, for classes that have an order."""

import numpy as np
from scipy.special import expit

from psfit.comm.base import Communicator
from psfit.kernels.arrays import LEAST_GAP, Floats
from psfit.problems.losses.base import BuiltInLoss, ParameterTerms
from psfit.problems.losses.classification import Logistic


class Ordinal(BuiltInLoss):
    """``-log P(y)``, where ``logit P(y <= c) = t[c] - eta`` and y is a class's position.

    That is ``log(1 + exp(eta - t[y])) + log(1 + exp(t[y - 1] - eta)) - log(1 - exp(-gap))``, for
    the gap between those two thresholds. The parameters are the gaps, in which it is convex. The
    intercept stands for the first threshold until a model is reported.
    """

    name, parameter_name = "ordinal", "thresholds"
    classifies = may_diverge = knows_intercepts = True
    derivatives = Logistic.derivatives  # two classes have no gap

    def __init__(self, n_classes: int = 3) -> None:
        self._cuts, self.n_parameters = np.zeros(n_classes - 1), n_classes - 2

    def prepared(self, y: Floats, weights: Floats, comm: Communicator) -> "Ordinal":
        ready = Ordinal(n_classes := len(self._cuts) + 1)
        totals = comm.sum(np.bincount(y.astype(np.intp), weights, n_classes) + np.float64(1e-100))
        ready._cuts = np.log(totals.cumsum()[:-1] / totals[::-1].cumsum()[-2::-1])
        return ready

    def first_intercepts(self, mean: Floats) -> Floats:
        return -self._cuts[:1]

    def first_parameters(self) -> Floats:
        return np.diff(self._cuts)

    def reported(self, parameters: Floats) -> Floats:
        return np.append(0.0, np.maximum(parameters, 0.0).cumsum())

    def internal(self, reported: Floats) -> Floats:
        return np.diff(reported)

    def with_parameters(
        self, y: Floats, eta: Floats, weights: Floats, parameters: Floats
    ) -> ParameterTerms:
        codes, cuts = (
            y.astype(np.intp),
            np.concatenate([[-np.inf, 0], parameters.cumsum(), [np.inf]]),
        )
        past = np.array([eta - cuts[codes + 1], cuts[codes] - eta])
        (up, down), shares = (chances := expit(past)), chances * expit(-past)
        curvatures = shares.sum(axis=0)
        upper = shares[0] / (curvatures + 1e-300)
        # A wider gap raises both thresholds of the classes above it, and the upper one of its own.
        own = np.arange(1, len(cuts) - 2)[:, None]
        columns = np.where(codes == own, -upper, -1.0 * (codes > own))
        by_row = 1.0, upper * (up - down) - up, upper * shares[1]
        totals, *rest = (np.bincount(codes, weights * x, len(cuts) - 1)[1:-1] for x in by_row)
        value, *in_gaps = totals * _barrier(parameters)
        value = weights @ np.logaddexp(0, past).sum(axis=0) + value.sum()
        return ParameterTerms(value, up - down, curvatures, columns, np.add(rest, in_gaps))


def _barrier(gaps: Floats) -> Floats:
    """``-log(1 - exp(-gap))`` and two derivatives. Below `LEAST_GAP` it goes on as a parabola."""
    inside = np.maximum(gaps, LEAST_GAP)
    odds, beyond = np.exp(-inside) / -np.expm1(-inside), gaps - inside
    bend = odds * (1 + odds)
    return np.array(
        [np.log1p(odds) + beyond * (bend * beyond / 2 - odds), bend * beyond - odds, bend]
    )


def log_probabilities(eta: Floats, thresholds: Floats) -> Floats:
    """Of each class, shape (n, classes). It keeps its digits where a probability is tiny."""
    cuts, eta = np.concatenate([[-np.inf], thresholds, [np.inf]]), eta[:, None]
    tails = np.logaddexp(0, eta - cuts[1:]) + np.logaddexp(0, cuts[:-1] - eta)
    return np.log(np.maximum(-np.expm1(-np.diff(cuts)), 1e-300)) - tails
