"""The stand-in's modules, by the names that psfit loads."""

import numpy as np

from tests.gpu.emulator import Kernel
from tests.gpu.standin.arrays import Array, inner, lifted
from tests.gpu.standin.machine import MACHINE, Mirror
from tests.gpu.standin.nccl import Nccl
from tests.gpu.standin.sparse import Sparse

# NumPy functions whose counterparts in CuPy take device arrays only, and never wait.
_ON_ARRAYS = {"abs", "ascontiguousarray", "clip", "concatenate", "cumsum", "diag", "log1p"}
_ON_ARRAYS |= {"exp", "log", "maximum", "minimum", "outer", "where", "sqrt", "stack", "zeros_like"}
_ON_ARRAYS |= {"isfinite", "matmul", "multiply", "square"}
_CREATING = {"eye", "full", "ones", "zeros"}


class Device(Mirror):
    _path = "cupy.cuda.Device"

    def __init__(self, index):
        self._index, self.pci_bus_id = index, f"0000:{MACHINE.first_gpu + index:02x}:00.0"

    def use(self):
        MACHINE.current = self._index

    def __enter__(self):
        self._before, MACHINE.current = MACHINE.current, self._index

    def __exit__(self, *error):
        MACHINE.current = self._before


class Event(Mirror):
    _path = "cupy.cuda.Event"

    def synchronize(self):
        MACHINE.wait()
        for copy in self._copies:
            copy.finish()


class Stream(Mirror):
    """Copies on a stream of their own land only once something waits for them."""

    _path, ptr = "cupy.cuda.Stream", 0

    def __init__(self, non_blocking=False):
        self._copies = []

    def record(self):
        event = Event()
        event._copies = self._copies.copy()
        return event

    def wait_event(self, event):
        for copy in event._copies:
            copy.land()

    def synchronize(self):
        self.record().synchronize()


class CurrentStream(Stream):
    _path = "cupy.cuda.Stream.null"


class Runtime(Mirror):
    _path, is_hip = "cupy.cuda.runtime", False

    def getDeviceCount(self):
        if not MACHINE.gpus:
            raise RuntimeError("cudaErrorNoDevice: no CUDA-capable device is detected")
        return MACHINE.gpus

    def getDevice(self):
        return MACHINE.current

    def getDeviceProperties(self, index):
        return {"name": b"stand-in"}

    def memGetInfo(self):
        return MACHINE.memory - MACHINE.used, MACHINE.memory


class Cuda(Mirror):
    _path, runtime, Device, Stream = "cupy.cuda", Runtime(), Device, Stream

    def get_current_stream(self):
        return CurrentStream()


class Pool(Mirror):
    _path = "cupy.cuda.MemoryPool"

    def free_bytes(self):
        return 0

    def used_bytes(self):
        return MACHINE.used

    def get_limit(self):
        return MACHINE.memory


class RawModule(Mirror):
    _path = "cupy.RawModule"

    def __init__(self, *, code, options, name_expressions):
        self._code, self._names, self._gpu = code, name_expressions, MACHINE.current

    def get_function(self, name):
        kernel = Kernel(self._code, self._names, name)

        def launch(grid, block, arguments):
            assert self._gpu == MACHINE.current, "the module was loaded on another device"
            MACHINE.launches[name.split("<")[0]] += 1
            MACHINE.busy = True
            kernel(grid, block, inner(arguments))
            if name.split("<")[0] == MACHINE.wrong:
                inner(arguments[-1])[...] *= 1.0001

        return launch


class Linalg(Mirror):
    _path = "cupy.linalg"
    inv = staticmethod(lifted(np.linalg.inv))
    cholesky = staticmethod(lifted(np.linalg.cholesky))


class Cupy(Mirror):
    _path, ndarray, RawModule, cuda, linalg = "cupy", Array, RawModule, Cuda(), Linalg()

    __version__ = "14.1.0"

    def __getattr__(self, name):
        if name not in _ON_ARRAYS | _CREATING:
            raise AttributeError(f"the stand-in has no cupy.{name}; add it if it never waits")
        return MACHINE.recorded(f"cupy.{name}", lifted(getattr(np, name)))

    def asarray(self, source):
        if isinstance(source, Array):
            return source
        copy = np.array(source, order="K")
        MACHINE.uploads.append(copy.nbytes)
        MACHINE.busy = True
        return Array(copy)

    def empty(self, shape, dtype=float, order="C"):
        """Filled so that reading it before writing shows."""
        MACHINE.claim(int(np.prod(shape)) * np.dtype(dtype).itemsize)
        return Array(np.full(shape, np.nan if np.dtype(dtype).kind == "f" else 99, dtype, order))

    def empty_like(self, other):
        return self.empty(other.shape, other.dtype)

    def from_dlpack(self, source):
        return source.__dlpack__()

    def get_default_memory_pool(self):
        return Pool()


class Cupyx(Mirror):
    _path = "cupyx"

    def empty_pinned(self, shape, dtype):
        return np.empty(shape, dtype)


MODULES = {module._path: module for module in (Cupy(), Cupyx(), Sparse(), Nccl())}
