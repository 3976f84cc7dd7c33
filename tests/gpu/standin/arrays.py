"""Device arrays, which refuse to mix with host arrays or with those of another GPU."""

import ctypes
import operator
from types import SimpleNamespace

import numpy as np

from tests.gpu.standin.machine import MACHINE, Mirror, Operand

_PLAIN = {"dtype", "itemsize", "nbytes", "ndim", "shape", "size", "strides"}
# Only what never waits for the device is listed.
_LIFTED = {"T", "all", "astype", "copy", "max", "min", "ravel", "reshape", "sum", "transpose"}


def inner(value):
    if isinstance(value, Array):
        assert value._gpu == MACHINE.current, "the array is not on the current device"
        return value._a
    if isinstance(value, np.ndarray):
        raise TypeError("a host array was mixed with a device array")
    if isinstance(value, list) and not all(isinstance(item, Array) for item in value):
        raise TypeError("a list of host values was mixed with a device array")
    return type(value)(map(inner, value)) if isinstance(value, list | tuple) else value


def outer(value):
    """A result stays on the device even if it is one number."""
    return Array(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


def lifted(function):
    def call(*arguments, **keywords):
        MACHINE.busy = True
        with np.errstate(all="ignore"):  # a GPU never warns
            return outer(function(*inner(arguments), **{k: inner(v) for k, v in keywords.items()}))

    return call


def _matmul(left, right):
    """CuPy first copies an operand that cuBLAS cannot read as it lies."""
    common = np.result_type(left, right)
    copied = (item for item in (left, right) if not item.flags.forc or item.dtype != common)
    MACHINE.claim(sum(item.size for item in copied) * common.itemsize)
    return left @ right


class Flags(Mirror):
    _path = "cupy._core.flags.Flags"

    @classmethod
    def _of(cls, array):
        flags = cls()
        flags.forc = array.flags.forc
        return flags


class Copy:
    """From a host buffer, which must not change until the host has waited for the copy."""

    def __init__(self, source, target):
        self._source, self._target, self._bytes = source, target, source.tobytes()

    def land(self):
        if self._target is not None:
            self._target[...], self._target = self._source, None

    def finish(self):
        self.land()
        if self._source is not None:
            assert self._source.tobytes() == self._bytes, "a buffer was reused while being sent"
            self._source = self._bytes = None


class Array(Operand):
    def __init__(self, array, gpu=None):
        MACHINE.hold(array)
        self._a, self._gpu = array, MACHINE.current if gpu is None else gpu

    def __getattr__(self, name):
        if name == "__cuda_array_interface__":
            assert MACHINE.mpi_is_aware, "segmentation fault: this MPI cannot read device memory"
            assert not MACHINE.busy, "MPI was given an array that may still be being computed"
            return {**self._a.__array_interface__, "version": 3}
        if name in _PLAIN:
            value = getattr(self._a, name)
        elif name == "T":
            value = Array(self._a.T, self._gpu)
        elif name in _LIFTED:
            value = lifted(getattr(inner(self), name))
        elif hasattr(Array, f"_our_{name}"):
            value = getattr(self, f"_our_{name}")
        else:
            raise AttributeError(name)
        return MACHINE.recorded(f"cupy.ndarray.{name}", value)

    _our_flags = property(lambda self: Flags._of(self._a))
    _our_device = property(lambda self: SimpleNamespace(id=self._gpu))

    @property
    def _our_data(self):
        def copy(source, size):
            ctypes.memmove(self._a.ctypes.data, source.ptr, size)

        return SimpleNamespace(ptr=self._a.ctypes.data, copy_from_device_async=copy)

    def _our_get(self, out=None):
        MACHINE.wait()
        MACHINE.downloads.append(self._a.nbytes)
        if out is None:
            return self._a.copy()
        assert (out.shape, out.dtype) == (self._a.shape, self._a.dtype)
        out[...] = self._a
        return out

    def _our_set(self, source, stream):
        assert (source.shape, source.dtype) == (self._a.shape, self._a.dtype)
        assert self._a.flags.c_contiguous
        MACHINE.uploads.append(source.nbytes)
        MACHINE.busy = True
        stream._copies.append(Copy(source, inner(self)))

    def __dlpack_device__(self):
        return 2, self._gpu

    def __len__(self):
        return len(self._a)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key):
        key = inner(key if isinstance(key, tuple) else (key,))
        if any(getattr(part, "dtype", None) == np.bool_ for part in key):
            MACHINE.wait()  # for the size of the result
        # As in CuPy, a single entry is a view.
        key = key if any(part is Ellipsis for part in key) else (*key, ...)
        return Array(self._a[key], self._gpu)

    def __setitem__(self, key, value):
        lifted(operator.setitem)(self, key, value)

    def __float__(self):
        return float(self.get())

    def __int__(self):
        return int(self.get())

    def __bool__(self):
        return bool(self.get())

    def __matmul__(self, other):
        return lifted(_matmul)(self, other)

    def __neg__(self):
        return lifted(operator.neg)(self)


def _add_operator(name, reflects):
    forward = lifted(getattr(operator, name))
    setattr(Array, f"__{name}__", lambda self, other: forward(self, other))
    if reflects:
        setattr(Array, f"__r{name}__", lambda self, other: forward(other, self))


for _name in ("add", "sub", "mul", "truediv", "pow"):
    _add_operator(_name, reflects=True)
    _add_operator(f"i{_name}", reflects=False)
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    _add_operator(_name, reflects=False)
