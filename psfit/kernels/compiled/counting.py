"""Sums by code, for text columns and genotypes."""

import numpy as np
from numpy.typing import NDArray

from psfit.kernels import threads
from psfit.kernels.arrays import Floats, Indices
from psfit.kernels.compiled.jit import jit, read_only


def sums_by_code(codes: NDArray[np.int32], values: Floats, size: int) -> Floats:
    return _sums_by_code(read_only(codes), read_only(values), size)


@jit
def _sums_by_code(codes: NDArray[np.int32], values: Floats, size: int) -> Floats:
    sums = np.zeros((len(values), size))
    for vector in range(len(values)):
        own, entries = sums[vector], values[vector]
        for i in range(len(codes)):
            own[np.uintp(codes[i])] += entries[i]
    return sums


def genotype_sums(content: NDArray[np.uint8], starts: Indices, values: Floats) -> Floats:
    parts = threads.split(
        lambda a, z: _genotype_sums(read_only(content), starts[a:z], values),
        len(starts),
        len(starts) * values.size // 4,
    )
    return np.concatenate(parts, axis=1)


@jit
def _genotype_sums(content: NDArray[np.uint8], starts: Indices, values: Floats) -> Floats:
    """A sample's codes in four variants make one byte, so that one addition serves all four."""
    count, width = len(starts), values.shape[1] // 4
    sums = np.zeros((len(values), count, 4))
    # Each of a byte's four samples has its own bins, so that no addition waits for the last.
    joint, bins = np.empty((4, width), np.uint8), np.empty((4, 256))
    for first in range(0, count, 4):
        x0 = content[starts[first] :]
        x1 = content[starts[min(first + 1, count - 1)] :]
        x2 = content[starts[min(first + 2, count - 1)] :]
        x3 = content[starts[min(first + 3, count - 1)] :]
        j0, j1, j2, j3 = joint[0], joint[1], joint[2], joint[3]
        for b in range(width):
            a0, a1, a2, a3 = x0[b], x1[b], x2[b], x3[b]
            j0[b] = a0 & 3 | (a1 & 3) << 2 | (a2 & 3) << 4 | (a3 & 3) << 6
            j1[b] = (a0 & 12) >> 2 | a1 & 12 | (a2 & 12) << 2 | (a3 & 12) << 4
            j2[b] = (a0 & 48) >> 4 | (a1 & 48) >> 2 | a2 & 48 | (a3 & 48) << 2
            j3[b] = a0 >> 6 | (a1 & 192) >> 4 | (a2 & 192) >> 2 | a3 & 192
        for vector in range(len(values)):
            bins[:] = 0.0
            entries = values[vector]
            for b in range(width):
                at = np.uintp(4 * b)
                bins[0, j0[b]] += entries[at]
                bins[1, j1[b]] += entries[at + np.uintp(1)]
                bins[2, j2[b]] += entries[at + np.uintp(2)]
                bins[3, j3[b]] += entries[at + np.uintp(3)]
            for byte in range(256):
                total = bins[0, byte] + bins[1, byte] + bins[2, byte] + bins[3, byte]
                for variant in range(min(4, count - first)):
                    sums[vector, first + variant, byte >> 2 * variant & 3] += total
    return sums
