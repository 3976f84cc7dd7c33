"""Checks of settings, each raising a ValueError that names the argument."""

import math
from collections.abc import Collection, Hashable, Mapping, Set
from numbers import Integral, Real
from typing import Any

import numpy as np

from psfit.kernels.arrays import Floats, Indices


def require_integer(name: str, value: Any, *, least: int = 0) -> None:
    """`value` is an integer of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")


def require_number(name: str, value: Any, *, positive: bool = False) -> None:
    """`value` is finite and not negative, or above zero if it must be `positive`."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not 0 <= value < math.inf or (positive and value == 0):
        bound = "above 0" if positive else "of at least 0"
        raise ValueError(f"{name} must be a finite number {bound}, not {value!r}")


def require_flag(name: str, value: Any) -> None:
    """`value` is True or False."""
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, not {value!r}")


def require_choice(name: str, value: Any, choices: Collection[str]) -> None:
    """`value` is one of the strings `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def group_numbers(name: str, labels: Any, size: int) -> Indices:
    """An integer for each of `size` labels of any kind, equal where they are."""
    if isinstance(labels, Mapping | Set):
        raise ValueError(
            f"{name} must be a sequence with a label for each column, not a {type(labels).__name__}"
        )
    labels = list(labels) if np.iterable(labels) and not isinstance(labels, str) else [labels]
    if len(labels) != size or not all(isinstance(label, Hashable) for label in labels):
        raise ValueError(f"{name} must have one label for each of the {size} columns")
    if any(label != label for label in labels):
        raise ValueError(f"{name} contains NaN; give each column a label")
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(label, len(numbers)) for label in labels], dtype=np.intp)


def sides_of(bounds: Any, hint: str = "") -> list[Floats]:
    """The lower and the upper bounds, with infinities for None."""
    try:
        lower, upper = (np.array(side, dtype=object) for side in bounds)
        sides = [
            np.where(side == np.array(None), default, side).astype(np.float64)
            for side, default in ((lower, -np.inf), (upper, np.inf))
        ]
    except (TypeError, ValueError) as error:
        raise ValueError(f"bounds must be a pair (lower, upper), not {bounds!r:.100}") from error
    if not ((sides[0] <= 0).all() and (sides[1] >= 0).all()):
        raise ValueError(
            f"bounds must admit 0, the coefficient of a feature that is left out{hint}"
        )
    return sides


def non_finite_message(argument: str, value: float, place: str) -> str:
    """The error for a NaN or infinity in an argument."""
    return f"{argument} contains {'NaN' if np.isnan(value) else 'infinity'} at {place}"
