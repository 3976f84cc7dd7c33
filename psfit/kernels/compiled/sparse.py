"""Products with compressed sparse matrices."""

from typing import Any

import numpy as np

from psfit.kernels import threads
from psfit.kernels.arrays import Floats, Indices
from psfit.kernels.compiled.jit import jit


def sparse_moments(X: Any, weights: Floats, values: Floats) -> Floats:
    def task(a: int, z: int) -> Floats:
        return _moments(X.indptr[a : z + 1], X.indices, X.data, weights, values)

    return np.hstack(threads.split(task, X.shape[1], len(X.data)))


@jit
def _moments(
    starts: Indices, rows: Indices, data: Floats, weights: Floats, values: Floats
) -> Floats:
    sums = np.empty((3, len(starts) - 1))
    for j in range(len(starts) - 1):
        first = second = product = 0.0
        for entry in range(starts[j], starts[j + 1]):
            i, x = rows[entry], data[entry]
            first += weights[i] * x
            second += weights[i] * x * x
            product += values[i] * x
        sums[0, j], sums[1, j], sums[2, j] = first, second, product
    return sums


def sparse_times(X: Any, coef: Floats) -> Floats:
    return _times(X.indptr, X.indices, X.data, coef, X.shape[0])


@jit
def _times(starts: Indices, rows: Indices, data: Floats, coef: Floats, n: int) -> Floats:
    out = np.zeros(n)
    for j in range(len(coef)):
        for entry in range(starts[j], starts[j + 1]):
            out[rows[entry]] += data[entry] * coef[j]
    return out


def sparse_transposed_times(X: Any, values: Floats) -> Floats:
    def task(a: int, z: int) -> Floats:
        return _transposed_times(X.indptr[a : z + 1], X.indices, X.data, values)

    return np.concatenate(threads.split(task, X.shape[1], len(X.data)))


@jit
def _transposed_times(starts: Indices, rows: Indices, data: Floats, values: Floats) -> Floats:
    out = np.empty(len(starts) - 1)
    for j in range(len(out)):
        total = 0.0
        for entry in range(starts[j], starts[j + 1]):
            total += data[entry] * values[rows[entry]]
        out[j] = total
    return out


def sparse_gram(left: Any, weights: Floats, right: Any) -> Floats:
    out = np.zeros((left.shape[1], right.shape[1]))

    def task(a: int, z: int) -> None:
        by_columns = left.indptr[a : z + 1], left.indices, left.data
        _gram(*by_columns, weights, right.indptr, right.indices, right.data, out[a:z])

    threads.split(task, len(out), len(left.data) * len(right.data) // max(1, len(weights)))
    return out


@jit
def _gram(
    left_starts: Indices,
    left_rows: Indices,
    left_data: Floats,
    weights: Floats,
    right_starts: Indices,
    right_columns: Indices,
    right_data: Floats,
    out: Floats,
) -> None:
    for j in range(len(out)):
        target = out[j]
        for entry in range(left_starts[j], left_starts[j + 1]):
            i = left_rows[entry]
            scale = weights[i] * left_data[entry]
            columns = right_columns[right_starts[i] : right_starts[i + 1]]
            data = right_data[right_starts[i] : right_starts[i + 1]]
            for other in range(len(columns)):
                target[np.uintp(columns[other])] += scale * data[other]
