"""The columns that could stand in for a chosen one.

Sample splitting assumes that the first part chooses every feature with an effect. Among correlated
columns it may take a neighbour instead, which the second part would then credit with the effect.
So the second part also adjusts for the swaps that the first could not rule out. They are found on
the first part alone, from the quadratic model of its fit, and leave the tests valid.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from psfit.estimators.wald import noise_scales
from psfit.kernels.arrays import Indices, top_k
from psfit.problems.factor import Cholesky
from psfit.solvers.sums.row_sums import Fit, RowSums

# A swap is ruled out if it adds this much to the deviance. Whatever its effect, swapping in the
# true feature does so only by an accident of four standard errors.
_RULED_OUT = 16.0
# A column with a smaller squared partial correlation can lend a chosen one little of its effect.
_RELATED = 0.1
# Each chosen column takes so many of its cheapest swaps, which are the likeliest to be true, and
# so many of its most correlated, which also screen off those that are further away.
_MOST_OF_A_KIND = 2
# The chance that noise alone makes some outsider look like a missed effect.
_CHANCE_OF_A_MISS = 1e-3
# Entries of the Hessian that are asked for at a time.
_BLOCK_ENTRIES = 1 << 20


class Rivals(NamedTuple):
    """Columns, each member's closest first; and whether a clear effect is left out."""

    columns: Indices
    missed: bool


def rivals_of(sums: RowSums, fit: Fit, outsiders: Indices) -> Rivals:
    """Among the `outsiders`, for the columns of a fit."""
    problem, point, ask = sums.problem, fit.point, sums.coordinator.sum
    q, lead = problem.n_outputs, problem.lead
    outsiders = np.intersect1d(outsiders, problem.by_feature.columns)
    if not (len(point.columns) and len(outsiders)):
        return Rivals(outsiders[:0], False)
    size, noise = len(point.columns) // q, np.sqrt(np.maximum(noise_scales(sums, point), 1e-200))
    hessian = ask("newton_terms", point, 1)[1 + q * (lead + size) :].reshape(lead + size, -1)
    solve = Cholesky(
        hessian + np.diag(np.append(np.zeros(lead), problem.ridge[point.columns[::q]]))
    )
    variances = np.maximum(solve(np.eye(lead + size)).diagonal()[lead:, None], 1e-100)
    coef = point.theta[len(problem.null_theta) :].reshape(size, q) / noise
    evidence = (coef**2).sum(axis=1, keepdims=True)

    # A row for each member and kind of rival, in which the lowest keys win.
    keys: np.ndarray = np.zeros((2 * size, 0))
    places, strongest = keys.astype(np.intp), 0.0
    for block in np.array_split(outsiders, math.ceil(len(outsiders) * size / _BLOCK_ENTRIES)):
        columns = (q * block[:, None] + np.arange(q)).ravel()
        own = ask("expansion", point, columns, np.arange(len(block) + 1))[:, -len(block) :]
        head = own[q : q + lead]
        if problem.n_parameters:
            head = ask("lead_rows", point, columns)[1:, lead:]
        cross = np.vstack([head, ask("hessian_rows", point, point.columns, columns)])
        along = solve(cross)
        rest = np.maximum(own[q + 1] - (cross * along).sum(axis=0), 1e-9 * own[q + 1] + 1e-100)
        # With one outsider added: its coefficients, and the squared z of it and of each member.
        added, along = -own[:q] / noise[:, None] / rest, along[lead:]
        gain, inflated = (added**2).sum(axis=0) * rest, variances + along**2 / rest
        left = (evidence - 2 * along * (coef @ added) + along**2 * gain / rest) / inflated
        cost, apart = left - gain, variances / inflated
        is_rival = (cost < _RULED_OUT) & (apart < 1 - _RELATED)
        keys = np.hstack([keys, np.where(is_rival, [apart, cost], np.inf).reshape(2 * size, -1)])
        places = np.hstack([places, np.broadcast_to(block, (2 * size, len(block)))])
        kept = np.array([top_k(-row, _MOST_OF_A_KIND) for row in keys])
        keys, places = (np.take_along_axis(each, kept, 1) for each in (keys, places))
        strongest = max(strongest, gain.max())
    order = np.argsort(keys, axis=1, kind="stable")
    keys, places = (np.take_along_axis(each, order, 1).T for each in (keys, places))
    closest = np.array(list(dict.fromkeys(places[keys < np.inf])), np.intp)
    return Rivals(closest, bool(strongest > chdtri(q, _CHANCE_OF_A_MISS / len(outsiders))))
