"""Layers to prune, and what is true of them. Weights are inputs by outputs."""

import numpy as np
from scipy.stats import rankdata

BUDGETS = [
    {"sparsity": 0.7, "pattern": "unstructured"},
    {"sparsity": 0.7, "pattern": "per_output"},
    {"sparsity": 0.25, "pattern": "inputs"},
    {"sparsity": 0.5, "pattern": "2:4"},
    {"sparsity": 0.875, "pattern": "1:8"},
]
SCORES = {
    "wide": lambda size: np.float32(10 ** np.random.default_rng(0).uniform(-44, 38, size)),
    "close": lambda size: np.float32(1 + 1e-5 * np.random.default_rng(0).random(size)),
    "tied": lambda size: np.float32(np.random.default_rng(0).integers(3, size=size)),
}


def layer(inputs, outputs):
    """Weights, and rows of correlated inputs."""
    rng = np.random.default_rng(0)
    mixing = np.eye(inputs) + rng.normal(size=(inputs, inputs)) / np.sqrt(inputs)
    return rng.normal(size=(inputs, outputs)), rng.normal(size=(6 * inputs, inputs)) @ mixing


def error(V, W, gram):
    return np.trace((V - W).T @ gram @ (V - W))


def refitted(mask, W, gram):
    V = np.zeros(W.shape)
    for j, kept in enumerate(mask.T):
        V[kept, j] = np.linalg.solve(gram[np.ix_(kept, kept)], gram[kept] @ W[:, j])
    return V


def largest(scores, n, m):
    """The mask of the n largest in each m, the first of equals."""
    return (rankdata(-scores.reshape(-1, m), "ordinal", axis=1) <= n).reshape(scores.shape)


def assert_budget(V, sparsity, pattern="unstructured"):
    zeros = np.asarray(V == 0).T
    run = zeros.size if pattern == "unstructured" else zeros.shape[1]
    run = int(pattern.split(":")[1]) if ":" in pattern else run
    assert (zeros.reshape(-1, run).sum(axis=1) == round(sparsity * run)).all()
    assert pattern != "inputs" or (zeros == zeros[0]).all()
