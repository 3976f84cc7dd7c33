"""A fitted model, for people."""

from psfit.io.model_file import Model
from psfit.solvers.summary import Summary


def model_summary(model: Model, n_ranks: int = 1) -> Summary:
    """The chosen features with their coefficients, and how the fit went."""
    result, encoding, subject = model.result, model.encoding, model.target or "y"
    header = model.outputs or ["coefficient"]
    if model.classes is not None and len(model.classes) > 2:
        header = [str(label) for label in model.classes]
    elif model.classes is not None and not model.outputs:
        kind = "log-odds of" if model.loss == "logistic" else "score for"
        subject = f"{kind} {subject} = {model.classes[1]}"
    elif model.link == "log" or model.loss == "cox":
        subject = f"log {'hazard' if model.loss == 'cox' else 'mean'} of {subject}"
    named = [(encoding.name_of(column), result.coef[column]) for column in model.chosen]
    named += [("(intercept)", result.intercept)] * bool(model.settings["fit_intercept"])
    rows = [[name, *(f"{value:.6g}" for value in values)] for name, values in named]
    n_chosen = len(set(encoding.sources[model.chosen].tolist()))
    ranks = f" on {n_ranks} ranks" if n_ranks > 1 else ""
    title = (
        f"{subject}: {n_chosen} of {encoding.n_inputs} features, {result.n_samples:,} rows{ranks}"
    )
    facts = dict(result.summary().facts)
    facts["objective"] += f" ({model.loss} loss, l2 = {model.settings['l2']:g})"
    if result.lower_bound is None:
        facts["bound"] += '; the solver "exact" looks for one'
    if encoding.origin.units and (units := model.needed_origin().units):
        facts["units"] = "; ".join(f"{name} in {unit}" for name, unit in units.items())
    return Summary(title, ["feature", *header], rows, facts)
