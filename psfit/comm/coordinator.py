"""Rank 0 decides, every rank computes.

Arithmetic repeated on several hosts can differ in the last bit, and one differing branch would
hang the job. So a search runs on rank 0 alone, which broadcasts each request for sums over rows.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from psfit.comm.base import Communicator
from psfit.comm.launch import is_shared
from psfit.kernels.arrays import Floats
from psfit.kernels.device import to_host

T = TypeVar("T")


class Coordinator:
    """Named routines that every rank holds, run at rank 0's request."""

    def __init__(self, comm: Communicator, routines: Mapping[str, Callable[..., Any]]) -> None:
        self._comm = comm
        self._routines = routines

    def sum(self, name: str, *args: Any) -> Floats:
        """The sum over ranks of the array that a routine returns, on the host.

        The routine must not communicate.
        """
        if self._comm.size == 1:
            return to_host(self._routines[name](*args))
        return self._answer(*self._comm.broadcast(("sum", name, args)))

    def announce(self, name: str, *args: Any) -> None:
        """Run a routine that has no answer, but changes what later requests mean or cost."""
        Coordinator.sum(self, name, *args)

    def together(self, name: str, *args: Any) -> Any:
        """Rank 0's result of a routine that communicates, and agrees on errors, by itself."""
        return self._answer(*self._comm.broadcast(("together", name, args)))

    def run_on_root(self, task: Callable[[], T]) -> T:
        """Run `task` on rank 0 while the others serve it. All get its result, or its error."""
        if self._comm.size == 1:
            return task()
        if self._comm.rank > 0:
            return self._serve()
        try:
            result = task()
        except Exception as error:
            if is_shared(error):
                raise
            self._comm.broadcast(("failed", "", ()))
            raise self._comm.shared_error(error) from error
        self._comm.broadcast(("done", "", (result,)))
        return result

    def _serve(self) -> Any:
        while True:
            request: Any = self._comm.broadcast(None)
            kind, name, args = request
            if kind == "done":
                return args[0]
            if kind == "failed":
                raise self._comm.shared_error(None)
            self._answer(kind, name, args)

    def _answer(self, kind: str, name: str, args: tuple[Any, ...]) -> Any:
        if kind == "together":
            return self._routines[name](*args)
        return self._comm.answer(lambda: self._routines[name](*args))
