"""Pruning Hugging Face's models, from Python and by `psfit prune`."""

import copy
import gzip
import json
import math
import shutil
from pydoc_data.topics import topics

import pytest

from tests import launching
from tests.language import LICENCE, tiny, tiny_folder
from tests.layers import assert_budget

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from psfit.torch import prune  # noqa: E402

TOKENS = torch.randint(200, (12, 32), generator=torch.Generator().manual_seed(0))
SHORT = "--windows", 8, "--test-windows", 2, "--effort", "low", "--device", "cpu"
load = transformers.AutoModelForCausalLM.from_pretrained


def perplexity(model, tokens):
    with torch.no_grad():
        logits = model(tokens).logits[:, :-1]
    return math.exp(torch.nn.functional.cross_entropy(logits.mT, tokens[:, 1:]))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_folder(tmp_path_factory.mktemp("tiny"))


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_the_result_is_an_ordinary_model(kind, tmp_path):
    model = tiny(kind).to(torch.bfloat16)
    keys, embedding = list(model.state_dict()), model.get_input_embeddings().weight.clone()
    errors = prune(model, TOKENS.split(4), pattern="2:4")
    assert len(errors) == {"gpt2": 8, "llama": 14}[kind]
    assert list(model.state_dict()) == keys
    model.save_pretrained(tmp_path)
    again = load(tmp_path, dtype="auto")
    assert again.lm_head.weight.equal(embedding)
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
    for name in errors:
        weight = again.get_submodule(name).weight.detach().float().numpy()
        assert_budget(weight if kind == "gpt2" else weight.T, 0.5, "2:4")


@pytest.mark.parametrize("kind", ["gpt2", "opt"])
def test_padding_does_not_count(kind):
    padded = transformers.BatchEncoding(
        {"input_ids": TOKENS, "attention_mask": (torch.arange(32) < 20).long().expand(12, 32)}
    )
    expected = prune(tiny(kind), TOKENS[:, :20], 0.5, effort="low")
    assert prune(tiny(kind), padded, 0.5, effort="low") == pytest.approx(expected, rel=0.01)


def test_a_pretrained_model_does_better_than_by_magnitude():
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        dense = load("distilbert/distilgpt2")
    except OSError as error:
        pytest.skip(f"distilgpt2 cannot be downloaded: {error!s:.100}")
    text = " ".join((topics["types"] + topics["execmodel"]).split())
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"][: 10 * 128]).view(10, 128)
    model, crude = copy.deepcopy(dense), copy.deepcopy(dense)
    others = ["*.h.[1-5]", "*.mlp.c_proj"]
    errors = prune(model, tokens[:8].split(1), 0.7, exclude=others, effort="low")
    assert len(errors) == 3
    for name in errors:
        assert_budget(model.get_submodule(name).weight.detach().numpy(), 0.7)
        weight = crude.get_submodule(name).weight.detach()
        weight *= weight.abs() > weight.abs().quantile(0.7)
    before, ours, theirs = (perplexity(each, tokens[8:]) for each in (dense, model, crude))
    assert ours - before < (theirs - before) / 2


def test_the_command(folder, tmp_path, command):
    (zipped := tmp_path / "text.gz").write_bytes(gzip.compress(LICENCE.read_bytes()))
    options = "--text", zipped, "--sparsity", 0.7, "--checkpoint", tmp_path / "blocks", *SHORT
    report = json.loads(command("prune", folder, *options, "--out", tmp_path / "a", "--json").out)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "a")
    test = torch.tensor(tokenizer(LICENCE.read_text())["input_ids"][8 * 64 : 10 * 64]).view(2, 64)
    for when, path in {"before": folder, "after": tmp_path / "a"}.items():
        assert report[f"perplexity_{when}"] == pytest.approx(perplexity(load(path), test), rel=1e-4)
    assert report["n_zeros"] / report["n_weights"] == pytest.approx(0.7, abs=1e-3)
    printed = command("prune", folder, *options, "--out", tmp_path / "b").out
    assert "8 layers pruned: 70.0%" in printed
    assert f"{report['perplexity_after']:.2f} after" in printed


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ((), "give a sparsity"),
        (("--pattern", "2:5"), "multiple of 5"),
        (("--sparsity", 0.5, "--text", "absent.txt"), "no file absent.txt"),
        (("--sparsity", 0.5, "--text", "short.txt"), "short.txt is too short"),
        (("--sparsity", 0.5, "--test-text", "bytes.txt"), "not UTF-8"),
        (("--sparsity", 0.5, "--length", 65), "at most 64 tokens"),
        (("--sparsity", 0.5, "--out", "."), "new or empty folder"),
        (("--sparsity", 0.5, "--checkpoint", "out/blocks"), "outside --out"),
    ],
)
def test_bad_options_write_nothing(folder, tmp_path, monkeypatch, command, written, options, cause):
    monkeypatch.chdir(tmp_path)
    files = {written("few words", "short.txt"), written(b"\xff" * 999, "bytes.txt")}
    printed = command(
        "prune", folder, "--text", LICENCE, "--out", "out", *SHORT, *options, status=2
    )
    assert cause in printed.err
    assert set(tmp_path.iterdir()) == files


def saved(kind, **changes):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 256}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    build = getattr(transformers, kind)
    return lambda path: build(build.config_class(**sizes | changes)).save_pretrained(path)


def inflated():
    model = tiny("gpt2")
    model.lm_head.weight.data *= 1e5
    return model


def without_tokenizer(path):
    for file in path.glob("tokenizer*"):
        file.unlink()


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (shutil.rmtree, "which is no folder"),
        (lambda path: (path / "model.safetensors").write_bytes(b"cut"), "cannot load"),
        (without_tokenizer, "has no tokenizer"),
        (saved("BertForMaskedLM"), "not a causal language model"),
        (saved("LlamaModel"), "lacks lm_head.weight"),
        (saved("LlamaForCausalLM", vocab_size=9), "tokens that the model lacks"),
        (lambda path: inflated().save_pretrained(path), "is inf before any pruning"),
    ],
)
def test_a_bad_model_is_refused(folder, tmp_path, command, spoil, cause):
    spoil(model := shutil.copytree(folder, tmp_path / "model"))
    options = "--text", LICENCE, "--sparsity", 0.5, "--out", tmp_path / "out", *SHORT
    assert cause in command("prune", model, *options, status=2).err
    assert not (tmp_path / "out").exists()


@pytest.mark.mpi
def test_two_ranks_equal_one(folder, tmp_path, command):
    (text := tmp_path / "text.txt").write_text(topics["types"])
    words = "prune", folder, "--text", text, "--sparsity", 0.7, "--json", "--device", "cpu", "--out"
    alone = json.loads(command(*words, tmp_path / "one").out)
    job = launching.psfit(*words, tmp_path / "two", ranks=2)
    assert job.returncode == 0, job.stderr
    together = json.loads(job.stdout)
    assert together.pop("errors") == pytest.approx(alone.pop("errors"), rel=1e-3)
    assert together == pytest.approx(alone, rel=1e-3)
    assert_budget(load(tmp_path / "two").transformer.h[1].mlp.c_fc.weight.detach().numpy(), 0.7)
