"""Agents with private decisions whose costs depend on one aggregate."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from psfit.kernels.arrays import Floats
from psfit.problems.callables import checked_array, checked_call, guarded_call
from psfit.problems.checks import require_choice, require_integer
from psfit.problems.sparsity import Sparsity, checked_sparsity


@dataclass(frozen=True, kw_only=True, eq=False)
class AggregativeProblem:
    """Minimise ``sum_i cost_i(x_i, s)``, where ``s = sum_i contribution_i(x_i)``, with sparse x.

    Each agent builds its own, and owns its x. The total cost must be smooth and convex, and
    defined for every s, since the agents only have estimates of it.

    Parameters
    ----------
    k : int
        The most nonzero entries, or groups: of this agent, or of all of them together.
    budget : "shared" or "agent"
    n_variables : int
        The length of this agent's x.
    cost : callable (x, s) -> float
    gradient : callable (x, s) -> (gradient in x, gradient in s)
    contribution : matrix of shape (len(s), n_variables), or callable x -> vector
    jacobian : callable x -> matrix of shape (len(s), n_variables)
        Needed if `contribution` is a callable.
    bounds : (lower, upper), optional
        Numbers or arrays. They must allow zero, except on `free` entries.
    groups : array of shape (n_variables,), optional
        A label for each entry; k then counts groups. Groups do not span agents.
    free : list of int, optional
        Entries that may always be nonzero, and do not count towards k.
    """

    k: int
    n_variables: int
    cost: Callable[[Floats, Floats], float]
    gradient: Callable[[Floats, Floats], tuple[Floats, Floats]]
    contribution: Any
    jacobian: Callable[[Floats], Any] | None = None
    budget: str = "shared"
    bounds: tuple[Any, Any] = (-np.inf, np.inf)
    groups: Any = None
    free: Sequence[int] = ()


class Agent:
    """One agent's checked view of an `AggregativeProblem`."""

    def __init__(self, problem: AggregativeProblem) -> None:
        require_integer("k", problem.k)
        require_integer("n_variables", problem.n_variables)
        require_choice("budget", problem.budget, ("shared", "agent"))
        self.problem, size = problem, problem.n_variables
        everything = checked_sparsity(None, size, problem.groups, problem.free, "free")
        #: The groups that count towards k.
        self.counted: Sparsity = everything.restrict(
            np.arange(everything.n_forced, len(everything))
        )
        try:
            self.lower, self.upper = (
                np.broadcast_to(np.asarray(b, float), size) for b in problem.bounds
            )
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"bounds must be a pair of numbers or of arrays of length {size}"
            ) from error
        counted = self.counted.columns
        if (
            not (self.lower <= self.upper).all()
            or (self.lower[counted] > 0).any()
            or (self.upper[counted] < 0).any()
        ):
            raise ValueError(
                "bounds must have lower <= upper, and allow zero except on free entries"
            )
        self.origin = np.clip(np.zeros(size), self.lower, self.upper)

        self._matrix = None
        if callable(problem.contribution) and not hasattr(problem.contribution, "shape"):
            if not callable(problem.jacobian):
                raise ValueError("a callable contribution needs a jacobian")
            self.width = np.size(guarded_call("contribution", problem.contribution, self.origin))
        else:
            matrix = problem.contribution
            self._matrix = (
                matrix if hasattr(matrix, "shape") else np.asarray(matrix, dtype=np.float64)
            )
            if len(self._matrix.shape) != 2 or self._matrix.shape[1] != size:
                raise ValueError(
                    f"contribution must be a matrix with {size} columns, or a callable"
                )
            self.width = self._matrix.shape[0]

    def contribution(self, x: Floats) -> Floats:
        """The agent's term of s."""
        if self._matrix is None:
            return checked_call("contribution", self.problem.contribution, (self.width,), x)
        return checked_array("contribution", self._matrix @ x, (self.width,))

    def jacobian(self, x: Floats) -> Any:
        """The contribution's derivative, shape (len(s), len(x))."""
        if self._matrix is not None:
            return self._matrix
        assert self.problem.jacobian is not None
        return checked_call("jacobian", self.problem.jacobian, (self.width, len(x)), x)

    def cost(self, x: Floats, s: Floats) -> float:
        """The agent's own cost."""
        return float(checked_call("cost", self.problem.cost, (), x, s))

    def gradient(self, x: Floats, s: Floats) -> tuple[Floats, Floats]:
        """The gradients of the agent's own cost, in x and in s."""
        pair = guarded_call("gradient", self.problem.gradient, x, s)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ValueError(
                "the problem's gradient must return a pair: the gradients in x and in s"
            )
        return checked_array("gradient in x", pair[0], x.shape), checked_array(
            "gradient in s", pair[1], s.shape
        )
