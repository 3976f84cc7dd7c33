"""The squared loss as an `Objective`, from its Gram matrix and with no further use of the rows."""

import numpy as np
from scipy.linalg import eigvalsh, lapack

from psfit.kernels.arrays import NOISE, Floats, Indices
from psfit.problems.box import BoxSolver
from psfit.problems.factor import Cholesky
from psfit.problems.problem import ProblemSummary
from psfit.solvers.bounds.dual import Minorant
from psfit.solvers.bounds.nodes import Candidate, Coefficients

# Up to this many columns, a direct eigenvalue solver is the faster.
_DIRECT_COLUMNS = 300
# The eigenvalues of a matrix with a unit diagonal are uncertain by much less than this.
_LEAST_SHIFT = 1e-9


class GramObjective:
    """``constant - linear'x + x' gram x / 2``; see `Objective`. It can be sent to other ranks.

    The loss's least eigenvalue is moved into `curvature`, where it strengthens every bound.
    """

    quadratic = True

    def __init__(
        self, problem: ProblemSummary, gram: Floats, shift: float, rounding: float
    ) -> None:
        """`gram` includes the ridge, and follows the columns of the sparsity set."""
        self.sparsity, self.gram, columns = problem.sparsity, gram, problem.sparsity.columns
        self.constant, self.linear = problem.null_objective, -problem.null_gradient[columns]
        self.curvature = problem.ridge[columns] + shift
        self.least, self.rounding, self.spent = problem.least_objective, rounding, 0.0
        #: With this many columns, the loss can usually be brought to zero.
        self.saturated = problem.n_samples * problem.n_outputs or np.inf

    def spend(self, work: float) -> None:
        self.spent += work

    def step_cost(self, size: int) -> float:
        return 3e4 + size * (3 * size + len(self.linear))

    def value(self, x: Floats, places: Indices) -> float:
        own = x[places]
        return self.constant + float(
            own @ (self.hessian(x, places) @ own / 2 - self.linear[places])
        )

    def tangent(self, x: Floats, places: Indices) -> Minorant:
        used = np.flatnonzero(x)
        self.spent += 2e4 + len(used) * len(x)
        product = x @ self.gram if 3 * len(used) > len(x) else x[used] @ self.gram[used]
        product -= self.curvature * x
        constant = self.constant - float(x @ product) / 2 - uncertainty(x)
        return Minorant(constant, product - self.linear, self.curvature)

    def hessian(self, x: Floats, places: Indices) -> Floats:
        block = self.block(places)
        block.reshape(-1)[:: len(block) + 1] -= self.curvature[places]
        return block

    def block(self, places: Indices) -> Floats:
        """A copy of the Gram matrix on these places."""
        self.spent += 5e3 + 2 * len(places) ** 2
        return self.gram[places[:, None], places]

    def fit(self, groups: Indices, start: Coefficients, cutoff: float) -> Candidate:
        places = self.sparsity.entries(groups)
        block, linear, converged = self.block(places), self.linear[places], True
        self.spent += 4e4 + len(places) ** 3 / 50
        if self.sparsity.box is None:
            coef = (factor := Cholesky(block))(linear)
            converged = self.is_noise(np.delete(block @ coef - linear, factor.kept))
        else:
            coef, converged = self._within_box(block, linear, self.sparsity.box[:, places])
        objective = self.constant + float(coef @ (block @ coef / 2 - linear))
        lower = objective - uncertainty(coef) if converged else -np.inf
        return Candidate(groups, max(objective, self.least), Coefficients(places, coef), lower)

    def is_noise(self, gradient: Floats) -> bool:
        """Whether dependent columns with this gradient have nothing more to give."""
        return bool((gradient**2 <= NOISE * self.constant).all())

    def _within_box(self, block: Floats, linear: Floats, box: Floats) -> tuple[Floats, bool]:
        self.spent += 3e5 + len(block) ** 3 / 5
        # A bound may let a redundant column help, so none is left out as dependent.
        solver, coef = BoxSolver(block + 1e-10 * np.eye(len(block)), box), 0 * linear
        for _ in range(4):
            coef = np.clip(coef - solver.step(coef, block @ coef - linear), *box)
            left = coef - np.clip(coef - (block @ coef - linear), *box)
            if left @ left <= 1e-21 * self.constant:
                return coef, True
        return coef, False


def uncertainty(x: Floats) -> float:
    """How far rounding in the Gram matrix can move the objective at x."""
    return 1e-15 * float(x @ x)


def eigenvalue_shift(gram: Floats, ridge: Floats) -> float:
    """Just under the least eigenvalue of `gram` less its `ridge`; 0 if that is singular."""
    size = len(gram)

    def loss_less(shift: float) -> Floats:
        matrix = gram.copy()
        matrix.reshape(-1)[:: size + 1] -= ridge + shift
        return matrix.T

    if size <= _DIRECT_COLUMNS:
        least = eigvalsh(loss_less(0.0), subset_by_index=(0, 0), check_finite=False)[0]
        return max(0.0, float(least) - _LEAST_SHIFT)
    from scipy.sparse.linalg import LinearOperator, eigsh

    lower, failed = lapack.dpotrf(loss_less(_LEAST_SHIFT), lower=True, overwrite_a=True)
    if failed:
        return 0.0
    inverse = LinearOperator((size, size), lambda v: lapack.dpotrs(lower, v, lower=True)[0])
    start = np.random.default_rng(0).normal(size=size)
    estimate = 1 / eigsh(inverse, 1, v0=start, tol=0.02, return_eigenvectors=False)[0]
    # Lanczos errs on the wrong side, so a factorisation has to confirm the shift.
    for share in (0.98, 0.9, 0.5):
        shifted = loss_less(share * estimate + _LEAST_SHIFT)
        if not lapack.dpotrf(shifted, lower=True, overwrite_a=True, clean=False)[1]:
            return float(share * estimate)
    return 0.0
