"""FLoPS: clients send the gradients of the gated model, and the server takes the steps."""

import numpy as np

from psfit.kernels.arrays import Floats
from psfit.solvers.gates import gates
from psfit.solvers.gates.clients import SINGLE, Answering, Clients
from psfit.solvers.gates.model import GatedModel

# A weight's step, as a share of a typical coefficient.
_WEIGHT_RATE = 0.15


class Aggregation:
    """See `solver.Exchange`."""

    def __init__(self, model: GatedModel, n_rounds: int, batch_size: int) -> None:
        self._model, self._batch_size, self._adam = model, batch_size, gates.Adam()
        self._gates = gates.Gates(model.n_gates, model.budget, n_rounds)
        self._weights, self.limit = model.start(), self._gates.limit

    def request(self) -> tuple[Floats, ...]:
        return self._weights.astype(np.float32), self._gates.logits.astype(np.float32)

    def answer(self, clients: Clients, answering: Answering, request: tuple[Floats, ...]) -> Floats:
        """The weighted sums of 1, and of the gradients in the weights and in the logits."""
        weights, logits = request
        model, total = self._model, np.zeros(1 + len(weights) + len(logits))
        for rows, share, rng in answering(SINGLE * (len(total) - 1)):
            z, dz = gates.sample(logits, rng)
            z = model.spread(z)
            gradient = clients.batch(rows, self._batch_size, rng).gradient(weights * z, model.ridge)
            own = np.concatenate([[1.0], gradient * z, model.by_gate(gradient * weights) * dz])
            total += share * own.astype(np.float32)
            clients.count(SINGLE * len(own))
        return total

    def update(self, total: Floats) -> None:
        model, size = self._model, len(self._weights)
        step = _WEIGHT_RATE * model.scale * self.limit.decay
        self._weights -= step * self._adam.direction(total[1 : 1 + size] / total[0])
        self._weights = model.clipped(self._weights)
        self._gates.step(total[1 + size :] / total[0])

    def state(self) -> tuple[Floats, Floats]:
        return self._weights, self._gates.logits
