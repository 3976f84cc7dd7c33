"""A regression or classification whose columns are spread over the agents."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from psfit.comm.base import Communicator
from psfit.kernels.arrays import Floats, is_sparse
from psfit.problems.aggregative import AggregativeProblem
from psfit.problems.checks import (
    non_finite_message,
    require_choice,
    require_flag,
    require_integer,
    require_number,
)
from psfit.problems.first_pass import Specification, build_problem
from psfit.problems.losses import LOSSES
from psfit.problems.problem import Problem


@dataclass(frozen=True, eq=False)
class ColumnSplitProblem:
    """The estimators' problem, where each agent holds different columns of the same rows.

    The aggregate is the linear predictor, so messages have one number per row. ``result.x`` holds
    the coefficients of this agent's columns in their own units, and ``result.intercept`` the
    model's. The ridge acts on unit-variance columns.

    Parameters
    ----------
    X : array or sparse matrix of shape (n_samples, n_own_columns)
    y : array of shape (n_samples,)
        The same on every agent; 0 or 1 for the logistic loss.
    k : int
    budget : "shared" or "agent"
    loss : "squared" or "logistic"
    l2 : float
    fit_intercept : bool
    """

    X: Any
    y: Any
    k: int
    _: KW_ONLY
    budget: str = "shared"
    loss: str = "squared"
    l2: float = 0.0
    fit_intercept: bool = True

    def standardised(self) -> Problem:
        """This agent's columns alone, as a problem on one process."""
        require_integer("k", self.k)
        require_choice("loss", self.loss, ("squared", "logistic"))
        require_number("l2", self.l2)
        require_flag("fit_intercept", self.fit_intercept)
        X = self.X if is_sparse(self.X) else np.asarray(self.X, dtype=np.float64)
        y, loss = np.array(self.y, dtype=np.float64), LOSSES[self.loss]
        if X.ndim != 2 or y.shape != X.shape[:1]:
            raise ValueError(
                f"X must have one row for each entry of y, "
                f"but their shapes are {X.shape} and {y.shape}"
            )
        if len(bad := np.flatnonzero(~np.isfinite(y))):
            raise ValueError(non_finite_message("y", y[bad[0]], f"row {bad[0]}"))
        if loss.classifies and set(np.unique(y)) != {0, 1}:
            raise ValueError("y must hold both 0 and 1, and nothing else, for the logistic loss")
        spec = Specification(loss=loss, fit_intercept=self.fit_intercept)
        return build_problem(X, y, None, Communicator(), spec, k=self.k, l2=self.l2)

    def aggregative(self, own: Problem, n_agents: int, with_intercept: bool) -> AggregativeProblem:
        """The same problem in aggregative form; x starts with the intercept on one agent."""
        from scipy.sparse.linalg import LinearOperator

        local, n = own.local, own.n_samples
        lead = local.n_intercepts * with_intercept
        ridge = np.append(np.zeros(lead), own.ridge)

        def cost(x: Floats, eta: Floats) -> float:
            mean_loss = local.weights @ local.loss.derivatives(local.y, eta)[0]
            return float(mean_loss / n_agents + ridge @ x**2 / 2)

        def gradient(x: Floats, eta: Floats) -> tuple[Floats, Floats]:
            return ridge * x, local.weights * local.loss.derivatives(local.y, eta)[1] / n_agents

        columns = LinearOperator(
            (n, len(ridge)),
            matvec=lambda x: local.design.times(x[lead:].ravel()) + x[:lead].sum(),
            rmatvec=lambda v: np.append([v.sum()] * lead, local.design.transposed_times(v.ravel())),
            dtype=np.float64,
        )
        return AggregativeProblem(
            k=self.k,
            budget=self.budget,
            n_variables=len(ridge),
            cost=cost,
            gradient=gradient,
            contribution=columns,
            free=range(lead),
        )
