"""An agent's CVXPY model, compiled once and solved for many proximal steps."""

import contextlib
import threading
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from psfit.kernels.arrays import Floats

# CVXPY keeps global state while it compiles, and agents may be threads.
_CVXPY = threading.RLock()


class InfeasibleError(ValueError):
    """An agent's own constraints cannot be met."""


class _UnboundedError(ValueError):
    pass


class ConvexModel:
    """``argmin f + (rho/2) |shared - centre|^2`` under the agent's constraints.

    `shared` is an affine vector: the decision itself, or the agent's part of a coupling. Entries
    of it can be held at zero. The model may have other variables, and parameters of its own.
    """

    def __init__(
        self,
        objective: Any,
        constraints: Sequence[Any],
        shared: Sequence[Any],
        *,
        sparse: bool,
        reported: Any = None,
    ) -> None:
        import cvxpy as cp

        with _CVXPY:
            if isinstance(objective, cp.Maximize):
                raise ValueError(
                    "objective is minimised: pass the negated expression, not cp.Maximize"
                )
            objective = objective.expr if isinstance(objective, cp.Minimize) else objective
            self._cost = cp.Constant(objective) if isinstance(objective, int | float) else objective
            constraints = (
                [constraints] if isinstance(constraints, cp.Constraint) else list(constraints)
            )
            _require_convex(self._cost, constraints, shared)
            stacked = cp.hstack([cp.vec(part, order="C") for part in shared])
            self.size = stacked.size
            # With a copy of `shared`, no parameter multiplies another, so one compilation serves.
            self._copy = cp.Variable(self.size)
            self._rho, self._linear = cp.Parameter(nonneg=True), cp.Parameter(self.size)
            self._off = cp.Parameter(self.size, value=np.zeros(self.size))
            self._held = cp.multiply(self._off, self._copy) == 0
            self._constraints = [*constraints, self._copy == stacked]
            proximity = self._rho / 2 * cp.sum_squares(self._copy) - self._linear @ self._copy
            self._step = cp.Problem(
                cp.Minimize(self._cost + proximity), self._constraints + [self._held] * sparse
            )
            if self._step.is_mixed_integer():
                raise ValueError(
                    "the problem has integer or boolean variables, so it is not convex"
                )
            self._reach = cp.Parameter(nonneg=True)
            bounded = [*self._constraints, cp.abs(self._copy) <= self._reach]
            self._extreme = cp.Problem(cp.Minimize(self._linear @ self._copy), bounded)
            self._ray = cp.Problem(cp.Minimize(self._linear @ self._copy), self._constraints)
            distance = cp.sum_squares(self._copy - self._linear)
            self._projection = cp.Problem(cp.Minimize(distance), self._constraints)
            self._variables = self._step.variables()
            self._reported = stacked if reported is None else reported
            used = {variable.id for variable in self._variables}
            if (
                not isinstance(self._reported, cp.Expression)
                or not {v.id for v in self._reported.variables()} <= used
            ):
                raise ValueError(
                    f"variable must be a CVXPY variable of the model, not {reported!r:.80}"
                )
        #: The `reported` expression at the last minimiser, flattened.
        self.decision, self._value = np.zeros(0), np.nan

    def hold_at_zero(self, entries: Any) -> None:
        """Hold these entries of `shared` at zero, given as a mask, and free the others."""
        self._off.value = np.asarray(entries, dtype=np.float64)

    def proximal(self, centre: Floats, rho: float) -> Floats:
        """`shared` at the minimiser, which is left in the model's variables."""
        self._rho.value, self._linear.value = rho, rho * centre
        with _CVXPY:  # agents on threads may share a variable, so read it before another solves
            self._solve(self._step)
            self._value = float(np.asarray(self._cost.value).item())
            self.decision = np.array(self._reported.value).ravel()
        return np.array(self._copy.value)

    def value(self) -> float:
        """The objective at the last minimiser."""
        return self._value

    def slopes(self) -> Floats:
        """The rate at which the objective would change with each entry that is held at zero."""
        return -np.asarray(self._held.dual_value) * self._off.value

    def least_along(self, direction: Floats, reach: float) -> float:
        """The least ``direction'shared`` that the constraints allow with ``|shared| <= reach``."""
        self._reach.value = reach
        return self._aside(self._extreme, direction)[0]

    def nearest(self, point: Floats) -> Floats:
        """The nearest `shared` that the constraints allow."""
        return self._aside(self._projection, point)[1]

    def extent(self) -> Floats:
        """Lower and upper bounds, perhaps infinite, that the constraints put on `shared`."""
        box, units = np.empty((2, self.size)), np.eye(self.size)
        for side, sign in enumerate((1.0, -1.0)):
            for entry, unit in enumerate(units):
                try:
                    least = self._aside(self._ray, sign * unit)[0]
                except (_UnboundedError, RuntimeError):
                    least = -np.inf
                box[side, entry] = sign * (0.0 if abs(least) < 1e-9 else least - 1e-7 * abs(least))
        return box

    def _aside(self, problem: Any, linear: Floats) -> tuple[float, Floats]:
        """The value and `shared` of another problem. The variables keep the last minimiser."""
        with _CVXPY:
            kept, self._linear.value = [variable.value for variable in self._variables], linear
            try:
                self._solve(problem)
                return float(problem.value), np.array(self._copy.value)
            finally:
                for variable, value in zip(self._variables, kept, strict=True):
                    variable.save_value(value)

    def _solve(self, problem: Any) -> None:
        import cvxpy as cp

        with _CVXPY, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Solution may be inaccurate")
            # Consensus needs more digits than the solver's default, but cannot always have them.
            for digits in (1e-10, 1e-8, 1e-6):
                with contextlib.suppress(cp.SolverError):
                    problem.solve(
                        solver=cp.CLARABEL,
                        tol_gap_abs=digits / 10,
                        tol_gap_rel=digits / 10,
                        tol_feas=digits,
                    )
                    break
            else:
                raise RuntimeError("CVXPY could not solve the agent's problem; check its scaling")
        if "infeasible" in problem.status:
            raise InfeasibleError("the agent's own constraints cannot be met")
        if "unbounded" in problem.status:
            raise _UnboundedError(
                "the objective is unbounded below in the agent's private variables"
            )
        if self._copy.value is None:
            raise RuntimeError(f"CVXPY could not solve the agent's problem: {problem.status}")


def _require_convex(cost: Any, constraints: Sequence[Any], shared: Sequence[Any]) -> None:
    import cvxpy as cp

    if not isinstance(cost, cp.Expression) or cost.size != 1:
        raise ValueError(f"objective must be a scalar CVXPY expression, not {cost!r:.80}")
    if not cost.is_convex():
        raise ValueError(f"objective is not convex by CVXPY's rules (DCP): {cost!s:.200}")
    for index, constraint in enumerate(constraints):
        if not isinstance(constraint, cp.Constraint):
            raise ValueError(f"constraints[{index}] is not a CVXPY constraint: {constraint!r:.80}")
        if not constraint.is_dcp():
            raise ValueError(
                f"constraints[{index}] is not convex by CVXPY's rules (DCP): {constraint!s:.200}"
            )
    for part in shared:
        if not isinstance(part, cp.Expression) or not part.is_affine():
            raise ValueError(
                f"a shared variable or coupling must be an affine CVXPY expression, "
                f"not {part!s:.200}"
            )
