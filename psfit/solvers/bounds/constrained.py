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
            # A variable without curvature, such as cash, has none to give.
            curved = np.flatnonzero(self.gram.diagonal() > 1e-24)
            roots = np.sqrt(self.gram.diagonal()[curved])
            unit = self.gram[np.ix_(curved, curved)] / roots / roots[:, None]
            if (
                len(curved)
                and (more := heaviest_diagonal(unit, weights[curved], affords)) is not None
            ):
                self.curvature = np.zeros(len(weights))
                self.curvature[curved] = more * roots**2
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
        return self.fit_within(groups, start, cutoff, lambda work: True)

    def fit_within(
        self, groups: Indices, start: Coefficients, cutoff: float, affords: Affords
    ) -> Candidate:
        """`fit`, by branching on the sign of each variable that is below its least size."""
        relaxation, objective, best, floor = self._relaxation, np.inf, start, np.inf
        whole = relaxation.box.copy()
        stack = [(whole, start, -np.inf)]
        while stack:
            box, start, lower = stack.pop()
            relaxation.box[:] = box
            found = self._relaxed(groups, groups[:0], 0, start, np.inf, lambda work: True)
            x, status, inside = found.program.x, found.program.status, found.shares == 0
            value, coef = self.constant + found.value, Coefficients.of(x)
            too_small = np.abs(x) < found.min_size * inside
            if status != SOLVED:
                floor = min(floor, np.inf if status == INFEASIBLE else lower)
            else:
                dual = self.constant + found.constant - float(found.gains[inside].sum())
                lower = min(value, dual) - uncertainty(x)
                if not too_small.any() and value < objective:
                    objective, best = max(value, self.least), coef
                if not too_small.any() or lower >= min(cutoff, objective):
                    floor = min(floor, lower)
                else:
                    j = int(np.argmax(too_small))
                    for closed in (1, 0) if x[j] > 0 else (0, 1):
                        stack.append((half := box.copy(), coef, lower))
                        half[closed, j] = 0.0
            if stack and not affords(0):
                break
        relaxation.box[:] = whole
        return Candidate(groups, objective, best, min([floor, *(each[2] for each in stack)]))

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
