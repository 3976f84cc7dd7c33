"""A table with its variables in rows, as the CSV file that has them in columns."""

import math
import re
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from psfit.io.readers.cells import Spelling, is_number
from psfit.io.readers.columnar import whole_table
from psfit.io.readers.csv_chunks import Splitter
from psfit.io.readers.dialect import Dialect
from psfit.io.readers.files import BREAK, TextFile, named_damage
from psfit.io.readers.head import head_of
from psfit.io.readers.options import Reading
from psfit.io.readers.source import Request
from psfit.io.readers.splitting import Piece
from psfit.kernels.memory import require_room

_CHUNK_BYTES = 1 << 25
# The cells are held as Arrow's columns, as lines, and as those lines end to end.
_COPIES = 3
# A byte that no text has.
_GAP = b"\x1f"


def of_text(file: TextFile, reading: Reading, request: Request) -> tuple[TextFile, Reading]:
    """The header, which names the samples, is left out unless its first cell is asked for."""
    head = head_of(file, reading, request, request.wanted)
    header, width = head.records[0], head.width
    if reading.header and reading.skip_rows is None:
        wide = (record for record in head.records if len(record.cells) in (width - 1, width))
        header = next((r for r in wide if len(r.filled) > min(width / 2, width - 2)), header)
    n_skipped = header.first
    if reading.header and header.cells[0] not in request.wanted:
        n_skipped = header.stop
        repeats = len(set(header.cells)) < len(header.cells)
        if header is not head.records[0] or repeats or any(map(is_number, header.cells)):
            said = f"took {head.place(header)} as the names of the samples"
            request.remark(f"{said}; --no-header and --skip-rows change that", file.path)

    remedy = "Save it with the variables in columns, or as a matrix in .npy"
    require_room(_COPIES * file.size(), f"transposing {file.path}", remedy, request.budget.total)
    names, spelling = list(map(str, range(width))), Spelling.of(".", False, (), False)
    dialect = Dialect.below(head, n_skipped, names=names, spelling=spelling, wordy=frozenset())
    split = Splitter(dialect, replace(request, every_row=False), set(names), names)
    chunks = Piece(dialect, dialect.start, math.inf, dialect.line).chunks(_CHUNK_BYTES)
    with named_damage(file.path):
        batches = [batch for batch, _ in map(split, chunks) if batch]
    if not batches:
        raise ValueError(f"{file.path} has no rows below its header")
    # Only a semicolon says anything, namely about the decimal mark.
    delimiter = ";" if head.delimiter == ";" else "\t"
    # R writes no cell above the names of the rows.
    labels = dict(zip(names[:0:-1], header.cells[::-1] * reading.header, strict=False))
    unwanted = {name: label for name, label in labels.items() if label in request.exclude}
    table = pa.Table.from_batches(batches).drop_columns(list(unwanted))
    turned, reading = _turned(table, delimiter, file, reading)
    return replace(turned, left_out=frozenset(unwanted.values())), reading


def of_columnar(path: str, kind: str, request: Request) -> tuple[TextFile, Reading]:
    """The variables' names are the frame's index, or else the first column."""
    table = whole_table(path, kind)
    index = (table.schema.pandas_metadata or {}).get("index_columns", [])
    first = next((n for n in index if n in table.column_names), table.column_names[0])
    unwanted = frozenset(request.exclude).intersection(table.column_names) - {first}
    columns = [table[first], *table.drop_columns([first, *unwanted]).columns]
    if pa.types.is_floating(columns[0].type):
        raise ValueError(f"the first column of {path} must name the variables, but holds numbers")
    with named_damage(path):
        exact = (c.cast(pa.float64()) if pa.types.is_floating(c.type) else c for c in columns)
        written = [column.cast(pa.large_string()).fill_null("") for column in exact]
    table = pa.table(written, list(map(str, range(len(written)))))
    turned, reading = _turned(table, "\t", TextFile(path, typed=True), request.reading)
    return replace(turned, left_out=unwanted), reading


def _turned(
    table: Any, delimiter: str, file: TextFile, reading: Reading
) -> tuple[TextFile, Reading]:
    """Each column becomes a line."""
    lines, mark, gap = [], delimiter.encode(), pa.scalar(_GAP, pa.large_binary())
    for column in table.columns:
        cells = column.cast(pa.large_binary()).combine_chunks()
        line = pc.binary_join(pa.ListArray.from_arrays([0, len(cells)], cells), gap)[0].as_py()
        if re.search(rb'["\r\n%b]' % mark, line):
            line = re.sub(rb"\r\n?|\n", BREAK.encode(), line.replace(b'"', b'""'))
            line = b'"%b"' % line.replace(_GAP, b'"%b"' % _GAP)
        lines.append(line.replace(_GAP, mark) + b"\n")
    turned = TextFile(
        file.path, content=b"".join(lines), unit="sample", first_line=0, typed=file.typed
    )
    return turned, replace(reading, delimiter=delimiter, skip_rows=0, header=True)
