"""Scores for the groups outside the working set."""

import numpy as np

from psfit import kernels
from psfit.kernels.arrays import Floats, Indices
from psfit.problems.sparsity import Sparsity
from psfit.solvers.search.gains import Gains
from psfit.solvers.search.oracle import Expansion, Fit, Oracle
from psfit.solvers.search.tableau import Tableau

# Conjugate-gradient steps, of two passes each, in a rough Newton step.
ROUGH_STEPS = 10


class Screen:
    """Scores every group of the problem, at three levels of cost."""

    def __init__(self, oracle: Oracle) -> None:
        self._oracle, self._all = oracle, oracle.problem.sparsity
        self._entries = oracle.work.height * len(oracle.problem.factor)
        # Gram rows of support columns. They stay valid while the working set only grows.
        self._rows: dict[int, Floats] = {}

    def forget(self) -> None:
        """Call when groups leave the working set."""
        self._rows.clear()

    def by_gradient(self, fit: Fit, curvature: float, working: Indices) -> Floats:
        """A cheap, low estimate of the fall from adding each group: one pass over X.

        The groups in `working` get minus infinity.
        """
        columns = self._all.columns
        gradient = self._oracle.gradient(fit)[columns]
        falls = gradient * gradient / (2 * (curvature + self._oracle.problem.ridge[columns]))
        scores = self._all.totals(falls)
        scores[working] = -np.inf
        return scores

    def by_newton_step(self, fit: Fit) -> Floats:
        """Each group's length in a rough Newton step, which sees through correlated columns."""
        return self._all.lengths(
            self._oracle.rough_newton_step(fit, ROUGH_STEPS)[self._all.columns]
        )

    def exactly(self, tableau: Tableau, fit: Fit) -> Floats:
        """The model's fall from each outside group's best trade or addition; -inf for the rest."""
        oracle, size = self._oracle, tableau.size
        scores = np.full(len(self._all), -np.inf)
        outside = np.delete(self._all.ids, tableau.sparsity.ids)
        everywhere = oracle.expand(fit)
        support = everywhere.take(tableau.sparsity.columns[tableau.active[:size]])
        block_entries = max(min(self._entries // 64, 1 << 21), 1 << 18, size * len(tableau.r))
        cacheable = oracle.quadratic and size * len(everywhere.columns) <= 4 * block_entries
        known = self._cached_rows(support, everywhere, outside) if cacheable else None

        n_blocks = -(-size * len(self._all.entries(outside)) // block_entries)
        for ids in np.array_split(outside, max(1, min(n_blocks, len(outside)))):
            block = self._all.restrict(ids)
            expansion = everywhere.take(block.columns)
            rows = (
                oracle.gram(support, expansion) if known is None else known.take(block.columns, 1)
            )
            gains = self._gains(tableau, block, expansion, rows)
            has_room = len(tableau.groups) < self._all.k
            scores[ids] = gains.entries() if has_room else gains.trades()
        return scores

    def _cached_rows(self, support: Expansion, everywhere: Expansion, outside: Indices) -> Floats:
        """The support's Gram rows, full width but valid only on the `outside` groups."""
        columns = support.columns.tolist()
        rows = np.zeros((len(columns), len(everywhere.columns)))
        new = np.array([i for i, column in enumerate(columns) if column not in self._rows], np.intp)
        wanted = self._all.columns[self._all.entries(outside)]
        if (
            len(new) and 4 * len(wanted) >= 3 * rows.shape[1]
        ):  # picking would cost more than it saves
            rows[new] = self._oracle.gram(support.take(new), everywhere)
        elif len(new):
            rows[np.ix_(new, wanted)] = self._oracle.gram(
                support.take(new), everywhere.take(wanted)
            )
        for index, column in enumerate(columns):
            if column in self._rows:
                rows[index] = self._rows[column]
        self._rows = dict(zip(columns, rows, strict=True))
        return rows

    def _gains(
        self, tableau: Tableau, block: Sparsity, expansion: Expansion, rows: Floats
    ) -> Gains:
        A, d = tableau.project(rows, expansion.diagonal)
        r = -expansion.gradient
        if self._oracle.quadratic:  # expanded about zero, and not about the fit
            r -= tableau.b[: tableau.size] @ rows
        blocks = None
        if block.grouped or tableau.sparsity.grouped:
            whole = self._oracle.blocks(expansion, block)
            blocks = kernels.condition_blocks(whole, A, rows, block.starts)
        return Gains(tableau, block, A, r, d, expansion.floor, blocks)
