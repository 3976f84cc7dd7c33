"""Any loss as an `Objective`, through sums over the ranks' rows."""

import numpy as np

from psfit.kernels.arrays import Floats, Indices
from psfit.problems import newton
from psfit.problems.factor import Cholesky, Solve, damped_cholesky
from psfit.solvers.bounds.dual import Minorant
from psfit.solvers.bounds.nodes import Candidate, Coefficients
from psfit.solvers.search.fits import refit
from psfit.solvers.sums.local import Point
from psfit.solvers.sums.row_sums import Fit, RowSums

# A kink is rounded over this width: a narrower one gives closer bounds, but slows Newton's method.
_KINK_WIDTH = 0.02


class RowsObjective:
    """See `Objective`. Only rank 0 holds one."""

    def __init__(self, sums: RowSums) -> None:
        problem = sums.problem
        self._sums, self._coordinator, self._lead = sums, sums.coordinator, len(problem.null_theta)
        self.sparsity, self.curvature = problem.sparsity, problem.ridge[problem.sparsity.columns]
        self.least, self.rounding = problem.least_objective, sums.tolerance(0.0)
        self.quadratic = problem.quadratic and problem.bounds is None
        self._width = _KINK_WIDTH if problem.smoothing else None
        self._intercepts = problem.null_theta
        self._last: tuple[bytes, Point, float, float] | None = None
        self._place_of = np.zeros(len(problem.ridge), np.intp)
        self._place_of[self.sparsity.columns] = np.arange(len(self.curvature))

    @property
    def spent(self) -> float:
        return self._sums.work.spent

    def spend(self, work: float) -> None:
        self._sums.work.spent += work

    def step_cost(self, size: int) -> float:
        work = self._sums.work
        passes = 2 * work.evaluation_cost(size) + work.evaluation_cost(len(self.curvature))
        return work.product_cost(size // 2, size) + passes

    def value(self, x: Floats, places: Indices) -> float:
        return self._settled(x, places)[1]

    def tangent(self, x: Floats, places: Indices) -> Minorant:
        point, _, below = self._settled(x, places)
        columns = self.sparsity.columns
        self._sums.work.evaluation(len(columns))
        gradient = self._coordinator.sum("gradients", [point])[0, columns]
        return Minorant(below - float(gradient @ x), gradient, self.curvature)

    def hessian(self, x: Floats, places: Indices) -> Floats:
        point, lead = self._settled(x, places)[0], self._lead
        size = len(point.theta)
        self._sums.work.product(size // 2, size)
        whole = self._coordinator.sum("derivatives", point, True)[1 + size :].reshape(size, size)
        factor = Cholesky(whole[:lead, :lead])
        coupling = factor.inverse_root() @ whole[factor.kept, lead:]
        return whole[lead:, lead:] - coupling.T @ coupling

    def fit(self, groups: Indices, start: Coefficients, cutoff: float) -> Candidate:
        ids, sums = self.sparsity.ids[groups], self._sums
        near = self.sparsity.clipped(start.dense(len(self.curvature)))[start.places]
        point = Point(self.sparsity.columns[start.places], np.append(self._intercepts, near))
        return self.candidate(refit(sums, ids, Fit(ids, point, np.inf), cutoff=cutoff))

    def candidate(self, fit: Fit) -> Candidate:
        """A fit of the search, in a proof's terms."""
        theta = fit.point.theta if fit.sharp is None else fit.sharp
        coef = Coefficients(self._place_of[fit.point.columns], theta[self._lead :])
        return Candidate(self.sparsity.locate(fit.ids), fit.objective, coef, fit.lower)

    def _settled(self, x: Floats, places: Indices) -> tuple[Point, float, float]:
        """x with its best intercepts; S there; and the height of a tangent that is below S.

        Intercepts are free, so a tangent that still slopes along one bounds nothing.
        """
        key, lead = places.tobytes() + x[places].tobytes(), self._lead
        if self._last and self._last[0] == key:
            return self._last[1:]
        columns, sums, point = self.sparsity.columns[places], np.zeros(0), self._sums.null.point
        self._sums.work.evaluation(len(places))

        def evaluate(intercepts: Floats, _: bool) -> tuple[float, Floats, Solve]:
            nonlocal sums, point
            point = Point(columns, np.append(intercepts, x[places]), self._width)
            self._sums.work.evaluation(0)
            sums = self._coordinator.sum("in_intercepts", point)
            gradient, hessian = sums[2 : 2 + lead], sums[2 + lead :].reshape(lead, lead)
            return sums[0], gradient, damped_cholesky(hessian, gradient, intercepts)

        with np.errstate(over="ignore", invalid="ignore"):
            found = newton.minimise(
                evaluate, self._intercepts, relative=1e-22, absolute=1e-15 * self.rounding
            )
        level = found.converged and np.isfinite(sums).all()
        if level:
            self._intercepts = point.theta[:lead]
        value = float(sums[0]) if np.isfinite(sums[0]) else np.inf
        self._last = key, point, value, value - float(sums[1]) if level else -np.inf
        return self._last[1:]
