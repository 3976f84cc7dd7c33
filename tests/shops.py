"""A small table with numbers and text, and fits of it on several agents."""

import numpy as np
import pandas as pd
from sklearn.base import clone, is_classifier, is_regressor

import psfit

ESTIMATORS = [
    psfit.SparseRegressor(3),
    psfit.SparseClassifier(3),
    psfit.SparseCox(3),
    psfit.SparseRegressorCV(ks=[2, 3], l2s=0.01, cv=2),
    psfit.SparseClassifierCV(ks=[2, 3], l2s=0.01, cv=2),
    psfit.SparseCoxCV(ks=[2, 3], l2s=0.01, cv=2),
]


def shops(n=120, seed=0):
    """The sales depend on the area, the staff and the town, and not on the noise."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(5, 1, (n, 3)), columns=["area", "staff", "noise"])
    X["town"] = rng.choice(["Avalon", "Camelot", "Ys"], n)
    effect = X["town"].map({"Avalon": 0, "Camelot": 3, "Ys": -2})
    return X, (10 + 2 * X["area"] - X["staff"] + effect + rng.normal(size=n)).rename("sales")


def target_for(model, sales):
    """A y of the kind that the estimator takes, which is missing where the sales are."""
    if is_regressor(model):
        return sales
    if is_classifier(model):
        return pd.Series(np.where(sales > 15, "high", "low"), sales.index).where(sales.notna())
    return pd.DataFrame({"time": np.exp(-sales / 5), "event": np.arange(len(sales)) % 5 > 0})


def on_agents(model, X, y, cuts=(0, 25), **by_row):
    """The model of each of three agents, of which by default the first has no rows."""
    parts = np.split(np.arange(len(y)), cuts)

    def fit(comm):
        own = {name: x.iloc[parts[comm.rank]] for name, x in {"X": X, "y": y, **by_row}.items()}
        return clone(model).set_params(comm=comm).fit(**own)

    return psfit.run_agents(3, fit)
