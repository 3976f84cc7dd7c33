"""The search as the last step of another method."""

from typing import Any

from psfit.kernels.arrays import Indices
from psfit.solvers.result import Result
from psfit.solvers.search import constants as c
from psfit.solvers.search.fits import finish, refit, report
from psfit.solvers.search.many_levels import fits_among_levels
from psfit.solvers.search.search import Search, can_swap
from psfit.solvers.search.state import SIZES
from psfit.solvers.sums.row_sums import RowSums


def refine(
    sums: RowSums, ids: Indices, method: str, *, swaps: bool, perturb: bool, exhausted: Any
) -> Result:
    """The result of a `method` that has proposed the groups `ids`."""
    problem, sparsity = sums.problem, sums.problem.by_feature
    with sums.driver.phase("refit"):
        fit = refit(sums, ids, sums.null)
    entries = 0 if problem.many_levels else sparsity.widest_support * len(sparsity.columns)
    held = can_swap(problem) and entries <= c.LARGEST_TABLEAU
    if not (swaps and held and fit.converged and sparsity.n_forced < sparsity.k < len(sparsity)):
        return finish(sums, fit, method, exhausted)
    go_on = Search.perturb if perturb else Search.verify
    if problem.many_levels:
        (fit,) = fits_among_levels(sums, [sparsity.k], ids, go_on, draft=False)
    else:
        search = Search(sums, [sparsity.k], ids, restricted=False)
        search.working.put(SIZES, ids, fit.point)
        search.descend()
        go_on(search)
        fit = search.polished()
    return report(sums, fit, method + " + swaps" + " + perturbation" * perturb, exhausted)
