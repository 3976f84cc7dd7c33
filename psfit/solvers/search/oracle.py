"""The global objective as rank 0 sees it: exact fits on a support, and expansions about them."""

from dataclasses import dataclass, replace

import numpy as np

from psfit.comm.team import Team
from psfit.kernels.arrays import DEPENDENT, TIE, Floats, Indices
from psfit.problems import newton
from psfit.problems.factor import LARGEST_FACTOR, Cholesky, Solve, conjugate_gradients
from psfit.problems.problem import Outline
from psfit.problems.sparsity import Sparsity
from psfit.solvers.search.shard import Point
from psfit.solvers.search.work import Work

# From this many columns on, a Hessian costs so much more than a gradient that it is reused.
_REUSE_HESSIAN = 24
# Searches return to the same supports often, so fits are kept, up to this many coefficients.
_REMEMBERED_ENTRIES = 200_000


@dataclass(frozen=True, eq=False)
class Fit:
    """The best model on the groups with these ascending ids."""

    ids: Indices
    point: Point
    objective: float
    converged: bool = True


@dataclass(frozen=True, eq=False)
class Expansion:
    """Gradient and Hessian diagonal at a fit, on some columns, with the intercept minimised out."""

    fit: Fit
    columns: Indices
    gradient: Floats
    diagonal: Floats
    #: Pivots at or below this are rounding error.
    floor: Floats
    #: Minimising out the intercept lowers the Hessian by the outer product of this vector.
    coupling: Floats

    def take(self, places: Indices) -> "Expansion":
        """The expansion on the columns at these positions."""
        vectors = self.gradient, self.diagonal, self.floor, self.coupling
        return Expansion(self.fit, self.columns[places], *(vector[places] for vector in vectors))


class Oracle:
    """Asks the team for sums over rows, adds the ridge, and counts the work."""

    def __init__(self, problem: Outline, team: Team) -> None:
        self.problem = problem
        self.quadratic = problem.quadratic
        self.work = Work(problem)
        self._team = team
        self._lead = len(problem.null_theta)
        self._focus: Indices | None = None
        self._fits: dict[bytes, Fit] = {}
        nothing = np.zeros(0, np.intp)
        self.null = Fit(nothing, Point(nothing, problem.null_theta), problem.null_objective)

    def tolerance(self, objective: float) -> float:
        """The least fall from `objective` that is not a tie or rounding error."""
        return TIE * abs(objective) + 1e-13 * abs(self.null.objective)

    def better(self, one: float, other: float) -> bool:
        """Whether the objective `one` is really below `other`."""
        return one < other - self.tolerance(other)

    def focus(self, columns: Indices) -> None:
        """Announce many requests about these columns."""
        self._focus = columns
        self._team.sum("focus", columns)

    def gradient(self, fit: Fit) -> Floats:
        """The loss's gradient in every coefficient: one pass over X."""
        if not len(fit.point.columns):
            return self.problem.null_gradient
        self.work.evaluation(len(self.problem.ridge))
        return self._team.sum("gradient", fit.point)

    def rough_newton_step(self, fit: Fit, n_steps: int) -> Floats:
        """A few conjugate-gradient steps in every coefficient, with the null model's Hessian."""
        lead, p = self._lead, len(self.problem.ridge)
        null = Point(np.arange(p), np.append(self.null.point.theta, np.zeros(p)))
        ridge = np.append(np.zeros(lead), self.problem.ridge)

        def times(direction: Floats) -> Floats:
            self.work.evaluation(p)
            return self._team.sum("hessian_times", null, direction) + ridge * direction

        gradient = np.append(np.zeros(lead), self.gradient(fit))
        return conjugate_gradients(times, lead + p, n_steps)(gradient)[lead:]

    def expand(self, fit: Fit, columns: Indices | None = None) -> Expansion:
        """The expansion on `columns`, by default all. A quadratic's is about the null model."""
        problem = self.problem
        chosen = np.arange(len(problem.ridge)) if columns is None else columns
        ridge, coupling = problem.ridge[chosen], np.zeros(len(chosen))
        if self.quadratic:
            gradient = problem.null_gradient[chosen]
            return Expansion(
                self.null, chosen, gradient, 1 + ridge, DEPENDENT * (1 + ridge), coupling
            )
        self.work.diagonal(len(chosen))
        sums = self._team.sum("moments", fit.point, columns)
        (curvature, _, slope), (means, squares, gradient) = sums[:, 0], sums[:, 1:]
        if self._lead and curvature > 0:
            coupling = means / np.sqrt(curvature)
            gradient = gradient - means * (slope / curvature)
        diagonal = squares + ridge
        floor = np.maximum(DEPENDENT * diagonal, 1e-100)
        return Expansion(fit, chosen, gradient, diagonal - coupling**2, floor, coupling)

    def gram(self, left: Expansion | None, right: Expansion) -> Floats:
        """A block of the loss's Hessian, without the ridge; square if `left` is None."""
        width = len(right.columns)
        self.work.product((width + 1) // 2 if left is None else len(left.columns), width)
        block = self._team.sum(
            "gram",
            right.fit.point,
            None if left is None else left.columns,
            None if right.columns is self._focus else right.columns,
        )
        if self._lead:
            block -= (left or right).coupling[:, None] * right.coupling
        return block

    def sketch(self, left: Expansion, mixing: Floats, everywhere: Expansion) -> Floats:
        """``mixing' gram(left, everywhere)``, without forming the block."""
        self.work.product(mixing.shape[1], len(everywhere.columns))
        rows = self._team.sum("sketch", everywhere.fit.point, left.columns, mixing)
        if self._lead:
            rows -= (left.coupling @ mixing)[:, None] * everywhere.coupling
        return rows

    def blocks(self, expansion: Expansion, sparsity: Sparsity) -> Floats:
        """Each group's diagonal block of the objective's Hessian, flattened end to end."""
        areas = sparsity.sizes**2
        group = np.repeat(np.arange(len(sparsity)), areas)
        within = np.arange(len(group)) - (np.cumsum(areas) - areas)[group]
        row, column = sparsity.starts[group] + np.divmod(within, sparsity.sizes[group])
        blocks = np.empty(len(group))
        if sparsity.grouped:
            wide = sparsity.restrict(np.flatnonzero(areas > 1))
            self.work.product(int(wide.sizes.max()) + 32, len(wide.columns))
            sums = self._team.sum("blocks", expansion.fit.point, wide.columns, wide.starts)
            blocks[areas[group] > 1] = sums
        blocks[row == column] = 0.0
        blocks -= expansion.coupling[row] * expansion.coupling[column]
        blocks[row == column] = expansion.diagonal
        return blocks

    def refit(self, ids: Indices, start: Fit, *, cutoff: float = np.inf) -> Fit:
        """The best model on these groups, by Newton's method from the model `start`.

        A fit that cannot get below `cutoff` is abandoned, with an objective still above it.
        """
        known = self._fits.get(key := ids.tobytes())
        if known and (known.converged or known.objective > cutoff):
            return known
        sparsity = self.problem.sparsity
        columns = sparsity.columns[sparsity.entries(ids)]
        fit = self._newton(ids, self._moved(start.point, columns), TIE, 1e-14, cutoff=cutoff)
        if len(self._fits) * len(columns) > _REMEMBERED_ENTRIES:
            self._fits.clear()
        self._fits[key] = fit
        return fit

    def polish(self, fit: Fit) -> Fit:
        """The same model to rounding level, its objective computed from the rows themselves."""
        used = fit.point.theta[self._lead :] != 0
        if not used.any():
            return replace(self.null, ids=fit.ids)
        point = self._moved(fit.point, fit.point.columns[used])
        return self._newton(fit.ids, point, 1e-22, 1e-28, max_steps=12)

    def has_gone_flat(self, fit: Fit) -> bool:
        """Whether the loss has lost nearly all of the null model's curvature in some direction."""
        size = len(fit.point.theta)
        if not 0 < len(fit.point.columns) < LARGEST_FACTOR:
            return False
        at_null, at_fit = (
            self._team.sum("derivatives", point, True)[1 + size :].reshape(size, size)
            for point in (self._moved(self.null.point, fit.point.columns), fit.point)
        )
        factor = Cholesky(at_null)
        root = factor.inverse_root()
        return bool(
            np.linalg.eigvalsh(root @ at_fit[np.ix_(factor.kept, factor.kept)] @ root.T)[0] < 1e-8
        )

    def _moved(self, point: Point, columns: Indices) -> Point:
        """`point` on other columns: shared ones keep their coefficients, and new ones get zero."""
        lead = self._lead
        known = dict(zip(point.columns.tolist(), point.theta[lead:].tolist(), strict=True))
        coef = [known.get(column, 0.0) for column in columns.tolist()]
        return Point(columns, np.array([*point.theta[:lead], *coef], dtype=np.float64))

    def _factor(self, hessian: Floats, gradient: Floats, theta: Floats) -> Cholesky:
        factor = Cholesky(hessian)
        if len(factor.kept) == len(theta) or self.problem.n_samples:
            return factor
        # A user's objective can be flat in a direction that still descends, as Huber's loss is.
        damping = np.abs(gradient).max() / (3 * max(1.0, np.abs(theta).max()))
        return Cholesky(hessian + damping * np.eye(len(theta)))

    def _newton(
        self,
        ids: Indices,
        start: Point,
        relative: float,
        absolute: float,
        *,
        cutoff: float = np.inf,
        max_steps: int = 200,
    ) -> Fit:
        columns, size = start.columns, len(start.theta)
        if not len(columns):
            return replace(self.null, ids=ids)
        ridge = np.zeros(size)
        ridge[self._lead :] = self.problem.ridge[columns]

        def evaluate(theta: Floats, with_hessian: bool) -> tuple[float, Floats, Solve | None]:
            point, formed = Point(columns, theta), with_hessian and size <= LARGEST_FACTOR
            self.work.evaluation(size)
            sums = self._team.sum("derivatives", point, formed)
            solve: Solve | None = None
            if formed:
                self.work.product(size // 2, size)
                sums[1 + size :: size + 1] += ridge
                solve = self._factor(
                    sums[1 + size :].reshape(size, size), sums[1 : 1 + size], theta
                )
            elif with_hessian:
                solve = conjugate_gradients(
                    lambda v: self._team.sum("hessian_times", point, v) + ridge * v, size
                )
            pull = ridge * theta
            return float(sums[0] + pull @ theta / 2), sums[1 : 1 + size] + pull, solve

        found = newton.minimise(
            evaluate,
            start.theta,
            relative=relative,
            absolute=absolute * abs(self.null.objective),
            reuse=size >= _REUSE_HESSIAN,
            cutoff=cutoff,
            max_steps=max_steps,
        )
        fit = Fit(
            ids,
            Point(columns, found.point),
            max(found.value, self.problem.least_objective),
            found.converged,
        )
        if found.converged and isinstance(found.solve, Cholesky) and len(found.solve.kept) < size:
            # A redundant column that began with a coefficient has kept it.
            needed = np.isin(np.arange(self._lead, size), found.solve.kept)
            if found.point[self._lead :][~needed].any():
                lean = self._newton(
                    ids, self._moved(fit.point, columns[needed]), relative, absolute
                )
                return fit if self.better(fit.objective, lean.objective) else lean
        return fit
