"""A dense X on the host, for a fit on a GPU: sent during the first pass, or in every pass."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from psfit.kernels.arrays import Floats, Indices, lies_by_columns
from psfit.kernels.cuda.transfer import send
from psfit.kernels.host import Device
from psfit.problems.checks import non_finite_message
from psfit.problems.dense import DenseDesign
from psfit.problems.design import Reads
from psfit.problems.scratch import Scratch

# A streamed block takes this share of the device's spare memory, up to these bytes.
_BLOCK_SHARE, _LARGEST_BLOCK = 1 / 4, 1 << 30


class Upload:
    """X, and the room for its `copy` on the device. `waited` is told the seconds of sending."""

    def __init__(self, X: np.ndarray, device: Device, waited: Callable[[float], None]) -> None:
        self.X, self.shape, self._waited, self.sent = X, X.shape, waited, False
        self.copy = device.xp.empty(X.shape, X.dtype, "F" if lies_by_columns(X) else "C")

    def pieces(self) -> Iterator[tuple[slice, slice]]:
        """Send X, and give the rows and columns of each piece as it goes."""
        began, whole = time.perf_counter(), slice(None)
        if lies_by_columns(self.X):
            yield from ((whole, columns) for columns in send(self.X.T, self.copy.T))
        else:
            yield from ((rows, whole) for rows in send(self.X, self.copy))
        self.sent = True
        self._waited(time.perf_counter() - began)


@dataclass(eq=False, kw_only=True)
class UploadDesign(DenseDesign):
    """A design whose first use must be `moments`, which sums each piece while the next is sent."""

    upload: Upload

    @classmethod
    def during(cls, upload: Upload, weights: Floats, device: Device) -> DenseDesign:
        """See `DenseDesign.of`."""
        host, X = DenseDesign.of(upload.X, weights), upload.copy
        scratch = Scratch(device, device.spare_bytes(X))
        return cls(X, host.columns, host.centre, host.factor, scratch, Reads(X.size), upload=upload)

    def moments(self, weights: Floats, values: Floats) -> Floats:
        if self.upload.sent:
            return super().moments(weights, values)
        self._count()
        sums, centre = self.device.xp.zeros((3, self.shape[1])), self._view[1]
        for rows, columns in self.upload.pieces():
            piece = self.X[rows, columns], centre[columns], weights[rows], values[rows]
            sums[:, columns] += self.device.kernels.dense_moments(*piece)
        return sums


@dataclass(frozen=True, eq=False)
class HostRows:
    """An X that exceeds the device's memory; see `psfit.problems.streamed.RowBlocks`."""

    X: np.ndarray
    spare_bytes: int
    waited: Callable[[float], None]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.X.shape

    @property
    def widest(self) -> int:
        return self.X.shape[1]

    def blocks(self, columns: Indices) -> Iterator[Any]:
        size = min(_BLOCK_SHARE * self.spare_bytes, _LARGEST_BLOCK)
        height = max(1, int(size) // (len(columns) * self.X.itemsize))
        for start in range(0, len(self.X), height):
            block = self.X[start : start + height]
            yield block if len(columns) == self.widest else block[:, columns]

    def cost(self, n_columns: int) -> int:
        return n_columns

    def require_finite(self, column: int) -> None:
        for row in np.flatnonzero(~np.isfinite(self.X[:, column]))[:1]:
            place = f"row {row}, column {column}"
            raise ValueError(non_finite_message("X", self.X[row, column], place))
