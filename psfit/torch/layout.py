"""A model's parameters as one vector, and the groups of its entries that go or stay together."""

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from psfit import kernels
from psfit.kernels.arrays import Indices, Mask
from psfit.problems.sparsity import Sparsity


@dataclass(frozen=True, eq=False)
class Member:
    """A dimension of a parameter, seen as (first, second, all the rest)."""

    parameter: str
    dimension: int
    #: For each position along it, its group on the axis; -1 for none.
    groups: Indices


@dataclass(frozen=True, eq=False)
class Axis:
    """`size` groups, such as a layer's filters with all that depends on each, of which k stay."""

    #: Such as "conv1.filters".
    name: str
    size: int
    k: int
    members: list[Member]
    #: The layer from whose filters on the groups can be taken out of the model, if they can.
    root: str | None = None
    #: Under an N:M pattern, N and M. Each weight of the one member is then a group of its own, in
    #: the parameter's order, and the runs lie along the member's dimension.
    runs: tuple[int, int] | None = None


class Layout:
    """`kept` is a flag for each group, with the axes end to end."""

    def __init__(self, shapes: dict[str, tuple[int, ...]], axes: list[Axis]) -> None:
        self.shapes, self.axes = shapes, axes
        edges = [0, *accumulate(map(math.prod, shapes.values()))]
        self.size = edges[-1]
        self.spans = {name: slice(*edges[index : index + 2]) for index, name in enumerate(shapes)}
        self._firsts = [0, *accumulate(axis.size for axis in axes)]
        self.n_groups = self._firsts[-1]
        # A module's parameters are next to each other, and share their penalties.
        owners = [name.rpartition(".")[0] for name in shapes]
        starts = [i for i, owner in enumerate(owners) if not i or owner != owners[i - 1]]
        self.layers = [owners[index] for index in starts]
        self.layer_of = dict(
            zip(shapes, np.searchsorted(starts, range(len(owners)), "right") - 1, strict=True)
        )
        self._layer_edges = np.array([*(edges[index] for index in starts), self.size])

    def spread(self, by_layer: Any) -> Any:
        """Each entry's value, given its layer's."""
        return np.repeat(by_layer.astype(np.float32), np.diff(self._layer_edges))

    def squares(self, vector: Any) -> Any:
        """Each layer's sum of squares."""
        return np.add.reduceat(vector * vector, self._layer_edges[:-1])

    def by_axis(self, kept: Mask) -> list[Mask]:
        """The flags of each axis."""
        return np.split(kept, self._firsts[1:])[:-1]

    def largest(self, vector: Any) -> Mask:
        """On each axis in turn, the k groups of largest Frobenius norm in what is left."""
        kept, left = np.zeros(self.n_groups, dtype=bool), vector.copy()
        for axis, flags in zip(self.axes, self.by_axis(kept), strict=True):
            if axis.runs:
                flags[:] = self._largest_in_runs(left, axis.members[0], *axis.runs)
            else:
                flags[Sparsity.build(axis.k, ~flags).largest(self._norms(left, axis))] = True
            self._clear(left, axis, flags)
        return kept

    def _norms(self, vector: Any, axis: Axis) -> Any:
        squares = np.zeros(axis.size + 1)
        for member in axis.members:
            if len(self.shapes[member.parameter]) > 1:  # weights, and not biases or scales
                entries = self._along(vector, member)
                np.add.at(squares, member.groups, np.einsum("ijk,ijk->i", entries, entries))
        return np.sqrt(squares[:-1])

    def _largest_in_runs(self, vector: Any, member: Member, n: int, m: int) -> Any:
        sizes = np.abs(np.moveaxis(self._along(vector, member), 0, -1))
        mask = kernels.largest_in_runs(np.ascontiguousarray(sizes, np.float32), n, m)
        return np.moveaxis(mask, -1, member.dimension).ravel()

    def mask(self, kept: Mask) -> Mask:
        """The entries that are in no group that goes."""
        mask = np.ones(self.size, dtype=bool)
        for axis, flags in zip(self.axes, self.by_axis(kept), strict=True):
            self._clear(mask, axis, flags)
        return mask

    def _clear(self, vector: Any, axis: Axis, flags: Mask) -> None:
        for member in axis.members:
            if axis.runs:
                vector[self.spans[member.parameter]][~flags] = 0
            else:
                self._along(vector, member)[~np.append(flags, True)[member.groups]] = 0

    def _along(self, vector: Any, member: Member) -> Any:
        """A view of the member's parameter, with its dimension first."""
        first, second, *_ = (*self.shapes[member.parameter], 1)
        entries = vector[self.spans[member.parameter]].reshape(first, second, -1)
        return np.moveaxis(entries, member.dimension, 0)
