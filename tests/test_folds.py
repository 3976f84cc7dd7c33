"""How folds are drawn and scored, against scikit-learn's own cross-validation."""

import json
import signal
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import make_scorer, mean_poisson_deviance
from sklearn.model_selection import GroupKFold, KFold, StratifiedKFold, cross_val_score

import psfit
from psfit import SparseClassifier, SparseClassifierCV, SparseRegressor, SparseRegressorCV
from psfit.cli import main
from psfit.estimators import cross_validation

GRID = {"ks": [1, 2], "l2s": 0.01}


def rows(n=150, noise=1.0, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 6))
    return X, 3 + 2 * X[:, 0] - X[:, 1] + noise * rng.normal(size=n)


def own_score(estimator, X, y):
    return estimator.score(X, y)


@pytest.mark.parametrize(
    ("kind", "scoring"),
    [
        ("numbers", "neg_median_absolute_error"),
        ("outputs", "r2"),
        ("two", "roc_auc"),
        ("two", "neg_log_loss"),
        ("three", "f1_macro"),
        ("three", "roc_auc_ovr"),
        ("times", own_score),
    ],
)
def test_a_scorer_gives_what_it_gives_in_scikit_learn(kind, scoring):
    (X, y), cv = rows(), KFold(3)
    tuned, plain = SparseRegressorCV, SparseRegressor
    if kind == "outputs":
        y = np.c_[y, X[:, 0] - 7]
    elif kind == "times":
        y, tuned, plain = np.c_[np.exp(-y), X[:, 5] > -1], psfit.SparseCoxCV, psfit.SparseCox
    elif kind != "numbers":
        y = np.array(["low", "mid", "top"])[np.digitize(y, [3] if kind == "two" else [2, 4])]
        tuned, plain = SparseClassifierCV, SparseClassifier
    found = tuned(**GRID, cv=cv, scoring=scoring).fit(X, y)
    expected = [cross_val_score(plain(k, l2=0.01), X, y, cv=cv, scoring=scoring) for k in (1, 2)]
    np.testing.assert_allclose(-found.validation_.fold_scores[:, 0].T, expected, rtol=1e-4)
    assert "by 3-fold cross-validation of " in str(found.summary())
    assert found.k_ == 1 + np.argmax(np.mean(expected, axis=1))


def test_a_scorer_gets_offsets_and_weights():
    rng = np.random.default_rng(0)
    X, offset, weights = rows()[0], rng.uniform(0, 2, 150), rng.uniform(1, 3, 150)
    y = rng.poisson(np.exp(offset + X[:, 0] / 2))
    scorer = make_scorer(mean_poisson_deviance, greater_is_better=False)
    by_loss, by_scorer = (
        SparseRegressorCV(**GRID, loss="poisson", scoring=each).fit(X, y, weights, offset=offset)
        for each in (None, scorer)
    )
    np.testing.assert_allclose(by_scorer.validation_.scores, 2 * by_loss.validation_.scores)


@pytest.mark.parametrize("solver", ["auto", "bicadmm"])
def test_ranks_score_all_their_rows_together(solver):
    X, y = rows()
    settings = GRID | {"scoring": "roc_auc", "n_repeats": 2, "cv": 2, "solver": solver}
    alone = SparseClassifierCV(**settings).fit(X, y > 3)

    def agent(comm):
        own = slice(*[0, 40, 40, 150][comm.rank : comm.rank + 2])
        return SparseClassifierCV(**settings, comm=comm).fit(X[own], y[own] > 3).validation_

    for found in psfit.run_agents(3, agent):
        np.testing.assert_allclose(found.fold_scores, alone.validation_.fold_scores, atol=1e-9)


def test_shuffled_and_repeated_folds_are_scikit_learns():
    X, y = rows()
    repeated = SparseClassifierCV(**GRID, n_repeats=2, random_state=4).fit(X, y > 3).validation_
    for turn in range(2):
        cv = StratifiedKFold(5, shuffle=True, random_state=4 + turn)
        once = SparseClassifierCV(**GRID, cv=cv).fit(X, y > 3).validation_
        np.testing.assert_allclose(repeated.fold_scores[5 * turn :][:5], once.fold_scores, 1e-5)
    np.testing.assert_allclose(repeated.errors, repeated.fold_scores.std(axis=0) / 2)


def test_sorted_rows_get_a_warning_unless_they_are_shuffled():
    X, y = rows(noise=4)
    with pytest.warns(ConvergenceWarning, match="look sorted.*shuffle=True"):
        SparseRegressorCV(**GRID).fit(X[y.argsort()], np.sort(y))
    assert (
        not SparseRegressorCV(**GRID, shuffle=True).fit(X[y.argsort()], np.sort(y)).result_.warnings
    )
    assert not SparseRegressorCV(**GRID).fit(X, y).result_.warnings


def test_a_ridge_at_the_edge_of_its_grid_gets_a_warning():
    X, y = rows()
    with pytest.warns(ConvergenceWarning, match="ridge is 1, the smallest tried"):
        SparseRegressorCV(ks=3, l2s=[1, 10]).fit(X, y)
    X = np.random.default_rng(0).normal(size=(40, 30))
    with pytest.warns(ConvergenceWarning, match="ridge is 0.3, the largest tried"):
        SparseRegressorCV(ks=[30], l2s=[0, 0.3]).fit(X, y[:40])
    assert not SparseRegressorCV(ks=3, l2s=[0, 10]).fit(*rows()).result_.warnings


@contextmanager
def ctrl_c_after(n_folds, monkeypatch):
    fold, calls = cross_validation._fold, []

    def interrupted(*arguments):
        if len(calls) == n_folds:
            signal.raise_signal(signal.SIGINT)
        calls.append(fold(*arguments))
        return calls[-1]

    monkeypatch.setattr(cross_validation, "_fold", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)


def test_ctrl_c_keeps_the_best_model_so_far(monkeypatch):
    (X, y), words = rows(), "Ctrl-C ended the choice after 2 of 5 folds"
    with ctrl_c_after(2, monkeypatch), pytest.warns(ConvergenceWarning, match=words):
        model = SparseRegressorCV(l2s=0).fit(X, y)
    assert model.k_ >= 2
    np.testing.assert_allclose(model.coef_, SparseRegressor(model.k_).fit(X, y).coef_)


def test_the_command_keeps_groups_together(tmp_path, capsys):
    (X, y), sites = rows(), np.array([f"site {i % 15}" for i in range(150)])
    pd.DataFrame(X).add_prefix("x").assign(y=y, site=sites).to_csv(tmp_path / "a.csv", index=False)
    options = "--target y --fold-groups site --scoring r2 --max-k 2 --l2 0 --json"
    assert main(["fit", str(tmp_path / "a.csv"), *options.split()]) == 0
    cv = GroupKFold(5, shuffle=True, random_state=0)
    expected = cross_val_score(SparseRegressor(2), X, y, groups=sites, cv=cv).mean()
    assert json.loads(capsys.readouterr().out)["validation"]["scores"][0][-1] == pytest.approx(
        -expected
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"scoring": "nice"}, "get_scorer_names"),
        ({"scoring": "r2", "criterion": "bic"}, "scoring needs criterion='cv'"),
        ({"shuffle": True, "cv": KFold()}, "number of folds"),
        ({"n_repeats": 0}, "n_repeats must be"),
    ],
)
def test_bad_arguments_name_their_cause(arguments, words):
    with pytest.raises(ValueError, match=words):
        SparseRegressorCV(**arguments).fit(*rows())


def test_among_the_default_sizes_a_smaller_one_wins_by_a_margin():
    smaller = 0
    for seed in range(8):
        found, strict = (
            SparseRegressorCV(ks=ks, l2s=0).fit(*rows(noise=3, seed=seed)).validation_
            for ks in (None, 6)
        )
        scores, best = strict.scores[0], strict.scores.argmin()
        assert strict.k == best
        assert found.k == np.argmax(scores <= scores[best] + strict.errors[0, best] / 4)
        smaller += found.k < strict.k
    assert smaller


@pytest.fixture
def table(tmp_path):
    X, y = rows()
    frame = pd.DataFrame(X).add_prefix("x").assign(y=np.exp(y / 4), seen=1 * (X[:, 5] > -1))
    frame.to_csv(tmp_path / "a.csv", index=False)
    return str(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--target y --scoring roc_auc", "'roc_auc' does not suit this model"),
        ("--target y --scoring accuracy", "'accuracy' does not suit this model"),
        ("--target seen --loss hinge --scoring neg_log_loss", "predict_proba"),
        ("--target y --event seen --scoring roc_auc", "use 'concordance'"),
        ("--target x0 --sample-weight y --scoring neg_max_error", "takes no sample_weight"),
    ],
)
def test_a_scorer_that_does_not_suit_is_bad_input(table, capsys, options, words):
    assert main(["fit", table, "--max-k", "1", "--l2", "0.1", *options.split()]) == 2
    assert words in capsys.readouterr().err


def test_a_scoring_function_must_take_any_weights():
    with pytest.raises(ValueError, match="scoring function takes no sample_weight"):
        SparseRegressorCV(**GRID, scoring=own_score).fit(*rows(), np.arange(150.0))


def test_repeats_that_are_cut_short_have_the_errors_of_those_that_were_done(monkeypatch):
    whole = SparseRegressorCV(**GRID, n_repeats=2).fit(*rows())
    with ctrl_c_after(10, monkeypatch), pytest.warns(ConvergenceWarning, match="10 of 50 folds"):
        cut = SparseRegressorCV(**GRID, n_repeats=10).fit(*rows())
    np.testing.assert_allclose(cut.validation_.errors, whole.validation_.errors)
    assert "by 2 repeats of 5-fold cross-validation" in str(whole.summary())
    assert "by 10 of the folds of 10 repeats of 5-fold" in str(cut.summary())


def test_the_command_checks_nothing_after_ctrl_c(table, capsys, monkeypatch):
    options = "--target y --l2 0 --infer --stability 5 --n-best 2 --json"
    with ctrl_c_after(2, monkeypatch):
        assert main(["fit", table, *options.split()]) == 0
    printed = capsys.readouterr()
    assert not json.loads(printed.out).keys() & {"inference", "stability", "best_subsets"}
    assert "the model was not checked" in printed.err
