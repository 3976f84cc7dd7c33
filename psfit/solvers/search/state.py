"""The arrays of the compiled search, and its two ways out: for sums over rows, and to pause."""

import numpy as np

from psfit.kernels.active_set import Program
from psfit.kernels.records import (
    CallbackError,
    Integers,
    Matrix,
    Pointer,
    Record,
    Vector,
    call,
    compiled,
    larger,
)
from psfit.kernels.request import Request, assign
from psfit.solvers.search.constants import NARROWEST_MODEL, SLICE

# Rows of `State.theta`: a support being tried, the one being descended from, the best of this
# restart, and then the best of each size.
TRIAL, CURRENT, BEST, SIZES = 0, 1, 2, 3
# Values of `State.task`: refit `target`, make one restart for it, or descend at every size.
REFIT, RESTART, DESCEND = 0, 1, 2
# Values of `State.stop`: only finish a model, or return at once.
FINISH, RETURN = 1, 2


class State(Record):
    """A search on a working set of m columns in groups, with q outputs.

    Any parameters of the loss, and the intercepts, are `lead` forced groups, which `k` counts.
    """

    request: Request
    row_sums: Pointer
    pause: Pointer
    #: If a refit `eliminates` levels, this turns a gradient into a step, and the request's
    #: `hessian` is only the diagonal.
    solve: Pointer
    eliminates: int
    #: Whether such steps are better without L-BFGS pairs, or without those so far.
    forgets: int

    # The problem.
    m: int
    q: int
    lead: int
    n_groups: int
    n_forced: int
    starts: Integers
    group_of: Integers
    #: Random bits for each group. Their exclusive or is a support's key.
    keys: Integers
    ridge: Vector
    lower: Vector
    upper: Vector
    bounded: int
    grouped: int
    #: Whether the loss is quadratic, and whether the quadratic model is then the whole problem.
    quadratic: int
    exact: int
    softmax: int
    self_concordant: int
    smoothing: float
    #: Whether that width shrinks with the objective; see `width_at`.
    narrows: int
    null_intercepts: Vector
    #: Objectives this close, relatively, are equal as far as refits can tell.
    tie: float
    null_value: float
    least: float

    # The most groups with each label, if there are `n_labels`; and scratch for what is left.
    n_labels: int
    labels: Integers
    most: Integers
    room: Integers

    # Pairs, which are the last groups; `psfit.solvers.search.hierarchy` describes them.
    hierarchy: int
    first_pair: int
    #: Two for each group, end to end.
    parents: Integers
    children: Integers
    reach: Vector
    #: The pair for which others are to make room.
    pinned: int

    # Linear constraints and least sizes; `psfit.solvers.search.constrained` describes them.
    constrained: int
    constrained_step: Pointer
    program: Program
    projecting: int
    n_normals: int
    normals: Matrix
    min_size: Vector
    #: The groups that the user has forced, where a refit takes all as forced.
    n_required: int
    least_penalty: float
    #: Of the last refit: its support's key, its penalty, and each row's terms in the model.
    refitted: int
    penalty: float
    multipliers: Vector
    stiffness: Vector

    # The task. It names rows of `theta`; a `source` of -1 is a random support.
    task: int
    source: int
    target: int
    tries: int
    patience: int
    slight: float
    persistence: float
    both_ways: int
    seed: int
    #: A refit's relative accuracy, and the objective above which it may give up.
    accuracy: float
    cutoff: float
    #: By row: the most groups, the row to descend from or -1, whether the fit has gained, whether
    #: the smaller and the larger size have yet to start from it, its least drop cost, and the
    #: gain of its best addition.
    n_fits: int
    ks: Integers
    origins: Integers
    gained: Integers
    downwards: Integers
    upwards: Integers
    drop_costs: Vector
    add_gains: Vector
    k: int

    # Counted work; see `psfit.solvers.sums.work` for the prices.
    spent: float
    limit: float
    next_pause: float
    stop: int
    per_move: float
    per_evaluation: float
    per_column: float
    per_entry: float
    per_diagonal: float
    #: How many descents there were, and the sum of their relative distances from the best.
    n_descents: int
    spread: float

    # Fits, by row: coefficients (q, m), flattened; 1 for each group in the support; and objectives.
    theta: Matrix
    chosen: Matrix
    values: Vector
    converged: Vector

    # The quadratic model: the objective where its Hessian was taken; the loss's gradient (q, m)
    # and the key of the fit that it is for; and where the request has each column's Hessian row.
    has_hessian: int
    hessian_value: float
    stale: float
    gradient_key: int
    gradient: Matrix
    cached: Integers
    capacity: int

    # The tableau; `psfit.solvers.search.tableau` describes it.
    tableau: Matrix
    pivots: Vector
    blocks: Matrix
    floor: Vector
    row_of: Integers
    column_at: Integers
    size: int
    members: Integers
    n_members: int
    key: int
    value: float
    n_sweeps: int
    #: Scratch for columns that enter together. Their numbers follow the others' in `column_at`.
    n_pending: int
    entering: Integers
    factors_of_rows: Matrix

    # Moves: for each member, the gain of each column in its place, the best, and its drop cost.
    gains: Matrix
    tops: Vector
    costs: Vector
    #: The tableau's first q rows, its pivots and a member's whitened rows, without that member.
    without: Matrix
    square: Vector
    #: By group: the true drop cost over the model's, as refits have shown it; whether a refit has
    #: measured that in this task; and what bounds add to the cost.
    corrections: Vector
    measured: Vector
    bound_costs: Vector
    stride: int
    barred: Integers
    n_barred: int
    seen: Integers
    seen_values: Vector

    # The refit: vectors like the request's point, the Hessians' factors, and pairs for L-BFGS.
    vectors: Matrix
    factors: Vector
    pairs: Matrix
    weights: Matrix
    n_pairs: int
    #: Whether the last refit converged, had dependent columns, or may have missed a descent there.
    #: `settled` is -1 if it could not meet the constraints.
    settled: int
    dependent: int
    doubtful: int


@compiled
def spend(s: State, work: float) -> None:
    """Count work, and now and then let Python look at the clock."""
    s.spent += work
    if s.spent > s.next_pause:
        s.next_pause = s.spent + SLICE
        if call(s.pause):
            raise CallbackError


@compiled
def ask(s: State, kind: int, work: float) -> None:
    """Have the request answered."""
    s.request.kind = kind
    if call(s.row_sums):
        raise CallbackError
    spend(s, work)


@compiled
def tolerance(s: State, value: float) -> float:
    """The least gain from `value` that is not a tie or rounding error."""
    return s.tie * abs(value) + 1e-13 * abs(s.null_value)


@compiled
def width_at(s: State, value: float) -> float:
    """The kink's width for a fit with this objective. A width beyond the residuals' own size would
    make the quadratic model that of least squares.
    """
    if not (s.narrows and value < s.null_value):
        return s.smoothing
    return s.smoothing * larger(value / s.null_value, NARROWEST_MODEL)


@compiled
def copy_fit(s: State, target: int, source: int) -> None:
    assign(s.theta[target], 1.0, s.theta[source], s.q * s.m)
    assign(s.chosen[target], 1.0, s.chosen[source], s.n_groups)
    s.values[target], s.converged[target] = s.values[source], s.converged[source]
    s.spent += 0.2 * s.q * s.m


@compiled
def key_of(s: State, fit: int) -> int:
    key, chosen, keys = 0, s.chosen[fit], s.keys
    for group in range(s.n_groups):
        key ^= keys[group] if chosen[group] else 0
    return key


@compiled
def is_better(s: State, one: int, other: int) -> bool:
    value = s.values[one]
    if s.values[other] == np.inf:
        return True
    return value < s.values[other] - tolerance(s, value) and key_of(s, one) != key_of(s, other)


@compiled
def uniform(s: State) -> float:
    """Park and Miller's generator."""
    s.seed = s.seed * 48271 % 2147483647
    return s.seed / 2147483647
