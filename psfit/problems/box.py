"""Newton steps that stay within bounds."""

from dataclasses import dataclass

import numpy as np

from psfit.kernels.arrays import Floats, Mask
from psfit.problems.factor import Cholesky


def with_free_intercepts(box: Floats, n_intercepts: int) -> Floats:
    """The bounds on theta, shape (2, size), from those on its coefficients."""
    return np.hstack([np.tile([[-np.inf], [np.inf]], n_intercepts), box])


@dataclass(frozen=True, eq=False)
class BoxSolver:
    """Minimises a quadratic model over a box, by an active-set method."""

    hessian: Floats
    #: Lower and upper bounds, shape (2, size).
    box: Floats

    def step(self, point: Floats, gradient: Floats) -> Floats:
        """What to subtract from a feasible `point` to reach the model's least feasible point."""
        lower, upper = self.box - point
        move, slope = np.zeros(len(point)), gradient

        def pressed() -> Mask:
            return ((move <= lower) & (slope >= 0)) | ((move >= upper) & (slope <= 0))

        fixed = pressed()
        for _ in range(3 * len(point) + 10):
            direction = np.zeros(len(point))
            if not fixed.all():
                direction[~fixed] = -Cholesky(self.hessian[~fixed][:, ~fixed])(slope[~fixed])
            target = np.clip(move + direction, lower, upper)
            blocked, turn = target != move + direction, self.hessian.dot(target - move)
            if blocked.any() and (target - move) @ (slope + turn / 2) >= 0:
                # Clipping does not descend, so go only as far as the first bound.
                shares = np.full(len(point), np.inf)
                shares[blocked] = (target - move)[blocked] / direction[blocked]
                blocked = shares == shares.min()
                target = np.where(blocked, target, move + shares.min() * direction)
                turn = self.hessian.dot(target - move)
            move, slope = target, slope + turn
            if blocked.any():
                fixed = fixed | blocked
            elif (fixed & ~pressed()).any():
                fixed = fixed & pressed()
            else:
                break
        return -move
