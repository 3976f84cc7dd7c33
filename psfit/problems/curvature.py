"""The Hessian W of a rank's loss in eta, and the blocks of ``Z'WZ`` that it gives."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import Any, Protocol

from psfit.kernels.arrays import Floats
from psfit.kernels.device import device_of
from psfit.kernels.lazy import cached_property
from psfit.problems.design import Design
from psfit.problems.outputs import OutputsDesign

# Up to this many entries, all pairs of outputs share one product, which saves the cost of calls.
_SHARED_ENTRIES = 1 << 20


class Curvature(Protocol):
    """All arrays are on the design's device."""

    def times(self, change: Floats) -> Floats:
        """W times a change of eta. With one output, also several changes as rows."""

    def gram(self, design: Any, left: Any = None) -> Floats:
        """``left' W Z``, where `left` defaults to Z."""

    def shared(self) -> Any:
        """One output's curvature that stands for all of them."""

    def by_output(self) -> list[Any]:
        """Each output's own curvature."""


@dataclass(eq=False, slots=True)
class RowCurvature:
    """One number for each row."""

    weights: Floats

    def times(self, change: Floats) -> Floats:
        return self.weights * change

    def gram(self, design: Design, left: Any = None) -> Floats:
        return design.gram(self.weights, left)

    def moments(self, design: Design, slopes: Floats) -> Floats:
        """On Z's columns: the Hessian's row for an intercept, its diagonal, and the gradient."""
        return design.moments(self.weights, slopes)

    def shared(self) -> "RowCurvature":
        return self

    def by_output(self) -> list["RowCurvature"]:
        return [self]


@dataclass(eq=False)
class ParameterCurvature:
    """For an eta that the loss's own parameters head. See `ParameterTerms`."""

    rows: RowCurvature
    columns: Floats
    rest: Floats

    def times(self, change: Floats) -> Floats:
        own, by_row = change[: len(self.rest)], change[len(self.rest) :]
        by_row = self.rows.times(by_row + own @ self.columns)
        return device_of(change).xp.concatenate([self.columns @ by_row + self.rest * own, by_row])

    def gram(self, design: Design, left: Any = None) -> Floats:
        return self.rows.gram(design, left)

    def shared(self) -> Any:
        return self.rows

    def by_output(self) -> list[Any]:
        return [self]


@dataclass(eq=False)
class OutputCurvature:
    """For each row, a matrix over the outputs: `diagonal`, and ``-root root'`` off it."""

    #: Shape (outputs, n), or (1, n) if all outputs share it.
    diagonal: Floats
    root: Floats | None = None

    def times(self, change: Floats) -> Floats:
        if self.root is None:
            return self.diagonal * change
        along = self.root * change
        return self.diagonal * change - self.root * (along.sum(axis=0) - along)

    def gram(self, design: OutputsDesign, left: OutputsDesign | None = None) -> Floats:
        other, q, xp = left or design, design.n_outputs, design.device.xp
        height, width = other.base.shape[1], design.base.shape[1]
        if self._shares_products(other):
            rows = (other.dense.T[:, None, :] * self._matrices).reshape(height * q * q, -1)
            product = rows @ design.dense if design.is_small else design.base.transposed_times(rows)
            product = product.reshape(height, q, q, width).transpose(0, 1, 3, 2)
        else:
            product = xp.zeros((height, q, width, q))
            for pairs, sign, weights in self._parts(q):
                block = sign * design.base.gram(weights, None if left is None else left.base)
                for a, b in pairs:
                    product[:, a, :, b] = block
        return design.picked(other.picked(product.reshape(height * q, width * q).T).T)

    def shared(self) -> RowCurvature:
        """The mean eigenvalue of each row's matrix, of which softmax has one fewer."""
        return RowCurvature(
            self.diagonal.sum(axis=0) / (len(self.diagonal) - (self.root is not None))
        )

    def by_output(self) -> list[RowCurvature]:
        return [RowCurvature(weights) for weights in self.diagonal]

    def _shares_products(self, design: OutputsDesign) -> bool:
        n, width = design.base.shape
        small = design.is_small and 0 < n * width * design.n_outputs**2 <= _SHARED_ENTRIES
        return small and len(self.diagonal) > 1

    @cached_property
    def _matrices(self) -> Floats:
        """Every entry, shape (outputs^2, n)."""
        (q, n), root = self.diagonal.shape, self.root
        if root is None:
            entries = device_of(self.diagonal).xp.zeros((q * q, n))
        else:
            entries = (-root[:, None] * root).reshape(q * q, n)
        entries[:: q + 1] = self.diagonal
        return entries

    def _parts(self, q: int) -> Iterator[tuple[list[tuple[int, int]], float, Floats]]:
        """Pairs of outputs, with the sign and size of their entries; each costs a pass."""
        if len(self.diagonal) == 1:
            yield [(a, a) for a in range(q)], 1.0, self.diagonal[0]
            return
        for a, b in combinations_with_replacement(range(q), 2):
            if a == b:
                yield [(a, a)], 1.0, self.diagonal[a]
            elif self.root is not None:
                yield [(a, b), (b, a)], -1.0, self.root[a] * self.root[b]
