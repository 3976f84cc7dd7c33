"""The arrays in a .npy or .npz file, read a range of rows at a time. Nothing is unpickled."""

import math
import os
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from io import BytesIO
from typing import Any, Self

import numpy as np
from numpy.lib import format as npy

from psfit.io.readers.files import named_damage
from psfit.kernels.arrays import Indices

# NumPy's own limit, of 10,000 bytes, stops at records of about 500 fields.
_LONGEST_HEADER = 1 << 24


@dataclass(frozen=True)
class Stored:
    """An array in a .npy file. The others override `_blocks`."""

    path: str
    name: str
    shape: tuple[int, ...]
    dtype: Any
    by_columns: bool = False
    #: The length of its header.
    offset: int = 0

    @property
    def streams(self) -> bool:
        """Whether a block can be read without holding the others."""
        return True

    def transposed(self) -> Self:
        """The same bytes, with rows for columns."""
        return replace(self, shape=self.shape[::-1], by_columns=not self.by_columns)

    def blocks(self, rows: range, height: int, columns: Indices | None = None) -> Iterator[Any]:
        """These rows, `height` at a time: whole, or some columns of a matrix."""
        if self.dtype.hasobject and self.offset:  # HDF5's strings are objects too
            raise ValueError(
                f"{self.name!r} in {self.path} holds Python objects, which only running the file's "
                "code could load. Save it as numbers or strings"
            )
        picked: Any = ... if columns is None else columns
        if columns is not None and len(columns) and (np.diff(columns) == 1).all():
            picked = slice(int(columns[0]), int(columns[-1]) + 1)
        spans = [slice(a, min(a + height, rows.stop)) for a in range(rows.start, rows.stop, height)]
        with named_damage(self.path):
            yield from self._blocks(spans, picked) if spans else ()

    def whole(self) -> Any:
        """All of an array that has rows."""
        return next(self.blocks(range(self.shape[0]), max(self.shape[0], 1)), np.zeros(self.shape))

    def _blocks(self, spans: list[slice], columns: Any) -> Iterator[Any]:
        order: Any = "F" if self.by_columns else "C"
        for rows in spans:
            # A map for each block, since the pages of a lasting one would all stay resident.
            mapped = np.memmap(self.path, self.dtype, "r", self.offset, self.shape, order)
            yield columns_of(mapped[rows], columns)


def columns_of(block: Any, columns: Any) -> Any:
    """A copy of those at some positions, in a slice, or all of them."""
    if isinstance(columns, np.ndarray) and block.flags.c_contiguous:
        return np.take(np.asarray(block), columns, axis=1)
    return np.array(block if columns is ... else block[:, columns])


class _Zipped(Stored):
    """NumPy reads a member only whole, which every rank would then hold."""

    @property
    def streams(self) -> bool:
        return not self.by_columns

    def _blocks(self, spans: list[slice], columns: Any) -> Iterator[Any]:
        first, last = spans[0].start, spans[-1].stop
        with zipfile.ZipFile(self.path) as archive, archive.open(f"{self.name}.npy") as member:

            def entries(start: int, count: int) -> Any:
                member.seek(self.offset + start * self.dtype.itemsize)
                return np.frombuffer(member.read(count * self.dtype.itemsize), self.dtype)

            if self.by_columns:  # it can only be read forwards
                wanted = np.arange(self.shape[1])[columns]
                own = np.empty((last - first, len(wanted)), self.dtype, order="F")
                for slot in np.argsort(wanted).tolist():
                    own[:, slot] = entries(int(wanted[slot]) * self.shape[0] + first, len(own))
                yield from (own[rows.start - first : rows.stop - first] for rows in spans)
                return
            width = math.prod(self.shape[1:])
            for rows in spans:
                block = entries(rows.start * width, (height := rows.stop - rows.start) * width)
                yield columns_of(block.reshape(height, *self.shape[1:]), columns)


def _header(stream: Any, path: str, size: int) -> tuple[tuple[int, ...], Any, bool, int]:
    """The fields of `Stored` after its name, for an array that takes `size` bytes."""
    try:
        version, header = npy.read_magic(stream)[0], stream
        if version == 3:  # which is 2 in UTF-8, and has no public reader
            text = stream.read(min(int.from_bytes(stream.read(4), "little"), _LONGEST_HEADER))
            text = text.decode().encode("latin-1", "backslashreplace")
            header = BytesIO(len(text).to_bytes(4, "little") + text)
        read = npy.read_array_header_1_0 if version == 1 else npy.read_array_header_2_0
        shape, by_columns, dtype = read(header, _LONGEST_HEADER)
    except (ValueError, SyntaxError, RecursionError) as error:
        raise ValueError(f"{path} is not a NumPy file, or is damaged: {error!s:.200}") from error
    if not dtype.hasobject and size < stream.tell() + dtype.itemsize * math.prod(shape):
        raise ValueError(f"{path} is cut short: its header promises {shape}")
    return shape, dtype, by_columns and len(shape) == 2 and min(shape) > 1, stream.tell()


def arrays_in(path: str, kind: str) -> dict[str, Stored]:
    """The arrays of a file, by name. That of a .npy file is X."""
    arrays: dict[str, Stored] = {}
    with named_damage(path), open(path, "rb") as file:
        if kind == "npy":
            return {"X": Stored(path, "X", *_header(file, path, os.path.getsize(path)))}
        with zipfile.ZipFile(file) as archive:
            for info in (info for info in archive.infolist() if info.filename.endswith(".npy")):
                with archive.open(info) as member:
                    name = info.filename.removesuffix(".npy")
                    arrays[name] = _Zipped(path, name, *_header(member, path, info.file_size))
    return arrays
