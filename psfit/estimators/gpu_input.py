"""Users' arrays that are on a GPU already, which scikit-learn's checks cannot read."""

from typing import Any

import numpy as np

from psfit.kernels.arrays import STORED_TYPES, is_sparse
from psfit.kernels.cuda.gpu import adopt
from psfit.kernels.device import device_of, is_on_gpu
from psfit.kernels.host import Device


def on_host(data: Any) -> Any:
    """An array or sparse matrix on a GPU, copied to the host; anything else as it is."""
    return adopt(data).get() if is_on_gpu(data) else data


def gpu_matrix(X: Any) -> tuple[Any, Device]:
    """X as a CuPy matrix, dense or sparse, and its GPU. `STORED_TYPES` are not copied."""
    X = adopt(X)
    if X.ndim != 2:
        raise ValueError(f"X must have two dimensions, but has shape {X.shape}")
    if X.dtype.kind == "c":
        raise ValueError("Complex data not supported")
    sparse = is_sparse(X)
    gpu = device_of(X.data if sparse else X)
    with gpu.current():
        if X.dtype not in STORED_TYPES[: 2 if sparse else None]:
            X = X.astype(np.float64)
        return X.tocsr() if sparse and X.format not in ("csr", "csc") else X, gpu


def gpu_product(X: Any, coef: np.ndarray, used: np.ndarray) -> np.ndarray:
    """``X[:, used] @ coef[used]`` on X's GPU, returned on the host."""
    X, gpu = gpu_matrix(X)
    if X.shape[1] != len(coef):
        raise ValueError(f"X has {X.shape[1]} features, but the model expects {len(coef)}")
    with gpu.current():
        product = gpu.get(X[:, gpu.put(used)] @ gpu.put(coef[used])).copy()
    if len(bad := np.nonzero(~np.isfinite(product))[0]):
        raise ValueError(f"X contains NaN or infinity at row {bad[0]}")
    return product
