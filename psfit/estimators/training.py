"""One rank's rows, made ready for any number of fits. The estimators and the command share it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from psfit.comm.base import Communicator
from psfit.comm.grid import GridCommunicator
from psfit.estimators.blocks import joined_columns
from psfit.estimators.settings import Settings
from psfit.estimators.targets import Data, Target, class_weights
from psfit.io.encoding import Encoding
from psfit.io.model_file import Model
from psfit.io.table import Table
from psfit.kernels import threads
from psfit.kernels.arrays import Floats, Mask
from psfit.kernels.device import DEVICES, HOST, Device
from psfit.problems.checks import require_choice, require_integer
from psfit.problems.first_pass import Form, build_problem
from psfit.problems.losses.base import BuiltInLoss
from psfit.problems.placement import gains_from_gpu, on_device
from psfit.problems.problem import Problem
from psfit.solvers.driver import Control, Driver
from psfit.solvers.result import Result, Step

# From this k on, single BLAS calls are long enough to gain from its own threads.
_LONG_PRODUCTS_K = 256


@dataclass(frozen=True, eq=False)
class Resources:
    """Where and how a fit runs. None of it changes the model."""

    comm: Communicator
    device: str = "auto"
    n_threads: int | None = None
    progress: Callable[[Step], None] | None = None


class Training:
    """Checked data, with classes and levels agreed across ranks. Its methods are collective."""

    def __init__(self, data: Data, settings: Settings, resources: Resources) -> None:
        self.settings, self.comm, self._data = settings, resources.comm, data
        comm, is_table = self.comm, isinstance(data.X, Table)
        with comm.agreed():
            require_choice("device", resources.device, DEVICES)
            if resources.n_threads is not None:
                require_integer("n_threads", resources.n_threads, least=1)
            n_rows, n_inputs = (len(data.X.rows), len(data.X.columns)) if is_table else data.X.shape
            target = Target.checked(data, n_rows, settings.loss_object())
            self._stored, seed = settings.stored(), settings.seed()
        names = list(data.X.columns) if is_table else data.names
        if isinstance(comm, GridCommunicator):
            with comm.agreed():
                n_inputs, names = joined_columns(data.X, names, target.by_name(), comm.node)
        if comm.sum(np.array([float(names is None and not n_rows)]))[0]:  # no rows, and so no frame
            known = [other for other in comm.collect(names) if other and len(other) == n_inputs]
            names = known[0] if known and names is None and not n_rows else names
        columns = {"the number of columns": n_inputs, "the list of column names": names}
        comm.require_same(columns | target.layout() | self._stored)

        progress = resources.progress if comm.rank == 0 else None
        self.driver = Driver(Control(settings.effort, seed, settings.time_limit, None, progress))
        with self.driver.phase("first pass"):
            self.target = target.agreed(comm)
            self.encoding, self.X = _encoded(
                data.X, Encoding(n_inputs, names), target.weights > 0, comm
            )
        with comm.agreed():
            self.form: Form = settings.form(self.encoding, self.target.loss)
        self.device: Device = HOST

    @property
    def n_groups(self) -> int:
        """Among how many features, or groups of them, a model chooses."""
        return self.count_groups(np.arange(len(self.encoding.sources)))

    @property
    def n_forced(self) -> int:
        """How many of them are in every model."""
        return self.count_groups(np.array(self.form.forced, np.intp))

    def count_groups(self, columns: np.ndarray) -> int:
        """How many groups these columns of the design matrix are in."""
        return len(columns if self.form.groups is None else np.unique(self.form.groups[columns]))

    def count_rows(self) -> int:
        """How many rows have a positive weight."""
        return int(self.comm.sum(np.array([float((self.target.weights > 0).sum())]))[0])

    def can_fit(self, counts: Floats) -> bool:
        """Whether the rows with `counts` have weight, in every class or on some event."""
        target, weights = self.target, self.target.weights * counts
        needed = [weights.sum() if target.times is None else weights @ target.y]
        if target.codes is not None and target.classes is not None:
            needed += np.bincount(target.codes, weights, len(target.classes)).tolist()
        return bool((self.comm.sum(np.array(needed, np.float64)) > 0).all())

    def weights(self, counts: Floats | None = None, *, balanced_on: Floats | None = None) -> Floats:
        """Sample and class weights, times the `counts` of the rows in a fold or subsample.

        Classes are balanced on those rows, or on the ones counted in `balanced_on`.
        """
        own = self.target.weights
        weights = own if counts is None else own * counts
        if self.settings.class_weight is None:
            return weights
        basis = weights if balanced_on is None else own * balanced_on
        return weights * class_weights(self.settings.class_weight, self.target, basis, self.comm)

    def problem(self, k: int, l2: float, counts: Floats | None = None) -> Problem:
        """The problem on all rows, or on those with `counts`. The others have no effect at all."""
        with self.driver.phase("first pass"):
            arguments = self.X, self.target.y, self.weights(counts), self.comm, self.form
            return build_problem(*arguments, k=int(k), l2=float(l2), offset=self.target.offset)

    def fit(self, start: Floats | None = None) -> Model:
        """The model for the settings' own k and ridge, the same on every rank."""
        problem, driver = self.problem(self.settings.k, self.settings.l2), self.driver
        if start is not None and start.shape == (len(problem.factor), len(problem.level)):
            driver.control = replace(driver.control, start=start)
        return self.model(self.settings.solver_object().solve(problem, self.comm, driver))

    def chosen(self, used: np.ndarray) -> np.ndarray:
        """The columns in a model whose coefficients are nonzero on those `used`."""
        return np.union1d(used, np.array(self.form.forced, np.intp))

    def model(self, result: Result) -> Model:
        """The model of a result."""
        result.timings, result.traffic = dict(self.driver.timings), replace(self.comm.traffic)
        result.device, loss, data = self.device.name, self.form.loss, self._data
        return Model(
            loss=loss.name if isinstance(loss, BuiltInLoss) else "custom",
            link=loss.link,
            encoding=self.encoding,
            chosen=self.chosen(np.flatnonzero(result.coef.any(axis=1))),
            classes=self.target.classes,
            target=data.target,
            outputs=self.target.outputs,
            offset=None if self.target.offset is None else data.offset_name or "offset",
            settings=self._stored,
            result=result,
        )


@contextmanager
def training(
    data: Data, settings: Settings, resources: Resources, *, n_fits: int = 1
) -> Iterator[Training]:
    """A `Training` with its threads set and X on its device, for about this many fits."""
    comm, ready = resources.comm, Training(data, settings, resources)
    share, k = comm.share_of_cores(), min(int(settings.k), ready.encoding.n_inputs)
    count = resources.n_threads or threads.default_count(share)
    quadratic = ready.form.loss.quadratic
    gains = gains_from_gpu(ready.X, k, quadratic=quadratic, threads=count, fits=n_fits)
    with (
        threads.limit(count, long_products=k >= _LONG_PRODUCTS_K),
        on_device(resources.device, ready.X, comm, gains=gains) as ready.device,
    ):
        with ready.driver.phase("upload" if ready.device.is_gpu else ""), comm.agreed():
            ready.X = ready.device.upload(ready.X)
        yield ready


def _encoded(X: Any, plain: Encoding, counted: Mask, comm: Communicator) -> tuple[Encoding, Any]:
    """X with its text columns encoded alike on all ranks. `plain` is the encoding without any."""
    is_table = isinstance(X, Table)
    if not comm.sum(np.array([float(is_table)]))[0]:
        return plain, X
    encoding = plain.with_levels(X if is_table else None, counted, comm)
    with comm.agreed():
        if is_table:
            X = encoding.encode(X)
        elif not len(counted):
            X = np.empty((0, len(encoding.sources)))
    return encoding, X
