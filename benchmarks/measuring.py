"""Timing, scoring and printing, shared by the benchmarks."""

import os
import time
from pathlib import Path
from statistics import median

import numpy as np
from scipy import sparse
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.preprocessing import scale

from psfit import SparseClassifier, SparseRegressor

ESTIMATORS = {"squared": SparseRegressor, "logistic": SparseClassifier}


def timed(run, repeats=5, warm=True):
    """The median seconds of `run`, after one untimed call if `warm`, and its result."""
    if warm:
        run()
    seconds = []
    for _ in range(repeats):
        began = time.perf_counter()
        result = run()
        seconds.append(time.perf_counter() - began)
    return median(seconds), result


def objective(X, y, coef, loss, l2):
    """The objective of the support of `coef` after an exact refit by scikit-learn."""
    chosen = X[:, np.flatnonzero(coef)]
    Z, n = scale(chosen.toarray() if sparse.issparse(chosen) else chosen), len(y)
    if loss == "squared":
        fit = (Ridge(n * l2) if l2 else LinearRegression()).fit(Z, y)
        value = np.mean((y - fit.predict(Z)) ** 2) / 2
    else:
        fit = LogisticRegression(C=1 / (n * l2), solver="newton-cholesky", tol=1e-12).fit(Z, y)
        value = log_loss(y, fit.predict_proba(Z))
    return value + l2 / 2 * np.sum(fit.coef_**2)


def above(value, best):
    return f"{round(100 * (value / best - 1), 2) + 0:.2f}%"


def data_folder():
    """The folder of public data sets, or None after saying that it is missing."""
    folder = os.environ.get("PSFIT_DATA")
    if folder and Path(folder).is_dir():
        return Path(folder)
    print("Real data skipped: set PSFIT_DATA to the folder of public data sets.\n")
    return None


def load(name):
    with np.load(data_folder() / f"{name}.npz") as file:
        if "X" in file:
            return file["X"], file["y"]
        parts = file["data"], file["indices"], file["indptr"]
        return sparse.csr_matrix(parts, shape=tuple(file["shape"]), dtype=float), file["y"]


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*names):
    row(*names)
    print("|" + "---|" * len(names))
