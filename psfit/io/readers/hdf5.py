"""The datasets in an HDF5 file."""

from collections.abc import Collection, Iterator
from typing import Any

import h5py
import numpy as np

from psfit.io.readers.files import named_damage
from psfit.io.readers.stored_arrays import Stored, columns_of

# The attributes in which AnnData, h5sparse and others describe a sparse matrix.
_MARKS = {
    **dict.fromkeys(("encoding-type", "h5sparse_format", "format"), "format"),
    **dict.fromkeys(("shape", "h5sparse_shape"), "shape"),
}


class _Dataset(Stored):
    def _blocks(self, spans: list[slice], columns: Any) -> Iterator[Any]:
        # HDF5's own picking is slow, and needs ascending positions.
        is_picked = isinstance(columns, np.ndarray)
        span = slice(None) if is_picked else columns
        if is_picked and len(columns):
            span, columns = slice(columns.min(), columns.max() + 1), columns - columns.min()
        with h5py.File(self.path, "r") as file:
            dataset = file[self.name]
            for rows in spans:
                block = dataset[span, rows].T if self.by_columns else dataset[rows, span]
                yield columns_of(block, columns) if is_picked else block


def datasets_in(path: str, wanted: Collection[str]) -> tuple[dict[str, Stored], dict[str, Any]]:
    """By name; and the "shape" and "format" of a sparse matrix, if attributes state them.

    A dataset that links give several names has only one here: a `wanted` one, or else its own.
    """
    found: dict[Any, tuple[tuple[bool, bool], Stored]] = {}
    marks: dict[str, Any] = {}
    with named_damage(path), h5py.File(path, "r") as file:
        for name, item, is_link in _walk(file, "", (file,), False):
            is_wanted = name in wanted or name.rpartition("/")[2] in wanted
            if item is None:
                if is_wanted:
                    raise ValueError(f"{name!r} in {path} is a link to something that is not there")
            elif "pandas_type" in item.attrs:
                raise ValueError(f"{path} is in pandas' own layout: save the frame as Parquet")
            elif "MATLAB_sparse" in item.attrs:
                raise ValueError(f"{name!r} in {path} is MATLAB's sparse matrix: save it as full")
            elif isinstance(item, h5py.Dataset) and item.shape:
                array = _Dataset(path, name, item.shape, item.dtype)
                if "MATLAB_class" in item.attrs and item.ndim == 2:
                    array = array.transposed()
                merit = is_wanted, not is_link
                if item not in found or merit > found[item][0]:
                    found[item] = merit, array
                if name.rpartition("/")[2] == "indptr":
                    marks = _marks(item.parent)
    arrays = {array.name: array for _, array in found.values()}
    short = {name.rpartition("/")[2]: array for name, array in arrays.items()}
    return short if len(short) == len(arrays) else arrays, marks


def _walk(
    group: Any, prefix: str, parents: tuple[Any, ...], linked: bool
) -> Iterator[tuple[str, Any, bool]]:
    """Each member, and whether a soft or external link leads to it. h5py's visit skips those."""
    for key in sorted(group):
        is_link = linked or not isinstance(group.get(key, getlink=True), h5py.HardLink)
        try:
            item = group[key]
        except (KeyError, RuntimeError):
            if not is_link:
                raise OSError(f"{key!r} cannot be opened") from None
            item = None
        yield prefix + key, item, is_link
        if isinstance(item, h5py.Group) and item not in parents:
            yield from _walk(item, f"{prefix}{key}/", (*parents, item), is_link)


def _marks(group: Any) -> dict[str, Any]:
    marks = {mark: group.attrs[key] for key, mark in _MARKS.items() if key in group.attrs}
    if isinstance(stated := group.get("format"), h5py.Dataset):
        marks["format"] = stated[()]
    return marks
