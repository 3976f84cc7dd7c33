"""The Lorenz equations from noisy measurements, with psfit as the optimiser of PySINDy.

pip install pysindy
python examples/lorenz.py
"""

import numpy as np
import pysindy
from scipy.integrate import solve_ivp

import psfit

STEP, NOISE = 0.002, 0.3
#: By equation, each term's coefficient.
TRUTH = [{"x": -10, "y": 10}, {"x": 28, "y": -1, "x z": -1}, {"z": -8 / 3, "x y": 1}]


def measured(seed=0):
    def lorenz(_, state):
        x, y, z = state
        return 10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z

    times = np.arange(0, 10, STEP)
    states = solve_ivp(lorenz, (0, 10), [-8, 8, 27], t_eval=times, rtol=1e-9).y.T
    return states + NOISE * np.random.default_rng(seed).normal(size=states.shape)


class BestSubset(pysindy.BaseOptimizer):
    """Each equation gets the terms that EBIC chooses, with no threshold to tune."""

    def _reduce(self, x, y):
        model = psfit.SparseRegressorCV(ks=6, l2s=0, criterion="ebic", fit_intercept=False)
        self.coef_ = np.array([model.fit(np.asarray(x), own).coef_ for own in np.asarray(y).T])
        self.ind_ = self.coef_ != 0


def discover(states, optimizer=None):
    """A model over all polynomials of up to the third degree."""
    smoothed = pysindy.SmoothedFiniteDifference(smoother_kws={"window_length": 21, "polyorder": 3})
    model = pysindy.SINDy(optimizer, pysindy.PolynomialLibrary(3), smoothed)
    return model.fit(states, t=STEP, feature_names=["x", "y", "z"])


def terms(model):
    """In the form of `TRUTH`."""
    names = model.get_feature_names()
    return [{names[j]: row[j] for j in np.flatnonzero(row)} for row in model.coefficients()]


if __name__ == "__main__":
    states = measured()
    for name, optimizer in ("PySINDy's default", None), ("psfit", BestSubset()):
        model = discover(states, optimizer)
        wrong = sum(len(own.keys() ^ true) for own, true in zip(terms(model), TRUTH, strict=True))
        print(f"{name}: {wrong} wrong or missing terms")
        model.print()
