"""The memory that copies of columns may use."""

from weakref import ref

import numpy as np

from psfit.kernels.arrays import Floats, Indices
from psfit.kernels.host import Device


class Scratch:
    """Named buffers within one limit. Reusing them spares the page faults of fresh memory."""

    def __init__(self, device: Device, limit: int) -> None:
        self.device = device
        #: In bytes.
        self.limit = limit
        self._buffers: dict[str, Floats] = {}
        self._contents: dict[str, tuple[ref[object], Indices]] = {}

    def take(self, name: str, n: int, m: int) -> Floats | None:
        """An (n, m) array by columns over the last one of that name; None if there is no room."""
        if name not in self._buffers or len(self._buffers[name]) < n * m:
            self._buffers.pop(name, None)
            self._contents.pop(name, None)
            room = self.limit // 8 - sum(map(len, self._buffers.values()))
            if n * m > room:
                return None
            try:
                size = max(n * m, min(3 * n * m // 2, 3 * room // 4))
                self._buffers[name] = self.device.xp.empty(size)
            except MemoryError:  # another process on the same GPU has taken the room
                return None
        return self._buffers[name][: n * m].reshape(m, n).T

    def exchange(self, name: str, source: object, columns: Indices) -> Indices:
        """Note that a buffer is to hold these columns of `source`; return those that it has now."""
        before, self._contents[name] = self._contents.get(name), (ref(source), columns)
        return before[1] if before and before[0]() is source else np.zeros(0, np.intp)
