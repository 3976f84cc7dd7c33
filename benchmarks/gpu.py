"""``python -m benchmarks.gpu``: one GPU against all of the host's cores, and against its memory."""

import argparse
import sys
from functools import partial
from importlib.metadata import packages_distributions

import numpy as np
from scipy import sparse, special

from benchmarks.machine import CORES, note
from benchmarks.measuring import ESTIMATORS, above, header, repeated, row, timed
from psfit.kernels import threads
from psfit.kernels.arrays import FEW_PRODUCTS
from psfit.kernels.cuda import library
from psfit.kernels.cuda.gpu import open_gpu
from psfit.kernels.cuda.library import GpuUnavailableError
from psfit.problems.dense import DenseDesign

_BLOCK_ROWS = 8192


def correlated(n, p):
    """Float32 columns with Toeplitz correlation 0.7, drawn on all cores."""
    X = np.empty((n, p), np.float32)

    def fill(first, last):
        for index in range(first, last):
            rows = X[index * _BLOCK_ROWS : (index + 1) * _BLOCK_ROWS]
            block = np.random.default_rng(index).standard_normal((p, len(rows)), np.float32)
            block[1:] *= np.float32(np.sqrt(1 - 0.7**2))
            for j in range(1, p):
                block[j] += np.float32(0.7) * block[j - 1]
            rows[:] = block.T

    with threads.limit(CORES):
        threads.split(fill, -(-n // _BLOCK_ROWS), X.size)
    return X


def target(X, k, loss):
    """From k coefficients of +-1, at a signal-to-noise ratio of 5."""
    rng = np.random.default_rng(0)
    signal = X[:, rng.choice(X.shape[1], k, replace=False)] @ rng.choice([-1.0, 1.0], k)
    signal *= np.sqrt(5) / signal.std()
    if loss == "squared":
        return signal + rng.normal(size=len(signal))
    return rng.random(len(signal)) < special.expit(signal * np.pi / np.sqrt(3))


def seconds_on(gpu, work):
    return timed(lambda: (work(), gpu.wait()), repeats=7)[0]


def passes(gpu, X):
    """Each pass over X, as a share of the speed of a copy within the device."""
    there = gpu.upload(X)
    part = there[: len(X) // 4]
    # The driver's own copy: CuPy's `copy` is a kernel that reaches under half of that speed.
    spare = gpu.xp.empty_like(part)
    copy = partial(spare.data.copy_from_device_async, part.data, part.nbytes)
    bandwidth = 2 * part.nbytes / seconds_on(gpu, copy)
    print(f"A copy within the device reads and writes {bandwidth / 1e9:,.0f} GB/s.\n")
    header("X", "pass", "ms", "GB/s", "share of the copy's speed (target 70%)")
    forms = {
        "float32 by rows": lambda: there,
        "float32 by columns": lambda: part.copy(order="F"),
        "float64 by rows": lambda: part.astype(np.float64),
    }
    for name, form in forms.items():
        matrix = form()
        n, p = matrix.shape
        design, ones = DenseDesign.of(matrix, np.ones(n)), gpu.xp.ones(n)
        kinds = {
            "moments": partial(design.moments, ones, ones),
            "gradient": partial(design.transposed_times, ones),
            "prediction": partial(design.times, gpu.xp.ones(p)),
            "four gradients": partial(design.transposed_times, gpu.xp.ones((n, FEW_PRODUCTS)).T),
        }
        for kind, work in kinds.items():
            seconds = seconds_on(gpu, work)
            speed = matrix.nbytes / seconds
            row(
                name,
                kind,
                f"{1e3 * seconds:.2f}",
                f"{speed / 1e9:,.0f}",
                f"{speed / bandwidth:.0%}",
            )


def upload(gpu, X):
    """Sending X, against one copy from memory that is pinned already."""
    part = X[: max(1, len(X) // 16)]
    pinned, there = library.load("cupyx").empty_pinned(part.shape, X.dtype), gpu.upload(part)
    stream = gpu.xp.cuda.get_current_stream()
    best = part.nbytes / seconds_on(gpu, partial(there.set, pinned, stream))
    with threads.limit(CORES):
        speed = X.nbytes / timed(lambda: gpu.upload(X).shape, repeats=3)[0]
    print(
        f"X goes up at {speed / 1e9:.1f} GB/s, which is {speed / best:.0%} of a pinned copy's "
        f"{best / 1e9:.1f} GB/s (target 80%).\n"
    )


def fits(gpu, X):
    n, p = X.shape
    k = min(50, p // 4)
    scattered = sparse.random_array((n // 5, 5 * p), density=20 / p / 5, format="csr", rng=0)
    cases = [
        (X, k, "squared", "auto"),
        (X, k, "logistic", "auto"),
        (X[: n // 10], k, "logistic", "bicadmm"),
        (X[: n // 50].astype(np.float64), p // 5, "squared", "auto"),
        (scattered, k, "squared", "auto"),
    ]
    print("\nThe target for the first row is 20 times, with X on the device.\n")
    header(
        "problem", "CPU", "GPU, X on it", "times", "GPU, X on the host", "GPU objective", "phases"
    )
    for matrix, k, loss, solver in cases:
        y, there = target(matrix, k, loss), gpu.upload(matrix)
        cpu, cuda = (ESTIMATORS[loss](k, solver=solver, device=name) for name in ("cpu", "cuda"))
        for model in (cpu, cuda):  # compile
            model.fit(matrix[:2000], y[:2000])
        slow, _ = timed(partial(cpu.fit, matrix, y), 1, warm=False)
        uploading, _ = timed(partial(cuda.fit, matrix, y), 1, warm=False)
        fast, _ = repeated(partial(cuda.fit, there, y), 3, warm=False)
        kind = f"{'sparse ' * sparse.issparse(matrix)}{matrix.dtype}"
        row(
            f"{matrix.shape[0]:,} x {matrix.shape[1]:,} {kind}, k = {k}, {loss}, {solver}",
            f"{slow:.2f} s",
            fast,
            f"{slow / fast.median:.1f}",
            f"{uploading:.2f} s",
            f"{above(cuda.result_.objective, cpu.result_.objective)} above",
            ", ".join(f"{name} {seconds:.3f}" for name, seconds in cuda.result_.phases.items()),
        )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, help="default: 1,000,000, or as many as fit")
    parser.add_argument("--columns", type=int, default=4000)
    parser.add_argument("--find", action="store_true", help="only say what would be measured")
    options = parser.parse_args(arguments)
    try:
        gpu = open_gpu()
    except GpuUnavailableError as error:
        sys.exit(f"nothing was measured: {error}")
    n = options.rows or min(1_000_000, gpu.memory()[0] // (4 * 4 * options.columns))
    cupy = packages_distributions().get("cupy", [])
    print(note(cupy, [threads.default_count(CORES)], gpu.model()))
    print(f"\nX is {n:,} x {options.columns:,}.\n")
    if options.find:
        return
    X = correlated(n, options.columns)
    upload(gpu, X)
    passes(gpu, X)
    fits(gpu, X)


if __name__ == "__main__":
    main()
