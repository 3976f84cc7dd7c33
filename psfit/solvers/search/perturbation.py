"""Escaping local optima: drop part of the support, regrow it, descend again."""

from dataclasses import dataclass

import numpy as np

from psfit.solvers.search.descent import Descent
from psfit.solvers.search.tableau import Tableau


@dataclass(frozen=True)
class Effort:
    """How long the perturbation goes on."""

    #: The budget of counted work.
    work: float
    #: Work that is spent even if restarts agree, because it is too little to notice.
    least_work: float
    #: How many restarts must come back to the best model.
    agreements: int
    #: The most rounds, for each group in the working set.
    rounds_per_group: int


EFFORTS = {
    "low": Effort(work=5e7, least_work=0, agreements=1, rounds_per_group=2),
    "normal": Effort(work=1e9, least_work=3e6, agreements=4, rounds_per_group=10),
    "high": Effort(work=1.5e10, least_work=1e8, agreements=16, rounds_per_group=150),
}

# A restart that ends this close to the best objective, relatively, agrees with it.
_CLOSE = 1e-4
_PATIENCE = 12
_LARGEST_KICK = 16


@dataclass(frozen=True)
class Exploration:
    """The best support found, and how hard it was to find."""

    best: Tableau
    #: Whether restarts kept coming back to it.
    agreed: bool
    #: Whether no descent ended anywhere else.
    unanimous: bool


def explore(
    descent: Descent, start: Tableau, effort: Effort, budget: float, rng: np.random.Generator
) -> Exploration:
    """Iterated local search from the local optimum `start`, within a `budget` of counted work.

    A chain of rounds keeps each improvement, and ends when it stalls or reaches the best model.
    The next chain starts from a random support.
    """
    oracle, driver, sparsity = descent.oracle, descent.driver, descent.sparsity
    work, began = oracle.work, oracle.work.spent
    best = current = start
    stalled = agreements = 0
    leading = unanimous = True  # whether this chain found the best model
    for _ in driver.rounds(effort.rounds_per_group * len(sparsity)):
        spent = work.spent - began
        settled = agreements >= effort.agreements and spent >= effort.least_work
        if settled or not best.removable() or not descent.can_fall(best):
            return Exploration(best, True, unanimous)
        if spent >= budget:
            break
        restart = stalled >= _PATIENCE
        if restart and spent + restart_cost(best) > budget:
            return Exploration(best, unanimous, unanimous)
        trial = descent.descend(_restart(descent, rng) if restart else _kick(descent, current, rng))
        stalled += 1
        if restart or oracle.better(trial.objective, current.objective):
            trial = descent.refreshed(trial)
            if restart or oracle.better(trial.objective, current.objective):
                current, stalled, leading = trial, 0, leading and not restart
        unanimous &= abs(trial.objective - best.objective) <= _CLOSE * abs(best.objective)
        improved = oracle.better(current.objective, best.objective)
        if improved:
            best, agreements, leading = current, 0, True
        elif not leading and current.objective - best.objective <= _CLOSE * abs(best.objective):
            agreements, stalled = agreements + 1, _PATIENCE
        driver.record(best.objective if descent.exact else None, keep=improved and descent.exact)
    return Exploration(best, agreements >= effort.agreements, unanimous)


def restart_cost(tableau: Tableau) -> float:
    """Roughly the work of trading every member once."""
    return 2.0 * tableau.size**2 * len(tableau.r)


def _kick(descent: Descent, tableau: Tableau, rng: np.random.Generator) -> Tableau:
    """Drop a random part of the support, and regrow it from other groups, a little at random."""
    members = tableau.removable()
    most = min(len(members), max(3, (len(members) + 1) // 2), _LARGEST_KICK)
    count = rng.integers(min(2, most), most + 1)
    dropped = [members[index] for index in rng.permutation(len(members))[:count]]
    tableau = tableau.copy()
    for group in dropped:
        tableau.drop(group)
    noise = rng.uniform(0.5, 1.0, len(descent.sparsity))
    return descent.grow(descent.settle(tableau), dropped, noise)


def _restart(descent: Descent, rng: np.random.Generator) -> Tableau:
    sparsity = descent.sparsity
    forced, free = sparsity.n_forced, len(sparsity) - sparsity.n_forced
    drawn = forced + rng.choice(free, sparsity.k - forced, replace=False)
    return descent.start([*range(forced), *drawn])
