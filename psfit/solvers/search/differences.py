"""A smooth `ConsensusProblem` in the form that the search needs, by finite differences."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from psfit.comm.base import Communicator
from psfit.kernels.arrays import Floats, Indices
from psfit.problems.consensus import ConsensusProblem
from psfit.problems.problem import Outline
from psfit.solvers.search.shard import Point

_STEP = 1e-6


@dataclass(frozen=True, eq=False)
class DifferenceShard:
    """Answers the requests of a `Shard`, taking each Hessian row from one more gradient."""

    problem: ConsensusProblem
    size: int

    @classmethod
    def prepare(
        cls, problem: ConsensusProblem, comm: Communicator
    ) -> tuple["DifferenceShard", Outline]:
        """This agent's shard, and what all agents know of the problem. Collective."""
        sparsity = problem.agreed_sparsity(comm)
        size = len(sparsity.columns)
        total = comm.sum_of(lambda: np.append(*problem.evaluate(np.zeros(size))), 1 + size)
        outline = Outline(
            sparsity=sparsity,
            ridge=np.zeros(size),
            quadratic=False,
            least_objective=-np.inf,
            null_theta=np.zeros(0),
            null_objective=float(total[0]),
            null_gradient=total[1:],
            n_samples=0,
            entries=0,
        )
        return cls(problem, size), outline

    def routines(self) -> dict[str, Callable[..., Any]]:
        """The requests that a team can make, by name."""
        served = self.derivatives, self.hessian_times, self.moments, self.gram, self.blocks
        return {routine.__name__: routine for routine in served}

    def derivatives(self, point: Point, with_hessian: bool) -> Floats:
        value, gradient = self.problem.evaluate(self._x(point))
        parts = [np.array([value]), gradient[point.columns]]
        if with_hessian:
            size = len(point.columns)
            parts.append(
                self.gram(point, None, point.columns).ravel()
                if value < np.inf
                else np.zeros(size * size)
            )
        return np.concatenate(parts)

    def slope(self, point: Point) -> Floats:
        return self.problem.slope(self._x(point))[point.columns]

    def hessian_times(self, point: Point, direction: Floats) -> Floats:
        x, move = self._x(point), self._x(Point(point.columns, direction))
        step = _STEP * max(1.0, float(np.abs(x).max())) / max(float(np.abs(move).max()), 1e-300)
        return (self.problem.slope(x + step * move) - self.problem.slope(x))[point.columns] / step

    def moments(self, point: Point, columns: Indices) -> Floats:
        diagonal = [row[j] for j, row in zip(columns, self._rows(point, columns), strict=True)]
        return np.array([diagonal, self.problem.slope(self._x(point))[columns]])

    def gram(self, point: Point, left: Indices | None, right: Indices) -> Floats:
        block = np.array([row[right] for row in self._rows(point, right if left is None else left)])
        return (block + block.T) / 2 if left is None else block

    def blocks(self, point: Point, columns: Indices, starts: Indices) -> Floats:
        return np.concatenate(
            [self.gram(point, None, columns[a:z]).ravel() for a, z in pairwise(starts)]
        )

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
