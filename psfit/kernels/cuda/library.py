"""The one place that imports CuPy."""

import warnings
from importlib import import_module
from typing import Any


class GpuUnavailableError(RuntimeError):
    """A GPU was asked for, and something that it needs is missing."""


class GpuFaultError(GpuUnavailableError):
    """A GPU runs, but its results are wrong."""


def load(name: str) -> Any:
    """A module of CuPy, such as "cupy" or "cupyx.scipy.sparse"."""
    try:
        return import_module(name)
    except ImportError as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name in ("cupy", "cupyx")
        cause = "is not installed" if absent else f"cannot be loaded ({str(error).strip():.300})"
        raise GpuUnavailableError(
            f"a GPU needs CuPy, which {cause}. Install psfit with its `cuda13` or `cuda12` extra, "
            "whichever version `nvidia-smi` shows; for an AMD GPU, install CuPy's ROCm build"
        ) from error


def nccl() -> Any:
    """CuPy's NCCL module, or None if the library is missing."""
    with warnings.catch_warnings(action="ignore"):  # CuPy's advice to install it
        module = load("cupy.cuda.nccl")
    return module if module.available else None
