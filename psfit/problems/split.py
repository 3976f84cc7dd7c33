"""A design matrix whose columns are spread over the ranks of a node."""

from dataclasses import dataclass, replace

import numpy as np

from psfit.comm.base import Subgroup
from psfit.kernels.arrays import Floats, Indices
from psfit.kernels.lazy import cached_property
from psfit.problems.design import Design

# For a Gram block, columns visit the other ranks in batches of this share of a rank's block, ...
_VISITING_SHARE = 32
# ... or of this many entries if that is more.
_LEAST_VISITING = 1 << 17


@dataclass(eq=False)
class SplitDesign:
    """See `psfit.problems.design.Design`. All ranks of the node make each call together.

    Each multiplies its own columns, and a sum over the node gives all of them the whole result.
    """

    own: Design
    #: The positions of `own`'s columns among all those in view.
    places: Indices
    node: Subgroup
    centre: Floats
    entries: int

    @classmethod
    def of(cls, own: Design, node: Subgroup) -> "SplitDesign":
        """The ranks' blocks side by side."""
        centres, entries = zip(*node.collect((own.centre, own.entries)), strict=True)
        places = sum(map(len, centres[: node.rank])) + np.arange(own.shape[1])
        return cls(own, places, node, np.concatenate(centres), sum(entries))

    def __post_init__(self) -> None:
        self.shape = (self.own.shape[0], len(self.centre))
        self.reads, self.device = self.own.reads, self.own.device

    def standardised(self, centre: Floats, factor: Floats) -> "SplitDesign":
        own = self.own.standardised(centre[self.places], factor[self.places])
        return replace(self, own=own, centre=centre)

    def select(self, columns: Indices, keep_as: str | None = None) -> "SplitDesign":
        local = self._local[columns]
        places = np.flatnonzero(local >= 0)
        own = self.own.select(local[places], keep_as)
        return replace(self, own=own, places=places, centre=self.centre[columns])

    def times(self, coef: Floats) -> Floats:
        if not len(self.places):
            return self.node.sum(self.device.xp.zeros((self.shape[0], *coef.shape[1:])))
        return self.node.sum(self.own.times(coef[self._places]))

    def transposed_times(self, values: Floats) -> Floats:
        product = self._zeros(*values.shape[:-1])
        if len(self.places):
            product[..., self._places] = self.own.transposed_times(values)
        return self.node.sum(product)

    def moments(self, weights: Floats, values: Floats) -> Floats:
        sums = self._zeros(3)
        if len(self.places):
            sums[:, self._places] = self.own.moments(weights, values)
        return self.node.sum(sums)

    def gram(self, weights: Floats, left: "SplitDesign | None" = None) -> Floats:
        left = self if left is None else left
        n, height = left.shape
        room = max(self.entries // (_VISITING_SHARE * self.node.size), _LEAST_VISITING)
        product, step = self._zeros(height), max(1, room // max(n, 1))
        for first in range(0, height, step):
            batch = np.arange(first, min(first + step, height))
            visitors = left.select(batch).times(self.device.xp.eye(len(batch)))
            if len(self.places):
                visitors *= weights[:, None]
                product[first : first + step, self._places] = self.own.transposed_times(visitors.T)
        return self.node.sum(product)

    def first_non_finite(self, column: int) -> tuple[int, float] | None:
        local = int(self._local[column])
        found = self.node.collect(self.own.first_non_finite(local) if local >= 0 else None)
        return next(filter(None, found), None)

    @cached_property
    def _local(self) -> Indices:
        """Each column's position in `own`, or -1."""
        local = np.full(self.shape[1], -1)
        local[self.places] = np.arange(len(self.places))
        return local

    @cached_property
    def _places(self) -> Indices:
        return self.device.put(self.places)

    def _zeros(self, *leading: int) -> Floats:
        return self.device.xp.zeros((*leading, self.shape[1]))
