"""Agents with private decisions that share resources."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from psfit.kernels.arrays import Floats, Mask
from psfit.kernels.lazy import cached_property
from psfit.problems.convex import ConvexModel


@dataclass(frozen=True, kw_only=True, eq=False)
class CoupledProblem:
    """Minimise the sum of the agents' convex objectives, each over its own variables, subject to::

        sum_i inequality_i <= limit        sum_i equality_i == demand

    Each agent builds its own. The model is compiled once, and its parameters may change between
    solves. The answer is left in its CVXPY variables.

    Parameters
    ----------
    variable : CVXPY variable
        What ``result.x`` reports.
    objective : CVXPY expression
    constraints : list of CVXPY constraints
        The agent's own.
    inequality, equality : affine CVXPY expressions, optional
        The agent's terms of the two sums; at least one is needed.
    limit, demand : arrays or CVXPY parameters
        The right-hand sides, the same on every agent; 0 by default. A limit may be infinite.
    """

    variable: Any
    objective: Any
    constraints: Sequence[Any] = ()
    inequality: Any = None
    limit: Any = None
    equality: Any = None
    demand: Any = None

    @cached_property
    def model(self) -> ConvexModel:
        """The compiled CVXPY model, whose shared vector is the inequality and then the equality."""
        terms = [term for term in (self.inequality, self.equality) if term is not None]
        if not terms:
            raise ValueError("CoupledProblem needs an inequality or an equality")
        return ConvexModel(self.objective, self.constraints, terms, reported=self.variable)


def right_side(problem: CoupledProblem) -> tuple[Floats, Mask]:
    """The bound of each coupling row, and whether the row is an inequality."""
    bounds, kinds = [], []
    for name, term, bound in (
        ("limit", problem.inequality, problem.limit),
        ("demand", problem.equality, problem.demand),
    ):
        if term is None and bound is not None:
            raise ValueError(
                f"{name} has no term: limit goes with inequality, and demand with equality"
            )
        if term is not None:
            values = np.asarray(
                0.0 if bound is None else getattr(bound, "value", bound), dtype=np.float64
            )
            allowed = np.isfinite(values) | ((values == np.inf) & (name == "limit"))
            if values.shape not in ((), term.shape) or not allowed.all():
                raise ValueError(f"{name} must be finite, and a number or of shape {term.shape}")
            bounds.append(np.broadcast_to(values, term.shape).ravel())
            kinds.append(np.full(term.size, name == "limit"))
    return np.concatenate(bounds), np.concatenate(kinds)
