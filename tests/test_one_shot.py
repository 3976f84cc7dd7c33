"""Pruning trained PyTorch modules in one shot."""

import copy
import shutil
import weakref
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

import psfit
from tests.layers import BUDGETS, assert_budget

torch = pytest.importorskip("torch")
nn = torch.nn

from psfit.io import progress  # noqa: E402
from psfit.torch import prune  # noqa: E402

ROWS = torch.randn(384, 16, generator=torch.Generator().manual_seed(0)).cumsum(1) / 3
BATCHES = ROWS.split(128)
STORED = Path(__file__).parent / "stored" / "pruned-block-v1.pt"


@pytest.fixture(autouse=True)
def seeded():
    torch.set_num_threads(1)
    torch.manual_seed(0)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.gate, self.down = nn.Linear(16, 32), nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        return x + self.down(self.up(x) * self.gate(x).tanh())


def stack(depth=3):
    return nn.Sequential(*(Residual() for _ in range(depth)))


def true_errors(model, dense):
    """Of each layer, on the inputs that it has in the pruned model."""
    found, twin = {}, copy.deepcopy(model)

    def measure(name, layer, args, kwargs):
        x = (*args, *kwargs.values())[0]
        found[name] = share(x @ layer.weight.T, x @ dense.get_submodule(name).weight.T)

    for name, layer in twin.named_modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_pre_hook(partial(measure, name), with_kwargs=True)
    twin(ROWS)
    return found


def share(found, target):
    return float((found - target).detach().square().sum() / target.detach().square().sum())


def assert_same_weights(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0, equal_nan=True)


@contextmanager
def unchanged(model):
    before = copy.deepcopy(model)
    yield
    assert_same_weights(model, before)
    for module in model.modules():
        assert module.training
        assert "forward" not in vars(module)


@pytest.mark.parametrize("budget", BUDGETS, ids=lambda budget: budget["pattern"])
def test_a_layer_is_pruned_as_its_matrix_is(budget):
    layer = nn.Linear(16, 24)
    W, bias = layer.weight.detach().numpy().T.copy(), layer.bias.clone()
    prune(layer, ROWS, **budget)
    assert_budget(V := layer.weight.detach().numpy().T, **budget)
    gram = (ROWS.T @ ROWS).numpy()
    units = (gram.diagonal() @ W**2) ** (0.25 * (budget["pattern"] == "unstructured"))
    assert_allclose(V, psfit.sparsify(W / units, gram, **budget) * units, atol=1e-4)
    assert layer.bias.equal(bias)


def test_a_block_is_fitted_to_what_the_pruned_ones_before_it_give():
    dense = stack()
    errors = prune(model := copy.deepcopy(dense), iter(BATCHES), 0.6)
    assert list(errors) == list(expected := true_errors(model, dense))
    for name in (f"{block}.{part}" for block in range(3) for part in ("up", "gate")):
        assert errors[name] == pytest.approx(expected[name], rel=1e-3)
    prune(dense[2:], [model[:2](batch) for batch in BATCHES], 0.6)
    assert_same_weights(dense[2], model[2])
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 1},
        {"kernel_size": (3, 2), "stride": 2, "padding": 1, "dilation": (1, 2)},
        {"kernel_size": 3, "padding": "same", "padding_mode": "reflect"},
    ],
)
def test_convolutions(options):
    dense, images = nn.Conv2d(8, 6, bias=False, **options), torch.randn(16, 8, 7, 9).cumsum(1)
    (error,) = prune(layer := copy.deepcopy(dense), images.split(5), pattern="2:4").values()
    assert error == pytest.approx(share(layer(images), dense(images)), rel=1e-3)
    assert ((layer.weight == 0).unflatten(1, (2, 4)).sum(2) == 2).all()
    assert error < share(
        dense._conv_forward(images, dense.weight * (layer.weight != 0), None), dense(images)
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions(dtype):
    model = stack(2)
    expected = prune(copy.deepcopy(model), BATCHES, 0.5)
    assert prune(model.to(dtype), ROWS.to(dtype).split(128), 0.5) == pytest.approx(
        expected, rel=0.2
    )
    assert model[1].up.weight.dtype == dtype
    assert_budget(model[1].up.weight.detach().float().numpy(), 0.5)


def test_half_precision_activations_whose_squares_would_overflow():
    (error,) = prune(nn.Linear(16, 8).half(), (1000 * ROWS).half(), 0.5).values()
    assert 0 < error < 0.1


def test_tied_excluded_and_running_values_are_left_alone():
    model = nn.Sequential(*stack(4), nn.BatchNorm1d(16), nn.Dropout())
    model[1].up.weight = model[0].up.weight
    before = copy.deepcopy(model.state_dict())
    errors = prune(model, BATCHES, 0.5, exclude=["2", "*.gate"])
    assert list(errors) == ["0.down", "1.down", "3.up", "3.down"]
    changed = [name for name, value in model.state_dict().items() if not value.equal(before[name])]
    assert changed == [f"{name}.weight" for name in errors]
    assert model[1].up.weight is model[0].up.weight


def test_any_name_of_a_shared_module_excludes_it():
    model = stack(2).append(nn.Identity())
    model[2] = model[0]
    assert list(prune(model, BATCHES, 0.5, exclude=iter(["2", "*.gate"]))) == ["1.up", "1.down"]
    assert model[0].up.weight.all()


def test_an_encoder_of_pytorch_with_padding():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)
    padding = (torch.arange(8) > 5).expand(48, 8)
    with pytest.warns(UserWarning, match="out_proj' did not run"):
        errors = prune(model, {"src": ROWS.view(48, 8, 16), "src_key_padding_mask": padding}, 0.5)
    assert len(errors) == 4
    assert model.use_nested_tensor


def test_a_batch_may_hold_sparse_and_strided_tensors():
    class Graph(Residual):
        def forward(self, x, links, scale):
            return super().forward(scale * (links @ x))

    batch = ROWS, torch.eye(len(ROWS)).to_sparse(), torch.ones(4)[::4]
    assert len(prune(Graph(), [batch], 0.5)) == 3


def test_autocast_sees_the_pruned_weights():
    layer = nn.Linear(16, 8)
    with torch.autocast("cpu"):
        prune(layer, ROWS, 0.5)
        assert layer(ROWS).equal(copy.deepcopy(layer)(ROWS))


def test_weights_of_inference_mode_are_pruned_only_under_it():
    with torch.inference_mode():
        layer = nn.Linear(16, 8)
    with pytest.raises(ValueError, match="Call prune under it too"):
        prune(layer, ROWS, 0.5)
    with torch.inference_mode():
        prune(layer, ROWS, 0.5)
        assert layer.weight.count_nonzero() == 64


def test_a_linear_layer_that_gives_more_than_its_product():
    class Router(nn.Linear):
        def forward(self, x):
            return super().forward(x).topk(2)

    model = stack(1).append(Router(16, 4))
    with unchanged(model), pytest.raises(ValueError, match=r"layer '1' gives a .* Exclude it"):
        prune(model, BATCHES, 0.5)


class Wired(nn.Module):
    """Four layers in a list, which any function may call."""

    def __init__(self, wiring):
        super().__init__()
        self.layers, self.wiring = nn.ModuleList(nn.Linear(16, 16) for _ in range(4)), wiring

    def forward(self, x):
        return self.wiring(x, *self.layers)


@pytest.mark.parametrize(
    "wiring",
    [
        lambda x, a, b, c, d: d(c(b(first := a(x))) + first),
        lambda x, a, b, c, d: a(b(c(d(x).relu_()).mul_(2))),
        lambda x, a, b, c, d: d(a(x) * b(x) + c(input=x)),
    ],
    ids=["a long skip", "backwards and in place", "branches"],
)
def test_each_layer_sees_its_true_inputs(wiring):
    dense = Wired(wiring)
    errors = prune(model := copy.deepcopy(dense), BATCHES, 0.5)
    assert errors == pytest.approx(true_errors(model, dense), rel=1e-3)


def test_a_layer_that_runs_twice_or_never():
    model = Wired(lambda x, a, b, c, d: c(b(a(b(x)))))
    with pytest.warns(UserWarning, match="'layers.3' did not run"):
        assert len(prune(model, BATCHES, 0.5)) == 3
    assert [int((layer.weight == 0).sum()) for layer in model.layers] == [128, 128, 128, 0]


def test_a_block_whose_layers_are_called_past_it():
    model = Wired(lambda x, a, b, c, d: d(c(b(a.down(a.up(x) + a.gate(x))))))
    model.layers[0] = Residual()
    assert len(prune(model, BATCHES, 0.5)) == 6


def test_few_rows_dead_inputs_and_grouped_layers_are_survived():
    layer, alive = nn.Linear(16, 8), torch.arange(16) % 2
    with pytest.warns(UserWarning, match="fewer calibration rows than inputs"):
        (error,) = prune(layer, ROWS[:3] * alive, 0.5).values()
    assert error < 1e-6
    assert not layer.weight[:, ::2].any()
    model = nn.Sequential(nn.Conv2d(4, 4, 1, groups=2), nn.Conv2d(4, 4, 1))
    with pytest.warns(UserWarning, match="'0' are grouped"):
        assert list(prune(model, ROWS.view(-1, 4, 2, 2), 0.5)) == ["1"]


def test_only_the_latest_activations_are_held():
    model, seen, alive = stack(6), [], []

    class Watched(Residual):
        def forward(self, x):
            alive.append(sum(reference() is not None for reference in seen))
            seen.append(weakref.ref(y := super().forward(x)))
            return y

    for block in model:
        block.__class__ = Watched
    prune(model, BATCHES, 0.5, effort="low")
    assert max(alive) <= len(BATCHES) + 1


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"batches": []}, "batches is empty"),
        ({"batches": ROWS[:0]}, "no layer got any calibration rows"),
        ({"batches": 3}, "iterable of inputs"),
        ({"batches": ["some text"]}, "must hold tensors"),
        ({"batches": [(ROWS, ROWS)]}, "without targets"),
        ({"batches": [ROWS, ROWS * torch.nan]}, "layer '0.up' contain NaN"),
        ({"pattern": "3:6"}, "multiple of 6 inputs, but layer '0.up' has 16. Exclude it"),
        ({"exclude": "0.upp"}, "Did you mean '0.up'"),
        ({"exclude": "*"}, "no Linear"),
        ({"exclude": [nn.Linear]}, "names of modules"),
        ({"sparsity": 1}, "below 1"),
        ({"progress": "no"}, "progress"),
        ({"checkpoint": 3}, "path of a folder"),
    ],
)
def test_bad_input_leaves_the_model_as_it_was(changes, cause):
    with unchanged(model := stack()), pytest.raises(ValueError, match=cause):
        prune(model, **{"batches": BATCHES, "sparsity": 0.5} | changes)


@contextmanager
def failing(model, error):
    """The last block raises, once the first has been pruned."""

    def hook(layer, args):
        if not model[0].up.weight.all():
            raise error

    with model[-1].down.register_forward_pre_hook(hook):
        yield


def test_a_late_failure_leaves_the_model_as_it_was():
    with (
        unchanged(model := stack()),
        failing(model, KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        prune(model, BATCHES, 0.5)
    model[2].gate.bias.data[0] = torch.nan
    with unchanged(model), pytest.raises(ValueError, match=r"layer '2\.gate' contain NaN"):
        prune(model, BATCHES, 0.5)
    model[2].gate.weight.data[0] = torch.inf
    with pytest.raises(ValueError, match=r"weight of '2\.gate' contains NaN"):
        prune(model, BATCHES, 0.5)


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    model, options = stack(), {"checkpoint": tmp_path / "run"}
    expected = prune(whole := copy.deepcopy(model), BATCHES, 0.5)
    with failing(model, MemoryError), pytest.raises(MemoryError):
        prune(model, BATCHES, 0.5, **options)
    written = {path: path.stat().st_ino for path in (tmp_path / "run").iterdir()}
    assert len(written) == 2
    assert prune(model, BATCHES, 0.5, **options) == expected
    assert_same_weights(model, whole)
    assert written == {path: path.stat().st_ino for path in written}


def test_a_checkpoint_of_another_run_or_a_damaged_one_is_refused(tmp_path):
    model, call = stack(2), {"batches": BATCHES, "sparsity": 0.5, "checkpoint": tmp_path}
    prune(copy.deepcopy(model), **call)
    for changes, cause in [
        ({"sparsity": 0.6}, "sparsity is 0.5 in the state"),
        ({"batches": BATCHES[:2]}, "checksum of the batches"),
        ({"model": stack(2)}, "checksum of the weights"),
    ]:
        with pytest.raises(ValueError, match=f"cannot resume .*{cause}"):
            prune(**{"model": model} | call | changes)
    state = torch.load(path := tmp_path / "block-0001.pt")
    torch.save(state | {"version": 2}, path)
    with unchanged(model), pytest.raises(ValueError, match="version 2"):
        prune(model, **call)
    path.write_bytes(path.read_bytes()[:-99])
    with unchanged(model), pytest.raises(ValueError, match=r"block-0001\.pt is damaged"):
        prune(model, **call)


def stored_run(folder):
    layer = nn.Linear(4, 2, bias=False)
    layer.weight.data = torch.tensor([[1.0, -4, 3, 2], [8, 5, -6, 7]])
    return prune(layer, torch.eye(4), pattern="2:4", checkpoint=folder), layer.weight


def test_the_stored_checkpoint_opens(tmp_path):
    path = shutil.copy(STORED, tmp_path / "block-0000.pt")
    errors, weight = stored_run(tmp_path)
    assert errors == {"": pytest.approx(66 / 204, rel=1e-4)}
    assert_allclose(weight.detach(), [[0, -4, 3, 0], [8, 0, 0, 7]], atol=1e-3)
    assert path.read_bytes() == STORED.read_bytes()


@pytest.mark.parametrize("shown", [True, False])
def test_progress(monkeypatch, capsys, shown):
    monkeypatch.setattr(progress, "_LINE_EVERY", 1e-3)
    prune(stack(), BATCHES, 0.5, progress=shown)
    assert (" of 3" in capsys.readouterr().err) == shown


def test_ranks_agree_with_one_process_and_on_errors(tmp_path):
    dense = stack()
    expected = prune(copy.deepcopy(dense), BATCHES, 0.7, effort="low")

    def agent(comm):
        model, own = copy.deepcopy(dense), [(), BATCHES[:2], BATCHES[2:]][comm.rank]
        with unchanged(model), failing(model, OSError("late")):
            with pytest.raises(OSError, match="rank 1: late"):
                prune(model, own, 0.7, effort="low", checkpoint=tmp_path, comm=comm)
            with pytest.raises(ValueError, match="sparsity must be the same"):
                prune(model, own, comm.rank / 4, comm=comm)
        return model, prune(model, own, 0.7, effort="low", checkpoint=tmp_path, comm=comm)

    results = psfit.run_agents(3, agent)
    for model, errors in results:
        # Uneven shares round differently, and here one weight in a mask is worth a percent.
        assert errors == pytest.approx(expected, rel=0.05)
        assert_same_weights(model, results[0][0])
        assert_budget(model[2].down.weight.detach().numpy(), 0.7)
    # The checkpoint serves any number of ranks.
    assert prune(dense, BATCHES, 0.7, effort="low", checkpoint=tmp_path) == results[0][1]
