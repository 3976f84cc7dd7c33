"""A whole fit, as the estimators and the command both run it."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from psfit.comm.base import Communicator
from psfit.comm.grid import GridCommunicator
from psfit.estimators.blocks import joined_columns
from psfit.estimators.settings import Settings
from psfit.estimators.targets import checked_target, checked_weights, finite_numbers, two_classes
from psfit.io.encoding import Encoding
from psfit.io.model_file import Model
from psfit.io.table import Table
from psfit.kernels import threads
from psfit.kernels.arrays import Floats, Mask
from psfit.kernels.device import DEVICES
from psfit.problems.checks import require_choice, require_integer
from psfit.problems.losses import LOSSES
from psfit.problems.placement import gains_from_gpu, on_device
from psfit.problems.problem import build_problem
from psfit.solvers.driver import Control, Driver
from psfit.solvers.result import Step

# From this k on, single BLAS calls are long enough to gain from its own threads.
_LONG_PRODUCTS_K = 256


@dataclass(frozen=True, eq=False)
class Data:
    """One rank's rows."""

    #: A table, or a float array or sparse matrix on the host or on a GPU.
    X: Any
    y: np.ndarray
    sample_weight: Any = None
    #: Column names of a matrix, and the name of y.
    names: list[str] | None = None
    target: str | None = None


def train(
    data: Data,
    settings: Settings,
    comm: Communicator,
    *,
    device: str = "auto",
    n_threads: int | None = None,
    start: Floats | None = None,
    progress: Callable[[Step], None] | None = None,
) -> Model:
    """Fit a model. Collective: every rank returns the same one, or raises the same error."""
    loss, is_table = LOSSES[settings.loss], isinstance(data.X, Table)
    with comm.agreed():
        require_choice("device", device, DEVICES)
        if n_threads is not None:
            require_integer("n_threads", n_threads, least=1)
        n_rows, n_inputs = (len(data.X.rows), len(data.X.columns)) if is_table else data.X.shape
        y, weights = checked_target(data.y, n_rows), checked_weights(data.sample_weight, n_rows)
        y = y if loss.classifies else finite_numbers("y", y)
        stored, seed = settings.stored(), settings.seed()
    names = list(data.X.columns) if is_table else data.names
    if isinstance(comm, GridCommunicator):
        n_inputs, names = joined_columns(data.X, names, y, weights, comm)
    if comm.sum(np.array([float(names is None and not n_rows)]))[0]:  # no rows, and so no frame
        known = [other for other in comm.collect(names) if other and len(other) == n_inputs]
        names = known[0] if known and names is None and not n_rows else names
    comm.require_same(
        {"the number of columns": n_inputs, "the list of column names": names, **stored}
    )

    control = Control(
        settings.effort, seed, settings.time_limit, None, progress if comm.rank == 0 else None
    )
    driver, share = Driver(control), comm.share_of_cores()
    n_threads = n_threads or threads.default_count(share)
    long_products = min(settings.k, n_inputs) >= _LONG_PRODUCTS_K
    with threads.limit(n_threads, long_products=long_products), ExitStack() as stack:
        with driver.phase("first pass"):
            classes, y = two_classes(y, weights > 0, comm) if loss.classifies else (None, y)
            encoding, X = _design_matrix(data.X, Encoding(n_inputs, names), weights > 0, comm)
            with comm.agreed():
                groups, forced = settings.group_labels(encoding), settings.forced_columns(encoding)
            gains = gains_from_gpu(X, int(settings.k), quadratic=loss.quadratic, threads=n_threads)
            place = stack.enter_context(on_device(device, X, comm, gains=gains))
            problem = build_problem(
                X,
                y,
                weights,
                comm,
                loss=loss,
                k=int(settings.k),
                l2=float(settings.l2),
                fit_intercept=bool(settings.fit_intercept),
                standardize=bool(settings.standardize),
                groups=groups,
                forced=forced,
                names=None if encoding.levels else names,
                device=place,
            )
        if start is not None and len(start) == len(problem.ridge):
            driver.control = replace(control, start=start)
        result = settings.solver_object().solve(problem, comm, driver)
    result.timings, result.traffic, result.device = (
        driver.timings,
        replace(comm.traffic),
        place.name,
    )
    chosen = np.union1d(np.flatnonzero(result.coef.any(axis=1)), np.array(forced, np.intp))
    return Model(loss.name, encoding, chosen, classes, data.target, stored, result)


def _design_matrix(
    X: Any, plain: Encoding, counted: Mask, comm: Communicator
) -> tuple[Encoding, Any]:
    """X with its text columns encoded alike on all ranks. `plain` is the encoding without any."""
    is_table = isinstance(X, Table)
    if not comm.sum(np.array([float(is_table)]))[0]:
        return plain, X
    encoding = plain.with_levels(X if is_table else None, counted, comm)
    with comm.agreed():
        if is_table:
            return encoding, encoding.encode(X)
        return encoding, X if len(counted) else np.empty((0, len(encoding.sources)))
