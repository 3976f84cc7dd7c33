"""A smooth `ConsensusProblem` in the form that the search needs, by finite differences."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from psfit.comm.base import Communicator
from psfit.kernels.arrays import Floats, Indices
from psfit.problems.consensus import ConsensusProblem
from psfit.problems.problem import ProblemSummary
from psfit.solvers.sums.local import Point

_STEP = 1e-6


@dataclass(frozen=True, eq=False)
class DifferenceSums:
    """Answers the requests of a `LocalSums`, taking each Hessian row from one more gradient."""

    problem: ConsensusProblem
    size: int

    @classmethod
    def prepare(
        cls, problem: ConsensusProblem, comm: Communicator
    ) -> tuple["DifferenceSums", ProblemSummary]:
        """This agent's local, and what all agents know of the problem. Collective."""
        sparsity = problem.agreed_sparsity(comm)
        size = len(sparsity.columns)
        total = comm.sum_of(lambda: np.append(*problem.evaluate(np.zeros(size))), 1 + size)
        summary = ProblemSummary(
            sparsity=sparsity,
            ridge=np.zeros(size),
            quadratic=False,
            self_concordant=False,
            least_objective=-np.inf,
            null_theta=np.zeros(0),
            null_objective=float(total[0]),
            null_gradient=total[1:],
            n_samples=0,
            entries=0,
        )
        return cls(problem, size), summary

    def routines(self) -> dict[str, Callable[..., Any]]:
        """The requests that a coordinator can make, by name."""
        served = self.keep, self.newton_terms, self.expansion, self.hessian_rows, self.gradient_on
        return {routine.__name__: routine for routine in served}

    def keep(self, *_: Any) -> Floats:
        return np.zeros(0)

    def newton_terms(self, point: Point, n_hessians: int) -> Floats:
        value, gradient = self.problem.evaluate(self._x(point))
        parts = [np.array([value]), gradient[point.columns]]
        if n_hessians:
            size = len(point.columns)
            parts.append(
                self.hessian_rows(point, None, point.columns).ravel()
                if value < np.inf
                else np.zeros(size * size)
            )
        return np.concatenate(parts)

    def slope(self, point: Point) -> Floats:
        return self.problem.slope(self._x(point))[point.columns]

    def gradient_on(self, point: Point, columns: Indices) -> Floats:
        return self.problem.slope(self._x(point))[columns]

    def expansion(self, point: Point, columns: Indices, starts: Indices) -> Floats:
        sizes = np.diff(starts)
        sums = np.zeros((2 + sizes.max(), len(columns)))
        sums[0] = self.problem.slope(self._x(point))[columns]
        for j, (group, row) in enumerate(
            zip(np.arange(len(sizes)).repeat(sizes), self._rows(point, columns), strict=True)
        ):
            sums[2 : 2 + sizes[group], j] = row[columns[starts[group] : starts[group + 1]]]
        return sums

    def hessian_rows(self, point: Point, left: Indices | None, columns: Indices) -> Floats:
        rows = self._rows(point, columns if left is None else left)
        block = np.array([row[columns] for row in rows])
        return (block + block.T) / 2 if left is None else block

    def _x(self, point: Point) -> Floats:
        x = np.zeros(self.size)
        x[point.columns] = point.theta
        return x

    def _rows(self, point: Point, columns: Indices) -> Any:
        x = self._x(point)
        gradient, step = self.problem.slope(x), _STEP * (float(np.abs(x).max()) or 1.0)
        for column in columns:
            moved = x.copy()
            moved[column] += step
            yield (self.problem.slope(moved) - gradient) / step
