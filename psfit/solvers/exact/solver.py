"""The branch-and-bound solver; docs/proofs.md gives its bounds."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from psfit.comm.base import Communicator
from psfit.comm.coordinator import Coordinator
from psfit.kernels.memory import bytes_in
from psfit.problems.factor import LARGEST_FACTOR
from psfit.problems.problem import Problem, ProblemSummary
from psfit.solvers.bounds.constrained import ConstrainedObjective
from psfit.solvers.bounds.dual import unconfined, unpenalized
from psfit.solvers.bounds.nodes import Node
from psfit.solvers.bounds.proof import better_of, has_gram, objective_for
from psfit.solvers.bounds.rows import RowsObjective
from psfit.solvers.bounds.tree import Tree, cutoff_for
from psfit.solvers.driver import Driver
from psfit.solvers.exact.saving import restore, state_of
from psfit.solvers.exact.sharing import SharedTree
from psfit.solvers.proving import Proving, Watch, first_groups
from psfit.solvers.result import Result, Status
from psfit.solvers.search.fits import finish, refit, report
from psfit.solvers.sums.local import Point
from psfit.solvers.sums.row_sums import Fit, RowSums, local_sums


@dataclass(frozen=True, kw_only=True)
class BranchAndBound(Proving):
    """The best model with a proof. ``solver="exact"`` is ``BranchAndBound()``.

    Any loss but the squared one needs a ridge, or finite bounds. At a limit, and on Ctrl-C, it
    returns the best model so far with a valid lower bound.

    Parameters
    ----------
    gap : float
        The status is "optimal" once no model can be better by more than this share.
    time_limit : float, optional
        Seconds for each model. An estimator's own ``time_limit`` applies as well.
    node_limit : int, optional
        The most nodes of the tree to examine.
    local_search : bool
        Start from the model of ``solver="auto"``, and not from a warm start or from nothing.
    max_memory : bytes, or a size such as "4G"
        For the open nodes. When it is used up, the search goes on depth first.
    """

    max_memory: Any = 5e8

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "max_memory", bytes_in("max_memory", self.max_memory))

    def solve(self, problem: ProblemSummary, comm: Communicator, driver: Driver) -> Result:
        """The same result on every rank. Collective."""
        with comm.agreed():
            _require_bounds(problem)
        with driver.interruptible(self.time_limit):
            searched, shared = self._searched(problem, comm, driver), SharedTree(comm)
            local = local_sums(problem)
            # Its sums stay out of the checkpoint, which holds the tree itself.
            coordinator = Coordinator(comm, (local.routines() if local else {}) | shared.routines())
            sums = RowSums(problem, coordinator, driver, local if comm.size == 1 else None)
            ranks = comm.size if has_gram(problem) else 1
            return coordinator.run_on_root(
                lambda: self._lead(problem, sums, driver, searched, shared, ranks)
            )

    def _lead(
        self,
        problem: ProblemSummary,
        sums: RowSums,
        driver: Driver,
        searched: Result | None,
        shared: SharedTree,
        ranks: int,
    ) -> Result:
        watch = Watch(self, driver, problem.least_objective)
        bound, rounding = problem.least_objective, sums.tolerance(0.0)
        if searched and searched.lower_bound is not None:
            bound = searched.lower_bound
            if bound == np.inf:
                return searched
            if bound >= cutoff_for(searched.objective, self.gap, rounding):
                return watch.concluded(searched, bound, rounding, 0)
        with driver.phase("branch and bound"):
            fit = refit(sums, first_groups(problem, searched, driver), _start(sums, searched))
            rows = RowsObjective(sums)
            best = rows.candidate(fit)
            # Out of time, the Gram matrix is too dear, but one pass may still give a bound.
            late = driver.expired() and problem.gram is None
            objective = rows if late else objective_for(problem, sums)
            root = Node.root(problem.sparsity, bound, best.coef)
            if isinstance(objective, ConstrainedObjective):
                objective.strengthen(root, lambda work: not driver.expired())
            tree = Tree(objective, best, self.gap, self.max_memory)
            if driver.checkpoint and (state := driver.checkpoint.recall("tree")):
                restore(tree, state)
            else:
                tree.open.push(root)
            saving = driver.checkpoint and driver.checkpoint.following(
                "tree", partial(state_of, tree)
            )
            with saving or nullcontext():
                while tree.open and not (tree.n_nodes and watch.must_stop(tree.n_nodes)):
                    left = watch.nodes_left(tree.n_nodes)
                    if ranks > 1 and min(len(tree.open), left) >= 2 * ranks:
                        shared.round(tree, sums.coordinator, left, driver.seconds_left())
                    else:
                        tree.step(lambda work: not driver.expired())
                    if watch.is_due():
                        watch.report(tree.best.objective, tree.bound)
            fit, bound, n_nodes = better_of(sums, fit, tree.best), tree.bound, tree.n_nodes
        method = f"{searched.method} + branch and bound" if searched else "branch and bound"
        if fit.objective == np.inf and problem.sparsity.linear:
            result = report(sums, fit, method, None, bound=bound)
            if bound < np.inf and watch.nodes_left(n_nodes) <= 0:
                result.status = Status.NODE_LIMIT
            return replace(result, nodes=n_nodes)
        result = finish(sums, fit, method, None)
        with driver.phase("branch and bound"):
            return watch.concluded(result, bound, rounding, n_nodes)


def _start(sums: RowSums, searched: Result | None) -> Fit:
    """With least sizes, a refit finds the search's model again only from its signs."""
    sparsity = sums.problem.sparsity
    if sparsity.min_size is None or not searched or searched.objective == np.inf:
        return sums.null
    return replace(sums.null, point=Point(sparsity.columns, sums.problem.internal(searched.coef)))


def _require_bounds(problem: ProblemSummary) -> None:
    sparsity = problem.sparsity
    ridge = problem.ridge[sparsity.columns]
    confined = len(unconfined(ridge, sparsity)) == len(unpenalized(ridge, sparsity))
    if confined or has_gram(problem) or not sparsity.has_choice(sparsity.k):
        return
    assert isinstance(problem, Problem)
    loss = problem.local.loss
    case = f"more than {LARGEST_FACTOR} columns" if loss.quadratic else f"the {loss.name} loss"
    raise ValueError(
        f"with {case}, a proof needs a ridge: set l2 above 0, or give every coefficient finite "
        "bounds. The larger the ridge, the faster the proof"
    )
