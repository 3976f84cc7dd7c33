"""Bi-cADMM on the agents' own objectives."""

from dataclasses import replace
from typing import Any

import numpy as np

from psfit.comm.base import Communicator
from psfit.comm.coordinator import Coordinator
from psfit.kernels.arrays import Floats, Indices, top_k
from psfit.problems.cone_program import InfeasibleError, Solution, SubproblemError, UnboundedError
from psfit.problems.consensus import ConsensusProblem
from psfit.problems.proximal import Proximal, SmoothProximal, curvature_of
from psfit.problems.sparsity import Sparsity
from psfit.solvers.bicadmm.iteration import Iteration, Schedule
from psfit.solvers.driver import Driver
from psfit.solvers.refit_swaps import Refit, RefitSwaps, Support
from psfit.solvers.result import Result, Status
from psfit.solvers.search.refine import refine
from psfit.solvers.sums.differences import DifferenceSums
from psfit.solvers.sums.row_sums import RowSums

# Refits by ADMM: rough ones to compare supports, and a fine one for the answer.
_ROUGH, _FINE = 1e-5, 1e-8
# A refit whose agents still differ by this much, relatively, found no point that suits them all.
_APART = 1e-3
# A refit runs in stages of this many iterations, and gives up once the agents get no closer.
_STAGE, _STAGES = 25, 80
# An agent remembers its private variables for this many of the best supports.
_KEPT = 8
# The share of a time limit that the ADMM leaves to the swaps, since its support may be infeasible.
_TIME_FOR_SWAPS = 0.5

_FAILED = "Clarabel failed on some supports, so a better answer may have been missed."
#: The warning about an answer whose refit did not converge.
INEXACT = "The answer meets the constraints only roughly, since its refit did not converge."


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
    """The ADMM on CVXPY models, then swaps that are confirmed by a refit on each support."""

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
        #: This agent's solution on each support that may be the answer.
        self._solutions: dict[Support, tuple[float, Solution]] = {}
        self._has_failed = False

    def solve(self) -> Result:
        """Collective."""
        self._model.prepare(self._comm)
        try:
            self._curvature = self._model.curvature(self._comm)
        except InfeasibleError as error:
            return self._driver.infeasible(self._model.size, "bicadmm (consensus)", str(error))
        coordinator = Coordinator(
            self._comm, {"propose": self._proposal, "refit": self._refit, "publish": self._publish}
        )
        return coordinator.run_on_root(lambda: self._lead(coordinator))

    def _lead(self, coordinator: Coordinator) -> Result:
        sparsity, driver = self._sparsity, self._driver
        swaps = self._settings.swaps and sparsity.n_forced < sparsity.k < len(sparsity)
        method = "bicadmm (consensus)" + " + swaps" * swaps
        search = RefitSwaps(
            lambda trial: coordinator.together("refit", trial, _ROUGH),
            np.zeros(len(sparsity), np.intp),
            np.array([sparsity.k]),
            frozenset(range(sparsity.n_forced)),
            driver,
        )
        found, support, converged = [], None, True
        if swaps and self._comm.size == 1:
            # A lone agent's refits cost far less than its ADMM, which might use up the time.
            with driver.phase("swaps"):
                sizes = search.refit(frozenset(range(len(sparsity)))).sizes.copy()
                sizes[: sparsity.n_forced] = np.inf
                found.append(search.descend(frozenset(top_k(sizes, sparsity.k).tolist())))
        if not (found and driver.expired()):
            with driver.leaving(_TIME_FOR_SWAPS * swaps):
                support, converged = coordinator.together("propose")
        if swaps and support is not None:
            with driver.phase("swaps"):
                found.append(search.descend(support))
        rough = min(found, key=lambda refit: refit.objective, default=None)
        with driver.phase("refit"):
            best = coordinator.together("refit", rough.support if rough else support, _FINE)
        if best.objective == np.inf:
            if not rough or rough.objective == np.inf:
                return self._nothing_found(method)
            best = replace(rough, converged=rough.converged and self._comm.size == 1)
        coordinator.together("publish", best.support)
        x, exhausted = best.solution * self._model.unit, None if converged else self._settings
        result = driver.result(x[:, None], best.objective, method, exhausted)
        result.warnings += [INEXACT] * (not best.converged) + [_FAILED] * self._has_failed
        if result.warnings and result.status == Status.CONVERGED:
            result.status = Status.MAX_ITER
        return result

    def _nothing_found(self, method: str) -> Result:
        driver, size = self._driver, self._model.size
        if driver.timed_out or driver.cut_early or self._has_failed:
            return without_a_point(driver, size, method)
        cause = (
            f"no support of size {self._sparsity.k} that was tried meets every agent's constraints"
        )
        return driver.infeasible(size, method, cause)

    def _proposal(self) -> tuple[Support, bool]:
        model, sparsity = self._model, self._sparsity
        model.hold_at_zero(np.zeros(model.size, bool))

        def proximal(centre: Floats, rho: float) -> Floats:
            try:
                return model.proximal(centre, rho)
            except (SubproblemError, UnboundedError):  # it only proposes, so can skip a step
                return centre

        chosen, converged = _propose(
            proximal, sparsity, self._curvature, self._schedule, self._comm, self._driver
        )
        return frozenset(chosen.tolist()), converged

    def _refit(self, support: Support, tol: float) -> Refit:
        """The best point on a support."""
        comm, model, sparsity = self._comm, self._model, self._sparsity
        chosen = sparsity.restrict(np.array(sorted(support), dtype=np.intp))
        held = ~np.isin(np.arange(model.size), chosen.columns)
        model.hold_at_zero(held)
        try:
            x, apart = model.minimiser() if comm.size == 1 else None, 0.0
            if x is None:
                x, apart = self._consensus(chosen, tol)
        except (InfeasibleError, SubproblemError) as error:
            self._has_failed |= isinstance(error, SubproblemError)
            return self._unfitted(support)
        except UnboundedError:
            if len(support) <= sparsity.k:
                raise
            return self._unfitted(support)
        own = [model.value(), not model.solution.accurate]
        total = comm.sum(np.append(model.slopes() * held, own))
        objective = float(total[-2]) if apart <= _APART else np.inf
        if objective < np.inf and len(support) <= sparsity.k:
            self._keep(support, objective)
        slopes = model.descent(total[:-2])
        gradient_norms, sizes = (sparsity.lengths(v[sparsity.columns]) for v in (slopes, x))
        converged = apart <= 100 * tol and not total[-1]
        return Refit(support, objective, gradient_norms, sizes, x, converged)

    def _consensus(self, chosen: Sparsity, tol: float) -> tuple[Floats, float]:
        """x by the same iteration without a limit on nonzeros, and how far the agents differ."""
        comm, model = self._comm, self._model
        unlimited = replace(chosen, k=len(chosen), n_forced=len(chosen))
        schedule = Schedule(None, None, True, tol, _STAGE, None)
        iteration = Iteration(unlimited, 0, self._curvature, schedule, comm)
        proximal, apart = _on_columns(model.proximal, chosen.columns, model.size), np.inf
        for _ in range(_STAGES):
            iteration.run(proximal, Driver())
            apart, before = iteration.residuals["consensus"], apart
            stuck = apart > max(_APART, 0.8 * before)
            done, apart = comm.broadcast((iteration.converged or stuck, apart))
            if done:
                break
        x = np.zeros(model.size)
        x[chosen.columns] = iteration.state.z
        model.require_bounded(x, comm)
        return x, apart

    def _unfitted(self, support: Support) -> Refit:
        """Without a gradient, the feasible point with the least outside the support ranks moves."""
        model, sparsity = self._model, self._sparsity
        total = self._comm.sum_of(lambda: np.abs(model.least_outside()), model.size)
        sizes = sparsity.lengths(total[sparsity.columns])
        return Refit(support, np.inf, sizes + np.finfo(float).tiny, sizes)

    def _keep(self, support: Support, objective: float) -> None:
        self._solutions[support] = objective, self._model.solution
        if len(self._solutions) > _KEPT:
            others = (other for other in self._solutions if other != support)
            del self._solutions[max(others, key=lambda other: self._solutions[other][0])]

    def _publish(self, support: Support) -> None:
        if support in self._solutions:
            self._model.publish(self._solutions[support][1])


def without_a_point(driver: Driver, size: int, method: str) -> Result:
    """The result when a limit or a failure, and not the constraints, left no feasible point."""
    result = driver.result(np.full((size, 1), np.nan), np.inf, method, None)
    late = result.status != Status.CONVERGED
    remedy = "Allow more time." if late else "Rescaling the model may help."
    result.warnings.append(f"No subproblem converged to a feasible point. {remedy}")
    result.status = result.status if late else Status.MAX_ITER
    return result


def _on_columns(proximal: Proximal, columns: Indices, size: int) -> Proximal:
    """The proximal step in terms of these entries, in this order."""

    def step(centre: Floats, rho: float) -> Floats:
        whole = np.zeros(size)
        whole[columns] = centre
        return proximal(whole, rho)[columns]

    return step
