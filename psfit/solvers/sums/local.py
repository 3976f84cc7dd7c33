"""The sums over its own rows that each rank computes for the search."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from psfit.kernels.arrays import Floats, Indices
from psfit.kernels.lazy import cached_property
from psfit.problems.curvature import Curvature
from psfit.problems.losses.base import Terms
from psfit.problems.objective import LocalObjective
from psfit.solvers.sums.in_memory import CompiledShare, dense_columns

# Small groups share one product of about this many columns.
_BATCH_COLUMNS = 64


@dataclass(frozen=True, eq=False)
class Point:
    """A model: theta (the intercepts that are variables, then coefficients) on some columns."""

    columns: Indices
    theta: Floats
    #: The width over which to round off the loss's kink, if not the usual one.
    smoothing: float | None = None

    def key(self) -> tuple[bytes, bytes, float | None]:
        """Equal for equal points."""
        return self.columns.tobytes(), self.theta.tobytes(), self.smoothing


class Combination(NamedTuple):
    """Further features: the standardised `features` times `basis`."""

    features: Indices
    basis: Floats
    #: Whether the coefficients of the features have bounds.
    bounded: bool


class LocalSums:
    """Answers requests about a local objective, remembering what successive ones share.

    Requests come from the host. The answers stay on the objective's device until they are summed.
    """

    def __init__(self, objective: LocalObjective) -> None:
        self._given = self._objective = self._working = objective
        self._combined = b""
        self._device = objective.device
        self._working_key = np.arange(objective.design.shape[1]).tobytes()
        self._place: Indices | None = None
        self._support: tuple[bytes, LocalObjective] | None = None
        self._terms: tuple[Any, Terms] | None = None
        self._product: tuple[Any, Floats] | None = None

    def routines(self) -> dict[str, Callable[..., Any]]:
        """The requests that a coordinator can make, by name."""
        for_search = self.keep, self.newton_terms, self.expansion, self.hessian_rows, self.gradients
        for_proofs = self.derivatives, self.in_intercepts, self.gradient_on, self.gram
        every = *for_search, *for_proofs, self.by_row, self.lead_rows
        return {routine.__name__: routine for routine in every}

    def keep(self, columns: Indices, combinations: Sequence[Combination] = ()) -> Floats:
        """Prepare for many requests about these columns. There is nothing to sum.

        The `combinations` are numbered after the features.
        """
        self._working, self._support = self._given, None  # frees the old copies first
        vars(self).pop("_compiled", None)
        if self._combined != (key := b"".join(each.basis.tobytes() for each in combinations)):
            self._combined, self._objective, self._terms = key, self._given, None
            self._objective = self._with(combinations) if combinations else self._given
        self._working = self._objective.restrict(columns, "working set")
        self._working_key = columns.tobytes()
        self._place = np.full(self._objective.design.shape[1], -1)
        self._place[columns] = np.arange(len(columns))
        return np.zeros(0)

    def restricted(self, columns: Indices) -> LocalObjective:
        """The objective on these columns alone."""
        key = columns.tobytes()
        if key == self._working_key:
            return self._working
        if self._support is None or self._support[0] != key:
            self._support = None
            source, places = self._source(columns)
            # A quadratic loss reads a support once or twice, too seldom to pay for a copy.
            keep_as = None if source.loss.quadratic else "support"
            self._support = key, source.restrict(places, keep_as)
        return self._support[1]

    def derivatives(self, point: Point, with_hessian: bool) -> Floats:
        """Value, gradient and optionally the Hessian in theta, end to end."""
        objective = self.restricted(point.columns)
        value, slopes, curvatures = self._row_terms(point)
        parts = [value[None], objective.gradient(slopes)]
        if with_hessian:
            parts.append(objective.hessian(curvatures).ravel())
        return self._device.xp.concatenate(parts)

    def in_intercepts(self, point: Point) -> Floats:
        """The value, the loss's `excess`, and the gradient and Hessian in the intercepts alone.

        Points that differ only in those share one product with X.
        """
        objective, xp, lead = self._objective, self._device.xp, self._objective.n_intercepts
        key, theta = (point.columns.tobytes(), point.theta[lead:].tobytes()), point.theta
        if self._product is None or self._product[0] != key:
            design = self.restricted(point.columns).design
            self._product = key, design.times(self._device.put(theta[lead:]))
        eta = objective.plus_intercepts(self._product[1].copy(), self._device.put(theta[:lead]))
        value, slopes, curvature = terms = objective.terms_at(eta, point.smoothing)
        self._terms, excess = (point.key(), terms), xp.zeros(1)
        if point.smoothing:
            rows = objective.loss.smoothed(point.smoothing).excess(objective.y, eta)
            excess = (rows * objective.weights).sum()[None]
        changes = slopes, *objective.along_intercepts(curvature)
        return xp.concatenate([value[None], excess, *map(objective.in_intercepts, changes)])

    def slope(self, point: Point) -> Floats:
        """The gradient in theta, on the host."""
        objective, device = self.restricted(point.columns), self._device
        return device.get(objective.gradient(objective.row_terms(device.put(point.theta))[1]))

    def gradients(self, points: list[Point]) -> Floats:
        """The gradient in every coefficient at each point, as rows, in one pass over X."""
        design, xp = self._objective.design, self._device.xp
        slopes = [self._slopes(point) for point in points]
        if len(points) == 1 or self._objective.y.ndim > 1:
            return xp.stack([design.transposed_times(part) for part in slopes])
        return design.transposed_times(xp.stack(slopes))

    def newton_terms(self, point: Point, n_hessians: int) -> Floats:
        """The value, gradient and Hessians of a `Request`, end to end."""
        if self._compiled and (features := self._compiled_places(point.columns)) is not None:
            return self._compiled.newton_terms(features, point.theta, point.smoothing, n_hessians)
        objective, xp = self.restricted(point.columns), self._device.xp
        value, slopes, _ = self._row_terms(point)
        parts = [value[None], objective.gradient_by_output(slopes).ravel()]
        if n_hessians:
            curvature, one = self._curvatures(point), objective.one_output()
            each = (
                curvature.by_output()
                if n_hessians > 1 or one is objective
                else [curvature.shared()]
            )
            parts += [one.hessian(own).ravel() for own in each]
        return xp.concatenate(parts)

    def expansion(self, point: Point, columns: Indices, starts: Indices) -> Floats:
        """On the features of `columns`, after any intercept, as rows: each output's gradient, the
        shared Hessian's row for the intercept, and a `Request`'s blocks, transposed.
        """
        objective, xp = self._view(columns), self._device.xp
        slopes, curvature = self._slopes(point), self._curvatures(point).shared()
        design, lead, sizes = objective.features, int(objective.has_intercept), np.diff(starts)
        q = 1 if slopes.ndim == 1 else len(slopes)
        sums = xp.zeros((q + 1 + int(sizes.max()), lead + design.shape[1]))
        moments = curvature.moments(design, slopes if q == 1 else slopes[0])
        sums[q, lead:], sums[q + 1, lead:], sums[0, lead:] = moments[0], moments[1], moments[2]
        if lead:
            sums[0, 0], sums[q, 0] = slopes.sum(), curvature.weights.sum()
            sums[q + 1, 0] = sums[q, 0]
        if q > 1:
            sums[:q] = objective.gradient_by_output(slopes)
        wide = np.flatnonzero(sizes > 1)
        for batch in np.split(wide, np.flatnonzero(np.diff(starts[wide] // _BATCH_COLUMNS)) + 1):
            if len(batch):
                first = int(starts[batch[0]])
                gram = curvature.gram(design.select(np.arange(first, starts[batch[-1] + 1])))
                for a, z in zip(starts[batch].tolist(), starts[batch + 1].tolist(), strict=True):
                    own = slice(a - first, z - first)
                    sums[q + 1 : q + 1 + z - a, lead + a : lead + z] = gram[own, own]
        return sums

    def lead_rows(self, point: Point, columns: Indices) -> Floats:
        """In theta on `columns`, as rows: the gradient, and the Hessian's rows for the loss's
        parameters and the intercept.
        """
        objective, (_, slopes, curvature) = self._view(columns), self._row_terms(point)
        changes = slopes, *objective.along_intercepts(curvature)
        return self._device.xp.stack(list(map(objective.gradient, changes)))

    def hessian_rows(self, point: Point, left: Indices | None, columns: Indices) -> Floats:
        """The shared Hessian between the features of `left`, or of `columns`, and of `columns`."""
        if left is not None and self._compiled and columns.tobytes() == self._working_key:
            own, wanted = self._compiled_places(point.columns), self._compiled_places(left)
            if own is not None and wanted is not None:
                return self._compiled.hessian_rows(own, point.theta, point.smoothing, wanted)
        curvature, features = self._curvatures(point).shared(), self._view(columns).features
        return curvature.gram(features, None if left is None else self._view(left).features)

    def by_row(self, point: Point, left: Indices, columns: Indices) -> Floats:
        """On ones and the features of `columns`, as rows: the diagonal of the Hessian, its row for
        the ones, and those for `left`. It is the shared one, without what couples the rows.
        """
        weights, xp = self._curvatures(point).shared().weights, self._device.xp
        features, others = self._view(columns).features, self._view(left).features
        sums = xp.empty((2 + others.shape[1], 1 + features.shape[1]))
        moments = features.moments(weights, weights)
        sums[:2, 0], sums[0, 1:], sums[1, 1:] = weights.sum(), moments[1], moments[0]
        if len(left):
            sums[2:, 0], sums[2:, 1:] = (
                others.transposed_times(weights),
                features.gram(weights, others),
            )
        return sums

    def gradient_on(self, point: Point, columns: Indices) -> Floats:
        """The gradient in the coefficients of `columns`."""
        return self._view(columns).design.transposed_times(self._slopes(point))

    def gram(self, point: Point, columns: Indices) -> Floats:
        """The Hessian in the coefficients of `columns`."""
        return self._curvatures(point).gram(self._view(columns).design)

    def _with(self, combinations: Sequence[Combination]) -> LocalObjective:
        given, put = self._given, self._device.put
        features = given.features
        for own, basis, _ in combinations:
            features = features.beside(given.features.select(own).times(put(basis)))
        return replace(
            given, design=features if given.y.ndim == 1 else replace(given.design, base=features)
        )

    @cached_property
    def _compiled(self) -> CompiledShare | None:
        """For the working set. BLAS is quicker for the long blocks that a quadratic asks for."""
        loss = self._working.loss
        if self._place is None or loss.quadratic or not loss.separable:
            return None
        Z = dense_columns(self._working)
        return CompiledShare(self._working, Z) if Z is not None and Z.size else None

    def _compiled_places(self, columns: Indices) -> Indices | None:
        """Where the features of these columns are in the working set, if all are."""
        source, places = self._source(columns)
        q = 1 if source.y.ndim == 1 else len(source.y)
        return places[::q] // q if source is self._working else None

    def _source(self, columns: Indices) -> tuple[LocalObjective, Indices]:
        if self._place is not None:
            places = self._place[columns]
            if places.min(initial=0) >= 0:
                return self._working, places
        return self._objective, columns

    def _view(self, columns: Indices) -> LocalObjective:
        """Like `restricted`, but it leaves the copies as they are."""
        key = columns.tobytes()
        if key == self._working_key:
            return self._working
        if self._support is not None and self._support[0] == key:
            return self._support[1]
        source, places = self._source(columns)
        return source.restrict(places, None)

    def _row_terms(self, point: Point) -> Terms:
        key = point.key()
        if self._terms is None or self._terms[0] != key:
            theta = self._device.put(point.theta)
            self._terms = key, self.restricted(point.columns).row_terms(theta, point.smoothing)
        return self._terms[1]

    def _slopes(self, point: Point) -> Floats:
        return self._objective.by_row(self._row_terms(point)[1])

    def _curvatures(self, point: Point) -> Curvature:
        objective = self._objective
        return objective.unit_curvature() if objective.loss.quadratic else self._row_terms(point)[2]
