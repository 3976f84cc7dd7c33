"""``psfit prune``."""

import json
import math
import os
import shutil
import tempfile
import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

from psfit.cli.job import ranks
from psfit.cli.terminal import note, show
from psfit.comm.base import Communicator
from psfit.estimators.sparsifying import Pruning
from psfit.kernels import threads
from psfit.kernels.cuda.gpu import open_gpu
from psfit.kernels.cuda.library import GpuUnavailableError
from psfit.problems.checks import require_integer
from psfit.problems.patterns import Pattern
from psfit.problems.placement import rank_on_node
from psfit.solvers.summary import Summary


def run(args: Namespace) -> int:
    """Load, measure, prune, measure again and save."""
    comm = ranks()
    with comm.agreed():  # a bad option should not wait for a download
        _check(args, writes=comm.rank == 0)
        try:
            import torch
            import transformers

            from psfit.torch import language, prune
        except ModuleNotFoundError as error:
            raise ValueError(
                f"`psfit prune` needs {error.name}: install psfit with its `transformers` extra"
            ) from error
    index, cores = rank_on_node(comm), comm.share_of_cores()
    torch.set_num_threads(threads.default_count(cores))
    transformers.logging.disable_progress_bar()
    with comm.agreed():
        device = _device(args.device, index, torch.cuda.is_available())
        model, tokenizer = language.load(args.model)
        length = _length(args.length, model.config)
        calibration, test = _texts(args, language.windows, tokenizer, length)
        if max(calibration.max(), test.max()) >= len(model.get_input_embeddings().weight):
            raise ValueError(f"the tokenizer of {args.model} gives tokens that the model lacks")
        model.to(device)
    before = language.perplexity(model, test, comm)
    with comm.agreed():
        if not math.isfinite(before):
            raise ValueError(f"the perplexity of {args.model} is {before} before any pruning")
    heads = [n for n, module in model.named_modules() if module is model.get_output_embeddings()]
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as notes:
        errors = prune(
            model,
            language.batches_of(calibration, comm),
            args.sparsity,
            pattern=args.pattern,
            exclude=[*args.exclude, *heads],
            damping=args.damping,
            effort=args.effort,
            checkpoint=args.checkpoint,
            comm=comm,
        )
    with comm.agreed():
        if comm.rank == 0:
            _save([model, tokenizer], Path(args.out).resolve())
    after = language.perplexity(model, test, comm)
    if comm.rank == 0:
        for warning in notes:
            note(f"warning: {warning.message}")
        note(f"saved the model to {args.out}")
        weights = [model.get_submodule(name).weight for name in errors]
        report = {
            "perplexity_before": before,
            "perplexity_after": after,
            "n_weights": sum(weight.numel() for weight in weights),
            "n_zeros": sum(int((weight == 0).sum()) for weight in weights),
            "n_calibration_tokens": calibration.numel(),
            "n_test_tokens": test.numel(),
            "errors": errors,
        }
        show(json.dumps(report, indent=1) if args.json else _summary(report, device, comm))
    return 0


def _check(args: Namespace, *, writes: bool) -> None:
    Pruning(Pattern.of(args.sparsity, args.pattern), args.damping, args.effort)
    require_integer("--windows", args.windows, least=1)
    require_integer("--test-windows", args.test_windows, least=1)
    if args.length is not None:
        require_integer("--length", args.length, least=2)
    for path in filter(None, (args.text, args.test_text)):
        if not os.path.isfile(path):
            raise FileNotFoundError(f"there is no file {path}")
    out = Path(args.out).resolve()
    if args.checkpoint and Path(args.checkpoint).resolve().is_relative_to(out):
        raise ValueError("--checkpoint must lie outside --out")
    if writes and out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise FileExistsError(f"--out must be a new or empty folder, but {args.out} is in use")
    if writes and not os.access(out.parent, os.W_OK):
        raise PermissionError(f"cannot write {args.out}: {out.parent} is no folder to write in")


def _device(request: str, index: int | None, torch_has_gpu: bool) -> str:
    if request == "cpu" or (request == "auto" and not torch_has_gpu):
        return "cpu"
    if not torch_has_gpu:
        raise GpuUnavailableError("PyTorch sees no GPU. Install a build of it for CUDA")
    return open_gpu(index).name


def _length(wanted: int | None, config: Any) -> int:
    most = getattr(config, "max_position_embeddings", None)
    if wanted and most and wanted > most:
        raise ValueError(f"--length is {wanted}, but the model reads at most {most} tokens")
    return wanted or min(256, most or 256)


def _texts(args: Namespace, windows: Any, tokenizer: Any, length: int) -> tuple[Any, Any]:
    """The windows for calibration, and those for the test, which never overlap them."""
    if args.test_text:
        calibration = windows(args.text, tokenizer, args.windows, length)
        test = windows(args.test_text, tokenizer, args.test_windows, length)
    else:
        both = windows(args.text, tokenizer, wanted := args.windows + args.test_windows, length)
        n_test = max(1, len(both) * args.test_windows // wanted)
        calibration, test = both[:-n_test], both[-n_test:]
    for path, own in ((args.text, calibration), (args.test_text, test)):
        if not len(own):
            raise ValueError(
                f"{path} is too short for windows of {length} tokens. Give more text, or a "
                "smaller --length"
            )
    return calibration, test


def _save(parts: list[Any], out: Path) -> None:
    """The folder appears whole, or not at all."""
    holder = tempfile.mkdtemp(prefix=".psfit-", dir=out.parent)
    try:
        for part in parts:
            part.save_pretrained(Path(holder, "model"))
        os.replace(Path(holder, "model"), out)
    finally:
        shutil.rmtree(holder)


def _summary(report: dict[str, Any], device: str, comm: Communicator) -> Summary:
    errors, share = report["errors"], report["n_zeros"] / report["n_weights"]
    worst = max(errors, key=errors.get)
    facts = {
        "perplexity": "{perplexity_before:.2f} before, {perplexity_after:.2f} after".format(
            **report
        ),
        "tokens": "{n_calibration_tokens:,} to calibrate, {n_test_tokens:,} to test".format(
            **report
        ),
        "error": f"at most {errors[worst]:.3g}, in {worst}",
        "device": device + f", {comm.size} ranks" * (comm.size > 1),
    }
    title = f"{len(errors)} layers pruned: {share:.1%} of {report['n_weights']:,} weights are zero"
    return Summary(title, facts=facts)
