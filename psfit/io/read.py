"""`psfit.read`: a rank's share of some files, as a frame or a matrix."""

import logging
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from psfit.comm.base import Communicator
from psfit.comm.mpi import connect
from psfit.io.encoding import MOST_LEVELS, agreed_levels
from psfit.io.readers.options import Reading
from psfit.io.readers.share import open_source, read_share
from psfit.io.table import Table
from psfit.io.times import UNITS_ATTRIBUTE
from psfit.kernels.arrays import is_sparse


def read(
    path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    target: str | int | None = None,
    comm: Any = None,
    columns: str | Sequence[str | int] | None = None,
    exclude: str | Sequence[str] = (),
    text: str | Sequence[str] = (),
    missing: str = "keep",
    max_memory: float | str | None = None,
    transpose: bool = False,
    sheet: str | int | None = None,
    covariates: str | os.PathLike[str] | None = None,
    format: str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    skip_rows: int | None = None,
    header: bool = True,
    na_values: Any = (),
    default_na: bool = True,
    first_index: int | None = None,
    n_features: int | None = None,
) -> tuple[Any, pd.Series | None]:
    """Read this rank's share of the rows of some files. Collective if `comm` is given.

    What was dropped, imputed or assumed is logged as a warning, on rank 0.

    Parameters
    ----------
    path : path-like, or list of them
        CSV or TSV, Excel, LIBSVM, Parquet, Feather, .npy, .npz, HDF5 or PLINK's .bed: a file, or a
        folder or pattern of shards.
    target : str or int, optional
        The column to return as y; for a bare matrix also a position, or a .npy file. By default a
        LIBSVM file's labels, or an array named y. Rows without it are dropped. For genotypes, a
        table of phenotypes as "FILE" or "FILE:COLUMN", and by default the phenotype in the .fam.
    comm : None, "world" or an mpi4py communicator
        The ranks that share the rows, in consecutive runs.
    columns : str or list of str, optional
        The only columns to keep in X; for a bare matrix also positions.
    exclude : str or list of str
        Columns to leave out.
    text : str or list of str
        Columns to treat as text even though they hold numbers.
    missing : "keep", "error", "drop" or "impute", default "keep"
        A missing feature is returned as NaN, which a fit refuses; or is refused here; or its row
        is dropped; or it takes the column's mean or commonest level over all ranks.
    max_memory : bytes, or a size such as "4G", optional
        What this process may use. By default its part of the host's free memory.
    transpose : bool, default False
        Whether the file has a row for each variable, with its name in the first column.
    sheet : str or int, optional
        A workbook's sheet, by name or by position from 0. By default the first that names
        the target, or else has cells.
    covariates : path-like, optional
        For genotypes, a table of more features, matched to the samples by their ids.
    format : "csv", "excel", "libsvm", "parquet", "feather", "npy", "npz", "hdf5" or "plink"
    delimiter, decimal, encoding : str, optional
    skip_rows : int, optional
        The lines above the header. These five are found from the file unless they are given.
    header : bool, default True
        Without one, the columns are named x0, x1, ...
    na_values : str, number or list of them
        More spellings of a missing value.
    default_na : bool, default True
        Whether the usual spellings, such as NA, count. An empty cell always does.
    first_index, n_features : int, optional
        For LIBSVM: the index of the first column, 0 or 1, and the number of columns. By default 1
        unless there is a 0, and as many as there are. Give both to match an earlier file.

    Returns
    -------
    X : DataFrame, array, sparse matrix, or rows on disk
        Named columns come as a frame, indexed by position in the files and with the number of rows
        dropped in ``X.attrs["dropped_rows"]``. Its text columns are categorical, with the same
        categories on every rank if there are at most a million. Dates and durations are days. Rows
        that exceed `max_memory` stay on disk if the format allows it. Genotypes always do. The
        estimators take all of these as they are.
    y : Series or None
    """
    ranks = connect(comm)
    with ranks.agreed():
        exclude, text = _listed(exclude), _listed(text)
        reading = Reading(
            format=format,
            columns=None if columns is None else tuple(_listed(columns)),
            transpose=transpose,
            sheet=sheet,
            covariates=None if covariates is None else os.fsdecode(covariates),
            delimiter=delimiter,
            decimal=decimal,
            encoding=encoding,
            skip_rows=skip_rows,
            header=header,
            na_values=tuple(_listed(na_values)),
            default_na=default_na,
            first_index=first_index,
            n_features=n_features,
            missing=missing,
            max_memory=max_memory,
        )
    name = None if target is None else str(target)
    share = read_share(open_source(path, ranks, reading, target=name, text=text, exclude=exclude))
    for note in share.notes if ranks.rank == 0 else ():
        logging.getLogger("psfit").warning("%s", note)
    X: Any = share.X
    if isinstance(X, Table) and not X.texts and (X.names.numbers or is_sparse(X.numbers)):
        X = X.numbers
    elif isinstance(X, Table):
        X = _frame_of(X, share.positions, ranks)
        X.attrs["dropped_rows"] = share.dropped
        X.attrs |= {UNITS_ATTRIBUTE: share.origin.units} if share.origin.units else {}
    if share.target is None:
        return X, None
    kind = pd.CategoricalDtype(order, ordered=True) if (order := share.order()) else None
    return X, pd.Series(share.y(), share.positions, kind, share.target)


def _listed(names: Any) -> list[str]:
    if isinstance(names, set):  # in the same order on every rank
        return sorted(map(str, names))
    return [str(name) for name in ([names] if np.ndim(names) == 0 else names)]


def _frame_of(table: Table, index: np.ndarray, comm: Communicator) -> pd.DataFrame:
    frame = pd.DataFrame(table.numbers, index, list(table.numeric), copy=False)
    texts = {name: table.texts[name] for name in table.names if name in table.texts}
    coded, ordered = {}, comm.union({name for name, text in texts.items() if text.ordered})
    for name, agreed in agreed_levels(texts, comm).items():
        levels = agreed if len(agreed) <= MOST_LEVELS else sorted(texts[name].present())
        coded[name] = pd.Categorical.from_codes(
            texts[name].recoded(levels), levels, name in ordered
        )
    if not coded:
        return frame
    return pd.concat([frame, pd.DataFrame(coded, index)], axis=1)[list(table.names)]
