"""Many models in one table, to be scored."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from psfit.kernels.arrays import Floats, Indices, Mask
from psfit.problems.problem import Problem
from psfit.solvers.result import Compact

# Linear predictors held at once, over all ranks.
_PREDICTED_ENTRIES = 1 << 22


@dataclass(frozen=True, eq=False)
class Models:
    """Coefficients of a problem's standardised columns, and intercepts."""

    #: The ascending features that any model uses.
    columns: Indices
    #: Shapes (columns, models, outputs) and (models, outputs). See `feasible`.
    coef: Floats
    intercepts: Floats
    #: The loss's own, shape (models, parameters).
    parameters: Floats | None = None

    @classmethod
    def of(cls, problem: Problem, results: Sequence[Compact]) -> "Models":
        centred = [
            problem.about_centres(r.rows, r.result.coef, r.result.intercept) for r in results
        ]
        columns, q = np.unique(np.concatenate([each[0] for each in centred])), problem.n_outputs
        coef, intercepts = np.zeros((len(columns), len(results), q)), np.zeros((len(results), q))
        for index, compact in enumerate(results):
            rows, own, intercept = centred[index]
            coef[np.searchsorted(columns, rows), index] = own / problem.factor[rows, None]
            if problem.local.loss.separable:
                intercepts[index] = intercept + problem.centre[rows] @ own
            if compact.result.objective == np.inf:
                intercepts[index] = np.nan
        count = problem.n_parameters
        parameters = np.tile(problem.null_theta[:count], (len(results), 1))
        for row, compact in zip(parameters, results, strict=True):
            if count and compact.result.parameters is not None:
                row[:] = problem.local.loss.internal(compact.result.parameters)
        return cls(columns, coef, intercepts - problem.level, parameters)

    @property
    def feasible(self) -> Mask:
        """False for a size without a model, which has NaN intercepts and must not be scored."""
        return ~np.isnan(self.intercepts.sum(axis=1))

    def predictors(self, problem: Problem) -> Iterator[Floats]:
        """Each model's eta on this rank's rows, for `LocalObjective.terms_at`."""
        for batch in self.batches(problem):
            yield from batch

    def batches(self, problem: Problem, rows: Indices | None = None) -> Iterator[Floats]:
        """`predictors`, perhaps of some `rows`, for as many models as share a read of the columns.

        On a grid, run this inside `agreed`.
        """
        device, (count, q) = problem.device, self.intercepts.shape
        step = max(1, _PREDICTED_ENTRIES // (problem.n_samples * q))
        used = problem.features.select(self.columns, "working set" if step < count else None)
        # A loss may turn NaN into any number, or refuse it.
        finite = np.where(self.feasible[:, None], self.intercepts, 0.0)
        for first in range(0, count, step):
            intercepts = finite[first : first + step].reshape(-1, 1)
            if len(self.columns):
                table = self.coef[:, first : first + step].reshape(len(self.columns), -1)
                eta = used.times(device.put(np.ascontiguousarray(table)))
            else:
                eta = device.xp.zeros((len(problem.local.weights), len(intercepts)))
            eta = device.xp.ascontiguousarray((eta if rows is None else eta[rows]).T)
            eta += device.put(intercepts)
            if self.parameters is not None and problem.n_parameters:
                own = device.put(self.parameters[first : first + step])
                eta = device.xp.concatenate([own, eta], axis=1)
            yield eta if q == 1 else eta.reshape(len(intercepts) // q, q, eta.shape[1])
