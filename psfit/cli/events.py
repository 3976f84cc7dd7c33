"""The column that --event names."""

import numpy as np

from psfit.comm.base import Communicator
from psfit.io.inspection import lost_censoring
from psfit.io.readers.share import Share
from psfit.io.table import Table, Text, is_missing
from psfit.kernels.arrays import Floats

# True and false as spreadsheets write them in the commoner languages, yes and no, and the states.
_SEEN = (
    "1 true t wahr vrai verdadero verdadeiro vero waar sant sand sann tosi prawda pravda igaz "
    "doğru истина yes y ja oui si sí sì sim tak да 是 event dead died death deceased"
)
_CENSORED = (
    "0 false f falsch faux falso onwaar falskt falsk usann epätosi fałsz nepravda hamis yanliş "
    "yanlış ложь no n nein non nee nej não nie нет 否 censored alive living"  # noqa: RUF001
)
_WORDS = dict.fromkeys(_SEEN.split(), 1.0) | dict.fromkeys(_CENSORED.split(), 0.0)


def _values(table: Table, name: str) -> Floats:
    """NaN for a missing cell, and infinity for an unknown word."""
    if not isinstance(column := table.cells(name), Text):
        return column
    known = [_WORDS.get(level.lower(), np.inf) for level in column.levels]
    return np.array([*known, np.nan])[column.codes]


def events_in(table: Table, name: str) -> Floats:
    """1 where the event was seen, and 0 where the time is censored."""
    events = _values(table, name)
    for row in np.flatnonzero((events != 0) & (events != 1))[:1]:
        cells = Text.of(table.cells(name))
        raise ValueError(
            f"--event must be 0 or 1, or words such as FALSE and TRUE, but "
            f"{table.places.name(row)} has {cells.levels[cells.codes[row]]!r:.60}"
        )
    return events


def censoring_notes(share: Share, name: str, comm: Communicator) -> list[str]:
    """`lost_censoring` of the rows that reading has dropped. Collective."""
    assert share.target
    untimed = is_missing(share.left_out.cells(share.target))
    events = _values(share.left_out, name), _values(share.aside, name)
    return [f"warning: {x}" for x in lost_censoring(untimed, *events, (share.target, name), comm)]
