"""From raw columns to the columns of a design matrix."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from psfit.comm.base import Communicator
from psfit.io.table import Table, Text
from psfit.kernels.arrays import Floats, Indices, Mask

MOST_LEVELS = 1000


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
        texts = {
            index: column[counted].present()
            for index, column in enumerate(table.columns.values() if table else ())
            if isinstance(column, Text) and len(counted)
        }
        found: dict[int, set[str]] = {}
        for others in comm.collect(texts):
            for index, present in others.items():
                found.setdefault(index, set()).update(present)
        with comm.agreed():
            for index, present in found.items():
                name = self.name_of(index)
                if len(counted) and index not in texts:
                    raise ValueError(f"column {name!r} is numeric here, but text on another rank")
                if len(present) > MOST_LEVELS:
                    raise ValueError(
                        f"text column {name!r} has {len(present)} different values, above "
                        f"the limit of {MOST_LEVELS}. If it is an identifier, exclude it"
                    )
        return replace(self, levels={index: sorted(found[index]) for index in sorted(found)})

    @cached_property
    def sources(self) -> Indices:
        """The raw column behind each column of the design matrix."""
        widths = np.ones(self.n_inputs, np.intp)
        for index, levels in self.levels.items():
            widths[index] = max(len(levels) - 1, 0)
        return np.repeat(np.arange(self.n_inputs), widths)

    def name_of(self, column: int) -> str:
        """The name of a column of the design matrix, such as ``Division=W``."""
        source = int(self.sources[column])
        name = f"x{source}" if self.names is None else self.names[source]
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
            column = table.columns[name]
            if isinstance(column, Text) and (new := sorted(column.present() - set(levels))):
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
        if isinstance(column, Text) != (source in self.levels):
            kinds = ("text", "numeric") if isinstance(column, Text) else ("numeric", "text")
            raise ValueError(f"column {name!r} is {kinds[0]} here, but was {kinds[1]} in the fit")
        return column.recoded(self.levels[source]) if isinstance(column, Text) else column
