"""The Bi-cADMM solver: its settings, and the route through its parts."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from psfit.comm.base import Communicator
from psfit.problems.checks import require_choice, require_flag, require_integer, require_number
from psfit.problems.consensus import ConsensusProblem
from psfit.problems.problem import Problem, ProblemSummary
from psfit.solvers.bicadmm.iteration import Schedule, State
from psfit.solvers.bicadmm.on_data import Parts, Run, nothing_to_choose
from psfit.solvers.bicadmm.user_problem import ConvexRun, solve_smooth
from psfit.solvers.driver import Driver
from psfit.solvers.result import Result
from psfit.solvers.search.search import can_swap


@dataclass(frozen=True, kw_only=True)
class BiCADMM:
    """Bi-linear consensus ADMM on a working set, followed by exact swaps and perturbation.

    ``solver="bicadmm"`` is ``BiCADMM()`` and ``solver="auto"`` is ``BiCADMM(route="auto")``.

    Parameters
    ----------
    route : "consensus" or "auto"
        "consensus" iterates across the ranks: a local proximal step, one all-reduce and the
        bilinear step. "auto" iterates on the working set's Gram block, which costs no messages.
        Since perturbation finds what the iteration would, "auto" then leaves it out, unless
        `perturb` is off or one of the iteration's own settings is given.
    working_set : bool
        Iterate on the most promising columns, and add others as they are found to help.
    swaps : bool
        Swap features in and out, from the ADMM's support and from forward selection.
    perturb : bool
        Look beyond the swaps' local optimum, for as long as ``effort`` allows, and for a lower
        bound if one is cheap. Needs `swaps`.
    rho_c, rho_b : float, optional
        The first consensus and bilinear penalties. By default they follow the loss's curvature.
    adapt : bool
        Let the penalties change as it iterates.
    tol : float
        Bound on the relative consensus, dual and bilinear residuals. The coefficients come from an
        exact refit, so it affects only the support.
    max_iter : int
        Iterations allowed in each run of the ADMM. Running out of them warns.
    callback : callable, optional
        Called with the state (iteration, x, z, u, s, t, v, rho_c, rho_b) after each iteration, on
        each rank that iterates. It is not saved with a model.
    """

    route: str = "consensus"
    working_set: bool = True
    swaps: bool = True
    perturb: bool = True
    rho_c: float | None = None
    rho_b: float | None = None
    adapt: bool = True
    tol: float = 1e-3
    max_iter: int = 2000
    callback: Callable[[State], None] | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        require_choice("route", self.route, ("consensus", "auto"))
        for name in ("working_set", "swaps", "perturb", "adapt"):
            require_flag(name, getattr(self, name))
        for name in ("rho_c", "rho_b"):
            if getattr(self, name) is not None:
                require_number(name, getattr(self, name), positive=True)
        require_number("tol", self.tol)
        require_integer("max_iter", self.max_iter, least=1)
        if self.perturb and not self.swaps:
            raise ValueError("perturb=True needs swaps=True; pass perturb=False as well")

    @classmethod
    def bare(cls, **settings: Any) -> "BiCADMM":
        """The published iteration alone, on all columns; ``adapt=False`` fixes its penalties."""
        return cls(working_set=False, swaps=False, perturb=False, **settings)

    def solve(self, problem: Any, comm: Communicator, driver: Driver) -> Result:
        """The same result on every rank. Collective."""
        if isinstance(problem, ProblemSummary):
            return self._run(problem, comm, driver).solve()
        if not isinstance(problem, ConsensusProblem):
            raise TypeError(f"BiCADMM cannot solve a {type(problem).__name__}")
        if problem.smooth:
            return solve_smooth(self, self._schedule(), problem, comm, driver)
        return ConvexRun(self, self._schedule(), problem, comm, driver).solve()

    def _schedule(self) -> Schedule:
        return Schedule(self.rho_c, self.rho_b, self.adapt, self.tol, self.max_iter, self.callback)

    def _run(self, problem: ProblemSummary, comm: Communicator, driver: Driver) -> Run:
        swaps = self.swaps and can_swap(problem)
        on_gram = self.route == "auto" and swaps
        asked = self._schedule() != _USUAL
        admm = not (on_gram and self.perturb) or asked
        on_gram |= not isinstance(problem, Problem)
        parts = Parts(
            self.working_set, admm, on_gram, swaps, swaps and self.perturb, may_copy_rows(self)
        )
        return Run(self, self._schedule(), parts, problem, comm, driver)


_USUAL = BiCADMM()._schedule()


def may_copy_rows(solver: Any) -> bool:
    """Whether ranks may get each other's rows. A method that iterates by consensus never does."""
    return (
        type(solver) is BiCADMM and solver.route == "auto" and solver.swaps and not solver.callback
    )


def run_of_paths(solver: Any, problem: Problem, comm: Communicator, driver: Driver) -> Run | None:
    """A run whose sizes share one search, if the solver is a `BiCADMM` that has swaps to make."""
    # The shared search bypasses `solve`, so a subclass that has its own fits each size apart.
    own = isinstance(solver, BiCADMM) and type(solver).solve is BiCADMM.solve
    if not (own and solver.swaps and can_swap(problem)) or nothing_to_choose(problem):
        return None
    return solver._run(problem, comm, driver)
