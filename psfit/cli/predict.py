"""``psfit predict``."""

import csv
import sys
from argparse import Namespace
from dataclasses import replace
from io import StringIO

import numpy as np

from psfit.cli.curves import curve_columns, curves
from psfit.cli.reading import reading_of
from psfit.cli.terminal import note, spreadsheet_safe
from psfit.comm.base import Communicator
from psfit.comm.launch import launcher_rank
from psfit.io import new_rows
from psfit.io.atomic import require_writable, write_text
from psfit.io.missing import complete_rows, filled
from psfit.io.model_file import Model, read_model
from psfit.io.names import Names, is_numbered
from psfit.io.readers.formats import format_of
from psfit.io.readers.options import WRITTEN
from psfit.io.readers.paths import files_in
from psfit.io.readers.share import listed_features, open_source, read_columns
from psfit.io.table import Table, Text
from psfit.kernels.arrays import Floats, Mask
from psfit.text import printable


def run(args: Namespace) -> int:
    """Write one line for each row of the data, in order. Under a launcher rank 0 does it alone."""
    if launcher_rank() > 0:
        return 0
    model = read_model(args.model)
    if args.proba and model.classes is None:
        raise ValueError(f"--proba needs a classifier, but {args.model} is a regression model")
    if args.proba and model.loss not in ("logistic", "ordinal"):
        raise ValueError(
            f"--proba needs the logistic loss or the ordinal one, but {args.model} has {model.loss}"
        )
    files = files_in(args.data)
    if args.out:
        require_writable(args.out, sparing=[*files, args.model])
    scores, table, complete = _scores(model, files, args)

    on_terminal = not args.out and sys.stdout.isatty()
    names = list(map(str, model.outputs or (() if model.classes is None else model.classes)))
    names = [printable(name) if on_terminal else name for name in names]
    header = (
        [f"prediction({name})" for name in names]
        if model.outputs and scores.ndim > 1
        else ["prediction"]
    )
    if model.classes is None or model.outputs:
        predict = model.mean if model.classes is None else model.labels
        columns = np.atleast_2d(predict(scores).T).tolist()
    else:
        labels = np.array([spreadsheet_safe(name) for name in names], dtype=object)
        columns = [labels[model.positions(scores)].tolist()]
    if args.proba:
        header += [f"p({name})" for name in names]
        columns += np.exp(model.log_probabilities(scores)).T.tolist()
    for name, values in curves(model, scores, table, args).items():
        header.append(name)
        columns.append(values.tolist())
    text = StringIO()
    predicted, blank = zip(*columns, strict=True), [""] * len(header)
    rows = (next(predicted) if known else blank for known in complete.tolist())
    csv.writer(text, lineterminator="\n").writerows([header, *rows])
    if args.out:
        write_text(args.out, text.getvalue())
    else:
        sys.stdout.write(text.getvalue())
    return 0


def _scores(model: Model, files: list[str], args: Namespace) -> tuple[Floats, Table, Mask]:
    """The linear predictor and the cells of each row that is complete, and which rows those are."""
    encoding, result = model.encoding, model.result
    if args.missing == "impute" and len(model.chosen) and not encoding.origin.fills:
        raise ValueError(f"{args.model} has no values to impute: fit it with --missing impute")
    table = _columns_used(model, files, args)
    if args.missing in (None, "impute") and encoding.origin.fills:
        if n_rows := int((~complete_rows(table)).sum()):
            note(f"imputed missing values in {n_rows:,} of {table.shape[0]:,} rows, as the fit did")
        table = filled(table, encoding.origin.fills)
    complete = complete_rows(table) | (args.missing != "drop")
    table = table[complete]
    remedy = ". --missing drop leaves such a row's prediction empty"
    matrix, messages = new_rows.encoded(encoding, table, model.chosen, remedy)
    if n_empty := int((~complete).sum()):
        note(f"left {n_empty:,} of {len(complete):,} predictions empty, for a missing value")
    for message in messages:
        note(f"warning: {message}")
    scores = matrix @ result.coef[model.chosen] + result.intercept
    if model.offset:
        if isinstance(offset := table.cells(model.offset), Text):
            raise ValueError(f"the offset, column {model.offset!r}, is not numeric")
        scores += offset[:, None]
    return scores[:, 0] if scores.shape[1] == 1 else scores, table, complete


def _columns_used(model: Model, files: list[str], args: Namespace) -> Table:
    """Only those that the model needs, under its own names for them."""
    encoding, reading = model.encoding, reading_of(args)
    aside, labels = curve_columns(model, args)
    aside = list(dict.fromkeys([*filter(None, [model.offset]), *aside]))
    used = {index: encoding.input_name(index) for index in encoding.sources[model.chosen].tolist()}
    text = [name for index, name in used.items() if index in encoding.levels]
    text += [name for name in labels if name not in used.values()]
    kind, origin = reading.format or format_of(files[0], reading.encoding), encoding.origin
    if kind in WRITTEN and not reading.na_values and reading.default_na:
        reading = replace(reading, na_values=origin.na_values, default_na=origin.default_na)
    if kind == "libsvm":
        # A file need not mention the first index or the last.
        first = encoding.origin.first_index if args.first_index is None else args.first_index
        last = max((int(x[1:]) for x in encoding.names or () if is_numbered(x)), default=None)
        width = encoding.n_inputs if last is None else last + 1 - (first or 0)
        reading = replace(reading, first_index=first, n_features=width)
    wanted = [*used.values(), *aside]
    source = open_source(
        args.data, Communicator(), reading, wanted=wanted, text=text, every_row=True
    )
    offered = listed_features(source)
    if reading.columns and encoding.names is None:
        own, places = encoding.needed(model.chosen, Names(range(len(offered))))
        theirs = Names(offered[int(place[1:])] for place in places)
    else:
        own, theirs = encoding.needed(model.chosen, offered)
    if reading.columns and (unlisted := [name for name in theirs if name not in offered]):
        raise ValueError(f"the model needs the column {unlisted[0]!r}, which is not in --columns")
    aside = [name for name in aside if name not in own]
    table = read_columns(source.counting(origin, theirs), Names([*theirs, *aside]))
    for message in source.all_notes([table.names]):
        note(message)
    return table.renamed(Names([*own, *aside]))
