"""How a rank's memory is divided between its rows, the blocks being read and the fit."""

from dataclasses import dataclass

from psfit.comm.base import Communicator
from psfit.kernels.memory import available_bytes

# What Python and the libraries take before any data.
_LIBRARIES = 3e8
# A fit copies up to a fifth of an X in memory, and has its own vectors.
_FIT_OVER_X = 1.4
_LARGEST_BLOCK, _BLOCKS_UNDER_WAY = 1 << 25, 4
# Vectors over the rows that a fit holds at once, with the target, weights and rows' places.
_ROW_VECTORS = 12
# And those of the gradients that share a pass.
_GRADIENT_VECTORS = 8


@dataclass(frozen=True)
class Budget:
    """The bytes that this rank's data may take in all."""

    total: float

    @classmethod
    def of(cls, max_memory: float | None, comm: Communicator) -> "Budget":
        """From the user's limit on the process, or this rank's part of its host. Collective."""
        nodes = comm.nodes()
        free = available_bytes() / nodes.count(nodes[comm.rank])
        if max_memory is None:
            return cls(free)
        return cls(min(free, max(max_memory - _LIBRARIES, max_memory / 4)))

    @property
    def for_rows(self) -> float:
        """The largest X to hold in memory."""
        return self.total / _FIT_OVER_X

    @property
    def block(self) -> int:
        """The size of a block being read."""
        return int(max(min(self.total / (8 * _BLOCKS_UNDER_WAY), _LARGEST_BLOCK), 1 << 12))

    def least(self, n_rows: int) -> int:
        """What a fit that streams its X still holds."""
        return 8 * _ROW_VECTORS * n_rows

    def for_columns(self, n_rows: int) -> int:
        """What is then left for copies of columns."""
        taken = (
            self.least(n_rows) + 8 * _GRADIENT_VECTORS * n_rows + 2 * _BLOCKS_UNDER_WAY * self.block
        )
        return int(max(self.total - taken, 0))
