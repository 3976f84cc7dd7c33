"""The best model on a support, by a projected Newton method.

Each output has its own Hessian, so the cost is linear in the outputs. L-BFGS pairs make up for
what that leaves out, and for a Hessian that is kept over several steps because it is dear. A refit
never starts above the model without features, and every step lowers the true objective.
"""

import numpy as np

from psfit.kernels.arrays import DEPENDENT, NOISE, TIE
from psfit.kernels.cholesky import backward, factorise, forward
from psfit.kernels.records import CallbackError, Vector, call, compiled, larger, smaller, tail
from psfit.kernels.request import GRADIENT, NEWTON, add, assign, dot, fill
from psfit.solvers.search.constants import LEAST_WIDTH, MEMORY, MOST_STEPS, NARROWING
from psfit.solvers.search.state import RETURN, State, ask, key_of, spend, width_at
from psfit.solvers.search.tableau import gather, hessian_row

# Rows of `State.vectors`. FREE is 0 for a variable that is held at a bound, and else 1.
POINT, SLOPE, STEP, LOWER, UPPER, FREE, FLOOR, SHARP = range(8)


@compiled
def _hessian_work(s: State) -> float:
    n = s.request.point.size
    return s.request.n_hessians * n * (s.per_column + (n / 2 + 2) * s.per_entry + n * n / 20)


@compiled
def _gradient_work(s: State) -> float:
    return s.per_evaluation + s.request.point.size * (s.per_column + 2 * (s.q - 1) * s.per_entry)


@compiled
def _evaluate(s: State, with_hessian: bool, known: bool) -> float:
    """The objective at the request's point. Its gradient there gets the ridge's too.

    A `known` Hessian comes from the quadratic model.
    """
    request, point, n = s.request, s.request.point, s.request.point.size
    for i in range(n * (with_hessian and known)):
        row = hessian_row(s, point.places[i])
        for j in range(i + 1):
            request.hessian[i * n + j] = row[point.places[j]]
    if with_hessian and not known:
        ask(s, NEWTON, _gradient_work(s) + _hessian_work(s))
    else:
        ask(s, GRADIENT, _gradient_work(s))
    value = request.value
    for i in range(s.q * n):
        shrinkage = s.ridge[point.places[i % n]] * point.theta[i]
        request.gradient[i] += shrinkage
        value += shrinkage * point.theta[i] / 2
    return value


@compiled
def _curvature(s: State, a: int, i: int) -> float:
    request, n = s.request, s.request.point.size
    if s.eliminates:
        return request.hessian[i]
    own = request.hessian[(a % request.n_hessians * n + i) * n + i] if request.n_hessians else 1.0
    return own + s.ridge[request.point.places[i]]


@compiled
def _factorise(s: State, damping: float) -> None:
    """Each output's Hessian on its free variables."""
    request, n, floor = s.request, s.request.point.size, s.vectors[FLOOR]
    s.dependent = 0
    for a in range(s.q if s.bounded and request.n_hessians else request.n_hessians):
        free, factor = tail(s.vectors[FREE], a * n), tail(s.factors, a * n * n)
        hessian = tail(request.hessian, a % request.n_hessians * n * n)
        for i in range(n):
            for j in range(i):
                factor[i * n + j] = hessian[i * n + j] * free[i] * free[j]
            entry = _curvature(s, a, i) * (1 + 100 * DEPENDENT * s.bounded) + damping
            factor[i * n + i] = entry
            floor[i] = larger(DEPENDENT * entry, 1e-200) * (2 * free[i] - 1)
        s.dependent += factorise(factor, n, floor)
        n_free = dot(free, free, n)
        spend(s, n * (n_free * n_free / 15 + 3 * n) * s.bounded)


@compiled
def _centre(s: State, x: Vector) -> None:
    """Softmax ignores what all classes share, and the ridge is least without it."""
    n = s.request.point.size
    for i in range(n * (s.softmax and not s.bounded)):
        mean = 0.0
        for a in range(s.q):
            mean += x[a * n + i] / s.q
        for a in range(s.q):
            x[a * n + i] -= mean


@compiled
def _solve(s: State) -> float:
    """The step on the free variables, by the two-loop recursion; and the gradient it cannot see."""
    n, size, step, left = s.request.point.size, s.q * s.request.point.size, s.vectors[STEP], 0.0
    oldest, weights = larger(s.n_pairs - MEMORY, 0), s.weights
    for i in range(size):
        step[i] = s.vectors[SLOPE, i] * s.vectors[FREE, i]
    for count in range(s.n_pairs - 1, oldest - 1, -1):
        pair = count % MEMORY
        weights[1, pair] = dot(s.pairs[2 * pair], step, size) / weights[0, pair]
        add(step, -weights[1, pair], s.pairs[2 * pair + 1], size)
    if s.request.n_hessians:
        for a in range(s.q):
            factor = tail(s.factors, (a if s.bounded else a % s.request.n_hessians) * n * n)
            left += forward(factor, n, n, tail(step, a * n))
            backward(factor, n, n, tail(step, a * n))
    elif s.eliminates:
        if call(s.solve):
            raise CallbackError
        for i in range(size):
            step[i] *= s.vectors[FREE, i]
    elif s.n_pairs:
        pair = (s.n_pairs - 1) % MEMORY
        change = s.pairs[2 * pair + 1]
        assign(step, weights[0, pair] / dot(change, change, size), step, size)
    _centre(s, step)
    for count in range(oldest, s.n_pairs):
        pair = count % MEMORY
        along = dot(s.pairs[2 * pair + 1], step, size) / weights[0, pair]
        add(step, weights[1, pair] - along, s.pairs[2 * pair], size)
    return left


@compiled
def _direction(s: State, value: float, fresh: bool) -> float:
    """Find the step to subtract, and give the decrement ``gradient' step``.

    A variable whose own Newton step would cross a bound goes to it, and is held (Bertsekas, 1982).
    """
    n, size, vectors = s.request.point.size, s.q * s.request.point.size, s.vectors
    x, slope, step, free = vectors[POINT], vectors[SLOPE], vectors[STEP], vectors[FREE]
    lower, upper, changed, damping = vectors[LOWER], vectors[UPPER], False, 0.0
    if s.constrained:
        if call(s.constrained_step):
            raise CallbackError
        s.doubtful = 0
        return np.inf if s.penalty else dot(slope, step, size)
    for i in range(size * s.bounded):
        alone = x[i] - slope[i] / larger(_curvature(s, i // n, i % n), 1e-200)
        inside = 1.0 if lower[i] < alone < upper[i] else 0.0
        changed, free[i] = changed or inside != free[i], inside
    while True:
        if changed:
            s.n_pairs = 0
        if fresh or changed or damping:
            _factorise(s, damping)
        left, changed = _solve(s), False
        for i in range(size * s.bounded):
            if free[i] and x[i] == (lower[i] if step[i] > 0 else upper[i]):
                changed, free[i] = True, 0.0
        if not damping:
            s.doubtful = left > NOISE * abs(s.null_value)
            # Is it flat in a direction that still descends?
            far = left * (1 + dot(x, x, size)) > 1e-22 * value * value and not s.self_concordant
            if far or (left > 1e-12 * abs(value) and not s.quadratic):
                damping, changed = np.sqrt(left / (1 + dot(x, x, size))) / 3, True
                if not damping > 0:  # it has run off to infinity
                    return np.inf
        if not changed:
            break
    for i in range(size * s.bounded):
        if not free[i]:
            alone = x[i] - slope[i] / larger(_curvature(s, i // n, i % n), 1e-200)
            ends = lower[i] < alone < upper[i]
            step[i] = 0.0 if ends else x[i] - smaller(larger(alone, lower[i]), upper[i])
    return dot(slope, step, size)


@compiled
def _move(s: State, length: float) -> None:
    vectors, theta = s.vectors, s.request.point.theta
    for i in range(s.q * s.request.point.size):
        lower, upper = vectors[LOWER, i], vectors[UPPER, i]
        moved = vectors[POINT, i] - length * vectors[STEP, i]
        if length == 1 and vectors[STEP, i] and not vectors[FREE, i]:
            moved = lower if vectors[STEP, i] > 0 else upper
        theta[i] = smaller(larger(moved, lower), upper)


@compiled
def _accept(s: State, as_pair: bool) -> None:
    """Make the request's point the current one."""
    request, vectors, pair = s.request, s.vectors, s.n_pairs % MEMORY
    size, moved, change = s.q * request.point.size, s.pairs[2 * pair], s.pairs[2 * pair + 1]
    for i in range(size):
        moved[i] = (request.point.theta[i] - vectors[POINT, i]) * vectors[FREE, i]
        change[i] = (request.gradient[i] - vectors[SLOPE, i]) * vectors[FREE, i]
        vectors[POINT, i], vectors[SLOPE, i] = request.point.theta[i], request.gradient[i]
    s.weights[0, pair] = dot(moved, change, size)
    s.n_pairs = s.n_pairs + 1 if as_pair and s.weights[0, pair] > 1e-300 else 0


@compiled
def _minimise(s: State, accuracy: float, cutoff: float) -> float:
    """From the request's point, until the decrement is below `accuracy` times the objective.

    It gives up once it is unlikely to get below `cutoff`.
    """
    point, size = s.request.point, s.q * s.request.point.size
    dear = _hessian_work(s) > 3 * _gradient_work(s) + s.m * s.per_column and s.self_concordant
    known = s.has_hessian > 0 and s.request.n_hessians == 1 and (s.quadratic > 0 or dear > 0)
    value = _evaluate(s, True, known)
    if not (value <= s.null_value or (s.constrained and s.quadratic)):
        fill(point.theta, 0.0, size)
        for a in range(s.q * s.lead):
            point.theta[a // s.lead * point.size + a % s.lead] = s.null_intercepts[a]
        value = _evaluate(s, True, known)
    _accept(s, False)
    if s.constrained:  # this step is a quadratic's only one; else it keeps all later ones feasible
        s.projecting = not s.quadratic
        _direction(s, value, True)
        assign(point.theta, 1.0, s.program.x, size)
        value, s.projecting, s.settled = _evaluate(s, not s.quadratic, False), 0, s.program.status
        if s.quadratic or s.penalty:
            return value + s.penalty
        _accept(s, False)
    previous, age, stalls, s.settled = np.inf, 0, 0, 0
    for _ in range(MOST_STEPS * (1 + 2 * s.softmax)):
        decrement, rounding = _direction(s, value, age == 0), 1e-14 * abs(value)
        stalls += previous <= decrement <= rounding
        if decrement <= accuracy * (abs(value) + 1e-6 * abs(s.null_value)) or stalls > 3 * (
            s.n_pairs > 0
        ):
            _move(s, 1.0)
            s.settled = 1
            return value - decrement / 2
        # Until the steps shrink fast, heavy tails can hide many times the gain that one promises.
        shrinking = decrement < 0.1 * previous < np.inf and not s.softmax
        near = (shrinking or decrement < 0.05 * abs(value)) and (
            s.quadratic > 0 or not known or previous < np.inf
        )
        hope = decrement * (2 if shrinking or s.quadratic else 10)
        if not decrement < np.inf or (near and value - hope > cutoff):
            _move(s, 0.0)
            return value
        # A Hessian is renewed once the gradients since the last have cost a third as much.
        renew = 3 * (age + 1) * _gradient_work(s) >= _hessian_work(s) or not s.self_concordant
        renew = renew and not s.quadratic and s.request.n_hessians + s.eliminates > 0
        # In a flat region the full step can be absurdly long.
        x, step = s.vectors[POINT], s.vectors[STEP]
        length = smaller(1.0, 100 * np.sqrt((1 + dot(x, x, size)) / dot(step, step, size)))
        length, trial, shortest = 1.0 if s.quadratic else length, np.inf, 1e-19 * length
        while length > shortest and (s.stop < RETURN or previous == np.inf):
            _move(s, length)
            trial = _evaluate(s, renew, False)
            if trial <= value - 1e-4 * length * decrement + rounding:
                break
            length, trial = length / 3, np.inf
        if trial == np.inf:
            previous = decrement
            break
        _accept(s, s.softmax > 0 or not renew or s.request.n_hessians + s.forgets < s.q)
        value, previous, age = trial, decrement, 0 if renew else age + 1
    # Rounding or a nearly flat direction has stopped it, but the gradient may still be small.
    steepness, enough = 0.0, TIE * abs(value) + 1e-14 * abs(s.null_value)
    for i in range(size):
        slope = s.vectors[SLOPE, i] * s.vectors[FREE, i]
        steepness += slope * slope / larger(_curvature(s, i // point.size, i % point.size), 1e-300)
    s.settled = (previous if s.constrained else steepness) <= enough
    s.doubtful = s.doubtful or not previous <= enough
    _move(s, 0.0)
    return value


@compiled
def _without_smoothing(s: State, value: float, cutoff: float) -> float:
    """The minimum of a loss with a kink, as the limit of its smoothed minima; left in SHARP.

    The minimum is convex in the width, so the line through two gives a lower bound at 0. The same
    line through the points gives each next start, and the answer.
    """
    request, size, bound = s.request, s.q * s.request.point.size, -np.inf
    theta, last, slack = request.point.theta, s.vectors[SHARP], TIE * value
    assign(last, 1.0, theta, size)
    while True:
        request.smoothing /= NARROWING
        found = _minimise(s, 1e-12, np.inf)
        bound, before, value = found - (value - found) / (NARROWING - 1), bound, found
        s.settled = abs(bound - before) <= slack or request.smoothing <= LEAST_WIDTH
        ends = s.settled or bound > cutoff or s.stop == RETURN
        for i in range(size):
            rest = (theta[i] - last[i]) / (NARROWING - 1 if ends else NARROWING)
            onward = smaller(larger(theta[i] + rest, s.vectors[LOWER, i]), s.vectors[UPPER, i])
            last[i], theta[i] = onward if ends else theta[i], onward
        if ends:
            return bound


@compiled
def _keep(s: State, fit: int) -> None:
    point, n = s.request.point, s.request.point.size
    fill(s.theta[fit], 0.0, s.q * s.m)
    for i in range(s.q * n):
        s.theta[fit, i // n * s.m + point.places[i % n]] = point.theta[i]


@compiled
def _keep_at_own_width(s: State, fit: int, value: float) -> None:
    """A quadratic model about a fit needs the minimum at the width that it will use."""
    point, size, settled = s.request.point, s.q * s.request.point.size, s.settled
    s.request.smoothing = width_at(s, value)
    _minimise(s, s.tie, np.inf)
    _keep(s, fit)
    assign(point.theta, 1.0, s.vectors[SHARP], size)
    s.settled = settled


@compiled
def refit(s: State, fit: int, accuracy: float, cutoff: float) -> None:
    """Minimise on the support of a fit, from its coefficients."""
    point, vectors = s.request.point, s.vectors
    gather(s, fit, point)
    n, s.request.smoothing = point.size, width_at(s, cutoff)
    for i in range(s.q * n):
        j = point.places[i % n]
        vectors[LOWER, i], vectors[UPPER, i], vectors[FREE, i] = s.lower[j], s.upper[j], 1.0
        point.theta[i] = smaller(larger(point.theta[i], s.lower[j]), s.upper[j])
    _centre(s, point.theta)
    # Where the curvature can vanish, a step's promise says little of the whole gain.
    hope = 0.0 if s.self_concordant else 0.02 * abs(cutoff)
    value = _minimise(s, accuracy, np.inf if s.smoothing else cutoff + hope)
    _keep(s, fit)
    if s.smoothing and s.settled >= 0:
        value = _without_smoothing(s, value, cutoff)
        if s.narrows and value < cutoff and s.stop < RETURN:
            _keep_at_own_width(s, fit, value)
    for i in range(n * s.bounded):  # a group that bounds hold at zero gives up its place
        s.chosen[fit, s.group_of[point.places[i]]] = s.group_of[point.places[i]] < s.n_forced
    for i in range(s.q * n * s.bounded):
        if point.theta[i]:
            s.chosen[fit, s.group_of[point.places[i % n]]] = 1.0
    s.values[fit], s.converged[fit] = larger(value, s.least), s.settled
    if s.constrained and s.n_fits:
        s.refitted = key_of(s, fit)
