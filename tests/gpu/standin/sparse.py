"""cupyx.scipy.sparse, which waits for the device where CuPy's does."""

import numpy as np
from scipy import sparse

from tests.gpu.standin.arrays import Array, inner
from tests.gpu.standin.machine import MACHINE, Mirror, Operand


class Matrix(Mirror, Operand):
    def __init__(self, matrix, canonical=False):
        self._path = f"cupyx.scipy.sparse.{matrix.format}_matrix"
        self._m, self._canonical = matrix, canonical
        self.shape, self.dtype, self.format = matrix.shape, matrix.dtype, matrix.format
        self.ndim, self.size = 2, matrix.nnz
        self.data, self.indices = Array(matrix.data), Array(matrix.indices)
        self.indptr = Array(matrix.indptr)

    def __new__(cls, *arguments):
        return object.__new__(cls)

    @property
    def T(self):
        return Matrix(self._m.T, self._canonical)

    def tocsc(self, copy=False):
        return Matrix(self._m.tocsc(copy))

    def tocsr(self, copy=False):
        return Matrix(self._m.tocsr(copy))

    def astype(self, dtype, copy=True):
        return Matrix(self._m.astype(dtype, copy=copy))

    def sum_duplicates(self):
        if not self._canonical:
            MACHINE.wait()
            self._m.sum_duplicates()
            self.__init__(self._m, canonical=True)

    def get(self):
        MACHINE.wait()
        return self._m.copy()

    def __getitem__(self, key):
        MACHINE.wait()  # for the number of entries
        return Matrix(self._m[inner(key)], self._canonical)

    def __matmul__(self, dense):
        self.sum_duplicates()
        MACHINE.busy = True
        return Array(self._m @ inner(dense))


def _made(kind, source):
    if isinstance(source, Array):
        MACHINE.wait()
        return Matrix(kind(inner(source)))
    assert source.dtype in (np.float32, np.float64)
    copy = kind(source, copy=True)
    MACHINE.uploads += [copy.data.nbytes, copy.indices.nbytes, copy.indptr.nbytes]
    return Matrix(copy)


class Sparse(Mirror):
    _path = "cupyx.scipy.sparse"

    def csr_matrix(self, source):
        return _made(sparse.csr_matrix, source)

    def csc_matrix(self, source):
        return _made(sparse.csc_matrix, source)

    def issparse(self, value):
        return isinstance(value, Matrix)
