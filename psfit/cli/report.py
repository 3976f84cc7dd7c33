"""A fitted model, for programs."""

from typing import Any

import numpy as np

from psfit.estimators.inference import Inference
from psfit.io.model_file import Model, summary
from psfit.io.model_summary import loss_setting


def as_json(model: Model) -> dict[str, Any]:
    """The chosen features, their coefficients in the same order, and the result.

    With more than two classes, each coefficient and the intercept are lists over the classes.
    """
    result = model.result
    output = 0 if len(result.intercept) == 1 else slice(None)
    return {
        "features": [model.encoding.name_of(column) for column in model.chosen],
        "coef": result.coef[model.chosen, output].tolist(),
        "intercept": result.intercept[output].tolist(),
        **model.parameters,
        "k": model.settings["k"],
        "l2": model.settings["l2"],
        "loss": model.loss,
        **loss_setting(model),
        "classes": None if model.classes is None else model.classes.tolist(),
        **summary(result),
        "gap": result.gap,
    }


def choice_as_json(studies: dict[str, Any]) -> dict[str, Any]:
    """The scores by which k was chosen, and each study that was asked for."""
    found: dict[str, Any] = {}
    if validation := studies.get("validation"):
        scores = validation.scores.astype(object)
        scores[np.isnan(validation.scores)] = None
        found["validation"] = {
            "criterion": validation.criterion,
            "scoring": validation.scoring,
            "ks": validation.ks.tolist(),
            "l2s": validation.l2s.tolist(),
            "scores": scores.tolist(),
        }
    if ranking := studies.get("best_subsets"):
        found["best_subsets"] = [as_json(model) for model in ranking.models]
    if stability := studies.get("stability"):
        order = stability.ranked(len(stability.names))
        found["stability"] = {stability.names[j]: stability.frequencies[j] for j in order}
    if report := studies.get("inference"):
        found["inference"] = _inference_as_json(report)
    return found


def _inference_as_json(report: Inference) -> dict[str, Any]:
    """For the features that any split chose, shaped like "coef". What is not finite is null."""
    columns = np.flatnonzero(np.atleast_2d(report.frequencies).any(axis=0))
    found = {"alpha": report.alpha, "n_splits": report.n_splits}
    found |= {"features": report.names[columns].tolist()}
    for name in ("estimates", "lower", "upper", "p_values", "frequencies"):
        table = np.atleast_2d(getattr(report, name)).T[columns]
        table = table[:, 0] if table.shape[1] == 1 else table
        found[name] = np.ma.masked_invalid(table).tolist()
    return found
