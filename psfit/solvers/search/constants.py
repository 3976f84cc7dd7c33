"""The numbers that steer the search.

Work is counted, not timed, so that results repeat. A unit is about a nanosecond on one core.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Effort:
    """How hard the search tries."""

    #: Swaps that refits must reject before the answer counts as a local optimum.
    tries: int
    #: Perturbations in a row without a gain, after which a restart ends.
    patience: int
    #: Restarts that must come back to the best support for the search to end early.
    agreements: int
    #: The work for one descent on a wider working set.
    width: float
    #: A gain of less than this share of the objective is not worth another pass over X.
    slight: float
    #: The work after which a descent gives up its tries, or stops at a slight gain.
    persistence: float
    #: The work for restarts: in any case; as a multiple of the first descent's, unless the answer
    #: stands out; where much is at stake; and where the local optima prove to lie far apart.
    least: float
    again: float
    at_stake: float
    most: float
    #: The work for a lower bound, besides a tenth of the search's.
    proof: float


# fmt: off
EFFORTS = {
    "low":    Effort(12,  4,  1, 1e6, 5e-3, 4e6, 8e4,   0, 3e5,    0,   0),
    "normal": Effort(20, 12,  5, 5e6, 5e-4, 2e7, 2e6,   0, 2e7,  5e8, 3e6),
    "high":   Effort(60, 40, 16, 3e8,    0, 5e9, 5e8,  30, 2e9, 1e10, 2e8),
}
# fmt: on

# The working set.
#: It starts with this many groups for each one in the model, and a few more.
FIRST_GROUPS_PER_MEMBER, SPARE_GROUPS = 2, 16
#: It may grow by this much work in any case, which is what going back to Python takes.
FREE_WORK = 5e5
#: Unless the loss is quadratic, a descent forms about this many quadratic models.
MODELS_PER_DESCENT = 4
#: An outside group joins if its gradient promises this share of the least drop cost. The
#: gradient understates the gain of a column that is like a member.
PROMISE = 0.25
#: It must also promise this share of what the best one does.
RUNNER_UP = 0.1
#: For long restarts it grows until a descent takes this share of their budget.
DESCENT_SHARE = 0.02
#: Unless the gradient calls for them, it copies all of an X of up to this many entries, and of a
#: larger one 40% as many or this share.
SMALL_X, COPIED_SHARE = 1 << 20, 1 / 40
#: Entries of X up to which one Hessian row alone is cheap, and entries of rows that are cached.
CHEAP_ROW, CACHED_ENTRIES = 1 << 20, 1 << 21
#: The ADMM iterates on at most this many groups for each one in the model.
ADMM_GROUPS_PER_MEMBER = 6
#: A tableau over every column has at most this many entries.
LARGEST_TABLEAU = 1 << 26
#: A path's sizes at which the gradient is taken in one pass.
SIZES_PER_PASS = 4

# The swap loop.
#: `Effort.tries` for every descent but the last.
QUICK_TRIES = 2
#: That last one is left out if a tableau alone takes this many times `Effort.persistence`.
DEAR_TABLEAU = 10
#: Beyond this many classes, `Effort.persistence` grows with them.
FEW_CLASSES = 4
#: The relative accuracy of the refits that measure drop costs.
ROUGHLY = 1e-4
#: Moves between refits double when a refit gains this share of what the model predicted.
TRUSTED = 0.6
#: A row of the Hessian comes with those of this many other good candidates, at little more cost.
SPARE_ROWS = 2
#: A Hessian serves until the objective has moved by this share, or by the second if it is dear.
STALE, STALE_IF_DEAR = 0.03, 0.25
#: Rounds of coordinate descent for the gain of a group within bounds.
COORDINATE_ROUNDS = 8
#: Columns that enter the tableau together. Their rows stay in the second-level cache.
PANEL = 16
#: A perturbation drops at most half of the support, and at most this many groups.
MOST_DROPPED = 16
#: The chance of passing over the best group while growing back.
SKIP_CHANCE = 0.5
#: Supports that a restart remembers.
REMEMBERED = 2048

# Pairs of columns.
#: Jumps to a pair whose parents are outside that must fail in a row, besides the effort's tries.
JUMPS = 2
#: A pair leaves with its parents if what may take their place promises this share of their worth.
REPLACEABLE = 0.5
#: All pairs' gradients come from one matrix product, so the working set takes a pass to cost
#: this many times less than as many columns would.
PAIR_DISCOUNT = 32

# The budget.
#: A fit stands out if the best addition gains less than this share of the least drop cost.
STANDS_OUT = 0.2
#: Much is at stake if the best addition gains this share of the objective.
HIGH_STAKE = 0.05
#: Local optima lie far apart at this mean relative distance. Below this size, they are too few
#: for long restarts to pay.
WIDE_SPREAD, HARD_SIZE = 0.2, 10
#: Linear constraints make each move dearer and its ranking poorer, so restarts get more work.
CONSTRAINED_RESTARTS = 10
#: A restart takes this much work in Python alone.
LEAST_RESTART = 4e4
#: A first descent of at most this work is followed by one from marginal screening.
SECOND_START = 5e6
#: Work between looks at the clock, and in one request where it can be split.
SLICE, LONG_REQUEST = 5e6, 5e7
#: Seconds past the time limit for finishing a model. After twice that, a move is abandoned.
GRACE = 0.05

# Several ranks.
#: An X of up to this many entries may be copied whole.
SMALL_PROBLEM = 1 << 21
#: Up to this many rows, a request takes longer to send than to answer.
FEW_ROWS = 1 << 14
#: An easy fit makes fewer requests than this, and each costs what sending so many entries does.
USUAL_REQUESTS, ENTRIES_PER_REQUEST = 64, 1 << 15
#: The ridges of a small problem start from each other's fits in runs of this many.
RIDGES_IN_A_RUN = 3
#: Restarts are dealt out if they take this much work, and this much for each entry to be sent.
LEAST_SHARED, PER_ENTRY_SENT = 3e7, 4
#: Every rank then holds all rows of the working set, if they have at most this many entries.
REPLICATED_ENTRIES = 1 << 22
#: Ranks hand in their outcomes after this share of the time so far, within these seconds.
PAUSE_SHARE, LEAST_PAUSE, MOST_PAUSE = 0.02, 1e-3, 0.2
#: Without spare cores, an exchange takes the threads' time. A pause is this many times the last.
PAUSE_PER_EXCHANGE = 4

# Text columns of many levels.
#: Rounds in which the combinations that stand in for the levels are renewed, and their number.
MOST_COMBINING, MOST_COMBINATIONS = 8, 64
#: A column's means are among them if the levels explain this share of it. Else no gain is off by
#: more than that.
EXPLAINED = 0.01
#: A combination is left out if the others span it this closely.
LEAST_COMBINATION = 1e-6
#: The best relative accuracy of a refit. Below it, a level that runs away has no curvature left.
LEVELS_ACCURACY = 1e-14

# The refit.
#: Pairs of steps and gradient changes that correct a Hessian that is old or only block diagonal.
MEMORY = 10
#: Newton steps; softmax may take three times as many.
MOST_STEPS = 200
#: Softmax refits converge only linearly, so the search takes objectives this close as equal.
SOFTMAX_TIE = 1e-6
#: Active constraints are this much stiffer than the loss in the model that ranks swaps.
STIFFNESS = 1e4
#: The weight of a squared violation, where a support cannot meet the constraints.
PENALTY = 1e8
#: Beyond this many entries, outputs share one Hessian.
HESSIAN_ENTRIES = 1 << 24
#: A kink's width shrinks by this factor at each stage. Below the least, Hessians lose their rank.
NARROWING, LEAST_WIDTH = 6.0, 2e-8
#: Where the width follows the residuals, it stops at this share of the first.
NARROWEST_MODEL = 1e-4
