"""What a solver returns."""

import copy
from dataclasses import dataclass, field, replace
from enum import StrEnum

import numpy as np

from psfit.comm.base import Traffic
from psfit.kernels.arrays import TIE, Floats, Indices
from psfit.solvers.summary import Summarised, Summary

#: A model is called optimal when no other can be better by more than this share.
DEFAULT_GAP = 1e-4
# Below this share of the rounding in a bound, residuals are themselves the rounding of y.
_PERFECT = 1e-11


class Status(StrEnum):
    """Why a solver stopped. More values may be added."""

    OPTIMAL = "optimal"
    CONVERGED = "converged"
    MAX_ITER = "max_iter"
    TIME_LIMIT = "time_limit"
    NODE_LIMIT = "node_limit"
    INTERRUPTED = "interrupted"
    INFEASIBLE = "infeasible"


@dataclass(frozen=True)
class Step:
    """One entry of a fit's history."""

    phase: str
    seconds: float
    #: None where it is not computed, as inside the ADMM iteration.
    objective: float | None = None
    residuals: dict[str, float] = field(default_factory=dict)
    #: Only while a proof is under way.
    lower_bound: float | None = None


def relative_gap(objective: float, bound: float) -> float:
    """``(objective - bound) / |objective|``."""
    if objective == bound:
        return 0.0
    return (objective - bound) / abs(objective) if objective else np.inf


@dataclass(eq=False, repr=False)
class Result(Summarised):
    """An answer and how it was reached.

    Ranks differ only in `device`, `timings`, `phases`, `energy`, `traffic`, `state`, and in `coef`
    where each owns its variables.
    """

    #: In the user's units; shapes (features, outputs) and (outputs,).
    coef: Floats
    intercept: Floats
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
    warnings: list[str] = field(default_factory=list)
    history: list[Step] = field(default_factory=list)
    #: Seconds of "reading", "compute", "transfer", "communication" and "waiting".
    timings: dict[str, float] = field(default_factory=dict)
    #: Seconds in each part of the method.
    phases: dict[str, float] = field(default_factory=dict)
    #: Joules used meanwhile by the whole host's "cpu" and by this rank's "gpu"; None if unknown.
    energy: dict[str, float | None] = field(default_factory=dict)
    traffic: Traffic = field(default_factory=Traffic)
    #: Where this rank's X was: "cpu", or such as "cuda:0".
    device: str = "cpu"

    #: The multipliers of a coupled problem's inequalities and then its equalities.
    prices: Floats | None = None
    #: This rank's arrays for a warm start, from a solver that takes one.
    state: dict[str, Floats] | None = None
    #: The nodes that a solver with a proof examined.
    nodes: int = 0
    #: The ordinal loss's thresholds, or the negative binomial's dispersion.
    parameters: Floats | None = None

    @property
    def x(self) -> Floats:
        """The answer to a user's own problem, as a vector."""
        return self.coef[:, 0]

    @property
    def gap(self) -> float | None:
        """``(objective - lower_bound) / |objective|``, or None without a bound."""
        return None if self.lower_bound is None else relative_gap(self.objective, self.lower_bound)

    def bound_by(
        self, bound: float, rounding: float, least: float, gap: float = DEFAULT_GAP
    ) -> None:
        """Take a bound that is valid up to `rounding`, and become optimal if it is within `gap`.

        No objective is below `least`. A fit that is perfect has no relative gap, and is optimal.
        """
        if not bound > -np.inf:
            return
        size = abs(self.objective)
        tied = bound >= self.objective - 2 * (TIE * size + rounding)
        if tied and (rounding <= TIE * size or size <= _PERFECT * rounding):
            self.lower_bound = float(self.objective)
        else:
            self.lower_bound = float(
                min(max(min(bound, self.objective) - rounding, least), self.objective)
            )
        if relative_gap(self.objective, self.lower_bound) <= gap:
            self.status = Status.OPTIMAL

    def summary(self) -> Summary:
        """How the fit went, to print or to show in a notebook."""
        facts = {
            "objective": f"{self.objective:.8g}",
            "bound": self._about_bound(),
            "status": f"{self.status}, in {sum(self.timings.values()):.2f} s on {self.device}",
            "method": self.method,
        }
        if self.traffic.rounds:
            facts["traffic"] = f"{self.traffic.bytes:,} bytes in {self.traffic.rounds:,} rounds"
        if clients := self.traffic.levels.get("clients"):
            facts["clients"] = f"{clients.bytes:,} bytes in {clients.rounds:,} rounds"
        if self.warnings:
            facts["warnings"] = " ".join(self.warnings)
        return Summary(
            f"{np.count_nonzero(self.coef.any(axis=1))} of {len(self.coef)} nonzero", facts=facts
        )

    def _about_bound(self) -> str:
        if self.lower_bound is None:
            return "none is known"
        nodes = f", after {self.nodes:,} node{'s' * (self.nodes > 1)}" if self.nodes else ""
        return f"{self.lower_bound:.8g}, a gap of {self.gap:.3%}{nodes}"


@dataclass(frozen=True, eq=False)
class Compact:
    """A result without its zero coefficients or its history, so that a path can hold many."""

    #: The nonzero rows of `coef`, and how many rows it has.
    rows: Indices
    size: int
    result: Result

    @classmethod
    def of(cls, result: Result) -> "Compact":
        rows, short = np.flatnonzero(result.coef.any(axis=1)), copy.copy(result)
        short.coef, short.history = result.coef[rows], []
        return cls(rows, len(result.coef), short)

    def whole(self) -> Result:
        """The result with every coefficient."""
        coef = np.zeros((self.size, self.result.coef.shape[1]))
        coef[self.rows] = self.result.coef
        return replace(self.result, coef=coef)
