"""The NumPy kernels behind lower bounds; see `psfit.kernels.reference`."""

import numpy as np

from psfit.kernels.arrays import Floats, Indices


def relax(
    hessian: Floats,
    linear: Floats,
    start: Floats,
    curvature: Floats,
    box: Floats,
    starts: Indices,
    n_forced: int,
    slots: int,
    aim: float,
    tolerance: float,
    max_iter: int,
) -> tuple[Floats, float, int]:
    """Minimise ``x'Hx/2 - linear'x + R(x)`` by FISTA with restarts; return x, R(x) and the steps.

    R is the least ``sum_g curvature_g |x_g|^2 / (2 z_g)`` over z in [0, 1], where z is 1 for the
    first `n_forced` groups and sums to `slots` over the rest. Forced groups and lone columns lie
    within z times `box`, of shape (2, m); other groups within z times a ball around it, with the
    signs that it allows. It stops once the duality gap is within `tolerance`, or is small beside
    the objective's distance from `aim`.
    """
    penalty = _Perspective(curvature, box, starts, n_forced, slots)
    steepest = max(hessian.diagonal().max(), 1e-6 * curvature[0], 1e-100)
    x = y = start
    momentum, value, count = 1.0, np.inf, 0
    while count < max_iter:
        count += 1
        new, own = penalty.proximal(y + (linear - hessian @ y) / steepest, 1 / steepest)
        move = new - y
        if move @ hessian @ move > steepest * (move @ move + 1e-28 * (new @ new)):
            steepest *= 1.6
            continue
        before = 1.0 if move @ (new - x) < 0 else momentum
        momentum = (1 + np.sqrt(1 + 4 * before**2)) / 2
        x, y, value = new, new + (before - 1) / momentum * (new - x), own
        if count % 4 == 0:
            energy = float(x @ hessian @ x) / 2
            primal = energy - float(linear @ x) + value
            dual = -energy - penalty.conjugate(linear - hessian @ x)
            if primal - dual <= max(tolerance, 0.02 * abs(aim - primal)):
                break
    return x, value, count


class _Perspective:
    def __init__(
        self, curvature: Floats, box: Floats, starts: Indices, n_forced: int, slots: int
    ) -> None:
        self._starts, self._sizes, self._box = starts[:-1], np.diff(starts), box
        self._curvature, self._by_column = curvature, np.repeat(curvature, self._sizes)
        self._free, self._fixed = np.arange(len(curvature)) >= n_forced, starts[n_forced]
        self._slots = slots

    def _cone(self, v: Floats) -> tuple[Floats, Floats, Floats]:
        """v without barred signs; each free group's length, and the longest allowed."""
        sides = np.where(v > 0, self._box[1], -self._box[0])
        v = np.where(sides > 0, v, 0.0)
        sides = np.where(np.repeat(self._sizes, self._sizes) > 1, abs(self._box).max(axis=0), sides)
        lengths, reaches = np.sqrt(np.add.reduceat([v**2, sides**2], self._starts, axis=1))
        return v, lengths * self._free, np.where(lengths > 0, reaches, 1.0)

    def proximal(self, v: Floats, step: float) -> tuple[Floats, float]:
        (inside, lengths, reaches), curvature = self._cone(v), self._curvature

        def shares(price: float) -> Floats:
            knees = np.minimum(np.sqrt(2 * price / curvature), reaches)
            return np.clip((lengths - step * (price / knees + curvature * knees / 2)) / knees, 0, 1)

        low, high, z = -200.0, 200.0, (lengths > 0).astype(np.float64)
        for _ in range(56 if z.sum() > self._slots else 0):
            middle = (low + high) / 2
            z = shares(np.exp(middle))
            low, high = (middle, high) if z.sum() > self._slots else (low, middle)
        z = np.maximum(z, 1e-300)
        kept = np.minimum(lengths * z / (z + step * curvature), z * reaches) * (z > 1e-300)
        out = inside * np.repeat(kept / np.where(lengths > 0, lengths, 1.0), self._sizes)
        out[: self._fixed] = np.clip(v / (1 + step * self._by_column), *self._box)[: self._fixed]
        forced = (self._by_column * out**2)[: self._fixed].sum()
        return out, float(forced + curvature @ (kept**2 / z)) / 2

    def conjugate(self, slope: Floats) -> float:
        moves = np.clip(slope / self._by_column, *self._box)
        forced = (moves * (slope - self._by_column * moves / 2))[: self._fixed].sum()
        _, lengths, reaches = self._cone(slope)
        moves = np.minimum(lengths / self._curvature, reaches)
        gains = np.sort(moves * (lengths - self._curvature * moves / 2))[::-1]
        return float(forced + gains[: self._slots].sum())


def leaps(
    gram: Floats,
    linear: Floats,
    floor: Floats,
    noise: float,
    starts: Indices,
    slots: int,
    bar: float,
    budget: float,
) -> tuple[float, Indices, float]:
    """The largest ``c_S' inv(G_SS) c_S / 2`` over sets S of `slots` groups, S, and the work.

    If none is above `bar`, that is returned and S is all -1. If the work passes `budget`, the
    value is infinite and S is the best so far. A pivot at or below `floor` gains nothing, unless
    its squared gradient is above `noise`: its gain is then unknown, and the value infinite too.

    The sets that begin with a group are skipped when it and all later ones together cannot pass
    the best, so important groups should come first.
    """
    groups, best, work = len(starts) - 1, [-1] * slots, 0.0

    def eliminated(system: Floats, group: int) -> tuple[Floats, bool]:
        sure = True
        for j in range(starts[group], starts[group + 1]):
            if system[j, j] > floor[j]:
                system = system - np.outer(system[j], system[j] / system[j, j])
            else:
                sure &= system[j, -1] ** 2 <= noise
        return system, sure

    def search(system: Floats, path: list[int]) -> None:
        nonlocal bar, best, work, budget
        if len(path) == slots:
            if -system[-1, -1] / 2 > bar:
                bar, best = -system[-1, -1] / 2, path
            return
        first, rest, last = path[-1] + 1 if path else 0, system, groups - 1
        while last >= first:
            rest, sure = eliminated(rest, last)
            if not sure or -rest[-1, -1] / 2 > bar:
                break
            last -= 1
        for group in range(first, min(last, groups - slots + len(path)) + 1):
            work += 30 + len(system)
            if work <= budget:
                smaller, sure = eliminated(system, group)
                if sure:
                    search(smaller, [*path, group])
                else:
                    budget = -1.0

    search(np.block([[gram, linear[:, None]], [linear, 0.0]]), [])
    return bar if work <= budget else np.inf, np.array(best, np.intp), work
