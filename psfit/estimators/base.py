"""What the estimators share: validation, the fit, and the linear predictor."""

import copy
import warnings
from dataclasses import fields
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from psfit.comm.base import Communicator
from psfit.comm.grid import GridCommunicator, connect_any
from psfit.estimators.blocks import joined_columns, own_columns
from psfit.estimators.checkpoints import checkpoint_of
from psfit.estimators.gpu_input import gpu_matrix, gpu_product, on_host
from psfit.estimators.preparing import training
from psfit.estimators.settings import Settings
from psfit.estimators.targets import Data
from psfit.estimators.training import Resources
from psfit.io.encoding import Origin
from psfit.io.frames import as_pandas, has_text, table_of
from psfit.io.missing import filled
from psfit.io.model_file import Model
from psfit.io.model_summary import model_summary
from psfit.io.names import Names
from psfit.io.on_disk import OnDisk
from psfit.io.progress import log_step
from psfit.kernels.arrays import Floats, is_sparse
from psfit.kernels.device import is_on_gpu
from psfit.problems.checks import require_flag
from psfit.solvers.meter import Meter
from psfit.solvers.summary import Summary

_FLOATS = np.float64, np.float32
_MATRIX = {
    "accept_sparse": ("csr", "csc"),
    "dtype": _FLOATS,
    "ensure_min_samples": 0,
}


def keep(estimator: BaseEstimator, arguments: dict[str, Any]) -> None:
    """Store a constructor's arguments unchanged, as scikit-learn requires."""
    estimator.__dict__.update({name: value for name, value in arguments.items() if name != "self"})


class SparseLinearModel(BaseEstimator):
    """A linear model with at most k features. `SparseRegressor` documents the arguments."""

    checkpoint: Any
    comm: Any
    device: str
    n_threads: int | None
    verbose: bool

    def summary(self) -> Summary:
        """The chosen features and how the fit went, to print or to show in a notebook."""
        check_is_fitted(self)
        return model_summary(self._model)

    def get_support(self, indices: bool = False) -> np.ndarray:
        """The chosen columns of X, as a boolean mask or as positions."""
        check_is_fitted(self)
        return np.flatnonzero(self.support_) if indices else self.support_.copy()

    @property
    def coef_names_(self) -> np.ndarray:
        """The name of each coefficient: a column's own, ``column=level``, or x0, x1, ..."""
        check_is_fitted(self)
        encoding = self._model.encoding
        return np.array([encoding.name_of(j) for j in range(len(encoding.sources))], dtype=object)

    def _fit(self, X: Any, y: Any, groups: Any = None, **by_row: Any) -> Self:
        comm, before = connect_any(self.comm), dict(vars(self))
        try:
            with comm.agreed():
                inputs = self._inputs(X, y, comm, by_row)
            model = self._train(*inputs, groups)
        except BaseException:
            self.__dict__ = before  # an earlier fit stays whole
            raise
        self._adopt(model)
        for message in model.result.warnings:
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        return self

    def _train(self, data: Data, settings: Settings, resources: Resources, groups: Any) -> Model:
        warm = getattr(self, "warm_start", False) and self.__sklearn_is_fitted__()
        with training(data, settings, resources) as ready:
            return ready.fit(np.atleast_2d(self.coef_).T if warm else None)

    def _arguments(self) -> dict[str, Any]:
        """Those of `Settings`."""
        own = vars(self)
        return {field.name: own[field.name] for field in fields(Settings) if field.name in own}

    def _inputs(
        self, X: Any, y: Any, comm: Communicator, by_row: dict[str, Any]
    ) -> tuple[Data, Settings, Resources]:
        """The checked arguments of the estimator and of its `fit`."""
        meter = Meter(comm)
        require_flag("warm_start", getattr(self, "warm_start", False))
        settings = Settings(**self._arguments())
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        X, target = self._checked_matrix(X, comm), getattr(y, "name", None)
        data = Data(
            X,
            self._checked_target(np.asarray(y.toarray() if is_sparse(y := on_host(y)) else y)),
            **{name: on_host(values) for name, values in by_row.items()},
            names=self.feature_names_in_.tolist() if hasattr(self, "feature_names_in_") else None,
            target=target if isinstance(target, str) else None,
            outputs=list(map(str, y.columns)) if hasattr(y, "columns") else None,
            origin=Origin(X.fills if isinstance(X, OnDisk) else {}),
        )
        progress = log_step if self.verbose else None
        checkpoint = checkpoint_of(self.checkpoint)
        return (
            data,
            settings,
            Resources(comm, meter, self.device, self.n_threads, progress, checkpoint),
        )

    def _checked_matrix(self, X: Any, comm: Communicator) -> Any:
        X = on_host(X) if self.device == "cpu" else X
        least_columns = int(not isinstance(comm, GridCommunicator))
        if isinstance(X, OnDisk):
            self.__dict__.pop("feature_names_in_", None)
            return X
        if is_on_gpu(X):
            self.__dict__.pop("feature_names_in_", None)
            if (X := gpu_matrix(X)[0]).shape[1] < least_columns:
                raise ValueError("X has 0 features, but at least 1 is required")
            return X
        if type(X) is np.ndarray and X.ndim == 2 and X.shape[1] and X.dtype in _FLOATS:
            # scikit-learn would accept it as it is, after checks that take as long as a small fit.
            self.__dict__.pop("feature_names_in_", None)
            return X
        if (frame := as_pandas(X)) is not None and has_text(frame):
            return table_of(validate_data(self, frame, skip_check_array=True))
        # NaN and infinity are found in the first pass, which has to read X anyway.
        lenient = {"ensure_all_finite": False, "ensure_min_features": least_columns}
        if frame is not None and set(frame.dtypes) == {np.dtype(np.float64)}:
            # scikit-learn's conversion of a frame would be a third of a small fit.
            validate_data(self, frame, skip_check_array=True)
            return check_array(frame.to_numpy(), estimator=self, **lenient, **_MATRIX)
        return validate_data(self, X if frame is None else frame, **lenient, **_MATRIX)

    def _checked_target(self, y: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _adopt(self, model: Model) -> None:
        """Set the fitted attributes."""
        encoding, result = model.encoding, model.result
        self._model, self.result_ = model, result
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

    def _coefficients(self) -> Floats:
        """`coef_` with features along the first axis; a vector for a score or a plain target."""
        binary = self._model.classes is not None and len(self.coef_) == 1
        return self.coef_[0] if binary else self.coef_.T

    def _linear_predictor(self, X: Any) -> Floats:
        check_is_fitted(self)
        encoding, frame, coef = self._model.encoding, as_pandas(X), self._coefficients()
        if isinstance(X, OnDisk) or (
            frame is not None and (encoding.levels or encoding.origin.fills)
        ):
            used = _used(coef)
            own, theirs = encoding.needed(
                used, X.names if frame is None else Names(map(str, frame))
            )
            table = X.only(theirs) if frame is None else table_of(frame, theirs)
            table = filled(table.renamed(own), encoding.origin.fills)
            matrix, messages = encoding.encode_new(table, used)
            for message in messages:
                warnings.warn(message, UserWarning, stacklevel=3)
            return matrix @ coef[used] + self.intercept_
        if encoding.levels:
            raise ValueError("X must be a data frame, since the model was fitted on text columns")
        if not is_on_gpu(X):
            X = validate_data(self, X if frame is None else frame, reset=False, **_MATRIX)
        return _product(X, coef) + self.intercept_

    def _predictor_on_ranks(self, X: Any, comm: Communicator, **by_row: Any) -> Floats:
        """`_linear_predictor` of this rank's rows, of which on a grid X is only a block."""
        if not isinstance(comm, GridCommunicator):
            return self._linear_predictor(X)
        check_is_fitted(self)
        frame, fitted = as_pandas(X), self._model.encoding
        X = gpu_matrix(X)[0] if is_on_gpu(X) else check_array(X, ensure_min_features=0, **_MATRIX)
        own = None if frame is None else list(map(str, frame.columns))
        shared = {name: on_host(values) for name, values in by_row.items()}
        width, names = joined_columns(X, own, shared, comm.node)
        if width != fitted.n_inputs or (names and fitted.names and names != fitted.names):
            raise ValueError(
                f"the node's blocks must have the model's {fitted.n_inputs} features, in its order"
            )
        coef = self._coefficients()[own_columns(X.shape[1], comm.node)]
        return comm.node.sum(_product(X, coef)) + self.intercept_

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coef_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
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
        if hasattr(self, "_metadata_request"):
            twin._metadata_request = clone(self._metadata_request, safe=False)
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


def _used(coef: Floats) -> np.ndarray:
    return np.flatnonzero(coef if coef.ndim == 1 else coef.any(axis=1))


def _product(X: Any, coef: Floats) -> Floats:
    used = _used(coef)
    return gpu_product(X, coef, used) if is_on_gpu(X) else X[:, used] @ coef[used]
