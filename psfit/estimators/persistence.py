"""Estimators to and from the command's model files."""

import os

from sklearn.utils.validation import check_is_fitted

from psfit.estimators.base import SparseLinearModel
from psfit.estimators.classifier import SparseClassifier
from psfit.estimators.regressor import SparseRegressor
from psfit.estimators.settings import restored
from psfit.io.model_file import read_model, write_model


def save(model: SparseLinearModel, path: str | os.PathLike[str]) -> None:
    """Write a fitted estimator as versioned JSON, atomically.

    It is not collective. One rank is enough, and several may write the same path safely.
    """
    if not isinstance(model, SparseLinearModel):
        raise TypeError(
            f"save takes a psfit estimator and then a path, not a {type(model).__name__}"
        )
    check_is_fitted(model)
    write_model(model._model, path)


def load(path: str | os.PathLike[str]) -> SparseRegressor | SparseClassifier:
    """Read a model written by `save` or by ``psfit fit --out``. No code in the file is run."""
    model = read_model(path)
    kind = SparseRegressor if model.classes is None else SparseClassifier
    try:
        estimator = kind(**restored(model.settings))
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{os.fspath(path)} is a damaged psfit model: in its settings, {error}"
        ) from error
    estimator._adopt(model)
    return estimator
