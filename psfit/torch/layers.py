"""Layers as matrices of outputs by inputs, and their inputs and outputs as rows."""

import difflib
from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import Any

import torch
from torch import nn

from psfit.kernels.cuda.gpu import adopt
from psfit.problems.patterns import Pattern
from psfit.torch.modules import require_module


def as_array(tensor: Any) -> Any:
    """In float32: a CuPy array on the tensor's GPU, or else a NumPy array."""
    single = tensor.detach().float()
    return adopt(single) if single.is_cuda else single.cpu().numpy()


def _is_conv1d_of_transformers(layer: Any) -> bool:
    """That is a linear layer whose weight is inputs by outputs."""
    return any(
        kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")
        for kind in type(layer).__mro__
    )


def matrix_of(layer: Any, weight: Any) -> Any:
    """A view with the outputs first. A convolution's channels come last, as N:M wants them."""
    if isinstance(layer, nn.Conv2d):
        return weight.permute(0, 2, 3, 1)
    return weight if isinstance(layer, nn.Linear) else weight.T


def input_rows(layer: Any, x: Any) -> Any:
    """What the matrix multiplies, in the order of `output_rows`."""
    if not isinstance(layer, nn.Conv2d):
        return x.reshape(-1, x.shape[-1])
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    x = nn.functional.pad(
        x.reshape(-1, *x.shape[-3:]), layer._reversed_padding_repeated_twice, mode
    )
    patches = nn.functional.unfold(x.float(), layer.kernel_size, layer.dilation, 0, layer.stride)
    return patches.unflatten(1, (x.shape[1], -1)).permute(0, 3, 2, 1).reshape(-1, patches.shape[1])


def output_rows(layer: Any, y: Any) -> Any:
    """A float32 copy, without the bias."""
    y = y.movedim(-3, -1) if isinstance(layer, nn.Conv2d) else y
    return y.reshape(-1, y.shape[-1]).float() - (0 if layer.bias is None else layer.bias)


def chosen_layers(model: Any, exclude: Any, pattern: Pattern) -> tuple[dict[str, Any], list[str]]:
    """The layers to prune, by name, and the names of those that cannot be."""
    require_module(model)
    modules = dict(model.named_modules())
    # A module may have several names, and any of them excludes it.
    aliases = dict(model.named_modules(remove_duplicate=False))
    spared = {aliases[name] for name in _matches(aliases, exclude)}
    tensors = (p for module in modules.values() for p in module.parameters(recurse=False))
    uses = Counter((p.device, p.data_ptr()) for p in tensors)
    layers, unable = {}, []
    for name, layer in modules.items():
        known = isinstance(layer, nn.Linear | nn.Conv2d) or _is_conv1d_of_transformers(layer)
        if not known or layer in spared:
            continue
        weight = dict(layer.named_parameters(recurse=False)).get("weight")
        if weight is not None and weight.is_meta:
            raise ValueError(f"the weight of {name!r} is not in memory. Load the whole model")
        if weight is None or getattr(layer, "groups", 1) > 1 or not weight.is_floating_point():
            unable.append(name)
        elif weight.numel() and uses[weight.device, weight.data_ptr()] == 1:
            width = matrix_of(layer, weight).shape[-1]
            pattern.require_width(f"layer {name!r}", width, ". Exclude it")
            if weight.is_inference() and not torch.is_inference_mode_enabled():
                raise ValueError(
                    f"the weight of {name!r} was made under torch.inference_mode, and cannot be "
                    "changed outside it. Call prune under it too"
                )
            if not weight.detach().isfinite().all():
                raise ValueError(f"the weight of {name!r} contains NaN or infinity")
            layers[name] = layer
    if not layers:
        raise ValueError(
            "the model has no Linear, Conv2d or Conv1D layer to prune, apart from those that are "
            "excluded, tied, grouped or computed"
        )
    return layers, unable


def _matches(names: Iterable[str], exclude: Any) -> set[str]:
    """The modules that a name or a wildcard of `exclude` covers, and all inside them."""
    is_one = isinstance(exclude, str) or not isinstance(exclude, Iterable)
    wanted = [exclude] if is_one else list(exclude)
    if not all(isinstance(item, str) for item in wanted):
        raise ValueError(f"exclude must hold the names of modules, not {exclude!r:.100}")
    paths = {name: list(accumulate(name.split("."), "{}.{}".format)) for name in names}
    found = set()
    for item in wanted:
        own = {name for name, path in paths.items() if any(fnmatchcase(x, item) for x in path)}
        if not own:
            close = difflib.get_close_matches(item, paths, n=1, cutoff=0)[0]
            raise ValueError(f"exclude: the model has no module {item!r}. Did you mean {close!r}?")
        found |= own
    return found


def weight_of(layer: Any) -> Any:
    """A copy of a layer's weight, as a NumPy or CuPy matrix."""
    return as_array(matrix_of(layer, layer.weight).flatten(1)).copy()


def assign_matrix(layer: Any, array: Any) -> None:
    """Overwrite a layer's weight with a NumPy or CuPy matrix."""
    view = matrix_of(layer, layer.weight)
    view.copy_(torch.from_dlpack(array).reshape(view.shape))
