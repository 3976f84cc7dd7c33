"""Bi-cADMM on the agents' own objectives."""

from dataclasses import replace
from typing import Any

import numpy as np

from psfit.comm.base import Communicator
from psfit.comm.coordinator import Coordinator
from psfit.kernels.arrays import Floats, Indices
from psfit.problems.consensus import ConsensusProblem
from psfit.problems.convex import InfeasibleError
from psfit.problems.proximal import Proximal, SmoothProximal, curvature_of
from psfit.problems.sparsity import Sparsity
from psfit.solvers.bicadmm.iteration import Iteration, Schedule
from psfit.solvers.driver import Driver
from psfit.solvers.refit_swaps import Refit, RefitSwaps, Support
from psfit.solvers.result import Result
from psfit.solvers.search.refine import refine
from psfit.solvers.sums.differences import DifferenceSums
from psfit.solvers.sums.row_sums import RowSums

# Refits by ADMM: rough ones to compare supports, and a fine one for the answer.
_ROUGH, _FINE = 1e-5, 1e-8
# A refit whose agents still differ by this much, relatively, found no point that suits them all.
_APART = 1e-3
# A refit runs in stages of this many iterations, and gives up once the agents get no closer.
_STAGE, _STAGES = 25, 80


def solve_smooth(
    settings: Any, schedule: Schedule, problem: ConsensusProblem, comm: Communicator, driver: Driver
) -> Result:
    """The ADMM, then the usual swaps with a Hessian from differences of gradients. Collective."""
    local, summary = DifferenceSums.prepare(problem, comm)
    sparsity, proximal = summary.sparsity, SmoothProximal(problem.evaluate, local.size)
    with comm.agreed():
        own = curvature_of(proximal, lambda x: problem.evaluate(x)[0], local.size)
    curvature = comm.sum(np.array([own]))[0] or 1.0
    chosen, converged = _propose(proximal, sparsity, curvature, schedule, comm, driver)
    coordinator = Coordinator(comm, local.routines())
    return coordinator.run_on_root(
        lambda: refine(
            RowSums(summary, coordinator, driver),
            chosen,
            "bicadmm (consensus)",
            swaps=settings.swaps,
            perturb=settings.perturb,
            exhausted=None if converged else settings,
        )
    )


def _propose(
    proximal: Proximal,
    sparsity: Sparsity,
    curvature: float,
    schedule: Schedule,
    comm: Communicator,
    driver: Driver,
) -> tuple[Indices, bool]:
    """The groups at which the ADMM ends, and whether it converged."""
    if sparsity.k == sparsity.n_forced:
        return sparsity.ids[: sparsity.k], True
    with driver.phase("admm"):
        iteration = Iteration(sparsity, 0, curvature, schedule, comm)
        step = _on_columns(proximal, sparsity.columns, len(sparsity.columns))
        return iteration.run(step, driver), iteration.converged


class ConvexRun:
    """The ADMM on CVXPY models, then swaps that are confirmed by consensus on each support."""

    def __init__(
        self,
        settings: Any,
        schedule: Schedule,
        problem: ConsensusProblem,
        comm: Communicator,
        driver: Driver,
    ) -> None:
        self._settings, self._schedule, self._comm, self._driver = settings, schedule, comm, driver
        self._sparsity: Sparsity = problem.agreed_sparsity(comm)
        self._model, self._curvature = problem.model, 1.0

    def solve(self) -> Result:
        """Collective."""
        comm, model, sparsity, driver = self._comm, self._model, self._sparsity, self._driver
        try:
            with comm.agreed():
                model.hold_at_zero(np.zeros(model.size))
                own = curvature_of(model.proximal, lambda _: model.value(), model.size)
        except InfeasibleError as error:
            return driver.infeasible(model.size, "bicadmm (consensus)", str(error))
        self._curvature = comm.sum(np.array([own]))[0] or 1.0
        chosen, converged = _propose(
            model.proximal, sparsity, self._curvature, self._schedule, comm, driver
        )
        coordinator = Coordinator(comm, {"refit": self._refit})
        return coordinator.run_on_root(
            lambda: self._lead(coordinator, frozenset(chosen.tolist()), converged)
        )

    def _lead(self, coordinator: Coordinator, support: Support, converged: bool) -> Result:
        sparsity, driver = self._sparsity, self._driver
        swaps = self._settings.swaps and sparsity.n_forced < sparsity.k < len(sparsity)
        method = "bicadmm (consensus)" + " + swaps" * swaps
        if swaps:
            owners, forced = np.zeros(len(sparsity), np.intp), frozenset(range(sparsity.n_forced))
            search = RefitSwaps(
                lambda trial: coordinator.together("refit", trial, _ROUGH),
                owners,
                np.array([sparsity.k]),
                forced,
                driver,
            )
            with driver.phase("swaps"):
                support = search.descend(support).support
        with driver.phase("refit"):
            best = coordinator.together("refit", support, _FINE)
        if best.objective == np.inf:
            cause = (
                f"no support of size {sparsity.k} that was tried meets every agent's constraints"
            )
            return driver.infeasible(self._model.size, method, cause)
        converged &= best.converged
        return driver.result(
            best.solution[:, None], best.objective, method, None if converged else self._settings
        )

    def _refit(self, support: Support, tol: float) -> Refit:
        """The best point on a support, by the same iteration without a limit on nonzeros."""
        comm, model, sparsity = self._comm, self._model, self._sparsity
        chosen = sparsity.restrict(np.array(sorted(support), dtype=np.intp))
        unlimited = replace(chosen, k=len(chosen), n_forced=len(chosen))
        schedule = Schedule(None, None, True, tol, _STAGE, None)
        iteration = Iteration(unlimited, 0, self._curvature, schedule, comm)
        model.hold_at_zero(~np.isin(np.arange(model.size), chosen.columns))
        x, nothing = np.zeros(model.size), np.zeros(len(sparsity))
        proximal, apart = _on_columns(model.proximal, chosen.columns, model.size), np.inf
        try:
            for _ in range(_STAGES):
                iteration.run(proximal, Driver())
                apart, before = iteration.residuals["consensus"], apart
                stuck = apart > max(_APART, 0.8 * before)
                done, apart = comm.broadcast((iteration.converged or stuck, apart))
                if done:
                    break
        except InfeasibleError:
            # No gradient says which group would restore feasibility, so all are worth a try.
            return Refit(support, np.inf, nothing + 1, nothing)
        x[chosen.columns] = iteration.state.z
        total = comm.sum_of(lambda: np.append(model.slopes(), model.value()), model.size + 1)
        objective = total[-1] if apart <= _APART else np.inf
        gradient_norms, sizes = (
            sparsity.lengths(vector[sparsity.columns]) for vector in (total[:-1], x)
        )
        return Refit(support, float(objective), gradient_norms, sizes, x, apart <= 100 * tol)


def _on_columns(proximal: Proximal, columns: Indices, size: int) -> Proximal:
    """The proximal step in terms of these entries, in this order."""

    def step(centre: Floats, rho: float) -> Floats:
        whole = np.zeros(size)
        whole[columns] = centre
        return proximal(whole, rho)[columns]

    return step
