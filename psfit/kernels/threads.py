"""Threads for the passes over X.

Kernels release the GIL and run on plain Python threads. Unlike Numba's own pools, those survive
a fork and calls from several threads at once, both of which joblib does. Products are split over
the same threads, with BLAS on one: its idle workers spin, and NumPy and SciPy each have a pool,
so with many short calls a threaded BLAS is slower than a serial one.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import Context, ContextVar
from functools import cache
from typing import TypeVar

from threadpoolctl import ThreadpoolController

T = TypeVar("T")
U = TypeVar("U")

# Starting a thread costs about as much as streaming this many entries.
ENTRIES_PER_THREAD = 1_000_000
_count: ContextVar[int] = ContextVar("threads", default=1)
_blas_is_threaded: ContextVar[bool] = ContextVar("blas_is_threaded", default=False)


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


class _BlasLimit:
    """BLAS has one limit for the whole process: the first fit in saves it, the last restores it."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._saved: list[int] = []

    def forked(self) -> None:
        """In a child, no other thread is left to release the lock."""
        self._lock = threading.Lock()

    def outside(self) -> list[int]:
        """Each library's threads, as they are outside any fit."""
        with self._lock:
            return (
                self._saved if self._users else [lib.num_threads for lib in blas().lib_controllers]
            )

    @contextmanager
    def at(self, count: int) -> Iterator[None]:
        libraries = blas().lib_controllers
        with self._lock:
            if not self._users:
                self._saved = [library.num_threads for library in libraries]
            self._users += 1
            for library in libraries:
                library.set_num_threads(count)
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                for library, saved in zip(
                    () if self._users else libraries, self._saved, strict=False
                ):
                    library.set_num_threads(saved)


_blas_limit = _BlasLimit()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_blas_limit.forked)


def default_count(share: int) -> int:
    """`share` threads, or fewer if the environment or joblib has limited BLAS."""
    return min([share, *_blas_limit.outside()])


@contextmanager
def limit(count: int, *, long_products: bool = False) -> Iterator[None]:
    """Use `count` threads. They go to BLAS as well if its calls will be `long_products`."""
    tokens = _count.set(count), _blas_is_threaded.set(long_products)
    try:
        with _blas_limit.at(count if long_products else 1):
            yield
    finally:
        _count.reset(tokens[0])
        _blas_is_threaded.reset(tokens[1])


def parts(length: int, entries: int, *, products: bool = False) -> int:
    """Into how many ranges to split work on this many entries, done by BLAS if it is `products`."""
    if products and _blas_is_threaded.get():
        return 1
    return max(1, min(_count.get(), entries // ENTRIES_PER_THREAD, length))


def split(
    task: Callable[[int, int], T], length: int, entries: int, *, products: bool = False
) -> list[T]:
    """Results of ``task(start, stop)`` over consecutive ranges that cover ``range(length)``."""
    count = parts(length, entries, products=products)
    if count == 1:
        return [task(0, length)]
    edges = [length * part // count for part in range(count + 1)]
    with ThreadPoolExecutor(count - 1) as pool:
        others = pool.map(task, edges[1:-1], edges[2:])
        # An empty context, like the pool's, keeps the task from splitting again.
        return [Context().run(task, 0, edges[1]), *others]


def ahead(task: Callable[[T], U], items: Iterable[T], count: int) -> Iterator[tuple[T, U]]:
    """Each item with its result, in order, while `count` threads work on the next few."""
    started: deque[tuple[T, Future[U]]] = deque()
    with ThreadPoolExecutor(count) as pool:
        for item in items:
            started.append((item, pool.submit(task, item)))
            if len(started) > count:
                oldest, result = started.popleft()
                yield oldest, result.result()
        yield from ((item, result.result()) for item, result in started)


def one_ahead(items: Iterator[T]) -> Iterator[T]:
    """The items, none of which is None, while another thread fetches the next."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item
