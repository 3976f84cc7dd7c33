"""N:M patterns while training."""

import copy

import pytest

import psfit

torch = pytest.importorskip("torch")

from psfit.torch import Budget, HierarchicalPruner  # noqa: E402
from tests.test_torch import IMAGES, Branches, assert_same_outputs, pruned, residual  # noqa: E402


def kept_in_runs(weight, m, dimension=1):
    return set((weight != 0).movedim(dimension, -1).reshape(-1, m).sum(1).tolist())


def test_ranks_end_with_one_model_that_has_the_pattern_wherever_it_fits():
    start = residual()

    def agent(comm):
        pruner = pruned(copy.deepcopy(start), Budget(pattern="2:4"), comm=comm, ranks_per_node=1)
        return pruner.export([IMAGES]), pruner.kept

    (model, kept), (other, _) = psfit.run_agents(2, agent)
    assert_same_outputs(model, other)
    assert model[0].weight.all()  # it has three channels
    for name in ("3.body.0", "4.body.3", "4.link.0", "7"):
        weight = model.get_submodule(name).weight
        assert kept_in_runs(weight, 4) == {2}
        assert kept[f"{name}.2:4"].tolist() == (weight != 0).flatten().tolist()


def test_the_largest_of_each_run_stay():
    model = torch.nn.Sequential(torch.nn.Linear(8, 2))
    weight = torch.tensor([[1.0, -4, 3, 2, 0, 1, 0, -2], [8, 5, -6, 7, 2, 1, 1, 1]])
    model[0].weight.data = weight.clone()
    HierarchicalPruner(model, torch.ones(2, 8), {"0": Budget(pattern="1:4")}).finish()
    assert model[0].weight.nonzero().tolist() == [[0, 1], [0, 7], [1, 0], [1, 4]]


def test_a_transposed_convolution_and_a_pattern_beside_filters():
    model = pruned(Branches(), {"up": Budget(pattern="2:5")}).export()
    assert kept_in_runs(model.up.weight, 5, dimension=0) == {2}
    model = pruned(residual(), {"3.body.0": Budget(filters=0.5, pattern="2:4")}).export()
    weight = model.get_submodule("3.body.0").weight
    assert (len(weight), kept_in_runs(weight, 4)) == (4, {2})


def test_bad_patterns():
    for pattern in ("4:2", "half", 0.5):
        with pytest.raises(ValueError, match="'N:M'"):
            Budget(pattern=pattern)
    with pytest.raises(ValueError, match="multiple of 4 inputs, but '0' has 3"):
        pruned(residual(), {"0": Budget(pattern="2:4")})
    with pytest.raises(ValueError, match="would break up its runs"):
        pruned(residual(), Budget(filters=0.5, pattern="2:4"))
