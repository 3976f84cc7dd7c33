"""Row sums of a quadratic whose Gram matrix is known, so that no row is read."""

from typing import Any

import numpy as np

from psfit.comm.coordinator import Coordinator
from psfit.kernels.arrays import Floats, Indices
from psfit.problems.problem import ProblemSummary
from psfit.solvers.sums.local import Point


class GramSums(Coordinator):
    """Answers as all ranks' `LocalSums` would together. Other requests go to the `ranks`."""

    def __init__(self, problem: ProblemSummary, ranks: Coordinator) -> None:
        assert problem.gram is not None
        self._gram, self._problem, self._ranks = problem.gram, problem, ranks
        own = self.newton_terms, self.expansion, self.hessian_rows, self.gradient_on
        self._routines = {each.__name__: each for each in (*own, self.gradients, self.gram)}

    def sum(self, name: str, *args: Any) -> Floats:
        own = self._routines.get(name)
        return own(*args) if own else self._ranks.sum(name, *args)

    def announce(self, name: str, *args: Any) -> None:
        """There are no rows to make ready."""

    def together(self, name: str, *args: Any) -> Any:
        return self._ranks.together(name, *args)

    def newton_terms(self, point: Point, n_hessians: int) -> Floats:
        block, at_zero = self.gram(point, point.columns), self._problem.null_gradient[point.columns]
        gradient = at_zero + block @ point.theta
        value = self._problem.null_objective + (at_zero + gradient) @ point.theta / 2
        return np.concatenate([[value], gradient, block.ravel()[: n_hessians * block.size]])

    def expansion(self, point: Point, columns: Indices, starts: Indices) -> Floats:
        sizes = np.diff(starts)
        within = np.minimum(
            starts[:-1].repeat(sizes) + np.arange(sizes.max())[:, None], starts[-1] - 1
        )
        blocks = self._gram[columns[within], columns]
        return np.vstack([self.gradient_on(point, columns), np.zeros(len(columns)), blocks])

    def hessian_rows(self, point: Point, left: Indices | None, columns: Indices) -> Floats:
        return self._gram[np.ix_(columns if left is None else left, columns)]

    def gram(self, point: Point, columns: Indices) -> Floats:
        return self.hessian_rows(point, None, columns)

    def gradient_on(self, point: Point, columns: Indices) -> Floats:
        return self.gradients([point])[0, columns]

    def gradients(self, points: list[Point]) -> Floats:
        products = [point.theta @ self._gram[point.columns] for point in points]
        return self._problem.null_gradient + np.array(products)
