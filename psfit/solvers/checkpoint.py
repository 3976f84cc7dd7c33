"""What a run has worked out so far, in a form from which another run can go on.

There are three kinds of entry: the result of a finished stage, such as a fold; the state of a
search that is being followed; and the sums over rows that a stage under way has asked for. A
search repeats itself when given the same sums, so it catches up without reading X. Each sum is
filed under its request and the code that answered it, so a search that asks for others, or one by
a later version, just gets its sums afresh. Only rank 0 has entries.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from psfit._version import __version__
from psfit.comm.base import Communicator
from psfit.comm.coordinator import Coordinator
from psfit.kernels.arrays import Floats
from psfit.problems.digest import digest

#: Sums beyond this many bytes are not kept, and would be computed again.
MOST_SUMS_BYTES = 1 << 27
# Writing may take a fifth of the time at most, however short the interval.
_WORK_PER_WRITE = 4


class CheckpointState:
    """Entries by name, which `write` stores at most `every` so many seconds."""

    def __init__(
        self, entries: dict[str, Any], write: Callable[[dict[str, Any]], None], every: float
    ) -> None:
        self._entries, self._write, self._every = entries, write, every
        self._scope, self._changed, self._writing = "", False, False
        self._due = time.monotonic() + every
        self._followed: dict[str, Callable[[], Any]] = {}
        self._count_sums()

    def recall(self, name: str) -> Any:
        """The entry of this name in the current stage, or None."""
        return self._entries.get(self._scope + name)

    def keep(self, name: str, value: Any) -> None:
        """Make an entry: arrays, numbers, strings, results, and lists or dicts of those."""
        self._entries[self._scope + name], self._changed = value, True
        self.tick()

    def keep_sum(self, name: str, total: Floats) -> None:
        """`keep` a copy, if there is room."""
        if self._sums_bytes + total.nbytes <= MOST_SUMS_BYTES:
            self._sums_bytes += total.nbytes + 256
            self.keep(name, total.copy())
        self.tick()

    @contextmanager
    def within(self, stage: str) -> Iterator[None]:
        """Make the block's entries part of a stage."""
        outer, self._scope = self._scope, f"{self._scope}{stage}/"
        try:
            yield
        finally:
            self._scope = outer

    def finish(self, stage: str, value: Any) -> None:
        """Replace a stage's entries by its result."""
        inner, entries = f"{self._scope}{stage}/", self._entries
        self._entries = {key: entries[key] for key in entries if not key.startswith(inner)} | {
            self._scope + stage: value
        }
        self._changed = True
        self._count_sums()
        self.tick()

    @contextmanager
    def following(self, name: str, state: Callable[[], Any]) -> Iterator[None]:
        """Take an entry from `state`, which may be called at any moment of the block."""
        key = self._scope + name
        self._followed[key] = state
        try:
            yield
        finally:
            self._entries[key], self._changed = state(), True
            del self._followed[key]

    def tick(self) -> None:
        """Write, if that is due."""
        if (self._changed or self._followed) and time.monotonic() >= self._due:
            self.save()

    def save(self) -> None:
        """Write now. A signal handler may call this."""
        if self._writing:
            return
        began, self._writing, self._changed = time.monotonic(), True, False
        try:
            self._write(self._entries | {key: state() for key, state in self._followed.items()})
        finally:
            now, self._writing = time.monotonic(), False
            self._due = now + max(self._every, _WORK_PER_WRITE * (now - began))

    def _count_sums(self) -> None:
        sums = (value for value in self._entries.values() if isinstance(value, np.ndarray))
        self._sums_bytes = sum(total.nbytes + 256 for total in sums)


class CheckpointingCoordinator(Coordinator):
    """A coordinator that asks the ranks only for what the checkpoint does not hold."""

    def __init__(
        self,
        comm: Communicator,
        routines: Mapping[str, Callable[..., Any]],
        checkpoint: CheckpointState,
        cut_short: Callable[[], bool],
    ) -> None:
        super().__init__(comm, routines)
        self._checkpoint, self._cut_short = checkpoint, cut_short
        #: A digest of the latest announcement, and that itself if the ranks have yet to hear it.
        self._announced, self._untold = "", tuple[Any, ...]()

    def announce(self, name: str, *args: Any) -> None:
        """Put off until a request has to go to the ranks. Each replaces the one before."""
        self._announced, self._untold = digest(args), (name, *args)

    def sum(self, name: str, *args: Any) -> Floats:
        key = digest((code_digest(), name, self._announced, args))
        if (total := self._checkpoint.recall(key)) is not None:
            return total.copy()
        self._tell()
        self._checkpoint.keep_sum(key, total := super().sum(name, *args))
        return total

    def together(self, name: str, *args: Any) -> Any:
        key = digest((code_digest(), name, args))
        if (value := self._checkpoint.recall(key)) is None:
            self._tell()
            value = super().together(name, *args)
            if not self._cut_short():
                self._checkpoint.keep(key, value)
        return value

    def _tell(self) -> None:
        if untold := self._untold:
            self._untold = ()
            super().announce(*untold)


@cache
def code_digest() -> str:
    """Of the code that answers requests. Other code may give the same request another meaning.

    The version alone would not do, since installs from different commits can share it.
    """
    root, layers = Path(__file__).parents[1], ("kernels", "problems", "solvers")
    files = sorted(file for layer in layers for file in (root / layer).rglob("*.py"))
    return digest([__version__, *(np.frombuffer(file.read_bytes(), np.uint8) for file in files)])
