"""Every number that steers the search.

Work is counted, not timed, so that results repeat. A unit is about a nanosecond on one core.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Effort:
    """How hard the search tries."""

    #: Swaps that a refit must reject before a support counts as a local optimum.
    tries: int
    #: Perturbations in a row without a gain, after which a restart ends.
    patience: int
    #: Restarts that must come back to the best support for the search to end early.
    agreements: int
    #: The work for perturbation: when the local optima are nearly equal, and when far apart.
    least: float
    again: float
    most: float
    #: The work for a lower bound, besides a tenth of the search's.
    proof: float


EFFORTS = {
    "low": Effort(tries=5, patience=4, agreements=1, least=2e5, again=0.5, most=5e5, proof=0),
    "normal": Effort(tries=20, patience=12, agreements=3, least=1e6, again=3, most=2e8, proof=3e6),
    "high": Effort(tries=60, patience=40, agreements=16, least=1e9, again=30, most=1e10, proof=2e8),
}

# The working set.
#: It starts with this many groups for each one in the model, and a few more.
FIRST_GROUPS_PER_MEMBER, SPARE_GROUPS = 2, 16
#: Its Hessian rows may take this much work in any case: less than going back to Python.
FREE_WORK = 1e5
#: An outside group joins if its gradient promises this share of the cheapest drop cost. The
#: gradient understates the gain of a column that is like a member.
PROMISE = 0.25
RESTART_TRIES = 2
LEAST_SHARE = 0.2
PATH = 4
WIDEN_SHARE = 2.0
CLEAR = 0.1
#: For perturbation it grows until a descent costs this share of the budget.
DESCENT_SHARE = 0.02
#: Cached Hessian rows, in entries. Up to the first size of X, one row alone is cheap to fetch.
CHEAP_ROW, CACHED_ENTRIES = 1 << 20, 1 << 21
#: The ADMM iterates on at most this many of them for each one in the model.
ADMM_GROUPS_PER_MEMBER = 6
#: A tableau over every column has at most this many entries.
LARGEST_TABLEAU = 1 << 26
#: A path's sizes at which the gradient is taken in one pass.
SIZES_PER_PASS = 4

# The swap loop.
#: Moves between refits double when a refit gains this share of what the model predicted.
TRUSTED = 0.6
#: A row of the Hessian comes with those of this many other good candidates, at little more cost.
SPARE_ROWS = 2
#: A perturbation drops at most half of the support, and at most this many groups.
MOST_DROPPED = 16
#: The chance of passing over the best group while growing back.
SKIP_CHANCE = 0.5
#: Supports that a restart remembers.
REMEMBERED = 2048

# The budget.
#: Local optima that are this far apart on average, relatively, get `Effort.most`.
WIDE_SPREAD = 0.05
#: On a large problem, `Effort.least` grows by itself for this much work spent before.
LARGE_WORK = 1e9
#: A path's sizes together perturb for as long as this many single fits.
FITS_PER_PATH = 2.0
#: Work between looks at the clock, and seconds past the time limit for finishing a model.
SLICE, GRACE = 5e6, 0.05

# The refit.
#: Pairs of steps and gradient changes that correct a Hessian that is old or only block diagonal.
MEMORY = 10
MOST_STEPS = 500
#: Softmax refits converge only linearly, so the search takes objectives this close as equal.
SOFTMAX_TIE = 1e-6
#: Beyond this many entries, outputs share one Hessian.
HESSIAN_ENTRIES = 1 << 24
#: A kink's width shrinks by this factor at each stage. Below the least, Hessians lose their rank.
NARROWING, LEAST_WIDTH = 6.0, 2e-8
