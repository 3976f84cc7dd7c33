"""Best-subset survival analysis."""

from typing import Any, Self

import numpy as np

from psfit.comm.grid import connect_any
from psfit.estimators.arguments import numbers_of
from psfit.estimators.base import SparseLinearModel, keep
from psfit.estimators.concordance import concordance
from psfit.estimators.incomplete import scored_rows
from psfit.estimators.targets import (
    checked_labels,
    checked_target,
    checked_weights,
    times_and_events,
)
from psfit.kernels.arrays import Floats


class Survival(SparseLinearModel):
    """What the Cox estimators share."""

    def predict(self, X: Any) -> Floats:
        """Each row's risk score ``x'coef``: the logarithm of its hazard, up to a constant."""
        return self._linear_predictor(X)

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, strata: Any = None) -> float:
        """Harrell's concordance index over these rows, comparing within `strata` only."""
        return concordance(*self._scored(self.predict(X), y, sample_weight, strata))

    def global_score(
        self, X: Any, y: Any, sample_weight: Any = None, *, strata: Any = None
    ) -> float:
        """`score` over all ranks' rows, whose times and risks travel for it. Collective."""
        comm = connect_any(self.comm)
        with comm.agreed():
            risks = self._predictor_on_ranks(
                X, comm, y=y, sample_weight=sample_weight, strata=strata
            )
            own = self._scored(risks, y, sample_weight, strata)
        comm.require_same({"the use of strata": strata is not None})
        parts = zip(*comm.by_shard(own)[0], strict=True)
        joined: list[Any] = [None if part[0] is None else np.concatenate(part) for part in parts]
        return concordance(*joined)

    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | {"loss": "cox", "fit_intercept": False}

    def _scored(self, risks: Floats, y: Any, sample_weight: Any, strata: Any) -> tuple[Any, ...]:
        risks, y, weights, strata = scored_rows(
            self.missing, risks, numbers_of(y), sample_weight, survival=True, strata=strata
        )
        n = len(risks)
        times, events = times_and_events(checked_target(y, n))
        return (
            risks,
            times,
            events,
            checked_weights(weights, n),
            checked_labels("strata", strata, n),
        )


class SparseCox(Survival):
    """Cox's proportional hazards model with at most k features.

    Minimises minus the log partial likelihood over the sum of the weights, plus
    ``(l2/2) |coef|^2``. Risk sets span all ranks. The arguments and attributes are those of
    `SparseRegressor`, without `loss` and `fit_intercept`, and with the following.

    Parameters
    ----------
    ties : "breslow" or "efron", default "breslow"
        The rule for events at the same time. Only under Breslow's does an integer weight equal
        a repeated row.
    solver : "auto", "exact", "dipoa", "dihoa", or such an object
        The others need a loss that is a sum over the ranks.
    """

    def __init__(
        self,
        k: int = 10,
        *,
        ties: str = "breslow",
        l2: float = 0.0,
        standardize: bool = True,
        feature_groups: Any = None,
        include: Any = None,
        bounds: Any = None,
        constraints: Any = None,
        group_limits: Any = None,
        reference: Any = None,
        missing: str = "error",
        solver: Any = "auto",
        effort: str = "normal",
        device: str = "auto",
        comm: Any = None,
        time_limit: float | None = None,
        warm_start: bool = False,
        n_threads: int | None = None,
        random_state: Any = 0,
        verbose: bool = False,
        checkpoint: Any = None,
    ) -> None:
        keep(self, locals())

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, strata: Any = None) -> Self:
        """Choose the features and fit them.

        Parameters
        ----------
        X, sample_weight
            As for `SparseRegressor.fit`.
        y : records of (event, time), or an array or frame with the columns time and event
            The event is true or 1 if it was seen, and false or 0 if the row was censored.
        strata : array of shape (n_samples,), optional
            Each stratum has its own baseline hazard.
        """
        return self._fit(X, y, sample_weight=sample_weight, strata=strata)
