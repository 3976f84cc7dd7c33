"""A convex quadratic with at most k nonzero entries, under linear constraints."""

import hashlib
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import eigvalsh, lapack

from psfit.comm.base import Communicator
from psfit.kernels.arrays import Floats, Indices
from psfit.problems.checks import sides_of
from psfit.problems.constraints import Limits, Linear
from psfit.problems.factor import LARGEST_FACTOR
from psfit.problems.problem import ProblemSummary
from psfit.problems.sparsity import Sparsity, checked_sparsity

# On a unit diagonal: the asymmetry, and the negative eigenvalue, that count as rounding.
_ASYMMETRY, _NEGATIVE = 1e-6, 1e-9


@dataclass(frozen=True, eq=False, kw_only=True)
class ScaledQuadratic(ProblemSummary):
    """A `QuadraticProblem` in ``x / factor``, which gives its matrix a unit diagonal."""

    factor: Floats
    #: The bounds on x itself, shape (2, n).
    user_bounds: Floats

    def in_user_units(self, columns: Indices, theta: Floats) -> tuple[Floats, Floats]:
        x, sparsity = np.zeros(len(self.factor)), self.sparsity
        finite = [self.null_gradient]
        finite += [] if sparsity.box is None else [*sparsity.box]
        finite += [sparsity.linear.lower, sparsity.linear.upper] if sparsity.linear else []
        sizes = np.abs(np.concatenate(finite))
        # A step along a flat direction is about 1e12 times its slope.
        if np.abs(theta).max(initial=0) > 1e10 * sizes[sizes < np.inf].max(initial=0) > 0:
            raise ValueError(
                "the problem is unbounded: c'x falls without end in a direction in which Q is "
                "flat. Add bounds, or a ridge to Q's diagonal"
            )
        x[columns] = theta * self.factor[columns]
        return np.clip(x, *self.user_bounds)[:, None], np.zeros(1)

    def internal(self, coef: Floats) -> Floats:
        return super().internal(coef / self.factor[:, None])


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
    include: Sequence[int] = ()
    min_size: Any = None
    group_limits: Any = None

    def scaled(self, comm: Communicator) -> ScaledQuadratic:
        """Check the problem, and sum it over the ranks. Collective."""
        with comm.agreed():
            Q, c = self._terms()
            n = len(c)
            sparsity = checked_sparsity(self.k, n, self.groups, self.include)
            box, min_size = self._box(sparsity)
            linear = Linear.of(self.constraints, n) or Linear.empty(n)
            limits = Limits.of(self.group_limits, n)
        comm.require_same(
            {
                "the size of Q": n,
                "k": sparsity.k,
                "groups and include": _digest(sparsity.columns, sparsity.starts, sparsity.n_forced),
                "bounds and min_size": _digest(box, min_size),
                "constraints": _digest(*vars(linear).values()),
                "group_limits": limits and _digest(*vars(limits).values()),
            }
        )
        Q, c = comm.sum(Q), comm.sum(c)
        gram, factor, singular = comm.from_rank_0(lambda: _with_unit_diagonal(Q))
        if np.isfinite(box).any():
            sparsity = sparsity.within((box / factor)[:, sparsity.columns])
        if min_size.any():
            sparsity = replace(sparsity, min_size=(min_size / factor)[sparsity.columns])
        # Only the active-set method copes with a flat direction along which c still falls.
        plain = sparsity.box is None and not (len(linear.matrix) or min_size.any() or singular)
        with comm.agreed():
            sparsity = sparsity.subject_to(None if plain else linear.rescaled(factor), limits)
        return ScaledQuadratic(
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
        Q = _numbers("Q", self.Q.toarray() if sparse.issparse(self.Q) else self.Q)
        c = np.zeros(len(Q)) if self.c is None else _numbers("c", self.c)
        if c.shape != (len(Q),):
            raise ValueError(f"c must have the shape ({len(Q)},), like a row of Q, not {c.shape}")
        return Q, c

    def _box(self, sparsity: Sparsity) -> tuple[Floats, Floats]:
        """The bounds, shape (2, n), without any side too short for `min_size`; and that size."""
        n = len(sparsity.columns)
        hint = ". For a least size of the entries that are not zero, use min_size"
        sides = sides_of((None, None) if self.bounds is None else self.bounds, hint)
        min_size = _numbers("min_size", 0 if self.min_size is None else self.min_size)
        if any(each.shape not in ((), (n,)) for each in (*sides, min_size)):
            raise ValueError(f"min_size and each side of bounds must be one number, or {n} of them")
        box, min_size = np.array([np.zeros(n) + side for side in sides]), np.zeros(n) + min_size
        if (min_size < 0).any():
            raise ValueError("min_size is an absolute value, and must not be negative")
        if min_size.any() and sparsity.grouped:
            raise ValueError("min_size applies to single entries, and does not go with groups")
        if (too_small := min_size > np.abs(box).max(axis=0))[
            list(np.atleast_1d(self.include))
        ].any():
            raise ValueError("include forces an entry whose bounds leave no room for its min_size")
        return np.where(np.abs(box) < min_size, 0.0, box), np.where(too_small, 0.0, min_size)


def _numbers(name: str, values: Any) -> Floats:
    array = np.asarray(values)
    if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
        raise ValueError(f"{name} must hold real numbers, with no NaN or infinity")
    return array.astype(np.float64)


def _digest(*arrays: Any) -> str:
    return hashlib.sha256(b"".join(np.asarray(each).tobytes() for each in arrays)).hexdigest()[:12]


def _with_unit_diagonal(Q: Floats) -> tuple[Floats, Floats, bool]:
    """``Q * factor * factor'``, the factor, and whether the matrix is singular."""
    diagonal = np.abs(Q.diagonal())
    curved = diagonal > 1e-24 * diagonal.max()
    factor = np.where(curved, diagonal, np.median(diagonal[curved]) if curved.any() else 1) ** -0.5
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
        raise ValueError(
            f"Q is not positive semidefinite: scaled to a unit diagonal, it has the eigenvalue "
            f"{least:.3g}. If that is rounding, multiply its diagonal by 1 + {-2 * least:.1g}"
        )
    return gram, factor, singular
