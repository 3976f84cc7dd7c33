"""How far each addition, removal or trade would move a tableau's objective."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from psfit import kernels
from psfit.kernels.arrays import Floats, Indices
from psfit.problems.sparsity import Sparsity
from psfit.solvers.search.tableau import Tableau


@dataclass(eq=False)
class Gains:
    """Scores for the groups of `sparsity`, valid until the tableau changes.

    They are exact for the quadratic model, for groups as for single columns. With bounds
    they are estimates, which hold a newcomer within its own and leave the members free.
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
        if self.blocks is None and self.sparsity.box is not None:
            self._count(2)
            return np.maximum(self._bounded_falls(self.r, self.d), 0.0)
        if self.blocks is None:
            self._count(0)
            return kernels.entry_gains(self.r, self.d, self.floor)
        self._count(4 * self.tableau.size)
        return self._block_gains(self.r, self.A[:0])

    def trades(self, least: float = -np.inf) -> Floats:
        """Each group's largest fall from replacing a member; -inf if it is not above `least`."""
        if self._tabulated:
            best = self._all_trades.max(axis=0, initial=-np.inf)
            return np.where(best > least, best, -np.inf)
        self._count(self.tableau.size)
        return kernels.trade_gains(*self._arrays, least)

    def partner(self, group: int, slack: float) -> int:
        """The member best traded for `group`. Among ties the highest leaves."""
        if self._tabulated:
            from_highest = self._all_trades[::-1, group].copy()
            return self.tableau.removable()[-1 - kernels.first_best(from_highest, slack)]
        return int(self.tableau.active[kernels.best_partner(*self._arrays, group, slack)])

    def table(self, groups: Indices) -> Floats:
        """The fall from every trade for these groups, shape (removable members, groups)."""
        if self._tabulated:
            return self._all_trades[:, groups]
        A, H, b, r, d, floor, slots = self._arrays
        narrow = A.take(groups, axis=1), H, b, r[groups], d[groups], floor[groups]
        members = self.tableau.removable()
        table = np.full((len(members), len(groups)), -np.inf)
        for index, row in enumerate(np.searchsorted(members, self.tableau.active[slots])):
            table[row] = kernels.trade_gains(*narrow, slots[index : index + 1], -np.inf)
        return table

    @property
    def _tabulated(self) -> bool:
        """Whether the fused kernels do not apply, so that every trade is scored and kept."""
        return self.blocks is not None or self.sparsity.box is not None

    def _bounded_falls(self, r: Floats, d: Floats) -> Floats:
        alive = d > self.floor
        coef = self.sparsity.clipped(r / np.where(alive, d, 1.0))
        return np.where(alive, coef * (r - coef * d / 2), -np.inf)

    def _block_gains(self, r: Floats, freed: Floats) -> Floats:
        floor, box = self.floor, self.sparsity.box
        if box is not None:  # leave out the columns that pull towards a forbidden sign
            floor = np.where(np.where(r > 0, box[1], box[0]) == 0, np.inf, floor)
        assert self.blocks is not None
        return kernels.block_gains(self.blocks, r, floor, self.sparsity.starts, freed)

    @cached_property
    def _arrays(self) -> tuple[Floats, Floats, Floats, Floats, Floats, Floats, Indices]:
        """The kernels' arguments."""
        tableau = self.tableau
        return self.A, tableau.H, tableau.b, self.r, self.d, self.floor, tableau.removable_slots()

    @cached_property
    def _all_trades(self) -> Floats:
        """Shape (removable members, groups)."""
        members, starts = self.tableau.removable(), self.sparsity.starts
        table = np.empty((len(members), len(self.sparsity)))
        if self.blocks is None:
            A, H, b, r, d, _, slots = self._arrays
            link, coef, pivot = A[slots], b[slots, None], H[slots, slots][:, None]
            table[:] = self._bounded_falls(r, d)  # for members that are redundant
            falls = self._bounded_falls(r + coef / pivot * link, d + link * link / pivot)
            table[np.searchsorted(members, self.tableau.active[slots])] = (
                falls - coef**2 / pivot / 2
            )
            self._count(20 * len(slots), moves=6)
            return table
        freed, lost, edges = _group_exits(self.tableau, self.A)
        for index, (a, z) in enumerate(pairwise(edges.tolist())):
            table[index] = self._block_gains(self.r + lost[a:z] @ freed[a:z], freed[a:z])
            self._count(20 * (z - a), moves=2)
        table -= _halved_squares(lost, edges)[:, None]
        table[:, np.isinf(self.floor[starts[:-1]])] = -np.inf
        return table

    def _count(self, members: int, moves: int = 1) -> None:
        for _ in range(moves):
            self.tableau.model.oracle.work.move(members // moves, len(self.r))


def exit_costs(tableau: Tableau) -> Floats:
    """The rise from dropping each of ``tableau.removable()``."""
    members = tableau.removable()
    if tableau.sparsity.grouped:
        return _halved_squares(*_group_exits(tableau, tableau.A[:, :0].copy())[1:])
    size, costs = tableau.size, np.zeros(len(tableau.r))
    costs[tableau.active[:size]] = tableau.b[:size] ** 2 / tableau.H.diagonal()[:size] / 2
    return costs[members]


def _group_exits(tableau: Tableau, A: Floats) -> tuple[Floats, Floats, Indices]:
    """`kernels.group_exits` of the removable members, and where each one's rows start."""
    slots = tableau.active[: tableau.size].argsort()
    firsts = tableau.sparsity.starts[[*tableau.removable(), -1]]
    edges = np.searchsorted(tableau.active[slots], firsts)
    slots, edges = slots[edges[0] :], edges - edges[0]
    return *kernels.group_exits(A, tableau.H, tableau.b, slots, edges), edges


def _halved_squares(lost: Floats, edges: Indices) -> Floats:
    owners = np.repeat(np.arange(len(edges) - 1), np.diff(edges))
    return np.bincount(owners, lost * lost, len(edges) - 1) / 2
