"""An estimator fitted many times: at every size, for the runners-up, or on subsamples."""

import inspect
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from psfit.comm.grid import connect_any
from psfit.estimators.base import SparseLinearModel
from psfit.estimators.incomplete import folds_of_kept
from psfit.estimators.inference import Inference, Splitting, inference_of
from psfit.estimators.paths import path_of
from psfit.estimators.persistence import plain_kind
from psfit.estimators.preparing import training
from psfit.estimators.ranking import Ranking, ranking_of
from psfit.estimators.settings import Settings
from psfit.estimators.sizes import Sizes, largest_size, require_sizes
from psfit.estimators.stability import Stability, stability_of
from psfit.estimators.targets import Data
from psfit.estimators.training import Resources
from psfit.kernels.arrays import Floats
from psfit.solvers.summary import Summarised, Summary


class Path(Summarised):
    """The best model of each size, none worse than a smaller one.

    Attributes
    ----------
    ks, objectives : arrays of shape (sizes,)
    l2 : float
    coefs, intercepts, supports : arrays
        Each size's `coef_`, `intercept_` and `support_`, along a first axis.
    coef_names : array
        For the last axis of `coefs`, which with interactions has the pairs of all sizes.
    """

    def __init__(self, sizes: Sizes, estimator: SparseLinearModel) -> None:
        self._sizes, self.ks, self.l2 = sizes, np.array(sizes.ks), sizes.l2
        self.objectives = np.array([compact.result.objective for compact in sizes.results])
        self._blank = plain_kind(sizes.template)()
        shared = self._blank.get_params(deep=False).keys() & estimator.get_params(deep=False).keys()
        self._blank.set_params(**{name: getattr(estimator, name) for name in shared})

    def estimator(self, k: int) -> Any:
        """The fitted estimator of one size."""
        if k not in self._sizes.ks:
            raise ValueError(f"the path has the sizes {self._sizes.ks!r:.200}, and not {k!r}")
        estimator = self._blank.__sklearn_clone__().set_params(k=int(k), l2=self.l2)
        estimator._adopt(self._sizes.model(self._sizes.ks.index(k)))
        return estimator

    @property
    def coefs(self) -> Floats:
        model = self._sizes.template
        coefs = np.array([compact.whole().coef.T for compact in self._sizes.results])
        return coefs[:, 0] if model.classes is None and model.outputs is None else coefs

    @property
    def coef_names(self) -> np.ndarray:
        encoding = self._sizes.template.encoding
        return np.array(list(map(encoding.name_of, range(encoding.n_reported))), dtype=object)

    @property
    def intercepts(self) -> Floats:
        return self._stacked("intercept_")

    @property
    def supports(self) -> np.ndarray:
        return self._stacked("support_")

    def summary(self) -> Summary:
        """Each size's objective, and the features that enter and leave."""
        return self._sizes.summary()

    def _stacked(self, attribute: str) -> np.ndarray:
        return np.array([getattr(self.estimator(k), attribute) for k in self._sizes.ks])


def fit_path(estimator: Any, X: Any, y: Any, ks: Any = None, **fit_arguments: Any) -> Path:
    """Fit a model of every size, sharing the work. Collective if the estimator has a `comm`.

    Parameters
    ----------
    estimator : SparseRegressor, SparseClassifier or SparseCox
        It gives the settings, and is not changed.
    X, y, **fit_arguments
        As for its `fit`; or, with `n_samples`, as for its `fit_gram`.
    ks : int or sequence of int, optional
        The sizes, or the largest. By default every size up to the estimator's k.
    """
    data, settings, resources = _inputs(estimator, X, y, fit_arguments)
    with resources.comm.agreed():
        require_sizes(ks := settings.k if ks is None else ks)
    with training(data, replace(settings, k=largest_size(ks)), resources, n_fits=3) as ready:
        ready.warn(stacklevel=2)
        sizes = path_of(ready, ks, settings.l2)
    for message in sizes.warnings():
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return Path(sizes, estimator)


class BestSubsets(Summarised, list[Any]):
    """A list of fitted estimators, the best first, which shows itself as a table."""

    def summary(self) -> Summary:
        """Each model's objective and features, apart from those that are in all."""
        return Ranking([estimator._model for estimator in self]).summary()


def best_subsets(
    estimator: Any, X: Any, y: Any, n_best: int = 10, **fit_arguments: Any
) -> BestSubsets:
    """The best models among all subsets of k features. Collective if the estimator has a `comm`.

    A model's status is "optimal", and its lower bound holds, against every model that is not
    listed before it. Subsets that give the same model, as when a bound holds a coefficient at
    zero, are listed once. It costs about ``n_best * k`` fits.

    Parameters
    ----------
    estimator : SparseRegressor, SparseClassifier or SparseCox
        It gives the settings, and is not changed. Its `time_limit` is for the whole list.
    X, y, **fit_arguments
        As for its `fit`; or, with `n_samples`, as for its `fit_gram`.
    n_best : int
        How many to list, if there are so many.
    """
    data, settings, resources = _inputs(estimator, X, y, fit_arguments)
    n_fits = n_best if isinstance(n_best, int) else 1  # it is checked later
    with training(data, settings, resources, n_fits=n_fits) as ready:
        ready.warn(stacklevel=2)
        ranking, notes = ranking_of(ready, settings.k, settings.l2, n_best)
    for message in notes:
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    best = BestSubsets(estimator.__sklearn_clone__() for _ in ranking.models)
    for twin, model in zip(best, ranking.models, strict=True):
        twin._adopt(model, data.labels)
    return best


def selection_frequencies(
    estimator: Any,
    X: Any,
    y: Any,
    *,
    n_subsamples: int = 50,
    fraction: float = 0.5,
    **fit_arguments: Any,
) -> Stability:
    """How often each feature is chosen on subsamples. Collective if the estimator has a `comm`.

    Parameters
    ----------
    estimator : SparseRegressor, SparseClassifier or SparseCox
        It gives the settings, and its `random_state` draws the subsamples. It is not changed.
    X, y, **fit_arguments
        As for its `fit`.
    n_subsamples : int
    fraction : float
        The chance that a row is in a subsample.
    """
    data, settings, resources = _inputs(estimator, X, y, fit_arguments)
    with resources.comm.agreed():
        if data.n_samples is not None:
            raise ValueError("subsamples need rows, which a Gram matrix does not have")
    n_fits = n_subsamples if isinstance(n_subsamples, int) else 1  # it is checked later
    with training(data, settings, resources, n_fits=n_fits) as ready:
        ready.warn(stacklevel=2)
        stability, notes = stability_of(ready, settings.k, settings.l2, n_subsamples, fraction)
    for message in notes:
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return stability


def infer(
    estimator: Any,
    X: Any,
    y: Any,
    *,
    alpha: float = 0.05,
    n_splits: int = 50,
    fraction: float = 0.5,
    **fit_arguments: Any,
) -> Inference:
    """P-values and intervals that are valid after selection. Collective if there is a `comm`.

    The rows are split many times. The estimator chooses features on one part, an unpenalised fit
    tests them on the other, and the splits are combined as by Meinshausen, Meier and Bühlmann
    (2009). The rows must be independent, and k at least the number of features with an effect.

    Parameters
    ----------
    estimator : SparseRegressor, SparseClassifier or SparseCox, or one of their CV classes
        It gives the settings, and its `random_state` draws the splits. It is not changed. A CV
        class chooses k and the ridge again in every split.
    X, y, **fit_arguments
        As for its `fit`.
    alpha : float
        The chance that any of the intervals misses.
    n_splits : int
    fraction : float
        The chance that a row is in the part that chooses.
    """
    data, settings, resources = _inputs(estimator, X, y, fit_arguments, tuned=True)
    with resources.comm.agreed():
        splitting = Splitting(n_splits=n_splits, fraction=fraction, alpha=alpha)
        if data.n_samples is not None:
            raise ValueError("splits need rows, which a Gram matrix does not have")
    choice = None if hasattr(estimator, "k") else estimator._choice()
    choice = choice and replace(choice, cv=folds_of_kept(choice.cv, data.kept, resources.comm))
    with training(data, settings, resources, n_fits=n_splits) as ready:
        ready.warn(stacklevel=2)
        report, notes = inference_of(ready, splitting, choice)
    for message in notes:
        warnings.warn(message, UserWarning, stacklevel=2)
    return report


def _inputs(
    estimator: Any, X: Any, y: Any, fit_arguments: dict[str, Any], *, tuned: bool = False
) -> tuple[Data, Settings, Resources]:
    if not (isinstance(estimator, SparseLinearModel) and (tuned or hasattr(estimator, "k"))):
        remedy = "" if tuned else ". For a fitted CV class, pass its best_estimator_"
        raise TypeError(
            f"estimator must be a SparseRegressor, SparseClassifier or SparseCox, not "
            f"{type(estimator).__name__}{remedy}"
        )
    comm = connect_any(estimator.comm)
    with comm.agreed():
        method = "fit_gram" if fit_arguments.keys() & {"n_samples", "yy"} else "fit"
        if not hasattr(estimator, method):
            raise TypeError("n_samples and yy go with a Gram matrix, which needs a SparseRegressor")
        if isinstance(getattr(estimator, "cv", None), Iterator):
            raise ValueError("a generator of folds can be used only once: make cv a list")
        inspect.signature(getattr(estimator, method)).bind(X, y, **fit_arguments)
        twin = estimator.__sklearn_clone__()
    if forgotten := _forgotten(estimator, fit_arguments):
        message = (
            f"The estimator was fitted with {forgotten}, but this call has none, so it is about "
            "another model. Pass all the arguments of fit again."
        )
        warnings.warn(message, UserWarning, stacklevel=3)
    return twin._inputs(X, y, comm, fit_arguments)


def _forgotten(estimator: SparseLinearModel, fit_arguments: dict[str, Any]) -> str:
    """The arguments that a fitted estimator is known to have had, and that are not among these."""
    if not estimator.__sklearn_is_fitted__():
        return ""
    model = estimator._model
    had = {"offset": model.offset, "strata": model.baseline and model.baseline.labels}
    return " and ".join(name for name in had if had[name] and name not in fit_arguments)
