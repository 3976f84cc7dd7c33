"""Best-subset regression."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score

from psfit.comm.base import Communicator
from psfit.comm.grid import GridCommunicator, connect_any
from psfit.estimators.base import SparseLinearModel, keep
from psfit.estimators.gram_rows import rows_of
from psfit.estimators.incomplete import plus_offset, scored_rows
from psfit.estimators.settings import Settings, require_loss
from psfit.estimators.targets import (
    Data,
    checked_target,
    checked_weights,
    finite_numbers,
)
from psfit.estimators.training import Resources
from psfit.kernels.arrays import Floats

_OFFSET = {"offset": True}
_NOT_NEGATIVE = "poisson", "gamma", "tweedie", "negative_binomial"


class Regression(RegressorMixin, SparseLinearModel):
    """What the regressors share."""

    loss: Any
    # An estimator that an earlier release pickled does not have it.
    shared_support = True
    # Under metadata routing, an offset is never to be left out.
    __metadata_request__fit = __metadata_request__predict = __metadata_request__score = _OFFSET

    @property
    def dispersion_(self) -> float:
        """Under the negative binomial loss, the variance is ``mu + dispersion_ * mu^2``."""
        return self._loss_parameter("dispersion")

    def fit_gram(
        self,
        gram: Any,
        Xy: Any,
        *,
        n_samples: int,
        yy: Any = None,
        X_mean: Any = None,
        y_mean: Any = None,
    ) -> Self:
        """`fit` under the squared loss, from sums over the rows of centred X and y.

        With `comm`, each rank passes the sums over its own rows, and their number. It centres
        them on the means of all ranks' rows, or else passes the means that it used.

        Parameters
        ----------
        gram : array or data frame of shape (n_features, n_features)
            X'X. A frame's columns name the features. If it is only positive semidefinite up to
            the rounding of its entries, a nearby matrix that is so exactly is fitted.
        Xy : array of shape (n_features,) or (n_features, n_outputs)
            X'y.
        n_samples : int
            The number of rows.
        yy : float, or array of shape (n_outputs,), optional
            y'y. It does not change the model, but a criterion needs it. Without it, the objective
            and its bound are off by a constant.
        X_mean, y_mean : arrays of shape (n_features,) and (n_outputs,), optional
            What centring subtracted. Without them the intercept is 0.
        """
        return self._fit(gram, Xy, n_samples=n_samples, yy=yy, X_mean=X_mean, y_mean=y_mean)

    def predict(self, X: Any, *, offset: Any = None) -> Floats:
        """The predicted mean of each row. A model fitted with an `offset` needs one here too."""
        return self._mean(self._linear_predictor(X), offset)

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> float:
        """R^2 over these rows, averaged over the outputs."""
        predicted = self.predict(X, offset=offset)
        predicted, y, weights = scored_rows(
            self.missing, predicted, self._numbers(y), sample_weight
        )
        return r2_score(y, predicted, sample_weight=weights)

    def global_score(
        self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None
    ) -> float:
        """R^2 over all ranks' rows. Collective, where `score` is local."""
        comm = connect_any(self.comm)
        with comm.agreed():
            eta = self._predictor_on_ranks(X, comm, y=y, sample_weight=sample_weight, offset=offset)
            mean, y = self._mean(eta, offset), self._numbers(y)
            mean, y, weights = scored_rows(self.missing, mean, y, sample_weight)
            predicted, weights = np.atleast_2d(mean.T), checked_weights(weights, len(mean))
            y = np.atleast_2d(finite_numbers("y", checked_target(y, len(mean)).T))
            if len(y) != len(predicted):
                raise ValueError(f"y has {len(y)} outputs, but the model has {len(predicted)}")
        total, *weighted = comm.sum(np.append(weights.sum(), y @ weights))
        errors = np.array([y - predicted, y - np.array(weighted)[:, None] / total])
        pairs = comm.sum(errors**2 @ weights).T
        return float(np.mean([1 - left / whole if whole else not left for left, whole in pairs]))

    def _mean(self, eta: Floats, offset: Any) -> Floats:
        offset, needed = None if offset is None else self._numbers(offset), bool(self._model.offset)
        return self._model.mean(plus_offset(self.missing, eta, offset, needed=needed))

    def _inputs(
        self, X: Any, y: Any, comm: Communicator, by_row: dict[str, Any]
    ) -> tuple[Data, Settings, Resources]:
        """It also takes the arguments of `fit_gram`, which `n_samples` marks."""
        if "n_samples" not in by_row:
            return super()._inputs(X, y, comm, by_row)
        given = {f"the use of {name}": by_row.get(name) is not None for name in ("yy", "X_mean")}
        with comm.agreed():
            self._require_gram_suits(by_row.get("yy"))
            if isinstance(comm, GridCommunicator):
                raise ValueError("fit_gram does not split columns: pass a communicator, not a Grid")
            rows = rows_of(X, y, **by_row)
        comm.require_same(given)
        n_samples = int(comm.sum(np.array([float(rows.n_samples)]))[0])
        weighted = {"sample_weight": rows.weights}
        data, settings, resources = super()._inputs(rows.X, rows.y, comm, weighted)
        data = replace(data, n_samples=n_samples, centred=by_row.get("X_mean") is None)
        return data, settings, resources

    def _require_gram_suits(self, yy: Any) -> None:
        if self.loss != "squared":
            raise ValueError(
                f"a Gram matrix settles the squared loss only, and not {self.loss!r}. Use fit"
            )

    def _arguments(self) -> dict[str, Any]:
        require_loss(self.loss, classifies=False)
        return super()._arguments()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.target_tags.positive_only = getattr(self.loss, "name", self.loss) in _NOT_NEGATIVE
        return tags


class SparseRegressor(Regression):
    """Regression with at most k features.

    Minimises the weighted mean of a loss of ``eta = x'coef + intercept``, plus
    ``(l2/2) |coef|^2``. The losses of several outputs add up.

    Parameters
    ----------
    k : int, default 10
        The most features in the model; the intercept is not counted. 0 gives the intercept alone,
        and ``k >= n_features`` means no limit.
    loss : str or a `psfit.losses.Loss`, default "squared"
        "squared" is ``(y - eta)^2 / 2``; "huber" and "quantile" are robust. "poisson", "gamma",
        "tweedie" and "negative_binomial" predict ``exp(eta)``.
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
    bounds : (lower, upper), optional
        Limits on the coefficients, in the units of X, which must admit 0. Each is a number, one
        for each column, or None; ``(0, None)`` gives a non-negative fit. Those of a text
        column limit each level's difference from the reference level.
    constraints : `scipy.optimize.LinearConstraint`, or a list of them, optional
        ``lb <= A @ coef_ <= ub``, in the units of X, with a column of A for each of `coef_names_`.
        Several outputs need ``shared_support=False``, and then each of them is constrained.
    group_limits : (labels, most), optional
        A label for each column of X, and the most features with one label that a model may have:
        one number for all labels, or a dict by label.
    interactions : bool, default False
        Let the products of two features be candidates too. Such a pair is in a model only beside
        both its parents, and k counts parents and pairs.
    shared_support : bool, default True
        Whether several outputs use the same k features. If not, each has its own k.
    reference : dict, optional
        By a text column's name, the level that its others are compared with. By default the first
        of an ordered category, and otherwise the first in the alphabet.
    missing : "error", "drop" or "impute", default "error"
        For a missing feature: stop; leave the row out, and predict NaN for it; or take the column's
        mean or commonest level in the fit. With the last two, rows without y are left out.
    solver : "auto", "bicadmm", "tracking", "gates", "exact", "dipoa", "dihoa" or a solver
        "auto" takes the cheapest route; "bicadmm" always iterates by consensus; "tracking" talks
        to neighbours on a ring only; "gates" is federated. The other three prove their answer, and
        "exact" is the one to try first.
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
    verbose : bool or int, default False
        Show how much is left, on rank 0: as a bar in a terminal or a notebook, and otherwise as
        lines on standard error. 2 always gives the lines.
    checkpoint : path-like or `psfit.Checkpoint`, optional
        A file in which the fit keeps its progress, and from which it goes on if it is run again.

    Attributes
    ----------
    coef_ : array of shape (n_coefficients,), or (n_outputs, n_coefficients) if y is a matrix
        In the units of X. There is one for each numeric column, and one for each level of a text
        column but its reference. Without an intercept that level has one too. After them comes
        one for each of `pair_names_`.
    coef_names_ : array of shape (n_coefficients,)
    pair_names_ : array of shape (n_pairs,)
        The chosen products, such as ``age:dose``. `pair_values` gives their columns.
    intercept_ : float, or array of shape (n_outputs,)
    dispersion_ : float
        Only for the negative binomial loss.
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

    def __init__(
        self,
        k: int = 10,
        *,
        loss: Any = "squared",
        l2: float = 0.0,
        fit_intercept: bool = True,
        standardize: bool = True,
        feature_groups: Any = None,
        include: Any = None,
        bounds: Any = None,
        constraints: Any = None,
        group_limits: Any = None,
        interactions: bool = False,
        shared_support: bool = True,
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
        self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None, clients: Any = None
    ) -> Self:
        """Choose the features and fit them. With `comm`, every rank calls this on its own rows.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            Never changed. Text and categorical columns of a frame become indicator columns.
            Dates and durations become days, here and in y.
            CuPy arrays and sparse matrices, and DLPack arrays on a GPU, are used where they are.
            Rows that `psfit.read` has left on disk are streamed.
        y : array of shape (n_samples,) or (n_samples, n_outputs)
        sample_weight : array of shape (n_samples,), optional
        offset : array of shape (n_samples,), optional
            A known part of eta, such as the logarithm of a count's exposure.
        clients : array of shape (n_samples,), optional
            For ``solver="gates"``, a label for each row's client. A client is on one rank.
        """
        return self._fit(X, y, sample_weight=sample_weight, offset=offset, clients=clients)
