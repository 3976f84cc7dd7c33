"""A fit's arguments: checked, compared across ranks and stored in one place."""

from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any

import numpy as np

from psfit.io.encoding import Encoding
from psfit.io.table import require_columns
from psfit.kernels.arrays import Indices
from psfit.problems.checks import require_choice, require_flag, require_integer, require_number
from psfit.problems.losses import LOSSES
from psfit.problems.sparsity import group_numbers
from psfit.solvers import BiCADMM, TrackingAL
from psfit.solvers.driver import Solver
from psfit.solvers.search.perturbation import EFFORTS

SOLVERS: dict[str, Solver] = {
    "auto": BiCADMM(route="auto"),
    "bicadmm": BiCADMM(),
    "tracking": TrackingAL(),
}
#: A little ridge by default, so that separable classes have an answer.
CLASSIFIER_L2 = 1e-4
_SOLVER_CLASSES = {"BiCADMM": BiCADMM, "TrackingAL": TrackingAL}


@dataclass(frozen=True, kw_only=True, eq=False)
class Settings:
    """The arguments that decide a model. `SparseRegressor` documents them."""

    k: int
    loss: str
    l2: float
    fit_intercept: bool = True
    standardize: bool = True
    feature_groups: Any = None
    include: Any = None
    solver: Any = "auto"
    effort: str = "normal"
    time_limit: float | None = None
    random_state: Any = 0

    def __post_init__(self) -> None:
        require_integer("k", self.k)
        require_choice("loss", self.loss, LOSSES)
        require_number("l2", self.l2)
        require_flag("fit_intercept", self.fit_intercept)
        require_flag("standardize", self.standardize)
        require_choice("effort", self.effort, EFFORTS)
        if type(self.solver) not in _SOLVER_CLASSES.values():
            require_choice("solver", self.solver, SOLVERS)
        if self.time_limit is not None:
            require_number("time_limit", self.time_limit, positive=True)
        if not isinstance(self.random_state, np.random.RandomState | np.random.Generator | None):
            require_integer("random_state", self.random_state)

    def solver_object(self) -> Solver:
        """The solver that `solver` names."""
        return SOLVERS[self.solver] if isinstance(self.solver, str) else self.solver

    def seed(self) -> int:
        """The seed of the search, drawn afresh unless `random_state` is an integer."""
        if isinstance(self.random_state, Integral):
            return int(self.random_state)
        return int.from_bytes((self.random_state or np.random.default_rng()).bytes(8))

    def group_labels(self, encoding: Encoding) -> Indices | None:
        """An integer for each column of the design matrix; None if each is on its own."""
        if self.feature_groups is None:
            return encoding.sources if encoding.levels else None
        return group_numbers("feature_groups", self.feature_groups, encoding.n_inputs)[
            encoding.sources
        ]

    def forced_columns(self, encoding: Encoding) -> list[int]:
        """The columns of the design matrix that `include` names."""
        inputs = []
        for item in [] if self.include is None else _as_list(self.include):
            if isinstance(item, str) and encoding.names is not None:
                require_columns([item], encoding.names, "include: column")
                item = encoding.names.index(item)
            if (
                isinstance(item, bool)
                or not isinstance(item, int)
                or not 0 <= item < encoding.n_inputs
            ):
                raise ValueError(
                    f"include must hold column names of a data frame, or positions from 0 to "
                    f"{encoding.n_inputs - 1}, not {item!r}"
                )
            inputs.append(item)
        return np.flatnonzero(np.isin(encoding.sources, inputs)).tolist() if inputs else []

    def stored(self) -> dict[str, Any]:
        """The arguments as JSON values, which `restored` turns back."""
        values = {field.name: _plain(getattr(self, field.name)) for field in fields(self)}
        for name in ("feature_groups", "include"):
            values[name] = None if values[name] is None else _as_list(values[name])
        if not isinstance(self.random_state, Integral):
            values["random_state"] = None
        if not isinstance(self.solver, str):
            kept = (field.name for field in fields(self.solver) if field.compare)
            values["solver"] = {"name": type(self.solver).__name__}
            values["solver"] |= {name: _plain(getattr(self.solver, name)) for name in kept}
        return values


def restored(stored: dict[str, Any]) -> dict[str, Any]:
    """An estimator's arguments, from `Settings.stored`."""
    values = dict(stored)
    if isinstance(values["solver"], dict):
        solver = dict(values["solver"])
        values["solver"] = _SOLVER_CLASSES[solver.pop("name")](**solver)
    if values["feature_groups"] is not None:  # JSON has turned any tuple into a list
        values["feature_groups"] = [
            tuple(x) if isinstance(x, list) else x for x in values["feature_groups"]
        ]
    return values


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _as_list(values: Any) -> list[Any]:
    values = sorted(values, key=str) if isinstance(values, set | frozenset) else values
    several = np.iterable(values) and not isinstance(values, str)
    return [_plain(value) for value in (values if several else [values])]
