"""Newton steps for a model with text columns of many levels, without their square Hessian.

Uncentred, the indicators of one column have a diagonal Hessian D. Let C be its block with the
other columns, whose own is H. Eliminating the levels leaves ``S = H - C' inv(D) C``. A second such
column keeps only its diagonal, and outputs share one Hessian; the refit's L-BFGS pairs make up for
both.
"""

import numpy as np

from psfit.kernels.arrays import DEPENDENT, Floats, Indices
from psfit.problems.factor import Cholesky
from psfit.problems.problem import Problem
from psfit.solvers.sums.local import Point
from psfit.solvers.sums.row_sums import RowSums

# Below this share of the whole, a level's curvature is lost in the rounding of its centre.
_LEAST_CURVATURE = 1e-13
# The longest step of a level's linear predictor down an exponential tail.
_LONGEST_LEAP = 20.0


class Elimination:
    """On a column of ones and then these `features`, of which `texts` have many levels."""

    def __init__(self, sums: RowSums, features: Indices) -> None:
        problem, q = sums.problem, sums.problem.n_outputs
        assert isinstance(problem, Problem)
        self._sums, self._columns = sums, q * features[:, None] + np.arange(q)
        texts = (1 + np.flatnonzero(np.isin(features, own)) for own in problem.many_levels)
        #: Positions, as are `others`, which begin with the ones.
        self.texts = [own for own in texts if len(own)]
        self._levels = np.concatenate(self.texts)
        self._widest = max(self.texts, key=len)
        self.others = np.setdiff1d(np.arange(1 + len(features)), self._levels)
        self._ridge = np.append(0.0, problem.ridge[q * features])
        #: What centring took off each level. A model without an intercept has no use for the ones.
        self._centre = np.zeros(1 + len(features))
        self._centre[self._levels] = (problem.centre * problem.factor)[features[self._levels - 1]]
        self._centred = bool(self._centre.any())
        #: The Hessian's diagonal, and its rows for the `others`, with the levels uncentred.
        self.diagonal, self.rows = np.zeros(0), np.zeros((0, 0))
        self._factor: Cholesky | None = None
        exponential = problem.local.loss.may_diverge and problem.self_concordant and q == 1
        self._units = np.append(0.0, problem.factor[features]) * exponential
        self._stretch = np.ones(1 + len(features))
        self._exact = len(self.texts) == 1 and problem.separable and problem.bounds is None
        self._n_points = 0

    @property
    def forgets(self) -> bool:
        """Whether the last step was Newton's own, or too long to say much of the curvature."""
        return self._exact or bool((self._stretch > 1).any())

    def renew(self, point: Point, whole: bool = True) -> None:
        """Take the diagonal at this point, and the rest as well if it is to be `whole`."""
        left, centre = self._columns[self.others[1 : None if whole else 1] - 1], self._centre
        sums = self._sums.coordinator.sum("by_row", point, left.ravel(), self._columns.ravel())
        squares, rows = sums[0], sums[1:]
        diagonal = squares + centre * (2 * rows[0] + centre * rows[0, 0])
        self.diagonal = np.maximum(diagonal, _LEAST_CURVATURE * rows[0, 0]) + self._ridge + 1e-200
        if whole:
            self.rows = rows + np.outer(rows[:, 0], centre)
            self.rows[0] *= self._centred
            self._means = self.rows[:, self._widest] / self.diagonal[self._widest]
            schur = self.rows[:, self.others] - self._means @ self.rows[:, self._widest].T
            schur[:, 0] *= self._centred
            # The levels may span another column, and always span the ones under a ridge.
            damping = self._ridge[self.others] + 10 * DEPENDENT * squares[self.others]
            self._factor = Cholesky(schur + np.diag(damping))

    def move_to(self, point: Point, gradient: Floats) -> None:
        """`renew` for a refit's next step, given the first output's gradient.

        For an exponential loss, a level whose Newton step is t has its minimum ``-log(1 - t)``
        away. That matters for a level without any count, and for one that has fallen too far.
        """
        self._n_points += 1
        self.renew(point, whole=self._n_points.bit_count() == 1)
        t = np.abs(self._uncentred(gradient[None])[0]) / self.diagonal * self._units
        leaps = -np.log(np.abs(1 - t) + np.exp(-_LONGEST_LEAP))
        self._stretch = np.where(leaps > 2, leaps, np.where(t > 3, np.log1p(t) / (t + 1e-300), 1.0))

    def solve(self, gradient: Floats) -> Floats:
        """The step for a gradient of shape (outputs, features), perhaps after the intercepts'."""
        assert self._factor is not None
        width, gradient = gradient.shape[1], self._uncentred(gradient)
        step = gradient / self.diagonal * self._stretch
        reduced = gradient[:, self.others] - gradient[:, self._widest] @ self._means.T
        step[:, self.others] = self._factor(reduced.T).T
        step[:, self._widest] -= step[:, self.others] @ self._means
        step[:, 0] += step @ self._centre
        return step[:, -width:]

    def _uncentred(self, gradient: Floats) -> Floats:
        absent = np.zeros((len(gradient), len(self._centre) - gradient.shape[1]))
        gradient = np.hstack([absent, gradient])
        return gradient + gradient[:, :1] * self._centre


def has_many_levels(sums: RowSums, features: Indices) -> bool:
    """Whether these features include such a text column."""
    return any(own[0] in features for own in sums.problem.many_levels)
