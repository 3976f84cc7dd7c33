"""A best-subset problem on sharded rows."""

from dataclasses import dataclass, replace

import numpy as np

from psfit.kernels.arrays import Floats, Indices
from psfit.kernels.host import HOST, Device
from psfit.kernels.lazy import cached_property
from psfit.problems.design import Design
from psfit.problems.objective import LocalObjective
from psfit.problems.pairs import parents_of, recentred, with_parents
from psfit.problems.sparsity import Sparsity

#: Beyond this many levels, nothing square is formed for a text column.
MANY_LEVELS = 128
# A raw product this many standard deviations from zero has five digits left for its interaction.
_FARTHEST_PAIR = 1e11


@dataclass(frozen=True, eq=False, kw_only=True)
class ProblemSummary:
    """What every rank knows of the problem: minimise the sum of the ranks' objectives plus
    ``b' diag(ridge) b / 2``, with b in `sparsity`.
    """

    sparsity: Sparsity
    ridge: Floats
    #: Whether the loss is quadratic, with a unit diagonal, and a value it cannot go below.
    quadratic: bool
    least_objective: float
    #: Theta, objective and gradient (in the coefficients) of the model without features.
    null_theta: Floats
    null_objective: float
    null_gradient: Floats
    #: Rows and stored entries of X on all ranks; zero if the objectives are the users' own.
    n_samples: int
    entries: int
    #: `sparsity.box` by column number, shape (2, columns).
    bounds: Floats | None = None
    #: As for a `Loss`.
    self_concordant: bool = True
    separable: bool = True
    smoothing: float = 0.0
    #: Whether the kink is in the residuals, and so needs less rounding as they shrink.
    narrows: bool = False
    convex: bool = True
    n_parameters: int = 0
    #: Each feature has a column for each output. Softmax couples them.
    n_outputs: int = 1
    softmax: bool = False
    #: The features of each text column that has over `MANY_LEVELS` in `sparsity`.
    many_levels: tuple[Indices, ...] = ()
    #: The Hessian of a quadratic of one output, without the ridge, if it is known.
    gram: Floats | None = None
    #: An objective below this is zero to rounding, where the null objective gives no scale.
    resolution: float = 0.0
    #: Where this rank's arrays are; the one field that may differ between ranks.
    device: Device = HOST

    @property
    def lead(self) -> int:
        """How many entries each output has before its coefficients: parameters and an intercept."""
        return self.n_parameters + (len(self.null_theta) > self.n_parameters)

    @cached_property
    def by_feature(self) -> Sparsity:
        """`sparsity` with one column for each feature, whatever the outputs."""
        q, own = self.n_outputs, self.sparsity
        if q == 1:
            return own
        box = None if own.box is None else own.box[:, ::q]
        linear = own.linear and own.linear.take(np.arange(0, len(own.columns), q))
        columns = own.columns[::q] // q
        return replace(own, columns=columns, starts=own.starts // q, box=box, linear=linear)

    def ridge_in_theta(self, columns: Indices) -> Floats:
        """The ridge on the intercepts that are variables, which is zero, and on these columns."""
        return np.concatenate([np.zeros(len(self.null_theta)), self.ridge[columns]])

    def in_user_units(self, columns: Indices, theta: Floats) -> tuple[Floats, Floats]:
        """Coefficients (features, outputs) and intercepts (outputs,) for theta on `columns`."""
        coef = np.zeros((len(self.ridge), 1))
        coef[columns, 0] = theta[len(self.null_theta) :]
        return coef, np.array([theta[: len(self.null_theta)].sum()])

    def parameters_of(self, theta: Floats) -> Floats | None:
        """The loss's own, as they are reported."""
        return None

    def internal(self, coef: Floats) -> Floats:
        """The user's coefficients (features, outputs) as a vector over `sparsity`."""
        return coef[self.sparsity.columns, 0]

    def support_of(self, coef: Floats | None) -> Indices:
        """The forced groups, and the largest nonzero ones of the user's coefficients, if any."""
        sparsity = self.sparsity
        if coef is None:
            return sparsity.ids[: sparsity.n_forced]
        vector = self.internal(coef)
        groups = sparsity.largest(vector)
        groups = groups[(groups < sparsity.n_forced) | (sparsity.lengths(vector)[groups] > 0)]
        if sparsity.parents is None:
            return groups
        closed = sparsity.with_parents(groups)
        return closed if len(closed) <= sparsity.k else sparsity.admitted(groups)

    def passes(self) -> float:
        """Entries of X that this rank has read, as a multiple of those it holds."""
        return 0.0

    def divergence(self) -> str | None:
        """What it would mean if the loss went flat at the answer; None if it cannot diverge."""
        return None

    def cautions(self, columns: Indices) -> list[str]:
        """Warnings about a model on these columns that hold however well it was fitted."""
        return []


@dataclass(frozen=True, eq=False, kw_only=True)
class Problem(ProblemSummary):
    """A loss on sharded rows.

    Solvers always see unit-variance columns; ``standardize=False`` changes only `ridge`. Every
    field but `local`, `features` and `clients` is the same on all ranks.
    """

    local: LocalObjective
    #: The design matrix under `local`, with one column for each feature whatever the outputs.
    features: Design
    #: Column j of the design is ``(X[:, j] - centre[j]) * factor[j]``; a constant has factor 0.
    centre: Floats
    factor: Floats
    #: What was subtracted from each output of y.
    level: Floats
    #: The ridge for ``l2 = 1``.
    ridge_shape: Floats
    #: Lower and upper bounds for each column of X, in the user's units.
    user_bounds: Floats | None
    #: A number for the client of each of this rank's rows; None if the rank is one client.
    clients: Indices | None = None
    #: If pairs follow the columns of X, the centres of those. A pair's own `centre` and `factor`
    #: are for the product of centred columns.
    pair_origin: Floats | None = None

    def with_l2(self, l2: float) -> "Problem":
        """The same problem under another ridge."""
        return replace(self, ridge=l2 * self.ridge_shape)

    def in_user_units(self, columns: Indices, theta: Floats) -> tuple[Floats, Floats]:
        lead, intercept = len(self.null_theta), self.level.copy()
        coef = np.zeros((len(self.factor), len(intercept)))
        coef.flat[columns] = theta[lead:]
        coef *= self.factor[:, None]
        if self.user_bounds is not None:  # undo the rounding of the change of units
            coef = np.clip(coef, *self.user_bounds[:, :, None])
        intercept[: lead - self.n_parameters] += theta[self.n_parameters : lead]
        if self.local.loss.separable:
            intercept -= self.centre @ coef
        if self.pair_origin is not None:
            rows = with_parents(len(self.pair_origin), np.unique(columns // len(intercept)))
            coef[rows], gain = recentred(rows, coef[rows], -self.pair_origin)
            intercept += gain * self.local.loss.separable
        self.local.loss.normalised(coef, intercept, self.bounds is not None)
        return coef, intercept

    def parameters_of(self, theta: Floats) -> Floats | None:
        return self.local.loss.reported(theta[: self.n_parameters])

    def means(self, features: Indices) -> Floats:
        """Their `centre`; but of a pair, that of its raw product."""
        means = self.centre[features]
        if (origin := self.pair_origin) is not None:
            left, right = parents_of(len(origin), features[pairs := features >= len(origin)])
            means[pairs] += origin[left] * origin[right]
        return means

    def about_centres(
        self, rows: Indices, coef: Floats, intercept: Floats
    ) -> tuple[Indices, Floats, Floats]:
        """Rows of the user's coefficients, and the intercepts, for pairs of centred columns."""
        if self.pair_origin is None:
            return rows, coef, intercept
        more = with_parents(len(self.pair_origin), rows)
        table = np.zeros((len(more), coef.shape[1]))
        table[more.searchsorted(rows)] = coef
        table, gain = recentred(more, table, self.pair_origin)
        return more, table, intercept - gain

    def internal(self, coef: Floats) -> Floats:
        columns = self.sparsity.columns
        return coef.ravel()[columns] / self.factor[columns // len(self.level)]

    def cautions(self, columns: Indices) -> list[str]:
        if self.pair_origin is None:
            return []
        p, features = len(self.pair_origin), columns // self.n_outputs
        distances = np.abs(self.pair_origin * self.factor[:p])
        left, right = parents_of(p, features[features >= p])
        if not (distances[left] * distances[right] > _FARTHEST_PAIR).any():
            return []
        return [
            "The columns of a chosen pair lie so far from zero, beside their spread, that rounding "
            "spoils their product and the predictions. Subtract their means, and fit again."
        ]

    def passes(self) -> float:
        reads = self.local.design.reads
        return reads.entries / max(1, reads.held)

    def divergence(self) -> str | None:
        loss = self.local.loss
        if not loss.may_diverge or self.ridge[self.sparsity.columns].all():
            return None
        if loss.classifies:
            return "separate the classes"
        if loss.separable:
            return "single out the zero counts"
        return "single out censored rows or put the events in order"
