"""Sums over the ranges of steps at which rows are at risk, without subtracting.

Taking the rows that have yet to enter off a running total would lose every digit when their
hazards are much the larger. So a row's range is cut in two at an anchor. The halves that start
from one anchor in one direction are nested, and a running total along that *run* adds them up.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from psfit import kernels
from psfit.kernels.arrays import Floats, Indices, Mask
from psfit.kernels.lazy import cached_property


@dataclass(frozen=True, eq=False)
class Runs:
    """Runs of slots, laid end to end. A row covers one or two runs, from the start to some slot."""

    n_steps: int
    #: The first slot of each run, and then the number of slots.
    starts: Indices
    #: Each row's last slots, shape (1 or 2, rows). One past the slots stands for none.
    ends: Indices
    #: Each slot's step; None if the slots are the steps, and the runs the strata.
    steps: Indices | None = None

    @classmethod
    def of(cls, first: Indices, last: Indices, counts: Mask, strata: Indices) -> "Runs":
        """For the ranges of the rows that `counts`. `strata` is like `starts`, in steps."""
        n_steps, late = int(strata[-1]), counts & ~np.isin(first, strata)
        if not late.any():
            return cls(n_steps, strata, np.where(counts, last, n_steps)[None])
        # With the roundest binary number in a range as its anchor, a step is in few runs.
        shift = np.frexp((first - 1) ^ last)[1] - 1
        anchors = np.where(late, last >> shift << shift, first * counts)
        runs = np.array([2 * anchors, 2 * anchors + 1])
        lengths = np.array([last + 1 - anchors, anchors - first]) * counts
        longest = np.zeros(2 * n_steps, np.intp)
        np.maximum.at(longest, runs.ravel(), lengths.ravel())
        starts = np.append(0, np.cumsum(longest))
        ends = np.where(lengths > 0, starts[runs] + lengths - 1, starts[-1])
        run = np.repeat(np.arange(2 * n_steps), longest)
        place = np.arange(starts[-1]) - starts[run]
        steps = run // 2 + np.where(run % 2, -1 - place, place)
        return cls(n_steps, np.unique(starts), ends, steps)

    def by_step(self, values: Floats) -> Floats:
        """Each step's sums of (rows, q) `values` over its rows."""
        totals = kernels.running_totals(self._ending @ values, self.starts, True)
        return totals if self.steps is None else self._in_step @ totals

    def by_row(self, values: Floats) -> Floats:
        """Each row's sums of (steps, q) `values` over its steps."""
        values = values if self.steps is None else values[self.steps]
        return self._reach @ kernels.running_totals(values, self.starts, False)

    @cached_property
    def _ending(self) -> sparse.csr_array:
        return membership(self.ends, int(self.starts[-1]))

    @cached_property
    def _reach(self) -> sparse.csr_array:
        return self._ending.T.tocsr()

    @cached_property
    def _in_step(self) -> sparse.csr_array:
        assert self.steps is not None
        return membership(self.steps[None], self.n_steps)


def membership(places: Indices, size: int) -> sparse.csr_array:
    """A matrix of `size` rows, whose column j has ones at ``places[:, j]``, if within it."""
    inside = places < size
    entries = places[inside], np.nonzero(inside)[1]
    return sparse.csr_array((np.ones(inside.sum()), entries), (size, places.shape[1]))
