"""Each layer is calibrated on the inputs that it really has, in models of unusual habits."""

import copy

import pytest

torch = pytest.importorskip("torch")
nn = torch.nn

from psfit.torch import prune  # noqa: E402
from tests.test_one_shot import ROWS, assert_same_weights, true_errors  # noqa: E402


class InPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(16, 16) for _ in range(3)))

    def forward(self, x):
        return self.layers(x.add_(1))


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(4))

    def forward(self, x):
        chosen = self.layers[0](x) > 0
        return self.layers[3](self.layers[2](self.layers[1](x)) * chosen)


@pytest.mark.parametrize("kind", [InPlace, Routed])
def test_reported_errors_are_the_true_ones(kind, monkeypatch):
    torch.manual_seed(0)
    model, rows = kind(), ROWS.clone()
    dense, errors = copy.deepcopy(model), prune(model, rows.split(128), 0.5)
    assert torch.equal(rows, ROWS)
    monkeypatch.setattr("tests.test_one_shot.ROWS", rows)
    assert errors == pytest.approx(true_errors(model, dense), rel=1e-3)


def test_under_autocast_later_blocks_see_the_pruned_ones():
    torch.manual_seed(0)
    models = [model := nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)), copy.deepcopy(model)]
    for each, cached in zip(models, (True, False), strict=True):
        with torch.autocast("cpu", cache_enabled=cached):
            prune(each, ROWS, 0.7)
    assert_same_weights(*models)


def test_the_padding_of_an_encoder_and_of_its_decoder_does_not_count():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    model = transformers.T5Model(transformers.T5Config(vocab_size=50, **sizes))
    tokens, places = torch.randint(50, (2, 30, 12)), torch.arange(12).expand(30, 12)
    bare = {"input_ids": tokens[0, :, :9], "decoder_input_ids": tokens[1, :, :5]}
    padded = {"input_ids": tokens[0], "attention_mask": places < 9}
    padded |= {"decoder_input_ids": tokens[1], "decoder_attention_mask": places < 5}
    expected = prune(copy.deepcopy(model), bare, 0.5)
    assert prune(model, padded, 0.5) == pytest.approx(expected, rel=1e-2)
