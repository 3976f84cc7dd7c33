"""The settings that solvers on a graph share."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from psfit.comm.base import Communicator
from psfit.comm.graph import Graph, graph_spec
from psfit.comm.network import Network
from psfit.problems.checks import require_flag, require_integer, require_number
from psfit.solvers.driver import Driver


@dataclass(frozen=True, kw_only=True)
class OnGraph:
    """Who talks to whom, how reliably, and for how long. `TrackingAL` documents these."""

    graph: Any = "ring"
    drop_rate: float = 0.0
    swaps: bool = True
    tol: float = 1e-3
    max_iter: int = 500

    def __post_init__(self) -> None:
        object.__setattr__(self, "graph", graph_spec(self.graph))
        require_number("drop_rate", self.drop_rate)
        if self.drop_rate > 0.9:
            raise ValueError(f"drop_rate must be at most 0.9, not {self.drop_rate!r}")
        require_flag("swaps", self.swaps)
        require_number("tol", self.tol)
        require_integer("max_iter", self.max_iter, least=1)

    def _network(
        self, comm: Communicator, driver: Driver, numbers: int
    ) -> AbstractContextManager[Network]:
        """Set up the network. This is the last use of a global collective."""
        seed = comm.broadcast(driver.control.seed)
        with comm.agreed():
            if comm.n_shards < comm.size:
                raise ValueError(f"{type(self).__name__} needs whole rows, and cannot take a Grid")
            graph = Graph.build(self.graph, comm.size, seed)
        return Network.over(comm, graph, numbers=numbers, drop_rate=self.drop_rate, seed=seed)
