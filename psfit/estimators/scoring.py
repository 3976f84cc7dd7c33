"""Scoring a fold's models with a scikit-learn scorer."""

import inspect
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.metrics import get_scorer, get_scorer_names

from psfit.estimators.cox import Survival
from psfit.estimators.persistence import plain_kind
from psfit.estimators.training import Training
from psfit.kernels.arrays import Floats
from psfit.problems.losses import Ordinal
from psfit.problems.problem import Problem
from psfit.solvers.models import Models


def scorer_of(scoring: Any) -> Any:
    """A function of (estimator, X, y), whose greater values are the better."""
    if isinstance(scoring, str) and scoring == "concordance":
        return _concordance
    if not (callable(scoring) or (isinstance(scoring, str) and scoring in get_scorer_names())):
        raise ValueError(
            "scoring must be a scorer, 'concordance', or one of "
            f"sklearn.metrics.get_scorer_names(), not {scoring!r:.100}"
        )
    return get_scorer(scoring)


def _concordance(
    estimator: Any, X: Any, y: Any, sample_weight: Any = None, strata: Any = None, entry: Any = None
) -> float:
    if not isinstance(estimator, Survival):
        raise ValueError("the scoring 'concordance' needs a Cox model")
    return estimator.score(X, y, sample_weight, strata=strata, entry=entry)


def held_out_scores(
    ready: Training, scoring: Any, problem: Problem, drafts: list[Models], test: Floats
) -> Floats:
    """Minus each model's score on the test rows of all ranks. Collective.

    Only linear predictors travel. The scorer gets them as its X, with an estimator that takes them.
    """
    comm, target, device = ready.comm, ready.target, problem.device
    rows = np.flatnonzero(target.weights).repeat(test[target.weights > 0].astype(np.intp))
    known = problem.level[:, None] + (0 if target.offset is None else target.offset[rows])

    def of_all_ranks(own: np.ndarray, axis: int = 0) -> np.ndarray:
        parts = comm.by_shard(own)[0]
        return np.concatenate([part for part in parts if part.size] or [own], axis)

    given = target.y.astype(np.intp) if _by_position(ready) else ready.given_y
    y, weights = of_all_ranks(given[rows]), of_all_ranks(target.weights[rows])
    by_row = {} if (weights == 1).all() else {"sample_weight": weights}
    scorer, estimator, scores = scorer_of(scoring), _taking_predictors(ready, problem), []
    for name in ("strata", "entry"):  # for a scorer that takes them
        own = getattr(target, name)
        if own is not None and name in inspect.signature(scorer).parameters:
            by_row[name] = of_all_ranks(own[rows])
    for models in drafts:
        with comm.agreed():
            own = np.concatenate(list(map(device.get, models.batches(problem, device.put(rows)))))
        parameters, own = np.split(own, [problem.n_parameters], axis=-1)
        etas = of_all_ranks(own.reshape(len(own), problem.n_outputs, len(rows)) + known, -1)
        with comm.agreed():
            each = zip(etas, parameters, models.feasible, strict=True)
            for eta, theta, feasible in each if comm.rank == 0 else ():
                estimator.result_.parameters = problem.parameters_of(theta)
                fold = estimator, eta[0] if len(eta) == 1 else eta.T, y
                scores.append(-_score(scoring, scorer, fold, by_row) if feasible else np.inf)
    return comm.broadcast(np.array(scores))


def _score(scoring: Any, scorer: Any, arguments: tuple[Any, ...], by_row: dict[str, Any]) -> float:
    """A scorer that does not suit the model or the weights is the user's mistake, and is named."""
    try:
        return float(scorer(*arguments, **by_row))
    except (AttributeError, TypeError, ValueError) as error:
        name = repr(scoring) if isinstance(scoring, str) else "function"
        if isinstance(error, TypeError) and "argument 'sample_weight'" in str(error):
            raise ValueError(
                f"the rows have weights, but the scoring {name} takes no sample_weight"
            ) from error
        if not isinstance(scoring, str) or scoring == "concordance":
            raise
        cause = "use 'concordance'" if isinstance(arguments[0], Survival) else error
        raise ValueError(f"the scoring {name} does not suit this model: {cause}") from error


def _by_position(ready: Training) -> bool:
    """Whether ordinal classes go by their numbers, since scorers take labels to be sorted."""
    return isinstance(ready.spec.loss, Ordinal) and bool(ready.target.order)


def _taking_predictors(ready: Training, problem: Problem) -> Any:
    """A fitted estimator whose X is the linear predictor itself."""
    blank = np.zeros((len(problem.factor), problem.n_outputs))
    result = replace(ready.driver.result(blank, 0.0, "", None), intercept=blank[0])
    model = replace(ready.model(result), offset=None)
    if model.classes is not None and _by_position(ready):
        model = replace(model, classes=np.arange(len(model.classes)))
    estimator = plain_kind(model)()
    estimator.loss = ready.settings.loss
    estimator._adopt(model)
    estimator._linear_predictor = lambda X: X
    return estimator
