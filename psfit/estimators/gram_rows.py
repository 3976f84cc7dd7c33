"""Sums of products, turned into a few weighted rows that have the same sums.

The squared loss cannot tell those rows from the real ones, so every solver works on them.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import eigh, lapack, solve_triangular

from psfit.estimators.gpu_input import on_host
from psfit.kernels.arrays import Floats
from psfit.problems.checks import require_integer
from psfit.problems.matrices import real_numbers, require_aligned

# On a unit diagonal: a pivot below the first is rounding, and a factor is exact within the second.
_LEAST_PIVOT, _EXACT = 1e-13, 1e-10
# Entries that show more digits than this may still have been added up in single precision.
_MOST_DIGITS = 5
# Without y'y, the poorly known directions may add this many times what the others explain.
_UNSEEN = 3


@dataclass(frozen=True, eq=False)
class GramRows:
    """Rows for `fit`. X and y are frames where the sums were."""

    X: Any
    y: Any
    #: These add up to `n_samples`.
    weights: Floats
    n_samples: int


def rows_of(
    gram: Any, Xy: Any, *, n_samples: Any, yy: Any = None, X_mean: Any = None, y_mean: Any = None
) -> GramRows:
    """At most rank + 2 rows. `SparseRegressor.fit_gram` documents the arguments."""
    if np.ndim(n_samples) == 0 and np.asarray(n_samples).dtype.kind in "iuf" and n_samples % 1 == 0:
        n_samples = int(n_samples)
    require_integer("n_samples", n_samples)
    if (X_mean is None) != (y_mean is None):
        raise ValueError("the intercept needs both X_mean and y_mean, but only one is given")
    matrix, products = real_numbers("gram", on_host(gram)), real_numbers("Xy", on_host(Xy))
    if matrix.ndim != 2 or not 0 < len(matrix) == matrix.shape[1]:
        raise ValueError(f"gram must be the square matrix X'X, but has shape {matrix.shape}")
    p = len(matrix)
    if products.ndim not in (1, 2) or len(products) != p or not products.size:
        raise ValueError(f"Xy must have shape ({p},) or ({p}, outputs), not {products.shape}")
    require_aligned("gram", gram, {"Xy": Xy, "X_mean": X_mean})
    q = products.size // p
    if np.shape(yy) == (q, q):
        yy = real_numbers("yy", on_host(yy)).diagonal()
    squares = None if yy is None else _vector("yy", yy, q, "output")
    if not n_samples and matrix.any():
        raise ValueError("n_samples is 0, but gram is not zero. Give the number of rows in X")

    rows = _with_mean_zero(_root(matrix, products.reshape(p, q), squares))
    rows = rows * np.sqrt(len(rows) / n_samples) if n_samples else rows[:0]
    X, y = np.ascontiguousarray(rows[:, :p]), rows[:, p:]
    if X_mean is not None and n_samples:
        X += _vector("X_mean", X_mean, p, "column")
        y += _vector("y_mean", y_mean, q, "output")
    if isinstance(Xy, pd.DataFrame):
        y = pd.DataFrame(y, columns=Xy.columns)
    elif products.ndim == 1:
        y = pd.Series(y[:, 0], name=getattr(Xy, "name", None))
    if isinstance(gram, pd.DataFrame):
        X = pd.DataFrame(X, columns=gram.columns, copy=False)
    return GramRows(X, y, np.full(len(rows), n_samples / max(len(rows), 1)), n_samples)


def _root(gram: Floats, Xy: Floats, yy: Floats | None) -> Floats:
    """``[R Z]`` with ``R'R = gram``, ``R'Z = Xy`` and yy on the diagonal of ``Z'Z``."""
    diagonal = gram.diagonal()
    if len(bad := np.flatnonzero((diagonal <= 0) & gram.any(axis=0))):
        raise ValueError(
            f"gram is not positive semidefinite: column {bad[0]} has {diagonal[bad[0]]:g} on the "
            "diagonal, which should be its sum of squares. Pass X'X of centred data"
        )
    if len(bad := np.flatnonzero((diagonal == 0) & Xy.any(axis=1))):
        raise ValueError(f"Xy does not agree with gram: column {bad[0]} is zero in gram only")
    if yy is not None and (yy < 0).any():
        raise ValueError("yy is a sum of squares, and cannot be negative")
    lengths = np.sqrt(diagonal)
    scale = np.where(lengths > 0, lengths, 1.0)[:, None]
    unit, Xy = gram / scale / scale.T, Xy / scale
    skew = np.abs(unit - unit.T)
    if skew.max() > _EXACT and skew.max() > 2 * _rounding(gram, unit):
        i, j = np.unravel_index(skew.argmax(), skew.shape)
        raise ValueError(
            f"gram is not symmetric: it has {gram[i, j]:g} at [{i}, {j}] and {gram[j, i]:g} at "
            f"[{j}, {i}]. Pass X'X, with both of its triangles"
        )
    even = (unit + unit.T) / 2
    R, Z = _factored(even, Xy, yy) or _repaired(even, Xy, yy, _rounding(gram, unit))
    # The outputs' products with each other do not matter, so one row holds all their residuals.
    explained = (Z * Z).sum(axis=0)
    left = 0 * explained if yy is None else yy - explained
    left = np.sqrt(np.where(left > _LEAST_PIVOT * explained, left, 0))
    return np.block([[R * lengths, Z], [np.zeros(len(gram)), left]])


def _factored(unit: Floats, Xy: Floats, yy: Floats | None) -> tuple[Floats, Floats] | None:
    """R and Z by Cholesky's method with pivoting; None unless they give the sums back."""
    upper, order, rank, _ = lapack.dpstrf(unit, tol=_LEAST_PIVOT)
    kept, others = order[:rank] - 1, order[rank:] - 1
    R = np.empty((rank, len(unit)))
    R[:, order - 1] = np.triu(upper[:rank])
    Z = solve_triangular(R[:, kept], Xy[kept], trans="T") if rank else Xy[:0]
    spanned, explained = R[:, others], (Z * Z).sum(axis=0)
    total = explained if yy is None else yy
    exact = (
        (np.abs(unit[np.ix_(others, others)] - spanned.T @ spanned) <= _EXACT).all()
        and ((Xy[others] - spanned.T @ Z) ** 2 <= _LEAST_PIVOT * total).all()
        and (explained <= total * (1 + _EXACT)).all()
    )
    return (R, Z) if exact else None


def _repaired(
    unit: Floats, Xy: Floats, yy: Floats | None, rounding: float
) -> tuple[Floats, Floats]:
    """R and Z for a nearby matrix, if errors of `rounding` in the entries can explain the faults.

    Negative eigenvalues become zero, and then all rise until no model has a negative loss.
    """
    values, vectors = eigh(unit, driver="evd")
    allowed = 2 * rounding * np.sqrt(len(unit))  # independent errors move eigenvalues by less
    if values[0] < -allowed:
        raise ValueError(
            "gram is not positive semidefinite: as a correlation matrix it has the eigenvalue "
            f"{values[0]:.3g}, which rounding does not explain. Compute every entry from the same "
            f"rows, or multiply the diagonal by {1 - 1.1 * values[0]:.6g} or more"
        )
    values, along = np.maximum(values, 0)[:, None], vectors.T @ Xy
    if yy is None:
        known = values[:, 0] > allowed
        yy = (1 + _UNSEEN) * (along[known] ** 2 / values[known]).sum(axis=0)
    for shift in np.geomspace(1e-15, allowed, 50):
        roots = np.sqrt(values + shift)
        if (((along / roots) ** 2).sum(axis=0) <= yy * (1 + shift)).all():
            return roots * vectors.T, along / roots
    raise ValueError(
        "Xy and yy do not agree with gram: no rows have these sums, since some model would have a "
        "negative sum of squared residuals. Give X'X, X'y and y'y of the same centred rows, all "
        "as sums and not as means. If gram is from other rows, raise its diagonal a little"
    )


def _rounding(*forms: Floats) -> float:
    """The relative error of entries, from the fewest digits that any form of them shows."""
    for digits in range(2, _MOST_DIGITS):
        for form in forms:
            sample = np.abs(form[:: len(form) // 50 + 1])
            sample = sample[sample > 1e-300]
            shifted = sample / 10 ** (np.floor(np.log10(sample)) + 1 - digits)
            if (np.abs(shifted - shifted.round()) <= 1e-6 * shifted).all():
                return 10.0**-digits
    return 10.0**-_MOST_DIGITS


def _with_mean_zero(rows: Floats) -> Floats:
    """One more row, with the same sums of products.

    A reflection takes an added row of zeros to the direction in which all rows are equal.
    """
    root, totals = np.sqrt(len(rows) + 1), rows.sum(axis=0)
    return np.vstack([rows - totals / (root * (root - 1)), totals / root])


def _vector(name: str, values: Any, size: int, item: str) -> Floats:
    numbers = real_numbers(name, on_host(values)).ravel()
    if len(numbers) != size:
        raise ValueError(f"{name} must have {size} values, one for each {item}, not {len(numbers)}")
    return numbers
