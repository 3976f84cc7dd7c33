"""A dense design matrix of any memory layout, of floats or small integers, on either device."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from psfit.kernels import threads
from psfit.kernels.arrays import FEW_PRODUCTS, Floats, Indices, lies_by_columns
from psfit.kernels.device import device_of, to_host
from psfit.kernels.lazy import cached_property
from psfit.problems.design import Reads
from psfit.problems.scratch import Scratch

# A block of this many entries stays in cache between being gathered and being multiplied.
_BLOCK_ENTRIES = 1 << 17
# On a GPU a block must instead be large enough to hide the launches.
_GPU_BLOCK_ENTRIES = 1 << 25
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
    scratch: Scratch
    reads: Reads
    #: Whether X is our own standardised copy, and so equal to Z.
    plain: bool = False

    @classmethod
    def of(cls, X: NDArray[Any], weights: Floats) -> "DenseDesign":
        """A view of X about its heaviest row, so that a constant column is exactly zero."""
        (n, p), device = X.shape, device_of(X)
        origin = device.get(X[int(np.argmax(weights))]).astype(np.float64) if n else np.zeros(p)
        scratch = Scratch(device, device.spare_bytes(X))
        return cls(X, np.arange(p), origin, np.ones(p), scratch, Reads(X.size))

    @staticmethod
    def of_copy(Z: Floats, scratch: Scratch) -> "DenseDesign":
        """Columns that have been standardised into `scratch`."""
        m = Z.shape[1]
        return DenseDesign(Z, np.arange(m), np.zeros(m), np.ones(m), scratch, Reads(), plain=True)

    def __post_init__(self) -> None:
        self.shape = (len(self.X), len(self.columns))
        self.entries = self.X.size
        self.device = device_of(self.X)
        # Then the cost is in the calls, and one product of whole arrays is the least there can be.
        self._is_small_copy = self.plain and self.entries <= _BLOCK_ENTRIES

    def standardised(self, centre: Floats, factor: Floats) -> "DenseDesign":
        return replace(self, centre=centre, factor=factor)

    def select(self, columns: Indices, keep_as: str | None = None) -> "DenseDesign":
        n, m = len(self.X), len(columns)
        if self._is_small_copy and not self.device.is_gpu:
            return self.of_copy(self.X.T.take(columns, axis=0).T, self.scratch)
        centre, factor = self.centre[columns], self.factor[columns]
        view = DenseDesign(self.X, self.columns[columns], centre, factor, self.scratch, self.reads)
        copy = self.scratch.take(keep_as, n, m) if keep_as else None
        if keep_as is None or copy is None:
            return view
        held = self.scratch.exchange(keep_as, self, columns)
        if self.device.is_gpu or lies_by_columns(self.X) or not self._extend(copy, columns, held):
            view._count()
            self.device.kernels.gather(self.X, 0, *view._view, self.device.xp.ones(n), copy)
        return self.of_copy(copy, self.scratch)

    def _extend(self, copy: Floats, columns: Indices, held: Indices) -> bool:
        """Fill a copy that begins with the columns `held`, if those are worth keeping.

        Picking columns out of rows is slow, and a working set mostly grows by a few.
        """
        if 2 * len(held) < len(columns) or copy.size <= _BLOCK_ENTRIES:
            return False
        kept = np.isin(columns, held)
        if not np.array_equal(columns[kept], held):
            return False
        for old, place in reversed(list(enumerate(np.flatnonzero(kept).tolist()))):
            if old < place:
                copy[:, place] = copy[:, old]
        if not kept.all():
            self.select(columns[~kept]).copy_into(copy, np.flatnonzero(~kept))
        return True

    def copy_into(self, copy: Floats, places: Indices) -> None:
        """``copy[:, places] = Z``, for positions on the device."""

        def fill(rows: slice) -> Floats:
            copy.T[places, rows] = self._block(rows, order="F").T
            return self.device.xp.zeros(0)

        self._count()
        self._sum_over_rows(fill, self.shape[1])

    def of_rows(self, rows: Any) -> "DenseDesign":
        """Some rows of Z: a slice, or positions on the device."""
        return replace(self, X=self.X[rows])

    def array(self) -> Floats:
        """Z itself, for a design that is small or `plain`. It must not be changed."""
        if self.plain:
            return self.X
        return self._block(slice(0, self.shape[0]))

    def times(self, coef: Floats) -> Floats:
        self._count()
        if self._is_small_copy:
            return self.X @ coef
        xp, (_, centre, factor) = self.device.xp, self._view
        scaled, in_place = (coef.T * factor).T, self._span is not None and self._whole
        if self._whole and not in_place and coef.ndim == 1:
            return self.device.kernels.dense_times(self.X, centre, scaled)
        few = coef.size <= FEW_PRODUCTS * len(coef) and not self.device.is_gpu
        if few and not in_place and len(coef) and lies_by_columns(self.X):
            table = scaled.reshape(len(coef), -1)
            out = self.device.kernels.picked_times(self.X, self.columns, centre, table)
            return out if coef.ndim == 2 else out[:, 0]
        out = xp.empty((len(self.X), *coef.shape[1:]))

        def fill(rows: slice) -> Floats:
            out[rows] = (
                self.X[rows] @ scaled - centre @ scaled if in_place else self._block(rows) @ coef
            )
            return np.zeros(0)

        self._sum_over_rows(fill, gathered=0 if in_place else self.shape[1])
        return out

    def transposed_times(self, values: Floats) -> Floats:
        if self._is_small_copy:
            return values @ self.X
        span = self._span
        if span is None and values.ndim == 1:
            return self.moments(values, values)[0]
        self._count()
        few = values.ndim == 2 and 0 < len(values) <= FEW_PRODUCTS
        # BLAS would first copy X into its own layout, and cuBLAS is slow with so few rows.
        if few and self._whole and (self.entries > _BLOCK_ENTRIES or self.device.is_gpu):
            _, centre, factor = self._view
            return self.device.kernels.dense_products(self.X, centre, values) * factor
        if span is None:
            return self._sum_over_rows(
                lambda rows: values[:, rows] @ self._block(rows), self.shape[1], len(values)
            )
        product = self._sum_over_rows(lambda rows: values[..., rows] @ self.X[rows, span], 0)
        return self._standardise(product, values.sum(axis=-1, keepdims=True))

    def moments(self, weights: Floats, values: Floats) -> Floats:
        self._count()
        kernels, (_, centre, factor) = self.device.kernels, self._view
        if self._whole:
            sums = kernels.dense_moments(self.X, centre, weights, values)
            sums[1] *= factor
            return sums * factor
        origin = self.device.xp.zeros(self.shape[1])
        return self._sum_over_rows(
            lambda rows: kernels.dense_moments(
                self._block(rows), origin, weights[rows], values[rows]
            ),
            self.shape[1],
        )

    def gram(self, weights: Floats, left: Any = None) -> Floats:
        if left is not None and not isinstance(left, DenseDesign):  # we are a copy of some of its X
            return left.gram(weights, self).T
        if self._is_small_copy and (left is None or left._is_small_copy):
            return ((self if left is None else left).X.T * weights) @ self.X
        self._count()
        if left is None and self._needs_no_copy(weights):
            width = self.shape[1]
            return weights[0] * self._sum_over_rows(lambda rows: _square(self.X[rows]), 0, width)
        if left is None:
            roots = self.device.xp.sqrt(weights)
            return self._sum_over_rows(
                lambda rows: _square(self._block(rows, roots)), self.shape[1], self.shape[1]
            )

        left._count()
        height, totals = left.shape[1], []

        def cross(rows: slice) -> Floats:
            block = left._block(rows, weights)
            # CuPy would make a slow copy of some rows of an X that lies by columns.
            if self._span is None or (self.device.is_gpu and lies_by_columns(self.X)):
                return block.T @ self._block(rows)
            if not self.plain:
                totals.append((rows.start, block.sum(axis=0)))
            return block.T @ self.X[rows, self._span]

        product = self._sum_over_rows(cross, height + (0 if self._span else self.shape[1]), height)
        if not totals:
            return product
        in_row_order = (total for _, total in sorted(totals, key=lambda item: item[0]))
        return self._standardise(product, _total(in_row_order)[:, None])

    def first_non_finite(self, column: int) -> tuple[int, float] | None:
        entries = to_host(self.X[:, column])
        rows = np.flatnonzero(~np.isfinite(entries))
        return (int(rows[0]), float(entries[rows[0]])) if len(rows) else None

    @cached_property
    def _view(self) -> tuple[Indices, Floats, Floats]:
        """`columns`, `centre` and `factor` on the device."""
        put = self.device.put
        return put(self.columns), put(self.centre), put(self.factor)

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
        if not (self.shape[1] and self.X.flags.forc and self.X.dtype == np.float64):
            return None
        if self.device.is_gpu and not self._whole:  # CuPy would copy the range
            return None
        span = slice(int(self.columns.min()), int(self.columns.max()) + 1)
        filled = self.shape[1] >= 0.75 * (span.stop - span.start)
        return span if filled and np.abs(self.centre * self.factor).max() <= _MILD_CENTRE else None

    def _needs_no_copy(self, weights: Floats) -> bool:
        """Whether BLAS can form the Gram matrix from X as it is."""
        return self.plain and not self.device.is_gpu and bool((weights == weights[0]).all())

    def _count(self) -> None:
        self.reads.entries += self.shape[0] * self.shape[1]

    def _standardise(self, product: Floats, totals: Floats | float) -> Floats:
        """Turn ``L'X[:, span]`` into ``L'Z``, given the column totals of L."""
        if self.plain:
            return product
        if not self._whole:
            product = product.take(self.columns - self.columns.min(), axis=-1)
        _, centre, factor = self._view
        product -= totals * centre
        product *= factor
        return product

    def _sum_over_rows(
        self, task: Callable[[slice], Floats], gathered: int, height: int = 0
    ) -> Floats:
        """The sum of `task` over blocks of rows, on several threads.

        The task gathers `gathered` columns, and forms a product with `height` rows, if any.
        """
        n, width = self.shape
        if self.device.is_gpu:
            room = min(_GPU_BLOCK_ENTRIES, self.scratch.limit // 32)
            return _sum_of_blocks(task, 0, n, room // max(gathered, width) if gathered else n)
        entries = n * width * (1 + height // 16)
        if height:  # each thread holds two products, and together they must fit in spare memory
            entries = min(
                entries,
                threads.ENTRIES_PER_THREAD
                * max(2, self.scratch.limit // (64 * height * width + 1)),
            )
        step = _BLOCK_ENTRIES // gathered if gathered else n
        if height and gathered:
            affordable = self.scratch.limit // (
                64 * gathered * threads.parts(n, entries, products=True)
            )
            step = max(step, min(max(_PRODUCT_ROWS, 2 * height), max(height, affordable)))
        if step >= n and entries < threads.ENTRIES_PER_THREAD:
            return task(slice(0, n))
        over = partial(_sum_of_blocks, task, step=step)
        return _total(iter(threads.split(over, n, entries, products=True)))

    def _block(self, rows: slice, scale: Floats | None = None, order: str = "") -> Floats:
        """``scale[rows, None] * Z[rows]``, by default laid out like X."""
        xp, order = self.device.xp, order or ("F" if lies_by_columns(self.X) else "C")
        scale = xp.ones(rows.stop - rows.start) if scale is None else scale[rows]
        block = xp.empty((len(scale), self.shape[1]), order=order)
        self.device.kernels.gather(self.X, rows.start, *self._view, scale, block)
        return block


def _square(block: Floats) -> Floats:
    return block.T @ block


def _sum_of_blocks(task: Callable[[slice], Floats], first: int, last: int, step: int) -> Floats:
    starts = range(first, max(last, first + 1), max(step, 1))
    return _total(task(slice(start, min(start + starts.step, last))) for start in starts)


def _total(parts: Iterator[Floats]) -> Floats:
    total = next(parts)
    for part in parts:
        total += part
    return total
