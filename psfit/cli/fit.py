"""``psfit fit``."""

import json
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from psfit.cli.figures import write_figures
from psfit.cli.job import job, ranks
from psfit.cli.profile import gathered, profile_summary
from psfit.cli.report import as_json, choice_as_json
from psfit.cli.terminal import note, show
from psfit.comm.launch import mark_shared
from psfit.estimators.inference import Splitting, inference_of
from psfit.estimators.ranking import ranking_of
from psfit.estimators.selection import FITS_IN_A_CHOICE, Choice, choose, in_words
from psfit.estimators.sizes import largest_size
from psfit.estimators.stability import stability_of
from psfit.estimators.training import Training
from psfit.estimators.wald import require_testable
from psfit.io.model_file import Model, write_model
from psfit.io.model_summary import model_summary
from psfit.problems.checks import require_integer

_FOR_FOLDS = ("folds", "repeats", "fold_groups", "scoring", "one_standard_error")


def run(args: Namespace) -> int:
    """Read, fit, print and save."""
    comm = ranks()
    with comm.agreed():
        choice, splitting = _choice(args), _splitting(args)
    k, n_fits = (largest_size(choice.ks), FITS_IN_A_CHOICE) if choice else (args.k, 1)
    n_fits *= 1 + splitting.n_splits if splitting else 1
    with job(args, comm, k, n_fits + (args.stability or 0) + (args.n_best or 0)) as (
        ready,
        dropped,
    ):
        model, studies = _fit(args, ready, choice, splitting)
    ready.meter.stamp(model.result, ready.driver.phases)
    profile = gathered(model.result, comm) if args.profile else []
    if comm.rank > 0:
        return 0

    for message in model.result.warnings:
        note(f"warning: {message}")
    try:
        if args.json:
            extras = choice_as_json(studies) | {"n_dropped": dropped, "n_ranks": comm.size}
            extras |= {"profile": profile} if profile else {}
            print(json.dumps(as_json(model) | extras, indent=1))
        else:
            _print(model, studies, comm.size, profile)
    finally:  # a closed pipe must not cost the model
        with _on_rank_0_alone():
            if args.out:
                write_model(model, args.out)
                note(f"saved the model to {args.out}")
    with _on_rank_0_alone():
        if args.plot:
            write_figures(args.plot, studies, model.settings["k"])
    return 0


@contextmanager
def _on_rank_0_alone() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise mark_shared(error) from None  # the others are done; nothing needs aborting


def _choice(args: Namespace) -> Choice | None:
    """How to choose k; None if it is given."""
    if args.stability is not None:
        require_integer("--stability", args.stability, least=1)
    if args.n_best is not None:
        require_integer("--n-best", args.n_best, least=1)
    options = {name: getattr(args, name) for name in ("max_k", "criterion", *_FOR_FOLDS)}
    given = [name for name, value in options.items() if value is not None and value is not False]
    if args.k is not None:
        if given:
            raise ValueError(f"--{given[0].replace('_', '-')} is for when -k is left out")
        return None
    by_folds = args.criterion in (None, "cv")
    if not by_folds and (idle := [name for name in given if name in _FOR_FOLDS]):
        raise ValueError(f"--{idle[0].replace('_', '-')} needs --criterion cv")
    if args.max_k is not None:
        require_integer("--max-k", args.max_k)
    if args.folds is not None:
        require_integer("--folds", args.folds, least=2)
    if args.repeats is not None:
        require_integer("--repeats", args.repeats, least=1)
    return Choice(
        ks=args.max_k,
        l2s=args.l2,
        criterion=args.criterion or "cv",
        one_standard_error=args.one_standard_error,
        cv=args.folds or 5,
        shuffle=by_folds,  # a file's rows are often sorted
        n_repeats=args.repeats or 1,
        scoring=args.scoring,
    )


def _splitting(args: Namespace) -> Splitting | None:
    """None without ``--infer``."""
    given = {"n_splits": args.splits, "alpha": args.alpha}
    given = {name: value for name, value in given.items() if value is not None}
    if given and not args.infer:
        raise ValueError("--splits and --alpha need --infer")
    if args.splits is not None:
        require_integer("--splits", args.splits, least=1)
    return Splitting(**given) if args.infer else None


def _fit(
    args: Namespace, ready: Training, choice: Choice | None, splitting: Splitting | None
) -> tuple[Model, dict[str, Any]]:
    """The model, and whatever else there is to plot, by the name of its plot."""
    studies: dict[str, Any]
    if splitting:  # a refusal should not wait for the fit
        require_testable(ready)
    if choice is None:
        model = ready.fit()
        studies = {"convergence": replace(model.result, history=list(model.result.history))}
    else:
        validation, sizes, notes = choose(ready, choice)
        model = sizes.model(sizes.ks.index(validation.k))
        model.result.warnings = [*model.result.warnings, *notes]
        studies = {"path": sizes, "validation": validation}
    checks = args.n_best or args.stability or splitting
    if checks and ready.comm.broadcast(ready.driver.interrupted):  # their searches would be cut too
        left_out = "Ctrl-C ended the fit, so the model was not checked."
        model.result.warnings = [*model.result.warnings, left_out]
        return model, studies
    if args.n_best:
        k, l2, earlier = model.settings["k"], model.settings["l2"], model.result.warnings
        studies["best_subsets"], notes = ranking_of(ready, k, l2, args.n_best, model.result)
        model = studies["best_subsets"].models[0]  # a heuristic may have found a better one
        model.result.warnings = list(dict.fromkeys([*earlier, *notes]))
    if args.stability:
        settings = model.settings
        studies["stability"], notes = stability_of(
            ready, settings["k"], settings["l2"], args.stability, 0.5
        )
        model.result.warnings = [*model.result.warnings, *notes]
    if splitting:
        studies["inference"], notes = inference_of(ready, splitting, choice)
        model.result.warnings = [*model.result.warnings, *notes]
    return model, studies


def _print(
    model: Model, studies: dict[str, Any], n_ranks: int, profile: list[dict[str, Any]]
) -> None:
    summary = model_summary(model, n_ranks)
    summary.facts.pop("warnings", None)  # they have gone to standard error
    if found := studies.get("validation"):
        summary.facts["chosen"] = in_words(found)
    tables = "best_subsets", "stability", "inference"
    others = [studies[name].summary() for name in tables if name in studies]
    show(summary, *others, *([profile_summary(profile, model.result)] if profile else []))
