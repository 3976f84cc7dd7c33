"""Calling users' functions, and checking what they return."""

from collections.abc import Callable
from typing import Any

import numpy as np

from psfit.kernels.arrays import Floats


class NonFiniteError(ValueError):
    """A user's function returned NaN or infinity."""


def checked_call(
    name: str, function: Callable[..., Any], shape: tuple[int, ...], *args: Floats
) -> Floats:
    """The finite array of this shape that `function` returns. It gets copies of its arguments."""
    return checked_array(name, guarded_call(name, function, *args), shape)


def guarded_call(name: str, function: Callable[..., Any], *args: Floats) -> Any:
    """The result of `function`; if it raises, a RuntimeError that says whose error it is."""
    try:
        return function(*(argument.copy() for argument in args))
    except Exception as error:
        raise RuntimeError(
            f"the problem's {name} raised {type(error).__name__}: {error}"
        ) from error


def checked_array(name: str, returned: Any, shape: tuple[int, ...]) -> Floats:
    """What a user's function `returned`, as a finite array of this shape."""
    array = np.asarray(returned)
    if array.dtype.kind not in "fiu" or array.shape != shape:
        wanted = f"an array of shape {shape}" if shape else "a number"
        found = f"shape {array.shape}" if array.dtype.kind in "fiu" else f"{returned!r:.60}"
        raise ValueError(f"the problem's {name} must return {wanted}, not {found}")
    if not np.isfinite(array).all():
        raise NonFiniteError(
            f"the problem's {name} returned {'NaN' if np.isnan(array).any() else 'infinity'}"
        )
    return array.astype(np.float64)
