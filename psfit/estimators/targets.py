"""Targets and sample weights: checked on each rank, with classes agreed across ranks."""

from typing import Any

import numpy as np

from psfit.comm.base import Communicator
from psfit.kernels.arrays import Floats, Mask
from psfit.problems.problem import non_finite_message


def finite_numbers(name: str, values: Any) -> Floats:
    """`values` as a contiguous float64 array."""
    try:
        if np.iscomplexobj(values := np.asarray(values)):
            raise ValueError("Complex data not supported")
        numbers = np.array(values, dtype=np.float64, order="C")
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold real numbers: {error}") from error
    bad = np.flatnonzero(~np.isfinite(numbers))
    if len(bad):
        raise ValueError(non_finite_message(name, numbers.flat[bad[0]], f"row {bad[0]}"))
    return numbers


def checked_target(y: Any, n_rows: int) -> np.ndarray:
    """y as a vector with one entry for each row."""
    y = np.asarray(y)
    if y.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(f"X and y have inconsistent numbers of samples: {n_rows} and {y.shape}")
    return y.ravel()


def checked_weights(sample_weight: Any, n_rows: int) -> Floats:
    """One weight for each row, none negative."""
    weights = finite_numbers("sample_weight", 1.0 if sample_weight is None else sample_weight)
    if weights.ndim == 0:
        weights = np.full(n_rows, weights)
    if weights.shape != (n_rows,):
        raise ValueError(f"sample_weight has shape {weights.shape}, but X has {n_rows} rows")
    if (weights < 0).any():
        raise ValueError(f"sample_weight is negative at row {np.argmax(weights < 0)}")
    return weights


def require_labels(y: np.ndarray) -> None:
    """Raise a ValueError if a label is missing."""
    if y.dtype.kind == "f":
        finite_numbers("y", y)
    elif y.dtype.kind == "O":
        from pandas import isna

        if (missing := isna(y)).any():
            raise ValueError(f"y contains a missing label (NaN) at row {np.argmax(missing)}")


def distinct_values(y: np.ndarray, comm: Communicator, most: int) -> np.ndarray:
    """All ranks' sorted labels if there are at most `most`, and otherwise some more. Collective."""
    with comm.agreed():
        try:
            own = np.unique(y)[: most + 1]
        except TypeError as error:
            raise ValueError(
                "y mixes labels of different types, such as numbers and strings"
            ) from error
    found = [labels for labels in comm.collect(own) if len(labels)]
    with comm.agreed():
        if len({isinstance(labels[0], str) for labels in found}) > 1:
            raise ValueError("y holds strings on some ranks and numbers on others")
    return np.unique(np.concatenate(found)) if found else own


def two_classes(y: np.ndarray, counted: Mask, comm: Communicator) -> tuple[np.ndarray, Floats]:
    """The two labels among all ranks' `counted` rows, and y coded as 0 and 1. Collective."""
    classes = distinct_values(y[counted], comm, 2)
    with comm.agreed():
        if len(classes) > 2:
            raise ValueError(
                "Only binary classification is supported, but y has more than two classes"
            )
        if len(classes) == 1:
            raise ValueError(
                f"y has only one class, {classes.tolist()[0]!r}, but a classifier needs two"
            )
    # Without any class there are no rows or no weights, which building the problem reports.
    return classes, (y == classes[1]).astype(np.float64) if len(classes) and len(y) else np.zeros(
        len(y)
    )
