"""Refusing an identifier before a fit, by Arrow's count of its values.

The fit would refuse it too, but only after making a string of each of millions of cells.
"""

from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from psfit.io.encoding import MOST_LEVELS, identifier_error, most_levels
from psfit.io.names import Names
from psfit.io.readers.cells import is_like_date
from psfit.io.readers.files import decoded
from psfit.io.readers.source import Source

# Cells are counted as they are written, spaces and all, so a near case is left to the fit.
_MARGIN = 1.5


def refuse_identifiers(source: Source, features: Names) -> None:
    """Collective."""
    comm = source.request.comm
    for name in (name for name in source.varied_text() if name in features):
        with comm.agreed():
            own = _distinct(source.written_cells(name), 2 * MOST_LEVELS / comm.size)
        parts, heights = zip(*comm.collect(own), strict=True)
        most = MOST_LEVELS if None in heights else most_levels(sum(heights))
        arrays = [array for part in parts for array in part]
        if sum(map(len, arrays)) <= _MARGIN * most:
            continue
        if len(found := pa.chunked_array(arrays).unique().drop_null()) <= _MARGIN * most:
            continue
        example = decoded(found[0].as_py())[0].strip()
        symptom = f"over {most:,} different values, such as {example!r:.40}"
        with comm.agreed():
            if is_like_date(example) and name not in source.request.text:
                raise ValueError(
                    f"column {name!r} looks like dates, but is text with {symptom}. Save them as "
                    "dates, or write every one like 2024-12-31; or exclude the column"
                )
            raise identifier_error(name, symptom)


def _distinct(arrays: Iterable[Any], enough: float) -> tuple[list[Any], int | None]:
    """The values of each array, while few of them repeat; and the rows, if those were all."""
    parts, n_values, n_rows = list[Any](), 0, 0
    for array in arrays:
        parts.append(array.unique().cast(pa.large_binary()))
        n_values, n_rows = n_values + len(parts[-1]), n_rows + len(array)
        if 2 * n_values < n_rows or n_values > enough:
            return parts, None
    return parts, n_rows
