"""The perspective relaxation of a node under linear constraints, by the active-set method.

With z_j in [0, 1] for a free variable's part in the support, the relaxation has ``d x^2 / 2z``,
``min_size z <= |x| <= bound z`` and ``sum(z) <= slots``. Give that sum the price p, and minimise
z out: what is left is linear up to the knot ``clip(sqrt(2p/d), min_size, bound)``, where z
reaches 1, and ``d x^2 / 2 + p`` beyond it. The price is then sought at which z fills the slots.
"""

import numpy as np

from psfit.kernels.active_set import SOLVED, UNSETTLED, Program, minimise
from psfit.kernels.records import Matrix, Record, Vector, compiled, larger, smaller
from psfit.kernels.request import dot

# Prices that are tried, until what is left to gain is this share of the way to the cutoff.
_PRICES, _ACCURACY = 8, 0.1


class Relaxation(Record):
    """The program's Hessian is without the diagonal d, which is its `curvature`."""

    program: Program
    box: Matrix
    min_size: Vector
    #: By variable: -1 if it is out, 0 if it is inside, and else its share of its group's slot.
    shares: Vector
    slots: int
    cutoff: float

    #: The program's value at the last price, less the price of the slots, and each z.
    value: float
    filled: Vector
    #: The objective is nowhere below `constant` less the `gains` of the variables in a support.
    constant: float
    gains: Vector


@compiled
def _pose(s: Relaxation, p: Program, price: float) -> None:
    for j in range(p.n):
        d, own = p.curvature[j], price * s.shares[j]
        for side in range(2):
            bound, knot, slope = s.box[side, j] if s.shares[j] >= 0 else 0.0, 0.0, 0.0
            if s.shares[j] > 0 and bound:
                knot = np.sqrt(2 * own / d) if d else np.inf
                knot = smaller(larger(knot, s.min_size[j]), abs(bound))
                slope = d * knot / 2 + own / knot if 0 < knot < np.inf else 0.0
            p.box[side, j], p.knots[side, j], p.slopes[side, j] = bound, knot, slope
        if s.shares[j] == 0 and s.min_size[j]:  # a bound, if it has only one side
            if not s.box[0, j]:
                p.box[0, j] = s.min_size[j]
            elif not s.box[1, j]:
                p.box[1, j] = -s.min_size[j]


@compiled
def _evaluate(s: Relaxation, p: Program, price: float) -> float:
    """Set `value`, `filled` and `constant`. Gives by how much z exceeds the slots."""
    excess, s.value, s.constant = -float(s.slots), -price * s.slots, 0.0
    for j in range(p.n):
        size, side, s.filled[j] = abs(p.x[j]), 1 if p.x[j] > 0 else 0, 0.0
        if size:
            square = p.x[j] * dot(p.hessian[j], p.x, p.n) / 2
            s.constant -= square
            s.value += square + p.linear[j] * p.x[j]
            if size < p.knots[side, j]:
                s.filled[j] = size / p.knots[side, j]
                s.value += p.slopes[side, j] * size
            else:
                s.filled[j] = 1.0
                s.value += p.curvature[j] * size * size / 2 + price * s.shares[j]
            excess += s.shares[j] * s.filled[j]
    return excess


@compiled
def _balanced(s: Relaxation, p: Program) -> float:
    """The price at which z would fill the slots if x stayed as it is, but for any bounds."""
    price = np.inf
    for _ in range(6):
        total, left = 0.0, float(s.slots)
        for j in range(p.n):
            if s.shares[j] > 0 and p.x[j]:
                worth = p.curvature[j] * p.x[j] * p.x[j] / (2 * s.shares[j])
                if worth > price:
                    left -= s.shares[j]
                else:
                    total += s.shares[j] * np.sqrt(worth)
        before, price = price, total * total / (left * left) if left > 0 else 0.0
        if price == before or not price:
            break
    return price


@compiled
def _take_gains(s: Relaxation, p: Program) -> None:
    """From the Lagrangian's tangent at x, which is a valid bound wherever x is."""
    size = 0.0
    for i in range(p.r):
        bound = p.row_box[1 if p.multipliers[i] > 0 else 0, i]
        if p.multipliers[i]:
            s.constant -= p.multipliers[i] * bound
            size += abs(p.multipliers[i]) + abs(bound)
    for j in range(p.n):  # a vast x must not make the slope that drove it there pass for rounding
        if p.x[j]:
            size += smaller(abs(p.x[j]), abs(p.linear[j]) + s.min_size[j] + 1e-4 * abs(p.x[j]))
    for j in range(p.n):
        d, slope = p.curvature[j], p.gradient[j]
        s.gains[j] = -np.inf if s.min_size[j] else 0.0
        for side in range(2):
            bound, descent = abs(s.box[side, j]), slope * (1 - 2 * side)
            if bound == np.inf and not d and descent < 1e-11 * (size + abs(p.linear[j])):
                descent = smaller(descent, 0.0)  # rounding would make the gain infinite
            best = descent / d if d else 1e100 * (descent > 0)
            best = smaller(larger(best, s.min_size[j]), bound)
            if bound:
                s.gains[j] = larger(s.gains[j], best * (descent - d * best / 2))


@compiled
def relax(s: Relaxation) -> int:
    """From the program's x."""
    p, low, high, at_low, at_high = s.program, 0.0, np.inf, 0.0, 0.0
    price, p.work = _balanced(s, p), 0.0
    for turn in range(_PRICES):
        _pose(s, p, price)
        minimise(p)
        excess = _evaluate(s, p, price)
        if turn and p.status != SOLVED:  # it was feasible at the last price, so it still is
            p.status = UNSETTLED
        balanced = abs(excess) <= 1e-9 or (excess < 0 and not price)
        if p.status != SOLVED or s.value >= s.cutoff or balanced:
            break
        if excess > 0:
            low, at_low = price, excess
        else:
            high, at_high = price, excess
        distance, guess = smaller(s.cutoff - s.value, abs(s.value)), _balanced(s, p)
        if at_low and at_high:
            root = (np.sqrt(high) * at_low - np.sqrt(low) * at_high) / (at_low - at_high)
            guess = root * root
        elif not low < guess < high:
            guess = larger(4 * low, distance / excess) if at_low else high / 4
        if abs(excess * (guess - price)) < _ACCURACY * distance:
            break
        price = guess
    _take_gains(s, p)
    return 0
