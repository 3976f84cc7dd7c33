"""A fitted model, for programs."""

from typing import Any

import numpy as np

from psfit.io.model_file import Model, summary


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
        "classes": None if model.classes is None else model.classes.tolist(),
        **summary(result),
        "gap": result.gap,
    }


def choice_as_json(studies: dict[str, Any]) -> dict[str, Any]:
    """The scores by which k was chosen, the best subsets and the selection frequencies, if any."""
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
    return found
