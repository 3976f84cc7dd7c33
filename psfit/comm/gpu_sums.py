"""Sums of arrays on GPUs by NCCL or by a CUDA-aware MPI, and the choice between them."""

import ctypes
import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

import numpy as np

from psfit.comm.base import Communicator, GpuSums
from psfit.comm.messages import pieces
from psfit.kernels.host import Device

_VARIABLE = "PSFIT_GPU_SUMS"
_WAYS = ("nccl", "mpi", "host")
_TIMEOUT_VARIABLE, _TIMEOUT = "PSFIT_NCCL_TIMEOUT", "60"
# While NCCL starts, the ranks ask each other this often whether one has failed.
_ROLL_CALL_SECONDS = 0.5
# MPICH's MPIX_GPU_SUPPORT_CUDA and MPIX_GPU_SUPPORT_HIP.
_MPICH_CUDA, _MPICH_HIP = 0, 2
# Starting NCCL takes about a second, so the same processes on the same GPUs do it once.
_started: dict[tuple[Any, ...], "NcclSums | None"] = {}


class NcclSums:
    """Queued on the stream, like a kernel."""

    name = "NCCL"
    waits = False

    def __init__(self, nccl: Any, comm: Communicator, device: Device, timeout: float) -> None:
        self._nccl, self._cuda, token = nccl, device.xp.cuda, None
        with comm.agreed():
            token = None if comm.rank else nccl.get_unique_id()
        token, deadline = comm.broadcast(token), time.monotonic() + timeout

        def try_a_sum() -> None:  # NCCL connects only when it is first used
            self.sum(trial := device.xp.ones(1), to_root=False)
            if device.get(trial)[0] != comm.size:
                raise RuntimeError("a trial sum came out wrong")

        joined = _on_a_thread(device, lambda: nccl.NcclCommunicator(comm.size, token, comm.rank))
        try:
            self._ranks = _awaited(joined, comm, deadline)
            _awaited(_on_a_thread(device, try_a_sum), comm, deadline)
        except BaseException:
            # A trial that waits for a failed rank would hold up the stream for good.
            _on_a_thread(device, lambda: joined.result().abort())
            raise

    def sum(self, array: Any, to_root: bool) -> None:
        nccl, address, stream = self._nccl, array.data.ptr, self._cuda.get_current_stream().ptr
        arguments = address, address, array.size, nccl.NCCL_FLOAT64, nccl.NCCL_SUM
        if to_root:
            self._ranks.reduce(*arguments, 0, stream)
        else:
            self._ranks.allReduce(*arguments, stream)


def _on_a_thread(device: Device, call: Callable[[], Any]) -> Future[Any]:
    """For a call that may never return. An executor's thread would keep the process from ending."""
    future: Future[Any] = Future()
    gpu = device.xp.cuda.Device(device.xp.cuda.runtime.getDevice())

    def work() -> None:
        try:
            gpu.use()  # for good: going back to GPU 0 would give this rank a context there
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, name="psfit-nccl", daemon=True).start()
    return future


def _awaited(future: Future[Any], comm: Communicator, deadline: float) -> Any:
    """The result once every rank has one; or any rank's error or delay, on all. Collective."""
    while True:
        with comm.agreed():
            if done := bool(wait([future], _ROLL_CALL_SECONDS).done):
                future.result()
            elif time.monotonic() > deadline:
                raise RuntimeError(f"NCCL did not start in the time that {_TIMEOUT_VARIABLE} gives")
        if comm.sum(np.array([float(done)]))[0] == comm.size:
            return future.result()


def _timeout() -> float:
    given = os.environ.get(_TIMEOUT_VARIABLE) or _TIMEOUT
    with suppress(ValueError):
        if float(given) > 0:
            return float(given)
    raise ValueError(f"{_TIMEOUT_VARIABLE} must be a positive number of seconds, not {given!r}")


class AwareMPISums:
    """MPI reads the device's memory itself, but knows nothing of streams."""

    name = "CUDA-aware MPI"
    waits = True

    def __init__(self, mpi: Any, ranks: Any, gpu: Any) -> None:
        self._mpi, self._ranks, self._gpu = mpi, ranks, gpu

    def sum(self, array: Any, to_root: bool) -> None:
        views = pieces(array)
        self._gpu.wait()
        for piece in views:
            if not to_root:
                self._ranks.Allreduce(self._mpi.IN_PLACE, piece)
            elif self._ranks.rank:
                self._ranks.Reduce(piece, None)
            else:
                self._ranks.Reduce(self._mpi.IN_PLACE, piece)


def mpi_is_gpu_aware(mpi: Any, hip: bool) -> bool:
    """Whether the running MPI library says that it can read this maker's device memory."""
    try:
        shared = ctypes.CDLL(mpi.__file__)
    except OSError:
        return False
    # MPICH 3.4, on which Cray's is built, has Open MPI's query too, but fails an assertion in it.
    if query := getattr(shared, "MPIX_GPU_query_support", None):
        supported = ctypes.c_int(0)
        error = query(_MPICH_HIP if hip else _MPICH_CUDA, ctypes.byref(supported))
        return not error and bool(supported.value)
    query = getattr(shared, "MPIX_Query_rocm_support" if hip else "MPIX_Query_cuda_support", None)
    return query is not None and query() == 1


def choose_gpu_sums(comm: Communicator, mpi: Any, ranks: Any, device: Device) -> GpuSums | None:
    """The best way that every rank can take; None for host buffers. Collective.

    `ranks` is the mpi4py communicator under `comm`.
    """
    able, nccl = {"host"}, None
    with comm.agreed():
        wanted, timeout = os.environ.get(_VARIABLE), _timeout()
        if wanted and wanted not in _WAYS:
            raise ValueError(f"{_VARIABLE} must be one of {', '.join(_WAYS)}, not {wanted!r}")
        if device.is_gpu:
            from psfit.kernels.cuda import library

            if nccl := library.nccl():
                able.add("nccl")
            if wanted == "mpi" or mpi_is_gpu_aware(mpi, device.xp.cuda.runtime.is_hip):
                able.add("mpi")
    reports = comm.collect((able, wanted, device.identity, os.getpid()))
    able, wanted = set.intersection(*(report[0] for report in reports)), reports[0][1]
    if len({report[2] for report in reports}) < comm.size:  # NCCL refuses a shared GPU
        able.discard("nccl")
    with comm.agreed():
        if wanted and wanted not in able:
            raise RuntimeError(
                f"{_VARIABLE} is {wanted!r}, which needs every rank on a GPU"
                + ", each its own, and the NCCL library" * (wanted == "nccl")
            )
    members = tuple(report[2:] for report in reports)
    if "nccl" in able and wanted in (None, "", "nccl"):
        if members not in _started or (wanted and not _started[members]):
            _started[members] = _start_nccl(nccl, comm, device, timeout, required=bool(wanted))
        if _started[members]:
            return _started[members]
    return AwareMPISums(mpi, ranks, device) if "mpi" in able and wanted != "host" else None


def _start_nccl(
    nccl: Any, comm: Communicator, device: Device, timeout: float, required: bool
) -> NcclSums | None:
    try:
        return NcclSums(nccl, comm, device, timeout)
    except RuntimeError as error:
        if required:
            raise
        if comm.rank == 0:
            logging.getLogger("psfit").warning("NCCL failed, so MPI will do its sums: %s", error)
        return None
