"""A fit's arguments: checked, and put in terms of the design matrix."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from psfit.io.encoding import Encoding
from psfit.io.names import require_columns
from psfit.io.table import level_name
from psfit.kernels.arrays import Floats, Indices
from psfit.problems.checks import (
    group_numbers,
    require_choice,
    require_flag,
    require_integer,
    require_number,
    sides_of,
)
from psfit.problems.constraints import Limits, Linear
from psfit.problems.first_pass import Specification
from psfit.problems.losses import LOSSES, Cox, Loss, Ordinal
from psfit.solvers import BiCADMM, BranchAndBound, DiHOA, DiPOA, FederatedGates, TrackingAL
from psfit.solvers.driver import Solver
from psfit.solvers.search.constants import EFFORTS

SOLVERS: dict[str, Solver] = {
    "auto": BiCADMM(route="auto"),
    "bicadmm": BiCADMM(),
    "tracking": TrackingAL(),
    "gates": FederatedGates(),
    "exact": BranchAndBound(),
    "dipoa": DiPOA(),
    "dihoa": DiHOA(),
}
#: A little ridge by default, so that separable classes have an answer.
CLASSIFIER_L2 = 1e-4
MISSING = "error", "drop", "impute"


def solver_classes() -> dict[str, type]:
    """The classes of the registered solvers, by name."""
    return {type(solver).__name__: type(solver) for solver in SOLVERS.values()}


@dataclass(frozen=True, kw_only=True, eq=False)
class Settings:
    """The arguments that decide a model. `SparseRegressor` documents them."""

    k: int
    loss: Any
    l2: float
    ties: str = "breslow"
    class_weight: Any = None
    fit_intercept: bool = True
    standardize: bool = True
    feature_groups: Any = None
    include: Any = None
    unpenalized: Any = None
    bounds: Any = None
    constraints: Any = None
    group_limits: Any = None
    interactions: bool = False
    shared_support: bool = True
    reference: Any = None
    missing: str = "error"
    solver: Any = "auto"
    effort: str = "normal"
    time_limit: float | None = None
    random_state: Any = 0

    def __post_init__(self) -> None:
        require_integer("k", self.k)
        self.loss_object()
        if self.class_weight is not None and not isinstance(self.class_weight, Mapping):
            require_choice("class_weight", self.class_weight, ["balanced"])
        for weight in self.class_weight.values() if isinstance(self.class_weight, Mapping) else ():
            require_number("each class_weight", weight, positive=True)
        if not isinstance(self.reference, Mapping | None):
            raise ValueError("reference must be a dict from a column's name to one of its levels")
        require_choice("missing", self.missing, MISSING)
        require_number("l2", self.l2)
        require_flag("fit_intercept", self.fit_intercept)
        require_flag("standardize", self.standardize)
        require_flag("shared_support", self.shared_support)
        require_choice("effort", self.effort, EFFORTS)
        if not isinstance(self.solver, tuple(solver_classes().values())):
            require_choice("solver", self.solver, SOLVERS)
        rows = len(self.constraints) if isinstance(self.constraints, list | tuple) else None
        limited = self.group_limits is not None or (self.constraints is not None and rows != 0)
        if limited and not isinstance(self.solver_object(), BiCADMM | BranchAndBound):
            raise ValueError(
                "constraints and group_limits need solver 'auto', 'bicadmm' or 'exact'"
            )
        require_flag("interactions", self.interactions)
        if self.interactions:
            if limited or self.bounds is not None:
                raise ValueError("interactions cannot have bounds, constraints or group_limits")
            solver = self.solver_object()
            if not (
                solver.swaps if isinstance(solver, BiCADMM) else type(solver) is BranchAndBound
            ):
                raise ValueError(
                    "interactions need solver 'auto', 'exact', or 'bicadmm' with swaps"
                )
        if self.time_limit is not None:
            require_number("time_limit", self.time_limit, positive=True)
        if not isinstance(self.random_state, np.random.RandomState | np.random.Generator | None):
            require_integer("random_state", self.random_state)

    def loss_object(self) -> Loss:
        """The loss that `loss` names."""
        if isinstance(self.loss, UnloadedLoss):
            raise ValueError(f"a model file holds no code: set loss to your {self.loss.name} again")
        if isinstance(self.loss, Loss):
            require_choice("a loss's link", self.loss.link, ("identity", "log"))
            return self.loss
        require_choice("loss", self.loss, LOSSES)
        return Cox(self.ties) if self.loss == "cox" else LOSSES[self.loss]

    def spec(self, encoding: Encoding, loss: Loss, n_outputs: int) -> Specification:
        """The arguments in terms of the columns of the design matrix."""
        limits = self._limits(encoding.n_inputs)
        by_label = Limits.of(self.group_limits, encoding.n_inputs)
        unpenalized = self._columns("unpenalized", encoding)
        forced = sorted({*self._columns("include", encoding), *unpenalized})
        n_forced = len(set(encoding.sources[forced]))
        if unpenalized and self.feature_groups is None and n_forced > self.k:
            raise ValueError(
                f"include and unpenalized force {n_forced} features, but k is only {self.k}"
            )
        self._require_parameters_suit(loss, n_outputs)
        return Specification(
            loss=loss,
            fit_intercept=bool(self.fit_intercept),
            standardize=bool(self.standardize),
            groups=self._group_labels(encoding),
            bounds=None if limits is None else limits[:, encoding.sources],
            names=None if encoding.levels else encoding.names,
            forced=forced,
            unpenalized=unpenalized,
            redundant=range(encoding.n_reported, len(encoding.sources)),
            linear=self._linear(encoding, n_outputs),
            limits=by_label and by_label.take(encoding.sources),
            interactions=bool(self.interactions),
        )

    def references(self) -> dict[str, str]:
        """`reference`, with columns and levels spelled as a table has them."""
        return {str(name): level_name(plain(x)) for name, x in (self.reference or {}).items()}

    def with_references(
        self, encoding: Encoding, ordered: Collection[str]
    ) -> tuple[Encoding, list[str]]:
        """The encoding with each text column's reference level settled, and any warnings.

        The columns that are `ordered` have a first level of their own.
        """
        named = self.references()
        if not (self.fit_intercept or self.loss == "cox"):
            if named:
                raise ValueError("without an intercept there is no reference level to name")
            return replace(encoding, all_levels=bool(encoding.levels)), []
        require_columns(named, encoding.inputs, "reference: column")
        levels = dict(encoding.levels)
        for name, level in named.items():
            if (own := levels.get(index := encoding.inputs.index(name))) is None:
                raise ValueError(f"reference: column {name!r} is not text or categorical")
            if level not in own:
                raise ValueError(f"reference: {name!r} has no level {level!r}, only {own!r:.200}")
            levels[index] = [level, *(other for other in own if other != level)]
        limits, symmetric, notes = self._limits(encoding.n_inputs), [], []
        unpenalized = self._inputs("unpenalized", encoding)
        for index, own in levels.items():
            name = encoding.input_name(index)
            low, high = (-np.inf, np.inf) if limits is None else limits[:, index]
            if -low == high == np.inf:
                # Of two levels, or without a ridge, none is special.
                symmetric += [index] * (len(own) > 2 and index not in unpenalized)
            elif len(own) > 1 + (-low == high) and not (name in named or name in ordered):
                notes.append(
                    f"the bounds on {name!r} limit each level's difference from the reference "
                    f"level, {own[0]!r}, which is merely the first in the alphabet. Choose one "
                    "with `reference`"
                )
        return replace(encoding, levels=levels, symmetric=tuple(symmetric)), notes

    def solver_object(self) -> Solver:
        """The solver that `solver` names."""
        return SOLVERS[self.solver] if isinstance(self.solver, str) else self.solver

    def seed(self) -> int:
        """The seed of the search, drawn afresh unless `random_state` is an integer."""
        if isinstance(self.random_state, Integral):
            return int(self.random_state)
        return int.from_bytes((self.random_state or np.random.default_rng()).bytes(8))

    def _require_parameters_suit(self, loss: Loss, n_outputs: int) -> None:
        """What a loss needs in order to estimate parameters of its own."""
        if isinstance(loss, Ordinal) and not self.fit_intercept:
            raise ValueError("the ordinal loss needs fit_intercept: its thresholds are intercepts")
        if not loss.n_parameters:
            return
        solver, what = self.solver_object(), f"to estimate its {loss.parameter_name}"
        remedy = "" if loss.classifies else f"; or give the loss a {loss.parameter_name}"
        if n_outputs > 1:
            raise ValueError(f"{what}, the {loss.name} loss needs a single output{remedy}")
        searches = isinstance(solver, BiCADMM) and solver.route == "auto" and solver.swaps
        if not (searches or (isinstance(solver, BranchAndBound) and loss.convex)):
            able = "'auto' or 'exact'" if loss.convex else "'auto'"
            raise ValueError(f"{what}, the {loss.name} loss needs the solver {able}{remedy}")

    def _limits(self, width: int) -> Floats | None:
        """The bounds of each raw column, shape (2, width); None if there are none."""
        if self.bounds is None:
            return None
        sides = sides_of(self.bounds)
        if any(side.shape not in ((), (width,)) for side in sides):
            raise ValueError(
                f"each side of bounds must be one number, or one for each of the {width} columns"
            )
        limits = np.array([np.broadcast_to(side, width) for side in sides])
        return limits if np.isfinite(limits).any() else None

    def _linear(self, encoding: Encoding, n_outputs: int) -> Linear | None:
        """The constraints on `coef_`, as constraints on the design matrix's coefficients."""
        if (linear := Linear.of(self.constraints, encoding.n_reported)) is None:
            return None
        if n_outputs > 1 and self.shared_support:
            raise ValueError(
                f"constraints need one output or two classes, but coef_ has {n_outputs} rows. "
                "A regressor with shared_support=False constrains each output"
            )
        # A level's reported coefficient is its own less that of the reference.
        of_level = encoding.sources[: encoding.n_reported, None] == np.array(encoding.symmetric)
        return replace(linear, matrix=np.hstack([linear.matrix, -linear.matrix @ of_level]))

    def _group_labels(self, encoding: Encoding) -> Indices | None:
        """An integer for each column of the design matrix; None if each is on its own."""
        if self.feature_groups is None:
            return encoding.sources if encoding.levels else None
        return group_numbers("feature_groups", self.feature_groups, encoding.n_inputs)[
            encoding.sources
        ]

    def _columns(self, argument: str, encoding: Encoding) -> list[int]:
        """The columns of the design matrix that `include` or `unpenalized` names."""
        inputs = self._inputs(argument, encoding)
        return np.flatnonzero(np.isin(encoding.sources, inputs)).tolist() if inputs else []

    def _inputs(self, argument: str, encoding: Encoding) -> list[int]:
        """The raw columns behind `_columns`."""
        inputs, items = [], getattr(self, argument)
        for item in [] if items is None else as_list(items):
            if isinstance(item, str) and (encoding.names is not None or item in encoding.inputs):
                require_columns([item], encoding.inputs, f"{argument}: column")
                item = encoding.inputs.index(item)
            if (
                isinstance(item, bool)
                or not isinstance(item, int)
                or not 0 <= item < encoding.n_inputs
            ):
                raise ValueError(
                    f"{argument} must hold column names of a data frame, or positions from 0 to "
                    f"{encoding.n_inputs - 1}, not {item!r}"
                )
            inputs.append(item)
        return inputs


class UnloadedLoss(Loss):
    """Stands for a user's loss in a loaded model, which can predict but not be fitted again."""

    def __init__(self, name: str) -> None:
        self.name = name


def require_loss(loss: Any, *, classifies: bool) -> None:
    """`loss` suits a classifier, or a regressor."""
    if not isinstance(loss, Loss):
        suited = [name for name, each in LOSSES.items() if each.classifies == classifies]
        require_choice("loss", loss, [name for name in suited if name != "cox"])
    elif loss.classifies != classifies and not isinstance(loss, UnloadedLoss):
        raise ValueError(f"this estimator needs a loss with classifies = {classifies}")


def plain(value: Any) -> Any:
    """A NumPy scalar as Python's own."""
    return value.item() if isinstance(value, np.generic) else value


def as_list(values: Any) -> list[Any]:
    """One value or several, as a list of `plain` ones."""
    values = sorted(values, key=str) if isinstance(values, set | frozenset) else values
    several = np.iterable(values) and not isinstance(values, str)
    return [plain(value) for value in (values if several else [values])]
