"""The sums over calibration rows that one block's layers need."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from psfit.comm.base import Communicator
from psfit.kernels.device import device_of
from psfit.torch.layers import as_array, input_rows, matrix_of, output_rows
from psfit.torch.modules import tensors_in
from psfit.torch.replay import Replay


@dataclass
class LayerSums:
    """For a layer's inputs X and outputs ``Y = X W0'``, as rows."""

    #: X'X, in float64. Layers that read the same tensors share one array.
    gram: Any
    #: Whether X has fewer rows than columns.
    is_short: bool
    #: The squared norm of Y.
    size: float

    def error(self, change: Any) -> float:
        """``|X W' - Y|^2 / |Y|^2``, for ``change = W - W0``."""
        error = float((change @ self.gram.astype(np.float32) * change).sum(dtype=np.float64))
        return max(error, 0.0) / self.size if self.size else 0.0


class Calibration:
    """Products are taken a batch at a time in float32, and added up in float64. So the totals do
    not depend on which rank has which batch.
    """

    def __init__(self, block: Any, layers: Mapping[str, Any]) -> None:
        self._block, self._layers = block, layers
        #: By the names of the layers that read the same rows.
        self._grams: dict[tuple[str, ...], Any] = {}
        #: Each layer's count of rows, and its `size`.
        self._numbers = {name: np.zeros(2) for name in layers}

    def add(self, replay: Replay) -> None:
        """Run the block on a batch."""
        inputs: list[tuple[Any, Any, Any, list[str]]] = []

        # A decoder's block gets the encoder's output beside its own tokens, which come first.
        beside: list[Any] = []

        def note(_: Any, args: Any, kwargs: Any) -> None:
            beside[:] = tensors_in([args, kwargs])[1:]

        def measure(name: str, x: Any, y: Any) -> None:
            layer = self._layers[name]
            if not torch.is_tensor(y):
                raise ValueError(
                    f"layer {name!r} gives a {type(y).__name__} and not a tensor. Exclude it"
                )
            mask = replay.mask(name, any(x is other for other in beside))
            plain = not isinstance(layer, nn.Conv2d)
            # A version tells whether a tensor has been changed in place.
            key = (id(x), 0 if x.is_inference() else x._version, plain or name)
            if not any(key == other for other, *_ in inputs):
                rows = _unpadded(input_rows(layer, x), x.shape[:-1], mask)
                inputs.append((key, x, as_array(rows.to(torch.float32, copy=True)), []))
            X, readers = next(entry[2:] for entry in inputs if entry[0] == key)
            readers.append(name)
            Y = as_array(_unpadded(output_rows(layer, y), y.shape[:-1], mask))
            with device_of(Y).current(), np.errstate(all="ignore"):
                size = float(Y.ravel() @ Y.ravel())
            if not np.isfinite(size):
                raise ValueError(f"the activations of layer {name!r} contain NaN or infinity")
            self._numbers[name] += len(X), size

        with self._watching(measure), self._block.register_forward_pre_hook(note, with_kwargs=True):
            replay.run(self._block, keep=False)
        for _, _, X, readers in inputs:
            with device_of(X).current(), np.errstate(all="ignore"):
                _accumulate(self._grams, tuple(readers), X.T @ X)

    def totals(self, comm: Communicator) -> dict[str, LayerSums]:
        """Over all ranks, for the layers that have run. Collective."""
        keys = sorted(comm.union(set(self._grams)))
        numbers = comm.sum(np.array(list(self._numbers.values())))
        grams: dict[tuple[int, ...], Any] = {}
        sums = {}
        for name, (n_rows, size) in zip(self._layers, numbers.tolist(), strict=True):
            if not n_rows:
                continue
            layer = self._layers[name]
            weight = matrix_of(layer, layer.weight)
            width = weight[0].numel()
            device = device_of(as_array(weight[:1]))
            with device.current():
                parts = tuple(i for i, key in enumerate(keys) for reader in key if reader == name)
                if parts not in grams:
                    own = (self._grams.get(keys[part], 0.0) for part in parts)
                    grams[parts] = comm.sum_in_place(sum(own, device.xp.zeros((width, width))))
            sums[name] = LayerSums(grams[parts], n_rows < width, size)
        self._grams.clear()
        return sums

    @contextmanager
    def _watching(self, see: Callable[[str, Any, Any], None]) -> Iterator[None]:
        def hook(name: str, layer: Any, args: Any, kwargs: Any, output: Any) -> None:
            see(name, (*args, *kwargs.values())[0], output)

        with ExitStack() as hooks:
            for name, layer in self._layers.items():
                watch = partial(hook, name)
                hooks.enter_context(
                    layer.register_forward_hook(watch, with_kwargs=True, prepend=True)
                )
            yield


def _unpadded(rows: Any, shape: Any, mask: Any) -> Any:
    """Without the tokens that an attention mask leaves out, if rows are its tokens."""
    if not torch.is_tensor(mask) or mask.numel() != len(rows):
        return rows
    # Some models flatten their sequences before a layer.
    are_tokens = tuple(shape) in (tuple(mask.shape), (len(rows),))
    return rows[mask.reshape(-1).to(rows.device) != 0] if are_tokens else rows


def _accumulate(totals: dict[Any, Any], key: Any, part: Any) -> None:
    if key in totals:
        totals[key] += part
    else:
        totals[key] = part.astype(np.float64)
