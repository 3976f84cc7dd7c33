"""The peers at one size k, with their defaults. Each returns its coefficients."""

import abess
import fastsparsegams
import numpy as np
from sklearn.linear_model import OrthogonalMatchingPursuit


def run_abess(X, y, k, loss):
    kind = abess.LinearRegression if loss == "squared" else abess.LogisticRegression
    return kind(support_size=[k], thread=1).fit(X, y).coef_


def run_omp(X, y, k, loss):
    return OrthogonalMatchingPursuit(n_nonzero_coefs=k).fit(X, y).coef_


def run_l0learn(X, y, k, loss):
    """L0Learn fits a path of penalties; this is its largest model with at most k features."""
    name = "SquaredError" if loss == "squared" else "Logistic"
    path = fastsparsegams.fit(X, y, loss=name, penalty="L0", max_support_size=k)
    sizes = np.array(path.support_size[0])
    return path.coeffs[0][:, [np.argmax(np.where(sizes <= k, sizes, -1))]].toarray().ravel()


PEERS = {
    "squared": {"abess": run_abess, "OMP": run_omp, "L0Learn": run_l0learn},
    "logistic": {"abess": run_abess},
}
