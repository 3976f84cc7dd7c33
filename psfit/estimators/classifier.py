"""Best-subset classification."""

from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin

from psfit.comm.grid import connect_any
from psfit.estimators.base import SparseLinearModel
from psfit.estimators.gpu_input import on_host
from psfit.estimators.settings import CLASSIFIER_L2
from psfit.estimators.targets import checked_target, checked_weights, require_labels
from psfit.kernels.arrays import Floats
from psfit.problems.losses import sigmoid


class SparseClassifier(ClassifierMixin, SparseLinearModel):
    """Binary logistic regression with at most k features.

    Minimises the weighted mean of ``log(1 + exp(eta)) - y eta`` plus ``(l2/2) |coef|^2``, where
    ``eta = x'coef + intercept`` and y is 1 for the second of `classes_`.

    The arguments and attributes are those of `SparseRegressor`, but for the following.

    Parameters
    ----------
    loss : "logistic"
    l2 : float, default 1e-4
        With 0, classes that the features separate have no finite answer, and the fit warns.

    Attributes
    ----------
    classes_ : array of shape (2,)
        The sorted labels of the rows with a positive weight, on all ranks.
    coef_ : array of shape (1, n_coefficients)
    intercept_ : array of shape (1,)
    """

    _losses = ("logistic",)

    def __init__(
        self,
        k: int = 10,
        *,
        loss: str = "logistic",
        l2: float = CLASSIFIER_L2,
        fit_intercept: bool = True,
        standardize: bool = True,
        feature_groups: Any = None,
        include: Any = None,
        solver: Any = "auto",
        effort: str = "normal",
        device: str = "auto",
        comm: Any = None,
        time_limit: float | None = None,
        warm_start: bool = False,
        n_threads: int | None = None,
        random_state: Any = 0,
        verbose: bool = False,
    ) -> None:
        super().__init__(
            k,
            loss=loss,
            l2=l2,
            fit_intercept=fit_intercept,
            standardize=standardize,
            feature_groups=feature_groups,
            include=include,
            solver=solver,
            effort=effort,
            device=device,
            comm=comm,
            time_limit=time_limit,
            warm_start=warm_start,
            n_threads=n_threads,
            random_state=random_state,
            verbose=verbose,
        )

    def decision_function(self, X: Any) -> Floats:
        """The log-odds of ``classes_[1]``, shape (n_samples,)."""
        return self._linear_predictor(X)

    def predict(self, X: Any) -> np.ndarray:
        """The likelier label of each row."""
        return self._labels(self._linear_predictor(X))

    def predict_proba(self, X: Any) -> Floats:
        """The probability of each of `classes_`, shape (n_samples, 2)."""
        return sigmoid(np.outer(self._linear_predictor(X), [-1.0, 1.0]))

    def predict_log_proba(self, X: Any) -> Floats:
        """The logarithm of `predict_proba`, accurate where that underflows."""
        return -np.logaddexp(0, np.outer(self._linear_predictor(X), [1.0, -1.0]))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy over these rows."""
        return super().score(X, on_host(y), on_host(sample_weight))

    def global_score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy over all ranks' rows. Collective, where `score` is local."""
        comm = connect_any(self.comm)
        with comm.agreed():
            predicted = self._labels(self._predictor_on_ranks(X, comm))
            weights = checked_weights(on_host(sample_weight), len(predicted))
            correct = checked_target(on_host(y), len(predicted)) == predicted
        right, total = comm.sum(np.array([weights @ correct, weights.sum()]))
        return float(right / total)

    def _labels(self, eta: Floats) -> np.ndarray:
        return self.classes_[(eta > 0).astype(np.intp)]

    def _checked_target(self, y: np.ndarray) -> np.ndarray:
        require_labels(y)
        if y.dtype.kind == "f" and (y != np.round(y)).any() and len(np.unique(y)) > 2:
            raise ValueError("Unknown label type: y is continuous. Use SparseRegressor for it")
        return y

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags
