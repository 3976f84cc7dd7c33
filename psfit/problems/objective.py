"""One rank's part of the objective."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from psfit.kernels.arrays import Floats, Indices
from psfit.problems.curvature import Curvature, OutputCurvature, RowCurvature
from psfit.problems.losses.base import Loss, Terms


@dataclass(eq=False)
class LocalObjective:
    """``f(theta) = sum_i weights_i loss(y_i, eta_i)`` over this rank's rows, without the ridge.

    theta holds any parameters of the loss, the intercepts that are variables, and then one
    coefficient per column. The parameters are treated as further intercepts, and also head eta
    and the slopes, before the rows' entries. All arrays are on the design's device.
    """

    #: A `Design`, or an `OutputsDesign` if y has the shape (outputs, n).
    design: Any
    loss: Loss
    y: Floats
    #: These sum to 1 over all ranks.
    weights: Floats
    #: The parameters, and how many outputs, from the first, have an intercept. Centring removes a
    #: quadratic loss's.
    n_intercepts: int
    #: A known part of eta.
    offset: Floats | None = None

    def __post_init__(self) -> None:
        self.size: int = self.n_intercepts + self.design.shape[1]
        self.device, self.n_parameters = self.design.device, self.loss.n_parameters
        self.has_intercept = self.n_intercepts > self.n_parameters
        #: How many entries each output has before its coefficients.
        self.lead: int = self.n_parameters + self.has_intercept

    def by_row(self, values: Floats) -> Floats:
        """Eta or slopes, without the entries of the parameters."""
        return values[self.n_parameters :] if self.n_parameters else values

    def restrict(self, columns: Indices, keep_as: str | None) -> "LocalObjective":
        """The objective with every other coefficient held at zero; see `Design.select`."""
        return replace(self, design=self.design.select(columns, keep_as))

    @property
    def features(self) -> Any:
        """The `Design`, with one column for each feature whatever the outputs."""
        return self.design if self.y.ndim == 1 else self.design.base

    def one_output(self) -> "LocalObjective":
        """The first output's objective, whose `hessian` serves for any output's curvature."""
        if self.y.ndim == 1:
            return self
        return replace(
            self, design=self.features, y=self.y[0], n_intercepts=min(self.n_intercepts, 1)
        )

    def gradient_by_output(self, slopes: Floats) -> Floats:
        """`gradient` as (outputs, intercept and features), with an intercept for every output."""
        if slopes.ndim == 1:
            return self.gradient(slopes)[None]
        lead, width = min(self.n_intercepts, 1), self.features.shape[1]
        gradient = self.device.xp.empty((len(slopes), lead + width))
        if lead:
            gradient[:, 0] = slopes.sum(axis=1)
        if width:
            gradient[:, lead:] = self.features.transposed_times(slopes)
        return gradient

    def of_rows(self, rows: Indices) -> "LocalObjective":
        """The terms of some rows, for a design that holds them whole and in memory."""
        own = self.device.put(rows)
        design, offset = self.design.of_rows(own), None if self.offset is None else self.offset[own]
        return replace(
            self, design=design, y=self.y[..., own], weights=self.weights[own], offset=offset
        )

    def predict(self, theta: Floats) -> Floats:
        """The linear predictor of each row, without the offset."""
        return self.plus_intercepts(self.design.times(theta[self.n_intercepts :]), theta)

    def plus_intercepts(self, eta: Floats, theta: Floats) -> Floats:
        """`eta`, after adding the intercepts at the head of theta to it."""
        if self.has_intercept and eta.ndim == 1:
            eta += theta[self.n_parameters]
        elif self.has_intercept:
            eta[: self.n_intercepts] += theta[: self.n_intercepts, None]
        if self.n_parameters:
            return self.device.xp.concatenate([theta[: self.n_parameters], eta])
        return eta

    def row_terms(self, theta: Floats, smoothing: float | None = None) -> Terms:
        """The value, the rows' weighted slopes and their curvature."""
        return self.terms_at(self.predict(theta), smoothing)

    def terms_at(self, eta: Floats, smoothing: float | None = None) -> Terms:
        """`row_terms`, given `predict`'s result."""
        loss = self.loss if smoothing is None else self.loss.smoothed(smoothing)
        rows = self.by_row(eta) if self.offset is None else self.by_row(eta) + self.offset
        if self.n_parameters:
            return loss.terms_with(self.y, rows, self.weights, eta[: self.n_parameters])
        return loss.terms(self.y, rows, self.weights)

    def unit_curvature(self) -> Curvature:
        """The curvature of a quadratic loss."""
        if self.y.ndim == 1:
            return RowCurvature(self.weights)
        return OutputCurvature(self.weights[None])

    def gradient(self, slopes: Floats) -> Floats:
        """The gradient in theta, given the rows' slopes."""
        gradient = self.device.xp.empty(self.size)
        gradient[: self.n_intercepts] = self.in_intercepts(slopes)
        gradient[self.n_intercepts :] = self.design.transposed_times(self.by_row(slopes))
        return gradient

    def in_intercepts(self, slopes: Floats) -> Floats:
        """The head of `gradient`."""
        if self.n_parameters:
            head = slopes[: self.n_parameters], self.by_row(slopes).sum()[None]
            return self.device.xp.concatenate(head)[: self.n_intercepts]
        return (slopes.sum()[None] if slopes.ndim == 1 else slopes.sum(axis=1))[: self.n_intercepts]

    def along_intercepts(self, curvature: Curvature) -> Iterator[Floats]:
        """For each intercept, how the rows' slopes change with it."""
        if isinstance(curvature, RowCurvature):
            yield from [curvature.weights][: self.n_intercepts]
            return
        for index in range(self.n_intercepts):
            unit = self.device.xp.zeros(self.n_intercepts)
            unit[index] = 1.0
            yield curvature.times(self.plus_intercepts(self.device.xp.zeros(self.y.shape), unit))

    def hessian(self, curvature: Curvature) -> Floats:
        """The Hessian in theta."""
        gram, lead = curvature.gram(self.design), self.n_intercepts
        if not lead:
            return gram
        hessian = self.device.xp.empty((self.size, self.size))
        hessian[lead:, lead:] = gram
        for index, slopes in enumerate(self.along_intercepts(curvature)):
            hessian[index] = hessian[:, index] = self.gradient(slopes)
        return hessian

    def hessian_times(self, curvature: Curvature, direction: Floats) -> Floats:
        """The Hessian's product with `direction`."""
        return self.gradient(curvature.times(self.predict(direction)))
