"""How far each addition, removal or trade would move a tableau's objective."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from psfit import kernels
from psfit.kernels.arrays import Floats, Indices
from psfit.problems.factor import Cholesky
from psfit.problems.sparsity import Sparsity
from psfit.solvers.search.tableau import Tableau


@dataclass(eq=False)
class Gains:
    """Scores for the groups of `sparsity`, valid until the tableau changes.

    They are exact for the quadratic model, for groups as for single columns.
    """

    tableau: Tableau
    sparsity: Sparsity
    A: Floats
    r: Floats
    d: Floats
    floor: Floats
    #: The blocks ``G_gg - G_Sg' A_g``; None if every group, in the support too, is one column.
    blocks: Floats | None

    @classmethod
    def inside(cls, tableau: Tableau) -> "Gains":
        """Scores for the tableau's own working set."""
        blocks, sparsity = None, tableau.sparsity
        if sparsity.grouped:
            rows = tableau.model.rows(tableau.active[: tableau.size])
            blocks = kernels.condition_blocks(
                tableau.model.blocks, tableau.A, rows, sparsity.starts
            )
        return cls(tableau, sparsity, tableau.A, tableau.r, tableau.d, tableau.floor, blocks)

    def entries(self) -> Floats:
        """The fall from adding each group; zero for members."""
        if self.blocks is None:
            self._count(0)
            return kernels.entry_gains(self.r, self.d, self.floor)
        self._count(4 * self.tableau.size)
        return kernels.block_gains(
            self.blocks, self.r, self.floor, self.sparsity.starts, self.A[:0]
        )

    def trades(self, least: float = -np.inf) -> Floats:
        """Each group's largest fall from replacing a member; -inf if it is not above `least`."""
        if self.blocks is not None:
            best = self._group_trades.max(axis=0, initial=-np.inf)
            return np.where(best > least, best, -np.inf)
        self._count(self.tableau.size)
        return kernels.trade_gains(*self._arrays, least)

    def partner(self, group: int, slack: float) -> int:
        """The member best traded for `group`. Among ties the highest leaves."""
        if self.blocks is not None:
            from_highest = self._group_trades[::-1, group].copy()
            return self.tableau.removable()[-1 - kernels.first_best(from_highest, slack)]
        return int(self.tableau.active[kernels.best_partner(*self._arrays, group, slack)])

    def table(self, groups: Indices) -> Floats:
        """The fall from every trade for these groups, shape (removable members, groups)."""
        if self.blocks is not None:
            return self._group_trades[:, groups]
        A, H, b, r, d, floor, slots = self._arrays
        narrow = A.take(groups, axis=1), H, b, r[groups], d[groups], floor[groups]
        members = self.tableau.removable()
        table = np.full((len(members), len(groups)), -np.inf)
        for index, row in enumerate(np.searchsorted(members, self.tableau.active[slots])):
            table[row] = kernels.trade_gains(*narrow, slots[index : index + 1], -np.inf)
        return table

    @cached_property
    def _arrays(self) -> tuple[Floats, Floats, Floats, Floats, Floats, Floats, Indices]:
        """The kernels' arguments."""
        tableau = self.tableau
        return self.A, tableau.H, tableau.b, self.r, self.d, self.floor, tableau.removable_slots()

    @cached_property
    def _group_trades(self) -> Floats:
        """Shape (removable members, groups)."""
        assert self.blocks is not None
        members, starts = self.tableau.removable(), self.sparsity.starts
        table = np.empty((len(members), len(self.sparsity)))
        for index, member in enumerate(members):
            slots, root = _whitening(self.tableau, member)
            freed, lost = root @ self.A[slots], root @ self.tableau.b[slots]
            gains = kernels.block_gains(
                self.blocks, self.r + lost @ freed, self.floor, starts, freed
            )
            table[index] = gains - lost @ lost / 2
            self._count(20 * len(slots), moves=4)
        table[:, np.isinf(self.floor[starts[:-1]])] = -np.inf
        return table

    def _count(self, members: int, moves: int = 1) -> None:
        for _ in range(moves):
            self.tableau.model.oracle.work.move(members // moves, len(self.r))


def exit_costs(tableau: Tableau) -> Floats:
    """The rise from dropping each of ``tableau.removable()``."""
    members = tableau.removable()
    if tableau.sparsity.grouped:
        whitened = (_whitening(tableau, member) for member in members)
        return np.array([np.sum((root @ tableau.b[slots]) ** 2) / 2 for slots, root in whitened])
    size, costs = tableau.size, np.zeros(len(tableau.r))
    costs[tableau.active[:size]] = tableau.b[:size] ** 2 / tableau.H.diagonal()[:size] / 2
    return costs[members]


def _whitening(tableau: Tableau, member: int) -> tuple[Indices, Floats]:
    """A member's slots i, and R with ``R'R = inv(H_ii)``."""
    first, last = tableau.sparsity.starts[member : member + 2]
    active = tableau.active[: tableau.size]
    slots = np.flatnonzero((active >= first) & (active < last))
    factor = Cholesky(tableau.H[slots][:, slots])
    return slots[factor.kept], factor.inverse_root()
