"""Calling a `compiled` function of a record from Python, or pointing to it."""

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from psfit import kernels
from psfit.kernels.records import SIGNATURE, CallbackError, Pointer, Record


def run(function: Callable[[Any], int], record: Record) -> int:
    """Gives the function's result, or 1 if a callback has failed. With Numba it frees the GIL."""
    if kernels.backend() == "numba":
        return _callable(function)(record.address)
    try:
        with np.errstate(all="ignore"):
            return function(record)
    except CallbackError:
        return 1


def pointer_to(function: Callable[[Any], int], record: Record) -> Pointer:
    """The caller must keep the record alive."""
    if kernels.backend() == "numba":
        return Pointer(_address_of(function), record.address)
    return _Uncompiled(function, record)


class _Uncompiled(Pointer):
    def __init__(self, function: Callable[[Any], int], record: Record) -> None:
        super().__init__(0, 0)
        self._function, self._record = function, weakref.ref(record)

    def __call__(self) -> int:
        return self._function(self._record())


@cache
def _callable(function: Callable[[Any], int]) -> Any:
    return SIGNATURE(_address_of(function))


@cache
def _address_of(function: Callable[[Any], int]) -> int:
    from psfit.kernels.compiled.linking import address_of

    return address_of(function)
