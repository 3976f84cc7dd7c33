"""Timing, scoring and printing, shared by the benchmarks."""

import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
from scipy import sparse
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.preprocessing import scale

from benchmarks.pages import DOCS
from psfit import SparseClassifier, SparseRegressor

ESTIMATORS = {"squared": SparseRegressor, "logistic": SparseClassifier}
# `python -m benchmarks` sets these for the process that runs a section.
QUICK = bool(os.environ.get("BENCH_QUICK"))
THREADS = int(os.environ.get("BENCH_THREADS", 1))
PATIENCE = float(os.environ.get("BENCH_PATIENCE", 1))


def sized(full, quick):
    """A section's own setting, or a smaller one under --quick."""
    return quick if QUICK else full


def figure(value):
    """Three digits, without an exponent."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


class Times(list):
    """The seconds of each run. They print as the median, with the least and the most."""

    @property
    def median(self):
        return median(self)

    def __str__(self):
        unit, per_second = ("ms", 1e3) if self.median < 0.1 else ("s", 1)
        middle, low, high = (figure(per_second * s) for s in (self.median, min(self), max(self)))
        return f"{middle} {unit} ({f'{low}-{high}' if len(self) > 1 else 'once'})"


def repeated(run, repeats=5, warm=True, clock=time.perf_counter):
    """The `Times` of `run`, after one untimed call if `warm`, and its result."""
    if warm:
        run()
    times = Times()
    for _ in range(repeats):
        began = clock()
        result = run()
        times.append(clock() - began)
    return times, result


def timed(run, repeats=5, warm=True):
    """Like `repeated`, with the median seconds alone."""
    times, result = repeated(run, repeats, warm)
    return times.median, result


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


def verdict(target, reached):
    return f"{target}: {'met' if reached else 'missed'}"


def data_folder():
    return Path(os.environ["PSFIT_DATA"])


def picture(name):
    """Where to save a plot: among the docs' plots, or under --quick in a temporary folder."""
    if not QUICK:
        return DOCS / "plots" / name
    print("The plot goes to", path := Path(tempfile.mkdtemp()) / name, file=sys.stderr)
    return path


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
