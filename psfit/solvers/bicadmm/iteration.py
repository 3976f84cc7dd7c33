"""The iteration of Olama et al., arXiv 2405.16267; docs/bicadmm.md gives its equations."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from psfit.comm.base import Communicator
from psfit.kernels.arrays import Floats, Indices
from psfit.kernels.host import HOST, Device
from psfit.problems.box import with_free_intercepts
from psfit.problems.proximal import Proximal
from psfit.problems.sparsity import Sparsity
from psfit.solvers.driver import Driver

# The bilinear penalty grows by this factor in each iteration that ends with too many nonzeros.
_COMMIT = 1.2
# The consensus penalty is doubled or halved when one residual is this many times the other, ...
_IMBALANCE = 5.0
# ... at most this often, since each change costs a factorisation, and not for ever.
_BALANCE_EVERY = 5
_BALANCE_UNTIL = 200


@dataclass(frozen=True)
class State:
    """One rank's variables after an iteration. Only x and u differ between ranks.

    Vectors hold the intercept, if it is a variable, then the coefficients of unit-variance
    columns, forced ones first. u and v are scaled by their penalties.
    """

    iteration: int
    x: Floats
    z: Floats
    u: Floats
    s: Floats
    t: float
    v: float
    rho_c: float
    rho_b: float


@dataclass(frozen=True)
class Schedule:
    """Penalties and limits; see `BiCADMM`."""

    rho_c: float | None
    rho_b: float | None
    adapt: bool
    tol: float
    max_iter: int
    callback: Callable[[State], None] | None


class Iteration:
    """One run over `sparsity`, for ranks whose losses together have about this `curvature`.

    The vectors stay on `device`, which is waited for once in an iteration.
    """

    def __init__(
        self,
        sparsity: Sparsity,
        n_intercepts: int,
        curvature: float,
        schedule: Schedule,
        comm: Communicator,
        device: Device = HOST,
    ) -> None:
        self._sparsity, self._lead, self._curvature = sparsity, n_intercepts, curvature
        self._schedule, self._comm, self._device = schedule, comm, device
        # The intercept and forced groups stay outside the bilinear step.
        free = sparsity.starts[sparsity.n_forced :]
        self._starts, self._fixed = device.put(free - free[0]), n_intercepts + int(free[0])
        self._budget = sparsity.k - sparsity.n_forced
        self._box = self._cone = None
        if sparsity.box is not None:
            box = with_free_intercepts(sparsity.box, n_intercepts)
            self._box, self._cone = (
                device.put(box),
                device.put(np.where(box, [[-np.inf], [np.inf]], 0)),
            )
        zeros = device.xp.zeros(n_intercepts + len(sparsity.columns))
        rho_c = schedule.rho_c or curvature / (2 * comm.n_shards)
        rho_b = schedule.rho_b or 0.2 * comm.n_shards * rho_c / max(1, len(sparsity) - sparsity.k)
        self.state = State(0, zeros, zeros, zeros, zeros, 0.0, 0.0, rho_c, rho_b)
        self._mean_u = zeros
        self.converged = False
        self.residuals: dict[str, float] = {}
        # Rank 0's decisions ride on the next all-reduce: whether to stop, and the next penalties.
        self._decisions = np.array([0.0, rho_c, rho_b])
        self._stop = False
        self._failure: Exception | None = None

    def run(self, proximal: Proximal, driver: Driver) -> Indices:
        """Iterate; return the positions of the groups that z's projection keeps. Collective."""
        for _ in driver.rounds(self._schedule.max_iter, lambda: self._stop):
            residuals = self._step(proximal)
            if residuals:
                self.residuals = residuals
                driver.record(None, keep=True, **residuals)
                self.converged = max(residuals.values()) <= self._schedule.tol
                stop = self.converged or (self._comm.rank == 0 and driver.expired())
                self._decisions = np.array([stop, *self._next_penalties(**residuals)])
                self._stop = stop and self._comm.size == 1
                if self._schedule.callback:
                    self._report(self._schedule.callback)
        if not self._stop:  # no all-reduce has followed the last callback
            with self._comm.agreed():
                if self._failure:
                    raise self._failure
        return self._sparsity.largest(self._device.get(self.state.z)[self._lead :])

    def _report(self, callback: Callable[[State], None]) -> None:
        """Only some ranks may have a callback, so its error waits for the next all-reduce."""
        state, get = self.state, self._device.get
        try:
            callback(replace(state, x=get(state.x), z=get(state.z), u=get(state.u), s=get(state.s)))
        except Exception as error:
            if self._comm.size == 1:
                raise
            self._failure = error

    def _step(self, proximal: Proximal) -> dict[str, float]:
        """Advance the state and return its relative residuals; nothing if rank 0 said to stop."""
        comm, device, old, x = self._comm, self._device, self.state, self.state.x
        xp, n_shards = device.xp, comm.n_shards
        with comm.caught() as failures:
            x = proximal(old.z - old.u, old.rho_c)
            if self._failure:
                raise self._failure
        away = x - old.z
        news = device.put(np.array([len(failures), *self._decisions * (comm.rank == 0)]))
        total = comm.sum_in_place(xp.concatenate([x + old.u, (away @ away)[None], news]))

        # The step is taken before the news is read, so that one transfer brings both.
        w = total[:-5] / n_shards
        z, s, t, along = self._bilinear_step(w)
        move, mean_away = z - old.z, w - self._mean_u - old.z
        yardstick = z if self._box is None else w  # bounds may hold all of z at zero
        products = [t, along, yardstick @ yardstick, move @ move, move @ mean_away]
        numbers = device.get(xp.concatenate([total[-5:], *(item[None] for item in products)]))
        spread, failed, stop, rho_c, rho_b, t, along, size, moved, drift = numbers.tolist()
        if failed:
            raise comm.shared_error(*failures)
        if stop:
            self._stop = True
            return {}

        bilinear = along - t
        u, v = (old.u + x - z) * (old.rho_c / rho_c), (old.v + bilinear) * (old.rho_b / rho_b)
        self.state = State(old.iteration + 1, x, z, u, s, t, v, rho_c, rho_b)
        self._mean_u = (w - z) * (old.rho_c / rho_c)
        # The mean of |x_i - z|^2 follows from that of |x_i - old z|^2, without another message.
        consensus = max(spread / n_shards + moved - 2 * drift, 0.0)
        scale = max(size, 1e-300)
        return {
            "consensus": (consensus / scale) ** 0.5,
            "dual": (moved / scale) ** 0.5 * n_shards * old.rho_c / self._curvature,
            "bilinear": abs(bilinear) / scale**0.5,
        }

    def _bilinear_step(self, w: Floats) -> tuple[Floats, Floats, Any, Any]:
        """The next z, s and t, and z's. Bounds at zero act before the step, and others after it."""
        xp, kernels = self._device.xp, self._device.kernels
        old, fixed, starts = self.state, self._fixed, self._starts
        z = w.copy() if self._cone is None else xp.clip(w, *self._cone)
        s, t = xp.zeros(len(w)), 0.0
        if fixed < len(w):
            ratio = old.rho_b / (self._comm.n_shards * old.rho_c)
            z[fixed:], t = kernels.bilinear_step(z[fixed:], old.s[fixed:], old.v, ratio, starts)
            s[fixed:] = kernels.l0_proximal(z[fixed:], starts, self._budget)[1]
        return z if self._box is None else xp.clip(z, *self._box), s, xp.asarray(t), z @ s

    def _next_penalties(
        self, consensus: float, dual: float, bilinear: float
    ) -> tuple[float, float]:
        state, schedule = self.state, self._schedule
        rho_c, rho_b = state.rho_c, state.rho_b
        if not schedule.adapt:
            return rho_c, rho_b
        if bilinear > schedule.tol:
            rho_b = min(rho_b * _COMMIT, 10 * self._comm.n_shards * rho_c)
        if state.iteration % _BALANCE_EVERY == 0 and state.iteration <= _BALANCE_UNTIL:
            if consensus > _IMBALANCE * dual:
                rho_c *= 2
            elif dual > _IMBALANCE * consensus:
                rho_c /= 2
        return rho_c, rho_b
