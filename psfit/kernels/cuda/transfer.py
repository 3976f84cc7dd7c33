"""Sending a dense matrix to a GPU at the speed of the bus.

Only pinned memory goes at that speed, and one core cannot fill it so fast. So threads copy pieces
into a ring of pinned buffers, while a stream of its own sends the earlier ones.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from psfit.kernels import threads
from psfit.kernels.cuda import library

PIECE_BYTES = 1 << 25
# Threads that fill buffers, and buffers beyond theirs: one that is waited for and two under way.
_FILLERS, _IN_FLIGHT = 8, 3


def send(X: np.ndarray, copy: Any) -> Iterator[slice]:
    """Copy X into a device array that lies by rows, and give the rows of each piece.

    Work that is queued after a piece has been given waits for it, but not for the later ones.
    """
    cuda, row_bytes = library.load("cupy").cuda, max(1, X.shape[1] * X.itemsize)
    height = max(1, min(PIECE_BYTES // row_bytes, len(X)))
    starts = range(0, len(X) if X.size else 0, height)
    # Rows that are longer than a piece get fewer buffers.
    count = threads.parts(min(len(starts), _FILLERS * PIECE_BYTES // (height * row_bytes)), X.size)
    count, pinned = min(count, _FILLERS), library.load("cupyx").empty_pinned
    ring = [pinned((height, X.shape[1]), X.dtype) for _ in starts[: count + _IN_FLIGHT]]
    sent, main, stream = list[Any](), cuda.get_current_stream(), cuda.Stream(non_blocking=True)
    stream.wait_event(main.record())  # queued work may still be using the copy's memory

    def with_free_buffer() -> Iterator[int]:
        for index in range(len(starts)):
            if index >= len(ring):
                sent[index - len(ring)].synchronize()
            yield index

    def fill(index: int) -> np.ndarray:
        rows = X[starts[index] : starts[index] + height]
        np.copyto(buffer := ring[index % len(ring)][: len(rows)], rows)
        return buffer

    try:
        for index, buffer in threads.ahead(fill, with_free_buffer(), count):
            rows = slice(starts[index], starts[index] + len(buffer))
            copy[rows].set(buffer, stream)
            sent.append(stream.record())
            main.wait_event(sent[-1])
            yield rows
    finally:
        stream.synchronize()  # before the buffers go back to the pool
