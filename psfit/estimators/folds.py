"""Folds and subsamples, which follow the order of all ranks' rows laid end to end."""

from collections import Counter
from collections.abc import Iterator
from numbers import Integral
from typing import Any

import numpy as np

from psfit.comm.star import gather, scatter
from psfit.estimators.training import Training
from psfit.kernels.arrays import Floats

# Rows look sorted if their folds explain this share of y's variance, with a p-value below this.
_SORTED_SHARE, _SORTED_CHANCE = 0.1, 1e-5


def folds(
    ready: Training, cv: Any, groups: Any, n_shuffles: int = 0
) -> list[tuple[Floats, Floats]]:
    """For each fold, how often each of this rank's rows is trained and tested on. Collective.

    A number of folds needs only counts of rows. Otherwise rank 0 runs the splitter, on the targets
    and groups of all rows, and sends each rank its own part. With `n_shuffles`, a number of folds
    is drawn at random that many times.
    """
    comm, target, (rows, n) = ready.comm, ready.target, ready.own_rows()
    with comm.agreed():
        if groups is not None and (groups := np.asarray(groups)).shape != target.weights.shape:
            raise ValueError(
                f"groups has shape {groups.shape}, but X has {len(target.weights)} rows"
            )
    counted = isinstance(cv, Integral | None)
    comm.require_same(
        {"cv": cv if counted else type(cv).__name__, "the use of groups": groups is not None}
    )
    if (
        counted
        and groups is None
        and not n_shuffles
        and (own := _dealt(ready, 5 if cv is None else int(cv)))
    ):
        return own
    y = target.y.T if target.codes is None else target.codes
    sent = gather(comm, (rows, y if _has_kinds(ready) or not counted else None, groups))
    shares = []
    with comm.agreed():
        if comm.rank == 0:
            # The ranks of a grid's node hold the same rows, and need not be consecutive.
            shards = {(own.start, own.stop): rest for own, *rest in sent}
            ys, labels = zip(*(shards[bounds] for bounds in sorted(shards)), strict=True)
            y = np.zeros(n) if ys[0] is None else np.concatenate(ys)
            groups = None if groups is None else np.concatenate(labels)
            first = ready.driver.control.seed
            seeds: Any = [(first + turn) % 2**32 for turn in range(n_shuffles)] or [None]
            splits = [
                split
                for seed in seeds
                for split in _split(cv, y, groups, seed, stratified=_has_kinds(ready))
            ]
            shares = [[(train[own], test[own]) for train, test in splits] for own, _, _ in sent]
    return scatter(comm, shares)


def _dealt(ready: Training, count: int) -> list[tuple[Floats, Floats]]:
    """The folds of `KFold` or `StratifiedKFold`; none if those might warn or refuse. Collective."""
    target = ready.target
    kinds = target.y if target.codes is None else target.codes
    kinds = kinds if _has_kinds(ready) else np.zeros(len(target.weights))
    values, firsts, sizes = np.unique(kinds, return_index=True, return_counts=True)
    order = np.argsort(firsts)
    tallies, place = ready.comm.by_shard(dict(np.c_[values, sizes][order].astype(int).tolist()))
    totals, earlier = Counter[int](), Counter[int]()  # in order of first appearance
    for index, tally in enumerate(tallies):
        totals.update(tally)
        earlier.update(tally if index < place else ())
    if not 2 <= count <= min(totals.values(), default=0):
        return []
    fold, dealt = np.empty(len(kinds), np.intp), 0
    for kind, total in totals.items():
        # The sorted rows are dealt in turn to find each fold's share, which it takes as one run.
        ends = np.cumsum(total // count + ((np.arange(count) - dealt) % count < total % count))
        rows, dealt = np.flatnonzero(kinds == kind), dealt + total
        fold[rows] = np.searchsorted(ends, earlier[kind] + np.arange(len(rows)), side="right")
    tested = (fold == np.arange(count)[:, None]).astype(np.uint8)
    return [(1 - test, test) for test in tested]


def _split(
    cv: Any, y: np.ndarray, groups: Any, seed: int | None, *, stratified: bool
) -> list[np.ndarray]:
    """Each fold's counts, of shape (2, n)."""
    from sklearn.model_selection import (
        GroupKFold,
        KFold,
        StratifiedGroupKFold,
        StratifiedKFold,
        check_cv,
    )

    n, splits = len(y), []
    try:
        if isinstance(cv, Integral | None):
            kinds = (
                (KFold, StratifiedKFold) if groups is None else (GroupKFold, StratifiedGroupKFold)
            )
            cv = kinds[stratified](
                5 if cv is None else cv, shuffle=seed is not None, random_state=seed
            )
        for split in check_cv(cv, y, classifier=stratified).split(np.zeros((n, 1)), y, groups):
            counts = np.array([np.bincount(np.arange(n)[part], minlength=n) for part in split])
            splits.append(counts.astype(np.min_scalar_type(counts.max())))
    except (IndexError, ValueError) as error:
        raise ValueError(f"the {n} rows cannot be split into these folds: {error}") from error
    if not splits:
        raise ValueError("cv gave no folds. A generator of folds can be used only once")
    return splits


def looks_sorted(ready: Training, splits: list[tuple[Floats, Floats]]) -> bool:
    """Whether y, or the times, differ between folds by far more than chance allows. Collective."""
    from scipy.special import fdtrc

    target = ready.target
    if target.codes is not None:  # its folds are stratified
        return False
    y, used = (
        np.atleast_2d(target.y if target.times is None else target.times)[0],
        target.weights > 0,
    )
    n, total = ready.comm.sum(np.array([used.sum(), y @ used]))
    y, count = (y - total / n) * used, len(splits)
    by_fold = [(y @ test, np.count_nonzero(test * used)) for _, test in splits]
    squares, *others = ready.comm.sum(np.append(y @ y, by_fold))
    sums, sizes = np.reshape(others, (count, 2)).T
    if not (squares > 0 and n > count):
        return False
    # The F test of an analysis of variance.
    share = min((sums**2 / np.maximum(sizes, 1)).sum() / squares, 1 - 1e-12)
    chance = fdtrc(count - 1, n - count, share / (1 - share) * (n - count) / (count - 1))
    return bool(ready.comm.broadcast(share > _SORTED_SHARE and chance < _SORTED_CHANCE))


def _has_kinds(ready: Training) -> bool:
    """Whether there are classes, or events, to spread evenly over the folds."""
    return ready.target.codes is not None or ready.target.times is not None


def subsamples(ready: Training, count: int, fraction: float) -> Iterator[Floats]:
    """Which of this rank's rows are in each subsample, by the chance `fraction`. Collective."""
    rows, seed = ready.own_rows()[0], ready.comm.broadcast(ready.driver.control.seed)
    for index in range(count):
        bits = np.random.PCG64([seed, index])
        bits.advance(rows.start)
        yield (np.random.Generator(bits).random(rows.stop - rows.start) < fraction) * 1.0
