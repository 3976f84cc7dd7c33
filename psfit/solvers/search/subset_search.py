"""The search for the best support, as rank 0 runs it."""

from collections.abc import Callable

import numpy as np

from psfit import kernels
from psfit.kernels.arrays import Floats, Indices
from psfit.problems.sparsity import Sparsity
from psfit.solvers.driver import Driver
from psfit.solvers.search.descent import ConfirmedDescent, Descent
from psfit.solvers.search.gains import Gains, exit_costs
from psfit.solvers.search.model import QuadraticModel
from psfit.solvers.search.oracle import Fit, Oracle
from psfit.solvers.search.perturbation import EFFORTS, explore
from psfit.solvers.search.screening import Screen
from psfit.solvers.search.tableau import Tableau

#: Proposes the ids of a support, given a model and the positions in it of the groups to consider.
Proposer = Callable[[QuadraticModel, Indices], Indices]

# Up to this many entries, a single Gram row across all of X is cheap enough to fetch on demand.
_CHEAP_ROW = 1_000_000
# Work below which a wider Gram block is as good as free.
_CHEAP_BLOCK = 3e6
# Columns at which a working set stops growing and is chosen afresh, unless k needs more.
_WIDEST = 2048
_ROUNDS = 50


class SubsetSearch:
    """Holds the best fit so far and the working set, which each step improves."""

    def __init__(
        self, oracle: Oracle, driver: Driver, propose: Proposer, *, working_set: bool, swaps: bool
    ) -> None:
        self._oracle, self._driver, self._propose = oracle, driver, propose
        self._all: Sparsity = oracle.problem.sparsity
        self._restricted, self._swaps = working_set, swaps
        self._screen = Screen(oracle)
        self._working = self._all.restrict(np.zeros(0, np.intp))
        self._model: QuadraticModel | None = None
        self.fit = oracle.null

    def begin(self, ids: Indices) -> None:
        """Choose the first working set, around the groups `ids`."""
        self.fit = self._oracle.refit(ids, self.fit)
        size = self._first_size()
        self._extend(self._screen.by_gradient(self.fit, 1.0, ids), size - len(ids))

    def alternate(self) -> None:
        """Solve on the working set and add what the gradient favours, until that stops helping."""
        oracle, k = self._oracle, self._all.k
        for _ in self._driver.rounds(_ROUNDS):
            before = self.fit.objective
            tableau = self._solve_on_working_set()
            self._driver.record(self.fit.objective)
            if self._covers_all() or not oracle.better(self.fit.objective, before):
                break
            curvature = 1.0 if oracle.quadratic else self._curvature()
            scores = self._screen.by_gradient(self.fit, curvature, self._working.ids)
            bar = oracle.tolerance(self.fit.objective)
            if tableau and len(tableau.groups) == k:
                bar += exit_costs(tableau).min(initial=np.inf)
            if scores.max() <= bar:
                break
            self._extend(scores, min(max(k, 8), 2 * int((scores > bar / 2).sum())))

    def swap(self) -> Floats | None:
        """Descend until no trade with any group helps; return the last scores of outside groups."""
        scores = None
        for _ in self._driver.rounds(_ROUNDS):
            before = self.fit
            descent = self._descent()
            tableau = descent.tidy(descent.descend(self._tableau(descent)))
            self.fit = descent.fit(tableau)
            self._driver.record(self.fit.objective)
            stuck = scores is not None and not self._oracle.better(
                self.fit.objective, before.objective
            )
            if (
                stuck
                or self._covers_all()
                or not descent.can_fall(tableau)
                or self._driver.expired()
            ):
                break
            scores = self._screen.exactly(tableau, self.fit)
            helpful = int(descent.worth_trying(tableau, scores).sum())
            if not helpful:
                break
            self._extend(scores, min(max(self._all.k, 8), 2 * helpful + 8))
        return scores

    def perturb(self, scores: Floats | None) -> None:
        """Explore the working set, and wider ones while restarts disagree and the budget lasts."""
        oracle, control = self._oracle, self._driver.control
        effort, rng = EFFORTS[control.effort], np.random.default_rng(control.seed)
        budget = effort.work * (1 + oracle.work.spent / 2e10)
        end = oracle.work.spent + budget
        for _ in self._driver.rounds(_ROUNDS):
            before, left = self.fit, end - oracle.work.spent
            widen = scores is not None and not self._covers_all() and self._can_widen(left)
            agreed = self._explore(min(left, budget / 5) if widen else left, rng)
            improved = oracle.better(self.fit.objective, before.objective)
            if improved:
                with self._driver.phase("swaps"):
                    scores = self.swap()
            if oracle.work.spent >= end or scores is None or self._covers_all():
                break
            if widen and (improved or not agreed or control.effort == "high"):
                self._extend(scores, len(self._working))
            elif not improved:
                break

    def _explore(self, budget: float, rng: np.random.Generator) -> bool:
        """Perturb the quadratic model, then the loss itself if the model may mislead."""
        oracle, effort = self._oracle, EFFORTS[self._driver.control.effort]
        end = oracle.work.spent + budget
        cheap = oracle.work.product_cost(self._all.widest_support, len(self._working.columns))
        if oracle.quadratic or cheap > 1e6:
            descent = Descent(self._current_model(), self._driver)
            start = descent.descend(self._tableau(descent))
            found = explore(descent, start, effort, budget / (1 if oracle.quadratic else 3), rng)
            if found.best.groups != set(self._working.locate(self.fit.ids).tolist()):
                self._accept(descent.fit(found.best))
            if oracle.quadratic or found.unanimous:
                return found.agreed
        descent = self._descent()
        start = descent.descend(self._tableau(descent))
        found = explore(descent, start, effort, end - oracle.work.spent, rng)
        self._accept(descent.fit(found.best))
        return found.agreed

    def _solve_on_working_set(self) -> Tableau | None:
        """Try the proposer's support and, with swaps, forward selection from the best fit."""
        model = self._current_model()
        if not self._swaps:
            self._accept(
                self._oracle.refit(self._propose(model, np.arange(len(self._working))), self.fit)
            )
            return None
        descent = Descent(model, self._driver)
        tableau = self._tableau(descent)
        promise = Gains.inside(tableau).entries()
        promise[tableau.members()] = np.inf
        core = kernels.top_k(promise, 6 * self._all.k if self._restricted else len(promise))
        proposed = self._working.locate(self._propose(model, core))
        with self._driver.phase("swaps"):
            ends = [descent.descend(tableau), descent.descend(descent.start(proposed))]
            if ends[0].groups == ends[1].groups:
                ends.pop()
            ends = [descent.start(end.groups) for end in ends]
            accepted = [end for end in ends if self._accept(descent.fit(end))]
        return (accepted or ends)[-1]

    def _accept(self, fit: Fit) -> bool:
        better = self._oracle.better(fit.objective, self.fit.objective)
        if better:
            self.fit = fit
        return better

    def _first_size(self) -> int:
        """Groups in the first working set: all of them if screening would cost more."""
        work, k, p = self._oracle.work, self._all.k, len(self._all.columns)
        few = 3 * self._all.widest_support + (120 if self._oracle.quadratic else 32)
        cheap_rows = work.height * p <= _CHEAP_ROW and self._swaps
        if not self._restricted or p <= min(few, _WIDEST) or cheap_rows:
            return len(self._all)
        free_columns = np.sqrt(_CHEAP_BLOCK / (0.025 * work.height + 1))
        return max(2 * k + 8, int(free_columns * len(self._all) / p))

    def _can_widen(self, budget: float) -> bool:
        width = 2 * len(self._working.columns)
        return width <= _WIDEST and self._oracle.work.product_cost(width // 2, width) <= budget / 3

    def _covers_all(self) -> bool:
        return len(self._working) == len(self._all)

    def _extend(self, scores: Floats, count: int) -> None:
        """Add the `count` best-scored groups to the working set."""
        scores[self._working.ids] = -np.inf
        kept = np.union1d(self._working.ids, self.fit.ids)
        if len(self._working.columns) > max(_WIDEST, 6 * self._all.widest_support):
            kept, self._model = self.fit.ids, None
            self._screen.forget()
        self._working = self._all.restrict(np.union1d(kept, kernels.top_k(scores, count)))
        if not self._oracle.quadratic or self._fetches_rows():
            self._oracle.focus(self._working.columns)

    def _fetches_rows(self) -> bool:
        """Whether Gram rows come one at a time, because the search will need few of them."""
        width = len(self._working.columns)
        many = width > 6 * self._all.widest_support + 256
        cheap = self._oracle.work.height * width <= _CHEAP_ROW
        return not self._swaps or (many and (cheap or width > 2 * _WIDEST))

    def _current_model(self) -> QuadraticModel:
        """The quadratic model on the working set, about the best fit."""
        earlier = self._model
        same_point = earlier and (self._oracle.quadratic or earlier.expansion.fit is self.fit)
        if earlier and same_point and earlier.sparsity is self._working:
            return earlier
        self._model = QuadraticModel(self._oracle, self._working, self.fit)
        if not self._fetches_rows():
            self._model.complete(earlier)
        return self._model

    def _curvature(self) -> float:
        """A typical diagonal entry of the loss's Hessian."""
        expansion = self._current_model().expansion
        ridge = self._oracle.problem.ridge[expansion.columns]
        return max(float(np.median(expansion.diagonal - ridge)), 1e-100)

    def _descent(self) -> Descent:
        kind = Descent if self._oracle.quadratic else ConfirmedDescent
        return kind(self._current_model(), self._driver)

    def _tableau(self, descent: Descent) -> Tableau:
        return descent.start(self._working.locate(self.fit.ids))
