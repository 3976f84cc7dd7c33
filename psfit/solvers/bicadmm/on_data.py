"""Bi-cADMM and the search around it, on a loss over rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from psfit.comm.base import Communicator
from psfit.kernels.arrays import Floats, Indices, top_k
from psfit.kernels.host import HOST
from psfit.problems.constraints import Linear
from psfit.problems.factor import LARGEST_FACTOR
from psfit.problems.problem import ProblemSummary
from psfit.problems.proximal import QuadraticProximal, proximal_of
from psfit.problems.sparsity import Sparsity
from psfit.solvers.bicadmm.iteration import Iteration, Schedule
from psfit.solvers.bounds.proof import CheapProof
from psfit.solvers.driver import Driver
from psfit.solvers.models import Models
from psfit.solvers.plan import PathPlan
from psfit.solvers.result import Compact, Result
from psfit.solvers.search.constants import (
    ADMM_GROUPS_PER_MEMBER,
    FIRST_GROUPS_PER_MEMBER,
    SPARE_GROUPS,
    STIFFNESS,
)
from psfit.solvers.search.fits import finish, polish, refit, report
from psfit.solvers.search.many_levels import fits_among_levels
from psfit.solvers.search.search import Search, promises
from psfit.solvers.search.sharing import Sharing
from psfit.solvers.sums.row_sums import Fit, RowSums, local_sums, with_row_sums

T = TypeVar("T")

# On a Gram block with fewer columns, a GPU's launches would take longer than the host's arithmetic.
_DEVICE_GRAM_COLUMNS = 768


@dataclass(frozen=True)
class Parts:
    """Which parts run, and whether the ADMM iterates on the Gram block or by consensus."""

    working_set: bool
    admm: bool
    on_gram: bool
    swaps: bool
    perturbation: bool
    #: Whether the ranks may get copies of each other's rows, if those are few.
    copies_rows: bool

    def __str__(self) -> str:
        ran = {
            "working set": self.working_set,
            "bicadmm (gram)" if self.on_gram else "bicadmm (consensus)": self.admm,
            "swaps": self.swaps,
            "perturbation": self.perturbation,
        }
        return " + ".join(name for name, wanted in ran.items() if wanted)


def nothing_to_choose(problem: ProblemSummary) -> bool:
    """Whether the forced groups alone are the answer."""
    perfect = problem.null_objective <= problem.least_objective and not problem.sparsity.linear
    return perfect or problem.sparsity.k == problem.sparsity.n_forced


def _with_active_rows(
    gram: Floats, linear: Floats, constraints: Linear, x: Floats
) -> tuple[Floats, Floats]:
    """A local step's terms, with a penalty that keeps the rows that are active at x as they are."""
    values = constraints.matrix @ x
    slack = np.minimum(values - constraints.lower, constraints.upper - values)
    active = slack <= 1e-8 * (np.abs(constraints.matrix) @ np.abs(x))
    rows, targets = (
        constraints.matrix[active],
        np.clip(values, constraints.lower, constraints.upper),
    )
    return gram + STIFFNESS * rows.T @ rows, linear + STIFFNESS * (targets[active] @ rows)[:, None]


class Run:
    """One fit or path. Rank 0 runs it, and every rank takes part in `_iterate_together`."""

    def __init__(
        self,
        solver: Any,
        schedule: Schedule,
        parts: Parts,
        problem: Any,
        comm: Communicator,
        driver: Driver,
    ) -> None:
        """The problem is a `Problem`, or a summary that has its Gram matrix."""
        self._solver, self._schedule, self._parts = solver, schedule, parts
        self._problem, self._comm, self._driver = problem, comm, driver
        self._local = local_sums(problem)
        self._sharing = None
        if comm.size == comm.n_shards > 1 and problem.gram is None:
            self._sharing = Sharing(problem, comm, may_travel=parts.copies_rows)
        #: The solver, once the ADMM has run out of iterations.
        self._exhausted: Any = None

    def solve(self) -> Result:
        """Collective."""
        return self._on_root(self._fit)

    def solve_paths(self, plan: PathPlan) -> list[list[Compact]]:
        """For each ridge of the plan, a result for each size. Collective."""
        paths = self._paths_among_levels if self._problem.many_levels else self._paths
        return self._on_root(lambda sums: paths(sums, plan))

    def draft_paths(self, plan: PathPlan) -> list[Models]:
        """`solve_paths` for models that are only to be scored, as a fold's are.

        There is no polish and no bound, and no perturbation unless the effort is high.
        """
        if self._problem.many_levels:
            return [Models.of(self._problem, path) for path in self.solve_paths(plan)]
        return self._on_root(lambda sums: self._drafts(sums, plan))

    def _on_root(self, task: Callable[[RowSums], T]) -> T:
        problem, sharing = self._problem, self._sharing
        routines = {"iterate": self._iterate_together} | (sharing.routines() if sharing else {})

        def search(sums: RowSums) -> T:
            if sharing and not (problem.many_levels or self._parts.admm or self._driver.checkpoint):
                sharing.offer_rows(sums)
            return task(sums)

        return with_row_sums(
            problem, self._comm, self._driver, search, local=self._local, routines=routines
        )

    def _fit(self, sums: RowSums) -> Result:
        sparsity, parts, method = self._problem.sparsity, self._parts, str(self._parts)
        least = self._problem.least_objective
        if nothing_to_choose(self._problem) or (
            not sparsity.has_choice(sparsity.k) and self._solver.route == "auto"
        ):
            size = sparsity.n_forced if nothing_to_choose(self._problem) else sparsity.k
            with self._driver.phase("refit"):
                fit = polish(sums, Fit(sparsity.ids[:size], sums.null.point, np.inf))
            return report(sums, fit, "refit", None, bound=max(fit.lower, least))
        if not parts.swaps:
            return finish(sums, self._without_swaps(sums), method, self._exhausted, bound=least)
        if self._problem.many_levels:
            (fit,) = self._among_levels(sums, [sparsity.k], 1.0, draft=False)
            return report(sums, fit, method, self._exhausted, bound=least)
        search = self._searched(sums, [sparsity.k])
        if not parts.perturbation:
            search.verify()
            return report(sums, search.polished(), method, self._exhausted, bound=least)
        (fit,), (bound,), perturbed = self._perturb_and_prove(search, [sparsity.k], 1.0)
        method = method if perturbed else method.removesuffix("perturbation") + "proof"
        return report(sums, fit, method, self._exhausted, bound=bound)

    def _searches(self, sums: RowSums, plan: PathPlan) -> Iterator[Search]:
        """One search, once it has descended under each ridge in turn."""
        search: Search | None = None
        thorough = self._driver.control.effort == "high"
        ks = plan.limits(self._problem.sparsity)
        for l2 in self._driver.course.each("ridge", plan.l2s):
            sums.problem = self._problem.with_l2(l2)
            if search:
                search.working.take_ridge()
                search.descend()
            else:
                search = self._searched(sums, ks, plan.draft and not thorough, plan.care)
            yield search

    def _paths(self, sums: RowSums, plan: PathPlan) -> list[list[Compact]]:
        ks, paths, method = plan.limits(self._problem.sparsity), [], str(self._parts)
        for search in self._searches(sums, plan):
            if self._parts.perturbation:
                fits, bounds, _ = self._perturb_and_prove(search, ks, plan.share)
            else:
                search.verify()
                fits, bounds = list(map(search.polished, range(len(ks)))), [-np.inf] * len(ks)
            results = (
                report(sums, fit, method, self._exhausted, bound=bound)
                for fit, bound in zip(fits, bounds, strict=True)
            )
            paths.append(list(map(Compact.of, results)))
        return paths

    def _drafts(self, sums: RowSums, plan: PathPlan) -> list[Models]:
        drafts = []
        for search in self._searches(sums, plan):
            if self._parts.perturbation and self._driver.control.effort == "high":
                search.perturb(plan.share)
            if sums.problem.smoothing:  # its coefficients come with the polish
                results = (report(sums, search.polished(i), "", None) for i in range(len(plan.ks)))
                drafts.append(Models.of(self._problem, list(map(Compact.of, results))))
            else:
                drafts.append(search.working.models())
        return drafts

    def _paths_among_levels(self, sums: RowSums, plan: PathPlan) -> list[list[Compact]]:
        ks, paths, method = plan.limits(self._problem.sparsity), [], str(self._parts)
        for l2 in self._driver.course.each("ridge", plan.l2s):
            sums.problem = self._problem.with_l2(l2)
            fits = self._among_levels(sums, ks, plan.share, plan.draft)
            paths.append([Compact.of(report(sums, fit, method, self._exhausted)) for fit in fits])
        return paths

    def _among_levels(self, sums: RowSums, ks: list[int], share: float, draft: bool) -> list[Fit]:
        def go_on(search: Search) -> None:
            if self._parts.perturbation and (not draft or self._driver.control.effort == "high"):
                search.perturb(share)
            elif not draft:
                search.verify()

        start = self._problem.support_of(self._driver.control.start)
        start = self._without_swaps(sums).ids if self._parts.admm else start
        with self._driver.course.part(share=0.0):  # it may search any number of times
            return fits_among_levels(sums, ks, start, go_on, draft)

    def _searched(
        self, sums: RowSums, ks: list[int], draft: bool = False, care: float = 1.0
    ) -> Search:
        """A search that has descended from forward selection, and from the ADMM's support."""
        self._require_consensus()
        with self._driver.phase("working set"):
            start = self._problem.support_of(self._driver.control.start)
            search = Search(
                sums,
                ks,
                start,
                restricted=self._parts.working_set,
                draft=draft,
                care=care,
                sharing=self._sharing,
            )
        search.descend()
        if self._parts.admm and not self._driver.expired():
            ids, fit = search.working.sparsity.ids, search.fit()
            if self._parts.working_set and len(ids) > (size := ADMM_GROUPS_PER_MEMBER * ks[-1]):
                scores = promises(sums.problem, sums.problem.null_gradient)
                scores[fit.ids] = np.inf
                ids = ids[top_k(scores[ids], size)]
            search.offer(self._propose(sums, fit, ids))
        return search

    def _perturb_and_prove(
        self, search: Search, ks: list[int], share: float
    ) -> tuple[list[Fit], list[float], bool]:
        """Each size's polished fit and lower bound, and whether any size had to be perturbed.

        With the Gram matrix the proofs come first, since they may make perturbation needless.
        """
        sums, sizes = search.sums, range(len(ks))
        proof = CheapProof(sums, self._driver, search.working, len(ks), search.stands_out())
        proofs = [proof.improve(search.fit(i), ks[i]) for i in sizes] if proof.has_gram() else []
        still_open = [
            i for i in sizes if not proofs or sums.better(proofs[i][1], proofs[i][0].objective)
        ]
        if still_open:
            search.perturb(share, still_open)
        fits = list(map(search.polished, sizes))
        proof.working = search.working
        proofs = proofs or [proof.improve(fits[i], ks[i]) for i in sizes]
        for i, (found, _) in enumerate(proofs):
            if sums.better(found.objective, fits[i].objective):
                fits[i] = polish(sums, found)
            if i and sums.better(fits[i - 1].objective, fits[i].objective):
                fits[i] = fits[i - 1]
        return fits, [bound for _, bound in proofs], bool(still_open)

    def _without_swaps(self, sums: RowSums) -> Fit:
        """Run the ADMM on a working set, and add what the gradient favours, while that helps."""
        self._require_consensus()
        problem, sparsity, driver = self._problem, self._problem.sparsity, self._driver
        size = FIRST_GROUPS_PER_MEMBER * sparsity.k + SPARE_GROUPS
        with driver.phase("working set"):
            fit = refit(sums, ids := problem.support_of(driver.control.start), sums.null)
            for _ in driver.rounds(len(sparsity)):
                if self._parts.working_set and 2 * size < len(sparsity):
                    scores = promises(problem, sums.gradient(fit))
                    scores[ids] = np.inf
                    ids, size = top_k(scores, size), size + sparsity.k + SPARE_GROUPS
                else:
                    ids = sparsity.ids
                sums.coordinator.announce("keep", sparsity.columns[sparsity.entries(ids)])
                found = refit(sums, self._propose(sums, fit, ids), fit)
                if not sums.better(found.objective, fit.objective):
                    break
                driver.record((fit := found).objective)
                if len(ids) == len(sparsity):
                    break
        return fit

    def _require_consensus(self) -> None:
        if self._problem.n_parameters and not self._parts.on_gram:
            loss = self._problem.local.loss
            raise ValueError(
                f"the {loss.name} loss cannot estimate its {loss.parameter_name} by consensus. "
                f"Use solver='auto', with at most {LARGEST_FACTOR} columns in a model"
            )
        if not (self._parts.on_gram or self._problem.local.loss.separable):
            raise ValueError(
                "the Cox loss does not split into one term for each rank, so it cannot iterate by "
                f"consensus. Use solver='auto', with at most {LARGEST_FACTOR} columns in a model"
            )

    def _propose(self, sums: RowSums, fit: Fit, ids: Indices) -> Indices:
        """The support at which the ADMM ends among the groups `ids`, which include the fit's."""
        problem, q = sums.problem, sums.problem.n_outputs
        core, ask = problem.sparsity.restrict(ids), sums.coordinator.sum
        ridge, lead = problem.ridge[core.columns[::q]], problem.lead - problem.n_parameters
        with self._driver.phase("admm"):
            point = sums.null.point if problem.quadratic else fit.point
            terms = ask("expansion", point, core.columns, np.arange(len(ridge) + 1))
            # The intercept is minimised out.
            coupling = terms[q, lead:] / np.sqrt(max(terms[q, 0], 1e-100)) * lead
            curvature = max(float(np.median(terms[q + 1, lead:] - coupling**2 + ridge)), 1e-100)
            if not self._parts.on_gram or len(ridge) > 2 * LARGEST_FACTOR:
                chosen, converged = sums.coordinator.together("iterate", core, curvature)
            else:
                gram = ask("hessian_rows", point, None, core.columns) - np.outer(coupling, coupling)
                coef = np.zeros(len(problem.ridge))
                coef[point.columns] = point.theta[len(problem.null_theta) :]
                linear = gram @ coef[core.columns].reshape(-1, q) - terms[:q, lead:].T
                if core.linear:
                    gram, linear = _with_active_rows(gram, linear, core.linear, coef[core.columns])
                device = problem.device if len(ridge) >= _DEVICE_GRAM_COLUMNS else HOST
                iteration = Iteration(core, 0, curvature, self._schedule, Communicator(), device)
                proximal = QuadraticProximal(
                    device.put(gram + np.diag(ridge)), device.put(linear.ravel())
                )
                chosen, converged = iteration.run(proximal, self._driver), iteration.converged
        self._exhausted = self._exhausted if converged else self._solver
        return core.ids[chosen]

    def _iterate_together(self, core: Sparsity, curvature: float) -> tuple[Indices, bool]:
        assert self._local
        comm, device = self._comm, self._problem.device
        lead, accuracy = self._problem.local.n_intercepts, max(self._schedule.tol / 10, 1e-12)
        # Where the all-reduce passes through the host, the rest of the iteration stays there.
        place = device if comm.sums_without_waiting else HOST
        with comm.agreed():
            ridge = self._problem.ridge_in_theta(core.columns) / comm.n_shards
            objective = self._local.restricted(core.columns)
            proximal = proximal_of(
                objective, ridge, accuracy, in_lockstep=comm.n_shards < comm.size
            )
            iteration = Iteration(core, lead, curvature, self._schedule, comm, place)

        def from_host(centre: Floats, rho: float) -> Floats:
            return device.get(proximal(device.put(centre), rho))

        chosen = iteration.run(proximal if place is device else from_host, self._driver)
        return chosen, iteration.converged
