"""One rank's part of the objective."""

from dataclasses import dataclass, replace

from psfit.kernels.arrays import Floats, Indices
from psfit.problems.design import Design
from psfit.problems.losses import Loss


@dataclass(eq=False)
class LocalObjective:
    """``f(theta) = sum_i weights_i loss(y_i, eta_i)`` over this rank's rows, without the ridge.

    theta holds the intercept, if it is a variable, and then one coefficient per column. All arrays
    are on the design's device.
    """

    design: Design
    loss: Loss
    y: Floats
    #: These sum to 1 over all ranks.
    weights: Floats
    #: 1 if the intercept is a variable, else 0. Centring removes it from a quadratic loss.
    n_intercepts: int

    def __post_init__(self) -> None:
        self.size = self.n_intercepts + self.design.shape[1]
        self.device = self.design.device

    def restrict(self, columns: Indices, keep_as: str | None) -> "LocalObjective":
        """The objective with every other coefficient held at zero; see `Design.select`."""
        return replace(self, design=self.design.select(columns, keep_as))

    def row_terms(self, theta: Floats) -> tuple[Floats, Floats, Floats]:
        """The value, without dimensions, and each row's weighted slope and curvature."""
        return self.terms_at(self.predict(theta))

    def terms_at(self, eta: Floats) -> tuple[Floats, Floats, Floats]:
        """`row_terms`, given the linear predictor."""
        values, slopes, curvatures = self.loss.derivatives(self.y, eta)
        return self.weights @ values, self.weights * slopes, self.weights * curvatures

    def gradient(self, slopes: Floats) -> Floats:
        """The gradient in theta, given the rows' slopes."""
        gradient = self.device.xp.empty(self.size)
        gradient[: self.n_intercepts] = slopes.sum()
        gradient[self.n_intercepts :] = self.design.transposed_times(slopes)
        return gradient

    def hessian(self, curvatures: Floats) -> Floats:
        """The Hessian in theta, given the rows' curvatures."""
        gram = self.design.gram(curvatures)
        if not self.n_intercepts:
            return gram
        hessian = self.device.xp.empty((self.size, self.size))
        hessian[1:, 1:] = gram
        hessian[0] = hessian[:, 0] = self.gradient(curvatures)
        return hessian

    def hessian_times(self, curvatures: Floats, direction: Floats) -> Floats:
        """The Hessian's product with `direction`."""
        return self.gradient(curvatures * self.predict(direction))

    def predict(self, theta: Floats) -> Floats:
        """The linear predictor of each row."""
        eta = self.design.times(theta[self.n_intercepts :])
        return eta + theta[0] if self.n_intercepts else eta
