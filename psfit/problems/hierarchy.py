"""The sparsity set over columns and their pairs, in which a pair needs both its parents."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from psfit.kernels.arrays import Indices, Mask
from psfit.problems.factor import LARGEST_FACTOR
from psfit.problems.pairs import parents_of
from psfit.problems.sparsity import Sparsity


def labels_of(p: int, labels: Indices, columns: Indices) -> Indices:
    """Group labels of these columns, given those of X's p. Two groups' products are one group."""
    own, pairs = labels[np.minimum(columns, p - 1)], columns >= p
    one, other = (labels[side] for side in parents_of(p, columns[pairs]))
    own[pairs] = (1 + np.minimum(one, other)) * (labels.max() + 1) + np.maximum(one, other)
    return own


def hierarchical(
    k: int,
    usable: Mask,
    p: int,
    labels: Indices | None,
    forced: Sequence[int],
    redundant: Sequence[int],
) -> Sparsity:
    """`Sparsity.build` for X's p columns and their pairs. No `redundant` column is a parent."""
    columns = np.arange(len(usable))
    left, right = parents_of(p, columns[p:])
    able = usable[:p] & ~np.isin(columns[:p], redundant)
    apart = labels is None or labels[left] != labels[right]
    usable = np.append(usable[:p], usable[p:] & able[left] & able[right] & apart)
    labels = None if labels is None else labels_of(p, labels, columns)
    sparsity = Sparsity.build(k, usable, labels, forced)

    group_of = np.empty(len(usable), np.intp)
    group_of[sparsity.columns] = sparsity.ids.repeat(sparsity.sizes)
    firsts = sparsity.columns[sparsity.starts[:-1]]
    parents, pairs = np.full((len(sparsity), 2), -1), firsts >= p
    for side, own in enumerate((left, right)):
        parents[pairs, side] = group_of[own[firsts[pairs] - p]]
    sparsity = replace(sparsity, parents=parents)
    if sparsity.widest_support > LARGEST_FACTOR:
        raise ValueError(
            f"with interactions, a model of k = {k} could have over {LARGEST_FACTOR} coefficients. "
            "Lower k, or merge the rare levels of text columns"
        )
    return sparsity
