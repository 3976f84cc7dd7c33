"""Rows to predict, whose cells may be of another type than they were in the fit."""

from typing import Any

import numpy as np

from psfit.io.encoding import Encoding
from psfit.io.table import Column, Table, Text, level_name
from psfit.io.times import UNITS, days_of
from psfit.kernels.arrays import Floats, Indices

_TRUTHS = {"false": "0", "true": "1"}
# The days from 1970 to the year 10000.
_LAST_DAY = 2_932_897


def encoded(
    encoding: Encoding, table: Table, columns: Indices, remedy: str
) -> tuple[Any, list[str]]:
    """These columns of the design matrix, and any warnings. `remedy` is for a missing cell."""
    table.require_complete("X", remedy)
    changed, messages = dict[str, Column](), []
    for source in np.unique(encoding.sources[encoding.with_parents(columns)]).tolist():
        name, levels = encoding.input_name(source), encoding.levels.get(source)
        if levels:
            changed[name] = text = among_levels(table.cells(name), levels)
            if new := sorted(text.present() - set(levels)):
                some = ", ".join(f"{level!r:.60}" for level in new[:5]) + ", ..." * (len(new) > 5)
                messages.append(
                    f"column {name!r} has levels that the fit did not see ({some}); "
                    f"they are treated like {levels[0]!r}"
                )
        elif encoding.origin.units.get(name) == UNITS["dates"]:
            changed[name] = _as_days(name, table.cells(name))
        elif name in table.texts and (digits := _digits(table.texts[name].levels)):
            changed[name] = np.array(digits, np.float64)[table.texts[name].codes]
    return encoding.encode(table.with_columns(changed), columns), messages


def _digits(words: list[str]) -> list[str]:
    """Those of words that are all True or False; otherwise none."""
    digits = [_TRUTHS.get(word.lower(), "") for word in words]
    return digits if all(digits) else []


def among_levels(column: Column, levels: list[str]) -> Text:
    """Truth values and dates are words in one file and numbers in another: spell them as fitted."""
    text, numbers = Text.of(column), _digits(levels)
    if not numbers and not isinstance(column, Text) and None not in map(days_of, levels):
        numbers = [level_name(days_of(level)) for level in levels]
    if len(spelling := dict(zip(numbers, levels, strict=False))) < len(levels):
        return text
    cells = [spelling.get(_TRUTHS.get(cell.lower(), cell), cell) for cell in text.levels]
    return Text.spelled(text.codes, cells)


def _as_days(name: str, column: Column) -> Floats:
    """A column that held dates in the fit."""
    if isinstance(column, Text):
        odd = [repr(cell) for cell in column.present() if days_of(cell) is None]
        column = np.array(list(map(days_of, column.levels)), np.float64)[column.codes]
    else:
        odd = list(map(level_name, column[np.abs(column) > _LAST_DAY][:1].tolist()))
    if odd:
        raise ValueError(
            f"column {name!r} held dates in the fit, but has {min(odd):.60} here. Give it dates, "
            f"text like 2024-12-31, or {UNITS['dates']}"
        )
    return column
