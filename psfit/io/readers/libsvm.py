"""LIBSVM files, parsed by scikit-learn. Only a chunk that it refuses is looked into."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from io import BytesIO
from typing import Any

import numpy as np
from scipy import sparse

from psfit.io.joining import joined
from psfit.io.names import Names
from psfit.io.readers.cells import Spelling, evidence
from psfit.io.readers.files import TextFile, decoded
from psfit.io.readers.options import Reading
from psfit.io.readers.records import Chunk
from psfit.io.readers.source import Loaded, Request, Source
from psfit.io.readers.splitting import Body, own_pieces
from psfit.io.table import Places, Table
from psfit.kernels.memory import require_room

#: The widest public LIBSVM data have about half as many columns.
LARGEST_INDEX = 100_000_000
_CHUNK_BYTES = 1 << 22
# By the decimal mark that the user gave.
_SPELLINGS = {mark: Spelling.of(mark or ",", bool(mark), (), True) for mark in (None, ".", ",")}
# A row has an entry or is a label alone; a title does neither.
_ROW = re.compile(rb"\s*(?:\S+\s+(?:qid|\d+)\s*:.*|[-+]?[\d.,]+(?:[eE][-+]?\d+)?\s*(?:#.*)?)\s*")


def open_libsvm(request: Request) -> Source:
    """Collective."""
    comm, reading, notes = request.comm, request.reading, list[str]()
    pieces = own_pieces(request.paths, partial(_body, reading=reading, notes=notes), comm)
    label = request.target if request.target and not re.fullmatch(r"x\d+", request.target) else "y"
    blocks, labels, held = [], [], 0
    with comm.agreed():
        for piece in pieces:
            for chunk in piece.chunks(_CHUNK_BYTES):
                X, y, places = _parsed(chunk, piece.body.file.path, reading)
                blocks.append((X, places))
                labels.append(Table.of({label: y}, places))
                held += X.data.nbytes + X.indices.nbytes
                subject = f"this rank's share of {piece.body.file.path}"
                require_room(2 * held, subject, "Use more ranks or hosts", request.budget.for_rows)
    own = [bound for X, _ in blocks if X.nnz for bound in (X.indices.min(), X.indices.max())]
    bounds = comm.union({int(min(own)), int(max(own))} if own else set())
    first = min([1, *bounds]) if reading.first_index is None else reading.first_index
    found = max([first - 1, *bounds]) + 1 - first
    width = found if reading.n_features is None else reading.n_features
    if found > width:
        notes.append(f"left out the indices above {first + width - 1}")
    names, tables = Names(range(first, first + width)), []
    while blocks:
        X, places = blocks.pop(0)
        X = sparse.csr_array((X.data, X.indices - first, X.indptr), (X.shape[0], max(found, width)))
        tables.append(Table(names, X[:, :width] if found > width else X, {}, places))
    matrix = joined(tables, names, ())
    return Loaded(
        request,
        names,
        extras=[label],
        text=set(request.text),
        target=label,
        notes=comm.broadcast(notes),
        first_index=first,
        matrix=replace(matrix, numbers=sparse.csr_array(matrix.numbers)),
        others=joined(labels, Names([label]), ()),
    )


def _body(path: str, reading: Reading, notes: list[str]) -> Body:
    file, skipped = TextFile.at(path, reading.encoding), reading.skip_rows
    lines, offset = file.head((skipped or 0) + 8)
    if skipped is None:
        skipped = next((i for i, line in enumerate(lines) if _ROW.fullmatch(line)), 0)
        if any(b":" in line and line.strip()[:1] in b"+-0123456789" for line in lines[:skipped]):
            skipped = 0  # a faulty row, and no title
        if any(map(_content, lines[:skipped])):
            notes.append(f"took line {skipped + 1} of {path} as the first row")
    start = offset + sum(map(len, lines[:skipped]))
    return Body(file=file, start=start, line=skipped + 1, delimiter=None)


def _content(line: bytes) -> bytes:
    return line.partition(b"#")[0].strip()


def _parsed(chunk: Chunk, path: str, reading: Reading) -> tuple[Any, Any, Places]:
    """A matrix with the file's own indices, the labels, and each row's line."""
    from sklearn.datasets import load_svmlight_file

    def load(rows: list[bytes]) -> Any:
        X, y = load_svmlight_file(BytesIO(b"\n".join(rows)), zero_based=True)
        if (
            X.nnz
            and not (reading.first_index or 0)
            <= X.indices.min()
            <= X.indices.max()
            <= LARGEST_INDEX
        ):
            raise ValueError("an index is out of range")
        return X, y, places

    contents = list(map(_content, chunk.data.splitlines()))
    lines = chunk.line + np.flatnonzero(list(map(bool, contents)))
    rows, places = list(filter(None, contents)), Places.within(path, lines, "line")
    try:
        return load(rows)
    except (ValueError, OverflowError):
        tidy = []
        for position, row in enumerate(rows):
            try:
                tidy.append(_tidied(row, reading))
            except ValueError as error:
                raise ValueError(f"{places.name(position)} {error}") from None
        return load(tidy)


def _tidied(row: bytes, reading: Reading) -> bytes:
    """The row as scikit-learn reads it, or a ValueError that says what it has instead."""
    row = re.sub(rb"\s*:\s*(?!\s*\d+\s*:)|\s+(?=:)", lambda m: m[0].strip(), row)
    label, *items = re.split(r"[ \t]+", decoded(row)[0])
    if ":" in label:
        raise ValueError("has no label")
    if "," in label and reading.decimal != ",":
        raise ValueError(
            f"has the label {label!r:.40}. A row can have only one; if that is a decimal "
            "comma, give --decimal ,"
        )
    entries: dict[int, str] = {}
    for item in items:
        index, colon, value = item.partition(":")
        if index == "qid":
            continue
        if not (colon and index.isdecimal()):
            raise ValueError(f"has {item!r:.60} where index:value should be")
        least = reading.first_index or 0
        if len(index) > 18 or not least <= int(index) <= LARGEST_INDEX:
            raise ValueError(
                f"has the index {index:.30}, but indices must be from {least} to "
                f"{LARGEST_INDEX:,}. If they are hashes or identifiers, number them afresh"
            )
        if int(index) in entries:
            raise ValueError(f"has the index {int(index)} twice")
        entries[int(index)] = _number(value, reading)
    pairs = (f"{index}:{value}" for index, value in sorted(entries.items()))
    return " ".join([_number(label, reading), *pairs]).encode()


def _number(cell: str, reading: Reading) -> str:
    """What scikit-learn reads stays as it is. The rest follows the rules of a CSV file's cells."""
    with suppress(ValueError):
        return repr(float(cell))
    if reading.decimal is None and evidence([cell])[1]:
        raise ValueError(f"has {cell!r}. If that is a decimal comma, give --decimal ,")
    if (value := _SPELLINGS[reading.decimal].number(cell)) is None:
        raise ValueError(f"has {cell!r:.60} where a number should be")
    return repr(value)
