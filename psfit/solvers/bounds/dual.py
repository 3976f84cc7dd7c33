"""The dual bound: a separable function below the objective is easy to minimise over supports."""

from dataclasses import dataclass

import numpy as np

from psfit.kernels.arrays import Floats, Indices
from psfit.problems.sparsity import Sparsity
from psfit.solvers.bounds.nodes import Node, Verdict

# Without curvature or a bound a gain is infinite; this keeps it a number.
_FLATTEST = 1e-100


@dataclass(frozen=True, eq=False)
class Minorant:
    """``constant + linear'x + sum(curvature x^2) / 2``, which is nowhere above the objective."""

    constant: float
    linear: Floats
    curvature: Floats

    def __call__(self, x: Floats) -> float:
        return self.constant + float(x @ (self.linear + self.curvature * x / 2))

    def __add__(self, other: "Minorant") -> "Minorant":
        return Minorant(
            self.constant + other.constant,
            self.linear + other.linear,
            self.curvature + other.curvature,
        )

    def lowest_point(self) -> Floats:
        """Where it is least, with no regard to bounds."""
        return -self.linear / np.maximum(self.curvature, _FLATTEST)

    def gains(self, sparsity: Sparsity) -> Floats:
        """How far each group can lower it, within the bounds."""
        best = sparsity.clipped(self.lowest_point())
        return sparsity.totals(-best * (self.linear + self.curvature * best / 2))

    def verdict(self, gains: Floats, node: Node) -> Verdict:
        """Its minimum over a node, and over the supports with and without each free group."""
        free = gains[node.free]
        ranked = -np.sort(-np.append(free, np.zeros(node.slots + 1)))
        total = gains[node.inside].sum() + ranked[: node.slots].sum()
        # Vast gains cancel below, so allow for their rounding.
        bound = float(self.constant - total * (1 + 1e-14))
        weakest, runner_up = ranked[node.slots - 1], ranked[node.slots]
        return Verdict(
            bound, bound + np.maximum(weakest - free, 0), bound + np.maximum(free - runner_up, 0)
        )


def is_confined(curvature: Floats, sparsity: Sparsity) -> bool:
    """Whether every coefficient has curvature or finite bounds, as a dual bound needs."""
    return not len(unconfined(curvature, sparsity))


def unconfined(curvature: Floats, sparsity: Sparsity) -> Indices:
    """The places of the coefficients that have neither."""
    boxed = False if sparsity.box is None else np.isfinite(sparsity.box).all(axis=0)
    return np.flatnonzero(~((curvature > 0) | boxed))


def unpenalized(curvature: Floats, sparsity: Sparsity) -> Indices:
    """The forced ones among those, if a ridge holds others. They can be minimised out."""
    places = unconfined(curvature, sparsity)
    return places[(places < sparsity.starts[sparsity.n_forced]) & curvature.any()]
