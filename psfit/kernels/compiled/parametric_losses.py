"""The built-in losses of a `Chunk` that have settings or parameters of their own.

`psfit.problems.losses` has their formulas.
"""

import numpy as np

from psfit.kernels.arrays import LARGEST_EXPONENT, LEAST_GAP, STIRLING, STIRLING_FROM
from psfit.kernels.compiled.row_losses import exp, log, log1p, rows_of, share_terms
from psfit.kernels.compiled.row_sums import Chunk
from psfit.kernels.records import Record, Vector, compiled, larger, vectorised

_S1, _S3, _S5, _S7, _S9, _S11 = STIRLING


class Tallied(Record):
    """A chunk, with the distinct targets of all `n_rows` and the total weight of each."""

    chunk: Chunk
    n_rows: int
    n_values: int
    values: Vector
    totals: Vector
    #: Room for three numbers more than there are parameters.
    scratch: Vector


@vectorised
def quantile(chunk: Chunk) -> int:
    rest, width = 1 - chunk.constants[0], chunk.width * chunk.constants[1]
    square = width * width
    for a in range(chunk.q):
        (y, w, eta, slope, curvature), total = rows_of(chunk, a), 0.0
        for i in range(chunk.n):
            r, weight = y[i] - eta[i], w[i]
            root = np.sqrt(r * r + (4 * square + 1e-200))
            above, inverse = larger(r, 0.0) + 2 * square / (root + abs(r)), 1 / root
            total, slope[i] = total + weight * (above - rest * r), weight * (rest - above * inverse)
            curvature[i] = 2 * weight * square * inverse / (root * root)
        chunk.value += total
    return share_terms(chunk, chunk.q)


@vectorised
def tweedie(chunk: Chunk) -> int:
    down, up = chunk.constants[0] - 1, 2 - chunk.constants[0]
    for a in range(chunk.q):
        (y, w, eta, slope, curvature), total = rows_of(chunk, a), 0.0
        for i in range(chunk.n):
            amount, weight = y[i], w[i]
            falling, rising = amount * exp(-down * eta[i]), exp(up * eta[i])
            least = amount * exp(-down * log(larger(amount, 1e-100)))
            total += weight * (up * falling + down * rising - least)
            slope[i] = weight * (rising - falling)
            curvature[i] = weight * (down * falling + up * rising)
        chunk.value += total / (down * up)
    return share_terms(chunk, chunk.q)


@vectorised
def _half_deviance(chunk: Chunk, alpha: float) -> tuple[float, float]:
    """Of the negative binomial. Gives its two derivatives in ``log(alpha)``."""
    size, first, second = 1 / alpha, 0.0, 0.0
    for a in range(chunk.q):
        (y, w, eta, slope, curvature), total = rows_of(chunk, a), 0.0
        for i in range(chunk.n):
            mean, count, weight = exp(eta[i]), y[i], w[i]
            inverse, spread = 1 / (1 + alpha * mean), 1 + alpha * count
            logs, own = (
                size * (log1p(alpha * count) - log1p(alpha * mean)),
                (mean - count) * inverse,
            )
            total += weight * (count * log(larger(count, 1e-100) / (mean + 1e-100)) - spread * logs)
            first += weight * (logs + own)
            second -= weight * (logs + own * (alpha * mean * inverse + 1 / spread))
            slope[i], curvature[i] = weight * own, weight * mean * inverse * spread * inverse
        chunk.value += total
    share_terms(chunk, chunk.q)
    return first, second


@compiled
def negative_binomial(chunk: Chunk) -> int:
    _half_deviance(chunk, chunk.constants[0])
    return 0


@compiled
def _stirling(x: float) -> tuple[float, float, float]:
    value = slope = bend = 0.0
    while x < STIRLING_FROM:
        step, product = log1p(1 / x), x * (x + 1)
        value, slope = value + (x + 0.5) * step - 1, slope + step - (x + 0.5) / product
        bend, x = bend + 0.5 / (product * product), x + 1
    u = 1 / (x * x)
    value += (_S1 + u * (_S3 + u * (_S5 + u * (_S7 + u * (_S9 + u * _S11))))) / x
    slope -= u * (
        _S1 + u * (3 * _S3 + u * (5 * _S5 + u * (7 * _S7 + u * (9 * _S9 + u * 11 * _S11))))
    )
    return value, slope, bend + u * (2 * _S1 + u * (12 * _S3 + u * (30 * _S5 + u * 56 * _S7))) / x


@compiled
def negative_binomial_with_parameters(rows: Tallied) -> int:
    chunk = rows.chunk
    alpha, rest = exp(chunk.parameters[0]) + 1e-100, chunk.rest
    slope, bend = _half_deviance(chunk, alpha)
    slope, bend, size = rest[0, 0] + slope, rest[1, 0] + bend, 1 / alpha
    if chunk.first + chunk.n == rows.n_rows:
        (base, base_slope, base_bend), floor = _stirling(size), chunk.constants[1] * size
        for i in range(rows.n_values):
            count, total = rows.values[i], rows.totals[i]
            part, (own, own_slope, own_bend) = count / (size + count), _stirling(size + count)
            fall = size * (base_slope - own_slope)
            chunk.value += total * (log1p(alpha * count) / 2 + base - own + floor)
            slope += total * (part / 2 - fall - floor)
            bend += total * (part * (1 - part) / 2 + fall + floor)
            bend += total * size * size * (base_bend - own_bend)
        bend = larger(bend, abs(slope))
    rest[0, 0], rest[1, 0] = slope, bend
    return 0


@vectorised
def _between_thresholds(chunk: Chunk) -> None:
    """Given how far each row is past its upper threshold in `column`, and its lower in `product`.

    Those two become the row's part in its own gap's `rest`, and eta the upper one's share of the
    curvature.
    """
    _, w, eta, slope, curvature = rows_of(chunk, 0)
    over, under, total = chunk.column, chunk.product, 0.0
    for i in range(chunk.n):
        total += w[i] * larger(larger(over[i], under[i]) - LARGEST_EXPONENT, 0.0)
        over[i] = exp(larger(over[i], -LARGEST_EXPONENT))
        under[i] = exp(larger(under[i], -LARGEST_EXPONENT))
    for i in range(chunk.n):
        total += w[i] * log1p(over[i] + under[i] + over[i] * under[i])
    for i in range(chunk.n):
        x, z, weight = over[i], under[i], w[i]
        not_up, not_down = 1 / (1 + x), 1 / (1 + z)
        up, down = x * not_up, z * not_down
        both = up * not_up + down * not_down
        upper = up * not_up / both
        eta[i], slope[i], curvature[i] = upper, weight * (up - down), weight * both
        over[i], under[i] = weight * (upper * (up - down) - up), weight * upper * down * not_down
    chunk.value += total


@vectorised
def _gap_terms(chunk: Chunk, gap: int) -> None:
    y, _, upper, _, _ = rows_of(chunk, 0)
    column, slopes, bends = chunk.columns[gap], chunk.column, chunk.product
    own, slope, bend = gap + 1.0, 0.0, 0.0
    for i in range(chunk.n):
        inside = 1.0 if y[i] == own else 0.0
        column[i] = (-1.0 if y[i] > own else 0.0) - inside * upper[i]
        slope, bend = slope + inside * slopes[i], bend + inside * bends[i]
    chunk.rest[0, gap] += slope
    chunk.rest[1, gap] += bend


@compiled
def ordinal_with_parameters(rows: Tallied) -> int:
    chunk, cuts = rows.chunk, rows.scratch
    gaps, count = chunk.parameters, chunk.n_parameters
    cuts[0], cuts[1], cuts[count + 2] = -1e300, 0.0, 1e300
    for gap in range(count):
        cuts[gap + 2] = cuts[gap + 1] + gaps[gap]
    y, _, eta, _, _ = rows_of(chunk, 0)
    over, under = chunk.column, chunk.product
    for i in range(chunk.n):
        over[i], under[i] = eta[i] - cuts[int(y[i]) + 1], cuts[int(y[i])] - eta[i]
    _between_thresholds(chunk)
    for gap in range(count):
        _gap_terms(chunk, gap)
    for i in range(rows.n_values * (chunk.first == 0)):
        gap, total = int(rows.values[i]) - 1, rows.totals[i]
        if 0 <= gap < count:
            inside = larger(gaps[gap], LEAST_GAP)
            odds, beyond = 1 / np.expm1(inside), gaps[gap] - inside
            bend = odds * (1 + odds)
            chunk.value += total * (log1p(odds) + beyond * (bend * beyond / 2 - odds))
            chunk.rest[0, gap] += total * (bend * beyond - odds)
            chunk.rest[1, gap] += total * bend
    return share_terms(chunk, 1)
