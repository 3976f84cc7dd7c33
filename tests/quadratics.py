"""Seeded quadratic problems, and their optima by enumeration with CVXPY."""

from itertools import combinations, product

import numpy as np
from scipy.optimize import LinearConstraint

KINDS = "portfolio", "long-short", "singular", "groups", "sectors", "sizes", "signed sizes", "tight"


def arguments_of(kind, seed, n=8):
    """Those of a `QuadraticProblem`."""
    rng = np.random.default_rng([KINDS.index(kind), seed])
    rows = n - 3 if kind == "singular" else 2 * n
    returns = rng.normal(size=(rows, n)) + rng.normal(size=(rows, 1)) * rng.uniform(0, 1.5, n)
    mean, budget = rng.normal(size=n), LinearConstraint(np.ones(n), 1, 1)
    floor = LinearConstraint(mean, np.quantile(mean, 0.6), np.inf)
    own = {"Q": returns.T @ returns / rows, "k": 3, "bounds": (0, 0.7)}
    own["constraints"] = [budget, floor]
    own["include"] = [int(rng.integers(n))] * (seed % 3 == 2)
    if kind == "long-short":
        ranges = LinearConstraint(rng.normal(size=(2, n)), -0.3, [0.1, np.inf])
        own |= {"bounds": None, "c": rng.normal(size=n), "constraints": [budget, ranges, budget]}
    elif kind == "singular":
        own["Q"][0], own["Q"][:, 0] = 0.0, 0.0
        own |= {"c": rng.normal(size=n), "bounds": (-1, 1)}
    elif kind == "groups":
        own |= {"groups": rng.permutation(np.arange(n) * 2 // 3), "k": 2}
    elif kind == "sectors":
        own |= {"group_limits": (np.arange(n) % 3, {0: 1, 1: 1, 2: 2}), "k": 3 + seed % 3}
    elif kind == "sizes":
        own |= {"min_size": rng.uniform(0.1, 0.35, n), "k": [3, None][seed % 2]}
    elif kind == "signed sizes":
        own |= {"min_size": 0.5, "bounds": (-1, 2), "c": rng.normal(size=n) / 2}
    elif kind == "tight":
        own |= {"constraints": [budget, LinearConstraint(rng.normal(size=(2, n)), 0.4, 0.5)]}
    return own


def supports(n, k, groups=None, include=(), group_limits=None):
    """Every mask of at most k groups that the limits admit."""
    labels = np.arange(n) if groups is None else np.asarray(groups)
    for size in range(min(k or n, len(set(labels))) + 1):
        for chosen in combinations(np.unique(labels), size):
            mask = np.isin(labels, chosen)
            if mask[list(include)].all() and keeps_limits(mask, group_limits):
                yield mask


def keeps_limits(mask, group_limits):
    if group_limits is None:
        return True
    labels, most = np.asarray(group_limits[0]), group_limits[1]
    most = most if isinstance(most, dict) else dict.fromkeys(labels, most)
    return all(np.sum(mask & (labels == label)) <= limit for label, limit in most.items())


def least(objective, x, k, *, bounds=None, constraints=(), min_size=0, **choice):
    """The minimum of a CVXPY expression in x over all supports; infinite if none is feasible."""
    import cvxpy as cp

    n, best = x.size, np.inf
    lower, upper = cp.Parameter(n), cp.Parameter(n)
    rows = [x >= lower, x <= upper]
    for each in constraints:
        for a, lb, ub in zip(np.atleast_2d(each.A), each.lb, each.ub, strict=True):
            rows += [a @ x >= lb] * int(lb > -np.inf) + [a @ x <= ub] * int(ub < np.inf)
    model = cp.Problem(cp.Minimize(objective), rows)
    low, high = (np.zeros(n) + side for side in bounds or (-1e3, 1e3))
    masks = list(supports(n, k, **choice))
    if not np.any(min_size):  # a support is then no worse than any part of it
        masks = [m for m in masks if not any((m <= o).all() and (m < o).any() for o in masks)]
    for mask in masks:
        turns = [[1, -1] if np.any(min_size) and low[j] < 0 and mask[j] else [1] for j in range(n)]
        for signs in map(np.array, product(*turns)):
            held = np.any(min_size)
            lower.value = mask * np.where(held & (signs > 0), min_size, low)
            upper.value = mask * np.where(held & (signs < 0), -np.array(min_size), high)
            best = min(best, model.solve(solver="CLARABEL"))
    return best


def optimum(Q, c=None, *, k, **others):
    import cvxpy as cp

    x = cp.Variable(len(Q))
    linear = 0 if c is None else c @ x
    return least(cp.quad_form(x, Q, assume_PSD=True) / 2 + linear, x, k, **others)


def assert_feasible(x, k, *, bounds=None, constraints=(), min_size=0, groups=None, **others):
    labels = np.arange(len(x)) if groups is None else np.asarray(groups)
    chosen = np.isin(labels, [*labels[x != 0], *labels[list(others.get("include", ()))]])
    assert len(set(labels[chosen])) <= (k or len(x))
    assert keeps_limits(chosen, others.get("group_limits"))
    assert (np.abs(x) >= chosen * min_size * (1 - 1e-12)).all()
    assert bounds is None or ((bounds[0] <= x) & (x <= bounds[1])).all()
    for each in constraints:
        slack = 1e-9 * (np.abs(each.A) @ np.abs(x) + 1e-3)
        assert (each.lb - slack <= each.A @ x).all()
        assert (each.A @ x <= each.ub + slack).all()
