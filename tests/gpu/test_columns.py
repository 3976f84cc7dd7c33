"""Text, small integers and rows on disk through the GPU code, against the CPU."""

import numpy as np
import pytest

import psfit
from tests.gpu.test_fits import on_both
from tests.test_text_columns import LEVELS, table


@pytest.mark.parametrize("n_levels", LEVELS)
@pytest.mark.parametrize("solver", ["auto", "bicadmm"])
def test_text_columns(gpu, loss, solver, n_levels):
    X, eta, rng = table(n_levels, n=900, strength=2)
    y = eta + rng.logistic(size=len(X))
    X, y = X.drop(columns="latitude"), y if loss == "squared" else y > 0
    on_both(loss, 3, X, y, tolerance=1e-6, l2=0.01, solver=solver)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16, bool])
def test_small_integers_go_up_as_they_are(gpu, dtype):
    rng = np.random.default_rng(0)
    X = (
        rng.integers(-100, 100, (300, 40)).astype(dtype)
        if dtype is not bool
        else rng.random((300, 40)) < 0.4
    )
    there, _ = on_both("squared", 3, X, X[:, :3].sum(axis=1) + rng.normal(size=300))
    assert there.get_support(indices=True).tolist() == [0, 1, 2]


def test_rows_on_disk(gpu, loss, tmp_path):
    X, eta, rng = table(20, n=3000)
    noise = {f"noise{j}": rng.normal(size=len(X)) for j in range(30)}
    X.assign(**noise).to_parquet(tmp_path / "a.parquet")
    X, _ = psfit.read(tmp_path / "a.parquet", max_memory="3M")
    assert not hasattr(X, "iloc")
    on_both(loss, 3, X, eta if loss == "squared" else eta > 0, tolerance=1e-6, l2=0.01)


def test_genotypes(gpu, loss, tmp_path):
    rng = np.random.default_rng(0)
    (tmp_path / "a.bed").write_bytes(b"\x6c\x1b\x01" + rng.bytes(75 * 40))
    (tmp_path / "a.bim").write_text("".join(f"1 rs{j} 0 {j} A G\n" for j in range(40)))
    (tmp_path / "a.fam").write_text("".join(f"f {i} 0 0 0 -9\n" for i in range(300)))
    X, y = psfit.read(tmp_path / "a.bed")[0], rng.normal(size=300)
    on_both(loss, 3, X, y if loss == "squared" else y > 0, tolerance=1e-6, l2=0.01)
