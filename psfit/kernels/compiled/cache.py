"""Compiled kernels on disk.

Numba's own cache numbers its files through an index, on which processes can race, and it misses
changes in a kernel's callees. Here each kernel has one file, which says what it was made from.
"""

import hashlib
import inspect
import os
import pickle
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, serialize
from numba.core.compiler_lock import global_compiler_lock

if hasattr(os, "register_at_fork"):  # a child would wait for ever on another thread's compiling
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=lambda: global_compiler_lock.__init__(),
    )


class KernelCache(caching.NullCache):
    """A function's files. One that cannot be read or written only means compiling again."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._folder = Path(inspect.getfile(function)).parent
        self._format: Any
        try:
            self._format = caching.CompileResultCacheImpl(function)
        except RuntimeError:  # no folder can be written
            self._format = None

    def read(self, parameters: Any, codegen: Any) -> Any:
        """What was written for these types, this processor and today's source; or None."""
        with suppress(OSError):
            stored = self._path(parameters, codegen).read_bytes() if self._format else b""
            if stored[:32] == self._checksum(stored[32:]):
                return pickle.loads(stored[32:])
        return _say_compiling()

    def write(self, parameters: Any, codegen: Any, value: Any) -> None:
        if not self._format:
            return
        payload, path = serialize.dumps(value), self._path(parameters, codegen)
        draft = path.with_suffix(f".{uuid.uuid4().hex}")
        with suppress(OSError):
            try:
                draft.write_bytes(self._checksum(payload) + payload)
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        target_context.refresh()
        stored = self.read(sig, target_context.codegen())
        return stored and self._format.rebuild(target_context, stored)

    def save_overload(self, sig: Any, data: Any) -> None:
        self.write(sig, data.codegen, data._reduce())

    def _path(self, parameters: Any, codegen: Any) -> Path:
        target = repr([*map(str, parameters), codegen.magic_tuple()]).encode()
        name = f"{self._format.filename_base}.{hashlib.sha256(target).hexdigest()[:16]}.nbc"
        return Path(self._format.locator.get_cache_path(), name)

    def _checksum(self, payload: bytes) -> bytes:
        return hashlib.sha256(_sources(self._folder) + payload).digest()


def cache_folder() -> str | None:
    """Where kernels are kept; None if no folder can be written."""
    own = KernelCache(cache_folder)._format
    return own and own.locator.get_cache_path()


@cache
def _sources(folder: Path) -> bytes:
    """A digest of what a kernel may be made from: its own folder, `psfit.kernels` and Numba."""
    files = sorted({*folder.glob("*.py"), *Path(__file__).parents[1].rglob("*.py")})
    return hashlib.sha256(
        b"".join([numba.__version__.encode(), *map(Path.read_bytes, files)])
    ).digest()


@cache
def _say_compiling() -> None:
    if sys.stderr and sys.stderr.isatty():
        print("psfit: compiling kernels, which later runs will reuse", file=sys.stderr)
