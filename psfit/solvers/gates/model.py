"""A linear model with a gate on each group of coefficients that is free to leave."""

import numpy as np

from psfit.kernels.arrays import Floats, Indices
from psfit.problems.problem import Problem
from psfit.solvers.gates import gates


class GatedModel:
    """Weights are the intercepts, then the columns of the sparsity set; the first have no gate."""

    def __init__(self, problem: Problem, curvature: float) -> None:
        self._sparsity = sparsity = problem.sparsity
        self._intercepts, self._lead = problem.null_theta, len(problem.null_theta)
        self._free = sparsity.restrict(np.arange(sparsity.n_forced, len(sparsity)))
        self.n_gates, self.budget = len(self._free), sparsity.k - sparsity.n_forced
        self.n_ungated = self._lead + int(sparsity.starts[sparsity.n_forced])
        self.ridge = problem.ridge_in_theta(sparsity.columns)
        self.curvature = curvature + float(np.median(problem.ridge[sparsity.columns]))
        #: For each gate, the length of its gradient without features.
        self.first_slopes = self._free.lengths(problem.null_gradient[self._free.columns])
        #: A typical coefficient: that of one of the best k columns, each taken alone.
        slopes = np.sort(np.abs(problem.null_gradient[sparsity.columns]))[-sparsity.k :]
        self.scale = float(np.sqrt(np.mean(slopes**2))) / self.curvature
        self._first = -problem.null_gradient[sparsity.columns] / (slopes.max(initial=0) or 1)

    def start(self) -> Floats:
        """The weights of the model without features."""
        return np.append(self._intercepts, np.zeros(len(self._sparsity.columns)))

    def spread(self, by_gate: Floats) -> Floats:
        """Each weight's gate."""
        own = np.repeat(by_gate, self._free.sizes) if self._free.grouped else by_gate
        return np.append(np.ones(self.n_ungated), own)

    def by_gate(self, values: Floats) -> Floats:
        """The sum of `values` over each gate's weights."""
        return self._free.totals(values[self.n_ungated :])

    def places(self, chosen: Indices) -> Indices:
        """Of the weights without a gate, and those of these gates."""
        return np.append(np.arange(self.n_ungated), self.n_ungated + self._free.entries(chosen))

    def clipped(self, weights: Floats) -> Floats:
        """Within the bounds."""
        return np.append(weights[: self._lead], self._sparsity.clipped(weights[self._lead :]))

    def strengths(self, weights: Floats, logits: Floats) -> Floats:
        """For each gate, the length of its weights times its activity."""
        return np.sqrt(self.by_gate(weights * weights)) * gates.activity(logits)

    def support(self, weights: Floats, logits: Floats) -> Indices:
        """The ids of the forced groups and of the strongest others, exactly k in all."""
        expected = weights * self.spread(gates.activity(logits))
        # Gates that are still alike, after few rounds or none, go by the first gradient.
        expected = (
            expected[self._lead :] * (1 + 1e-3 * np.abs(self._first))
            + 1e-9 * self.scale * self._first
        )
        return self._sparsity.ids[self._sparsity.largest(expected)]
