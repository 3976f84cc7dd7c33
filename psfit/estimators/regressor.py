"""Best-subset regression."""

from typing import Any

import numpy as np
from sklearn.base import RegressorMixin

from psfit.comm.grid import connect_any
from psfit.estimators.base import SparseLinearModel
from psfit.estimators.gpu_input import on_host
from psfit.estimators.targets import checked_target, checked_weights, finite_numbers
from psfit.kernels.arrays import Floats


class SparseRegressor(RegressorMixin, SparseLinearModel):
    """Least squares with at most k features.

    Minimises the weighted mean of ``(y - x'coef - intercept)^2 / 2`` plus ``(l2/2) |coef|^2``.

    Parameters
    ----------
    k : int, default 10
        The most features in the model; the intercept is not counted. 0 gives the intercept alone,
        and ``k >= n_features`` means no limit.
    loss : "squared"
    l2 : float, default 0
        The ridge penalty.
    fit_intercept : bool, default True
    standardize : bool, default True
        Let the ridge act on the coefficients of unit-variance columns, so that units never change
        the answer. Without an intercept, columns are scaled by their root mean square instead.
    feature_groups : array of shape (n_features,), optional
        A label for each column. Columns with one label enter together, and k counts groups. The
        indicators of a text column are always in one group.
    include : list of int or str, optional
        Columns, by position or name, that are always in the model. They count towards k.
    solver : "auto", "bicadmm", "tracking", `BiCADMM` or `TrackingAL`, default "auto"
        "auto" takes the cheapest route; "bicadmm" always iterates by consensus; "tracking" talks
        to neighbours on a ring only.
    effort : "low", "normal" or "high", default "normal"
        How long the search for a better subset goes on. It is counted in work and not in seconds,
        so results repeat.
    device : "auto", "cpu" or "cuda", default "auto"
        "auto" leaves X on a GPU if it is on one, and otherwise takes a working GPU if the problem
        is large enough to gain and fits. "cuda" raises an error that says what is missing.
    comm : None, "world", an mpi4py communicator or a `psfit.Grid`
        With a communicator, X and y are this rank's rows and `fit` is collective. With a grid, X
        is this rank's block of rows and columns.
    time_limit : float, optional
        Seconds after which the search returns its best model. The first model is always finished.
    warm_start : bool, default False
        Start from the support of the previous fit.
    n_threads : int, optional
        By default this rank's share of the host's cores, within any limit already set on BLAS.
    random_state : int, NumPy generator or None, default 0
        The seed of the perturbation.
    verbose : bool, default False
        Log progress to standard error, on rank 0.

    Attributes
    ----------
    coef_ : array of shape (n_coefficients,)
        In the units of X. There is one for each numeric column, and one for each level of a text
        column but the first.
    coef_names_ : array of shape (n_coefficients,)
    intercept_ : float
    support_ : boolean array of shape (n_features,)
    result_ : `psfit.solvers.Result`
    n_features_in_ : int
    feature_names_in_ : array of shape (n_features,)
        Only if X had column names.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> list(X.columns[SparseRegressor(k=3).fit(X, y).support_])
    ['bmi', 'bp', 's5']
    """

    _losses = ("squared",)

    def predict(self, X: Any) -> Floats:
        """The predicted target of each row."""
        return self._linear_predictor(X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R^2 over these rows."""
        return super().score(X, on_host(y), on_host(sample_weight))

    def global_score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R^2 over all ranks' rows. Collective, where `score` is local."""
        comm = connect_any(self.comm)
        with comm.agreed():
            predicted = self._predictor_on_ranks(X, comm)
            weights = checked_weights(on_host(sample_weight), len(predicted))
            y = finite_numbers("y", checked_target(on_host(y), len(predicted)))
        total, weighted = comm.sum(np.array([weights.sum(), weights @ y]))
        errors = np.array([y - predicted, y - weighted / total])
        unexplained, variation = comm.sum(errors**2 @ weights)
        return float(1 - unexplained / variation if variation else not unexplained)
