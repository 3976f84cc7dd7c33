"""A dense design matrix that stays on disk or off its GPU, and is read a tile at a time."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self, TypeGuard

import numpy as np

from psfit.kernels import threads
from psfit.kernels.arrays import Floats, Indices
from psfit.kernels.host import Device
from psfit.problems.dense import DenseDesign
from psfit.problems.design import Reads
from psfit.problems.scratch import Scratch


class RowBlocks(Protocol):
    """An (n, p) matrix that can be read again and again."""

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def spare_bytes(self) -> int:
        """The memory that copies of its columns may take."""

    @property
    def widest(self) -> int:
        """The most columns to ask for at once, where there is a choice."""

    def blocks(self, columns: Indices) -> Iterator[Any]:
        """These ascending columns, as arrays of consecutive rows."""

    def cost(self, n_columns: int) -> int:
        """How many columns are read to get this many."""

    @property
    def waited(self) -> Callable[[float], None]:
        """To be told the seconds for which a fit stood still for a block."""

    def require_finite(self, column: int) -> None:
        """Raise a ValueError that says where a column has a NaN or an infinity, if it has one."""


def is_streamed(X: Any) -> TypeGuard[RowBlocks]:
    """Whether X is `RowBlocks`."""
    return hasattr(X, "spare_bytes")


@dataclass(eq=False)
class StreamedDesign:
    """See `psfit.problems.design.Design`. Each tile is a `DenseDesign`, and so is a kept copy."""

    X: RowBlocks
    columns: Indices
    #: NaN until the first pass has met a row with weight; see `moments`.
    centre: Floats
    factor: Floats
    scratch: Scratch
    reads: Reads

    @classmethod
    def of(cls, X: Any, weights: Floats, device: Device) -> Self:
        n, p = X.shape
        centre = np.full(p, np.nan if weights.any() else 0.0)
        return cls(
            X, np.arange(p), centre, np.ones(p), Scratch(device, X.spare_bytes), Reads(n * p)
        )

    def __post_init__(self) -> None:
        self.shape, self.device = (self.X.shape[0], len(self.columns)), self.scratch.device
        self.entries = self.X.shape[0] * self.X.shape[1]

    def standardised(self, centre: Floats, factor: Floats) -> Self:
        return replace(self, centre=centre, factor=factor)

    def select(self, columns: Indices, keep_as: str | None = None) -> Any:
        centre, factor = self.centre[columns], self.factor[columns]
        view = replace(self, columns=self.columns[columns], centre=centre, factor=factor)
        copy = self.scratch.take(keep_as, *view.shape) if keep_as else None
        if copy is None:
            return view
        view.copy_into(copy, self.device.put(np.arange(len(columns))))
        return DenseDesign.of_copy(copy, self.scratch)

    def copy_into(self, copy: Floats, places: Indices) -> None:
        """See `DenseDesign.copy_into`."""
        for rows, own, tile in self._tiles():
            copy[rows, places[own]] = tile.array()

    def times(self, coef: Floats) -> Floats:
        out = self.device.xp.zeros((self.shape[0], *coef.shape[1:]))
        for rows, places, tile in self._tiles():
            out[rows] += tile.times(coef[places])
        return out

    def transposed_times(self, values: Floats) -> Floats:
        out = self.device.xp.zeros((*values.shape[:-1], self.shape[1]))
        for rows, places, tile in self._tiles():
            out[..., places] += tile.transposed_times(
                self.device.xp.ascontiguousarray(values[..., rows])
            )
        return out

    def moments(self, weights: Floats, values: Floats) -> Floats:
        sums, origin, get = self.device.xp.zeros((3, self.shape[1])), None, self.device.get
        if np.isnan(self.centre).any():  # a row costs a pass to find, so take it on the way
            origin = int(np.argmax(get(weights) > 0))
        for rows, places, tile in self._tiles():
            if origin is not None and origin >= rows.start:
                centre = np.zeros(len(places))
                if origin < rows.stop:
                    centre = get(tile.X[origin - rows.start]).astype(np.float64)
                    self.centre[get(places)] = centre
                tile = tile.standardised(centre, tile.factor)
            sums[:, places] += tile.moments(weights[rows], values[rows])
        return sums

    def gram(self, weights: Floats, left: Any = None) -> Floats:
        put, height = self.device.put, (self if left is None else left).shape[1]
        out = self.device.xp.zeros((height, self.shape[1]))
        if left is None:
            order = np.argsort(self.columns)
            for rows, block in self._blocks(self.columns[order]):
                out += self._over(block, order, np.arange(len(order))).gram(weights[rows])
            back = put(order.argsort())
            return out[back[:, None], back]
        if isinstance(left, DenseDesign):
            for rows, places, tile in self._tiles():
                out[:, places] += tile.gram(weights[rows], left.of_rows(rows))
            return out
        for places in self._strips():
            both = np.union1d(left.columns, self.columns[places])
            slots = both.searchsorted(left.columns), both.searchsorted(self.columns[places])
            for rows, block in self._blocks(both):
                other = left._over(block, np.arange(left.shape[1]), slots[0])
                part = self._over(block, places, slots[1]).gram(weights[rows], other)
                out[:, put(places)] += part
        return out

    def first_non_finite(self, column: int) -> None:
        self.X.require_finite(column)

    def _strips(self) -> list[Indices]:
        """The positions of the columns in view, in the order of X, a few at a time."""
        order, step = np.argsort(self.columns), self.X.widest
        return [order[start : start + step] for start in range(0, len(order), step)]

    def _tiles(self) -> Iterator[tuple[slice, Indices, DenseDesign]]:
        """Rows, positions on the device of some columns in view, and those entries."""
        for places in self._strips():
            own = self.device.put(places)
            for rows, block in self._blocks(self.columns[places]):
                yield rows, own, self._over(block, places, np.arange(len(places)))

    def _over(self, block: Any, places: Indices, slots: Indices) -> DenseDesign:
        """The columns in view at `places`, which a block holds at `slots`."""
        scratch = Scratch(self.device, self.device.spare_bytes(block))
        return DenseDesign(block, slots, self.centre[places], self.factor[places], scratch, Reads())

    def _blocks(self, columns: Indices) -> Iterator[tuple[slice, Any]]:
        if not len(columns):
            return
        self.reads.entries += self.shape[0] * self.X.cost(len(columns))
        start, asked = 0, time.perf_counter()
        for block in threads.one_ahead(self.X.blocks(columns)):
            self.X.waited(time.perf_counter() - asked)
            yield slice(start, start + len(block)), self.device.upload(block)
            start, asked = start + len(block), time.perf_counter()
