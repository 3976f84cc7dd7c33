"""Checks of a symmetric matrix that a user gives, and of the vectors that go with it."""

from typing import Any

import numpy as np

from psfit.kernels.arrays import Floats, is_sparse
from psfit.problems.checks import non_finite_message


def real_numbers(name: str, values: Any) -> Floats:
    """A dense array of finite numbers."""
    try:
        if np.iscomplexobj(values := np.asarray(values.toarray() if is_sparse(values) else values)):
            raise ValueError("Complex data not supported")
        numbers = np.asarray(values, np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold real numbers: {error}") from error
    if len(bad := np.argwhere(~np.isfinite(each := np.atleast_1d(numbers)))):
        raise ValueError(non_finite_message(name, each[tuple(bad[0])], str(bad[0].tolist())))
    return numbers


def require_aligned(title: str, matrix: Any, arguments: dict[str, Any]) -> None:
    """Entries are matched by position, so pandas labels must not say otherwise."""
    columns = list(getattr(matrix, "columns", ()))
    for name, values in {title: matrix, **arguments}.items():
        labels = list(values.index) if hasattr(values, "loc") else columns
        if set(labels) == set(columns) and labels != columns:
            raise ValueError(
                f"the index of {name} has {title}'s columns in another order. Pass "
                f"{name}.loc[{title}.columns]"
            )
