"""Taking data frames apart into a `Table`, and their dates and durations into days."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from psfit.io.names import Names, require_columns
from psfit.io.table import Column, Places, Table, Text, level_name
from psfit.io.times import in_days, unit_of
from psfit.kernels.arrays import STORED_TYPES

_NUMBERS = "floating", "integer", "mixed-integer-float", "boolean", "decimal", "empty"
_PLAIN = frozenset([*STORED_TYPES, np.dtype(bool)])


def as_pandas(values: Any) -> Any:
    """A frame or a column of Polars, Arrow or the like as one of pandas; anything else as it is."""
    if isinstance(values, pd.DataFrame | pd.Series) or not hasattr(values, "to_pandas"):
        return values
    if type(values).__module__.startswith("pyarrow"):
        return values.to_pandas(date_as_object=False)
    return values.to_pandas()


def unmasked(values: Any) -> Any:
    """A masked array with NaN or NaT in its masked places; anything else as it is."""
    if not isinstance(values, np.ma.MaskedArray) or values.dtype.names:
        return values
    if not values.mask.any():
        return values.data
    kind = values.dtype.kind
    if kind in "mM":
        return values.filled(values.dtype.type("NaT"))
    return np.where(values.mask, np.nan, values.data if kind in "fiub" else values.astype(object))


def frame_of(X: Any, only: Collection[str] | None = None) -> pd.DataFrame | None:
    """X as a pandas frame if it is a data frame of any kind, or records; else None.

    If it has all the columns in `only`, the others need not be converted, and may be left out.
    """
    if isinstance(X, np.ndarray):
        return pd.DataFrame(X) if X.dtype.names and X.ndim == 1 else None
    library = type(X).__module__.partition(".")[0]
    if library == "polars" and hasattr(X, "collect"):
        raise TypeError("X is a lazy frame: pass X.collect()")
    if only and library in ("polars", "pyarrow") and hasattr(X, "select"):
        names = X.columns if library == "polars" else X.column_names
        X = X.select(list(only)) if len(set(names)) == len(names) and {*only} <= {*names} else X
    X = as_pandas(X)
    return X if isinstance(X, pd.DataFrame) else None


def plain_matrix(frame: pd.DataFrame) -> np.ndarray | None:
    """The frame's values, if they share a type that a fit takes. Where it can, it does not copy."""
    types = set(frame.dtypes)
    if types and types <= _PLAIN and (common := np.result_type(*types)) in _PLAIN:
        return frame.to_numpy(common)
    return None


def table_of(
    frame: pd.DataFrame, names: Names | None = None, numeric: Collection[str] = ()
) -> tuple[Table, dict[str, str]]:
    """The frame's columns, perhaps under other `names`; and the units of any dates or durations.

    Strings and categoricals are text, except in `numeric` columns where they spell numbers.
    """
    columns, units = dict[str, Column](), dict[str, str]()
    for position, (label, series) in enumerate(frame.items()):
        if (name := str(label) if names is None else names[position]) in columns:
            raise ValueError(f"X has several columns of the same name, {name!r}")
        if isinstance(series.dtype, np.dtype) and series.dtype.kind in "fiub":
            columns[name] = series.to_numpy()  # the table widens it
        elif (times := _times(series := _without_arrow(series))) is not None:
            columns[name], units[name] = in_days(times), unit_of(times)
        else:
            columns[name] = _column(name, _spelled_numbers(series) if name in numeric else series)
    return Table.of(columns, Places(np.arange(len(frame)))), units


def columns_named(frame: pd.DataFrame, names: Names) -> pd.DataFrame:
    """Some of the frame's columns, by their labels as text."""
    labels = list(map(str, frame.columns.tolist()))
    require_columns(names, Names(labels))
    found = [position for position, label in enumerate(labels) if label in names]
    return frame.iloc[:, sorted(found, key=lambda position: names.index(labels[position]))]


def array_in_days(values: Any) -> tuple[np.ndarray, str | None]:
    """An array, records, a column or a frame with any dates and durations in days; and that unit.

    pandas' other marks of a missing value become NaN.
    """
    if type(values) is np.ndarray and values.dtype.kind in "fiub":
        return values, None
    values = as_pandas(unmasked(values))
    if isinstance(values, pd.DataFrame) and values.shape[1]:
        return _stacked([series for _, series in values.items()])
    if isinstance(values, pd.Series | pd.Index):
        return _series_in_days(values.to_series() if isinstance(values, pd.Index) else values)
    array = np.asarray(values)
    if array.dtype.kind in "mM":
        return in_days(array), unit_of(array)
    if fields := array.dtype.names:
        parts, units = zip(*(array_in_days(array[field]) for field in fields), strict=True)
        unit = next(filter(None, units), None)
        types = [(field, part.dtype) for field, part in zip(fields, parts, strict=True)]
        return np.rec.fromarrays(parts, types) if unit else array, unit
    if array.dtype.kind != "O" or array.ndim > 2 or not array.size:
        return array, None
    columns = array.reshape(len(array) if array.ndim else 1, -1).T
    numbers, unit = _stacked([pd.Series(column, dtype=object) for column in columns])
    return numbers.reshape(array.shape), unit


def in_ticks(values: Any) -> Any:
    """Values that are all dates or durations as counts of their type's unit; others as they are."""
    values = as_pandas(values)
    if isinstance(values, pd.DataFrame):
        if not all(dtype.kind in "mM" for dtype in values.dtypes):
            return values
        ticks = np.asarray(values, dtype=np.float64)
        return pd.DataFrame(np.where(values.isna(), np.nan, ticks), columns=values.columns)
    if isinstance(values, np.ndarray | np.generic | pd.Series) and values.dtype.kind in "mM":
        return np.where(pd.isna(values), np.nan, np.asarray(values, dtype=np.float64))
    return values


def _stacked(columns: list[pd.Series]) -> tuple[np.ndarray, str | None]:
    parts, units = zip(*map(_series_in_days, columns), strict=True)
    return np.column_stack(parts), next(filter(None, units), None)


def _series_in_days(series: pd.Series) -> tuple[np.ndarray, str | None]:
    if (times := _times(series := _without_arrow(series))) is not None:
        return in_days(times), unit_of(times)
    array = np.asarray(series)
    return np.where(pd.isna(array), np.nan, array) if array.dtype.kind == "O" else array, None


def _without_arrow(series: pd.Series) -> pd.Series:
    """Arrow's dates and dictionaries as pandas' own, so that each kind is handled once."""
    if not isinstance(series.dtype, pd.ArrowDtype):
        return series
    return as_pandas(series.array.__arrow_array__())


def _times(series: pd.Series) -> np.ndarray | None:
    """A column of dates or durations in NumPy's type for them; None for any other column."""
    if series.dtype == object:
        kind = pd.api.types.infer_dtype(series, skipna=True)
        if kind in ("date", "datetime", "datetime64"):
            series = pd.to_datetime(series, utc=True)
        elif kind in ("timedelta", "timedelta64"):
            series = pd.to_timedelta(series)
        elif kind == "time":
            series = pd.to_timedelta(series.map(str, na_action="ignore"))
        elif kind == "period":
            series = pd.to_datetime(series.map(lambda x: x.start_time, na_action="ignore"))
    if isinstance(series.dtype, pd.PeriodDtype):
        series = series.dt.start_time
    if isinstance(series.dtype, pd.DatetimeTZDtype):
        series = series.dt.tz_convert(None)
    return series.to_numpy() if series.dtype.kind in "mM" else None


def _spelled_numbers(series: pd.Series) -> pd.Series:
    try:
        return series if series.dtype.kind in "fiubc" else series.astype(np.float64)
    except (TypeError, ValueError):
        return series


def _column(name: str, series: pd.Series) -> Column:
    if isinstance(series.dtype, pd.CategoricalDtype) and series.cat.ordered:
        names = [level_name(level) for level in series.cat.categories.tolist()]
        return Text.spelled(series.cat.codes.to_numpy(), names, ordered=True)
    kind = "categorical"
    if not isinstance(series.dtype, pd.CategoricalDtype):
        kind = pd.api.types.infer_dtype(series, skipna=True)
    if kind in _NUMBERS:
        return series.to_numpy(np.float64, na_value=np.nan)
    if kind not in ("string", "categorical"):
        if series.isna().all():
            return np.full(len(series), np.nan)
        raise ValueError(
            f"column {name!r} of X holds {kind} values; make it numbers, strings or dates"
        )
    codes, levels = pd.factorize(series)
    return Text.spelled(codes, [level_name(level) for level in levels.tolist()])
