"""A sparse design matrix, centred by algebra so that it stays sparse."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from psfit import kernels
from psfit.kernels.arrays import Floats, Indices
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
        """A copy of a SciPy matrix in which columns without a zero are shifted near zero.

        Only such columns can lie far from zero compared with their spread, and shifting them
        costs no sparsity.
        """
        X = matrix.tocsc(copy=True).astype(np.float64, copy=False)
        X.sum_duplicates()
        p = X.shape[1]
        counts = stored = np.diff(X.indptr)
        if not weights.all():
            stored = np.diff(np.append(0, np.cumsum((weights > 0)[X.indices]))[X.indptr])
        full = np.flatnonzero((stored == np.count_nonzero(weights)) & (stored > 0))
        removed = np.zeros(p)
        if len(full):
            origin = X[[int(np.argmax(weights))]].toarray()[0, full]
            removed[full] = np.where(np.isfinite(origin), origin, 0.0)
            X.data -= np.repeat(removed, counts)
        return cls(X, removed, removed, np.ones(p), Reads())

    def __post_init__(self) -> None:
        self.shape: tuple[int, int] = self.X.shape
        self.entries = len(self.X.data)
        self._shift = self.centre - self.removed

    @cached_property
    def _by_rows(self) -> Any:
        return self.X.tocsr()

    def standardised(self, centre: Floats, factor: Floats) -> "SparseDesign":
        return replace(self, centre=centre, factor=factor)

    def select(self, columns: Indices, keep_as: str | None = None) -> "SparseDesign":
        X = self.X[:, columns]
        self.reads.entries += len(X.data)
        parts = self.removed[columns], self.centre[columns], self.factor[columns]
        return SparseDesign(X, *parts, Reads())

    def times(self, coef: Floats) -> Floats:
        if coef.ndim == 2:
            return np.column_stack([self.times(vector) for vector in coef.T])
        self.reads.entries += self.entries
        scaled = coef * self.factor
        return kernels.sparse_times(self.X, scaled) - self._shift @ scaled

    def transposed_times(self, values: Floats) -> Floats:
        if values.ndim == 2:
            return np.stack(
                [self.transposed_times(vector) for vector in np.ascontiguousarray(values)]
            )
        self.reads.entries += self.entries
        product = kernels.sparse_transposed_times(self.X, values)
        return (product - values.sum() * self._shift) * self.factor

    def moments(self, weights: Floats, values: Floats) -> Floats:
        self.reads.entries += self.entries
        first, second, product = sums = kernels.sparse_moments(self.X, weights, values)
        total = weights.sum()
        with np.errstate(invalid="ignore", over="ignore"):
            second += self._shift * (total * self._shift - 2 * first)
            second *= self.factor
            first -= total * self._shift
            product -= values.sum() * self._shift
            return sums * self.factor

    def gram(self, weights: Floats, left: "SparseDesign | None" = None) -> Floats:
        left = self if left is None else left
        product = kernels.sparse_gram(left.X, weights, self._by_rows)
        product *= left.factor[:, None]
        product *= self.factor
        # With X_L and X_R uncentred: Z_L'W Z_R = X_L'W X_R - (X_L'w) shift_R' - shift_L (w'Z_R).
        uncentred = kernels.sparse_transposed_times(left.X, weights) * left.factor
        corrections = np.column_stack([uncentred, left._shift * left.factor])
        product -= corrections @ [self._shift * self.factor, self.transposed_times(weights)]
        return product

    def first_non_finite(self, column: int) -> tuple[int, float] | None:
        entries = slice(self.X.indptr[column], self.X.indptr[column + 1])
        data, rows = self.X.data[entries], self.X.indices[entries]
        bad = np.flatnonzero(~np.isfinite(data))
        return (int(rows[bad[0]]), float(data[bad[0]])) if len(bad) else None
