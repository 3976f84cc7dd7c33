"""Tiny language models with random weights."""

import pytest

from tests.launching import ROOT

LICENCE = ROOT / "LICENSE"
_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 256}
_OWN = {"gpt2": {}, "llama": {"intermediate_size": 32}, "opt": {"ffn_dim": 32}}


def tiny(kind):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    shared = {"max_position_embeddings": 64, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(
        kind, tie_word_embeddings=True, **_SIZES, **shared, **_OWN[kind]
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def tiny_folder(path):
    """A saved model, whose tokens are bytes."""
    tiny("gpt2").save_pretrained(path)
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(path)
    return path
