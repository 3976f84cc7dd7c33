"""What a solver returns."""

from dataclasses import dataclass, field
from enum import StrEnum

from psfit.comm.base import Traffic
from psfit.kernels.arrays import Floats


class Status(StrEnum):
    """Why a solver stopped. More values may be added."""

    CONVERGED = "converged"
    MAX_ITER = "max_iter"
    TIME_LIMIT = "time_limit"
    INFEASIBLE = "infeasible"


@dataclass(frozen=True)
class Step:
    """One entry of a fit's history."""

    phase: str
    seconds: float
    #: None where it is not computed, as inside the ADMM iteration.
    objective: float | None = None
    residuals: dict[str, float] = field(default_factory=dict)


@dataclass(eq=False)
class Result:
    """An answer and how it was reached.

    Ranks differ only in `device`, `timings`, `traffic`, `state`, and in `coef` where each owns
    its variables.
    """

    #: In the user's units; shapes (features, outputs) and (outputs,).
    coef: Floats = field(repr=False)
    intercept: Floats = field(repr=False)
    objective: float
    status: Status
    #: The parts that ran, joined by "+".
    method: str
    n_samples: int
    #: None unless a valid bound is known.
    lower_bound: float | None = None
    #: Entries of X that rank 0 read, as a multiple of those it holds.
    passes: float = 0.0
    #: Things that the user should act on, each with its remedy.
    warnings: list[str] = field(default_factory=list, repr=False)
    history: list[Step] = field(default_factory=list, repr=False)
    #: Seconds by phase.
    timings: dict[str, float] = field(default_factory=dict, repr=False)
    traffic: Traffic = field(default_factory=Traffic)
    #: Where this rank's X was: "cpu", or such as "cuda:0".
    device: str = "cpu"

    #: The multipliers of a coupled problem's inequalities and then its equalities.
    prices: Floats | None = field(default=None, repr=False)
    #: This rank's arrays for a warm start, from a solver that takes one.
    state: dict[str, Floats] | None = field(default=None, repr=False)

    @property
    def x(self) -> Floats:
        """The answer to a user's own problem, as a vector."""
        return self.coef[:, 0]

    @property
    def gap(self) -> float | None:
        """``(objective - lower_bound) / |objective|``, or None without a bound."""
        if self.lower_bound is None:
            return None
        return (self.objective - self.lower_bound) / abs(self.objective) if self.objective else 0.0
