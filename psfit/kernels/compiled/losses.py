"""Row terms for code that is not compiled itself."""

import numpy as np

from psfit.kernels import calling
from psfit.kernels.arrays import Floats, Indices
from psfit.kernels.compiled.jit import jit
from psfit.kernels.compiled.row_losses import LogisticRows, logistic_each


def logistic_rows(y: Floats, eta: Floats) -> tuple[Floats, Floats, Floats]:
    value, slope, curvature = np.empty((3, len(y)))
    y, eta = np.ascontiguousarray(y, np.float64), np.ascontiguousarray(eta, np.float64)
    rows = LogisticRows(n=len(y), y=y, eta=eta, value=value, slope=slope, curvature=curvature)
    calling.run(logistic_each, rows)
    return value, slope, curvature


@jit
def running_totals(values: Floats, starts: Indices, backwards: bool) -> Floats:
    totals = values.copy()
    for group in range(len(starts) - 1):
        a, z = starts[group], starts[group + 1]
        for count in range(1, z - a):
            row = z - 1 - count if backwards else a + count
            before = row + 1 if backwards else row - 1
            for j in range(values.shape[1]):
                totals[row, j] += totals[before, j]
    return totals
