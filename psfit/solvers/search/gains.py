"""What the quadratic model gains by each addition or swap, from the tableau alone.

Let r be minus the gradient and d the pivots once a member has left. A column then gains
``r^2 / 2d`` for each output, and a group ``r' inv(D) r / 2`` for its block D.
"""

import numpy as np

from psfit.kernels.cholesky import factorise, forward
from psfit.kernels.records import (
    Matrix,
    Vector,
    compiled,
    flat,
    larger,
    running_max,
    smaller,
    tail,
    vectorised,
)
from psfit.kernels.request import add, assign, dot, fill, scale
from psfit.solvers.search.constants import COORDINATE_ROUNDS
from psfit.solvers.search.hierarchy import keep_hierarchy
from psfit.solvers.search.state import State, spend
from psfit.solvers.search.tableau import rescale


@compiled
def drop_cost(s: State, group: int) -> float:
    """Exact for a lone column. For a group it only says which are cheap; see `take_out`."""
    cost = s.bound_costs[group]
    for j in range(s.starts[group], s.starts[group + 1]):
        if s.row_of[j] >= 0:
            for a in range(s.q):
                cost -= s.tableau[a, j] * s.tableau[a, j] / (2 * s.tableau[s.row_of[j], j])
    return cost * s.corrections[group]


@compiled
def take_out(s: State, group: int) -> tuple[float, int]:
    """Fill `without` as if a member, if not -1, had left. Gives the cost, and the rows' number."""
    m, q, without, pivots = s.m, s.q, s.without, s.without[s.q]
    assign(flat(without), 1.0, flat(s.tableau), q * m)
    assign(pivots, 1.0, s.pivots, m)
    cost, count = 0.0, 0
    for j in range(s.starts[larger(group, 0)], s.starts[group + 1]):
        if s.row_of[j] < 0:
            continue
        u = without[q + 1 + count]
        assign(u, 1.0, s.tableau[s.row_of[j]], m)
        for earlier in range(q + 1, q + 1 + count):
            add(u, without[earlier, j], without[earlier], m)
        scale = 1 / np.sqrt(larger(-u[j], 1e-300))
        rescale(u, scale, pivots, scale * scale, m)
        for a in range(q):
            coefficient = without[a, j] * scale
            add(without[a], coefficient, u, m)
            cost += coefficient * coefficient / 2
        count += 1
    spend(s, 0.2 * m * (count + 1) * (count + q + 2))
    return cost, count


@vectorised
def _column_gains(s: State, r: Matrix, d: Vector, row: int, out: Vector) -> float:
    """Each column's gain once that of the tableau's `row`, if not -1, has left; and the best."""
    m, floor, lower, upper, top = s.m, s.floor, s.lower, s.upper, 0.0
    link, inverse, min_size = s.tableau[larger(row, 0)], 0.0, s.min_size
    if row >= 0:
        inverse = -1 / link[s.column_at[row]]
    fill(out, 0.0, m)
    for a in range(s.q):
        slopes = r[a]
        shift = slopes[s.column_at[row]] * inverse if row >= 0 else 0.0
        if s.bounded:
            for j in range(m):
                slope, pivot = slopes[j] + link[j] * shift, d[j] + link[j] * link[j] * inverse
                step = larger(abs(slope / pivot), min_size[j])
                step = smaller(larger(step if slope > 0 else -step, lower[j]), upper[j])
                out[j] += step * (slope - step * pivot / 2) if pivot > floor[j] else 0.0
                top = running_max(top, out[j])
        else:
            for j in range(m):
                slope, pivot = slopes[j] + link[j] * shift, d[j] + link[j] * link[j] * inverse
                out[j] += slope * slope / (2 * pivot) if pivot > floor[j] else 0.0
                top = running_max(top, out[j])
    spend(s, s.q * (0.6 * m + 30))
    return top


@compiled
def _gain_within_bounds(s: State, first: int, size: int) -> float:
    """By a few rounds of coordinate descent on the block in `square`, which is enough to rank."""
    square, steps, gain = s.square, tail(s.square, size * size), 0.0
    for i in range(size):
        for j in range(i):
            square[j * size + i] = square[i * size + j]
    for a in range(s.q):
        fill(steps, 0.0, size)
        for turn in range(COORDINATE_ROUNDS * size):
            i = turn % size
            j, pivot = first + i, square[i * size + i]
            if pivot > s.floor[j]:
                slope = s.without[a, j] - dot(tail(square, i * size), steps, size)
                move = smaller(larger(steps[i] + slope / pivot, s.lower[j]), s.upper[j]) - steps[i]
                steps[i] += move
                gain += move * (slope - move * pivot / 2)
    spend(s, s.q * COORDINATE_ROUNDS * size * (0.1 * size + 10))
    return gain


@compiled
def _group_gain(s: State, first: int, size: int, count: int) -> float:
    """After `take_out` of `count` rows."""
    square, solved, gain = s.square, tail(s.square, size * size), 0.0
    for i in range(size):
        row = tail(square, i * size)
        assign(row, 1.0, s.blocks[first + i], i)
        for u in range(s.q + 1, s.q + 1 + count):
            add(row, s.without[u, first + i], tail(s.without[u], first), i)
        row[i] = s.without[s.q, first + i]
    spend(s, size * (count + s.q + size / 3 + 2) * (0.1 * size + 5))
    if s.bounded:
        return _gain_within_bounds(s, first, size)
    factorise(square, size, tail(s.floor, first))
    for a in range(s.q):
        assign(solved, 1.0, tail(s.without[a], first), size)
        forward(square, size, size, solved)
        gain += dot(solved, solved, size) / 2
    return gain


@vectorised
def largest(values: Vector, n: int) -> float:
    top = -np.inf
    for j in range(n):
        top = running_max(top, values[j])
    return top


@compiled
def first_above(values: Vector, n: int, bar: float) -> int:
    """So that near ties go to the lowest column, whatever the rounding."""
    for j in range(n):
        if values[j] >= bar:
            return j
    return 0


@compiled
def _count_room(s: State) -> None:
    """How many more groups of each label the limits admit beside the members."""
    for label in range(s.n_labels):
        s.room[label] = s.most[label]
    for place in range(s.n_members):
        s.room[s.labels[s.members[place]]] -= 1


@compiled
def score(s: State, place: int) -> None:
    """Fill row `place` of `gains`, `tops` and `costs`, for that member's leaving.

    The place after the last member's stands for an addition. Unless the model is exact, score that
    first. A group's gain is at its first column.
    """
    out, group = s.gains[place], s.members[place] if place < s.n_members else -1
    correction = s.corrections[group] if group >= 0 else 1.0
    if s.grouped:
        cost, count = take_out(s, group)
        s.costs[place] = (cost + s.bound_costs[group]) * correction if group >= 0 else 0.0
        _column_gains(s, s.without, s.without[s.q], -1, out)
        for other in range(s.n_groups):
            first, size = s.starts[other], s.starts[other + 1] - s.starts[other]
            if size > 1 and s.floor[first] < np.inf:
                hopeful = not s.bounded or largest(tail(out, first), size) > 0
                fill(tail(out, first), 0.0, size)
                out[first] = _group_gain(s, first, size, count) if hopeful else 0.0
    else:
        s.costs[place] = drop_cost(s, group) if group >= 0 else 0.0
        s.tops[place] = _column_gains(
            s, s.tableau, s.pivots, s.row_of[group] if group >= 0 else -1, out
        )
    if correction != 1:  # it applies as well to the part of the cost that a newcomer makes good
        add(out, (1 - correction) / correction, s.gains[s.n_members], s.m)
        scale(out, correction, s.m)
    if s.n_labels:
        _count_room(s)
        if group >= 0:
            s.room[s.labels[group]] += 1
        for other in range(s.n_groups):
            out[s.starts[other]] *= s.room[s.labels[other]] > 0
    if s.hierarchy:
        keep_hierarchy(s, group, out)
        spend(s, 3.0 * s.n_groups)
    if s.grouped or correction != 1 or s.n_labels or s.hierarchy:
        s.tops[place] = largest(out, s.m)
