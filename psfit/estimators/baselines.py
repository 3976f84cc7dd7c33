"""Breslow's estimate of a Cox model's baseline hazard."""

from collections.abc import Sequence

import numpy as np

from psfit.comm.base import Communicator
from psfit.estimators.targets import Target
from psfit.io.baseline import Baseline
from psfit.problems.losses import Cox
from psfit.problems.problem import Problem
from psfit.solvers.models import Models
from psfit.solvers.result import Compact


def breslow(
    problem: Problem,
    fitted: Sequence[Compact],
    reported: Sequence[Compact],
    target: Target,
    column: str | None,
    comm: Communicator,
) -> list[Baseline | None]:
    """Each model's deaths at each step, over the sum of ``w exp(eta)`` at risk. Collective.

    The `reported` models compare text levels with their references, which shifts every score
    alike. An infeasible model gets None. `column` is the name of the strata.
    """
    local, get = problem.local, problem.device.get
    assert isinstance(local.loss, Cox)
    sets, offset = local.loss.sets, 0.0 if local.offset is None else get(local.offset)
    with comm.agreed():
        # The problem's columns and offset are centred, so these are the hazards at the mean score.
        hazards = [
            sets.baseline(get(eta) + offset)
            for eta in Models.of(problem, fitted).predictors(problem)
        ]
    mean_offset = 0.0
    if target.offset is not None:
        mean_offset = comm.sum(np.array([sets.weights @ target.offset]))[0]
    labels = target.strata_labels
    starts = np.searchsorted(sets.strata, np.arange(len(labels or [None]) + 1))
    scores = (problem.means(each.rows) @ each.result.coef[:, 0] for each in reported)
    return [
        Baseline(float(score + mean_offset), sets.times, own, starts, labels, column)
        if each.result.objective < np.inf
        else None
        for score, own, each in zip(scores, hazards, fitted, strict=True)
    ]
