"""The first lines of a CSV file, split by the delimiter that suits them."""

import csv
import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from psfit.io.readers.cells import is_number, trimmed
from psfit.io.readers.files import TextFile
from psfit.io.readers.options import Reading
from psfit.io.readers.source import Request

#: The records that decide the delimiter and the header, and those of them that may be titles.
JUDGED, TITLES = 300, 30
# Each with whether a run of it counts once.
_DELIMITERS = (*((mark, False) for mark in ",;\t| "), (" ", True))
_ALIGNED_CELL = re.compile(rb'(?:"[^"]*")+\S*|\S+')


@dataclass(frozen=True)
class Record:
    cells: list[str]
    #: The positions of its first line, and of the line after its last.
    first: int
    stop: int

    @property
    def filled(self) -> list[str]:
        return list(filter(None, self.cells))


@dataclass(frozen=True, eq=False)
class Head:
    """`lines` begin at the `offset`, and hold the `records` that are neither skipped nor blank."""

    file: TextFile
    lines: list[bytes]
    offset: int
    delimiter: str
    #: Whether the columns are lined up with spaces.
    aligned: bool
    records: list[Record]
    #: The commonest number of cells.
    width: int

    def place(self, record: Record) -> str:
        """As messages name it."""
        return f"{self.file.unit} {record.first + self.file.first_line} of {self.file.path}"


def head_of(file: TextFile, reading: Reading, request: Request, wanted: Collection[str]) -> Head:
    """A delimiter that sets a `wanted` name apart is preferred."""
    skipped = reading.skip_rows or 0
    raw, offset = file.head(skipped + 8)
    lines = {False: [request.text_of(line, file, remark=False) for line in raw]}

    def split(mark: str, aligned: bool, most: int | None = None) -> list[Record]:
        if aligned not in lines:
            lines[True] = [single_spaced(line.encode()).decode() for line in lines[False]]
        return _records(lines[aligned], skipped, mark, most)

    given = reading.separator
    ways = [way for way in _DELIMITERS if given in (None, way[0])] or [(str(given), False)]
    if len(ways) > 1:
        ways.sort(
            key=lambda way: _merit(split(way[0], way[1], JUDGED), way[0], wanted), reverse=True
        )
    if not (records := split(*ways[0])):
        raise ValueError(
            f"{file.path} has no rows" + f" after the {skipped} skipped" * (skipped > 0)
        )
    width = _usual_width(records[:JUDGED])[1]
    for record in records[:TITLES]:  # numpy.savetxt writes its header as a comment
        if record.cells[0] in ("#", "%", "//") and len(record.cells) == width + 1:
            del record.cells[0]
    return Head(file, raw, offset, *ways[0], records, width)


def single_spaced(data: bytes) -> bytes:
    """Whole lines of an aligned table, with one space between their cells."""
    cells = _ALIGNED_CELL.findall if b'"' in data else bytes.split
    return b"".join([b" ".join(cells(line)) + b"\n" for line in data.splitlines()])


def _records(lines: list[str], skipped: int, delimiter: str, most: int | None) -> list[Record]:
    """Those that are not blank, up to any that cannot be split."""
    reader, records, first = csv.reader(lines[skipped:], delimiter=delimiter), [], skipped
    with suppress(csv.Error):  # a wide line under the wrong delimiter is one enormous cell
        for cells in islice(reader, most):
            records.append(Record(list(map(trimmed, cells)), first, skipped + reader.line_num))
            first = records[-1].stop
    return [record for record in records if any(record.cells)]


def _usual_width(records: list[Record]) -> tuple[int, int]:
    """How many records have the commonest number of cells, and that number."""
    widths = Counter(len(record.cells) for record in records)
    return max(((count, width) for width, count in widths.items()), default=(0, 0))


def _merit(records: list[Record], mark: str, wanted: Collection[str]) -> tuple[float, ...]:
    """Of a delimiter: whether it sets a wanted name apart, and how regular it makes the rows."""
    divided = [record for record in records if len(record.cells) > 1]
    count, width = _usual_width(divided)
    names = any(cell in wanted for record in divided[:TITLES] for cell in record.cells)
    regular = count / max(len(records), 1)
    if mark != " ":
        return names, regular, width
    # Most text has spaces, so they are the last resort: never for one column of words.
    if not divided or any(" ".join(record.cells) in wanted for record in records[:TITLES]):
        return (-1,)
    first, last = divided[0].cells, divided[-1].filled
    is_table = len(divided) == len(records) or not any(map(is_number, first))
    numbers = sum(map(is_number, last)) > 1 and not set(";\t|") & set("".join(last))
    is_table &= not all(is_number(" ".join(r.cells)) for r in divided[1:])  # such as 1 234 567
    fits = 2 * count > len(records) and (names or (is_table and numbers))
    # Two in a row may enclose an empty cell, but not in the header.
    return names / 2 if fits else -1, regular, -first[1:-1].count("")
