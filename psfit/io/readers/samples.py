"""The samples of a .fam file, and tables of phenotypes or covariates matched to them by id."""

import os
import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from psfit.io.names import Names, listing, require_columns
from psfit.io.readers.cells import is_number
from psfit.io.readers.files import named_damage
from psfit.io.readers.options import Reading
from psfit.io.readers.source import Request, Source
from psfit.io.table import Column, Places, Table, Text
from psfit.kernels.arrays import Floats

#: From a path, the way to read it, and the columns that are text.
OpenTable = Callable[[str, Reading, Collection[str]], Source]


def fields_of(path: str, request: Request) -> np.ndarray:
    """The six fields on each line of a .fam or .bim file, as strings."""
    with open(path, "rb") as file:
        lines = [line.split() for line in request.text_of(file.read(), path).splitlines()]
    for number, fields in enumerate(lines, 1):
        if len(fields) not in (0, 6):
            raise ValueError(f"line {number} of {path} has {len(fields)} fields, but needs 6")
    if not any(lines):
        raise ValueError(f"{path} is empty")
    return np.array(list(filter(None, lines)), object)


@dataclass(frozen=True, eq=False)
class Samples:
    """All the samples, in the order of the .bed file."""

    path: str
    request: Request
    #: The family's id and the individual's.
    ids: list[tuple[str, str]]
    phenotypes: list[str]

    @classmethod
    def in_fam(cls, path: str, request: Request) -> "Samples":
        fam = fields_of(path, request)
        return cls(path, request, list(map(tuple, fam[:, :2])), fam[:, 5].tolist())

    def outcomes(self, open_table: OpenTable, notes: list[str]) -> tuple[Table, str | None]:
        """The phenotypes, of the table that the target names or of the .fam, and the target."""
        target = self.request.target or ""
        path, _, name = (target, "", "") if os.path.isfile(target) else target.rpartition(":")
        if not os.path.isfile(path):
            if target not in ("", "phenotype"):
                raise ValueError(
                    f"the target {target!r} is no file. For genotypes, give a table of phenotypes "
                    "as FILE or FILE:COLUMN, or no target for the phenotype in the .fam file"
                )
            values = self._as_target(self._in_fam(), notes)
            return self._table({"phenotype": values}), None if np.isnan(
                values
            ).all() else "phenotype"
        columns = self._matched(path, open_table, notes)
        free = [name for name in columns if name not in self.request.wanted]
        if not name and len(free) != 1:
            raise ValueError(
                f"say which column of {path} to predict, as {path}:NAME. {listing(columns)}"
            )
        require_columns([name := name or free[0]], columns, "target")
        if not isinstance(cells := columns[name], Text):
            columns[name] = self._as_target(cells, notes)
        return self._table(columns), name

    def covariates(self, open_table: OpenTable, notes: list[str]) -> Table:
        """The columns of the table of covariates, if there is one."""
        path = self.request.reading.covariates
        return self._table(self._matched(path, open_table, notes) if path else {})

    def _table(self, columns: dict[str, Column]) -> Table:
        return Table.of(columns, Places.within(self.path, 1 + np.arange(len(self.ids)), "sample"))

    def _in_fam(self) -> Floats:
        missing, values = self.request.reading.missing_numbers, np.full(len(self.ids), np.nan)
        for row, cell in enumerate(self.phenotypes):
            try:
                values[row] = np.nan if cell in missing else float(cell)
            except ValueError:
                place = f"sample {row + 1} of {self.path}"
                raise ValueError(
                    f"the phenotype of {place} is {cell!r:.60}, not a number"
                ) from None
        return self._without_minus_9(values)

    def _without_minus_9(self, values: Floats) -> Floats:
        return np.where(values == -9, np.nan, values) if self.request.reading.default_na else values

    def _as_target(self, values: Floats, notes: list[str]) -> Floats:
        """PLINK writes 1 for a control, 2 for a case, and then 0 for neither."""
        known = set(np.unique(values[~np.isnan(values)]).tolist())
        if known not in ({0}, {0, 1, 2}) or not self.request.reading.default_na:
            return values
        notes.append("took a phenotype of 0 as missing, as PLINK does; --no-default-na keeps it")
        return np.where(values == 0, np.nan, values)

    def _matched(self, path: str, open_table: OpenTable, notes: list[str]) -> dict[str, Column]:
        """A table's columns besides its ids, with a cell for each sample."""
        table, keys = self._read(path, open_table)
        ids = [sample[-len(keys) :] for sample in self.ids]
        listed = list(zip(*(_cells(Text.of(table.cells(key))) for key in keys), strict=True))
        for where, some in ((path, listed), (self.path, ids)):
            for sample, count in Counter(some).most_common(1):
                if count > 1:
                    raise ValueError(f"{where} lists the sample {' '.join(sample)!r:.60} twice")
        place = {sample: row for row, sample in enumerate(listed)}
        rows = np.array([place.get(sample, -1) for sample in ids])
        if (absent := int((rows < 0).sum())) == len(rows):
            raise ValueError(
                f"{path} has none of the samples of {self.path}, such as {' '.join(ids[0])!r:.60}. "
                "It needs the columns FID and IID, or IID alone"
            )
        if absent:
            notes.append(f"{path} lacks {absent:,} of the {len(rows):,} samples")
        columns: dict[str, Column] = {}
        for name in table.names.without(keys):
            if isinstance(cells := table.cells(name), Text):
                columns[name] = replace(cells, codes=np.append(cells.codes, -1)[rows])
                continue
            columns[name] = self._without_minus_9(np.append(cells, np.nan)[rows])
            if (cells == -9).any() and self.request.reading.default_na:
                notes.append(f"took -9 in {name!r} as missing; --no-default-na keeps it")
        return columns

    def _read(self, path: str, open_table: OpenTable) -> tuple[Table, list[str]]:
        """The table, and its columns of ids. PLINK's own tables often have no header."""
        with named_damage(path), pa.input_stream(path) as file:
            text = self.request.text_of(file.read(1 << 16), path, remark=False)
        lines = [[*re.split(r"[\s,;]+", x.strip()), ""] for x in text.replace('"', "").split("\n")]
        known, given = set(self.ids), self.request.reading
        paired = any(tuple(cells[:2]) in known for cells in lines)
        # A first sample that the .fam lacks still shows itself by its numbers.
        is_sample = any(lines[0][0] == own for _, own in known) or tuple(lines[0][:2]) in known
        is_titled = "IID" in (cell.lstrip("#").upper() for cell in lines[0][:2])
        header = is_titled or not (is_sample or (paired and is_number(lines[0][-2])))
        reading = Reading(header=header, encoding=given.encoding, na_values=given.na_values)
        names = open_table(path, reading, ()).features
        plain = {name.lstrip("# ").upper(): name for name in names}
        keys = [plain[key] for key in ("FID", "IID") if key in plain and "IID" in plain]
        keys = keys or list(names)[: 1 + paired]
        source = open_table(path, reading, [*keys, *self.request.text])
        table = source.read([source.features])[0]
        if not reading.header:  # as PLINK 2 names them
            stem = "COVAR" if path == given.covariates else "PHENO"
            rest = (f"{stem}{j + 1}" for j in range(len(names) - len(keys)))
            table = table.renamed(Names([*keys, *rest]))
        return table, keys


def _cells(ids: Text) -> list[str]:
    return np.array([*ids.levels, ""], object)[ids.codes].tolist()
