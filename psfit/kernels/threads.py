"""One thread count for BLAS and the kernels.

Kernels release the GIL and run on plain Python threads. Unlike Numba's own pools, those survive
a fork and calls from several threads at once, both of which joblib does.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import TypeVar

from threadpoolctl import ThreadpoolController

T = TypeVar("T")

# Starting a thread costs about as much as streaming this many entries.
_ENTRIES_PER_THREAD = 1_000_000
_count: ContextVar[int] = ContextVar("threads", default=1)


def usable_cores() -> frozenset[int]:
    """The cores this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


@cache
def blas() -> ThreadpoolController:
    """The BLAS libraries of NumPy and SciPy."""
    import scipy.linalg  # noqa: F401  (it loads a second BLAS, which must be found too)

    return ThreadpoolController().select(user_api="blas")


def default_count(share: int) -> int:
    """`share` threads, or fewer if the environment or joblib has limited BLAS."""
    return min([share, *(library.num_threads for library in blas().lib_controllers)])


@contextmanager
def limit(count: int) -> Iterator[None]:
    """Run BLAS and the kernels on `count` threads."""
    token = _count.set(count)
    try:
        with blas().limit(limits=count):
            yield
    finally:
        _count.reset(token)


def split(task: Callable[[int, int], T], length: int, entries: int) -> list[T]:
    """Results of ``task(start, stop)`` over consecutive ranges that cover ``range(length)``."""
    parts = min(_count.get(), entries // _ENTRIES_PER_THREAD, length)
    if parts <= 1:
        return [task(0, length)]
    edges = [length * part // parts for part in range(parts + 1)]
    with ThreadPoolExecutor(parts - 1) as pool:
        others = pool.map(task, edges[1:-1], edges[2:])
        return [task(0, edges[1]), *others]
