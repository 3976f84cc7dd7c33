"""A dense design matrix of any memory layout, in float32 or float64."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from psfit import kernels
from psfit.kernels.arrays import Floats, Indices
from psfit.problems.design import Reads

# A block of this many entries stays in cache between being gathered and being multiplied.
_BLOCK_ENTRIES = 1 << 17
# With fewer rows than this in a block, adding up the products costs more than forming them.
_PRODUCT_ROWS = 1024
# Centring after a product loses as many digits as the centre, in standard deviations, has.
_MILD_CENTRE = 100.0


@dataclass(eq=False)
class DenseDesign:
    """See `psfit.problems.design.Design`."""

    X: NDArray[Any]
    #: The columns of X in view; `centre` and `factor` follow their order.
    columns: Indices
    centre: Floats
    factor: Floats
    #: Bytes that copies of columns may still take.
    spare: int
    reads: Reads
    #: Whether X is our own standardised copy, and so equal to Z.
    plain: bool = False

    @classmethod
    def of(cls, X: NDArray[Any], weights: Floats) -> "DenseDesign":
        """A view of X about its heaviest row, so that a constant column is exactly zero."""
        n, p = X.shape
        origin = X[np.argmax(weights)].astype(np.float64) if n else np.zeros(p)
        return cls(X, np.arange(p), origin, np.ones(p), max(X.nbytes // 5, 1 << 23), Reads())

    def __post_init__(self) -> None:
        self.shape = (len(self.X), len(self.columns))
        self.entries = self.X.size

    def standardised(self, centre: Floats, factor: Floats) -> "DenseDesign":
        return replace(self, centre=centre, factor=factor)

    def select(self, columns: Indices, *, reused: bool = False) -> "DenseDesign":
        n, m = len(self.X), len(columns)
        centre, factor = self.centre[columns], self.factor[columns]
        view = DenseDesign(self.X, self.columns[columns], centre, factor, self.spare, self.reads)
        if not reused or 8 * n * m > self.spare:
            return view
        copy = view._block(slice(0, n), by_columns=True)
        spare = self.spare - copy.nbytes
        return DenseDesign(copy, np.arange(m), np.zeros(m), np.ones(m), spare, Reads(), plain=True)

    def times(self, coef: Floats) -> Floats:
        if self.plain:
            return self.X @ coef
        out = np.empty(len(self.X))
        for rows in self._row_blocks():
            out[rows] = self._block(rows) @ coef
        return out

    def transposed_times(self, values: Floats) -> Floats:
        if self.plain:
            return values @ self.X
        if self._span is not None:
            return self._standardise(values @ self._raw(slice(None)), values.sum())
        return self.moments(values, values)[0]

    def moments(self, weights: Floats, values: Floats) -> Floats:
        if self._whole:
            self.reads.entries += self.X.size
            sums = kernels.dense_moments(self.X, self.centre, weights, values)
            sums[1] *= self.factor
            return sums * self.factor
        sums, origin = np.zeros((3, self.shape[1])), np.zeros(self.shape[1])
        for rows in self._row_blocks():
            sums += kernels.dense_moments(self._block(rows), origin, weights[rows], values[rows])
        return sums

    def gram(self, weights: Floats, left: "DenseDesign | None" = None) -> Floats:
        if left is None:
            roots = np.sqrt(weights)
            blocks = (self._block(rows, roots) for rows in self._row_blocks(self.shape[1]))
            return _total(block.T @ block for block in blocks)
        if self._span is None:
            widest = max(self, left, key=lambda design: design.shape[1])
            return _total(
                left._block(rows, weights).T @ self._block(rows)
                for rows in widest._row_blocks(left.shape[1])
            )
        totals = np.zeros((left.shape[1], 1))

        def products() -> Iterator[Floats]:
            for rows in left._row_blocks(left.shape[1]):
                block = left._block(rows, weights)
                if not self.plain:
                    totals[:, 0] += block.sum(axis=0)
                yield block.T @ self._raw(rows)

        return self._standardise(_total(products()), totals)

    def first_non_finite(self, column: int) -> tuple[int, float] | None:
        rows = np.flatnonzero(~np.isfinite(self.X[:, column]))
        return (int(rows[0]), float(self.X[rows[0], column])) if len(rows) else None

    @cached_property
    def _whole(self) -> bool:
        """Whether the view is all of X, in order."""
        p = self.X.shape[1]
        return self.plain or (self.shape[1] == p and bool((self.columns == np.arange(p)).all()))

    @cached_property
    def _span(self) -> slice | None:
        """A range of X's columns that BLAS can multiply in place of gathered blocks, if any."""
        if self.plain:
            return slice(0, self.shape[1])
        if not (self.shape[1] and self.X.dtype == np.float64 and self.X.flags.forc):
            return None
        span = slice(int(self.columns.min()), int(self.columns.max()) + 1)
        filled = self.shape[1] >= 0.75 * (span.stop - span.start)
        return span if filled and np.abs(self.centre * self.factor).max() <= _MILD_CENTRE else None

    def _raw(self, rows: slice) -> Floats:
        block = self.X[rows, self._span]
        self.reads.entries += block.size
        return block

    def _standardise(self, product: Floats, totals: Floats | float) -> Floats:
        """Turn ``L'X[:, span]`` into ``L'Z``, given the column totals of L."""
        if self.plain:
            return product
        if not self._whole:
            product = product.take(self.columns - self.columns.min(), axis=-1)
        product -= totals * self.centre
        product *= self.factor
        return product

    def _row_blocks(self, product_rows: int = 0) -> list[slice]:
        """Blocks that fit the cache; taller ones for a product with `product_rows` rows."""
        n, width = self.shape[0], max(1, self.shape[1])
        step = max(1, _BLOCK_ENTRIES // width)
        if product_rows:
            affordable = max(product_rows, self.spare // (32 * width))
            step = max(step, min(max(_PRODUCT_ROWS, 2 * product_rows), affordable))
        return [slice(start, min(n, start + step)) for start in range(0, max(n, 1), step)]

    def _block(
        self, rows: slice, scale: Floats | None = None, *, by_columns: bool = False
    ) -> Floats:
        """``scale[rows, None] * Z[rows]``, laid out `by_columns` or else like X."""
        scale = np.ones(rows.stop - rows.start) if scale is None else scale[rows]
        self.reads.entries += len(scale) * self.shape[1]
        by_columns = by_columns or abs(self.X.strides[0]) < abs(self.X.strides[1])
        block = np.empty((len(scale), self.shape[1]), order="F" if by_columns else "C")
        kernels.gather(self.X, rows.start, self.columns, self.centre, self.factor, scale, block)
        return block


def _total(parts: Iterator[Floats]) -> Floats:
    total = next(parts)
    for part in parts:
        total += part
    return total
