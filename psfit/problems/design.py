"""One rank's rows of the design matrix, seen as ``Z = (X - centre) * factor``.

Everything that reads X goes through this interface, and is made of kernels and matrix products
on blocks of rows. Z itself is never formed. Products take and return arrays on the design's device,
and do not wait for it; `centre`, `factor` and column numbers are on the host.
"""

from dataclasses import dataclass
from typing import Protocol, Self

from psfit.kernels.arrays import Floats, Indices
from psfit.kernels.host import Device


@dataclass
class Reads:
    """Entries of the caller's X that this rank holds, and that its designs have read so far."""

    held: int = 0
    entries: int = 0


class Design(Protocol):
    """An (n, p) matrix Z."""

    shape: tuple[int, int]
    #: How many entries X stores.
    entries: int
    reads: Reads
    device: Device

    @property
    def centre(self) -> Floats:
        """At first a point near the data, which keeps the first sums of squares accurate."""

    def standardised(self, centre: Floats, factor: Floats) -> Self:
        """The same X under another centre and factor."""

    def select(self, columns: Indices, keep_as: str | None = None) -> Self:
        """Some columns of Z.

        A name in `keep_as` says that they will be read often. They are then copied where memory
        allows, and the last selection of that name must not be used again.
        """

    def times(self, coef: Floats) -> Floats:
        """``Z @ coef``, for a vector (p,) or a few of them (p, q)."""

    def transposed_times(self, values: Floats) -> Floats:
        """``values @ Z``, for a vector (n,) or a few of them (q, n)."""

    def moments(self, weights: Floats, values: Floats) -> Floats:
        """``weights'Z``, ``weights'Z^2`` and ``values'Z`` in one pass, shape (3, p)."""

    def gram(self, weights: Floats, left: Self | None = None) -> Floats:
        """``left' diag(weights) Z``, where `left` defaults to Z."""

    def first_non_finite(self, column: int) -> tuple[int, float] | None:
        """The row and value of the first NaN or infinity in a column of X."""
