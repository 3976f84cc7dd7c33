"""From raw columns to the columns of a design matrix."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

import numpy as np

from psfit.comm.base import Communicator
from psfit.io.table import Table, Text
from psfit.kernels.arrays import Floats, Indices, Mask

MOST_LEVELS = 1000
# Above this many levels, a column with one for every other row would only memorise the target.
_FEW_LEVELS = 20

K = TypeVar("K")


def agreed_levels(texts: Mapping[K, Text], comm: Communicator) -> dict[K, list[str]]:
    """All ranks' sorted levels, cut off above the limit so that no identifier travels whole."""
    found: dict[K, set[str]] = {}
    own = {key: sorted(column.present())[: MOST_LEVELS + 1] for key, column in texts.items()}
    for others in comm.collect(own):
        for key, levels in others.items():
            found.setdefault(key, set()).update(levels)
    return {key: sorted(levels) for key, levels in found.items()}


@dataclass(frozen=True, eq=False)
class Encoding:
    """A number stays itself. A text column becomes one indicator per level after its first."""

    n_inputs: int
    #: None for a matrix without column names.
    names: list[str] | None = None
    #: The sorted levels of the text columns, by position.
    levels: Mapping[int, list[str]] = field(default_factory=dict)

    def with_levels(self, table: Table | None, counted: Mask, comm: Communicator) -> "Encoding":
        """This encoding, with the levels that any rank sees in its `counted` rows. Collective.

        A rank whose columns are all numbers, or that has no rows, may come without a table.
        """
        columns = enumerate(table.columns.values() if table and len(counted) else ())
        texts = {index: column[counted] for index, column in columns if isinstance(column, Text)}
        levels = agreed_levels(texts, comm)
        n_rows = comm.sum(np.array([float(counted.sum())]))[0]
        with comm.agreed():
            for index, found in levels.items():
                name = self.name_of(index)
                if len(counted) and index not in texts:
                    raise ValueError(f"column {name!r} is numeric here, but text on another rank")
                if len(found) > min(MOST_LEVELS, max(_FEW_LEVELS, n_rows / 2)):
                    count = f"over {MOST_LEVELS}" if len(found) > MOST_LEVELS else len(found)
                    raise ValueError(
                        f"text column {name!r} has {count} different values in {n_rows:.0f} rows. "
                        "If it is an identifier, exclude it; if it holds numbers, convert it"
                    )
        return replace(self, levels=dict(sorted(levels.items())))

    @cached_property
    def sources(self) -> Indices:
        """The raw column behind each column of the design matrix."""
        widths = np.ones(self.n_inputs, np.intp)
        for index, levels in self.levels.items():
            widths[index] = max(len(levels) - 1, 0)
        return np.repeat(np.arange(self.n_inputs), widths)

    def input_name(self, source: int) -> str:
        """The name of a raw column."""
        return f"x{source}" if self.names is None else self.names[source]

    def name_of(self, column: int) -> str:
        """The name of a column of the design matrix, such as ``Division=W``."""
        source = int(self.sources[column])
        name = self.input_name(source)
        if source not in self.levels:
            return name
        return f"{name}={self.levels[source][1 + column - np.searchsorted(self.sources, source)]}"

    def encode(self, table: Table, columns: Indices | None = None) -> Floats:
        """These ascending columns of the design matrix, by default all; matched by name.

        A level that was not seen in the fit counts as the first.
        """
        assert self.names is not None
        columns = np.arange(len(self.sources)) if columns is None else columns
        matrix = np.empty((len(table.rows), len(columns)), order="F")
        if not len(table.rows):
            return matrix
        source, first, values = -1, 0, np.empty(0)
        for place, column in enumerate(columns.tolist()):
            if source != self.sources[column]:
                source = int(self.sources[column])
                first, values = (
                    int(np.searchsorted(self.sources, source)),
                    self._values(table, source),
                )
            matrix[:, place] = values == 1 + column - first if source in self.levels else values
        return matrix

    def unseen(self, table: Table, columns: Indices) -> list[str]:
        """A message for each text column, among those behind `columns`, that has new levels."""
        messages = []
        for source in sorted(self.levels.keys() & set(self.sources[columns].tolist())):
            assert self.names is not None
            name, levels = self.names[source], self.levels[source]
            if new := sorted(Text.of(table.columns[name]).present() - set(levels)):
                messages.append(
                    f"column {name!r} has levels that the fit did not see "
                    f"({', '.join(map(repr, new[:5]))}{', ...' if len(new) > 5 else ''}); "
                    f"they are treated like {levels[0]!r}"
                )
        return messages

    def _values(self, table: Table, source: int) -> np.ndarray:
        """A raw column's numbers, or its positions among our levels."""
        assert self.names is not None
        name = self.names[source]
        column = table.column(name)
        if source in self.levels:
            return Text.of(column).recoded(self.levels[source])
        if isinstance(column, Text):
            raise ValueError(f"column {name!r} is text here, but was numeric in the fit")
        return column
