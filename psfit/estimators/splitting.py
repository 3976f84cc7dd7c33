"""One split of the rows: features are chosen on its first part, and tested on the second."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from psfit.estimators.rivals import Rivals, rivals_of
from psfit.estimators.selection import Choice, choose
from psfit.estimators.training import Training
from psfit.estimators.wald import wald, with_fit_of
from psfit.kernels.arrays import Floats, Indices, Mask
from psfit.problems.digest import digest
from psfit.problems.factor import LARGEST_FACTOR

# Rivals are added only while the second part keeps this many rows, or events, for each column.
_ROWS_FOR_EACH = 5


class Split(NamedTuple):
    """The tests of one split."""

    #: The chosen coefficients, as positions in an array of (reported columns, outputs).
    places: Indices
    #: For each of them; see `Wald`.
    estimates: Floats
    errors: Floats
    spreads: Floats
    df: float = 1.0
    #: Whether the chosen features left out one with a clear effect.
    missed: bool = False


def tested(ready: Training, choice: Choice | None, name: str, first: Floats) -> Split | None:
    """None if either part lacks a class or an event. Collective."""
    if not (ready.can_fit(first) and ready.can_fit(1 - first)):
        return None
    chosen = _chosen(ready, choice, name, first)
    if not chosen.any():
        return Split(np.zeros(0, np.intp), *np.zeros((3, 0)))
    name = f"tests of {name}, {digest(chosen)}"
    return Split(*ready.driver.stage(name, ready.comm, partial(_tests, ready, chosen, first)))


def _chosen(ready: Training, choice: Choice | None, name: str, first: Floats) -> Mask:
    """Which coefficients the estimator takes on these rows, as (reported columns, outputs)."""
    driver, k, l2 = ready.driver, ready.settings.k, ready.settings.l2
    if choice is None:
        problem = partial(ready.problem, k, l2, first)
        result = driver.solved(f"{name}, k = {k}, l2 = {l2!r}", ready.solver, problem, ready.comm)
    else:
        part = ready.like(target=replace(ready.target, weights=ready.target.weights * first))
        with driver.checkpoint.within(name) if driver.checkpoint else nullcontext():
            validation, sizes, _ = choose(part, choice)
        result = sizes.results[sizes.ks.index(validation.k)].whole()
    ready.require_feasible(result)
    groups = ready.spec.groups
    groups = np.arange(len(result.coef)) if groups is None else groups
    used = result.coef != 0
    used = used if ready.has_own_supports else used | used.any(axis=1, keepdims=True)
    own = groups[: ready.encoding.n_reported]
    return np.column_stack(
        [np.isin(own, groups[ready.chosen(np.flatnonzero(each))]) for each in used.T]
    )


def _tests(ready: Training, chosen: Mask, first: Floats) -> Split:
    target, columns, q = ready.target, np.flatnonzero(chosen.any(axis=1)), chosen.shape[1]
    with ready.comm.agreed():
        if len(columns) * q > LARGEST_FACTOR:
            raise ValueError(
                f"inference takes up to {LARGEST_FACTOR:,} coefficients in a model, but one has "
                f"{len(columns) * q:,}. Lower k, or leave out text columns of many levels"
            )
    counted = (target.weights > 0) * np.array([first, 1 - first])
    n_first, n_rows = ready.comm.sum(counted.sum(axis=1))
    room = min(_informative(ready, counted[1]) // _ROWS_FOR_EACH, LARGEST_FACTOR // q)
    # The ridge of a standard normal prior keeps a fit finite where it separates the rows.
    l2 = 1 / n_first if target.loss.classifies or not target.loss.separable else 0.0
    search = partial(rivals_of, outsiders=np.flatnonzero(~chosen.any(axis=1)))
    # A stage of its own, or a checkpoint would answer the second part with the sums of the first.
    fit = partial(with_fit_of, ready, columns, first, l2, search)
    rivals = Rivals(*ready.driver.stage("rivals", ready.comm, fit))
    wide = np.union1d(columns, rivals.columns[: max(room - len(columns), 0)])
    test = partial(wald, columns=columns, n_rows=int(n_rows))
    found, own = with_fit_of(ready, wide, 1 - first, 0.0, test), chosen[columns]
    spreads = np.broadcast_to(found.spreads[:, None], own.shape)
    figures = found.estimates[own], found.errors[own], spreads[own]
    return Split(np.flatnonzero(chosen), *figures, found.df, rivals.missed)


def _informative(ready: Training, counted: Floats) -> int:
    """How many of these rows have an event, or are outside the commonest class. Collective."""
    target = ready.target
    if target.codes is not None and target.classes is not None:
        sizes = ready.comm.sum(
            np.bincount(target.codes, counted, len(target.classes)).astype(np.float64)
        )
        return int(sizes.sum() - sizes.max())
    own = counted.sum() if target.times is None else counted @ target.y
    return int(ready.comm.sum(np.array([float(own)]))[0])
