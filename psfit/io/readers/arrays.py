"""Files of arrays: a matrix or a table of records, and vectors with an entry for each row."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from psfit.io.joining import joined
from psfit.io.names import Names
from psfit.io.readers.files import named_damage
from psfit.io.readers.paths import files_in
from psfit.io.readers.source import BlockSource, Loaded, Request, Source
from psfit.io.readers.splitting import own_ranges
from psfit.io.readers.stored_arrays import Stored, arrays_in
from psfit.io.table import Column, Places, Table, Text
from psfit.io.times import in_days
from psfit.kernels.arrays import STORED_TYPES

_MATRICES, _LABELS = ("X", "x"), ("feature_names", "names", "columns")
_SPARSE_PARTS = {"data", "shape", "indptr", "indices", "row", "col", "coords", "offsets", "format"}
_KINDS = {"S": "text", "U": "text", "O": "text", "M": "dates", "m": "durations"}


@dataclass(frozen=True, eq=False)
class _Shard:
    path: str
    n_rows: int
    features: Names
    #: The features as a matrix or as records; None if they are vectors too, or sparse.
    main: Stored | None
    vectors: dict[str, Stored]
    #: For a sparse matrix, what loads it.
    load: Callable[[], Any] | None = None

    def kinds(self) -> dict[str, str]:
        """What the columns hold that are not in a matrix."""
        types = {n: self.main.dtype[n] for n in self.main.dtype.names or ()} if self.main else {}
        types |= {name: vector.dtype for name, vector in self.vectors.items()}
        return {name: _KINDS.get(dtype.kind, "numbers") for name, dtype in types.items()}


def open_arrays(request: Request, kind: str) -> Source:
    """Collective."""
    comm = request.comm
    shards = comm.from_rank_0(lambda: _survey(request, kind))
    first, main, kinds = shards[0], shards[0].main, shards[0].kinds()
    ranges = [(shards[i], rows) for i, rows in own_ranges([s.n_rows for s in shards], comm)]
    types = {shard.main.dtype.newbyteorder("=") if shard.main else None for shard in shards}
    stored = types.pop() if len(types) == 1 else None
    stored = np.dtype(np.uint8 if stored == np.bool_ else stored)
    source = Arrays(
        request,
        first.features,
        extras=[name for name in first.vectors if name not in first.features],
        text={*request.text, *(name for name in kinds if kinds[name] == "text")},
        target="y" if "y" in first.vectors else None,
        in_days={name: kinds[name] for name in kinds if kinds[name] in ("dates", "durations")},
        n_rows=sum(len(rows) for _, rows in ranges),
        stored=stored if stored in STORED_TYPES[: None if request.fits else 2] else np.dtype(float),
        streams=all(shard.main is None or shard.main.streams for shard in shards),
        by_columns=main is None or main.by_columns,
        ranges=ranges,
    )
    if not first.load:
        return source
    with comm.agreed():
        return _loaded(source)


def _survey(request: Request, kind: str) -> list[_Shard]:
    beside: list[dict[str, Stored]] = [{}] * len(request.paths)
    if (target := request.target) and target.lower().endswith(".npy"):
        beside = [{target: arrays_in(path, "npy")["X"]} for path in files_in(target)]
        if len(beside) != len(request.paths):
            raise ValueError(f"{len(request.paths)} files of X need as many of the target")
    shards = [_shard(p, kind, request, b) for p, b in zip(request.paths, beside, strict=True)]

    def outline(shard: _Shard) -> Any:
        return shard.features.numbers or list(shard.features), shard.kinds(), bool(shard.load)

    for shard in shards[1:]:
        if outline(shard) != outline(shards[0]):
            raise ValueError(f"{shard.path} and {shards[0].path} differ in their columns or arrays")
    return shards


def _shard(path: str, kind: str, request: Request, beside: dict[str, Stored]) -> _Shard:
    main, load, turned = None, None, request.reading.transpose
    if kind == "hdf5":  # its library takes a while to load
        from psfit.io.readers.hdf5 import datasets_in

        arrays, marks = datasets_in(path, {*_MATRICES, *_LABELS, "y", *request.wanted})
    else:
        arrays, marks = arrays_in(path, kind), {}
    if "data" in arrays and ("shape" in arrays or "shape" in marks):
        shape = tuple(map(int, arrays["shape"].whole() if "shape" in arrays else marks["shape"]))
        if len(shape) != 2:
            raise ValueError(f"{path} needs a matrix, but has the shape {shape}")
        layout = "saved" if kind == "npz" and "format" in arrays else str(marks.get("format", ""))
        if not layout and shape[0] == shape[1]:
            request.remark(f"took the square sparse matrix in {path} to be CSR, and not CSC", path)
        load = partial(_sparse_matrix, path, arrays, shape, layout, turned)
        n_rows, width = shape[::-1] if turned else shape
        arrays = {name: array for name, array in arrays.items() if name not in _SPARSE_PARTS}
    elif main := _main(path, arrays):
        arrays = {name: array for name, array in arrays.items() if array is not main}
        main = main.transposed() if turned and not main.dtype.names else main
        n_rows, width = main.shape[0], main.shape[-1]
    else:
        n_rows, width = max((a.shape[0] for a in arrays.values() if a.shape), default=0), 0
    if turned and not (load or (main and not main.dtype.names)):
        raise ValueError(f"transpose needs a matrix, but {path} has named columns")
    labels = next((arrays[n] for n in _LABELS if n in arrays and arrays[n].shape == (width,)), None)
    arrays |= beside
    if n_rows > 1:  # as MATLAB saves a row vector
        arrays |= {
            n: a.transposed()
            for n, a in arrays.items()
            if n in ("y", *beside) and a.shape == (1, n_rows)
        }
    vectors = {
        name: array
        for name, array in arrays.items()
        if array.shape in ((n_rows,), (n_rows, 1)) and array is not labels
    }
    for name in ({"y", *beside} & arrays.keys()) - vectors.keys():
        shape = arrays[name].shape
        raise ValueError(
            f"{name} has the shape {shape}, but {path} needs one value for each of {n_rows} rows"
            + ". If the variables are in rows, give --transpose" * (width in shape and not turned)
        )
    features = Names(range(width)) if width else Names(vectors)
    if main and main.dtype.names:
        features = Names(main.dtype.names)
    elif labels:
        features = Names(_text(name, path, request) for name in labels.whole().tolist())
        if len(set(features)) < width:
            raise ValueError(f"{path} has several columns of the same name")
    return _Shard(path, n_rows, features, main, vectors, load)


def _main(path: str, arrays: dict[str, Stored]) -> Stored | None:
    """The array named X, or else the only matrix or table of records."""
    if main := next((arrays[name] for name in _MATRICES if name in arrays), None):
        if not (main.dtype.names or (len(main.shape) == 2 and main.dtype.kind in "fiubO")):
            raise ValueError(
                f"{path} needs a matrix of numbers, but has {main.shape} of {main.dtype}"
            )
        return main
    tables = {
        name: array
        for name, array in arrays.items()
        if array.dtype.names or (len(array.shape) == 2 and array.shape[1] > 1 and name != "y")
    }
    if len(tables) > 1:
        raise ValueError(f"{path} has the matrices {list(tables)!r:.200}: name the features X")
    return next(iter(tables.values()), None)


def _text(value: Any, path: str, request: Request) -> str:
    return request.text_of(value, path) if isinstance(value, bytes) else str(value)


def _column(name: str, values: Any, path: str, request: Request) -> Column:
    if values.dtype.kind not in "fiubSUOMm" or values.size != len(values):
        raise ValueError(f"{name!r} holds values of the type {values.dtype}: exclude or convert it")
    if values.dtype.kind in "fiub":
        return values.ravel().astype(np.float64)
    if values.dtype.kind in "Mm":
        return in_days(values.ravel())
    levels, codes = np.unique(values.ravel(), return_inverse=True)
    return Text.spelled(codes, [_text(level, path, request) or None for level in levels.tolist()])


@dataclass(eq=False, kw_only=True)
class Arrays(BlockSource):
    """See `BlockSource`."""

    ranges: list[tuple[_Shard, range]]
    #: The type in which the matrix is held.
    stored: Any

    def precision(self, names: Names) -> Any:
        others = self.extras if self.stored.kind == "f" else [*self.extras, *self.text]
        return np.float64 if any(name in names for name in others) else self.stored

    def blocks(self, names: Names) -> Iterator[Table]:
        inner = any(name in self.features for name in names) and not self.by_columns
        entry = np.dtype(self.precision(names)).itemsize
        row_bytes = max(entry, self.stored.itemsize) * (1 + len(self.features if inner else names))
        for shard, rows in self.ranges:
            self.request.require_unchanged(shard.path)
            yield from self._tables(
                shard, rows, max(1, self.request.budget.block // row_bytes), names
            )

    def _tables(self, shard: _Shard, rows: range, height: int, names: Names) -> Iterator[Table]:
        inner = Names([name for name in names if name in self.features] if shard.main else [])
        parts = {n: shard.vectors[n].blocks(rows, height) for n in names if n not in inner}
        is_matrix = shard.main is not None and not shard.main.dtype.names
        columns = np.array([self.features.index(name) for name in inner], np.intp)
        main = shard.main and shard.main.blocks(rows, height, columns if is_matrix else None)
        for start in range(rows.start, rows.stop, height):
            places = Places.within(shard.path, 1 + np.arange(start, min(start + height, rows.stop)))
            block: Any = next(main) if main and len(inner) else None
            if is_matrix and block is not None and not parts:
                table = Table(names, block.astype(self.stored, copy=False), {}, places)
            else:
                cells = {name: next(part) for name, part in parts.items()}
                cells |= {
                    n: block[:, slot] if is_matrix else block[n] for slot, n in enumerate(inner)
                }
                table = Table.of(
                    {n: _column(n, cells[n], shard.path, self.request) for n in names}, places
                )
            yield table.with_text(self.text)


def _sparse_matrix(
    path: str, arrays: dict[str, Stored], shape: tuple[int, ...], layout: str, turned: bool
) -> Any:
    """`layout` is "saved" for a file of SciPy's own, and else whatever the file says of it."""
    from scipy import sparse

    try:
        if layout == "saved":
            X = sparse.load_npz(path)
        else:
            data, indices, starts = (arrays[n].whole() for n in ("data", "indices", "indptr"))
            by_columns = "csc" in layout.lower() or (not layout and len(starts) != shape[0] + 1)
            X = (sparse.csc_array if by_columns else sparse.csr_array)(
                (data, indices, starts), shape
            )
        if hasattr(X, "check_format"):
            X.check_format()
        return sparse.csr_array(X.T if turned else X)
    except (KeyError, ValueError) as error:
        raise ValueError(f"{path} is no valid sparse matrix: {error}") from error


def _loaded(source: Arrays) -> Loaded:
    """A sparse matrix cannot be read in part, so each rank loads it and keeps its rows."""
    from scipy import sparse

    parts, names = [], Names(source.extras)
    for shard, rows in source.ranges:
        assert shard.load
        with named_damage(shard.path):
            X = shard.load()
        places = Places.within(shard.path, 1 + np.array(rows))
        parts.append(
            Table(source.features, X[rows.start : rows.stop].astype(np.float64), {}, places)
        )
    wanted = Names(n for n in names if n in source.request.wanted or n == source.target)
    matrix = joined(parts, source.features, ())
    return Loaded(
        source.request,
        source.features,
        extras=source.extras,
        text=source.text,
        target=source.target,
        in_days=source.in_days,
        matrix=replace(matrix, numbers=sparse.csr_array(matrix.numbers)),
        others=source.table(wanted),
    )
