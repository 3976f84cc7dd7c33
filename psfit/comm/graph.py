"""Who may talk to whom."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from psfit.kernels.arrays import Floats, Mask
from psfit.kernels.lazy import cached_property

GRAPHS = ("ring", "path", "star", "grid", "complete", "random")
#: A name from `GRAPHS`, or the rows of an adjacency matrix.
GraphSpec = str | tuple[tuple[int, ...], ...]


def graph_spec(graph: Any) -> GraphSpec:
    """A name, an adjacency matrix or a NetworkX graph, as a value to compare and store."""
    if isinstance(graph, str):
        if graph not in GRAPHS:
            raise ValueError(
                f"graph must be one of {', '.join(GRAPHS)}, "
                f"a matrix or a NetworkX graph, not {graph!r}"
            )
        return graph
    if hasattr(graph, "adj") and hasattr(graph, "nodes"):
        nodes = list(graph.nodes)
        nodes = sorted(nodes) if set(nodes) == set(range(len(nodes))) else nodes
        graph = [[other in graph.adj[node] for other in nodes] for node in nodes]
    matrix = np.asarray(graph.toarray() if hasattr(graph, "toarray") else graph)
    if matrix.ndim != 2 or len(matrix) != matrix.shape[1] or matrix.dtype.kind not in "biuf":
        raise ValueError("graph must be a name, a square adjacency matrix or a NetworkX graph")
    linked = (matrix != 0) & ~np.eye(len(matrix), dtype=bool)
    if len(one_way := np.argwhere(linked & ~linked.T)):
        raise ValueError(
            f"graph must be undirected, but its link {one_way[0, 0]} -> {one_way[0, 1]} is one-way"
        )
    Graph(linked)
    return tuple(map(tuple, linked.astype(int).tolist()))


@dataclass(frozen=True, eq=False)
class Graph:
    """A connected, undirected graph on the ranks."""

    linked: Mask

    def __post_init__(self) -> None:
        if cut_off := [agent for agent in range(len(self.linked)) if agent not in self.parents]:
            raise ValueError(f"graph is disconnected: agents {cut_off!r:.200} cannot reach agent 0")

    @classmethod
    def build(cls, spec: GraphSpec, size: int, seed: int = 0) -> "Graph":
        """The graph on `size` agents. A random one is a random tree with a few more links."""
        if not isinstance(spec, str):
            if len(spec) != size:
                raise ValueError(f"graph has {len(spec)} nodes, but there are {size} agents")
            return cls(np.array(spec, dtype=bool))
        later, width = range(1, size), math.ceil(math.sqrt(size))
        if spec == "random":
            rng = np.random.default_rng(seed)
            extra = rng.integers(size, size=(math.ceil(size * math.log(size) / 2), 2))
            return cls.of_links([*((i, rng.integers(i)) for i in later), *extra], size)
        if spec == "complete":
            return cls(~np.eye(size, dtype=bool))
        links = {
            "ring": [(i, (i + 1) % size) for i in range(size)],
            "path": [(i - 1, i) for i in later],
            "star": [(0, i) for i in later],
            "grid": [(i - 1, i) for i in later if i % width]
            + [(i - width, i) for i in range(width, size)],
        }
        return cls.of_links(links[spec], size)

    @classmethod
    def of_links(cls, links: Iterable[Any], size: int) -> "Graph":
        """The graph with these pairs linked."""
        linked = np.zeros((size, size), dtype=bool)
        for one, other in links:
            linked[one, other] = linked[other, one] = one != other
        return cls(linked)

    def neighbours(self, agent: int) -> list[int]:
        """Ascending."""
        return np.flatnonzero(self.linked[agent]).tolist()

    @cached_property
    def weights(self) -> Floats:
        """The Metropolis matrix: ``1 / (1 + max(deg_i, deg_j))`` on links; rows sum to 1."""
        degrees = self.linked.sum(axis=1)
        weights = self.linked / (1 + np.maximum.outer(degrees, degrees))
        return weights + np.diag(1 - weights.sum(axis=1))

    @cached_property
    def gap(self) -> float:
        """The spectral gap of `weights`: the share of a disagreement that one exchange removes."""
        spread = np.linalg.eigvalsh(self.weights - 1 / len(self.linked))
        return round(1 - float(np.abs(spread).max()), 9)

    @cached_property
    def parents(self) -> dict[int, int]:
        """Each agent's next hop towards agent 0, which has -1; nearest agents first."""
        parents, order = {0: -1}, [0]
        for agent in order:
            for other in self.neighbours(agent):
                if other not in parents:
                    parents[other] = agent
                    order.append(other)
        return parents

    @cached_property
    def depth(self) -> int:
        """The most hops from agent 0. The diameter is at most twice this."""
        hops, agent = 0, next(reversed(self.parents))
        while agent:
            hops, agent = hops + 1, self.parents[agent]
        return hops
