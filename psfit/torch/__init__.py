"""Pruning and sparse training of PyTorch modules. It needs psfit's `torch` extra."""

try:
    from psfit.torch.budgets import Budget
    from psfit.torch.gates import WeightGates
    from psfit.torch.one_shot import prune
    from psfit.torch.pruner import HierarchicalPruner
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"psfit.torch needs {error.name}: install psfit with its `torch` extra", name=error.name
    ) from error

__all__ = ["Budget", "HierarchicalPruner", "WeightGates", "prune"]
