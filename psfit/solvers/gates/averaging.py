"""FLoPS-PA: clients take several steps, and only the strongest parameters travel, with indices."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from psfit.kernels.arrays import Floats, Indices, top_k
from psfit.solvers.gates import gates
from psfit.solvers.gates.clients import SINGLE, Answering, Batch, Clients
from psfit.solvers.gates.model import GatedModel

# The gates in the model, as a multiple of the budget.
_MEMBERS = 2
# The activity of a gate that has just entered.
_ENTERING = 0.95
# Gates enter and leave the model this often over a whole run, but only in this share of it.
_INTAKES, _OPEN_UNTIL = 20, 0.8
# The loss's gradient in a logit may be at most this many times the constraint's.
_STEEPEST = 30.0


@dataclass(frozen=True, eq=False)
class Request:
    """What a client is sent: the gates in the model, with their weights and logits."""

    members: Indices
    weights: Floats
    logits: Floats
    multiplier: float
    #: A step of the weights, as a share of that to the minimum along its direction.
    weight_rate: float
    logit_rate: float


class Averaging:
    """See `solver.Exchange`.

    Outside the model, the server's weights are running means of what the clients have proposed.
    """

    def __init__(self, model: GatedModel, n_rounds: int, batch_size: int, local_steps: int) -> None:
        self._model, self._batch_size, self._local_steps = model, batch_size, local_steps
        self._entering = gates.logit_at(_ENTERING)
        self._weights, self._logits = model.start(), np.full(model.n_gates, self._entering)
        size = min(_MEMBERS * model.budget + 2, model.n_gates)
        self._members = top_k(model.first_slopes, size)
        multiplier = 0.03 * model.curvature * model.scale**2
        self.limit = gates.Limit(
            _ENTERING * size, min(model.budget, _ENTERING * size), n_rounds, 1.0, multiplier
        )

    def request(self) -> Request:
        members, limit = self._members, self.limit
        weights, logits = self._weights[self._model.places(members)], self._logits[members]
        singles: tuple[Any, Any] = weights.astype(np.float32), logits.astype(np.float32)
        return Request(
            members,
            *singles,
            limit.multiplier,
            limit.decay,
            limit.logit_rate / self._local_steps,
        )

    def answer(self, clients: Clients, answering: Answering, request: Request) -> Floats:
        """The weighted sums of 1, the steps' lengths, and the changes in weights and logits."""
        model, members, size = self._model, request.members, len(self._weights)
        first, total = np.zeros(size), np.zeros(2 + size + len(members))
        first[model.places(members)] = request.weights
        for rows, share, rng in answering(SINGLE * (2 * len(members) + len(request.weights) + 3)):
            weights, logits, length = first.copy(), request.logits.astype(np.float64), 0.0
            for step in range(self._local_steps):
                if not step or len(rows) > self._batch_size:
                    batch = clients.batch(rows, self._batch_size, rng)
                length += self._local_step(batch, weights, logits, request, rng)
            proposed = model.by_gate(weights * weights)
            proposed[members] = np.inf
            count = min(model.n_gates, 2 * len(members))
            places = model.places(top_k(proposed, count))
            total[:2] += share, share * length
            total[2 + places] += share * (weights - first)[places].astype(np.float32)
            total[2 + size :] += share * (logits - request.logits).astype(np.float32)
            clients.count(SINGLE * (2 + len(places) + count))
        return total

    def _local_step(
        self,
        batch: Batch,
        weights: Floats,
        logits: Floats,
        request: Request,
        rng: np.random.Generator,
    ) -> float:
        """Change the weights and the members' logits in place, and return the step's length."""
        model, members, z = self._model, request.members, np.ones(self._model.n_gates)
        z[members], dz = gates.sample(logits, rng)
        z = model.spread(z)
        gradient, descent, bend = batch.descent(weights * z, z, model.ridge)
        squared = float(descent @ descent)
        length = request.weight_rate * squared / (bend + model.curvature * squared + 1e-300)
        # In units of the constraint's own gradient, which needs no memory of earlier gradients.
        unit = request.multiplier * gates.activity_slope(logits)
        logits -= request.logit_rate * np.clip(
            1 + model.by_gate(gradient * weights)[members] * dz / unit, -_STEEPEST, _STEEPEST
        )
        weights[:] = model.clipped(weights - length * descent)
        return length

    def update(self, total: Floats) -> None:
        model, members, size = self._model, self._members, len(self._weights)
        length, changes = total[1] / total[0], total[2:] / total[0]
        # No client saw the outsiders' weights, so their own curvature has yet to hold them back.
        fading = np.full(model.n_gates, 1 - min(length * model.curvature, 1.0))
        fading[members] = 1.0
        self._weights = model.clipped(self._weights * model.spread(fading) + changes[:size])
        logits = (self._logits[members] + changes[size:]).clip(
            -gates.LOGIT_RANGE, gates.LOGIT_RANGE
        )
        self._logits[members], limit = logits, self.limit
        limit.ascend(float(gates.activity(logits).sum()))
        every = math.ceil(limit.n_steps / _INTAKES)
        if limit.done < _OPEN_UNTIL * limit.n_steps and limit.done % every == 0:
            strengths = model.strengths(self._weights, self._logits)
            self._members = top_k(strengths, len(members))
            left = np.setdiff1d(members, self._members)
            self._weights[model.places(left)[model.n_ungated :]] = 0.0
            self._logits[left] = self._entering

    def state(self) -> tuple[Floats, Floats]:
        logits = np.full(len(self._logits), -np.inf)
        logits[self._members] = self._logits[self._members]
        return self._weights, logits
