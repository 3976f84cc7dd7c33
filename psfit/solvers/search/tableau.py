"""The quadratic model of the objective, swept on a support S.

With G the model's Hessian and ``H = inv(G[S, S])``, the tableau has

- q rows with each output's best coefficients on S, and minus its gradient elsewhere;
- for each column of S a row with ``-H`` on S, and ``H G[S, :]`` elsewhere.

`pivots` is what S leaves of G's diagonal, and `blocks` of each group's block. One sweep adds a
column and the same sweep drops it again (Goodnight, 1979), at a cost of ``(|S| + q) m``.
"""

import numpy as np

from psfit.kernels.arrays import DEPENDENT
from psfit.kernels.records import Vector, compiled, flat, larger, tail, vectorised
from psfit.kernels.request import EXPANSION, ROWS, Coefficients, add, assign, fill
from psfit.solvers.search.state import CURRENT, State, ask, key_of, spend


@compiled
def gather(s: State, fit: int, model: Coefficients) -> None:
    """Put a fit into the form that a request takes."""
    chosen, places, size = s.chosen[fit], model.places, 0
    for j in range(s.m):
        if chosen[s.group_of[j]]:
            places[size] = j
            size += 1
    for a in range(s.q):
        for i in range(size):
            model.theta[a * size + i] = s.theta[fit, a * s.m + places[i]]
    model.size = size


@compiled
def _forget_rows(s: State) -> None:
    cached = s.cached
    for j in range(s.m):
        cached[j] = -1
    s.request.n_rows = 0


@compiled
def want(s: State, group: int) -> None:
    """List a group's Hessian rows for the next `fetch`."""
    request = s.request
    for j in range(s.starts[group], s.starts[group + 1]):
        if s.cached[j] < 0 and request.n_wanted < s.capacity:
            request.wanted[request.n_wanted] = j
            request.n_wanted += 1


@compiled
def fetch(s: State) -> None:
    request, count = s.request, s.request.n_wanted
    if count:
        if request.n_rows + count > s.capacity:
            _forget_rows(s)
        # A quadratic's rows outlast a restart, whose work must not depend on those before it.
        work = s.per_evaluation + s.m * (s.per_column + count * s.per_entry)
        ask(s, ROWS, 0.0 if s.quadratic else work)
        for i in range(count):
            s.cached[request.wanted[i]] = request.n_rows + i
        request.n_rows, request.n_wanted = request.n_rows + count, 0


@compiled
def hessian_row(s: State, j: int) -> Vector:
    if s.cached[j] < 0:
        s.request.wanted[0], s.request.n_wanted = j, 1
        fetch(s)
    return s.request.rows[s.cached[j]]


@compiled
def _diagonal(s: State, j: int) -> float:
    """Within bounds a redundant column can help, so there none is quite dependent."""
    entry = s.request.blocks[j, j - s.starts[s.group_of[j]]] + s.ridge[j]
    return larger(entry * (1 + 100 * DEPENDENT * s.bounded), 1e-100)


@vectorised
def rescale(row: Vector, factor: float, pivots: Vector, weight: float, m: int) -> None:
    """``pivots += weight row^2``, and then ``row *= factor``."""
    for i in range(m):
        entry = row[i]
        pivots[i] += weight * entry * entry
        row[i] = factor * entry


@compiled
def _sweep(s: State, j: int, row: int, sign: float) -> None:
    """On column j, whose row is `row`; `sign` is 1 to add it and -1 to drop it."""
    m, v, pivots = s.m, s.tableau[row], s.pivots
    inverse = 1 / v[j]
    for i in range(s.q + s.size):
        if i != row:
            other = s.tableau[i]
            factor = other[j] * inverse
            if i < s.q:
                s.value -= other[j] * factor / 2
            add(other, -factor, v, m)
            other[j] = sign * factor
    if s.grouped:
        for i in range(m):
            first = s.starts[s.group_of[i]]
            add(s.blocks[i], -v[i] * inverse, tail(v, first), i - first)
        if sign < 0:
            first = s.starts[s.group_of[j]]
            assign(s.blocks[j], -inverse, tail(v, first), j - first)
            for i in range(j + 1, s.starts[s.group_of[j] + 1]):
                s.blocks[i, j - first] = -inverse * v[i]
    rescale(v, inverse, pivots, -inverse, m)
    pivots[j] = v[j] = -inverse
    s.n_sweeps += 1
    spend(s, (s.q + s.size + 2 + s.grouped * (s.request.widest + 20)) * (0.25 * m + 10))


@compiled
def _add_column(s: State, j: int) -> None:
    if not s.pivots[j] > DEPENDENT * _diagonal(s, j):
        return
    row, gram = s.q + s.size, hessian_row(s, j)
    v = s.tableau[row]
    assign(v, 1.0, gram, s.m)
    v[j] = _diagonal(s, j)
    for i in range(s.q, row):
        add(v, -gram[s.column_at[i]], s.tableau[i], s.m)
    for i in range(s.q, row):
        v[s.column_at[i]] = s.tableau[i, j]
    s.pivots[j] = v[j]
    if v[j] > DEPENDENT * _diagonal(s, j):
        s.row_of[j], s.column_at[row], s.size = row, j, s.size + 1
        _sweep(s, j, row, 1.0)


@compiled
def enter(s: State, group: int) -> None:
    """Add a group's independent columns. If it has none, it stays out unless it is forced."""
    before, first, last = s.size, s.starts[group], s.starts[group + 1]
    for j in range(first, last):
        _add_column(s, j)
    if s.size > before or group < s.n_forced:
        fill(tail(s.floor, first), np.inf, last - first)
        s.members[s.n_members], s.n_members = group, s.n_members + 1
        s.key ^= s.keys[group]


@compiled
def leave(s: State, place: int) -> None:
    """Drop the group ``members[place]``. The last member takes its place."""
    group, s.n_members = s.members[place], s.n_members - 1
    s.members[place], s.key = s.members[s.n_members], s.key ^ s.keys[group]
    for j in range(s.starts[group], s.starts[group + 1]):
        row, last = s.row_of[j], s.q + s.size - 1
        s.floor[j] = DEPENDENT * _diagonal(s, j)
        if row >= 0:
            _sweep(s, j, row, -1.0)
            assign(s.tableau[row], 1.0, s.tableau[last], s.m)
            s.column_at[row], s.row_of[s.column_at[last]] = s.column_at[last], row
            s.row_of[j], s.size = -1, s.size - 1
    for i in range(s.n_members * s.grouped):  # another member may have shared a column with it
        for j in range(s.starts[s.members[i]], s.starts[s.members[i] + 1]):
            if s.row_of[j] < 0:
                _add_column(s, j)


@compiled
def _clear(s: State) -> None:
    for j in range(s.m):
        s.pivots[j], s.row_of[j] = _diagonal(s, j), -1
        s.floor[j] = DEPENDENT * s.pivots[j]
    assign(flat(s.blocks), 1.0, flat(s.request.blocks), s.grouped * s.m * s.request.widest)
    assign(flat(s.tableau), -1.0, flat(s.gradient), s.q * s.m)
    s.size = s.n_members = s.key = s.n_sweeps = 0
    s.value = s.null_value
    spend(s, 3.0 * s.m)


@compiled
def sweep_to(s: State, afresh: bool) -> None:
    """Bring the model and the tableau to the current fit. Sweeping `afresh` clears rounding."""
    request, chosen, m = s.request, s.chosen[CURRENT], s.m
    key = 0 if s.quadratic else key_of(s, CURRENT)
    if key != s.centre:
        if not s.quadratic:
            gather(s, CURRENT, request.centre)
            _forget_rows(s)
        per_column = s.per_column + s.per_diagonal + (s.q + request.widest) * s.per_entry
        ask(s, EXPANSION, 0.0 if s.quadratic else s.per_evaluation + m * per_column)
        assign(flat(s.gradient), 1.0, request.gradient, s.q * m)
        s.centre = key
    if afresh or not s.exact or s.n_sweeps > 10 * s.size + 50:
        _clear(s)
    for place in range(s.n_members - 1, -1, -1):
        if not chosen[s.members[place]]:
            leave(s, place)
    for group in range(s.n_groups):
        if chosen[group]:
            want(s, group)
    fetch(s)
    for group in range(s.n_groups):
        if chosen[group] and s.floor[s.starts[group]] < np.inf:
            enter(s, group)
    if s.exact:
        return
    # The fit is the minimum on its support, where bounds balance any gradient that is left.
    s.value = s.values[CURRENT]
    if s.quadratic:
        gather(s, CURRENT, request.point)
    for a in range(s.q):
        row, theta, size = s.tableau[a], tail(s.theta[CURRENT], a * m), request.point.size
        assign(row, -1.0, s.gradient[a], m)
        for i in range(size * s.quadratic):
            j = request.point.places[i]
            add(row, -theta[j], hessian_row(s, j), m)
        for i in range(s.q, s.q + s.size):
            row[s.column_at[i]] = theta[s.column_at[i]]


@compiled
def store(s: State, fit: int) -> None:
    """Make the tableau's support and coefficients a fit."""
    fill(s.theta[fit], 0.0, s.q * s.m)
    fill(s.chosen[fit], 0.0, s.n_groups)
    for place in range(s.n_members):
        s.chosen[fit, s.members[place]] = 1.0
    for a in range(s.q):
        for i in range(s.q, s.q + s.size):
            s.theta[fit, a * s.m + s.column_at[i]] = s.tableau[a, s.column_at[i]]
    s.values[fit], s.converged[fit] = larger(s.value, s.least), 1.0
