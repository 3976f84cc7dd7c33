"""Setting up a proof for a fit, and the bound that an ordinary fit can afford."""

import math
from dataclasses import replace

import numpy as np

from psfit.kernels.arrays import Floats
from psfit.kernels.lazy import cached_property
from psfit.problems.factor import LARGEST_FACTOR
from psfit.problems.problem import ProblemSummary
from psfit.problems.sparsity import Sparsity
from psfit.solvers.bounds.constrained import ConstrainedObjective
from psfit.solvers.bounds.dual import Minorant, is_confined
from psfit.solvers.bounds.gram import GramObjective, eigenvalue_shift
from psfit.solvers.bounds.nodes import Candidate, Coefficients, Node
from psfit.solvers.bounds.objective import Objective
from psfit.solvers.bounds.rows import RowsObjective
from psfit.solvers.bounds.tree import Tree
from psfit.solvers.driver import Driver
from psfit.solvers.search.constants import EFFORTS
from psfit.solvers.search.fits import refit
from psfit.solvers.search.working_set import WorkingSet
from psfit.solvers.sums.local import Point
from psfit.solvers.sums.row_sums import Fit, RowSums

# An ordinary fit gives its bound this share of the search's work, besides the effort's own.
_SHARE = 0.1
# Least squares is worth trying with this few supports.
_FEW_SUPPORTS = 1_000_000
# From the rows, that affords only a few nodes, which will not close a gap as wide as this.
_HOPELESS_GAP = 0.02


def has_gram(problem: ProblemSummary) -> bool:
    """Whether the objective is a quadratic whose matrix every rank can hold."""
    return problem.quadratic and 0 < len(problem.sparsity.columns) <= LARGEST_FACTOR


def gram_objective(
    problem: ProblemSummary, sums: RowSums, gram: Floats | None = None
) -> GramObjective:
    """The objective of a problem that `has_gram`. A known `gram` includes the ridge."""
    columns, ridge = problem.sparsity.columns, problem.ridge[problem.sparsity.columns]
    if gram is None:
        gram = np.array(sums.coordinator.sum("gram", sums.null.point, columns))
        np.fill_diagonal(gram, (1 if problem.n_samples else gram.diagonal()) + ridge)
    singular = len(columns) > problem.n_samples * problem.n_outputs > 0
    shift = 0.0 if singular else eigenvalue_shift(gram, ridge)
    kind = ConstrainedObjective if problem.sparsity.linear else GramObjective
    return kind(problem, gram, shift, sums.tolerance(0.0))


def objective_for(problem: ProblemSummary, sums: RowSums) -> Objective:
    """The objective in the form that gives the best bounds."""
    if has_gram(problem):
        return gram_objective(problem, sums)
    return RowsObjective(sums)


class CheapProof:
    """Branch and bound within a small share of a search's work, for `n_fits` fits of one ridge."""

    def __init__(
        self, sums: RowSums, driver: Driver, working: WorkingSet, n_fits: int, stands_out: bool
    ) -> None:
        self._sums, self._driver, self.working = sums, driver, working
        self._n_fits, self._stands_out = n_fits, stands_out
        self._gram: GramObjective | None = None
        #: Once the dual bound is useless at one size, it is not tried at larger ones.
        self._useless = False
        self._base = EFFORTS[driver.control.effort].proof

    @cached_property
    def _rows(self) -> RowsObjective:
        return RowsObjective(self._sums)

    def has_gram(self) -> bool:
        """Whether the whole Gram matrix is at hand, or cheap enough to fetch now."""
        problem, sums = self._sums.problem, self._sums
        if self._base and self._gram is None and has_gram(problem) and self._is_within_reach():
            columns = problem.sparsity.columns
            size = len(columns)
            known = self.working.gram
            if known is not None:
                known = known + np.diag(problem.ridge[columns]) if len(known) == size else None
            fetching = 0.0 if known is not None else sums.work.product_cost(size // 2, size)
            if fetching + size**3 / 5 <= self._budget():
                self._gram = gram_objective(problem, sums, known)
        return self._gram is not None

    def improve(self, fit: Fit, k: int) -> tuple[Fit, float]:
        """A fit of at most k groups that is no worse, and a lower bound for all of them."""
        problem = self._sums.problem
        only = len(fit.ids) == k and not problem.sparsity.has_choice(k)
        if only and problem.sparsity.min_size is None:
            return fit, max(fit.lower, problem.least_objective)
        if self._driver.timed_out or self._useless or not problem.convex:
            return fit, problem.least_objective
        bound = problem.least_objective
        if not self.has_gram():
            with self._driver.phase("bound"):
                bound = self._dual_bound(fit, k)
            self._useless = bound <= problem.least_objective
            hopeless = bound < fit.objective * (1 - _HOPELESS_GAP)
            if not self._base or hopeless or problem.sparsity.min_size is not None:
                return fit, bound
        sums, sparsity = self._sums, replace(self._rows.sparsity, k=k)
        best, before = self._rows.candidate(fit), sums.work.spent
        root, budget = Node.root(sparsity, bound, best.coef), self._budget() / self._n_fits
        with self._driver.phase("bound"):
            objective: Objective = self._gram or self._rows
            tree, end = Tree(objective, best, 0.0, np.inf), objective.spent + budget

            def affords(work: float) -> bool:
                return objective.spent + work <= end

            tree.open.push(root)
            while tree.open and (not tree.n_nodes or affords(objective.step_cost(2 * k))):
                tree.step(affords)
                if not self._gram and tree.bound < tree.best.objective * (1 - _HOPELESS_GAP):
                    break
            sums.work.spent = before  # so that the rest of the search is as without a proof
            return better_of(sums, fit, tree.best), tree.bound

    def _is_within_reach(self) -> bool:
        """Whether the supports are few, or the best stands out, or a ridge or constraints help."""
        problem = self._sums.problem
        few = (
            math.comb(len(problem.sparsity), min(problem.sparsity.k, len(problem.sparsity) // 2))
            <= _FEW_SUPPORTS
        )
        return few or self._stands_out or bool(problem.ridge.any() or problem.sparsity.linear)

    def _budget(self) -> float:
        return self._base + _SHARE * self._sums.work.spent

    def _dual_bound(self, fit: Fit, k: int) -> float:
        """From the loss's tangent at a polished fit, and the ridge or the bounds.

        More columns can only lower it, so the working set can show that a pass over X is useless.
        """
        sums, problem = self._sums, self._sums.problem
        least, whole, ridge = problem.least_objective, problem.sparsity, problem.ridge
        if not (
            fit.converged and fit.objective < np.inf and is_confined(ridge[whole.columns], whole)
        ):
            return least
        x = np.zeros(len(ridge))
        x[fit.point.columns] = fit.point.theta[len(problem.null_theta) :]
        if problem.smoothing:  # at a kink the tangent needs a rounding, and intercepts to suit it
            own = x[whole.columns]
            return max(_lowest(self._rows.tangent(own, own.nonzero()[0]), whole, k), least)
        loss, inside = fit.objective - ridge @ x**2 / 2, whole.restrict(self.working.sparsity.ids)
        for sparsity in [inside] if len(inside) == len(whole) else [inside, whole]:
            if sparsity is inside:
                gradient = sums.coordinator.sum("gradient_on", fit.point, inside.columns)
            else:
                gradient = sums.gradient(fit)[whole.columns]
            tangent = Minorant(
                float(loss - gradient @ x[sparsity.columns]), gradient, ridge[sparsity.columns]
            )
            if (bound := _lowest(tangent, sparsity, k)) <= least:
                return least
        return bound


def _lowest(tangent: Minorant, sparsity: Sparsity, k: int) -> float:
    root = Node.root(replace(sparsity, k=k), -np.inf, Coefficients.of(np.zeros(0)))
    return tangent.verdict(tangent.gains(sparsity), root).bound


def better_of(sums: RowSums, fit: Fit, found: Candidate) -> Fit:
    """`fit`, unless the rows themselves confirm that a proof has found a better model."""
    sparsity, start = sums.problem.sparsity, sums.null
    ids = sparsity.ids[found.groups]
    if sparsity.min_size is not None:  # the signs are part of the answer
        start = Fit(ids, Point(sparsity.columns[found.coef.places], found.coef.values), np.inf)
    elif np.array_equal(ids, fit.ids):
        return fit
    other = refit(sums, ids, start)
    return other if sums.better(other.objective, fit.objective) else fit
