"""The loop of outer approximation, as rank 0 runs it."""

from dataclasses import replace
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from psfit.kernels.arrays import Floats, Indices
from psfit.solvers.bicadmm.user_problem import INEXACT, without_a_point
from psfit.solvers.bounds.dual import Minorant
from psfit.solvers.bounds.nodes import Coefficients, Node
from psfit.solvers.bounds.tree import cutoff_for
from psfit.solvers.driver import Driver
from psfit.solvers.outer.master import Master, Proposal, bounded_by
from psfit.solvers.outer.mip import Mip
from psfit.solvers.outer.subproblems import Subproblems, Visit
from psfit.solvers.proving import Watch
from psfit.solvers.result import Result, Status

# Supports that the feasibility pump tries before it leaves the search to the master.
_PUMPS = 8
# A cut is no minorant if it passes a value by this share.
_OVERSHOOT = 1e-3
# Two fits of one support agree to this share of the objective.
_SAME = 1e-6

NEEDS_M = (
    "needs a valid bound on every coefficient, which follows from a ridge (l2, or a "
    "ConsensusProblem's strong_convexity) and a feasible point, or from finite bounds. "
    "formulation='sos1' with master='scip' needs none"
)


class Approximation:
    """Every full support has been visited, or is one that the master still bounds from below."""

    def __init__(self, settings: Any, subproblems: Subproblems, driver: Driver) -> None:
        self._settings, self._subproblems, self._driver = settings, subproblems, driver
        self._sparsity, self._watch = (
            subproblems.sparsity,
            Watch(settings, driver, subproblems.least),
        )
        self._visits: dict[bytes, Visit] = {}
        self._best: Visit | None = None
        #: The local search's result, while no subproblem has matched it.
        self._searched: Result | None = None
        #: Bounds on the visited supports, and on the others.
        self._floor, self._bound = np.inf, subproblems.least
        self._n_nodes = 0
        self._master: Master

    def run(
        self, start: Indices | None, searched: Result | None, method: str, *, has_ridge: bool
    ) -> Result:
        """`start` is a support to try first, and `searched` the model to beat."""
        sparsity, driver = self._sparsity, self._driver
        self._searched = searched if searched and searched.objective < np.inf else None
        with driver.phase("subproblems"):
            if sparsity.k in (sparsity.n_forced, len(sparsity)):
                self._visit(np.arange(sparsity.k))
                self._bound = np.inf
            else:
                whole = self._pump(start)
                if self._bound < self._cutoff and not driver.expired():
                    with driver.phase("master"):
                        self._build_master(whole, has_ridge)
                        self._search()
        return self._result(method)

    @property
    def _objective(self) -> float:
        """The incumbent's. One that is only roughly feasible may be too low to cut with."""
        if self._searched and not self._is_inexact:
            return self._searched.objective
        return self._best.objective if self._best else np.inf

    @property
    def _is_inexact(self) -> bool:
        return self._searched is not None and INEXACT in self._searched.warnings

    @property
    def _cutoff(self) -> float:
        return cutoff_for(self._objective, self._settings.gap, self._subproblems.rounding)

    def _pump(self, start: Indices | None) -> Visit:
        """Solve without the limit, and then alternate projections on it with convex solves."""
        sparsity, tried = self._sparsity, None
        if start is not None:
            tried = self._visit(self._filled(start))
        if tried and self._driver.expired():
            return tried
        visit = whole = self._subproblems.visit(np.arange(len(sparsity)))
        self._bound = max(self._bound, whole.lower)
        for _ in self._driver.rounds(_PUMPS if whole.lower < np.inf else 0):
            groups = sparsity.largest(visit.x)
            if (
                groups.tobytes() in self._visits
                or (visit := self._visit(groups)).objective < np.inf
            ):
                break
        return whole

    def _filled(self, groups: Indices) -> Indices:
        """A full support that holds `groups`."""
        others = np.setdiff1d(np.arange(len(self._sparsity)), groups)
        return np.union1d(groups, others[: self._sparsity.k - len(groups)])

    def _visit(self, groups: Indices) -> Visit:
        with self._driver.phase("subproblems"):
            visit = self._visits[groups.tobytes()] = self._subproblems.visit(groups)
        rounding, searched = self._subproblems.rounding, self._searched
        if not self._best or visit.objective < cutoff_for(self._best.objective, 0.0, rounding):
            self._best = visit if visit.objective < np.inf else None
        if self._is_inexact and len(self._visits) == 1 and visit.lower > -np.inf:
            self._searched = None  # the first support is the search's, and is now settled
        elif searched and self._best:
            excess = self._best.objective - searched.objective
            if excess <= _SAME * abs(searched.objective) + rounding:
                self._searched = None
        self._floor = min(self._floor, max(visit.lower, self._bound))
        if self._best:
            self._require_below(visit, self._best)
            self._require_below(self._best, visit)
        return visit

    def _require_below(self, cutter: Visit, other: Visit) -> None:
        if cutter.cuts and other.cuts:
            height, value = _total(cutter)(other.x), other.objective
            size = abs(value) + abs(cutter.objective) + abs(_total(cutter).constant)
            if height > value + _OVERSHOOT * size + self._subproblems.rounding / _OVERSHOOT:
                raise ValueError(
                    f"a cut reaches {height:.6g} where the objective is {value:.6g}: the objective "
                    "is not convex, its gradient is wrong, or strong_convexity is too large"
                )

    def _build_master(self, whole: Visit, has_ridge: bool) -> None:
        settings, sparsity = self._settings, self._sparsity
        minorants = [_total(whole)] if whole.cuts else []
        if minorants and self._objective < np.inf:
            sparsity = bounded_by(minorants[0], self._objective, sparsity)
        confined = sparsity.is_bounded
        has_m = confined and (has_ridge or self._sparsity.is_bounded)
        formulation = settings.formulation
        if formulation == "auto":
            formulation = "big-m" if has_m or settings._master == "highs" else "sos1"
        if not {"big-m": has_m, "indicators": confined, "sos1": True}[formulation]:
            raise ValueError(f"the {formulation} formulation {NEEDS_M}")
        self._by_indicators = settings.indicator_cuts and confined
        if self._by_indicators and (relaxation := self._subproblems.relaxation(self._objective)):
            minorants.append(relaxation)
            root = Node.root(sparsity, self._bound, Coefficients.of(np.zeros(0)))
            self._bound = max(
                self._bound, relaxation.verdict(relaxation.gains(sparsity), root).bound
            )
        values = np.abs([self._objective, self._bound])
        self._master = Master(
            _solver(settings._master),
            formulation,
            sparsity,
            floor=self._bound,
            scale=float(values[np.isfinite(values)].max(initial=0.0)) or 1.0,
            unit=_units(whole, self._best or whole, self._subproblems.noise),
        )
        for minorant in minorants * self._by_indicators:
            self._master.add_indicator_cut(minorant)
        second_order = settings._is_second_order(np.inf)
        self._master.add_cuts(whole.cuts, second_order=second_order)
        for visit in self._visits.values():
            self._learn(visit, second_order=second_order)

    def _learn(self, visit: Visit, *, second_order: bool) -> None:
        master = self._master
        master.exclude(visit.groups)
        master.add_cuts(visit.cuts, second_order=second_order)
        if visit.cuts and self._by_indicators:
            master.add_indicator_cut(_total(visit))
        if visit.objective == np.inf:
            master.add_halfspaces(self._subproblems.separate(self._sparsity.project(visit.x)))

    def _follow(self, proposal: Proposal, *, second_order: bool) -> None:
        """Solve the master's subproblem, and give it the cuts."""
        assert proposal.groups is not None
        self._learn(self._visit(proposal.groups), second_order=second_order)
        if proposal.x is not None:
            self._master.add_halfspaces(self._subproblems.separate(proposal.x))
            self._master.support_squares(proposal.x)

    def _search(self) -> None:
        """A new tree for each subproblem, until the settings call for a single one."""
        settings, gap, progress = self._settings, np.inf, np.inf
        while self._bound < self._cutoff and not self._watch.must_stop(self._n_nodes):
            lazily = settings._is_single_tree(progress)
            proposal = self._master.solve(
                self._cutoff, self._monitor, self._lazy if lazily else None
            )
            self._n_nodes += proposal.nodes
            self._bound = max(self._bound, proposal.bound)
            if lazily or proposal.groups is None:
                return
            self._follow(proposal, second_order=settings._is_second_order(progress))
            gap, before = self._objective - self._bound, gap
            progress = abs(before - gap) / before if 0 < before < np.inf else np.inf
            self._monitor(self._bound, 0)

    def _lazy(self, proposal: Proposal) -> float | None:
        assert proposal.groups is not None
        if proposal.groups.tobytes() in self._visits:
            return None
        self._follow(proposal, second_order=True)
        return self._cutoff

    def _monitor(self, bound: float, nodes: int) -> bool:
        self._bound = max(self._bound, bound)
        if self._watch.is_due():
            self._watch.report(self._objective, min(self._bound, self._floor))
        return self._watch.must_stop(self._n_nodes + nodes)

    def _result(self, method: str) -> Result:
        bound, driver, size = (
            min(self._bound, self._floor),
            self._driver,
            len(self._sparsity.columns),
        )
        if searched := self._searched:
            status = driver.result(searched.coef, searched.objective, method, None).status
            result = replace(searched, status=status, method=method, warnings=[*searched.warnings])
            if self._is_inexact:  # no bound can make it optimal
                bound = -np.inf
        elif self._best:
            result = self._subproblems.result(self._best, method)
        elif bound == np.inf:
            cause = f"no support of size {self._sparsity.k} meets every agent's constraints"
            return driver.infeasible(size, method, cause)
        else:
            result = without_a_point(driver, size, method)
        with driver.phase("master"):
            result = self._watch.concluded(result, bound, self._subproblems.rounding, self._n_nodes)
        failed = any(v.objective == np.inf and v.lower == -np.inf for v in self._visits.values())
        if result.status == Status.CONVERGED and (failed or self._is_inexact):
            result.status = Status.MAX_ITER
        return result


def _units(whole: Visit, best: Visit, noise: float) -> Floats:
    """A size for each variable. The solvers drop tiny weights, so none may be far too small."""
    sizes = np.maximum(np.abs(whole.x), np.abs(best.x))
    return np.maximum(sizes, np.median(sizes[sizes > noise * sizes.max()]) if sizes.any() else 1.0)


def _total(visit: Visit) -> Minorant:
    return reduce(add, (cut.minorant for cut in visit.cuts))


def _solver(name: str) -> Mip:
    if name == "highs":
        from psfit.solvers.outer.highs import Highs

        return Highs()
    from psfit.solvers.outer.scip import Scip

    return Scip()
