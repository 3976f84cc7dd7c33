"""From files to this rank's rows: the features, the other columns, and what was dropped."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from psfit.comm.base import Communicator
from psfit.io.encoding import Origin
from psfit.io.gaps import Gaps, dropped_notes, imputed_notes
from psfit.io.joining import compacted
from psfit.io.missing import MISSING_REMEDY, Fills, complete_rows, filled
from psfit.io.names import Names, require_columns
from psfit.io.on_disk import OnDisk
from psfit.io.readers.arrays import open_arrays
from psfit.io.readers.budget import Budget
from psfit.io.readers.delimited import open_csv
from psfit.io.readers.formats import format_of
from psfit.io.readers.identifiers import refuse_identifiers
from psfit.io.readers.libsvm import open_libsvm
from psfit.io.readers.options import WRITTEN, Reading
from psfit.io.readers.paths import Paths, files_in, partitions_of
from psfit.io.readers.plink import Plink, open_plink
from psfit.io.readers.source import BlockSource, Loaded, Request, Source
from psfit.io.table import Table, Text, is_missing
from psfit.io.times import UNITS
from psfit.kernels.arrays import Indices
from psfit.kernels.memory import readable, require_room


@dataclass(frozen=True, eq=False)
class Share:
    """This rank's consecutive share of the rows that are kept."""

    X: Table | OnDisk
    #: The target and the other columns that are no features; the same for the rows dropped.
    aside: Table
    left_out: Table
    target: str | None
    #: Each row's position among all ranks' rows, before any was dropped.
    positions: Indices
    #: How many of those were dropped, and what the user should be told.
    dropped: int
    notes: list[str]
    origin: Origin

    def y(self) -> np.ndarray:
        """The target's numbers, or its labels as strings."""
        assert self.target is not None
        column = self.aside.cells(self.target)
        if isinstance(column, Text):
            return column.strings()
        return column.astype(np.float64)

    def order(self) -> list[str] | None:
        """The target's labels from the lowest to the highest, if the file gives them an order."""
        assert self.target is not None
        column = self.aside.cells(self.target)
        return column.levels if isinstance(column, Text) and column.ordered else None


def open_source(
    paths: Paths,
    comm: Communicator,
    reading: Reading,
    *,
    target: str | None = None,
    wanted: Collection[str] = (),
    text: Collection[str] = (),
    exclude: Collection[str] = (),
    n_threads: int | None = None,
    every_row: bool = False,
    fits: bool = False,
) -> Source:
    """The files, ready to be read; see `Request`. Collective."""

    def survey() -> tuple[list[str], str, dict[str, Any], list[str]]:
        files = files_in(paths, notes := list[str]())
        kinds = {reading.format or format_of(file, reading.encoding): file for file in files}
        if len(kinds) > 1:
            listed = " and ".join(f"{file} is {kind}" for kind, file in kinds.items())
            raise ValueError(f"the files must be of one format, but {listed}")
        reading.require_suited(kind := kinds.popitem()[0], files[0])
        return files, kind, partitions_of(paths, files), notes

    files, kind, partitions, notes = comm.from_rank_0(survey)
    comm.require_same({"the target": target, "the way to read": reading})
    wanted = {*wanted, *filter(None, [target]), *(reading.columns or ())}
    threads, budget = n_threads or comm.share_of_cores(), Budget.of(reading.budget(), comm)
    request = Request(
        files,
        comm,
        reading,
        target,
        wanted,
        text,
        exclude,
        budget,
        threads,
        every_row,
        fits,
        partitions,
    )
    source = _opened(request, kind)
    for name in filter(request.reads, partitions):
        outcome = "is read as a column" if name in source.features else "is left out"
        notes.append(f"the partition {name!r}, in the names of folders, {outcome}")
    source.notes[:0] = notes
    return source


def _opened(request: Request, kind: str) -> Source:
    is_columnar = kind in ("parquet", "feather")
    if kind in WRITTEN or (is_columnar and request.reading.transpose):
        return open_csv(request, kind)
    if is_columnar:  # its library takes a while to load
        from psfit.io.readers.columnar import open_columnar

        return open_columnar(request, kind)
    if kind == "plink":
        return open_plink(
            request, lambda path, how, text: open_source(path, Communicator(), how, text=text)
        )
    return open_libsvm(request) if kind == "libsvm" else open_arrays(request, kind)


def read_share(source: Source, *, roles: Collection[str] = ()) -> Share:
    """Every column that is not left out, with the target and the `roles` set aside. Collective."""
    request, comm = source.request, source.request.comm
    with comm.agreed():
        target = source.target if isinstance(source, Plink) else request.target or source.target
        target = target and _named(source, target)
        aside = Names(dict.fromkeys([*filter(None, [target]), *roles]))
        for name in [*aside, *request.exclude, *request.text]:
            _require(source, name, "target" if name == target else "column")
        features = listed_features(source).without([*aside, *request.exclude])
    if request.fits:
        refuse_identifiers(source, features)
    X, others, notes = _held_or_left(source, features, aside)
    notes[:0] = source.all_notes([features, aside])
    policy, gaps = request.reading.missing, Gaps()
    with comm.agreed():
        kept = ~is_missing(others.cells(target)) if target else np.ones(X.shape[0], dtype=bool)
        counts = [len(kept), int((~kept).sum()), 0]
        if policy == "drop":
            kept &= gaps.complete_rows(X) & complete_rows(others)
            counts[2] = int((~kept).sum()) - counts[1]
        left_out = others[~kept]
        X, others = compacted(X, kept) if isinstance(X, Table) else X.with_rows(kept), others[kept]
        if policy != "keep":
            others.require_complete("the data")
        elif target:
            others.only(Names([target])).require_complete("the target")
        if policy == "error":  # the first pass finds those among numbers on disk
            at_hand = X if isinstance(X, Table) else X.held
            at_hand.require_complete("X", MISSING_REMEDY + source.about_missing)

    heights, untargeted, incomplete = zip(*comm.collect(counts), strict=True)
    notes += dropped_notes(sum(untargeted), sum(incomplete), target)
    fills: Fills = {}
    if policy == "impute":
        fills, n_filled = gaps.fills(X, features, source.text, comm)
        notes += imputed_notes(n_filled)
        X = X.filled(fills) if isinstance(X, OnDisk) else filled(X, fills)
    if policy in ("drop", "impute"):
        notes += [f"warning: {message}" for message in gaps.warnings(comm)]
    positions = sum(heights[: comm.rank]) + np.flatnonzero(kept)
    reading = request.reading
    dated = {x: kind for x, kind in source.in_days.items() if x in features or x == target}
    units = {name: UNITS[kind] for name, kind in dated.items() if name not in source.text}
    origin = Origin(fills, source.first_index, tuple(reading.na_values), reading.default_na, units)
    dropped = sum(untargeted) + sum(incomplete)
    return Share(X, others, left_out, target, positions, dropped, notes, origin)


def listed_features(source: Source) -> Names:
    """Those of the option `columns`, or else all."""
    if (listed := source.request.reading.columns) is None:
        return source.features
    names = list(dict.fromkeys(_named(source, name) for name in listed))
    for name in names:
        _require(source, name, "column")
    if (
        isinstance(source, Loaded | Plink) or source.features.numbers
    ):  # they are matched by position
        names = sorted(
            (name for name in names if name in source.features), key=source.features.index
        )
    return Names(names)


def read_columns(source: Source, names: Names) -> Table:
    """These columns of this rank's rows, with any missing cells. Collective."""
    with source.request.comm.agreed():
        for name in names:
            _require(source, name, "column")
    return source.read([names])[0]


def _held_or_left(
    source: Source, features: Names, aside: Names
) -> tuple[Table | OnDisk, Table, list[str]]:
    """The features, on disk if any rank lacks the room; the columns set aside; and any note."""
    if isinstance(source, BlockSource):
        size = source.n_rows * len(features) * np.dtype(source.precision(features)).itemsize
        packed = isinstance(source, Plink)
        if packed or _must_stream(source, size, any(name in features for name in source.text)):
            text = Names(name for name in features if name in source.text)
            held, others = source.read([text, aside])
            held = Table.of(held.texts, others.places)
            left = OnDisk(source, features, held, np.ones(source.n_rows, dtype=bool))
            note = f"X is streamed from disk: {readable(size)} for a rank is too much to hold"
            return left, others, [] if packed else [note]
    X, others = source.read([features, aside])
    return X, others, []


def _must_stream(source: BlockSource, size: int, has_text: bool) -> bool:
    """Given the bytes of this rank's features. Raises if that would not help. Collective."""
    request, n_rows = source.request, source.n_rows
    comm, budget, copies = request.comm, request.budget, 1 + has_text  # the second as indicators
    too_large = comm.sum(np.array([float(copies * size > budget.for_rows)]))[0] > 0
    with comm.agreed():
        if not source.streams:
            remedy = "Use more ranks or hosts, or save it as .npy, which can be streamed from disk"
            require_room(size, f"this rank's share of {request.paths[0]}", remedy, budget.for_rows)
        elif too_large:
            remedy = "Use more ranks, or more memory"
            require_room(budget.least(n_rows), f"a fit of {n_rows:,} rows", remedy, budget.total)
    return bool(source.streams and too_large)


def _named(source: Source, name: str) -> str:
    """Among columns without names, one may be given as a position, like -1."""
    features, is_position = source.features, re.fullmatch(r"-?\d{1,9}", name)
    unnamed = features.numbers or not (source.request.reading.header or name in features)
    if unnamed and is_position and name not in source.extras:
        return features[int(name)] if -len(features) <= int(name) < len(features) else name
    return name


def _require(source: Source, name: str, role: str) -> None:
    if name not in source.features and name not in source.extras:
        require_columns([name], source.all_names(), role, source.about_names)
