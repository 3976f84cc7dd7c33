"""From a chunk of a CSV file to tables. Arrow parses it; only an untidy chunk is looked into."""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv as pv

from psfit.io.names import Names
from psfit.io.readers import records
from psfit.io.readers.arrow import numbers_of, text_of
from psfit.io.readers.cells import trimmed
from psfit.io.readers.dialect import Dialect
from psfit.io.readers.head import single_spaced
from psfit.io.readers.records import Chunk
from psfit.io.readers.source import Request
from psfit.io.table import Column, Places, Table, Text
from psfit.io.times import days_of
from psfit.kernels.arrays import Indices

# After this many columns of a chunk have failed as numbers, all are taken as they are written.
_FAILURES = 6
_REMEMBERED_CELLS = 1 << 16
_MOMENT = pa.timestamp("us")


class Splitter:
    """Gives the `wanted` columns as floats or dates; as bytes if they are `written`, or fail."""

    def __init__(
        self, dialect: Dialect, request: Request, wanted: Collection[str], written: Collection[str]
    ) -> None:
        self._dialect, self._request = dialect, request
        self._keys = {name: str(i) for i, name in enumerate(dialect.names) if name in wanted}
        #: Threads only ever add to it.
        self._written = {*written, *(dialect.wordy - dialect.dated)}

    def __call__(self, chunk: Chunk) -> tuple[Any, Indices]:
        """A record batch, or None if every row is blank; and each row's line."""
        data = single_spaced(chunk.data) if self._dialect.aligned else chunk.data
        lines = chunk.line + np.arange(chunk.n_lines)
        batch = self._converted(data, None)
        if not batch or batch.num_rows != len(lines) or self._may_have_blank_rows(batch):
            kept, lines = self._without_blank_rows(data, chunk)
            if not batch or kept is not data:
                batch = self._converted(kept, lines) if kept else None
        return batch and batch.rename_columns(list(self._keys) or [""]), lines

    def _converted(self, data: bytes, lines: Indices | None) -> Any:
        """If a row has another width: an error, or None if the rows' `lines` are not known yet."""
        dialect, failures = self._dialect, 0
        keys = list(map(str, range(len(dialect.names))))
        reading = pv.ReadOptions(column_names=keys, block_size=len(data) + 2, use_threads=False)
        parsing = pv.ParseOptions(
            delimiter=dialect.delimiter, newlines_in_values=True, ignore_empty_lines=len(keys) > 1
        )
        while True:
            types = {
                key: pa.binary()
                if name in self._written or failures >= _FAILURES
                else _MOMENT
                if name in dialect.dated
                else pa.float64()
                for name, key in self._keys.items()
            } or {"0": pa.binary()}
            converting = pv.ConvertOptions(
                column_types=types,
                include_columns=list(types),
                null_values=sorted(dialect.spelling.missing_number),
                decimal_point=dialect.spelling.decimal,
            )
            try:
                table = pv.read_csv(pa.BufferReader(data), reading, parsing, converting)
                return next(iter(table.combine_chunks().to_batches()), None)
            except pa.ArrowInvalid as error:
                if failures < _FAILURES and (
                    column := re.match(r"In CSV column #(\d+)", str(error))
                ):
                    self._written.add(dialect.names[int(column[1])])
                    failures += 1
                elif lines is None:
                    return None
                elif row := re.search(
                    r"Row #(\d+): Expected \d+ columns, got (\d+): (.*)", str(error)
                ):
                    raise self._ragged(lines[int(row[1]) - 1], int(row[2]), row[3]) from None
                else:
                    raise

    @staticmethod
    def _may_have_blank_rows(batch: Any) -> bool:
        return all(column.null_count or column.type == pa.binary() for column in batch.columns)

    def _without_blank_rows(self, data: bytes, chunk: Chunk) -> tuple[bytes, Indices]:
        """And the line of each other row."""
        mark, width = self._dialect.delimiter, len(self._dialect.names)
        codes, ends = np.frombuffer(data, np.uint8), records.record_ends(data, mark)
        starts = np.append(0, ends[:-1])
        lines = chunk.line + np.searchsorted(np.flatnonzero(records.line_ends(data)), starts)
        has_content = np.ones(256, dtype=bool)
        has_content[list(f' \t\r\n\x1a"{mark}'.encode())] = False
        kept = np.logical_or.reduceat(has_content[codes], starts)
        if self._request.every_row or width == 1:
            before_end = np.logical_or.accumulate(kept[::-1])[::-1] | (not chunk.last)
            for row in np.flatnonzero(before_end & ~kept):
                kept[row] = data.count(mark.encode(), starts[row], ends[row]) == width - 1
        return data if kept.all() else codes[np.repeat(kept, ends - starts)].tobytes(), lines[kept]

    def _ragged(self, line: int, n_cells: int, text: str) -> ValueError:
        dialect, shown = self._dialect, text.strip()
        remedy = "If the delimiter or the header was misjudged, give --delimiter or --skip-rows"
        if dialect.delimiter == " ":
            remedy = "Between spaces, a cell with a space needs quotes, and a missing one NA"
        elif n_cells > len(dialect.names):
            remedy = f"A cell with {dialect.delimiter!r} in it needs quotes. {remedy}"
        return ValueError(
            f"line {line} of {dialect.file.path} has {n_cells} cell{'s' * (n_cells > 1)}, but the "
            f"table has {len(dialect.names)} columns: {shown[:50]!r}{'...' * (len(shown) > 50)}. "
            f"Correct or delete that line. {remedy}"
        )


class ChunkParser:
    """A column comes back as text if it is in `text`, or has a word in this chunk."""

    def __init__(
        self,
        dialect: Dialect,
        request: Request,
        groups: list[Names],
        text: Collection[str],
        dated: Collection[str],
    ) -> None:
        self._dialect, self._groups, self._text, self._dated = dialect, groups, text, dated
        wanted, file = {name for names in groups for name in names}, dialect.file
        self._split = Splitter(dialect, request, wanted, [*text, *(dialect.dated ^ set(dated))])
        self._constants = {
            name: (values.get(file.path) or "").encode()
            for name, values in request.partitions.items()
            if name in wanted and name not in dialect.names
        }
        self._cell = lru_cache(_REMEMBERED_CELLS)(lambda raw: trimmed(request.text_of(raw, file)))
        #: The columns that were taken as they are written, each with a word for a missing value.
        self.missing_words = set[tuple[str, str]]()

    def __call__(self, chunk: Chunk) -> list[Table]:
        """A table for each group, or none if every row is blank."""
        batch, lines = self._split(chunk)
        if not batch:
            return []
        for name, value in self._constants.items():
            batch = batch.append_column(name, pa.repeat(value, len(lines)))
        places = Places.within(self._dialect.file.path, lines, self._dialect.file.unit)
        return [self._table(batch, names, places) for names in self._groups]

    def _table(self, batch: Any, names: Names, places: Places) -> Table:
        types = dict(zip(batch.schema.names, batch.schema.types, strict=True))
        texts = {n: self._text_of(n, batch[n]) for n in names if types[n] == pa.binary()}
        numbers = numbers_of(batch, list(names.without(texts)), np.float64, by_rows=True)
        found = {n: self._as_numbers(n, text) for n, text in texts.items() if n not in self._text}
        converted = {name: cells for name, cells in found.items() if not isinstance(cells, Text)}
        return Table(names, numbers, texts, places).with_columns(converted)

    def _text_of(self, name: str, array: Any) -> Text:
        text, missing = text_of(array, self._cell), self._dialect.spelling.missing
        if absent := missing.intersection(text.levels):
            self.missing_words.update((name, word) for word in absent if word)
            return Text.spelled(text.codes, [None if x in absent else x for x in text.levels])
        return text

    def _as_numbers(self, name: str, text: Text) -> Column:
        """The numbers or days, if there is no other word among them."""
        spelling, values = self._dialect.spelling, []
        read = days_of if name in self._dated else spelling.number
        for level in text.levels:
            if (value := np.nan if level in spelling.missing_number else read(level)) is None:
                return text
            values.append(value)
        return np.array([*values, np.nan])[text.codes]
