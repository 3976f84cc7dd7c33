"""The sizes that a user asks for, and the results for them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from psfit.estimators.interactions import without_unused_pairs
from psfit.estimators.training import Training
from psfit.io.baseline import Baseline
from psfit.io.model_file import Model
from psfit.kernels.arrays import Floats, Indices
from psfit.problems.checks import require_integer
from psfit.solvers.result import Compact, Status
from psfit.solvers.summary import Summary

LARGEST_DEFAULT_K = 50


@dataclass(frozen=True, eq=False)
class Sizes:
    """A result for each of the ascending `ks`, under one ridge."""

    ks: list[int]
    l2: float
    results: list[Compact]
    #: A model whose fields, but for its result and its k, are those of every size.
    template: Model
    forced: Indices
    #: Each column's standard deviation.
    spreads: Floats
    #: One for each size, except in what an earlier release pickled.
    baselines: Sequence[Baseline | None] = ()

    def model(self, index: int) -> Model:
        """The model of one size."""
        compact, like = self.results[index], self.template
        measured = ("timings", "phases", "energy", "traffic", "device")
        result = replace(compact.whole(), **{name: getattr(like.result, name) for name in measured})
        chosen = like.encoding.with_parents(np.union1d(compact.rows, self.forced))
        settings = like.settings | {"k": self.ks[index], "l2": self.l2}
        baseline = self.baselines[index] if self.baselines else None
        model = replace(like, chosen=chosen, settings=settings, result=result, baseline=baseline)
        return without_unused_pairs(model)

    def warnings(self) -> list[str]:
        """Each warning of any size, once. Constraints are expected to rule out the smallest."""
        first: dict[str, int] = {}
        for k, compact in zip(self.ks, self.results, strict=True):
            if compact.result.status == Status.INFEASIBLE and k < self.ks[-1]:
                continue
            for message in compact.result.warnings:
                first.setdefault(message, k)
        return [f"From k = {k}: {message}" for message, k in first.items()]

    def summary(self) -> Summary:
        """Each size's objective, and the features that enter and leave."""
        encoding, rows, before = self.template.encoding, [], dict[str, None]()
        for k, compact in zip(self.ks, self.results, strict=True):
            now = dict.fromkeys(encoding.features(np.union1d(compact.rows, self.forced)))
            changes = [
                sign + name
                for sign, names, others in (("+", now, before), ("-", before, now))
                for name in names
                if name not in others
            ]
            result = compact.result
            figures = [f"{result.objective:.8g}", "" if result.gap is None else f"{result.gap:.2%}"]
            figures = [str(result.status), ""] if result.objective == np.inf else figures
            rows.append([str(k), *figures, " ".join(changes)])
            before = now
        title = f"Best model of each size ({self.template.loss} loss, l2 = {self.l2:g})"
        header = ["k", "objective", "gap", "features in (+) and out (-)"]
        return Summary(title, header, rows, worded=(3,))


def sizes_for(
    ready: Training, ks: Any, *, thinned: bool = False, in_sample: bool = False
) -> list[int]:
    """The sizes that `ks` asks for. Collective.

    None means up to 50 or half the rows. Beyond 12, `thinned` ones are about a sixth apart.
    """
    if np.iterable(ks):
        return sorted({int(k) for k in ks})
    n, least, most = ready.count_rows(), ready.n_forced, ready.n_groups
    room = n / 2
    if in_sample:  # beyond this, a search can fit noise faster than any criterion charges for it
        room = min(room, n / (math.log(max(most, 3)) * math.log(math.log(max(n, 16)))))
    largest = min(
        max(min(LARGEST_DEFAULT_K, int(room)), least + 1) if ks is None else int(ks), most
    )
    sizes = [min(least, largest)]
    while sizes[-1] < largest:
        step = max(1, sizes[-1] // 6) if thinned and ks is None else 1
        sizes.append(min(sizes[-1] + step, largest))
    return sizes


def largest_size(ks: Any) -> int:
    """The largest size that `ks` can ask for."""
    return LARGEST_DEFAULT_K if ks is None else int(np.max(list(ks) if np.iterable(ks) else ks))


def require_sizes(ks: Any) -> None:
    """`ks` is None, the largest size, or some sizes."""
    if isinstance(ks, Iterator):
        raise ValueError("ks must be a list or a range, and not an iterator")
    listed = list(ks) if np.iterable(ks) and not isinstance(ks, str) else [ks] * (ks is not None)
    for k in listed:
        require_integer("each of ks", k)
    if ks is not None and not listed:
        raise ValueError("ks must not be empty")
