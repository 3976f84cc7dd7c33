"""Iterated local search, a descent at every size, and the way into the compiled search."""

import numpy as np

from psfit.kernels.records import compiled, larger, smaller
from psfit.kernels.request import fill
from psfit.solvers.search.constants import MOST_DROPPED, REMEMBERED
from psfit.solvers.search.descent import cheapest_member, descend, note
from psfit.solvers.search.gains import drop_cost, score
from psfit.solvers.search.hierarchy import bar_children, choose_with_parents
from psfit.solvers.search.jumps import farthest, jump
from psfit.solvers.search.refit import refit
from psfit.solvers.search.state import (
    BEST,
    CURRENT,
    REFIT,
    RESTART,
    SIZES,
    State,
    copy_fit,
    is_better,
    key_of,
    tolerance,
    uniform,
)


@compiled
def _perturb(s: State, on_model: bool) -> bool:
    """Start from the best fit without some groups, which may not come straight back."""
    copy_fit(s, CURRENT, BEST)
    size = 0
    for group in range(s.n_forced, s.n_groups):
        if s.chosen[BEST, group]:
            s.barred[size] = group
            size += 1
    most = smaller(smaller(size, MOST_DROPPED), larger(3, (size + 1) // 2))
    s.n_barred = smaller(1 + int(uniform(s) * most), most)
    for i in range(s.n_barred):
        other = i + int(uniform(s) * (size - i))
        s.barred[i], s.barred[other] = s.barred[other], s.barred[i]
    if s.hierarchy:
        bar_children(s, size)
    for i in range(s.n_barred):
        s.chosen[CURRENT, s.barred[i]] = on_model
    s.values[CURRENT] = s.values[BEST] if on_model else np.inf
    return size > 0


@compiled
def _draw_support(s: State) -> None:
    """Make the current fit the forced groups and random others, within the limits."""
    fill(s.theta[CURRENT], 0.0, s.q * s.m)
    fill(s.chosen[CURRENT], 0.0, s.n_groups)
    for label in range(s.n_labels):
        s.room[label] = s.most[label]
    for i in range(s.k):
        group = i if i < s.n_forced else s.n_forced + int(uniform(s) * (s.n_groups - s.n_forced))
        if s.n_labels:
            s.room[s.labels[group]] -= 1
        if s.hierarchy:
            choose_with_parents(s, group, s.k)
        elif not s.n_labels or s.room[s.labels[group]] >= 0:
            s.chosen[CURRENT, group] = 1.0
    s.values[CURRENT] = np.inf


@compiled
def _restart(s: State, source: int, target: int, patience: int) -> None:
    """Descend at the size of `target`, and perturb until that stalls. The outcome is in BEST."""
    fill(s.seen_values, -np.inf, REMEMBERED)
    goal, stalled, s.k, s.target = s.values[target], 0, s.ks[target], target
    s.values[BEST], s.stride, s.n_barred, s.pinned = np.inf, 100 * s.k, 0, 0
    if source >= 0:
        copy_fit(s, CURRENT, source)
    else:
        _draw_support(s)
    if source != target and goal < np.inf:
        note(s, ~key_of(s, target), 0.0)
    on_model = False
    while True:
        if not s.self_concordant and patience:  # let the loss itself guide each move
            s.stride = 1
        descend(s, patience > 0 and s.values[BEST] == np.inf)
        value, stalled = s.values[CURRENT], stalled + 1
        if is_better(s, CURRENT, BEST):
            copy_fit(s, BEST, CURRENT)
            stalled = 0
            if s.hierarchy and (source == target or key_of(s, BEST) != key_of(s, target)):
                jump(s)
                value = s.values[CURRENT]
        best = smaller(goal, s.values[BEST])
        best_key = key_of(s, BEST if s.values[BEST] < goal else target)
        if s.spent <= s.limit and not on_model and key_of(s, CURRENT) != best_key:
            s.n_descents += 1
            s.spread += smaller((value - best) / (abs(best) + tolerance(s, 0.0) + 1e-300), 0.2)
        agrees = source < 0 and abs(s.values[BEST] - goal) <= tolerance(s, goal)
        perfect = best - s.least <= tolerance(s, best)
        # Perturbing the model alone is far cheaper, so that comes first.
        on_model = 2 * stalled < patience and not s.exact
        stuck = stalled >= (patience if s.exact else patience + patience // 2)
        if stuck or s.stop or s.spent > s.limit or agrees or perfect or not _perturb(s, on_model):
            return


@compiled
def _improve(s: State, source: int, target: int) -> None:
    """Descend at one size from the fit of any, and keep the outcome if it is better."""
    _restart(s, source, target, 0)
    gained = is_better(s, BEST, target)
    if gained or source == target:
        copy_fit(s, target, BEST)
        place = cheapest_member(s)
        s.drop_costs[target] = drop_cost(s, s.members[place]) if place < s.n_members else np.inf
        score(s, s.n_members)
        s.add_gains[target] = s.tops[s.n_members]
        if s.hierarchy:
            s.add_gains[target] = larger(s.add_gains[target], farthest(s, 0)[1])
    if gained:
        s.gained[target], s.upwards[target], s.downwards[target] = 1, 1, s.both_ways
    if source == target - 1:
        s.upwards[source] = 0


@compiled
def _descend_all(s: State) -> None:
    """From each size's origin, and then from each neighbour that has gained, until none does."""
    last = s.n_fits - 1
    for row in range(SIZES, last + 1):
        if s.origins[row] >= 0:
            _improve(s, s.origins[row], row)
        s.origins[row] = -1
    while not s.stop:
        source = target = 0
        for row in range(last - 1, SIZES - 1, -1):
            source, target = (row, row + 1) if s.upwards[row] else (source, target)
        for row in range(SIZES + 1, last + 1):
            source, target = (row, row - 1) if s.downwards[row] else (source, target)
        if not source:
            break
        if target < source:
            s.downwards[source] = 0
        _improve(s, source, target)


@compiled
def search(s: State) -> int:
    """Do the state's task."""
    if s.task == REFIT:
        refit(s, s.target, s.accuracy, s.cutoff)
        return 0
    fill(s.measured, 0.0, s.n_groups)
    if s.task == RESTART:
        _restart(s, s.source, s.target, s.patience)
    else:
        _descend_all(s)
    return 0
