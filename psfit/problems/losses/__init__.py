"""Losses, as functions of the linear predictor ``eta = x'coef + intercept + offset``."""

from psfit.problems.losses.base import Loss
from psfit.problems.losses.classification import Hinge, Logistic, SquaredHinge
from psfit.problems.losses.cox import Cox
from psfit.problems.losses.negative_binomial import NegativeBinomial
from psfit.problems.losses.ordinal import Ordinal
from psfit.problems.losses.quantile import Quantile
from psfit.problems.losses.regression import Gamma, Huber, Poisson, Squared
from psfit.problems.losses.tweedie import Tweedie

LOSSES: dict[str, Loss] = {
    kind.name: kind()
    for kind in (Squared, Huber, Poisson, Gamma, Logistic, Hinge, SquaredHinge, Cox)
} | {kind.name: kind() for kind in (Quantile, Tweedie, NegativeBinomial, Ordinal)}
#: The losses that users may give a `setting`.
ADJUSTABLE = {kind.name: kind for kind in (Huber, Quantile, Tweedie, NegativeBinomial)}
