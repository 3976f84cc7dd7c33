"""Paths, the choice of k, and selection frequencies."""

import pickle

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GroupKFold, KFold, StratifiedKFold, TimeSeriesSplit

from psfit import (
    Grid,
    SparseClassifierCV,
    SparseCoxCV,
    SparseRegressor,
    SparseRegressorCV,
    fit_path,
    run_agents,
    selection_frequencies,
)
from psfit.estimators import cross_validation
from psfit.problems.synthetic import planted
from psfit.solvers import BiCADMM
from tests.models import KINDS, SURVIVAL, case, enumerated, loss_of, random_options
from tests.truth import assert_same_model, estimator, problem

ALL = slice(None)


def tuned_like(model, **settings):
    kinds = {"Regressor": SparseRegressorCV, "Classifier": SparseClassifierCV, "Cox": SparseCoxCV}
    tuned, own = kinds[type(model).__name__.removeprefix("Sparse")](), model.get_params()
    return tuned.set_params(
        **{name: own[name] for name in own.keys() & tuned.get_params()} | settings
    )


@pytest.mark.parametrize(("seed", "kind"), list(enumerate(KINDS)))
def test_every_size_of_a_path_is_the_enumerated_optimum(kind, seed):
    data, options = case(kind, p=7, seed=seed), random_options(seed, 7)
    path = fit_path(data.estimator(**options), **data.rows(ALL), ks=[4, 1, 2, 3])
    best = [enumerated(data, **options | {"k": k}) for k in path.ks]
    assert_allclose(path.objectives, best, rtol=1e-7)
    assert_same_model(path.estimator(2), data.fit(**options | {"k": 2}), 1e-6)


def test_the_hitters_path(dataset):
    X, y = dataset("hitters")
    path = fit_path(SparseRegressor(19), X, y)
    singles = [SparseRegressor(k).fit(X, y) for k in range(20)]
    assert_array_equal(path.supports, [model.support_ for model in singles])
    assert_allclose(path.coefs, [model.coef_ for model in singles], rtol=1e-8)
    assert_allclose(path.intercepts, [model.intercept_ for model in singles], rtol=1e-8)


@pytest.mark.parametrize("form", [np.asarray, sparse.csc_array])
def test_a_path_shares_its_passes_and_matches_single_fits(loss, form):
    X, y = problem(loss, n=1500, p=800, k=8)
    X = form(X * (np.abs(X) > 1))
    path = fit_path(estimator(loss, 16), X, y)
    singles = [estimator(loss, k, effort="low").fit(X, y).result_ for k in (1, 4, 8, 12, 16)]
    assert (path.objectives[[1, 4, 8, 12, 16]] <= [1.002 * fit.objective for fit in singles]).all()
    assert path.estimator(16).result_.passes < 4 * singles[-1].passes


@pytest.mark.parametrize(
    "settings", [{}, {"time_limit": 1e-9}, {"solver": "tracking"}, {"solver": BiCADMM.bare()}]
)
def test_no_size_is_worse_than_a_smaller_one(loss, settings):
    X, y = problem(loss, n=15, p=22, correlation=0.9)
    ks = range(1, 21, 6 if "solver" in settings else 1)
    path = fit_path(estimator(loss, 1, l2=0.01, effort="low", **settings), X, y, ks)
    assert (np.diff(path.objectives) <= 1e-12).all()
    assert (path.supports.sum(axis=1) > 0).all()
    assert (path.supports.sum(axis=1) <= ks).all()


@pytest.mark.parametrize("kind", ["squared", "outputs", "poisson", "softmax", "hinge", "efron"])
@pytest.mark.filterwarnings("ignore:The best ridge")
def test_scores_equal_separate_fits_of_each_fold(kind):
    data, folds = (
        case(kind, n=75, p=5, true=2, weighted=True),
        KFold(3, shuffle=True, random_state=0),
    )
    tuned = tuned_like(data.estimator(1), ks=[1, 3], l2s=[0.02, 0.3], cv=folds, effort="high")
    tuned.fit(**data.rows(ALL))
    w, offset = data.by_row["sample_weight"], data.by_row.get("offset", np.zeros(75))[:, None]
    for fold, (train, test) in enumerate(folds.split(data.X)):
        for row, column in np.ndindex(2, 2):
            model = data.estimator([1, 3][column], l2=[0.02, 0.3][row]).fit(**data.rows(train))
            eta = (data.X @ model.coef_.T + model.intercept_).reshape(75, -1) + offset
            if kind in SURVIVAL:
                part = type(data)(
                    kind, data.X[train], data.y[train], {"strata": data.by_row["strata"][train]}
                )
                expected = loss_of(data, eta, w)[0] - loss_of(part, eta[train], w[train])[0]
            else:
                expected = loss_of(data, eta, w * np.isin(np.arange(75), test))[0]
            found = tuned.validation_.fold_scores[fold, row, column]
            assert found == pytest.approx(expected / w[test].sum(), rel=1e-4)
    assert_same_model(tuned, data.fit(tuned.k_, l2=tuned.l2_), 1e-6)


@pytest.mark.parametrize(
    "tuned",
    [
        SparseRegressorCV(),
        SparseRegressorCV(loss="huber"),
        SparseClassifierCV(class_weight="balanced"),
    ],
)
def test_nothing_from_a_held_out_fold_reaches_its_fit(monkeypatch, tuned):
    X, y = problem("logistic", n=1300, p=900)
    y, fitted = y if hasattr(tuned, "class_weight") else y + X[:, 0], []

    def spy(ready, problem, results, *rows, score=cross_validation._held_out_losses):
        fitted.append([models.coef for models in results])
        return score(ready, problem, results, *rows)

    monkeypatch.setattr(cross_validation, "_held_out_losses", spy)
    tuned.set_params(
        ks=[2, 5], l2s=0.1, effort="low", cv=[(np.arange(1000), np.arange(1000, 1300))]
    )
    tuned.fit(X, y)
    X[1000:], y[1000:] = 50 * X[1000:] + 7, 1
    tuned.fit(X, y)
    assert_array_equal(*fitted)


@pytest.mark.parametrize(
    ("kind", "cv"),
    [
        ("squared", 4),
        ("squared", GroupKFold(3)),
        ("squared", TimeSeriesSplit(3)),
        ("softmax", 3),
        ("logistic", StratifiedKFold(3, shuffle=True, random_state=1)),
        ("efron", 3),
        ("softmax", "ebic"),
        ("efron", "aic"),
    ],
)
@pytest.mark.parametrize("per_node", [1, 2])
@pytest.mark.filterwarnings("ignore:The best ridge")
def test_folds_follow_the_global_order_of_rows(kind, cv, per_node):
    data = case(kind, n=70, p=5, true=2)
    data.by_row |= {"groups": np.arange(70) % 7} if isinstance(cv, GroupKFold) else {}
    settings = {"criterion" if isinstance(cv, str) else "cv": cv, "l2s": [0.01, 0.1], "ks": 3}
    alone = tuned_like(data.estimator(1), effort="low", **settings).fit(**data.rows(ALL))

    def agent(comm):
        grid = Grid(comm, ranks_per_node=per_node)
        rows = slice(*[0, 11, 70, 70, 70][grid.position[0] :][:2])
        own = data.rows(rows) | {"X": data.X[rows, grid.block(70, 5)[1]]}
        return clone(alone).set_params(comm=grid).fit(**own)

    model = run_agents(2 + per_node, agent)[-1]
    assert_allclose(model.validation_.scores, alone.validation_.scores, rtol=1e-6)
    assert_same_model(model, alone, 1e-6)


def test_the_true_size_is_found_and_one_standard_error_takes_no_more():
    data = planted(300, 30, 4, snr=3)
    best, simple = (
        SparseRegressorCV(one_standard_error=rule).fit(data.X, data.y) for rule in (False, True)
    )
    scores, errors = best.validation_.scores, best.validation_.errors
    within = np.flatnonzero(scores.min(axis=0) <= scores.min() + errors.flat[scores.argmin()])
    assert simple.k_ == within[0] == 4 <= best.k_
    assert_array_equal(simple.support_, data.coef != 0)
    copy = pickle.loads(pickle.dumps(simple))
    assert_array_equal(copy.path_.estimator(4).predict(data.X), simple.predict(data.X))


def test_noisy_wide_data_gets_real_shrinkage():
    draws = (planted(60, 300, 30, snr=0.7, correlation=0.9, seed=seed) for seed in range(7))
    ridges = [SparseRegressorCV(ks=12, effort="low").fit(data.X, data.y).l2_ for data in draws]
    assert min(ridges) >= 0.03
    assert np.median(ridges) >= 0.3


@pytest.mark.parametrize("kind", ["squared", "poisson", "logistic"])
def test_criteria_equal_statsmodels_up_to_a_constant(kind):
    data = case(kind, n=150, extras=False)
    families = {"poisson": sm.families.Poisson(), "logistic": sm.families.Binomial()}
    for name in ("aic", "bic", "ebic"):
        tuned = tuned_like(data.estimator(1), l2s=0, criterion=name, effort="low").fit(
            data.X, data.y
        )
        designs = (sm.add_constant(data.X[:, support]) for support in tuned.path_.supports[1:])
        fits = [sm.GLM(data.y, design, families.get(kind)).fit() for design in designs]
        expected = np.array([fit.aic if name == "aic" else fit.bic_llf for fit in fits])
        expected += 2 * np.log(special.comb(8, np.arange(1, 9))) * (name == "ebic")
        assert_allclose(np.diff(tuned.validation_.scores[0, 1:]), np.diff(expected), atol=1e-6)


def test_a_callable_criterion_sees_the_effective_degrees_of_freedom():
    data, seen = case("squared"), []
    tuned = SparseRegressorCV(l2s=0.5, criterion=lambda m: seen.append(m) or abs(m.size - 3))
    assert tuned.fit(data.X, data.y).k_ == 3
    spectrum = np.linalg.eigvalsh(np.corrcoef(data.X.T))
    assert seen[-1].df == pytest.approx(1 + np.sum(spectrum / (spectrum + 0.5)))
    assert seen[3].loss == pytest.approx(np.mean((tuned.predict(data.X) - data.y) ** 2) / 2)


@pytest.mark.parametrize("criterion", ["cv", "aic", "bic", "ebic", lambda model: -model.size])
@pytest.mark.parametrize(("n", "rank"), [(50, 3), (8, 7)])
def test_no_size_beyond_the_rank_is_rewarded(criterion, n, rank):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, rank)) @ rng.normal(size=(rank, 14))
    tuned = SparseRegressorCV(ks=14, criterion=criterion, cv=4, effort="low")
    tuned.fit(X, X.sum(axis=1) + 0.1 * rng.normal(size=n))
    assert tuned.k_ <= min(rank, n - 1 - (criterion != "cv"))
    assert np.isnan(tuned.validation_.scores[:, rank + 1 :]).all()


@pytest.mark.parametrize("shape", [(40, 500), (100, 1000)])
def test_ebic_finds_little_in_wide_noise(shape):
    rng = np.random.default_rng(0)
    tuned = SparseRegressorCV(criterion="ebic", effort="low")
    assert tuned.fit(rng.normal(size=shape), rng.normal(size=shape[0])).k_ <= 1


def test_groups_that_fill_the_rows_cannot_win():
    rng = np.random.default_rng(0)
    tuned = SparseRegressorCV(ks=7, l2s=0, criterion="bic", feature_groups=np.arange(100) // 10)
    tuned.fit(rng.normal(size=(50, 100)), rng.normal(size=50))
    assert np.isnan(tuned.validation_.scores[0]).tolist() == [False] * 5 + [True] * 3


def test_a_size_above_the_features_is_the_full_model():
    data = planted(200, 7, 7)
    assert SparseRegressorCV(ks=[2, 5, 10]).fit(data.X, data.y).k_ == 7


def test_groups_keep_together_under_a_number_of_folds():
    (X, y), groups = problem("squared", p=4), np.arange(120) % 7
    fits = (SparseRegressorCV(cv=cv).fit(X, y, groups=groups) for cv in (3, GroupKFold(3)))
    assert_array_equal(*(fit.validation_.scores for fit in fits))


def test_the_time_limit_stops_further_folds():
    with pytest.warns(ConvergenceWarning, match="after 1 of 5 folds"):
        model = SparseRegressorCV(time_limit=1e-9).fit(*problem("squared"))
    assert model.result_.status == "time_limit"


def test_folds_that_differ_between_ranks_are_refused():
    def agent(comm):
        with pytest.raises(ValueError, match="rank 1: cv must be the same"):
            SparseRegressorCV(cv=[3, KFold(3)][comm.rank], comm=comm).fit(*problem("squared"))

    run_agents(2, agent)


def test_a_candidate_without_a_score_in_one_fold_never_wins(monkeypatch):
    data, folds = planted(200, 6, 2), iter(range(5))

    def flawed(*arguments, score=cross_validation._held_out_losses):
        scores = score(*arguments)
        scores[2] = np.nan if next(folds) == 3 else 0.0
        return scores

    monkeypatch.setattr(cross_validation, "_held_out_losses", flawed)
    assert SparseRegressorCV(l2s=0).fit(data.X, data.y).k_ != 2


def test_folds_that_cannot_be_scored_are_left_out():
    X, y = problem("logistic", n=60, p=4, k=2)
    tuned, weights = SparseClassifierCV(cv=KFold(3), l2s=0.1), np.arange(60) >= 20
    with pytest.warns(ConvergenceWarning, match="1 of 3 folds were left out"):
        assert len(tuned.fit(X, y, weights).validation_.fold_scores) == 2
    with pytest.raises(ValueError, match="none of the 2 folds can be scored"):
        tuned.set_params(cv=KFold(2)).fit(X, np.arange(60) < 30)
    assert tuned.validation_.fold_scores.shape[0] == 2  # the earlier fit is whole


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ks": []}, "ks must not be empty"),
        ({"ks": [1.5]}, "each of ks"),
        ({"ks": [0, 2], "include": [1]}, "include forces 1 features, but k is only 0"),
        ({"l2s": [-1]}, "each of l2s"),
        ({"criterion": "cp"}, "criterion must be one of"),
        ({"criterion": lambda model: np.nan}, "no candidate has a finite score"),
        ({"criterion": "bic", "one_standard_error": True}, "needs criterion='cv'"),
        ({"cv": 500}, "240 rows cannot be split into these folds"),
        ({"cv": [([0, 1], [999])]}, "cannot be split into these folds"),
    ],
)
def test_bad_settings_are_named_on_every_rank(settings, message):
    def agent(comm):
        with pytest.raises(ValueError, match=message):
            SparseRegressorCV(comm=comm, **settings).fit(*problem("squared", p=4))

    run_agents(2, agent)


def test_selection_frequencies_tell_stable_features_on_any_ranks(loss):
    data = planted(400, 12, 2, loss=loss, correlation=0.3)
    model = estimator(loss, 3, effort="low")
    found = selection_frequencies(model, data.X, data.y, n_subsamples=12)
    assert_array_equal(found.frequencies == 1, data.coef != 0)
    assert found.frequencies.sum() == pytest.approx(3)
    assert not hasattr(model, "n_features_in_")

    def agent(comm):
        rows, own = slice(*[0, 77, 400][comm.rank :][:2]), clone(model).set_params(comm=comm)
        return selection_frequencies(own, data.X[rows], data.y[rows], n_subsamples=12)

    assert_array_equal(run_agents(2, agent)[1].frequencies, found.frequencies)
    with pytest.raises(TypeError, match="pass its best_estimator_"):
        selection_frequencies(SparseRegressorCV(), data.X, data.y)
