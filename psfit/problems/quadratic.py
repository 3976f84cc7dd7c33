"""A convex quadratic with at most k nonzero entries, under linear constraints."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
from scipy.linalg import eigh, eigvalsh, lapack

from psfit.comm.base import Communicator
from psfit.kernels.arrays import Floats, Indices
from psfit.problems.checks import sides_of
from psfit.problems.constraints import Limits, Linear
from psfit.problems.digest import digest
from psfit.problems.factor import LARGEST_FACTOR
from psfit.problems.matrices import real_numbers, require_aligned
from psfit.problems.problem import ProblemSummary
from psfit.problems.sparsity import Sparsity, checked_sparsity

# On a unit diagonal: the asymmetry, and the negative eigenvalue, that count as rounding.
_ASYMMETRY, _NEGATIVE = 1e-6, 1e-9
# The negative eigenvalue that single precision explains, for each square root of the rows.
_SINGLE = 1e-6
# An eigenvalue below this is zero.
_FLAT = 1e-12


@dataclass(frozen=True, eq=False, kw_only=True)
class ScaledQuadratic(ProblemSummary):
    """A `QuadraticProblem` in ``x / factor``, which gives its matrix a diagonal of at most 1."""

    factor: Floats
    #: The bounds on x itself, shape (2, n).
    user_bounds: Floats
    singular: bool

    def in_user_units(self, columns: Indices, theta: Floats) -> tuple[Floats, Floats]:
        if self.singular and self._has_ray(columns):
            raise ValueError(
                "the problem is unbounded: c'x falls without end in a direction in which Q is "
                "flat. Add bounds, or a ridge to Q's diagonal"
            )
        x = np.zeros(len(self.factor))
        x[columns] = theta * self.factor[columns]
        return np.clip(x, *self.user_bounds)[:, None], np.zeros(1)

    def internal(self, coef: Floats) -> Floats:
        return super().internal(coef / self.factor[:, None])

    def _has_ray(self, columns: Indices) -> bool:
        """Whether c'x falls along a ray on these columns that neither Q nor a constraint stops."""
        from scipy.optimize import Bounds, LinearConstraint, milp

        assert self.gram is not None
        assert self.sparsity.linear
        columns = columns[np.isinf(self.user_bounds[:, columns]).any(axis=0)]
        if not (c := self.null_gradient[columns]).any():
            return False
        values, vectors = eigh(self.gram[np.ix_(columns, columns)])
        flat = vectors[:, values <= _FLAT]
        if not flat.size:
            return False
        linear = self.sparsity.linear.take(np.argsort(self.sparsity.columns)[columns])
        sides = np.hstack([self.user_bounds[:, columns], [linear.lower, linear.upper]])
        cone = LinearConstraint(
            np.vstack([flat, linear.matrix @ flat]), *np.where(np.isinf(sides), sides, 0.0)
        )
        found = milp(c @ flat / np.abs(c).max(), constraints=cone, bounds=Bounds(-1, 1))
        return bool(found.success and found.fun < -1e-6)


@dataclass(frozen=True, eq=False)
class QuadraticProblem:
    """Minimise ``x'Qx / 2 + c'x`` over the x with at most k nonzero entries.

    Under a communicator, Q and c are summed over the ranks, and all else must be the same on each.

    Parameters
    ----------
    Q : array or sparse matrix of shape (n, n)
        Symmetric and positive semidefinite, with n up to 4,096.
    c : array of shape (n,), optional
    k : int or None
        The most nonzero entries, or groups; None for no limit.
    bounds : (lower, upper), optional
        Each is a number, one for each entry, or None. They must admit 0.
    constraints : list of scipy.optimize.LinearConstraint, optional
    groups : array of shape (n,), optional
        A label for each entry. Entries with one label enter together, and k counts groups.
    include : list of int, optional
        Entries that are always chosen. They count towards k.
    min_size : float or array of shape (n,), optional
        The least absolute value of an entry that is chosen. It does not go with `groups`.
    group_limits : (labels, most), optional
        A label for each entry, and the most that are chosen with one label: an integer, or a dict.

    Examples
    --------
    >>> from scipy.optimize import LinearConstraint
    >>> from psfit import solve
    >>> budget = LinearConstraint(np.ones(3), 1, 1)
    >>> problem = QuadraticProblem(np.diag([1, 9, 3]), k=2, bounds=(0, 1), constraints=[budget])
    >>> solve(problem).x.round(2).tolist()
    [0.75, 0.0, 0.25]
    """

    Q: Any
    c: Any = None
    _: KW_ONLY
    k: int | None
    bounds: Any = None
    constraints: Any = ()
    groups: Any = None
    include: Sequence[int] | None = None
    min_size: Any = None
    group_limits: Any = None

    def scaled(self, comm: Communicator) -> ScaledQuadratic:
        """Check the problem, and sum it over the ranks. Collective."""
        with comm.agreed():
            Q, c = self._terms()
            n = len(c)
            sparsity = checked_sparsity(
                self.k, n, self.groups, () if self.include is None else self.include
            )
            box, min_size = self._box(sparsity)
            linear = Linear.of(self.constraints, n) or Linear.empty(n)
            limits = Limits.of(self.group_limits, n)
        comm.require_same(
            {
                "the size of Q": n,
                "k": sparsity.k,
                "groups and include": digest(sparsity),
                "bounds and min_size": digest([box, min_size]),
                "constraints": digest(linear),
                "group_limits": digest(limits),
            }
        )
        Q, c = comm.sum(Q), comm.sum(c)
        gram, factor, singular = comm.from_rank_0(lambda: _standardised(Q, linear))
        if np.isfinite(box).any():
            sparsity = sparsity.within((box / factor)[:, sparsity.columns])
        if min_size.any():
            sparsity = replace(sparsity, min_size=(min_size / factor)[sparsity.columns])
        # Only the active-set method copes with a flat direction along which c still falls.
        plain = sparsity.box is None and not (len(linear.matrix) or min_size.any() or singular)
        with comm.agreed():
            sparsity = sparsity.subject_to(None if plain else linear.rescaled(factor), limits)
        return ScaledQuadratic(
            singular=singular,
            resolution=_resolution(sparsity, c * factor),
            sparsity=sparsity,
            gram=gram,
            factor=factor,
            user_bounds=box,
            ridge=np.zeros(n),
            quadratic=True,
            least_objective=-np.inf if c.any() else 0.0,
            null_theta=np.zeros(0),
            null_objective=0.0,
            null_gradient=c * factor,
            n_samples=0,
            entries=0,
        )

    def _terms(self) -> tuple[Floats, Floats]:
        shape = np.shape(self.Q)
        if len(shape) != 2 or not 0 < shape[0] == shape[1] <= LARGEST_FACTOR:
            raise ValueError(
                f"Q must be a square matrix of 1 to {LARGEST_FACTOR} rows, not of shape {shape}"
            )
        Q = real_numbers("Q", self.Q)
        c = np.zeros(len(Q)) if self.c is None else real_numbers("c", self.c)
        if c.shape != (len(Q),):
            raise ValueError(f"c must have the shape ({len(Q)},), like a row of Q, not {c.shape}")
        sides = self.bounds if isinstance(self.bounds, list | tuple) else ()
        labels = self.group_limits if isinstance(self.group_limits, list | tuple) else ()
        by_entry = {name: getattr(self, name) for name in ("c", "groups", "min_size")}
        for name, parts in (("bounds", sides), ("group_limits", labels[:1])):
            by_entry |= {f"{name}[{place}]": part for place, part in enumerate(parts)}
        require_aligned("Q", self.Q, by_entry)
        return Q, c

    def _box(self, sparsity: Sparsity) -> tuple[Floats, Floats]:
        """The bounds, shape (2, n), without any side too short for `min_size`; and that size."""
        n = len(sparsity.columns)
        hint = ". For a least size of the entries that are not zero, use min_size"
        sides = sides_of((None, None) if self.bounds is None else self.bounds, hint)
        min_size = real_numbers("min_size", 0 if self.min_size is None else self.min_size)
        if any(each.shape not in ((), (n,)) for each in (*sides, min_size)):
            raise ValueError(f"min_size and each side of bounds must be one number, or {n} of them")
        box, min_size = np.array([np.zeros(n) + side for side in sides]), np.zeros(n) + min_size
        if (min_size < 0).any():
            raise ValueError("min_size is an absolute value, and must not be negative")
        if min_size.any() and sparsity.grouped:
            raise ValueError("min_size applies to single entries, and does not go with groups")
        too_small = min_size > np.abs(box).max(axis=0)
        if too_small[sparsity.columns[: sparsity.n_forced]].any():
            raise ValueError("include forces an entry whose bounds leave no room for its min_size")
        return np.where(np.abs(box) < min_size, 0.0, box), np.where(too_small, 0.0, min_size)


def _resolution(sparsity: Sparsity, c: Floats) -> float:
    """The rounding of a usual objective: what a row, or else one entry of c, asks of x."""
    extent = np.inf if sparsity.box is None else np.abs(sparsity.box).max(axis=0)
    gains = (slopes := np.abs(c[sparsity.columns])) * np.minimum(slopes, extent)
    usual = np.quantile(gains[gains > 0], 0.25, method="lower") if gains.any() else 0.0
    if linear := sparsity.linear:
        usual += np.max(np.clip(0.0, linear.lower, linear.upper) ** 2, initial=0.0)
    return 1e-14 * float(usual)


def _standardised(Q: Floats, linear: Linear) -> tuple[Floats, Floats, bool]:
    """``Q * factor * factor'``, the factor, and whether the matrix is singular."""
    diagonal = np.abs(Q.diagonal())
    curved = diagonal > 1e-24 * diagonal.max()
    factor = np.where(curved, diagonal, np.median(diagonal[curved]) if curved.any() else 1) ** -0.5
    factor = linear.tamed(factor)
    gram = Q * factor * factor[:, None]
    if (skew := np.abs(gram - gram.T)).max() > _ASYMMETRY:
        i, j = np.unravel_index(skew.argmax(), skew.shape)
        raise ValueError(
            f"Q is not symmetric: Q[{i}, {j}] is {Q[i, j]:.8g}, but Q[{j}, {i}] is {Q[j, i]:.8g}"
        )
    gram, margin = (gram + gram.T) / 2, _NEGATIVE * np.eye(len(Q))
    singular = bool(lapack.dpotrf(gram - margin)[1])
    if singular and lapack.dpotrf(gram + margin)[1]:
        least = eigvalsh(gram, subset_by_index=(0, 0))[0]
        if least < -_SINGLE * np.sqrt(len(Q)):
            raise ValueError(
                f"Q is not positive semidefinite: scaled to a unit diagonal, it has the eigenvalue "
                f"{least:.3g}. If that is rounding, multiply its diagonal by 1 + {-2 * least:.1g}"
            )
        values, vectors = eigh(gram, subset_by_value=(-np.inf, -least))
        gram -= (vectors * values) @ vectors.T
    return gram, factor, singular
