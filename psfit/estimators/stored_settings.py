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
    solver_classes,
)
from psfit.io.model_file import LATER_SETTINGS
from psfit.kernels.arrays import Floats
from psfit.problems.checks import sides_of
from psfit.problems.constraints import Limits, Linear
from psfit.problems.losses import ADJUSTABLE, Loss


def stored(settings: Settings) -> dict[str, Any]:
    """The arguments as JSON values, which `restored` turns back."""
    values = {field.name: plain(getattr(settings, field.name)) for field in fields(settings)}
    for name in ("feature_groups", "include", "unpenalized"):
        values[name] = None if values[name] is None else as_list(values[name])
    values["reference"] = settings.references() or None
    if settings.bounds is not None:
        values["bounds"] = list(map(_without_infinity, sides_of(settings.bounds)))
    values["constraints"] = _stored_constraints(settings.constraints)
    values["group_limits"] = _stored_limits(settings.group_limits)
    if isinstance(settings.class_weight, Mapping):  # JSON has no keys that are numbers
        pairs = ([plain(label), float(weight)] for label, weight in settings.class_weight.items())
        values["class_weight"] = sorted(pairs, key=repr)
    if type(loss := settings.loss) in ADJUSTABLE.values():
        values["loss"] = {"name": loss.name, loss.setting: getattr(loss, loss.setting)}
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
    unused = [name for name, default in LATER_SETTINGS.items() if values[name] == default]
    return {name: value for name, value in values.items() if name not in unused}


def restored(saved: dict[str, Any]) -> dict[str, Any]:
    """An estimator's arguments, from `stored`."""
    values = dict(saved)
    if unknown := values.keys() - {field.name for field in fields(Settings)}:
        raise ValueError(f"{unknown.pop()!r} is unknown")
    if isinstance(loss := values["loss"], dict):
        kind = ADJUSTABLE.get(loss["name"])
        values["loss"] = kind(loss[kind.setting]) if kind else UnloadedLoss(loss["class"])
    if isinstance(values.get("class_weight"), list):
        values["class_weight"] = dict(values["class_weight"])
    if values.get("bounds") is not None:
        values["bounds"] = tuple(values["bounds"])
    if isinstance(values["solver"], dict):
        solver = dict(values["solver"])
        values["solver"] = solver_classes()[solver.pop("name")](**solver)
    if values["feature_groups"] is not None:
        values["feature_groups"] = list(map(_label, values["feature_groups"]))
    if constraints := values.get("constraints"):
        values["constraints"] = [_constraint(**constraints)]
    if limits := values.get("group_limits"):
        labels, most = limits
        most = {_label(label): own for label, own in most} if isinstance(most, list) else most
        values["group_limits"] = list(map(_label, labels)), most
    return values


def _without_infinity(values: Floats) -> Any:
    """JSON has none."""
    return np.where(np.isinf(values), np.array(None), values).tolist()


def _label(value: Any) -> Any:
    """JSON has turned any tuple into a list."""
    return tuple(value) if isinstance(value, list) else value


def _stored_constraints(constraints: Any) -> dict[str, Any] | None:
    """All their rows as one constraint."""
    listed = constraints if isinstance(constraints, list | tuple) else [constraints]
    shape = np.shape(getattr(next(iter(listed), None), "A", 0))
    if len({np.shape(each.A)[1:] for each in listed if hasattr(each, "A")}) > 1:
        raise ValueError("every constraint needs one column for each coefficient, but they differ")
    if (linear := Linear.of(constraints, shape[-1] if shape else 0)) is None:
        return None
    lower, upper = map(_without_infinity, (linear.lower, linear.upper))
    return {"A": linear.matrix.tolist(), "lb": lower, "ub": upper}


def _constraint(A: Any, lb: list[Any], ub: list[Any]) -> Any:
    from scipy.optimize import LinearConstraint

    lower, upper = (
        [-np.inf if x is None else x for x in lb],
        [np.inf if x is None else x for x in ub],
    )
    return LinearConstraint(np.array(A, np.float64), lower, upper)


def _stored_limits(group_limits: Any) -> list[Any] | None:
    if group_limits is None:
        return None
    is_pair = isinstance(group_limits, list | tuple) and len(group_limits) == 2
    labels = as_list(group_limits[0]) if is_pair else []
    Limits.of(group_limits, len(labels))  # for its checks
    if not isinstance(most := group_limits[1], Mapping):
        return [labels, int(most)]
    return [labels, sorted(([plain(label), int(own)] for label, own in most.items()), key=repr)]
