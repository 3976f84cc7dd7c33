"""How kernels are compiled."""

from collections.abc import Callable
from itertools import product
from typing import Any, TypeVar

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic
from numpy.typing import NDArray

from psfit.kernels.compiled.cache import KernelCache

F = TypeVar("F", bound=Callable[..., Any])

# Sums may be reordered so that they vectorise, but NaN and infinity keep their meaning.
OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}}
_LINE_BITS = 512


def jit(function: F) -> F:
    """Compile on first call, and keep the result on disk."""
    dispatcher = numba.njit(no_cfunc_wrapper=True, **OPTIONS)(function)
    dispatcher._cache = KernelCache(function)
    return dispatcher


def read_only(X: NDArray[Any]) -> NDArray[Any]:
    """Numba compiles anew for each writeable flag, so always show it the same one."""
    view = X.view()
    view.flags.writeable = False
    return view


@intrinsic(prefer_literal=True)
def prefetch(typing: Any, matrix: Any, top: Any, left: Any, height: Any, width: Any) -> Any:
    """In a kernel, ask the memory for a block of a matrix that lies by rows.

    Its `height` and `width` must be constants. It may lie beyond the matrix, as nothing is read.
    """
    step = _LINE_BITS // matrix.dtype.bitwidth
    lines = list(product(range(height.literal_value), range(0, width.literal_value, step)))

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        array, flag = context.make_array(matrix)(context, builder, arguments[0]), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, flag, flag, flag])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch")
        to_read, second_level, as_data = flag(0), flag(2), flag(1)
        for offsets in lines:
            index = list(map(builder.add, arguments[1:3], map(cgutils.intp_t, offsets)))
            entry = cgutils.get_item_pointer(context, builder, matrix, array, index)
            address = builder.bitcast(entry, cgutils.voidptr_t)
            builder.call(function, [address, to_read, second_level, as_data])

    return types.void(matrix, types.intp, types.intp, height, width), generate
