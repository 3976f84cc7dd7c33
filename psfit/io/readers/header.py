"""Finding a CSV file's header, below any titles and above any units."""

import re
from collections.abc import Collection

from psfit.io.readers.cells import is_amount, is_like_date, is_number
from psfit.io.readers.head import JUDGED, TITLES, Head, Record
from psfit.io.readers.options import Reading
from psfit.io.readers.source import Request

_REMEDY = "--no-header names the columns x0, x1, ...; --skip-rows N makes line N + 1 the header"
# What Markdown and databases draw under a header.
_RULE = re.compile(r":?[-=+]{3,}:?")


class _Rows:
    """The first records, judged by what they have in the columns where later ones have numbers."""

    def __init__(self, head: Head, missing: Collection[str]) -> None:
        self.width, self.missing = head.width, missing
        self.full = [r.cells for r in head.records[:JUDGED] if len(r.cells) == head.width]
        columns = (
            [x for x in xs if x not in missing] for xs in zip(*self.full[1:][-12:], strict=True)
        )
        self.numeric = [i for i, xs in enumerate(columns) if 2 * sum(map(is_number, xs)) > len(xs)]

    def _cells(self, record: Record) -> list[str]:
        columns = self.numeric if len(record.cells) == self.width else ()
        return [record.cells[i] for i in columns if record.cells[i] not in self.missing]

    def n_words(self, record: Record) -> int:
        """In those columns; 0 if there is a number among them."""
        cells = self._cells(record)
        return 0 if any(map(is_amount, cells)) else len(cells)

    def has_only_numbers(self, record: Record) -> bool:
        return len(record.cells) == self.width and all(map(is_number, self._cells(record)))

    def is_unlike_the_rest(self, record: Record) -> bool:
        """Whether no later row has any of its cells in the same column."""
        others = self.full[
            next(i for i, cells in enumerate(self.full) if cells is record.cells) + 1 :
        ]
        return not any(
            cell not in self.missing and any(cells[i] == cell for cells in others)
            for i, cell in enumerate(record.cells)
        )

    def words_recur(self, record: Record) -> bool:
        """Whether other rows have each of its words in the same column."""
        others = [cells for cells in self.full if cells != record.cells]
        return all(
            cell in self.missing
            or is_number(cell)
            or is_like_date(cell)
            or any(cells[i] == cell for cells in others)
            for i, cell in enumerate(record.cells)
        )


def header_of(
    head: Head, reading: Reading, request: Request, wanted: Collection[str]
) -> tuple[list[str], int, list[Record]]:
    """A name for each cell of a row, the position of the line after the header, and the rows."""
    records, path, rows = head.records, head.file.path, _Rows(head, reading.missing_numbers)
    place = 0 if reading.skip_rows is not None else _place(head, rows, wanted)
    header, records = records[place], records[place + 1 :]
    is_sure = reading.skip_rows is not None or any(
        cell.removeprefix("# ") in wanted and not is_number(cell) for cell in header.cells
    )
    if place:
        request.remark(f"took {head.place(header)} as the header", path)
    if not is_sure:
        _doubt(head, header, rows, request)

    unread = {*request.text, *request.exclude}
    rows.numeric = [i for i in rows.numeric if unread.isdisjoint(header.cells[i : i + 1])]
    stop, may_be_units = header.stop, is_sure
    while records:
        below = records[0]
        if may_be_units and rows.n_words(below) > 1 and rows.is_unlike_the_rest(below):
            may_be_units = False
            said = f"skipped {head.place(below)}, which has words where the others have numbers"
            request.remark(f"{said}: {below.filled[:3]!r:.80}", path)
        elif not all(map(_RULE.fullmatch, below.filled)) or below.cells[0] in reading.na_values:
            break
        stop, records = below.stop, records[1:]
    for other in records[:TITLES] if not is_sure else ():
        if rows.n_words(other) > 1 and other.cells != header.cells:
            raise ValueError(
                f"{head.place(header)} and {other.filled[:3]!r:.80} below it both look like a "
                f"header. If the first is a title, give --skip-rows {other.first}; if it is the "
                f"header, give --skip-rows {header.first}"
            )
    names = _names(header.cells, records, head.width)
    names[0] = names[0] if names[0] in wanted else names[0].removeprefix("# ")  # by savetxt
    return names, stop, records


def _place(head: Head, rows: _Rows, wanted: Collection[str]) -> int:
    """That of the first line of words that names a wanted column, or else is as wide as a row."""
    records, worded, numeric = head.records, [], []
    used = sum(map(any, zip(*rows.full, strict=True)))
    for place, record in enumerate(records[:JUDGED]):
        filled = record.filled
        unnamed_index = not record.cells[0] and len(filled) == used - 1
        if 2 * len(filled) <= used and not unnamed_index:  # a title, padded or not
            continue
        if len(record.cells) == head.width and any(map(is_number, filled)):
            numeric = [place]
            break
        worded.append(place)
    # A title may have a number in it, and so may a header.
    lower = [place for place, record in enumerate(records[:TITLES]) if rows.n_words(record)]
    naming = [
        place
        for place in [*worded, *numeric, *lower]
        if any(cell in wanted and not is_number(cell) for cell in records[place].cells)
        and not (place in numeric and worded and rows.has_only_numbers(records[place]))
    ]
    full = [place for place in worded if len(records[place].cells) == head.width]
    return [*naming, *full, *worded, *numeric, 0][0]


def _doubt(head: Head, header: Record, rows: _Rows, request: Request) -> None:
    """Refuse or point out a header that is like the rows below it."""
    filled, place = header.filled, head.place(header)
    if filled == list(map(str, range(len(filled)))):  # as pandas names the columns of a matrix
        return
    if all(map(is_number, filled)):
        raise ValueError(f"{place} holds numbers where the header should be. {_REMEDY}")
    if rows.has_only_numbers(header):
        if rows.words_recur(header) and len(rows.full) > 1:
            raise ValueError(f"{place} holds data where the header should be. {_REMEDY}")
        if any(map(is_number, filled)):
            said = (
                f"took {place} as the header, though it has numbers; --no-header keeps it as a row"
            )
            request.remark(said, head.file.path)


def _names(header: list[str], records: list[Record], width: int) -> list[str]:
    if len(header) == width + 1 and not header[-1]:
        return header[:-1]
    if len(header) == width - 1 and all(len(record.cells) == width for record in records):
        # Either the rows end in a delimiter, or they begin with their names, as R writes them.
        if not any(record.cells[-1] for record in records):
            return [*header, ""]
        if len({record.cells[0] for record in records}) == len(records) and not any(
            "." in record.cells[0] and is_number(record.cells[0]) for record in records
        ):
            return ["", *header]
    return header
