"""How often each feature is chosen on subsamples of the rows."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from psfit.estimators.folds import subsamples
from psfit.estimators.training import Training
from psfit.kernels.arrays import Floats
from psfit.problems.checks import require_integer, require_number
from psfit.solvers.summary import Summarised, Summary


@dataclass(frozen=True, eq=False, repr=False)
class Stability(Summarised):
    """From `psfit.selection_frequencies`.

    Attributes
    ----------
    names, frequencies : arrays of shape (n_features,)
        Each column of X, and the share of the subsamples in which it was chosen.
    k : int
    n_subsamples : int
        Those that were fitted. One that lacks a class, or any event, is left out.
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
    comm, encoding, solver = ready.comm, ready.encoding, ready.settings.solver_object()
    with comm.agreed():
        require_integer("n_subsamples", count, least=1)
        require_number("fraction", fraction, positive=True)
        if fraction >= 1:
            raise ValueError(f"fraction must be below 1, not {fraction!r}")
    comm.require_same({"n_subsamples": count, "fraction": fraction})
    chosen, fitted = np.zeros(encoding.n_inputs), 0
    notes = []
    for index, rows in enumerate(subsamples(ready, count, fraction)):
        if fitted and comm.broadcast(ready.driver.expired()):
            notes.append(f"The time limit ended the study after {index} of {count} subsamples.")
            break
        if ready.can_fit(rows):
            name = f"subsample {index} of {fraction!r}, k = {k}, l2 = {l2!r}"
            result = ready.driver.solved(name, solver, partial(ready.problem, k, l2, rows), comm)
            chosen[encoding.sources[ready.chosen(np.flatnonzero(result.coef.any(axis=1)))]] += 1
            fitted += 1
    with comm.agreed():
        if not fitted:
            raise ValueError("no subsample has rows of every class, or an event; raise fraction")
    names = [encoding.input_name(source) for source in range(encoding.n_inputs)]
    return Stability(np.array(names, dtype=object), chosen / fitted, int(k), fitted), notes
