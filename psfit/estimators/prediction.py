"""A fitted model's scores and columns for new rows. It reads only the columns that it uses."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import assert_all_finite, validate_data

from psfit.comm.base import Subgroup
from psfit.estimators.arguments import features_of
from psfit.estimators.blocks import joined_columns, own_columns
from psfit.estimators.gpu_input import gpu_product, on_host
from psfit.estimators.settings import MISSING
from psfit.io import new_rows
from psfit.io.encoding import Encoding
from psfit.io.frames import columns_named, frame_of, in_ticks, plain_matrix, table_of
from psfit.io.inspection import is_reordered
from psfit.io.missing import complete_rows, filled
from psfit.io.model_file import Model
from psfit.io.names import Names
from psfit.io.on_disk import OnDisk
from psfit.io.table import Places, Table
from psfit.kernels.arrays import Floats, Indices, is_sparse
from psfit.kernels.device import is_on_gpu
from psfit.problems.checks import require_choice

_REMEDY = ". With missing='drop' such a row's prediction is NaN; a fit with 'impute' fills it in"
# Small integers that are widened at a time.
_BLOCK_ENTRIES = 1 << 20


def scores_of(
    estimator: BaseEstimator, model: Model, X: Any, coef: Floats
) -> tuple[Floats, list[str]]:
    """X times `coef`, and any warnings. A row that the estimator's `missing` drops gets NaN."""
    require_choice("missing", estimator.missing, MISSING)
    encoding, drops = model.encoding, estimator.missing == "drop"
    used = encoding.with_parents(_used(coef))
    fills, messages = {} if drops else encoding.origin.fills, list[str]()
    sources = np.unique(encoding.sources[used])
    own = Names(map(encoding.input_name, sources.tolist()))
    if isinstance(X, OnDisk):
        table = X.only(encoding.needed(used, X.names)[1], encoding.origin).renamed(own)
    elif (frame := frame_of(X, own if encoding.names and model.in_days else None)) is not None:
        frame = frame if model.in_days else in_ticks(frame)
        frame, messages = _columns_used(estimator, encoding, frame, used, own)
        table, units = _table(encoding, frame, sources, own)
        texts = set(map(encoding.input_name, encoding.levels))
        messages += _other_units(model, {n: unit for n, unit in units.items() if n not in texts})
    elif encoding.levels:
        raise ValueError("X must be a data frame, since the model was fitted on text columns")
    elif is_on_gpu(X) and not (drops or fills or encoding.pairs):
        return _product(X, coef, used), []
    else:
        X, messages = _matrix(estimator, model, on_host(X))
        validate_data(estimator, X, reset=False, skip_check_array=True)
        if not (drops or fills):
            assert_all_finite(X, input_name="X", estimator_name=type(estimator).__name__)
            if not encoding.pairs:
                return _product(X, coef, used), messages
        X = X[:, sources].tocsr() if is_sparse(X) else X[:, sources]
        table = Table(own, X, {}, Places(np.arange(X.shape[0])))

    # A text column with nothing but gaps looks like numbers.
    table = filled(table.with_text([x for x in own if isinstance(fills.get(x), str)]), fills)
    complete = complete_rows(table) if drops else np.ones(table.shape[0], dtype=bool)
    table, scores = table[complete], np.full((len(complete), *coef.shape[1:]), np.nan)
    if (
        encoding.levels
        or encoding.pairs
        or table.texts
        or not encoding.origin.units.keys().isdisjoint(own)
    ):
        matrix, unseen = new_rows.encoded(encoding, table, used, _REMEDY)
        scores[complete] = matrix @ coef[used]
        return scores, messages + unseen
    table.require_complete("X", _REMEDY)
    scores[complete] = _product(table.numbers, coef[used], np.arange(len(used)))
    return scores, messages


def chosen_columns(estimator: BaseEstimator, model: Model, X: Any) -> Any:
    """The columns of X that the model has chosen, as they are."""
    encoding, sources = model.encoding, np.flatnonzero(estimator.support_)
    if isinstance(X, OnDisk):
        raise ValueError("transform needs X in memory, but psfit.read has left it on disk")
    if (frame := None if is_on_gpu(X) else frame_of(X)) is not None:
        own = Names(map(encoding.input_name, sources.tolist()))
        frame, messages = _columns_used(estimator, encoding, frame, model.chosen, own)
        for message in messages:
            warnings.warn(message, UserWarning, stacklevel=4)
        return frame.to_numpy() if encoding.names is None else frame
    if encoding.levels:
        raise ValueError("X must be a data frame, since the model was fitted on text columns")
    X = features_of(estimator, X)[0]
    validate_data(estimator, X, reset=False, skip_check_array=True)
    if estimator.missing == "error" and not is_on_gpu(X):
        assert_all_finite(X, input_name="X", estimator_name=type(estimator).__name__)
    return X[:, sources]


def scores_on_grid(
    estimator: BaseEstimator,
    model: Model,
    X: Any,
    coef: Floats,
    by_row: dict[str, Any],
    node: Subgroup,
) -> Floats:
    """The scores of a node's rows, given this rank's block of them. Call it inside `agreed`."""
    frame, fitted = None if is_on_gpu(X) else frame_of(X), model.encoding
    if fitted.pairs:
        raise ValueError("a model with pairs needs whole rows: pass a communicator, not a Grid")
    X = _matrix(estimator, model, X if frame is None else frame, on_grid=True)[0]
    own = None if frame is None else list(map(str, frame.columns))
    shared = {name: on_host(values) for name, values in by_row.items()}
    width, names = joined_columns(X, own, shared, node)
    if width != fitted.n_inputs or (names and fitted.names and names != fitted.names):
        raise ValueError(
            f"the node's blocks must have the model's {fitted.n_inputs} features, in its order"
        )
    coef = coef[own_columns(X.shape[1], node)]
    if not is_on_gpu(X):
        assert_all_finite(X, input_name="X")
    return node.sum(_product(X, coef, _used(coef)))


def _used(coef: Floats) -> Indices:
    return np.flatnonzero(coef if coef.ndim == 1 else coef.any(axis=1))


def _product(X: Any, coef: Floats, used: Indices) -> Floats:
    """``X @ coef`` from the columns `used`, wherever X is."""
    if is_on_gpu(X):
        return gpu_product(X, coef, used)
    if X.dtype.kind == "f":
        return X[:, used] @ coef[used]
    step = max(1, _BLOCK_ENTRIES // max(1, len(used)))
    starts = range(0, max(1, len(X)), step)
    blocks = (X[start : start + step, used].astype(np.float64) for start in starts)
    return np.concatenate([block @ coef[used] for block in blocks])


def _matrix(
    estimator: BaseEstimator, model: Model, X: Any, *, on_grid: bool = False
) -> tuple[Any, list[str]]:
    X, units = features_of(estimator, X if model.in_days else in_ticks(X), on_grid=on_grid)
    return X, _other_units(model, units)


def _columns_used(
    estimator: BaseEstimator, encoding: Encoding, frame: pd.DataFrame, used: Indices, own: Names
) -> tuple[pd.DataFrame, list[str]]:
    """The columns behind `used`, whose names in the model are `own`; and any warnings."""
    labels, fitted = frame.columns.tolist(), estimator._labels
    offered, sources = Names(map(str, labels)), np.unique(encoding.sources[used])
    if labels == encoding.names:
        return frame.iloc[:, sources], []
    if _goes_by_name(encoding, labels, offered, own):
        return columns_named(frame, encoding.needed(used, offered)[1]), []
    if fitted is not None and len(labels) != len(fitted):
        theirs = Names(map(str, fitted[sources]))
        if all(name in offered for name in theirs):
            return columns_named(frame, theirs), []
    try:
        validate_data(estimator, frame, reset=False, skip_check_array=True)
    except ValueError as error:
        if set(labels) == set(encoding.names or ()):
            error.add_note("Pass X[model.feature_names_in_], or only the chosen columns.")
        raise
    message = (
        "X has the fit's columns in another order, but labels that are not strings are matched "
        "by position. Restore the order, or make the labels strings"
    )
    reordered = fitted is not None and is_reordered(fitted, frame.columns)
    return frame.iloc[:, sources], [message] * reordered


def _goes_by_name(encoding: Encoding, labels: list[Any], offered: Names, own: Names) -> bool:
    """Otherwise scikit-learn's rules apply: it matches columns by position, or refuses them."""
    if encoding.levels:
        return True
    if not all(name in offered for name in own):
        return False
    if encoding.origin.fills or encoding.names is None:
        return bool(encoding.origin.fills)
    if not all(isinstance(label, str) for label in labels):
        return len(labels) != encoding.n_inputs
    # Its checks of an estimator demand an error for the same columns in another order.
    return len(labels) != encoding.n_inputs or set(labels) != set(encoding.names)


def _table(
    encoding: Encoding, frame: pd.DataFrame, sources: Indices, own: Names
) -> tuple[Table, dict[str, str]]:
    """`table_of` a frame of the raw columns `sources`, under their `own` names."""
    if frame.shape[1] > len(own):
        twice = frame.columns[frame.columns.map(str).duplicated()][0]
        raise ValueError(f"X has several columns of the same name, {twice!r}")
    if not encoding.levels and (matrix := plain_matrix(frame)) is not None:
        return Table(own, matrix, {}, Places(np.arange(len(frame)))), {}
    numeric = {own[i] for i, j in enumerate(sources.tolist()) if j not in encoding.levels}
    return table_of(frame, own, numeric)


def _other_units(model: Model, units: dict[str, str]) -> list[str]:
    """Warnings of the dates and durations that were something else in the fit."""
    if units and not model.in_days:
        raise ValueError(
            f"{next(iter(units))!r} holds dates or durations, but the model is from a release that "
            "did not count them in days. Give the numbers that it was fitted on, or fit it again"
        )
    fitted = model.encoding.origin.units
    return [
        f"{name!r} is counted in {unit}, but held other values in the fit. If their unit was "
        "another, convert it to that"
        for name, unit in units.items()
        if unit not in (fitted.values() if name == "X" else (fitted.get(name), fitted.get("X")))
    ]
