"""The CUDA kernels: compiled for real GPUs, and run against their NumPy references."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from psfit.kernels import reference
from psfit.kernels.arrays import FEW_PRODUCTS
from psfit.kernels.cuda import launchers, sources
from tests.gpu.emulator import Kernel

precisions = pytest.mark.parametrize("dtype", [np.float32, np.float64])
LAYOUTS = {
    "C": lambda X, put: put(X),
    "F": lambda X, put: put(np.asfortranarray(X)),
    "strided": lambda X, put: put(np.repeat(X[::-1], 2, axis=1))[::-1, ::2],
}


def near(found, expected, dtype=np.float64):
    tolerance = 1e-10 if dtype == np.float64 else 1e-5
    assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("file", sources.FILES)
def test_nvrtc_compiles_every_kernel(file, architecture):
    pytest.importorskip("cupy")
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(sources.source(file), f"{file}.cu", [], [])
    for name in sources.instances(file):
        nvrtc.addNameExpression(program, name)
    try:
        nvrtc.compileProgram(program, [f"-arch={architecture}", *sources.OPTIONS])
    finally:
        assert nvrtc.getProgramLog(program).strip("\0") == ""
    binary = nvrtc.getCUBIN(program)
    for name in sources.instances(file):
        assert nvrtc.getLoweredName(program, name).encode() in binary


@pytest.mark.parametrize("file", sources.FILES)
def test_hipcc_compiles_every_kernel(file, tmp_path):
    compiler = shutil.which("hipcc") or pytest.skip("no hipcc")
    used = "".join(f"(void*){name}, " for name in sources.instances(file))
    text = f"#include <hip/hip_runtime.h>\n{sources.source(file)}\nvoid* used[] = {{{used}}};"
    (tmp_path / "kernels.cpp").write_text(text)
    command = [compiler, "--offload-arch=gfx90a", *sources.OPTIONS, "-c", "kernels.cpp"]
    amd = {**os.environ, "HIP_PLATFORM": "amd"}
    job = subprocess.run(
        command, cwd=tmp_path, env=amd, capture_output=True, text=True, timeout=200
    )
    assert job.returncode == 0, job.stderr


def test_every_kernel_is_listed_in_both_precisions_and_assumes_no_warp():
    assert {path.stem for path in Path(sources.__file__).parent.glob("*.cu")} == set(sources.FILES)
    for file, (names, types) in sources.FILES.items():
        text = sources.source(file)
        assert re.findall(r"__global__ void (\w+)", text) == list(names)
        wanted = {"float"} if file == "thresholds" else {"float", "double"}  # it reads bits
        assert {arguments.split(",")[0] for arguments in types} >= wanted
        assert not re.search(r"warpSize|__shfl|__ballot|__syncwarp|asm|#include", text)


def test_the_emulator_notices_a_missing_barrier(machine):
    text = """__global__ void mirror(double* x) {
        __shared__ double copy[4];
        copy[threadIdx.x] = x[threadIdx.x]; BARRIER; x[threadIdx.x] = copy[3 - threadIdx.x]; }"""

    def mirrored(barrier):
        x = np.arange(1.0, 5.0)
        Kernel(text.replace("BARRIER", barrier), ["mirror"], "mirror")((1,), (4,), [x])
        return x.tolist()

    assert mirrored("__syncthreads()") == [4, 3, 2, 1] != mirrored("")
    with pytest.raises(AssertionError, match="only some threads"):
        mirrored("if (threadIdx.x) __syncthreads()")


@precisions
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (1, 1), (203, 11), (70, 301), (9001, 3)])
def test_dense_passes(gpu, rng, dtype, layout, shape):
    (n, p), put, kernels = shape, gpu.put, gpu.kernels
    X = (rng.normal(size=shape) + 50).astype(dtype)
    there = LAYOUTS[layout](X, put)
    shift, coef, weights, values = 50 + rng.random(p), rng.random(p), rng.random(n), rng.random(n)
    sums = kernels.dense_moments(there, put(shift), put(weights), put(values))
    near(gpu.get(sums), reference.dense_moments(X, shift, weights, values))
    for height in (2, FEW_PRODUCTS):
        several = rng.random((n, height))
        products = kernels.dense_products(there, put(shift), put(several).T)
        near(gpu.get(products), reference.dense_products(X, shift, several.T))
    product = kernels.dense_times(there, put(shift), put(coef))
    near(gpu.get(product), reference.dense_times(X, shift, coef))
    columns, start = rng.permutation(p)[:35], n // 3
    vectors = columns, shift[columns], coef[columns], weights[start:]
    for order in "CF":
        expected = np.empty((n - start, len(columns)), order=order)
        out = gpu.xp.empty(expected.shape, order=order)
        reference.gather(X, start, *vectors, expected)
        kernels.gather(there, start, *map(put, vectors), out)
        near(gpu.get(out), expected)


@precisions
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_entry_shows_even_with_zero_weight(gpu, dtype, bad):
    X, zeros = np.ones((9, 5), dtype), gpu.xp.zeros
    X[2, 3] = bad
    sums = gpu.kernels.dense_moments(gpu.put(X), zeros(5), zeros(9), zeros(9))
    assert_array_equal(np.isfinite(gpu.get(sums)[1]), np.arange(5) != 3)


@precisions
@pytest.mark.parametrize("index", [np.int32, np.int64])
@pytest.mark.parametrize("shape", [(0, 4), (6, 0), (40, 67), (3001, 5)])
def test_sparse_passes(gpu, rng, monkeypatch, dtype, index, shape):
    monkeypatch.setattr(launchers, "_SPREAD_ENTRIES", 120)
    D = (rng.normal(size=shape) * (rng.random(shape) < 0.3)).astype(dtype)
    D[:, 1:2] = 0
    X, exact = gpu.upload(sparse.csc_array(D)), sparse.csc_array(D.astype(float))
    right = gpu.upload(exact)
    X.indices, X.indptr = X.indices.astype(index), X.indptr.astype(index)
    weights, values = rng.random((2, len(D)))
    sums = gpu.kernels.sparse_moments(X, gpu.put(weights), gpu.put(values))
    near(gpu.get(sums), reference.sparse_moments(exact, weights, values))
    gram = gpu.kernels.sparse_gram(X, gpu.put(weights), right)
    near(gpu.get(gram), reference.sparse_gram(exact, weights, exact.tocsr()))


@precisions
@pytest.mark.parametrize("n", [0, 1, 700])
def test_logistic_rows(gpu, rng, dtype, n):
    eta = (rng.normal(size=n) * 10 ** rng.uniform(-6, 1.3, n)).astype(dtype)
    eta[:2], y = np.array([1e30, 0])[:n], rng.integers(0, 2, n).astype(dtype)
    expected = reference.logistic_rows(y.astype(float), eta.astype(float))
    for found, row in zip(
        gpu.kernels.logistic_rows(*map(gpu.put, (y, eta))), expected, strict=True
    ):
        assert_allclose(gpu.get(found), row, rtol=50 * np.finfo(dtype).eps)


def some_groups(rng, size, grouped):
    starts = np.arange(size + 1)
    return starts[(rng.random(size + 1) < 0.5) | (starts % max(size, 1) == 0) | (not grouped)]


@precisions
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("size", [0, 1, 50, 1031])
@pytest.mark.parametrize("ties", [False, True])
def test_the_l0_proximal_step_keeps_the_top_k(gpu, rng, dtype, grouped, size, ties):
    vector = rng.normal(size=size) * 10 ** rng.uniform(-9, 9, size)
    if ties:
        vector = rng.integers(-3, 4, size) * (1 + 1e-13 * rng.normal(size=size))
    vector, starts = vector.astype(dtype), some_groups(rng, size, grouped)
    for k in (0, 1, 7, size // 2, size - 1, size, size + 5):
        kept, directions = gpu.kernels.l0_proximal(gpu.put(vector), gpu.put(starts), k)
        expected = reference.l0_proximal(vector.astype(float), starts, k)
        assert_array_equal(gpu.get(kept), expected[0])
        near(gpu.get(directions), expected[1], dtype)


@precisions
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("size", [0, 1, 9, 777])
def test_bilinear_step(gpu, rng, dtype, grouped, size):
    for v in (-3.0, 0.0, 0.5, 1e4):
        starts, ratio = some_groups(rng, size, grouped), 10 ** rng.uniform(-3, 1)
        w = np.round(rng.normal(size=size), 1)  # with ties and zeros
        s = reference.l0_proximal(w + rng.normal(size=size), starts, size // 4)[1]
        w, s = w.astype(dtype), s.astype(dtype)
        z, t = gpu.kernels.bilinear_step(gpu.put(w), gpu.put(s), v, ratio, gpu.put(starts))
        expected = reference.bilinear_step(w.astype(float), s.astype(float), v, ratio, starts)
        near(gpu.get(z), expected[0], dtype)
        near(gpu.get(t), expected[1], dtype)
