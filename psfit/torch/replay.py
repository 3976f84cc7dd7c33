"""Running one block of a model at a time.

The model's own `forward` is always what runs, so that masks, positions and skip connections reach
a block as they would. The blocks before it answer with outputs that were kept, and the run is
abandoned after it.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from psfit.torch.modules import called, tensors_in

_LISTS = nn.ModuleList, nn.Sequential, nn.ModuleDict


class _Finished(BaseException):
    """No handler of errors in a model catches it."""


@contextmanager
def padded(model: Any) -> Iterator[None]:
    """Keep PyTorch's own encoders from turning padded batches into tensors without a shape."""
    encoders = (m for m in model.modules() if isinstance(m, nn.TransformerEncoder))
    nesting = [encoder for encoder in encoders if encoder.use_nested_tensor]
    try:
        for encoder in nesting:
            encoder.use_nested_tensor = False
        yield
    finally:
        for encoder in nesting:
            encoder.use_nested_tensor = True


def blocks_of(model: Any, layers: Collection[Any], batch: Any) -> dict[str, int]:
    """The names of the blocks as they run, each with the place of the last that reads its output.

    A block is an entry of a list of modules, or a layer outside those. One that runs twice, or
    inside another, or whose layers are called past it, is replaced by the module around it.
    """
    names = list(_entries("", model, set(layers)))
    while True:
        order, outputs, tangled = _traced(model, names, set(layers), batch)
        if not tangled or names == [""]:
            break
        outer = tangled[0].rpartition(".")[0]
        names = [name for name in names if outer and not name.startswith(f"{outer}.")] + [outer]
    blocks = {model.get_submodule(name): outputs[name] for name in order}
    return {name: _last_reader(model, blocks, place, batch) for place, name in enumerate(order)}


def _entries(name: str, module: Any, layers: set[Any], listed: bool = False) -> Iterator[str]:
    is_list = isinstance(module, _LISTS)
    if module in layers or (listed and not is_list and layers.intersection(module.modules())):
        yield name
        return
    for key, child in module.named_children():
        yield from _entries(f"{name}.{key}".lstrip("."), child, layers, is_list)


def _traced(
    model: Any, names: list[str], layers: set[Any], batch: Any
) -> tuple[list[str], Any, list[str]]:
    """The blocks that run, the shapes of their outputs, and those that cannot run on their own."""
    order: list[str] = []
    running: list[str] = []
    outputs, tangled = {}, []

    def within(name: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        tangled.extend([] if running else [name])
        return forward(*args, **kwargs)

    def trace(name: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        order.append(name)
        tangled.extend([name] if running else [])
        running.append(name)
        output = forward(*args, **kwargs)
        outputs[running.pop()] = _shapes(output)
        return output

    modules = {model.get_submodule(name): name for name in names}
    stubs = {
        layer: partial(within, name, layer.forward)
        for block, name in modules.items()
        for layer in layers.intersection(block.modules())
    }
    with _forwards(stubs | {m: partial(trace, name, m.forward) for m, name in modules.items()}):
        _call(model, batch)
    return order, outputs, tangled + [name for name, n in Counter(order).items() if n > 1]


def _last_reader(model: Any, blocks: Mapping[Any, Any], place: int, batch: Any) -> int:
    """All blocks give ones; then this one gives other values, to see whose inputs change.

    NaN survives any arithmetic, and noise changes a discrete choice such as a router's.
    """

    def inputs_after(value: float | None) -> dict[int, Any]:
        seen = {}

        def answer(index: int, shapes: Any, /, *args: Any, **kwargs: Any) -> Any:
            seen[index] = [(x.shape, x.sum().item()) for x in tensors_in([args, kwargs])]
            if index == len(blocks) - 1:
                raise _Finished
            return _filled(shapes, value if index == place else 1.0)

        stubs = {block: partial(answer, i, each) for i, (block, each) in enumerate(blocks.items())}
        with _forwards(stubs), suppress(_Finished):
            _call(model, batch)
        return seen

    try:
        usual, *others = map(inputs_after, (1.0, torch.nan, None))
    except Exception:  # the model looks at the values, so it must always get the true ones
        return len(blocks)
    changed = [i for i in range(len(blocks)) for seen in others if seen.get(i) != usual.get(i)]
    return max([min(place + 1, len(blocks) - 1), *changed])


def _call(model: Any, batch: Any) -> None:
    """On a copy, since a model may change its arguments in place."""
    called(model, tree_map_only(torch.Tensor, torch.clone, batch))


class Replay:
    """What one batch needs in order to reach the next block."""

    def __init__(self, model: Any, batch: Any) -> None:
        self.batch, self._model = batch, model
        self._outputs: dict[Any, Any] = {}

    def run(self, block: Any, *, keep: bool) -> None:
        """Run the next block. If its output is kept, it answers with that from now on."""
        forward = block.forward

        def keeping(*args: Any, **kwargs: Any) -> Any:
            output = forward(*args, **kwargs)
            if keep:
                self._outputs[block] = output
            return output

        def finish(*_: Any) -> None:  # a hook, so that the block's other hooks run first
            raise _Finished

        stubs = {done: partial(_answer, output) for done, output in self._outputs.items()}
        hook = block.register_forward_hook(finish)
        with hook, _forwards(stubs | {block: keeping}), suppress(_Finished):
            _call(self._model, self.batch)

    def mask(self, layer_name: str, reads_encoder: bool) -> Any:
        """The attention mask, if any, of the tokens that a layer reads."""
        two_stacks = getattr(getattr(self._model, "config", None), "is_encoder_decoder", False)
        decodes = two_stacks and "encoder" not in layer_name.split(".") and not reads_encoder
        key = "decoder_attention_mask" if decodes else "attention_mask"
        return self.batch.get(key) if isinstance(self.batch, Mapping) else None

    def forget(self, blocks: list[Any]) -> None:
        """Keep only the shapes of outputs that no later block reads."""
        for block in self._outputs.keys() & blocks:
            self._outputs[block] = _shapes(self._outputs[block])


class _Shape:
    def __init__(self, tensor: Any) -> None:
        self._shape, self._options = tensor.shape, {"dtype": tensor.dtype, "device": tensor.device}

    def filled(self, value: float | None) -> Any:
        """With noise, for None."""
        if value is None:
            noise = torch.randn(self._shape, generator=torch.Generator().manual_seed(0))
            return (10 * noise).to(**self._options)
        return torch.full(self._shape, value, **self._options)


def _shapes(output: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda x: _Shape(x) if x.is_floating_point() else x, output)


def _filled(shapes: Any, value: float | None) -> Any:
    return tree_map_only(_Shape, lambda shape: shape.filled(value), shapes)


def _answer(output: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Copies, since the model may go on in place."""
    return _filled(tree_map_only(torch.Tensor, torch.clone, output), 1.0)


@contextmanager
def _forwards(stubs: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Give these modules another `forward`."""
    before = {module: vars(module).get("forward") for module in stubs}
    try:
        for module, stub in stubs.items():
            vars(module)["forward"] = stub
        yield
    finally:
        for module, own in before.items():
            vars(module).pop("forward", None)
            vars(module).update({"forward": own} if own else {})
