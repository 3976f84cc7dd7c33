"""A convex quadratic program, by a primal active-set method that starts from any point.

    minimise  x'Hx / 2 + c'x + sum_j phi_j(x_j)    subject to a box, and bounds on A x

Each phi_j is ``slope |x|`` up to a knot on either side of zero, and has a `curvature` beyond it.
A variable is free within a piece of it, or fixed at a piece's end. H and A come scaled to
entries of about 1. A step solves

    [ H   A' ] [dx]     [ gradient ]
    [ A  -eI ] [ y] = - [ residual ]

on the free variables and active rows. The tiny e makes the rows a stiff penalty, so dependent or
violated ones need no care, and an infeasible program ends at its least violation. A few rounds of
the method of multipliers remove what e leaves.
"""

import numpy as np

from psfit.kernels.cholesky import backward, forward
from psfit.kernels.records import (
    Integers,
    Matrix,
    Record,
    Vector,
    compiled,
    flat,
    larger,
    smaller,
)
from psfit.kernels.request import add, assign, dot, fill

# Values of `Program.status`.
UNSETTLED, SOLVED, INFEASIBLE = 0, 1, -1
#: A row holds if it is off by at most this share of its terms.
FEASIBLE = 1e-9
# The e above, and the share by which a diagonal is raised so that H may be singular.
_SOFTNESS, _DAMPING = 1e-11, 1e-12
# A slope below this share of its terms is rounding.
_FLAT = 1e-12
_ROUNDS = 5


class Program(Record):
    """n variables and r rows. Pairs are the lower or negative side, and then the other."""

    n: int
    r: int
    #: The largest n, which is the length of the matrices' rows.
    room: int
    hessian: Matrix
    linear: Vector
    box: Matrix
    curvature: Vector
    knots: Matrix
    slopes: Matrix
    normals: Matrix
    row_box: Matrix
    #: The relative violation at which the rounds end.
    accuracy: float
    #: It stops `UNSETTLED` at this counted work.
    most_work: float

    #: The start, and then the answer.
    x: Vector
    status: int
    multipliers: Vector
    #: ``Hx + c + A'y``.
    gradient: Vector
    #: By row: -1 or 1 if it is active on that side, and else 0; what scales it to H; and the point
    #: of its range at which it is aimed.
    sides: Vector
    weights: Vector
    targets: Vector
    work: float

    #: The free variables; how many have their rows of the factor; and each one's piece.
    n_free: int
    n_factored: int
    free: Integers
    factor: Matrix
    pieces: Matrix
    #: By variable: its scale in H and in A, and whether it is free.
    scales: Vector
    is_free: Vector
    #: The variables, and then rows, released since x last moved. Once is enough, and ends a cycle.
    released: Vector
    step: Vector
    #: The rows after forward substitution, their Schur complement, and the last round's y.
    solved: Matrix
    schur: Matrix
    earlier: Vector


def program_of(n: int, r: int) -> Program:
    """Room for up to this many variables and rows, without any phi."""
    by_variable = "linear", "curvature", "x", "gradient", "scales", "is_free", "step"
    by_row = "multipliers", "sides", "weights", "targets", "earlier"
    shapes = dict.fromkeys(by_variable, (n,)) | dict.fromkeys(by_row, (r,)) | {"released": (n + r,)}
    pairs = dict.fromkeys(("box", "knots", "slopes"), (2, n)) | {"row_box": (2, r)}
    squares = {"hessian": (n, n), "factor": (n, n), "schur": (r, r), "pieces": (4, n)}
    rows = dict.fromkeys(("normals", "solved"), (r, n))
    arrays = {name: np.zeros(shape) for name, shape in (shapes | pairs | squares | rows).items()}
    return Program(
        n=n, room=n, r=r, accuracy=1e-14, most_work=np.inf, free=np.zeros(n, np.intp), **arrays
    )


# Rows of `Program.pieces`.
_LEFT, _RIGHT, _SLOPE, _CURVATURE = range(4)


@compiled
def _take_piece(p: Program, j: int, sign: float) -> float:
    """Note the piece that x_j enters by moving this way. Gives phi's derivative there."""
    x, side = p.x[j], 1 if p.x[j] > 0 or (p.x[j] == 0 and sign > 0) else 0
    knot, outwards = p.knots[side, j], 2.0 * side - 1
    near, far, slope, curvature = knot, np.inf, 0.0, p.curvature[j]
    if abs(x) < knot or (abs(x) == knot and sign != outwards):
        near, far, slope, curvature = 0.0, knot, outwards * p.slopes[side, j], 0.0
    elif p.knots[0, j] + p.knots[1, j] == 0:
        near = -np.inf
    p.pieces[_LEFT, j] = larger(smaller(outwards * near, outwards * far), p.box[0, j])
    p.pieces[_RIGHT, j] = smaller(larger(outwards * near, outwards * far), p.box[1, j])
    p.pieces[_SLOPE, j], p.pieces[_CURVATURE, j] = slope, curvature
    return slope + curvature * x


@compiled
def _set_free(p: Program, j: int) -> None:
    p.free[p.n_free], p.is_free[j] = j, 1.0
    p.n_free += 1


@compiled
def _begin(p: Program) -> None:
    p.n_free = p.n_factored = 0
    fill(p.weights, 0.0, p.r)
    fill(p.released, 0.0, p.n + p.r)
    for j in range(p.n):
        p.x[j] = smaller(larger(p.x[j], p.box[0, j]), p.box[1, j])
        p.is_free[j] = 0.0
        p.scales[j] = np.sqrt(larger(p.hessian[j, j] + p.curvature[j], 1.0))
        for i in range(p.r):
            p.scales[j] = larger(p.scales[j], abs(p.normals[i, j]))
        if p.box[0, j] < p.box[1, j] or p.x[j]:
            _take_piece(p, j, 1.0)
            if p.pieces[_LEFT, j] < p.x[j] < p.pieces[_RIGHT, j]:
                _set_free(p, j)
            for i in range(p.r):
                entry = p.normals[i, j] / p.scales[j]
                p.weights[i] += entry * entry
    for i in range(p.r):
        p.weights[i] = 1 / np.sqrt(p.weights[i]) if p.weights[i] > 1e-200 else 1.0
        value, lower, upper = dot(p.normals[i], p.x, p.n), p.row_box[0, i], p.row_box[1, i]
        slack = FEASIBLE * abs(value)
        p.sides[i] = -1.0 if value <= lower + slack else 1.0 if value >= upper - slack else 0.0
        p.targets[i] = lower if p.sides[i] < 0 else upper if p.sides[i] > 0 else value
        p.multipliers[i] = p.earlier[i] = 0.0


@compiled
def _factorise(p: Program) -> None:
    """The missing rows of the factor of ``H + A'A``, which is definite where H need not be."""
    for a in range(p.n_factored, p.n_free):
        j, row = p.free[a], p.factor[a]
        for b in range(a + 1):
            row[b] = p.hessian[j, p.free[b]]
        for i in range(p.r):
            if p.sides[i]:
                entry, normal = p.weights[i] * p.weights[i] * p.normals[i, j], p.normals[i]
                for b in range(a + 1):
                    row[b] += entry * normal[p.free[b]]
        for b in range(a):
            row[b] = (row[b] - dot(row, p.factor[b], b)) * p.factor[b, b]
        pivot = row[a] + p.pieces[_CURVATURE, j] - dot(row, row, a)
        row[a] = 1 / np.sqrt(larger(pivot, _DAMPING * p.scales[j] * p.scales[j]))
        p.work += a * (a / 8 + 12 + p.r)
    p.n_factored = p.n_free


@compiled
def _take_gradient(p: Program) -> float:
    """Without the rows' part. Gives the size of x, in units of `scales`."""
    size = 0.0
    assign(p.gradient, 1.0, p.linear, p.n)
    for j in range(p.n):
        if p.x[j]:
            add(p.gradient, p.x[j], p.hessian[j], p.n)
            size += abs(p.x[j]) * p.scales[j]
            p.work += p.n / 4 + 10
    return size


@compiled
def _residual(p: Program, i: int) -> float:
    return p.weights[i] * (dot(p.normals[i], p.x, p.n) - p.targets[i])


@compiled
def _newton_step(p: Program) -> None:
    """Fill `step` and `multipliers`, by the Schur complement of the active rows."""
    f, step, y = p.n_free, p.step, p.multipliers
    _factorise(p)
    for a in range(f):
        j = p.free[a]
        step[a] = p.gradient[j] + p.pieces[_SLOPE, j] + p.pieces[_CURVATURE, j] * p.x[j]
    forward(flat(p.factor), p.room, f, step)
    for i in range(p.r):
        y[i] = 0.0
        if p.sides[i]:
            for a in range(f):
                p.solved[i, a] = p.weights[i] * p.normals[i, p.free[a]]
            forward(flat(p.factor), p.room, f, p.solved[i])
            y[i] = _residual(p, i) + _SOFTNESS * p.earlier[i]
            add(step, y[i], p.solved[i], f)
            p.work += f * (f / 8 + 12 + p.r / 4) + p.n / 4
    for i in range(p.r):
        row = p.schur[i]
        fill(row, 0.0, i + 1)
        if p.sides[i]:
            y[i] -= dot(p.solved[i], step, f)
            for other in range(i):
                if p.sides[other]:
                    entry = dot(p.solved[i], p.solved[other], f) - dot(row, p.schur[other], other)
                    row[other] = entry * p.schur[other, other]
            pivot = larger(dot(p.solved[i], p.solved[i], f) - dot(row, row, i), 0.0)
            row[i] = 1 / np.sqrt(pivot + _SOFTNESS)
    forward(flat(p.schur), p.r, p.r, y)
    backward(flat(p.schur), p.r, p.r, y)
    for i in range(p.r):
        if p.sides[i]:
            add(step, y[i], p.solved[i], f)
    backward(flat(p.factor), p.room, f, step)
    assign(step, -1.0, step, f)
    p.work += f * (f / 4 + 30) + 4 * p.n + 200


@compiled
def _row_change(p: Program, i: int) -> float:
    """How far an inactive row's target moves in a whole step."""
    change = dot(p.normals[i], p.x, p.n) - p.targets[i]
    for a in range(p.n_free):
        change += p.normals[i, p.free[a]] * p.step[a]
    return change


@compiled
def _advance(p: Program, size: float) -> bool:
    """Step until a piece or a row's range ends, and fix what stops it. Gives whether any did."""
    length, blocker, distance = 1.0, -1, 0.0
    for a in range(p.n_free):
        j = p.free[a]
        room = p.pieces[_RIGHT if p.step[a] > 0 else _LEFT, j] - p.x[j]
        if abs(room) < length * abs(p.step[a]):
            length, blocker = abs(room / p.step[a]), a
    for i in range(p.r):
        if not p.sides[i]:
            change = p.multipliers[i] = _row_change(p, i)
            room = p.row_box[1 if change > 0 else 0, i] - p.targets[i]
            if abs(room) < length * abs(change):
                length, blocker = abs(room / change), p.n + i
    for a in range(p.n_free):
        j = p.free[a]
        moved = p.x[j] + length * p.step[a]
        distance += abs(length * p.step[a]) * p.scales[j]
        p.x[j] = smaller(larger(moved, p.pieces[_LEFT, j]), p.pieces[_RIGHT, j])
    for i in range(p.r):
        if not p.sides[i]:
            change, p.multipliers[i] = p.multipliers[i], 0.0
            p.targets[i] += length * change
            if blocker == p.n + i:
                p.sides[i], p.n_factored = 1.0 if change > 0 else -1.0, 0
                p.targets[i] = p.row_box[1 if change > 0 else 0, i]
    if distance > 2e-15 * size:
        fill(p.released, 0.0, p.n + p.r)
    if 0 <= blocker < p.n:
        j, p.n_free, p.n_factored = p.free[blocker], p.n_free - 1, blocker
        p.x[j], p.is_free[j] = p.pieces[_RIGHT if p.step[blocker] > 0 else _LEFT, j], 0.0
        for a in range(blocker, p.n_free):
            p.free[a] = p.free[a + 1]
    return blocker >= 0


@compiled
def _release(p: Program, size: float) -> bool:
    """Free the variable or row that gains most, if any does."""
    best, steepest, way = -1, 0.0, 0.0
    for i in range(p.r):
        size += abs(p.multipliers[i])
        add(p.gradient, p.multipliers[i] * p.weights[i], p.normals[i], p.n)
    for i in range(p.r):
        pull = -p.sides[i] * p.multipliers[i] * (1 - p.released[p.n + i])
        if p.row_box[0, i] < p.row_box[1, i] and pull > larger(steepest, _FLAT * size):
            best, steepest = p.n + i, pull
    for j in range(p.n):
        if p.box[0, j] < p.box[1, j] and not (p.is_free[j] or p.released[j]):
            least = larger(steepest, _FLAT * (size + abs(p.linear[j]) / p.scales[j]))
            for side in range(2):
                sign = 2.0 * side - 1
                hopeful = p.x[j] != 0 or -sign * p.gradient[j] > least * p.scales[j]
                if hopeful and p.x[j] != p.box[side, j]:
                    descent = -sign * (p.gradient[j] + _take_piece(p, j, sign)) / p.scales[j]
                    if descent > least:
                        best, steepest, way = j, descent, sign
    if best >= p.n:
        p.sides[best - p.n], p.earlier[best - p.n], p.n_factored = 0.0, 0.0, 0
    elif best >= 0:
        _take_piece(p, best, way)
        _set_free(p, best)
    if best >= 0:
        p.released[best] = 1.0
    return best >= 0


@compiled
def _violation(p: Program, size: float) -> float:
    """The worst active row's, relative to its terms."""
    worst = 0.0
    for j in range(p.n):  # the answer may be zero, to the rounding of what pulls at it
        width = (p.box[1, j] - p.box[0, j]) * p.scales[j]
        size += 1e-3 * smaller(abs(p.linear[j]) / p.scales[j], width)
    for i in range(p.r):
        if p.sides[i]:
            terms = abs(p.targets[i])
            for j in range(p.n):
                terms += abs(p.normals[i, j] * p.x[j])
            terms = p.weights[i] * terms + 1e-2 * size + 1e-300
            worst = larger(worst, abs(_residual(p, i)) / terms)
    return worst


@compiled
def minimise(p: Program) -> int:
    """From `x`, which need not be feasible."""
    _begin(p)
    rounds, before, size = 0, np.inf, _take_gradient(p)
    p.status, largest = UNSETTLED, 0.0
    for turn in range(20 * (p.n + p.r) + 100):
        _newton_step(p)
        # Along a flat direction rounding moves x too, so in the end no move counts.
        largest = larger(largest, size) if turn < 10 * (p.n + p.r) + 50 else np.inf
        blocked = _advance(p, largest)
        size = _take_gradient(p)
        if p.work > p.most_work:
            break
        if blocked:
            continue
        if not _release(p, size):
            violation, rounds = _violation(p, size), rounds + 1
            if violation <= p.accuracy or violation > before / 2 or rounds == _ROUNDS:
                p.status = SOLVED if violation <= FEASIBLE else INFEASIBLE
                if not abs(dot(p.gradient, p.x, p.n)) < np.inf:  # an overflow proves nothing
                    p.status = UNSETTLED
                break
            assign(p.earlier, 1.0, p.multipliers, p.r)
            fill(p.released, 0.0, p.n + p.r)
            before = violation
        _take_gradient(p)
    _take_gradient(p)
    for i in range(p.r):  # wherever it has stopped, they give a dual bound
        has_side = abs(p.row_box[1 if p.multipliers[i] > 0 else 0, i]) < np.inf
        p.multipliers[i] *= p.weights[i] * has_side
        add(p.gradient, p.multipliers[i], p.normals[i], p.n)
    for j in range(p.n):
        if abs(p.x[j]) * p.scales[j] < 1e-14 * size and p.box[0, j] <= 0 <= p.box[1, j]:
            p.x[j] = 0.0
    return 0
