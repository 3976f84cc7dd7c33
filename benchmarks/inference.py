"""How often `psfit.infer` errs, covers and finds, on simulated data with known coefficients."""

import time
import warnings
from contextlib import nullcontext
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
from scipy.special import expit

import psfit
from benchmarks.measuring import figure, header, row, sized, verdict
from psfit.estimators import rivals

ALPHA, POWER, N_EFFECTS = 0.05, 0.8, 4


@dataclass(frozen=True)
class Case:
    """Four effects of alternating sign, each with correlated noise features beside it."""

    kind: str
    n: int
    p: int
    effect: float
    correlation: float = 0.7
    #: Whether all columns in a block of ten are that correlated, and not just neighbours.
    blocks: bool = False
    #: None for cross-validation.
    k: int | None = 6
    #: Whether the effects are meant to be found.
    clear: bool = True
    rivals: bool = True

    def columns(self, rng):
        X, rho = rng.standard_normal((self.n, self.p)), self.correlation
        if self.blocks:
            shared = rng.standard_normal((self.n, self.p // 10)).repeat(10, axis=1)
            return np.sqrt(rho) * shared + np.sqrt(1 - rho) * X
        for j in range(1, self.p):
            X[:, j] = rho * X[:, j - 1] + np.sqrt(1 - rho**2) * X[:, j]
        return X

    def draw(self, seed):
        """X, y and the coefficients."""
        rng, coef = np.random.default_rng(seed), np.zeros(self.p)
        coef[5 :: self.p // N_EFFECTS] = self.effect * (-1) ** np.arange(N_EFFECTS)
        X = self.columns(rng)
        return X, KINDS[self.kind][0](rng, X @ coef, X), coef

    def estimator(self, seed):
        _, name, settings = KINDS[self.kind]
        if self.k is None:
            return getattr(psfit, f"{name}CV")(ks=10, random_state=seed, **settings)
        return getattr(psfit, name)(self.k, random_state=seed, **settings)


def _normal(rng, eta, X):
    return eta + rng.standard_normal(len(eta))


def _uneven(rng, eta, X):
    """Heavy tails, and a spread that grows with a noise feature."""
    return eta + np.abs(X[:, 4]) * rng.standard_t(5, len(eta)) / np.sqrt(5 / 3)


def _classes(rng, eta, X):
    return rng.random(len(eta)) < expit(eta)


def _counts(rng, eta, X):
    return rng.poisson(np.exp(eta) * rng.gamma(2, 1 / 2, len(eta)))


def _times(rng, eta, X):
    """About 30% are censored."""
    events, ends = rng.exponential(np.exp(-eta)), rng.exponential(3, len(eta))
    return np.column_stack([np.minimum(events, ends), events <= ends])


KINDS = {
    "linear": (_normal, "SparseRegressor", {}),
    "linear, uneven noise": (_uneven, "SparseRegressor", {}),
    "logistic": (_classes, "SparseClassifier", {}),
    "Poisson, overdispersed": (_counts, "SparseRegressor", {"loss": "poisson"}),
    "Cox": (_times, "SparseCox", {}),
}
#: With the number of runs.
CASES = {
    Case("linear", 200, 200, 0.75): 100,
    Case("logistic", 600, 100, 1.25): 100,
    Case("Cox", 400, 100, 0.75): 100,
    Case("linear", 200, 200, 1.5, 0.9, blocks=True): 40,
    Case("linear", 200, 100, 0.75, k=None): 40,
    Case("linear, uneven noise", 200, 200, 0.75): 40,
    Case("Poisson, overdispersed", 600, 100, 0.5): 40,
    Case("linear", 200, 200, 0.0, clear=False): 40,
    Case("linear", 200, 200, 0.6, 0.9, clear=False): 100,
    Case("linear", 200, 200, 0.6, 0.9, clear=False, rivals=False): 20,
}


def rates(case, n_runs, **options):
    """The shares of the runs with a false finding, and whose intervals all cover; and of the
    effects that are found, and that have a finite interval.
    """
    figures = []
    for seed in range(n_runs):
        X, y, coef = case.draw(seed)
        with warnings.catch_warnings(action="ignore"):
            report = psfit.infer(case.estimator(seed), X, y, alpha=ALPHA, **options)
        found, real = report.p_values.ravel() < ALPHA, coef != 0
        covers = (report.lower <= coef) & (coef <= report.upper)
        finite = np.isfinite(report.upper - report.lower).ravel()
        shares = (each[real].sum() / N_EFFECTS for each in (found, finite))
        figures.append([found[~real].any(), covers.all(), *shares])
    return np.mean(figures, axis=0)


def error_rates():
    header(
        *("model", "X", "correlation", "effect", "k", "runs", "any false finding"),
        *("all intervals cover", "effects with an interval", "power", "target", "CPU s a run"),
    )
    for case, count in CASES.items():
        n_runs, began = sized(count, 2), time.process_time()
        with nullcontext() if case.rivals else patch.object(rivals, "_RULED_OUT", -np.inf):
            errs, covers, power, finite = rates(case, n_runs)
        met = errs <= ALPHA and covers >= 1 - ALPHA and (power >= POWER or not case.clear)
        row(
            case.kind + ", without rivals" * (not case.rivals),
            f"{case.n} x {case.p}",
            f"{case.correlation}{' in blocks' * case.blocks}",
            case.effect or "none",
            case.k or "by CV",
            n_runs,
            f"{errs:.1%}",
            f"{covers:.1%}",
            *(f"{share:.0%}" if case.effect else "" for share in (finite, power)),
            verdict("all three" if case.clear else "first two", met) if case.rivals else "",
            figure((time.process_time() - began) / n_runs),
        )
