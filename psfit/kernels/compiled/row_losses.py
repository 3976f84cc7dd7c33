"""The built-in losses of a `Chunk`; `psfit.problems.losses` has their formulas.

Calls to exp and log do not vectorise and would be most of a small refit, so both are series here,
accurate to rounding.
"""

import math
import struct
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types

from psfit.kernels.arrays import LARGEST_EXPONENT, LEFT_CURVATURE
from psfit.kernels.compiled.records import builtin
from psfit.kernels.compiled.row_sums import Chunk
from psfit.kernels.records import (
    Integers,
    Record,
    Vector,
    compiled,
    larger,
    smaller,
    tail,
    vectorised,
)
from psfit.kernels.request import add, assign, fill

_DOUBLE, _WORD, _HALF_WORD = ir.DoubleType(), ir.IntType(64), ir.IntType(32)
_FUNCTION = types.float64(types.float64)
# An instruction without flags would get the right to be reordered.
_FUSED = ("contract",)


def exp(x: float) -> float:
    """Cut off at `LARGEST_EXPONENT`, and at -700."""
    return math.exp(min(max(x, -700.0), LARGEST_EXPONENT))


def log1p(x: float) -> float:
    """For x from 0 on. It keeps the digits of a small x."""
    return math.log1p(x)


def log(x: float) -> float:
    """For a positive x that is not subnormal."""
    return math.log(x)


def _polynomial(b: Any, x: Any, coefficients: list[float]) -> Any:
    """By Estrin's scheme, whose chains of dependent steps are short."""
    terms = [_DOUBLE(coefficient) for coefficient in coefficients]
    while len(terms) > 1:
        pairs = zip(terms[::2], terms[1::2], strict=False)
        joined = [b.fadd(low, b.fmul(high, x, flags=_FUSED), flags=_FUSED) for low, high in pairs]
        terms, x = joined + terms[2 * len(joined) :], b.fmul(x, x)
    return terms[0]


@builtin(exp, _FUNCTION)
def _exp(b: Any, x: Any) -> Any:
    """``2^n exp(x - n log 2)``, with the power of two written straight into its bits."""
    for test, limit in (("<", _DOUBLE(-700.0)), (">", _DOUBLE(LARGEST_EXPONENT))):
        x = b.select(b.fcmp_ordered(test, x, limit), limit, x)
    shift = _DOUBLE(1.5 * 2**52)  # adding it rounds to an integer, which lands in the last bits
    shifted = b.fadd(b.fmul(x, _DOUBLE(1 / math.log(2))), shift, flags=_FUSED)
    whole = b.fmul(b.fsub(shifted, shift, flags=_FUSED), _DOUBLE(math.log(2)), flags=_FUSED)
    series = _polynomial(
        b, b.fsub(x, whole, flags=_FUSED), [1 / math.factorial(i) for i in range(14)]
    )
    power = b.shl(b.add(b.bitcast(shifted, _WORD), _WORD(1023)), _WORD(52))
    return b.fmul(series, b.bitcast(power, _DOUBLE))


def _logarithm(b: Any, x: Any, less_one: Any) -> Any:
    """``n log 2 + 2 atanh((f - 1) / (f + 1))`` for ``x = 2^n f``, with f within sqrt(2) of 1."""
    bits, (least,) = b.bitcast(x, _WORD), struct.unpack("q", struct.pack("d", math.sqrt(0.5)))
    n = b.ashr(b.sub(bits, _WORD(least)), _WORD(52))
    f = b.bitcast(b.sub(bits, b.shl(n, _WORD(52))), _DOUBLE)
    above = b.select(b.icmp_signed("==", n, _WORD(0)), less_one, b.fsub(f, _DOUBLE(1.0)))
    ratio = b.fdiv(above, b.fadd(above, _DOUBLE(2.0)))
    series = _polynomial(b, b.fmul(ratio, ratio), [2 / odd for odd in range(1, 21, 2)])
    whole = b.fmul(b.sitofp(b.trunc(n, _HALF_WORD), _DOUBLE), _DOUBLE(math.log(2)))
    return b.fadd(whole, b.fmul(series, ratio))


builtin(log, _FUNCTION)(lambda b, x: _logarithm(b, x, b.fsub(x, _DOUBLE(1.0))))
builtin(log1p, _FUNCTION)(lambda b, x: _logarithm(b, b.fadd(x, _DOUBLE(1.0)), x))


@compiled
def rows_of(chunk: Chunk, a: int) -> tuple[Vector, Vector, Vector, Vector, Vector]:
    y, w = tail(chunk.y[a], chunk.first), tail(chunk.weights, chunk.first)
    return y, w, chunk.eta[a], chunk.slopes[a], chunk.curvatures[a]


@compiled
def share_terms(chunk: Chunk, count: int) -> int:
    assign(chunk.shared, 1 / count, chunk.curvatures[0], chunk.n)
    for a in range(1, chunk.q):
        add(chunk.shared, 1 / count, chunk.curvatures[a], chunk.n)
    return 0


@vectorised
def squared(chunk: Chunk) -> int:
    for a in range(chunk.q):
        (y, w, eta, slope, curvature), total = rows_of(chunk, a), 0.0
        for i in range(chunk.n):
            r = eta[i] - y[i]
            total, slope[i], curvature[i] = total + w[i] * r * r, w[i] * r, w[i]
        chunk.value += total / 2
    chunk.shared = chunk.curvatures[0]
    return 0


@vectorised
def huber(chunk: Chunk) -> int:
    delta = chunk.width
    for a in range(chunk.q):
        (y, w, eta, slope, curvature), total = rows_of(chunk, a), 0.0
        for i in range(chunk.n):
            r = eta[i] - y[i]
            clipped = smaller(larger(r, -delta), delta)
            total, slope[i] = total + w[i] * clipped * (r - clipped / 2), w[i] * clipped
            curvature[i] = w[i] * (1.0 if abs(r) <= delta else LEFT_CURVATURE * delta / abs(r))
        chunk.value += total
    return share_terms(chunk, chunk.q)


@vectorised
def poisson(chunk: Chunk) -> int:
    for a in range(chunk.q):
        (y, w, eta, slope, curvature), total = rows_of(chunk, a), 0.0
        for i in range(chunk.n):
            mean, count, weight = exp(eta[i]), y[i], w[i]
            total += weight * (count * (log(larger(count, 1e-300)) - eta[i]) + mean - count)
            slope[i], curvature[i] = weight * (mean - count), weight * mean
        chunk.value += total
    return share_terms(chunk, chunk.q)


@vectorised
def gamma(chunk: Chunk) -> int:
    for a in range(chunk.q):
        (y, w, eta, slope, curvature), total = rows_of(chunk, a), 0.0
        for i in range(chunk.n):
            excess, weight = log(larger(y[i], 1e-300)) - eta[i], w[i]
            ratio = exp(excess)
            total += weight * (ratio - excess - 1)
            slope[i], curvature[i] = weight * (1 - ratio), weight * ratio
        chunk.value += total
    return share_terms(chunk, chunk.q)


@vectorised
def _logistic(
    n: int, y: Vector, eta: Vector, value: Vector, slope: Vector, curvature: Vector
) -> None:
    for i in range(n):
        curvature[i] = exp(-abs(eta[i]))
    for i in range(n):
        odds, sign = curvature[i], 1 - 2 * y[i]
        wrong, likelier = sign * eta[i], 1 / (1 + odds)
        value[i] = log1p(odds) + larger(wrong, 0.0)
        slope[i] = sign * (likelier if wrong > 0 else odds * likelier)
        curvature[i] = odds * likelier * likelier


@vectorised
def logistic(chunk: Chunk) -> int:
    for a in range(chunk.q):
        (y, w, eta, slope, curvature), value, total = rows_of(chunk, a), chunk.column, 0.0
        _logistic(chunk.n, y, eta, value, slope, curvature)
        for i in range(chunk.n):
            weight = w[i]
            total = total + weight * value[i]
            slope[i] = weight * slope[i]
            curvature[i] = weight * curvature[i]
        chunk.value += total
    return share_terms(chunk, chunk.q)


class LogisticRows(Record):
    """Rows whose terms are wanted one by one."""

    n: int
    y: Vector
    eta: Vector
    value: Vector
    slope: Vector
    curvature: Vector


@compiled
def logistic_each(rows: LogisticRows) -> int:
    _logistic(rows.n, rows.y, rows.eta, rows.value, rows.slope, rows.curvature)
    return 0


@vectorised
def softmax(chunk: Chunk) -> int:
    """Sums leave out the leading class's 1, so that a confident row keeps its digits."""
    n, top, trailing, leaders, total = chunk.n, chunk.shared, chunk.column, chunk.product, 0.0
    assign(top, 1.0, chunk.eta[0], n)
    fill(trailing, 0.0, n)
    fill(leaders, -1.0, n)
    for a in range(1, chunk.q):
        eta = chunk.eta[a]
        for i in range(n):
            top[i] = larger(top[i], eta[i])
    for a in range(chunk.q):
        y, w, eta, odds, _ = rows_of(chunk, a)
        for i in range(n):
            odds[i] = exp(eta[i] - top[i])
        for i in range(n):
            below = eta[i] - top[i]
            total -= w[i] * y[i] * below
            trailing[i] += odds[i] if below < 0 else 0.0
            leaders[i] += 0.0 if below < 0 else 1.0
    w = tail(chunk.weights, chunk.first)
    for i in range(n):
        others = trailing[i] + leaders[i]
        total, trailing[i], leaders[i] = total + w[i] * log1p(others), others, 1 / (1 + others)
    for a in range(chunk.q):
        y, w, eta, slope, curvature = rows_of(chunk, a)
        for i in range(n):
            share, behind, weight = slope[i] * leaders[i], trailing[i] * leaders[i], w[i]
            rest = 1 - share if eta[i] < top[i] else behind
            slope[i], curvature[i] = weight * (-rest if y[i] > 0 else share), weight * share * rest
    chunk.value += total
    return share_terms(chunk, chunk.q - 1)


@vectorised
def squared_hinge(chunk: Chunk) -> int:
    for a in range(chunk.q):
        (y, w, eta, slope, curvature), total = rows_of(chunk, a), 0.0
        for i in range(chunk.n):
            sign, weight = 2 * y[i] - 1, w[i]
            short = larger(1 - sign * eta[i], 0.0)
            total, slope[i] = total + weight * short * short, -2 * weight * sign * short
            curvature[i] = 2 * weight if short > 0 else 0.0
        chunk.value += total
    return share_terms(chunk, chunk.q)


@vectorised
def hinge(chunk: Chunk) -> int:
    square = chunk.width * chunk.width
    for a in range(chunk.q):
        (y, w, eta, slope, curvature), total = rows_of(chunk, a), 0.0
        for i in range(chunk.n):
            sign, weight = 2 * y[i] - 1, w[i]
            short = 1 - sign * eta[i]
            root = np.sqrt(short * short + (4 * square + 1e-200))
            value = weight * (larger(short, 0.0) + 2 * square / (root + abs(short)))
            total, slope[i] = total + value, -sign * value / root
            curvature[i] = 2 * weight * square / (root * root * root)
        chunk.value += total
    return share_terms(chunk, chunk.q)


class Risks(Record):
    """`psfit.problems.losses.cox.RiskSets` for a chunk of all rows."""

    chunk: Chunk
    #: Whether a row enters late. If none does, the slots of the `Runs` are the steps.
    late: int
    #: For each row: its last slot in one run, and if `late` in another; and the step of its death.
    last: Integers
    other_last: Integers
    death: Integers
    #: For each slot: 0 if it is the first of a run and else 1, and if `late` its step and scratch.
    n_slots: int
    follows: Vector
    steps: Integers
    slots: Vector
    #: For each step, the weight of its deaths.
    n_steps: int
    deaths: Vector
    n_terms: int
    step_of: Integers
    gone: Vector
    mass: Vector
    #: Each row's weighted hazard, and each term's ``mass / denominator^2``.
    hazards: Vector
    squares: Vector
    #: Scratch, with an entry for each step and one more.
    at_risk: Vector
    dying: Vector
    to_risk: Vector
    to_dying: Vector

    @classmethod
    def of(cls, chunk: Chunk, sets: Any) -> "Risks":
        size, runs = len(sets.deaths), sets.runs
        follows, scratch = np.ones(runs.starts[-1]), np.empty((4, size + 1))
        follows[runs.starts[:-1]] = 0.0
        shared = ("death", "deaths", "step_of", "gone", "mass")
        late = {"late": 1, "steps": runs.steps, "slots": np.empty(len(follows) + 1)}
        return cls(
            chunk=chunk,
            last=runs.ends[0],
            other_last=runs.ends[-1],
            n_slots=len(follows),
            **({} if runs.steps is None else late),
            n_steps=size,
            follows=follows,
            n_terms=len(sets.gone),
            hazards=np.empty(len(sets.death)),
            squares=np.empty(len(sets.gone)),
            **{name: getattr(sets, name) for name in shared},
            **dict(zip(("at_risk", "dying", "to_risk", "to_dying"), scratch, strict=True)),
        )


@vectorised
def _totals(risks: Risks, values: Vector) -> None:
    """Each step's sums of `values` over its rows at risk, and dying."""
    at_risk = risks.at_risk
    dying = risks.dying
    last = risks.last
    death = risks.death
    size = risks.n_steps
    fill(at_risk, 0.0, size + 1)
    fill(risks.to_risk, 0.0, size + 1)
    fill(risks.to_dying, 0.0, size + 1)
    fill(dying, 0.0, size + 1)
    if risks.n_terms > size:
        for i in range(risks.chunk.n):
            dying[death[i]] += values[i]
    total, follows = 0.0, risks.follows
    if risks.late:
        slots, steps, other_last = risks.slots, risks.steps, risks.other_last
        fill(slots, 0.0, risks.n_slots + 1)
        for i in range(risks.chunk.n):
            slots[last[i]] += values[i]
            slots[other_last[i]] += values[i]
        for slot in range(risks.n_slots - 1, -1, -1):
            total += slots[slot]
            at_risk[steps[slot]] += total
            total *= follows[slot]
        return
    for i in range(risks.chunk.n):
        at_risk[last[i]] += values[i]
    for step in range(size - 1, -1, -1):
        total += at_risk[step]
        at_risk[step], total = total, total * follows[step]


@vectorised
def _spread(risks: Risks, sign: float, out: Vector) -> None:
    """Add each row's hazard times `to_risk` over its steps, less `to_dying` at its death."""
    to_risk, to_dying, follows, total = risks.to_risk, risks.to_dying, risks.follows, 0.0
    hazards, last, death = risks.hazards, risks.last, risks.death
    if risks.late:
        slots, steps, other_last = risks.slots, risks.steps, risks.other_last
        for slot in range(risks.n_slots):
            total = slots[slot] = total * follows[slot] + to_risk[steps[slot]]
        slots[risks.n_slots] = 0.0
        for i in range(risks.chunk.n):
            reach = slots[last[i]] + slots[other_last[i]]
            out[i] += sign * hazards[i] * (reach - to_dying[death[i]])
        return
    for step in range(risks.n_steps):
        total = to_risk[step] = total * follows[step] + to_risk[step]
    for i in range(risks.chunk.n):
        out[i] += sign * hazards[i] * (to_risk[last[i]] - to_dying[death[i]])


@vectorised
def cox(risks: Risks) -> int:
    chunk, hazards, total = risks.chunk, risks.hazards, 0.0
    y, w, eta, slope, curvature = rows_of(chunk, 0)
    for i in range(chunk.n):
        bounded = smaller(larger(eta[i], -LARGEST_EXPONENT), LARGEST_EXPONENT)
        hazards[i], total = w[i] * exp(bounded), total - w[i] * y[i] * bounded
    _totals(risks, hazards)
    for term in range(risks.n_terms):
        step, gone, mass = risks.step_of[term], risks.gone[term], risks.mass[term]
        denominator = risks.at_risk[step] - gone * risks.dying[step]
        total += mass * log(denominator / ((1 - gone) * risks.deaths[step]))
        risks.to_risk[step] += mass / denominator
        risks.to_dying[step] += gone * mass / denominator
        risks.squares[term] = mass / (denominator * denominator)
    fill(curvature, 0.0, chunk.n)
    _spread(risks, 1.0, curvature)
    for i in range(chunk.n):
        slope[i] = curvature[i] - w[i] * y[i]
    chunk.value, chunk.shared = total, curvature
    return 0


@vectorised
def risk_squares(risks: Risks) -> int:
    """`risk_means`, for ``product[0]`` as the product of `column` with itself."""
    chunk, hazards, at_risk, follows = risks.chunk, risks.hazards, risks.at_risk, risks.follows
    column, last, squares, total, mean = chunk.column, risks.last, risks.squares, 0.0, 0.0
    if risks.n_terms == risks.n_steps and not risks.late:
        fill(at_risk, 0.0, risks.n_steps + 1)
        for i in range(chunk.n):
            at_risk[last[i]] += hazards[i] * column[i]
        for step in range(risks.n_steps - 1, -1, -1):
            mean += at_risk[step]
            total, mean = total + squares[step] * mean * mean, mean if follows[step] else 0.0
    else:
        _weighted_totals(risks)
        for term in range(risks.n_terms):
            mean = (
                at_risk[risks.step_of[term]] - risks.gone[term] * risks.dying[risks.step_of[term]]
            )
            total += squares[term] * mean * mean
    chunk.product[0] -= total
    return 0


@vectorised
def _weighted_totals(risks: Risks) -> None:
    hazards, column, weighted = risks.hazards, risks.chunk.column, risks.chunk.eta[0]
    for i in range(risks.chunk.n):
        weighted[i] = hazards[i] * column[i]
    _totals(risks, weighted)


@vectorised
def risk_means(risks: Risks) -> int:
    """Take the outer products of the risk sets' means off the chunk's `product`."""
    at_risk, dying, to_risk, squares = risks.at_risk, risks.dying, risks.to_risk, risks.squares
    _weighted_totals(risks)
    if risks.n_terms == risks.n_steps:
        for step in range(risks.n_steps):
            to_risk[step] = squares[step] * at_risk[step]
    else:
        for term in range(risks.n_terms):
            step, gone = risks.step_of[term], risks.gone[term]
            mean = squares[term] * (at_risk[step] - gone * dying[step])
            to_risk[step] += mean
            risks.to_dying[step] += gone * mean
    _spread(risks, -1.0, risks.chunk.product)
    return 0
