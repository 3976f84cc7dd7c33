"""How much of a job is done, from the parts that it is made of."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from operator import length_hint
from typing import TypeVar

T = TypeVar("T")

# Seconds, and the share of the job, that must have passed before their ratio says anything.
_SETTLED_AFTER, _SETTLED_AT = 1.0, 0.005


@dataclass(eq=False)
class _Part:
    name: str
    #: Of what was left of the enclosing part.
    share: float
    done: float = 0.0
    gauge: Callable[[], float] | None = None


class Course:
    """Nested parts, such as a ridge within a fold. Nothing that a solver decides depends on it.

    One thread walks it, and another may read it at any time.
    """

    def __init__(self) -> None:
        self._parts = [_Part("", 1.0)]
        self._counts, self._steady, self._most = False, True, 0.0
        #: When the job was first seen to have advanced, and how far. The pace is taken from there,
        #: since the very first part may include compiling.
        self._mark: tuple[float, float] | None = None
        #: The gap at which a proof ends, while one is under way.
        self.goal: float | None = None

    def begin_anew(self) -> None:
        """Count a further study of the same data from zero, unless it is a part of another."""
        if len(self._parts) == 1:
            self._parts, self._mark = [_Part("", 1.0)], None
            self._counts, self._steady, self._most = False, True, 0.0

    @contextmanager
    def part(
        self, name: str = "", share: float = 1.0, gauge: Callable[[], float] | None = None
    ) -> Iterator[None]:
        """Let the block be this share of what is left. A `gauge` says how much of it is done."""
        outer, part = self._parts[-1], _Part(name, share, gauge=gauge)
        self._parts = [*self._parts, part]
        self._counts = self._counts or all(each.share for each in self._parts)
        try:
            yield
        finally:
            if part in self._parts:  # an abandoned loop may be closed after its outer part
                self._parts, self.goal = self._parts[: self._parts.index(part)], None
                outer.done += share * (1 - outer.done)
                if self._mark is None:
                    self.done()

    def item(
        self, name: str, index: int, total: int, stride: int = 1
    ) -> AbstractContextManager[None]:
        """The `part` for one of `total` like items, of which this rank does every `stride`-th."""
        if total == 1:  # a loop of one says nothing
            return nullcontext()
        label = f"{name} {index + 1:,} of {total:,}" if name and total else ""
        return self.part(label, 1 / len(range(index, total, stride)) if index < total else 0.0)

    def each(self, name: str, items: Iterable[T], total: int | None = None) -> Iterator[T]:
        """The items, with the loop's body as an equal part for each."""
        total = length_hint(items) if total is None else total
        for index, item in enumerate(items):
            with self.item(name, index, total):
                yield item

    def close_in(self, closed: float, goal: float) -> None:
        """Say what share of its way to the gap `goal` a proof has come. That tells no time."""
        part, self._steady, self.goal = self._parts[-1], False, goal
        part.done, self._counts = max(part.done, closed), True

    def place(self) -> str:
        """Such as "fold 2 of 5, ridge 1 of 6"."""
        return ", ".join(part.name for part in self._parts if part.name)

    def done(self) -> float | None:
        """The share of the job, which never falls; None until anything is counted."""
        if not self._counts:
            return None
        inner = 0.0
        for part in reversed(self._parts):
            own = min(part.gauge(), 1.0) if part.gauge else part.done + (1 - part.done) * inner
            inner = part.share * own
        self._most = max(self._most, inner)
        if self._mark is None and self._most:
            self._mark = time.monotonic(), self._most
        return self._most

    def seconds_left(self) -> float | None:
        """At the pace so far; None if that says nothing."""
        done, mark = self.done(), self._mark
        if done is None or mark is None or not self._steady or done >= 1:
            return None
        spent, gained = time.monotonic() - mark[0], done - mark[1]
        settled = spent >= _SETTLED_AFTER and gained >= _SETTLED_AT
        return spent * (1 - done) / gained if settled else None
