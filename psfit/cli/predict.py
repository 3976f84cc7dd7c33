"""``psfit predict``."""

import csv
import sys
from argparse import Namespace
from io import StringIO

import numpy as np

from psfit.cli.terminal import note, printable, spreadsheet_safe
from psfit.comm.base import Communicator
from psfit.comm.launch import launcher_rank
from psfit.io.atomic import require_writable, write_text
from psfit.io.csv_reader import read_csv
from psfit.io.model_file import Model, read_model
from psfit.kernels.arrays import Floats
from psfit.problems.losses import sigmoid


def run(args: Namespace) -> int:
    """Write one line for each row of the data, in order. Under a launcher rank 0 does it alone."""
    if launcher_rank() > 0:
        return 0
    model = read_model(args.model)
    if args.proba and model.classes is None:
        raise ValueError(f"--proba needs a classifier, but {args.model} is a regression model")
    if args.out:
        require_writable(args.out, sparing=[args.data, args.model])
    scores = _scores(model, args.model, args.data)

    header, columns = ["prediction"], [scores.tolist()]
    if model.classes is not None:
        on_terminal = not args.out and sys.stdout.isatty()
        names = [printable(str(label)) if on_terminal else str(label) for label in model.classes]
        labels = np.array([spreadsheet_safe(name) for name in names], dtype=object)
        columns = [labels[(scores > 0).astype(np.intp)].tolist()]
        if args.proba:
            header += [f"p({name})" for name in names]
            columns += [sigmoid(-scores).tolist(), sigmoid(scores).tolist()]
    text = StringIO()
    csv.writer(text, lineterminator="\n").writerows([header, *zip(*columns, strict=True)])
    if args.out:
        write_text(args.out, text.getvalue())
    else:
        sys.stdout.write(text.getvalue())
    return 0


def _scores(model: Model, model_path: str, data_path: str) -> Floats:
    """The linear predictor of each row, reading only the columns that the model uses."""
    encoding, result = model.encoding, model.result
    if encoding.names is None:
        raise ValueError(
            f"{model_path} was fitted on a matrix without column names, so its columns cannot be "
            "found in a file. Fit it on a data frame, or predict from Python"
        )
    used = {index: encoding.names[index] for index in encoding.sources[model.chosen].tolist()}
    text = [name for index, name in used.items() if index in encoding.levels]
    table = read_csv(data_path, Communicator(), only=list(used.values()), text=text).table
    chosen = encoding.encode(table, model.chosen)
    for message in encoding.unseen(table, model.chosen):
        note(f"warning: {message}")
    return chosen @ result.coef[model.chosen, 0] + result.intercept[0]
