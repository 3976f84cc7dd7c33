"""Where the lines and records of a text end. A record goes on while a quoted cell is open."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from psfit.kernels.arrays import Indices, Mask

#: Bytes in one record, at most. A quote that is never closed would make one of the whole file.
LONGEST_RECORD = 1 << 28
_LF, _CR, _QUOTE = b'\n\r"'


def line_ends(data: bytes) -> Mask:
    """Which bytes end a line: a line feed, or a carriage return that is not before one."""
    codes = np.frombuffer(data, np.uint8)
    ends = codes == _LF
    if b"\r" in data:
        alone = codes == _CR
        alone[:-1] &= ~ends[1:]
        ends |= alone
    return ends


def quote_marks(data: bytes, delimiter: str | None) -> Indices:
    """The quotes that open or close a stretch, in text that begins a record.

    One opens only at the start of a cell or straight after one that closed, so the quote in
    ``5" nail`` is plain text. Without a delimiter there are no cells, and none does.
    """
    if delimiter is None or b'"' not in data:
        return np.zeros(0, np.intp)
    codes, before_cell = np.frombuffer(data, np.uint8), (ord(delimiter), _LF, _CR)
    marks = np.flatnonzero(codes == _QUOTE)
    if (np.isin(codes[marks[::2] - 1], (*before_cell, _QUOTE)) | (marks[::2] == 0)).all():
        return marks
    kept: list[int] = []
    for mark in marks.tolist():
        if len(kept) % 2 or not mark or data[mark - 1] in before_cell or kept[-1:] == [mark - 1]:
            kept.append(mark)
    return np.array(kept, np.intp)


def record_ends(data: bytes, delimiter: str | None) -> Indices:
    """The offset after each record that has a line end."""
    ends = np.flatnonzero(line_ends(data))
    return ends[np.searchsorted(quote_marks(data, delimiter), ends) % 2 == 0] + 1


@dataclass(frozen=True, eq=False)
class Chunk:
    """Whole records, of which the first begins this line."""

    data: bytes
    line: int
    n_lines: int
    #: Whether nothing follows.
    last: bool


def chunks(
    stream: Any, length: float, size: int, delimiter: str | None, line: int = 1, path: str = ""
) -> Iterator[Chunk]:
    """The next `length` bytes, in chunks of about `size`. The last gets a line end if need be."""
    rest, coming = b"", stream.read(int(min(size, length)))
    while coming:
        data, length = rest + coming, length - len(coming)
        coming = stream.read(int(min(max(size, len(rest)), length)))
        last = not coming
        if last and data[-1:] not in b"\r\n":
            data += b"\n"
        # A carriage return at the very end may be half of a line end.
        cut = _last_record_end(data if last else data.removesuffix(b"\r"), delimiter)
        data, rest = data[:cut], data[cut:]
        if data:
            n_lines = int(np.count_nonzero(line_ends(data)))
            yield Chunk(data, line, n_lines, last)
            line += n_lines
        if rest and (last or len(rest) > LONGEST_RECORD):
            fault = (
                "is too long" if not last and b'"' not in rest else "has a quote that never closes"
            )
            raise ValueError(f"line {line} of {path} {fault}")


def _last_record_end(data: bytes, delimiter: str | None) -> int:
    if delimiter is None or b'"' not in data:
        end = data.rfind(b"\n") + 1
        return max(end, data.rfind(b"\r", end) + 1)
    return int(record_ends(data, delimiter).max(initial=0))
