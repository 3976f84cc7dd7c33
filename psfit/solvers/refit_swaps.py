"""Swaps for problems without a Hessian, guided by gradients and confirmed by refits."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from psfit.kernels.arrays import Floats, Indices
from psfit.solvers.driver import Driver

Support = frozenset[int]
# How many groups to try at each choice, and the most members to try without, by effort.
_BREADTH = {"low": (1, 3), "normal": (2, 12), "high": (5, 60)}
# With this few groups, a wide search takes few refits.
_FEW_GROUPS = 24
# Refits are iterative, so a gain below this share of the objective may be their error.
_REAL_GAIN = 1e-5


@dataclass(frozen=True, eq=False)
class Refit:
    """The best point on a support."""

    support: Support
    #: Infinite if the support admits no feasible point.
    objective: float
    #: For each group, how steeply it would lower the objective, and how large it is.
    gradient_norms: Floats
    sizes: Floats
    #: Whatever else the caller needs.
    solution: Any = None
    converged: bool = True


class RefitSwaps:
    """Local search over supports in which group g draws on the budget ``limits[owners[g]]``."""

    def __init__(
        self,
        refit: Callable[[Support], Refit],
        owners: Indices,
        limits: Indices,
        forced: Support,
        driver: Driver,
    ) -> None:
        self._refit, self._owners, self._limits, self._forced, self._driver = (
            refit,
            owners,
            limits,
            forced,
            driver,
        )
        self._breadth, self._leavers = _BREADTH[driver.control.effort]
        if len(owners) <= _FEW_GROUPS and driver.control.effort == "normal":
            self._breadth = _BREADTH["high"][0]
        self._known: dict[Support, Refit] = {}

    def refit(self, support: Support) -> Refit:
        """The refit of a support, computed once."""
        if support not in self._known:
            self._known[support] = self._refit(support)
        return self._known[support]

    def descend(self, support: Support, at_zero: float = np.inf) -> Refit:
        """Take the first move that helps, until none does.

        The objective `at_zero`, if known, keeps a large constant in it from hiding real gains.
        """
        best = self.refit(support)
        for _ in self._driver.rounds(10 * len(self._owners) + 1):
            self._driver.record(best.objective)
            scale = min(abs(best.objective), abs(at_zero - best.objective))
            bar = best.objective - _REAL_GAIN * scale if best.objective < np.inf else np.inf
            for move in self._moves(best):
                if self._driver.expired():
                    return best
                if (trial := self.refit(move)).objective < bar:
                    best = trial
                    break
            else:
                break
        return best

    def _moves(self, at: Refit) -> Iterator[Support]:
        yield from (at.support | {group} for group in self._entering(at, with_room=True))
        # Add first, and see which member shrinks.
        for group in self._entering(at, with_room=False):
            larger = self.refit(at.support | {group})
            rivals = [
                member
                for member in self._weakest(larger)
                if member != group and self._owners[member] == self._owners[group]
            ]
            yield from (larger.support - {member} for member in rivals[: self._breadth])
        # Drop first, and see which group the gradient then asks for.
        for member in self._weakest(at)[: self._leavers]:
            smaller = self.refit(at.support - {member})
            yield from (
                smaller.support | {group}
                for group in self._entering(smaller, with_room=True, barred=member)
            )

    def _entering(self, at: Refit, *, with_room: bool, barred: int = -1) -> list[int]:
        used = np.bincount(self._owners[sorted(at.support)], minlength=len(self._limits))
        allowed = (used < self._limits)[self._owners] == with_room
        ranked = np.argsort(-at.gradient_norms, kind="stable")
        useful = (
            g
            for g in ranked.tolist()
            if allowed[g] and at.gradient_norms[g] > 0 and g not in at.support and g != barred
        )
        return [group for group, _ in zip(useful, range(self._breadth), strict=False)]

    def _weakest(self, at: Refit) -> list[int]:
        return sorted(sorted(at.support - self._forced), key=lambda member: at.sizes[member])
