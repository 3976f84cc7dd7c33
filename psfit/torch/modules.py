"""Moving a module's tensors to and from flat arrays, and its batch-norm statistics."""

import copy
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from psfit.comm.base import Communicator
from psfit.kernels.arrays import Mask

CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
TRANSPOSED = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm


def require_module(model: Any) -> None:
    """It is a module of PyTorch."""
    if not isinstance(model, nn.Module):
        raise ValueError(f"model must be a torch.nn.Module, not a {type(model).__name__}")


def weighted_layers(model: Any) -> dict[str, Any]:
    """The convolutions and linear layers, by name."""
    require_module(model)
    kinds = nn.Linear, *CONVOLUTIONS, *TRANSPOSED
    if layers := {name: layer for name, layer in model.named_modules() if isinstance(layer, kinds)}:
        return layers
    raise ValueError("the model has no convolution or linear layer")


def flattened(tensors: Iterable[Any]) -> Any:
    """End to end on the host, in float32."""
    parts = [tensor.detach().reshape(-1).to("cpu", torch.float32) for tensor in tensors]
    return torch.cat([torch.zeros(0), *parts]).numpy()


def shaped_like(vector: Any, tensors: Iterable[Any]) -> list[Any]:
    """The inverse of `flattened`: copies, each with its tensor's shape, type and device."""
    likes = list(tensors)
    parts = torch.tensor(vector).split([like.numel() for like in likes])
    return [part.view(like.shape).to(like) for part, like in zip(parts, likes, strict=True)]


def assign(tensors: Iterable[Any], vector: Any) -> None:
    """Overwrite them with a `flattened` vector."""
    targets = list(tensors)
    with torch.no_grad():
        for target, value in zip(targets, shaped_like(vector, targets), strict=True):
            target.copy_(value)


def start_alike(model: Any, comm: Communicator) -> None:
    """Give every rank rank 0's parameters. Collective."""
    shapes = {name: tuple(value.shape) for name, value in model.named_parameters()}
    comm.require_same({"the shapes of the model's parameters": shapes})
    if comm.size > 1:
        assign(model.parameters(), comm.broadcast(flattened(model.parameters())))


def copied(model: Any) -> Any:
    """A deep copy, also of a model that has kept some of its last activations."""
    kept = (
        value for module in model.modules() for value in tensors_in(list(vars(module).values()))
    )
    return copy.deepcopy(model, {id(x): x.detach().clone() for x in kept if not x.is_leaf})


def shared_parameters(model: Any) -> set[int]:
    """The ids of those that are in several modules."""
    uses = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    return {key for key, count in uses.items() if count > 1}


def tensors_in(value: Any) -> list[Any]:
    """Those in any nesting of lists, tuples and dicts."""
    if isinstance(value, Mapping | tuple | list):
        items = value.values() if isinstance(value, Mapping) else value
        return [tensor for item in items for tensor in tensors_in(item)]
    return [value] if torch.is_tensor(value) else []


def moved(inputs: Any, device: Any) -> Any:
    """A model's inputs, as `called` takes them, on a device."""
    plain = dict(inputs) if isinstance(inputs, Mapping) else inputs
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), plain)


def agreed_flags(flags: Mask, comm: Communicator) -> Mask:
    """Rank 0's, sent as bits. Collective."""
    return np.unpackbits(comm.broadcast(np.packbits(flags)), count=len(flags)).astype(bool)


def called(model: Any, inputs: Any) -> Any:
    """The model's output for a tensor, or for its arguments as a tuple or a dict."""
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Put every module in evaluation mode, and afterwards back as it was."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


def pool_statistics(model: Any, batches: Iterable[Any] | None, comm: Communicator) -> None:
    """Give every rank the mean and variance over all ranks, in each batch norm. Collective.

    They are measured anew on `batches` of inputs if there are any, or else are the running ones.
    A norm that the user has frozen is left alone.
    """
    norms = [m for m in model.modules() if isinstance(m, BATCH_NORMS) and m.track_running_stats]
    norms = [
        m
        for m in norms
        if m.training or (not model.training and (not m.affine or m.weight.requires_grad))
    ]
    comm.require_same({"the use of batches": batches is not None})
    with comm.agreed():
        moments = _running(norms) if batches is None else _measured(model, norms, batches)
    totals = comm.broadcast(comm.sum(np.concatenate([np.zeros((3, 0)), *moments], axis=1)))
    with comm.agreed():
        if (totals[0] == 0).all() and norms:
            raise ValueError("batches is empty on every rank")
    for norm in norms:
        (count, first, second), totals = np.split(totals, [norm.num_features], axis=1)
        if count.all():
            mean, unbiased = (
                first / count,
                1 if batches is None else count / np.maximum(count - 1, 1),
            )
            assign([norm.running_mean], mean)
            assign([norm.running_var], np.maximum(second / count - mean**2, 0) * unbiased)


def _running(norms: list[Any]) -> list[Any]:
    """For each channel a count, a sum and a sum of squares."""
    pairs = (flattened([n.running_mean, n.running_var]).astype(float).reshape(2, -1) for n in norms)
    return [np.array([np.ones(len(mean)), mean, variance + mean**2]) for mean, variance in pairs]


def _measured(model: Any, norms: list[Any], batches: Iterable[Any]) -> list[Any]:
    sums = {norm: np.zeros((3, norm.num_features)) for norm in norms}

    def add(norm: Any, inputs: tuple[Any, ...]) -> None:
        values = inputs[0].transpose(0, 1).reshape(norm.num_features, -1).float()
        variance, mean = (
            flattened(torch.var_mean(values, 1, correction=0)).astype(float).reshape(2, -1)
        )
        sums[norm] += values.shape[1] * np.array([np.ones(len(mean)), mean, variance + mean**2])

    hooks = [norm.register_forward_pre_hook(add) for norm in norms]
    try:
        with evaluating(model), torch.no_grad():
            for norm in norms:  # so that each sees inputs as the earlier ones will give them
                norm.train()
            for batch in ([batches] if torch.is_tensor(batches) else batches) if norms else ():
                try:
                    called(model, batch)
                except TypeError as error:
                    raise ValueError(
                        f"batches must hold the model's inputs, without targets: {error}"
                    ) from error
                except ValueError as error:
                    if "more than 1 value" not in str(error):  # as in a last batch of one row
                        raise
    finally:
        for hook in hooks:
            hook.remove()
    return list(sums.values())
