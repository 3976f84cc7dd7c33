"""A cone program, scaled and solved by Clarabel, with some shared entries held at zero."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from psfit.kernels.arrays import Floats, Indices, Mask
from psfit.problems.cone_scaling import ConeData, Scaling

# Clarabel's tolerances are absolute below 1, and it takes a very large objective for an unbounded
# one. So the objective's coefficients are typically this large, and at most that.
_TYPICAL, _LARGEST = 1e2, 1e5
# A solution that is this many times larger or smaller than expected is found again at its size.
_SURPRISE = 30.0
# The relative residual up to which a point counts as feasible.
_FEASIBLE = 1e-7
# Shared entries that are all below this share of the size are zero.
_NOISE = 1e-9
#: A direction of length 1 counts as a ray of a set if it is this near to one.
RAY = 1e-5


class InfeasibleError(ValueError):
    """An agent's own constraints cannot be met."""


class UnboundedError(ValueError):
    """An agent's objective has no lower bound."""


class SubproblemError(RuntimeError):
    """Clarabel gave up."""


@dataclass(frozen=True, eq=False)
class Solution:
    """In the program's own units."""

    primal: Floats
    dual: Floats
    #: ``v'Pv/2 + q'v``, its duality gap, and the size of its typical term.
    value: float
    gap: float
    magnitude: float
    #: A subgradient of the least value, as a function of the shared entries.
    slopes: Floats
    accurate: bool


@dataclass(frozen=True, eq=False)
class _Scaled:
    """The constraints on the columns that are not held, and the way back."""

    kept: Indices
    columns: Floats
    to_dual: Any
    P: Any
    constraints: dict[str, Any]


class ConeProgram:
    """`run` is Clarabel, given CVXPY's dictionary of data and the options."""

    def __init__(self, data: ConeData, run: Callable[[dict[str, Any], dict[str, Any]], Any]):
        self.data, self._run, self.scaling = data, run, Scaling(data)
        #: The size that a solution is expected to have, and that of the last one.
        self.expected = self.size = self.scaling.forced or 1.0
        self._cache: dict[tuple[float, bytes, bytes], _Scaled] = {}
        self._find_originals()
        self._sized = (data.P.diagonal() != 0) | (data.q != 0)
        self._sized[data.shared] = True
        self._sized &= np.abs(self.scaling.degrees - 1) < 0.5

    def _find_originals(self) -> None:
        """The column, if any, that a shared entry is a multiple of, and the signs it may have."""
        data, A = self.data, self.data.A
        counts, shared = np.diff(A.indptr), data.shared
        ties = sparse.csc_array(A[:, shared])
        first, own = A.indptr[ties.indices], ties.data
        other = first + (A.indices[first] == shared)
        tied = (counts[ties.indices] == 2) & (data.b[ties.indices] == 0)
        other = np.where(tied, other, first)
        tied &= np.bincount(A.indices[other], tied, A.shape[1])[A.indices[other]] == 1
        self.originals = np.where(tied, A.indices[other], shared)
        self._ratios = np.where(tied, -own / A.data[other], 0.0)

        rows = data.dims.zero + np.arange(data.dims.nonneg)
        signs = A.indptr[rows[(counts[rows] == 1) & (data.b[rows] == 0)]]
        barred = np.zeros((2, A.shape[1]), bool)
        barred[(A.data[signs] > 0).astype(np.intp), A.indices[signs]] = True
        barred = barred[:, self.originals]
        #: Whether a bound of zero keeps each entry from being negative, and from being positive.
        self.barred: Mask = np.where(self._ratios < 0, barred[::-1], barred)
        #: Whether the program says anything about each entry's scale.
        uses = np.bincount(np.delete(A.indices, signs), minlength=A.shape[1])
        in_objective = (data.P.diagonal() != 0) | (data.q != 0)
        self.involved: Mask = np.where(
            tied, (uses + in_objective)[self.originals] > 1, counts[ties.indices] > 1
        )

    def size_of(self, shared: Floats) -> float:
        """The size of a solution that has these shared entries."""
        return float(np.abs(shared / self.scaling.columns[self.data.shared]).max())

    def minimise(self, weights: Floats, linear: Floats, held: Mask) -> Solution:
        """With ``weights'x^2 / 2 - linear'x`` added, for the shared entries x.

        The solution's size is not known beforehand, so a wrong guess costs another solve.
        """
        scaling, found = self.scaling, None
        pull = self.size_of(linear / np.where(weights > 0, weights, np.inf))
        pull = pull and max(pull, _NOISE**2 * self.expected)
        # Below every size that the data suggest, a solution is zero and the rest is noise.
        floor = scaling.forced or min(scaling.tightest, pull or np.inf, 1.0)
        if pull and not scaling.has_size:
            floor = pull
        size = self.size if self.size * _SURPRISE > floor else floor
        guesses = [floor, max(pull, floor), max(1.0, floor)]
        for attempts_left in reversed(range(4)):
            guesses = [guess for guess in guesses if not _is_near(guess, size)]
            try:
                found, self.size = self.solve(size, weights, linear, held), size
            except (InfeasibleError, UnboundedError, SubproblemError):
                if found:
                    break
                if not (guesses and attempts_left):
                    raise
                size = guesses[0]
                continue
            actual = np.abs(found.primal / scaling.columns)[self._sized].max(initial=floor)
            if _is_near(actual, size):
                break
            size = float(actual)
        assert found
        return found

    def solve(
        self,
        size: float,
        weights: Floats,
        linear: Floats,
        held: Mask,
        *,
        cost: bool = True,
        reach: Floats | None = None,
    ) -> Solution:
        """At this size; perhaps without the program's own `cost`, or with ``|x| <= reach``."""
        data, scaled = self.data, self._scaled(size, held, reach)
        kept, columns = scaled.kept, scaled.columns
        diagonal, q = np.zeros(len(data.q)), data.q * cost
        diagonal[data.shared] = weights
        q[data.shared] -= linear
        P = sparse.diags_array(diagonal[kept] * columns**2, format="csc")
        P, q = P + scaled.P if cost else P, q[kept] * columns
        unit = _unit_of(P.diagonal(), q)
        found = self._clarabel({"P": P / unit, "c": q / unit, **scaled.constraints})

        primal, dual = np.zeros(len(data.q)), unit * (scaled.to_dual @ np.array(found.z))
        primal[kept] = columns * np.array(found.x)
        if self.size_of(primal[data.shared]) < _NOISE * size:
            primal[data.shared] = 0.0  # no relative test of convergence could pass on noise
        curving = data.P @ primal
        slopes = linear - weights * primal[data.shared]
        if held.any():
            reduced = curving + data.q + data.A.T @ dual
            slopes[held] = (reduced[data.shared] + self._ratios * reduced[self.originals])[held]
        return Solution(
            primal,
            dual,
            float(primal @ (curving / 2 + data.q)),
            unit * abs(found.obj_val - found.obj_val_dual),
            unit * _TYPICAL,
            slopes,
            _residual(found) <= _FEASIBLE,
        )

    def slope_along(self, direction: Floats, unit: Floats, held: Mask) -> float:
        """The objective's slope far out along a direction of the shared entries, erring upwards.

        The direction is in this `unit`, and at most 1 long. The slope is infinite unless a ray
        within `RAY` of it stays feasible and meets no curvature, so no bound is too far to count.
        """
        scaled, shared = self._scaled(self.size, held, None), self.data.shared[~held]
        places, dims = np.searchsorted(scaled.kept, shared), copy.copy(scaled.constraints["dims"])
        sizes = scaled.columns[places] / unit[~held]
        length = float(np.median(sizes))
        x = sparse.eye_array(len(scaled.kept), format="csr")[places] * (sizes[:, None] / length)
        diagonal = scaled.P.diagonal()
        flat = sparse.csr_array(scaled.P)[diagonal > 0] / diagonal[diagonal > 0, None]
        A, first = sparse.csr_array(scaled.constraints["A"]), dims.zero
        A = sparse.vstack([flat, A[:first], x, -x, A[first:]], "csc")
        dims.zero, dims.nonneg = dims.zero + flat.shape[0], dims.nonneg + 2 * len(shared)
        near, b = dims.zero + np.arange(2 * len(shared)), np.zeros(A.shape[0])
        b[near] = np.r_[direction[~held], -direction[~held]] + RAY
        q = self.data.q[scaled.kept] * scaled.columns
        height = float(np.abs(q).max()) or 1.0
        try:
            found = self._clarabel({"c": q / height, "A": A, "b": b, "dims": dims})
        except (InfeasibleError, UnboundedError, SubproblemError):
            return np.inf
        # The multipliers say how much of the slope is owed to the leeway.
        doubt = RAY * (10 * np.array(found.z)[near].sum() + 0.1 * q.any())
        return (found.obj_val + doubt) * height / length if _residual(found) < _FEASIBLE else np.inf

    def _clarabel(self, program: dict[str, Any]) -> Any:
        # Consensus needs more digits than the solver's default, but cannot always have them.
        rough = []
        for digits in (1e-10, 1e-8, 1e-7, 1e-6):
            options = {"tol_gap_abs": digits / 10, "tol_gap_rel": digits / 10, "tol_feas": digits}
            found = self._run(program, options)
            status = str(found.status).removeprefix("Almost")
            if status == "Solved":
                if _residual(found) <= _FEASIBLE:
                    return found
                rough.append(found)  # straining for digits can undo those that it had
            elif rough:
                break
            if status == "PrimalInfeasible":
                raise InfeasibleError("the agent's own constraints cannot be met")
            if status == "DualInfeasible":
                raise UnboundedError("the agent's objective is unbounded below")
        if rough:
            return min(rough, key=_residual)
        raise SubproblemError(
            f"Clarabel could not solve the agent's problem ({status}); check its scaling"
        )

    def _scaled(self, size: float, held: Mask, reach: Floats | None) -> _Scaled:
        key = size, held.tobytes(), b"" if reach is None else reach.tobytes()
        if key not in self._cache:
            if len(self._cache) > 3:
                self._cache.clear()
            self._cache[key] = self._reduced(size, held, reach)
        return self._cache[key]

    def _reduced(self, size: float, held: Mask, reach: Floats | None) -> _Scaled:
        """Rows that the held entries leave empty go too: their multipliers would be arbitrary."""
        data, dims = self.data, copy.copy(self.data.dims)
        columns, transform, A, b = self.scaling.at(size)
        kept = np.delete(np.arange(len(columns)), np.r_[data.shared[held], self.originals[held]])
        rows, n_linear = np.arange(len(b)), dims.zero + dims.nonneg
        empty = (np.diff(A[:, kept].indptr) == 0) & (rows < n_linear)
        if (np.where(rows < dims.zero, np.abs(b), -b)[empty] > 1e-12).any():
            raise InfeasibleError("the agent's own constraints cannot be met")
        if reach is not None:
            within = sparse.eye_array(len(columns), format="csr")[data.shared] * (
                columns[data.shared, None] / reach[:, None]
            )
            A, b = sparse.vstack([A, within, -within], "csr"), np.r_[b, np.ones(2 * len(reach))]
            transform = sparse.vstack([transform, sparse.csr_array((2 * len(reach), len(rows)))])
        linear, others = np.flatnonzero(~empty[:n_linear]), rows[n_linear:]
        order = np.r_[linear, np.arange(len(rows), len(b)), others]
        dims.zero = int((linear < dims.zero).sum())
        dims.nonneg = len(order) - len(others) - dims.zero
        columns = columns[kept]
        return _Scaled(
            kept,
            columns,
            sparse.csr_array(transform)[order].T,
            sparse.csc_array(data.P[kept][:, kept] * columns * columns[:, None]),
            {"A": sparse.csc_array(A[order][:, kept]), "b": b[order], "dims": dims},
        )


def _unit_of(diagonal: Floats, q: Floats) -> float:
    """What to divide an objective by."""
    terms = np.maximum(np.abs(diagonal), np.abs(q))
    if not terms.any():
        return 1.0
    return float(max(np.median(terms[terms > 0]) / _TYPICAL, terms.max() / _LARGEST))


def _residual(found: Any) -> float:
    return float(max(found.r_prim, found.r_dual))


def _is_near(one: float, other: float) -> bool:
    return 1 / _SURPRISE < one / other < _SURPRISE
