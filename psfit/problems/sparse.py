"""A sparse design matrix, centred by algebra so that it stays sparse."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from psfit.kernels.arrays import Floats, Indices
from psfit.kernels.device import device_of
from psfit.kernels.lazy import cached_property
from psfit.problems.design import Reads


@dataclass(eq=False)
class SparseDesign:
    """See `psfit.problems.design.Design`."""

    #: Our own float64 CSC copy, with `removed` subtracted from each column's entries.
    X: Any
    removed: Floats
    centre: Floats
    factor: Floats
    reads: Reads

    @classmethod
    def of(cls, matrix: Any, weights: Floats) -> "SparseDesign":
        """A copy of a SciPy or CuPy matrix in which columns without a zero are shifted near zero.

        Only such columns can lie far from zero compared with their spread, and shifting them
        costs no sparsity.
        """
        X = matrix.tocsc(copy=True).astype(np.float64, copy=False)
        X.sum_duplicates()
        device, p = device_of(X.data), X.shape[1]
        xp, starts = device.xp, device.get(X.indptr)
        stored = np.diff(starts)
        if not weights.all():
            before = xp.zeros(len(X.data) + 1, np.intp)
            before[1:] = xp.cumsum(device.put(weights > 0)[X.indices])
            stored = np.diff(device.get(before[X.indptr]))
        full = np.flatnonzero((stored == np.count_nonzero(weights)) & (stored > 0))
        removed = np.zeros(p)
        if len(full):
            heaviest = xp.zeros(len(weights))
            heaviest[int(np.argmax(weights))] = 1.0
            origin = device.get(device.kernels.sparse_transposed_times(X, heaviest))[full]
            removed[full] = np.where(np.isfinite(origin), origin, 0.0)
            for column in full.tolist():
                X.data[int(starts[column]) : int(starts[column + 1])] -= removed[column]
        return cls(X, removed, removed, np.ones(p), Reads(len(X.data)))

    def __post_init__(self) -> None:
        self.shape: tuple[int, int] = self.X.shape
        self.entries = len(self.X.data)
        self.device = device_of(self.X.data)
        self._kernels = self.device.kernels
        self._shift: Floats = self.device.put(self.centre - self.removed)
        self._factor: Floats = self.device.put(self.factor)

    @cached_property
    def _by_rows(self) -> Any:
        return self.X.tocsr()

    def standardised(self, centre: Floats, factor: Floats) -> "SparseDesign":
        return replace(self, centre=centre, factor=factor)

    def select(self, columns: Indices, keep_as: str | None = None) -> "SparseDesign":
        X = self.X[:, self.device.put(columns)]
        self.reads.entries += len(X.data)
        parts = self.removed[columns], self.centre[columns], self.factor[columns]
        return SparseDesign(X, *parts, Reads())

    def of_rows(self, rows: Any) -> "SparseDesign":
        """The rows of Z at these positions, which are on the device."""
        return replace(self, X=self._by_rows[rows].tocsc())

    def array(self) -> Floats:
        """Z itself, for a design that is small and on the host."""
        Z = self.X.toarray(order="F")
        Z -= self._shift
        Z *= self._factor
        return Z

    def times(self, coef: Floats) -> Floats:
        if coef.ndim == 2:
            return self.device.xp.stack([self.times(vector) for vector in coef.T], axis=1)
        self.reads.entries += self.entries
        scaled = coef * self._factor
        # cuSPARSE is fast, and repeats its rounding, only along the compressed axis.
        X = self._by_rows if self.device.is_gpu else self.X
        return self._kernels.sparse_times(X, scaled) - self._shift @ scaled

    def transposed_times(self, values: Floats) -> Floats:
        if values.ndim == 2 and self.device.is_gpu:
            xp = self.device.xp
            return xp.stack([self.transposed_times(row) for row in xp.ascontiguousarray(values)])
        self.reads.entries += self.entries
        if values.ndim == 2:  # side by side, the vectors share each scattered read
            product = (self.X.T @ np.ascontiguousarray(values.T)).T
        else:
            product = self._kernels.sparse_transposed_times(self.X, values)
        corrected = -values.sum(axis=-1, keepdims=True) * self._shift
        corrected += product
        corrected *= self._factor
        return corrected

    def moments(self, weights: Floats, values: Floats) -> Floats:
        self.reads.entries += self.entries
        first, second, product = sums = self._kernels.sparse_moments(self.X, weights, values)
        total = weights.sum()
        with np.errstate(invalid="ignore", over="ignore"):
            second += self._shift * (total * self._shift - 2 * first)
            second *= self._factor
            first -= total * self._shift
            product -= values.sum() * self._shift
            return sums * self._factor

    def gram(self, weights: Floats, left: "SparseDesign | None" = None) -> Floats:
        left, stack = self if left is None else left, self.device.xp.stack
        right = self.X if self.device.is_gpu else self._by_rows
        product = self._kernels.sparse_gram(left.X, weights, right)
        product *= left._factor[:, None]
        product *= self._factor
        # With X_L and X_R uncentred: Z_L'W Z_R = X_L'W X_R - (X_L'w) shift_R' - shift_L (w'Z_R).
        uncentred = self._kernels.sparse_transposed_times(left.X, weights) * left._factor
        corrections = stack([uncentred, left._shift * left._factor], axis=1)
        product -= corrections @ stack([self._shift * self._factor, self.transposed_times(weights)])
        return product

    def first_non_finite(self, column: int) -> tuple[int, float] | None:
        get = self.device.get
        entries = slice(*get(self.X.indptr[column : column + 2]).tolist())
        data, rows = get(self.X.data[entries]), get(self.X.indices[entries])
        bad = np.flatnonzero(~np.isfinite(data))
        return (int(rows[bad[0]]), float(data[bad[0]])) if len(bad) else None
