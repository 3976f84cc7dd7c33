"""From the X, y and other arguments that users give an estimator to one rank's `Data`."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_array, column_or_1d, validate_data

from psfit.comm.base import Communicator
from psfit.estimators.gpu_input import gpu_matrix, on_host
from psfit.estimators.incomplete import completed
from psfit.estimators.settings import Settings, as_list
from psfit.estimators.targets import Data, require_labels
from psfit.io.encoding import Origin
from psfit.io.frames import array_in_days, as_pandas, frame_of, plain_matrix, table_of, unmasked
from psfit.io.inspection import coded_gaps, misaligned
from psfit.io.on_disk import OnDisk
from psfit.io.times import UNITS_ATTRIBUTE
from psfit.kernels.arrays import STORED_TYPES, is_sparse
from psfit.kernels.device import is_on_gpu

_FLOATS = np.float64, np.float32
_NUMBERS = "sample_weight", "offset", "entry"


def data_of(
    estimator: BaseEstimator,
    settings: Settings,
    X: Any,
    y: Any,
    by_row: dict[str, Any],
    *,
    on_grid: bool,
) -> Data:
    """This rank's rows. It also sets the estimator's `feature_names_in_`, or removes it."""
    frame, notes = None if is_on_gpu(X) else frame_of(X), list[str]()
    if frame is None:
        vars(estimator).pop("feature_names_in_", None)
    else:
        validate_data(estimator, frame, skip_check_array=True)
        notes += misaligned(
            frame.index, _indexes({"y": y, **by_row} if frame is X else {}), "index"
        )
        notes += [] if on_grid else _by_position(settings, frame.columns)
    X, units = features_of(estimator, X if frame is None else frame, on_grid=on_grid)
    notes += coded_gaps(X)
    if frame is not None and (read := frame.attrs.get(UNITS_ATTRIBUTE)):
        units |= {name: unit for name, unit in read.items() if name in frame}

    y = as_pandas(on_host(y))
    target = name if isinstance(name := getattr(y, "name", None), str) and name else None
    outputs = list(map(str, y.columns)) if isinstance(y, pd.DataFrame) else None
    order = _order_of(y)
    if settings.loss_object().classifies:
        y = labels_of(y)
    else:
        y, unit = array_in_days(y.toarray() if is_sparse(y) else y)
        units |= {target or "y": unit} if unit else {}
    names = getattr(estimator, "feature_names_in_", None)
    return Data(
        X,
        y,
        **{
            name: (numbers_of if name in _NUMBERS else labels_of)(values)
            for name, values in by_row.items()
        },
        names=None if names is None else names.tolist(),
        order=order,
        target=target,
        outputs=outputs,
        origin=Origin(X.fills if isinstance(X, OnDisk) else {}, units=units),
        labels=None if frame is None else frame.columns,
        notes=notes,
    )


def agreed_data(data: Data, settings: Settings, comm: Communicator) -> Data:
    """The data with all ranks' warnings and units, and with `missing` applied. Collective."""
    flags = bool(data.notes or data.origin.units), settings.missing != "error"
    any_told, any_gaps = comm.sum(np.array(flags, np.float64))
    if any_told:
        units = dict(sorted(comm.union(set(data.origin.units.items()))))
        notes = sorted(comm.union(set(data.notes)))
        data = replace(data, origin=replace(data.origin, units=units), notes=notes)
    if any_gaps:
        comm.require_same({"missing": settings.missing})
        data = completed(data, settings.missing, comm, survival=settings.loss == "cox")
    return data


def checked_classes(y: np.ndarray) -> np.ndarray:
    """A classifier's y as a vector of classes, unless it has a column for each label."""
    if y.ndim == 2 and y.shape[1] > 1:
        return y
    require_labels(y := y if y.ndim == 1 and y.dtype.kind in "biuf" else column_or_1d(y, warn=True))
    if y.dtype.kind == "f" and (y != np.round(y)).any() and len(np.unique(y)) > 2:
        raise ValueError("Unknown label type: y is continuous. Use SparseRegressor for it")
    return y


def numbers_of(values: Any) -> Any:
    """As a NumPy array, with dates and durations in days; or None."""
    return None if values is None else array_in_days(on_host(values))[0]


def labels_of(values: Any) -> Any:
    """As a NumPy array, or None."""
    if values is None:
        return None
    values = as_pandas(unmasked(on_host(values)))
    return np.asarray(values.toarray() if is_sparse(values) else values)


def features_of(
    estimator: BaseEstimator, X: Any, *, on_grid: bool = False
) -> tuple[Any, dict[str, str]]:
    """X as a matrix if it is all numbers, and else as a table; and the units of any dates.

    It may hold NaN or infinity, which the first pass finds. A block on a grid may have no columns.
    """
    if isinstance(X, OnDisk):
        return X, {}
    if is_on_gpu(X):
        if not ((X := gpu_matrix(X)[0]).shape[1] or on_grid):
            raise ValueError("X has 0 features, but at least 1 is required")
        return X, {}
    X, units = unmasked(X), dict[str, str]()
    if isinstance(X, pd.DataFrame):
        if (matrix := plain_matrix(X)) is not None:
            X = matrix
        elif any(dtype.kind not in "fiubc" for dtype in set(X.dtypes)):
            table, units = table_of(X)
            return table.numbers if on_grid and not table.texts else table, units
    elif isinstance(X, list | tuple) or (isinstance(X, np.ndarray) and X.dtype.kind in "mMO"):
        numbers, unit = array_in_days(X)
        X, units = numbers if unit or numbers.dtype == object else X, {"X": unit} if unit else {}
    if isinstance(X, np.ndarray) and X.dtype == bool:
        X = X.view(np.uint8)
    stored = isinstance(X, np.ndarray) and X.dtype in STORED_TYPES
    # scikit-learn would accept a plain one as it is, after checks that take as long as a small fit.
    if not (stored and type(X) is np.ndarray and X.ndim == 2 and X.shape[1]):
        X = check_array(
            X,
            accept_sparse=("csr", "csc"),
            dtype=None if stored else _FLOATS,
            ensure_all_finite=False,
            ensure_min_samples=0,
            ensure_min_features=int(not on_grid),
            estimator=estimator,
            input_name="X",
        )
    return X, units


def _order_of(y: Any) -> list[Any] | None:
    """The categories of an ordered categorical, which may be a frame's only column."""
    dtype = y.dtypes.iloc[0] if isinstance(y, pd.DataFrame) and y.shape[1] == 1 else None
    dtype = getattr(y, "dtype", None) if dtype is None else dtype
    if isinstance(dtype, pd.CategoricalDtype) and dtype.ordered:
        return dtype.categories.tolist()
    return None


def _indexes(arguments: dict[str, Any]) -> dict[str, pd.Index]:
    return {
        name: x.index for name, x in arguments.items() if isinstance(x, pd.Series | pd.DataFrame)
    }


def _by_position(settings: Settings, columns: pd.Index) -> list[str]:
    """Warnings of settings that are matched with columns by position, but seem to go by name."""
    by_column = {"feature_groups": settings.feature_groups}
    if isinstance(settings.bounds, tuple | list):
        by_column |= {f"bounds[{side}]": limits for side, limits in enumerate(settings.bounds)}
    if isinstance(settings.group_limits, tuple | list) and settings.group_limits:
        by_column["group_limits[0]"] = settings.group_limits[0]
    notes = misaligned(columns, _indexes(by_column), "columns")
    for name in ("include", "unpenalized"):
        notes += _ambiguous(name, getattr(settings, name), columns)
    return notes


def _ambiguous(argument: str, given: Any, columns: pd.Index) -> list[str]:
    items = [] if given is None else as_list(given)
    if not (positions := [x for x in items if isinstance(x, int) and 0 <= x < len(columns)]):
        return []
    labels = columns.tolist()
    places = {label: place for place, label in enumerate(labels)}
    # If the names and the positions pick the same columns, it does not matter which were meant.
    named = {item: places.get(item, item) for item in positions}
    return [
        f"{item} in {argument} is ambiguous: it is taken as the position of column "
        f"{labels[item]!r:.60}, and not as a name. To go by name, make the names strings"
        for item, place in named.items()
        if place not in named
    ][:1]
