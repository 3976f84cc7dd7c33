"""The iteration of Olama et al., arXiv 2405.16267; docs/bicadmm.md gives its equations."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from psfit import kernels
from psfit.comm.base import Communicator
from psfit.kernels.arrays import Floats, Indices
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
    """One run over `sparsity`, for ranks whose losses together have about this `curvature`."""

    def __init__(
        self,
        sparsity: Sparsity,
        n_intercepts: int,
        curvature: float,
        schedule: Schedule,
        comm: Communicator,
    ) -> None:
        self._sparsity, self._lead, self._curvature = sparsity, n_intercepts, curvature
        self._schedule, self._comm = schedule, comm
        # The intercept and forced groups stay outside the bilinear step.
        self._free = sparsity.restrict(np.arange(sparsity.n_forced, len(sparsity)))
        self._fixed = n_intercepts + int(sparsity.starts[sparsity.n_forced])
        self._budget = sparsity.k - sparsity.n_forced
        zeros = np.zeros(n_intercepts + len(sparsity.columns))
        rho_c = schedule.rho_c or curvature / (2 * comm.size)
        rho_b = schedule.rho_b or 0.2 * comm.size * rho_c / max(1, len(sparsity) - sparsity.k)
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
        return self._sparsity.largest(self.state.z[self._lead :])

    def _report(self, callback: Callable[[State], None]) -> None:
        """Only some ranks may have a callback, so its error waits for the next all-reduce."""
        try:
            callback(self.state)
        except Exception as error:
            if self._comm.size == 1:
                raise
            self._failure = error

    def _step(self, proximal: Proximal) -> dict[str, float]:
        """Advance the state and return its relative residuals; nothing if rank 0 said to stop."""
        comm, old, failure = self._comm, self.state, self._failure
        try:
            x = proximal(old.z - old.u, old.rho_c)
        except Exception as error:
            if comm.size == 1:
                raise
            x, failure = old.x, error
        away = x - old.z
        extras = [away @ away, failure is not None, *self._decisions * (comm.rank == 0)]
        total = comm.sum(np.concatenate([x + old.u, extras]))
        spread, failed, stop, rho_c, rho_b = total[-5:].tolist()
        if failed:
            raise comm.shared_error(failure) from failure
        if stop:
            self._stop = True
            return {}

        w, fixed = total[:-5] / comm.size, self._fixed
        z, s, t = w.copy(), np.zeros(len(w)), 0.0
        if len(self._free):
            ratio = old.rho_b / (comm.size * old.rho_c)
            z[fixed:], t = kernels.bilinear_step(
                w[fixed:], old.s[fixed:], old.v, ratio, self._free.starts
            )
            s[fixed:] = self._signs(z[fixed:])
        bilinear = float(z @ s) - t
        u, v = (old.u + x - z) * (old.rho_c / rho_c), (old.v + bilinear) * (old.rho_b / rho_b)
        self.state = State(old.iteration + 1, x, z, u, s, t, v, rho_c, rho_b)

        # The mean of |x_i - z|^2 follows from that of |x_i - old z|^2, without another message.
        move, mean_away = z - old.z, w - self._mean_u - old.z
        self._mean_u = (w - z) * (old.rho_c / rho_c)
        consensus = max(spread / comm.size + float(move @ (move - 2 * mean_away)), 0.0)
        scale = max(float(z @ z), 1e-300)
        return {
            "consensus": (consensus / scale) ** 0.5,
            "dual": (float(move @ move) / scale) ** 0.5 * comm.size * old.rho_c / self._curvature,
            "bilinear": abs(bilinear) / scale**0.5,
        }

    def _signs(self, z: Floats) -> Floats:
        """z's unit directions on its longest groups, and zero elsewhere."""
        lengths = self._free.lengths(z)
        kept = kernels.top_k(lengths, self._budget)
        inverse = np.zeros(len(lengths))
        inverse[kept] = 1 / np.maximum(lengths[kept], 1e-300)
        return z * (np.repeat(inverse, self._free.sizes) if self._free.grouped else inverse)

    def _next_penalties(
        self, consensus: float, dual: float, bilinear: float
    ) -> tuple[float, float]:
        state, schedule = self.state, self._schedule
        rho_c, rho_b = state.rho_c, state.rho_b
        if not schedule.adapt:
            return rho_c, rho_b
        if bilinear > schedule.tol:
            rho_b = min(rho_b * _COMMIT, 10 * self._comm.size * rho_c)
        if state.iteration % _BALANCE_EVERY == 0 and state.iteration <= _BALANCE_UNTIL:
            if consensus > _IMBALANCE * dual:
                rho_c *= 2
            elif dual > _IMBALANCE * consensus:
                rho_c /= 2
        return rho_c, rho_b
