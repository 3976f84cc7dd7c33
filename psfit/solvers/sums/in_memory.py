"""A pointer to compiled row sums, for a built-in loss whose working set is one dense array."""

from typing import Any

import numpy as np

from psfit import kernels
from psfit.kernels import threads
from psfit.kernels.arrays import Floats, Indices
from psfit.kernels.calling import pointer_to
from psfit.kernels.records import Pointer
from psfit.kernels.request import GRADIENT, NEWTON, ROWS, Coefficients, Request
from psfit.problems.losses import Cox, Gamma, Hinge, Huber, Logistic, Poisson, Squared, SquaredHinge
from psfit.problems.losses.base import tally
from psfit.problems.losses.classification import LogisticLabels
from psfit.problems.losses.negative_binomial import NegativeBinomial
from psfit.problems.losses.ordinal import Ordinal
from psfit.problems.losses.quantile import Quantile
from psfit.problems.losses.tweedie import Tweedie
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
    Quantile: "quantile",
    Tweedie: "tweedie",
    NegativeBinomial: "negative_binomial",
    Ordinal: "logistic",  # of two classes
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
        from psfit.kernels.compiled import parametric_losses, row_losses, row_sums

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
            constants=np.array([*loss.constants, 0.0]),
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
            has_kink=loss.smoothing > 0,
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
        if count := loss.n_parameters:
            chunk.set(
                n_parameters=count, columns=np.zeros((count, size)), rest=np.empty((2, count))
            )
            name = f"{loss.name}_with_parameters"
            values, totals = tally(objective.y, objective.weights)
            self._terms = parametric_losses.Tallied(chunk=chunk, n_rows=n, n_values=len(values))
            self._terms.set(values=values, totals=totals, scratch=np.empty(count + 3))
        kernel = getattr(row_losses if hasattr(row_losses, name) else parametric_losses, name)
        rows.set(loss=pointer_to(kernel, self._terms))
        super().__init__(pointer_to(row_sums.answer, rows).address, rows.address)


class CompiledShare:
    """The dearest of `LocalSums`' answers from `CompiledSums`, for rows that are one rank's share.

    Features are numbered as in Z, and theta is a `Point`'s.
    """

    def __init__(self, objective: LocalObjective, Z: Floats) -> None:
        self._n_intercepts, self._lead = objective.n_intercepts, objective.lead
        self._smoothing = objective.loss.smoothing
        self._request = Request(m=self._lead + len(Z), q=objective.design.shape[1] // len(Z))
        self._answer = CompiledSums(objective, Z, self._request)

    def newton_terms(
        self, features: Indices, theta: Floats, smoothing: float | None, n_hessians: int
    ) -> Floats:
        request, point = self._request, self._model(features, theta)
        first = 1 + request.q * point.size
        terms = np.empty(first + n_hessians * point.size**2)
        request.set(kind=NEWTON if n_hessians else GRADIENT, point=point, n_hessians=n_hessians)
        request.set(gradient=terms[1:], hessian=terms[first:])
        request.smoothing = self._smoothing if smoothing is None else smoothing
        self._answer()
        terms[0] = request.value
        for lower in terms[first:].reshape(n_hessians, point.size, point.size):
            lower += np.tril(lower, -1).T
        return terms

    def hessian_rows(
        self, features: Indices, theta: Floats, smoothing: float | None, wanted: Indices
    ) -> Floats:
        request, rows = self._request, np.empty((len(wanted), self._request.m))
        request.set(kind=ROWS, centre=self._model(features, theta), rows=rows)
        request.set(wanted=self._lead + wanted, n_wanted=len(wanted))
        request.model_smoothing = self._smoothing if smoothing is None else smoothing
        self._answer()
        return rows[:, self._lead :]

    def _model(self, features: Indices, theta: Floats) -> Coefficients:
        q, lead, n_intercepts = self._request.q, self._lead, self._n_intercepts
        table = np.zeros((q, lead + len(features)))
        table[:, :lead].flat[:n_intercepts] = theta[:n_intercepts]
        table[:, lead:] = theta[n_intercepts:].reshape(-1, q).T
        places = np.concatenate([np.arange(lead), lead + features])
        return Coefficients(size=len(places), places=places, theta=table.ravel())
