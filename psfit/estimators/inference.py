"""P-values and intervals that stay valid after selection, by repeated sample splitting."""

from dataclasses import dataclass

import numpy as np

from psfit.estimators.aggregation import Splits
from psfit.estimators.dealing import dealt
from psfit.estimators.folds import subsamples
from psfit.estimators.selection import Choice
from psfit.estimators.splitting import Split, tested
from psfit.estimators.training import Training
from psfit.estimators.wald import require_testable
from psfit.kernels.arrays import Floats, Indices
from psfit.problems.checks import require_integer, require_number
from psfit.solvers.summary import Summarised, Summary

# A table has all findings, and this many more rows.
_OTHERS_SHOWN = 20


@dataclass(frozen=True, kw_only=True)
class Splitting:
    """How to split, and the level. `psfit.infer` documents the arguments."""

    n_splits: int = 50
    fraction: float = 0.5
    alpha: float = 0.05

    def __post_init__(self) -> None:
        require_integer("n_splits", self.n_splits, least=1)
        for name in ("fraction", "alpha"):
            require_number(name, value := getattr(self, name), positive=True)
            if value >= 1:
                raise ValueError(f"{name} must be below 1, not {value!r}")


@dataclass(frozen=True, eq=False, repr=False)
class Inference(Summarised):
    """From `psfit.infer`. Each array but `names` has the shape of the estimator's `coef_`.

    Attributes
    ----------
    p_values : array
        For the hypothesis that a coefficient is zero. They are adjusted for all features together.
    lower, upper : arrays
        Intervals that all hold at once with the chance ``1 - alpha``. One leaves out zero if its
        p-value is below `alpha`. It is infinite if few splits could test its feature.
    estimates : array
        The median of the splits' unpenalised estimates; NaN if there is none.
    frequencies : array
        The share of the splits that chose each.
    names : array of shape (n_coefficients,)
        As the estimator's `coef_names_`.
    alpha : float
    n_splits : int
    """

    p_values: Floats
    lower: Floats
    upper: Floats
    estimates: Floats
    frequencies: Floats
    names: np.ndarray
    alpha: float
    n_splits: int
    #: The classes or outputs, if there are several; and the standard deviations of the columns.
    _outputs: list[str] | None
    _spreads: Floats

    def summary(self) -> Summary:
        """The findings, and the other coefficients that have an interval."""
        order = self._ranked()
        n_found = np.count_nonzero(self.p_values < self.alpha)
        rows = [
            [
                self._label(place),
                *(f"{each.flat[place]:.4g}" for each in (self.estimates, self.lower, self.upper)),
                f"{p:.2g}" if (p := self.p_values.flat[place]) >= 1e-16 else "<1e-16",
                f"{self.frequencies.flat[place]:.0%}",
            ]
            for place in order[: n_found + _OTHERS_SHOWN]
        ]
        title = (
            f"{n_found} of {self.p_values.size:,} coefficients have p < {self.alpha:g} after "
            f"selection, by {self.n_splits} splits of the rows"
        )
        facts = {"intervals": f"all hold at once with {100 * (1 - self.alpha):g}% confidence"}
        facts["chosen"] = "the share of the splits that chose the feature"
        if rest := self.p_values.size - len(rows):
            facts["not shown"] = f"{rest:,} without evidence of an effect"
        return Summary(title, ["feature", "estimate", "lower", "upper", "p", "chosen"], rows, facts)

    def _ranked(self) -> Indices:
        """Flat positions of the coefficients with an interval: by p-value, and then by use."""
        order = np.lexsort((-self.frequencies.ravel(), self.p_values.ravel()))
        return order[np.isfinite(self.upper - self.lower).ravel()[order]]

    def _label(self, place: int) -> str:
        output, column = divmod(int(place), len(self.names))
        return self.names[column] + (f" ({self._outputs[output]})" if self._outputs else "")


def inference_of(
    ready: Training, splitting: Splitting, choice: Choice | None = None
) -> tuple[Inference, list[str]]:
    """With any warnings. Each split makes the `choice`, or takes the settings' k. Collective."""
    comm, driver, count, fraction = ready.comm, ready.driver, splitting.n_splits, splitting.fraction
    require_testable(ready)
    comm.require_same(vars(splitting))
    splits = list[Split | None]()

    def split(own: Training, index: int, first: Floats) -> Split | None:
        return tested(own, choice, f"split {index} of {fraction!r}", first)

    def enough() -> bool:
        return bool(splits) and driver.expired()

    items = zip(subsamples(ready, count, fraction))
    driver.course.begin_anew()
    with driver.catching_ctrl_c():
        for found, cut in dealt(ready, split, items, enough, name="split", total=count):
            if not (cut and splits):
                splits.append(found)
    fitted = [each for each in splits if each]
    with comm.agreed():
        if not fitted:
            raise ValueError("no split has rows of every class, or an event, in both its parts")
    report, at_odds = _report(ready, fitted, len(splits), splitting.alpha)
    notes = _warnings(fitted, len(splits), [report._label(place) for place in at_odds])
    if len(splits) < count:
        cause = "Ctrl-C" if comm.broadcast(driver.interrupted) else "The time limit"
        notes.append(f"{cause} ended the inference after {len(splits)} of {count} splits.")
    return report, notes


def _report(
    ready: Training, fitted: list[Split], count: int, alpha: float
) -> tuple[Inference, Indices]:
    """From those of `count` splits that were fitted; and the flat positions that they dispute."""
    target, encoding = ready.target, ready.encoding
    q = len(target.y) if target.y.ndim > 1 else 1
    places, n_chosen = np.unique(np.concatenate([s.places for s in fitted]), return_counts=True)
    estimates, spreads = np.zeros((2, count, len(places)))
    errors, (df, n_tested) = np.full(estimates.shape, np.inf), np.ones((2, count, 1))
    for row, split in enumerate(fitted):
        known = np.isfinite(split.errors)
        own = np.searchsorted(places, split.places[known])
        estimates[row, own], errors[row, own] = split.estimates[known], split.errors[known]
        spreads[row, own], df[row] = split.spreads[known], split.df
        n_tested[row] = max(len(known), 1)
    splits = Splits(estimates, errors, df, n_tested)
    p_values, (lower, upper) = splits.p_values(), splits.intervals(alpha)
    if (at_odds := splits.disagree(lower, upper, alpha)).any():
        lower[at_odds], upper[at_odds] = (each[at_odds] for each in splits.hull(alpha))
        p_values[at_odds & (lower <= 0) & (upper >= 0)] = 1.0
    flat = places % q * encoding.n_reported + places // q
    plain = target.classes is None and target.outputs is None

    def like_coef(values: Floats, otherwise: float) -> Floats:
        whole = np.full((q, encoding.n_reported), otherwise)
        whole.flat[flat] = values
        return whole[0] if plain else whole

    def median(values: Floats) -> Floats:
        return np.ma.median(np.ma.array(values, mask=np.isinf(errors)), axis=0).filled(np.nan)

    report = Inference(
        p_values=like_coef(p_values, 1.0),
        lower=like_coef(lower, -np.inf),
        upper=like_coef(upper, np.inf),
        estimates=like_coef(median(estimates), np.nan),
        frequencies=like_coef(n_chosen / count, 0.0),
        names=np.array([encoding.name_of(j) for j in range(encoding.n_reported)], dtype=object),
        alpha=float(alpha),
        n_splits=count,
        _outputs=None if q == 1 else target.outputs or list(map(str, np.asarray(target.classes))),
        _spreads=like_coef(median(spreads), np.nan),
    )
    return report, flat[at_odds]


def _warnings(fitted: list[Split], count: int, disputed: list[str]) -> list[str]:
    notes = []
    if sum(split.missed for split in fitted) > count / 2:
        notes.append(
            "Most splits left out a feature with a clear effect, which can make the p-values and "
            "intervals of the others wrong. Raise k."
        )
    if disputed:
        notes.append(
            f"The estimates of {', '.join(disputed[:5])}{', ...' * (len(disputed) > 5)} depend on "
            "which other features a split chose, so their intervals span all of them. Raise k."
        )
    blind = sum(len(split.errors) > 0 and np.isinf(split.errors).all() for split in fitted)
    if (idle := count - len(fitted) + blind) > count / 2:
        notes.append(
            f"{idle} of {count} splits could test nothing, for lack of rows, of a class or of "
            "events. Lower k or fraction."
        )
    return notes
