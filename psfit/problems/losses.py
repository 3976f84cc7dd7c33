"""Losses, as functions of the linear predictor ``eta = x'coef + intercept``."""

import math
from typing import Protocol

import numpy as np

from psfit.kernels.arrays import Floats
from psfit.kernels.device import device_of


class Loss(Protocol):
    """A convex loss of one row."""

    name: str
    #: Whether the curvature is 1 everywhere, so that one Gram matrix serves the whole fit.
    quadratic: bool
    #: Whether the target is a class, coded 0 or 1.
    classifies: bool

    def best_constant(self, mean: float) -> float:
        """The eta that minimises the loss over targets with this mean."""

    def derivatives(self, y: Floats, eta: Floats) -> tuple[Floats, Floats, Floats]:
        """Value, slope and curvature in eta, each of shape (n,), on the device of y."""


class Squared:
    """``(y - eta)^2 / 2``."""

    name = "squared"
    quadratic = True
    classifies = False

    def best_constant(self, mean: float) -> float:
        return mean

    def derivatives(self, y: Floats, eta: Floats) -> tuple[Floats, Floats, Floats]:
        residual = eta - y
        return residual * residual / 2, residual, device_of(y).xp.ones(len(y))


class Logistic:
    """``log(1 + exp(eta)) - y eta`` for y in {0, 1}."""

    name = "logistic"
    quadratic = False
    classifies = True

    def best_constant(self, mean: float) -> float:
        return math.log(max(mean, 1e-300)) - math.log(max(1 - mean, 1e-300))

    def derivatives(self, y: Floats, eta: Floats) -> tuple[Floats, Floats, Floats]:
        return device_of(y).kernels.logistic_rows(y, eta)


LOSSES: dict[str, Loss] = {"squared": Squared(), "logistic": Logistic()}


def sigmoid(eta: Floats) -> Floats:
    """``1 / (1 + exp(-eta))``, without overflow."""
    return np.exp(-np.logaddexp(0, -eta))
