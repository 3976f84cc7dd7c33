"""Genotypes in PLINK's two bits, mapped from disk a few variants at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from psfit import kernels
from psfit.kernels.arrays import Floats, Indices
from psfit.kernels.host import Device
from psfit.kernels.lazy import cached_property
from psfit.problems.design import Reads
from psfit.problems.scratch import Scratch
from psfit.problems.streamed import StreamedDesign

#: The bytes of a .bed file before its first variant.
HEADER = 3
#: By code, the copies of a variant's first allele.
COPIES = np.array([2.0, np.nan, 1.0, 0.0])
_BY_BYTE = COPIES[np.arange(256)[:, None] >> np.arange(0, 8, 2) & 3]
# The pages of a map count as resident, so each is small and short-lived.
_MAPPED_BYTES = 1 << 25
_BLOCK_ENTRIES = 1 << 20


@dataclass(frozen=True, eq=False)
class Genotypes:
    """Some samples of .bed files that lie side by side. See `RowBlocks`."""

    #: Each file's path and number of variants.
    files: list[tuple[str, int]]
    #: How many samples the files have, and the ascending positions of these.
    n_samples: int
    rows: Indices
    #: The positions of these variants in the files, and what a missing call of each counts as.
    variants: Indices
    fills: Floats
    spare_bytes: int = 0
    waited: Callable[[float], None] = field(default=lambda seconds: None)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.fills)

    @property
    def widest(self) -> int:
        return max(_MAPPED_BYTES // max(self._width, 1), 1)

    def cost(self, n_columns: int) -> int:
        return n_columns

    def require_finite(self, column: int) -> None:
        """Every call has a value."""

    def blocks(self, columns: Indices) -> Iterator[Floats]:
        first, last = self._bytes
        packed = np.empty((len(columns), last - first), np.uint8)
        for places, content, starts in self._maps(columns):
            for place, start in zip(places.tolist(), starts.tolist(), strict=True):
                packed[place] = content[start : start + last - first]
        step, fills = max(_BLOCK_ENTRIES // max(len(columns), 1), 1), self.fills[columns, None]
        for start in range(0, len(self.rows), step):
            rows = self.rows[start : start + step] - 4 * first
            some = _BY_BYTE.take(packed[:, rows[0] // 4 : rows[-1] // 4 + 1], axis=0)
            some = some.reshape(len(columns), 4 * some.shape[1]).take(
                rows - rows[0] // 4 * 4, axis=1
            )
            np.copyto(some, fills, where=np.isnan(some))
            yield some.T

    def sums(self, columns: Indices, values: Floats) -> Floats:
        """Each row of `values` summed by code, for each variant; shape (rows, columns, 4)."""
        first, last = self._bytes
        padded = np.zeros((len(values), 4 * (last - first)))
        padded[:, self.rows - 4 * first] = values
        sums = np.empty((len(values), len(columns), 4))
        for places, content, starts in self._maps(columns):
            sums[:, places] = kernels.genotype_sums(content, starts, padded)
        return sums

    def _maps(self, columns: Indices) -> Iterator[tuple[Indices, NDArray[np.uint8], Indices]]:
        """Positions among the columns, a stretch of a file, and where these rows begin in it."""
        order = np.argsort(variants := self.variants[columns])
        ascending, before = variants[order], 0
        for path, count in self.files:
            for low in range(0, count, self.widest):
                high = min(low + self.widest, count)
                a, z = ascending.searchsorted([before + low, before + high])
                if a < z:
                    offset, size = HEADER + low * self._width, (high - low) * self._width
                    content = np.asarray(np.memmap(path, np.uint8, "r", offset, size))
                    starts = (ascending[a:z] - before - low) * self._width + self._bytes[0]
                    yield order[a:z], content, starts
            before += count

    @property
    def _width(self) -> int:
        return -(-self.n_samples // 4)

    @cached_property
    def _bytes(self) -> tuple[int, int]:
        """The range of a variant's bytes that holds these rows."""
        return (int(self.rows[0]) // 4, int(self.rows[-1]) // 4 + 1) if len(self.rows) else (0, 0)


@dataclass(eq=False)
class GenotypeDesign(StreamedDesign):
    """A pass needs only sums by code, which the host takes from the bits as they lie."""

    X: Genotypes

    @classmethod
    def of(cls, X: Genotypes, weights: Floats, device: Device) -> Self:
        """A view of X about its means, so that a constant column is exactly zero."""
        n, p = X.shape
        scratch = Scratch(device, X.spare_bytes)
        return cls(X, np.arange(p), X.fills, np.ones(p), scratch, Reads(n * p))

    def transposed_times(self, values: Floats) -> Floats:
        sums = self._sums(np.atleast_2d(self.device.get(values)))
        product = np.einsum("vjc,jc->vj", sums, self._by_code())
        return self.device.put(product if values.ndim == 2 else product[0])

    def moments(self, weights: Floats, values: Floats) -> Floats:
        Z, get = self._by_code(), self.device.get
        terms = self._sums(np.array([get(weights), get(values)])) * Z
        return self.device.put(np.array([terms[0], terms[0] * Z, terms[1]]).sum(axis=2))

    def _sums(self, values: Floats) -> Floats:
        self.reads.entries += self.shape[0] * self.shape[1]
        return self.X.sums(self.columns, values)

    def _by_code(self) -> Floats:
        """The entry of Z for each column and code."""
        copies = np.where(np.isnan(COPIES), self.X.fills[self.columns, None], COPIES)
        return (copies - self.centre[:, None]) * self.factor[:, None]
