"""Pickles in which a long array costs only as much as it says, and pieces that MPI can count.

A model is a few coefficients among zeros, and a request names long runs of columns. Written out,
either would grow with the number of features.
"""

import io
import pickle
from typing import Any

import numpy as np

from psfit.kernels.arrays import Indices

_LONG = 128
#: Before its version 4, which Open MPI 5 does not follow, MPI counts in 32 bits.
MOST_BYTES = 1 << 30


def pieces(array: Any) -> list[Any]:
    """Views of a contiguous array on either device, each short enough for one call of MPI."""
    if array.nbytes <= MOST_BYTES:
        return [array]
    flat, step = array.ravel(), MOST_BYTES // array.itemsize
    return [flat[start : start + step] for start in range(0, flat.size, step)]


def packed(value: Any) -> bytes:
    """Like `pickle.dumps`, and read by `pickle.loads` with every bit intact."""
    _Packer(stream := io.BytesIO()).dump(value)
    return stream.getvalue()


class _Packer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is not np.ndarray or value.size < _LONG or not value.flags.c_contiguous:
            return NotImplemented
        if value.dtype == np.float64:
            rebuild, words = _among_zeros, value.ravel().view(np.int64)
        elif value.dtype == np.int64:
            rebuild, words = _in_runs, np.diff(value.ravel(), prepend=-1) - 1
        else:
            return NotImplemented
        if 4 * np.count_nonzero(words) > value.size:
            return NotImplemented
        places = np.flatnonzero(words)
        return rebuild, (value.shape, places.tobytes(), words[places].tobytes())


def _words(shape: tuple[int, ...], places: bytes, nonzero: bytes) -> Indices:
    words = np.zeros(shape, np.int64)
    words.ravel()[np.frombuffer(places, np.intp)] = np.frombuffer(nonzero, np.int64)
    return words


def _among_zeros(shape: tuple[int, ...], places: bytes, nonzero: bytes) -> Any:
    return _words(shape, places, nonzero).view(np.float64)


def _in_runs(shape: tuple[int, ...], places: bytes, nonzero: bytes) -> Any:
    return np.cumsum(_words(shape, places, nonzero) + 1).reshape(shape) - 1
