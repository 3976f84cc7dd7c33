"""Choosing k and the ridge, by cross-validation or by a criterion."""

from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import numpy as np

from psfit.estimators.criteria import CRITERIA, Candidate, candidates, sample_size
from psfit.estimators.cross_validation import cross_validate
from psfit.estimators.folds import folds, looks_sorted
from psfit.estimators.paths import fit_paths, problem_for, rank_of, sizes_of, used_columns
from psfit.estimators.sizes import Sizes, require_sizes, sizes_for
from psfit.estimators.training import Training
from psfit.kernels.arrays import TIE, Floats, Indices
from psfit.problems.checks import require_choice, require_flag, require_integer, require_number
from psfit.problems.problem import Problem
from psfit.solvers.plan import PathPlan
from psfit.solvers.result import Compact, Status

#: How many single fits a choice costs at least.
FITS_IN_A_CHOICE = 10
# Numbers that were stored with four digits or more leave less than this share of the loss.
_ROUNDING = 1e-6
# The share of a time limit that is kept for the final path, or for the criterion.
_TIME_TO_FINISH = 1 / 3
# The share of the work that progress expects the folds to take.
_IN_FOLDS = 0.85
# A criterion turns on differences of 1 / n in the objective, which folds do not notice.
_CARE_FOR_CRITERIA, _CARE_AFTER_FOLDS = 3.0, 0.05
# Among the many default sizes, the lowest score is often a large model's by chance.
_MARGIN = 0.25
# Ridges from none to strong, for losses whose curvature is about 1 and for those of classes.
_RIDGES = (0.0, 0.003, 0.03, 0.1, 0.3, 1.0)
_CLASS_RIDGES = (1e-4, 1e-3, 0.01, 0.1)


@dataclass(frozen=True, kw_only=True, eq=False)
class Choice:
    """What to choose among, and how. `SparseRegressorCV` documents the arguments."""

    ks: Any = None
    l2s: Any = None
    cv: Any = 5
    criterion: Any = "cv"
    one_standard_error: bool = False
    scoring: Any = None
    shuffle: bool = False
    n_repeats: int = 1

    def __post_init__(self) -> None:
        require_sizes(self.ks)
        for l2 in self.ridges() or ():
            require_number("each of l2s", l2)
        if self.ridges() == []:
            raise ValueError("l2s must not be empty")
        if not callable(self.criterion):
            require_choice("criterion", self.criterion, ("cv", *CRITERIA))
        require_flag("one_standard_error", self.one_standard_error)
        require_flag("shuffle", self.shuffle)
        require_integer("n_repeats", self.n_repeats, least=1)
        for_folds = {"one_standard_error": self.one_standard_error, "scoring": self.scoring}
        for_folds |= {"shuffle": self.shuffle, "n_repeats": self.n_repeats > 1}
        if self.criterion != "cv" and (given := [name for name in for_folds if for_folds[name]]):
            raise ValueError(f"{given[0]} needs criterion='cv'")
        if self.n_shuffles and not isinstance(self.cv, Integral | None):
            raise ValueError("shuffle and n_repeats go with a number of folds, not with a splitter")
        if self.scoring is not None:
            from psfit.estimators.scoring import scorer_of

            scorer_of(self.scoring)

    @property
    def margin(self) -> float:
        """The standard errors by which a smaller k may be worse, and still win."""
        return 1.0 if self.one_standard_error else _MARGIN * (self.ks is None)

    @property
    def n_shuffles(self) -> int:
        """How many times folds are drawn at random."""
        return self.n_repeats if self.shuffle or self.n_repeats > 1 else 0

    @property
    def scorer_name(self) -> str | None:
        """None for the held-out loss."""
        return "score" if callable(self.scoring) else self.scoring

    def ridges(self) -> list[Any] | None:
        """`l2s` as a list."""
        if self.l2s is None:
            return None
        return list(self.l2s) if np.iterable(self.l2s) else [self.l2s]

    @property
    def name(self) -> str:
        """The criterion's."""
        return self.criterion if isinstance(self.criterion, str) else "custom"


@dataclass(frozen=True, eq=False)
class Validation:
    """The score of every candidate. Lower is better, and NaN cannot win."""

    #: "cv", "aic", "bic", "ebic" or "custom".
    criterion: str
    ks: Indices
    l2s: Floats
    #: Shape (l2s, ks).
    scores: Floats = field(repr=False)
    #: For cross-validation: the scores' standard errors, and the scores as (folds, l2s, ks).
    errors: Floats | None = field(default=None, repr=False)
    fold_scores: Floats | None = field(default=None, repr=False)
    #: The winner.
    k: int = 0
    l2: float = 0.0
    #: No subset of these sizes has a lower score. Only for least squares by AIC, BIC or EBIC.
    lower_bound: float | None = None
    #: The scorer's name, if the scores are minus its values and not the held-out loss.
    scoring: str | None = None
    #: The winner is the smallest k within this many standard errors of the lowest score.
    margin: float = 0.0
    #: The folds in each repeat, and the repeats, whether or not all were scored.
    _planned: tuple[int, int] | None = field(default=None, repr=False)


def in_words(found: Validation) -> str:
    """How k was chosen."""
    way = found.criterion.upper()
    if found.fold_scores is not None:
        done = len(found.fold_scores)
        n_folds, n_repeats = found._planned or (done, 1)
        way = f"{n_repeats} repeats of " * (n_repeats > 1) + f"{n_folds}-fold cross-validation"
        way = f"{done} of the folds of " * (done < n_folds * n_repeats) + way
        way += f" of {found.scoring}" if found.scoring else ""
    return f"k = {found.k} of {found.ks[0]} to {found.ks[-1]}, by {way}"


def choose(ready: Training, choice: Choice) -> tuple[Validation, Sizes, list[str]]:
    """The scores, the path on all rows under the winning ridge, and any warnings. Collective."""
    with ready.driver.catching_ctrl_c():
        return _chosen(ready, choice, ready.fold_groups)


def _chosen(ready: Training, choice: Choice, groups: Any) -> tuple[Validation, Sizes, list[str]]:
    comm, quick = ready.comm, ready.spec.loss.quadratic and ready.spec.bounds is None
    asked = sizes_for(ready, choice.ks, thinned=not quick, in_sample=choice.name != "cv")
    ks = sorted({min(k, ready.n_groups) for k in asked})
    l2s = sorted({float(l2) for l2 in choice.ridges() or _default_ridges(ready)})
    comm.require_same(
        {
            "ks": ks,
            "l2s": l2s,
            "criterion": choice.name,
            "one_standard_error": choice.margin,
            "scoring": choice.scorer_name,
            "shuffle and n_repeats": choice.n_shuffles,
        }
    )
    # Strong ridges come first, since they are the easiest to fit.
    plan, notes = PathPlan(ks, l2s[::-1], share=1 / len(l2s)), list[str]()
    validation = Validation(
        choice.name, np.array(ks), np.array(l2s), np.zeros(0), scoring=choice.scorer_name
    )
    if choice.name == "cv":
        with ready.driver.leaving(_TIME_TO_FINISH), ready.driver.course.part(share=_IN_FOLDS):
            splits = folds(ready, choice.cv, groups, choice.n_shuffles)
            by_fold, columns, notes = cross_validate(ready, plan, splits, choice.scoring)
        in_order = isinstance(choice.cv, Integral | None) and groups is None
        if in_order and not choice.n_shuffles and looks_sorted(ready, splits):
            notes.append(
                "The rows look sorted, so that the folds differ from each other and may mislead. "
                "Set shuffle=True. If the rows are a time series, pass a TimeSeriesSplit as cv."
            )
        by_fold, n_folds = by_fold[:, ::-1], len(splits) // choice.n_repeats
        with np.errstate(invalid="ignore"):
            # Repeats use the same rows again, so they do not shrink the error.
            errors = by_fold.std(axis=0) / np.sqrt(max(min(len(by_fold), n_folds) - 1, 1))
        validation = replace(
            validation,
            scores=by_fold.mean(axis=0),
            errors=errors,
            fold_scores=by_fold,
            _planned=(n_folds, choice.n_repeats),
        )
        problem = problem_for(ready, plan)
    else:
        with ready.driver.leaving(_TIME_TO_FINISH):
            n, penalties = _penalties(ready, choice, ks)
            plan = replace(plan, care=max(_CARE_FOR_CRITERIA / len(l2s), 1.0), penalties=penalties)
            paths = fit_paths(ready, plan, problem := problem_for(ready, plan))
        paths, columns = paths[::-1], used_columns([each for path in paths for each in path])
        ready.require_feasible(min((path[-1].result for path in paths), key=lambda r: r.objective))
        validation = replace(validation, scores=_by_criterion(ready, problem, choice, l2s, paths))
        bounds = [each.result.lower_bound or 0.0 for each in paths[0]]
        if penalties and l2s == [0.0] and min(bounds) > 0:
            least = n * float(np.min(np.log(2 * np.array(bounds)) + penalties))
            validation = replace(validation, lower_bound=least)
    constant_but_forced = ready.n_forced - problem.sparsity.n_forced
    smallest = ks[int(np.isfinite(validation.scores).any(axis=0).argmax())]  # that is feasible
    beyond = validation.ks > max(rank_of(ready, problem, columns) + constant_but_forced, smallest)
    validation.scores[:, beyond] = np.nan
    with comm.agreed():
        validation = _with_winner(validation, choice.margin) if comm.rank == 0 else validation
    validation = comm.broadcast(validation)

    if choice.name == "cv":
        last = PathPlan(ks, [validation.l2], care=_CARE_AFTER_FOLDS)
        path = _final_path(ready, last, problem, validation.k)
    else:
        path = paths[l2s.index(validation.l2)]
    exact = _ROUNDING * problem.null_objective
    first = next((ks[i] for i, each in enumerate(path) if each.result.objective <= exact), None)
    if choice.name != "cv" and first is not None and first < validation.k:
        notes.append(
            f"k = {first} already fits almost exactly, so the larger k = {validation.k} may only "
            "fit the rounding of the data. If so, set k yourself."
        )
    notes += _at_an_edge(validation)
    if choice.ks is None and validation.k == ks[-1] < ready.n_groups:
        notes.append(f"The best k is {validation.k}, the largest tried; a larger may be better.")
    return validation, sizes_of(ready, problem, ks[: len(path)], validation.l2, path), notes


def _final_path(ready: Training, plan: PathPlan, problem: Problem, k: int) -> list[Compact]:
    """On all rows. After Ctrl-C it ends at the chosen k, and its search is short."""
    driver = ready.driver
    if not ready.comm.broadcast(driver.interrupted):
        return fit_paths(ready, plan, problem)[0]
    plan = replace(plan, ks=[each for each in plan.ks if each <= k], share=_CARE_AFTER_FOLDS)
    driver.interrupted = driver.timed_out = False
    path = fit_paths(ready, plan, problem_for(ready, plan))[0]
    driver.interrupted = True
    for each in path:
        if each.result.status == Status.TIME_LIMIT:
            each.result.status = Status.INTERRUPTED
    return path


def _at_an_edge(found: Validation) -> list[str]:
    """A warning if the ridge is an end of its grid, and clearly better than its neighbour."""
    row, last = found.l2s.tolist().index(found.l2), len(found.l2s) - 1
    if not (last and found.l2 and found.k and row in (0, last)):
        return []
    own, other = found.scores[row], found.scores[1 if row == 0 else -2]
    if np.isnan(other).all():
        return []
    margin = 2.0 if found.criterion in CRITERIA else 0.0
    if found.errors is not None:
        margin = found.errors[row, np.nanargmin(own)]
    if not np.nanmin(other) - np.nanmin(own) > margin:
        return []
    end, beyond = ("smallest", "smaller") if row == 0 else ("largest", "larger")
    return [f"The best ridge is {found.l2:g}, the {end} tried; a {beyond} may be better."]


def _default_ridges(ready: Training) -> tuple[float, ...]:
    loss, target = ready.spec.loss, ready.target
    if loss.classifies:
        return _CLASS_RIDGES
    if (curvature := loss.usual_curvature(target.y, target.weights, ready.comm)) is None:
        return _RIDGES if not loss.may_diverge else (1e-4, *_RIDGES[2:])
    scale = 10.0 ** round(np.log10(curvature))
    return tuple(scale * l2 for l2 in (1e-4, *_RIDGES[2:]))


def _penalties(ready: Training, choice: Choice, ks: list[int]) -> tuple[float, list[float] | None]:
    """n, and what each size adds to ``log(2 objective)`` if n times that is the criterion."""
    spec, n = ready.spec, sample_size(ready)
    plain = spec.groups is None and spec.bounds is None and not (spec.linear or spec.limits)
    if not (plain and choice.name in CRITERIA and spec.loss.quadratic and ready.target.y.ndim == 1):
        return n, None
    models = (Candidate(k, ready.n_groups, n, 0.0, 0.0, 0.0, k + spec.fit_intercept) for k in ks)
    return n, [CRITERIA[choice.name](model) / n for model in models]


def _by_criterion(
    ready: Training, problem: Problem, choice: Choice, l2s: list[float], paths: list[list[Compact]]
) -> Floats:
    criterion = CRITERIA.get(choice.name, choice.criterion)
    with ready.driver.phase("validation"):
        table = [candidates(ready, problem, l2, path) for l2, path in zip(l2s, paths, strict=True)]
    room = ready.count_rows() - 1
    with ready.comm.agreed():
        scores = np.array([[float(criterion(model)) for model in row] for row in table])
    # A model that leaves no residual degree of freedom fits anything.
    widest = [[np.count_nonzero(each.result.coef, axis=0).max() for each in path] for path in paths]
    full = np.array(widest) >= room
    full[:, 0] = False
    return np.where(np.isfinite(scores) & ~full, scores, np.nan)


def _with_winner(validation: Validation, margin: float) -> Validation:
    """The smallest k within `margin` standard errors of the best; in a tie, the strongest ridge."""
    scores = np.where(np.isnan(validation.scores), np.inf, validation.scores)
    if np.isinf(least := scores.min()):
        raise ValueError("no candidate has a finite score")
    slack = TIE * abs(least)
    if margin and validation.errors is not None:
        slack += margin * validation.errors.flat[scores.argmin()]
    column = int(np.argmax(scores.min(axis=0) <= least + slack))
    best = scores[:, column].min()
    row = np.flatnonzero(scores[:, column] <= best + TIE * abs(best))[-1]
    return replace(
        validation, k=int(validation.ks[column]), l2=float(validation.l2s[row]), margin=margin
    )
