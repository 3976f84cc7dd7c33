"""Generated problems with a planted support."""

from dataclasses import dataclass

import numpy as np

from psfit.kernels.arrays import Floats
from psfit.problems.losses.classification import probabilities


@dataclass(frozen=True)
class Planted:
    """A design (n, p), a target (n,) and the coefficients (p,) that made it."""

    X: Floats
    y: Floats
    coef: Floats


def planted(
    n: int,
    p: int,
    k: int,
    *,
    correlation: float = 0.7,
    snr: float = 5.0,
    loss: str = "squared",
    seed: int = 0,
) -> Planted:
    """Gaussian columns with ``corr(i, j) = correlation^|i - j|`` and k coefficients of +-1.

    `snr` is the variance of the signal over that of the noise, which is Gaussian for the squared
    loss and the latent logistic noise (variance pi^2 / 3) for the logistic one.
    """
    rng = np.random.default_rng(seed)
    X = np.empty((n, p))
    for start in range(0, n, 2048):
        block = rng.standard_normal((p, min(2048, n - start)))
        block[1:] *= np.sqrt(1 - correlation**2)
        for j in range(1, p):
            block[j] += correlation * block[j - 1]
        X[start : start + 2048] = block.T
    coef = np.zeros(p)
    coef[rng.choice(p, k, replace=False)] = rng.choice([-1.0, 1.0], k)
    signal = X @ coef
    noise = signal.std() / np.sqrt(snr)
    if loss == "squared":
        return Planted(X, signal + noise * rng.standard_normal(n), coef)
    coef *= np.pi / np.sqrt(3) / noise
    return Planted(X, (rng.random(n) < probabilities(X @ coef)[:, 1]).astype(np.float64), coef)
