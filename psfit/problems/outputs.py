"""Several outputs over one design matrix, seen as a matrix with a column for each coefficient."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from psfit.kernels.arrays import Floats, Indices
from psfit.kernels.lazy import cached_property
from psfit.problems.design import Design

# Up to this many entries, and columns, the features in view are kept as a plain array.
_SMALL_ENTRIES, _SMALL_COLUMNS = 1 << 17, 256


@dataclass(eq=False)
class OutputsDesign:
    """Column ``j * n_outputs + a`` is the coefficient of `base`'s column j for output a.

    A feature is then a group of columns, and solvers need know nothing of outputs. Arrays over
    the rows have the shape (outputs, n).
    """

    base: Design
    n_outputs: int
    #: The columns in view; None for all of them in order.
    columns: Indices | None = None

    def __post_init__(self) -> None:
        n, p = self.base.shape
        self.shape = n, p * self.n_outputs if self.columns is None else len(self.columns)
        self.device, self.reads = self.base.device, self.base.reads
        self.is_small = 0 < n * p <= _SMALL_ENTRIES and p <= _SMALL_COLUMNS
        self._columns = None if self.columns is None else self.device.put(self.columns)

    @cached_property
    def dense(self) -> Floats:
        """The standardised features, for a design that `is_small`."""
        return self.base.times(self.device.xp.eye(self.base.shape[1]))

    def select(self, columns: Indices, keep_as: str | None = None) -> "OutputsDesign":
        """See `Design.select`."""
        q = self.n_outputs
        features, outputs = np.divmod(columns if self.columns is None else self.columns[columns], q)
        if np.array_equal(q * features + outputs, (q * features[::q, None] + np.arange(q)).ravel()):
            return OutputsDesign(self.base.select(features[::q], keep_as), q)
        distinct, places = np.unique(features, return_inverse=True)
        columns = places * q + outputs
        return OutputsDesign(self.base.select(distinct, keep_as), q, columns)

    def of_rows(self, rows: Any) -> "OutputsDesign":
        """See `LocalObjective.of_rows`."""
        base: Any = self.base
        return OutputsDesign(base.of_rows(rows), self.n_outputs, self.columns)

    def times(self, coef: Floats) -> Floats:
        """Each output's linear predictor."""
        xp, table = self.device.xp, coef
        if self._columns is not None:
            table = xp.zeros(self.base.shape[1] * self.n_outputs)
            table[self._columns] = coef
        if not self.base.shape[1]:
            return xp.zeros((self.n_outputs, self.shape[0]))
        return xp.ascontiguousarray(self.base.times(table.reshape(-1, self.n_outputs)).T)

    def transposed_times(self, values: Floats) -> Floats:
        """The adjoint of `times`."""
        return self.picked(self.base.transposed_times(values).T.ravel())

    def picked(self, array: Floats) -> Floats:
        """The columns in view, from an array whose last axis has all of them."""
        return array if self._columns is None else array[..., self._columns]
