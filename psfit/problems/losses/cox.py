"""Cox's partial likelihood, with risk sets that span ranks.

A step is a time at which someone in a stratum has the event. Ranks add up vectors over the steps,
and the arithmetic on them runs on the host.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from psfit.comm.base import Communicator
from psfit.kernels.arrays import LARGEST_EXPONENT, Floats, Indices
from psfit.kernels.device import device_of
from psfit.kernels.host import Device
from psfit.problems.checks import require_choice
from psfit.problems.losses.base import BuiltInLoss, Terms
from psfit.problems.losses.runs import Runs, membership

# Columns are made dense in batches of about this many entries on all ranks together.
_BATCH_ENTRIES = 1 << 21


class Cox(BuiltInLoss):
    """Minus the log partial likelihood, less its least possible value. y is 1 for an event."""

    name = "cox"
    separable, may_diverge = False, True

    def __init__(
        self, ties: str = "breslow", times: Any = None, strata: Any = None, entry: Any = None
    ) -> None:
        require_choice("ties", ties, ("breslow", "efron"))
        self.ties, self._rows = ties, (times, strata, entry)
        self._sets: RiskSets

    @property
    def sets(self) -> "RiskSets":
        """Those of a `prepared` loss."""
        return self._sets

    def of_all_rows(self, comm: Communicator) -> "Cox":
        """The loss of a process that holds every rank's rows, in order. Collective."""
        columns = zip(*comm.collect(self._rows), strict=True)
        return Cox(self.ties, *(None if x[0] is None else np.concatenate(x) for x in columns))

    def prepared(self, y: Floats, weights: Floats, comm: Communicator) -> "Cox":
        ready = Cox(self.ties, *self._rows)
        dies = (y > 0) & (weights > 0)
        ready._sets = RiskSets(*self._rows, dies, weights, self.ties == "efron", comm)
        return ready

    def terms(self, y: Floats, eta: Floats, weights: Floats) -> Terms:
        device, sets = device_of(eta), self.sets
        eta = np.clip(device.get(eta), -LARGEST_EXPONENT, LARGEST_EXPONENT)
        hazards = sets.weights * np.exp(eta)
        at_risk, dying = (total[sets.step_of, 0] for total in sets.totals(hazards[:, None]))
        denominators = at_risk - sets.gone * dying
        least = (1 - sets.gone) * sets.deaths[sets.step_of]
        logs = sets.by_step(sets.mass * np.log(denominators / least)) / sets.deaths
        value = sets.own_deaths @ logs - sets.died @ eta
        first, second = sets.mass / denominators, sets.mass / denominators**2
        diagonal = (
            hazards
            * sets.spread(*(sets.by_step(first * sets.gone**i)[:, None] for i in (0, 1)))[:, 0]
        )
        sums = [sets.by_step(second * sets.gone**power)[:, None] for power in (0, 1, 2)]
        curvature = RiskCurvature(sets, hazards, diagonal, sums, device)
        return device.put(np.float64(value)), device.put(diagonal - sets.died), curvature


class RiskSets:
    """Who is at risk at each step: the rows of its stratum with ``entry < step <= time``.

    A step has one term in the likelihood under Breslow's rule. Under Efron's it has one for each
    death, with the share `gone` of the dying already out of the risk set.
    """

    def __init__(
        self,
        times: Floats,
        strata: Indices,
        entry: Floats | None,
        dies: np.ndarray,
        weights: Floats,
        efron: bool,
        comm: Communicator,
    ) -> None:
        def everywhere(values: np.ndarray) -> np.ndarray:
            return np.unique(np.concatenate(comm.collect(np.unique(values[dies]))))

        def keys_of(moments: Any) -> Indices:
            return strata * (len(grid) + 1) + np.searchsorted(grid, moments, side="right")

        grid = everywhere(times)
        steps = everywhere(keys := keys_of(times))
        #: Each step's stratum and time.
        self.strata, self.times = steps // (len(grid) + 1), grid[steps % (len(grid) + 1) - 1]
        first = np.searchsorted(steps, keys_of(-np.inf if entry is None else entry), side="right")
        last = np.searchsorted(steps, keys, side="right") - 1
        starts = np.flatnonzero(np.diff(self.strata, prepend=-1, append=np.inf))
        self.runs = Runs.of(first, last, first <= last, starts)
        #: The step of each row's death; one past the steps stands for none.
        self.death = np.where(dies, last, len(steps))
        self._dying = membership(self.death[None], len(steps))
        self._death = self._dying.T.tocsr()
        self.weights, self.died, self._efron = weights, weights * dies, efron
        self.own_deaths = self._dying @ weights
        self.deaths, tied = comm.sum(np.array([self.own_deaths, self._dying.sum(axis=1)]))
        tied = tied.astype(np.intp) if efron else np.ones(len(steps), np.intp)
        self.step_of = np.repeat(np.arange(len(steps)), tied)
        place = np.arange(len(self.step_of)) - (np.cumsum(tied) - tied)[self.step_of]
        self.gone, self.mass = place / tied[self.step_of], (self.deaths / tied)[self.step_of]
        self.n_samples = int(comm.sum(np.array([float(len(keys))]))[0])
        self._subgroup = comm.subgroup()

    def totals(self, values: Floats) -> tuple[Floats, Floats]:
        """Sums of (rows, q) `values` over all ranks' rows at risk, and dying, at each step."""
        parts = [self.runs.by_step(values), *([self._dying @ values] if self._efron else [])]
        sums = self._subgroup.sum(np.array(parts))
        return sums[0], sums[1] if self._efron else np.zeros_like(sums[0])

    def spread(self, at_risk: Floats, dying: Floats) -> Floats:
        """For each row, `at_risk` summed over its steps, less `dying` at its own death."""
        total = self.runs.by_row(at_risk)
        return total - self._death @ dying if self._efron else total

    def baseline(self, eta: Floats) -> Floats:
        """Breslow's estimate of each step's hazard where eta is zero."""
        hazards = self.weights * np.exp(np.clip(eta, -LARGEST_EXPONENT, LARGEST_EXPONENT))
        return self.deaths / self.totals(hazards[:, None])[0][:, 0]

    def by_step(self, values: Floats) -> Floats:
        """The sum of each step's terms."""
        if not self._efron:
            return values
        return np.bincount(self.step_of, values, len(self.deaths)).astype(np.float64)


@dataclass(frozen=True, eq=False)
class RiskCurvature:
    """A diagonal, less the outer product of each risk set's mean. See `Curvature`."""

    sets: RiskSets
    hazards: Floats
    diagonal: Floats
    #: Each step's sums of ``mass * gone^power / denominator^2``.
    sums: list[Floats]
    device: Device

    @property
    def weights(self) -> Floats:
        """As for a `RowCurvature`: the diagonal alone."""
        return self.device.put(self.diagonal)

    def times(self, change: Floats) -> Floats:
        device, (plain, mixed, square) = device_of(change), self.sums
        columns, hazards = np.atleast_2d(device.get(change)).T, self.hazards[:, None]
        at_risk, dying = self.sets.totals(hazards * columns)
        means = self.sets.spread(plain * at_risk - mixed * dying, mixed * at_risk - square * dying)
        product = np.ascontiguousarray((self.diagonal[:, None] * columns - hazards * means).T)
        return device.put(product.reshape(change.shape))

    def gram(self, design: Any, left: Any = None) -> Floats:
        left = design if left is None else left
        product = design.device.xp.empty((left.shape[1], design.shape[1]))
        for places, columns in self._batches(left):
            product[places] = design.transposed_times(self.times(columns))
        return product

    def moments(self, design: Any, slopes: Floats) -> Floats:
        sums = design.moments(self.weights, slopes)
        for places, columns in self._batches(design):
            sums[1, places] = (columns * self.times(columns)).sum(axis=1)
        return sums

    def shared(self) -> "RiskCurvature":
        return self

    def by_output(self) -> list["RiskCurvature"]:
        return [self]

    def _batches(self, design: Any) -> Iterator[tuple[slice, Floats]]:
        width = design.shape[1]
        step = min(max(_BATCH_ENTRIES // self.sets.n_samples, 8), 256)
        for first in range(0, width, step):
            batch = np.arange(first, min(first + step, width))
            part = design if len(batch) == width else design.select(batch)
            yield slice(first, first + step), part.times(design.device.xp.eye(len(batch))).T
