"""The clients that a rank stands for: who answers a round, and what each computes on its rows."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from psfit.comm.base import Communicator, Traffic
from psfit.kernels.arrays import Floats, Indices
from psfit.problems.curvature import Curvature
from psfit.problems.objective import LocalObjective
from psfit.problems.problem import Problem
from psfit.problems.sparse import SparseDesign

#: A client's numbers and indices travel in 32 bits, and the sums of set-up and refit in 64.
SINGLE, DOUBLE = 4, 8
#: `Clients.answering` for one round, which still needs the bytes that each is sent.
Answering = Callable[[int], Iterator[tuple[Indices, float, np.random.Generator]]]


@dataclass(frozen=True, eq=False)
class Batch:
    """The mean loss of some rows of one client, in the intercepts and the set's columns."""

    objective: LocalObjective
    #: The places of those among all the variables.
    places: Indices

    def gradient(self, theta: Floats, ridge: Floats) -> Floats:
        """With the ridge's."""
        return self._at(theta)[0] + ridge * theta

    def descent(self, theta: Floats, gates: Floats, ridge: Floats) -> tuple[Floats, Floats, float]:
        """`gradient`, the gradient d in the weights behind these gates, and the loss's ``d'Hd``."""
        gradient, curvature = self._at(theta)
        descent = (gradient := gradient + ridge * theta) * gates
        change = self.objective.predict(self._whole(descent * gates))
        bend = self.objective.device.get((change * curvature.times(change)).sum()[None])
        return gradient, descent, float(bend[0])

    def _at(self, theta: Floats) -> tuple[Floats, Curvature]:
        _, slopes, curvature = self.objective.row_terms(self._whole(theta))
        return self.objective.device.get(self.objective.gradient(slopes))[self.places], curvature

    def _whole(self, theta: Floats) -> Floats:
        whole = np.zeros(self.objective.size)
        whole[self.places] = theta
        return self.objective.device.put(whole)


class Clients:
    """Numbered across ranks in the order of their first rows. Making them is collective."""

    def __init__(self, problem: Problem, comm: Communicator, seed: int) -> None:
        local, lead = problem.local, problem.local.n_intercepts
        self._local, self._weights = local, local.device.get(local.weights)
        self._places = np.append(np.arange(lead), lead + problem.sparsity.columns)
        counted = np.flatnonzero(self._weights > 0)
        labels = np.zeros(len(counted)) if problem.clients is None else problem.clients[counted]
        order = np.argsort(labels, kind="stable")
        parts = np.split(counted[order], np.flatnonzero(np.diff(labels[order])) + 1)
        self._rows = sorted(filter(len, parts), key=lambda rows: rows[0])
        counts, self._seed = comm.collect(len(self._rows)), comm.broadcast(seed)
        self._first, self.total = sum(counts[: comm.rank]), sum(counts)
        self._traffic = comm.traffic.levels.setdefault("clients", Traffic())

    def answering(
        self, round_: int, participation: float, dropout: float, sent: int
    ) -> Iterator[tuple[Indices, float, np.random.Generator]]:
        """This rank's clients that answer: each one's rows, weight and generator.

        All that are sampled are sent `sent` bytes. The draws do not depend on the ranks.
        """
        rng = np.random.default_rng([self._seed, round_])
        asked = rng.choice(self.total, max(1, round(participation * self.total)), replace=False)
        answers = rng.random(len(asked)) >= dropout
        self._traffic.rounds += 1
        for client, answer in zip(asked.tolist(), answers.tolist(), strict=True):
            if 0 <= client - self._first < len(self._rows):
                self.count(sent)
                if answer:
                    rows = self._rows[client - self._first]
                    own = np.random.default_rng([self._seed, round_, 1 + client])
                    yield rows, float(self._weights[rows].sum()), own

    def batch(self, rows: Indices, size: int, rng: np.random.Generator) -> Batch:
        """Up to `size` of these rows."""
        rows = rows if len(rows) <= size else np.sort(rng.choice(rows, size, replace=False))
        own = self._local.of_rows(rows)
        return Batch(replace(own, weights=own.weights / self._weights[rows].sum()), self._places)

    def count(self, payload: int) -> None:
        """Count bytes to or from one client."""
        self._traffic.bytes += payload

    def count_for_all(self, n_numbers: int) -> None:
        """Count a round in which every client exchanges this many numbers."""
        self._traffic.rounds += 1
        self._traffic.bytes += len(self._rows) * DOUBLE * n_numbers

    def count_first_pass(self, problem: Problem) -> None:
        """Each column's sum, square and slopes go up, and its centre and scale come down."""
        (p, q), design = (len(problem.factor), len(problem.level)), problem.features
        self.count_for_all(2 * p + 2 * q)
        for rows in self._rows:
            filled = p
            if isinstance(design, SparseDesign):  # an empty column needs no word
                starts = design.device.get(design.of_rows(design.device.put(rows)).X.indptr)
                filled = int(np.count_nonzero(np.diff(starts)))
            self.count(min(DOUBLE * (2 + q) * p, (SINGLE + DOUBLE * (2 + q)) * filled))

    def counted(self, routines: Mapping[str, Callable[..., Any]]) -> dict[str, Callable[..., Any]]:
        """A shard's routines, counted as if each client gave its own part of every sum."""

        def counting(routine: Callable[..., Any]) -> Callable[..., Any]:
            def serve(point: Any, *others: Any) -> Any:
                answer = routine(point, *others)
                self.count_for_all(2 * len(getattr(point, "theta", ())) + answer.size)
                return answer

            return serve

        return {name: counting(routine) for name, routine in routines.items()}
