"""Single layers of distilgpt2, cut down until slower methods can be run on them."""

import time
from functools import cache, partial
from itertools import product

import numpy as np
import torch

import psfit
from benchmarks import pruning_peers
from benchmarks.measuring import figure, header, repeated, row, sized, verdict
from benchmarks.one_shot import DAMPING, DISTILGPT2, loaded
from psfit.comm.base import Communicator
from psfit.problems.sparsity import Sparsity
from psfit.solvers.bicadmm.iteration import Iteration, Schedule
from psfit.solvers.driver import Driver

INPUTS, OUTPUTS, SPARSITY = 256, sized(128, 8), 0.75
PARTS = "attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"
#: The first consensus and bilinear penalties that Bi-cADMM is tried with, for a unit diagonal.
#: None is its own choice, and with a smaller one it commits itself to a support later.
PENALTIES = list(product([0.03, 0.5], [None, 1e-9]))


def _layers(blocks):
    """Each layer's name, its first weights as inputs by outputs, and those inputs' Gram matrix."""
    model, calibration, _ = loaded(DISTILGPT2, 16)
    names = [f"h.{block}.{part}" for block in sized(blocks, [0]) for part in PARTS]
    layers, grams = {name: model.transformer.get_submodule(name) for name in names}, {}

    def watch(name, layer, args):
        X = args[0].flatten(0, 1)[:, :INPUTS].double().numpy()
        grams[name] = X.T @ X

    for name, layer in layers.items():
        layer.register_forward_pre_hook(partial(watch, name))
    with torch.no_grad():
        model.transformer(calibration, use_cache=False)
        for name, layer in layers.items():
            yield name, layer.weight.detach()[:INPUTS, :OUTPUTS].double().numpy(), grams[name]


def _error(V, W, gram):
    return np.vdot(V - W, gram @ (V - W)) / np.vdot(W, gram @ W)


def _damped(gram):
    return gram + DAMPING * np.diag(gram.diagonal())


def _timed(run):
    times, result = repeated(run, 1, warm=False, clock=time.process_time)
    return f"{figure(1e3 * times.median)} ms", result


def against_greedy():
    psfit.sparsify(np.eye(32), np.eye(32), 0.5, pattern="per_output")  # load the kernels
    header("layer", "greedy removal", "psfit", "ratio", "target")
    for name, W, gram in _layers([0, 2, 5]):
        count = round((1 - SPARSITY) * INPUTS)
        slow, theirs = _timed(partial(pruning_peers.greedy, W.T, gram, count))
        fast, ours = _timed(partial(psfit.sparsify, W, gram, SPARSITY, pattern="per_output"))
        theirs, ours = _error(theirs.T, W, gram), _error(ours, W, gram)
        cells = f"{figure(theirs)}, {slow}", f"{figure(ours)}, {fast}", f"{ours / theirs:.3f}"
        row(f"`{name}`", *cells, verdict("no higher", ours <= theirs))


def _bilinear_mask(W, gram, penalties):
    """By the package's own Bi-cADMM, on all the weights as one vector."""
    lengths = np.sqrt(gram.diagonal())
    H, start = _damped(gram) / np.outer(lengths, lengths), W * lengths[:, None]
    shifted = cache(lambda rho: rho * np.linalg.inv(H + rho * np.eye(len(H))))

    def proximal(point, rho):
        return (start + shifted(rho) @ (point.reshape(W.shape) - start)).ravel()

    sparsity = Sparsity.build(round((1 - SPARSITY) * W.size), np.ones(W.size, bool))
    schedule = Schedule(*penalties, True, 1e-3, 2000, None)
    mask = np.zeros(W.size, bool)
    mask[Iteration(sparsity, 0, 1.0, schedule, Communicator()).run(proximal, Driver())] = True
    return mask.reshape(W.shape)


def _refitted_error(mask, W, gram):
    V, H = np.zeros(W.shape), _damped(gram)
    for v, w, kept in zip(V.T, W.T, mask.T, strict=True):
        v[kept] = np.linalg.solve(H[np.ix_(kept, kept)], H[kept] @ w)
    return _error(V, W, gram)


def against_bilinear():
    psfit.sparsify(np.eye(4), np.eye(4), 0.5)  # load the kernels
    _bilinear_mask(np.eye(4), np.eye(4), PENALTIES[0])
    header("layer", "projection", f"bilinear step, the best of {len(PENALTIES)} settings")
    for name, W, gram in _layers([2]):

        def measured(run, W=W, gram=gram):
            seconds, found = _timed(run)
            return _refitted_error(found != 0, W, gram), seconds

        outcomes = [measured(partial(psfit.sparsify, W, gram, SPARSITY))]
        outcomes.append(min(measured(partial(_bilinear_mask, W, gram, own)) for own in PENALTIES))
        row(f"`{name}`", *(f"{figure(error)}, {seconds}" for error, seconds in outcomes))
