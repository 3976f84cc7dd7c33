"""Any loss as an `Objective`, through sums over the ranks' rows."""

import numpy as np

from psfit.kernels.arrays import Floats, Indices
from psfit.problems import newton
from psfit.problems.factor import Cholesky, Solve, damped_cholesky
from psfit.solvers.bounds.dual import Minorant, unpenalized
from psfit.solvers.bounds.nodes import Candidate, Coefficients
from psfit.solvers.search.fits import refit
from psfit.solvers.sums.local import Point
from psfit.solvers.sums.row_sums import Fit, RowSums

# A kink is rounded over this width: a narrower one gives closer bounds, but slows Newton's method.
_KINK_WIDTH = 0.02


class RowsObjective:
    """See `Objective`. Only rank 0 holds one.

    The `unpenalized` coefficients are minimised out like intercepts, so S ignores their part of x.
    """

    def __init__(self, sums: RowSums) -> None:
        problem = sums.problem
        self._sums, self._coordinator, self._lead = sums, sums.coordinator, len(problem.null_theta)
        self.sparsity, self.curvature = problem.sparsity, problem.ridge[problem.sparsity.columns]
        self.least, self.rounding = problem.least_objective, sums.tolerance(0.0)
        self.quadratic = problem.quadratic and problem.bounds is None
        self._width = _KINK_WIDTH if problem.smoothing else None
        self._unpenalized = unpenalized(self.curvature, self.sparsity)
        #: The intercepts and the unpenalized coefficients, as last settled.
        self._free = np.append(problem.null_theta, np.zeros(len(self._unpenalized)))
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
        gradient[self._unpenalized] = 0.0
        return Minorant(below - float(gradient @ x), gradient, self.curvature)

    def hessian(self, x: Floats, places: Indices) -> Floats:
        point, lead = self._settled(x, places)[0], len(self._free)
        size = len(point.theta)
        self._sums.work.product(size // 2, size)
        whole = self._coordinator.sum("derivatives", point, True)[1 + size :].reshape(size, size)
        factor = Cholesky(whole[:lead, :lead])
        coupling = factor.inverse_root() @ whole[factor.kept, lead:]
        rest = whole[lead:, lead:] - coupling.T @ coupling
        if len(rest) == len(places):
            return rest
        hessian, held = np.zeros((len(places),) * 2), ~np.isin(places, self._unpenalized)
        hessian[np.ix_(held, held)] = rest
        return hessian

    def fit(self, groups: Indices, start: Coefficients, cutoff: float) -> Candidate:
        ids, sums = self.sparsity.ids[groups], self._sums
        near = self.sparsity.clipped(start.dense(len(self.curvature)))[start.places]
        theta = np.append(self._free[: self._lead], near)
        point = Point(self.sparsity.columns[start.places], theta)
        return self.candidate(refit(sums, ids, Fit(ids, point, np.inf), cutoff=cutoff))

    def candidate(self, fit: Fit) -> Candidate:
        """A fit of the search, in a proof's terms."""
        theta = fit.point.theta if fit.sharp is None else fit.sharp
        coef = Coefficients(self._place_of[fit.point.columns], theta[self._lead :])
        return Candidate(self.sparsity.locate(fit.ids), fit.objective, coef, fit.lower)

    def _settled(self, x: Floats, places: Indices) -> tuple[Point, float, float]:
        """x with its best free variables; S there; and the height of a tangent that is below S.

        A tangent that still slopes along a free variable bounds nothing.
        """
        free, lead = self._unpenalized, len(self._free)
        places = places[~np.isin(places, free)] if len(free) else places
        key = places.tobytes() + x[places].tobytes()
        if self._last and self._last[0] == key:
            return self._last[1:]
        columns = self.sparsity.columns[np.append(free, places)]
        sums, point = np.zeros(0), self._sums.null.point
        self._sums.work.evaluation(len(places))

        def evaluate(head: Floats, _: bool) -> tuple[float, Floats, Solve]:
            nonlocal sums, point
            point = Point(columns, np.append(head, x[places]), self._width)
            sums = self._in_free(point)
            gradient, hessian = sums[2 : 2 + lead], sums[2 + lead :].reshape(lead, lead)
            return sums[0], gradient, damped_cholesky(hessian, gradient, head)

        with np.errstate(over="ignore", invalid="ignore"):
            found = newton.minimise(
                evaluate, self._free, relative=1e-22, absolute=1e-15 * self.rounding
            )
        level = found.converged and np.isfinite(sums).all()
        if level:
            self._free = point.theta[:lead]
        value = float(sums[0]) if np.isfinite(sums[0]) else np.inf
        self._last = key, point, value, value - float(sums[1]) if level else -np.inf
        return self._last[1:]

    def _in_free(self, point: Point) -> Floats:
        """S, a tangent's excess, and the gradient and Hessian in the free head of theta."""
        size, lead = len(point.theta), len(self._free)
        if lead == self._lead:
            self._sums.work.evaluation(0)
            return self._coordinator.sum("in_intercepts", point)
        self._sums.work.product(size // 2, size)
        sums = self._coordinator.sum("derivatives", point, True)
        hessian = sums[1 + size :].reshape(size, size)[:lead, :lead]
        return np.concatenate([[sums[0], 0.0], sums[1 : 1 + lead], hessian.ravel()])
