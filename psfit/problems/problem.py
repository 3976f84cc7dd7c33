"""A best-subset problem on sharded rows, and the first pass over X that sets it up."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from psfit.comm.base import Communicator
from psfit.comm.grid import GridCommunicator
from psfit.kernels.arrays import Floats, Indices
from psfit.kernels.device import HOST, Device
from psfit.problems.dense import DenseDesign
from psfit.problems.design import Design
from psfit.problems.losses import Loss
from psfit.problems.objective import LocalObjective
from psfit.problems.sparse import SparseDesign
from psfit.problems.sparsity import Sparsity
from psfit.problems.split import SplitDesign

# A spread below this share of the mean is rounding error.
_CONSTANT = 8 * np.finfo(np.float64).eps


@dataclass(frozen=True, eq=False, kw_only=True)
class Outline:
    """What every rank knows of the problem: minimise the sum of the ranks' objectives plus
    ``b' diag(ridge) b / 2``, with b in `sparsity`.
    """

    sparsity: Sparsity
    ridge: Floats
    #: Whether the objective is quadratic, with a unit diagonal, and a value it cannot go below.
    quadratic: bool
    least_objective: float
    #: Theta, objective and gradient (in the coefficients) of the model without features.
    null_theta: Floats
    null_objective: float
    null_gradient: Floats
    #: Rows and stored entries of X on all ranks; zero if the objectives are the users' own.
    n_samples: int
    entries: int
    #: Where this rank's arrays are; the one field that may differ between ranks.
    device: Device = HOST

    def in_user_units(self, columns: Indices, theta: Floats) -> tuple[Floats, Floats]:
        """Coefficients (features, outputs) and intercepts (outputs,) for theta on `columns`."""
        coef = np.zeros((len(self.ridge), 1))
        coef[columns, 0] = theta[len(self.null_theta) :]
        return coef, np.array([theta[: len(self.null_theta)].sum()])

    def internal(self, coef: Floats) -> Floats:
        """The user's coefficients (features, outputs) as a vector over `sparsity`."""
        return coef[self.sparsity.columns, 0]

    def passes(self) -> float:
        """Entries of X that this rank has read, as a multiple of those it holds."""
        return 0.0

    def may_separate(self) -> bool:
        """Whether classes that the features separate would leave no finite optimum."""
        return False


@dataclass(frozen=True, eq=False, kw_only=True)
class Problem(Outline):
    """A loss on sharded rows.

    Solvers always see unit-variance columns; ``standardize=False`` changes only `ridge`. Every
    other field but `local` is the same on all ranks.
    """

    local: LocalObjective
    #: Column j of the design is ``(X[:, j] - centre[j]) * factor[j]``; a constant has factor 0.
    centre: Floats
    factor: Floats
    #: What was subtracted from y.
    offset: float

    def in_user_units(self, columns: Indices, theta: Floats) -> tuple[Floats, Floats]:
        coef, intercept = super().in_user_units(columns, theta)
        coef *= self.factor[:, None]
        return coef, self.offset + intercept - self.centre[columns] @ coef[columns]

    def internal(self, coef: Floats) -> Floats:
        return super().internal(coef) / self.factor[self.sparsity.columns]

    def passes(self) -> float:
        reads = self.local.design.reads
        return reads.entries / max(1, reads.held)

    def may_separate(self) -> bool:
        return self.local.loss.classifies and not self.ridge.any()


def build_problem(
    X: Any,
    y: Floats,
    weights: Floats | None,
    comm: Communicator,
    *,
    loss: Loss,
    k: int,
    l2: float,
    fit_intercept: bool = True,
    standardize: bool = True,
    groups: Indices | None = None,
    forced: Sequence[int] = (),
    names: Sequence[str] | None = None,
    device: Device = HOST,
) -> Problem:
    """Check X and find its moments and the first gradient, in a single pass. Collective.

    X is this rank's rows, as a float array or a sparse matrix, on the host or already on `device`.
    """
    with comm.agreed():
        weights = np.ones(len(y)) if weights is None else weights
        kind = SparseDesign if hasattr(X, "tocsc") else DenseDesign
        design: Design = kind.of(device.upload(X), weights)
        if isinstance(comm, GridCommunicator):
            design = SplitDesign.of(design, comm.node)
    with np.errstate(over="ignore", invalid="ignore"):
        sums = np.array([len(y), design.entries, weights.sum(), weights @ y])
    n_samples, entries, total_weight, total_y = comm.sum(sums)
    with comm.agreed():
        if not n_samples:
            raise ValueError("X has 0 samples, but at least 1 is required")
        if not 0 < total_weight < np.inf:
            raise ValueError("sample_weight must have a finite sum, and not be all zero")

    constant = loss.best_constant(total_y / total_weight) if fit_intercept else 0.0
    offset, null_theta = (constant, []) if loss.quadratic else (0.0, [constant] * fit_intercept)
    with comm.agreed(), np.errstate(over="ignore", invalid="ignore"):
        y, weights = device.put(y) - offset, device.put(weights) / total_weight
        values, slopes, _ = loss.derivatives(y, device.xp.full(len(y), constant - offset))
        slopes = weights * slopes
        totals = device.xp.stack([weights @ values, weights.sum(), slopes.sum()])
        objective, share, slope = device.get(totals)
        if not np.isfinite(objective):
            raise ValueError("y has values too large to square in float64: rescale it")
        moments = device.get(design.moments(weights, slopes))
        _require_finite(design, moments[1], names)

    centre, variance, gradient = _merge(design.centre, moments, share, slope, comm, fit_intercept)
    null_objective = comm.sum(np.array([objective]))[0]
    if loss.quadratic and null_objective <= (_CONSTANT * offset) ** 2:
        null_objective, y, gradient = 0.0, device.xp.zeros_like(y), np.zeros_like(gradient)
    spread = np.sqrt(np.maximum(variance, 0))
    usable = spread > np.maximum(_CONSTANT * np.abs(centre), 1e-150)
    factor = np.divide(1, spread, out=np.zeros_like(spread), where=usable)
    if comm.size > 1:
        # MPI does not promise the same rounding on every rank.
        centre, factor = comm.broadcast((centre, factor))
    with comm.agreed():
        sparsity = Sparsity.build(
            k if l2 else min(k, int(n_samples) + len(forced)), factor > 0, groups, forced
        )
    return Problem(
        local=LocalObjective(
            design.standardised(centre, factor), loss, y, weights, len(null_theta)
        ),
        sparsity=sparsity,
        quadratic=loss.quadratic,
        least_objective=0.0,
        ridge=np.full(len(factor), float(l2)) if standardize else l2 * factor**2,
        centre=centre,
        factor=factor,
        offset=offset,
        null_theta=np.array(null_theta, dtype=np.float64),
        null_objective=float(null_objective),
        null_gradient=gradient * factor,
        n_samples=int(n_samples),
        entries=int(entries),
        device=device,
    )


def _require_finite(design: Design, squares: Floats, names: Sequence[str] | None) -> None:
    """Trace a non-finite sum of squares to its cause."""
    broken = np.flatnonzero(~np.isfinite(squares))
    if not len(broken):
        return
    column = int(broken[0])
    label = column if names is None else repr(names[column])
    found = design.first_non_finite(column)
    if found is None:
        raise ValueError(f"column {label} of X is too large to square in float64: rescale it")
    raise ValueError(non_finite_message("X", found[1], f"row {found[0]}, column {label}"))


def non_finite_message(argument: str, value: float, place: str) -> str:
    """The error for a NaN or infinity in an argument."""
    return f"{argument} contains {'NaN' if np.isnan(value) else 'infinity'} at {place}"


def _merge(
    origin: Floats,
    moments: Floats,
    share: float,
    slope: float,
    comm: Communicator,
    centred: bool,
) -> tuple[Floats, Floats, Floats]:
    """Global centre, mean square about it and gradient, from each rank's sums about its origin.

    `share` and `slope` are the sums of this rank's weights and of its weighted slopes.
    """
    first, second, product = moments
    centre = comm.sum(share * origin + first) if centred else np.zeros(len(origin))
    gap = origin - centre if share else np.zeros(len(origin))
    with np.errstate(over="ignore", invalid="ignore"):
        about_centre = [
            first + share * gap,
            second + gap * (2 * first + share * gap),
            product + gap * slope,
        ]
        residue, square, gradient = comm.sum(np.array(about_centre))
    with comm.agreed():
        if not np.isfinite(square).all():
            column = np.flatnonzero(~np.isfinite(square))[0]
            raise ValueError(f"column {column} of X is too large to square in float64: rescale it")
    if not centred:
        return centre, square, gradient
    # The first centre was rounded; correcting it leaves a constant column no spread at all.
    return centre + residue, square - residue**2, gradient
