"""Setting up a proof for a fit, and the bound that an ordinary fit can afford."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from psfit.kernels.arrays import Floats
from psfit.problems.factor import LARGEST_FACTOR
from psfit.problems.problem import Problem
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
from psfit.solvers.sums.row_sums import Fit, RowSums

# An ordinary fit gives its bound this share of the search's work, besides the effort's own.
_SHARE = 0.1
# From the rows, that affords only a few nodes, which will not close a gap as wide as this.
_HOPELESS_GAP = 0.01


def has_gram(problem: Problem) -> bool:
    """Whether the objective is a quadratic whose matrix every rank can hold."""
    return problem.local.loss.quadratic and 0 < len(problem.sparsity.columns) <= LARGEST_FACTOR


def gram_objective(problem: Problem, sums: RowSums, gram: Floats | None = None) -> GramObjective:
    """The objective of a problem that `has_gram`. A known `gram` includes the ridge."""
    columns, ridge = problem.sparsity.columns, problem.ridge[problem.sparsity.columns]
    if gram is None:
        gram = np.array(sums.coordinator.sum("gram", sums.null.point, columns))
        np.fill_diagonal(gram, 1 + ridge)
    singular = len(columns) > problem.n_samples * len(problem.level)
    shift = 0.0 if singular else eigenvalue_shift(gram, ridge)
    return GramObjective(problem, gram, shift, sums.tolerance(0.0))


def objective_for(problem: Problem, sums: RowSums) -> Objective:
    """The objective in the form that gives the best bounds."""
    if has_gram(problem):
        return gram_objective(problem, sums)
    return RowsObjective(sums)


class CheapProof:
    """Branch and bound within a small share of a search's work, for `n_fits` fits of one ridge."""

    def __init__(self, sums: RowSums, driver: Driver, working: WorkingSet, n_fits: int = 1) -> None:
        self._sums, self._driver, self.working = sums, driver, working
        self._n_fits = n_fits
        self._gram: GramObjective | None = None
        self._base = EFFORTS[driver.control.effort].proof

    @cached_property
    def _rows(self) -> RowsObjective:
        return RowsObjective(self._sums)

    def has_gram(self) -> bool:
        """Whether the whole Gram matrix is at hand, or cheap enough to fetch now."""
        problem, sums = self._sums.problem, self._sums
        assert isinstance(problem, Problem)
        if self._gram is None and has_gram(problem):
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
        if len(fit.ids) == k and k in (problem.sparsity.n_forced, len(problem.sparsity)):
            return fit, max(fit.lower, problem.least_objective)
        if not self._base:
            return fit, problem.least_objective
        sums, sparsity = self._sums, replace(self._rows.sparsity, k=k)
        best, least, before = self._rows.candidate(fit), self._rows.least, sums.work.spent
        root, budget = Node.root(sparsity, least, best.coef), self._budget() / self._n_fits
        with self._driver.phase("bound"):
            if self._driver.timed_out or not (self.has_gram() or self._is_promising(fit, k)):
                return fit, least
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

    def _budget(self) -> float:
        return self._base and self._base + _SHARE * self._sums.work.spent

    def _is_promising(self, fit: Fit, k: int) -> bool:
        """Whether the ridge or the bounds make the fit's own tangent a bound that is worth having.

        More columns can only lower it, so the working set can show that it is useless.
        """
        working, rows = self.working, self._rows
        if not is_confined(rows.curvature, rows.sparsity):
            return False
        sparsity, point = (
            replace(working.sparsity.with_outputs(self._sums.problem.n_outputs), k=k),
            fit.point,
        )
        gradient = self._sums.coordinator.sum("gradient_on", point, sparsity.columns)
        ridge, x = self._sums.problem.ridge, np.zeros(len(self._sums.problem.ridge))
        x[point.columns] = point.theta[len(self._sums.problem.null_theta) :]
        loss = fit.objective - ridge @ x**2 / 2
        tangent = Minorant(loss - gradient @ x[sparsity.columns], gradient, ridge[sparsity.columns])
        root = Node.root(sparsity, -np.inf, Coefficients.of(np.zeros(0)))
        return tangent.verdict(tangent.gains(sparsity), root).bound > rows.least


def better_of(sums: RowSums, fit: Fit, found: Candidate) -> Fit:
    """`fit`, unless the rows themselves confirm that a proof has found a better model."""
    ids = sums.problem.sparsity.ids[found.groups]
    other = fit if np.array_equal(ids, fit.ids) else refit(sums, ids, sums.null)
    return other if sums.better(other.objective, fit.objective) else fit
