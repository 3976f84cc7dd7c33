"""The search when text columns have many levels.

A few combinations of its levels stand in for each such column. For a quadratic loss, its best
coefficients beside any support are a combination of the levels' means of y and of the support's
columns. So the search on those is exact there, and close for other losses. A refit on all the
levels confirms its answer, and gives the next combinations.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from psfit.kernels.arrays import Floats, Indices, top_k
from psfit.solvers.search import constants as c
from psfit.solvers.search.fits import polish, refit
from psfit.solvers.search.search import Search, promises
from psfit.solvers.sums.elimination import Elimination
from psfit.solvers.sums.local import Combination, Point
from psfit.solvers.sums.row_sums import Fit, RowSums


def fits_among_levels(
    sums: RowSums, ks: list[int], start: Indices, go_on: Callable[[Search], None], draft: bool
) -> list[Fit]:
    """Polished fits of the ascending sizes `ks`, the largest from the groups `start`.

    `go_on` follows each descent but the first. A `draft` keeps to the combinations.
    """
    best = sums.null
    for turn in sums.driver.rounds(c.MOST_COMBINING):
        with sums.driver.phase("working set"):
            reduced = _reduced(sums, list(_combinations(sums, best)))
            search = Search(reduced, ks, best.ids if turn else start, draft=draft)
        search.descend()
        if turn:
            go_on(search)
        found = _expanded(reduced, search.fit())
        if turn and np.array_equal(found.ids, best.ids):
            break
        with sums.driver.phase("refit"):
            found = refit(sums, found.ids, found)
        if turn and not sums.better(found.objective, best.objective):
            break
        best = found
    fits = [*(_expanded(reduced, search.fit(i)) for i in range(len(ks) - 1)), best]
    with sums.driver.phase("refit"):
        for i in range(0 if draft and not sums.problem.smoothing else len(fits)):
            repeats = i and np.array_equal(fits[i].ids, fits[i - 1].ids)
            fits[i] = fits[i - 1] if repeats else polish(sums, replace(fits[i], converged=True))
            if i and sums.better(fits[i - 1].objective, fits[i].objective):
                fits[i] = fits[i - 1]
    return fits


def _combinations(sums: RowSums, fit: Fit) -> Iterator[Combination]:
    """For each text column: its coefficients, its Newton steps here and without features, and its
    levels' means of the best other columns, where those differ.
    """
    problem, whole, q = sums.problem, sums.problem.by_feature, sums.problem.n_outputs
    coef, gradient = _table(sums, fit), sums.gradient(fit)[: len(problem.ridge)]
    levels, scores = np.concatenate(problem.many_levels), promises(problem, gradient)
    scores[fit.ids] = np.inf
    likely = top_k(scores, (len(fit.ids) + c.SPARE_GROUPS) * bool(len(fit.ids)))
    features = np.union1d(whole.columns[whole.entries(likely)], levels)
    hessian = Elimination(sums, features)
    hessian.renew(fit.point)
    slopes = (gradient + problem.ridge * coef.ravel()).reshape(-1, q)
    for own, places in zip(problem.many_levels, hessian.texts, strict=True):
        diagonal, rows = hessian.diagonal[places, None], hessian.rows[:, places].T
        step, first = -slopes[own] / diagonal, -problem.null_gradient.reshape(-1, q)[own]
        if (
            problem.bounds is not None
            and np.isfinite(box := problem.bounds[:, q * own, None]).any()
        ):
            # Bounds do not carry over to a combination, but these points lie within them.
            yield Combination(own, np.clip(np.hstack([coef[own], coef[own] + step]), *box), True)
            continue
        explained = (rows**2 / diagonal).sum(axis=0) / hessian.diagonal[hessian.others]
        explained[0] = 1.0
        means = rows[:, explained > c.EXPLAINED] / diagonal
        yield Combination(
            own,
            _orthogonal(np.hstack([coef[own], step, first, means]), problem.ridge[q * own]),
            False,
        )


def _orthogonal(directions: Floats, ridge: Floats) -> Floats:
    """A basis of their span in which the ridge is diagonal.

    It has two columns at least, since the search takes a lone one to be standardised.
    """
    scale = np.sqrt(ridge / ridge.max())[:, None] if ridge.all() else 1.0
    directions = directions * scale
    directions /= np.linalg.norm(directions, axis=0) + 1e-300
    basis, lengths, _ = np.linalg.svd(directions, full_matrices=False)
    count = np.clip((lengths > c.LEAST_COMBINATION).sum(), 2, c.MOST_COMBINATIONS)
    basis = basis[:, :count] / scale
    return basis / np.linalg.norm(basis, axis=0)


def _reduced(sums: RowSums, combinations: list[Combination]) -> RowSums:
    """The problem with the combinations as further features, each in the place of its levels."""
    problem: Any = sums.problem
    whole, q = problem.by_feature, problem.n_outputs
    ridge, gradient = problem.ridge[::q], problem.null_gradient.reshape(-1, q)
    group_of = np.full(len(ridge), -1)
    group_of[whole.columns] = np.arange(len(whole)).repeat(whole.sizes)
    groups, ridges, gradients = [group_of], [ridge], [gradient]
    boxes = [] if problem.bounds is None else [problem.bounds[:, ::q]]
    for own, basis, bounded in combinations:
        groups.append(np.full(basis.shape[1], group_of[own[0]]))
        group_of[own] = -1
        ridges.append(ridge[own] @ basis**2)
        gradients.append(basis.T @ gradient[own])
        boxes.append(np.tile([[0.0], [1.0]] if bounded else [[-np.inf], [np.inf]], basis.shape[1]))
    group_of = np.concatenate(groups)
    columns = group_of.argsort(kind="stable")[(group_of < 0).sum() :]
    starts = group_of[columns].searchsorted(np.arange(len(whole) + 1))
    box = None if problem.bounds is None else np.hstack(boxes)[:, columns]
    reduced = replace(
        problem,
        sparsity=replace(whole, columns=columns, starts=starts, box=box).with_outputs(q),
        ridge=np.concatenate(ridges).repeat(q),
        null_gradient=np.concatenate(gradients).ravel(),
        entries=problem.n_samples * len(group_of) * q,
        many_levels=(),
    )
    return RowSums(reduced, sums.coordinator, sums.driver, sums.local, combinations)


def _table(sums: RowSums, fit: Fit) -> Floats:
    """A fit's coefficients, shape (features, outputs)."""
    coef = np.zeros(len(sums.problem.ridge))
    coef[fit.point.columns] = fit.point.theta[len(sums.problem.null_theta) :]
    return coef.reshape(-1, sums.problem.n_outputs)


def _expanded(reduced: RowSums, fit: Fit) -> Fit:
    """The same model with a coefficient for each level."""
    coef, lead = _table(reduced, fit), len(reduced.problem.null_theta)
    for own, basis, _ in reversed(reduced.combinations):
        coef, weights = np.split(coef, [len(coef) - basis.shape[1]])
        coef[own] = basis @ weights
    columns = np.flatnonzero(coef.any(axis=1).repeat(coef.shape[1]))
    return replace(fit, point=Point(columns, np.append(fit.point.theta[:lead], coef.flat[columns])))
