"""Giving a `Training` its threads, its device and its checkpoint."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from psfit.estimators.checkpoints import Checkpoint, checkpointing, difference_of, early_identity
from psfit.estimators.gpu_input import on_host
from psfit.estimators.identity import identity_of
from psfit.estimators.settings import Settings
from psfit.estimators.targets import Data
from psfit.estimators.training import Resources, Training
from psfit.io.progress import showing
from psfit.kernels import threads
from psfit.problems.blocks import uploaded
from psfit.problems.placement import gains_from_gpu, on_device

# From this k on, single BLAS calls are long enough to gain from its own threads.
_LONG_PRODUCTS_K = 256


@contextmanager
def training(
    data: Data, settings: Settings, resources: Resources, *, n_fits: int = 1
) -> Iterator[Training]:
    """A `Training` with its threads set and X on its device, for about this many fits."""
    comm, ready = resources.comm, Training(data, settings, resources)
    if resources.checkpoint and ready.encoding.levels and not settings.reference:
        ready = _as_it_began(resources.checkpoint, data, settings, resources) or ready
    del data
    share, k = comm.share_of_cores(), min(int(settings.k), ready.encoding.n_inputs)
    count = resources.n_threads or threads.default_count(share)
    quadratic = ready.spec.loss.quadratic
    gains = gains_from_gpu(ready.X, k, quadratic=quadratic, threads=count, fits=n_fits)
    gains = gains and not settings.interactions
    with ExitStack() as stack:
        stack.enter_context(showing(ready.driver))
        stack.enter_context(threads.limit(count, long_products=k >= _LONG_PRODUCTS_K))
        placed = on_device(resources.device, ready.X, comm, gains=gains)
        ready.device, streams = stack.enter_context(placed)
        if resources.checkpoint:
            with ready.driver.phase("fingerprint"):
                identity = identity_of(ready)
            stack.enter_context(checkpointing(resources.checkpoint, identity, ready.driver, comm))
        ready.meter.watch(ready.device)
        with comm.agreed():
            if ready.device.is_gpu:
                waited = partial(ready.meter.add, "transfer")
                with ready.meter.timing("transfer"):
                    ready.X = uploaded(ready.X, ready.device, waited, streams=streams)
            else:  # it is on a GPU only if that has failed its check
                ready.X = on_host(ready.X)
        yield ready


def _as_it_began(
    checkpoint: Checkpoint, data: Data, settings: Settings, resources: Resources
) -> Training | None:
    """An `early` training if the checkpoint is of one, since its trees hold for no other."""
    if (saved := resources.comm.from_rank_0(lambda: early_identity(checkpoint))) is None:
        return None
    ready = Training(data, settings, resources, early=True)
    if resources.comm.broadcast(difference_of(saved, identity_of(ready))):
        return None
    if resources.comm.rank == 0:
        logging.getLogger("psfit").warning(
            "%s is from a release that left out each text column's first sorted level, and this "
            "run goes on in that way. Delete the file to fit afresh",
            checkpoint.path,
        )
    return ready
