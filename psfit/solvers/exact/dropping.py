"""One tree for the best subsets of every size: the dropping-column algorithm.

A node is a set of columns, some of them fixed. Its free ones are ordered by their cost of leaving,
and child j drops the j-th and fixes those before it (Gatu and Kontoghiorghes, 2006; Hofmann, Gatu
and Kontoghiorghes, 2007). No part of a set fits better than all of it, so a child is skipped unless
its own objective is below the cutoff of some size beneath it.

With H the inverse of the Gram matrix, dropping j costs ``b_j^2 / 2H_jj`` and takes
``H_j H_j' / H_jj`` off H. Only those rows are kept, so a node costs one row and no matrix.
"""

import numpy as np

from psfit.kernels.records import Integers, Matrix, Record, Vector, compiled, vectorised
from psfit.kernels.request import assign, fill


class Dropping(Record):
    """A depth-first walk over the subsets of m independent columns."""

    m: int
    inverse: Matrix
    #: By size: the highest cutoff from this size on, and the best objective so far, with a 1 for
    #: each of its columns.
    envelope: Vector
    best: Vector
    members: Matrix
    #: The walk pauses at this many nodes. It has ended once the depth is negative.
    n_nodes: int
    pause: int
    depth: int

    # By depth: the objective, the fixed columns' number, the next child, and the column dropped.
    values: Vector
    n_fixed: Integers
    child: Integers
    dropped: Integers
    #: The free columns in order, flattened from (depths, m), and their costs.
    order: Integers
    costs: Matrix
    coef: Matrix
    diagonal: Matrix
    rows: Matrix


def walk_of(m: int) -> Dropping:
    """Room for up to m columns."""
    vectors = {name: np.zeros(m + 2) for name in ("envelope", "best", "values")}
    integers = {name: np.zeros(m + 1, np.intp) for name in ("n_fixed", "child", "dropped")}
    names = "inverse", "members", "costs", "coef", "diagonal", "rows"
    matrices = {name: np.zeros((m + 1, m)) for name in names}
    return Dropping(m=m, order=np.zeros((m + 1) * m, np.intp), **vectors, **integers, **matrices)


@vectorised
def _drop(s: Dropping, depth: int, j: int) -> None:
    """The next depth's coefficients and diagonal, without column j."""
    m, row, whole = s.m, s.rows[depth], depth - depth % 4
    assign(row, 1.0, s.inverse[j], m)
    for level in range(0, whole, 4):
        r0, r1, r2, r3 = s.rows[level], s.rows[level + 1], s.rows[level + 2], s.rows[level + 3]
        f0, f1, f2, f3 = r0[j], r1[j], r2[j], r3[j]
        for i in range(m):
            row[i] -= f0 * r0[i] + f1 * r1[i] + f2 * r2[i] + f3 * r3[i]
    for level in range(whole, depth):
        r0 = s.rows[level]
        f0 = r0[j]
        for i in range(m):
            row[i] -= f0 * r0[i]
    scale = 1 / np.sqrt(row[j])
    coef, diagonal, new_coef = s.coef[depth], s.diagonal[depth], s.coef[depth + 1]
    new_diagonal, shift = s.diagonal[depth + 1], coef[j] * scale
    for i in range(m):
        entry = row[i] * scale
        row[i] = entry
        new_coef[i], new_diagonal[i] = coef[i] - shift * entry, diagonal[i] - entry * entry
    s.dropped[depth] = j


@compiled
def _keep(s: Dropping, size: int, value: float, last: int) -> None:
    """Note the node without the column `last` as its size's best."""
    s.best[size] = value
    fill(s.members[size], 1.0, s.m)
    s.members[size, last] = 0.0
    for depth in range(s.depth):
        s.members[size, s.dropped[depth]] = 0.0


@vectorised
def _enter(s: Dropping, source: int) -> None:
    """Order the node's free columns, which stand from `source` on, and try its best child."""
    depth, order = s.depth, s.order
    size, first, costs = s.m - depth, depth * s.m, s.costs[depth]
    n, coef, diagonal = size - s.n_fixed[depth], s.coef[depth], s.diagonal[depth]
    for place in range(n):
        j, i = order[source + place], place
        cost = coef[j] * coef[j] / (2 * diagonal[j])
        while i and costs[i - 1] < cost:
            costs[i], order[first + i] = costs[i - 1], order[first + i - 1]
            i -= 1
        costs[i], order[first + i] = cost, j
    if n and s.values[depth] + costs[n - 1] < s.best[size - 1] * (1 - 1e-10):
        _keep(s, size - 1, s.values[depth] + costs[n - 1], order[first + n - 1])
    s.child[depth] = n - 2  # the last child has nothing beneath it
    s.n_nodes += 1


@vectorised
def walk(s: Dropping) -> int:
    """Go on to the next pause. The root is set up once its `child` is m."""
    if s.child[0] == s.m:
        _enter(s, 0)
    while s.depth >= 0 and s.n_nodes < s.pause:
        depth = s.depth
        place, fixed, costs, value = (
            s.child[depth],
            s.n_fixed[depth],
            s.costs[depth],
            s.values[depth],
        )
        while place >= 0 and value + costs[place] >= s.envelope[fixed + place]:
            place -= 1
        s.child[depth] = place - 1
        if place < 0:
            s.depth -= 1
            continue
        _drop(s, depth, s.order[depth * s.m + place])
        s.values[depth + 1], s.n_fixed[depth + 1] = value + costs[place], fixed + place
        s.depth += 1
        _enter(s, depth * s.m + place + 1)
    return 0
