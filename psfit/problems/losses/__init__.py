"""Losses, as functions of the linear predictor ``eta = x'coef + intercept + offset``."""

from psfit.problems.losses.base import Loss
from psfit.problems.losses.classification import Hinge, Logistic, SquaredHinge
from psfit.problems.losses.cox import Cox
from psfit.problems.losses.regression import Gamma, Huber, Poisson, Squared

LOSSES: dict[str, Loss] = {
    kind.name: kind()
    for kind in (Squared, Huber, Poisson, Gamma, Logistic, Hinge, SquaredHinge, Cox)
}
