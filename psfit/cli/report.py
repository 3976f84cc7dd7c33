"""A fitted model, for people and for programs."""

from typing import Any

from psfit.cli.terminal import printable
from psfit.io.model_file import Model, summary


def as_json(model: Model) -> dict[str, Any]:
    """The chosen features, their coefficients in the same order, and the result."""
    result = model.result
    return {
        "features": [model.encoding.name_of(column) for column in model.chosen],
        "coef": result.coef[model.chosen, 0].tolist(),
        "intercept": float(result.intercept[0]),
        "loss": model.loss,
        "classes": None if model.classes is None else model.classes.tolist(),
        **summary(result),
    }


def print_table(model: Model, n_ranks: int) -> None:
    """Print the chosen features and a summary on standard output."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    result, encoding, fitted = model.result, model.encoding, as_json(model)
    # Wide enough that no name is ever cut; the table takes only the width it needs.
    console = Console(markup=False, emoji=False, highlight=False, width=10_000)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column("feature")
    table.add_column("coefficient", justify="right")
    for name, coef in zip(fitted["features"], fitted["coef"], strict=True):
        table.add_row(printable(name), f"{coef:.6g}")
    if model.settings["fit_intercept"]:
        table.add_row("(intercept)", f"{fitted['intercept']:.6g}", style="dim")

    subject = (
        model.target
        if model.classes is None
        else f"log-odds of {model.target} = {model.classes[1]}"
    )
    n_chosen = len(set(encoding.sources[model.chosen].tolist()))
    ranks = f" on {n_ranks} ranks" if n_ranks > 1 else ""
    heading = (
        f"{subject}: {n_chosen} of {encoding.n_inputs} features, {result.n_samples:,} rows{ranks}"
    )
    console.print(printable(heading), style="bold", end="\n\n")
    console.print(table)
    console.print(
        f"\nobjective  {result.objective:.8g} ({model.loss} loss, l2 = {model.settings['l2']:g})"
    )
    seconds = sum(result.timings.values())
    console.print(f"status     {result.status}, in {seconds:.2f} s on {result.device}")
    console.print(f"method     {result.method}")
