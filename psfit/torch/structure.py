"""From budgets by layer to the axes that they limit."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from psfit.problems.patterns import Pattern
from psfit.torch.budgets import Budget, by_layer, count_of
from psfit.torch.bundles import Bundle, bundles_of, members_of, parameter_names
from psfit.torch.layout import Axis, Layout
from psfit.torch.modules import TRANSPOSED, weighted_layers
from psfit.torch.removal import can_remove


def layout_of(model: Any, example: Any, budgets: Any) -> Layout:
    """The axes that the budgets limit.

    One budget for all layers leaves out what it cannot apply to: the model's own inputs and
    outputs, and filters that cannot be removed. A named layer's are then just set to zero.
    """
    layers, named = weighted_layers(model), not isinstance(budgets, Budget)
    wanted = by_layer(budgets, layers)
    shapes = {name: tuple(value.shape) for name, value in model.named_parameters()}
    bundles = [b for b in bundles_of(model, example, layers) if _k(b, wanted) < b.axis.size]
    if not can_remove(model, example, shapes, [bundle.axis for bundle in bundles]):
        bundles = [b for b in bundles if can_remove(model, example, shapes, [b.axis])]
    axes = [replace(bundle.axis, k=_k(bundle, wanted)) for bundle in bundles]
    for name, budget in wanted.items():
        if not named or any(name in bundle.producers for bundle in bundles):
            budget = replace(budget, filters=None)
        shares = [bundle.consumers[name] for bundle in bundles if name in bundle.consumers]
        if not named or (shares and sum(part for part, _ in shares) == shares[0][1]):
            budget = replace(budget, channels=None)
        if named and budget.shapes is not None and layers[name].weight.ndim == 2:
            raise ValueError(f"{name!r} is a linear layer, which has no shapes")
        axes += _own_axes(model, name, layers[name], budget).values()
    for name, budget in wanted.items():  # last, so that they choose among what the others leave
        if budget.pattern:
            axes += _pattern_axes(model, name, Pattern.of(None, budget.pattern), axes, named=named)
    return Layout(shapes, axes)


def _pattern_axes(
    model: Any, name: str, pattern: Pattern, others: list[Axis], *, named: bool
) -> list[Axis]:
    """The axis of a layer's N:M pattern; none if it limits nothing, or need not apply."""
    layer = model.get_submodule(name)
    weight, width = layer.weight, layer.weight.shape[not isinstance(layer, TRANSPOSED)]
    members = members_of(parameter_names(model), layer, False, np.arange(width))
    if named:
        pattern.require_width(repr(name), width)
    if named and members is None:
        raise ValueError(f"the weight of {name!r} is computed or shared, so it cannot be pruned")
    if members is None or width % pattern.m or not pattern.sparsity:
        return []
    place = members[0].parameter, members[0].dimension
    for axis in others:
        if axis.root and any((own.parameter, own.dimension) == place for own in axis.members):
            raise ValueError(
                f"the budget on {axis.name} removes channels of {name!r}, which would break up "
                f"its runs of {pattern.m}. Export the smaller model first, and prune that"
            )
    n, size = pattern.kept(pattern.m), weight.numel()
    label = f"{name}.{pattern.name}"
    return [Axis(label, size, size // pattern.m * n, members, runs=(n, pattern.m))]


def _k(bundle: Bundle, wanted: Mapping[str, Budget]) -> int:
    """The tightest budget on it."""
    size, none = bundle.axis.size, Budget()
    limits = [count_of(wanted.get(name, none).filters, size) for name in bundle.producers]
    for name, (_, width) in bundle.consumers.items():
        limits.append(max(1, size * count_of(wanted.get(name, none).channels, width) // width))
    return min(limits)


def _own_axes(model: Any, name: str, layer: Any, budget: Budget) -> dict[str, Axis]:
    """Those of its budgets that limit it, as axes that touch no other layer."""
    shape, flipped = layer.weight.shape, isinstance(layer, TRANSPOSED)
    sizes = {
        "filters": shape[flipped],
        "channels": shape[not flipped],
        "shapes": math.prod(shape[2:]),
    }
    axes = {}
    for kind, size in sizes.items():
        if (k := count_of(getattr(budget, kind), size)) < size:
            members = members_of(parameter_names(model), layer, kind == "filters", np.arange(size))
            if members is None:
                raise ValueError(
                    f"the weight of {name!r} is computed or shared, so it cannot be pruned"
                )
            if kind == "shapes":
                members = [replace(members[0], dimension=2)]
            members = [m for m in members if m is members[0] or len(layer.bias) == size]
            axes[kind] = Axis(f"{name}.{kind}", size, k, members)
    return axes
