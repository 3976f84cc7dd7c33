"""What the plots and summaries show, and that users' names stay text in them."""

from dataclasses import replace
from io import BytesIO
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import psfit
from psfit import plots
from psfit.estimators.selection import Validation
from tests.models import case

NAMES = ["$\\undefined$", "<script>x</script>", "_hidden", "bell\a"]


@pytest.fixture
def ax():
    figure = Figure()
    yield figure.subplots()
    figure.savefig(BytesIO())


@pytest.fixture(scope="module")
def fitted():
    data = case("squared", p=4)
    X = pd.DataFrame(data.X, columns=NAMES)
    return X, data.y, psfit.SparseRegressorCV(l2s=[0, 0.1]).fit(X, data.y)


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_the_path_is_drawn_in_standard_units(fitted, ax):
    X, _, model = fitted
    drawn = dict(zip(legend(plots.plot_path(model, ax=ax)), ax.lines[-4:], strict=True))
    assert set(drawn) == {*NAMES[:3], "bell\\x07"}
    assert_allclose(drawn["_hidden"].get_ydata(), model.path_.coefs[:, 2] * np.std(X["_hidden"]))
    assert ax.lines[0].get_xdata()[0] == model.k_


def test_a_path_of_classes_and_an_empty_one(ax):
    data = case("softmax")
    path = psfit.fit_path(data.estimator(2), data.X, data.y)
    assert min(line.get_ydata().min() for line in plots.plot_path(path, ax=ax).lines) == 0
    plots.plot_path(psfit.fit_path(data.estimator(0), data.X, data.y), ax=ax)


def test_the_validation_curve(fitted, ax):
    model = fitted[2]
    assert legend(plots.plot_validation(model, ax=ax))[:2] == ["l2 = 0", "l2 = 0.1"]
    assert_allclose([line.get_ydata() for line in ax.lines[:2]], model.validation_.scores)
    assert_allclose(ax.lines[2].get_xydata(), [[model.k_, model.validation_.scores.min()]])


@pytest.fixture(scope="module")
def wide():
    rng = np.random.default_rng(0)
    names = [f"$a long name that differs at the end {j}" for j in range(80)]
    X = pd.DataFrame(rng.normal(size=(60, 80)), columns=names)
    y = X.iloc[:, :5].sum(axis=1) + rng.normal(size=60)
    return X, psfit.fit_path(psfit.SparseRegressor(30, effort="low"), X, y)


def assert_apart(ax):
    ax.figure.draw_without_rendering()
    middles = sorted(ax.transData.transform([(0, y) for y in ax.get_yticks()])[:, 1])
    size = ax.get_yticklabels()[0].get_fontsize() * ax.figure.dpi / 72
    assert all(above - below >= size for below, above in pairwise(middles))


def test_a_wide_path_names_every_row_and_has_the_marked_model_on_top(wide, ax):
    X, path = wide
    labels = plots.plot_path(path, k=6, ax=ax).get_yticklabels()
    columns = [int(label.get_text().split()[-1]) for label in labels]
    expected = (path.coefs * X.std(ddof=0).to_numpy()).T[columns]
    assert_allclose(ax.collections[0].get_array().filled(0), expected)
    assert sorted(columns[:6]) == path.estimator(6).get_support(indices=True).tolist()
    assert [label.get_fontweight() == "bold" for label in labels] == [True] * 6 + [False] * 19
    assert ax.get_title("left") == f"25 of the {path.supports.any(0).sum()} features on the path"
    assert_apart(ax)


def test_the_style_of_a_path_can_be_chosen(wide, fitted, ax):
    assert len(legend(plots.plot_path(wide[1], style="lines", ax=ax))) == 10
    tiles = plots.plot_path(fitted[2], style="tiles", most=2, ax=Figure().subplots())
    assert len(tiles.get_yticklabels()) == 2
    for options in ({"style": "dots"}, {"most": 0}):
        with pytest.raises(ValueError, match=next(iter(options))):
            plots.plot_path(wide[1], **options)


def validation(by_fold, k):
    _, n_ridges, n_sizes = by_fold.shape
    errors = by_fold.std(axis=0, ddof=1) / np.sqrt(len(by_fold))
    grid = np.arange(n_sizes), np.arange(n_ridges, dtype=float)
    return Validation("cv", *grid, by_fold.mean(axis=0), errors, by_fold, k, n_ridges - 1.0)


def test_unlike_folds_and_an_overfit_ridge_do_not_hide_the_choice(ax):
    rng = np.random.default_rng(0)
    curves = np.array([[3, 4, 30, 200, np.nan], [3, 2.98, 2.95, 2.97, np.nan]])
    by_fold = curves + rng.normal(size=(5, 1, 1)) + rng.normal(size=(5, 2, 5)) / 200
    plots.plot_validation(found := validation(by_fold, 2), ax=ax)
    band = ax.collections[0].get_paths()[0].vertices
    differences = by_fold[:, 1, 0] - by_fold[:, 1, 2]
    assert np.ptp(band[band[:, 0] == 0, 1]) == pytest.approx(2 * differences.std(ddof=1) / 5**0.5)
    points = [(0, found.scores[place]) for place in ((1, 2), (1, 0), (0, 3))]
    chosen, empty, worst = (ax.transData - ax.transAxes).transform(points)[:, 1]
    assert 0 < chosen < empty - 0.05 < worst < 1
    assert_apart(ax)


@pytest.mark.parametrize("scores", [[1.0], [1.0, 1.0], [1.0, 1.1, 90.0], [np.nan, 1.0, np.nan]])
def test_a_flat_or_lone_score(scores, ax):
    found = validation(np.tile(scores, (3, 1, 1)), int(np.nanargmin(scores)))
    low, high = plots.plot_validation(found, ax=ax).get_ylim()
    assert low < 1 <= np.nanmax(scores) < high


def test_the_one_standard_error_rule_is_drawn(ax):
    found = replace(validation(np.array([[[3, 1.1, 1]], [[4, 2.1, 2]]]), 1), margin=1.0)
    assert legend(plots.plot_validation(found, ax=ax))[-1] == "one-standard-error rule"
    assert_allclose(ax.lines[-1].get_ydata(), 2.0)


def test_a_proof_is_drawn_with_its_bound(fitted, ax):
    model = psfit.SparseRegressor(2, solver="exact").fit(*fitted[:2])
    assert legend(plots.plot_convergence(model, ax=ax))[-1] == "lower bound"
    assert ax.lines[-1].get_ydata()[-1] == model.result_.lower_bound


def test_convergence(fitted, ax):
    model = psfit.SparseRegressor(2, solver="bicadmm").fit(*fitted[:2])
    line = plots.plot_convergence(model, ax=ax).lines[0]
    assert line.get_ydata()[-1] == pytest.approx(model.result_.objective)
    plots.plot_convergence(model.result_, residuals=True, ax=ax)
    assert legend(ax) == ["consensus", "dual", "bilinear"]
    with pytest.raises(ValueError, match="no such history"):
        plots.plot_convergence(fitted[2], ax=ax)
    with pytest.raises(TypeError, match="needs a fitted CV estimator, not SparseRegressor"):
        plots.plot_validation(model, ax=ax)


def test_stability(fitted, ax):
    found = psfit.selection_frequencies(psfit.SparseRegressor(3), *fitted[:2], n_subsamples=9)
    widths = [bar.get_width() for bar in plots.plot_stability(found, ax=ax).patches]
    assert_allclose(widths, np.sort(found.frequencies[found.frequencies > 0]))


def test_summaries_keep_names_as_text(fitted):
    X, y, tuned = fitted
    model = psfit.SparseRegressor(4).fit(X, y)
    stability = psfit.selection_frequencies(model, X, y, n_subsamples=2)
    for shown in (model.summary(), tuned.path_, stability):
        assert "&lt;script&gt;" in shown._repr_html_()
        assert "<script>" not in shown._repr_html_()
        assert "bell\\x07" in str(shown)
    assert f"{model.coef_[2]:.6g}" in str(model.summary())
    for text in (str(model.result_), model.result_._repr_html_()):
        assert f"{model.result_.objective:.8g}" in text
        assert "optimal" in text


@pytest.mark.parametrize(
    ("scoring", "sign", "label"),
    [("r2", -1, "held-out r2"), ("neg_mean_absolute_error", 1, "held-out mean absolute error")],
)
def test_a_scorer_is_drawn_in_its_own_terms(fitted, ax, scoring, sign, label):
    model = psfit.SparseRegressorCV(l2s=0, scoring=scoring).fit(*fitted[:2])
    assert plots.plot_validation(model, ax=ax).get_ylabel().startswith(label)
    assert_allclose(ax.lines[0].get_ydata(), sign * model.validation_.scores[0])
    assert ax.lines[1].get_ydata()[0] > 0
