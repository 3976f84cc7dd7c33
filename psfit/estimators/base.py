"""What the estimators share: validation, the fit, and the linear predictor."""

import copy
import warnings
from dataclasses import fields
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data

from psfit.comm.base import Communicator
from psfit.comm.grid import GridCommunicator, connect_any
from psfit.estimators.blocks import own_columns
from psfit.estimators.gpu_input import gpu_matrix, gpu_product, on_host
from psfit.estimators.settings import Settings
from psfit.estimators.training import Data, train
from psfit.io.frames import as_pandas, has_text, table_of
from psfit.io.model_file import Model
from psfit.io.progress import log_step
from psfit.kernels.arrays import Floats
from psfit.kernels.device import is_on_gpu
from psfit.problems.checks import require_choice, require_flag

_MATRIX = {
    "accept_sparse": ("csr", "csc"),
    "dtype": (np.float64, np.float32),
    "ensure_min_samples": 0,
}


class SparseLinearModel(BaseEstimator):
    """A linear model with at most k features. `SparseRegressor` documents the arguments."""

    _losses: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        k: int = 10,
        *,
        loss: str = "squared",
        l2: float = 0.0,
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
        self.k = k
        self.loss = loss
        self.l2 = l2
        self.fit_intercept = fit_intercept
        self.standardize = standardize
        self.feature_groups = feature_groups
        self.include = include
        self.solver = solver
        self.effort = effort
        self.device = device
        self.comm = comm
        self.time_limit = time_limit
        self.warm_start = warm_start
        self.n_threads = n_threads
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Choose the features and fit them. With `comm`, every rank calls this on its own rows.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            Never changed. Text and categorical columns of a frame become indicator columns.
            CuPy arrays and sparse matrices, and DLPack arrays on a GPU, are used where they are.
        y : array of shape (n_samples,)
        sample_weight : array of shape (n_samples,), optional
        """
        comm, before = connect_any(self.comm), dict(vars(self))
        try:
            with comm.agreed():
                require_choice("loss", self.loss, self._losses)
                require_flag("warm_start", self.warm_start)
                settings = Settings(
                    **{field.name: getattr(self, field.name) for field in fields(Settings)}
                )
                data = self._training_data(X, on_host(y), on_host(sample_weight), comm)
            warm = self.warm_start and self.__sklearn_is_fitted__()
            model = train(
                data,
                settings,
                comm,
                device=self.device,
                n_threads=self.n_threads,
                start=np.atleast_2d(self.coef_).T if warm else None,
                progress=log_step if self.verbose else None,
            )
        except BaseException:
            self.__dict__ = before  # an earlier fit stays whole
            raise
        self._adopt(model)
        for message in model.result.warnings:
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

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

    def _training_data(self, X: Any, y: Any, sample_weight: Any, comm: Communicator) -> Data:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        X = on_host(X) if self.device == "cpu" else X
        frame, target = as_pandas(X), getattr(y, "name", None)
        least_columns = int(not isinstance(comm, GridCommunicator))
        if is_on_gpu(X):
            X = gpu_matrix(X)[0]
            self.__dict__.pop("feature_names_in_", None)
            if X.shape[1] < least_columns:
                raise ValueError("X has 0 features, but at least 1 is required")
        elif frame is not None and has_text(frame):
            X = table_of(validate_data(self, frame, skip_check_array=True))
        else:
            # NaN and infinity are found in the first pass, which has to read X anyway.
            X = validate_data(
                self,
                X if frame is None else frame,
                ensure_all_finite=False,
                ensure_min_features=least_columns,
                **_MATRIX,
            )
        names = self.feature_names_in_.tolist() if hasattr(self, "feature_names_in_") else None
        y = self._checked_target(column_or_1d(np.asarray(y), warn=True))
        return Data(X, y, sample_weight, names, target if isinstance(target, str) else None)

    def _checked_target(self, y: np.ndarray) -> np.ndarray:
        return y

    def _adopt(self, model: Model) -> None:
        """Set the fitted attributes."""
        encoding, result = model.encoding, model.result
        self._model, self.result_ = model, result
        self.n_features_in_ = encoding.n_inputs
        if encoding.names is not None:
            self.feature_names_in_ = np.array(encoding.names, dtype=object)
        self.support_ = np.zeros(encoding.n_inputs, dtype=bool)
        self.support_[encoding.sources[model.chosen]] = True
        if model.classes is None:
            self.coef_, self.intercept_ = result.coef[:, 0].copy(), result.intercept[0]
        else:
            self.coef_, self.intercept_ = result.coef.T.copy(), result.intercept.copy()
            self.classes_ = model.classes

    def _linear_predictor(self, X: Any) -> Floats:
        check_is_fitted(self)
        encoding, frame, coef = self._model.encoding, as_pandas(X), np.ravel(self.coef_)
        used = np.flatnonzero(coef)
        if frame is not None and encoding.levels:
            table = table_of(frame)
            chosen = encoding.encode(table, used)
            for message in encoding.unseen(table, used):
                warnings.warn(message, UserWarning, stacklevel=3)
        elif encoding.levels:
            raise ValueError("X must be a data frame, since the model was fitted on text columns")
        elif is_on_gpu(X):
            return gpu_product(X, coef, used) + self.intercept_
        else:
            chosen = validate_data(self, X if frame is None else frame, reset=False, **_MATRIX)[
                :, used
            ]
        return chosen @ coef[used] + self.intercept_

    def _predictor_on_ranks(self, X: Any, comm: Communicator) -> Floats:
        """`_linear_predictor` of this rank's rows, of which on a grid X is only a block."""
        if not isinstance(comm, GridCommunicator):
            return self._linear_predictor(X)
        check_is_fitted(self)
        X = gpu_matrix(X)[0] if is_on_gpu(X) else check_array(X, ensure_min_features=0, **_MATRIX)
        coef = np.ravel(self.coef_)
        coef = coef[own_columns(X.shape[1], len(coef), comm.node)]
        used = np.flatnonzero(coef)
        part = gpu_product(X, coef, used) if is_on_gpu(X) else X[:, used] @ coef[used]
        return comm.node.sum(part) + self.intercept_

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
