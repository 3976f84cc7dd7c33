"""How often each feature is chosen on subsamples of the rows."""

from collections import Counter
from dataclasses import dataclass
from functools import partial

import numpy as np

from psfit.estimators.dealing import dealt
from psfit.estimators.folds import subsamples
from psfit.estimators.interactions import pair_features
from psfit.estimators.training import Training
from psfit.kernels.arrays import Floats, Indices
from psfit.problems.checks import require_integer, require_number
from psfit.solvers.result import Compact, Result
from psfit.solvers.summary import Summarised, Summary


@dataclass(frozen=True, eq=False, repr=False)
class Stability(Summarised):
    """From `psfit.selection_frequencies`.

    Attributes
    ----------
    names, frequencies : arrays of shape (n_features,)
        Each column of X, and the share of the subsamples in which it was chosen. With
        interactions, each pair that was ever chosen follows.
    k : int
    n_subsamples : int
        Those that were fitted. One that lacks a class, any event, or a model that meets the
        constraints is left out.
    """

    names: np.ndarray
    frequencies: Floats
    k: int
    n_subsamples: int

    def ranked(self, most: int) -> np.ndarray:
        """The positions of the features chosen most often, among those ever chosen."""
        order = np.argsort(-self.frequencies, kind="stable")[:most]
        return order[self.frequencies[order] > 0]

    def summary(self) -> Summary:
        """The features chosen most often."""
        rows = [[self.names[j], f"{self.frequencies[j]:.0%}"] for j in self.ranked(2 * self.k + 10)]
        title = f"Selection over {self.n_subsamples} subsamples, with k = {self.k}"
        return Summary(title, ["feature", "chosen"], rows)


def stability_of(
    ready: Training, k: int, l2: float, count: int, fraction: float
) -> tuple[Stability, list[str]]:
    """Fit `count` subsamples; with any warnings. Collective."""
    comm, encoding, solver = ready.comm, ready.encoding, ready.solver
    with comm.agreed():
        require_integer("n_subsamples", count, least=1)
        require_number("fraction", fraction, positive=True)
        if fraction >= 1:
            raise ValueError(f"fraction must be below 1, not {fraction!r}")
    comm.require_same({"n_subsamples": count, "fraction": fraction})
    models, infeasible, tried = list[Indices](), list[Result](), 0
    pairs = Counter[str]()

    def fit(own: Training, index: int, rows: Floats) -> Compact | None:
        if not own.can_fit(rows):
            return None
        name = f"subsample {index} of {fraction!r}, k = {k}, l2 = {l2!r}"
        problem = partial(own.problem, k, l2, rows)
        return Compact.of(own.driver.solved(name, solver, problem, own.comm))

    items = zip(subsamples(ready, count, fraction))
    ready.driver.course.begin_anew()
    for found, cut in dealt(
        ready,
        fit,
        items,
        lambda: bool(models or infeasible) and ready.driver.expired(),
        name="subsample",
        total=count,
    ):
        if cut and models:
            continue
        tried += 1
        if found and found.result.objective == np.inf:
            infeasible.append(found.result)
        elif found:
            columns = ready.chosen(found.rows)
            models.append(np.unique(encoding.sources[columns[columns < len(encoding.sources)]]))
            pairs.update(pair_features(encoding, ready.pairs_among(columns)))
    notes = [f"The time limit ended the study after {tried} of {count} subsamples."] * (
        tried < count
    )
    if infeasible:
        if not models:
            ready.require_feasible(infeasible[0])
        notes.append(
            f"{len(infeasible)} of {tried} subsamples were left out: no model was found on them "
            "that meets the constraints."
        )
    with comm.agreed():
        if not models:
            raise ValueError("no subsample has rows of every class, or an event; raise fraction")
    names = [encoding.input_name(source) for source in range(encoding.n_inputs)]
    counts = np.bincount(np.concatenate(models), minlength=len(names))
    names, shares = [*names, *pairs], np.append(counts, list(pairs.values())) / len(models)
    return Stability(np.array(names, dtype=object), shares, int(k), len(models)), notes
