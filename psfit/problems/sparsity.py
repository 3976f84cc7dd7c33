"""The sparsity set: at most k groups of columns, some of them forced, within bounds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from psfit import kernels
from psfit.kernels.arrays import Floats, Indices, Mask, top_k
from psfit.kernels.lazy import cached_property
from psfit.problems.checks import group_numbers, require_integer
from psfit.problems.constraints import Limits, Linear


@dataclass(frozen=True, eq=False)
class Sparsity:
    """Groups laid end to end, the forced ones first and the rest by their first column.

    A lone column is a group of one. A working set is the restriction to some groups, which keep
    their ids; vectors over a set follow the order of its `columns`.
    """

    #: The most groups in a model, forced ones included.
    k: int
    n_forced: int
    #: Ascending ids, shape (groups,).
    ids: Indices
    #: Columns of X; group g holds ``columns[starts[g]:starts[g + 1]]``.
    columns: Indices
    starts: Indices
    #: Lower and upper bounds on the coefficients of `columns`, shape (2, columns); they admit 0.
    box: Floats | None = None
    #: Constraints on those coefficients, and the least size of each that is not zero.
    linear: Linear | None = None
    min_size: Floats | None = None
    #: With a label for each group.
    limits: Limits | None = None
    #: If there are pairs, which come last: each group's parents by position, or -1; (groups, 2).
    parents: Indices | None = None

    @classmethod
    def build(
        cls, k: int, usable: Mask, labels: Indices | None = None, forced: Sequence[int] = ()
    ) -> "Sparsity":
        """The set over the `usable` columns, given an integer group label for each column."""
        p = len(usable)
        if labels is None and not len(forced):
            columns = usable.nonzero()[0]
            size = len(columns)
            return cls(min(k, size), 0, np.arange(size), columns, np.arange(size + 1))
        leader = np.arange(p)
        if labels is not None:
            _, first, inverse = np.unique(labels, return_index=True, return_inverse=True)
            leader = first[inverse]
        forced_leaders = np.unique(leader[list(forced)])
        if len(forced_leaders) > k:
            raise ValueError(f"include forces {len(forced_leaders)} features, but k is only {k}")
        order = np.where(np.isin(leader, forced_leaders), leader - p, leader)
        columns = np.flatnonzero(usable)
        columns = columns[np.argsort(order[columns], kind="stable")]
        starts = np.flatnonzero(np.diff(order[columns], prepend=-p - 1, append=p))
        starts = starts if len(columns) else np.zeros(1, np.intp)
        n_forced = int((order[columns[starts[:-1]]] < 0).sum())
        k = min(k - len(forced_leaders) + n_forced, len(starts) - 1)
        return cls(k, n_forced, np.arange(len(starts) - 1), columns, starts)

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def grouped(self) -> bool:
        """Whether any group has several columns."""
        return len(self.columns) > len(self.ids)

    @cached_property
    def sizes(self) -> Indices:
        """Columns in each group."""
        return np.diff(self.starts)

    @cached_property
    def widest_support(self) -> int:
        """The most columns that a search's groups can have."""
        if not self.grouped:
            return self.most_held
        return int(np.sort(self.sizes)[::-1][: self.most_held].sum())

    @property
    def most_held(self) -> int:
        """The most groups that a search holds at once: k, and a pair with its parents."""
        return self.k if self.parents is None else min(self.k + 3, len(self))

    def with_parents(self, groups: Indices) -> Indices:
        """These ascending positions, and those of their parents."""
        if self.parents is None:
            return groups
        return np.union1d(groups, (own := self.parents[groups])[own >= 0])

    def locate(self, ids: Indices) -> Indices:
        """The positions in this set of the groups with these ids."""
        return np.searchsorted(self.ids, ids)

    def entries(self, groups: Indices) -> Indices:
        """Positions in `columns` of the groups at these positions."""
        if not self.grouped:
            return groups
        sizes = self.sizes[groups]
        before = np.cumsum(sizes) - sizes
        return np.repeat(self.starts[groups] - before, sizes) + np.arange(sizes.sum())

    def restrict(self, groups: Indices) -> "Sparsity":
        """The set over the groups at these ascending positions."""
        return self._of(groups, int(np.searchsorted(groups, self.n_forced)), self.ids[groups])

    def narrowed(self, forced: Indices, excluded: Indices) -> "Sparsity":
        """The set with the groups at some positions forced, and some left out; numbered anew."""
        groups = np.arange(len(self))
        forced = np.union1d(groups[: self.n_forced], forced).astype(np.intp)
        order = np.concatenate([forced, np.setdiff1d(groups, np.append(forced, excluded))])
        return self._of(order, len(forced), groups[: len(order)])

    def _of(self, groups: Indices, n_forced: int, ids: Indices) -> "Sparsity":
        starts = np.concatenate([[0], np.cumsum(self.sizes[groups])]).astype(np.intp)
        entries = self.entries(groups)
        return Sparsity(
            min(self.k, len(groups)),
            n_forced,
            ids,
            self.columns[entries],
            starts,
            None if self.box is None else self.box[:, entries],
            self.linear and self.linear.take(entries),
            None if self.min_size is None else self.min_size[entries],
            self.limits and self.limits.take(groups),
            None if self.parents is None else _places_among(groups, self.parents[groups]),
        )

    def subject_to(self, linear: Linear | None, limits: Limits | None) -> "Sparsity":
        """The set with constraints by column number. Linear ones always come with a box."""
        own = self
        if linear:
            unbounded = np.full((2, len(self.columns)), [[-np.inf], [np.inf]])
            own = replace(own.within(unbounded), linear=linear.take(self.columns))
        if limits:
            by_group = limits.take(self.columns[self.starts[:-1]])
            if (by_group.labels.repeat(self.sizes) != limits.labels[self.columns]).any():
                raise ValueError(
                    "columns that enter together must share their label in group_limits"
                )
            if (by_group.room(np.arange(self.n_forced)) < 0).any():
                raise ValueError("include forces more features than group_limits allows")
            most = np.count_nonzero(by_group.admitted(np.arange(len(self))))
            own = replace(own, k=min(self.k, int(most)), limits=by_group)
        return own

    @property
    def is_constrained(self) -> bool:
        """Whether k and the box are not all that a model must keep to."""
        return bool(self.linear or self.limits) or self.parents is not None

    def has_choice(self, k: int) -> bool:
        """Whether there is more than one support of at most k groups to consider."""
        partial = k < len(self) or self.min_size is not None or self.limits is not None
        return self.n_forced < k and partial

    def admitted(self, ranked: Indices) -> Indices:
        """Those of these positions that have their parents, and that the limits admit in turn."""
        if self.parents is not None:
            ranked = ranked[np.isin(self.parents[ranked], np.append(ranked, -1)).all(axis=1)]
        return ranked[self.limits.admitted(ranked)] if self.limits else ranked

    def with_outputs(self, q: int) -> "Sparsity":
        """The set in which each column has become q; see `OutputsDesign`."""
        columns = (q * self.columns[:, None] + np.arange(q)).ravel()
        box = None if self.box is None else self.box.repeat(q, axis=1)
        linear = self.linear and self.linear.take(np.arange(len(columns)) // q)
        return replace(self, columns=columns, starts=q * self.starts, box=box, linear=linear)

    @property
    def is_bounded(self) -> bool:
        """Whether every coefficient has finite bounds."""
        return self.box is not None and bool(np.isfinite(self.box).all())

    def within(self, box: Floats) -> "Sparsity":
        """The set with these further bounds, of shape (2, columns)."""
        return replace(self, box=box if self.box is None else np.clip(box, *self.box))

    def clipped(self, vector: Floats) -> Floats:
        """The nearest vector within the bounds."""
        return vector if self.box is None else np.clip(vector, *self.box)

    def totals(self, values: Floats) -> Floats:
        """The sum of `values` over each group."""
        return np.add.reduceat(values, self.starts[:-1]) if self.grouped else values

    def lengths(self, vector: Floats) -> Floats:
        """The Euclidean length of each group of `vector`."""
        return np.sqrt(self.totals(vector * vector)) if self.grouped else np.abs(vector)

    def largest(self, vector: Floats) -> Indices:
        """Positions of the groups that the l0 projection of `vector` keeps."""
        if self.box is not None:  # what counts is how much nearer a group lets the projection come
            inside = self.clipped(vector)
            vector = np.sqrt(inside * (2 * vector - inside))
        lengths = self.lengths(vector)
        lengths[: self.n_forced] = np.inf
        return top_k(lengths, self.k)

    def project(self, vector: Floats) -> Floats:
        """The l0 projection: `vector` with all but its `largest` groups zeroed."""
        if self.box is not None:
            kept, projection = self.entries(self.largest(vector)), np.zeros(len(vector))
            projection[kept] = self.clipped(vector)[kept]
            return projection
        fixed = self.starts[self.n_forced]
        free = vector[fixed:], self.starts[self.n_forced :] - fixed, self.k - self.n_forced
        return np.append(vector[:fixed], kernels.l0_proximal(*free)[0])


def _places_among(groups: Indices, wanted: Indices) -> Indices:
    """Where each of `wanted` is in `groups`, or -1."""
    if not len(groups):
        return wanted
    order = groups.argsort()
    places = order[groups.searchsorted(wanted, sorter=order) % len(groups)]
    return np.where(groups[places] == wanted, places, -1)


def checked_sparsity(
    k: int | None, size: int, groups: Any, forced: Any, name: str = "include"
) -> Sparsity:
    """The set over all `size` entries, from a user's k (None for no limit), groups and `forced`."""
    if k is not None:
        require_integer("k", k)
    forced = list(forced) if np.iterable(forced) else [forced]
    if not all(isinstance(entry, Integral) and 0 <= int(entry) < size for entry in forced):
        raise ValueError(f"{name} must hold positions from 0 to {size - 1}, not {forced!r:.100}")
    labels = None if groups is None else group_numbers("groups", groups, size)
    return Sparsity.build(size if k is None else k, np.ones(size, dtype=bool), labels, forced)
