"""Inference through the GPU code, against the same on the CPU."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import psfit
from tests.truth import problem

X, Y = problem("squared", n=200, p=6, k=2)
MODELS = {
    "squared": (psfit.SparseRegressor, Y),
    "softmax": (psfit.SparseClassifier, np.digitize(Y, [-0.5, 0.5])),
    "cox": (psfit.SparseCox, np.column_stack([np.exp(Y), np.arange(200) % 4 > 0])),
}


@pytest.mark.parametrize("name", MODELS)
def test_intervals_equal_the_cpu(gpu, name):
    kind, y = MODELS[name]
    here, there = (
        psfit.infer(kind(2, effort="low", device=device), X, y, n_splits=1)
        for device in ("cpu", "cuda")
    )
    assert np.isfinite(here.lower).any()
    assert_allclose([there.lower, there.upper], [here.lower, here.upper], rtol=1e-6)
