"""The proximal step of a shard with fewer rows than columns, solved in the space of its rows.

With ``D = diag(ridge) + rho`` and ``x0 = rho centre / D``, the answer is ``x0 + inv(D) Z'a``, where
a minimises ``f(Z x0 + K a) + a'Ka / 2`` and ``K = Z inv(D) Z'`` is n by n. A step then reads X
twice, however many Newton steps it takes.
"""

from typing import Any

import numpy as np

from psfit.kernels.arrays import Floats
from psfit.problems import newton
from psfit.problems.blocks import in_batches
from psfit.problems.factor import LARGEST_FACTOR, Solve, shifted_solver
from psfit.problems.objective import LocalObjective

# Forming K may take this many multiply-adds for each entry of X. A very sparse X exceeds that.
_WORK_PER_ENTRY = 1e5
# Newton's method factors and multiplies K often, so it may have only this many entries for each.
_KERNEL_PER_ENTRY = 4


def suits(objective: LocalObjective) -> bool:
    """Whether the shard is wide, and its loss one that the steps on a can take."""
    loss, (n, p) = objective.loss, objective.features.shape
    wide = (
        0 < n < p
        and n <= LARGEST_FACTOR
        and n * n * p <= _WORK_PER_ENTRY * objective.features.entries
    )
    # Newton's tests would wait for a GPU, and an exponential may overflow at x0.
    by_newton = objective.y.ndim == 1 and not objective.device.is_gpu and loss.link != "log"
    by_newton &= n * n <= _KERNEL_PER_ENTRY * objective.features.entries
    return wide and (loss.quadratic or by_newton)


class WoodburyProximal:
    """For an objective that `suits`; the ridge is on the host."""

    def __init__(self, objective: LocalObjective, ridge: Floats, accuracy: float) -> None:
        self._objective, self._ridge, self._accuracy = objective, ridge, accuracy
        self._dual, self._rho = objective.device.xp.zeros(objective.y.shape), np.nan
        #: The features' ``Z diag(scales) Z'``, whose scales are relative to the first.
        self._outer: Any = None
        self._scales = np.zeros(0)
        self._solve: Any = None

    def __call__(self, centre: Floats, rho: float) -> Floats:
        if rho != self._rho:
            self._take(rho)
        objective, start = self._objective, rho * centre / self._shift
        eta = objective.predict(start)
        if objective.loss.quadratic:
            slopes = objective.terms_at(eta)[1]
            self._solve = self._solve or self._solver(objective.weights)
            self._dual = self._solve(slopes @ self._kernel) - slopes
        else:
            self._dual = self._minimised(eta)
        return start + objective.gradient(self._dual) / self._shift

    def _take(self, rho: float) -> None:
        objective, device, lead = (
            self._objective,
            self._objective.device,
            self._objective.n_intercepts,
        )
        shift = self._ridge + rho
        own = shift[lead :: objective.design.shape[1] // objective.features.shape[1]]
        if not np.array_equal(scales := own[0] / own, self._scales):  # under one ridge, only once
            self._scales, self._outer = scales, device.xp.zeros((len(objective.weights),) * 2)
            for batch, part in in_batches(objective.features):
                part = part * device.put(np.sqrt(scales[batch]))
                self._outer += part @ part.T
        self._kernel = self._outer / own[0] + lead / rho
        self._rho, self._shift, self._solve = rho, device.put(shift), None

    def _solver(self, curvatures: Floats) -> Solve:
        """``v -> inv(inv(C) + K) v``, so that ``inv(C K + I) g = g - solve(K g)``."""
        roots = self._objective.device.xp.sqrt(curvatures)
        solve = shifted_solver(self._kernel * roots * roots[:, None], 1.0)
        return lambda right: roots * solve((roots * right).T).T

    def _minimised(self, eta: Floats) -> Floats:
        # The gradient is K times this, at the point that was evaluated last.
        residual = np.zeros(len(eta))

        def step(gradient: Floats) -> Floats:
            return residual - self._solve(gradient)

        def evaluate(dual: Floats, with_hessian: bool) -> tuple[float, Floats, Solve | None]:
            change = self._kernel @ dual
            value, slopes, curvature = self._objective.terms_at(eta + change)
            residual[:] = slopes + dual
            if with_hessian:
                self._solve = self._solver(curvature.times(np.ones(len(eta))))
            gradient = self._kernel @ residual
            return float(value + dual @ change / 2), gradient, step if with_hessian else None

        return newton.minimise(
            evaluate,
            self._dual,
            relative=self._accuracy**2,
            absolute=0.0,
            reuse=True,
            solve=self._solve and step,
        ).point
