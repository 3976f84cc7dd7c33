"""Reading one rank's share of a CSV file."""

import os
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as pv

from psfit.comm.base import Communicator
from psfit.io.table import Column, Table, Text, require_columns
from psfit.kernels.arrays import Floats, Mask

MISSING = frozenset({"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null"})
# A column in which at least this share of the cells are numbers is numeric, with bad cells.
_MOSTLY_NUMBERS = 0.9
# A block must hold a whole row, and rows can have a great many columns.
_READ = pv.ReadOptions(block_size=1 << 23, use_threads=False)


@dataclass(frozen=True, eq=False)
class Share:
    """This rank's rows, numbered from 1 after the header."""

    table: Table
    target: np.ndarray | None
    #: Rows of the whole file that had no target.
    dropped: int


def read_csv(
    path: str | os.PathLike[str],
    comm: Communicator,
    *,
    target: str | None = None,
    only: Collection[str] | None = None,
    exclude: Collection[str] = (),
    text: Collection[str] = (),
) -> Share:
    """This rank's consecutive share of the rows, with types agreed across ranks. Collective.

    Every rank streams through the file, and keeps only its own rows.
    """
    path = os.fspath(path)
    with comm.agreed(), _named_errors(path):
        header = _header(path)
        require_columns([] if target is None else [target], header, "target")
        require_columns([*(only or ()), *exclude, *text], header)
        names = [
            name
            for name in (header if only is None else only)
            if name not in exclude or name == target
        ]
        start, cells = _own_rows(path, header, names, comm)
        kept = np.ones(cells.num_rows, dtype=bool)
        raw = {name: _parse(cells[header[name]], name in text) for name in names}
        if target is not None:
            kept = ~_missing(raw[target])
            raw = {name: column[kept] for name, column in raw.items()}
    rows = start + 1 + np.flatnonzero(kept)
    dropped = int(comm.sum(np.array([float(len(kept) - len(rows))]))[0])

    is_text = _agree_on_text(path, raw, rows, text, comm)
    with comm.agreed():
        columns: dict[str, Column] = {}
        for name, column in raw.items():
            if name in is_text and not isinstance(column, Text):
                column = _text(cells[header[name]])[kept]
            elif name not in is_text and isinstance(column, Text):
                column = _numbers_of(column)
            columns[name] = column
        y = None if target is None else _target(columns.pop(target), target, rows)
    return Share(Table(columns, rows), y, dropped)


@contextmanager
def _named_errors(path: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowInvalid, UnicodeDecodeError) as error:
        cause = "it is not UTF-8 text" if "utf" in str(error).lower() else f"{error!s:.300}"
        raise ValueError(f"{path} cannot be read as CSV: {cause}") from error


def _header(path: str) -> dict[str, str]:
    """Each column's name without stray spaces, and as the file spells it."""
    if not os.path.exists(path):
        raise FileNotFoundError(f"{path}: no such file")
    if not os.path.isfile(path):
        raise ValueError(f"{path} is not a regular file")
    with pv.open_csv(path, _READ, pv.ParseOptions(newlines_in_values=True)) as reader:
        names = reader.schema.names
    if len(names) == 1 and any(mark in names[0] for mark in ";\t|"):
        raise ValueError(f"{path} does not separate its columns with commas")
    for name, count in Counter(name.strip() for name in names).items():
        if count > 1:
            raise ValueError(f"{path} has {count} columns named {name!r}")
    return {name.strip(): name for name in names}


def _batches(path: str, names: list[str], n_columns: int) -> Iterator[Any]:
    # Read as text: a type guessed from one block of the file may not suit the next.
    convert = pv.ConvertOptions(
        column_types=dict.fromkeys(names, pa.string()),
        include_columns=names,
        null_values=sorted(MISSING),
        strings_can_be_null=True,
    )
    # With a single column, an empty line is a missing cell.
    parse = pv.ParseOptions(newlines_in_values=True, ignore_empty_lines=n_columns > 1)
    with pv.open_csv(path, _READ, parse, convert) as reader:
        yield from reader


def _own_rows(
    path: str, header: dict[str, str], names: list[str], comm: Communicator
) -> tuple[int, Any]:
    """The position of this rank's first row, and its rows as an Arrow table of text."""
    spelled = [header[name] for name in names] or list(header.values())[:1]
    start, stop = 0, np.iinfo(np.int64).max
    if comm.size > 1:
        total = sum(batch.num_rows for batch in _batches(path, spelled[:1], len(header)))
        start, stop = (total * rank // comm.size for rank in (comm.rank, comm.rank + 1))
    own, seen = [], 0
    for batch in _batches(path, spelled, len(header)):
        first, last = max(start - seen, 0), min(stop - seen, batch.num_rows)
        if first < last:
            own.append(batch.slice(first, last - first))
        seen += batch.num_rows
        if seen >= stop:
            break
    return start, pa.Table.from_batches(own, pa.schema([(name, pa.string()) for name in spelled]))


def _to_numpy(array: Any, dtype: Any, missing: float) -> np.ndarray:
    """Arrow's own conversion imports pandas, which takes longer than a small fit."""
    if not len(array):
        return np.empty(0, dtype)
    validity, data = array.buffers()
    cells = slice(array.offset, array.offset + len(array))
    values = np.frombuffer(data, dtype, cells.stop)[cells].copy()
    if array.null_count:
        valid = np.unpackbits(np.frombuffer(validity, np.uint8), bitorder="little")[cells]
        values[valid == 0] = missing
    return values


def _parse(cells: Any, as_text: bool) -> Column:
    if not len(cells):
        return np.empty(0)
    if not as_text:
        try:
            return _to_numpy(pc.cast(cells, pa.float64()).combine_chunks(), np.float64, np.nan)
        except pa.ArrowInvalid:
            pass
    return _text(cells)


def _text(cells: Any) -> Text:
    if not len(cells):
        return Text(np.empty(0, np.intp), [])
    coded = pc.dictionary_encode(pc.utf8_trim_whitespace(cells).combine_chunks())
    spelled = Text(_to_numpy(coded.indices, np.int32, -1), coded.dictionary.to_pylist())
    levels = [level for level in spelled.levels if level not in MISSING]
    return Text(spelled.recoded(levels), levels)


def _missing(column: Column) -> Mask:
    return column.codes < 0 if isinstance(column, Text) else np.isnan(column)


def _numbers_of(column: Text) -> Floats:
    """The cells as numbers, with NaN for those that are not."""

    def number(level: str) -> float:
        try:
            return np.nan if "_" in level else float(level)
        except ValueError:
            return np.nan

    return np.array([*map(number, column.levels), np.nan])[column.codes]


def _agree_on_text(
    path: str, raw: dict[str, Column], rows: np.ndarray, text: Collection[str], comm: Communicator
) -> set[str]:
    """The columns that are text, judged on all ranks' rows."""
    counts, first_word = np.zeros((2, len(raw))), {}
    for index, (name, column) in enumerate(raw.items()):
        filled = ~_missing(column)
        counts[0, index] = filled.sum()
        if isinstance(column, Text) and len(
            words := np.flatnonzero(filled & np.isnan(_numbers_of(column)))
        ):
            counts[1, index] = len(words)
            first_word[name] = (
                f"{column.levels[column.codes[words[0]]]!r:.60} at row {rows[words[0]]}"
            )
    is_text = set(text)
    with_words = [
        (name, n_words <= (1 - _MOSTLY_NUMBERS) * n_filled)
        for name, n_filled, n_words in zip(raw, *comm.sum(counts), strict=True)
        if n_words and name not in is_text
    ]
    with comm.agreed():
        for name, mostly_numbers in with_words:
            if mostly_numbers and name in first_word:
                raise ValueError(
                    f"column {name!r} of {path} holds numbers, but also {first_word[name]}. "
                    "Correct that cell, or declare the column as text (--text)"
                )
            is_text.add(name)
    return is_text


def _target(column: Column, name: str, rows: np.ndarray) -> np.ndarray:
    if isinstance(column, Text):
        return np.array(column.levels, dtype=str)[column.codes]
    if not np.isfinite(column).all():
        raise ValueError(
            f"target {name!r} is infinite at row {rows[np.argmin(np.isfinite(column))]}"
        )
    return column
