"""Products of two columns, as further columns of a design that are computed when asked for.

After the p columns of X come the pairs (0, 1), (0, 2), ..., (p - 2, p - 1). A fit multiplies
centred columns, so that moving a column's origin changes nothing, and reports for the raw ones.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from psfit.comm.base import Communicator
from psfit.kernels import threads
from psfit.kernels.arrays import Floats, Indices
from psfit.kernels.lazy import cached_property
from psfit.problems.dense import DenseDesign
from psfit.problems.scratch import Scratch

# Entries that are written out at a time, unless that would be fewer rows than BLAS needs.
_TILE_ENTRIES, _LEAST_ROWS = 1 << 20, 64
# Bytes for the working set's products, if X itself would allow fewer.
_COPIED_BYTES = 1 << 27
# A product's variance is a difference, and below this share of its mean square it is rounding.
_CONSTANT = 1e-8


def n_pairs(p: int) -> int:
    return p * (p - 1) // 2


def pair_columns(p: int, left: Any, right: Any) -> Indices:
    """The columns of the pairs with ``left < right``."""
    return p + left * (2 * p - left - 1) // 2 + right - left - 1


def parents_of(p: int, columns: Indices) -> tuple[Indices, Indices]:
    """The inverse of `pair_columns`."""
    firsts = pair_columns(p, np.arange(p), np.arange(p) + 1)
    left = firsts.searchsorted(columns, side="right") - 1
    return left, columns - firsts[left] + left + 1


def recentred(columns: Indices, coef: Floats, shift: Floats) -> tuple[Floats, Floats]:
    """Multiply out each pair's ``b (x + s)(z + t)``, for the `shift` s of x and t of z.

    `coef` has a row for each of the ascending `columns`, which hold every pair's parents. Gives
    those rows with the parents' ``b t`` and ``b s`` added, and the sum of the ``b s t``.
    """
    pairs, moved = columns >= len(shift), coef.copy()
    left, right = parents_of(len(shift), columns[pairs])
    for own, other in ((left, right), (right, left)):
        np.add.at(moved, columns.searchsorted(own), shift[other, None] * coef[pairs])
    return moved, (shift[left] * shift[right]) @ coef[pairs]


def with_parents(p: int, columns: Indices) -> Indices:
    """These columns and the parents of the pairs among them, ascending."""
    return np.union1d(columns, np.concatenate(parents_of(p, columns[columns >= p])))


@dataclass(eq=False)
class PairsDesign:
    """See `psfit.problems.design.Design`. It is on the host, and its `base` is in memory.

    A pair's `centre` and `factor` are those of the product of two columns of `base`.
    """

    #: The standardised columns of X.
    base: Any
    #: The columns in view; None for all of them.
    columns: Indices | None
    centre: Floats
    factor: Floats
    scratch: Scratch

    @classmethod
    def of(
        cls, base: Any, weights: Floats, slopes: Floats, comm: Communicator, *, centred: bool
    ) -> tuple["PairsDesign", Floats]:
        """The standardised design, and its product with `slopes`, over all ranks. Collective."""
        p = base.shape[1]
        size, own = p + n_pairs(p), getattr(base, "scratch", None)
        scratch = Scratch(base.device, max(own.limit if own else 0, _COPIED_BYTES))
        plain = cls(base, None, np.zeros(size), np.ones(size), scratch)
        sums = comm.sum_of(lambda: plain.moments(weights, slopes).ravel(), 3 * size)
        mean, square, gradient = sums.reshape(3, size)
        centre = mean * centred
        variance = square - centre**2
        usable = variance > _CONSTANT * square
        factor = np.where(usable, variance, np.inf) ** -0.5
        centre[:p], factor[:p] = 0.0, 1.0
        if comm.size > 1:
            centre, factor = comm.broadcast((centre, factor))
        total = comm.sum(np.array([slopes.sum()]))[0]
        return plain.standardised(centre, factor), (gradient - total * centre) * factor

    def __post_init__(self) -> None:
        self.shape = self.base.shape[0], len(self.factor)
        self.entries = self.shape[0] * self.shape[1]
        self.device, self.reads = self.base.device, self.base.reads

    def in_units(self, centre: Floats, factor: Floats) -> tuple[Floats, Floats]:
        """Those of `base`, and after them each pair's for the product of its centred columns."""
        p = len(factor)
        scale = np.outer(factor, factor)[~np.tri(p, dtype=bool)]
        means = np.divide(self.centre[p:], scale, out=np.zeros_like(scale), where=scale > 0)
        return np.append(centre, means), np.append(factor, self.factor[p:] * scale)

    def standardised(self, centre: Floats, factor: Floats) -> "PairsDesign":
        return replace(self, centre=centre, factor=factor)

    def select(self, columns: Indices, keep_as: str | None = None) -> Any:
        own = columns if self.columns is None else self.columns[columns]
        view = replace(self, columns=own, centre=self.centre[columns], factor=self.factor[columns])
        copy = self.scratch.take(keep_as, *view.shape) if keep_as else None
        if copy is None:
            return view
        view._fill(copy, lambda Z: Z)
        return DenseDesign.of_copy(copy, self.scratch)

    def of_rows(self, rows: Any) -> "PairsDesign":
        """Some rows of Z: a slice, or positions."""
        return replace(self, base=self.base.of_rows(rows))

    def array(self) -> Floats:
        """Z itself, for a design that is small."""
        return self._tile(slice(0, self.shape[0]))

    def times(self, coef: Floats) -> Floats:
        used = np.flatnonzero(coef if coef.ndim == 1 else coef.any(axis=1))
        out, own = np.empty((self.shape[0], *coef.shape[1:])), coef[used]
        self.select(used)._fill(out, lambda Z: Z @ own)
        return out

    def transposed_times(self, values: Floats) -> Floats:
        return self._standardised(self._products(values), values)

    def moments(self, weights: Floats, values: Floats) -> Floats:
        first, product = self._products(np.stack([weights, values]))
        second = self._products(weights, squared=True)
        second += self.centre * (weights.sum() * self.centre - 2 * first)
        first, product = self._standardised(first, weights), self._standardised(product, values)
        return np.stack([first, second * self.factor**2, product])

    def gram(self, weights: Floats, left: Any = None) -> Floats:
        def part(rows: slice) -> Floats:
            Z = self._tile(rows)
            return ((Z if left is None else left.of_rows(rows).array()).T * weights[rows]) @ Z

        return self._sum_over_rows(part, max(self.shape[1], 0 if left is None else left.shape[1]))

    def first_non_finite(self, column: int) -> tuple[int, float] | None:
        return self.base.first_non_finite(column) if column < self.base.shape[1] else None

    @cached_property
    def _factors(self) -> tuple[Any, Indices, Indices]:
        """The columns of `base` that are needed, and each column's two among them. -1 is ones."""
        p = self.base.shape[1]
        columns = np.arange(self.shape[1]) if self.columns is None else self.columns
        left, right, pairs = columns.copy(), np.full(len(columns), -1), columns >= p
        left[pairs], right[pairs] = parents_of(p, columns[pairs])
        needed = np.union1d(left, right[pairs])
        right[pairs] = needed.searchsorted(right[pairs])
        return self.base.select(needed), needed.searchsorted(left), right

    def _raw_tile(self, rows: slice) -> Floats:
        """Some rows of the products, as columns, before their own standardising."""
        parents, left, right = self._factors
        table = np.ones((parents.shape[1] + 1, rows.stop - rows.start))
        if parents.shape[1] and rows.stop > rows.start:
            table[:-1] = parents.of_rows(rows).array().T
        products = table[left]
        products *= table[right]
        return products

    def _tile(self, rows: slice) -> Floats:
        Z = self._raw_tile(rows).T
        Z -= self.centre
        Z *= self.factor
        return Z

    def _fill(self, out: Floats, function: Callable[[Floats], Floats]) -> None:
        def part(rows: slice) -> Floats:
            out[rows] = function(self._tile(rows))
            return np.zeros(0)

        self._sum_over_rows(part, self.shape[1])

    def _standardised(self, products: Floats, values: Floats) -> Floats:
        return (products - values.sum(axis=-1, keepdims=True) * self.centre) * self.factor

    def _products(self, values: Floats, *, squared: bool = False) -> Floats:
        """`values` times the products, or times their squares. All pairs take one Gram matrix."""
        p = self.base.shape[1]
        if self.columns is not None or not self.shape[0]:
            return self._sum_over_rows(
                lambda rows: values[..., rows] @ self._raw_tile(rows).T ** (1 + squared),
                self.shape[1],
            )
        upper = ~np.tri(p, dtype=bool)

        def part(rows: slice) -> Floats:
            Z = self.base.of_rows(rows).array()
            Z = Z * Z if squared else Z
            each = np.atleast_2d(values)[:, rows]
            return np.array([np.append(own @ Z, _signed_gram(Z, own)[upper]) for own in each])

        return self._sum_over_rows(part, p).reshape(*values.shape[:-1], -1)

    def _sum_over_rows(self, part: Callable[[slice], Floats], width: int) -> Floats:
        """Over tiles of about this many columns, on several threads."""
        step = max(_TILE_ENTRIES // max(width, 1), _LEAST_ROWS)

        def over(first: int, last: int) -> Floats:
            total = part(slice(first, min(first + step, last)))
            for start in range(first + step, last, step):
                total += part(slice(start, min(start + step, last)))
            return total

        first, *others = threads.split(over, self.shape[0], self.entries // 8, products=True)
        return sum(others, first)


def _signed_gram(Z: Floats, values: Floats) -> Floats:
    """``Z' diag(values) Z``. Taking each sign's rows apart lets BLAS form only one triangle."""
    gram = np.zeros((Z.shape[1], Z.shape[1]))
    for sign, accumulate in ((1, np.add), (-1, np.subtract)):
        if len(rows := np.flatnonzero(sign * values > 0)):
            scaled = Z[rows]
            scaled *= np.sqrt(sign * values[rows, None])
            accumulate(gram, scaled.T @ scaled, out=gram)
    return gram
