"""`psfit.torch` on a real GPU, against the same training on the CPU."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose

import psfit

pytestmark = pytest.mark.gpu


def trained(device, method):
    """What two thread ranks end with, applied to the inputs."""
    import torch

    from psfit.torch import Budget, HierarchicalPruner, WeightGates

    torch.manual_seed(0)
    layers = torch.nn.Linear(6, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1)
    start = torch.nn.Sequential(*layers).double().to(device)
    X = torch.tensor(np.random.default_rng(0).normal(size=(128, 6)), device=device)

    def work(comm):
        model, x = copy.deepcopy(start), X[comm.rank :: 2]
        optimiser = torch.optim.SGD(model.parameters(), 0.05)
        if method == "gates":
            gates = WeightGates(model, 20, steps=100, comm=comm)
        else:
            pruner = HierarchicalPruner(model, x[:2], Budget(filters=0.5), comm=comm)
        for _ in range(200):
            optimiser.zero_grad()
            (model(x)[:, 0] - x[:, 3].relu()).square().mean().backward()
            for part in (gates, optimiser) if method == "gates" else (optimiser, pruner):
                part.step()
        return gates.finish() if method == "gates" else pruner.export()

    final = psfit.run_agents(2, work)[0]
    assert all(parameter.device.type == device for parameter in final.parameters())
    return final(X).detach().cpu().numpy()


@pytest.mark.parametrize("method", ["gates", "pruning"])
def test_training_on_the_gpu_equals_the_cpu(real_gpu, method):
    for package in ("torch", "torch_pruning"):
        pytest.importorskip(package)
    assert_allclose(trained("cuda", method), trained("cpu", method), atol=1e-6)


@pytest.mark.parametrize("pattern", ["unstructured", "2:4"])
def test_one_shot_pruning_on_the_gpu_equals_the_cpu(real_gpu, pattern):
    torch = pytest.importorskip("torch")
    pytest.importorskip("torch_pruning")
    from psfit.torch import prune

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 32))
    there, batches = copy.deepcopy(model).cuda(), torch.randn(2, 256, 32).unbind()
    expected = prune(model, batches, 0.5, pattern=pattern)
    assert prune(there, batches, 0.5, pattern=pattern) == pytest.approx(expected, rel=0.02)
    assert there[2].weight.is_cuda
    assert (there[2].weight == 0).sum() == 1024
