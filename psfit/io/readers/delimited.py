"""CSV and TSV files: read in chunks on several threads, with types agreed across ranks."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from psfit.io.joining import Pile, joined
from psfit.io.names import Names, some_of
from psfit.io.readers.cells import Spelling, is_amount, is_like_date, is_number
from psfit.io.readers.csv_chunks import ChunkParser, Splitter
from psfit.io.readers.dialect import Dialect, dialect_of
from psfit.io.readers.files import TextFile, named_damage
from psfit.io.readers.head import head_of
from psfit.io.readers.options import WRITTEN, Reading
from psfit.io.readers.records import Chunk
from psfit.io.readers.source import Request, Source
from psfit.io.readers.splitting import Piece, own_pieces
from psfit.io.readers.workbooks import UNCALCULATED, sheet_of
from psfit.io.table import Table, is_missing
from psfit.io.times import days_of
from psfit.kernels import threads
from psfit.kernels.arrays import Floats
from psfit.kernels.memory import require_room

# A chunk stays in cache at this size, but needs enough rows to pay for setting up its columns.
_CHUNK_BYTES, _CHUNK_ROWS = 1 << 22, 400
# A column with words in it is text only if less than this share of its cells are numbers.
_NUMBERS_AMONG_WORDS = 0.25
_TOO_LARGE = (
    "Use more ranks or hosts, exclude columns, or convert it to Parquet or .npy, which can be "
    "streamed from disk"
)


def open_csv(request: Request, kind: str) -> Source:
    """CSV files, and those of another `kind` that are turned into CSV first. Collective."""
    paths, comm = request.paths, request.comm

    def dialect(path: str, wanted: Collection[str], decimal: str | None = None) -> Dialect:
        file, reading = _as_text(path, kind, request)
        return dialect_of(
            head_of(file, reading, request, wanted), reading, request, wanted, decimal
        )

    first = comm.from_rank_0(lambda: dialect(paths[0], request.wanted))
    names = [name for name in first.names if name]

    def like_the_first(path: str) -> Dialect:
        if path == paths[0]:
            return first
        other = dialect(path, set(names), first.spelling.decimal if first.spelling.proven else None)
        own, usual = Counter(filter(None, other.names)), Counter(names)
        if odd := (own - usual) + (usual - own):
            raise ValueError(f"{path} and {paths[0]} differ in the column {next(iter(odd))!r}")
        return other

    hint = ". If the header was misjudged, give --skip-rows, --no-header or --delimiter"
    if kind == "excel":
        hint = (
            ". If the sheet or the header was misjudged, give --sheet, --skip-rows or --no-header"
        )
    if not request.reading.transpose:
        hint += "; if the variables are in rows, give --transpose"
    # A misjudged encoding, sheet or header may be why a name is not found.
    hint += "".join(f". Note: {said}" for said in comm.broadcast(request.remarks).values())
    return Delimited(
        replace(request, exclude=[n for n in request.exclude if n not in first.file.left_out]),
        Names([*names, *(name for name in request.partitions if name not in names)]),
        text=set(request.text),
        in_days={name: "dates" for name in names if name in first.dated},
        about_names=hint,
        pieces=own_pieces(paths, like_the_first, comm),
        spelling=first.spelling,
        varied=sorted(first.varied),
    )


def _as_text(path: str, kind: str, request: Request) -> tuple[TextFile, Reading]:
    """The file as CSV with its variables in columns, and how to read that."""
    reading = request.reading
    if kind == "csv":
        file = TextFile.at(path, reading.encoding)
    elif kind == "excel":
        file, reading = sheet_of(path, request), replace(reading, delimiter=",")
    if not reading.transpose:
        return file, reading
    from psfit.io.readers import transposing  # Arrow's functions take a while to load

    if kind in WRITTEN:
        return transposing.of_text(file, reading, request)
    return transposing.of_columnar(path, kind, request)


@dataclass(eq=False, kw_only=True)
class Delimited(Source):
    """See `Source`."""

    pieces: list[Piece[Dialect]]
    spelling: Spelling
    varied: list[str]
    _missing_words: set[tuple[str, str]] = field(default_factory=set)

    def read(self, groups: list[Names]) -> list[Table]:
        comm, counts = self.request.comm, Counter(self.features)
        with comm.agreed():
            for name in (name for names in groups for name in names if counts[name] > 1):
                things = "rows" if self.request.reading.transpose else "columns"
                raise ValueError(
                    f"{self.request.paths[0]} has {counts[name]} {things} named {name!r}: rename "
                    "or exclude them"
                )
            runs = self._runs(groups)
        if self._agree_on_text([table for tables in runs for table in tables]):
            runs.clear()
        with comm.agreed():
            runs = runs or self._runs(groups)
            tables = [joined(own, n, self.text) for own, n in zip(runs, groups, strict=True)]
        self._note_missing_words()
        return tables

    def _runs(self, groups: list[Names]) -> list[list[Table]]:
        """For each group, this rank's rows in a few long runs."""
        request, piles, width = self.request, list(map(Pile, groups)), 8 * sum(map(len, groups))
        length, parsed, n_rows = sum(piece.length() or 0 for piece in self.pieces), 0, 0
        subject = f"this rank's share of {request.paths[0]}"
        for piece in self.pieces:
            parse = ChunkParser(piece.body, request, groups, self.text, self.in_days)
            with named_damage(piece.body.file.path):
                for chunk, tables in threads.ahead(parse, self._chunks(piece), request.n_threads):
                    parsed += len(chunk.data)
                    n_rows += sum(table.shape[0] for table in tables[:1])
                    coming = int(n_rows * max(length / parsed - 1, 0))
                    needed = width * (n_rows + coming)
                    require_room(needed, subject, _TOO_LARGE, request.budget.for_rows)
                    for pile, table in zip(piles, tables, strict=False):
                        pile.add(table, max(coming + coming // 4, n_rows // 4))
            self._missing_words |= parse.missing_words
        return [pile.runs() for pile in piles]

    def _chunks(self, piece: Piece[Dialect]) -> Iterator[Chunk]:
        size = max(_CHUNK_BYTES, int(_CHUNK_ROWS * piece.body.bytes_per_row))
        return piece.chunks(min(size, self.request.budget.block))

    def varied_text(self) -> list[str]:
        return self.varied

    def written_cells(self, name: str) -> Iterator[Any]:
        for piece in self.pieces:
            split = Splitter(piece.body, self.request, [name], [name])
            with named_damage(piece.body.file.path):
                yield from (batch[name] for batch, _ in map(split, self._chunks(piece)) if batch)

    def _agree_on_text(self, runs: list[Table]) -> bool:
        """Settle `text` and `in_days`. True if a run took such a column for something else."""
        comm, own = self.request.comm, {name for table in runs for name in table.texts}
        worded = sorted(comm.union(own) - self.text)
        tables = {name: [table for table in runs if name in table.names] for name in worded}
        tallies = comm.sum(np.array([self._tally(name, tables[name]) for name in worded]))
        with comm.agreed():
            for name, (cells, numbers, dates, like_dates) in zip(worded, tallies, strict=True):
                if numbers >= _NUMBERS_AMONG_WORDS * cells:
                    self._refuse_first_word(name, tables[name])
                if dates == cells:  # though the first rows had none
                    self.in_days[name] = "dates"
                    continue
                self.text.add(name)
                if 2 * like_dates > cells:
                    self._note_first_non_date(name, tables[name])
        return any((n in t.texts) != (n in self.text) for n in worded for t in tables[n])

    def _tally(self, name: str, tables: list[Table]) -> Floats:
        """The cells that are not missing, are meant as numbers, are dates, and look like dates."""
        tally, is_dated = np.zeros(4), name in self.in_days
        for table in tables:
            if text := table.texts.get(name):
                kinds = np.array([self._kinds(level) for level in text.levels]).reshape(-1, 4)
                tally += text.counts() @ kinds
            else:
                count = (~is_missing(table.cells(name))).sum()
                tally += count * np.array([True, not is_dated, is_dated, is_dated])
        return tally

    def _kinds(self, cell: str) -> tuple[bool, ...]:
        if is_like_date(cell):
            return True, False, days_of(cell) is not None, True
        return cell not in self.spelling.missing_number, is_amount(cell), False, False

    def _refuse_first_word(self, name: str, tables: list[Table]) -> None:
        # Shards may differ in their decimal mark, so a word is one under all of theirs.
        spellings = {piece.body.spelling for piece in self.pieces}
        found = _first(name, tables, lambda x: all(s.number(x) is None for s in spellings))
        if not (found := found or _first(name, tables, lambda x: self.spelling.number(x) is None)):
            return
        cell, place = found
        first_rows = [
            f"{p.body.file.unit} {p.body.line} of {p.body.file.path}" for p in self.pieces
        ]
        remedy = "Correct that cell. If it means a missing value, add it to --na-values"
        if cell == name:
            remedy = "That line repeats the header: delete it"
        elif cell == UNCALCULATED:
            remedy = (
                "That formula has no value yet: open the workbook in a spreadsheet, and save it"
            )
        elif is_number(cell):
            remedy = "Correct that cell. If the decimal mark was misjudged, give --decimal"
        elif is_like_date(cell):
            remedy = "Correct that cell, which a spreadsheet may have turned into a date"
        elif place in first_rows and not is_amount(cell):
            remedy = (
                "If that line holds units, delete it; if it is the header, below a title, give "
                "--skip-rows; if the cell means a missing value, add it to --na-values"
            )
        elif is_amount(cell) and cell[0] not in "#E":
            remedy = (
                "Save it as a plain number like -1234.5, without units, brackets or other signs"
            )
        raise ValueError(
            f"column {name!r} holds numbers, but {place} has {cell!r:.60}. {remedy}; if the column "
            "holds categories, name it in --text"
        )

    def _note_first_non_date(self, name: str, tables: list[Table]) -> None:
        missing = self.spelling.missing_number
        if found := _first(name, tables, lambda x: x not in missing and days_of(x) is None):
            self.request.remarks[f"dates in {name}"] = (
                f"column {name!r} looks like dates, but is read as text, since {found[1]} has "
                f"{found[0]!r:.60}. Only dates written like 2024-12-31 become numbers"
            )

    def _note_missing_words(self) -> None:
        """Among other words, NA may be Namibia or North America. Collective."""
        given = self.request.reading.na_values
        asked = Spelling.of(self.spelling.decimal, False, given, False).missing
        own = {(n, word) for n, word in self._missing_words if n in self.text and word not in asked}
        if found := self.request.comm.union(own):
            names, words = (sorted(set(part)) for part in zip(*found, strict=True))
            said = (
                f"{some_of(words)} among the text of {some_of(names)} counts as missing; "
                "--no-default-na keeps it as a level"
            )
            self.notes.append(said)
            self.about_missing = f". {said}"


def _first(name: str, tables: list[Table], test: Callable[[str], bool]) -> tuple[str, str] | None:
    """The first word of a column that passes a test, and its place."""
    for table in tables:
        if (text := table.texts.get(name)) and any(passing := list(map(test, text.levels))):
            row = np.argmax(np.array([*passing, False])[text.codes])
            return text.levels[text.codes[row]], table.places.name(row)
    return None
