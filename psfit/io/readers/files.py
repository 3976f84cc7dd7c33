"""Opening a file, whatever its compression and encoding, and naming it if it is damaged."""

import codecs
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from io import BytesIO
from typing import Any

import pyarrow as pa

#: Stands for a line break in the cells of a `TextFile.content`, so that a line is a row.
BREAK = "\uffff"
_COMPRESSIONS = {
    b"PK\x03\x04": "zip",
    b"\x1f\x8b": "gzip",
    **{b"BZh%d" % level: "bz2" for level in range(1, 10)},
    b"\xfd7zXZ": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x04\x22\x4d\x18": "lz4",
}
# The last takes any bytes, so that the result never depends on which detectors are installed.
_ENCODINGS = "utf-8", "windows-1252", "latin-1"
_DAMAGE = pa.ArrowException, OSError, EOFError, lzma.LZMAError, zlib.error, zipfile.BadZipFile
_READ = 1 << 22


@contextmanager
def named_damage(path: str, *more: type[Exception]) -> Iterator[None]:
    """Put the file's name on a library's complaint about it."""
    try:
        yield
    except (*_DAMAGE, *more) as error:
        if isinstance(error, MemoryError) or getattr(error, "filename", None):
            raise
        raise ValueError(f"{path} is damaged or cut short: {error!s:.300}") from error


def decoded(data: bytes, encoding: str | None = None) -> tuple[str, str]:
    """The text, and the encoding in which it was read."""
    if data.isascii() and not (encoding and data):  # nothing to decode, and so nothing to import
        return data.decode(), "utf-8"
    from bs4.dammit import UnicodeDammit

    found = UnicodeDammit(data, [encoding] if encoding else [], user_encodings=_ENCODINGS)
    return found.unicode_markup or "", found.original_encoding or "utf-8"


def members_of(path: str) -> list[str]:
    """The files in a zip."""
    with named_damage(path), zipfile.ZipFile(path) as archive:
        return [name for name in archive.namelist() if not re.search("/$|^__MACOSX", name)]


@dataclass(frozen=True)
class TextFile:
    """A text file. Offsets count its bytes after any decompression and change of encoding."""

    path: str
    compression: str | None = None
    #: An encoding to convert from. Without one the bytes stay, and cells are `decoded`.
    encoding: str | None = None
    #: What to read instead of the file: a sheet or a transposed table, as CSV.
    content: bytes | None = field(default=None, repr=False)
    #: What messages call a line, and the number of the first.
    unit: str = "line"
    first_line: int = 1
    #: Whether its numbers were stored as such, so that their decimal mark is not in doubt.
    typed: bool = False
    #: The excluded names that were those of samples, before it was transposed.
    left_out: frozenset[str] = frozenset()

    @classmethod
    def at(cls, path: str, encoding: str | None) -> "TextFile":
        with open(path, "rb") as raw:
            head = raw.read(8)
        file = cls(path, next((v for k, v in _COMPRESSIONS.items() if head.startswith(k)), None))
        if file.compression == "zip" and (count := len(members_of(path))) != 1:
            raise ValueError(f"{path} holds {count} files: unpack it, and name the folder")
        with file.open() as stream:
            # Any byte-order mark, and a character or two.
            marked = decoded(stream.read(8))[1]
        encoding = encoding or (None if marked in _ENCODINGS else marked)
        stays = not encoding or codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")
        return file if stays else replace(file, encoding=encoding)

    @property
    def seekable(self) -> bool:
        """Whether a part can be read without all that comes before it."""
        return not (self.compression or self.encoding)

    @contextmanager
    def open(self, offset: int = 0) -> Iterator[Any]:
        """A stream of the bytes from this offset."""
        with (
            BytesIO(self.content) if self.content else open(self.path, "rb") as raw,
            ExitStack() as stack,
            named_damage(self.path),
        ):
            stream: Any = raw
            if self.seekable:
                offset -= stream.seek(offset)
            elif self.compression == "zip":
                archive = stack.enter_context(zipfile.ZipFile(stream))
                stream = stack.enter_context(archive.open(members_of(self.path)[0]))
            elif self.compression == "xz":
                stream = stack.enter_context(lzma.open(stream))
            elif self.compression:
                stream = pa.input_stream(stream, compression=self.compression)
            if self.encoding:
                stream = pa.transcoding_input_stream(
                    pa.PythonFile(stream, "r"), self.encoding, "utf8"
                )
            try:
                while offset and (skipped := len(stream.read(min(offset, _READ)))):
                    offset -= skipped
                yield stream
            except UnicodeError as error:
                raise ValueError(f"{self.path} is not {self.encoding} text: {error}") from error

    def size(self) -> int:
        """The offset of the end."""
        with self.open() as stream:
            if self.seekable:
                return int(stream.seek(0, os.SEEK_END))
            return sum(map(len, iter(lambda: stream.read(_READ), b"")))

    def head(self, least_lines: int = 8) -> tuple[list[bytes], int]:
        """The first whole lines, enough to judge the file by, and their offset."""
        with self.open() as stream:
            data = more = stream.read(1 << 18)
            while more and len(data.splitlines()) <= least_lines and len(data) < 1 << 28:
                data += (more := stream.read(len(data)))
            cut = len(stream.read(1))
        start = data[:4096]
        if b"\0" in start and 20 * len(re.findall(rb"[\0-\x08\x0e-\x1f]", start)) > len(start):
            raise ValueError(
                f"{self.path} is not text, nor Excel, Parquet, Feather, NumPy or HDF5. If it is "
                "UTF-16 without a byte-order mark, give --encoding utf-16-le"
            )
        offset = len(codecs.BOM_UTF8) * data.startswith(codecs.BOM_UTF8)
        return data[offset:].splitlines(keepends=True)[: -cut or None], offset
