"""Projections of whole matrices, without a sort, and the steps around them."""

from typing import Any

import numpy as np

from psfit.kernels import threads
from psfit.kernels.compiled.jit import jit
from psfit.kernels.reference_thresholds import DIGIT_BITS, SHORT_RUN, Flags, Singles

_LAST_DIGIT = (1 << DIGIT_BITS) - 1


@jit
def _keep(bits: Any, threshold: int, room: int, mask: Flags) -> None:
    edge, ties = np.int32(threshold), 0
    for i in range(len(bits)):
        mask[i] = bits[i] >= edge
        ties += bits[i] == edge
    i = len(bits)
    while ties > max(room, 0):
        i -= 1
        if bits[i] == edge:
            mask[i], ties = 0, ties - 1


@jit
def _long_runs(bits: Any, n: int, mask: Flags) -> None:
    """Bisection on the bits: its passes vectorise, unlike those of a quickselect."""
    for run in range(len(bits)):
        own, threshold, above = bits[run], 0, 0
        for bit in range(30, -1, -1):
            trial, count = np.int32(threshold | 1 << bit), 0
            for i in range(len(own)):
                count += own[i] >= trial
            if count < n:
                above = count
            else:
                threshold |= 1 << bit
                if count == n:
                    break
        _keep(own, threshold, n - above, mask[run])


@jit
def _short_runs(bits: Any, n: int, mask: Flags) -> None:
    """Runs are transposed a few at a time, so that the comparisons vectorise across them."""
    m, width = bits.shape[1], 256
    tile, ahead = np.zeros((m, width), np.int32), np.empty(width, np.int32)
    for first in range(0, len(bits), width):
        own, flags = bits[first : first + width], mask[first : first + width]
        for i in range(m):
            for run in range(len(own)):
                tile[i, run] = own[run, i]
        for i in range(m):
            ahead[:] = 0
            for other in range(m):
                earlier = np.int32(other < i)
                for run in range(width):
                    ahead[run] += tile[other, run] > np.int32(tile[i, run] - earlier)
            for run in range(len(own)):
                flags[run, i] = ahead[run] < n


def largest_in_runs(scores: Singles, n: int, m: int) -> Flags:
    bits = scores.view(np.int32).reshape(-1, m)
    mask, kernel = np.empty(bits.shape, np.uint8), _short_runs if m <= SHORT_RUN else _long_runs
    threads.split(lambda a, z: kernel(bits[a:z], n, mask[a:z]), len(bits), bits.size)
    return mask.reshape(scores.shape)


@jit
def _digit_counts(bits: Any, prefix: int, shift: int) -> Any:
    """Scores under another prefix go to spare counters, which saves a branch on each."""
    counts = np.zeros(_LAST_DIGIT + 1 + 256, np.int64)
    digits, high = np.empty(256, np.uint32), np.int32(prefix)
    for first in range(0, len(bits), len(digits)):
        own, matches = bits[first : first + len(digits)], 0
        for i in range(len(own)):
            head = np.int32(own[i] >> shift)
            digits[i] = head & _LAST_DIGIT if head >> DIGIT_BITS == high else _LAST_DIGIT + 1 + i
            matches += head >> DIGIT_BITS == high
        for i in range(len(own) if matches else 0):
            counts[digits[i]] += 1
    return counts[: _LAST_DIGIT + 1].astype(np.float64)


def digit_counts(scores: Singles, prefix: Any, shift: int) -> Any:
    bits, high = scores.view(np.int32).reshape(-1), int(prefix[0])
    parts = threads.split(lambda a, z: _digit_counts(bits[a:z], high, shift), len(bits), len(bits))
    return np.sum(parts, axis=0)


def above_threshold(scores: Singles, threshold: Any, room: Any) -> Flags:
    mask = np.empty(scores.size, np.uint8)
    _keep(scores.view(np.int32).reshape(-1), int(threshold[0]), int(room[0]), mask)
    return mask.reshape(scores.shape)


@jit
def _reflect(V: Singles, mask: Flags, centre: Singles, out: Singles) -> None:
    for i in range(V.shape[0]):
        for j in range(V.shape[1]):
            value = V[i, j]
            out[i, j] = (value if mask[i, j] else -value) - centre[i, j]


def reflect(V: Singles, mask: Flags, centre: Singles, out: Singles) -> None:
    threads.split(lambda a, z: _reflect(V[a:z], mask[a:z], centre[a:z], out[a:z]), len(V), V.size)


@jit
def _advance(
    V: Singles, mask: Flags, W0: Singles, step: Any, factors: Singles, move: Singles
) -> None:
    entering, staying = factors[0], factors[1]
    for i in range(V.shape[0]):
        for j in range(V.shape[1]):
            kept, old, enters, stays = mask[i, j], V[i, j], entering[j], staying[j]
            new = old + step * (W0[i, j] + move[i, j] - (old if kept else np.float32(0)))
            V[i, j], move[i, j] = new, abs(new) * (stays if kept else enters)


def advance(
    V: Singles, mask: Flags, W0: Singles, step: float, factors: Singles, move: Singles
) -> None:
    def rows(a: int, z: int) -> None:
        _advance(V[a:z], mask[a:z], W0[a:z], np.float32(step), factors, move[a:z])

    threads.split(rows, len(V), V.size)
