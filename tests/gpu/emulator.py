"""CUDA source compiled for the CPU by g++, with the header beside this file."""

import ctypes
import hashlib
import os
import subprocess
import tempfile
import threading
from functools import cache
from pathlib import Path

import numpy as np

_ENTRIES = """
extern "C" bool launch_{0}(const unsigned* shape, void** arguments) {{
    return emulator::launch({1}, shape, arguments);
}}
extern "C" const char* signature_{0}() {{ return emulator::signature({1}); }}
"""
# Fortified builds refuse a jump to another stack.
_COMPILE = "g++ -std=c++17 -O1 -shared -fPIC -U_FORTIFY_SOURCE -fcf-protection=none -x c++ - -o"
_ONE_AT_A_TIME = threading.Lock()


@cache
def _library(source, names):
    text = Path(__file__).with_suffix(".h").read_text() + source
    text += "".join(_ENTRIES.format(*item) for item in enumerate(names))
    # Kept between processes, so that ranks do not each compile it.
    folder = Path(tempfile.gettempdir()) / f"psfit-emulator-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    path = folder / f"{hashlib.sha256((_COMPILE + text).encode()).hexdigest()}.so"
    if not path.exists():
        draft = path.with_suffix(f".{os.getpid()}")
        subprocess.run([*_COMPILE.split(), draft], input=text, text=True, check=True, timeout=200)
        draft.replace(path)
    return ctypes.CDLL(str(path))


class Kernel:
    """Takes NumPy arrays and scalars, and refuses what would fail or misread on a GPU."""

    def __init__(self, source, names, name):
        with _ONE_AT_A_TIME:
            library, place = _library(source, tuple(names)), list(names).index(name)
        self._name, self._launch = name, library[f"launch_{place}"]
        signature = library[f"signature_{place}"]
        self._launch.restype, signature.restype = ctypes.c_bool, ctypes.c_char_p
        self._codes = signature().decode().split()

    def __call__(self, grid, block, arguments):
        (wide, high), (threads,) = (*grid, 1)[:2], block
        assert 0 < wide < 2**31, grid
        assert 0 < high < 2**16, grid
        assert 0 < threads <= 256, block
        codes = [item.dtype.str[1:] + "*" * isinstance(item, np.ndarray) for item in arguments]
        assert codes == self._codes, f"{self._name} takes {self._codes}, not {codes}"
        assert all(item.ndim != 1 or item.flags.contiguous for item in arguments), self._name
        values = [
            np.array(item.ctypes.data if isinstance(item, np.ndarray) else item)
            for item in arguments
        ]
        places = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
        with _ONE_AT_A_TIME:
            together = self._launch((ctypes.c_uint * 3)(wide, high, threads), places)
        assert together, f"{self._name}: only some threads of a block reached a barrier"
