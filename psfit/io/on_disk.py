"""One rank's features, left in their files and read a block at a time."""

from collections import ChainMap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from psfit.comm.base import Communicator
from psfit.io.encoding import Encoding, Origin
from psfit.io.joining import compacted
from psfit.io.missing import MISSING_REMEDY, Fills, filled
from psfit.io.names import ByName, Names, require_columns
from psfit.io.readers.plink import Plink
from psfit.io.readers.source import BlockSource
from psfit.io.table import Places, Table, Text
from psfit.kernels.arrays import Indices, Mask
from psfit.problems.blocks import Blocks


@dataclass(frozen=True, eq=False, repr=False)
class OnDisk:
    """The X that `psfit.read` returns for genotypes, and for files that are too large for memory.

    Estimators fit, predict and score on it. The files must stay as they are while it is in use.
    """

    source: BlockSource
    names: Names
    #: The text columns, which are held in memory too.
    held: Table
    #: Which of the source's rows are in use.
    kept: Mask
    fills: Fills = field(default_factory=dict)

    @property
    def has_variants(self) -> bool:
        return len(self.non_variants) < len(self.names)

    @property
    def non_variants(self) -> Names:
        """The columns whose missing cells the user must decide about."""
        if not isinstance(self.source, Plink):
            return self.names
        return Names(name for name in self.source.others.names if name in self.names)

    @property
    def texts(self) -> dict[str, Text]:
        return self.held.texts

    @property
    def places(self) -> Places:
        return self.held.places

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.places), len(self.names)

    def __len__(self) -> int:
        return len(self.places)

    def __repr__(self) -> str:
        return (
            f"<{len(self):,} rows of {self.shape[1]:,} columns in {self.source.request.paths[0]}>"
        )

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise TypeError(f"{self!r} is left on disk, where only psfit's estimators can read it")

    def __getitem__(self, key: Any) -> Any:
        raise TypeError(
            f"{self!r} is left on disk, so it cannot be indexed. Leave rows out by a sample_weight "
            "of 0, or cross-validate with psfit's own CV classes"
        )

    def with_rows(self, rows: Mask) -> "OnDisk":
        """Some of the rows."""
        kept = self.kept.copy()
        kept[kept] = rows
        return replace(self, held=self.held[rows], kept=kept)

    def filled(self, fills: Fills) -> "OnDisk":
        """The same rows, with these values for their missing cells."""
        return replace(self, held=filled(self.held, fills), fills=fills)

    def tables(self, names: Names) -> Iterator[Table]:
        """Some raw columns, a block of rows at a time."""
        start = 0
        for table in self.source.blocks(names):
            kept = self.kept[start : (start := start + table.shape[0])]
            yield filled(table[kept], self.fills)

    def strips(self) -> Iterator[Iterator[Table]]:
        """The `tables` of the `non_variants`, a few columns at a time."""
        return map(self.tables, self.source.strips(self.non_variants))

    def only(self, names: Names, fitted: Origin) -> Table:
        """Some raw columns, in memory. Variants are counted as they were `fitted`."""
        require_columns(names, self.names)
        table = self.source.counting(fitted, names).table(names)
        return filled(compacted(table, self.kept), self.fills)

    def encoded(self, encoding: Encoding, waited: Callable[[float], None]) -> Any:
        """The design matrix. `waited` is told the seconds that a fit stands still for the disk."""
        columns = np.arange(len(encoding.sources))
        return encoding.in_blocks(self.held, columns, partial(_Numbers, self, encoding, waited))

    def encoded_variants(
        self, encoding: Encoding, comm: Communicator, waited: Callable[[float], None]
    ) -> tuple[Encoding, Any]:
        """`encoded` if it `has_variants`; the encoding gains means and alleles. Collective."""
        assert isinstance(self.source, Plink)
        names = self.names.without(self.non_variants)
        calls = self.source.imputed(names, self.kept, comm)
        fills: Any = encoding.origin.fills, ByName(names, calls.fills)
        origin = replace(encoding.origin, fills=ChainMap(*fills), alleles=self.source.alleles)
        encoding = replace(encoding, origin=origin)
        X: Any = replace(calls, spare_bytes=self.spare_bytes, waited=waited)
        variants, others = np.split(np.arange(len(encoding.sources)), [len(names)])
        with comm.agreed():
            if len(others):
                table = self.only(self.non_variants, origin)
                table.require_complete("X", MISSING_REMEDY)
                rest = encoding.encode(table, others)
                rest = rest if isinstance(rest, Blocks) else Blocks([rest], [others - len(names)])
                X = Blocks([X, *rest.blocks], [variants, *(others[own] for own in rest.places)])
        return encoding, X

    @property
    def spare_bytes(self) -> int:
        return self.source.request.budget.for_columns(len(self))


@dataclass(frozen=True, eq=False)
class _Numbers:
    """Some `columns` of the design matrix, as `psfit.problems.streamed.RowBlocks`."""

    X: OnDisk
    encoding: Encoding
    waited: Callable[[float], None]
    columns: Indices

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.X), len(self.columns)

    @property
    def spare_bytes(self) -> int:
        return self.X.spare_bytes

    @property
    def widest(self) -> int:
        return self.X.source.widest or max(len(self.columns), 1)

    def cost(self, n_columns: int) -> int:
        return n_columns if self.X.source.by_columns else len(self.columns)

    def blocks(self, columns: Indices) -> Iterator[Any]:
        columns = self.columns[columns]
        for table in self._tables(columns):
            if not table.texts:
                yield table.numbers
                continue
            # Indicators take more room than the codes that they stand for.
            n_parts = -(-len(columns) // len(table.names))
            part_of_row = np.arange(table.shape[0]) * n_parts // max(table.shape[0], 1)
            for part in range(n_parts):
                yield self.encoding.numbers(table[part_of_row == part], columns)

    def require_finite(self, column: int) -> None:
        for table in self._tables(self.columns[[column]]):
            table.require_complete("X", MISSING_REMEDY)

    def _tables(self, columns: Indices) -> Iterator[Table]:
        sources = np.unique(self.encoding.sources[columns]).tolist()
        return self.X.tables(Names(self.X.names[source] for source in sources))
