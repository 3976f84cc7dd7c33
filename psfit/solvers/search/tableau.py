"""The quadratic model of the objective, swept on a support S.

With G the model's Hessian and ``H = inv(G[S, S])``, the tableau has

- q rows with each output's best coefficients on S, and minus its gradient elsewhere;
- for each column of S a row with ``-H`` on S, and ``H G[S, :]`` elsewhere.

`pivots` is what S leaves of G's diagonal, and `blocks` of each group's block. One sweep adds a
column and the same sweep drops it again (Goodnight, 1979), at a cost of ``(|S| + q) m``. A column
can enter only if its pivot is above its `floor`, which is infinite for the members' columns.
"""

import numpy as np

from psfit.kernels.arrays import DEPENDENT
from psfit.kernels.records import Vector, compiled, flat, larger, smaller, tail, vectorised
from psfit.kernels.request import EXPANSION, ROWS, WHOLE_GRADIENT, Coefficients, add, assign, fill
from psfit.solvers.search.constants import LONG_REQUEST, PANEL
from psfit.solvers.search.state import CURRENT, State, ask, key_of, spend, width_at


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
    request, wanted, left = s.request, s.request.wanted, s.request.n_wanted
    if request.n_rows + left > s.capacity:
        _forget_rows(s)
    while left:
        count = request.n_wanted = smaller(
            left, 3 * PANEL + int(LONG_REQUEST / (s.m * s.per_entry))
        )
        work = s.per_evaluation + s.m * (s.per_column + count * s.per_entry)
        # A quadratic's rows outlast a restart, whose work must not depend on those before it.
        s.next_pause -= work * s.quadratic
        ask(s, ROWS, 0.0 if s.quadratic else work)
        for i in range(count):
            s.cached[wanted[i]] = request.n_rows + i
        request.n_rows, left = request.n_rows + count, left - count
        for i in range(left):
            wanted[i] = wanted[count + i]
    request.n_wanted = 0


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
    for i in range(s.n_normals):
        entry += s.stiffness[i] * s.normals[i, j] * s.normals[i, j]
    return larger(entry * (1 + 100 * DEPENDENT * s.bounded), 1e-100)


@vectorised
def rescale(row: Vector, factor: float, pivots: Vector, weight: float, m: int) -> None:
    """``pivots += weight row^2``, and then ``row *= factor``."""
    for i in range(m):
        entry = row[i]
        pivots[i] += weight * entry * entry
        row[i] = factor * entry


@vectorised
def _subtract_rows(s: State, out: Vector, factors: Vector, first: int, last: int) -> None:
    """Take `factors` times the tableau's rows from `first` to `last` off `out`, four at a time."""
    rows, m, whole = s.tableau, s.m, last - (last - first) % 4
    for row in range(first, whole, 4):
        x0 = rows[row]
        x1 = rows[row + 1]
        x2 = rows[row + 2]
        x3 = rows[row + 3]
        f = tail(factors, row - first)
        f0, f1, f2, f3 = f[0], f[1], f[2], f[3]
        for i in range(m):
            out[i] -= f0 * x0[i] + f1 * x1[i] + f2 * x2[i] + f3 * x3[i]
    for row in range(whole, last):
        add(out, -factors[row - first], rows[row], m)


@compiled
def _sweep(s: State, row: int, sign: float, first: int, last: int) -> None:
    """On the column of `row`, in the rows from `first` to `last`. `sign` is -1 to drop it."""
    m, v, j = s.m, s.tableau[row], s.column_at[row]
    inverse = 1 / v[j]
    for i in range(first, last):
        if i != row:
            other = s.tableau[i]
            factor = other[j] * inverse
            if i < s.q:
                s.value -= other[j] * factor / 2
            add(other, -factor, v, m)
            other[j] = sign * factor
    if s.grouped:
        for i in range(m):
            start = s.starts[s.group_of[i]]
            add(s.blocks[i], -v[i] * inverse, tail(v, start), i - start)
        if sign < 0:
            start = s.starts[s.group_of[j]]
            assign(s.blocks[j], -inverse, tail(v, start), j - start)
            for i in range(j + 1, s.starts[s.group_of[j] + 1]):
                s.blocks[i, j - start] = -inverse * v[i]
    rescale(v, inverse, s.pivots, -inverse, m)
    s.pivots[j] = v[j] = -inverse
    s.n_sweeps += 1
    spend(s, (last - first + 2 + s.grouped * (s.request.widest / 2 + 20)) * (0.25 * m + 10))


@compiled
def _add_pending(s: State) -> None:
    """Add the pending columns that are independent. They share two reads of the other rows."""
    base, factors, count, kept = s.q + s.size, s.factors_of_rows, s.n_pending, 0
    if not count:
        return
    s.n_pending = 0
    for row in range(base, base + count):
        j, v = s.column_at[row], s.tableau[row]
        assign(v, 1.0, hessian_row(s, j), s.m)
        for i in range(s.n_normals):
            add(v, s.stiffness[i] * s.normals[i, j], s.normals[i], s.m)
        v[j] = _diagonal(s, j)
        for i in range(s.q, base):
            factors[row - base, i] = v[s.column_at[i]]
    for first in range(s.q, base, PANEL):
        for row in range(base, base + count):
            own = tail(factors[row - base], first)
            _subtract_rows(s, s.tableau[row], own, first, smaller(first + PANEL, base))
    for row in range(base, base + count):
        for i in range(s.q, base):
            s.tableau[row, s.column_at[i]] = s.tableau[i, s.column_at[row]]
    for row in range(base, base + count):
        j = s.column_at[row]
        s.pivots[j] = s.tableau[row, j]
        if s.pivots[j] > DEPENDENT * _diagonal(s, j):
            _sweep(s, row, 1.0, base, base + count)
            if base + kept < row:
                assign(s.tableau[base + kept], 1.0, s.tableau[row], s.m)
            s.row_of[j], s.column_at[base + kept], kept = base + kept, j, kept + 1
    own = factors[0]
    for i in range(base):
        other = s.tableau[i]
        for t in range(kept):
            own[t], other[s.column_at[base + t]] = other[s.column_at[base + t]], 0.0
        _subtract_rows(s, other, own, base, base + kept)
        for t in range(kept * (i < s.q)):
            s.value -= own[t] * other[s.column_at[base + t]] / 2
    s.size += kept
    spend(s, base * (count + 1) * (0.15 * s.m + 10))


@compiled
def _queue(s: State, group: int) -> None:
    """Make a group's columns pending, but for those that are in or depend on those that are."""
    for j in range(s.starts[group], s.starts[group + 1]):
        if s.row_of[j] < 0 and s.pivots[j] > DEPENDENT * _diagonal(s, j):
            s.column_at[s.q + s.size + s.n_pending] = j
            s.n_pending += 1
            if s.n_pending == PANEL:
                _add_pending(s)


@compiled
def _admit(s: State, group: int) -> None:
    """Once its columns are added. A group without an independent one stays out unless forced."""
    first, last, needed = s.starts[group], s.starts[group + 1], group < s.n_forced
    needed = needed or group < s.first_pair  # a pair may rest on it
    for j in range(first, last):
        needed = needed or s.row_of[j] >= 0
    if needed:
        fill(tail(s.floor, first), np.inf, last - first)
        s.members[s.n_members], s.n_members = group, s.n_members + 1
        s.key ^= s.keys[group]


@compiled
def enter(s: State, group: int) -> None:
    _queue(s, group)
    _add_pending(s)
    _admit(s, group)


@compiled
def leave(s: State, place: int) -> None:
    """Drop the group ``members[place]``. The last member takes its place."""
    group, s.n_members = s.members[place], s.n_members - 1
    s.members[place], s.key = s.members[s.n_members], s.key ^ s.keys[group]
    for j in range(s.starts[group], s.starts[group + 1]):
        row, last = s.row_of[j], s.q + s.size - 1
        s.floor[j] = DEPENDENT * _diagonal(s, j)
        if row >= 0:
            _sweep(s, row, -1.0, 0, last + 1)
            assign(s.tableau[row], 1.0, s.tableau[last], s.m)
            s.column_at[row], s.row_of[s.column_at[last]] = s.column_at[last], row
            s.row_of[j], s.size = -1, s.size - 1
    if s.grouped or s.hierarchy:  # another member may have shared a column with it
        for i in range(s.n_members):
            _queue(s, s.members[i])
        _add_pending(s)


@compiled
def _clear(s: State) -> None:
    for j in range(s.m):
        s.pivots[j], s.row_of[j] = _diagonal(s, j), -1
        s.floor[j] = DEPENDENT * s.pivots[j]
    assign(flat(s.blocks), 1.0, flat(s.request.blocks), s.grouped * s.m * s.request.widest)
    for i in range(s.n_normals * s.grouped):
        for j in range(s.m):
            start, factor = s.starts[s.group_of[j]], s.stiffness[i] * s.normals[i, j]
            add(s.blocks[j], factor, tail(s.normals[i], start), j - start)
    assign(flat(s.tableau), -1.0, flat(s.gradient), s.q * s.m)
    s.size = s.n_pending = s.n_members = s.key = s.n_sweeps = 0
    s.value = s.null_value
    spend(s, 3.0 * s.m)


@compiled
def _expand(s: State) -> None:
    """Take the Hessian at the current fit, or the one of a quadratic loss."""
    request = s.request
    if not s.quadratic:
        gather(s, CURRENT, request.centre)
        request.model_smoothing = width_at(s, s.values[CURRENT])
        _forget_rows(s)
        fill(s.measured, 0.0, s.n_groups * (not s.softmax))
        for group in range(s.n_groups * (not s.softmax)):  # only an old Hessian overstates a cost
            s.corrections[group] = larger(s.corrections[group], 1.0)
    per_column = s.per_column + s.per_diagonal + (s.q + request.widest) * s.per_entry
    ask(s, EXPANSION, 0.0 if s.quadratic else s.per_evaluation + s.m * per_column)
    assign(flat(s.gradient), 1.0, request.gradient, s.q * s.m)
    s.has_hessian, s.hessian_value, s.gradient_key = 1, s.values[CURRENT], key_of(s, CURRENT)


@compiled
def _take_gradient(s: State) -> None:
    """Fill the tableau's first rows from the current fit, the minimum on its support.

    Bounds balance any gradient that is left there, and dropping a group costs its work too.
    """
    request, m = s.request, s.m
    gather(s, CURRENT, request.point)
    if not s.quadratic and s.gradient_key != key_of(s, CURRENT):
        ask(s, WHOLE_GRADIENT, s.per_evaluation + m * (s.per_column + s.q * s.per_entry))
        assign(flat(s.gradient), 1.0, request.gradient, s.q * m)
        s.gradient_key = key_of(s, CURRENT)
    fill(s.bound_costs, 0.0, s.n_groups * s.bounded)
    for a in range(s.q):
        row, theta = s.tableau[a], tail(s.theta[CURRENT], a * m)
        assign(row, -1.0, s.gradient[a], m)
        for i in range(request.point.size * s.quadratic):
            add(row, -theta[request.point.places[i]], hessian_row(s, request.point.places[i]), m)
        for i in range(s.n_normals):
            add(row, -s.multipliers[i], s.normals[i], m)
        for i in range(s.q, s.q + s.size):
            j = s.column_at[i]
            if s.bounded:
                s.bound_costs[s.group_of[j]] += abs((row[j] - s.ridge[j] * theta[j]) * theta[j])
            row[j] = theta[j]
    s.value = s.values[CURRENT]


@compiled
def sweep_to(s: State, afresh: bool) -> None:
    """Bring the model and the tableau to the current fit. Sweeping `afresh` clears rounding."""
    chosen, value = s.chosen[CURRENT], s.values[CURRENT]
    stale = (
        not s.quadratic and abs(value - s.hessian_value) > s.stale * abs(value) * s.self_concordant
    )
    if stale or not s.has_hessian:
        _expand(s)
        afresh = True
    if afresh or s.n_sweeps > 10 * s.size + 50:
        _clear(s)
    for place in range(s.n_members - 1, -1, -1):
        if not chosen[s.members[place]]:
            leave(s, place)
    count, entering = 0, s.entering
    for group in range(s.n_groups):
        if chosen[group] and s.floor[s.starts[group]] < np.inf:
            entering[count], count = group, count + 1
            want(s, group)
    fetch(s)
    for i in range(count):
        _queue(s, entering[i])
    _add_pending(s)
    for i in range(count):
        _admit(s, entering[i])
    if not s.exact:
        _take_gradient(s)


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
