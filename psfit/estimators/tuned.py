"""The estimators that choose k and the ridge themselves."""

from dataclasses import fields, replace
from typing import Any, Self

from psfit.estimators.base import SparseLinearModel, keep
from psfit.estimators.classifier import Classification
from psfit.estimators.cox import Survival
from psfit.estimators.incomplete import folds_of_kept
from psfit.estimators.preparing import training
from psfit.estimators.regressor import Regression
from psfit.estimators.selection import FITS_IN_A_CHOICE, Choice, choose, in_words
from psfit.estimators.settings import Settings
from psfit.estimators.sizes import largest_size
from psfit.estimators.studies import Path
from psfit.estimators.targets import Data
from psfit.estimators.training import Resources
from psfit.io.model_file import Model
from psfit.solvers.summary import Summary


class Tuned(SparseLinearModel):
    """Fits paths and keeps the best model. `SparseRegressorCV` documents the arguments."""

    ks: Any
    # An estimator that an earlier release pickled has none of these.
    scoring: Any = None
    shuffle = False
    n_repeats = 1

    def summary(self) -> Summary:
        """The chosen features, how the fit went and how k was chosen."""
        summary = super().summary()
        summary.facts["chosen"] = in_words(self.validation_)
        return summary

    def _choice(self) -> Choice:
        return Choice(**{field.name: getattr(self, field.name) for field in fields(Choice)})

    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | {"k": largest_size(self._choice().ks), "l2": 0.0}

    def _train(self, data: Data, settings: Settings, resources: Resources) -> Model:
        choice = self._choice()
        choice = replace(choice, cv=folds_of_kept(choice.cv, data.kept, resources.comm))
        with training(data, settings, resources, n_fits=FITS_IN_A_CHOICE) as ready:
            ready.warn(stacklevel=4)
            self.validation_, sizes, notes = choose(ready, choice)
            ready.require_feasible(sizes.results[sizes.ks.index(self.validation_.k)].result)
        self.k_, self.l2_, self.path_ = self.validation_.k, self.validation_.l2, Path(sizes, self)
        self.best_estimator_ = self.path_.estimator(self.k_)
        model = self.best_estimator_._model
        model.result.warnings = [*model.result.warnings, *notes]
        return model


class SparseRegressorCV(Tuned, Regression):
    """`SparseRegressor` with k and the ridge chosen together.

    It takes that class's arguments, with the following in place of `k`, `l2` and `warm_start`.

    Parameters
    ----------
    ks : int or sequence of int, optional
        The sizes to try, or the largest. By default up to 50, or fewer if there are few rows,
        and the smallest within a quarter of a standard error of the best score wins.
    l2s : float or sequence of float, optional
        The ridges to try. By default a grid from none to strong.
    cv : int, scikit-learn splitter or list of (train, test) rows, default 5
        With `comm`, it splits all ranks' rows laid end to end.
    criterion : "cv", "aic", "bic", "ebic" or callable, default "cv"
        "cv" is the mean held-out loss. A callable takes a record with `size`, `n_features`,
        `n_samples`, `l2`, `loss`, `deviance` and `df`, and returns a score; the lowest wins.
    one_standard_error : bool, default False
        Take the smallest k whose held-out loss is within one standard error of the best.
    scoring : str or scikit-learn scorer, optional
        It scores the folds in place of the held-out loss. `validation_` holds minus its values.
    shuffle : bool, default False
        Draw a number of folds at random, by `random_state`.
    n_repeats : int, default 1
        Draw the folds at random this many times.

    Attributes
    ----------
    k_ : int
    l2_ : float
    best_estimator_ : SparseRegressor
        The chosen model, fitted on all rows. `coef_`, `result_` and the rest are its own.
    path_ : Path
        Every size under `l2_`, fitted on all rows; see `psfit.fit_path`.
    validation_ : Validation
        `ks`, `l2s` and `scores` of shape (l2s, ks); for "cv" also `errors` and `fold_scores`.
    """

    def __init__(
        self,
        *,
        ks: Any = None,
        l2s: Any = None,
        cv: Any = 5,
        criterion: Any = "cv",
        one_standard_error: bool = False,
        scoring: Any = None,
        shuffle: bool = False,
        n_repeats: int = 1,
        loss: Any = "squared",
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
        offset: Any = None,
        groups: Any = None,
        clients: Any = None,
    ) -> Self:
        """As `SparseRegressor.fit`. `groups` labels the rows, as GroupKFold needs."""
        return self._fit(
            X, y, sample_weight=sample_weight, offset=offset, groups=groups, clients=clients
        )

    def _require_gram_suits(self, yy: Any) -> None:
        super()._require_gram_suits(yy)
        if self.criterion == "cv":
            raise ValueError(
                "cross-validation needs rows, which a Gram matrix does not have. Set criterion to "
                "'aic', 'bic', 'ebic' or a callable"
            )
        if yy is None:
            raise ValueError("a criterion needs the residuals' sum of squares: pass yy, for y'y")


class SparseClassifierCV(Tuned, Classification):
    """`SparseClassifier` with k and the ridge chosen together; see `SparseRegressorCV`.

    An integer `cv` stratifies the folds by class.
    """

    def __init__(
        self,
        *,
        ks: Any = None,
        l2s: Any = None,
        cv: Any = 5,
        criterion: Any = "cv",
        one_standard_error: bool = False,
        scoring: Any = None,
        shuffle: bool = False,
        n_repeats: int = 1,
        loss: Any = "logistic",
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
        n_threads: int | None = None,
        random_state: Any = 0,
        verbose: bool = False,
        checkpoint: Any = None,
    ) -> None:
        keep(self, locals())

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None, clients: Any = None
    ) -> Self:
        """As `SparseClassifier.fit`. `groups` labels the rows, as GroupKFold needs."""
        return self._fit(X, y, sample_weight=sample_weight, groups=groups, clients=clients)


class SparseCoxCV(Tuned, Survival):
    """`SparseCox` with k and the ridge chosen together; see `SparseRegressorCV`.

    An integer `cv` stratifies the folds by event. `scoring` may be "concordance".
    """

    def __init__(
        self,
        *,
        ks: Any = None,
        l2s: Any = None,
        cv: Any = 5,
        criterion: Any = "cv",
        one_standard_error: bool = False,
        scoring: Any = None,
        shuffle: bool = False,
        n_repeats: int = 1,
        ties: str = "breslow",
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
        groups: Any = None,
    ) -> Self:
        """As `SparseCox.fit`. `groups` labels the rows, as GroupKFold needs."""
        by_row = {"strata": strata, "entry": entry, "offset": offset, "groups": groups}
        return self._fit(X, y, sample_weight=sample_weight, **by_row)
