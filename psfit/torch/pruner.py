"""Structured pruning inside a user's own training loop."""

import warnings
from collections.abc import Iterable
from itertools import chain, islice
from typing import Any

import numpy as np
import torch

from psfit.comm.base import Traffic
from psfit.comm.levels import TwoLevels
from psfit.comm.mpi import connect
from psfit.problems.checks import require_integer
from psfit.torch import saving
from psfit.torch.admm import HierarchicalADMM, State
from psfit.torch.modules import assign, flattened, pool_statistics, shaped_like, start_alike
from psfit.torch.removal import smaller
from psfit.torch.structure import layout_of


class HierarchicalPruner:
    """Trains one model on all ranks' data, to budgets on its filters, channels, shapes or N:M.

    This is PruneX's hierarchical structured ADMM. It takes the place of DistributedDataParallel:
    each rank trains on its own, and calls `step` after every step of its optimiser. Making it and
    all its methods but `state_dict` are collective, so ranks must take equally many steps.

    Parameters
    ----------
    model : torch.nn.Module
        On its device. Every rank's takes the parameters of rank 0's.
    example : tensor, or tuple or dict of the model's arguments
        A small batch of inputs, by which the links between layers are found.
    budgets : Budget, or dict of them by the names in ``model.named_modules()``
    comm : None, "world", an mpi4py communicator or the one from `psfit.run_agents`
    ranks_per_node : int, optional
        Treat each run of this many consecutive ranks as a node. By default nodes are hosts.
    local_steps : int, default 10
        Steps of the optimiser in a round, which ends with an exchange.
    freeze_after : int, default 10
        The rounds after which the masks are fixed. Leave at least as many for the model to recover.

    Attributes
    ----------
    rounds : int
    frozen : bool
    kept : dict
        For each limited set, such as "conv1.filters" or "fc.2:4", a flag for each of its groups.
    traffic : Traffic
        Its `levels` count what this rank has sent "within nodes" and "between nodes".
    """

    def __init__(
        self,
        model: Any,
        example: Any,
        budgets: Any,
        *,
        comm: Any = None,
        ranks_per_node: int | None = None,
        local_steps: int = 10,
        freeze_after: int = 10,
    ) -> None:
        self._comm = ranks = TwoLevels.of(connect(comm), ranks_per_node)
        with ranks.agreed():
            require_integer("local_steps", local_steps, least=1)
            require_integer("freeze_after", freeze_after, least=1)
            self._layout = layout_of(model, example, budgets)
        self._model, self._example, self._steps = model, example, 0
        self._local_steps, self._freeze_after = local_steps, freeze_after
        ranks.require_same(
            {"local_steps": local_steps, "freeze_after": freeze_after, **self._shape()}
        )
        start_alike(model, ranks)
        if budgets and not self._layout.axes:
            warnings.warn(
                "the budgets limit nothing that can be pruned in this model", stacklevel=2
            )
        self._parameters = list(model.parameters())
        self._admm = HierarchicalADMM(self._layout, flattened(self._parameters), ranks)
        self._prepare_round()

    @property
    def rounds(self) -> int:
        return self._admm.state.rounds

    @property
    def frozen(self) -> bool:
        return self._admm.state.frozen

    @property
    def kept(self) -> dict[str, np.ndarray]:
        flags = self._layout.by_axis(self._admm.state.kept.copy())
        return {axis.name: own for axis, own in zip(self._layout.axes, flags, strict=True)}

    @property
    def traffic(self) -> Traffic:
        return self._comm.traffic

    def step(self) -> None:
        """Draw the parameters towards the consensus, and exchange them at the end of a round.

        It touches no gradient, so any optimiser, autocast and loss scaling work as they are.
        """
        with torch.no_grad():
            for parameter, anchor, pull, mask in self._draws:
                parameter.lerp_(anchor, pull)
                if mask is not None:
                    parameter.mul_(mask)
        self._steps += 1
        if self._steps == self._local_steps:
            self._exchange(freeze=self.rounds + 1 >= self._freeze_after)

    def finish(self, batches: Iterable[Any] | None = None) -> None:
        """Make the model the consensus within the budgets, the same on every rank.

        Batch-norm statistics are measured anew on `batches`, this rank's inputs in the form of
        `example`. Without them the ranks' running statistics are pooled, which is less accurate.
        """
        if self._steps or not self.frozen:
            self._exchange(freeze=True)
        assign(self._parameters, self._admm.state.z)
        pool_statistics(self._model, batches, self._comm)

    def export(self, batches: Iterable[Any] | None = None) -> Any:
        """`finish`, and return a copy of the model with the same outputs and without its pruned
        filters and channels. Pruned positions of a kernel stay, as zeros.
        """
        samples = [self._example]
        if batches is not None:  # real inputs are the better check
            rest = iter([batches] if torch.is_tensor(batches) else batches)
            samples += islice(rest, 1)
            batches = chain(samples[1:], rest)
        self.finish(batches)
        with self._comm.agreed():
            return smaller(self._model, samples, self._layout, self._admm.state.kept)

    def state_dict(self) -> dict[str, Any]:
        """This rank's state, to save beside those of its model and its optimiser."""
        return saving.packed(
            "pruner", self._identity(), vars(self._admm.state) | {"steps": self._steps}
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from this rank's `state_dict`. Load the model's own after making the pruner."""
        with self._comm.agreed():
            values = saving.unpacked("pruner", self._identity(), state)
            steps, loaded = values.pop("steps"), State(**values)
        self._comm.require_same({"the saved round and step": (loaded.rounds, steps)})
        self._admm.state, self._steps = loaded, min(steps, self._local_steps - 1)
        self._prepare_round()

    def _shape(self) -> dict[str, Any]:
        budgets = [f"{axis.name} {axis.k} of {axis.size}" for axis in self._layout.axes]
        return {"the number of parameters": self._layout.size, "what is kept": budgets}

    def _identity(self) -> dict[str, Any]:
        comm = self._comm
        place = f"{comm.rank} of {comm.size}, and {comm.node.rank} of {comm.node.size} on its node"
        return self._shape() | {"the rank": place}

    def _exchange(self, *, freeze: bool) -> None:
        self._steps = 0
        theta = self._admm.exchange(flattened(self._parameters))
        if freeze and not self.frozen:
            self._admm.freeze()
        assign(self._parameters, self._admm.state.z if self.frozen else theta)
        self._prepare_round()

    def _prepare_round(self) -> None:
        """For each parameter: its anchor, how far a step draws it there, and any mask."""
        state, layout = self._admm.state, self._layout
        anchors = shaped_like(state.node_z - state.u, self._parameters)
        mask = self._admm.trained()
        pulls = -np.expm1(-state.pulls[0] / self._local_steps)
        self._draws = []
        for name, parameter, anchor in zip(layout.shapes, self._parameters, anchors, strict=True):
            own = mask[layout.spans[name]]
            own_mask = None if own.all() else shaped_like(own, [parameter])[0]
            self._draws.append((parameter, anchor, float(pulls[layout.layer_of[name]]), own_mask))
