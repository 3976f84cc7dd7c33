"""Updating a tableau and scoring its moves."""

import numpy as np

from psfit.kernels.arrays import DEPENDENT, Floats, Indices
from psfit.kernels.compiled.jit import jit
from psfit.kernels.compiled.projection import first_best

# Columns scored together, so that their vectors stay in the first-level cache.
_CHUNK = 512


@jit
def _subtract(target: Floats, scale: float, source: Floats) -> None:
    for j in range(len(source)):
        target[j] -= scale * source[j]


@jit
def pivot_in(
    A: Floats,
    H: Floats,
    b: Floats,
    r: Floats,
    d: Floats,
    active: Indices,
    size: int,
    column: int,
    row: Floats,
) -> float:
    rest = A[size]
    for j in range(len(rest)):
        rest[j] = row[j]
    link = np.empty(size)
    for i in range(size):
        _subtract(rest, row[active[i]], A[i])
        link[i] = A[i, column]
    pivot = d[column]
    inverse = 1 / pivot
    step = r[column] * inverse
    for j in range(len(rest)):
        r[j] -= step * rest[j]
        d[j] -= rest[j] * rest[j] * inverse
        rest[j] *= inverse
    for i in range(size):
        _subtract(A[i], link[i], rest)
        _subtract(H[i], -link[i] * inverse, link)
        H[i, size] = H[size, i] = -link[i] * inverse
        b[i] -= step * link[i]
    H[size, size], b[size], active[size] = inverse, step, column
    r[column] = d[column] = 0.0
    return step * step * pivot / 2


@jit
def pivot_out(
    A: Floats, H: Floats, b: Floats, r: Floats, d: Floats, active: Indices, size: int, slot: int
) -> float:
    inverse, coef, row = 1 / H[slot, slot], b[slot], A[slot]
    for j in range(len(row)):
        r[j] += coef * inverse * row[j]
        d[j] += row[j] * row[j] * inverse
    for i in range(size):
        if i != slot:
            link = H[i, slot] * inverse
            _subtract(A[i], link, row)
            _subtract(H[i], link, H[slot, :size])
            b[i] -= link * coef
    last = size - 1
    moved = A[last]
    for j in range(len(row)):
        row[j] = moved[j]
    for i in range(size):
        H[slot, i] = H[last, i]
    for i in range(size):
        H[i, slot] = H[i, last]
    b[slot], active[slot] = b[last], active[last]
    return coef * coef * inverse / 2


@jit
def entry_gains(r: Floats, d: Floats, floor: Floats) -> Floats:
    gains = np.empty(len(r))
    for j in range(len(r)):
        gain = r[j] * r[j] / (2 * d[j])
        gains[j] = gain if d[j] > floor[j] else 0.0
    return gains


@jit
def _any_above(
    row: Floats, r: Floats, d: Floats, floor: Floats, inverse: float, step: float, bar: float
) -> bool:
    found = 0
    for j in range(len(r)):
        freed, pull = d[j] + row[j] * row[j] * inverse, r[j] + row[j] * step
        found |= (pull * pull > bar * freed) & (freed > floor[j])
    return found > 0


@jit
def trade_gains(
    A: Floats,
    H: Floats,
    b: Floats,
    r: Floats,
    d: Floats,
    floor: Floats,
    slots: Indices,
    least: float,
) -> Floats:
    gains = np.full(len(r), -np.inf)
    for start in range(0, len(r), _CHUNK):
        part = slice(start, start + _CHUNK)
        best, r_part, d_part, floor_part = gains[part], r[part], d[part], floor[part]
        for slot in slots:
            row, inverse = A[slot][part], 1 / H[slot, slot]
            step = b[slot] * inverse
            cost = b[slot] * step
            # Few trades help, and ruling the others out needs no division.
            if not _any_above(row, r_part, d_part, floor_part, inverse, step, cost + 2 * least):
                continue
            for j in range(len(row)):
                freed, pull = d_part[j] + row[j] * row[j] * inverse, r_part[j] + row[j] * step
                gain = (pull * pull / freed - cost) / 2
                counts = (freed > floor_part[j]) & (gain > best[j]) & (gain > least)
                best[j] = gain if counts else best[j]
    return gains


@jit
def best_partner(
    A: Floats,
    H: Floats,
    b: Floats,
    r: Floats,
    d: Floats,
    floor: Floats,
    slots: Indices,
    column: int,
    slack: float,
) -> int:
    gains = np.full(len(slots), -np.inf)
    for index, slot in enumerate(slots):
        link, inverse = A[slot, column], 1 / H[slot, slot]
        freed, pull = d[column] + link * link * inverse, r[column] + link * b[slot] * inverse
        if freed > floor[column]:
            gains[index] = (pull * pull / freed - b[slot] * b[slot] * inverse) / 2
    return slots[first_best(gains, slack)]


@jit
def condition_blocks(blocks: Floats, A: Floats, rows: Floats, starts: Indices) -> Floats:
    out = blocks.copy()
    for i in range(len(rows)):
        entry = 0
        for group in range(len(starts) - 1):
            for one in range(starts[group], starts[group + 1]):
                for other in range(starts[group], starts[group + 1]):
                    out[entry] -= rows[i, one] * A[i, other]
                    entry += 1
    return out


@jit
def block_gains(blocks: Floats, r: Floats, floor: Floats, starts: Indices, freed: Floats) -> Floats:
    gains = np.zeros(len(starts) - 1)
    widest = 0
    for group in range(len(gains)):
        widest = max(widest, starts[group + 1] - starts[group])
    block, rest = np.empty((widest, widest)), np.empty(widest)
    offset = 0
    for group in range(len(gains)):
        first, size = starts[group], starts[group + 1] - starts[group]
        for one in range(size):
            rest[one] = r[first + one]
            for other in range(one, size):
                total = blocks[offset + one * size + other]
                for i in range(len(freed)):
                    total += freed[i, first + one] * freed[i, first + other]
                block[one, other] = total
        offset += size * size
        for j in range(size):
            if block[j, j] > floor[first + j]:
                gains[group] += rest[j] * rest[j] / (2 * block[j, j])
                for one in range(j + 1, size):
                    link = block[j, one] / block[j, j]
                    rest[one] -= link * rest[j]
                    for other in range(one, size):
                        block[one, other] -= link * block[j, other]
    return gains


@jit
def group_exits(
    A: Floats, H: Floats, b: Floats, slots: Indices, starts: Indices
) -> tuple[Floats, Floats]:
    freed, lost = A[slots], b[slots]
    for group in range(len(starts) - 1):
        first, size = starts[group], starts[group + 1] - starts[group]
        block = np.empty((size, size))
        for one in range(size):
            for other in range(size):
                block[one, other] = H[slots[first + one], slots[first + other]]
        for j in range(size):
            floor, row = DEPENDENT * H[slots[first + j], slots[first + j]], freed[first + j]
            scale = block[j, j] ** -0.5 if block[j, j] > floor else 0.0
            row *= scale
            lost[first + j] *= scale
            for one in range(j + 1, size):
                link, target = block[j, one] * scale, freed[first + one]
                for column in range(len(row)):
                    target[column] -= link * row[column]
                lost[first + one] -= link * lost[first + j]
                for other in range(one, size):
                    block[one, other] -= link * block[j, other] * scale
    return freed, lost
