"""Information criteria; docs/choosing-k.md gives the formulas."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from psfit.estimators.training import Training
from psfit.kernels.arrays import Floats
from psfit.problems.factor import LARGEST_FACTOR, Cholesky
from psfit.problems.problem import Problem
from psfit.solvers.models import Models
from psfit.solvers.result import Compact

# Below this share of the loss without features, a fit is perfect and its logarithm is rounding.
_PERFECT = 1e-20
# Beyond this many coefficients, several outputs share one Hessian for their degrees of freedom.
_LARGEST_EXACT = 100


@dataclass(frozen=True)
class Candidate:
    """A fitted model, as a criterion sees it."""

    #: The features, or groups, in the model and in X; summed over outputs that each choose.
    size: int
    n_features: int
    n_samples: float
    l2: float
    #: The weighted mean loss, without the ridge.
    loss: float
    #: Minus twice the log-likelihood, up to a constant.
    deviance: float
    #: Effective degrees of freedom, intercepts included.
    df: float


def _bic(model: Candidate) -> float:
    return model.deviance + model.df * math.log(model.n_samples)


def _ebic(model: Candidate) -> float:
    return _bic(model) + 2 * math.log(math.comb(model.n_features, model.size))


CRITERIA: dict[str, Callable[[Candidate], float]] = {
    "aic": lambda model: model.deviance + 2 * model.df,
    "bic": _bic,
    "ebic": _ebic,
}


def sample_size(ready: Training) -> float:
    """The n of a criterion: the rows, or the sum of their weights if that is more. Collective."""
    return float(max(ready.comm.sum(np.array([ready.target.weights.sum()]))[0], ready.count_rows()))


def candidates(
    ready: Training, problem: Problem, l2: float, path: list[Compact]
) -> list[Candidate]:
    """The facts about each model of a path. Collective."""
    comm, local, q = ready.comm, problem.local, len(problem.level)
    # Sizes that gain nothing, or that a time limit has left out, repeat a smaller one's model.
    keys = [(each.rows.tobytes(), each.result.objective) for each in path]
    distinct = dict(zip(keys, path, strict=True))
    etas = Models.of(problem, [*distinct.values()]).predictors(problem)
    n = sample_size(ready)
    weights = ready.target.weights
    counts = np.sum(local.loss.dispersion_counts(ready.target.y) @ weights)
    scaled = float(np.divide(*comm.sum(np.array([counts, weights.sum()]))))
    found = {}
    for key, compact in distinct.items():
        columns = (q * compact.rows[:, None] + np.arange(q))[compact.result.coef != 0]
        own, copies, ridge = local, 1.0, l2 * problem.ridge_shape[columns]
        if q > 1 and len(columns) > _LARGEST_EXACT and not ready.has_own_supports:
            own, copies = local.one_output(), len(columns) / len(compact.rows) - problem.softmax
            columns, ridge = compact.rows, l2 * problem.ridge_shape[q * compact.rows]
        size = own.n_intercepts + len(columns)
        formed = bool(len(columns)) and size <= LARGEST_FACTOR

        def sums(own: Any = own, columns: np.ndarray = columns, formed: bool = formed) -> Floats:
            eta = next(etas)
            value, _, curvature = local.terms_at(eta)
            parts = [(local.terms_at(eta, 0.0)[0] if problem.smoothing else value)[None]]
            if formed:
                curvature = curvature if own is local else curvature.shared()
                parts.append(own.restrict(columns, None).hessian(curvature).ravel())
            return problem.device.get(problem.device.xp.concatenate(parts))

        total, df = comm.sum_of(sums, 1 + formed * size * size), float(size)
        if formed:
            df = _effective(
                total[1:].reshape(size, size), np.append(np.zeros(own.n_intercepts), ridge)
            )
        df *= copies
        df += q * (ready.spec.fit_intercept and local.loss.quadratic)
        loss, deviance = float(total[0]), 2 * n * float(total[0])
        if local.loss.has_dispersion:
            least = max(_PERFECT * problem.null_objective, 1e-300)
            deviance = n * scaled * math.log(2 * max(loss, least) / q)
        if compact.result.objective == np.inf:  # the constraints rule this size out
            loss = deviance = np.inf
        supports = [compact.rows]
        if ready.has_own_supports:
            supports = [compact.rows[coef != 0] for coef in compact.result.coef.T]
        n_chosen = sum(ready.count_groups(ready.chosen(rows)) for rows in supports)
        found[key] = Candidate(n_chosen, ready.n_groups * len(supports), n, l2, loss, deviance, df)
    return [found[key] for key in keys]


def _effective(hessian: Floats, ridge: Floats) -> float:
    """``trace(H inv(H + diag(ridge)))``."""
    factor = Cholesky(hessian + np.diag(ridge))
    return len(factor.kept) - float(np.sum(factor.inverse_root() ** 2 * ridge[factor.kept]))
