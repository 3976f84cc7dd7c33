"""A GPU's kernels and libraries against the CPU's reference, on a tiny problem."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy import sparse

from psfit.kernels import reference
from psfit.kernels.arrays import FEW_PRODUCTS, STORED_TYPES
from psfit.kernels.host import HOST, Device
from psfit.kernels.reference_thresholds import DIGIT_BITS

# Odd sizes that span several blocks of threads, so that edges and partial sums are tried too.
_ROWS, _COLUMNS = 531, 37
_TOLERANCE = 1e-9

#: From a device and its kernels to some arrays on that device.
Trial = Callable[[Device, Any], Any]


def faults_of(gpu: Device) -> list[str]:
    """The names of the routines whose results differ."""
    faults = []
    for name, trial in _trials():
        found, expected = trial(gpu, gpu.kernels), trial(HOST, reference)
        pairs = (
            zip(found, expected, strict=True) if isinstance(found, tuple) else [(found, expected)]
        )
        if not all(np.allclose(gpu.get(a), b, _TOLERANCE, _TOLERANCE) for a, b in pairs):
            faults.append(name)
    return list(dict.fromkeys(faults))


def _trials() -> Iterator[tuple[str, Trial]]:
    rng = np.random.default_rng(0)
    X, rows = rng.uniform(0, 9, (_ROWS, _COLUMNS)), rng.random((FEW_PRODUCTS, _ROWS))
    shift, coef = rng.normal(size=(2, _COLUMNS))
    for dtype in STORED_TYPES:
        for order in "CF":
            matrix = np.asarray(X, dtype, order)  # type: ignore[call-overload]
            yield _call("dense_moments", matrix, shift, rows[0], rows[1])
            yield _call("dense_products", matrix, shift, rows)
            yield _call("dense_times", matrix, shift, coef)
            yield "gather", lambda device, kernels, X=matrix: _gathered(device, kernels, X)  # type: ignore[misc]
    scattered = sparse.csc_matrix(X * (X > 7))
    yield _call("sparse_moments", scattered, rows[0], rows[1])
    yield _call("sparse_gram", scattered, rows[0], scattered)
    yield _call("sparse_times", scattered.tocsr(), coef)
    yield _call("sparse_transposed_times", scattered, rows[0])
    yield _call("logistic_rows", rows[0].round(), 9 * rows[1] - 4)
    starts = np.arange(0, _ROWS + 1, 3)
    yield _call("l0_proximal", rows[0] - 0.5, starts, 5)
    yield _call("bilinear_step", rows[0] - 0.5, rows[1] / 9, 0.1, 0.01, starts)
    scores = X.round(1).astype(np.float32)  # with ties
    edge = scores[:1, 0].view(np.int32).astype(np.int64)
    yield _call("largest_in_runs", scores, 2, 3)
    yield _call("largest_in_runs", scores[:3], 9, _COLUMNS)
    yield _call("digit_counts", scores, edge >> DIGIT_BITS, 0)
    yield _call("above_threshold", scores, edge, np.full(1, 150.0))
    yield "advance", lambda device, kernels: _advanced(device, kernels, X[:20].round() - 4)
    yield "inverse", lambda device, _: device.xp.linalg.inv(device.put(X).T @ device.put(X)) * _ROWS


def _call(name: str, *arguments: Any) -> tuple[str, Trial]:
    def trial(device: Device, kernels: Any) -> Any:
        return getattr(kernels, name)(*(_on(device, argument) for argument in arguments))

    return name, trial


def _on(device: Device, argument: Any) -> Any:
    if np.ndim(argument) == 2:
        return device.upload(argument)
    return device.put(argument) if np.ndim(argument) else argument


def _gathered(device: Device, kernels: Any, X: np.ndarray) -> Any:
    columns, out = np.arange(_COLUMNS)[:1:-1].copy(), device.xp.empty((_ROWS - 1, _COLUMNS - 2))
    vectors = columns, columns / 7, columns / 3, np.linspace(1, 2, len(out))
    kernels.gather(device.upload(X), 1, *map(device.put, vectors), out)
    return out


def _advanced(device: Device, kernels: Any, whole_numbers: np.ndarray) -> Any:
    """On such numbers float32 is exact."""
    V, W0, out = (device.put(np.float32(whole_numbers + shift)) for shift in (0, 1, 2))
    mask = device.put(np.uint8(whole_numbers % 2))
    kernels.reflect(V, mask, W0, out)
    kernels.advance(V, mask, W0, 1.5, W0[:2], out)
    return V, out
