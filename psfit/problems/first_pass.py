"""Setting up a problem: the model without features, and the first pass over X."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from psfit.comm.base import Communicator
from psfit.comm.grid import GridCommunicator
from psfit.kernels.arrays import Floats, Indices
from psfit.kernels.host import HOST, Device
from psfit.problems.blocks import Blocks, design_of
from psfit.problems.checks import non_finite_message
from psfit.problems.constraints import Limits, Linear
from psfit.problems.design import Design
from psfit.problems.hierarchy import hierarchical
from psfit.problems.losses.base import Loss
from psfit.problems.losses.classification import Logistic
from psfit.problems.null_model import best_intercepts, terms_without_features
from psfit.problems.objective import LocalObjective
from psfit.problems.outputs import OutputsDesign
from psfit.problems.pairs import PairsDesign
from psfit.problems.problem import MANY_LEVELS, Problem
from psfit.problems.sparsity import Sparsity
from psfit.problems.split import SplitDesign

#: A spread below this share of the mean is rounding error.
CONSTANT = 8 * np.finfo(np.float64).eps


@dataclass(frozen=True, eq=False, kw_only=True)
class Specification:
    """What decides a problem besides its rows, k and the ridge."""

    loss: Loss
    fit_intercept: bool = True
    standardize: bool = True
    #: For each column of X: a group label, lower and upper bounds as (2, p), and a name.
    groups: Indices | None = None
    bounds: Floats | None = None
    names: Sequence[str] | None = None
    forced: Sequence[int] = ()
    #: Those of the forced columns that have no ridge.
    unpenalized: Sequence[int] = ()
    #: Columns that the others and the intercept span, which only a ridge has a use for.
    redundant: Sequence[int] = ()
    #: By column, and in the user's units.
    linear: Linear | None = None
    limits: Limits | None = None
    #: Whether pairs of columns follow those of X.
    interactions: bool = False


def build_problem(
    X: Any,
    y: Floats,
    weights: Floats | None,
    comm: Communicator,
    spec: Specification,
    *,
    k: int,
    l2: float,
    offset: Floats | None = None,
    device: Device = HOST,
) -> Problem:
    """Check X and find its moments and the first gradient, in a single pass. Collective.

    X is this rank's rows, of any kind that `design_of` takes. y has the shape (n,) or (outputs, n).
    """
    with comm.agreed():
        weights = np.ones(X.shape[0]) if weights is None else weights
        design = design_of(X, weights, device)
        if isinstance(comm, GridCommunicator):
            design = SplitDesign.of(design, comm.node)
    with np.errstate(over="ignore", invalid="ignore"):
        sums = np.array([len(weights), design.entries, weights.sum()])
    n_samples, entries, total_weight = comm.sum(sums)
    with comm.agreed():
        if not n_samples:
            raise ValueError("X has 0 samples, but at least 1 is required")
        if not 0 < total_weight < np.inf:
            raise ValueError("sample_weight must have a finite sum, and not be all zero")

    local, level, null_theta = _without_features(
        design, y, weights / total_weight, offset, spec, comm
    )
    loss, q, device = local.loss, len(level), design.device
    with comm.agreed(), np.errstate(over="ignore", invalid="ignore"):
        value, slopes, _ = terms_without_features(local, null_theta)
        first = local.by_row(slopes) if q == 1 else slopes[0]
        objective, share, slope = device.get(
            device.xp.stack([value, local.weights.sum(), first.sum()])
        )
        if not np.isfinite(objective):
            raise ValueError("y has values too large to square in float64: rescale it")
        moments = device.get(design.moments(local.weights, first))
        _require_finite(design, moments[1], spec.names)

    centred = spec.fit_intercept or not loss.separable
    centre, variance, gradient = _merge(design.centre, moments, share, slope, comm, centred)
    null_objective = comm.sum(np.array([objective]))[0]
    spread = np.sqrt(np.maximum(variance, 0))
    usable = spread > np.maximum(CONSTANT * np.abs(centre), 1e-150)
    factor = np.divide(1, spread, out=np.zeros_like(spread), where=usable)
    if comm.size > 1:
        # MPI does not promise the same rounding on every rank.
        centre, factor = comm.broadcast((centre, factor))
    design, gradient = design.standardised(centre, factor), gradient * factor
    pair_origin = centre if spec.interactions else None
    if spec.interactions:
        design, gradient = PairsDesign.of(design, local.weights, first, comm, centred=centred)
        centre, factor = design.in_units(centre, factor)
        entries = n_samples * len(factor)
    local = replace(local, design=design if q == 1 else OutputsDesign(design, q))
    if q > 1:  # the other outputs take a second pass
        size = len(factor) * q
        gradient = comm.sum_of(lambda: device.get(local.design.transposed_times(slopes)), size)
    if loss.quadratic and null_objective <= CONSTANT**2 * (level @ level):
        null_objective, gradient = 0.0, np.zeros_like(gradient)
        local = replace(local, y=device.xp.zeros_like(local.y))

    with comm.agreed():
        k = k if l2 or spec.linear else min(k, int(n_samples) + len(spec.forced))
        sparsity, bounds = _sparsity(spec, k, factor, q, l2, pair_origin)
    ridge_shape = np.repeat(np.ones(len(factor)) if spec.standardize else factor**2, q)
    ridge_shape.reshape(-1, q)[list(spec.unpenalized)] = 0.0
    return Problem(
        local=local,
        features=design,
        sparsity=sparsity,
        bounds=bounds,
        user_bounds=spec.bounds,
        quadratic=loss.quadratic,
        self_concordant=loss.self_concordant,
        smoothing=loss.smoothing,
        separable=loss.separable,
        narrows=loss.of_residuals and loss.smoothing > 0,
        convex=loss.convex,
        n_parameters=loss.n_parameters,
        n_outputs=q,
        softmax=q > 1 and isinstance(loss, Logistic),
        least_objective=loss.least,
        ridge=l2 * ridge_shape,
        ridge_shape=ridge_shape,
        centre=centre,
        factor=factor,
        pair_origin=pair_origin,
        level=level,
        many_levels=()
        if sparsity.is_constrained or loss.n_parameters
        else _many_levels(X, sparsity.columns[::q] // q),
        null_theta=null_theta,
        null_objective=float(null_objective),
        null_gradient=gradient,
        n_samples=int(n_samples),
        entries=int(entries) * q,
        device=device,
    )


def _without_features(
    design: Design,
    y: Floats,
    weights: Floats,
    offset: Floats | None,
    spec: Specification,
    comm: Communicator,
) -> tuple[LocalObjective, Floats, Floats]:
    """The local objective, what was subtracted from each output, and the best intercepts."""
    put, loss = design.device.put, spec.loss
    if offset is not None and loss.of_residuals:
        y, offset = y - offset, None
    if offset is not None and not loss.separable:  # a constant would only risk overflow
        offset = offset - comm.sum(np.array([offset @ weights]))
    loss = loss.prepared(y, weights, comm)
    with np.errstate(over="ignore", invalid="ignore"):
        mean = comm.sum(np.atleast_1d(y @ weights))
    level, intercepts = np.zeros(len(mean)), np.zeros(0)
    if spec.fit_intercept and loss.quadratic:
        level = mean
    elif spec.fit_intercept:
        intercepts = loss.first_intercepts(mean)
        if offset is not None:
            intercepts = intercepts - comm.sum(np.array([offset @ weights]))
    intercepts = np.append(loss.first_parameters(), intercepts)
    with comm.agreed(), np.errstate(over="ignore", invalid="ignore"):
        y = put(y) - (level[0] if y.ndim == 1 else put(level[:, None]))
        offset = None if offset is None else put(offset)
        local = LocalObjective(design, loss, y, put(weights), len(intercepts), offset)
    known = vars(type(loss)).get("knows_intercepts") and offset is None  # a subclass may not
    if len(intercepts) and not known:
        intercepts = best_intercepts(local, intercepts, comm)
    return local, level, intercepts


def _sparsity(
    spec: Specification, k: int, factor: Floats, q: int, l2: float, pair_origin: Floats | None
) -> tuple[Sparsity, Floats | None]:
    """The set over the coefficients of unit-variance columns, and their bounds by column."""
    usable = factor > 0
    if len(spec.redundant) and not l2:
        usable[spec.redundant] = False
    if spec.bounds is not None:
        usable &= spec.bounds.any(axis=0)
    if pair_origin is None:
        sparsity = Sparsity.build(k, usable, spec.groups, spec.forced)
    else:
        sparsity = hierarchical(
            k, usable, len(pair_origin), spec.groups, spec.forced, spec.redundant
        )
    sparsity = sparsity.subject_to(spec.linear and spec.linear.rescaled(factor), spec.limits)
    sparsity = sparsity if q == 1 else sparsity.with_outputs(q)
    if spec.bounds is None:
        return sparsity, None
    bounds = np.repeat(spec.bounds / np.where(usable, factor, 1.0), q, axis=1)
    return replace(sparsity, box=bounds[:, sparsity.columns]), bounds


def _many_levels(X: Any, usable: Indices) -> tuple[Indices, ...]:
    texts = (np.intersect1d(own, usable) for own in (X.places[1:] if isinstance(X, Blocks) else ()))
    return tuple(own for own in texts if len(own) > MANY_LEVELS)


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
