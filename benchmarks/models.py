"""The other losses, and prediction with a chosen k, against abess and the lasso."""

import warnings
from functools import partial

import abess
import numpy as np
from sklearn.feature_selection import VarianceThreshold
from sklearn.linear_model import LassoCV
from sklearn.model_selection import ShuffleSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.measuring import above, data_folder, header, load, row, sized, timed
from benchmarks.racing import race
from psfit import SparseClassifier, SparseCox, SparseRegressor, SparseRegressorCV
from psfit.problems.synthetic import planted


def _survival():
    with np.load(data_folder() / "publication.npz") as file:
        return file["X"], np.column_stack([file["y"], file["event"]])


def other_losses():
    """abess's support is refitted to the same objective, which can only help it."""
    cases = [
        (
            "khan_srbct, softmax",
            load("khan_srbct"),
            SparseClassifier(),
            abess.MultinomialRegression,
            (2, 4, 8, 16),
        ),
        (
            "bikeshare, Poisson",
            load("bikeshare"),
            SparseRegressor(loss="poisson"),
            abess.PoissonRegression,
            (3, 8, 15, 25, 30, 35),
        ),
        (
            "publication, Cox",
            _survival(),
            SparseCox(l2=1e-4),
            abess.CoxPHSurvivalAnalysis,
            (2, 4, 8, 12),
        ),
    ]
    header("data", "k", "psfit", "abess", "times", "abess's objective above psfit's")
    for name, (X, y), model, peer, ks in cases:
        for k in sized(ks, ks[-1:]):
            best = model.set_params(k=k).fit(X, y).result_.objective
            fits = partial(model.fit, X, y), partial(peer(support_size=[k], thread=1).fit, X, y)
            ours, theirs = race({"psfit": fits[0]}, {"abess": fits[1]}, allowance=1.5).values()
            support = np.flatnonzero(theirs.answer.coef_.reshape(X.shape[1], -1).any(axis=1))
            value = model.fit(X[:, support], y).result_.objective
            row(name, k, ours, theirs, theirs.multiple(ours), above(value, best))


REGRESSIONS = ["hitters", "diabetes64", "riboflavin", "ibk_temperature", "bikeshare"]
REGRESSIONS += ["aic_housing", "aic_servo", "aic_auto-mpg", "aic_solarflareC", "aic_forestfires"]


def _prediction_problems(repeats):
    """Each problem's name, and its splits as (X, y, held-out X, held-out y)."""
    prostate, barro = (
        np.loadtxt(data_folder() / f"{name}.csv", delimiter=",", skiprows=1)
        for name in ("prostate", "barro")
    )
    real = {"prostate": (prostate[:, :-1], prostate[:, -1]), "barro": (barro[:, 1:], barro[:, 0])}
    real |= {name.removeprefix("aic_"): load(name) for name in sized(REGRESSIONS, ())}
    for name, (X, y) in real.items():
        splits = ShuffleSplit(repeats, test_size=0.25, random_state=0).split(X)
        yield name, [(X[train], y[train], X[test], y[test]) for train, test in splits]
    for snr in sized((0.25, 1, 4, 16), (16,)):
        drawn = (planted(2200, 500, 10, correlation=0.5, snr=snr, seed=s) for s in range(repeats))
        splits = [(data.X[:200], data.y[:200], data.X[200:], data.y[200:]) for data in drawn]
        yield f"200 x 500, 10 true, SNR {snr:g}", splits


TUNED = {
    "LassoCV": lambda: LassoCV(cv=5, max_iter=5000),
    "abess, CV": lambda: abess.LinearRegression(cv=5, thread=1),
    "abess, default": lambda: abess.LinearRegression(thread=1),
    "psfit": SparseRegressorCV,
    "psfit, one SE": partial(SparseRegressorCV, one_standard_error=True),
}


def prediction():
    repeats = sized(10, 1)
    header("data", *TUNED)
    errors, sizes, is_real, seconds = [], [], [], np.zeros(len(TUNED))
    for name, splits in _prediction_problems(repeats):
        table = np.zeros((len(TUNED), 2))
        for X, y, new_X, new_y in splits:
            for index, make in enumerate(TUNED.values()):
                model = make_pipeline(VarianceThreshold(), StandardScaler(), make())
                with warnings.catch_warnings(action="ignore"):
                    seconds[index] += timed(partial(model.fit, X, y), 1, False)[0] / len(splits)
                error = np.mean((model.predict(new_X) - new_y) ** 2)
                table[index] += np.array([error, np.count_nonzero(model[-1].coef_)]) / len(splits)
        is_real.append("SNR" not in name)
        errors.append(table[:, 0] / table[0, 0])
        sizes.append(table[:, 1] / table[0, 1])
        row(name, *(f"{e:.3f}, {s:.1f}" for e, s in zip(errors[-1], table[:, 1], strict=True)))
    for name, kept in (("real", is_real), ("all", slice(None))):
        means = zip(*(np.array(both)[kept].mean(axis=0) for both in (errors, sizes)), strict=True)
        row(
            f"mean of {name}, features beside the lasso's", *(f"{e:.3f}, {s:.0%}" for e, s in means)
        )
    row("mean seconds", *(f"{total / len(errors):.2f}" for total in seconds))
