"""Newton steps that stay within bounds."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from psfit.kernels.arrays import Floats, Mask
from psfit.problems.factor import Cholesky, Solve, conjugate_gradients


def with_free_intercepts(box: Floats, n_intercepts: int) -> Floats:
    """The bounds on theta, shape (2, size), from those on its coefficients."""
    return np.hstack([np.tile([[-np.inf], [np.inf]], n_intercepts), box])


@dataclass(frozen=True, eq=False)
class BoxSolver:
    """Minimises a quadratic model over a box, by an active-set method."""

    #: The product with the Hessian, and a solver for its block on some free variables.
    times: Solve
    solver_on: Callable[[Mask], Solve]
    #: Lower and upper bounds, shape (2, size).
    box: Floats
    max_steps: int

    @classmethod
    def of_matrix(cls, hessian: Floats, box: Floats) -> "BoxSolver":
        """Exact."""
        return cls(
            hessian.dot, lambda free: Cholesky(hessian[free][:, free]), box, 3 * len(hessian) + 10
        )

    @classmethod
    def of_products(cls, times: Solve, box: Floats) -> "BoxSolver":
        """Inexact, like `conjugate_gradients`."""

        def solver_on(free: Mask) -> Solve:
            def on_free(vector: Floats) -> Floats:
                whole = np.zeros(len(free))
                whole[free] = vector
                return times(whole)[free]

            return conjugate_gradients(on_free, int(free.sum()))

        return cls(times, solver_on, box, 20)

    def step(self, point: Floats, gradient: Floats) -> Floats:
        """What to subtract from a feasible `point` to reach the model's least feasible point."""
        lower, upper = self.box - point
        move, slope = np.zeros(len(point)), gradient

        def pressed() -> Mask:
            return ((move <= lower) & (slope >= 0)) | ((move >= upper) & (slope <= 0))

        fixed = pressed()
        for _ in range(self.max_steps):
            direction = np.zeros(len(point))
            if not fixed.all():
                direction[~fixed] = -self.solver_on(~fixed)(slope[~fixed])
            target = np.clip(move + direction, lower, upper)
            blocked, turn = target != move + direction, self.times(target - move)
            if blocked.any() and (target - move) @ (slope + turn / 2) >= 0:
                # Clipping does not descend, so go only as far as the first bound.
                shares = np.full(len(point), np.inf)
                shares[blocked] = (target - move)[blocked] / direction[blocked]
                blocked = shares == shares.min()
                target = np.where(blocked, target, move + shares.min() * direction)
                turn = self.times(target - move)
            move, slope = target, slope + turn
            if blocked.any():
                fixed = fixed | blocked
            elif (fixed & ~pressed()).any():
                fixed = fixed & pressed()
            else:
                break
        return -move
