"""What the estimators share: validation, the fit, and the linear predictor."""

import copy
import warnings
from dataclasses import fields, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import TransformerTags
from sklearn.utils._set_output import _SetOutputMixin
from sklearn.utils.validation import check_is_fitted

from psfit.comm.base import Communicator
from psfit.comm.grid import GridCommunicator, connect_any
from psfit.estimators.arguments import agreed_data, checked_classes, data_of, numbers_of
from psfit.estimators.checkpoints import checkpoint_of
from psfit.estimators.gpu_input import on_host
from psfit.estimators.prediction import chosen_columns, scores_of, scores_on_grid
from psfit.estimators.preparing import training
from psfit.estimators.settings import Settings
from psfit.estimators.targets import Data
from psfit.estimators.training import Resources
from psfit.io.frames import in_ticks
from psfit.io.model_file import Model
from psfit.io.model_summary import model_summary, shortened
from psfit.io.progress import progress_for
from psfit.kernels.arrays import Floats, is_sparse
from psfit.problems.checks import require_flag
from psfit.solvers.meter import Meter
from psfit.solvers.summary import Summary


def keep(estimator: BaseEstimator, arguments: dict[str, Any]) -> None:
    """Store a constructor's arguments unchanged, as scikit-learn requires."""
    estimator.__dict__.update({name: value for name, value in arguments.items() if name != "self"})


# Not TransformerMixin, or a user's `class Own(TransformerMixin, SparseRegressor)` would fail.
class SparseLinearModel(_SetOutputMixin, BaseEstimator):
    """A linear model with at most k features. `SparseRegressor` documents the arguments."""

    checkpoint: Any
    comm: Any
    device: str
    n_threads: int | None
    verbose: bool
    # An estimator that an earlier release pickled has none of these.
    reference: Any = None
    constraints: Any = None
    group_limits: Any = None
    interactions = False
    missing = "error"
    #: The labels of the fit's frame, if they were not names.
    _labels: Any = None
    #: Not a setting. `SelectFromModel` reads it as the sign that unchosen coefficients are zero.
    penalty = "l1"

    def summary(self) -> Summary:
        """The chosen features and how the fit went, to print or to show in a notebook."""
        check_is_fitted(self)
        return model_summary(self._model)

    def _repr_html_inner(self) -> str:
        return str(self._repr_mimebundle_()["text/html"])

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        """In a notebook, a fitted model shows its features above scikit-learn's diagram."""
        bundle: dict[str, str] = super()._repr_mimebundle_(**options)
        if "text/html" in bundle and self.__sklearn_is_fitted__():
            bundle["text/html"] = shortened(self.summary())._repr_html_() + bundle["text/html"]
        return bundle

    def get_support(self, indices: bool = False) -> np.ndarray:
        """The chosen columns of X, as a boolean mask or as positions."""
        check_is_fitted(self)
        return np.flatnonzero(self.support_) if indices else self.support_.copy()

    def transform(self, X: Any) -> Any:
        """The chosen columns of X, as they are, and then any pairs. Named ones come as a frame."""
        check_is_fitted(self)
        chosen = chosen_columns(self, self._model, X)
        if not self._model.encoding.pairs:
            return chosen
        pairs = self.pair_values(X)
        if isinstance(chosen, pd.DataFrame):
            return pd.concat([chosen, pd.DataFrame(pairs, chosen.index, self.pair_names_)], axis=1)
        return sparse.hstack([chosen, pairs], "csr") if is_sparse(chosen) else np.c_[chosen, pairs]

    def fit_transform(self, X: Any, y: Any = None, **by_row: Any) -> Any:
        """`fit`, and then `transform` of the same rows."""
        return self.fit(X, y, **by_row).transform(X)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The names of the columns that `transform` gives."""
        every = OneToOneFeatureMixin.get_feature_names_out(self, input_features)
        encoding = self._model.encoding
        if encoding.pairs and encoding.names is None:
            encoding = replace(encoding, names=every.tolist())
        pairs = map(encoding.name_of, range(encoding.n_unpaired, encoding.n_reported))
        return np.array([*every[self.support_], *pairs], dtype=object)

    @property
    def coef_names_(self) -> np.ndarray:
        """The name of each coefficient: a column's own, ``column=level``, or x0, x1, ..."""
        check_is_fitted(self)
        encoding = self._model.encoding
        return np.array([encoding.name_of(j) for j in range(len(encoding.sources))], dtype=object)

    @property
    def pair_names_(self) -> np.ndarray:
        """The chosen products, such as ``age:dose``. Theirs are the last coefficients."""
        return self.coef_names_[self._model.encoding.n_unpaired :]

    def pair_values(self, X: Any) -> Floats:
        """The products that `pair_names_` names, from the original columns; (rows, pairs)."""
        check_is_fitted(self)
        encoding = self._model.encoding
        picks = np.eye(encoding.n_reported, len(encoding.pairs), -encoding.n_unpaired)
        values, messages = scores_of(self, self._model, X, picks)
        for message in messages:
            warnings.warn(message, UserWarning, stacklevel=2)
        return values

    def _fit(self, X: Any, y: Any, **by_row: Any) -> Self:
        comm, before = connect_any(self.comm), dict(vars(self))
        try:
            data, settings, resources = self._inputs(X, y, comm, by_row)
            model = self._train(data, settings, resources)
        except BaseException:
            self.__dict__ = before  # an earlier fit stays whole
            raise
        self._adopt(model, data.labels)
        for message in model.result.warnings:
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        return self

    def _train(self, data: Data, settings: Settings, resources: Resources) -> Model:
        warm = getattr(self, "warm_start", False) and self.__sklearn_is_fitted__()
        with training(data, settings, resources) as ready:
            ready.warn(stacklevel=4)
            if not warm:
                return ready.fit()
            return ready.fit(np.atleast_2d(self.coef_).T, self._model.encoding.pairs)

    def _arguments(self) -> dict[str, Any]:
        """Those of `Settings`."""
        own = vars(self)
        return {field.name: own[field.name] for field in fields(Settings) if field.name in own}

    def _inputs(
        self, X: Any, y: Any, comm: Communicator, by_row: dict[str, Any]
    ) -> tuple[Data, Settings, Resources]:
        """The checked arguments of the estimator and of its `fit`. Collective."""
        meter = Meter(comm)
        with comm.agreed():
            require_flag("warm_start", getattr(self, "warm_start", False))
            settings, checkpoint = Settings(**self._arguments()), checkpoint_of(self.checkpoint)
            if y is None:
                raise ValueError(
                    f"{type(self).__name__} requires y to be passed, but the target y is None"
                )
            X = on_host(X) if self.device == "cpu" else X
            data = data_of(self, settings, X, y, by_row, on_grid=isinstance(comm, GridCommunicator))
        data = agreed_data(data, settings, comm)
        if settings.loss_object().classifies:
            with comm.agreed():
                data = replace(data, y=checked_classes(data.y))
        progress = progress_for(self.verbose)
        resources = Resources(comm, meter, self.device, self.n_threads, progress, checkpoint)
        return data, settings, resources

    def _adopt(self, model: Model, labels: Any = None) -> None:
        """Set the fitted attributes, given any `labels` of the frame's columns."""
        encoding, result = model.encoding, model.result
        self._model, self.result_ = model, result
        self._labels = labels if encoding.names is None else None
        self.n_features_in_ = encoding.n_inputs
        if encoding.names is not None:
            self.feature_names_in_ = np.array(encoding.names, dtype=object)
        self.support_ = np.zeros(encoding.n_inputs, dtype=bool)
        self.support_[encoding.sources[model.chosen]] = True
        if model.classes is None and model.outputs is None:
            self.coef_, self.intercept_ = result.coef[:, 0].copy(), result.intercept[0]
        else:
            self.coef_, self.intercept_ = result.coef.T.copy(), result.intercept.copy()
        if model.classes is not None:
            self.classes_ = np.arange(len(model.outputs)) if model.outputs else model.classes

    def _loss_parameter(self, name: str) -> Any:
        check_is_fitted(self)
        if name not in self._model.parameters:
            raise AttributeError(f"the {self._model.loss} loss has no {name}")
        return self._model.parameters[name]

    def _coefficients(self) -> Floats:
        """`coef_` with features along the first axis; a vector for a score or a plain target."""
        binary = self._model.classes is not None and len(self.coef_) == 1
        return self.coef_[0] if binary else self.coef_.T

    def _linear_predictor(self, X: Any) -> Floats:
        check_is_fitted(self)
        scores, messages = scores_of(self, self._model, X, self._coefficients())
        for message in messages:
            warnings.warn(message, UserWarning, stacklevel=3)
        return scores + self.intercept_

    def _predictor_on_ranks(self, X: Any, comm: Communicator, **by_row: Any) -> Floats:
        """`_linear_predictor` of this rank's rows, of which on a grid X is only a block."""
        if not isinstance(comm, GridCommunicator):
            return self._linear_predictor(X)
        check_is_fitted(self)
        scores = scores_on_grid(self, self._model, X, self._coefficients(), by_row, comm.node)
        return scores + self.intercept_

    def _numbers(self, values: Any) -> Any:
        """A y or an offset of new rows, with dates and durations counted as the fit did."""
        return numbers_of(values if self._model.in_days else in_ticks(values))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coef_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags = TransformerTags()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self.missing in ("drop", "impute")
        return tags

    def __sklearn_clone__(self) -> Self:
        """A communicator cannot be copied, so clones share it."""
        arguments = self.get_params(deep=False)
        twin = type(self)(
            **{
                name: value if name == "comm" else clone(value, safe=False)
                for name, value in arguments.items()
            }
        )
        for name in vars(self).keys() & {"_metadata_request", "_sklearn_output_config"}:
            setattr(twin, name, clone(getattr(self, name), safe=False))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """A pickle may be opened without MPI, so it drops the communicator."""
        return {**super().__getstate__(), "comm": None}

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__ = dict(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Unlike a pickle, a copy shares the communicator: it would otherwise fit one shard."""
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__dict__ = copy.deepcopy({**vars(self), "comm": None}, memo) | {"comm": self.comm}
        return twin
