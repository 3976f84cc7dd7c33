"""Parquet and Feather files. A rank reads only the batches with its rows, in the columns asked."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from psfit.io.names import Names
from psfit.io.readers.arrow import kind_of, numbers_of, plain, text_of, typed
from psfit.io.readers.files import named_damage
from psfit.io.readers.source import BlockSource, Request, Source
from psfit.io.readers.splitting import own_ranges
from psfit.io.table import Places, Table, level_name

# A column being read holds a page, unpacked and not, and a dictionary: each up to about this.
_PAGE_BYTES, _PAGES = 1 << 20, 3
_BUFFER = 1 << 16
# Rows enough to see whether their cells repeat.
_SAMPLE = 1 << 17
_READABLE = "text", "number", "float32", "empty", "dates", "durations"


class _Parquet:
    """`heights` are those of the row groups."""

    def __init__(self, path: str) -> None:
        self._file = pq.ParquetFile(
            path, buffer_size=_BUFFER, pre_buffer=False, page_checksum_verification=True
        )
        self.schema, about = self._file.schema_arrow, self._file.metadata
        self.heights = [about.row_group(group).num_rows for group in range(about.num_row_groups)]

    def batches(self, group: int, columns: list[str], height: int) -> Iterator[Any]:
        yield from self._file.iter_batches(height, [group], columns)


class _Feather:
    """Arrow's own format. A stream, or version 1, has no index of its batches and is read whole."""

    def __init__(self, path: str) -> None:
        self._path, self._whole = path, None
        if (start := pa.OSFile(path).read(6)) == b"ARROW1":
            self.schema, first = self._reader([]).schema, self._reader([0])
            self.heights = [len(first.get_batch(i)) for i in range(first.num_record_batches)]
            return
        if start.startswith(b"FEA1"):
            from pyarrow.feather import read_table

            self._whole = read_table(path, memory_map=True)
        else:
            self._whole = pa.ipc.open_stream(pa.memory_map(path)).read_all()
        self.schema, self.heights = self._whole.schema, [len(self._whole)]

    def _reader(self, fields: list[int]) -> Any:
        options = pa.ipc.IpcReadOptions(included_fields=fields)
        return pa.ipc.open_file(pa.OSFile(self._path), options=options)

    def batches(self, group: int, columns: list[str], height: int) -> Iterator[Any]:
        if (table := self._whole) is None:
            fields = sorted(map(self.schema.get_field_index, columns)) or [0]
            table = pa.Table.from_batches([self._reader(fields).get_batch(group)])
        for batch in table.select(columns).to_batches(height):
            batch.validate(full=True)  # Arrow trusts the offsets in a file
            yield batch


_FILES: dict[str, type[_Parquet | _Feather]] = {"parquet": _Parquet, "feather": _Feather}


def whole_table(path: str, kind: str) -> Any:
    """All of a file, as Arrow's table."""
    with named_damage(path):
        file = _FILES[kind](path)
        groups = (file.batches(i, file.schema.names, n) for i, n in enumerate(file.heights) if n)
        return pa.Table.from_batches((batch for group in groups for batch in group), file.schema)


def open_columnar(request: Request, kind: str) -> Source:
    """Collective."""
    kinds, index, heights, tallest = request.comm.from_rank_0(lambda: _survey(request.paths, kind))
    folders = {
        name: typed(list(map(values.get, request.paths)), name in request.text)
        for name, values in request.partitions.items()
        if name not in kinds
    }
    kinds |= {name: kind_of(values.type) for name, values in folders.items()}
    ranges = own_ranges(heights, request.comm)
    column_bytes = _PAGES * min(8 * tallest, _PAGE_BYTES) + _BUFFER
    unread = (name for name in index if request.reads(name) and name not in request.wanted)
    return Columnar(
        request,
        Names(kinds).without(index),
        text={*request.text, *(name for name in kinds if kinds[name] == "text")},
        extras=index,
        notes=[f"left out {name!r}, the frame's index" for name in unread],
        in_days={name: kinds[name] for name in kinds if kinds[name] in ("dates", "durations")},
        about_names=". If the variables are in rows, give --transpose",
        n_rows=sum(len(rows) for _, rows in ranges),
        widest=max(8, 2 * request.budget.block // column_bytes),
        by_columns=True,
        kind=kind,
        ranges=ranges,
        kinds=kinds,
        folders=folders,
    )


def _survey(paths: list[str], kind: str) -> tuple[dict[str, str], list[str], list[int], int]:
    """Each column's kind, any pandas index, each file's rows, and the most in a row group."""
    kinds: dict[str, str] = {}
    heights, tallest = [], 0
    for path in paths:
        with named_damage(path):
            file = _FILES[kind](path)
        schema, pandas = file.schema, file.schema.pandas_metadata or {}
        heights.append(sum(file.heights))
        tallest = max([tallest, *file.heights])
        categories = {
            c["name"] for c in pandas.get("columns", ()) if c["pandas_type"] == "categorical"
        }
        own = {
            field.name: kind_of(field.type, field.name in categories)
            for field in schema
            if not re.fullmatch(r"__index_level_\d+__", field.name)  # an index of pandas
        }
        if len(set(schema.names)) < len(schema.names):
            raise ValueError(f"{path} has several columns of the same name")
        if kinds and (odd := sorted(own.keys() ^ kinds.keys())):
            raise ValueError(f"{path} and {paths[0]} differ in the column {odd[0]!r}")
        for name, held in own.items():
            both = {held, kinds.get(name, held)} - {"empty"}
            if len(both) > 1 and both != {"number", "float32"}:
                raise ValueError(
                    f"column {name!r} is {held} in {path}, but {kinds[name]} before it"
                )
            kinds[name] = max(both, default="empty")
    index = pandas.get("index_columns", [])
    return kinds, [name for name in kinds if name in index], heights, tallest


@dataclass(eq=False, kw_only=True)
class Columnar(BlockSource):
    """See `BlockSource`."""

    kind: str
    #: The positions of this rank's files, each with its rows.
    ranges: list[tuple[int, range]]
    kinds: dict[str, str]
    #: The columns in the names of folders, with a cell for each file.
    folders: dict[str, Any]

    #: The latest file, since opening a wide one takes longer than reading some of its columns.
    _opened: tuple[int, Any] = (-1, None)

    def precision(self, names: Names) -> Any:
        kinds = {self.kinds[name] for name in names if name not in self.text}
        return np.float32 if kinds == {"float32"} else np.float64

    def blocks(self, names: Names) -> Iterator[Table]:
        for name in (name for name in names if self.kinds[name] not in _READABLE):
            raise ValueError(
                f"column {name!r} holds values of the type {self.kinds[name]:.80}: exclude it, or "
                "turn it into numbers or strings"
            )
        numeric, precision = list(names.without(self.text)), self.precision(names)
        for index, rows in self.ranges:
            self.request.require_unchanged(path := self.request.paths[index])
            spelled = partial(self._spelled, path)
            with named_damage(path):
                for start, batch in self._batches(index, rows, names):
                    places = Places.within(path, start + 1 + np.arange(batch.num_rows))
                    texts = {n: text_of(batch[n], spelled) for n in names if n in self.text}
                    yield Table(names, numbers_of(batch, numeric, precision), texts, places)

    def varied_text(self) -> list[str]:
        return [name for name, kind in self.kinds.items() if kind == "text"]

    def written_cells(self, name: str) -> Iterator[Any]:
        for index, rows in self.ranges:
            with named_damage(self.request.paths[index]):
                for _, batch in self._batches(index, rows, Names([name])):
                    array = plain(batch[name])
                    array = array.cast(pa.string()) if kind_of(array.type) != "text" else array
                    yield from (array[i : i + _SAMPLE] for i in range(0, len(array), _SAMPLE))

    def _spelled(self, path: str, cell: Any) -> str | None:
        if isinstance(cell, bytes):
            return self.request.text_of(cell, path)
        return level_name(cell) if cell == cell else None

    def _batches(self, index: int, rows: range, names: Names) -> Iterator[tuple[int, Any]]:
        """Record batches of these rows, each with the position of its first."""
        if self._opened[0] != index:
            self._opened = index, _FILES[self.kind](self.request.paths[index])
        file, stored = self._opened[1], list(names.without(self.folders))
        height, stop = max(1, self.request.budget.block // (16 * len(names) + 8)), 0
        for group, n_rows in enumerate(file.heights):
            start, stop = stop, stop + n_rows
            for batch in file.batches(group, stored, height) if rows.start < stop else ():
                first, last = max(rows.start - start, 0), min(rows.stop - start, batch.num_rows)
                for name in (name for name in self.folders if name in names):
                    batch = batch.append_column(
                        name, pa.repeat(self.folders[name][index], len(batch))
                    )
                if first < last:
                    yield start + first, batch.slice(first, last - first)
                if (start := start + batch.num_rows) >= rows.stop:
                    return
