"""Sums of arrays on GPUs by NCCL or by a CUDA-aware MPI, and the choice between them."""

import ctypes
import logging
import os
from typing import Any

from psfit.comm.base import Communicator, GpuSums
from psfit.kernels.host import Device

_VARIABLE = "PSFIT_GPU_SUMS"
_WAYS = ("nccl", "mpi", "host")
_QUERIES = "MPIX_Query_cuda_support", "MPIX_Query_rocm_support", "MPIX_Query_hip_support"
# Starting NCCL takes about a second, so the same processes on the same GPUs do it once.
_started: dict[tuple[Any, ...], "NcclSums | None"] = {}


class NcclSums:
    """Queued on the stream, like a kernel."""

    name = "NCCL"
    waits = False

    def __init__(self, nccl: Any, comm: Communicator, device: Device) -> None:
        self._nccl, self._cuda, token = nccl, device.xp.cuda, None
        with comm.agreed():
            token = None if comm.rank else nccl.get_unique_id()
        token = comm.broadcast(token)
        with comm.agreed():
            self._ranks = nccl.NcclCommunicator(comm.size, token, comm.rank)
        with comm.agreed():  # NCCL connects only when it is first used
            self.sum(trial := device.xp.ones(1), to_root=False)
            if device.get(trial)[0] != comm.size:
                raise RuntimeError("a trial sum came out wrong")

    def sum(self, array: Any, to_root: bool) -> None:
        nccl, address, stream = self._nccl, array.data.ptr, self._cuda.get_current_stream().ptr
        arguments = address, address, array.size, nccl.NCCL_FLOAT64, nccl.NCCL_SUM
        if to_root:
            self._ranks.reduce(*arguments, 0, stream)
        else:
            self._ranks.allReduce(*arguments, stream)


class AwareMPISums:
    """MPI reads the device's memory itself, but knows nothing of streams."""

    name = "CUDA-aware MPI"
    waits = True

    def __init__(self, mpi: Any, ranks: Any, gpu: Any) -> None:
        self._mpi, self._ranks, self._gpu = mpi, ranks, gpu

    def sum(self, array: Any, to_root: bool) -> None:
        self._gpu.wait()
        if not to_root:
            self._ranks.Allreduce(self._mpi.IN_PLACE, array)
        elif self._ranks.rank:
            self._ranks.Reduce(array, None)
        else:
            self._ranks.Reduce(self._mpi.IN_PLACE, array)


def mpi_is_gpu_aware(mpi: Any, hip: bool) -> bool:
    """Whether the running MPI library says that it can read this maker's device memory."""
    try:
        shared = ctypes.CDLL(mpi.__file__)
    except OSError:
        return False
    queries = _QUERIES[1:] if hip else _QUERIES[:1]
    return any(hasattr(shared, query) and getattr(shared, query)() == 1 for query in queries)


def choose_gpu_sums(comm: Communicator, mpi: Any, ranks: Any, device: Device) -> GpuSums | None:
    """The best way that every rank can take; None for host buffers. Collective.

    `ranks` is the mpi4py communicator under `comm`.
    """
    able, nccl = {"host"}, None
    with comm.agreed():
        wanted = os.environ.get(_VARIABLE)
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
            _started[members] = _start_nccl(nccl, comm, device, required=bool(wanted))
        if _started[members]:
            return _started[members]
    return AwareMPISums(mpi, ranks, device) if "mpi" in able and wanted != "host" else None


def _start_nccl(nccl: Any, comm: Communicator, device: Device, required: bool) -> NcclSums | None:
    try:
        return NcclSums(nccl, comm, device)
    except RuntimeError as error:
        if required:
            raise
        if comm.rank == 0:
            logging.getLogger("psfit").warning("NCCL failed, so MPI will do its sums: %s", error)
        return None
