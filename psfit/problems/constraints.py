"""Constraints beside the limit on features: linear ones, and limits within sets of features."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from psfit.kernels.arrays import Floats, Indices, Mask
from psfit.problems.checks import group_numbers, require_integer

# An entry swamps its row if it is this many times the row's lower quartile.
_SPREAD = 30


@dataclass(frozen=True, eq=False)
class Linear:
    """``lower <= matrix @ x <= upper``, for a matrix of shape (constraints, columns)."""

    matrix: Floats
    lower: Floats
    upper: Floats

    @classmethod
    def of(cls, constraints: Any, size: int) -> "Linear | None":
        """From one or several of SciPy's `LinearConstraint`; None if there are none."""
        if constraints is None:
            return None
        listed = list(constraints) if isinstance(constraints, list | tuple) else [constraints]
        parts = [_rows_of(each, size) for each in listed]
        return cls(*map(np.concatenate, zip(*parts, strict=True))) if parts else None

    @classmethod
    def empty(cls, size: int) -> "Linear":
        return cls(np.zeros((0, size)), np.zeros(0), np.zeros(0))

    def take(self, columns: Indices) -> "Linear":
        """With every other entry of x at zero."""
        return replace(self, matrix=self.matrix[:, columns])

    def tamed(self, factor: Floats) -> Floats:
        """`factor`, lowered for any column that would swamp a row of ``matrix * factor``.

        A column with almost no variance, such as cash among stocks, has a huge factor. A large
        entry of the matrix itself is meant, so no factor falls below a usual one.
        """
        sizes, own = np.abs(self.matrix) * factor, factor
        for row in sizes[sizes.any(axis=1)]:
            used = row > 0
            most = _SPREAD * np.quantile(row[used], 0.25, method="lower")
            usual = np.quantile(factor[used], 0.25, method="lower")
            own = np.minimum(own, np.maximum(factor * most / np.maximum(row, most), usual))
        return own

    def rescaled(self, factor: Floats) -> "Linear":
        """For ``x / factor``. Each row's largest entry is 1, but for columns that swamp it."""
        largest = np.abs(self.matrix * self.tamed(factor)).max(axis=1, initial=0.0)
        largest[largest == 0] = 1.0
        matrix = self.matrix * factor / largest[:, None]
        return Linear(matrix, self.lower / largest, self.upper / largest)


def _rows_of(constraint: Any, size: int) -> tuple[Floats, Floats, Floats]:
    from scipy.optimize import LinearConstraint

    if not isinstance(constraint, LinearConstraint):
        raise ValueError(
            f"constraints must be a list of scipy.optimize.LinearConstraint, not {constraint!r:.60}"
        )
    given = constraint.A.toarray() if sparse.issparse(constraint.A) else constraint.A
    matrix = np.array(given, np.float64, ndmin=2)
    lower, upper = (np.zeros(len(matrix)) + side for side in (constraint.lb, constraint.ub))
    if matrix.shape[1] != size:
        raise ValueError(
            f"a constraint has {matrix.shape[1]} columns, but there are {size} coefficients"
        )
    if not np.isfinite(matrix).all() or np.isnan([lower, upper]).any():
        raise ValueError("a constraint contains NaN, or infinity in its matrix")
    if (impossible := (lower > upper) | (lower == np.inf) | (upper == -np.inf)).any():
        row = impossible.argmax()
        raise ValueError(f"a constraint is infeasible: it has lb={lower[row]} and ub={upper[row]}")
    return matrix, lower, upper


@dataclass(frozen=True, eq=False)
class Limits:
    """A model holds at most ``most[label]`` of the features with each of the `labels`."""

    labels: Indices
    most: Indices

    @classmethod
    def of(cls, group_limits: Any, size: int) -> "Limits | None":
        """From a user's ``(labels, most)``. A label that a dict leaves out has no limit."""
        if group_limits is None:
            return None
        if not (isinstance(group_limits, list | tuple) and len(group_limits) == 2):
            raise ValueError(
                "group_limits must be a pair: a label for each column, and the most with each label"
            )
        given, most = group_limits
        labels = group_numbers("group_limits[0]", given, size)
        names = list(dict.fromkeys(given if np.iterable(given) else [given]))
        if not isinstance(most, Mapping):
            most = dict.fromkeys(names, most)
        if unknown := [name for name in most if name not in names]:
            raise ValueError(f"group_limits has a limit for {unknown[0]!r}, which labels no column")
        for limit in most.values():
            require_integer("each of group_limits", limit)
        return cls(labels, np.array([min(most.get(name, size), size) for name in names], np.intp))

    def take(self, places: Indices) -> "Limits":
        return replace(self, labels=self.labels[places])

    def room(self, taken: Indices) -> Indices:
        """How many more with each label fit beside those `taken`."""
        return self.most - np.bincount(self.labels[taken], minlength=len(self.most))

    def admitted(self, ranked: Indices) -> Mask:
        """Which of these fit, if each is taken in turn."""
        labels = self.labels[ranked]
        order = np.argsort(labels, kind="stable")
        earlier = np.empty_like(order)
        earlier[order] = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
        return earlier < self.most[labels]
