"""A pointer to compiled row sums, for a built-in loss whose working set is one dense array."""

from typing import Any

import numpy as np

from psfit import kernels
from psfit.kernels import threads
from psfit.kernels.arrays import Floats
from psfit.kernels.calling import pointer_to
from psfit.kernels.records import Pointer
from psfit.kernels.request import Request
from psfit.problems.losses import Cox, Gamma, Hinge, Huber, Logistic, Poisson, Squared, SquaredHinge
from psfit.problems.losses.classification import LogisticLabels
from psfit.problems.objective import LocalObjective

# By exact type, since a subclass may have other derivatives.
_KERNELS: dict[type, str] = {
    Squared: "squared",
    Huber: "huber",
    Poisson: "poisson",
    Gamma: "gamma",
    Logistic: "logistic",
    LogisticLabels: "logistic",
    SquaredHinge: "squared_hinge",
    Hinge: "hinge",
    Cox: "cox",
}
# Columns that are no dense copy yet become one up to this many entries.
_DENSE_ENTRIES = 1 << 20


def dense_columns(objective: LocalObjective) -> Floats | None:
    """The objective's standardised columns as rows, if the compiled sums should take them."""
    design = objective.features
    entries = design.shape[0] * design.shape[1]
    if kernels.backend() != "numba" or type(objective.loss) not in _KERNELS or design.device.is_gpu:
        return None
    if threads.parts(design.shape[0], entries // 2) > 1:  # products gain more from threads
        return None
    small = entries <= _DENSE_ENTRIES and hasattr(design, "array")
    at_hand = small or getattr(design, "plain", False)
    return np.ascontiguousarray(design.array().T) if at_hand else None


class CompiledSums(Pointer):
    """Answers a request from `dense_columns`."""

    def __init__(self, objective: LocalObjective, Z: Floats, request: Request) -> None:
        from psfit.kernels.compiled import row_losses, row_sums

        loss: Any = objective.loss
        n, q, m = Z.shape[1], request.q, request.m
        size = min(n, row_sums.CHUNK) if loss.separable else n
        memory = np.empty((3 * q + 4, size))
        memory[-1] = 1.0
        chunk = row_sums.Chunk(
            q=q,
            y=np.ascontiguousarray(objective.y, np.float64).reshape(q, n),
            weights=np.ascontiguousarray(objective.weights),
            width=getattr(loss, "delta", 0.0),
            eta=memory[:q],
            slopes=memory[q : 2 * q],
            curvatures=memory[2 * q : 3 * q],
            shared=memory[-4],
            column=memory[-3],
            product=memory[-2],
        )
        self._rows = rows = row_sums.Rows(
            request=request,
            n=n,
            lead=m - len(Z),
            Z=Z,
            ones=memory[-1],
            smoothing=loss.smoothing,
            chunk=chunk,
            chunk_size=size,
            weighted=np.empty((min(row_sums.BATCH, m), size)),
            sums=np.empty((max(q, row_sums.BATCH), m)),
            every=np.arange(m),
        )
        if objective.offset is not None:
            rows.set(offset=np.ascontiguousarray(objective.offset), has_offset=1)
        name = "softmax" if q > 1 and type(loss) is Logistic else _KERNELS[type(loss)]
        self._terms: Any = chunk
        if not loss.separable:
            self._terms = row_losses.Risks.of(chunk, loss.sets)
            rows.set(coupling=pointer_to(row_losses.risk_means, self._terms), coupled=1)
            rows.set(coupling_of_diagonal=pointer_to(row_losses.risk_squares, self._terms))
        rows.set(loss=pointer_to(getattr(row_losses, name), self._terms))
        super().__init__(pointer_to(row_sums.answer, rows).address, rows.address)
