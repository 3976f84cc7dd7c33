"""Proximal steps: ``argmin f(x) + (rho/2) |x - centre|^2``."""

from collections.abc import Callable
from typing import Any

import numpy as np

from psfit.kernels.arrays import Floats
from psfit.problems import newton, woodbury
from psfit.problems.curvature import Curvature
from psfit.problems.factor import Solve, conjugate_gradients, shifted_solver
from psfit.problems.objective import LocalObjective

Proximal = Callable[[Floats, float], Floats]

# Wider than this, a rank's Hessian is applied and not formed.
_LARGEST_LOCAL_HESSIAN = 2048
# A `SteppedProximal` takes this many steps with a factorised Hessian, and this many without.
_NEWTON_STEPS, _CONJUGATE_STEPS = 3, 25


def proximal_of(
    objective: LocalObjective, ridge: Floats, accuracy: float, *, in_lockstep: bool = False
) -> Proximal:
    """The proximal step of ``objective + x' diag(ridge) x / 2``, on the objective's device.

    It is found to a relative `accuracy`, unless a test of that would mean waiting for a GPU or
    could part ranks that work `in_lockstep`.
    """
    if objective.size > _LARGEST_LOCAL_HESSIAN and not in_lockstep and woodbury.suits(objective):
        return woodbury.WoodburyProximal(objective, ridge, accuracy)
    device, ridge = objective.device, objective.device.put(ridge)
    if objective.loss.quadratic and objective.size <= _LARGEST_LOCAL_HESSIAN:
        _, slopes, curvatures = objective.row_terms(device.xp.zeros(objective.size))
        hessian = objective.hessian(curvatures) + device.xp.diag(ridge)
        return QuadraticProximal(hessian, -objective.gradient(slopes))
    if device.is_gpu or in_lockstep:
        return SteppedProximal(objective, ridge)
    return NewtonProximal(objective, ridge, accuracy)


class QuadraticProximal:
    """For ``f(x) = x'Gx/2 - c'x``: one factorisation for each value of rho.

    If c is longer than G, x is (features, outputs), flattened, and the outputs share G.
    """

    def __init__(self, hessian: Floats, linear: Floats) -> None:
        self._hessian, self._linear = hessian, linear
        self._rho = np.nan

    def __call__(self, centre: Floats, rho: float) -> Floats:
        if rho != self._rho:
            self._rho, self._solve = rho, shifted_solver(self._hessian, rho)
        right = self._linear + rho * centre
        if len(right) == len(self._hessian):
            return self._solve(right)
        return self._solve(right.reshape(len(self._hessian), -1)).ravel()


class NewtonProximal:
    """For any smooth f: Newton's method from the last answer, with the last Hessian."""

    def __init__(self, objective: LocalObjective, ridge: Floats, accuracy: float) -> None:
        self._objective, self._ridge, self._accuracy = objective, ridge, accuracy
        self._point = np.zeros(objective.size)
        self._rho = np.nan
        self._solve: Any = None

    def __call__(self, centre: Floats, rho: float) -> Floats:
        objective, ridge = self._objective, self._ridge

        def evaluate(x: Floats, with_hessian: bool) -> tuple[float, Floats, Solve | None]:
            loss, slopes, curvatures = objective.row_terms(x)
            value = float(loss + (x @ (ridge * x) + rho * (x - centre) @ (x - centre)) / 2)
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

    def _solver(self, curvatures: Curvature, shift: Floats) -> Solve:
        objective = self._objective
        if objective.size <= _LARGEST_LOCAL_HESSIAN:
            return shifted_solver(objective.hessian(curvatures), shift)
        return conjugate_gradients(
            lambda v: objective.hessian_times(curvatures, v) + shift * v, objective.size
        )


class SteppedProximal:
    """A fixed number of steps from the last answer, with no branch that depends on the data.

    Directions are Polak-Ribiere conjugate gradients, preconditioned by a recent Hessian if that is
    small enough. The exact answer is a fixed point, so an ADMM around it has the same ones.
    """

    def __init__(self, objective: LocalObjective, ridge: Floats) -> None:
        self._objective, self._ridge, self._xp = objective, ridge, objective.device.xp
        self._point, self._eta = self._xp.zeros(objective.size), self._xp.zeros(objective.y.shape)
        self._factorised = objective.size <= _LARGEST_LOCAL_HESSIAN
        self._solve: Solve = lambda gradient: gradient
        self._rho, self._calls = np.nan, 0
        self._move_by(0.0, 0.0)

    def __call__(self, centre: Floats, rho: float) -> Floats:
        objective, xp, shift = self._objective, self._xp, self._ridge + rho
        self._calls += 1
        # The curvature changes fast at first, and hardly at all later.
        stale = rho != self._rho or self._calls.bit_count() == 1
        if self._factorised and stale:
            self._solve = shifted_solver(objective.hessian(self._curvatures), shift)
        self._rho, last = rho, None
        for _ in range(_NEWTON_STEPS if self._factorised else _CONJUGATE_STEPS):
            gradient = self._gradient + shift * self._point - rho * centre
            direction = steepest = -self._solve(gradient)
            if last:
                old_gradient, old_direction, old_size = last
                share = (old_gradient - gradient) @ steepest / (old_size + 1e-300)
                direction = steepest + xp.clip(share, 0.0, 1.0) * old_direction
            last = gradient, direction, -(gradient @ steepest)
            change = objective.predict(direction)
            length = self._length(gradient @ direction, (shift * direction) @ direction, change)
            self._move_by(length * direction, length * change)
        return self._point

    def _length(self, slope: Floats, stiffness: Floats, change: Floats) -> Floats:
        """A Newton step along a line that changes eta so, shortened so that it is sure to descend.

        Either the curvature has a bound, or it changes by at most a factor e when eta moves by one
        (Bach, Self-concordant analysis for logistic regression, 2010); twice that for softmax.
        """
        objective, loss = self._objective, self._objective.loss
        if loss.most_curvature:
            curvature = loss.most_curvature * (objective.weights * change * change).sum()
        else:
            curvature = (self._curvatures.times(change) * change).sum()
        length = -slope / (curvature + stiffness + 1e-300)
        if loss.quadratic or loss.most_curvature or not change.size:
            return length
        reach = change.ndim * self._xp.abs(length * change).max() + 1e-300
        return length * (self._xp.log1p(reach) / reach)

    def _move_by(self, step: Floats | float, change: Floats | float) -> None:
        self._point, self._eta = self._point + step, self._eta + change
        _, slopes, self._curvatures = self._objective.terms_at(self._eta)
        self._gradient = self._objective.gradient(slopes)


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
    """A rough curvature of f, from its gain between a stiff and a loose step about zero."""
    curvature, zero = 1.0, np.zeros(size)
    for _ in range(8):
        stiff = proximal(zero, 1e3 * curvature)
        high = value(stiff)
        loose = proximal(zero, curvature / 4)
        gain, distance = high - value(loose), float((loose - stiff) @ (loose - stiff))
        if not (gain > 0 and distance > 1e-18 * (stiff @ stiff)):
            return 0.0  # the start is already the minimum, which says nothing
        # A step that rho held back overstates the curvature by 2 rho.
        curvature, guess = max(2 * gain / distance - curvature / 2, curvature / 30), curvature
        if 1 / 3 < curvature / guess < 3:
            break
    return curvature
