"""A design matrix whose columns are of several kinds, as blocks side by side."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from psfit.kernels.arrays import Floats, Indices, is_sparse
from psfit.kernels.host import Device
from psfit.kernels.lazy import cached_property
from psfit.problems.dense import DenseDesign
from psfit.problems.design import Design
from psfit.problems.genotypes import GenotypeDesign, Genotypes
from psfit.problems.host_matrix import HostRows, Upload, UploadDesign
from psfit.problems.levels import Codes, LevelsDesign
from psfit.problems.scratch import Scratch
from psfit.problems.sparse import SparseDesign
from psfit.problems.streamed import StreamedDesign, is_streamed

# Entries of one block that are written out at a time, to be multiplied with another kind.
_SPREAD_ENTRIES = 1 << 20
# In memory, this many columns may be copied however small the blocks are.
_COPIED_COLUMNS = 48


@dataclass(frozen=True, eq=False)
class Blocks:
    """A matrix whose columns ``places[b]`` are ``blocks[b]``: first numbers, and then `Codes`."""

    blocks: list[Any]
    places: list[Indices]

    @property
    def shape(self) -> tuple[int, int]:
        return self.blocks[0].shape[0], sum(map(len, self.places))

    def __matmul__(self, coef: Floats) -> Floats:
        pairs = zip(self.blocks, self.places, strict=True)
        return sum(block @ coef[own] for block, own in pairs)  # type: ignore[return-value]


def numbers_of(X: Any) -> Any:
    """X without any block of codes, which is small beside the rest."""
    return X.blocks[0] if isinstance(X, Blocks) else X


def uploaded(X: Any, device: Device, waited: Callable[[float], None], *, streams: bool) -> Any:
    """X for a fit on a GPU. Dense numbers go up later: once, or in every pass if it `streams`."""
    if isinstance(X, Blocks):
        blocks = [uploaded(block, device, waited, streams=streams) for block in X.blocks]
        return replace(X, blocks=blocks)
    if isinstance(X, np.ndarray) and streams:
        return HostRows(X, device.spare_bytes(X), waited)
    if isinstance(X, np.ndarray):
        return Upload(X, device, waited) if X.size else device.upload(X)
    # A GPU's sparse products repeat their rounding, which sums by code would not.
    return X if is_streamed(X) else device.upload(X.indicators() if isinstance(X, Codes) else X)


def design_of(X: Any, weights: Floats, device: Device) -> Design:
    """The design of any kind of X. `device` is for one that is not there yet."""
    if isinstance(X, Blocks):
        return BlockDesign.of([design_of(block, weights, device) for block in X.blocks], X.places)
    if isinstance(X, Upload):
        return UploadDesign.during(X, weights, device)
    if isinstance(X, Genotypes):
        return GenotypeDesign.of(X, weights, device)
    if is_streamed(X):
        return StreamedDesign.of(X, weights, device)
    kind: Any = (
        LevelsDesign if isinstance(X, Codes) else SparseDesign if is_sparse(X) else DenseDesign
    )
    return kind.of(X, weights)


@dataclass(eq=False)
class BlockDesign:
    """See `psfit.problems.design.Design`. Its columns ``places[b]`` are ``blocks[b]``."""

    blocks: list[Any]
    places: list[Indices]
    scratch: Scratch

    @classmethod
    def of(cls, blocks: list[Any], places: list[Indices]) -> "BlockDesign":
        numbers = blocks[0]
        room = 8 * _COPIED_COLUMNS * numbers.shape[0] * isinstance(numbers, DenseDesign)
        filled = [index for index, own in enumerate(places) if len(own)]
        scratch = Scratch(numbers.device, max(numbers.scratch.limit, room))
        return cls([blocks[index] for index in filled], [places[i] for i in filled], scratch)

    def __post_init__(self) -> None:
        self.shape = self.blocks[0].shape[0], sum(map(len, self.places))
        self.entries = sum(block.entries for block in self.blocks)
        self.device, self.reads = self.blocks[0].device, self.blocks[0].reads

    @property
    def centre(self) -> Floats:
        centre = np.empty(self.shape[1])
        for block, own in zip(self.blocks, self.places, strict=True):
            centre[own] = block.centre
        return centre

    @property
    def plain(self) -> bool:
        """Whether it is a single copy of standardised numbers."""
        return len(self.blocks) == 1 and getattr(self.blocks[0], "plain", False)

    def beside(self, Z: Floats) -> "BlockDesign":
        """With these standardised columns after the others."""
        more = self.shape[1] + np.arange(Z.shape[1])
        block = DenseDesign.of_copy(self.device.xp.ascontiguousarray(Z.T).T, self.scratch)
        return BlockDesign([*self.blocks, block], [*self.places, more], self.scratch)

    def standardised(self, centre: Floats, factor: Floats) -> "BlockDesign":
        pairs = zip(self.blocks, self.places, strict=True)
        return replace(self, blocks=[b.standardised(centre[own], factor[own]) for b, own in pairs])

    def select(self, columns: Indices, keep_as: str | None = None) -> "BlockDesign":
        """What is kept is one copy of the numbers. Text stays as it is."""
        owners, slots = self._owners[:, columns]
        if keep_as and (numeric := self._numeric[owners]).any():
            copy = self.scratch.take(keep_as, self.shape[0], int(numeric.sum()))
            if copy is not None:
                for block, own in self.select(columns[numeric])._on_device:
                    block.copy_into(copy, own)
                numbers = DenseDesign.of_copy(copy, self.scratch)
                rest = self._parts(owners, slots, ~numeric)
                return self._joined([(numbers, np.flatnonzero(numeric)), *rest])
        nothing = [(self.blocks[0].select(columns[:0]), columns[:0])]
        return self._joined(self._parts(owners, slots, owners >= 0) or nothing)

    def of_rows(self, rows: Any) -> "BlockDesign":
        """Some rows of Z, if it is in memory."""
        return replace(self, blocks=[block.of_rows(rows) for block in self.blocks])

    def array(self) -> Floats:
        """Z itself, for a design that is small."""
        if self.plain:
            return self.blocks[0].X
        Z = self.device.xp.empty(self.shape, order="F")
        for block, own in self._on_device:
            Z[:, own] = _array(block)
        return Z

    def times(self, coef: Floats) -> Floats:
        first, *others = (block.times(coef[own]) for block, own in self._on_device)
        return sum(others, first)

    def transposed_times(self, values: Floats) -> Floats:
        product = self.device.xp.empty((*values.shape[:-1], self.shape[1]))
        for block, own in self._on_device:
            product[..., own] = block.transposed_times(values)
        return product

    def moments(self, weights: Floats, values: Floats) -> Floats:
        sums = self.device.xp.empty((3, self.shape[1]))
        for block, own in self._on_device:
            sums[:, own] = block.moments(weights, values)
        return sums

    def gram(self, weights: Floats, left: Any = None) -> Floats:
        side = self if left is None else left
        product = self.device.xp.empty((side.shape[1], self.shape[1]))
        for a, (one, rows) in enumerate(side._on_device):
            for b, (other, own) in enumerate(self._on_device):
                if left is None and b < a:
                    continue
                part = other.gram(weights) if one is other else _cross(one, weights, other)
                product[rows[:, None], own] = part
                if left is None and a < b:
                    product[own[:, None], rows] = part.T
        return product

    def first_non_finite(self, column: int) -> tuple[int, float] | None:
        owner, slot = self._owners[:, column].tolist()
        return self.blocks[owner].first_non_finite(slot)

    def _parts(self, owners: Indices, slots: Indices, wanted: Any) -> list[tuple[Any, Indices]]:
        """Views of the `wanted` ones among some columns, by block and with their positions."""
        places = {i: np.flatnonzero(wanted & (owners == i)) for i in np.unique(owners[wanted])}
        return [(self.blocks[i].select(slots[own]), own) for i, own in places.items()]

    def _joined(self, parts: list[tuple[Any, Indices]]) -> "BlockDesign":
        return BlockDesign([part for part, _ in parts], [own for _, own in parts], self.scratch)

    @cached_property
    def _owners(self) -> Indices:
        """Each column's block, and its position there; shape (2, columns)."""
        owners = np.empty((2, self.shape[1]), np.intp)
        for index, own in enumerate(self.places):
            owners[0, own], owners[1, own] = index, np.arange(len(own))
        return owners

    @cached_property
    def _numeric(self) -> Any:
        return np.array([isinstance(block, DenseDesign | StreamedDesign) for block in self.blocks])

    @cached_property
    def _on_device(self) -> list[tuple[Any, Indices]]:
        return list(zip(self.blocks, map(self.device.put, self.places), strict=True))


def _array(design: Any) -> Floats:
    if isinstance(design, DenseDesign | BlockDesign):
        return design.array()
    return design.times(design.device.xp.eye(design.shape[1]))


def in_batches(design: Any) -> Iterator[tuple[slice, Floats]]:
    """The columns, written out a few at a time."""
    n, width = design.shape
    step = max(_SPREAD_ENTRIES // max(n, 1), 8)
    for first in range(0, width, step):
        batch = np.arange(first, min(first + step, width))
        yield slice(first, first + step), _array(design.select(batch))


def _cross(left: Any, weights: Floats, right: Any) -> Floats:
    """``left' diag(weights) right``. Of two kinds, the narrower is written out."""
    if type(left) is type(right):
        return right.gram(weights, left)
    if left.shape[1] > right.shape[1]:
        return _cross(right, weights, left).T
    product = right.device.xp.empty((left.shape[1], right.shape[1]))
    for batch, part in in_batches(left):
        product[batch] = right.transposed_times(part.T * weights)
    return product
