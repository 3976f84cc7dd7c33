"""One rank's rows, made ready for any number of fits. The estimators and the command share it."""

import copy
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from psfit.comm.base import Communicator
from psfit.comm.grid import GridCommunicator
from psfit.estimators.baselines import breslow
from psfit.estimators.blocks import joined_columns
from psfit.estimators.checkpoints import Checkpoint
from psfit.estimators.interactions import among_all_pairs, encoding_with, require_able, rows_with
from psfit.estimators.late_entry import weights_at_risk
from psfit.estimators.settings import Settings
from psfit.estimators.stored_settings import stored
from psfit.estimators.targets import Data, Target, class_weights, has_names
from psfit.io.baseline import Baseline
from psfit.io.encoding import Encoding
from psfit.io.inspection import alike_levels, negative_times, suspect_numbers
from psfit.io.model_file import LATER_SETTINGS, Model
from psfit.io.names import Names
from psfit.io.on_disk import OnDisk
from psfit.io.table import Places, Table
from psfit.kernels.arrays import Floats, Indices, Mask
from psfit.kernels.device import DEVICES
from psfit.kernels.host import HOST, Device
from psfit.problems.checks import require_choice, require_integer
from psfit.problems.digest import digest
from psfit.problems.first_pass import Specification, build_problem
from psfit.problems.hierarchy import labels_of
from psfit.problems.losses.base import BuiltInLoss
from psfit.problems.losses.ordinal import Ordinal
from psfit.problems.pairs import n_pairs, with_parents
from psfit.problems.placement import require_host_memory
from psfit.problems.problem import Problem
from psfit.solvers import FederatedGates
from psfit.solvers.checkpoint import code_digest
from psfit.solvers.driver import Control, Driver, Solver
from psfit.solvers.each_output import EachOutput
from psfit.solvers.meter import Meter
from psfit.solvers.result import Compact, Result, Step

_WITHOUT_FEATURES = ("null_theta", "null_objective", "null_gradient")
_REMEDY = ". missing='drop' leaves such rows out, and missing='impute' fills them in"


@dataclass(frozen=True, eq=False)
class Resources:
    """Where and how a fit runs. None of it changes the model."""

    comm: Communicator
    meter: Meter
    device: str = "auto"
    n_threads: int | None = None
    progress: Callable[[Step], None] | None = None
    checkpoint: Checkpoint | None = None


class Training:
    """Checked data, with classes and levels agreed across ranks. Its methods are collective.

    An `early` one drops each text column's first sorted level, as old checkpoints assume.
    """

    def __init__(
        self, data: Data, settings: Settings, resources: Resources, *, early: bool = False
    ) -> None:
        self.early = early
        # Without its X, which encoding may have copied.
        self.settings, self.comm, self._data = settings, resources.comm, replace(data, X=None)
        #: This rank's y with the user's labels, and any labels for a splitter of folds.
        self.given_y, self.fold_groups = data.y, data.groups
        comm, self.meter = self.comm, resources.meter
        with comm.agreed():
            require_choice("device", resources.device, DEVICES)
            if resources.n_threads is not None:
                require_integer("n_threads", resources.n_threads, least=1)
            n_rows, n_inputs = data.X.shape
            target = Target.checked(data, n_rows, settings.loss_object())
            if data.clients is not None and not isinstance(
                settings.solver_object(), FederatedGates
            ):
                raise ValueError("clients apply to solver='gates' only")
            if settings.class_weight is not None and target.outputs:
                raise ValueError("class_weight does not apply to several labels")
            self._stored, seed = stored(settings), settings.seed()
        names = data.names
        if has_names(data.X):
            names = None if data.X.names.numbers else list(data.X.names)
        if isinstance(comm, GridCommunicator):
            with comm.agreed():
                n_inputs, names = joined_columns(data.X, names, target.by_name(), comm.node)
        if comm.sum(np.array([float(names is None and not n_rows)]))[0]:  # no rows, and so no frame
            known = [other for other in comm.union({tuple(names or ())}) if len(other) == n_inputs]
            names = list(min(known)) if known and names is None and not n_rows else names
        columns = {"the number of columns": n_inputs, "the list of column names": names}
        saves = {"the use of a checkpoint": resources.checkpoint is not None}
        comm.require_same(columns | target.layout() | LATER_SETTINGS | self._stored | saves)

        progress = resources.progress if comm.rank == 0 else None
        self.driver = Driver(Control(settings.effort, seed, settings.time_limit, None, progress))
        with self.driver.phase("first pass"):
            #: What the user should be told about the data.
            self.notes = list(data.notes)
            if target.times is not None and target.entry is not None:
                rows = target.weights, target.times, target.entry
                weights, notes = weights_at_risk(*rows, settings.missing, data.places(), comm)
                target, self.notes = replace(target, weights=weights), self.notes + notes
            self.target = target.agreed(comm)
            plain = Encoding(n_inputs, names, origin=data.origin)
            self.encoding, self.X = self._encoded(data.X, plain, target.weights > 0)
        with comm.agreed():
            n_outputs = len(self.target.y) if self.target.y.ndim > 1 else 1
            self.spec: Specification = settings.spec(self.encoding, self.target.loss, n_outputs)
            require_host_memory(self.X, min(int(settings.k), self.X.shape[1]), n_outputs)
            if settings.interactions:
                require_able(
                    *(self.X, self.encoding, self.spec.groups, n_outputs),
                    gram=data.n_samples is not None,
                    grid=isinstance(comm, GridCommunicator),
                    cuda=resources.device == "cuda",
                )
        self.notes += self._inspected(data) if data.n_samples is None else []
        self.device: Device = HOST

    def warn(self, stacklevel: int) -> None:
        """Give the notes as warnings, `stacklevel` counting from the caller."""
        if self.notes:
            with self.comm.agreed():  # a filter may make them errors on some ranks only
                for message in self.notes:
                    warnings.warn(message, UserWarning, stacklevel=stacklevel + 1)

    def like(self, **changes: Any) -> "Training":
        """A training that shares all but these attributes."""
        vars(twin := copy.copy(self)).update(changes)
        return twin

    @property
    def has_own_supports(self) -> bool:
        """Whether there are several outputs that each choose their own features."""
        return self.target.y.ndim > 1 and not self.settings.shared_support

    @property
    def solver(self) -> Solver:
        """The solver of its problems."""
        solver = self.settings.solver_object()
        return EachOutput(solver) if self.has_own_supports else solver

    @property
    def n_groups(self) -> int:
        """Among how many features, or groups of them, and pairs a model chooses."""
        count = self.count_groups(np.arange(len(self.encoding.sources)))
        return count + n_pairs(count) * self.spec.interactions

    @property
    def n_forced(self) -> int:
        """How many of them are in every model."""
        return self.count_groups(np.array(self.spec.forced, np.intp))

    def count_groups(self, columns: np.ndarray) -> int:
        """How many groups these columns of the design matrix are in."""
        if (groups := self.spec.groups) is None:
            return len(columns)
        return len(np.unique(labels_of(len(groups), groups, columns)))

    def count_rows(self) -> int:
        """How many rows have a positive weight, or are behind a Gram matrix."""
        if self._data.n_samples is not None:
            return self._data.n_samples
        return int(self.comm.sum(np.array([float((self.target.weights > 0).sum())]))[0])

    def own_rows(self) -> tuple[slice, int]:
        """This rank's place among all the rows, and their number."""
        heights, place = self.comm.by_shard(len(self.target.weights))
        return slice(sum(heights[:place]), sum(heights[: place + 1])), sum(heights)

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
            arguments = self.X, self.target.y, self.weights(counts), self.comm, self.spec
            problem = build_problem(
                *arguments, k=int(k), l2=float(l2), offset=self.target.offset, device=self.device
            )
        # Rounding differs with the ranks, and a resumed search must make the very same requests.
        own = {name: getattr(problem, name) for name in _WITHOUT_FEATURES}
        if self.driver.checkpoint:
            own = self.driver.stage(f"no features {code_digest()}", self.comm, lambda: own)
        return replace(problem, **own, clients=self.target.clients)

    def fit(self, start: Floats | None = None, pairs: Any = ()) -> Model:
        """The model for the settings' own k and ridge, the same on every rank.

        `start` is the coefficients of an earlier model, and `pairs` those of its encoding.
        """
        settings, driver, y = self.settings, self.driver, self.target.y
        shape = self.encoding.n_reported + len(pairs), len(y) if y.ndim > 1 else 1
        if start is not None and start.shape == shape:
            if settings.interactions:
                start = among_all_pairs(start, pairs, self.encoding)
            else:
                start = self.padded(start[: self.encoding.n_reported])
            driver.control = replace(driver.control, start=start)
        problem = cache(partial(self.problem, settings.k, settings.l2))
        name = "fit" if start is None else f"fit from {digest(start)}"
        self.require_feasible(result := driver.solved(name, self.solver, problem, self.comm))
        if self.target.times is None:
            return self.model(result)
        (baseline,) = self.baselines(problem(), [Compact.of(result)])
        return replace(self.model(result), baseline=baseline)

    def baselines(self, problem: Problem, results: Sequence[Compact]) -> list[Baseline | None]:
        """The baseline hazard of each of a problem's results, or None unless it is Cox's."""
        if self.target.times is None:
            return [None] * len(results)
        reported = []
        for each in results:  # by the problem's own columns
            own = Compact.of(self.reported(each.whole()))
            rows = rows_with(self.encoding, self.pairs_among(each.rows))[own.rows]
            reported.append(replace(own, rows=rows))
        return breslow(problem, results, reported, self.target, self._data.strata_name, self.comm)

    def require_feasible(self, result: Result) -> None:
        """Raise the result's own message if it has no model."""
        if result.objective != np.inf:
            return
        with self.comm.agreed():
            silent = f"no model within the constraints was found; the status is {result.status}"
            raise ValueError(" ".join(result.warnings) or silent)

    def padded(self, coef: Floats) -> Floats:
        """Reported coefficients over the whole design matrix: a reference level has zero."""
        return np.pad(coef, ((0, len(self.encoding.symmetric)), (0, 0)))

    def chosen(self, used: np.ndarray) -> np.ndarray:
        """The columns in a model whose coefficients are nonzero on those `used`."""
        if self.spec.interactions:
            used = with_parents(len(self.encoding.sources), used)
        return np.union1d(used, self.forced) if len(self.spec.forced) else used

    @property
    def forced(self) -> Indices:
        """The reported columns that are in every model."""
        forced = np.array(self.spec.forced, np.intp)
        return forced[forced < self.encoding.n_reported]

    def pairs_among(self, columns: Indices) -> Indices:
        """Those of a problem's columns that are pairs."""
        return columns[columns >= len(self.encoding.sources)]

    def reported(self, result: Result, pairs: Indices | None = None) -> Result:
        """The result for the user's rows, with text levels compared with their references.

        Of a problem's pairs it keeps these, or by default the result's own.
        """
        pairs = self._own_pairs(result) if pairs is None else pairs
        if self._data.n_samples is not None:
            result = replace(result, n_samples=self._data.n_samples)
        if self._data.centred:  # its intercepts are rounding
            result = replace(result, intercept=np.zeros_like(result.intercept))
        if self.encoding.symmetric or self.spec.interactions:
            coef, shift = self.encoding.against_references(result.coef)
            coef = np.vstack([coef, result.coef[pairs]])
            intercept = result.intercept + shift * self.spec.fit_intercept
            result = replace(result, coef=coef, intercept=intercept)
        if isinstance(self.spec.loss, Ordinal) and result.parameters is not None:
            thresholds = result.parameters - result.intercept
            result = replace(result, intercept=np.zeros(1), parameters=thresholds)
        return result

    def model(self, result: Result, pairs: Indices | None = None) -> Model:
        """The model of a result; `reported` explains `pairs`."""
        pairs = self._own_pairs(result) if pairs is None else pairs
        self.meter.stamp(result := self.reported(result, pairs), self.driver.phases)
        encoding = encoding_with(self.encoding, pairs)
        used = encoding.with_parents(np.flatnonzero(result.coef.any(axis=1)))
        loss, data = self.spec.loss, self._data
        return Model(
            loss=loss.name if isinstance(loss, BuiltInLoss) else "custom",
            link=loss.link,
            encoding=encoding,
            chosen=np.union1d(used, self.forced),
            classes=self.target.classes,
            target=data.target,
            outputs=self.target.outputs,
            offset=None if self.target.offset is None else data.offset_name or "offset",
            settings=self._stored,
            result=result,
        )

    def _own_pairs(self, result: Result) -> Indices:
        return self.pairs_among(np.flatnonzero(result.coef.any(axis=1)))

    def _inspected(self, data: Data) -> list[str]:
        """Warnings of what is probably not data. The numbers of a bare array are taken as meant."""
        comm, target, encoding, found = self.comm, self.target, self.encoding, list[str]()
        for index, levels in encoding.levels.items():
            found += alike_levels(f"column {encoding.input_name(index)!r:.60}", levels)
        if target.classes is not None and isinstance(next(iter(target.classes), None), str):
            found += alike_levels(f"the target {data.target or 'y'!r:.60}", target.classes.tolist())
            if isinstance(target.loss, Ordinal) and len(target.classes) > 2 and not target.order:
                found.append(
                    f"the ordinal loss takes the classes in alphabetical order: "
                    f"{' < '.join(target.classes.tolist())!r:.200}. To give another, make y an "
                    "ordered categorical, or use the command's --order"
                )
        if target.times is not None:
            found += negative_times(target.times, data.target, comm)
        X, on_grid = data.X, isinstance(comm, GridCommunicator)
        if isinstance(X, np.ndarray) and data.labels is not None:
            X = Table(Names(data.names or map(str, data.labels)), X, {}, data.places())
        dense = isinstance(X, Table) and isinstance(X.numbers, np.ndarray)
        n_tables, n_others = comm.sum(np.array([dense, not dense and len(data.y) > 0], np.float64))
        if not n_tables or n_others or on_grid:
            return found
        X = X if dense else Table.of({}, data.places())
        y = np.atleast_2d(target.y if target.times is None else target.times)
        meant = {*data.origin.units, *map(encoding.input_name, encoding.sources[self.forced])}
        had_gaps = bool(data.n_dropped or data.origin.fills)
        y = y[:0] if target.loss.classifies else y
        return found + suspect_numbers(X, y, comm, meant=meant, had_gaps=had_gaps)

    def _encoded(self, X: Any, encoding: Encoding, counted: Mask) -> tuple[Encoding, Any]:
        """X with its text columns encoded alike on all ranks, given the encoding without any."""
        comm, texts = self.comm, X.texts if has_names(X) else {}
        packed = isinstance(X, OnDisk) and X.has_variants
        kinds = np.array([has_names(X), bool(texts), packed], np.float64)
        any_names, any_text, any_packed = comm.sum(kinds)
        if any_text or self.settings.reference:
            encoding = encoding.with_levels(texts, counted, comm)
            ordered = comm.union({name for name, text in texts.items() if text.ordered})
            with comm.agreed():
                if self.early:
                    levels = {index: sorted(own) for index, own in encoding.levels.items()}
                    encoding = replace(encoding, levels=levels)
                else:
                    encoding, notes = self.settings.with_references(encoding, ordered)
                    self.notes += notes
        if not any_names:
            return encoding, X
        waited = partial(self.meter.add, "reading")
        if any_packed:
            comm.require_same({"the use of a .bed file": packed})
            return X.encoded_variants(encoding, comm, waited)
        with comm.agreed():
            if isinstance(X, OnDisk):
                Table.of(texts, X.places).require_complete()
                X = X.encoded(encoding, waited)
            elif isinstance(X, Table):
                if texts:  # in numbers alone, the first pass finds any gap
                    X.require_complete("X", _REMEDY)
                X = encoding.encode(X)
            elif not len(counted):
                X = encoding.encode(
                    Table.of({}, Places(np.zeros(0, np.intp))), np.arange(len(encoding.sources))
                )
        return encoding, X
