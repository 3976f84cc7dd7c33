"""The search's side of strong hierarchy: a pair is a member only beside both its parents."""

import numpy as np

from psfit.kernels.records import Vector, compiled, smaller
from psfit.kernels.request import fill
from psfit.problems.sparsity import Sparsity
from psfit.solvers.search.state import CURRENT, State


def give_parents(state: State, sparsity: Sparsity) -> None:
    """Tell a search which groups are pairs, and of what."""
    if sparsity.parents is None:
        return
    parents = np.vstack([np.zeros((state.lead, 2), np.intp), state.lead + sparsity.parents])
    state.set(
        hierarchy=1,
        first_pair=state.lead + np.count_nonzero(sparsity.parents[:, 0] < 0),
        parents=parents.ravel(),
        children=np.zeros(state.n_groups, np.intp),
        reach=np.zeros(state.n_groups),
    )


@compiled
def is_pair(s: State, group: int) -> bool:
    return s.hierarchy > 0 and group >= s.first_pair


@compiled
def count_children(s: State) -> None:
    """Fill `children` with each member's pairs among the members, and with -1 for an outsider."""
    for group in range(s.first_pair):
        s.children[group] = -1
    for place in range(s.n_members):
        s.children[s.members[place]] = 0
    for place in range(s.n_members):
        for side in range(2 * is_pair(s, s.members[place])):
            s.children[s.parents[2 * s.members[place] + side]] += 1


@compiled
def keep_hierarchy(s: State, leaving: int, gains: Vector) -> None:
    """Strike off the moves that would leave a pair without a parent; `leaving` may be -1.

    For an addition, `reach` gets what each such pair would gain together with its parents.
    """
    count_children(s)
    if leaving >= 0 and s.children[leaving] > 0:
        fill(gains, 0.0, s.m)
        return
    for group in range(s.first_pair, s.n_groups):
        total, lacking, needed = gains[s.starts[group]], 0, s.n_forced + 1
        for side in range(2):
            parent = s.parents[2 * group + side]
            needed += parent >= s.n_forced
            if s.children[parent] < 0 or parent == leaving:
                total, lacking = total + gains[s.starts[parent]], lacking + 1
        if lacking:
            gains[s.starts[group]] = 0.0
        if leaving < 0:
            s.reach[group] = total if lacking and needed <= s.k else 0.0


@compiled
def cost_per_slot(s: State, group: int, cost: float) -> float:
    """What a member with this drop cost charges for room, after `count_children`.

    A pair's leaving frees the parents that have no other, whose own drop costs are in `reach`.
    """
    excess = s.n_members - s.k
    if s.children[group] > 0 or (excess > 0 and group == s.pinned and is_pair(s, group)):
        return np.inf
    least, both = cost, cost
    for side in range(2 * (excess > 1 and is_pair(s, group))):
        parent = s.parents[2 * group + side]
        own = s.reach[parent] if s.children[parent] == 1 and parent >= s.n_forced else np.inf
        least, both = smaller(least, (cost + own) / 2), both + own
    return smaller(least, both / 3) if excess > 2 and is_pair(s, group) else least


@compiled
def choose_with_parents(s: State, group: int, most: int) -> None:
    """Put a group into the current fit, unless that would then have over `most` groups."""
    chosen, size = s.chosen[CURRENT], 1.0
    for other in range(s.n_groups):
        size += chosen[other]
    for side in range(2 * is_pair(s, group)):
        size += 1.0 - chosen[s.parents[2 * group + side]]
    if size <= most:
        chosen[group] = 1.0
        for side in range(2 * is_pair(s, group)):
            chosen[s.parents[2 * group + side]] = 1.0


@compiled
def bar_children(s: State, size: int) -> None:
    """Among the `size` groups listed in `barred`, bar the pairs of those that are barred."""
    first = s.n_barred
    for i in range(first, size):
        group, orphan = s.barred[i], False
        for side in range(2 * is_pair(s, group)):
            for j in range(first):
                orphan = orphan or s.barred[j] == s.parents[2 * group + side]
        if orphan:
            s.barred[i], s.barred[s.n_barred] = s.barred[s.n_barred], group
            s.n_barred += 1
