"""From raw columns to the columns of a design matrix."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from psfit.comm.base import Communicator
from psfit.io.names import Names, is_numbered, require_columns
from psfit.io.table import Table, Text
from psfit.kernels.arrays import Floats, Indices, Mask, is_sparse
from psfit.kernels.lazy import cached_property
from psfit.kernels.memory import require_room
from psfit.problems.blocks import Blocks
from psfit.problems.levels import Codes

#: No more of an identifier's values than this travel between ranks.
MOST_LEVELS = 1_000_000
# Above this many levels, a column with one for every other row would only memorise the target.
_FEW_LEVELS = 20
# Up to this many, BLAS is faster on a text column's indicators than counting is on its codes.
_WRITTEN_OUT = 8

# Entries that are encoded at a time.
_BLOCK_ENTRIES = 1 << 18


K = TypeVar("K")


def most_levels(n_rows: float) -> int:
    """A text column with more is refused."""
    return min(MOST_LEVELS, max(_FEW_LEVELS, int(n_rows) // 2))


def identifier_error(name: str, symptom: str) -> ValueError:
    """The refusal of a text column with too many levels."""
    return ValueError(
        f"text column {name!r} has {symptom}. If it is an identifier, exclude it; if it holds "
        "numbers, convert it"
    )


def agreed_levels(texts: Mapping[K, Text], comm: Communicator) -> dict[K, list[str]]:
    """All ranks' levels: in their own order if they have one, and else sorted. Collective."""
    own = {
        key: (sorted(text.present())[: MOST_LEVELS + 1], text.levels if text.ordered else [])
        for key, text in texts.items()
    }
    everyone, found = comm.collect(own), dict[K, list[str]]()
    for key in dict.fromkeys(key for each in everyone for key in each):
        parts = [each[key] for each in everyone if key in each]
        # A rank may know only some of the levels, so the longest order comes first.
        orders = sorted((order for _, order in parts), key=len, reverse=True)
        present = set().union(*(levels for levels, _ in parts))
        listed = dict.fromkeys(chain(*orders, sorted(present)))
        found[key] = [level for level in listed if level in present]
    return found


@dataclass(frozen=True, eq=False)
class Origin:
    """What the reading of a fit's files assumed, and so that of new rows must too."""

    #: By name, what stands for a missing cell, if the fit imputed.
    fills: Mapping[str, float | str] = field(default_factory=dict)
    #: The index of the first column of LIBSVM files.
    first_index: int | None = None
    #: The user's spellings of a missing value, and whether the usual ones counted too.
    na_values: tuple[str, ...] = ()
    default_na: bool = True
    #: By name, in what unit dates or durations were counted. A bare array goes by "X" or "y".
    units: Mapping[str, str] = field(default_factory=dict)
    #: By a variant's name, the allele that was counted and the other one.
    alleles: Mapping[str, tuple[str, str]] = field(default_factory=dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle from an earlier release lacks the later fields."""
        vars(self).update(vars(Origin()) | state)


@dataclass(frozen=True, eq=False)
class Encoding:
    """A number stays itself. A text column becomes one indicator per level after its first.

    That first level is the reference, with which the others are compared.
    """

    n_inputs: int
    #: None for a matrix without column names.
    names: list[str] | None = None
    #: The levels of the text columns, by position.
    levels: Mapping[int, list[str]] = field(default_factory=dict)
    origin: Origin = field(default_factory=Origin)
    #: Whether there is no intercept, so that the first level has an indicator like the others.
    all_levels: bool = False
    #: During a fit, the text columns whose reference has an indicator too, after all the others.
    #: A ridge then treats their levels alike.
    symmetric: tuple[int, ...] = ()
    #: In a fitted model, the two columns of the design matrix behind each product. These are last.
    pairs: tuple[tuple[int, int], ...] = ()

    def with_levels(
        self, texts: Mapping[str, Text], counted: Mask, comm: Communicator
    ) -> "Encoding":
        """This encoding, with the levels that any rank sees in its `counted` rows. Collective."""
        own = {
            self.inputs.index(name): text[counted] for name, text in texts.items() if len(counted)
        }
        levels = agreed_levels(own, comm)
        n_rows = comm.sum(np.array([float(counted.sum())]))[0]
        with comm.agreed():
            for index, found in levels.items():
                name = self.input_name(index)
                if len(counted) and index not in own:
                    raise ValueError(f"column {name!r} is numeric here, but text on another rank")
                if len(found) > most_levels(n_rows):
                    count = f"over {MOST_LEVELS:,}" if len(found) > MOST_LEVELS else len(found)
                    raise identifier_error(name, f"{count} different values in {n_rows:.0f} rows")
        return replace(self, levels=dict(sorted(levels.items())))

    @cached_property
    def inputs(self) -> Names:
        """The names of the raw columns."""
        first = self.origin.first_index or 0
        return Names(range(first, first + self.n_inputs) if self.names is None else self.names)

    @cached_property
    def sources(self) -> Indices:
        """The raw column behind each column of the design matrix; of a pair, the first."""
        widths = np.ones(self.n_inputs, np.intp)
        for index, levels in self.levels.items():
            widths[index] = max(len(levels) - (not self.all_levels), 0)
        sources = np.repeat(np.arange(self.n_inputs), widths)
        if self.pairs:
            return np.append(sources, sources[[left for left, _ in self.pairs]])
        return np.append(sources, self.symmetric) if self.symmetric else sources

    @property
    def n_reported(self) -> int:
        """How many columns of the design matrix a model has coefficients for."""
        return len(self.sources) - len(self.symmetric)

    @property
    def n_unpaired(self) -> int:
        """How many of them are not pairs."""
        return self.n_reported - len(self.pairs)

    def with_parents(self, columns: Indices) -> Indices:
        """These ascending columns of the design matrix, and the parents of the pairs among them."""
        return np.union1d(columns, self._parents(columns)) if self.pairs else columns

    def features(self, columns: Indices) -> list[str]:
        """The names of the raw columns behind these, and then of the pairs of raw columns."""
        sources = np.unique(self.sources[self.with_parents(columns)]).tolist()
        return [*map(self.input_name, sources), *self.pair_features(columns)]

    def pair_features(self, columns: Indices) -> list[str]:
        """The names of the pairs of raw columns behind these."""
        pairs = sorted(set(map(tuple, self.sources[self._parents(columns)].tolist())))
        return [":".join(map(self.input_name, pair)) for pair in pairs]

    def _parents(self, columns: Indices) -> Indices:
        """Those of the pairs among these columns, shape (pairs, 2)."""
        pairs = np.array(self.pairs, np.intp).reshape(-1, 2)
        return pairs[columns[columns >= self.n_unpaired] - self.n_unpaired]

    @cached_property
    def _codes(self) -> Indices:
        """For each column of the design matrix that is an indicator, its level's position."""
        sources = self.sources[: self.n_unpaired]
        codes = np.arange(len(sources)) - sources.searchsorted(sources) + (not self.all_levels)
        return np.append(codes, np.zeros(len(self.symmetric), np.intp))

    def against_references(self, coef: Floats) -> tuple[Floats, Floats]:
        """A fit's coefficients (columns, outputs) as reported, and what its intercepts gain."""
        reported = coef[: self.n_reported].copy()
        references = coef[self.n_reported : len(self.sources)]
        for source, reference in zip(self.symmetric, references, strict=False):
            reported[self.sources[: self.n_reported] == source] -= reference
        return reported, references.sum(axis=0)

    def input_name(self, source: int) -> str:
        """The name of a raw column."""
        return self.inputs[source]

    def name_of(self, column: int) -> str:
        """The name of a column of the design matrix, such as ``Division=W`` or ``age:dose``."""
        if self.pairs and column >= self.n_unpaired:
            return ":".join(map(self.name_of, self.pairs[column - self.n_unpaired]))
        source = int(self.sources[column])
        name = self.input_name(source)
        if source not in self.levels:
            return name
        return f"{name}={self.levels[source][self._codes[column]]}"

    def needed(self, columns: Indices, offered: Names) -> tuple[Names, Names]:
        """The raw columns behind some of the design matrix: their names, and those in new data.

        The two differ only where neither the fit nor the new data had names of their own.
        """
        sources = np.unique(self.sources[self.with_parents(columns)]).tolist()
        own = Names(map(self.input_name, sources))
        if offered.numbers and (self.names is None or all(map(is_numbered, self.names))):
            if len(offered) == self.n_inputs:
                return own, Names(offered[source] for source in sources)
            if self.names is None or not all(name in offered for name in self.names):
                raise ValueError(
                    f"the data have {len(offered)} columns, but the model expects {self.n_inputs}"
                )
        elif self.names is None and not all(name in offered for name in own):
            raise ValueError(
                "the model was fitted on a matrix without column names, so it needs such a "
                f"matrix, or columns named like {own[0]}"
            )
        return own, own

    def encode(self, table: Table, columns: Indices | None = None) -> Any:
        """These ascending columns of the design matrix, by default all; matched by name.

        A level that was not seen in the fit counts as the first.
        """
        if columns is None and not (self.levels or self.pairs):
            return table.numbers
        columns = np.arange(len(self.sources)) if columns is None else columns
        if self.pairs and len(parents := self._parents(columns)):
            own = np.union1d(alone := columns[: -len(parents)], parents)
            X = np.asarray(self.numbers(table, own), np.float64)
            products = X[:, own.searchsorted(parents)].prod(axis=2)
            return np.hstack([X[:, own.searchsorted(alone)], products])
        return self.in_blocks(table, columns, partial(self.numbers, table))

    def in_blocks(self, table: Table, columns: Indices, numbers: Callable[[Indices], Any]) -> Any:
        """Text of more than a few levels as codes, beside the `numbers` of the other columns."""
        sources = self.sources[columns]
        coded = [s for s, own in self.levels.items() if len(own) > _WRITTEN_OUT and s in sources]
        if not coded:
            return numbers(columns)
        places = [np.flatnonzero(sources == source) for source in coded]
        codes = [self._coded(table, columns[own]) for own in places]
        others = np.flatnonzero(~np.isin(sources, coded))
        return Blocks([numbers(columns[others]), *codes], [others, *places])

    def numbers(self, table: Table, columns: Indices) -> Floats:
        """`encode` as one array."""
        n, sources = table.shape[0], self.sources[columns]
        if len(columns) == len(table.numeric) and isinstance(table.numbers, np.ndarray):
            as_they_are = list(map(self.input_name, sources.tolist())) == list(table.numeric)
            if as_they_are and self.levels.keys().isdisjoint(sources.tolist()):
                return table.numbers
        remedy = "Exclude columns, or use more hosts"
        require_room(8 * n * len(columns), f"X, as {n:,} rows of {len(columns):,} numbers,", remedy)
        matrix = np.zeros((n, len(columns)), order="F")
        if not n:
            return matrix
        numeric = np.flatnonzero(~np.isin(sources, list(self.levels)))
        slots = [self._slot(table, source) for source in sources[numeric].tolist()]
        step = max(1, _BLOCK_ENTRIES // n)
        for start in range(0, len(slots), step):
            block = table.numbers[:, slots[start : start + step]]
            matrix[:, numeric[start : start + step]] = (
                block.toarray() if is_sparse(block) else block
            )
        for source in self.levels.keys() & set(sources.tolist()):
            own = np.flatnonzero(sources == source)
            matrix.T[own] = self._coded(table, columns[own]).codes == np.arange(len(own))[:, None]
        return matrix

    def _coded(self, table: Table, columns: Indices) -> Codes:
        """Some indicators of one text column."""
        source = int(self.sources[columns[0]])
        levels = self.levels[source]
        places = np.full(len(levels) + 1, len(columns), np.int32)
        places[self._codes[columns]] = np.arange(len(columns))
        places[-1] = places[0]
        if not table.shape[0]:
            return Codes(places[:0], len(columns))
        return Codes(
            places[Text.of(table.cells(self.input_name(source))).recoded(levels)], len(columns)
        )

    def _slot(self, table: Table, source: int) -> int:
        name = self.input_name(source)
        require_columns([name], table.names)
        if text := table.texts.get(name):
            raise ValueError(
                f"column {name!r} was numeric in the fit, but is text here, such as "
                f"{text.levels[:1]!r:.60}"
            )
        return table.numeric.index(name)
