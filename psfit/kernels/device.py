"""Where an array lives. Code that runs on either device asks it for `xp` and `kernels`."""

from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from psfit import kernels
from psfit.kernels.arrays import Floats

DEVICES = ("auto", "cpu", "cuda")
# DLPack's codes for CUDA, ROCm and CUDA's managed memory.
_GPU_MEMORY = (2, 10, 13)


class Device:
    """The host. `psfit.kernels.cuda.gpu.Gpu` overrides everything."""

    name = "cpu"
    is_gpu = False
    #: Equal on ranks that share a GPU.
    identity: Hashable = None
    #: A GPU's address on the PCI bus.
    bus = ""
    #: NumPy, or its counterpart.
    xp: Any = np
    kernels: Any = kernels

    def put(self, array: Any) -> Any:
        """The array on this device, without waiting. One that is already here is not copied."""
        return array

    def get(self, array: Any) -> Any:
        """The array on the host, after waiting for the work that makes it."""
        return array

    def upload(self, X: Any) -> Any:
        """`put` for a large matrix, dense or sparse."""
        return X

    def spare_bytes(self, X: Any) -> int:
        """How much memory copies of the columns of a dense X may take."""
        return max(X.nbytes * 3 // 14, 1 << 24)

    def current(self) -> AbstractContextManager[Any]:
        """A block in which new arrays and kernels go to this device."""
        return nullcontext()


HOST = Device()


def device_of(array: Any) -> Device:
    """The device of a NumPy or CuPy array."""
    if isinstance(array, np.ndarray | np.generic):
        return HOST
    from psfit.kernels.cuda.gpu import gpu_at

    return gpu_at(array.device.id)


def to_host(array: Any) -> Floats:
    """A NumPy or CuPy array as a NumPy array."""
    return device_of(array).get(array)


def is_on_gpu(data: Any) -> bool:
    """Whether a user's array or sparse matrix, of any library, is in a GPU's memory."""
    if hasattr(type(data), "tocsc"):
        data = getattr(data, "data", None)
    if hasattr(type(data), "__dlpack_device__"):
        return data.__dlpack_device__()[0] in _GPU_MEMORY
    return hasattr(type(data), "__cuda_array_interface__")
