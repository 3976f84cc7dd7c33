"""The parts into which a search divides the supports, and those still open.

Groups are named by their positions in the problem's sparsity set, and vectors follow its columns.
"""

import heapq
from dataclasses import dataclass, field, replace
from itertools import count

import numpy as np

from psfit.kernels.arrays import Floats, Indices
from psfit.problems.constraints import Limits
from psfit.problems.sparsity import Sparsity

# What Python itself takes for a node, its arrays' headers and its place in the heap.
_OVERHEAD_BYTES = 900


@dataclass(frozen=True, eq=False, slots=True)
class Coefficients:
    """A vector, by its nonzero entries."""

    places: Indices
    values: Floats

    @classmethod
    def of(cls, x: Floats) -> "Coefficients":
        places = np.flatnonzero(x)
        return cls(places, x[places])

    def dense(self, size: int) -> Floats:
        x = np.zeros(size)
        x[self.places] = self.values
        return x


@dataclass(frozen=True, eq=False)
class Candidate:
    """The best model on some ascending groups."""

    groups: Indices
    objective: float
    coef: Coefficients
    #: No model on these groups is better; minus infinity if the fit did not converge.
    lower: float


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """The supports made of the groups `inside` and at most `slots` of the `free` ones."""

    inside: Indices
    free: Indices
    slots: int
    #: None of them has a lower objective.
    bound: float
    #: Where to start its relaxation.
    start: Coefficients

    @classmethod
    def root(cls, sparsity: Sparsity, bound: float, start: Coefficients) -> "Node":
        forced, groups = sparsity.n_forced, np.arange(len(sparsity))
        return cls(groups[:forced], groups[forced:], sparsity.k - forced, bound, start)

    def within(self, limits: Limits) -> "Node | None":
        """Without the free groups and slots that the limits rule out; None if it breaks them."""
        room, labels = limits.room(self.inside), limits.labels[self.free]
        if (room < 0).any():
            return None
        most = int(np.minimum(room, np.bincount(labels, minlength=len(room))).sum())
        return replace(self, free=self.free[room[labels] > 0], slots=min(self.slots, most))

    def beside(self, parents: Indices) -> "Node | None":
        """With the parents of the pairs inside, and no free pair that could not have its own."""
        # The slots that each group would take. The last entry stands for no parent.
        slots = np.full(len(parents) + 1, len(parents))
        slots[self.free], slots[self.inside], slots[-1] = 1, 0, 0
        needed = np.unique(parents[self.inside])
        left = self.slots - int(slots[needed].sum())
        if left < 0:
            return None
        inside = np.append(self.inside, needed[slots[needed] > 0])
        slots[needed] = 0
        free = self.free[slots[self.free] > 0]
        free = free[slots[parents[free]].sum(axis=1) < left]
        return replace(self, inside=inside, free=free, slots=left)

    @property
    def is_leaf(self) -> bool:
        """Whether one support holds all the others."""
        return not 0 < self.slots < len(self.free)

    @property
    def allowed(self) -> Indices:
        """The groups that a support may hold, those inside first."""
        return np.concatenate([self.inside, self.free]) if self.slots else self.inside

    @property
    def nbytes(self) -> int:
        return _OVERHEAD_BYTES + self.inside.nbytes + self.free.nbytes + 16 * len(self.start.places)


@dataclass(eq=False)
class Verdict:
    """What one relaxation says of a node. The vectors are over its free groups."""

    bound: float
    #: Bounds on the supports that hold each group, and on those that do not.
    within: Floats | None = None
    without: Floats | None = None
    #: How much each seems to matter.
    sizes: Floats | None = None
    #: Which to branch on, if not the largest.
    priority: Floats | None = None
    start: Coefficients | None = None
    #: Free groups that make a good support with those inside.
    suggestion: Indices | None = None


@dataclass(eq=False)
class OpenNodes:
    """Lowest bound first, up to `capacity` bytes. Beyond it depth first, which needs few nodes."""

    capacity: float
    _used: int = 0
    _heap: list[tuple[float, int, Node]] = field(default_factory=list)
    _stack: list[Node] = field(default_factory=list)
    _lent: list[Node] = field(default_factory=list)
    _ticket: count = field(default_factory=count)

    def __len__(self) -> int:
        return len(self._heap) + len(self._stack)

    @property
    def room(self) -> float:
        """The bytes that are left."""
        return self.capacity - self._used

    def push(self, node: Node) -> None:
        """Among equals, the last in is the first out."""
        if self._stack or node.nbytes > self.room:
            self._stack.append(node)
        else:
            heapq.heappush(self._heap, (node.bound, -next(self._ticket), node))
        self._used += node.nbytes

    def pop(self) -> Node:
        """The next node, which stays `unsettled` until `settle`."""
        self._lent.append(node := self._stack[-1] if self._stack else self._heap[0][2])
        if self._stack:
            self._stack.pop()
        else:
            heapq.heappop(self._heap)
        self._used -= node.nbytes
        return node

    def settle(self) -> None:
        """Note that each node taken out is closed, or is back in parts."""
        self._lent.clear()

    def unsettled(self) -> list[Node]:
        """Every node that may hold a better model, in the order in which to push them again."""
        by_age = sorted(self._heap, key=lambda item: -item[1])
        return [*(node for _, _, node in by_age), *self._stack, *reversed(self._lent)]

    def least(self) -> float:
        """The lowest bound of any node."""
        first = self._heap[0][0] if self._heap else np.inf
        return min([first, *(node.bound for node in self._stack)])
