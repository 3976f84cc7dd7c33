"""A Cholesky factorisation that leaves out dependent columns, on a flat (n, n) array."""

import numpy as np

from psfit.kernels.records import Vector, compiled, tail
from psfit.kernels.request import add, dot


@compiled
def factorise(matrix: Vector, n: int, floor: Vector) -> int:
    """In place, on the lower triangle; gives how many pivots were at most their `floor`.

    The diagonal ends as its reciprocal, which is zero for those. A negative floor marks a row
    and column that are zero off the diagonal.
    """
    skipped = 0
    for i in range(n):
        row = tail(matrix, i * n)
        for j in range(i * (floor[i] >= 0)):
            if floor[j] >= 0:
                row[j] = (row[j] - dot(row, tail(matrix, j * n), j)) * matrix[j * n + j]
        pivot = row[i] - dot(row, row, i)
        row[i] = 1 / np.sqrt(pivot) if pivot > abs(floor[i]) else 0.0
        skipped += row[i] == 0
    return skipped


@compiled
def forward(factor: Vector, stride: int, n: int, x: Vector) -> float:
    """``x = inv(L) x``. Gives the squared length of what is left in the dependent columns."""
    left = 0.0
    for i in range(n):
        rest = x[i] - dot(tail(factor, i * stride), x, i)
        x[i] = rest * factor[i * stride + i]
        left += rest * rest if factor[i * stride + i] == 0 else 0.0
    return left


@compiled
def backward(factor: Vector, stride: int, n: int, x: Vector) -> None:
    """``x = inv(L') x``."""
    for i in range(n - 1, -1, -1):
        x[i] *= factor[i * stride + i]
        add(x, -x[i], tail(factor, i * stride), i)
