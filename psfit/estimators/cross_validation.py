"""The held-out loss of every size and ridge, in every fold."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from psfit.estimators.dealing import dealt
from psfit.estimators.identity import fingerprint
from psfit.estimators.paths import fit_paths, problem_for
from psfit.estimators.training import Training
from psfit.kernels.arrays import Floats, Indices
from psfit.problems.problem import Problem
from psfit.solvers.each_output import drafts_by_output
from psfit.solvers.models import Models
from psfit.solvers.plan import PathPlan

_NEEDS = "each needs a weight above zero in its test rows, and every class or an event in the rest"


def cross_validate(
    ready: Training, plan: PathPlan, splits: list[tuple[Floats, Floats]], scoring: Any = None
) -> tuple[Floats, Indices, list[str]]:
    """Scores as (folds, the plan's l2s, ks), the columns that any fold used, and any warnings."""
    comm, plan = ready.comm, replace(plan, share=plan.share / len(splits), draft=True)
    scores: list[Floats] = []
    columns, notes, tried = [], [], 0

    def fold(own: Training, _: int, train: Floats, test: Floats) -> tuple[Floats, Indices]:
        name = own.driver.checkpoint and f"fold {fingerprint(own, train, test)} {plan.key}"
        compute = partial(_fold, own, plan, train, test, scoring)
        if callable(scoring):  # a checkpoint cannot tell one function from another
            return compute()
        return own.driver.stage(f"{name} {scoring}" if scoring else name or "", own.comm, compute)

    for (losses, used), cut in dealt(
        ready, fold, splits, lambda: bool(scores) and ready.driver.expired(), name="fold"
    ):
        if cut and scores:  # its larger sizes were not reached
            continue
        tried += 1
        if np.isfinite(losses).any():
            scores.append(np.where(np.isfinite(losses), losses, np.nan).reshape(len(plan.l2s), -1))
            columns.append(used)
    if tried < len(splits):
        notes.append(f"{_cause(ready)} ended the choice after {tried} of {len(splits)} folds.")
    needs = _NEEDS + ", with a model that meets the constraints" * bool(ready.spec.linear)
    if not scores and ready.spec.linear:  # the folds may not be at fault
        largest = PathPlan(plan.ks[-1:], plan.l2s[:1])
        ready.require_feasible(fit_paths(ready, largest, problem_for(ready, largest))[0][0].result)
    with comm.agreed():
        if not scores:
            raise ValueError(f"none of the {tried} folds can be scored: {needs}")
    if len(scores) < tried:
        notes.append(f"{tried - len(scores)} of {tried} folds were left out: {needs}.")
    return np.array(scores), np.unique(np.concatenate(columns)), notes


def _cause(ready: Training) -> str:
    return "Ctrl-C" if ready.comm.broadcast(ready.driver.interrupted) else "The time limit"


def _fold(
    ready: Training, plan: PathPlan, train: Floats, test: Floats, scoring: Any
) -> tuple[Floats, Indices]:
    """The held-out losses, and the columns used; neither if the fold cannot be fitted or scored."""
    if not (ready.can_fit(train) and ready.comm.sum(np.array([ready.target.weights @ test]))[0]):
        return np.zeros(0), np.zeros(0, np.intp)
    problem = problem_for(ready, plan, train)
    plan, solver = replace(plan, n_forced=ready.n_forced), ready.solver
    drafts = drafts_by_output(solver, problem, ready.comm, ready.driver, plan)
    used = np.unique(np.concatenate([models.columns for models in drafts]))
    with ready.driver.phase("validation"):
        if scoring is not None:
            from psfit.estimators.scoring import held_out_scores

            return held_out_scores(ready, scoring, problem, drafts, test), used
        return _held_out_losses(ready, problem, drafts, train, test), used


def _held_out_losses(
    ready: Training, problem: Problem, drafts: list[Models], train: Floats, test: Floats
) -> Floats:
    """Each model's weighted mean loss on the test rows; infinite for an infeasible size."""
    comm, local, put = ready.comm, problem.local, problem.device.put
    trained, tested = ready.weights(train), ready.weights(test, balanced_on=train)
    trained_total, total = comm.sum(np.array([trained.sum(), tested.sum()]))
    rows, xp = None, problem.device.xp
    if local.loss.separable:
        rows = put(np.flatnonzero(tested))
        offset = None if local.offset is None else local.offset[rows]
        held = replace(
            local, y=local.y[..., rows], weights=put(tested / total)[rows], offset=offset
        )

        def loss(batch: Floats) -> Floats:
            if batch.ndim > 2 or not local.loss.runs_on_gpu or local.n_parameters:
                return xp.stack([held.terms_at(eta, 0.0)[0] for eta in batch])
            eta = batch if offset is None else batch + offset
            y = (held.y + xp.zeros(eta.shape)).ravel()
            return (
                local.loss.smoothed(0.0).derivatives(y, eta.ravel())[0].reshape(eta.shape)
                @ held.weights
            )
    else:
        # A small fold has poor risk sets, so take what its rows add to the training rows' loss
        # (Verweij and van Houwelingen, 1993).
        both = (trained + tested) / total
        whole = replace(local, loss=local.loss.prepared(ready.target.y, both, comm))

        def loss(batch: Floats) -> Floats:
            share = trained_total / total
            return xp.stack(
                [whole.terms_at(eta)[0] - local.terms_at(eta)[0] * share for eta in batch]
            )

    def losses() -> Floats:
        with np.errstate(over="ignore", invalid="ignore"):
            parts = [loss(batch) for models in drafts for batch in models.batches(problem, rows)]
        return problem.device.get(xp.concatenate(parts))

    feasible = np.concatenate([models.feasible for models in drafts])
    return np.where(feasible, comm.sum_of(losses, len(feasible)), np.inf)
