"""Solvers, to pass as an estimator's ``solver``, and what they return."""

from psfit.solvers.bicadmm.solver import BiCADMM
from psfit.solvers.result import Result, Status

__all__ = ["BiCADMM", "Result", "Status"]
