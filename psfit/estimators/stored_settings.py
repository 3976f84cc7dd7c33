"""A fit's arguments as JSON values, which model files hold and ranks compare."""

from collections.abc import Mapping
from dataclasses import fields
from numbers import Integral
from typing import Any

import numpy as np

from psfit.estimators.settings import (
    Settings,
    UnloadedLoss,
    as_list,
    plain,
    sides_of,
    solver_classes,
)
from psfit.problems.losses import Huber, Loss


def stored(settings: Settings) -> dict[str, Any]:
    """The arguments as JSON values, which `restored` turns back."""
    values = {field.name: plain(getattr(settings, field.name)) for field in fields(settings)}
    for name in ("feature_groups", "include"):
        values[name] = None if values[name] is None else as_list(values[name])
    values["reference"] = settings.references() or None
    if settings.bounds is not None:  # JSON has no infinity
        values["bounds"] = [
            np.where(np.isinf(s), np.array(None), s).tolist() for s in sides_of(settings.bounds)
        ]
    if isinstance(settings.class_weight, Mapping):  # nor keys that are numbers
        pairs = ([plain(label), float(weight)] for label, weight in settings.class_weight.items())
        values["class_weight"] = sorted(pairs, key=repr)
    if type(settings.loss) is Huber:
        values["loss"] = {"name": "huber", "delta": settings.loss.delta}
    elif isinstance(settings.loss, Loss):
        values["loss"] = {"name": "custom", "class": type(settings.loss).__name__}
    if not isinstance(settings.random_state, Integral):
        values["random_state"] = None
    if not isinstance(settings.solver, str):
        # A model file holds no code, so a subclass is stored as the solver that it extends.
        kind = next(
            base for base in type(settings.solver).__mro__ if base in solver_classes().values()
        )
        kept = (field.name for field in fields(kind) if field.compare)
        values["solver"] = {"name": kind.__name__}
        values["solver"] |= {name: plain(getattr(settings.solver, name)) for name in kept}
    return values


def restored(saved: dict[str, Any]) -> dict[str, Any]:
    """An estimator's arguments, from `stored`."""
    values = dict(saved)
    if unknown := values.keys() - {field.name for field in fields(Settings)}:
        raise ValueError(f"{unknown.pop()!r} is unknown")
    if isinstance(loss := values["loss"], dict):
        values["loss"] = Huber(loss["delta"]) if "delta" in loss else UnloadedLoss(loss["class"])
    if isinstance(values.get("class_weight"), list):
        values["class_weight"] = dict(values["class_weight"])
    if values.get("bounds") is not None:
        values["bounds"] = tuple(values["bounds"])
    if isinstance(values["solver"], dict):
        solver = dict(values["solver"])
        values["solver"] = solver_classes()[solver.pop("name")](**solver)
    if values["feature_groups"] is not None:  # JSON has turned any tuple into a list
        values["feature_groups"] = [
            tuple(x) if isinstance(x, list) else x for x in values["feature_groups"]
        ]
    return values
