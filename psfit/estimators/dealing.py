"""The folds, subsamples or ridges of a small problem, dealt out among the ranks.

Its sums over rows take less time than their messages. So every rank gets all the rows, and does
whole tasks alone.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from operator import length_hint
from typing import Any, TypeVar

import numpy as np
from scipy import sparse

from psfit.comm.base import Communicator
from psfit.estimators.training import Training
from psfit.kernels.arrays import Floats, is_sparse
from psfit.problems.blocks import Blocks, numbers_of
from psfit.problems.levels import Codes
from psfit.problems.losses import Cox
from psfit.problems.streamed import is_streamed
from psfit.solvers.bicadmm.solver import may_copy_rows
from psfit.solvers.search.constants import SMALL_PROBLEM

T = TypeVar("T")

# Tasks for each rank between exchanges. A few even out their unequal times, unless their arrays
# would have more rows than this between them.
_BATCH, _BATCH_ROWS = 8, 1 << 23


def dealt(
    ready: Training,
    task: Callable[..., T],
    items: Iterable[tuple[Floats, ...]],
    enough: Callable[[], bool] = lambda: False,
    *,
    name: str = "",
    total: int | None = None,
) -> Iterator[tuple[T, bool]]:
    """Each ``task(training, index, *item)``, and whether the time limit cut it short. Collective.

    An item is some arrays over this rank's rows. No batch is begun once rank 0 has `enough`.
    Progress counts them by `name`, up to their `total`, which a list need not be told.
    """
    comm, driver, numbered = ready.comm, ready.driver, enumerate(items)
    counted = partial(driver.course.item, name, total=total or length_hint(items))
    if (whole := _with_all_rows(ready)) is None:
        for index, item in numbered:
            if comm.broadcast(enough()):
                return
            with counted(index):
                value = task(ready, index, *item)
            yield value, comm.broadcast(driver.timed_out)
        return
    count = comm.size * min(max(_BATCH_ROWS // (comm.size * whole.X.shape[0] + 1), 1), _BATCH)
    while (batch := list(islice(numbered, count))) and not comm.broadcast(enough()):
        parts, own = comm.collect([item for _, item in batch]), []
        with comm.agreed():
            for place in range(comm.rank, len(batch), comm.size):
                item = tuple(
                    map(np.concatenate, zip(*(each[place] for each in parts), strict=True))
                )
                with counted(batch[place][0], stride=comm.size):
                    own.append((task(whole, batch[place][0], *item), driver.timed_out))
        done = comm.collect(own)
        driver.timed_out |= any(cut for each in done for _, cut in each)
        yield from (done[place % comm.size][place // comm.size] for place in range(len(batch)))


def _with_all_rows(ready: Training) -> Training | None:
    """A lone process's training, on every rank; None if the rows are to stay where they are."""
    comm, driver, X = ready.comm, ready.driver, ready.X
    if not (comm.size == comm.n_shards > 1 and may_copy_rows(ready.settings.solver_object())):
        return None
    numbers = numbers_of(X)
    stays = ready.device.is_gpu or driver.checkpoint is not None or is_streamed(numbers)
    entries, n_staying = comm.sum(np.array([X.shape[0] * X.shape[1], stays], np.float64))
    if n_staying or entries > SMALL_PROBLEM:
        return None
    finite = np.isfinite(numbers.data if is_sparse(numbers) else numbers).all()
    if not all(comm.collect(finite)):  # its own rank is to name the row
        return None
    driver.control = replace(driver.control, seed=comm.broadcast(driver.control.seed))
    whole, target = copy.copy(ready), ready.target
    by_row = ("y", "weights", "offset", "times", "entry", "strata", "codes")
    blocks, *columns = zip(*comm.collect((X, *(getattr(target, n) for n in by_row))), strict=True)
    joined: dict[str, Any] = {
        name: None if parts[0] is None else np.concatenate(parts, -1)
        for name, parts in zip(by_row, columns, strict=True)
    }
    loss = target.loss.of_all_rows(comm) if isinstance(target.loss, Cox) else target.loss
    whole.comm, whole.target = Communicator(), replace(target, loss=loss, **joined)
    whole.given_y = np.concatenate([y for y in comm.collect(ready.given_y) if len(y)])
    whole.spec = replace(ready.spec, loss=loss)
    whole.X = _stacked([block for block in blocks if block.shape[0]] or [X])
    return whole


def _stacked(parts: list[Any]) -> Any:
    first = parts[0]
    if isinstance(first, Blocks):
        by_kind = zip(*(part.blocks for part in parts), strict=True)
        return replace(first, blocks=[_stacked(list(blocks)) for blocks in by_kind])
    if isinstance(first, Codes):
        return replace(first, codes=np.concatenate([part.codes for part in parts]))
    if any(map(is_sparse, parts)):
        return sparse.vstack(list(map(sparse.csr_array, parts)), "csr")
    return np.concatenate(parts)
