"""Losses to pass as an estimator's `loss`: Huber's with a chosen delta, or your own."""

from psfit.problems.losses import Huber, Loss

__all__ = ["Huber", "Loss"]
