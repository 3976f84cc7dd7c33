"""Best-subset survival analysis."""

from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from psfit.comm.base import Communicator
from psfit.comm.grid import connect_any
from psfit.estimators.arguments import labels_of, numbers_of
from psfit.estimators.base import SparseLinearModel, keep
from psfit.estimators.concordance import concordance
from psfit.estimators.incomplete import plus_offset, scored_rows, with_gaps
from psfit.estimators.late_entry import weights_at_risk
from psfit.estimators.targets import (
    checked_labels,
    checked_target,
    checked_weights,
    finite_numbers,
    one_per_row,
    require_labels,
    spelled,
    times_and_events,
)
from psfit.io.baseline import NO_BASELINE, Baseline
from psfit.io.table import Places, Text
from psfit.kernels.arrays import Floats, Indices

_OFFSET = {"offset": True}
_BY_ROW = _OFFSET | {"strata": True, "entry": True}


class Survival(SparseLinearModel):
    """What the Cox estimators share."""

    # An estimator that an earlier release pickled does not have it.
    unpenalized: Any = None
    # Under metadata routing, these are never to be left out.
    __metadata_request__fit = __metadata_request__score = _BY_ROW
    __metadata_request__predict = _OFFSET

    def predict(self, X: Any, *, offset: Any = None) -> Floats:
        """Each row's risk score ``x'coef + offset``: its log hazard, up to a constant.

        A model fitted with an `offset` needs one here too.
        """
        return self._risks(self._linear_predictor(X), offset)

    def predict_survival_function(
        self,
        X: Any,
        times: Any = None,
        *,
        strata: Any = None,
        entry: Any = None,
        offset: Any = None,
    ) -> Floats:
        """The chance that each row lasts beyond each time, as an array of rows by times.

        A curve steps down at its stratum's event times, and stays level after the last.

        Parameters
        ----------
        times : number or array of shape (n_times,), optional
            In any order. By default `event_times_`.
        strata, offset : one value, or an array of shape (n_samples,)
            Needed if the fit had them.
        entry : one time, or an array of shape (n_samples,), optional
            Each row is known to have lasted until then. `times` stay on the fit's clock.
        """
        by_row = {"strata": strata, "entry": entry, "offset": offset}
        curves = self.predict_cumulative_hazard_function(X, times, **by_row)
        return np.exp(np.negative(curves, out=curves), out=curves)

    def predict_cumulative_hazard_function(
        self,
        X: Any,
        times: Any = None,
        *,
        strata: Any = None,
        entry: Any = None,
        offset: Any = None,
    ) -> Floats:
        """Minus the logarithm of `predict_survival_function`, which has the same arguments."""
        risks, strata, entry = self._new_rows(X, strata, entry, offset)
        times = self.event_times_ if times is None else finite_numbers("times", numbers_of(times))
        if times.ndim > 1:
            raise ValueError(f"times must be a number or a vector, but has shape {times.shape}")
        return self._baseline().cumulative_hazards(risks, strata, np.atleast_1d(times), entry)

    def predict_median(
        self, X: Any, *, strata: Any = None, entry: Any = None, offset: Any = None
    ) -> Floats:
        """The time at which `predict_survival_function` falls to 1/2; infinity if it never does."""
        return self._baseline().medians(*self._new_rows(X, strata, entry, offset))

    @property
    def event_times_(self) -> Floats:
        """The ascending times at which the fit saw an event, in any stratum."""
        return np.unique(self._baseline().times)

    @property
    def baseline_cumulative_hazard_(self) -> pd.DataFrame:
        """Breslow's estimate at the fit's mean features and offset, as event times by strata."""
        baseline, times = self._baseline(), self.event_times_
        labels = baseline.labels or ["baseline"]
        scores, strata = np.full(len(labels), baseline.score), np.arange(len(labels))
        curves = baseline.cumulative_hazards(scores, strata, times)
        return pd.DataFrame(curves.T, pd.Index(times, name="time"), labels)

    @property
    def baseline_survival_(self) -> pd.DataFrame:
        """The survival that goes with `baseline_cumulative_hazard_`."""
        return np.exp(-self.baseline_cumulative_hazard_)

    def score(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        strata: Any = None,
        entry: Any = None,
        offset: Any = None,
    ) -> float:
        """Harrell's concordance index over these rows.

        An event is compared only with rows of its own `strata`, and after their `entry`.
        """
        risks = self.predict(X, offset=offset)
        return concordance(*self._scored(risks, y, sample_weight, strata, entry))

    def global_score(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        strata: Any = None,
        entry: Any = None,
        offset: Any = None,
    ) -> float:
        """`score` over all ranks' rows, whose times and risks travel for it. Collective."""
        comm, by_row = connect_any(self.comm), {"strata": strata, "entry": entry, "offset": offset}
        with comm.agreed():
            eta = self._predictor_on_ranks(X, comm, y=y, sample_weight=sample_weight, **by_row)
            own = self._scored(self._risks(eta, offset), y, sample_weight, strata, entry)
        comm.require_same({f"the use of {name}": x is not None for name, x in by_row.items()})
        parts = zip(*comm.by_shard(own)[0], strict=True)
        joined: list[Any] = [None if part[0] is None else np.concatenate(part) for part in parts]
        return concordance(*joined)

    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | {"loss": "cox", "fit_intercept": False}

    def _risks(self, eta: Floats, offset: Any) -> Floats:
        return plus_offset(self.missing, eta, numbers_of(offset), needed=bool(self._model.offset))

    def _baseline(self) -> Baseline:
        check_is_fitted(self)
        if self._model.baseline is None:
            raise NotFittedError(f"this model {NO_BASELINE}")
        return self._model.baseline

    def _new_rows(
        self, X: Any, strata: Any, entry: Any, offset: Any
    ) -> tuple[Floats, Indices, Floats | None]:
        """Risks, strata and entry as a `Baseline` takes them. A dropped row's risk is NaN."""
        risks = self.predict(X, offset=offset)
        strata = self._strata(labels_of(strata), len(risks))
        dropped = strata < 0
        if entry is not None:
            entry = with_gaps(self.missing, "entry", numbers_of(entry), len(risks))
            dropped |= np.isnan(entry)
        return np.where(dropped, np.nan, risks), np.maximum(strata, 0), entry

    def _strata(self, labels: np.ndarray | None, n_rows: int) -> Indices:
        baseline = self._baseline()
        if (labels is None) != (baseline.labels is None):
            raise ValueError(
                "the model was fitted with strata, so pass them"
                if baseline.labels
                else "the model was fitted without strata, so it has only one baseline hazard"
            )
        if labels is None:
            return np.zeros(n_rows, np.intp)
        if labels.shape not in ((), (n_rows,)):
            raise ValueError(f"strata has shape {labels.shape}, but X has {n_rows} rows")
        if self.missing != "drop":
            require_labels(labels.ravel(), "strata")
        codes, distinct = pd.factorize(np.broadcast_to(labels, n_rows))
        return baseline.strata_of(Text.spelled(codes, spelled(distinct)))

    def _scored(
        self, risks: Floats, y: Any, sample_weight: Any, strata: Any, entry: Any
    ) -> tuple[Any, ...]:
        by_row = {"strata": strata, "entry": numbers_of(entry), "places": np.arange(len(risks))}
        risks, y, weights, strata, entry, places = scored_rows(
            self.missing, risks, numbers_of(y), sample_weight, survival=True, **by_row
        )
        n = len(risks)
        times, events = times_and_events(checked_target(y, n))
        weights = checked_weights(weights, n)
        if entry is not None:
            rows = weights, times, (entry := one_per_row("entry", entry, n))
            weights = weights_at_risk(*rows, self.missing, Places(places), Communicator())[0]
        return risks, times, events, weights, checked_labels("strata", strata, n), entry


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
    unpenalized : names or positions of columns, optional
        As `include`, but the ridge leaves them alone. They count towards k.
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
        unpenalized: Any = None,
        bounds: Any = None,
        constraints: Any = None,
        group_limits: Any = None,
        interactions: bool = False,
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

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        strata: Any = None,
        entry: Any = None,
        offset: Any = None,
    ) -> Self:
        """Choose the features and fit them.

        Parameters
        ----------
        X, sample_weight
            As for `SparseRegressor.fit`.
        y : records of (event, time), or an array or frame with the columns time and event
            The event is true or 1 if it was seen, and false or 0 if the row was censored.
        strata : array of shape (n_samples,), optional
            Each stratum has its own baseline hazard.
        entry : array of shape (n_samples,), optional
            When each row came under observation, on the clock of y. It is at risk after that, up
            to and including its time. A row for which that is never is an error, unless `missing`
            is "drop".
        offset : array of shape (n_samples,), optional
            A known part of the log hazard.
        """
        by_row = {"strata": strata, "entry": entry, "offset": offset}
        return self._fit(X, y, sample_weight=sample_weight, **by_row)
