"""How a CSV file is written: its columns, and the way in which it spells numbers."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from psfit.io.readers.cells import Spelling, evidence, is_amount, is_number
from psfit.io.readers.head import Head
from psfit.io.readers.header import header_of
from psfit.io.readers.options import Reading
from psfit.io.readers.source import Request
from psfit.io.readers.splitting import Body
from psfit.io.times import days_of


@dataclass(frozen=True, eq=False, kw_only=True)
class Dialect(Body):
    """How one file is written."""

    delimiter: str
    aligned: bool
    bytes_per_row: float
    #: One for each cell of a row; "" for a column without a name.
    names: list[str]
    spelling: Spelling
    #: The columns in which the first rows have a word, and those in which all words are dates.
    wordy: frozenset[str]
    dated: frozenset[str] = frozenset()
    #: The others in which most of the first rows have a word of their own, or that must be text.
    varied: frozenset[str] = frozenset()

    @classmethod
    def below(cls, head: Head, n_lines: int, **fields: Any) -> "Dialect":
        """That of the rows after the first lines."""
        return cls(
            file=head.file,
            start=head.offset + sum(map(len, head.lines[:n_lines])),
            line=n_lines + head.file.first_line,
            delimiter=head.delimiter,
            aligned=head.aligned,
            bytes_per_row=sum(map(len, head.lines)) / len(head.lines),
            **fields,
        )


def dialect_of(
    head: Head, reading: Reading, request: Request, wanted: Collection[str], usual: str | None
) -> Dialect:
    """`wanted` columns help to find the header, and `usual` is the decimal mark of other shards."""
    file, records, missing = head.file, head.records, reading.missing_numbers
    names, stop = [f"x{position}" for position in range(head.width)], records[0].first
    if reading.header:
        names, stop, records = header_of(head, reading, request, wanted)
        for line in head.lines[:stop]:
            request.text_of(line, file)
    rows = [record.cells for record in records if len(record.cells) == len(names)]
    for position, name in enumerate(names):
        if not name and any(row[position] for row in rows):
            said = f"left out column {position + 1} of {file.path}, which has no name"
            request.remark(said, file.path)
    columns = {
        name: [cell for cell in cells if cell not in missing]
        for name, *cells in zip(names, *rows, strict=True)
        if name and request.reads(name) and name not in request.text
    }
    decimal, unsure = reading.decimal, "," if head.delimiter == ";" else "."
    if decimal is None and not file.typed:
        decimal = _decimal_mark(columns, head, usual, request)
    spelling = Spelling.of(decimal or unsure, bool(decimal), reading.na_values, reading.default_na)
    wordy = frozenset(n for n, cells in columns.items() if None in map(spelling.number, set(cells)))
    dated = frozenset(name for name in wordy if None not in map(days_of, columns[name]))
    varied = frozenset(
        n for n in wordy - dated if 2 * sum(not is_amount(x) for x in set(columns[n])) > len(rows)
    )
    return Dialect.below(
        head,
        stop,
        names=names,
        spelling=spelling,
        wordy=wordy,
        dated=dated,
        varied=varied.union(set(names).intersection(request.text)),
    )


def _decimal_mark(
    columns: Mapping[str, Collection[str]], head: Head, usual: str | None, request: Request
) -> str | None:
    """The mark that the columns of numbers prove, or else the `usual` one.

    A cell like 1,234 proves nothing. It is refused unless other cells settle it, and also if they
    make it a fraction in a column that otherwise holds whole numbers below 1,000.
    """
    numeric = {n: set(xs) for n, xs in columns.items() if 2 * sum(map(is_number, xs)) > len(xs)}
    found = {name: evidence(cells) for name, cells in numeric.items()}
    votes = sum((own for own, _ in found.values()), Counter())
    decimal = max(".,", key=votes.__getitem__) if votes else usual
    for name, (own, doubtful) in found.items():
        for mark, cell in doubtful.items() if not own else ():
            if decimal not in (None, mark):
                said = f"took the {mark!r} in {cell!r}, column {name!r}, to group thousands"
                request.remarks.setdefault("thousands", f"{said}; --decimal changes that")
                continue
            # Semicolons go with decimal commas, so only there is a point in doubt.
            wholes = {len(x) for x in (cell.lstrip("-") for cell in numeric[name]) if x.isdigit()}
            if (mark == "," or head.delimiter == ";") and (not decimal or max([0, *wholes]) == 3):
                raise ValueError(
                    f"{cell!r} in column {name!r} of {head.file.path} may have a decimal mark or a "
                    "thousands separator. Say which is the decimal mark, with --decimal . or "
                    "--decimal ,"
                )
    return decimal
