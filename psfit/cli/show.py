"""``psfit show``."""

import csv
import json
import sys
from argparse import Namespace
from io import StringIO

from psfit.cli.report import as_json
from psfit.cli.terminal import note, show, text_cell
from psfit.comm.launch import launcher_rank
from psfit.io.atomic import require_writable, write_text
from psfit.io.model_file import Model, read_model
from psfit.io.model_summary import coefficients_of, model_summary
from psfit.text import printable


def run(args: Namespace) -> int:
    """Print a stored model, or write its coefficients. Under a launcher rank 0 does it alone."""
    if launcher_rank() > 0:
        return 0
    model = read_model(args.model)
    try:
        summary, document = model_summary(model), as_json(model)
    except (KeyError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(
            f"{args.model} is a damaged psfit model: in its settings, {cause}"
        ) from error
    if args.json:
        print(json.dumps(document, indent=1))
    elif args.csv is None:
        show(summary)
    elif args.csv != "-":
        require_writable(args.csv, sparing=[args.model])
        write_text(args.csv, _as_csv(model))
        note(f"wrote the coefficients to {args.csv}")
    elif sys.stdout.isatty():
        show("\n".join(map(printable, _as_csv(model).split("\n")[:-1])))
    else:  # the same bytes as in a file, whatever the locale
        sys.stdout.buffer.write(_as_csv(model).encode())
    return 0


def _as_csv(model: Model) -> str:
    """Numbers have all their digits. Text is in quotes, so that no other delimiter splits it."""
    table, text = coefficients_of(model), StringIO()
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(["feature", *map(text_cell, table.outputs)])
    for name, values in table.features:
        cell = f"'{name}" if name in table.constants else text_cell(name)
        writer.writerow([cell, *values.tolist()])
    writer.writerows([name, *values.tolist()] for name, values in table.constants.items())
    return text.getvalue()
