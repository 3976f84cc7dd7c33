"""Where an array lives. Code that runs on either device asks it for `xp` and `kernels`."""

from typing import Any

import numpy as np

from psfit.kernels.arrays import Floats
from psfit.kernels.host import HOST, Device

DEVICES = ("auto", "cpu", "cuda")
# DLPack's codes for CUDA, ROCm and CUDA's managed memory.
_GPU_MEMORY = (2, 10, 13)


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
