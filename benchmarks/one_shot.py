"""Pruning pretrained language models. Run as a module, this is the job of two ranks."""

import copy
import json
import time
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import transformers

import psfit.torch
from benchmarks import pruning_peers
from benchmarks.measuring import data_folder, figure, header, row, sized, verdict
from benchmarks.resources import job
from psfit.comm.base import Communicator
from psfit.comm.mpi import connect
from psfit.estimators.sparsifying import Pruning
from psfit.problems.patterns import Pattern
from psfit.torch.language import batches_of, perplexity, windows
from psfit.torch.layers import chosen_layers
from psfit.torch.one_shot import BlockByBlock, by_admm

DISTILGPT2, SMOLLM2 = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH = 256
BUDGETS = {"70%": (0.7, "unstructured"), "2:4": (None, "2:4"), "50%": (0.5, "unstructured")}
PEERS = {
    "magnitude": pruning_peers.magnitude,
    "Wanda": pruning_peers.wanda,
    "SparseGPT": pruning_peers.sparsegpt,
}
#: The most solving time at each effort, as a multiple of SparseGPT's.
EFFORTS = {"low": 2, "normal": 5}
DAMPING = psfit.torch.prune.__kwdefaults__["damping"]


def loaded(name, n_windows, n_test=16):
    """The model, and its windows for calibration and for the test."""
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if sized(False, True):
        body = model.base_model
        del (body.h if hasattr(body, "h") else body.layers)[2:]
    counts = {"valid": sized(n_windows, 16), "test": sized(n_test, 2)}
    return model, *(
        windows(data_folder() / f"wikitext2_{part}.txt.gz", tokenizer, count, LENGTH)
        for part, count in counts.items()
    )


@dataclass
class Outcome:
    perplexity: float
    #: Seconds of the processor, in the solver and in all.
    solving: float
    total: float
    exact: bool


def meets(W, pattern):
    """Whether a matrix of outputs by inputs has exactly the zeros of a budget."""
    if pattern.m > 1:
        return bool(((W != 0).reshape(-1, pattern.m).sum(1) == pattern.kept(pattern.m)).all())
    return np.count_nonzero(W) == pattern.kept(W.size)


def _pruned(dense, calibration, test, pattern, method):
    """All methods go through psfit's loop over the blocks."""
    model, comm, solving, exact = copy.deepcopy(dense), Communicator(), 0.0, True

    def solve(gram, weights):
        nonlocal solving, exact
        began = time.process_time()
        if method in PEERS:
            runs = (pattern.kept(pattern.m), pattern.m) if pattern.m > 1 else None
            found = PEERS[method](weights, gram, pattern.sparsity, runs)
        else:
            found = by_admm(Pruning(pattern, DAMPING, method), comm, gram, weights)
        solving += time.process_time() - began
        exact &= all(meets(W, pattern) for W in found)
        return found

    began, tokens = time.process_time(), calibration[:1] if method == "magnitude" else calibration
    run = BlockByBlock(model, chosen_layers(model, (), pattern)[0], comm, solve)
    run.prune(batches_of(tokens, comm))
    total = time.process_time() - began
    return Outcome(perplexity(model, test, comm), solving, total, exact)


def _compare(name, n_windows, n_test, most_rise=None):
    """`n_windows` has a count for each budget."""
    model, calibration, test = loaded(name, max(n_windows), n_test)
    dense = perplexity(model, test, Communicator())
    for pattern in ("unstructured", "2:4"):  # load the kernels
        psfit.sparsify(np.eye(4), np.eye(4), 0.5, pattern=pattern)
    print(f"`{name}`. On {len(test)} test windows, the dense model's perplexity is {dense:.1f}.\n")
    header("budget", "windows", "method", "perplexity", "solving", "in all", "targets")
    for label, count in zip(sized(BUDGETS, ["2:4"]), n_windows, strict=False):
        outcomes, tokens = {}, calibration[:count]
        for method in (*PEERS, *EFFORTS):
            outcomes[method] = own = _pruned(
                model, tokens, test, Pattern.of(*BUDGETS[label]), method
            )
            targets = _verdicts(outcomes, method) if method in EFFORTS else []
            if most_rise and (label, method) == ("70%", "normal"):
                rise = (own.perplexity - dense) / (outcomes["SparseGPT"].perplexity - dense)
                targets.append(
                    verdict(f"{rise:.2f} of its rise, for {most_rise}", rise <= most_rise)
                )
            title = f'psfit, `effort="{method}"`' if method in EFFORTS else method
            seconds = (f"{figure(value)} s" for value in (own.solving, own.total))
            row(label, len(tokens), title, figure(own.perplexity), *seconds, "; ".join(targets))


def _verdicts(outcomes, effort):
    own, most = outcomes[effort], EFFORTS[effort]
    multiple = own.solving / outcomes["SparseGPT"].solving
    lowest = all(own.perplexity < outcomes[peer].perplexity for peer in PEERS)
    return [
        verdict("below the peers", lowest),
        verdict("exact budget", own.exact),
        verdict(f"{multiple:.1f}x SparseGPT's solving, for {most}x", multiple <= most),
    ]


def distilgpt2():
    _compare(DISTILGPT2, (48, 24, 24), 16, most_rise=0.25)


def smollm2():
    _compare(SMOLLM2, (12, 12, 12), 8)


def two_ranks():
    one, two, apart, exact = job(ranks=2, module="one_shot")
    header("1 rank", "2 ranks", "speed-up", "largest difference in a layer's error", "budgets")
    speed = verdict(f"{one / two:.2f}x, for 1.6x", one / two >= 1.6)
    agreement = verdict(f"{apart:.4%}, for 0.1%", apart <= 1e-3)
    row(f"{figure(one)} s", f"{figure(two)} s", speed, agreement, verdict("exact", exact))


def _on_ranks():
    from benchmarks.on_ranks import WORLD, seconds_of

    dense, calibration, _ = loaded(DISTILGPT2, 48)
    psfit.sparsify(np.eye(4), np.eye(4), 0.5)  # load the kernels
    seconds, errors = [], []
    for comm in (None, WORLD):
        model, ranks = copy.deepcopy(dense), connect(comm)
        prune = partial(psfit.torch.prune, model, batches_of(calibration, ranks), 0.7, comm=comm)
        seconds.append(seconds_of(lambda run=prune: errors.append(run(progress=False)), ranks.size))
    if WORLD.rank == 0:
        alone, together = errors
        apart = max(abs(together[name] / alone[name] - 1) for name in alone)
        weights = (model.get_submodule(name).weight.detach().numpy() for name in together)
        exact = all(meets(W, Pattern.of(0.7, "unstructured")) for W in weights)
        print(json.dumps([*seconds, apart, exact]))


if __name__ == "__main__":
    _on_ranks()
