"""A node's perspective relaxation, solved on a working set and checked on every column."""

from dataclasses import dataclass

import numpy as np

from psfit import kernels
from psfit.kernels.arrays import Floats, Indices, top_k
from psfit.solvers.bounds.dual import Minorant
from psfit.solvers.bounds.nodes import Coefficients, Node, Verdict
from psfit.solvers.bounds.objective import Aim, Objective

# Quadratic models for one node, and first-order steps on each.
_MODELS, _STEPS = 12, 600
# A relaxation is solved until its own gap is this share of its distance from the cutoff.
_ACCURACY = 0.1
# Columns beyond which a working set takes no more groups.
_WIDEST = 2048


@dataclass(frozen=True, eq=False)
class Relaxed:
    """The best dual bound that a relaxation met, and the point at which it ended."""

    verdict: Verdict
    minorant: Minorant
    x: Floats


def perspective_verdict(objective: Objective, node: Node, aim: Aim) -> Verdict:
    """The `Bounder` for any loss."""
    found = relaxed(objective, node, aim)
    found.verdict.sizes = objective.sparsity.lengths(found.x)[node.free]
    found.verdict.start = Coefficients.of(found.x)
    return found.verdict


def relaxed(objective: Objective, node: Node, aim: Aim) -> Relaxed:
    """Proximal Newton steps. Every point gives a valid bound, so it may stop at any of them."""
    sparsity = objective.sparsity
    allowed = np.zeros(len(sparsity), dtype=bool)
    allowed[node.allowed] = True
    x = node.start.dense(len(sparsity.columns)) * np.repeat(allowed, sparsity.sizes)
    working = sparsity.lengths(x) > 0
    working[node.inside] = True
    places, primal, penalty = sparsity.entries(np.flatnonzero(working)), np.inf, np.inf
    best: Relaxed | None = None
    for models_left in range(_MODELS, -1, -1):
        minorant = objective.tangent(x, places)
        gains = minorant.gains(sparsity)
        verdict = minorant.verdict(gains, node)
        objective.spend(6e4 + 30 * len(x))
        if best is None or verdict.bound > best.verdict.bound:
            best = Relaxed(verdict, minorant, x)
        gap = primal - best.verdict.bound
        close = gap <= max(objective.rounding, _ACCURACY * (aim.cutoff - primal))
        if best.verdict.bound >= aim.cutoff or close or not models_left:
            break
        if minorant.constant == -np.inf:
            break
        if len(places) < _WIDEST and node.slots:
            working[_entering(gains, node, working)] = True
        groups = np.concatenate([node.inside, node.free[working[node.free]]])
        size = int(sparsity.sizes[groups].sum())
        if not size or not aim.affords(objective.step_cost(size)):
            break
        step = _newton_step(objective, node, aim, groups, x, minorant)
        if step is None:
            break
        places = sparsity.entries(groups)
        x, value, length, own = step
        # The penalty is convex, so this is no less than its value.
        penalty = own if length == 1 else length * own + (1 - length) * penalty
        primal = value + penalty
    assert best is not None
    return Relaxed(best.verdict, best.minorant, x)


def _entering(gains: Floats, node: Node, working: np.ndarray) -> Indices:
    """The outside groups that come near to taking a slot in the dual bound."""
    members = working[node.free]
    ranked = np.sort(gains[node.free[members]])[::-1]
    bar = ranked[node.slots - 1] / 2 if len(ranked) >= node.slots else 0.0
    outside = node.free[~members]
    outside = outside[gains[outside] > bar]
    return outside[top_k(gains[outside], max(32, 2 * node.slots, len(ranked)))]


def _newton_step(
    objective: Objective, node: Node, aim: Aim, groups: Indices, x: Floats, tangent: Minorant
) -> tuple[Floats, float, float, float] | None:
    """The next point, S there, the step's length, and the penalty at the model's minimum."""
    sparsity = objective.sparsity
    places, starts = sparsity.entries(groups), np.append(0, np.cumsum(sparsity.sizes[groups]))
    here, gradient, curvature = x[places], tangent.linear[places], objective.curvature[places]
    value = (
        tangent.constant + gradient @ here if objective.quadratic else objective.value(x, places)
    )
    value, hessian = float(value), objective.hessian(x, places)
    diagonal = hessian.reshape(-1)[:: len(places) + 1]
    if not objective.quadratic:  # a loss can be flat here, and curved a step away
        diagonal += 1e-6 * diagonal.mean() + 1e-12
    linear = hessian @ here - gradient
    constant = value - here @ (gradient - linear) / 2
    # A group has one curvature in the penalty, and what its columns have beyond goes to the model.
    shared = np.minimum.reduceat(curvature, starts[:-1])
    beyond = curvature - np.repeat(shared, np.diff(starts))
    diagonal += beyond
    box = np.array([[-np.inf], [np.inf]]) if sparsity.box is None else sparsity.box[:, places]
    new, penalty, steps = kernels.relax(
        hessian,
        linear,
        here,
        np.maximum(shared, 1e-12),
        np.ascontiguousarray(np.broadcast_to(box, (2, len(places)))),
        starts,
        len(node.inside),
        node.slots,
        float(aim.cutoff - constant),
        objective.rounding / 2,
        _STEPS,
    )
    objective.spend(8e4 + steps * len(places) * (40 + 0.2 * np.count_nonzero(new)))
    diagonal -= beyond
    move, length = new - here, 1.0
    slope, curved = float(gradient @ move), float(move @ hessian @ move)
    penalty += float(beyond @ new**2) / 2
    for _ in range(12):
        trial = x.copy()
        trial[places] = new if length == 1 else here + length * move
        if objective.quadratic:
            return trial, value + slope + curved / 2, length, penalty
        # The model's minimum has ``slope + the penalty's change <= -curved``, so this is a descent.
        reached = objective.value(trial, places)
        if reached <= value + length * (slope + 0.9 * curved) + objective.rounding:
            return trial, reached, length, penalty
        length /= 3
    return None
