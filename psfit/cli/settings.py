"""From the options of `fit` and `path` to the settings that the estimators take."""

from argparse import Namespace
from dataclasses import replace
from typing import Any

from psfit.estimators.checkpoints import Checkpoint
from psfit.estimators.settings import CLASSIFIER_L2, SOLVERS, Settings
from psfit.problems.losses import ADJUSTABLE, LOSSES

_SOLVER_OPTIONS = ("graph", "gap", "node_limit", "exchange", "rounds", "participation", "dropout")
_LOSS_OPTIONS = {
    "huber_delta": "huber",
    "quantile": "quantile",
    "power": "tweedie",
    "dispersion": "negative_binomial",
}


def checkpoint_of(args: Namespace) -> Checkpoint | None:
    """None without ``--checkpoint``."""
    if args.checkpoint is None:
        if args.resume or args.checkpoint_every is not None:
            raise ValueError("--resume and --checkpoint-every need --checkpoint FILE")
        return None
    every = Checkpoint.every if args.checkpoint_every is None else args.checkpoint_every
    return Checkpoint(args.checkpoint, every=every, resume=args.resume)


def settings_of(args: Namespace, loss: str, k: int) -> Settings:
    """For this loss, which may have been found from the target, and up to k features."""
    classifies = LOSSES[loss].classifies
    if args.class_weight and not classifies:
        raise ValueError(f"--class-weight needs a classifier, but the loss is {loss}")
    bounded = args.lower is not None or args.upper is not None
    return Settings(
        k=k,
        loss=_loss(args, loss),
        l2=CLASSIFIER_L2 * classifies if args.l2 is None else args.l2,
        ties=args.ties or "breslow",
        class_weight=args.class_weight,
        fit_intercept=args.fit_intercept and loss != "cox",
        standardize=args.standardize,
        include=args.include or None,
        unpenalized=args.unpenalized or None,
        bounds=(args.lower, args.upper) if bounded else None,
        interactions=args.interactions,
        reference=_references(args.reference) or None,
        missing=args.missing,
        solver=_solver(args),
        effort=args.effort,
        time_limit=args.time_limit,
        random_state=args.random_state,
    )


def _loss(args: Namespace, name: str) -> Any:
    """The loss's name, or the loss itself if an option changes it."""
    loss: Any = name
    for option, own in _LOSS_OPTIONS.items():
        if (value := getattr(args, option)) is not None:
            if args.loss != own:
                raise ValueError(f"--{option.replace('_', '-')} needs --loss {own}")
            loss = ADJUSTABLE[own](value)
    return loss


def _references(pairs: list[str]) -> dict[str, str]:
    found = dict[str, str]()
    for pair in pairs:
        name, equals, level = pair.partition("=")
        if not equals:
            raise ValueError(f"--reference takes COLUMN=LEVEL, not {pair!r}")
        if found.setdefault(name, level) != level:
            raise ValueError(f"--reference names two levels of {name!r}")
    return found


def _solver(args: Namespace) -> Any:
    """The solver's name, or the solver itself if an option changes it."""
    usual: Any = SOLVERS[args.solver]
    given = {name: value for name in _SOLVER_OPTIONS if (value := getattr(args, name)) is not None}
    for name in given:
        if not hasattr(usual, name):
            able = " or ".join(key for key, solver in SOLVERS.items() if hasattr(solver, name))
            raise ValueError(f"--{name.replace('_', '-')} needs --solver {able}")
    return replace(usual, **given) if given else args.solver
