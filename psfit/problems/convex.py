"""An agent's CVXPY model, compiled once and solved for many proximal steps."""

import threading
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from scipy import sparse

from psfit.comm.base import Communicator
from psfit.kernels.arrays import Floats, Mask
from psfit.problems.cone_program import (
    ConeProgram,
    InfeasibleError,
    Solution,
    SubproblemError,
    UnboundedError,
)
from psfit.problems.cone_scaling import ConeData
from psfit.problems.proximal import curvature_of

# CVXPY keeps global state while it compiles, and agents may be threads.
_CVXPY = threading.RLock()
# A shared entry gets a unit of its own if its scale is this many times off the others'.
_UNLIKE = 10.0
# A measured curvature below this share of the coefficients' own is that of a linear function.
_FLAT = 1e-9
# A consensus this many times beyond the size of the data may have run away.
_FAR = 1e4


class ConvexModel:
    """``argmin f + (rho/2) |x - centre|^2`` under the agent's constraints.

    x is ``shared / unit``, where `shared` is an affine vector: the decision itself, or the agent's
    part of a coupling. Entries of it can be held at zero. The model may have other variables, and
    parameters of its own. Every run of a solver begins with `prepare`.
    """

    def __init__(
        self,
        objective: Any,
        constraints: Sequence[Any],
        shared: Sequence[Any],
        reported: Any = None,
    ) -> None:
        import cvxpy as cp

        with _CVXPY:
            if isinstance(objective, cp.Maximize):
                raise ValueError(
                    "objective is minimised: pass the negated expression, not cp.Maximize"
                )
            objective = objective.expr if isinstance(objective, cp.Minimize) else objective
            cost = cp.Constant(objective) if isinstance(objective, int | float) else objective
            constraints = (
                [constraints] if isinstance(constraints, cp.Constraint) else list(constraints)
            )
            _require_convex(cost, constraints, shared)
            stacked = cp.hstack([cp.vec(part, order="C") for part in shared])
            self.size = stacked.size
            # The copy gives `shared` columns of its own; the spare is left when all are held.
            self._copy, spare = cp.Variable(self.size), cp.Variable()
            self._problem = cp.Problem(
                cp.Minimize(cost), [*constraints, self._copy == stacked, spare == 0]
            )
            if self._problem.is_mixed_integer():
                raise ValueError(
                    "the problem has integer or boolean variables, so it is not convex"
                )
            self._reported = stacked if reported is None else reported
            used = {variable.id for variable in self._problem.variables()}
            if (
                not isinstance(self._reported, cp.Expression)
                or not {v.id for v in self._reported.variables()} <= used
            ):
                raise ValueError(
                    f"variable must be a CVXPY variable of the model, not {reported!r:.80}"
                )
        self.unit, self._held = np.ones(self.size), np.zeros(self.size, bool)
        #: The last minimiser.
        self.solution: Solution

    def prepare(self, comm: Communicator, demand: Any = 0.0) -> None:
        """Read the parameters, and agree on units. `demand` is a size that `shared` must reach.

        Collective.
        """
        with comm.agreed():
            program = self._program = self._compiled()
        self.hold_at_zero(np.zeros(self.size, bool))
        self.unit = _agreed_units(comm.collect(self._own_units()))
        scaling, one = program.scaling, self._length(1.0)
        own = scaling.forced * one, one if scaling.has_size else 0.0, program.barred
        forced, natural, barred = (np.array(part) for part in zip(*comm.collect(own), strict=True))
        #: Whether some agent keeps each entry from being negative, and from being positive.
        self._barred: Mask = np.logical_or.reduce(barred)
        usual = np.exp(np.log(natural[natural > 0]).mean()) if natural.any() else 0.0
        #: How large x is likely to be.
        self.typical = float(max(forced.max(), np.max(demand / self.unit), usual)) or 1.0
        if not scaling.has_size:
            program.expected = program.size = self.typical / one

    def _compiled(self) -> ConeProgram:
        from cvxpy.error import ParameterError

        with _CVXPY:
            if unset := [item.name() for item in self._problem.parameters() if item.value is None]:
                raise ParameterError(f"the parameter {unset[0]} has no value")
            data, self._chain, self._inverse = self._problem.get_problem_data(
                "CLARABEL", solver_opts={}
            )
        starts, n = data["param_prob"].var_id_to_col, len(data["c"])
        P, A = (
            sparse.csr_array(matrix, copy=True) for matrix in (data.get("P", (n, n)), data["A"])
        )
        P.eliminate_zeros()
        A.eliminate_zeros()
        # An infinite bound becomes a row without terms, which always holds.
        rows = np.arange(len(data["b"])) - data["dims"].zero
        void = (data["b"] == np.inf) & (rows >= 0) & (rows < data["dims"].nonneg)
        if void.any():
            A = sparse.csr_array(A * ~void[:, None])
            A.eliminate_zeros()
        q, b = np.array(data["c"], np.float64), np.where(void, 1.0, data["b"])
        if not all(np.isfinite(values).all() for values in (P.data, q, A.data, b)):
            raise ValueError("the model's data contain NaN or infinity")
        self._offset = float(self._inverse[-1]["offset"])
        self._shared = starts[self._copy.id] + np.arange(self.size)
        cones = ConeData(
            (P + P.T) / 2, q, A, b, data["dims"], np.sort([*starts.values()]), self._shared
        )
        solve = self._chain.solver.solve_via_data
        return ConeProgram(cones, lambda program, options: solve(program, False, False, options))

    def _own_units(self) -> Floats:
        """The logarithm of each entry's scale against the median; NaN if the model does not say."""
        program = self._program
        logs, known = np.log(program.scaling.columns[self._shared]), program.involved
        if known.any():
            logs -= np.quantile(logs[known], 0.5, method="lower")
        # If an entry's coefficients disagree, some are just small, and its unit is not the cause.
        doubt = np.maximum(np.log(_UNLIKE), 3 * program.scaling.scatter[program.originals])
        return np.where(known, logs * (np.abs(logs) > doubt), np.nan)

    def _length(self, size: float) -> float:
        """A typical entry of x, in a solution of this size."""
        return size * float(np.median(self._program.scaling.columns[self._shared] / self.unit))

    def hold_at_zero(self, entries: Mask) -> None:
        """Hold these entries at zero, and free the others."""
        self._held = entries

    def proximal(self, centre: Floats, rho: float) -> Floats:
        """x at the minimiser."""
        weights, linear = rho / self.unit**2, rho * centre / self.unit
        self.solution = self._program.minimise(weights, linear, self._held)
        return self._x(self.solution)

    def minimiser(self) -> Floats | None:
        """x at the least of f itself; None if that was not found accurately."""
        try:
            x = self.proximal(np.zeros(self.size), 0.0)
        except SubproblemError:
            return None
        return x if self.solution.accurate else None

    def value(self) -> float:
        """The objective at the last minimiser."""
        return self.solution.value + self._offset

    def slopes(self) -> Floats:
        """A subgradient there, of f with its constraints and with the held entries free."""
        return self.solution.slopes * self.unit

    def descent(self, slopes: Floats) -> Floats:
        """The slopes that an entry at zero could follow downhill, given all agents' signs."""
        return np.where(np.where(slopes > 0, *self._barred), 0.0, slopes)

    def curvature(self, comm: Communicator) -> float:
        """A rough curvature of the sum of the agents' f. Collective."""
        data, program, length = self._program.data, self._program, self.typical
        columns = program.scaling.columns * (length / self._length(1.0)) ** program.scaling.degrees
        terms = np.maximum(data.P.diagonal() * columns**2, np.abs(data.q) * columns)
        height = float(np.median(terms[terms > 0])) if terms.any() else 0.0

        def step(centre: Floats, rho: float) -> Floats:
            # Rounded, so that the noise about a vertex is not taken for a move.
            return (self.proximal(length * centre, rho * height / length**2) / length).round(7)

        def own() -> Floats:
            try:
                if height:
                    measured = curvature_of(step, lambda _: self.solution.value / height, self.size)
                    return height * np.array([measured * (measured > _FLAT), 1.0])
                self.proximal(np.zeros(self.size), 1.0)  # finds out whether it is feasible
            except SubproblemError:
                pass
            return np.array([0.0, height])

        measured, guessed = comm.sum_of(own, 2)
        return float(measured or guessed or 1.0) / length**2

    def require_bounded(self, x: Floats, comm: Communicator) -> None:
        """Refuse a consensus x that has run away, on which relative residuals vanish.

        Collective.
        """
        if comm.broadcast(np.abs(x).max() > _FAR * self.typical):
            self.require_no_ray(x / np.linalg.norm(x), comm)

    def require_no_ray(self, direction: Floats, comm: Communicator) -> None:
        """Raise if the sum of f falls without end as each agent follows its `direction`.

        That is at most 1 long. Collective.
        """

        def own() -> Floats:
            slope = self._program.slope_along(direction, self.unit, self._held)
            return np.array([1.0, 0.0] if slope == np.inf else [0.0, slope])

        blocked, slope = comm.sum_of(own, 2)
        with comm.agreed():
            if not blocked and slope < 0:
                raise UnboundedError("the sum of the objectives appears to be unbounded below")

    def least_along(self, direction: Floats, reach: float) -> float:
        """A lower bound on ``direction'x``, over the feasible x, as held, with ``|x| <= reach``."""
        size = max(self._program.size, 1e-4 * reach / self._length(1.0))
        return self._least(size, direction, self._held, reach * self.unit)

    def extent(self, stop: Callable[[], bool]) -> Floats:
        """Lower and upper bounds, perhaps infinite, that the constraints put on x."""
        size = max(self._program.scaling.forced, self._program.size)
        least = np.where(self._barred, 0.0, -np.inf)
        for side, entry in np.argwhere(~self._barred):
            if stop():
                break
            direction = np.where(np.arange(self.size) == entry, 1.0 - 2 * side, 0.0)
            least[side, entry] = self._least(size, direction, np.zeros(self.size, bool))
        least = np.where(np.abs(least) < 1e-9 * self._length(size), 0, least - 1e-7 * np.abs(least))
        return least * [[1.0], [-1.0]]

    def _least(
        self, size: float, direction: Floats, held: Mask, reach: Floats | None = None
    ) -> float:
        try:
            found = self._program.solve(
                size, np.zeros(self.size), -direction / self.unit, held, cost=False, reach=reach
            )
        except (UnboundedError, SubproblemError):
            return -np.inf
        return float(direction @ self._x(found)) - found.gap if found.accurate else -np.inf

    def nearest(self, point: Floats, weights: Any = 1.0) -> tuple[Floats, float] | None:
        """The feasible x of least ``weights'(x - point)^2`` and its error, if it can be found."""
        program, unit = self._program, self.unit
        size = max(program.scaling.forced, program.size, program.size_of(point * unit))
        free = np.zeros(self.size, bool)
        try:
            found = program.solve(size, weights / unit**2, weights * point / unit, free, cost=False)
        except (InfeasibleError, UnboundedError, SubproblemError):
            return None
        return (self._x(found), 1e-6 * self._length(size)) if found.accurate else None

    def least_outside(self) -> Floats:
        """The feasible x whose held entries are nearest to zero; zero if it cannot be found."""
        # The small weight picks one among the ties.
        found = self.nearest(np.zeros(self.size), self._held + 1e-6)
        return found[0] if found else np.zeros(self.size)

    def publish(self, solution: Solution) -> Floats:
        """Leave a solution in the CVXPY variables, and return the `reported` one, flattened."""
        raw = SimpleNamespace(
            status="Solved",
            x=solution.primal,
            z=solution.dual,
            obj_val=solution.value,
            solve_time=0.0,
            iterations=0,
        )
        with _CVXPY:  # agents on threads may share a variable, so read it before another writes
            self._problem.unpack_results(raw, self._chain, self._inverse)
            return np.array(self._reported.value).ravel()

    def _x(self, solution: Solution) -> Floats:
        return solution.primal[self._shared] / self.unit


def _agreed_units(logs: list[Floats]) -> Floats:
    """The mildest unit that an agent proposes, as a power of two, which divides exactly."""
    proposed = np.array(logs)
    mildest = np.nan_to_num(np.abs(proposed), nan=np.inf).argmin(axis=0)
    chosen = np.nan_to_num(proposed[mildest, np.arange(len(mildest))])
    return 2.0 ** np.round(chosen / np.log(2))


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
