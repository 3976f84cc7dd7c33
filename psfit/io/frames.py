"""Data frames: reading a file into one, and taking one apart."""

import logging
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from psfit.comm.mpi import connect
from psfit.io.encoding import MOST_LEVELS, agreed_levels
from psfit.io.table import Column, Table, Text, level_name


def read(
    path: str | os.PathLike[str],
    *,
    target: str | None = None,
    comm: Any = None,
    exclude: str | Sequence[str] = (),
    text: str | Sequence[str] = (),
) -> tuple[pd.DataFrame, pd.Series | None]:
    """Read this rank's share of the rows of a CSV file. Collective if `comm` is given.

    Parameters
    ----------
    path : path-like
        A comma-separated UTF-8 file with a header.
    target : str, optional
        The column to return as y. Rows without it are dropped; their number in the whole file is
        logged, and kept in ``X.attrs["dropped_rows"]``.
    comm : None, "world" or an mpi4py communicator
        The ranks that share the rows, in consecutive runs.
    exclude : str or list of str
        Columns to leave out.
    text : str or list of str
        Columns to treat as text even though they hold numbers.

    Returns
    -------
    X : DataFrame
        The raw columns, indexed by position in the file. Text columns are categorical, with the
        same categories on every rank if there are at most 1,000; the estimators take them as
        they are.
    y : Series or None
    """
    from psfit.io.csv_reader import read_csv

    ranks = connect(comm)
    exclude, text = ([names] if isinstance(names, str) else names for names in (exclude, text))
    share = read_csv(path, ranks, target=target, exclude=exclude, text=text)
    columns: dict[str, Any] = dict(share.table.columns)
    texts = {name: column for name, column in columns.items() if isinstance(column, Text)}
    for name, agreed in agreed_levels(texts, ranks).items():
        column = texts[name]
        levels = agreed if len(agreed) <= MOST_LEVELS else sorted(column.present())
        columns[name] = pd.Categorical.from_codes(column.recoded(levels), levels)
    X = pd.DataFrame(columns, index=share.table.rows - 1)
    X.attrs["dropped_rows"] = share.dropped
    if share.dropped and ranks.rank == 0:
        logging.getLogger("psfit").warning("dropped %d rows without %r", share.dropped, target)
    return X, None if target is None else pd.Series(share.target, index=X.index, name=target)


def as_pandas(X: Any) -> pd.DataFrame | None:
    """X as a pandas frame if it is a data frame of any kind, else None."""
    if not isinstance(X, pd.DataFrame) and hasattr(X, "to_pandas"):
        X = X.to_pandas()
    return X if isinstance(X, pd.DataFrame) else None


def has_text(frame: pd.DataFrame) -> bool:
    """Whether any column has a type other than a number or a boolean."""
    return any(dtype.kind not in "fiubc" for dtype in set(frame.dtypes))


def table_of(frame: pd.DataFrame) -> Table:
    """The frame's columns. Strings and categoricals are text."""
    columns = {str(name): _column(str(name), series) for name, series in frame.items()}
    if len(columns) < frame.shape[1]:
        raise ValueError("X has several columns of the same name")
    return Table(columns, np.arange(len(frame)))


def _column(name: str, series: pd.Series) -> Column:
    kind = "categorical"
    if not isinstance(series.dtype, pd.CategoricalDtype):
        kind = pd.api.types.infer_dtype(series, skipna=True)
    if kind in ("floating", "integer", "mixed-integer-float", "boolean", "decimal", "empty"):
        return series.to_numpy(np.float64, na_value=np.nan)
    if kind not in ("string", "categorical"):
        raise ValueError(f"column {name!r} of X holds {kind} values; make it numbers or strings")
    codes, levels = pd.factorize(series)
    return Text(codes, [level_name(level) for level in levels])
