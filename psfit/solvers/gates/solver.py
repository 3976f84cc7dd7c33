"""The federated solver; docs/federated.md says how it differs from FLoPS.

The coefficients are ``w * z``, with a hard-concrete gate z on each group. A gate has the logit phi
and the chance pi of being open, as `gates` defines them. The problem is::

    min over (w, phi), max over m >= 0 of   E[loss(w * z)] + m (sum(pi) - k)

Each client draws its own gates. With G the gradient of its batch's loss at ``w * z``, steps follow
``G z`` in w, and ``G w dz/dphi + m pi (1 - pi)`` in phi. Answers are weighted by the clients'
sizes. At the end, the k largest of ``|w| pi`` are kept and refitted.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np

from psfit.comm.base import Communicator
from psfit.comm.coordinator import Coordinator
from psfit.kernels.arrays import Floats, Indices
from psfit.problems.checks import require_choice, require_integer, require_number
from psfit.problems.problem import Problem
from psfit.solvers.driver import Driver
from psfit.solvers.gates import gates
from psfit.solvers.gates.aggregation import Aggregation
from psfit.solvers.gates.averaging import Averaging
from psfit.solvers.gates.clients import Answering, Clients
from psfit.solvers.gates.model import GatedModel
from psfit.solvers.result import Result
from psfit.solvers.search.refine import refine
from psfit.solvers.sums.local import LocalSums
from psfit.solvers.sums.row_sums import RowSums


class Exchange(Protocol):
    """A round is `request` on the server, `answer` on each rank, and `update` with their sum."""

    limit: gates.Limit

    def request(self) -> Any: ...

    def answer(self, clients: Clients, answering: Answering, request: Any) -> Floats:
        """Sums over the clients that answer, weighted by their sizes; the first is of 1."""

    def update(self, total: Floats) -> None: ...

    def state(self) -> tuple[Floats, Floats]:
        """The weights and the logits."""


@dataclass(frozen=True, kw_only=True)
class FederatedGates:
    """Probabilistic gates, trained by clients. ``solver="gates"`` is ``FederatedGates()``.

    `fit` takes each row's client as ``clients``; without that, each rank is one client. The
    learning rates choose themselves. It ends with the k strongest features, and refits them on
    all clients.

    Parameters
    ----------
    exchange : "gradients" or "parameters"
        Clients send a dense gradient for one step (FLoPS), or take `local_steps` and send their
        strongest parameters (FLoPS-PA), which is far less.
    rounds : int
    participation : float
        The share of the clients that is sampled in a round.
    dropout : float
        The chance that a sampled client does not answer.
    local_steps : int, optional
        For "parameters" only, where the default is 3.
    batch_size : int
        The most rows that a client uses in a step.
    """

    exchange: str = "gradients"
    rounds: int = 1000
    participation: float = 1.0
    dropout: float = 0.0
    local_steps: int | None = None
    batch_size: int = 1024

    def __post_init__(self) -> None:
        require_choice("exchange", self.exchange, ("gradients", "parameters"))
        require_integer("rounds", self.rounds, least=1)
        require_integer("batch_size", self.batch_size, least=1)
        require_number("participation", self.participation, positive=True)
        require_number("dropout", self.dropout)
        if self.participation > 1 or self.dropout >= 1:
            raise ValueError("participation must be at most 1, and dropout below 1")
        if self.local_steps is not None:
            require_integer("local_steps", self.local_steps, least=1)
            if self.exchange != "parameters":
                raise ValueError("local_steps needs exchange='parameters'")

    def solve(self, problem: Problem, comm: Communicator, driver: Driver) -> Result:
        """The same result on every rank. Collective."""
        with comm.agreed():
            if not problem.local.loss.separable:
                raise ValueError("gates cannot fit the Cox loss, whose risk sets need all clients")
            blocks = getattr(problem.features, "blocks", [problem.features])
            if not all(hasattr(block, "of_rows") for block in blocks):
                raise ValueError("gates need each client's rows whole and in memory")
        clients = Clients(problem, comm, driver.control.seed)
        clients.count_first_pass(problem)
        model = GatedModel(problem, _curvature(problem, comm))
        method: Exchange = (
            Averaging(model, self.rounds, self.batch_size, self.local_steps or 3)
            if self.exchange == "parameters"
            else Aggregation(model, self.rounds, self.batch_size)
        )

        def answer(index: int, request: Any) -> Floats:
            answering = partial(clients.answering, index, self.participation, self.dropout)
            return method.answer(clients, answering, request)

        routines = clients.counted(LocalSums(problem.local).routines()) | {"round": answer}
        coordinator = driver.coordinator(comm, routines)

        def lead() -> Result:
            with driver.phase("gates"):
                ids, silent = self._train(problem, model, method, coordinator, driver)
            name = f"gates ({self.exchange})"
            sums = RowSums(problem, coordinator, driver)
            result = refine(sums, ids, name, swaps=False, perturb=False, exhausted=None)
            if 2 * silent > self.rounds:
                result.warnings.append(
                    f"No client answered in {silent} of {self.rounds} rounds, so the gates have "
                    "hardly been trained. Raise rounds or participation."
                )
            return result

        return coordinator.run_on_root(lead)

    def _train(
        self,
        problem: Problem,
        model: GatedModel,
        method: Exchange,
        coordinator: Coordinator,
        driver: Driver,
    ) -> tuple[Indices, int]:
        """The ids of the groups chosen, and the rounds without an answer."""
        silent = 0
        if not (0 < model.budget < model.n_gates and model.scale):
            return problem.sparsity.ids[: problem.sparsity.k], silent
        for index in driver.course.each("round", driver.rounds(self.rounds), self.rounds):
            total = coordinator.sum("round", index, method.request())
            if not np.isfinite(total).all():
                raise ValueError(f"a client's loss overflowed in round {index + 1}: rescale y")
            if total[0]:
                method.update(total)
            else:
                silent, method.limit.done = silent + 1, method.limit.done + 1
            driver.record(None, active=float(gates.activity(method.state()[1]).sum()))
        return model.support(*method.state()), silent


def _curvature(problem: Problem, comm: Communicator) -> float:
    """The loss's mean curvature in one output's eta, without features."""
    local = problem.local

    def own() -> Floats:
        theta = local.device.put(problem.null_theta)
        eta = local.plus_intercepts(local.device.xp.zeros(local.y.shape), theta)
        curvature: Any = local.terms_at(eta)[2]
        diagonal = curvature.weights if eta.ndim == 1 else curvature.diagonal
        return local.device.get(diagonal.sum()[None]) / len(problem.level)

    return max(float(comm.sum_of(own, 1)[0]), 1e-100)
