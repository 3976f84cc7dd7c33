"""The swap loop."""

import numpy as np

from psfit.kernels.records import compiled, larger, smaller, tail
from psfit.solvers.search.constants import (
    QUICK_TRIES,
    REMEMBERED,
    ROUGHLY,
    SKIP_CHANCE,
    SPARE_ROWS,
    TRUSTED,
)
from psfit.solvers.search.gains import drop_cost, first_above, largest, score, take_out
from psfit.solvers.search.hierarchy import cost_per_slot, count_children
from psfit.solvers.search.refit import refit
from psfit.solvers.search.state import (
    BEST,
    CURRENT,
    RETURN,
    TRIAL,
    State,
    copy_fit,
    key_of,
    spend,
    tolerance,
    uniform,
)
from psfit.solvers.search.tableau import enter, fetch, leave, store, sweep_to, want


@compiled
def _recall(s: State, key: int) -> float:
    """What this restart has noted under a key, or -inf. A local optimum's key is inverted."""
    return s.seen_values[key % REMEMBERED] if s.seen[key % REMEMBERED] == key else -np.inf


@compiled
def note(s: State, key: int, value: float) -> None:
    s.seen[key % REMEMBERED], s.seen_values[key % REMEMBERED] = key, value


@compiled
def cheapest_member(s: State) -> int:
    """The place of the member that costs least to drop; `n_members` if all are forced."""
    best, least, slack = s.n_members, np.inf, tolerance(s, s.value) / 4
    if s.hierarchy:
        count_children(s)
        for place in range(s.n_forced, s.n_members):
            s.reach[s.members[place]] = drop_cost(s, s.members[place])
    for place in range(s.n_forced, s.n_members):
        cost = drop_cost(s, s.members[place])
        if s.hierarchy:
            cost = cost_per_slot(s, s.members[place], cost)
        if cost < least - slack:
            best, least = place, cost
    return best


@compiled
def _take_best(s: State, place: int) -> tuple[int, float]:
    """Strike the best column off a row of `gains`. Gives it, and its gain less the drop cost."""
    row, top, cost = s.gains[place], s.tops[place], s.costs[place]
    slack = tolerance(s, s.value) / 4
    j = first_above(row, s.m, larger(top - slack, top / 2))
    row[j] = 0.0
    s.tops[place] = largest(row, s.m)
    # Of two equal columns the lower one wins, wherever the search came from.
    if abs(top - cost) <= slack < cost and s.group_of[j] < s.members[place]:
        return j, np.inf
    return j, top - cost


@compiled
def _step(s: State) -> bool:
    """Make a move that lowers the quadratic model, if there is one."""
    bar, cheapest, place = tolerance(s, s.value), cheapest_member(s), s.n_members
    if cheapest < place:
        useless = s.exact and drop_cost(s, s.members[cheapest]) <= bar / 2
        if useless or place > s.k:
            leave(s, cheapest)
            return True
    if s.value - s.least <= bar and s.exact:
        return False
    j, gain, free = 0, 0.0, s.n_members - s.n_forced
    if place < s.k or not s.exact:
        score(s, place)
    if place < s.k:
        for i in range(s.n_barred):
            s.gains[place, s.starts[s.barred[i]]] = 0.0
        s.tops[place] = largest(s.gains[place], s.m)
        j, gain = _take_best(s, place)
        while s.n_barred and s.tops[place] > bar and uniform(s) < SKIP_CHANCE:
            j, gain = _take_best(s, place)
    if gain <= bar:
        s.n_barred = 0
        for turn in range(0 if s.stop or _recall(s, ~s.key) > -np.inf else free):
            place = s.n_forced + (cheapest - s.n_forced + turn) % free
            score(s, place)
            if s.tops[place] - s.costs[place] >= -bar and not s.stop:
                j, gain = _take_best(s, place)
                if gain > bar:
                    break
    if not gain > bar:
        return False
    if s.cached[j] < 0:
        want(s, s.group_of[j])
        for _ in range(smaller(s.k - s.n_members, s.stride) + SPARE_ROWS * (not s.grouped)):
            if s.tops[place] > bar:
                want(s, s.group_of[_take_best(s, place)[0]])
        fetch(s)
    if place < s.n_members:
        leave(s, place)
    enter(s, s.group_of[j])
    spend(s, s.per_move)
    return True


@compiled
def _confirm(s: State, predicted: float, moves: int) -> bool:
    """Refit the trial, and make it current if it is better. The stride follows the outcome."""
    key, value = key_of(s, TRIAL), s.values[CURRENT]
    slack = tolerance(s, value)
    cutoff = value + slack / 4 if predicted == np.inf else value - slack
    s.values[TRIAL] = value if key == key_of(s, CURRENT) else _recall(s, key)
    if s.values[TRIAL] < cutoff:
        refit(s, TRIAL, s.tie / 10, cutoff)
        note(s, key, s.values[TRIAL])
    trusted = value - s.values[TRIAL] > TRUSTED * predicted > 0
    s.stride = larger(s.stride, 2 * moves) if trusted else larger(moves // 4, 1)
    if s.values[TRIAL] < cutoff:
        copy_fit(s, CURRENT, TRIAL)
        if abs(value - s.values[TRIAL] - predicted) > s.stale / 3 * abs(value) and not s.quadratic:
            s.has_hessian = 0  # the surprise shows that it has changed
    return s.values[TRIAL] < cutoff


@compiled
def _predict(s: State, group: int, j: int) -> None:
    """Make the trial the model's minimum without `group` and with column j's; either may be -1."""
    store(s, TRIAL)
    count, alone = take_out(s, group)[1], j >= 0 and s.starts[s.group_of[j] + 1] == j + 1
    for a in range(s.q):
        theta = tail(s.theta[TRIAL], a * s.m)
        if alone:
            theta[j] = s.without[a, j] / s.without[s.q, j]
        for row in range(s.q, s.q + s.size):
            i = s.column_at[row]
            theta[i] = s.without[a, i]
            if alone:
                link = s.tableau[row, j]
                for u in range(s.q + 1, s.q + 1 + count):
                    link += s.without[u, i] * s.without[u, j]
                theta[i] -= link * theta[j]
    if j >= 0:
        s.chosen[TRIAL, s.group_of[j]] = 1.0
    if group >= 0:
        s.chosen[TRIAL, group] = 0.0


@compiled
def _correct(s: State, place: int, cost: float) -> None:
    """Take this as a member's drop cost. The model's is too low where a column nearly separates."""
    group = s.members[place]
    if s.costs[place] > 0 and cost > 0:
        s.corrections[group] = smaller(
            larger(s.corrections[group] * cost / s.costs[place], 0.1), 100.0
        )
        score(s, place)


@compiled
def _is_plausible(s: State, place: int) -> bool:
    """Whether a member's best swap may help in spite of the model.

    In an exponential tail an addition gains a multiple of what the model says, and a drop that is
    large beside the objective leaves the region where the model holds.
    """
    cost = s.costs[place]
    error = 2 * s.tops[s.n_members] + 2 * cost * cost / abs(s.value)
    trusted = s.self_concordant and not s.softmax
    return s.tops[place] > larger(cost - error if trusted else 0.0, tolerance(s, s.value) / 4)


@compiled
def _try_single_moves(s: State) -> bool:
    """Refit the best-ranked additions or swaps, until one helps or `tries` have not."""
    first, last, end = s.n_forced, s.n_members, s.spent + s.persistence
    if s.n_members < s.k:
        first, last = last, last + 1
    elif s.stop:
        return False
    for place in range(s.n_members, first - 1, -1):
        score(s, place)
    for place in range(first, s.n_members * (s.tries > QUICK_TRIES and not s.quadratic)):
        group = s.members[place]
        if _is_plausible(s, place) and not s.measured[group] and s.spent < end and not s.stop:
            _predict(s, group, -1)
            refit(s, TRIAL, ROUGHLY, np.inf)
            _correct(s, place, s.values[TRIAL] - s.value)
            s.measured[group] = 1.0
    tries, end = 0, s.spent + s.persistence
    for _ in range(s.tries + last - first):
        place, best, slack = -1, -np.inf, tolerance(s, s.value) / 4
        for other in range(first, last):
            if _is_plausible(s, other) and s.tops[other] - s.costs[other] > best + slack:
                place, best = other, s.tops[other] - s.costs[other]
        if place < 0 or s.stop == RETURN or tries == s.tries or s.spent > end:
            break
        group = s.members[place] if place < s.n_members else -1
        j, predicted = _take_best(s, place)
        _predict(s, group, j)
        if _confirm(s, predicted, 1):
            return True
        error = best + s.values[TRIAL] - s.value
        if group >= 0 and 2 * error > s.costs[place]:
            _correct(s, place, s.costs[place] + error)
            continue
        tries += 1
        for other in range(first, last):  # the newcomer's other swaps are likely as far off
            if s.gains[other, j] > 0:
                s.gains[other, j] -= error
                s.tops[other] = largest(s.gains[other], s.m)
    return False


@compiled
def descend(s: State, afresh: bool) -> None:
    """From the current fit to a local optimum of at most k groups.

    If the model is exact, no swap then helps. Else a refit confirms each `stride` of the model's
    moves, and the descent ends once its best-ranked swaps have failed.
    """
    if not s.exact and s.values[CURRENT] == np.inf:
        refit(s, CURRENT, s.tie / 10, np.inf)
    while s.exact or s.n_barred or _recall(s, ~key_of(s, CURRENT)) == -np.inf:
        began = s.spent
        if s.constrained and s.refitted != key_of(s, CURRENT):  # the model needs its multipliers
            refit(s, CURRENT, s.tie / 10, np.inf)
        sweep_to(s, afresh or s.constrained > 0)
        afresh = afresh and s.exact > 0
        moves, start, excess, on_model = 0, s.value, s.n_members - s.k, False
        for i in range(s.n_barred):
            for place in range(s.n_members):
                if s.members[place] == s.barred[i]:
                    leave(s, place)
                    on_model = True
                    break
        stride = (
            100 * (s.k + s.n_members)
            if s.exact or on_model
            else larger(s.stride, larger(s.n_barred, excess))
        )
        while moves < stride and (stride > 1 or s.n_barred or excess > 0):
            late = (s.stop == RETURN and moves > 0) or s.spent > s.limit
            if (late and s.n_members <= s.k) or not _step(s):
                break
            moves += 1
        s.n_barred = 0
        if s.exact:
            store(s, CURRENT)
            # Rounding grows with every sweep, and must not pass for a gain.
            gained = s.value < s.values[BEST] - tolerance(s, s.value)
            if afresh or not gained or s.n_sweeps <= 2 * s.size + 8:
                break
            afresh = True
        elif excess > 0:
            store(s, CURRENT)
            refit(s, CURRENT, s.tie / 10, np.inf)
        elif moves:
            store(s, TRIAL)
            improved = _confirm(s, start - s.value, moves)
            if (
                s.stop == RETURN
                or s.spent > s.limit
                or (s.stop and improved)
                or (on_model and not improved)
            ):
                return
        elif (
            start - s.least <= tolerance(s, start) or s.spent > s.limit or not _try_single_moves(s)
        ):
            break
        # Where steps are dear, a long tail of slight gains is left out.
        if (
            s.spent > began + s.persistence
            and 0 < start - s.values[CURRENT] < s.slight * abs(start)
            and not s.exact
        ):
            break
    if s.spent <= s.limit:
        note(s, ~key_of(s, CURRENT), 0.0)
