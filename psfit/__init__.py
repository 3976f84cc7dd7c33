"""The best model with at most k features, on one process or across MPI ranks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from psfit._version import __version__ as __version__
from psfit.comm.launch import abort_job_on_uncaught_error, launched

if TYPE_CHECKING:
    from psfit import losses, plots, solvers
    from psfit.comm.grid import Grid
    from psfit.comm.local_agents import run_agents
    from psfit.estimators.checkpoints import Checkpoint
    from psfit.estimators.classifier import SparseClassifier
    from psfit.estimators.cox import SparseCox
    from psfit.estimators.persistence import load, save
    from psfit.estimators.regressor import SparseRegressor
    from psfit.estimators.solving import solve
    from psfit.estimators.sparsifying import sparsify
    from psfit.estimators.studies import best_subsets, fit_path, infer, selection_frequencies
    from psfit.estimators.tuned import SparseClassifierCV, SparseCoxCV, SparseRegressorCV
    from psfit.io.read import read
    from psfit.problems.aggregative import AggregativeProblem
    from psfit.problems.columns import ColumnSplitProblem
    from psfit.problems.consensus import ConsensusProblem
    from psfit.problems.coupled import CoupledProblem
    from psfit.problems.dirichlet import dirichlet_clients
    from psfit.problems.quadratic import QuadraticProblem

__all__ = [
    "AggregativeProblem",
    "Checkpoint",
    "ColumnSplitProblem",
    "ConsensusProblem",
    "CoupledProblem",
    "Grid",
    "QuadraticProblem",
    "SparseClassifier",
    "SparseClassifierCV",
    "SparseCox",
    "SparseCoxCV",
    "SparseRegressor",
    "SparseRegressorCV",
    "best_subsets",
    "dirichlet_clients",
    "fit_path",
    "infer",
    "load",
    "losses",
    "plots",
    "read",
    "run_agents",
    "save",
    "selection_frequencies",
    "solve",
    "solvers",
    "sparsify",
]

# Resolved on first use: scikit-learn alone takes a second to import.
_HOMES = {
    "AggregativeProblem": "psfit.problems.aggregative",
    "Checkpoint": "psfit.estimators.checkpoints",
    "ColumnSplitProblem": "psfit.problems.columns",
    "ConsensusProblem": "psfit.problems.consensus",
    "CoupledProblem": "psfit.problems.coupled",
    "Grid": "psfit.comm.grid",
    "QuadraticProblem": "psfit.problems.quadratic",
    "SparseClassifier": "psfit.estimators.classifier",
    "SparseClassifierCV": "psfit.estimators.tuned",
    "SparseCox": "psfit.estimators.cox",
    "SparseCoxCV": "psfit.estimators.tuned",
    "SparseRegressor": "psfit.estimators.regressor",
    "SparseRegressorCV": "psfit.estimators.tuned",
    "best_subsets": "psfit.estimators.studies",
    "dirichlet_clients": "psfit.problems.dirichlet",
    "fit_path": "psfit.estimators.studies",
    "infer": "psfit.estimators.studies",
    "load": "psfit.estimators.persistence",
    "read": "psfit.io.read",
    "run_agents": "psfit.comm.local_agents",
    "save": "psfit.estimators.persistence",
    "selection_frequencies": "psfit.estimators.studies",
    "solve": "psfit.estimators.solving",
    "sparsify": "psfit.estimators.sparsifying",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    if name in (*__all__, "torch"):  # which `import *` must not need
        return import_module(f"psfit.{name}")
    raise AttributeError(f"module 'psfit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


# A rank can fail before its first call into psfit, while the others already wait in theirs.
if launched():
    abort_job_on_uncaught_error()
