"""One rank's rows of the design matrix, seen as ``Z = (X - centre) * factor``.

Everything that reads X goes through this interface, and is made of kernels and matrix products
on blocks of rows. Z itself is never formed.
"""

from dataclasses import dataclass
from typing import Protocol, Self

from psfit.kernels.arrays import Floats, Indices


@dataclass
class Reads:
    """Entries of the caller's X read so far, by a design and its selections."""

    entries: int = 0


class Design(Protocol):
    """An (n, p) matrix Z."""

    shape: tuple[int, int]
    #: How many entries X stores.
    entries: int
    #: Z is ``(X - centre) * factor``. At first `centre` is a point near the data, which keeps the
    #: first sums of squares accurate.
    centre: Floats
    reads: Reads

    def standardised(self, centre: Floats, factor: Floats) -> Self:
        """The same X under another centre and factor."""

    def select(self, columns: Indices, *, reused: bool = False) -> Self:
        """Some columns of Z. If they will be `reused`, they are copied where memory allows."""

    def times(self, coef: Floats) -> Floats:
        """``Z @ coef``, shape (n,)."""

    def transposed_times(self, values: Floats) -> Floats:
        """``Z' @ values``, shape (p,)."""

    def moments(self, weights: Floats, values: Floats) -> Floats:
        """``weights'Z``, ``weights'Z^2`` and ``values'Z`` in one pass, shape (3, p)."""

    def gram(self, weights: Floats, left: Self | None = None) -> Floats:
        """``left' diag(weights) Z``, where `left` defaults to Z."""

    def first_non_finite(self, column: int) -> tuple[int, float] | None:
        """The row and value of the first NaN or infinity in a column of X."""
