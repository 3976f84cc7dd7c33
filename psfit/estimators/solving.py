"""Solving the problems that users state themselves."""

import warnings
from typing import Any

from psfit.comm.mpi import connect
from psfit.estimators.settings import SOLVERS
from psfit.io.progress import progress_for, showing
from psfit.kernels import threads
from psfit.problems.aggregative import AggregativeProblem
from psfit.problems.checks import require_choice, require_integer, require_number
from psfit.problems.columns import ColumnSplitProblem
from psfit.problems.consensus import ConsensusProblem
from psfit.problems.coupled import CoupledProblem
from psfit.problems.quadratic import QuadraticProblem
from psfit.solvers import (
    AggregativeAL,
    BiCADMM,
    BranchAndBound,
    DiHOA,
    DiPOA,
    HybridADMM,
    Result,
    TrackingAL,
)
from psfit.solvers.driver import Control, Driver
from psfit.solvers.meter import Meter
from psfit.solvers.search.constants import EFFORTS

# The solvers that can take each kind of problem; the first is the default.
_ABLE: dict[type, tuple[type, ...]] = {
    ConsensusProblem: (BiCADMM, TrackingAL, HybridADMM, DiPOA, DiHOA),
    AggregativeProblem: (AggregativeAL,),
    ColumnSplitProblem: (AggregativeAL,),
    CoupledProblem: (HybridADMM,),
    QuadraticProblem: (BiCADMM, BranchAndBound),
}


def solve(
    problem: Any,
    solver: Any = "auto",
    *,
    comm: Any = None,
    effort: str = "normal",
    time_limit: float | None = None,
    warm_start: Result | None = None,
    random_state: int = 0,
    verbose: bool = False,
) -> Result:
    """Solve a problem, of which each rank or agent may bring its own part. Collective.

    Parameters
    ----------
    problem : QuadraticProblem, ConsensusProblem, or one of the other problem classes
    solver : "auto", "exact", "bicadmm", "tracking", "dipoa", "dihoa" or a `psfit.solvers` object
        "auto" is the swap search for a quadratic, which "exact" proves. It is `BiCADMM` for
        consensus, `HybridADMM` for a coupling, and else `AggregativeAL`.
    comm : None, "world", an mpi4py communicator, or the one from `run_agents`
    warm_start : Result, optional
        This agent's result from an earlier run of `HybridADMM` on a problem of the same size.
    effort, time_limit, random_state, verbose
        As for `SparseRegressor`.

    Returns
    -------
    Result
        With the answer in `x`. Check `status`: an infeasible problem warns, and does not raise.
    """
    meter = Meter(ranks := connect(comm))
    with ranks.agreed():
        solver = _solver_for(problem, solver)
        require_choice("effort", effort, EFFORTS)
        require_integer("random_state", random_state)
        if time_limit is not None:
            require_number("time_limit", time_limit, positive=True)
        if warm_start is not None and not (
            isinstance(solver, HybridADMM) and isinstance(warm_start, Result)
        ):
            raise ValueError("warm_start must be an earlier Result, and only HybridADMM takes one")
    shared = {
        "the kind of problem": type(problem).__name__,
        "solver": repr(solver),
        "effort": effort,
    }
    ranks.require_same({**shared, "random_state": random_state})
    progress = progress_for(verbose) if ranks.rank == 0 else None
    state = None if warm_start is None else warm_start.state
    driver = Driver(Control(effort, random_state, time_limit, progress=progress, state=state))
    with threads.limit(threads.default_count(ranks.share_of_cores())), showing(driver):
        if isinstance(problem, QuadraticProblem):
            problem = problem.scaled(ranks)
        result: Result = solver.solve(problem, ranks, driver)
    meter.stamp(result, driver.phases)
    for message in result.warnings:
        from sklearn.exceptions import ConvergenceWarning

        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return result


def _solver_for(problem: Any, solver: Any) -> Any:
    able = next((solvers for kind, solvers in _ABLE.items() if isinstance(problem, kind)), None)
    if able is None:
        raise TypeError(
            f"problem must be one of {', '.join(kind.__name__ for kind in _ABLE)}, "
            f"not {problem!r:.60}"
        )
    if isinstance(solver, str):
        require_choice("solver", solver, SOLVERS)
        default = solver == "auto" and not isinstance(problem, QuadraticProblem)
        solver = able[0]() if default else SOLVERS[solver]
    if not isinstance(solver, able):
        names = " or ".join(kind.__name__ for kind in able)
        raise ValueError(
            f"solver {type(solver).__name__} cannot solve a {type(problem).__name__}: use {names}"
        )
    return solver
