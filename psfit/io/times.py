"""Dates and durations as numbers of days."""

import re
from datetime import UTC, datetime, timedelta
from fractions import Fraction

import numpy as np

from psfit.kernels.arrays import Floats

UNITS = {"dates": "days since 1970-01-01 UTC", "durations": "days"}
#: Where in its `attrs` a frame from `psfit.read` has the units of the columns that were converted.
UNITS_ATTRIBUTE = "psfit_units"

_YEAR_FIRST = re.compile(r"\d{4}([-/])\d\d\1\d\d(?:[T ]\d\d:\d\d.*)?")
_EPOCH, _DAY = datetime(1970, 1, 1, tzinfo=UTC), timedelta(days=1)
_SECOND = Fraction(1, 86_400)
# NumPy's units, in days. As a duration, a year is the Gregorian calendar's mean year.
_DAYS = {
    "Y": Fraction(146_097, 400),
    "M": Fraction(146_097, 4_800),
    "W": Fraction(7),
    "D": Fraction(1),
    "generic": Fraction(1),
    "h": 3_600 * _SECOND,
    "m": 60 * _SECOND,
} | {unit: _SECOND / 1_000**i for i, unit in enumerate(("s", "ms", "us", "ns", "ps", "fs", "as"))}


def in_days(values: np.ndarray) -> Floats:
    """Durations in days, or dates in days since 1970-01-01 UTC. NaT becomes NaN."""
    if values.dtype.kind == "M" and np.datetime_data(values.dtype)[0] in ("Y", "M"):
        values = values.astype("datetime64[D]")
    unit, multiple = np.datetime_data(values.dtype)
    tick, ticks = multiple * _DAYS[unit], values.astype(np.int64)
    if tick.numerator == 1 and tick.denominator < 2**63:
        # Whole days stay whole, though a float cannot hold every count of nanoseconds.
        whole, rest = np.divmod(ticks, tick.denominator)
        days = np.where(whole == -1, ticks / tick.denominator, whole + rest / tick.denominator)
    else:
        days = ticks * float(tick)
    return np.where(np.isnat(values), np.nan, days)


def days_of(cell: str) -> float | None:
    """Those since 1970-01-01 UTC, for a date like 2024-12-31. A time without a zone is UTC."""
    if not _YEAR_FIRST.fullmatch(cell):
        return None
    try:
        moment = datetime.fromisoformat(cell.replace("/", "-").removesuffix(" UTC"))
    except ValueError:
        return None
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) / _DAY


def unit_of(values: np.ndarray) -> str:
    """What `in_days` makes of these dates or durations, in words."""
    return UNITS["dates" if values.dtype.kind == "M" else "durations"]
