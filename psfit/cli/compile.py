"""``psfit compile``."""

import time
import warnings
from argparse import Namespace
from itertools import product

import numpy as np
from scipy import sparse

from psfit import kernels
from psfit.estimators.classifier import SparseClassifier
from psfit.estimators.cox import SparseCox
from psfit.estimators.regressor import SparseRegressor
from psfit.estimators.solving import solve
from psfit.estimators.sparsifying import sparsify
from psfit.estimators.studies import fit_path
from psfit.kernels.arrays import STORED_TYPES
from psfit.problems.losses import LOSSES, NegativeBinomial
from psfit.problems.quadratic import QuadraticProblem
from psfit.solvers import BiCADMM, BranchAndBound


def run(args: Namespace) -> int:
    """Fit a tiny problem of each kind, which leaves its kernels in the cache."""
    if kernels.backend() != "numba":
        raise ValueError("there is nothing to compile with: install Numba, and unset PSFIT_KERNELS")
    from psfit.kernels.compiled.cache import cache_folder

    if not (folder := cache_folder()):
        raise ValueError("kernels cannot be kept: set NUMBA_CACHE_DIR to a folder you can write")
    began, rng = time.perf_counter(), np.random.default_rng(0)
    X, y = rng.normal(size=(60, 40)), rng.exponential(size=60)
    with warnings.catch_warnings(action="ignore"):
        _fits(X, y)
    for order, dtype in product("CF", STORED_TYPES):
        _passes(np.array(X, dtype, order=order))
    for pattern in ("unstructured", "per_output", "2:4"):
        sparsify(X.T, X.T @ X, 0.5, pattern=pattern, effort="low")
    kernels.sums_by_code(np.zeros(4, np.int32), np.ones((1, 4)), 1)
    kernels.genotype_sums(np.zeros(1, np.uint8), np.zeros(1, np.intp), np.ones((1, 4)))
    print(f"compiled in {time.perf_counter() - began:.0f} s, into {folder}")
    return 0


def _fits(X: np.ndarray, y: np.ndarray) -> None:
    classes = np.arange(len(y)) % 3
    for name, loss in LOSSES.items():
        if loss.classifies:
            for labels in (classes, classes > 0):
                SparseClassifier(2, loss=name, effort="low").fit(X, labels)
        elif loss.separable:
            SparseRegressor(2, loss=name, effort="low").fit(X, y)
    SparseRegressor(2, loss=NegativeBinomial(1.0), effort="low").fit(X, y)
    SparseCox(2, effort="low").fit(X, np.column_stack([y, classes > 0]))
    for solver in (BiCADMM(), BranchAndBound(node_limit=20)):
        SparseRegressor(10, l2=0.1, solver=solver).fit(X, y)
    SparseRegressor(3, solver="exact").fit(X[:, :9], y)
    fit_path(SparseRegressor(3, solver="exact"), X[:, :9], y)
    solve(QuadraticProblem(X.T @ X, -X.T @ y, k=2, bounds=(0, 1)))
    for index in (np.int32, np.int64):
        matrix = sparse.csc_array(X)
        matrix.indices, matrix.indptr = matrix.indices.astype(index), matrix.indptr.astype(index)
        SparseClassifier(2, effort="low", solver="bicadmm").fit(matrix, classes > 0)


def _passes(X: np.ndarray) -> None:
    """The kernels that only a large X calls for, on all of it and on a thread's share."""
    columns, some = np.arange(3), np.ones(3)
    for part in (X, X[:20]):
        n, shift = len(part), np.zeros(part.shape[1])
        kernels.dense_moments(part, shift, np.ones(n), np.ones(n))
        kernels.dense_products(part, shift, np.ones((2, n)))
        kernels.dense_times(part, shift, shift)
        kernels.picked_times(part, columns, some, np.ones((3, 2)))
        for out in (np.empty((n, 3)), np.empty((3, n)).T):
            kernels.gather(part, 0, columns, some, some, np.ones(n), out)
