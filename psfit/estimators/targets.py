"""Targets, weights and offsets: checked on each rank, with classes agreed across ranks."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeGuard

import numpy as np

from psfit.comm.base import Communicator
from psfit.io.encoding import Origin
from psfit.io.on_disk import OnDisk
from psfit.io.table import Places, Table, level_name
from psfit.io.times import in_days
from psfit.kernels.arrays import Floats, Indices, Mask
from psfit.problems.checks import non_finite_message
from psfit.problems.losses import Cox, Loss, Ordinal
from psfit.problems.losses.classification import Logistic, LogisticLabels

MOST_CLASSES = 1000


@dataclass(frozen=True, eq=False)
class Data:
    """One rank's rows, as the user gave them."""

    #: A table in memory or on disk, or an array or sparse matrix on the host or on a GPU.
    X: Any
    #: Shape (n,) or (n, outputs); for the Cox loss, a column of times and one of events.
    y: np.ndarray
    sample_weight: Any = None
    offset: Any = None
    strata: Any = None
    entry: Any = None
    clients: Any = None
    #: Labels for a splitter of folds.
    groups: Any = None
    #: The labels of y from the lowest to the highest, if they have an order of their own.
    order: Sequence[Any] | None = None
    #: The names of a matrix's columns, of y, of each of its outputs, the offset and the strata.
    names: list[str] | None = None
    target: str | None = None
    outputs: list[str] | None = None
    offset_name: str | None = None
    strata_name: str | None = None
    origin: Origin = field(default_factory=Origin)
    #: The labels of a data frame's columns, which unlike `names` need not be strings.
    labels: Any = None
    #: Warnings about the data so far.
    notes: Sequence[str] = ()
    #: If rows were dropped: how many on all ranks, and which of an estimator's own are left.
    n_dropped: int = 0
    kept: Mask | None = None
    #: If these rows only have the sums of products of others: how many those are on all ranks,
    #: and whether their means are unknown.
    n_samples: int | None = None
    centred: bool = False

    def places(self) -> Places:
        """Where the rows came from."""
        if has_names(self.X):
            return self.X.places
        return Places(np.arange(len(self.y)) if self.kept is None else np.flatnonzero(self.kept))


def has_names(X: Any) -> TypeGuard[Table | OnDisk]:
    """Whether X is raw columns, which have yet to be encoded."""
    return isinstance(X, Table | OnDisk)


@dataclass(frozen=True, eq=False)
class Target:
    """All that a fit takes from its rows besides X."""

    loss: Loss
    #: Once `agreed`, numbers of shape (n,) or (outputs, n).
    y: np.ndarray
    weights: Floats
    offset: Floats | None
    #: The names of the outputs or labels, if y was a matrix.
    outputs: list[str] | None = None
    times: Floats | None = None
    entry: Floats | None = None
    #: Labels, and once `agreed` their positions among the `strata_labels`.
    strata: np.ndarray | None = None
    strata_labels: list[str] | None = None
    #: A number for each row's client, among this rank's.
    clients: Indices | None = None
    #: The sorted labels, and each row's position among them.
    classes: np.ndarray | None = None
    codes: Indices | None = None
    #: As for `Data`. The ordinal loss's `classes` follow it.
    order: Sequence[Any] | None = None

    @classmethod
    def checked(cls, data: Data, n_rows: int, loss: Loss) -> "Target":
        """After the checks that need no other rank."""
        y, weights = checked_target(data.y, n_rows), checked_weights(data.sample_weight, n_rows)
        offset = None if data.offset is None else one_per_row("offset", data.offset, n_rows)
        target = cls(loss, y, weights, offset, clients=checked_clients(data.clients, n_rows))
        if loss.classifies and y.ndim == 1:
            return replace(target, order=data.order)
        if isinstance(loss, Ordinal):
            raise ValueError("the ordinal loss needs one column of classes, and not several labels")
        if isinstance(loss, Cox):
            times, events = times_and_events(y)
            entry = None if data.entry is None else one_per_row("entry", data.entry, n_rows)
            strata = checked_labels("strata", data.strata, n_rows)
            return replace(target, y=events, times=times, entry=entry, strata=strata)
        y, outputs = finite_numbers("y", y.T), None
        if y.ndim == 2:
            outputs = data.outputs or [f"y{index}" for index in range(len(y))]
            y = y[0] if len(y) == 1 else y
        if loss.classifies and not np.isin(y, (0, 1)).all():
            raise ValueError("a y with several columns must hold a 0 or a 1 for each label")
        if (domain := loss.outside_domain(y)) and domain[0].any():
            place = np.argmax(np.atleast_2d(domain[0]).any(axis=0))
            row = data.places().name(place)
            raise ValueError(f"the {loss.name} loss needs {domain[1]}, but y is not at {row}")
        return replace(target, y=y, outputs=outputs)

    def layout(self) -> dict[str, Any]:
        """What must be alike on all ranks."""
        given = {"offset": self.offset, "strata": self.strata, "clients": self.clients}
        given["entry"] = self.entry
        return {f"the use of {name}": value is not None for name, value in given.items()} | {
            "the list of outputs of y": self.outputs
        }

    def by_name(self) -> dict[str, Any]:
        """The arrays over the rows."""
        parts = {"y": self.y, "time": self.times, "offset": self.offset, "strata": self.strata}
        return {"sample_weight": self.weights, **parts, "entry": self.entry}

    def agreed(self, comm: Communicator) -> "Target":
        """With classes and strata numbered alike on all ranks. Collective."""
        if isinstance(self.loss, Cox):
            strata, labels = np.zeros(len(self.y), np.intp), None
            if self.strata is not None:
                known = distinct_values(self.strata, comm, None, "strata")
                strata, labels = _codes(self.strata, known), spelled(known)
            if not comm.sum(np.array([self.weights @ self.y]))[0]:
                with comm.agreed():
                    raise ValueError("y has no event, but a Cox model needs at least one")
            cox = Cox(self.loss.ties, self.times, strata, self.entry)
            return replace(self, loss=cox, strata=strata, strata_labels=labels)
        if not self.loss.classifies:
            return self
        if self.outputs is not None:
            loss = LogisticLabels() if isinstance(self.loss, Logistic) else self.loss
            return replace(self, loss=loss, classes=np.arange(2))
        classes = distinct_values(self.y[self.weights > 0], comm, MOST_CLASSES)
        with comm.agreed():
            if len(classes) > MOST_CLASSES:
                raise ValueError(
                    f"y has over {MOST_CLASSES} classes; is it a number to regress on?"
                )
            if len(classes) == 1:
                raise ValueError(
                    f"y has only one class, {classes.tolist()[0]!r}, but a classifier needs two"
                )
        # Without any class there are no rows or no weights, which building the problem reports.
        codes = _codes(self.y, classes)
        if isinstance(self.loss, Ordinal) and len(classes):
            return self._in_order(classes, codes, comm)
        y = codes == (np.arange(len(classes))[:, None] if len(classes) > 2 else 1)
        return replace(self, y=y.astype(np.float64), classes=classes, codes=codes)

    def _in_order(self, classes: np.ndarray, codes: Indices, comm: Communicator) -> "Target":
        """For the ordinal loss, given the sorted classes and each row's position among them."""
        labels, orders = classes.tolist(), comm.union({tuple(self.order)} if self.order else set())
        if orders:
            # A rank may know only the classes that it has.
            order = max(sorted(orders, key=repr), key=len)
            with comm.agreed():
                if any(own != tuple(x for x in order if x in own) for own in orders):
                    raise ValueError("the classes of y must have the same order on every rank")
                if unknown := [label for label in labels if label not in order]:
                    raise ValueError(f"y has the class {unknown[0]!r}, which its order leaves out")
            by_rank = np.argsort([order.index(label) for label in labels])
            classes, codes = classes[by_rank], by_rank.argsort()[codes]
        loss, y, known = Ordinal(len(classes)), codes.astype(np.float64), classes.tolist()
        return replace(
            self, loss=loss, y=y, classes=classes, codes=codes, order=known * bool(orders)
        )


def finite_numbers(name: str, values: Any) -> Floats:
    """`values` as a contiguous float64 array, whose last axis runs over the rows."""
    try:
        if np.iscomplexobj(values := np.asarray(values)):
            raise ValueError("Complex data not supported")
        numbers = np.array(values, dtype=np.float64, order="C")
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold real numbers: {error}") from error
    if not np.isfinite(numbers).all():
        bad = np.argwhere(~np.isfinite(np.atleast_1d(numbers)))
        value = np.atleast_1d(numbers)[tuple(bad[0])]
        raise ValueError(non_finite_message(name, value, f"row {bad[0, -1]}"))
    return numbers


def checked_target(y: Any, n_rows: int) -> np.ndarray:
    """y as a vector or matrix with one entry or row for each row of X."""
    y = np.asarray(y)
    if y.ndim not in (1, 2) or len(y) != n_rows or y.shape[1:] == (0,):
        raise ValueError(f"X and y have inconsistent numbers of samples: {n_rows} and {y.shape}")
    return y


def one_per_row(name: str, values: Any, n_rows: int) -> Floats:
    """A finite number for each row, from as many or from one for all."""
    numbers = finite_numbers(name, values)
    if numbers.ndim and numbers.shape != (n_rows,):
        raise ValueError(f"{name} has shape {numbers.shape}, but X has {n_rows} rows")
    return numbers if numbers.ndim else np.full(n_rows, numbers)


def checked_weights(sample_weight: Any, n_rows: int) -> Floats:
    """One weight for each row, none negative."""
    if sample_weight is None:
        return np.ones(n_rows)
    weights = one_per_row("sample_weight", sample_weight, n_rows)
    if (weights < 0).any():
        raise ValueError(f"sample_weight is negative at row {np.argmax(weights < 0)}")
    return weights


def survival_columns(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Times and events, from scikit-survival's records (event, time) or columns (time, event)."""
    if y.dtype.names and len(y.dtype.names) == 2:
        events, times = (y[name] for name in y.dtype.names)
        events, times = (times, events) if times.dtype == bool else (events, times)
    elif y.shape[1:] == (2,):
        times, events = y.T
    else:
        raise ValueError("y must have two columns, time and event, or be records of (event, time)")
    return times, events


def times_and_events(y: np.ndarray) -> tuple[Floats, Floats]:
    """`survival_columns`, checked."""
    times, events = survival_columns(y)
    times, events = finite_numbers("the time in y", times), finite_numbers("the event in y", events)
    if len(bad := np.flatnonzero((events != 0) & (events != 1))):
        raise ValueError(
            f"the event must be 0 or 1, but is {events[bad[0]]:g} at row {bad[0]}. "
            "Of two columns of y, the time comes first"
        )
    return times, events


def checked_labels(name: str, labels: Any, n_rows: int) -> np.ndarray | None:
    """A label for each row, or None."""
    if labels is None:
        return None
    if (labels := np.asarray(labels)).shape != (n_rows,):
        raise ValueError(f"{name} has shape {labels.shape}, but X has {n_rows} rows")
    require_labels(labels, name)
    return labels


def spelled(labels: np.ndarray) -> list[str]:
    """Labels as a table has its levels."""
    labels = in_days(labels) if labels.dtype.kind in "mM" else labels
    return list(map(level_name, labels.tolist()))


def checked_clients(clients: Any, n_rows: int) -> Indices | None:
    """For each row, the position of the first row of its client; or None."""
    if (labels := checked_labels("clients", clients, n_rows)) is None:
        return None
    labels = labels.astype(str) if labels.dtype.kind == "O" else labels
    _, first, codes = np.unique(labels, return_index=True, return_inverse=True)
    return first[codes]


def require_labels(labels: np.ndarray, name: str = "y") -> None:
    """Raise a ValueError if a label is missing."""
    if labels.dtype.kind == "f":
        finite_numbers(name, labels)
    elif labels.dtype.kind == "O":
        from pandas import isna

        if (missing := isna(labels)).any():
            raise ValueError(f"{name} contains a missing label (NaN) at row {np.argmax(missing)}")


def distinct_values(
    labels: np.ndarray, comm: Communicator, most: int | None, name: str = "y"
) -> np.ndarray:
    """All ranks' sorted labels if there are at most `most`, and otherwise some more. Collective."""
    with comm.agreed():
        if len(labels) and labels.dtype.kind in "biuf":  # two values need no sort
            ends = np.array([labels.min(), labels.max()])
            labels = ends if ((labels == ends[0]) | (labels == ends[1])).all() else labels
        try:
            own = np.unique(labels)[: most and most + 1]
        except TypeError as error:
            raise ValueError(
                f"{name} mixes labels of different types, such as numbers and strings"
            ) from error
    if comm.size == 1:
        return own
    parts = sorted(comm.union({pickle.dumps(own)} if len(own) else set()))  # most are alike
    found = list(map(pickle.loads, parts))
    with comm.agreed():
        if len({isinstance(part[0], str) for part in found}) > 1:
            raise ValueError(f"{name} holds strings on some ranks and numbers on others")
    return np.unique(np.concatenate(found)) if found else own


def class_weights(wanted: Any, target: Target, weights: Floats, comm: Communicator) -> Floats:
    """Each row's weight under ``class_weight=wanted``, given the rows' own. Collective."""
    assert target.classes is not None
    assert target.codes is not None
    labels = target.classes.tolist()
    if wanted == "balanced":
        totals = comm.sum(np.bincount(target.codes, weights, len(labels)).astype(np.float64))
        present = totals > 0
        return (totals.sum() / (present.sum() * np.where(present, totals, np.inf)))[target.codes]
    with comm.agreed():
        if unknown := [label for label in wanted if label not in labels]:
            raise ValueError(
                f"class_weight has {unknown[0]!r}, but the classes are {labels!r:.200}"
            )
    return np.array([float(wanted.get(label, 1.0)) for label in labels])[target.codes]


def _codes(labels: np.ndarray, known: np.ndarray) -> Indices:
    """Positions among the sorted `known`. A label that is absent has no weight, and gets any."""
    if len(known) == 2 and len(labels):
        return (labels == known[1]).astype(np.intp)
    if not (len(known) and len(labels)):
        return np.zeros(len(labels), np.intp)
    return np.minimum(np.searchsorted(known, labels), len(known) - 1)
