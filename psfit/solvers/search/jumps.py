"""New starts for the swap loop, in which a pair has entered or left together with its parents.

A swap moves one group, so it cannot reach a pair whose parents do nothing on their own.
"""

import numpy as np

from psfit.kernels.records import compiled, larger, tail
from psfit.solvers.search.constants import JUMPS, PROMISE, REPLACEABLE
from psfit.solvers.search.descent import cheapest_member, descend
from psfit.solvers.search.gains import drop_cost, first_above, largest, score
from psfit.solvers.search.hierarchy import choose_with_parents, count_children
from psfit.solvers.search.state import BEST, CURRENT, State, copy_fit, is_better, tolerance
from psfit.solvers.search.tableau import leave, store, sweep_to


@compiled
def _return(s: State) -> None:
    """Bring the current fit and the tableau back to the best fit."""
    copy_fit(s, CURRENT, BEST)
    sweep_to(s, False)


@compiled
def farthest(s: State, skipped: int) -> tuple[int, float]:
    """Once an addition is scored: the best pair by `reach` after so many others, and its reach."""
    reach, count, place, top = tail(s.reach, s.first_pair), s.n_groups - s.first_pair, 0, 0.0
    for _ in range((skipped + 1) * (count > 0)):
        top = largest(reach, count)
        place = first_above(reach, count, top - tolerance(s, s.value) / 4)
        reach[place] = 0.0
    return s.first_pair + place, top


@compiled
def _gains(s: State, pair: int) -> bool:
    """Descend from the current fit with this pair, if not 0, and keep the outcome if it is best."""
    if pair:
        choose_with_parents(s, pair, s.k + 3)
    s.values[CURRENT], s.pinned = np.inf, pair
    descend(s, False)
    s.pinned, gained = 0, is_better(s, CURRENT, BEST)
    if gained:
        copy_fit(s, BEST, CURRENT)
    return gained


@compiled
def _jump_in(s: State) -> bool:
    """Try the pairs that reach farthest. The cheapest members make room for each."""
    for tried in range(JUMPS + s.tries):
        _return(s)
        place, bar = cheapest_member(s), tolerance(s, s.value)
        if place < s.n_members and s.n_members == s.k:
            bar = larger(bar, PROMISE * drop_cost(s, s.members[place]))
        score(s, s.n_members)
        pair, top = farthest(s, tried)
        if not top > bar or s.stop or s.spent > s.limit:
            return False
        if _gains(s, pair):
            return True
    return False


@compiled
def _drop(s: State, group: int) -> None:
    for place in range(s.n_forced, s.n_members):
        if s.members[place] == group:
            leave(s, place)
            return


@compiled
def _stand_in(s: State, group: int, tried: int) -> int:
    """Make the current fit the best one without a pair and the parents that only it needs.

    Gives the next pair to try in its place; 0 to leave that to the swaps, or -1 if it is no use.
    """
    _return(s)
    value, size = s.value, s.n_members
    count_children(s)
    _drop(s, group)
    for side in range(2):
        if s.children[s.parents[2 * group + side]] == 1:
            _drop(s, s.parents[2 * group + side])
    if size == s.n_members + 1:  # a swap could do that
        return -1
    store(s, CURRENT)
    score(s, s.n_members)
    s.reach[group], bar = 0.0, REPLACEABLE * (s.value - value)
    pair, top = farthest(s, tried)
    if top > larger(bar, s.tops[s.n_members]):
        return pair
    return 0 if s.tops[s.n_members] * (size - s.n_members) > bar else -1


@compiled
def _jump_out(s: State) -> bool:
    """Try others in the place of each pair and its parents."""
    for group in range(s.first_pair, s.n_groups):
        for tried in range((JUMPS + s.tries) * (s.chosen[BEST, group] > 0)):
            pair = -1 if s.stop or s.spent > s.limit else _stand_in(s, group, tried)
            if pair >= 0 and _gains(s, pair):
                return True
            if pair <= 0:
                break
    return False


@compiled
def jump(s: State) -> None:
    """Improve the best fit while any jump does. It is then the current fit too."""
    while _jump_in(s) or _jump_out(s):
        pass
    _return(s)
