"""Probabilistic gates on the single weights of a module."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch.nn.utils import parametrize

from psfit.comm.base import Traffic
from psfit.comm.mpi import connect
from psfit.kernels.arrays import top_k
from psfit.problems.checks import require_integer
from psfit.solvers.gates import gates
from psfit.torch import saving
from psfit.torch.budgets import count_of, require_amount
from psfit.torch.modules import (
    agreed_flags,
    assign,
    flattened,
    pool_statistics,
    shared_parameters,
    start_alike,
    weighted_layers,
)


class _Gate(torch.nn.Module):
    def __init__(self, weight: Any) -> None:
        super().__init__()
        # Neither a parameter nor a buffer, so that optimisers and saved models leave it alone.
        self.z = torch.ones_like(weight).requires_grad_()

    def forward(self, weight: Any) -> Any:
        return weight * self.z


class WeightGates:
    """Trains one model on all ranks' data, down to a number of nonzero weights (FLoPS).

    Every weight of the convolutions and linear layers gets a gate, and each rank is a client that
    draws its own. It takes the place of DistributedDataParallel: call `step` between the backward
    pass and the optimiser's step. After `steps` of them the strongest weights are kept, and further
    steps refit those. Making it and all its methods but `state_dict` are collective.

    Parameters
    ----------
    model : torch.nn.Module
        On its device. Every rank's takes the parameters of rank 0's.
    keep : int or float
        How many of those weights to keep, or their share.
    steps : int
        For which the gates are trained; about two thirds of the run.
    comm : None, "world", an mpi4py communicator or the one from `psfit.run_agents`
    random_state : int, default 0

    Attributes
    ----------
    frozen : bool
    active : float
        The expected number of open gates.
    traffic : Traffic
    """

    def __init__(
        self, model: Any, keep: int | float, *, steps: int, comm: Any = None, random_state: int = 0
    ) -> None:
        self._comm = ranks = connect(comm)
        with ranks.agreed():
            require_amount("keep", keep)
            require_integer("steps", steps, least=1)
            require_integer("random_state", random_state)
            self._layers = list(weighted_layers(model).values())
            if any(parametrize.is_parametrized(layer, "weight") for layer in self._layers):
                raise ValueError("a weight of the model is computed, or has gates already")
            if shared_parameters(model) & {id(layer.weight) for layer in self._layers}:
                raise ValueError("a weight that several modules share cannot have gates")
        ranks.require_same({"keep": keep, "steps": steps})
        start_alike(model, ranks)
        self._model, self._seed = model, random_state
        self._weights = [layer.weight for layer in self._layers]
        self._modules = [_Gate(weight) for weight in self._weights]
        size = sum(weight.numel() for weight in self._weights)
        self._budget, self._kept = count_of(keep, size), np.zeros(0, dtype=bool)
        self._gates = gates.Gates(size, self._budget, steps)
        for layer, gate in zip(self._layers, self._modules, strict=True):
            parametrize.register_parametrization(layer, "weight", gate)
        self._draw()

    @property
    def frozen(self) -> bool:
        return len(self._kept) > 0

    @property
    def active(self) -> float:
        return float((self._kept if self.frozen else gates.activity(self._gates.logits)).sum())

    @property
    def traffic(self) -> Traffic:
        return self._comm.traffic

    def step(self, scale: float = 1.0) -> None:
        """Average the gradients over the ranks, train the gates, and draw the next ones.

        With a GradScaler, call this before ``unscale_``, and pass its ``get_scale()``.
        """
        if not parametrize.is_parametrized(self._layers[0], "weight"):
            raise RuntimeError(
                "finish() has taken the gates off, so a step would lose the sparsity"
            )
        gated = set(map(id, self._weights))
        others = [p for p in self._model.parameters() if p.requires_grad and id(p) not in gated]
        trained = [weight for weight in self._weights if weight.requires_grad]
        own, by_gate = _gradient(trained), np.zeros(0, np.float32)
        sent: Any = slice(None)
        if not self.frozen:
            with np.errstate(invalid="ignore"):
                by_gate = _gradient([gate.z for gate in self._modules]) * self._slopes / scale
        else:
            sizes = [weight.numel() for weight in self._weights]
            sent = self._kept[np.repeat([weight.requires_grad for weight in self._weights], sizes)]
        parts = [own[sent], _gradient(others), by_gate]
        total = self._comm.sum_singles(np.concatenate(parts, dtype=np.float32)) / self._comm.size
        own[sent], rest, by_gate = np.split(total, np.cumsum(list(map(len, parts[:2]))))
        assign((p.grad for p in (*trained, *others)), np.append(own, rest))
        if not self.frozen:
            if np.isfinite(total).all():  # otherwise a scaler skips this step too
                self._gates.step(by_gate.astype(np.float64))
            if self._gates.limit.done >= self._gates.limit.n_steps:
                self._freeze()
        self._draw()

    def finish(self, batches: Iterable[Any] | None = None) -> Any:
        """Take the gates off and return the model, with zeros for the weights that went.

        `batches` are as for `HierarchicalPruner.finish`.
        """
        if not self.frozen:
            self._freeze()
            self._draw()
        for layer in self._layers:
            if parametrize.is_parametrized(layer, "weight"):
                parametrize.remove_parametrizations(layer, "weight")
        pool_statistics(self._model, batches, self._comm)
        return self._model

    def state_dict(self) -> dict[str, Any]:
        """To save beside those of the model and its optimiser. It is the same on every rank."""
        own = self._gates
        values = {"logits": own.logits, "kept": self._kept}
        return saving.packed(
            "gates", self._identity(), values | {"limit": vars(own.limit).copy()} | vars(own.adam)
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a `state_dict`. Load the model's own after making the gates."""
        with self._comm.agreed():
            values, own = saving.unpacked("gates", self._identity(), state), self._gates
            own.logits, self._kept = values.pop("logits"), values.pop("kept")
            own.limit, own.adam = gates.Limit(**values.pop("limit")), gates.Adam(**values)
        self._comm.require_same({"the saved step": own.limit.done})
        self._draw()

    def _identity(self) -> dict[str, Any]:
        sizes = len(self._gates.logits), self._budget, self._gates.limit.n_steps
        return dict(zip(("the number of weights", "keep", "steps"), sizes, strict=True))

    def _freeze(self) -> None:
        weights, logits = flattened(self._weights), self._gates.logits
        kept = np.zeros(len(weights), dtype=bool)
        kept[top_k(np.abs(weights) * gates.activity(logits), self._budget)] = True
        self._kept = agreed_flags(kept, self._comm)

    def _draw(self) -> None:
        z: Any = self._kept
        if not self.frozen:
            rng = np.random.default_rng([self._seed, self._gates.limit.done, self._comm.rank])
            z, self._slopes = gates.sample(self._gates.logits, rng)
        assign((gate.z for gate in self._modules), z)
        for gate in self._modules:
            gate.z.grad = None


def _gradient(tensors: list[Any]) -> Any:
    """End to end. A tensor that this batch did not reach is given zeros."""
    for tensor in tensors:
        if tensor.grad is None:
            tensor.grad = torch.zeros_like(tensor)
    return flattened(tensor.grad for tensor in tensors)
