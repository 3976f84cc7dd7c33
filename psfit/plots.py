"""Pictures of fits. Each draws on `ax`, or on a new figure, and returns the axes."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from psfit.estimators.paths import used_columns
from psfit.estimators.ranking import Ranking
from psfit.estimators.selection import Validation
from psfit.estimators.sizes import Sizes
from psfit.estimators.stability import Stability
from psfit.solvers.result import Result
from psfit.text import printable

__all__ = [
    "plot_best_subsets",
    "plot_convergence",
    "plot_path",
    "plot_stability",
    "plot_validation",
]

# As many as have their own colour.
_NAMED = 10
_LONGEST_NAME = 30


def plot_path(path: Any, *, k: int | None = None, ax: Axes | None = None) -> Axes:
    """Each coefficient, times its column's standard deviation, against k.

    `path` comes from `psfit.fit_path`, or is a fitted CV estimator. The size `k`, by default that
    estimator's choice, is marked. With several outputs, the length of a feature's is drawn.
    """
    chosen, path = getattr(path, "k_", None) if k is None else k, getattr(path, "path_", path)
    sizes = _expect(getattr(path, "_sizes", path), Sizes, "a path or a fitted CV estimator")
    ax, columns = _axes(ax), used_columns(sizes.results)
    table, several = (
        np.zeros((len(columns), len(sizes.ks))),
        len(sizes.template.result.intercept) > 1,
    )
    for index, compact in enumerate(sizes.results):
        coef = compact.result.coef * sizes.spreads[compact.rows, None]
        values = np.linalg.norm(coef, axis=1) if several else coef[:, 0]
        table[np.searchsorted(columns, compact.rows), index] = values
    weight = np.abs(table).mean(axis=1)
    if chosen is not None and chosen in sizes.ks:  # name the chosen features first
        weight += weight.max(initial=0) * (table[:, sizes.ks.index(chosen)] != 0)
        ax.axvline(chosen, color="0.3", linestyle=":")
    order = np.argsort(-weight, kind="stable")
    ax.plot(sizes.ks, table[order[_NAMED:]].T, color="0.8", linewidth=0.8)
    lines = [ax.plot(sizes.ks, table[row], marker=".")[0] for row in order[:_NAMED]]
    _legend(ax, lines, [sizes.template.encoding.name_of(j) for j in columns[order[:_NAMED]]])
    label = "length of standardised coefficients" if several else "standardised coefficient"
    return _against_k(ax, label)


def plot_validation(model: Any, *, ax: Axes | None = None) -> Axes:
    """A fitted CV estimator's score against k, for each ridge, with its choice marked."""
    found = _expect(getattr(model, "validation_", model), Validation, "a fitted CV estimator")
    ax, best = _axes(ax), found.l2s.tolist().index(found.l2)
    lines = [
        ax.plot(found.ks, scores, marker=".", linewidth=2.2 if index == best else 0.9)[0]
        for index, scores in enumerate(found.scores)
    ]
    scores, place = found.scores[best], found.ks.tolist().index(found.k)
    if found.errors is not None:
        band = scores - found.errors[best], scores + found.errors[best]
        ax.fill_between(found.ks, *band, color=lines[best].get_color(), alpha=0.15, linewidth=0)
    lines += ax.plot(found.k, scores[place], "o", color="black", fillstyle="none", markersize=11)
    _legend(ax, lines, [*(f"l2 = {l2:g}" for l2 in found.l2s), f"chosen: k = {found.k}"])
    # A weak ridge can overfit without limit, which would flatten the rest.
    least, most = np.nanmin(found.scores), np.nanmax(scores)
    if np.nanmax(found.scores) > most + (most - least) / 2 > least:
        ax.set_ylim(max(ax.get_ylim()[0], least - (most - least) / 2), most + (most - least) / 2)
    names = {"cv": "held-out loss, with one standard error", "custom": "criterion"}
    return _against_k(ax, names.get(found.criterion, found.criterion.upper()))


def plot_convergence(model: Any, *, residuals: bool = False, ax: Axes | None = None) -> Axes:
    """A fitted estimator's, or a result's, best objective against time; or its `residuals`."""
    result = _expect(getattr(model, "result_", model), Result, "a fitted estimator or a result")
    steps = [s for s in result.history if (s.residuals if residuals else s.objective is not None)]
    if not steps:
        raise ValueError(
            "this result has no such history. Loaded models and those of a path have none, and "
            "there are no residuals if nothing iterated, as in a small regression that is proved "
            "at once. solver='bicadmm' always iterates"
        )
    ax = _axes(ax)
    if residuals:
        names = list(dict.fromkeys(name for step in steps for name in step.residuals))
        # The first iteration starts from zero, and a residual of zero has no logarithm.
        series = ([step.residuals.get(name) or np.nan for step in steps] for name in names)
        lines = [ax.semilogy(np.arange(len(steps)) + 1, values)[0] for values in series]
        ax.set(xlabel="iteration, over all runs", ylabel="relative residual")
    else:
        seconds, best = (
            [s.seconds for s in steps],
            np.minimum.accumulate([s.objective for s in steps]),
        )
        ax.step(seconds, best, where="post", color="0.6")
        names = list(dict.fromkeys(step.phase for step in steps))
        phases = np.array([step.phase for step in steps])
        lines = [ax.plot(np.array(seconds)[phases == n], best[phases == n], "o")[0] for n in names]
        ax.set(xlabel="seconds", ylabel="best objective")
        ax.set_xlim(left=0)
    _legend(ax, lines, names)
    return ax


def plot_stability(stability: Stability, *, most: int = 20, ax: Axes | None = None) -> Axes:
    """The features that `psfit.selection_frequencies` found most often."""
    _expect(stability, Stability, "the result of selection_frequencies")
    ax, order = _axes(ax), stability.ranked(most)[::-1]
    ax.barh(np.arange(len(order)), stability.frequencies[order])
    ax.set_yticks(np.arange(len(order)), map(_label, stability.names[order]), parse_math=False)
    ax.set(
        xlim=(0, 1), xlabel=f"chosen in {stability.n_subsamples} subsamples, with k = {stability.k}"
    )
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    return ax


def plot_best_subsets(best: Any, *, most: int = 20, ax: Axes | None = None) -> Axes:
    """Which features each model from `psfit.best_subsets` has, for the `most` commonest.

    A mark's colour says by how much the model's objective is above the best.
    """
    if isinstance(best, list) and best and all(hasattr(each, "_model") for each in best):
        best = Ranking([each._model for each in best])
    ranking = _expect(best, Ranking, "the result of best_subsets")
    ax, counts, size = _axes(ax), ranking.counts(), len(ranking.models)
    names = list(counts)[:most]
    held = np.array([[name in own for name in names] for own in ranking.features()])
    models, rows = np.nonzero(held)
    excesses = np.array(ranking.excesses())
    limits = {"vmin": 0, "vmax": max(excesses.max(), 1e-4)}
    marks = ax.scatter(models + 1, rows, c=excesses[models], marker="s", zorder=2, **limits)
    ax.figure.colorbar(marks, ax=ax, label="excess over the best", format=PercentFormatter(1))
    labels = [f"{_label(name)} ({counts[name]})" for name in names]
    ax.set_yticks(np.arange(len(names)), labels, parse_math=False)
    ax.set(xlabel="rank", xlim=(0.5, size + 0.5), ylim=(max(len(names), 1) - 0.5, -0.5))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.grid(axis="y", color="0.9")
    return ax


def _expect(value: Any, kind: type, wanted: str) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"this plot needs {wanted}, not {type(value).__name__}")
    return value


def _axes(ax: Axes | None) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=(7.5, 4.2), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _against_k(ax: Axes, label: str) -> Axes:
    ax.set(xlabel="k", ylabel=label)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax


def _label(name: str) -> str:
    name = printable(name)
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 3]}..."


def _legend(ax: Axes, lines: list[Any], names: list[str]) -> None:
    if not lines:
        return
    # Set afterwards, since a legend would drop a name that begins with an underscore.
    legend = ax.legend(
        lines, ["."] * len(lines), frameon=False, loc="upper left", bbox_to_anchor=(1, 1)
    )
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=_label(name), parse_math=False)
