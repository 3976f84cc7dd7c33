"""cupy.cuda.nccl, carried by point-to-point MPI messages."""

import ctypes
import itertools
import threading

import numpy as np

from tests.gpu.standin.machine import MACHINE, Mirror

_tags = itertools.count(1000)
#: What goes wrong on this rank: "fails" or "hangs", under "joining" or "summing".
FAULTS = {}
#: The communicators of this rank that have not been aborted.
OPEN = set()
#: Set it before MPI ends, since threads that wait for a rank that never joins are polling it.
SHUT_DOWN = threading.Event()


class Communicator(Mirror):
    _path = "cupy.cuda.nccl.NcclCommunicator"

    def __init__(self, size, token, rank):
        from mpi4py import MPI

        self._world, (self._root, self._tag) = MPI.COMM_WORLD, token
        self._rank, own = rank, (MPI.COMM_WORLD.rank, MACHINE.first_gpu + MACHINE.current)
        self._aborted = threading.Event()
        self._suffer("joining")
        if rank:
            self._world.send(own, self._root, self._tag)
            self._receive(self._root, SHUT_DOWN)  # until all have joined
        else:
            others = [self._receive(MPI.ANY_SOURCE, SHUT_DOWN) for _ in range(size - 1)]
            self._others = sorted(other for other, _ in others)
            assert len({gpu for _, gpu in [own, *others]}) == size, "NCCL: duplicate GPU detected"
            for other in self._others:
                self._world.send(None, other, self._tag)
        OPEN.add(self)

    def _suffer(self, stage):
        if fault := FAULTS.get(stage):
            if fault == "hangs":
                self._aborted.wait()
            raise RuntimeError("NCCL_ERROR_SYSTEM_ERROR")

    def _receive(self, source, given_up):
        while not self._world.iprobe(source, self._tag):
            if given_up.wait(1e-5):
                raise RuntimeError("NCCL_ERROR_INTERNAL_ERROR")
        return self._world.recv(None, source, self._tag)

    def abort(self):
        OPEN.discard(self)
        self._aborted.set()

    def _sum(self, source, target, count, kind, operation):
        assert (source, kind, operation) == (target, Nccl.NCCL_FLOAT64, Nccl.NCCL_SUM)
        if not MACHINE.nccl_works:
            raise RuntimeError("NCCL_ERROR_SYSTEM_ERROR")
        self._suffer("summing")
        MACHINE.launches["nccl"] += 1
        array = np.ctypeslib.as_array((ctypes.c_double * count).from_address(target))
        if self._rank:
            self._world.send(array, self._root, self._tag)
        else:
            array += sum(self._receive(other, self._aborted) for other in self._others)
        return array

    def reduce(self, source, target, count, kind, operation, root, stream):
        assert root == 0
        self._sum(source, target, count, kind, operation)

    def allReduce(self, source, target, count, kind, operation, stream):
        array = self._sum(source, target, count, kind, operation)
        if self._rank:
            array[:] = self._receive(self._root, self._aborted)
        for other in () if self._rank else self._others:
            self._world.send(array, other, self._tag)


class Nccl(Mirror):
    _path = "cupy.cuda.nccl"
    NCCL_FLOAT64, NCCL_SUM = 8, 0
    available = property(lambda self: MACHINE.has_nccl)

    def get_unique_id(self):
        from mpi4py import MPI

        return MPI.COMM_WORLD.rank, next(_tags)

    def NcclCommunicator(self, size, token, rank):
        return Communicator(size, token, rank)
