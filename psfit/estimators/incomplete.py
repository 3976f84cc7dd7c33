"""The estimators' `missing`: rows that lack a value, in a fit and in a score."""

import copy
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from psfit.comm.base import Communicator
from psfit.comm.grid import GridCommunicator
from psfit.estimators.gpu_input import on_host
from psfit.estimators.targets import Data, checked_target, has_names, one_per_row, survival_columns
from psfit.io.gaps import Gaps, dropped_notes, imputed_notes
from psfit.io.inspection import lost_censoring
from psfit.io.missing import Fills, filled
from psfit.io.names import Names
from psfit.io.on_disk import OnDisk
from psfit.io.table import Places, Table, is_missing
from psfit.kernels.arrays import Floats, Indices, Mask, is_sparse

_BY_ROW = "sample_weight", "offset", "strata", "entry", "clients", "groups"


def completed(data: Data, missing: str, comm: Communicator, *, survival: bool) -> Data:
    """The data with their incomplete rows dropped, or their gaps filled. Collective."""
    with comm.agreed():
        if isinstance(comm, GridCommunicator):
            raise ValueError(f"on a Grid, missing must be 'error': {missing} before you split X")
        X = data.X if has_names(data.X) else _table(on_host(data.X), data.names)
        by_row = {name: getattr(data, name) for name in _BY_ROW}
        y, gaps = checked_target(data.y, X.shape[0]), Gaps()
        targeted, kept = _usable(y, by_row, missing, survival)
        if missing == "drop":
            kept &= gaps.complete_rows(X)
        if not kept.all():
            X = X.with_rows(kept) if isinstance(X, OnDisk) else X[kept]
    counts = np.array([len(kept), (~targeted).sum(), (~kept).sum()], np.float64)
    n_rows, untargeted, dropped = map(int, comm.sum(counts))
    told, fills = (
        dropped_notes(untargeted, dropped - untargeted, data.target or "y"),
        data.origin.fills,
    )
    if missing == "impute" and dropped < n_rows:
        X, fills, n_filled = _imputed(X, gaps, comm, borrowed=not has_names(data.X) and kept.all())
        told += imputed_notes(n_filled)
    warnings = gaps.warnings(comm)
    with comm.agreed():
        if n_rows and dropped == n_rows:
            raise ValueError("; ".join(["no row is left", *told, *warnings]))
        if isinstance(X, Table) and dropped:  # so that an infinity is reported in its own row
            X.require_complete()
    if survival and dropped:
        events = survival_columns(y)[1]
        by_fate = ~targeted[~kept], events[~kept], events[kept]
        warnings += lost_censoring(*by_fate, ("time", "event"), comm)
    for note in told if comm.rank == 0 else ():
        logging.getLogger("psfit").warning("%s", note)
    return replace(
        data,
        X=X.numbers if isinstance(X, Table) and not (has_names(data.X) or X.texts) else X,
        y=_rows(y, kept),
        **{name: _rows(values, kept) for name, values in by_row.items()},
        origin=replace(data.origin, fills=fills),
        notes=[*data.notes, *warnings],
        kept=kept if dropped else None,
        n_dropped=dropped,
    )


def scored_rows(
    missing: str,
    scores: Floats,
    y: np.ndarray,
    sample_weight: Any,
    *,
    survival: bool = False,
    **others: Any,
) -> tuple[Any, ...]:
    """The arguments from `scores` on, without the rows that a fit would have dropped."""
    by_row = {"sample_weight": sample_weight, **others}
    by_row = {name: x if x is None else np.asarray(on_host(x)) for name, x in by_row.items()}
    if missing == "error":
        return scores, y, *by_row.values()
    y = checked_target(y, len(scores))
    kept = _usable(y, by_row, missing, survival)[1] & ~_lacking(scores)
    return tuple(_rows(values, kept) for values in (scores, y, *by_row.values()))


def with_gaps(missing: str, name: str, values: Any, n_rows: int) -> Floats:
    """`one_per_row` for rows to predict, with NaN where `missing` drops one."""
    gaps = pd.isna(values) & (missing == "drop")
    numbers = one_per_row(name, np.where(gaps, 0, values), n_rows)
    return np.where(gaps, np.nan, numbers)


def plus_offset(missing: str, eta: Floats, offset: Any, *, needed: bool) -> Floats:
    """The scores of rows to predict. An offset is `needed` if the fit had one."""
    if offset is not None:
        return (eta.T + with_gaps(missing, "offset", offset, len(eta))).T
    if needed:
        raise ValueError(
            "the model was fitted with an offset, so pass one; offset=0 is none. GridSearchCV "
            "passes it to `score` only after sklearn.set_config(enable_metadata_routing=True)"
        )
    return eta


def blanked(labels: np.ndarray, scores: Floats) -> np.ndarray:
    """Predicted labels, with NaN in the rows that have no score."""
    if (dropped := _lacking(scores)).any():
        labels = labels.astype(np.float64 if labels.dtype.kind in "iuf" else object)
        labels[dropped] = np.nan
    return labels


def folds_of_kept(cv: Any, kept: Mask | None, comm: Communicator) -> Any:
    """`cv` for the rows that are left, if it lists rows as the user numbers them. Collective."""
    from sklearn.model_selection import PredefinedSplit

    if kept is None:
        return cv
    everyone = np.concatenate(comm.by_shard(kept)[0])
    if isinstance(cv, PredefinedSplit):
        return _ListedFolds(cv.split(), everyone)
    return _ListedFolds(cv, everyone) if np.iterable(cv) and not hasattr(cv, "split") else cv


@dataclass(frozen=True, eq=False)
class _ListedFolds:
    folds: Any
    kept: Mask

    def split(self, *_: Any) -> Iterator[list[Indices]]:
        places = np.cumsum(self.kept) - 1
        for fold in self.folds:
            yield [places[rows][self.kept[rows]] for rows in fold]


def _table(X: Any, names: list[str] | None) -> Table:
    if is_sparse(X):
        X = X.tocsr(copy=True)
        X.sum_duplicates()
    return Table(Names(names or range(X.shape[1])), X, {}, Places(np.arange(X.shape[0])))


def _usable(
    y: np.ndarray, by_row: dict[str, Any], missing: str, survival: bool
) -> tuple[Mask, Mask]:
    """The rows that have a target, and those of them that `missing` keeps, whatever X holds."""
    target, event = survival_columns(y) if survival else (y, None)
    targeted = ~_lacking(target)
    kept = targeted.copy()
    for name, values in (by_row | {"the event": event}).items():
        if values is None or not values.ndim:
            continue
        if len(values) != len(kept):
            raise ValueError(f"{name} has shape {values.shape}, but X has {len(kept)} rows")
        lacking = _lacking(values) & targeted
        if missing == "impute" and lacking.any():
            raise ValueError(
                f"{name} is missing at row {np.argmax(lacking)}, and only features are imputed. "
                "missing='drop' leaves such rows out"
            )
        kept &= ~lacking
    return targeted, kept


def _lacking(values: np.ndarray) -> Mask:
    return pd.isna(values).any(axis=tuple(range(1, values.ndim)))


def _rows(values: Any, kept: Mask) -> Any:
    if values is None or not values.ndim or kept.all():
        return values
    values = values[kept]
    if values.dtype.kind == "O" and values.ndim == 1:  # the gaps alone may have made it so
        return np.asarray(pd.Series(values, dtype=object).infer_objects())
    return values


def _imputed(
    X: Table | OnDisk, gaps: Gaps, comm: Communicator, *, borrowed: Any
) -> tuple[Table | OnDisk, Fills, int]:
    """X filled in, with what, and in how many cells. `borrowed` numbers are the user's own."""
    names, text = _agreed_columns(X, comm)
    with comm.agreed():
        if isinstance(X, Table) and not X.shape[0]:
            seen: Table | OnDisk = Table.of({}, X.places)
        elif isinstance(X, Table):
            for name in text - X.texts.keys():
                if not is_missing(X.cells(name)).all():
                    raise ValueError(f"column {name!r} is numeric here, but text on another rank")
            X = seen = X.with_text(text)
        else:
            seen = X
    fills, n_filled = gaps.fills(seen, names, text, comm)
    with comm.agreed():
        if isinstance(X, OnDisk):
            X = X.filled(fills)
        elif n_filled:
            X = filled(replace(X, numbers=copy.copy(X.numbers)) if borrowed else X, fills)
    return X, fills, n_filled


def _agreed_columns(X: Table | OnDisk, comm: Communicator) -> tuple[Names, set[str]]:
    """The columns' names, and those that are text anywhere. A rank without rows has no say."""
    own = X.names.numbers or tuple(X.names)
    found = comm.union({(own, tuple(X.texts))} if X.shape[0] else set())
    lists = {names for names, _ in found}
    with comm.agreed():
        if len(lists) > 1:
            raise ValueError("X must have the same columns on every rank")
    return Names(lists.pop()), {name for _, text in found for name in text}
