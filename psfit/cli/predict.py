"""``psfit predict``."""

import csv
import sys
from argparse import Namespace
from io import StringIO

import numpy as np

from psfit.cli.terminal import note, spreadsheet_safe
from psfit.comm.base import Communicator
from psfit.comm.launch import launcher_rank
from psfit.io.atomic import require_writable, write_text
from psfit.io.csv_reader import read_csv
from psfit.io.model_file import Model, read_model
from psfit.io.table import Text
from psfit.kernels.arrays import Floats
from psfit.problems.losses.classification import likeliest, probabilities
from psfit.text import printable


def run(args: Namespace) -> int:
    """Write one line for each row of the data, in order. Under a launcher rank 0 does it alone."""
    if launcher_rank() > 0:
        return 0
    model = read_model(args.model)
    if args.proba and model.classes is None:
        raise ValueError(f"--proba needs a classifier, but {args.model} is a regression model")
    if args.proba and model.loss != "logistic":
        raise ValueError(f"--proba needs the logistic loss, but {args.model} has {model.loss}")
    if args.out:
        require_writable(args.out, sparing=[args.data, args.model])
    scores = _scores(model, args.model, args.data)

    on_terminal = not args.out and sys.stdout.isatty()
    names = [
        str(name) for name in (model.outputs or () if model.classes is None else model.classes)
    ]
    names = [printable(name) if on_terminal else name for name in names]
    header = ["prediction"]
    if model.classes is None:
        columns = np.atleast_2d(model.mean(scores).T).tolist()
        header = header if scores.ndim == 1 else [f"prediction({name})" for name in names]
    else:
        labels = np.array([spreadsheet_safe(name) for name in names], dtype=object)
        columns = [labels[likeliest(scores)].tolist()]
        if args.proba:
            header += [f"p({name})" for name in names]
            columns += probabilities(scores).T.tolist()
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
    wanted = list(dict.fromkeys([*used.values(), *filter(None, [model.offset])]))
    table = read_csv(data_path, Communicator(), only=wanted, text=text).table
    chosen = encoding.encode(table, model.chosen)
    for message in encoding.unseen(table, model.chosen):
        note(f"warning: {message}")
    scores = chosen @ result.coef[model.chosen] + result.intercept
    if model.offset:
        if isinstance(offset := table.column(model.offset), Text):
            raise ValueError(f"the offset, column {model.offset!r}, is not numeric")
        scores += offset[:, None]
    return scores[:, 0] if scores.shape[1] == 1 else scores
