"""One GPU: finding it, checking that it works, and moving arrays to it and back."""

import os
import platform
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import numpy as np
from numpy.lib import NumpyVersion

from psfit.kernels.arrays import is_sparse, lies_by_columns
from psfit.kernels.cuda import library
from psfit.kernels.cuda.launchers import CudaKernels
from psfit.kernels.cuda.library import GpuFaultError, GpuUnavailableError
from psfit.kernels.cuda.transfer import PIECE_BYTES, send
from psfit.kernels.host import Device


class Gpu(Device):
    """The GPU with this index among the visible ones. Work goes to CuPy's current stream."""

    is_gpu = True

    def __init__(self, cupy: Any, index: int) -> None:
        self.xp, self.index, self.name = cupy, index, f"cuda:{index}"
        self.bus = cupy.cuda.Device(index).pci_bus_id
        self.identity = platform.node(), self.bus
        self.kernels = CudaKernels(cupy)
        self._pinned = library.load("cupyx").empty_pinned

    def put(self, array: Any) -> Any:
        return self.xp.asarray(array)

    def get(self, array: Any) -> Any:
        if isinstance(array, np.ndarray):
            return array
        if not array.size:
            return np.empty(array.shape, array.dtype)
        if array.nbytes > PIECE_BYTES:  # CuPy's pool would keep that much pinned for good
            return array.get()
        return array.get(out=self._pinned(array.shape, array.dtype))

    def upload(self, X: Any) -> Any:
        if not isinstance(X, np.ndarray):
            sparse = library.load("cupyx.scipy.sparse")
            if isinstance(X, self.xp.ndarray) or sparse.issparse(X):
                return X
            _require_indices(X)
            return (sparse.csc_matrix if X.format == "csc" else sparse.csr_matrix)(X)
        if lies_by_columns(X):
            return self.upload(X.T).T
        copy = self.xp.empty(X.shape, X.dtype)
        deque(send(X, copy), 0)
        return copy

    def spare_bytes(self, X: Any) -> int:
        return min(self.memory()[0] // 2, max(X.nbytes, 1 << 28))

    def current(self) -> AbstractContextManager[Any]:
        return self.xp.cuda.Device(self.index)

    def wait(self) -> None:
        """Wait for the work queued so far."""
        self.xp.cuda.get_current_stream().synchronize()

    def memory(self) -> tuple[int, int]:
        """The bytes that this process can still allocate, and all of the device's."""
        with self.current():
            free, total = self.xp.cuda.runtime.memGetInfo()
            pool = self.xp.get_default_memory_pool()
            free += pool.free_bytes()
            if limit := pool.get_limit():
                free = min(free, limit - pool.used_bytes())
        return free, total

    def model(self) -> str:
        """The maker's name for it."""
        return self.xp.cuda.runtime.getDeviceProperties(self.index)["name"].decode()


def gpu_at(index: int) -> Gpu:
    """The GPU with this index."""
    return _gpu(library.load("cupy"), index)


_gpu = cache(Gpu)


def visible_gpus() -> int:
    """How many GPUs this process may use; without any, an error that says what is missing."""
    cupy = library.load("cupy")
    try:
        if count := cupy.cuda.runtime.getDeviceCount():
            return count
        cause = "no device"
    except RuntimeError as error:
        cause = str(error)
    if "InsufficientDriver" in cause:
        raise GpuUnavailableError(
            "no GPU can be used: the NVIDIA driver is missing, or is too old for the installed "
            "CuPy. Check with `nvidia-smi`; a driver for CUDA 12 needs psfit's `cuda12` extra"
        )
    names = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"
    masks = "".join(f"; {name} is {os.environ[name]!r}" for name in names if name in os.environ)
    raise GpuUnavailableError(
        f"no GPU is visible ({cause}{masks}). Under Slurm, ask for one with --gpus-per-node"
    )


def open_gpu(index: int | None = None) -> Gpu:
    """The current GPU, `tried_out`. The index of a rank on its node first makes that one current.

    Indices count the visible devices only, and wrap around. So they are right both when Slurm
    shows a task all of its node's GPUs and when it shows it one.
    """
    count, cuda = visible_gpus(), library.load("cupy").cuda
    with _explained():
        if index is not None:
            # For good: going back to GPU 0 would give every rank a context, and memory, there.
            cuda.Device(index % count).use()
        gpu = gpu_at(cuda.runtime.getDevice())
    return tried_out(gpu)


def tried_out(gpu: Device) -> Gpu:
    """A GPU, once its kernels and libraries have given the CPU's results."""
    assert isinstance(gpu, Gpu)
    with _explained():
        faults = _faults(gpu)
    if faults:
        raise GpuFaultError(
            f"{gpu.name} ({gpu.model()}) gives other results than the CPU in {', '.join(faults)}. "
            "Its driver, CuPy or psfit's kernels are at fault; device='cpu' avoids it"
        )
    return gpu


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise GpuUnavailableError(
            f"the GPU cannot be used: {type(error).__name__}: {str(error).strip():.500}. If a CUDA "
            "library is missing, psfit's `cuda13` and `cuda12` extras install them all"
        ) from error


@cache
def _faults(gpu: Gpu) -> list[str]:
    from psfit.kernels.cuda.self_check import faults_of  # it imports SciPy

    with gpu.current():
        return faults_of(gpu)


def _require_indices(X: Any) -> None:
    """An older CuPy would cut them down to 32 bits without a word."""
    if max(X.nnz, *X.shape) >= 2**31 and NumpyVersion(library.load("cupy").__version__) < "14.1.0":
        raise GpuUnavailableError(
            f"a sparse X of {X.nnz:,} entries needs 64-bit indices, and so CuPy 14.1 or later. "
            "Upgrade it, or use more ranks"
        )


def adopt(data: Any) -> Any:
    """A user's array on a GPU as a CuPy array over the same memory; a sparse matrix as it is."""
    cupy = library.load("cupy")
    if isinstance(data, cupy.ndarray) or is_sparse(data):
        return data
    if not hasattr(data, "__dlpack_device__"):
        return cupy.asarray(data)
    with cupy.cuda.Device(int(data.__dlpack_device__()[1])):
        return cupy.from_dlpack(data)
