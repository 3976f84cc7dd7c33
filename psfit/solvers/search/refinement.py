"""Improving a support that another method has proposed, without a working set."""

from typing import Any

import numpy as np

from psfit.kernels.arrays import Indices
from psfit.problems.factor import LARGEST_FACTOR
from psfit.solvers.driver import Driver
from psfit.solvers.result import Result
from psfit.solvers.search.confirmed import ConfirmedDescent
from psfit.solvers.search.descent import Descent
from psfit.solvers.search.finish import finish
from psfit.solvers.search.model import QuadraticModel
from psfit.solvers.search.oracle import Oracle
from psfit.solvers.search.perturbation import Effort, explore
from psfit.solvers.search.refits import Fit

# A tableau over every column is k x p; beyond this many entries there are no swaps.
_LARGEST_TABLEAU = 1 << 26
# Counted work on further trades before a support is accepted; each trial costs messages.
_PERSISTENCE = 1e7


def _can_swap(oracle: Oracle) -> bool:
    """Whether there is a choice to make, and the memory to make it."""
    sparsity = oracle.problem.sparsity
    fits = sparsity.widest_support <= min(
        LARGEST_FACTOR, _LARGEST_TABLEAU // max(1, len(sparsity.columns))
    )
    return fits and sparsity.n_forced < sparsity.k < len(sparsity)


def _improved(
    oracle: Oracle, driver: Driver, ids: Indices, *, swaps: bool, effort: Effort | None
) -> Fit:
    """Refit the groups `ids`; swap, fetching Gram rows as needed; perturb if given an `effort`."""
    with driver.phase("refit"):
        fit = oracle.refit(ids, oracle.null)
    if not (swaps and fit.converged):
        return fit
    with driver.phase("swaps"):
        model = QuadraticModel(oracle, oracle.problem.sparsity, fit)
        descent = (
            Descent(model, driver)
            if oracle.quadratic
            else ConfirmedDescent(model, driver, persistence=_PERSISTENCE)
        )
        best = descent.descend(descent.start(fit.ids))
        driver.record(best.objective)
    if effort:
        with driver.phase("perturbation"):
            best = explore(descent, best, effort, np.random.default_rng(driver.control.seed)).best
    with driver.phase("swaps"):
        return descent.fit(descent.tidy(best))


def refine(
    oracle: Oracle,
    driver: Driver,
    ids: Indices,
    method: str,
    *,
    swaps: bool,
    effort: Effort | None,
    exhausted: Any,
) -> Result:
    """The result of a `method` that proposed the groups `ids`; see `finish`."""
    swaps = swaps and _can_swap(oracle)
    fit = _improved(oracle, driver, ids, swaps=swaps, effort=effort)
    method += " + swaps" * swaps + " + perturbation" * (swaps and effort is not None)
    return finish(oracle, driver, fit, method, exhausted)
