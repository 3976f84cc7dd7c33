"""cupy.cuda.nccl, carried by point-to-point MPI messages."""

import ctypes
import itertools

import numpy as np

from tests.gpu.standin.machine import MACHINE, Mirror

_tags = itertools.count(1000)


class Communicator(Mirror):
    _path = "cupy.cuda.nccl.NcclCommunicator"

    def __init__(self, size, token, rank):
        from mpi4py import MPI

        self._world, (self._root, self._tag) = MPI.COMM_WORLD, token
        self._rank, own = rank, (MPI.COMM_WORLD.rank, MACHINE.first_gpu + MACHINE.current)
        if rank:
            self._world.send(own, self._root, self._tag)
            return
        others = [self._world.recv(tag=self._tag) for _ in range(size - 1)]
        self._others = sorted(other for other, _ in others)
        assert len({gpu for _, gpu in [own, *others]}) == size, "NCCL: duplicate GPU detected"
        for other in self._others:
            self._world.send(None, other, self._tag)

    def _sum(self, source, target, count, kind, operation):
        assert (source, kind, operation) == (target, Nccl.NCCL_FLOAT64, Nccl.NCCL_SUM)
        if not MACHINE.nccl_works:
            raise RuntimeError("NCCL_ERROR_SYSTEM_ERROR")
        MACHINE.launches["nccl"] += 1
        array = np.ctypeslib.as_array((ctypes.c_double * count).from_address(target))
        if self._rank:
            self._world.send(array, self._root, self._tag)
        else:
            array += sum(self._world.recv(None, other, self._tag) for other in self._others)
        return array

    def reduce(self, source, target, count, kind, operation, root, stream):
        assert root == 0
        self._sum(source, target, count, kind, operation)

    def allReduce(self, source, target, count, kind, operation, stream):
        array = self._sum(source, target, count, kind, operation)
        if self._rank:
            array[:] = self._world.recv(None, self._root, self._tag)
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
        ranks = Communicator(size, token, rank)
        if rank:  # until all have joined
            ranks._world.recv(None, *token)
        return ranks
