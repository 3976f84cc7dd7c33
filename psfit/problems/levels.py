"""A text column as one code for each row. A product with its indicators is a count by code."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from psfit import kernels
from psfit.kernels.arrays import Floats, Indices
from psfit.kernels.host import HOST
from psfit.problems.design import Reads


@dataclass(frozen=True, eq=False)
class Codes:
    """An (n, width) matrix with a one in column ``codes[i]`` of row i, unless that is `width`."""

    codes: NDArray[np.int32]
    width: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.width

    def __matmul__(self, table: Floats) -> Floats:
        return np.concatenate([table, np.zeros((1, *table.shape[1:]))]).take(self.codes, axis=0)

    def indicators(self) -> Any:
        """As a SciPy matrix."""
        from scipy import sparse

        rows = np.flatnonzero(self.codes < self.width).astype(np.int32)
        return sparse.csc_array((np.ones(len(rows)), (rows, self.codes[rows])), self.shape)


@dataclass(eq=False)
class LevelsDesign:
    """See `psfit.problems.design.Design`. It is on the host."""

    X: Codes
    #: The columns of X in view; `centre` and `factor` follow their order.
    columns: Indices
    centre: Floats
    factor: Floats
    reads: Reads

    @classmethod
    def of(cls, X: Codes, weights: Floats) -> "LevelsDesign":
        """A view of X about its heaviest row, so that a constant column is exactly zero."""
        columns, n = np.arange(X.width), len(weights)
        origin = columns == (X.codes[np.argmax(weights)] if n else -1)
        return cls(X, columns, origin.astype(np.float64), np.ones(X.width), Reads(n))

    def __post_init__(self) -> None:
        self.entries, self.device = len(self.X.codes), HOST
        self.shape = self.entries, len(self.columns)

    def standardised(self, centre: Floats, factor: Floats) -> "LevelsDesign":
        return replace(self, centre=centre, factor=factor)

    def select(self, columns: Indices, keep_as: str | None = None) -> "LevelsDesign":
        parts = self.columns[columns], self.centre[columns], self.factor[columns]
        return LevelsDesign(self.X, *parts, self.reads)

    def of_rows(self, rows: Any) -> "LevelsDesign":
        """Some rows of Z."""
        return replace(self, X=Codes(self.X.codes[rows], self.X.width))

    def times(self, coef: Floats) -> Floats:
        self.reads.entries += self.entries
        scaled, table = (coef.T * self.factor).T, np.zeros((self.X.width + 1, *coef.shape[1:]))
        table[self.columns] = scaled
        return (table - self.centre @ scaled).T.take(self.X.codes, axis=-1).T

    def transposed_times(self, values: Floats) -> Floats:
        inside, outside = self._totals(np.atleast_2d(values))
        product = (inside * (1 - self.centre) - outside * self.centre) * self.factor
        return product if values.ndim == 2 else product[0]

    def moments(self, weights: Floats, values: Floats) -> Floats:
        (inside,), (outside,) = self._totals(weights[None])
        high, low = (1 - self.centre) * self.factor, -self.centre * self.factor
        first, second = inside * high + outside * low, inside * high**2 + outside * low**2
        return np.array([first, second, self.transposed_times(values)])

    def gram(self, weights: Floats, left: "LevelsDesign | None" = None) -> Floats:
        left = self if left is None else left
        (down, height), (across, width) = left._places(), self._places()
        pairs = down.take(left.X.codes) * width + across.take(self.X.codes)
        table = np.bincount(pairs, weights, height * width).reshape(height, width).astype(float)
        product = table[:-1, :-1] - np.outer(table[:-1].sum(axis=1), self.centre)
        product -= np.outer(left.centre, table[:, :-1].sum(axis=0) - table.sum() * self.centre)
        product *= left.factor[:, None]
        product *= self.factor
        return product

    def first_non_finite(self, column: int) -> None:
        return None

    def _totals(self, values: Floats) -> tuple[Floats, Floats]:
        """Each row of `values` summed over the rows of each level in view, and over the others."""
        self.reads.entries += self.entries
        sums = kernels.sums_by_code(self.X.codes, np.ascontiguousarray(values), self.X.width + 1)
        inside = sums[:, self.columns]
        return inside, sums.sum(axis=1, keepdims=True) - inside

    def _places(self) -> tuple[Indices, int]:
        """Each code's position in the view, or one after the last; and how many there are."""
        places = np.full(self.X.width + 1, len(self.columns))
        places[self.columns] = np.arange(len(self.columns))
        return places, len(self.columns) + 1
