"""Named columns of numbers and text, whether they came from a file or a data frame."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from psfit.io.names import Names, require_columns
from psfit.kernels.arrays import Floats, Indices, Mask, is_sparse
from psfit.kernels.lazy import cached_property

# Entries that are examined at a time, so that no mask is as large as the table.
_BLOCK_ENTRIES = 1 << 20


def level_name(value: object) -> str:
    """A category as text, so that 1 and 1.0 are the same level."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


@dataclass(frozen=True, eq=False)
class Text:
    """Cell i is ``levels[codes[i]]``, or missing where the code is -1."""

    codes: Indices
    levels: list[str]
    #: Whether the levels have an order of their own, in which they are then listed.
    ordered: bool = False

    @classmethod
    def of(cls, column: "Column") -> "Text":
        """A column as text. Numbers become levels."""
        if isinstance(column, Text):
            return column
        numbers, codes = np.unique(column, return_inverse=True)
        return cls.spelled(codes, [None if x != x else level_name(x) for x in numbers.tolist()])

    @classmethod
    def spelled(
        cls, codes: Indices, spellings: Sequence[str | None], ordered: bool = False
    ) -> "Text":
        """Cells that are ``spellings[codes]``, of which some may be alike, or None for missing."""
        levels = [level for level in dict.fromkeys(spellings) if level is not None]
        return cls(_positions(spellings, levels)[codes], levels, ordered)

    def __getitem__(self, rows: Mask) -> "Text":
        return Text(self.codes[rows], self.levels, self.ordered)

    def strings(self) -> np.ndarray:
        """Every cell, of which none is missing."""
        return np.array(self.levels, dtype=str)[self.codes]

    def present(self) -> set[str]:
        """The levels that occur."""
        return {self.levels[code] for code in np.unique(self.codes) if code >= 0}

    def recoded(self, levels: Sequence[str]) -> Indices:
        """Each cell's position in other `levels`; -1 if it is missing or not among them."""
        return _positions(self.levels, levels)[self.codes]

    def counts(self) -> Indices:
        """How often each level occurs."""
        return np.bincount(self.codes + 1, minlength=len(self.levels) + 1)[1:]


Column = Floats | Text


def _positions(spellings: Sequence[str | None], levels: Sequence[str]) -> Indices:
    """Where each is among the levels, and then -1 for the code -1."""
    place: dict[str | None, int] = {level: code for code, level in enumerate(levels)}
    return np.array([*(place.get(spelling, -1) for spelling in spellings), -1], np.int32)


def is_missing(column: Column) -> Mask:
    """Which cells are."""
    return column.codes < 0 if isinstance(column, Text) else np.isnan(column)


@dataclass(frozen=True, eq=False)
class Places:
    """Where rows came from, as messages name them: "line 7 of a.csv", or "row 7"."""

    numbers: Indices
    #: For each row, its file.
    files: Text | None = None
    unit: str = "row"

    @classmethod
    def within(cls, path: str, numbers: Indices, unit: str = "row") -> "Places":
        """Rows of one file."""
        return cls(numbers, Text(np.broadcast_to(np.int32(0), len(numbers)), [path]), unit)

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: Mask) -> "Places":
        return Places(self.numbers[rows], self.files and self.files[rows], self.unit)

    def name(self, row: Any) -> str:
        """The place of the row at this position."""
        file = f" of {self.files.levels[self.files.codes[row]]}" if self.files else ""
        return f"{self.unit} {self.numbers[row]}{file}"


@dataclass(frozen=True, eq=False)
class Table:
    """One rank's rows, or a block of them. A missing number is NaN."""

    names: Names
    #: The columns that are not in `texts`, in order: an array, or a CSR matrix.
    numbers: Any
    texts: dict[str, Text]
    places: Places

    @classmethod
    def of(cls, columns: Mapping[str, Column], places: Places) -> "Table":
        """A table of these columns."""
        texts = {name: column for name, column in columns.items() if isinstance(column, Text)}
        numbers = np.empty((len(places), len(columns) - len(texts)), order="F")
        for slot, column in enumerate(c for c in columns.values() if not isinstance(c, Text)):
            numbers[:, slot] = column
        return cls(Names(columns), numbers, texts, places)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.places), len(self.names)

    @cached_property
    def numeric(self) -> Names:
        """The names of the columns of `numbers`."""
        return self.names.without(self.texts)

    def __getitem__(self, rows: Mask) -> "Table":
        return self if rows.all() else self.with_rows(rows, self.numbers[rows])

    def with_rows(self, rows: Mask, numbers: Any) -> "Table":
        """Some of the rows, given their `numbers`."""
        texts = {name: text[rows] for name, text in self.texts.items()}
        return Table(self.names, numbers, texts, self.places[rows])

    def cells(self, name: str) -> Column:
        """A column."""
        require_columns([name], self.names)
        if name in self.texts:
            return self.texts[name]
        slot = self.numeric.index(name)
        if is_sparse(self.numbers):
            return self.numbers[:, [slot]].toarray()[:, 0]
        return self.numbers[:, slot]

    def with_columns(self, changed: Mapping[str, Column]) -> "Table":
        """The table with some columns replaced."""
        if not changed:
            return self
        columns = {name: changed.get(name, self.cells(name)) for name in self.names}
        return Table.of(columns, self.places)

    def with_text(self, names: Collection[str]) -> "Table":
        """The table with any of these columns turned into text."""
        numeric = [name for name in names if name in self.numeric]
        return self.with_columns({name: Text.of(self.cells(name)) for name in numeric})

    def only(self, names: Names) -> "Table":
        """Some of the columns."""
        if names is self.names:
            return self
        require_columns(names, self.names)
        texts = {name: self.texts[name] for name in names if name in self.texts}
        slots = [self.numeric.index(name) for name in names if name not in texts]
        return Table(names, self.numbers[:, slots], texts, self.places)

    def renamed(self, names: Names) -> "Table":
        """The same columns under other names."""
        texts = {names[self.names.index(name)]: text for name, text in self.texts.items()}
        return Table(names, self.numbers, texts, self.places)

    def non_finite(self) -> tuple[Indices, Indices, Floats]:
        """The row, the column of `numbers` and the value of each NaN or infinity, by row."""
        X = self.numbers
        if is_sparse(X):
            entries = np.flatnonzero(~np.isfinite(X.data))
            rows = np.searchsorted(X.indptr, entries, side="right") - 1
            return rows, X.indices[entries], X.data[entries]
        step, found = max(1, _BLOCK_ENTRIES // max(1, X.shape[1])), [np.zeros((0, 2), np.intp)]
        for start in range(0, len(X) if X.dtype.kind == "f" else 0, step):
            if not (finite := np.isfinite(X[start : start + step])).all():
                found.append(np.argwhere(~finite) + np.array([start, 0]))
        rows, slots = np.concatenate(found).T
        return rows, slots, X[rows, slots]

    def require_complete(self, subject: str = "X", remedy: str = "") -> None:
        """Raise a ValueError for the first missing or infinite cell."""
        rows, slots, values = self.non_finite()
        faults = [(rows[0], self.numeric[slots[0]], np.isinf(values[0]))] if len(rows) else []
        for name, text in self.texts.items():
            faults += [(row, name, False) for row in np.flatnonzero(text.codes < 0)[:1]]
        if faults:
            row, name, infinite = min(faults)
            raise ValueError(
                f"{subject} contains {'infinity' if infinite else 'a missing value (NaN)'} at "
                f"{self.places.name(row)}, column {name!r}{'' if infinite else remedy}"
            )
