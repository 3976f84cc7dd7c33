"""The host as a device: what code that runs on either device asks of it."""

from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from psfit import kernels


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
