"""Agents with private objectives and one shared decision."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from psfit.comm.base import Communicator
from psfit.kernels.arrays import Floats
from psfit.kernels.lazy import cached_property
from psfit.problems.callables import checked_array, checked_call, guarded_call
from psfit.problems.checks import require_integer, require_number
from psfit.problems.convex import ConvexModel
from psfit.problems.sparsity import Sparsity, checked_sparsity


@dataclass(frozen=True, kw_only=True, eq=False)
class ConsensusProblem:
    """Minimise the sum of the agents' convex objectives over one x with at most k nonzeros.

    Each agent builds its own, either from `value`, `gradient` and `n_variables`, or from
    `variable`, `objective` and `constraints`. It is checked when it is solved, so that a fault is
    reported on every agent.

    Parameters
    ----------
    k : int or None
        The most nonzero entries, or groups; None for no limit.
    value, gradient : callables of x
        A smooth objective, defined for every x.
    n_variables : int
        The length of x.
    variable : CVXPY vector variable
        The shared x. Any other variable in the model is private to the agent.
    objective : CVXPY expression
    constraints : list of CVXPY constraints
        The model is compiled once; its parameters may change between solves.
    groups : array of shape (n_variables,), optional
        A label for each entry; k then counts groups.
    include : list of int, optional
        Entries that are always allowed. They count towards k.
    strong_convexity : float
        An m for which this agent's objective less ``(m/2) |x|^2`` is still convex, such as its
        ridge. `DiPOA` and `DiHOA` rely on it for their stronger cuts.
    """

    k: int | None
    n_variables: int | None = None
    value: Callable[[Floats], float] | None = None
    gradient: Callable[[Floats], Floats] | None = None
    variable: Any = None
    objective: Any = None
    constraints: Sequence[Any] = ()
    groups: Any = None
    include: Sequence[int] = ()
    strong_convexity: float = 0.0

    @property
    def smooth(self) -> bool:
        """Whether it is given by callables."""
        return self.variable is None and self.objective is None

    @cached_property
    def model(self) -> ConvexModel:
        """The compiled CVXPY model."""
        return ConvexModel(self.objective, self.constraints, [self.variable])

    def agreed_sparsity(self, comm: Communicator) -> Sparsity:
        """Check the problem on every agent, and return the set that x lies in. Collective."""
        with comm.agreed():
            require_number("strong_convexity", self.strong_convexity)
            sparsity = checked_sparsity(self.k, self._checked_size(), self.groups, self.include)
        comm.require_same(
            {
                "the kind of objective": "callables" if self.smooth else "CVXPY",
                "the number of variables": len(sparsity.columns),
                "k": self.k,
                "groups and include": (
                    sparsity.n_forced,
                    sparsity.columns.tolist(),
                    sparsity.starts.tolist(),
                ),
            }
        )
        return sparsity

    def evaluate(self, x: Floats) -> tuple[float, Floats]:
        """A smooth objective's value and gradient. Overflow far from zero gives infinity."""
        assert self.value is not None
        value = guarded_call("value", self.value, x)
        if x.any() and np.ndim(value) == 0 and value == np.inf:
            return np.inf, np.zeros(len(x))
        return float(checked_array("value", value, ())), self.slope(x)

    def slope(self, x: Floats) -> Floats:
        """A smooth objective's gradient."""
        assert self.gradient is not None
        return checked_call("gradient", self.gradient, x.shape, x)

    def _checked_size(self) -> int:
        forms = "either value, gradient and n_variables, or variable and objective"
        if self.smooth:
            if not (callable(self.value) and callable(self.gradient)) or self.constraints not in (
                (),
                [],
            ):
                raise ValueError(
                    f"ConsensusProblem needs {forms}; only the latter take constraints"
                )
            require_integer("n_variables", self.n_variables, least=1)
            assert self.n_variables is not None
            return self.n_variables
        if self.value or self.gradient or self.n_variables not in (None, self.model.size):
            raise ValueError(f"ConsensusProblem needs {forms}, and not both")
        return self.model.size
