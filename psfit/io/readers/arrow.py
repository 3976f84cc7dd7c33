"""From Arrow's columns to ours. Arrow's own conversions import pandas, which takes longer than a
small fit.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from psfit.io.table import Text
from psfit.io.times import in_days

_KINDS = {
    "float32": (types.is_float32,),
    "number": (types.is_floating, types.is_integer, types.is_boolean, types.is_decimal),
    "text": (
        *(types.is_string, types.is_large_string, types.is_string_view),
        *(types.is_binary, types.is_large_binary, types.is_binary_view),
        types.is_fixed_size_binary,
    ),
    "dates": (types.is_timestamp, types.is_date),
    "durations": (types.is_duration, types.is_time),
    "empty": (types.is_null,),
}


def kind_of(arrow: Any, is_category: bool = False) -> str:
    """What a type holds, or else its name. A dictionary is only a way to store values."""
    if types.is_dictionary(arrow) and (is_category or arrow.ordered):
        return "text"
    if types.is_dictionary(arrow) or types.is_run_end_encoded(arrow):
        return kind_of(arrow.value_type)
    return next((k for k, tests in _KINDS.items() if any(t(arrow) for t in tests)), str(arrow))


def typed(cells: list[str | None], is_text: bool) -> Any:
    """An array of numbers or dates if all the cells are such, and else of strings."""
    array = pa.array(cells, pa.string())
    for kind in () if is_text else (pa.float64(), pa.date32(), pa.timestamp("us")):
        with suppress(pa.ArrowInvalid):
            return array.cast(kind)
    return array


def _matrix_of(batch: Any, *, by_rows: bool) -> np.ndarray:
    """A record batch of floats, with NaN for null."""
    if not (batch.num_rows and batch.num_columns):
        return np.empty((batch.num_rows, batch.num_columns), np.float32)
    return batch.to_tensor(null_to_nan=True, row_major=by_rows).to_numpy()


def numbers_of(
    batch: Any, names: list[str], precision: Any, *, by_rows: bool = False
) -> np.ndarray:
    """Some columns of any numeric or temporal type, as a matrix of floats."""
    if not names:
        return np.empty((batch.num_rows, 0))
    floats = pa.from_numpy_dtype(precision)
    if set((batch := batch.select(names)).schema.types) != {floats}:
        columns = [c if c.type == floats else _cast(c, floats) for c in batch.columns]
        batch = pa.RecordBatch.from_arrays(columns, names)
    return _matrix_of(batch, by_rows=by_rows)


def _cast(array: Any, floats: Any) -> Any:
    array = plain(array)
    if types.is_time(array.type):
        array = array.cast(pa.time64("ns")).view(pa.duration("ns"))
    if types.is_temporal(array.type):
        array = pa.array(in_days(array.to_numpy(zero_copy_only=False)))
    return array.cast(floats, safe=False)


def plain(array: Any) -> Any:
    """Its values, without a dictionary or runs."""
    if types.is_dictionary(array.type):
        return array.dictionary_decode()
    if not types.is_run_end_encoded(array.type):
        return array
    from pyarrow.compute import run_end_decode

    return run_end_decode(array)


def text_of(array: Any, spelled: Callable[[Any], str | None]) -> Text:
    """An array's cells, each as it is `spelled`. A dictionary may hold nulls and repeats."""
    coded = array if types.is_dictionary(array.type) else plain(array).dictionary_encode()
    codes = _matrix_of(pa.RecordBatch.from_arrays([coded.indices], [""]), by_rows=False)[:, 0]
    spellings = [None if cell is None else spelled(cell) for cell in coded.dictionary.to_pylist()]
    return Text.spelled(np.nan_to_num(codes, nan=-1).astype(np.intp), spellings, coded.type.ordered)
