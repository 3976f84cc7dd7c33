"""The perspective relaxation of a quadratic, by an accelerated proximal gradient method."""

import numpy as np

from psfit.kernels import calling
from psfit.kernels.arrays import Floats, Indices
from psfit.kernels.records import Integers, Matrix, Record, Vector, compiled, larger, smaller
from psfit.kernels.request import add, dot, fill


class _Relaxation(Record):
    """The arguments of `relax`, on m columns. `roots` are those of the groups' curvatures."""

    m: int
    hessian: Matrix
    linear: Vector
    roots: Vector
    box: Matrix
    starts: Integers
    n_groups: int
    n_forced: int
    slots: int
    aim: float
    tolerance: float
    max_iter: int
    #: The iterates and their products, and two entries for each group.
    rows: Matrix
    lengths: Vector
    reaches: Vector
    #: A whole slot costs ``1 / (2 u^2)``.
    u: float
    penalty: float


@compiled
def _into_cone(r: _Relaxation, v: Vector, g: int, out: Vector) -> None:
    """Copy a group without the signs that are barred; note its length, and the longest allowed."""
    a, z, square, reach = r.starts[g], r.starts[g + 1], 0.0, 0.0
    for j in range(a, z):
        side = r.box[1, j] if v[j] > 0 else -r.box[0, j]
        out[j] = v[j] if side > 0 else 0.0
        side = side if z - a == 1 else larger(r.box[1, j], -r.box[0, j])
        square, reach = square + out[j] * out[j], reach + side * side
    r.lengths[g], r.reaches[g] = np.sqrt(square), np.sqrt(reach)


@compiled
def _share(r: _Relaxation, g: int, step: float) -> tuple[float, float]:
    """A group's z before clipping, and its slope in u."""
    length, reach, root, u = r.lengths[g], r.reaches[g], r.roots[g], r.u
    if length == 0:
        return 0.0, 0.0
    if reach * root * u >= 1:
        return root * (u * length - step * root), root * length
    price = step / (reach * u * reach * u)
    return length / reach - (price + step * root * root) / 2, price / u


@compiled
def _find_price(r: _Relaxation, step: float) -> None:
    """The u at which the shares fill the slots, by Newton's method within a bracket."""
    low, high = 0.0, np.inf
    for _ in range(200):
        excess, slope = -1.0 * r.slots, 0.0
        for g in range(r.n_forced, r.n_groups):
            share, rate = _share(r, g, step)
            if share > 0:
                excess += smaller(share, 1.0)
                slope += rate if share < 1 else 0.0
        if abs(excess) <= 1e-11 * r.slots or high - low <= 1e-15 * low:
            break
        low, high = (low, r.u) if excess > 0 else (r.u, high)
        r.u = r.u - excess / slope if slope > 0 else -1.0
        if not low < r.u < high:
            r.u = 4 * low if high == np.inf else high / 4 if low == 0 else np.sqrt(low * high)


@compiled
def _proximal(r: _Relaxation, v: Vector, step: float, out: Vector) -> float:
    """Write the proximal point, and give its penalty."""
    penalty, nonzero = 0.0, 0
    for g in range(r.n_forced):
        curvature = r.roots[g] * r.roots[g]
        for j in range(r.starts[g], r.starts[g + 1]):
            out[j] = smaller(larger(v[j] / (1 + step * curvature), r.box[0, j]), r.box[1, j])
            penalty += curvature * out[j] * out[j] / 2
    for g in range(r.n_forced, r.n_groups):
        _into_cone(r, v, g, out)
        nonzero += r.lengths[g] > 0
    if nonzero > r.slots:
        _find_price(r, step)
    for g in range(r.n_forced, r.n_groups):
        z = smaller(_share(r, g, step)[0], 1.0) if nonzero > r.slots else 1.0
        scale, length, curvature = 0.0, r.lengths[g], r.roots[g] * r.roots[g]
        if z > 0 and length > 0:
            scale = smaller(z * r.reaches[g] / length, z / (z + step * curvature))
            penalty += curvature * scale * length * scale * length / (2 * z)
        for j in range(r.starts[g], r.starts[g + 1]):
            out[j] *= scale
    return penalty


@compiled
def _conjugate(r: _Relaxation, slope: Vector) -> float:
    """The most that the forced groups and `slots` others can gain from minus the gradient."""
    total, best, slots = 0.0, r.rows[7], r.slots
    fill(best, 0.0, slots)
    for g in range(r.n_groups):
        curvature = r.roots[g] * r.roots[g]
        if g < r.n_forced:
            for j in range(r.starts[g], r.starts[g + 1]):
                move = smaller(larger(slope[j] / curvature, r.box[0, j]), r.box[1, j])
                total += move * (slope[j] - curvature * move / 2)
            continue
        _into_cone(r, slope, g, r.rows[8])
        move = smaller(r.lengths[g] / curvature, r.reaches[g])
        gain = move * (r.lengths[g] - curvature * move / 2)
        for place in range(slots if slots and gain > best[slots - 1] else 0):
            if gain > best[place]:
                best[place], gain = gain, best[place]
    for place in range(slots):
        total += best[place]
    return total


@compiled
def _times(r: _Relaxation, x: Vector, out: Vector) -> None:
    fill(out, 0.0, r.m)
    for i in range(r.m):
        if x[i] != 0:
            add(out, x[i], r.hessian[i], r.m)


@compiled
def _iterate(r: _Relaxation) -> int:
    m, rows, linear, steepest = r.m, r.rows, r.linear, 1e-100
    x, hx, y, hy, new, hnew, v = rows[0], rows[1], rows[2], rows[3], rows[4], rows[5], rows[6]
    for j in range(m):
        steepest = larger(larger(r.hessian[j, j], 1e-6 * r.roots[0] * r.roots[0]), steepest)
    _times(r, x, hx)
    _times(r, x, hy)
    momentum, count = 1.0, 0
    while count < r.max_iter:
        count += 1
        for j in range(m):
            v[j] = y[j] + (linear[j] - hy[j]) / steepest
        penalty = _proximal(r, v, 1 / steepest, new)
        _times(r, new, hnew)
        square = curved = turn = 0.0
        for j in range(m):
            move = new[j] - y[j]
            square += move * move
            curved += move * (hnew[j] - hy[j])
            turn += move * (new[j] - x[j])
        if curved > steepest * (square + 1e-28 * dot(new, new, m)):
            steepest *= 1.6
            continue
        before = 1.0 if turn < 0 else momentum
        momentum = (1 + np.sqrt(1 + 4 * before * before)) / 2
        carry, r.penalty = (before - 1) / momentum, penalty
        for j in range(m):
            y[j], hy[j] = new[j] + carry * (new[j] - x[j]), hnew[j] + carry * (hnew[j] - hx[j])
            x[j], hx[j], v[j] = new[j], hnew[j], linear[j] - hnew[j]
        if count % 4 == 0:
            energy = dot(x, hx, m) / 2
            primal, dual = energy - dot(x, linear, m) + penalty, -energy - _conjugate(r, v)
            if primal - dual <= larger(0.02 * abs(r.aim - primal), r.tolerance):
                break
    return count


def relax(
    hessian: Floats,
    linear: Floats,
    start: Floats,
    curvature: Floats,
    box: Floats,
    starts: Indices,
    n_forced: int,
    slots: int,
    aim: float,
    tolerance: float,
    max_iter: int,
) -> tuple[Floats, float, int]:
    rows = np.zeros((11, len(start)))
    rows[0] = rows[2] = start
    relaxation = _Relaxation(
        m=len(start),
        hessian=np.ascontiguousarray(hessian),
        linear=np.ascontiguousarray(linear),
        roots=np.sqrt(curvature),
        box=np.ascontiguousarray(box, np.float64),
        starts=np.ascontiguousarray(starts, np.intp),
        n_groups=len(curvature),
        n_forced=n_forced,
        slots=min(slots, len(curvature) - n_forced),
        aim=aim,
        tolerance=tolerance,
        max_iter=max_iter,
        rows=rows,
        lengths=rows[9],
        reaches=rows[10],
        u=1.0,
        penalty=np.inf,
    )
    count = calling.run(_iterate, relaxation)
    return rows[0], relaxation.penalty, count
