"""Selection of the largest entries, and the bilinear step."""

import numpy as np

from psfit.kernels.arrays import TIE, Floats, Indices
from psfit.kernels.compiled.jit import jit


@jit
def _kth_largest(values: Floats, k: int) -> float:
    """The root of a min-heap of the k largest; most values cost one comparison."""
    heap = np.full(k, -np.inf)
    for value in values:
        if value > heap[0]:
            node = 0
            while 2 * node + 1 < k:
                child = 2 * node + 1
                if child + 1 < k and heap[child + 1] < heap[child]:
                    child += 1
                if heap[child] >= value:
                    break
                heap[node] = heap[child]
                node = child
            heap[node] = value
    return heap[0]


@jit
def _top_k(values: Floats, k: int) -> Indices:
    if k <= 0 or k >= len(values):
        return np.arange(min(max(k, 0), len(values)))
    edge = _kth_largest(values, k)
    slack = TIE * abs(edge) if np.isfinite(edge) else 0.0
    ties = k
    for value in values:
        ties -= value > edge + slack
    chosen = np.empty(k, np.intp)
    count = 0
    for j in range(len(values)):
        if values[j] > edge + slack or (ties > 0 and values[j] >= edge - slack):
            ties -= values[j] <= edge + slack
            chosen[count] = j
            count += 1
    return chosen[:count]


@jit
def l0_proximal(vector: Floats, starts: Indices, k: int) -> tuple[Floats, Floats]:
    lengths = np.zeros(len(starts) - 1)
    for group in range(len(lengths)):
        for j in range(starts[group], starts[group + 1]):
            lengths[group] += vector[j] * vector[j]
        lengths[group] = np.sqrt(lengths[group])
    kept, directions = np.zeros(len(vector)), np.zeros(len(vector))
    for group in _top_k(lengths, k):
        if lengths[group] > 0:
            for j in range(starts[group], starts[group + 1]):
                kept[j], directions[j] = vector[j], vector[j] / lengths[group]
    return kept, directions


@jit
def _shrink(
    w: Floats, s: Floats, threshold: float, starts: Indices, z: Floats
) -> tuple[float, float, float]:
    """Set ``z = soft(w + threshold s, threshold)``; return |z|_1, |z|_1 - z's and its slope."""
    total = gap = slope = 0.0
    for group in range(len(starts) - 1):
        squared = along = sign_squared = 0.0
        for j in range(starts[group], starts[group + 1]):
            z[j] = w[j] + threshold * s[j]
            squared += z[j] * z[j]
            along += z[j] * s[j]
            sign_squared += s[j] * s[j]
        length = np.sqrt(squared)
        share = 0.0
        if length > threshold:
            share, cosine = 1 - threshold / length, along / length
            total += length - threshold
            gap += (length - threshold) * (1 - cosine)
            slope += 2 * cosine - 1 - sign_squared * share - cosine * cosine * (1 - share)
        for j in range(starts[group], starts[group + 1]):
            z[j] *= share
    return total, gap, slope


@jit
def bilinear_step(
    w: Floats, s: Floats, v: float, ratio: float, starts: Indices
) -> tuple[Floats, float]:
    z = np.empty(len(w))
    threshold = lower = 0.0
    total, gap, slope = _shrink(w, s, threshold, starts, z)
    if gap <= v:
        return z, total - gap + v
    upper = ratio * (gap - v)
    # Newton's method inside a bracket. Without groups the equation is piecewise linear and
    # convex, so it ends on the root in a few steps.
    for _ in range(100):
        excess = ratio * (gap - v) - threshold
        if excess > 0:
            lower = threshold
        else:
            upper = threshold
        step = excess / (1 - ratio * slope)
        if abs(step) <= 1e-14 * threshold:
            break
        threshold = threshold + step if lower <= threshold + step <= upper else (lower + upper) / 2
        total, gap, slope = _shrink(w, s, threshold, starts, z)
    return z, total
