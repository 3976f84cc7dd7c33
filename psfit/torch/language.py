"""Loading a language model, text as windows of tokens, and the perplexity on them."""

import gzip
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch

from psfit.comm.base import Communicator
from psfit.torch.modules import evaluating

# About this many tokens make a batch.
_BATCH_TOKENS = 1024
# A first guess at the characters of a token, so that a long file is not read to its end.
_CHARACTERS = 8


def load(name: str) -> tuple[Any, Any]:
    """The causal language model in a folder or of a Hugging Face name, and its tokenizer."""
    import transformers

    try:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype="auto", trust_remote_code=False, output_loading_info=True
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # each reader of weights has kinds of its own
        cause = str(error).partition("\n")[0]
        what = "" if os.path.isdir(name) else ", which is no folder, as a Hugging Face name"
        raise ValueError(f"cannot load the language model {name}{what}: {cause}") from error
    # transformers makes up what it does not find, and takes an encoder for a causal model.
    is_masked = type(model.config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if is_masked and not getattr(model.config, "is_decoder", True):
        raise ValueError(f"{name} is not a causal language model. Use psfit.torch.prune for it")
    if missing := report["missing_keys"]:
        raise ValueError(f"{name} is not a whole language model: it lacks {min(missing)}")
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError(f"{name} has no tokenizer. Save the model's own into its folder")
    return model, tokenizer


def windows(path: str | os.PathLike[str], tokenizer: Any, count: int, length: int) -> Any:
    """The first `count` runs of `length` tokens in a UTF-8 file, which may be gzipped.

    A short file gives fewer.
    """
    text = ""
    tokens: list[int] = []
    opener: Any = gzip.open if Path(path).suffix == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8") as file:
            # The spare token is the one that the end of the text may have cut.
            while len(tokens) <= count * length:
                if not (more := file.read(max(len(text), _CHARACTERS * count * length))):
                    break
                text += more
                tokens = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    except (UnicodeDecodeError, EOFError, gzip.BadGzipFile) as error:
        raise ValueError(f"{path} is not UTF-8 text, plain or gzipped: {error}") from error
    count = min(count, len(tokens) // length)
    return torch.tensor(tokens[: count * length], dtype=torch.long).view(count, length)


def batches_of(tokens: Any, comm: Communicator) -> list[dict[str, Any]]:
    """This rank's share of some windows, as a model's arguments."""
    batches = tokens.split(max(1, _BATCH_TOKENS // tokens.shape[1]))
    return [{"input_ids": own, "use_cache": False} for own in batches[comm.rank :: comm.size]]


def perplexity(model: Any, tokens: Any, comm: Communicator) -> float:
    """Over all tokens of the windows but their first. Collective."""

    def loss() -> Any:
        total = 0.0
        with evaluating(model), torch.no_grad():
            for window in tokens[comm.rank :: comm.size].to(model.device):
                logits = model(input_ids=window[None], use_cache=False).logits[0, :-1].float()
                total += torch.nn.functional.cross_entropy(logits, window[1:]).item()
        return np.array([total])

    try:
        return math.exp(comm.sum_of(loss, 1)[0] / len(tokens))
    except OverflowError:
        return math.inf
