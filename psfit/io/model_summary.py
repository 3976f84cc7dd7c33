"""A fitted model, for people."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from psfit.io.model_file import Model
from psfit.kernels.arrays import Floats
from psfit.problems.losses import ADJUSTABLE
from psfit.solvers.summary import Summary

# What a notebook shows of a model unless it is asked for the summary.
_MOST_ROWS, _MOST_COLUMNS = 60, 13
_WITHOUT_PROOF = "negative_binomial", {"name": "negative_binomial", "dispersion": None}


@dataclass(frozen=True, eq=False)
class Coefficients:
    """A model's numbers by name. Each has one value for each of the `outputs`."""

    outputs: list[str]
    features: list[tuple[str, Floats]]
    #: The terms that belong to no feature, such as the intercept.
    constants: dict[str, Floats]


def coefficients_of(model: Model) -> Coefficients:
    """Those of the chosen features, in the order of the columns."""
    result, outputs = model.result, model.outputs or ["coefficient"]
    if model.classes is not None and len(model.classes) > 2 and model.loss != "ordinal":
        outputs = [str(label) for label in model.classes]
    features = [(model.encoding.name_of(column), result.coef[column]) for column in model.chosen]
    constants = {"(intercept)": result.intercept} if model.settings["fit_intercept"] else {}
    if model.loss == "ordinal":
        between = pairwise(np.asarray(model.classes))
        names = (f"(threshold {low} | {high})" for low, high in between)
        constants = dict(zip(names, np.asarray(result.parameters)[:, None], strict=True))
    return Coefficients(outputs, features, constants)


def loss_setting(model: Model) -> dict[str, Any]:
    """The "quantile" or Tweedie's "power", without which the loss's name does not say enough."""
    if model.loss not in ("quantile", "tweedie"):
        return {}
    kind, given = ADJUSTABLE[model.loss], model.settings["loss"]
    name = kind.setting
    value = given.get(name) if isinstance(given, dict) else getattr(kind(), name)
    return {} if value is None else {name: value}  # a user's subclass does not store it


def model_summary(model: Model, n_ranks: int = 1) -> Summary:
    """The chosen features with their coefficients, and how the fit went."""
    result, encoding, subject = model.result, model.encoding, model.target or "y"
    if model.loss == "ordinal":
        subject = f"log-odds of a higher {subject}"
    elif model.loss == "quantile":
        subject = f"{loss_setting(model).get('quantile', 'a')} quantile of {subject}"
    elif model.classes is not None and len(model.classes) == 2 and not model.outputs:
        kind = "log-odds of" if model.loss == "logistic" else "score for"
        subject = f"{kind} {subject} = {model.classes[1]}"
    elif model.link == "log" or model.loss == "cox":
        subject = f"log {'hazard' if model.loss == 'cox' else 'mean'} of {subject}"
    table = coefficients_of(model)
    named = [*table.features, *table.constants.items()]
    rows = [[name, *(f"{value:.6g}" for value in values)] for name, values in named]
    n_chosen = len(set(encoding.sources[model.chosen].tolist()))
    ranks = f" on {n_ranks} ranks" if n_ranks > 1 else ""
    size = f"{n_chosen} of {encoding.n_inputs} features"
    if model.settings.get("interactions"):
        n_pairs = len(encoding.pair_features(model.chosen))
        size += f" and {n_pairs} pair{'s' * (n_pairs != 1)}"
    title = f"{subject}: {size}, {result.n_samples:,} rows{ranks}"
    facts = dict(result.summary().facts)
    facts["objective"] += f" ({model.loss} loss, l2 = {model.settings['l2']:g})"
    if dispersion := model.parameters.get("dispersion"):
        facts["dispersion"] = f"{dispersion:.6g}"
    if power := loss_setting(model).get("power"):
        facts["power"] = f"{power:g}"
    if result.lower_bound is None and model.settings["loss"] not in _WITHOUT_PROOF:
        facts["bound"] += '; the solver "exact" looks for one'
    if encoding.origin.units and (units := model.needed_origin().units):
        facts["units"] = "; ".join(f"{name} in {unit}" for name, unit in units.items())
    if references := _references(model):
        facts["reference"] = "; ".join(references)
    if model.offset:
        facts["offset"] = model.offset
    return Summary(title, ["feature", *table.outputs], rows, facts)


def shortened(summary: Summary) -> Summary:
    """Without the middle rows and the last columns, if there are too many to take in."""
    header, rows, half = summary.header, summary.rows, _MOST_ROWS // 2
    if len(rows) <= _MOST_ROWS and len(header) <= _MOST_COLUMNS:
        return summary
    whole = f"{len(rows):,} rows by {len(header) - 1:,}; summary() shows them all"
    if len(rows) > _MOST_ROWS:
        rows = [*rows[:half], ["..."] * len(header), *rows[-half:]]
    if len(header) > _MOST_COLUMNS:
        header, *rows = ([*row[: _MOST_COLUMNS - 1], "..."] for row in (header, *rows))
    return replace(summary, header=header, rows=rows, facts={"table": whole} | summary.facts)


def _references(model: Model) -> list[str]:
    """The level of each chosen text column with which its coefficients compare the others."""
    encoding, used = model.encoding, set(model.encoding.sources[model.chosen].tolist())
    return [
        f"{encoding.input_name(source)}={levels[0]}"
        for source, levels in encoding.levels.items()
        if source in used and not encoding.all_levels
    ]
