"""A quadratic under linear constraints and least sizes, as an `Objective` with its own bound."""

from typing import Any

import numpy as np
from scipy.linalg import lapack

from psfit.kernels import calling
from psfit.kernels.active_set import FEASIBLE, INFEASIBLE, SOLVED, UNSETTLED, program_of
from psfit.kernels.arrays import Floats, Indices
from psfit.kernels.lazy import cached_property
from psfit.solvers.bounds.dual import Minorant
from psfit.solvers.bounds.gram import GramObjective, uncertainty
from psfit.solvers.bounds.nodes import Candidate, Coefficients, Node, Verdict
from psfit.solvers.bounds.objective import Affords, Aim
from psfit.solvers.bounds.relaxation import Relaxation, relax

# The barrier's weights, as shares of the mean weight in the trace, and Newton steps for each.
_BARRIERS, _STEPS = (1.0, 0.2, 0.04, 0.008), 4
# The weight in the trace of a variable that the relaxation leaves at zero.
_LEAST_WEIGHT = 0.02
# Work between looks at the clock.
_SLICE = 2e7


class ConstrainedObjective(GramObjective):
    """With `min_size`, the groups of a `fit` and those inside a node are all nonzero."""

    @cached_property
    def _relaxation(self) -> Relaxation:
        sparsity, n = self.sparsity, len(self.linear)
        assert sparsity.linear
        assert sparsity.box is not None
        program = program_of(n, len(sparsity.linear.matrix))
        program.hessian[:] = self.gram - np.diag(self.curvature)
        program.curvature[:], program.linear[:] = self.curvature, -self.linear
        program.normals[:] = sparsity.linear.matrix
        program.row_box[:] = sparsity.linear.lower, sparsity.linear.upper
        return Relaxation(
            program=program,
            box=np.array(sparsity.box, order="C"),
            min_size=np.zeros(n) + (0 if sparsity.min_size is None else sparsity.min_size),
            shares=np.empty(n),
            filled=np.empty(n),
            gains=np.empty(n),
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_relaxation"}

    def strengthen(self, root: Node, affords: Affords) -> None:
        """Move more of the diagonal into `curvature`, where the root's relaxation needs it most."""
        relaxation = self._relaxed(root.inside, root.free, root.slots, root.start, np.inf, affords)
        squares = relaxation.program.x**2
        if relaxation.program.status == SOLVED and squares.any():
            weights = np.sqrt(squares / squares.max()) + _LEAST_WEIGHT
            if (more := heaviest_diagonal(self.gram, weights, affords)) is not None:
                self.curvature = more
                del self._relaxation

    def verdict(self, node: Node, aim: Aim) -> Verdict:
        """The `Bounder`."""
        sparsity = self.sparsity
        found = self._relaxed(
            node.inside, node.free, node.slots, node.start, aim.cutoff, aim.affords
        )
        x, status = found.program.x, found.program.status
        if status != INFEASIBLE:
            gains = sparsity.totals(found.gains.copy())
            gains[node.free] = np.maximum(gains[node.free], 0.0)
            constant = self.constant + found.constant - uncertainty(x)
            verdict = Minorant(constant, x, self.curvature).verdict(gains, node)
        else:
            verdict = Verdict(np.inf)
        verdict.start, verdict.sizes = Coefficients.of(x), sparsity.lengths(x)[node.free]
        if sparsity.min_size is not None and np.count_nonzero(verdict.sizes) <= node.slots:
            verdict.priority = verdict.sizes * (verdict.sizes < sparsity.min_size[node.free])
        return verdict

    def fit(self, groups: Indices, start: Coefficients, cutoff: float) -> Candidate:
        found = self._relaxed(groups, groups[:0], 0, start, np.inf, lambda work: True)
        x, status = found.program.x, found.program.status
        value, coef = self.constant + found.value, Coefficients.of(x)
        if status != SOLVED:
            return Candidate(groups, np.inf, coef, np.inf if status == INFEASIBLE else -np.inf)
        held = found.shares == 0
        dual = self.constant + found.constant - float(found.gains[held].sum())
        lower, too_small = min(value, dual) - uncertainty(x), np.abs(x) < found.min_size * held
        if not too_small.any():
            return Candidate(groups, max(value, self.least), coef, lower)
        if lower >= cutoff:
            return Candidate(groups, np.inf, coef, lower)
        # It may take either sign, so try each.
        j, parts = int(np.argmax(too_small)), list[Candidate]()
        box = found.box[:, j].copy()
        for closed in (0, 1) if x[j] > 0 else (1, 0):
            found.box[closed, j] = 0.0
            parts.append(self.fit(groups, coef, min([cutoff, *(p.objective for p in parts)])))
            found.box[:, j] = box
        best = min(parts, key=lambda part: part.objective)
        return Candidate(groups, best.objective, best.coef, min(part.lower for part in parts))

    def _relaxed(
        self,
        inside: Indices,
        free: Indices,
        slots: int,
        start: Coefficients,
        cutoff: float,
        affords: Affords,
    ) -> Relaxation:
        relaxation, sparsity = self._relaxation, self.sparsity
        program, shares = relaxation.program, np.full(len(sparsity), -1.0)
        shares[inside], shares[free] = 0.0, 1 / sparsity.sizes[free]
        relaxation.shares[:] = shares.repeat(sparsity.sizes) if sparsity.grouped else shares
        program.x[:] = start.dense(program.n)
        program.accuracy = FEASIBLE if len(free) else 1e-14
        relaxation.slots, relaxation.cutoff = slots, cutoff - self.constant
        program.most_work = _SLICE
        while True:
            calling.run(relax, relaxation)
            self.spent += 3e4 + program.work
            paused = program.status == UNSETTLED and program.work > program.most_work
            # Going on takes a new factor and a new search for the price, so slices must grow.
            program.most_work = max(1.2 * program.most_work, np.count_nonzero(program.x) ** 3 / 6)
            if not (paused and affords(program.most_work)):
                return relaxation


def heaviest_diagonal(gram: Floats, weights: Floats, affords: Affords) -> Floats | None:
    """A d > 0 with a large ``weights'd`` that leaves ``gram - diag(d)`` definite, if there is one.

    This semidefinite program (Frangioni and Gentile, 2007) is solved roughly, by damped Newton
    steps on ``weights'd / barrier + log det(gram - diag(d)) + sum(log d)``.
    """

    def inverse_without(d: Floats) -> Floats | None:
        factor, failed = lapack.dpotrf(gram - np.diag(d + 1e-9), lower=True)
        lower = None if failed else lapack.dpotri(factor, lower=True)[0]
        return None if lower is None else lower + np.tril(lower, -1).T

    n = len(gram)
    if not affords(n**3) or (inverse := inverse_without(np.zeros(n))) is None:
        return None
    # No variable can give more than what the others leave of its variance.
    most, d = 1 / inverse.diagonal(), np.zeros(n)
    step = most / 2
    for barrier in np.repeat(_BARRIERS, _STEPS) * (weights @ most / n):
        for length in 0.9 * 0.5 ** np.arange(20):
            trial = d + length * step
            if (trial > 0).all() and (
                inverse := inverse_without(d + 1.1 * length * step)
            ) is not None:
                break
        else:
            break
        d, inverse = trial, inverse_without(trial)
        if inverse is None or not affords(n**3):
            break
        slope = weights / barrier - inverse.diagonal() + 1 / d
        step = np.linalg.solve(inverse**2 + np.diag(d**-2), slope)
    return d if d.any() else None
