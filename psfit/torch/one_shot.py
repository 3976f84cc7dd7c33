"""Pruning a trained model in one shot, block by block."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch

from psfit.comm.base import Communicator
from psfit.comm.mpi import connect
from psfit.estimators.sparsifying import Pruning
from psfit.io.progress import Progress
from psfit.kernels import threads
from psfit.kernels.cuda.gpu import tried_out
from psfit.kernels.device import device_of
from psfit.problems.checks import require_flag
from psfit.problems.patterns import Pattern
from psfit.solvers.driver import Driver
from psfit.torch.block_files import BlockFiles, checksum
from psfit.torch.calibration import Calibration, LayerSums
from psfit.torch.layers import as_array, assign_matrix, chosen_layers, weight_of
from psfit.torch.modules import evaluating, moved, tensors_in
from psfit.torch.replay import Replay, blocks_of, padded

#: From a Gram matrix, and the weights of the layers that share it, to new weights.
Solve = Callable[[Any, list[Any]], list[Any]]


def prune(
    model: Any,
    batches: Iterable[Any],
    sparsity: float | None = None,
    *,
    pattern: str = "unstructured",
    exclude: Iterable[str] | str = (),
    damping: float = 0.01,
    effort: str = "normal",
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
    comm: Any = None,
) -> dict[str, float]:
    """Make the weights of a trained model sparse, in place and without training. Collective.

    It takes each Linear, Conv2d and Hugging Face Conv1D layer whose weight is not tied to another.
    Each block is fitted on the inputs that the pruned blocks before it give.
    After any error, Ctrl-C too, the model is as it was.

    Parameters
    ----------
    model : torch.nn.Module
        On its device, in any precision, and the same on every rank.
    batches : iterable of tensors, or of tuples or dicts of the model's arguments
        This rank's calibration data. Tokens outside an ``attention_mask`` do not count.
    sparsity, pattern, damping, effort, comm
        As for `psfit.sparsify`, for each layer.
    exclude : names in ``model.named_modules()``, perhaps with wildcards
        These modules, and all inside them, stay dense.
    checkpoint : path of a folder, optional
        Each block is saved there as it is done, and is not pruned again by the same call.
    progress : bool, default True
        Show on standard error how far a long run has come.

    Returns
    -------
    dict
        For each pruned layer, the squared change of its outputs, as a share of their square.
        It is measured on the inputs that the layer had while its own block was still dense.
    """
    comm = connect(comm)
    with comm.agreed():
        settings = Pruning(Pattern.of(sparsity, pattern), damping, effort)
        require_flag("progress", progress)
        layers, unable = chosen_layers(model, exclude, settings.pattern)
        batches = _listed(batches, next(model.parameters()).device)
        weights = checksum([layer.weight for layer in layers.values()])
        data = sum(checksum(tensors_in(batch)) for batch in batches)
    identity = settings.plain() | {
        "the layers": list(layers),
        "the checksum of the weights": weights,
    }
    comm.require_same(identity | {"the use of a checkpoint": checkpoint is not None})
    identity["the checksum of the batches"] = sum(comm.collect(data))
    files = None if checkpoint is None else BlockFiles(checkpoint, identity, comm)
    run = BlockByBlock(model, layers, comm, partial(by_admm, settings, comm), files)
    shown = Progress().shown(run.driver) if progress and comm.rank == 0 else nullcontext()
    with shown, run.undone_on_error(), padded(model):
        run.prune(batches)
        with comm.agreed():  # a filter may make a warning an error
            if not run.errors:
                raise ValueError(
                    "no layer got any calibration rows: the batches have no rows, or all their "
                    "tokens are masked, or the model does not call the layers"
                )
            for message in _notes(run, unable):
                warnings.warn(message, UserWarning, stacklevel=2)
    return run.errors


def by_admm(settings: Pruning, comm: Communicator, gram: Any, weights: list[Any]) -> list[Any]:
    """A `Solve`, given the first two arguments."""
    if not settings.pattern.sparsity:
        return weights
    solver, pattern, found = settings.solver(gram), settings.pattern, []
    for W in weights:
        units = _output_units(W, gram) if pattern.name == "unstructured" else 1.0
        found.append(solver.solve(W / units, pattern, comm.subgroup()) * units)
    return found


def _output_units(W: Any, gram: Any) -> Any:
    """For each output, the square root of its size, as a column.

    A few large outputs would otherwise take the weights that the model needs in its small ones.
    """
    xp = device_of(W).xp
    squares = xp.square(W, dtype=np.float64) @ xp.diag(gram)
    shares = xp.where(squares > 0, squares / xp.maximum(squares.max(), 1e-300), 1.0)
    return (shares**0.25).astype(np.float32)[:, None]


class BlockByBlock:
    """One run. It holds the inputs of one block, and that block's sums."""

    def __init__(
        self,
        model: Any,
        layers: Mapping[str, Any],
        comm: Communicator,
        solve: Solve,
        files: BlockFiles | None = None,
    ) -> None:
        self.layers, self._model, self._comm, self._solve = layers, model, comm, solve
        self.driver, self._files = Driver(), files
        self.errors: dict[str, float] = {}
        #: The layers that had fewer rows than inputs.
        self.short: list[str] = []
        self._originals: dict[str, Any] = {}
        comm.subgroup()

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """The weights that this puts back wait on the host."""
        try:
            yield
        except BaseException:
            for name, weight in self._originals.items():
                self.layers[name].weight.detach().copy_(weight)
            raise
        finally:  # a caller's autocast would go on with its copies of the old weights
            torch.clear_autocast_cache()

    def prune(self, batches: list[Any]) -> None:
        """Collective."""
        comm, count = self._comm, threads.default_count(self._comm.share_of_cores())
        with evaluating(self._model), torch.no_grad(), threads.limit(count, long_products=True):
            with self.driver.phase("finding the blocks"):
                last_readers = self._blocks(batches)
            blocks = [self._model.get_submodule(name) for name in last_readers]
            replays = [Replay(self._model, batch) for batch in batches]
            for place, block in enumerate(self.driver.course.each("block", blocks)):
                self._prune_block(place, block, replays)
                unread = [
                    blocks[i] for i, last in enumerate(last_readers.values()) if last == place
                ]
                with comm.agreed():
                    for replay in replays if blocks[place + 1 :] else ():
                        replay.run(block, keep=True)
                        replay.forget(unread)

    def _blocks(self, batches: list[Any]) -> dict[str, int]:
        """As the first rank with a batch finds them."""
        comm, found = self._comm, None
        with comm.agreed():
            device = device_of(as_array(next(iter(self.layers.values())).weight[:1]))
            device = tried_out(device) if device.is_gpu else device
            try:
                found = (
                    blocks_of(self._model, self.layers.values(), batches[0]) if batches else None
                )
            except TypeError as error:
                raise ValueError(
                    f"batches must hold the model's inputs, without targets: {error}"
                ) from error
        with device.current():
            comm.use_device(device)
        known = [blocks for blocks in comm.collect(found) if blocks is not None]
        with comm.agreed():
            if not known:
                raise ValueError("batches is empty" + " on every rank" * (comm.size > 1))
        return known[0]

    def _prune_block(self, place: int, block: Any, replays: list[Replay]) -> None:
        comm, inside = self._comm, set(block.modules())
        layers = {n: x for n, x in self.layers.items() if x in inside and n not in self.errors}
        saved, calibration = self._files and self._files.read(place), Calibration(block, layers)
        with comm.agreed():
            self._originals |= {n: x.weight.to("cpu", copy=True) for n, x in layers.items()}
            for replay in () if saved else replays:
                calibration.add(replay)
        if not saved:
            saved = self._solved(calibration.totals(comm))
            if self._files:
                self._files.write(place, saved)
        for name, weight in saved["weights"].items():
            layers[name].weight.copy_(weight)
        torch.clear_autocast_cache()  # it may hold the dense weights
        self.errors |= saved["errors"]
        self.short += saved["short"]

    def _solved(self, sums: dict[str, LayerSums]) -> dict[str, Any]:
        """Prune these layers, and return what a checkpoint keeps of them."""
        errors, short = dict.fromkeys(sums, 0.0), [n for n, s in sums.items() if s.is_short]
        while sums:
            gram = next(iter(sums.values())).gram
            group = {name: sums.pop(name) for name in list(sums) if sums[name].gram is gram}
            with self._comm.agreed(), (device := device_of(gram)).current():
                if not device.xp.isfinite(gram).all():
                    raise ValueError(f"the inputs of layer {min(group)!r} overflow when squared")
                before = [weight_of(self.layers[name]) for name in group]
                after = self._solve(gram, before)
                for (name, own), W0, W in zip(group.items(), before, after, strict=True):
                    assign_matrix(layer := self.layers[name], W)
                    if not layer.weight.isfinite().all():
                        raise ValueError(f"the weights of {name!r} overflow {layer.weight.dtype}")
                    errors[name] = own.error(weight_of(layer) - W0)
        weights = {name: self.layers[name].weight.detach() for name in errors}
        return {"weights": weights, "errors": errors, "short": short}


def _notes(run: BlockByBlock, unable: list[str]) -> list[str]:
    def some(names: list[str]) -> str:
        return ", ".join(map(repr, names[:3])) + f" and {len(names) - 3} more" * (len(names) > 3)

    idle = [name for name in run.layers if name not in run.errors]
    notes = {
        "are grouped, or have computed or quantised weights, and so stay dense": unable,
        "did not run on the batches, and so stay dense": idle,
        "had fewer calibration rows than inputs. Give more batches, or more damping": run.short,
    }
    return [f"the layers {some(names)} {what}" for what, names in notes.items() if names]


def _listed(batches: Any, device: Any) -> list[Any]:
    if torch.is_tensor(batches) or isinstance(batches, Mapping):
        batches = [batches]
    if not isinstance(batches, Iterable):
        raise ValueError(f"batches must be an iterable of inputs, not {batches!r:.60}")
    listed = [moved(batch, device) for batch in batches]
    for batch in (batch for batch in listed if not tensors_in(batch)):
        raise ValueError(f"a batch must hold tensors, but {batch!r:.60} has none")
    return listed
