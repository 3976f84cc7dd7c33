"""The pretended GPUs, and the record of what was asked of them."""

import threading
import weakref
from collections import Counter

import numpy as np


class OutOfMemoryError(MemoryError):
    def __init__(self, size, total):
        super().__init__(f"Out of memory allocating {size:,} bytes (allocated so far: {total:,})")


class Machine:
    def __init__(self):
        #: Each use of CuPy: its full name, and for a call its count of positions and its keywords.
        self.names = set()
        self.reset()

    def reset(self, gpus=1, memory=80 * 10**9):
        self.gpus, self.memory = gpus, memory
        #: What a process sees as GPU 0 is this one of the host's.
        self.first_gpu = 0
        self.mpi_is_aware, self.has_nccl, self.nccl_works = False, True, True
        #: The kernel whose results are to be a little off.
        self.wrong = None
        self.uploads, self.downloads, self.launches = [], [], Counter()
        #: The GPUs that were ever made current, each of which then holds memory for the process.
        self.contexts = set()
        self.waits, self.busy = 0, False
        self._held, self.peak = {}, 0
        self._thread = threading.local()

    @property
    def current(self):
        return getattr(self._thread, "current", 0)

    @current.setter
    def current(self, index):
        assert 0 <= index < self.gpus, "invalid device ordinal"
        self._thread.current = index
        self.contexts.add(index)

    @property
    def used(self):
        return sum(list(self._held.values()))

    def wait(self):
        self.waits, self.busy = self.waits + 1, False

    def claim(self, size):
        """Check that this many more bytes fit."""
        if (used := self.used) + size > self.memory:
            raise OutOfMemoryError(size, used)
        self.peak = max(self.peak, used + size)

    def hold(self, array):
        """Count the memory under an array for as long as it lives."""
        while isinstance(array.base, np.ndarray):
            array = array.base
        if id(array) not in self._held:
            self.claim(array.nbytes)
            self._held[id(array)] = array.nbytes
            weakref.finalize(array, self._held.pop, id(array), None)

    def recorded(self, name, value):
        """Note the use of a name, and of its arguments if it is called."""
        self.names.add((name, None, ()))
        if not callable(value) or isinstance(value, type):
            return value

        def call(*arguments, **keywords):
            self.names.add((name, len(arguments), tuple(sorted(keywords))))
            return value(*arguments, **keywords)

        return call


MACHINE = Machine()


class Mirror:
    """Stands for the class or module of CuPy that `_path` names, and records each use."""

    _path = None

    def __new__(cls, *arguments, **keywords):
        if arguments or keywords:
            MACHINE.names.add((cls._path, len(arguments), tuple(sorted(keywords))))
        return super().__new__(cls)

    def __getattribute__(self, name):
        value = super().__getattribute__(name)
        if name.startswith("_") or isinstance(value, Mirror | Operand):
            return value
        return MACHINE.recorded(f"{self._path}.{name}", value)


class Operand:
    """Keeps NumPy's functions and operators away."""

    __array_ufunc__ = None

    def __array__(self, *arguments, **keywords):
        raise TypeError("implicit conversion of a device array to NumPy")

    def __array_function__(self, function, *rest):
        raise TypeError(f"numpy.{function.__name__} was given a device array")
