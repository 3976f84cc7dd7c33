"""Taking a data frame apart into a `Table`."""

from typing import Any

import numpy as np
import pandas as pd

from psfit.io.names import Names, require_columns
from psfit.io.table import Column, Places, Table, Text, level_name


def as_pandas(X: Any) -> pd.DataFrame | None:
    """X as a pandas frame if it is a data frame of any kind, else None."""
    if not isinstance(X, pd.DataFrame) and hasattr(X, "to_pandas"):
        X = X.to_pandas()
    return X if isinstance(X, pd.DataFrame) else None


def has_text(frame: pd.DataFrame) -> bool:
    """Whether any column has a type other than a number or a boolean."""
    return any(dtype.kind not in "fiubc" for dtype in set(frame.dtypes))


def table_of(frame: pd.DataFrame, only: Names | None = None) -> Table:
    """The frame's columns, or `only` some. Strings and categoricals are text."""
    series = {str(name): column for name, column in frame.items()}
    if len(series) < frame.shape[1]:
        raise ValueError("X has several columns of the same name")
    require_columns(only or (), series)
    columns = {name: _column(name, series[name]) for name in (series if only is None else only)}
    return Table.of(columns, Places(np.arange(len(frame))))


def _column(name: str, series: pd.Series) -> Column:
    kind = "categorical"
    if not isinstance(series.dtype, pd.CategoricalDtype):
        kind = pd.api.types.infer_dtype(series, skipna=True)
    if kind in ("floating", "integer", "mixed-integer-float", "boolean", "decimal", "empty"):
        return series.to_numpy(np.float64, na_value=np.nan)
    if kind not in ("string", "categorical"):
        raise ValueError(f"column {name!r} of X holds {kind} values; make it numbers or strings")
    if kind == "categorical" and series.cat.ordered:
        names = [level_name(level) for level in series.cat.categories]
        return Text.spelled(series.cat.codes.to_numpy(), names, ordered=True)
    codes, levels = pd.factorize(series)
    return Text.spelled(codes, [level_name(level) for level in levels])
