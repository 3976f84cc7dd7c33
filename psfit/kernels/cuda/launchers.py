"""The kernels on CuPy arrays. `psfit.kernels.reference` documents what each computes.

None of them waits for the device: a number comes back as an array without dimensions. Vectors
must be contiguous, while a dense X may have any strides.
"""

from typing import Any

import numpy as np

from psfit.kernels.arrays import FEW_PRODUCTS, TIE, lies_by_columns
from psfit.kernels.cuda import sources
from psfit.kernels.reference_thresholds import DIGIT_BITS, SHORT_RUN

# These are fixed in the sources too.
_THREADS, _TILE, _ROWS_PER_TEAM, _COLUMNS_PER_TEAM = 256, 32, 4, 2
# Enough blocks to fill any device several times over, if a thread still has this many rows.
_BLOCKS, _LEAST_ROWS = 4096, 32
# Entries in the dense block that stands for some columns of a sparse matrix.
_SPREAD_ENTRIES = 1 << 23
_C_TYPES = {"float32": "float", "float64": "double", "int32": "int", "int64": "long long"}
_C_TYPES |= {
    "int8": "signed char",
    "uint8": "unsigned char",
    "int16": "short",
    "uint16": "unsigned short",
}
_FILE_OF = {name: file for file, (names, _) in sources.FILES.items() for name in names}


def _blocks(count: int, size: int) -> int:
    return -(-count // size)


def _threads(count: int) -> int:
    """The least power of two that covers `count`, up to a full block."""
    return min(_THREADS, 1 << max(count - 1, 0).bit_length())


def _shares(size: int) -> tuple[int, int]:
    """How many blocks take consecutive entries, and how many each takes."""
    share = max(_blocks(size, _BLOCKS // 4), _THREADS * _LEAST_ROWS)
    return _blocks(size, share), share


def _strides(X: Any) -> tuple[int, int]:
    return X.strides[0] // X.itemsize, X.strides[1] // X.itemsize


class CudaKernels:
    """Compiles each file when it is first needed."""

    # Rank-one updates gain nothing from a kernel of ours.

    def __init__(self, cupy: Any) -> None:
        self._xp = cupy
        self._modules: dict[str, Any] = {}
        self._functions: dict[tuple[Any, ...], Any] = {}

    def dense_moments(self, X: Any, shift: Any, weights: Any, values: Any) -> Any:
        return self._sum_down_columns("dense_moments", 3, X, shift, weights, values)

    def dense_products(self, X: Any, shift: Any, values: Any) -> Any:
        values, height = self._xp.ascontiguousarray(values), len(values)
        sums = self._sum_down_columns("dense_products", FEW_PRODUCTS, X, shift, values, height)
        return sums[:height]

    def dense_times(self, X: Any, shift: Any, coef: Any) -> Any:
        (n, p), by_columns = X.shape, lies_by_columns(X)
        # Down columns, neighbouring threads take neighbouring rows, unless there are too few.
        lanes = min(
            _threads(p // 8),
            max(4, _threads(_BLOCKS * 64 // max(n, 1))) if by_columns else 32,
        )
        out = self._xp.empty(n)
        arguments = X, n, p, *_strides(X), lanes, not by_columns, shift, coef, out
        blocks = _blocks(n, _THREADS // lanes * _ROWS_PER_TEAM)
        self._launch("dense_times", (blocks,), _THREADS, arguments)
        return out

    def gather(
        self, X: Any, start: int, columns: Any, centre: Any, factor: Any, scale: Any, out: Any
    ) -> None:
        n, m = out.shape
        source = X[start:], n, m, *_strides(X), lies_by_columns(X), columns, centre, factor, scale
        tiles = _blocks(n, _TILE) * _blocks(m, _TILE)
        self._launch("gather", (tiles,), _THREADS, (*source, out, *_strides(out)))

    def logistic_rows(self, y: Any, eta: Any) -> tuple[Any, Any, Any]:
        out = self._xp.empty((3, len(y)), y.dtype)
        self._launch("logistic_rows", (_blocks(len(y), _THREADS),), _THREADS, (y, eta, len(y), out))
        return out[0], out[1], out[2]

    def sparse_moments(self, X: Any, weights: Any, values: Any) -> Any:
        p = X.shape[1]
        # Columns are uneven, so even where most are short a team is not one thread.
        lanes, out = _threads(max(8, len(X.data) // max(p, 1) // 4)), self._xp.empty((3, p))
        arguments = X.data, X.indices, X.indptr, p, lanes, weights, values, out
        self._launch("sparse_moments", (_blocks(p, _THREADS // lanes),), _THREADS, arguments, 2)
        return out

    def sparse_times(self, X: Any, coef: Any) -> Any:
        """X is CSR here."""
        return X @ coef

    def sparse_transposed_times(self, X: Any, values: Any) -> Any:
        return X.T @ values

    def sparse_gram(self, left: Any, weights: Any, right: Any) -> Any:
        """`right` is CSC here. A product of two sparse matrices would wait for its own size."""
        n, height = left.shape
        out, step = self._xp.empty((height, right.shape[1])), max(1, _SPREAD_ENTRIES // max(n, 1))
        for first in range(0, height, step):
            block = self._xp.zeros((min(step, height - first), n))
            arguments = left.data, left.indices, left.indptr, first, n, weights, block
            self._launch("sparse_spread", (len(block),), _THREADS, arguments, 2)
            out[first : first + step] = (right.T @ block.T).T
        return out

    def l0_proximal(self, vector: Any, starts: Any, k: int) -> tuple[Any, Any]:
        xp, groups = self._xp, len(starts) - 1
        kept, directions = xp.empty_like(vector), xp.empty_like(vector)
        arguments = vector, starts, groups, k, TIE, xp.empty(groups), kept, directions
        self._launch("l0_proximal", (1,), _threads(groups), arguments)
        return kept, directions

    def bilinear_step(self, w: Any, s: Any, v: float, ratio: float, starts: Any) -> tuple[Any, Any]:
        z, t, groups = self._xp.empty_like(w), self._xp.empty(()), len(starts) - 1
        arguments = w, s, float(v), float(ratio), starts, groups, z, t
        self._launch("bilinear_step", (1,), _threads(groups), arguments)
        return z, t

    def largest_in_runs(self, scores: Any, n: int, m: int) -> Any:
        mask, size = self._xp.empty(scores.shape, np.uint8), scores.size
        if m <= SHORT_RUN:
            self._for_each("short_runs", (scores, size, n, m, mask))
        else:
            self._launch("long_runs", (size // m,), _threads(m // 8), (scores, n, m, mask))
        return mask

    def digit_counts(self, scores: Any, prefix: Any, shift: int) -> Any:
        blocks, share = _shares(scores.size)
        partial = self._xp.empty((blocks, 1 << DIGIT_BITS))
        arguments = scores, scores.size, share, prefix, shift, partial
        self._launch("digit_counts", (blocks,), _THREADS, arguments)
        return partial.sum(axis=0)

    def above_threshold(self, scores: Any, threshold: Any, room: Any) -> Any:
        xp, (blocks, share) = self._xp, _shares(scores.size)
        ties, mask = xp.empty(blocks), xp.empty(scores.shape, np.uint8)
        lead = scores, scores.size, share, threshold
        self._launch("count_ties", (blocks,), _THREADS, (*lead, ties))
        self._launch("above_threshold", (blocks,), _THREADS, (*lead, xp.cumsum(ties), room, mask))
        return mask

    def reflect(self, V: Any, mask: Any, centre: Any, out: Any) -> None:
        self._for_each("reflect", (V, mask, centre, V.size, out))

    def advance(self, V: Any, mask: Any, W0: Any, step: float, factors: Any, move: Any) -> None:
        self._for_each("advance", (V, mask, W0, V.size, V.shape[1], float(step), factors, move))

    def _for_each(self, name: str, arguments: tuple[Any, ...]) -> None:
        """A thread for each entry of the first argument."""
        self._launch(name, (_blocks(arguments[0].size, _THREADS),), _THREADS, arguments)

    def _sum_down_columns(self, name: str, outputs: int, X: Any, *inputs: Any) -> Any:
        (n, p), by_columns = X.shape, lies_by_columns(X)
        # Even down columns a block takes several, which then share their reads of the inputs.
        teams = _blocks(p, _COLUMNS_PER_TEAM)
        across = min(_threads(teams), 8) if by_columns else _threads(teams)
        lanes, wide = _THREADS // across, _blocks(teams, across)
        runs = max(1, min(_BLOCKS // max(wide, 1), n // (lanes * _LEAST_ROWS)))
        partial = self._xp.empty((runs, outputs, p))
        arguments = X, n, p, *_strides(X), lanes, by_columns, *inputs, partial
        self._launch(name, (wide, runs), _THREADS, arguments)
        return partial.sum(axis=0)

    def _launch(
        self,
        name: str,
        grid: tuple[int, ...],
        threads: int,
        arguments: tuple[Any, ...],
        typed: int = 1,
    ) -> None:
        """Queue a kernel, whose template arguments are the types of its first `typed` arrays."""
        if not all(grid):
            return
        key = name, tuple(array.dtype for array in arguments[:typed])
        if key not in self._functions:
            types = ", ".join(_C_TYPES[dtype.name] for dtype in key[1])
            self._functions[key] = self._module(_FILE_OF[name]).get_function(f"{name}<{types}>")
        self._functions[key](grid, (threads,), tuple(map(_widened, arguments)))

    def _module(self, file: str) -> Any:
        if file not in self._modules:
            self._modules[file] = self._xp.RawModule(
                code=sources.source(file),
                options=sources.OPTIONS,
                name_expressions=sources.instances(file),
            )
        return self._modules[file]


def _widened(argument: Any) -> Any:
    """CuPy passes a number at its own width, and the kernels take 64 bits."""
    if isinstance(argument, int | np.integer):
        return np.int64(argument)
    return np.float64(argument) if isinstance(argument, float) else argument
