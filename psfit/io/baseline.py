"""A Cox model's baseline hazard, the curves that follow from it, and its JSON."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from psfit.io.new_rows import among_levels
from psfit.io.table import Column
from psfit.kernels.arrays import LARGEST_EXPONENT, Floats, Indices

NO_BASELINE = (
    "has no baseline hazard, since it is infeasible, a fold's draft, or from an earlier release"
)


@dataclass(frozen=True, eq=False)
class Baseline:
    """A row with the score eta has the hazard ``hazards * exp(eta - score)`` at the `times`.

    Where a method takes scores, they include any offset, and NaN gives NaN. `strata` are positions
    among the `labels`. With `entry`, each row is known to have lasted until then.
    """

    #: The mean score of the fitted rows. At a score of zero the hazards might overflow.
    score: float
    #: The event times of one stratum after another; `starts` has where each begins, and the end.
    times: Floats
    hazards: Floats
    starts: Indices
    #: The strata, or None without any; and the column that the command read them from.
    labels: list[str] | None = None
    column: str | None = None

    def strata_of(self, column: Column) -> Indices:
        """Each row's position among the labels; -1 if it is missing."""
        assert self.labels is not None
        text = among_levels(column, self.labels)
        if new := text.present() - set(self.labels):
            raise ValueError(
                f"the stratum {min(new)!r:.60} has no baseline hazard, since the fit had only "
                f"{self.labels!r:.200}"
            )
        return text.recoded(self.labels)

    def cumulative_hazards(
        self, scores: Floats, strata: Indices, times: Floats, entry: Floats | None = None
    ) -> Floats:
        """Up to and including each time, as (rows, times)."""
        curves = np.empty((len(scores), len(times)))
        for rows, steps, totals, spent in self._by_stratum(strata, entry):
            curves[rows] = totals[np.searchsorted(steps, times, side="right")]
            if entry is not None:
                curves[rows] = np.maximum(curves[rows] - spent[:, None], 0)
        curves *= self._ratios(scores)[:, None]
        return curves

    def medians(self, scores: Floats, strata: Indices, entry: Floats | None = None) -> Floats:
        """The first time at which each row's survival is 1/2 or less; infinity if there is none."""
        needed, medians = np.log(2) / self._ratios(scores), np.empty(len(scores))
        for rows, steps, totals, spent in self._by_stratum(strata, entry):
            level = np.maximum(spent + needed[rows], np.nextafter(spent, np.inf))
            medians[rows] = np.append(steps, np.inf)[np.searchsorted(totals[1:], level)]
        return np.where(np.isnan(scores), np.nan, medians)

    def as_json(self) -> dict[str, Any]:
        """docs/formats.md describes it."""
        parts = (np.split(values, self.starts[1:-1]) for values in (self.times, self.hazards))
        labels: list[Any] = [None] if self.labels is None else self.labels
        strata = [
            {"label": label, "times": times.tolist(), "hazards": hazards.tolist()}
            for label, times, hazards in zip(labels, *parts, strict=True)
        ]
        return {"score": self.score, "column": self.column, "strata": strata}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Baseline":
        """The inverse of `as_json`, which raises a ValueError for what that cannot have written."""
        strata, score, column = stored["strata"], float(stored["score"]), stored["column"]
        pairs = [np.array([each["times"], each["hazards"]], np.float64) for each in strata]
        times, hazards = joined = np.hstack(pairs)
        if not (joined.ndim == 2 and np.isfinite(np.append(joined, score)).all()):
            raise ValueError("the baseline must hold finite numbers")
        if (hazards < 0).any() or any((np.diff(own) <= 0).any() for own, _ in pairs):
            raise ValueError("the baseline needs ascending times, and no negative hazard")
        labels = [each["label"] for each in strata]
        return cls(
            score,
            times,
            hazards,
            np.cumsum([0, *(pair.shape[1] for pair in pairs)]),
            None if labels == [None] else list(map(str, labels)),
            None if column is None else str(column),
        )

    def _ratios(self, scores: Floats) -> Floats:
        return np.exp(np.clip(scores - self.score, -LARGEST_EXPONENT, LARGEST_EXPONENT))

    def _by_stratum(
        self, strata: Indices, entry: Floats | None
    ) -> Iterator[tuple[Indices, Floats, Floats, Floats]]:
        """Its rows, its times, its cumulative hazard from 0 on, and that at each row's entry."""
        order = np.argsort(strata, kind="stable")
        present, firsts = np.unique(strata[order], return_index=True)
        for stratum, rows in zip(present, np.split(order, firsts)[1:], strict=True):
            own = slice(*self.starts[stratum : stratum + 2])
            steps, totals = self.times[own], np.append(0.0, np.cumsum(self.hazards[own]))
            since = np.full(len(rows), -np.inf) if entry is None else entry[rows]
            yield rows, steps, totals, totals[np.searchsorted(steps, since, side="right")]
