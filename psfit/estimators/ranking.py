"""The best few models of one size, and the features that they share."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from psfit.estimators.training import Training
from psfit.io.model_file import Model
from psfit.problems.checks import require_integer
from psfit.solvers.result import Compact, Result, relative_gap
from psfit.solvers.runners_up import runners_up
from psfit.solvers.summary import Summary


@dataclass(frozen=True, eq=False)
class Ranking:
    """Models of the same data, the best first."""

    models: list[Model]

    def features(self) -> list[list[str]]:
        """The names of the raw columns in each model."""
        return [
            [model.encoding.input_name(j) for j in np.unique(model.encoding.sources[model.chosen])]
            for model in self.models
        ]

    def counts(self) -> dict[str, int]:
        """In how many models each feature is, the commonest first."""
        return dict(Counter(name for names in self.features() for name in names).most_common())

    def excesses(self) -> list[float]:
        """By what share of its objective each model is above the best."""
        objectives = [model.result.objective for model in self.models]
        return [relative_gap(objective, min(objectives)) for objective in objectives]

    def summary(self) -> Summary:
        """Each model's objective and features, apart from those that are in all."""
        if not self.models:
            return Summary("No models")
        shared = [name for name, count in self.counts().items() if count == len(self.models)]
        rows: list[list[str]] = []
        for model, excess, names in zip(self.models, self.excesses(), self.features(), strict=True):
            result, others = model.result, " ".join(name for name in names if name not in shared)
            figures = f"{result.objective:.8g}", f"{excess:.2%}"
            rows.append([str(len(rows) + 1), *figures, str(result.status), others])
        loss, settings = self.models[0].loss, self.models[0].settings
        listed = "best subset" if len(rows) == 1 else f"{len(rows)} best subsets"
        title = f"The {listed} with k = {settings['k']} ({loss} loss, l2 = {settings['l2']:g})"
        header = ["rank", "objective", "excess", "status", "other features"]
        return Summary(title, header, rows, {"in all": " ".join(shared) or "none"}, worded=(3, 4))


def ranking_of(
    ready: Training, k: int, l2: float, n_best: int, first: Result | None = None
) -> tuple[Ranking, list[str]]:
    """The `n_best` best models, with any warnings. `first` is the fit, if known. Collective."""
    comm = ready.comm
    with comm.agreed():
        require_integer("n_best", n_best, least=1)
        if ready.has_own_supports:
            raise ValueError(
                "with shared_support=False each output has its own best subsets: pass one at a time"
            )
        if ready.spec.interactions:
            raise ValueError("the best few subsets cannot be listed with interactions")
    comm.require_same({"n_best": n_best})
    first = first and replace(first, coef=ready.padded(first.coef))
    problem = ready.problem(k, l2)
    results, cut = runners_up(ready.solver, problem, comm, ready.driver, int(n_best), first)
    ready.require_feasible(results[0])
    baselines = ready.baselines(problem, list(map(Compact.of, results)))
    pairs = zip(results, baselines, strict=True)
    models = [replace(ready.model(result), baseline=baseline) for result, baseline in pairs]
    own = {"k": int(k), "l2": float(l2)}
    models = [replace(model, settings=model.settings | own) for model in models]
    notes = list(dict.fromkeys(message for result in results for message in result.warnings))
    if cut:
        cause = "Ctrl-C" if comm.broadcast(ready.driver.interrupted) else "The time limit"
        notes.append(f"{cause} ended the search, with {len(models)} of {n_best} subsets listed.")
    return Ranking(models), notes
