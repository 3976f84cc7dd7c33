"""Proximal steps: ``argmin f(x) + (rho/2) |x - centre|^2``."""

from collections.abc import Callable

import numpy as np

from psfit.kernels.arrays import Floats
from psfit.problems import newton
from psfit.problems.factor import Cholesky, Solve, conjugate_gradients
from psfit.problems.objective import LocalObjective

Proximal = Callable[[Floats, float], Floats]

# Wider than this, a rank's Hessian is applied and not formed.
_LARGEST_LOCAL_HESSIAN = 2048


def proximal_of(objective: LocalObjective, ridge: Floats, accuracy: float) -> Proximal:
    """The proximal step of ``objective + x' diag(ridge) x / 2``, to a relative `accuracy`."""
    if objective.loss.quadratic and objective.size <= _LARGEST_LOCAL_HESSIAN:
        _, slopes, curvatures = objective.row_terms(np.zeros(objective.size))
        hessian = objective.hessian(curvatures) + np.diag(ridge)
        return QuadraticProximal(hessian, -objective.gradient(slopes))
    return NewtonProximal(objective, ridge, accuracy)


class QuadraticProximal:
    """For ``f(x) = x'Gx/2 - c'x``: one factorisation for each value of rho."""

    def __init__(self, hessian: Floats, linear: Floats) -> None:
        self._hessian, self._linear = hessian, linear
        self._rho = np.nan

    def __call__(self, centre: Floats, rho: float) -> Floats:
        if rho != self._rho:
            shifted = self._hessian.copy()
            shifted.flat[:: len(shifted) + 1] += rho
            self._rho, self._solve = rho, Cholesky(shifted)
        return self._solve(self._linear + rho * centre)


class NewtonProximal:
    """For any smooth f: Newton's method from the last answer, with the last Hessian."""

    def __init__(self, objective: LocalObjective, ridge: Floats, accuracy: float) -> None:
        self._objective, self._ridge, self._accuracy = objective, ridge, accuracy
        self._point = np.zeros(objective.size)
        self._rho = np.nan
        self._solve: Solve | None = None

    def __call__(self, centre: Floats, rho: float) -> Floats:
        objective, ridge = self._objective, self._ridge

        def evaluate(x: Floats, with_hessian: bool) -> tuple[float, Floats, Solve | None]:
            value, slopes, curvatures = objective.row_terms(x)
            value += float(x @ (ridge * x) + rho * (x - centre) @ (x - centre)) / 2
            gradient = objective.gradient(slopes) + ridge * x + rho * (x - centre)
            return value, gradient, self._solver(curvatures, ridge + rho) if with_hessian else None

        found = newton.minimise(
            evaluate,
            self._point,
            relative=self._accuracy**2,
            absolute=0.0,
            reuse=True,
            solve=self._solve if rho == self._rho else None,
        )
        self._point, self._solve, self._rho = found.point, found.solve, rho
        return found.point

    def _solver(self, curvatures: Floats, shift: Floats) -> Solve:
        objective = self._objective
        if objective.size <= _LARGEST_LOCAL_HESSIAN:
            return Cholesky(objective.hessian(curvatures) + np.diag(shift))
        return conjugate_gradients(
            lambda v: objective.hessian_times(curvatures, v) + shift * v, objective.size
        )


class SmoothProximal:
    """For an f known by its value and gradient alone: L-BFGS from the last answer."""

    def __init__(self, evaluate: Callable[[Floats], tuple[float, Floats]], size: int) -> None:
        self._evaluate, self._point = evaluate, np.zeros(size)

    def __call__(self, centre: Floats, rho: float) -> Floats:
        from scipy.optimize import minimize

        start = self._point
        base, slope = self._evaluate(start)
        # In these units the answer is within one of the start, whatever the problem's scale.
        reach = float(np.linalg.norm(slope + rho * (start - centre))) / rho
        if not reach:
            return start

        def scaled(step: Floats) -> tuple[float, Floats]:
            move = reach * step
            value, gradient = self._evaluate(start + move)
            rise = value - base + rho * float(move @ (start - centre + move / 2))
            # After an overflow, any large value sends the line search back.
            return min(rise / (rho * reach**2), 1e6), (gradient + rho * (start + move - centre)) / (
                rho * reach
            )

        options = {"gtol": 1e-5, "ftol": 0.0, "maxiter": 200, "maxls": 40}
        found = minimize(scaled, np.zeros(len(start)), jac=True, method="L-BFGS-B", options=options)
        self._point = start + reach * found.x
        return self._point


def curvature_of(proximal: Proximal, value: Callable[[Floats], float], size: int) -> float:
    """A rough curvature of f, from its fall between a stiff and a loose step about zero."""
    curvature, zero = 1.0, np.zeros(size)
    for _ in range(8):
        stiff = proximal(zero, 1e3 * curvature)
        high = value(stiff)
        loose = proximal(zero, curvature / 4)
        fall, distance = high - value(loose), float((loose - stiff) @ (loose - stiff))
        if not (fall > 0 and distance > 1e-18 * (stiff @ stiff)):
            return 0.0  # the start is already the minimum, which says nothing
        # A step that rho held back overstates the curvature by 2 rho.
        curvature, guess = max(2 * fall / distance - curvature / 2, curvature / 30), curvature
        if 1 / 3 < curvature / guess < 3:
            break
    return curvature
