"""Damped Newton's method from Python, for intercepts alone and for a local proximal step."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from psfit.kernels.arrays import Floats
from psfit.problems.factor import Solve

#: Given a point and whether the Hessian is wanted: value, gradient and a solver for the Hessian.
Evaluate = Callable[[Floats, bool], tuple[float, Floats, Solve | None]]


@dataclass(frozen=True)
class Minimum:
    """Where Newton's method ended, and the last Hessian it used."""

    point: Floats
    value: float
    solve: Solve
    converged: bool


def minimise(
    evaluate: Evaluate,
    point: Floats,
    *,
    relative: float,
    absolute: float,
    reuse: bool = False,
    solve: Solve | None = None,
    max_steps: int = 200,
) -> Minimum:
    """Minimise until the decrement ``g' inv(H) g`` is below ``relative * |value| + absolute``.

    With `reuse`, a Hessian (at first `solve`) is kept while it shrinks the decrement fast.
    """
    value, gradient, fresh = evaluate(point, solve is None)
    previous = np.inf
    for _ in range(max_steps):
        solve = fresh or solve
        assert solve is not None
        step = solve(gradient)
        decrement = float(gradient @ step)
        rounding = 1e-14 * abs(value)
        if decrement <= relative * abs(value) + absolute or previous <= decrement <= rounding:
            return Minimum(point - step, value - decrement / 2, solve, True)
        if not np.isfinite(decrement + value):  # the loss has overflowed
            return Minimum(point, value, solve, False)
        refresh = not reuse or decrement > 0.05 * min(previous, abs(value))
        # In a flat region the full step can be absurdly long.
        length = min(1.0, 100 * max(1.0, float(np.abs(point).max())) / float(np.abs(step).max()))
        for _ in range(40):
            trial = evaluate(point - length * step, refresh)
            if trial[0] <= value - 1e-4 * length * decrement + rounding:
                break
            length /= 3
        else:
            return Minimum(point, value, solve, decrement <= 1e4 * rounding)
        point, previous = point - length * step, decrement
        value, gradient, fresh = trial
    assert solve is not None
    return Minimum(point, value, solve, False)
