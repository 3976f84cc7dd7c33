"""Named columns of numbers and text, whether they came from a file or a data frame."""

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from psfit.kernels.arrays import Floats, Indices, Mask


def level_name(value: object) -> str:
    """A category as text, so that 1 and 1.0 are the same level."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


@dataclass(frozen=True, eq=False)
class Text:
    """Cell i is ``levels[codes[i]]``, or missing where the code is -1."""

    codes: Indices
    levels: list[str]

    @classmethod
    def of(cls, column: "Column") -> "Text":
        """A column as text. Numbers, none of them missing, become levels."""
        if isinstance(column, Text):
            return column
        numbers, codes = np.unique(column, return_inverse=True)
        return cls(codes, [level_name(number) for number in numbers.tolist()])

    def __getitem__(self, rows: Mask) -> "Text":
        return Text(self.codes[rows], self.levels)

    def present(self) -> set[str]:
        """The levels that occur."""
        return {self.levels[code] for code in np.unique(self.codes) if code >= 0}

    def recoded(self, levels: Sequence[str]) -> Indices:
        """Each cell's position in other `levels`; -1 if it is missing or not among them."""
        place = {level: code for code, level in enumerate(levels)}
        return np.array([*(place.get(level, -1) for level in self.levels), -1])[self.codes]


Column = Floats | Text


@dataclass(frozen=True, eq=False)
class Table:
    """One rank's rows. A missing number is NaN."""

    columns: dict[str, Column]
    #: The numbers by which messages refer to the rows.
    rows: Indices

    def column(self, name: str) -> Column:
        """A column that has no missing or infinite cell."""
        require_columns([name], self.columns)
        column = self.columns[name]
        bad = np.flatnonzero(column.codes < 0 if isinstance(column, Text) else ~np.isfinite(column))
        if len(bad):
            infinite = not isinstance(column, Text) and np.isinf(column[bad[0]])
            raise ValueError(
                f"X contains {'infinity' if infinite else 'a missing value (NaN)'} "
                f"at row {self.rows[bad[0]]}, column {name!r}"
            )
        return column


def require_columns(wanted: Iterable[str], known: Iterable[str], role: str = "column") -> None:
    """Raise a ValueError, with a suggestion, for the first wanted name that is not known."""
    names = known if isinstance(known, dict) else dict.fromkeys(known)
    for name in wanted:
        if name not in names:
            by_lower = {other.lower(): other for other in names}
            close = difflib.get_close_matches(name.lower(), by_lower, n=1)
            listed = ", ".join(f"{other!r:.60}" for other in list(names)[:12])
            hint = f"The columns are {listed}{', ...' if len(names) > 12 else ''}"
            if close:
                hint = f"Did you mean {by_lower[close[0]]!r}?"
            raise ValueError(f"{role} {name!r} is not in the data. {hint}")
