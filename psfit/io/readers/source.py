"""What every format offers."""

import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from psfit.comm.base import Communicator
from psfit.io.encoding import Origin
from psfit.io.joining import joined_places, joined_text
from psfit.io.names import Names, some_of
from psfit.io.readers.budget import Budget
from psfit.io.readers.files import TextFile, decoded
from psfit.io.readers.options import Reading
from psfit.io.table import Table
from psfit.io.times import UNITS


@dataclass(frozen=True, eq=False)
class Request:
    """The files, and all that is known before they are opened."""

    paths: list[str]
    comm: Communicator
    reading: Reading
    target: str | None
    #: Columns that should be there, those to be read as text, and those to leave out.
    wanted: Collection[str]
    text: Collection[str]
    exclude: Collection[str]
    budget: Budget
    n_threads: int
    #: Whether a row of bare delimiters is a row of missing cells, unless only such rows follow.
    every_row: bool
    #: Whether the rows go straight to a fit, so that small integers may keep their type.
    fits: bool = False
    #: The columns in the names of folders: for each, its value in each file that has one.
    partitions: Mapping[str, Mapping[str, str | None]] = field(default_factory=dict)
    #: What this rank assumed as it read, by topic. `Source.all_notes` gathers them.
    remarks: dict[str, str] = field(default_factory=dict)
    _stamps: dict[str, tuple[int, int]] = field(default_factory=dict)

    def reads(self, name: str) -> bool:
        """Whether a column is neither excluded nor missing from a list of those to keep."""
        return name not in self.exclude and (self.reading.columns is None or name in self.wanted)

    def remark(self, message: str, path: str) -> None:
        """Tell the user, once for all the files of which the same is true."""
        self.remarks.setdefault(message.replace(path, ""), message)

    def text_of(self, data: bytes, file: TextFile | str, *, remark: bool = True) -> str:
        """Some bytes of a text file, or of the file at a path, as text."""
        path, given = (file, self.reading.encoding) if isinstance(file, str) else (file.path, None)
        text, used = decoded(data, given)
        if remark and used not in ("utf-8", given and given.lower()):
            said = f"{path} is not {given or 'UTF-8'}, and was read as {used.title()}"
            said += f", as in {text.strip()!r:.60}; --encoding changes that"
            self.remarks.setdefault("encoding", said)
        return text

    def require_unchanged(self, path: str) -> None:
        """Refuse a file that has been written since this was first called for it."""
        now = os.stat(path)
        stamp = now.st_size, now.st_mtime_ns
        if self._stamps.setdefault(path, stamp) != stamp:
            raise ValueError(f"{path} has changed since it was first read")


@dataclass(eq=False)
class Source:
    """This rank's rows of some files. Opening one is collective."""

    request: Request
    #: The columns from which a model may choose, and others that can be asked for by name.
    features: Names
    extras: list[str] = field(default_factory=list)
    #: The columns that are text. A CSV file's are known only after `read`.
    text: set[str] = field(default_factory=set)
    #: The column to predict if none is named.
    target: str | None = None
    #: What was assumed, for the user to see.
    notes: list[str] = field(default_factory=list)
    #: A LIBSVM file's index of the first column.
    first_index: int | None = None
    #: The columns that count days: for each, "dates" or "durations".
    in_days: dict[str, str] = field(default_factory=dict)
    #: What to add to the refusal of a name that is not here, and to that of a missing value.
    about_names: str = ""
    about_missing: str = ""

    def all_remarks(self) -> dict[str, str]:
        """On each topic, that of the first rank that has one. Collective."""
        merged: dict[str, str] = {}
        for remarks in self.request.comm.collect(self.request.remarks):
            merged |= {topic: text for topic, text in remarks.items() if topic not in merged}
        return merged

    def all_notes(self, groups: list[Names]) -> list[str]:
        """Once these columns have been read. Collective."""
        notes = [*self.notes, *self.all_remarks().values()]
        read = [n for n in self.in_days if n not in self.text and any(n in g for g in groups)]
        for kind, unit in UNITS.items():
            if names := [name for name in read if self.in_days[name] == kind]:
                notes.append(f"read the {kind} in {some_of(names)} as {unit}")
        return notes

    def counting(self, fitted: Origin, names: Names) -> Self:
        """The same rows, with any variants among `names` counted as they were `fitted`."""
        return self

    def all_names(self) -> Names:
        """Every column that can be asked for."""
        return Names([*self.extras, *self.features]) if self.extras else self.features

    def read(self, groups: list[Names]) -> list[Table]:
        """A table of each group of columns. Collective."""
        raise NotImplementedError

    def varied_text(self) -> list[str]:
        """The text columns that may be identifiers, if `written_cells` is offered."""
        return []

    def written_cells(self, name: str) -> Iterator[Any]:
        """This rank's cells of such a column, as Arrow's arrays of strings or bytes."""
        raise NotImplementedError


@dataclass(eq=False, kw_only=True)
class BlockSource(Source):
    """Dense rows that are counted beforehand, and read a block at a time."""

    n_rows: int
    #: Whether `blocks` can be run again and again in little memory, and for how many columns.
    streams: bool = True
    widest: int | None = None
    #: Whether reading some columns is cheaper than reading all.
    by_columns: bool

    def blocks(self, names: Names) -> Iterator[Table]:
        """These columns, a block of rows at a time."""
        raise NotImplementedError

    def precision(self, names: Names) -> Any:
        """The type of number that holds these columns."""
        raise NotImplementedError

    def strips(self, names: Names) -> list[Names]:
        """These columns, in runs that may be read at once."""
        if not self.widest or len(names) <= self.widest:
            return [names]
        listed, step = list(names), self.widest
        return [Names(listed[start : start + step]) for start in range(0, len(listed), step)]

    def table(self, names: Names) -> Table:
        """These columns in memory."""
        shape, first, texts = (self.n_rows, len(names.without(self.text))), 0, {}
        numbers = np.empty(shape, self.precision(names), "F" if self.by_columns else "C")
        for strip in self.strips(names):
            blocks, start, last = [], 0, first + len(strip.without(self.text))
            for block in self.blocks(strip):
                numbers[start : (start := start + block.shape[0]), first:last] = block.numbers
                blocks.append(replace(block, numbers=None))
            for name in (name for name in self.text if name in strip):
                texts[name] = joined_text([block.texts[name] for block in blocks])
            first = last
        return Table(names, numbers, texts, joined_places([block.places for block in blocks]))

    def read(self, groups: list[Names]) -> list[Table]:
        with self.request.comm.agreed():
            return [self.table(names) for names in groups]


@dataclass(eq=False, kw_only=True)
class Loaded(Source):
    """A sparse matrix, and the columns that go with it. It is read as it is opened."""

    matrix: Table
    others: Table

    def read(self, groups: list[Names]) -> list[Table]:
        with self.request.comm.agreed():
            return [self._table(names) for names in groups]

    def _table(self, names: Names) -> Table:
        if names is self.features or (len(names) and all(name in self.features for name in names)):
            return self.matrix.only(names).with_text(self.text)
        parts = {n: (self.others if n in self.extras else self.matrix).cells(n) for n in names}
        return Table.of(parts, self.matrix.places).with_text(self.text)
