"""Best-subset classification."""

from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, column_or_1d

from psfit.comm.grid import connect_any
from psfit.estimators.arguments import labels_of
from psfit.estimators.base import SparseLinearModel, keep
from psfit.estimators.gpu_input import on_host
from psfit.estimators.incomplete import blanked, scored_rows
from psfit.estimators.settings import CLASSIFIER_L2, require_loss
from psfit.estimators.targets import checked_target, checked_weights
from psfit.io.model_file import Model
from psfit.kernels.arrays import Floats


def _has_probabilities(estimator: "Classification") -> bool:
    if estimator.loss not in ("logistic", "ordinal"):
        raise AttributeError("only the logistic and ordinal losses give probabilities")
    return True


class Classification(ClassifierMixin, SparseLinearModel):
    """What the classifiers share."""

    loss: Any

    @property
    def thresholds_(self) -> Floats:
        """Under the ordinal loss, ``logit P(y <= classes_[c]) = thresholds_[c] - X @ coef_[0]``."""
        return np.array(self._loss_parameter("thresholds"))

    def decision_function(self, X: Any) -> Floats:
        """The score of ``classes_[1]``, shape (n_samples,); with more classes, one for each.

        The ordinal loss has one score for any number of classes, to compare with `thresholds_`.
        """
        return self._linear_predictor(X)

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest label in each row; or a 0 or 1 for each of several labels."""
        model, scores = self._model_of_fit(), self._linear_predictor(X)
        labels = model.labels(scores)
        return blanked(labels, scores) if self.missing == "drop" else labels

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> Floats:
        """The probability of each class, or of each of several labels, as the columns."""
        return np.exp(self.predict_log_proba(X))

    @available_if(_has_probabilities)
    def predict_log_proba(self, X: Any) -> Floats:
        """The logarithm of `predict_proba`, accurate where that underflows."""
        model, scores = self._model_of_fit(), self._linear_predictor(X)
        with np.errstate(invalid="ignore"):  # in a row that is dropped
            return model.log_probabilities(scores)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy over these rows."""
        if self.missing == "error":
            return super().score(X, labels_of(y), on_host(sample_weight))
        scores = self._linear_predictor(X)
        scores, y, weights = scored_rows(self.missing, scores, labels_of(y), sample_weight)
        return accuracy_score(y, self._model.labels(scores), sample_weight=weights)

    def global_score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy over all ranks' rows. Collective, where `score` is local."""
        comm = connect_any(self.comm)
        with comm.agreed():
            scores = self._predictor_on_ranks(X, comm, y=y, sample_weight=sample_weight)
            scores, y, weights = scored_rows(self.missing, scores, labels_of(y), sample_weight)
            chosen, y = self._model.labels(scores), checked_target(y, len(scores))
            weights = checked_weights(weights, len(chosen))
            correct = (y == chosen).all(axis=1) if chosen.ndim == 2 else column_or_1d(y) == chosen
        right, total = comm.sum(np.array([weights @ correct, weights.sum()]))
        return float(right / total)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = self.loss != "ordinal"
        return tags

    def _model_of_fit(self) -> Model:
        check_is_fitted(self)
        return self._model

    def _arguments(self) -> dict[str, Any]:
        require_loss(self.loss, classifies=True)
        return super()._arguments()


class SparseClassifier(Classification):
    """Classification with at most k features. A feature counts once, however many classes use it.

    The arguments and attributes are those of `SparseRegressor`, but for the following.

    Parameters
    ----------
    loss : "logistic", "ordinal", "hinge", "squared_hinge" or a `psfit.losses.Loss`
        With more than two classes the default, "logistic", is softmax, "ordinal" is proportional
        odds, and the others are one against the rest.
    l2 : float, default 1e-4
        With 0, classes that the features separate have no finite logistic fit, and it warns.
    class_weight : dict or "balanced", optional
        A factor on the weights of each label's rows. "balanced" gives all classes the same total.

    Attributes
    ----------
    classes_ : array of shape (n_classes,)
        The sorted labels of the rows with a positive weight, on all ranks. With several labels,
        their positions. Under the ordinal loss, an ordered categorical keeps its own order.
    coef_ : array of shape (1, n_coefficients), or (n_classes, n_coefficients) for more than two
        The ordinal loss has one row.
    intercept_ : array of shape (1,) or (n_classes,)
    thresholds_ : array of shape (n_classes - 1,)
        Only for the ordinal loss, where they take the place of the intercept, which is 0.
    """

    def __init__(
        self,
        k: int = 10,
        *,
        loss: Any = "logistic",
        l2: float = CLASSIFIER_L2,
        class_weight: Any = None,
        fit_intercept: bool = True,
        standardize: bool = True,
        feature_groups: Any = None,
        include: Any = None,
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

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, clients: Any = None) -> Self:
        """As `SparseRegressor.fit`. y holds classes, or a column of 0 and 1 for each label."""
        return self._fit(X, y, sample_weight=sample_weight, clients=clients)
