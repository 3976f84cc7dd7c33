"""A working set: some groups, the arrays of a search among them, and its source of row sums."""

from functools import cache, partial

import numpy as np

from psfit.kernels import calling
from psfit.kernels.arrays import TIE, Floats, Indices
from psfit.kernels.records import Callback
from psfit.kernels.request import EXPANSION, NEWTON, ROWS, WHOLE_GRADIENT, Coefficients, Request
from psfit.problems.factor import LARGEST_FACTOR
from psfit.solvers.models import Models
from psfit.solvers.search import restarts
from psfit.solvers.search.constants import (
    CACHED_ENTRIES,
    CHEAP_ROW,
    GRACE,
    HESSIAN_ENTRIES,
    LONG_REQUEST,
    MEMORY,
    PANEL,
    REMEMBERED,
    SLICE,
    SOFTMAX_TIE,
    SPARE_GROUPS,
    STALE,
    STALE_IF_DEAR,
)
from psfit.solvers.search.constrained import constrain
from psfit.solvers.search.from_gram import sums_from_gram
from psfit.solvers.search.hierarchy import give_parents
from psfit.solvers.search.refit import SHARP, STEP
from psfit.solvers.search.state import (
    BEST,
    CURRENT,
    DESCEND,
    FINISH,
    REFIT,
    RETURN,
    SIZES,
    State,
    width_at,
)
from psfit.solvers.sums.elimination import Elimination, has_many_levels
from psfit.solvers.sums.in_memory import CompiledSums, dense_columns
from psfit.solvers.sums.local import Point
from psfit.solvers.sums.row_sums import Fit, RowSums


class _AbandonedError(Exception):
    """The time limit has passed, and the move under way takes too long."""


class WorkingSet:
    """The groups `ids`, with room for the fits of `n_sizes` sizes; without any, for a refit."""

    def __init__(
        self, sums: RowSums, ids: Indices, n_sizes: int = 0, twin: "WorkingSet | None" = None
    ) -> None:
        problem, whole = sums.problem, sums.problem.by_feature
        self.sums, self.n_sizes, self.cancelled, self._original = sums, n_sizes, False, twin
        self.sparsity = sparsity = whole if len(ids) == len(whole) else whole.restrict(ids)
        self._q, self._lead = q, _ = problem.n_outputs, problem.lead
        #: The problem's own numbers for the coefficients, shape (features, outputs).
        self.columns = q * sparsity.columns[:, None] + np.arange(q)
        self._errors: list[BaseException] = []
        self._lead_rows = np.zeros((0, 0))
        self.gram: Floats | None = None
        eliminates = not n_sizes and has_many_levels(sums, sparsity.columns)
        self._elimination = Elimination(sums, sparsity.columns) if eliminates else None
        self.state = state = self._new_state()
        #: The columns as rows, if the row sums are compiled.
        self.Z: Floats | None = twin.Z if twin else None
        # Held here, since `_connect` may replace it in the state while it runs.
        self._callback = Callback(self._answer, self._errors)
        state.set(pause=Callback(self._pause, self._errors), row_sums=self._callback)
        self._connect()
        constrain(state, sparsity)
        self.take_ridge()
        if n_sizes:
            self._add_tableau()
            give_parents(state, sparsity)
        if twin and twin.gram is not None:
            self.take_gram(twin.gram)

    def _connect(self) -> None:
        """Have the rows made ready, and answer from compiled code if they are at hand."""
        sums, columns, state = self.sums, self.columns.ravel(), self.state
        self._local = sums.local
        if self._original is None and self.n_sizes:
            sums.coordinator.announce("keep", columns, sums.combinations)
        if self._elimination:
            sums.coordinator.announce("keep", columns)
            state.set(solve=Callback(self._solve, self._errors), eliminates=1)
        elif sums.local:
            objective = sums.local.restricted(columns)
            self.Z = self.Z if self._original else dense_columns(objective)
            if self.Z is not None:
                state.set(row_sums=CompiledSums(objective, self.Z, state.request))

    def _new_state(self) -> State:
        problem, sparsity, work = self.sums.problem, self.sparsity, self.sums.work
        q, lead, slots = self._q, self._lead, SIZES + self.n_sizes if self.n_sizes else 1
        m, n_groups = lead + len(sparsity.columns), lead + len(sparsity)
        # A smaller size starts from a larger one, and a refit has every column.
        size = lead + sparsity.widest_support if self.n_sizes else m
        starts = np.concatenate([np.arange(lead), lead + sparsity.starts])
        n_hessians = 1 if problem.quadratic or q * size * size > HESSIAN_ENTRIES else q
        n_hessians *= size <= LARGEST_FACTOR + lead and not self._elimination
        box = np.full((2, m), [[-np.inf], [np.inf]])
        if bounded := sparsity.box is not None:
            box[:, lead:] = sparsity.box
        intercepts = np.zeros(q * max(lead, 1))
        intercepts[: len(problem.null_theta)] = problem.null_theta
        request = Request(
            m=m,
            q=q,
            n_groups=n_groups,
            starts=starts,
            widest=int(sparsity.sizes.max()) if sparsity.grouped else 1,
            point=Coefficients(places=np.empty(size, np.intp), theta=np.empty(q * size)),
            gradient=np.empty(q * m),
            n_hessians=n_hessians,
            hessian=np.empty(n_hessians * size * size or size),
        )
        return State(
            request=request,
            m=m,
            q=q,
            lead=lead,
            n_groups=n_groups,
            n_forced=lead + sparsity.n_forced if self.n_sizes else n_groups,
            n_required=lead + sparsity.n_forced,
            starts=starts,
            group_of=np.arange(n_groups).repeat(np.diff(starts)) if sparsity.grouped else starts,
            ridge=np.zeros(m),
            lower=box[0],
            upper=box[1],
            min_size=np.zeros(m),
            bounded=bounded,
            grouped=sparsity.grouped,
            quadratic=problem.quadratic,
            exact=problem.quadratic and not bounded,
            softmax=problem.softmax,
            self_concordant=problem.self_concordant,
            smoothing=problem.smoothing,
            narrows=problem.narrows,
            null_intercepts=intercepts - problem.softmax * intercepts.sum() / q,
            tie=SOFTMAX_TIE if problem.softmax else TIE,
            null_value=problem.null_objective,
            least=problem.least_objective,
            per_evaluation=work.per_evaluation,
            per_column=work.per_column,
            per_entry=work.per_entry,
            per_diagonal=work.per_diagonal,
            theta=np.zeros((slots, q * m)),
            chosen=np.zeros((slots, n_groups)),
            values=np.full(slots, np.inf),
            converged=np.zeros(slots),
            vectors=np.zeros((SHARP + 1, q * size)),
            factors=np.empty((q if bounded and n_hessians else n_hessians) * size * size),
            pairs=np.empty((2 * MEMORY, q * size)),
            weights=np.empty((2, MEMORY)),
        )

    def _add_tableau(self) -> None:
        state, request, problem = self.state, self.state.request, self.sums.problem
        m, q, size, widest = state.m, state.q, len(request.point.places), request.widest
        k, cached = self._lead + self.sparsity.most_held, CACHED_ENTRIES // m * problem.quadratic
        capacity = min(m, max(2 * size + SPARE_GROUPS, cached))
        request.set(
            centre=Coefficients(places=np.empty(size, np.intp), theta=np.empty(q * size)),
            wanted=np.empty(capacity, np.intp),
            blocks=np.ones((m, widest)),
            rows=np.empty((capacity, m)),
        )
        state.set(
            keys=_keys(state.n_groups.bit_length()),
            stale=STALE_IF_DEAR if m * size * state.per_entry > 2 * LONG_REQUEST else STALE,
            entering=np.empty(k, np.intp),
            factors_of_rows=np.empty((PANEL, q + size + PANEL)),
            bound_costs=np.zeros(state.n_groups),
            gradient=np.empty((q, m)),
            cached=np.full(m, -1),
            capacity=capacity,
            per_move=problem.quadratic * self.sums.work.per_entry * m,
            tableau=np.zeros((q + size, m)),
            pivots=np.empty(m),
            blocks=np.empty((m, widest)),
            floor=np.empty(m),
            row_of=np.empty(m, np.intp),
            column_at=np.empty(q + size, np.intp),
            members=np.empty(k + 1, np.intp),
            gains=np.empty((k + 1, m)),
            tops=np.empty(k + 1),
            costs=np.empty(k + 1),
            without=np.empty((q + 1 + widest, m)),
            square=np.empty(widest * (widest + 1)),
            n_fits=SIZES + self.n_sizes,
            corrections=np.ones(state.n_groups),
            measured=np.zeros(state.n_groups),
            barred=np.empty(k, np.intp),
            seen=np.zeros(REMEMBERED, np.intp),
            seen_values=np.empty(REMEMBERED),
        )
        if problem.quadratic and not state.grouped:  # the first pass has its expansion
            state.gradient[:], state.has_hessian = problem.null_gradient[self.columns].T, 1

    def take_ridge(self) -> None:
        """Take up the ridge of the sums' problem. Every fit must then be made again."""
        self.state.ridge[self._lead :] = self.sums.problem.ridge[self.columns[:, 0]]
        self.state.values[:] = np.inf
        self.forget_model()

    def forget_model(self) -> None:
        """Make the next task independent of those before it."""
        state = self.state
        state.refitted = -1
        state.n_sweeps, state.has_hessian = 1 << 40, state.has_hessian * state.quadratic

    def form_gram(self, earlier: "WorkingSet | None") -> None:
        """Fetch a quadratic's whole Gram matrix at once, unless its rows are cheap one by one."""
        sums, columns, m = self.sums, self.columns, self.state.m
        few = m <= 4 * self.sparsity.widest_support + 4 * SPARE_GROUPS
        few |= sums.problem.gram is not None and m * m <= CACHED_ENTRIES
        if not sums.problem.quadratic or not (
            few or (sums.work.height * m > CHEAP_ROW and m <= LARGEST_FACTOR)
        ):
            return
        new, null = np.ones(m, dtype=bool), sums.null.point
        if earlier and earlier.gram is not None:
            new[kept := self._places_of(earlier)] = False
        sums.work.product(min(int(new.sum()), m // 2), m)
        ask = partial(sums.coordinator.sum, "hessian_rows", null)
        long = LONG_REQUEST / sums.work.per_entry
        in_strips = sums.driver.seconds_left() < np.inf and new.sum() * m > 2 * long
        if 2 * new.sum() > m and not in_strips:
            self.take_gram(np.ascontiguousarray(ask(None, columns.ravel())))
            return
        gram = np.empty((m, m))
        if earlier and earlier.gram is not None:
            gram[np.ix_(kept, kept)] = earlier.gram
        for strip in np.array_split(new.nonzero()[0], 1 + in_strips * int(new.sum() * m / long)):
            if in_strips and sums.driver.expired():
                return
            gram[strip] = ask(columns[strip].ravel(), columns.ravel())
        gram[:, new] = gram[new].T
        self.take_gram(gram)

    def take_gram(self, gram: Floats) -> None:
        """Answer every request for Hessian rows from this matrix."""
        state, m = self.state, len(gram)
        self.gram = gram
        state.request.set(rows=gram, n_rows=m)
        if self.sums.problem.gram is not None:
            state.set(row_sums=calling.pointer_to(sums_from_gram, state))
        state.set(cached=np.arange(m), capacity=m, per_move=0.0, has_hessian=1)
        state.gradient[:] = self.sums.problem.null_gradient[self.columns].T
        within = state.starts[state.group_of[:m], None] + np.arange(state.request.widest)
        state.request.blocks[:] = gram[np.arange(m)[:, None], np.minimum(within, m - 1)]

    def _places_of(self, earlier: "WorkingSet") -> Indices:
        return self.sparsity.entries(self.sparsity.locate(earlier.sparsity.ids))

    def models(self) -> Models:
        """The fits of all sizes."""
        state, lead = self.state, self._lead
        theta = state.theta[SIZES:].reshape(self.n_sizes, self._q, -1)
        used = np.flatnonzero(theta[:, :, lead:].any(axis=(0, 1)))
        used = used[self.sparsity.columns[used].argsort()]
        coef = theta[:, :, lead + used].transpose(2, 0, 1)
        count = self.sums.problem.n_parameters
        intercepts = theta[:, :, count:lead].sum(axis=2)
        intercepts[state.converged[SIZES:] < 0] = np.nan
        return Models(self.sparsity.columns[used], coef, intercepts, theta[:, 0, :count].copy())

    def release(self) -> None:
        """Let go of the columns, so that a larger set can take their memory."""
        self.Z = None
        self.state.set(row_sums=self.state.pause)

    def twin(self) -> "WorkingSet":
        """A copy for another thread. It shares the columns and the Gram matrix."""
        twin = WorkingSet(self.sums, self.sparsity.ids, self.n_sizes, self)
        twin.state.set(ks=self.state.ks)
        twin.take_fits(self)
        return twin

    def take_fits(self, earlier: "WorkingSet") -> None:
        """Those of a set that this one contains."""
        own, old, lead = self.state, earlier.state, np.arange(self._lead)
        groups = np.concatenate([lead, self._lead + self.sparsity.locate(earlier.sparsity.ids)])
        places = np.concatenate([lead, self._lead + self._places_of(earlier)])
        own.chosen[:, groups] = old.chosen
        own.values[:] = old.values
        own.converged[:] = old.converged
        own.corrections[groups] = old.corrections
        own.theta.reshape(-1, own.m)[:, places] = old.theta.reshape(-1, old.m)

    def put(self, row: int, ids: Indices, start: Point) -> None:
        """Make the groups `ids` a fit that has yet to be made, from the coefficients of `start`."""
        state, lead = self.state, len(self.sums.problem.null_theta)
        state.chosen[row], state.theta[row], state.values[row] = 0.0, 0.0, np.inf
        groups = self.sparsity.admitted(self.sparsity.locate(ids))
        state.chosen[row, : self._lead] = state.chosen[row, self._lead + groups] = 1.0
        theta = state.theta[row].reshape(self._q, -1)
        theta[:, : self._lead].flat[:lead] = start.theta[:lead]
        if len(start.columns):
            _, own, theirs = np.intersect1d(self.columns, start.columns, True, True)
            theta[own % self._q, self._lead + own // self._q] = start.theta[lead + theirs]

    def ids(self, row: int) -> Indices:
        """The groups of a fit."""
        return self.sparsity.ids[self.state.chosen[row, self._lead :] > 0]

    def fit(self, row: int) -> Fit:
        """A fit in the problem's own terms."""
        state, groups = self.state, self.state.chosen[row].nonzero()[0]
        places = (
            state.chosen[row][state.group_of[: state.m]].nonzero()[0] if state.grouped else groups
        )
        width = width_at(state, state.values[row]) if state.narrows else None
        point = self.point(places, state.theta[row].reshape(self._q, -1)[:, places], width)
        ids = self.sparsity.ids[groups[self._lead :] - self._lead]
        value = float(state.values[row]) if state.converged[row] >= 0 else np.inf
        return Fit(ids, point, value, bool(state.converged[row]))

    def point(self, places: Indices, theta: Floats, smoothing: float | None = None) -> Point:
        """For theta of shape (outputs, places). Softmax holds its last intercept at zero."""
        lead, problem = self._lead, self.sums.problem
        intercepts = theta[:-1, :lead] - theta[-1, :lead] if problem.softmax else theta[:, :lead]
        flat = np.concatenate([intercepts.ravel(), theta[:, lead:].T.ravel()])
        return Point(self.columns[places[lead:] - lead].ravel(), flat, smoothing)

    def run(self, **task: float) -> float:
        """Do a task of the `State`, and give the work that it took."""
        state = self.state
        state.set(spent=0.0, next_pause=SLICE, n_descents=0, spread=0.0, **task)
        self._look_at_clock()
        # Gradient steps alone are short.
        if state.stop == RETURN and state.task == REFIT and not state.constrained:
            size, request = len(state.request.point.places), state.request
            request.n_hessians *= request.n_hessians * size * size * state.per_entry < LONG_REQUEST
        if calling.run(restarts.search, state):
            if not isinstance(error := self._errors.pop(), _AbandonedError):
                raise error
            self._salvage()
        return state.spent

    def _salvage(self) -> None:
        """After a task has been abandoned, keep the last whole fit if that is a gain."""
        state, row = self.state, self.state.target
        state.request.n_wanted = 0
        self.forget_model()
        if state.hierarchy and state.values[BEST] < np.inf:  # a jump from it was under way
            self.copy_fit(CURRENT, BEST)
        if (
            state.values[CURRENT] < state.values[row]
            and state.chosen[CURRENT].sum() <= state.ks[row]
        ):
            self.copy_fit(row if state.task == DESCEND else BEST, CURRENT)

    def copy_fit(self, target: int, source: int) -> None:
        for table in (self.state.theta, self.state.chosen, self.state.values, self.state.converged):
            table[target] = table[source]

    def _look_at_clock(self) -> float:
        driver = self.sums.driver
        cancelled = self.cancelled or (self._original and self._original.cancelled)
        late = np.inf if cancelled else driver.overtime()
        self.state.stop = RETURN if late > GRACE else FINISH * (late >= 0)
        if driver.checkpoint:
            driver.checkpoint.tick()
        return late

    def _pause(self) -> None:
        if self._look_at_clock() > 2 * GRACE and self.state.task != REFIT:
            raise _AbandonedError

    def _answer(self) -> None:
        """Answer the request with sums from all ranks."""
        request, lead, q = self.state.request, self._lead, self._q
        ask, kind, m = self.sums.coordinator.sum, request.kind, request.m
        model = request.point if kind < EXPANSION else request.centre
        size = model.size
        width = request.smoothing if kind < WHOLE_GRADIENT else request.model_smoothing
        if kind >= EXPANSION and self.state.quadratic:
            point = self.sums.null.point
        else:
            theta = model.theta[: q * size].reshape(q, size)
            point = self.point(model.places[:size], theta, width or None)
        if kind == ROWS:
            wanted = request.wanted[: request.n_wanted]
            rows, own = request.rows[request.n_rows :][: len(wanted)], wanted >= lead
            if own.any():
                left = self.columns[wanted[own] - lead].ravel()
                rows[own, lead:] = ask("hessian_rows", point, left, self.columns.ravel())
            if lead:
                rows[~own] = self._lead_rows[wanted[~own]]
                rows[:, :lead] = self._lead_rows[:, wanted].T
        elif kind == WHOLE_GRADIENT:
            request.gradient[: q * m].reshape(q, m)[:, lead:] = (
                ask("gradient_on", point, self.columns.ravel()).reshape(-1, q).T
            )
        elif kind == EXPANSION:
            total = ask("expansion", point, self.columns.ravel(), self.sparsity.starts)
            count = self.sums.problem.n_parameters
            request.gradient[count : q * m] = total[:q].ravel()
            request.blocks[count:], self._lead_rows = total[q + 1 :].T, total[q : q + 1]
            if count:
                total = ask("lead_rows", point, self.columns.ravel())
                request.gradient[:m], self._lead_rows = total[0], total[1:]
                request.blocks[:lead, 0] = self._lead_rows.diagonal()
        else:
            total = ask("newton_terms", point, request.n_hessians if kind == NEWTON and size else 0)
            request.value, request.gradient[: q * size] = total[0], total[1 : 1 + q * size]
            request.hessian[: len(total) - 1 - q * size] = total[1 + q * size :]
            if kind == NEWTON and self._elimination:
                self.state.forgets = self._elimination.forgets
                ridge = self.state.ridge * model.theta[:size]
                self._elimination.move_to(point, request.gradient[:size] + ridge)
                request.hessian[:size] = self._elimination.diagonal[-size:]
        self.sums.count_requests(max(self.n_sizes, 1))  # a path will make many more
        if self.sums.local is not self._local:
            self._connect()
        self._pause()

    def _solve(self) -> None:
        assert self._elimination
        step = self.state.vectors[STEP].reshape(self._q, -1)
        step[:] = self._elimination.solve(step)


@cache
def _keys(bits: int) -> Indices:
    return np.random.default_rng(0).integers(1 << 62, size=1 << bits)
