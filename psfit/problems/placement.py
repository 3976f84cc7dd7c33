"""Choosing each rank's device for a fit, and refusing one that is too small."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from psfit.comm.base import Communicator
from psfit.comm.launch import is_shared, mark_shared
from psfit.kernels.arrays import is_sparse
from psfit.kernels.cuda.gpu import Gpu, open_gpu, tried_out
from psfit.kernels.cuda.library import GpuFaultError, GpuUnavailableError
from psfit.kernels.device import device_of, is_on_gpu
from psfit.kernels.host import HOST, Device
from psfit.kernels.memory import readable, require_room
from psfit.problems.blocks import numbers_of
from psfit.problems.factor import LARGEST_FACTOR
from psfit.problems.streamed import is_streamed

# "auto" must not lose, so the host gets the best speeds that have been measured and the GPU modest
# ones. Seconds on one core for each entry of X, and for each multiply-add of the working set's
# Gram block; a loss that is not quadratic takes three times as long.
_PER_ENTRY, _PER_GRAM_TERM, _ITERATIVE = 1e-9, 2.5e-11, 3
# Beyond this many threads, memory and not arithmetic sets the host's pace.
_USEFUL_THREADS = 16
# A GPU's seconds to start and to compile, to receive a byte, and for a byte in each fit's passes.
_START, _PER_BYTE, _PER_BYTE_READ = 3.0, 2.5e-10, 5e-12
# Device memory beside X: float64 vectors over the rows, and bytes for blocks and libraries.
_ROW_VECTORS, _WORKSPACE = 24, 1 << 28
# A sparse entry with its index, as uploaded and in float64 copies by columns and by rows.
_SPARSE_ENTRY_BYTES = 48
# The least that a fit holds on the host: float64 vectors, and bytes for each sparse entry.
_HOST_ROW_VECTORS, _COLUMN_VECTORS, _SPARSE_COPY_BYTES = 6, 24, 12
_OUT_OF_MEMORY = "ALLOC_FAILED", "MemoryAllocation", "OUT_OF_MEMORY", "OutOfMemory"
_REMEDIES = "Use more GPUs, a float32 X, or device='cpu'"


def gains_from_gpu(X: Any, k: int, *, quadratic: bool, threads: int, fits: int = 1) -> bool:
    """Whether the host at its best takes longer over some fits than a modest GPU."""
    if is_streamed(X := numbers_of(X)):  # the disk sets the pace
        return False
    n, p = X.shape
    gram_terms = X.size / max(p, 1) * min(2 * k, p, 2 * n) ** 2
    seconds = (_PER_ENTRY * X.size + _PER_GRAM_TERM * gram_terms) * (1 if quadratic else _ITERATIVE)
    on_gpu = _START + (_PER_BYTE + fits * _PER_BYTE_READ) * _bytes_of(X)
    return fits * seconds / min(threads, _USEFUL_THREADS) > on_gpu


def require_host_memory(X: Any, k: int, n_outputs: int) -> None:
    """Refuse a fit whose own arrays could not fit beside X, before any of them is made."""
    n, p = X.shape
    copy = _SPARSE_COPY_BYTES * X.size if is_sparse(X) and not is_on_gpu(X) else 0
    square = min(k * n_outputs, LARGEST_FACTOR) ** 2
    needed = 8 * (n_outputs * (_HOST_ROW_VECTORS * n + _COLUMN_VECTORS * p) + 4 * square) + copy
    outputs = f" and {n_outputs} outputs" * (n_outputs > 1)
    subject = f"a fit of {n:,} rows by {p:,} columns{outputs}"
    require_room(needed, subject, "Use more hosts for the rows, or fewer columns")


@contextmanager
def on_device(
    request: str, X: Any, comm: Communicator, *, gains: bool
) -> Iterator[tuple[Device, bool]]:
    """This rank's device, current in the block, and whether X must be streamed. Collective.

    Under "auto", X stays on a GPU if it is on one. Otherwise it goes to one if some rank `gains`
    from that, and this rank's GPU works and has the room.
    """
    X = numbers_of(X)
    required = request == "cuda" or (request == "auto" and is_on_gpu(X))
    if not any(comm.union({required or (request == "auto" and gains)})):
        yield HOST, False
        return
    device, streams = _choose(X, comm, request, required=required)
    with device.current():
        comm.use_device(device)
        try:
            yield device, streams
        except (MemoryError, RuntimeError) as error:
            starved = isinstance(error, MemoryError) or any(w in str(error) for w in _OUT_OF_MEMORY)
            if not starved:
                raise
            explained = MemoryError(
                f"the fit ran out of memory ({error}). Rank 0 has {_describe(X, device)}. "
                f"{_REMEDIES}, or a smaller k"
            )
            if is_shared(error):
                explained = comm.broadcast(explained)
                mark_shared(explained)
            raise explained from error


def rank_on_node(comm: Communicator) -> int | None:
    """This rank's place among those on its host; None for a lone process. Collective."""
    nodes = comm.nodes()
    return nodes[: comm.rank].count(nodes[comm.rank]) if comm.size > 1 else None


def _choose(X: Any, comm: Communicator, request: str, *, required: bool) -> tuple[Device, bool]:
    index, gpu, free = rank_on_node(comm), None, 0
    with comm.agreed():
        try:
            if request != "cpu" and is_on_gpu(X):
                gpu = tried_out(device_of(X.data if is_sparse(X) else X))
            elif request != "cpu":
                gpu = open_gpu(index)
            free = gpu.memory()[0] if gpu else 0
        except GpuUnavailableError as error:
            if isinstance(error, GpuFaultError) and request == "auto":
                warnings.warn(f"{error}. This fit takes the CPU", RuntimeWarning, stacklevel=2)
            elif required:
                raise
    whole = _bytes_needed(X)
    least = whole - X.nbytes if isinstance(X, np.ndarray) else whole
    claims = comm.collect((gpu and gpu.identity, whole, least))
    sharers = [needs for identity, *needs in claims if gpu and identity == gpu.identity]
    all_whole, all_least = np.sum([(0, 0), *sharers], axis=0).tolist()
    with comm.agreed():
        if gpu and required and all_least > free:
            others = f" and {readable(all_least - least)} for other ranks" * (len(sharers) > 1)
            raise MemoryError(
                f"there is no room for {_describe(X, gpu)}: the fit needs {readable(least)}"
                f"{others}, and {readable(free)} is free. {_REMEDIES}"
            )
    # The bus is slower than the host's memory, so streaming is only for those who insist.
    return (gpu, all_whole > free) if gpu and (required or all_whole <= free) else (HOST, False)


def _bytes_of(X: Any) -> int:
    if is_streamed(X):  # only a block is held at a time
        return 0
    return X.data.nbytes + X.indices.nbytes if is_sparse(X) else X.nbytes


def _bytes_needed(X: Any) -> int:
    """The least device memory for a fit, beyond what X holds there already."""
    stored = _SPARSE_ENTRY_BYTES * X.size if is_sparse(X) else _bytes_of(X)
    return stored - _bytes_of(X) * is_on_gpu(X) + 8 * _ROW_VECTORS * X.shape[0] + _WORKSPACE


def _describe(X: Any, device: Device) -> str:
    total = f" of {readable(device.memory()[1])}" if isinstance(device, Gpu) else ""
    n, p = X.shape
    kind = "X from disk" if is_streamed(X) else f"{X.dtype} X of {readable(_bytes_of(X))}"
    return f"a {n:,} x {p:,} {kind} on {device.name}{total}"
