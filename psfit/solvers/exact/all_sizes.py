"""Least squares at many sizes, or the best by a criterion, proven in one tree."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from psfit.comm.base import Communicator
from psfit.kernels import calling
from psfit.kernels.arrays import TIE, Floats, Indices
from psfit.problems.factor import Cholesky
from psfit.problems.problem import Problem
from psfit.solvers.driver import Driver
from psfit.solvers.exact.dropping import walk, walk_of
from psfit.solvers.exact.solver import BranchAndBound
from psfit.solvers.plan import PathPlan
from psfit.solvers.result import DEFAULT_GAP, Compact, Status
from psfit.solvers.search.fits import finish
from psfit.solvers.search.search import Search
from psfit.solvers.sums.row_sums import Fit, RowSums, with_row_sums

# Beyond this many columns, or ways to leave out the dependent ones, each size has its own tree.
_MOST_COLUMNS, _MOST_ROOTS = 100, 20_000
# Nodes between looks at the clock, and for a first try at every size.
_SLICE, _FIRST_TRY = 100_000, 3_000_000
# With this few subsets, a size's own tree is quick.
_FEW_SUBSETS = 1e9
# A longer proof is made at ever smaller gaps, each for about this many times the nodes of the last.
_GROWTH = 5.0
# The share of an objective that rounding in the inverse may take.
_MOST_ROUNDING = 1e-6
# The share of the work that progress expects here, and not in the sizes' own trees.
_IN_ONE_TREE = 0.9


def all_sizes(
    solver: BranchAndBound, problem: Problem, comm: Communicator, driver: Driver, plan: PathPlan
) -> dict[int, Compact]:
    """By size, the results that one tree settles. The others need their own. Collective."""
    sparsity = problem.sparsity
    plain = not (sparsity.grouped or sparsity.is_constrained or sparsity.box is not None)
    choice = sparsity.n_forced < sparsity.k and len(sparsity) <= _MOST_COLUMNS and len(plan.ks) > 1
    # Only a size's own tree can be saved, or counts its nodes as a limit expects.
    usual = solver.local_search and solver.node_limit is None and not driver.checkpoint
    if not (problem.quadratic and problem.null_objective > 0 and plain and choice and usual):
        return {}
    with driver.interruptible(solver.time_limit), driver.course.part(share=_IN_ONE_TREE):
        return with_row_sums(problem, comm, driver, lambda sums: _results(solver, sums, plan))


def _results(solver: BranchAndBound, sums: RowSums, plan: PathPlan) -> dict[int, Compact]:
    problem, driver, sparsity = sums.problem, sums.driver, sums.problem.sparsity
    limits = plan.limits(sparsity)
    ks = sorted(set(limits))
    with driver.phase("branch and bound"):
        if not (tree := _Tree.of(sums)):
            return {}
    search = Search(sums, ks, sparsity.ids[: sparsity.n_forced], restricted=False)
    search.descend()
    tree.offer(ks, search)
    slack = solver.gap if solver.gap > DEFAULT_GAP else 0.0  # a small gap saves nothing here
    if not tree.prove(tree.cutoffs(ks, None), slack, _FIRST_TRY) and not driver.expired():
        if problem.ridge.any():  # a size's own tree gains from it
            return {}
        with driver.course.part(share=0.0):
            search.perturb()
        tree.offer(ks, search)
        penalties = plan.penalties and dict(zip(limits[::-1], plan.penalties[::-1], strict=True))
        if not penalties:
            free = len(sparsity) - sparsity.n_forced
            ks = [
                k
                for k in ks
                if math.comb(free, min(k - sparsity.n_forced, free // 2)) > _FEW_SUBSETS
            ]
        for gap in tree.gaps(ks, penalties or None, slack) if ks else ():
            if not tree.prove(tree.cutoffs(ks, penalties or None), gap, np.inf):
                break
    results, method = {}, "swaps + branch and bound (all sizes)"
    for k in ks:
        result = finish(sums, Fit(tree.best_of(k), sums.null.point, np.inf), method, None)
        result.bound_by(tree.bound(k), sums.tolerance(0.0), problem.least_objective, solver.gap)
        if result.status == Status.INTERRUPTED:
            result.warnings.append("Ctrl-C ended the proof, with the best model so far.")
        result.nodes = tree.n_nodes
        results[k] = Compact.of(result)
    return results


@dataclass(frozen=True, eq=False)
class _Root:
    """Independent columns that span all, the first `n_fixed` of which are in every subset."""

    columns: Indices
    n_fixed: int


class _Tree:
    """Vectors are by size, from 0 to the rank. A larger size has the fit on all columns."""

    def __init__(self, sums: RowSums, gram: Floats, roots: list[_Root]) -> None:
        problem, self._rank = sums.problem, len(roots[0].columns)
        self._sums, self._gram, self._roots = sums, gram, roots
        self._linear = -problem.null_gradient[problem.sparsity.columns]
        self._walk, self.n_nodes, self._rounding = walk_of(self._rank), 0, 0.0
        self._least = self._begin(roots[0])
        self._values = np.full(self._rank + 1, np.inf)
        self._supports = dict[int, Indices]()
        self._values[-1], self._supports[self._rank] = self._least, np.sort(roots[0].columns)
        self._bounds = np.full(self._rank + 1, self._least)

    @classmethod
    def of(cls, sums: RowSums) -> "_Tree | None":
        """None if the columns are too nearly dependent for their inverse to be trusted."""
        problem, sparsity = sums.problem, sums.problem.sparsity
        gram = np.array(sums.coordinator.sum("gram", sums.null.point, sparsity.columns))
        gram += np.diag(problem.ridge[sparsity.columns])
        if not (roots := _independent_sets(gram, sparsity.n_forced)):
            return None
        tree, kept = cls(sums, gram, roots), roots[0].columns
        left = gram[:, kept] @ tree._walk.coef[0] - tree._linear
        exact = (left**2 <= 1e-22 * problem.null_objective).all() or len(kept) == len(gram)
        return tree if exact and tree._rounding < _MOST_ROUNDING * tree._least else None

    def offer(self, ks: list[int], search: Search) -> None:
        for index, k in enumerate(ks):
            if k < self._rank and (fit := search.fit(index)).objective < self._values[k]:
                self._values[k], self._supports[k] = fit.objective, fit.ids

    def best_of(self, k: int) -> Indices:
        return self._supports[min(k, self._rank)]

    def bound(self, k: int) -> float:
        return float(self._bounds[min(k, self._rank)]) - self._rounding

    def cutoffs(self, ks: list[int], penalties: dict[int, float] | None) -> Floats:
        """What a subset must get below to be its size's best, or else the best by the criterion."""
        sizes = np.minimum(ks, self._rank)
        values, cutoffs = self._values[sizes], np.zeros(self._rank + 1)
        if penalties:
            factors = np.exp([penalties[k] for k in ks])
            values = (values * factors).min() / factors
        np.maximum.at(cutoffs, sizes, values)
        return cutoffs

    def gaps(
        self, ks: list[int], penalties: dict[int, float] | None, last: float
    ) -> Iterator[float]:
        """Falling gaps, since a walk that is cut short proves nothing. Work sets their steps."""
        gap = 1 - self._least / self.cutoffs(ks, penalties).max()
        first, step, before = gap, gap / 20, 0
        while gap > last:
            self._sums.driver.course.close_in((first - gap) / (first - last), last)
            gap, began = gap - step, self.n_nodes
            gap = last if gap < last + step / 2 else gap
            yield gap
            nodes = self.n_nodes - began
            if before > _SLICE / 10:
                step *= np.clip(math.log(_GROWTH) / math.log(max(nodes / before, 1.01)), 0.3, 1.5)
            step, before = min(step, max(gap / 2, 1e-3)), nodes

    def prove(self, cutoffs: Floats, gap: float, most_nodes: float) -> bool:
        """Find all that is below the cutoffs by more than `gap`. Gives whether it finished."""
        state, driver, end = self._walk, self._sums.driver, self.n_nodes + most_nodes
        size = self._rank + 1
        best = state.best[:size]
        best[:] = np.where(self._values < np.inf, self._values, 0.0)
        with driver.phase("branch and bound"):
            for root in self._roots:
                cutoffs = np.minimum(cutoffs, self._values)
                if cutoffs[root.n_fixed :].max() * (1 - max(gap, TIE)) <= self._least:
                    continue
                self._begin(root)
                while state.depth >= 0:
                    if self.n_nodes >= end or driver.expired():
                        return False
                    cutoffs = np.minimum(cutoffs, self._values)
                    envelope = np.maximum.accumulate(cutoffs[::-1])[::-1]
                    state.envelope[:size] = envelope * (1 - max(gap, TIE))
                    state.n_nodes, state.pause = 0, _SLICE
                    calling.run(walk, state)
                    self.n_nodes += state.n_nodes
                    for k in np.flatnonzero((best > 0) & (best < self._values)).tolist():
                        self._values[k] = best[k]
                        self._supports[k] = np.sort(root.columns[state.members[k] > 0])
            proven = np.minimum(cutoffs, self._values) * (1 - gap)
            self._bounds = np.maximum(self._bounds, proven)
            k = int(np.flatnonzero(cutoffs)[-1])
            driver.record(float(self._values[k]), lower_bound=self.bound(k))
        return True

    def _begin(self, root: _Root) -> float:
        """Stand at a root, and give its objective."""
        state, columns, null = self._walk, root.columns, self._sums.problem.null_objective
        state.inverse[:-1] = inverse = np.linalg.inv(self._gram[np.ix_(columns, columns)])
        state.coef[0], state.diagonal[0] = inverse @ self._linear[columns], inverse.diagonal()
        state.values[0] = null - state.coef[0] @ self._linear[columns] / 2
        state.order[: state.m - root.n_fixed] = np.arange(root.n_fixed, state.m)
        state.depth, state.n_fixed[0], state.child[0] = 0, root.n_fixed, state.m
        self._rounding = max(self._rounding, 4e-15 * null * float(np.abs(inverse.diagonal()).sum()))
        return float(state.values[0])


def _independent_sets(gram: Floats, n_forced: int) -> list[_Root]:
    """Roots whose subsets are all the independent sets of columns; none if there are too many.

    Of some columns that depend on each other one must go: the first, or else the second, and so on.
    """
    m, kept = len(gram), (factor := Cholesky(gram)).kept
    others = np.setdiff1d(np.arange(m), kept)
    null = np.eye(m)[:, others] - factor(gram[:, others])
    roots, stack = list[_Root](), [(list(range(n_forced)), list(range(n_forced, m)), null.T)]
    for _ in range(4 * _MOST_ROOTS):
        if not stack:
            return roots
        fixed, free, vectors = stack.pop()
        if not len(vectors):
            roots.append(_Root(np.array(fixed + free, np.intp), len(fixed)))
            continue
        involved = np.abs(vectors) > 1e-7 * np.abs(vectors).max(axis=1, keepdims=True)
        row = int(involved[:, free].sum(axis=1).argmin())
        circuit, rest = [j for j in free if involved[row, j]], np.delete(vectors, row, axis=0)
        for place, j in enumerate(circuit):
            gone = circuit[: place + 1]
            reduced = rest - np.outer(rest[:, j] / vectors[row, j], vectors[row])
            stack.append((fixed + gone[:-1], [i for i in free if i not in gone], reduced))
    return []
