"""Losses to pass as an estimator's `loss`: those that take a setting, or your own."""

from psfit.problems.losses import Huber, Loss, NegativeBinomial, Quantile, Tweedie

__all__ = ["Huber", "Loss", "NegativeBinomial", "Quantile", "Tweedie"]
