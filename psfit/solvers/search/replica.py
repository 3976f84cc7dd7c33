"""A copy of a working set that needs no other rank: its Gram matrix, or all ranks' rows of it."""

from dataclasses import replace

import numpy as np

from psfit.comm.base import Communicator
from psfit.comm.coordinator import Coordinator
from psfit.kernels.arrays import Floats, Indices
from psfit.kernels.host import HOST
from psfit.problems.blocks import in_batches
from psfit.problems.dense import DenseDesign
from psfit.problems.losses import Cox
from psfit.problems.objective import LocalObjective
from psfit.problems.outputs import OutputsDesign
from psfit.problems.problem import Problem
from psfit.problems.scratch import Scratch
from psfit.solvers.driver import Driver
from psfit.solvers.search.working_set import WorkingSet
from psfit.solvers.sums.local import LocalSums
from psfit.solvers.sums.row_sums import RowSums
from psfit.solvers.sums.work import Work


def needs_rows(working: WorkingSet) -> bool:
    """Otherwise its Gram matrix is the whole problem."""
    return working.gram is None or not working.state.exact


def all_rows(problem: Problem, features: Indices, comm: Communicator) -> LocalObjective:
    """The objective of every rank's rows, on these features alone. Collective."""
    local, get, q = problem.local, problem.device.get, problem.n_outputs
    with comm.agreed():
        design = problem.features.select(features)
        own = [np.concatenate([get(part).T for _, part in in_batches(design)])]
        own += [get(part) for part in (local.y, local.weights, local.offset) if part is not None]
    Z, y, weights, *offset = (
        np.concatenate(parts, -1) for parts in zip(*comm.collect(own), strict=True)
    )
    loss = local.loss
    if isinstance(loss, Cox):
        loss = loss.of_all_rows(comm).prepared(y, weights, Communicator())
    whole = DenseDesign.of_copy(np.asfortranarray(Z.T), Scratch(HOST, 3 * Z.nbytes))
    outputs = whole if q == 1 else OutputsDesign(whole, q)
    return LocalObjective(outputs, loss, y, weights, local.n_intercepts, *offset)


def replica(
    problem: Problem, ids: Indices, n_sizes: int, gram: Floats | None, rows: LocalObjective | None
) -> WorkingSet:
    """The working set of these groups, whose columns it numbers from zero."""
    own = problem.sparsity.restrict(ids)
    part = replace(
        problem,
        sparsity=replace(own, ids=np.arange(len(own)), columns=np.arange(len(own.columns))),
        ridge=problem.ridge[own.columns],
        null_gradient=problem.null_gradient[own.columns],
    )
    local = LocalSums(rows) if rows else None
    routines = local.routines() if local else {"keep": lambda *_: np.zeros(0)}
    sums = RowSums(part, Coordinator(Communicator(), routines), Driver(), local)
    sums.work = Work(problem)  # the same prices give the same restarts
    working = WorkingSet(sums, part.sparsity.ids, n_sizes)
    if gram is not None:
        working.take_gram(gram)
    return working
