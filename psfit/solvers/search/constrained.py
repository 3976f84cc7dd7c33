"""A refit's step under linear constraints: the minimum of its Newton model, by an active set.

The search then ranks moves on the Lagrangian's gradient. Its Hessian gets a stiff penalty on the
active rows, which leaves only their null space. A support that cannot meet the constraints gets a
penalty above any objective, so that swaps first seek one that can.
"""

import numpy as np

from psfit.kernels import calling
from psfit.kernels.active_set import INFEASIBLE, SOLVED, Program, minimise, program_of
from psfit.kernels.records import compiled, larger, smaller
from psfit.kernels.request import assign, dot
from psfit.problems.sparsity import Sparsity
from psfit.solvers.search.constants import PENALTY, STIFFNESS
from psfit.solvers.search.refit import LOWER, POINT, SHARP, SLOPE, STEP, UPPER
from psfit.solvers.search.state import State, spend


def constrain(state: State, sparsity: Sparsity) -> None:
    """Give a search its constraints."""
    if limits := sparsity.limits:  # the intercept has a label of its own
        labels = np.append(np.full(state.lead, len(limits.most)), limits.labels)
        most = np.append(limits.most, 1)
        state.set(n_labels=len(most), labels=labels, most=most, room=np.empty_like(most))
    if not (linear := sparsity.linear):
        return
    r, program = len(linear.matrix), program_of(len(state.request.point.places), len(linear.matrix))
    program.row_box[:] = linear.lower, linear.upper
    normals, min_size = np.zeros((r, state.m)), state.min_size
    normals[:, state.lead :] = linear.matrix
    if sparsity.min_size is not None:
        min_size[state.lead :] = sparsity.min_size
    nearest = np.clip(0.0, linear.lower, linear.upper)
    state.set(
        constrained=1,
        constrained_step=calling.pointer_to(constrained_step, state),
        program=program,
        n_normals=r,
        normals=normals,
        multipliers=np.zeros(r),
        stiffness=np.zeros(r),
        least_penalty=PENALTY * (abs(state.null_value) + nearest @ nearest + min_size @ min_size),
    )


@compiled
def _pose(s: State, p: Program) -> None:
    request, x = s.request, s.vectors[POINT]
    n, places = request.point.size, request.point.places
    p.n, p.work = n, 0.0
    for i in range(n):
        for j in range(i + 1):
            p.hessian[i, j] = p.hessian[j, i] = request.hessian[i * n + j]
        p.hessian[i, i] += s.ridge[places[i]]
        p.box[0, i], p.box[1, i], p.x[i] = s.vectors[LOWER, i], s.vectors[UPPER, i], x[i]
        for row in range(p.r):
            p.normals[row, i] = s.normals[row, places[i]]
    for i in range(n):
        p.linear[i] = (0.0 if s.projecting else s.vectors[SLOPE, i]) - dot(p.hessian[i], x, n)


@compiled
def _excess(p: Program, row: int) -> float:
    value = dot(p.normals[row], p.x, p.n)
    return value - smaller(larger(value, p.row_box[0, row]), p.row_box[1, row])


@compiled
def _solved(s: State, p: Program) -> float:
    """The program's minimum, with any penalty. It leaves the rows' terms of the model."""
    minimise(p)
    value, s.penalty = 0.0, 0.0 if p.status == SOLVED else s.least_penalty
    for i in range(p.n):
        value += p.x[i] * (p.linear[i] + dot(p.hessian[i], p.x, p.n) / 2)
    for row in range(p.r):
        s.multipliers[row] = p.multipliers[row]
        s.stiffness[row] = STIFFNESS * abs(p.sides[row]) * p.weights[row] * p.weights[row]
        if p.status == INFEASIBLE:
            excess = _excess(p, row)
            s.stiffness[row] = PENALTY * abs(p.sides[row])
            s.multipliers[row] = PENALTY * excess
            s.penalty += PENALTY * excess * excess / 2
    return value + s.penalty


@compiled
def _hold(s: State, p: Program, i: int, sign: float) -> bool:
    """Keep a variable at least its least size on one side, or at zero. Gives whether it can be."""
    j = s.request.point.places[i]
    size, lower, upper = s.min_size[j], s.vectors[LOWER, i], s.vectors[UPPER, i]
    p.box[0, i] = size if sign > 0 else lower if sign < 0 else 0.0
    p.box[1, i] = -size if sign < 0 else upper if sign > 0 else 0.0
    return p.box[0, i] <= p.box[1, i] and (sign != 0 or s.group_of[j] >= s.n_required)


@compiled
def _keep_sizes(s: State, p: Program) -> None:
    """Hold each variable on its side; then drop or turn those at their least size if that helps."""
    places, signs, too_small = s.request.point.places, s.vectors[SHARP], False
    for i in range(p.n):
        too_small = too_small or abs(p.x[i]) < s.min_size[places[i]]
    if not too_small:
        return
    for i in range(p.n):
        start, size = s.vectors[POINT, i], s.min_size[places[i]]
        signs[i] = 1.0 if (start if abs(start) > size / 2 else p.x[i]) >= 0 else -1.0
        if size and not _hold(s, p, i, signs[i]):
            signs[i] = -signs[i]
            _hold(s, p, i, signs[i])
    best, sizes = _solved(s, p), s.vectors[STEP]
    assign(sizes, 1.0, p.x, p.n)
    for i in range(p.n):
        size = s.min_size[places[i]]
        for turn in range(2 * (0 < abs(sizes[i]) <= size)):
            sign = -signs[i] * turn
            value = _solved(s, p) if _hold(s, p, i, sign) else np.inf
            if value < best - 1e-12 * abs(best):
                best, signs[i] = value, sign
                assign(sizes, 1.0, p.x, p.n)
                break
        if size:
            _hold(s, p, i, signs[i])
    _solved(s, p)


@compiled
def constrained_step(s: State) -> int:
    """From the refit's point, slope and Hessian. When `projecting`, the slope is ignored."""
    p = s.program
    _pose(s, p)
    _solved(s, p)
    _keep_sizes(s, p)
    for i in range(p.n):
        s.vectors[STEP, i] = s.vectors[POINT, i] - p.x[i]
    spend(s, p.work + 3 * p.n * p.n)
    return 0
