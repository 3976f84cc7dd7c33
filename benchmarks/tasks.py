"""Everyday fits of real data, against abess."""

import json
import time
from dataclasses import dataclass
from functools import partial
from statistics import geometric_mean

import abess
import numpy as np
from scipy import sparse
from sklearn import datasets
from sklearn.preprocessing import scale

import psfit
from benchmarks.measuring import above, data_folder, figure, header, load, row, sized, verdict
from benchmarks.racing import race

#: For each loss: psfit's estimator, the one that chooses k, and abess's.
KINDS = {
    "squared": (psfit.SparseRegressor, psfit.SparseRegressorCV, abess.LinearRegression),
    "poisson": (psfit.SparseRegressor, psfit.SparseRegressorCV, abess.PoissonRegression),
    "logistic": (psfit.SparseClassifier, psfit.SparseClassifierCV, abess.LogisticRegression),
    "softmax": (psfit.SparseClassifier, psfit.SparseClassifierCV, abess.MultinomialRegression),
    "cox": (psfit.SparseCox, psfit.SparseCoxCV, abess.CoxPHSurvivalAnalysis),
}
TARGETS = {"normal": 2.5, "low": 5}


@dataclass
class Task:
    """One fit at `k`, or the choice among 1 to `ks` by five folds."""

    data: str
    loss: str
    l2: float
    k: int | None = None
    ks: int | None = None

    def __post_init__(self):
        if self.data.startswith("load_"):
            X, self.y = getattr(datasets, self.data)(return_X_y=True)
        else:
            X, self.y = load(self.data)
        if self.loss == "cox":
            with np.load(data_folder() / f"{self.data}.npz") as file:
                self.y = np.column_stack([self.y, file["event"]])
        X = np.array(X.toarray() if sparse.issparse(X) else X, float)
        self.X = np.ascontiguousarray(scale(X[:, np.ptp(X, axis=0) > 0]))
        self.sizes = [self.k] if self.k else list(range(1, self.ks + 1))
        self._settings = {"n_threads": 1} | ({"loss": "poisson"} if self.loss == "poisson" else {})

    def __str__(self):
        size = f"k = {self.k}" if self.k else f"CV to k = {self.ks}"
        return f"{self.data.removeprefix('load_')}, {self.loss}, {size}"

    def model(self, effort):
        single, tuned, _ = KINDS[self.loss]
        if self.k:
            return single(self.k, l2=self.l2, effort=effort, **self._settings)
        return tuned(ks=self.sizes, l2s=self.l2, effort=effort, **self._settings)

    def ours(self, effort):
        """The objective at each size."""
        model = self.model(effort).fit(self.X, self.y)
        return [model.result_.objective] if self.k else model.path_.objectives

    def theirs(self):
        """abess's support."""
        peer = KINDS[self.loss][2](support_size=self.sizes, cv=1 if self.k else 5, thread=1)
        coef = peer.fit(self.X, self.y).coef_
        return np.flatnonzero(coef.reshape(self.X.shape[1], -1).any(axis=1))

    def refitted(self, support):
        model = KINDS[self.loss][0](len(support), l2=self.l2, **self._settings)
        return model.fit(self.X[:, support], self.y).result_.objective


def listed():
    tasks = json.loads((data_folder() / "tasks.json").read_text())["tasks"]
    return (Task(**task) for task in tasks[:: sized(1, 9)])


def everyday():
    beside = "times", "abess's objective"
    header("task", "X", "abess", "psfit", *beside, 'effort="low"', *beside)
    leads, worse, behind = {effort: [] for effort in TARGETS}, 0, 0.0
    for task in listed():
        task.ours("low")  # compile
        fits = {effort: partial(task.ours, effort) for effort in TARGETS}
        outcomes = race(fits, {"abess": task.theirs}, allowance=2, clock=time.process_time)
        peer, cells = outcomes["abess"], []
        value, place = task.refitted(peer.answer), task.sizes.index(len(peer.answer))
        for effort, found in leads.items():
            own = outcomes[effort]
            found.append(peer.ratio(own))
            worse += own.answer[place] > value * (1 + 1e-9)
            cells += own, peer.multiple(own), above(value, own.answer[place])
        behind = max(behind, outcomes["low"].times.median - peer.times.median)
        row(task, "{:,} x {:,}".format(*task.X.shape), peer, *cells)
    means = {effort: geometric_mean(found) for effort, found in leads.items()}
    row("geometric mean", "", "", "", figure(means["normal"]), "", "", figure(means["low"]), "")
    verdicts = {effort: verdict(least, means[effort] >= least) for effort, least in TARGETS.items()}
    print(
        f"\nTargets. The defaults, {verdicts['normal']}. Low effort, {verdicts['low']}."
        f" It is at most {1e3 * behind:.2f} ms behind abess; {verdict('1 ms', behind <= 1e-3)}."
        f" psfit's objective is worse in {worse} fits; {verdict('none', not worse)}."
    )
