"""Pictures of fits. Each draws on `ax`, or on a new figure, and returns the axes."""

from typing import Any

import numpy as np
from matplotlib import colormaps, rcParams
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.ticker import MaxNLocator, PercentFormatter

from psfit.estimators.inference import Inference
from psfit.estimators.paths import used_columns
from psfit.estimators.ranking import Ranking
from psfit.estimators.selection import Validation
from psfit.estimators.sizes import Sizes
from psfit.estimators.stability import Stability
from psfit.kernels.arrays import TIE, Floats, Indices
from psfit.problems.checks import require_choice, require_flag, require_integer
from psfit.solvers.result import Result
from psfit.text import printable

__all__ = [
    "plot_best_subsets",
    "plot_convergence",
    "plot_inference",
    "plot_path",
    "plot_stability",
    "plot_validation",
]

# As many as have their own colour.
_NAMED = 10
_LONGEST_NAME = 30
# Inches: a new figure, and what a row with a name and the rest of such a figure need in height.
_FIGURE, _ROW, _MARGINS = (7.5, 4.2), 0.17, 1.0
# Scores that span more than this many times what the choice is about get a compressed axis.
_WIDE_SPAN = 4.0
_REMARK: dict[str, Any] = {"loc": "left", "fontsize": "medium", "color": "0.3"}


def plot_path(
    path: Any, *, k: int | None = None, style: str = "auto", most: int = 25, ax: Axes | None = None
) -> Axes:
    """Each coefficient, times its column's standard deviation, against k.

    `path` comes from `psfit.fit_path`, or is a fitted CV estimator. The size `k`, by default that
    estimator's choice, is marked. With several outputs, the length of a feature's is drawn.

    The `style` "lines" names ten features. "tiles" gives a row to each of the `most` that matter
    most, with a coloured tile at each size that has it. "auto" takes lines if they name all.
    """
    chosen, path = getattr(path, "k_", None) if k is None else k, getattr(path, "path_", path)
    sizes = _expect(getattr(path, "_sizes", path), Sizes, "a path or a fitted CV estimator")
    require_choice("style", style, ("auto", "lines", "tiles"))
    require_integer("most", most, least=1)
    columns, several = used_columns(sizes.results), len(sizes.template.result.intercept) > 1
    table = np.zeros((len(columns), len(sizes.ks)))
    for index, compact in enumerate(sizes.results):
        coef = compact.result.coef * sizes.spreads[compact.rows, None]
        values = np.linalg.norm(coef, axis=1) if several else coef[:, 0]
        table[np.searchsorted(columns, compact.rows), index] = values
    place = sizes.ks.index(chosen) if chosen in sizes.ks else None
    order = _by_importance(table, place)
    names = [sizes.template.encoding.name_of(j) for j in columns[order]]
    label = "length of standardised coefficients" if several else "standardised coefficient"
    if len(names) and (style == "tiles" or (style == "auto" and len(names) > _NAMED)):
        ax = _axes(ax, min(most, len(names)))
        _tiles(ax, sizes.ks, table[order[:most]], names[:most], place, label, signed=not several)
        _say_if_partial(ax, most, len(names), "features on the path")
        return ax
    ax = _axes(ax)
    if place is not None:
        ax.axvline(sizes.ks[place], color="0.3", linestyle=":")
    ax.plot(sizes.ks, table[order[_NAMED:]].T, color="0.8", linewidth=0.8)
    lines = [ax.plot(sizes.ks, table[row], marker=".")[0] for row in order[:_NAMED]]
    _legend(ax, lines, names[:_NAMED])
    return _against_k(ax, label)


def _by_importance(table: Floats, place: int | None) -> Indices:
    """The rows of the marked size first. The others go by their shares of each size's model."""
    shares = np.abs(table) / np.maximum(np.abs(table).sum(axis=0), np.finfo(float).tiny)
    marked = np.zeros(len(table)) if place is None else shares[:, place]
    return np.lexsort((-shares.sum(axis=1), -marked))


def _tiles(
    ax: Axes,
    ks: list[int],
    table: Floats,
    names: list[str],
    place: int | None,
    label: str,
    *,
    signed: bool,
) -> None:
    """Features by sizes, in the order of their entry, with those of the marked size on top."""
    held = table != 0
    marked = np.zeros(len(table), bool) if place is None else held[:, place]
    order = np.lexsort((-held.sum(axis=1), held.argmax(axis=1), ~marked))
    # A few large coefficients, as in the smallest models, would leave all the others pale.
    magnitudes = np.abs(table[held]) if held.any() else np.ones(1)
    limit = min(magnitudes.max(), 1.5 * np.quantile(magnitudes, 0.9))
    # Neither end is white, so that a small coefficient differs from none.
    reds, blues = (colormaps[name](np.linspace(0.15, 1, 128)) for name in ("Reds", "Blues"))
    mesh = ax.pcolormesh(
        np.arange(len(ks) + 1) - 0.5,
        np.arange(len(table) + 1) - 0.5,
        np.ma.masked_equal(table[order], 0),
        cmap=ListedColormap(np.vstack([blues[::-1], reds]) if signed else reds),
        vmin=-limit * signed,
        vmax=limit,
        edgecolor="white",
        linewidth=0.5 * (len(ks) <= 80),
    )
    beyond = ["neither", "min", "max", "both"][(table.min() < -limit) + 2 * (table.max() > limit)]
    ax.figure.colorbar(mesh, ax=ax, label=label, extend=beyond, aspect=30)
    _name_rows(ax, [_label(names[row]) for row in order])
    ticks = range((place or 0) % (step := len(ks) // 18 + 1), len(ks), step)
    ax.set_xticks(ticks, [str(ks[tick]) for tick in ticks])
    ax.set(xlabel="k", ylim=(len(table) - 0.5, -0.5))
    if place is not None:
        ax.axvspan(place - 0.5, place + 0.5, fill=False, edgecolor="black", linewidth=1.2)
        ax.set_xlabel(f"k (the box and the bold names are the model with k = {ks[place]})")
        for text in ax.get_yticklabels()[: marked.sum()]:
            text.set_fontweight("bold")


def plot_validation(model: Any, *, ax: Axes | None = None) -> Axes:
    """A fitted CV estimator's score against k, for each ridge, with its choice marked.

    The band is one standard error of the difference from the chosen model, fold by fold. That
    leaves out how hard each fold is for every model, which under Cox's loss is most of the spread.
    """
    found = _expect(getattr(model, "validation_", model), Validation, "a fitted CV estimator")
    ax, best = _axes(ax), found.l2s.tolist().index(found.l2)
    place, (sign, label) = found.ks.tolist().index(found.k), _about_scores(found)
    shades = colormaps["viridis"](np.linspace(0.85, 0.1, len(found.l2s)))
    styles = [{"color": shade, "linewidth": 1.0} for shade in shades]
    styles[best] = {"color": "crimson", "linewidth": 2.0, "marker": ".", "zorder": 3}
    marks: list[Any] = [
        ax.plot(found.ks, sign * scores, **style)[0]
        for scores, style in zip(found.scores, styles, strict=True)
    ]
    scores, errors = found.scores[best], _paired_errors(found, best, place)
    ring: dict[str, Any] = {"color": "black", "fillstyle": "none", "markersize": 11, "zorder": 4}
    marks += ax.plot(found.k, sign * scores[place], "o", **ring)
    names = [*(f"l2 = {l2:g}" for l2 in found.l2s), f"chosen: k = {found.k}"]
    low, high = scores - errors, scores + errors
    if errors.any():
        band: dict[str, Any] = {"color": "crimson", "alpha": 0.13, "linewidth": 0}
        marks.append(ax.fill_between(found.ks, sign * low, sign * high, **band))
        names.append("paired standard error")
    least = np.nanmin(found.scores)
    if found.errors is not None and scores[place] - least > 2 * TIE * abs(least):
        limit = least + found.margin * found.errors.flat[np.nanargmin(found.scores)]
        marks.append(ax.axhline(sign * limit, color="0.3", linestyle="--", linewidth=0.9))
        names.append("one-standard-error rule" if found.margin == 1 else "as good as the best")
    _legend(ax, marks, names)
    # A weak ridge can overfit without limit, which would flatten what the choice is about.
    until = max(place, np.isfinite(scores).argmax() + 1) + 1  # the choice, and at least two sizes
    near = max(np.nanmax(scores[:until]) - least, errors[:until].max())
    if (worst := max(np.nanmax(found.scores), np.nanmax(high))) - least > _WIDE_SPAN * near > 0:
        bottom = max(np.nanmin(low), least - near)
        _compress(ax, sign * least, near, sorted([sign * bottom, sign * worst]))
        label += "\n(compressed away from the best)"
    return _against_k(ax, label)


def _about_scores(found: Validation) -> tuple[int, str]:
    """The sign that gives a scorer's own values back, and the name of the axis."""
    if scoring := found.scoring:
        is_loss = scoring.startswith("neg_")
        return 1 if is_loss else -1, f"held-out {scoring.removeprefix('neg_').replace('_', ' ')}"
    names = {"cv": "held-out loss", "custom": "criterion"}
    return 1, names.get(found.criterion, found.criterion.upper())


def _paired_errors(found: Validation, row: int, place: int) -> Floats:
    """For each size under one ridge, the standard error of its difference from one of them."""
    if found.fold_scores is None or found.errors is None:
        return np.zeros(len(found.ks))
    by_fold = found.fold_scores[:, row]
    # From a spread to an error as in `errors`, which allows for repeated folds.
    factor = np.nanmax(found.errors[row]) / (np.nanmax(by_fold.std(axis=0)) or 1.0)
    return np.nan_to_num(factor * (by_fold - by_fold[:, [place]]).std(axis=0))


def _compress(ax: Axes, centre: float, width: float, ends: list[float]) -> None:
    """Make the y axis linear within about `width` of `centre`, and logarithmic beyond."""

    def forward(y: Any) -> Any:
        return np.arcsinh((y - centre) / width)

    def inverse(position: Any) -> Any:
        return centre + width * np.sinh(np.clip(position, -700, 700))

    low, high = forward(np.array(ends))
    ax.set_yscale("function", functions=(forward, inverse))
    # Evenly spaced, and each with no more digits than tell it from its neighbours.
    values = inverse(np.linspace(low, high, 8))
    units = 10.0 ** np.floor(np.log10(np.gradient(values) / 2))
    ticks = np.round(values / units) * units
    ax.set_yticks(ticks, [f"{tick + 0.0:.10g}" for tick in ticks])
    ax.set_ylim(inverse(low - 0.05 * (high - low)), inverse(high + 0.05 * (high - low)))


def plot_convergence(model: Any, *, residuals: bool = False, ax: Axes | None = None) -> Axes:
    """An estimator's or a result's best objective and bound against time; or its `residuals`."""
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
        lines = [
            ax.plot(np.array(seconds)[phases == n], best[phases == n], "o", markersize=4)[0]
            for n in names
        ]
        if proven := [(s.seconds, s.lower_bound) for s in steps if s.lower_bound is not None]:
            times, bounds = np.transpose(proven)
            lines += ax.step(times, np.maximum.accumulate(bounds), "k--_", where="post")
            names.append("lower bound")
            ax.set_title(f"{result.status}, with a gap of {result.gap or 0:.3%}", **_REMARK)
        ax.set(xlabel="seconds", ylabel="best objective")
        ax.ticklabel_format(axis="y", useOffset=False)
        ax.set_xlim(left=0)
    _legend(ax, lines, names)
    return ax


def plot_stability(stability: Stability, *, most: int = 20, ax: Axes | None = None) -> Axes:
    """The features that `psfit.selection_frequencies` found most often."""
    _expect(stability, Stability, "the result of selection_frequencies")
    require_integer("most", most, least=1)
    order = stability.ranked(most)[::-1]
    ax, shares = _axes(ax, len(order)), stability.frequencies[order]
    bars = ax.barh(np.arange(len(order)), shares)
    size = _name_rows(ax, [_label(name) for name in stability.names[order]])
    ax.bar_label(bars, [f"{share:.0%}" for share in shares], padding=3, fontsize=size)
    ax.margins(y=0.01)
    _say_if_partial(ax, most, int(np.count_nonzero(stability.frequencies)), "features ever chosen")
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
    require_integer("most", most, least=1)
    counts, size = ranking.counts(), len(ranking.models)
    ax = _axes(ax, len(names := list(counts)[:most]))
    held = np.array([[name in own for name in names] for own in ranking.features()])
    models, rows = np.nonzero(held)
    excesses = np.array(ranking.excesses())
    shades = ListedColormap(colormaps["viridis"](np.linspace(0, 0.85, 128)))  # yellow is faint
    style = {"vmin": 0, "vmax": max(excesses.max(), 1e-4), "s": min(7, 300 / size) ** 2}
    marks = ax.scatter(
        models + 1, rows, c=excesses[models], cmap=shades, marker="s", zorder=2, **style
    )
    ax.figure.colorbar(marks, ax=ax, label="excess over the best", format=PercentFormatter(1))
    _name_rows(ax, [f"{_label(name)} ({counts[name]})" for name in names])
    _say_if_partial(ax, most, len(counts), "features in these models")
    ax.set_ylabel("feature (models that have it)")
    ax.set(xlabel="rank", xlim=(0.5, size + 0.5), ylim=(max(len(names), 1) - 0.5, -0.5))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.grid(axis="y", color="0.9")
    return ax


def plot_inference(
    report: Inference, *, most: int = 20, standardize: bool = True, ax: Axes | None = None
) -> Axes:
    """The `most` intervals with the smallest p-values from `psfit.infer`; findings are coloured.

    With `standardize`, each is multiplied by its column's standard deviation, so that they compare.
    """
    _expect(report, Inference, "the result of infer")
    require_integer("most", most, least=1)
    require_flag("standardize", standardize)
    order = report._ranked()[:most][::-1]
    ax = _axes(ax, len(order))
    rows, unit = np.arange(len(order)), report._spreads.flat[order] if standardize else 1.0
    middle, *ends = (x.flat[order] * unit for x in (report.estimates, report.lower, report.upper))
    colours = np.where(report.p_values.flat[order] < report.alpha, "C0", "0.55").tolist()
    ax.axvline(0, color="0.3", linestyle=":")
    ax.hlines(rows, ends[0], ends[1], colors=colours)
    ax.scatter(middle, rows, c=colours, zorder=2)
    _name_rows(ax, [_label(report._label(place)) for place in order])
    _say_if_partial(ax, most, len(report._ranked()), "coefficients with an interval")
    # The interval of a feature that was seldom chosen can be vast, which would flatten the rest.
    if len(order) and np.abs(ends).max() > (reach := 4 * np.median(np.abs(ends).max(axis=0))):
        kept = np.append(np.array(ends)[:, np.array(colours) == "C0"], np.clip(ends, -reach, reach))
        ax.set_xlim(1.05 * min(kept.min(), 0), 1.05 * max(kept.max(), 0))
    level = f"{100 * (1 - report.alpha):g}% intervals after selection"
    ax.set_xlabel(f"{'standardised ' * standardize}coefficient, with {level}")
    return ax


def _expect(value: Any, kind: type, wanted: str) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"this plot needs {wanted}, not {type(value).__name__}")
    return value


def _axes(ax: Axes | None, n_rows: int = 0) -> Axes:
    """The given axes, or a new figure's, which has room for this many named rows."""
    if ax is None:
        from matplotlib import pyplot

        height = max(_FIGURE[1], _MARGINS + _ROW * n_rows)
        ax = pyplot.subplots(figsize=(_FIGURE[0], height), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _against_k(ax: Axes, label: str) -> Axes:
    ax.set(xlabel="k", ylabel=label)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax


def _name_rows(ax: Axes, labels: list[str]) -> float:
    """Label the y axis at 0, 1, ... in letters small enough not to overlap. Gives their size."""
    points = 72 * ax.bbox.height / ax.figure.dpi / max(len(labels), 1)
    size = float(np.clip(0.9 * points, 4.0, rcParams["font.size"]))
    ax.set_yticks(np.arange(len(labels)), labels, parse_math=False, fontsize=size)
    return size


def _say_if_partial(ax: Axes, shown: int, total: int, what: str) -> None:
    if shown < total:
        ax.set_title(f"{shown} of the {total:,} {what}", **_REMARK)


def _label(name: str) -> str:
    """A long name loses its middle, since levels and numbered columns differ at the end."""
    name, half = printable(name), _LONGEST_NAME // 2 - 1
    return name if len(name) <= _LONGEST_NAME else f"{name[:half]}...{name[1 - half :]}"


def _legend(ax: Axes, lines: list[Any], names: list[str]) -> None:
    if not lines:
        return
    # Set afterwards, since a legend would drop a name that begins with an underscore.
    legend = ax.legend(
        lines, ["."] * len(lines), frameon=False, loc="upper left", bbox_to_anchor=(1, 1)
    )
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=_label(name), parse_math=False)
