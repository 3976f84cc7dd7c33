"""Many outputs that each keep many features, against a search for each."""

import time
from functools import partial

import numpy as np
from scipy.linalg import cholesky, toeplitz

from benchmarks.measuring import header, repeated, row, sized
from psfit import SparseRegressor, fit_path

#: Rows, columns, outputs, k, and the share of the true coefficients that are not zero.
CASES = [
    (2000, 512, 64, 128, 0.25),
    (2000, 512, 64, 128, 1.0),
    (4000, 1024, 32, 256, 0.25),
    (4000, 1024, 32, 256, 1.0),
]


def _data(n, p, q, share):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p)) @ cholesky(toeplitz(0.7 ** np.arange(p)))
    Y = X @ (rng.normal(size=(p, q)) * (rng.random((p, q)) < share))
    return X, Y + rng.normal(size=Y.shape) * Y.std() / np.sqrt(5)


def _by_admm(model, X, Y):
    return model.fit(X, Y).result_.objective


def _by_search(model, X, Y):
    """A path of one size shares the Gram matrix too, but searches for each output."""
    return fit_path(model, X, Y, [model.k]).objectives[0]


def against_search():
    for run in (_by_search, _by_admm):  # load the kernels
        run(SparseRegressor(128, shared_support=False), *_data(400, 200, 2, 1.0))
    header("X", "outputs", "k", "true nonzeros", "effort", "search", "ADMM", "ADMM's objective")
    for n, p, q, k, share in sized(CASES, CASES[:1]):
        X, Y = _data(n, p, q, share)
        for effort in ("low", "normal"):
            model = SparseRegressor(k, shared_support=False, effort=effort)
            (slow, theirs), (fast, ours) = (
                repeated(partial(run, model, X, Y), 1, warm=False, clock=time.process_time)
                for run in (_by_search, _by_admm)
            )
            row(
                f"{n:,} x {p:,}",
                q,
                k,
                f"{share:.0%}",
                effort,
                slow,
                fast,
                f"{ours / theirs - 1:+.2%}",
            )
