"""One look at a table before the fit, for what is probably not data.

Each function returns warnings and changes nothing. Those that take `comm` are collective, and
return the same on every rank. A large table is judged by a sample of its rows.
"""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from functools import reduce
from typing import Any

import numpy as np

from psfit.comm.base import Communicator
from psfit.io.names import some_of
from psfit.io.table import Places, Table
from psfit.kernels.arrays import Floats, Indices, Mask

# In fewer rows, chance alone makes a column that counts them, or a row that is their sum.
_ROWS_FOR_COUNTING, _ROWS_FOR_TOTALS = 20, 10
# Random whole numbers would have repeated this often where an identifier has not.
_EXPECTED_REPEATS = 20
_YEARS = 1800, 2200
# At each end of a table, so many columns are judged by name too. More would slow a wide one down.
_NAMED_COLUMNS = 100
_NAME_OF_IDENTIFIER = re.compile(
    r"[a-z]I[dD]$|(?i:(^|[\W_])(id|uu?id)([\W_]|$)|[\W_](key|no|nr)\.?$"
    r"|^(|index|row|row.?(names?|num(ber)?|id)|unnamed.*)$"
    r"|^([efi]|case|client|customer|patient|person|policy|record|sample|subject|user)id$)"
)
# How many columns are added up, and by what share rounded cells may miss their total.
_SUMMED_COLUMNS, _ROUNDING = 8, 0.005
# Rows and columns of a matrix of genotypes that are looked at.
_CORNER = 1024
_INVISIBLE = re.compile(r"[\s\u00ad\u200b-\u200f\u202a-\u202e\u2060\ufeff]")


def suspect_numbers(
    table: Table, y: Floats, comm: Communicator, *, meant: Collection[str], had_gaps: bool
) -> list[str]:
    """Of identifiers among the dense numbers, unless they are `meant`, and of a row of totals.

    y has the shape (outputs, n). If the table `had_gaps`, its totals no longer add up exactly.
    """
    heights = comm.collect(table.shape[0])
    start, n_rows, found = sum(heights[: comm.rank]), sum(heights), list[str]()
    with np.errstate(all="ignore"):  # the first pass reports what is not finite
        if n_rows >= _ROWS_FOR_COUNTING and (
            names := [x for x in _identifiers(table, start, n_rows, comm) if x not in meant]
        ):
            found.append(
                f"column {names[0]!r:.60} looks like row numbers or an identifier"
                f"{_likewise(names, 'does', 'do')}. Exclude it; if it is a real feature, such as "
                "a trend, include it"
            )
        if n_rows >= _ROWS_FOR_TOTALS and (place := _total(table, y, n_rows, comm, had_gaps)):
            found.append(
                f"{place} looks like a row of totals: it holds the sum of the other rows. Remove it"
            )
    return found


def alike_levels(subject: str, levels: Iterable[str]) -> list[str]:
    """Of two levels that are probably spellings of one."""
    seen = dict[str, str]()
    for level in levels:
        if len(level) == 2 and level[0].lower() == level[1].lower():  # genotypes: AA, Aa and aa
            continue
        key = level.lower() if level.isascii() else _folded(level)
        if (other := seen.setdefault(_INVISIBLE.sub("", key), level)) != level:
            # Only their escapes tell two forms of one letter apart.
            show = ascii if _composed(other) == _composed(level) else repr
            return [
                f"{subject} has levels that differ only in case, spaces or Unicode form, such as "
                f"{show(other):.60} and {show(level):.60}. If they are one, spell them alike"
            ]
    return []


def coded_gaps(X: Any) -> list[str]:
    """Of the -127 by which readers of PLINK files mark a missing call among small integers."""
    if not (isinstance(X, np.ndarray) and X.dtype == np.int8 and X.size):
        return []
    corner = X[:: -(-len(X) // _CORNER), :_CORNER]
    if corner.min() != -127 or not np.isin(corner, (-127, 0, 1, 2)).all():
        return []
    return [
        "X holds genotypes with -127, which is fitted as a number. If it marks a missing call, "
        "give psfit.read the .bed file itself, or read that as floats and pass missing='impute'"
    ]


def mostly_missing(counts: Mapping[str, int], n_rows: int, comm: Communicator) -> list[str]:
    """Of columns that lack over half their cells, given each one's gaps in this rank's rows."""
    # Such a column lacks over half on some rank, so the others' counts need not travel.
    suspects = sorted(comm.union({name for name, count in counts.items() if 2 * count > n_rows}))
    own = np.array([n_rows, *(counts.get(name, 0) for name in suspects)], np.float64)
    n_rows, *totals = map(int, comm.sum(own))
    gaps = Counter({name: x for name, x in zip(suspects, totals, strict=True) if 2 * x > n_rows})
    if not (names := [name for name, _ in gaps.most_common()]):
        return []
    return [
        f"column {names[0]!r:.60} is mostly missing ({gaps[names[0]]:,} of {n_rows:,} rows)"
        f"{_likewise(names, 'is', 'are')}. Exclude it, so that its gaps are neither made up nor "
        "cost rows"
    ]


def negative_times(times: Floats, target: str | None, comm: Communicator) -> list[str]:
    """Of survival times below zero."""
    if not (count := int(comm.sum(np.array([float((times < 0).sum())]))[0])):
        return []
    least, name = min(comm.collect(times.min(initial=0))), f" {target!r:.60}" * bool(target)
    return [
        f"the survival time{name} is negative in {count:,} row{'s' * (count > 1)}, down to "
        f"{least:g}. If that stands for unknown, leave such rows out"
    ]


def lost_censoring(
    untimed: Mask, dropped: Any, kept: Any, names: tuple[str, str], comm: Communicator
) -> list[str]:
    """Of dropped rows that bias a survival fit. It raises if they were all the censored ones.

    It takes which of them had no time, their events, the other events, and the two columns' names.
    """
    rows = untimed & (dropped == 0), ~untimed & (dropped != dropped), kept != 1
    lost, unknown, remaining = comm.sum(np.array([float(mask.sum()) for mask in rows]))
    (time, event), remedy = names, "Give each the time at which it was last seen"
    with comm.agreed():
        if lost and not remaining:
            raise ValueError(
                f"no censored row has a value of {time!r}, so only the events would be fitted. "
                f"{remedy}"
            )
    if lost:
        return [f"{lost:,.0f} of the rows without a time are censored. {remedy}"]
    if unknown and not remaining:
        return [f"only events are left. If an empty {event!r} means censored, write 0 there"]
    return []


def misaligned(labels: Any, others: Mapping[str, Any], axis: str) -> list[str]:
    """Of each pandas index among the `others` that has X's `labels` in another order."""
    return [
        f"the index of {name} is in another order than X.{axis}, but they are matched by "
        f"position. Pass {name}.loc[X.{axis}], or {name}.to_numpy() if the order is right"
        for name, index in others.items()
        if is_reordered(labels, index)
    ]


def is_reordered(own: Any, other: Any) -> bool:
    """Whether two pandas indexes share labels in different orders. A mere shift is a lag."""
    if len(own) != len(other) or own.nlevels != other.nlevels or own.equals(other):
        return False
    shared = own.isin(other)
    # Beside 0, 1, 2, ..., other labels only show that one of the two has been reset.
    if not shared.all() and any(np.array_equal(x, np.arange(len(x))) for x in (own, other)):
        return False
    return bool(shared.any()) and not own[shared].equals(other[other.isin(own)])


def _likewise(names: list[str], one: str, several: str) -> str:
    return f", and so {several if names[2:] else one} {some_of(names[1:])}" if names[1:] else ""


def _composed(text: str) -> str:
    return unicodedata.normalize("NFKC", text)


def _folded(text: str) -> str:
    return _composed(_composed(text).casefold())


def _identifiers(table: Table, start: int, n_rows: int, comm: Communicator) -> list[str]:
    """Columns of whole numbers that never repeat, though they lie close or are named like it."""
    # About 10 sqrt(n) rows show a repeat if there are many. Neighbours do so in a sorted column.
    stride, height = max(2, math.isqrt(n_rows) // 5), table.shape[0]
    rows = np.add.outer(np.arange(-(start % stride), height, stride), (0, 1)).ravel()
    rows = rows[(rows >= 0) & (rows < height)]
    widest = max(n_rows, (2 * n_rows / stride) ** 2 / (2 * _EXPECTED_REPEATS))
    own = None
    if len(rows):
        slots = _without_early_repeats(table, rows, widest)
        own = slots, table.numbers[rows[:, None], slots].astype(np.float64)
    parts = [part for part in comm.collect(own) if part]
    found = []
    for slot in reduce(np.intersect1d, (slots for slots, _ in parts)).tolist():
        values = np.concatenate([block[:, slots.searchsorted(slot)] for slots, block in parts])
        low, high, distinct = values.min(), values.max(), len(np.unique(values)) == len(values)
        close = high - low < widest and not _YEARS[0] <= low <= high <= _YEARS[1]
        # The row numbers of tables that were joined start again.
        counts = np.mean(values[1::2] - values[:-1:2] == 1) > 0.9
        if _is_whole(values).all() and (distinct or counts):
            found.append((slot, distinct and close))
    if not found:
        return []
    # A rank without rows may not know the names.
    names = max(comm.collect([table.numeric[slot] for slot, _ in found] if height else []))
    pairs = zip(names, found, strict=True)
    return [name for name, (_, evident) in pairs if evident or _NAME_OF_IDENTIFIER.search(name)]


def _without_early_repeats(table: Table, rows: Indices, widest: float) -> Indices:
    """The columns that may be identifiers, judged by the first few of these rows."""
    numbers, width = table.numbers, table.numbers.shape[1]
    slots, named = np.flatnonzero(_is_whole(numbers[rows[0]])), np.zeros(width, dtype=bool)
    if not len(slots):
        return slots
    for slot in slots[(slots < _NAMED_COLUMNS) | (slots >= width - _NAMED_COLUMNS)].tolist():
        named[slot] = bool(_NAME_OF_IDENTIFIER.search(table.numeric[slot]))
    for count in (4, 16):
        block = numbers[rows[:count, None], slots].astype(np.float64)
        passed = _is_whole(block).all(axis=0) & (named[slots] | (np.ptp(block, axis=0) < widest))
        block = np.sort(block[:, passed], axis=0)
        slots = slots[passed][(block[1:] != block[:-1]).all(axis=0)]
    return slots


def _is_whole(values: Any) -> Mask:
    return np.rint(values) == values


def _total(table: Table, y: Floats, n_rows: int, comm: Communicator, had_gaps: bool) -> str | None:
    """The place of a row that is the sum of the others in enough columns; the rest may be means."""
    width = table.numbers.shape[1]
    slots = range(0, width, max(1, -(-width // _SUMMED_COLUMNS)))
    columns = [*y[:2], *(table.numbers[:, slot] for slot in slots)] if table.shape[0] else []
    own = [(_place(table.places, row, comm), cells) for row, cells in _outstanding(columns)]
    if not (suspects := [suspect for part in comm.collect(own) for suspect in part]):
        return None
    values = np.array([cells for _, cells in suspects])
    tallies = np.zeros((2 + len(values), values.shape[1]))
    for index, column in enumerate(columns):
        sizes = np.abs(column, dtype=np.float64)
        as_large = [(sizes >= abs(value)).sum() for value in values[:, index]]
        tallies[:, index] = column.sum(dtype=np.float64), (column < 0).sum(), *as_large
    tallies = comm.broadcast(comm.sum(tallies))
    ratios = tallies[0] / values - 1
    # The others add up to it: alone, with a row of their means, or with subtotals.
    exact = np.array([1, 1 + 1 / (n_rows - 2), 2])
    matches = (np.abs(ratios[..., None] / exact - 1) < _ROUNDING).any(axis=-1)
    if had_gaps:
        matches |= (tallies[1] == 0) & (ratios > 0.5) & (ratios < 1.5)
    votes = (matches & (tallies[2:] == 1)).sum(axis=1)
    return suspects[votes.argmax()][0] if votes.max() >= _enough(values.shape[1]) else None


def _outstanding(columns: list[Any]) -> list[tuple[int, Floats]]:
    """Of the first, the last and the largest row, those that dwarf a sample; with their cells."""
    if not columns:
        return []
    n = len(columns[0])
    rows = sorted({0, n - 1, int(columns[0].argmax())})
    sample = np.array(rows + [row for row in range(0, n, -(-n // 16)) if row not in rows])
    cells = np.array([column[sample] for column in columns], np.float64).T
    sizes = np.abs(cells)
    # Even a sum of numbers of both signs grows with the root of their count.
    bar = sizes[len(rows) :].max(axis=0, initial=0) * max(1, math.sqrt(n) / 40)
    votes = (sizes[: len(rows)] > bar).sum(axis=1).tolist()
    return [(row, cells[i]) for i, row in enumerate(rows) if votes[i] >= _enough(len(columns))]


def _enough(n_columns: int) -> float:
    return max(min(2, n_columns), n_columns / 3)


def _place(places: Places, row: int, comm: Communicator) -> str:
    return places.name(row) + f" of rank {comm.rank}" * (comm.size > 1 and not places.files)
