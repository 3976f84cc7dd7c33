"""What ``interactions=True`` asks of a fit, and its pairs in the fitted model."""

from dataclasses import replace
from typing import Any

import numpy as np

from psfit.io.encoding import Encoding
from psfit.io.model_file import Model
from psfit.kernels.arrays import Floats, Indices
from psfit.kernels.device import is_on_gpu
from psfit.kernels.memory import require_room
from psfit.problems.blocks import numbers_of
from psfit.problems.genotypes import Genotypes
from psfit.problems.pairs import n_pairs, pair_columns, parents_of
from psfit.problems.streamed import is_streamed

# The search holds a square block for each group, and two groups' products are one group.
_WIDEST_PAIR = 512
# A fit holds about this many numbers for each pair, and more for each output.
_NUMBERS_PER_PAIR, _PER_OUTPUT = 20, 12


def require_able(
    X: Any,
    encoding: Encoding,
    groups: Indices | None,
    n_outputs: int,
    *,
    gram: bool,
    grid: bool,
    cuda: bool,
) -> None:
    """Pairs of this encoded X can be fitted, given whether a Gram matrix, grid or GPU is used."""
    numbers = numbers_of(X)
    causes = {
        "rows, which a Gram matrix does not have. Use fit": gram,
        "whole rows on each rank: pass a communicator, not a Grid": grid,
        "the CPU: set device to 'cpu'": cuda or is_on_gpu(numbers),
        "rows in memory, but these are left on disk or packed. Read fewer columns, or use more "
        "ranks": is_streamed(numbers) or isinstance(numbers, Genotypes),
    }
    for cause, applies in causes.items():
        if applies:
            raise ValueError(f"interactions need {cause}")
    count = n_pairs(len(encoding.sources))
    needed = 8 * count * (_NUMBERS_PER_PAIR + _PER_OUTPUT * n_outputs)
    require_room(needed, f"a search among {count:,} pairs", "Exclude columns")
    if groups is None:
        return
    _, firsts, sizes = np.unique(groups[: encoding.n_reported], True, return_counts=True)
    widest = np.argsort(sizes)[-2:]
    if len(widest) == 2 and (width := sizes[widest].prod()) > _WIDEST_PAIR:
        one, other = map(encoding.input_name, encoding.sources[firsts[widest]].tolist())
        raise ValueError(
            f"the interaction of {one!r} and {other!r} would have {width:,} coefficients, but the "
            f"most is {_WIDEST_PAIR}. Merge rare levels, or exclude one of the two"
        )


def rows_with(encoding: Encoding, pairs: Indices) -> Indices:
    """The fit's columns that a model with these `pairs` reports, given the fit's encoding."""
    return np.append(np.arange(encoding.n_reported), pairs)


def encoding_with(encoding: Encoding, pairs: Indices) -> Encoding:
    """The encoding of a model with these `pairs`, which are columns of the fit's problem."""
    if not (len(pairs) or encoding.symmetric):
        return encoding
    parents = np.transpose(parents_of(len(encoding.sources), pairs)).tolist()
    return replace(encoding, symmetric=(), pairs=tuple(map(tuple, parents)))


def pair_features(encoding: Encoding, pairs: Indices) -> list[str]:
    """The names of the pairs of raw columns behind these columns of the fit's problem."""
    if not len(pairs):
        return []
    own = encoding_with(encoding, pairs)
    return own.pair_features(np.arange(own.n_unpaired, own.n_reported))


def among_all_pairs(coef: Floats, pairs: Any, encoding: Encoding) -> Floats:
    """The coefficients of a model with the parents `pairs`, over all the columns of a fit."""
    p = len(encoding.sources)
    whole = np.zeros((p + n_pairs(p), coef.shape[1]))
    whole[rows_with(encoding, pair_columns(p, *np.array(pairs, np.intp).reshape(-1, 2).T))] = coef
    return whole


def without_unused_pairs(model: Model) -> Model:
    """One model of a path, whose encoding has the pairs of all its sizes."""
    encoding, first = model.encoding, model.encoding.n_unpaired
    if not encoding.pairs:
        return model
    used = model.chosen[model.chosen >= first]
    rows = np.append(np.arange(first), used)
    return replace(
        model,
        encoding=replace(encoding, pairs=tuple(encoding.pairs[j - first] for j in used)),
        chosen=rows.searchsorted(model.chosen),
        result=replace(model.result, coef=model.result.coef[rows]),
    )
