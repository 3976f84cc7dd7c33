"""How much of a layer to keep."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from psfit.problems.patterns import n_in_m


@dataclass(frozen=True, kw_only=True)
class Budget:
    """The most that a convolution or linear layer keeps: a count, or a share as a float.

    Parameters
    ----------
    filters : int or float, optional
        Its outputs. The channels that they feed in later layers go with them, and so do the
        filters that a residual link adds to them.
    channels : int or float, optional
        Its inputs, and with them the filters that produce those.
    shapes : int or float, optional
        The positions of a convolution's kernel.
    pattern : str, optional
        Such as "2:4": N single weights in each M consecutive input channels, for each filter and
        position.
    """

    filters: int | float | None = None
    channels: int | float | None = None
    shapes: int | float | None = None
    pattern: str | None = None

    def __post_init__(self) -> None:
        for name in ("filters", "channels", "shapes"):
            if (amount := getattr(self, name)) is not None:
                require_amount(name, amount)
        if self.pattern is not None:
            n_in_m(self.pattern)


def require_amount(name: str, amount: Any) -> None:
    """It is a count of at least 1, or a share above 0."""
    most = float("inf") if isinstance(amount, Integral) else 1
    if isinstance(amount, bool) or not isinstance(amount, Real) or not 0 < float(amount) <= most:
        raise ValueError(
            f"{name} must be a count of at least 1 or a share up to 1.0, not {amount!r}"
        )


def count_of(amount: int | float | None, size: int) -> int:
    """How many of `size` things an amount keeps."""
    if amount is None:
        return size
    return (
        min(int(amount), size)
        if isinstance(amount, Integral)
        else max(1, int(amount * size + 1e-9))
    )


def by_layer(budgets: Any, layers: Mapping[str, Any]) -> dict[str, Budget]:
    """From one budget for all these layers, or from some by name."""
    if isinstance(budgets, Budget):
        return dict.fromkeys(layers, budgets)
    if not (isinstance(budgets, Mapping) and all(isinstance(b, Budget) for b in budgets.values())):
        raise ValueError("budgets must be a Budget, or a dict of them by the names of layers")
    for name in budgets.keys() - layers.keys():
        close = difflib.get_close_matches(str(name), layers, n=1, cutoff=0)[0]
        raise ValueError(
            f"the model has no convolution or linear layer {name!r}. Did you mean {close!r}?"
        )
    return dict(budgets)
