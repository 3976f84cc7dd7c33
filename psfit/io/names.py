"""The names of columns, and what to say of one that is not there."""

import difflib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from psfit.kernels.lazy import cached_property

_NUMBERED = re.compile(r"x(0|[1-9][0-9]{0,17})")
# The most names to search for one like a mistyped name.
_SEARCHED = 50_000


class Names:
    """Names. Those of a bare matrix, x0, x1, ..., may be millions, and are not stored."""

    def __init__(self, names: Iterable[str] | range) -> None:
        #: The columns' numbers, if they have no names of their own.
        self.numbers = names if isinstance(names, range) else None
        self._listed = [] if isinstance(names, range) else list(names)

    def __len__(self) -> int:
        return len(self.numbers or self._listed)

    def __iter__(self) -> Iterator[str]:
        return map("x{}".format, self.numbers) if self.numbers else iter(self._listed)

    def __getitem__(self, position: int) -> str:
        return f"x{self.numbers[position]}" if self.numbers else self._listed[position]

    def __contains__(self, name: object) -> bool:
        if self.numbers:
            return isinstance(name, str) and is_numbered(name) and int(name[1:]) in self.numbers
        return name in self._positions

    def index(self, name: str) -> int:
        """The position of a name that is here."""
        return self.numbers.index(int(name[1:])) if self.numbers else self._positions[name]

    def without(self, unwanted: Collection[str]) -> "Names":
        """The other names."""
        if not any(name in self for name in unwanted):
            return self
        dropped = set(unwanted)
        return Names(name for name in self if name not in dropped)

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self._listed)}


class ByName(Mapping[str, Any]):
    """The rows of an array under their names, without an object for each of millions."""

    def __init__(self, names: Names, rows: Any) -> None:
        self.names, self.rows = names, rows

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __getitem__(self, name: str) -> Any:
        row = self.rows[self.names.index(name)].tolist()
        return tuple(row) if isinstance(row, list) else row


def is_numbered(name: str) -> bool:
    """Whether a name is like those of a bare matrix."""
    return bool(_NUMBERED.fullmatch(name))


def listing(names: Collection[str]) -> str:
    """A sentence with the first few names and the last."""
    shown = [f"{name!r:.60}" for name in islice(names, 13)]
    if len(names) > 13:
        last = names[len(names) - 1] if isinstance(names, Names) else list(names)[-1]
        shown[-2:] = "...", f"{last!r:.60}"
    return f"The columns are {', '.join(shown)}"


def some_of(names: Sequence[str]) -> str:
    """The first few names, and how many more there are."""
    shown = ", ".join(f"{name!r:.60}" for name in names[:5])
    return shown + f" and {len(names) - 5:,} more" * (len(names) > 5)


def require_columns(
    wanted: Iterable[str], known: Collection[str], role: str = "column", advice: str = ""
) -> None:
    """Raise a ValueError, with a suggestion, for the first wanted name that is not known."""
    for name in wanted:
        if name not in known:
            by_lower = {other.lower(): other for other in islice(known, _SEARCHED)}
            close = difflib.get_close_matches(name.lower(), by_lower, n=1)
            hint = listing(known) + advice
            if close and not is_numbered(name):
                hint = f"Did you mean {by_lower[close[0]]!r:.100}?"
            raise ValueError(f"{role} {name!r} is not in the data. {hint}")
