"""Proportional odds models against abess."""

import time
from functools import partial

import abess
import numpy as np
from scipy import stats

from benchmarks.measuring import above, header, load, row, sized, verdict
from benchmarks.racing import race
from psfit import SparseClassifier
from psfit.problems.synthetic import planted


def _graded(values, n_classes):
    return np.digitize(values, np.quantile(values, np.arange(1, n_classes) / n_classes))


def _simulated(n, p, k, n_classes):
    data = planted(n, p, k, correlation=0.5)
    latent = 2 * stats.zscore(data.X @ data.coef) + np.random.default_rng(0).logistic(size=n)
    return f"{n:,} x {p:,}", data.X, _graded(latent, n_classes), (k,)


def _cases():
    shapes = (200, 20, 5, 3), (500, 200, 10, 5), (2000, 1000, 10, 5), (20_000, 100, 20, 10)
    for shape in sized(shapes, shapes[:1]):
        yield _simulated(*shape)
    real = {"hitters": (3, 8), "diabetes64": (4, 12), "riboflavin": (3, 6)}
    for name, ks in sized(real, {}).items():
        X, y = load(name)
        yield f"{name}, {len(X):,} x {X.shape[1]:,}", X, _graded(y, 4), ks


def against_abess():
    """abess's support is refitted to the same objective, which can only help it."""
    header("data", "classes", "k", "psfit", "abess", "times", "target", "abess's objective above")
    for name, X, y, ks in _cases():
        for k in ks:
            model = SparseClassifier(k, loss="ordinal")
            peer = abess.OrdinalRegression(support_size=[k], thread=1)
            best = model.fit(X, y).result_.objective
            fits = {"psfit": partial(model.fit, X, y)}, {"abess": partial(peer.fit, X, y)}
            ours, theirs = race(*fits, allowance=1.5, clock=time.process_time).values()
            support = np.flatnonzero(theirs.answer.coef_)
            excess = above(model.fit(X[:, support], y).result_.objective, best)
            target = verdict("faster", theirs.ratio(ours) > 1)
            row(name, y.max() + 1, k, ours, theirs, theirs.multiple(ours), target, excess)
