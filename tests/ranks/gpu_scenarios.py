"""``python -m tests.ranks.gpu_scenarios NAME [real]``: assertions that every rank makes."""

import os
import sys
import time
from importlib.util import find_spec
from itertools import product

import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

import psfit
from psfit.cli import main
from psfit.comm import gpu_sums, messages
from psfit.comm.mpi import connect
from psfit.kernels.cuda import gpu, library
from psfit.solvers import BiCADMM
from psfit.solvers.bicadmm.iteration import Iteration
from tests.gpu.standin import nccl
from tests.gpu.standin.machine import MACHINE
from tests.gpu.standin.modules import MODULES
from tests.gpu.standin.names import require_in_cupy
from tests.gpu.test_transfers import waits_in
from tests.ranks.scenarios import LOSSES, RANK, SIZE, WORLD, assert_identical_on_all_ranks, uneven
from tests.truth import assert_same_model, estimator, problem


def fits(losses=LOSSES):
    for loss in losses:
        X, y = problem(loss, n=400, p=10)
        cases = [
            (X, "auto", None),
            (X.astype(np.float32), "bicadmm", 0),
            (sparse.csr_array(X), "bicadmm", SIZE - 1),
            (X, "tracking", None),
        ]
        for matrix, solver, empty in cases:
            rows = uneven(400, empty)
            here = estimator(loss, 4, solver=solver, effort="low", comm=WORLD, device="cpu")
            there = clone(here).set_params(device="cuda").fit(matrix[rows], y[rows])
            assert_same_model(there, here.fit(matrix[rows], y[rows]))
            assert_identical_on_all_ranks(there)
            assert there.result_.device.startswith("cuda")
    return there.result_.device


def every_way_of_summing():
    aware, patch = gpu_sums.AwareMPISums, pytest.MonkeyPatch()
    patch.setattr(gpu_sums, "mpi_is_gpu_aware", lambda *_: MACHINE.mpi_is_aware)
    by_mpi = waits_in(patch, MACHINE, aware, "sum")
    steps = waits_in(patch, MACHINE, Iteration, "_step")
    machines = [
        # Visible GPUs, the first of them, NCCL installed, MPI aware; then what must happen.
        (SIZE, 0, True, True, "nccl", RANK),
        (1, RANK, True, False, "nccl", 0),  # as when Slurm binds a GPU to each task
        (2, 0, True, True, "mpi", RANK % 2),
        (2, 0, True, False, "host", RANK % 2),
        (SIZE, 0, RANK > 0, RANK > 0, "host", RANK),
    ]
    for gpus, first, has_nccl, is_aware, way, index in machines:
        MACHINE.reset(gpus)
        MACHINE.first_gpu, MACHINE.has_nccl, MACHINE.mpi_is_aware = first, has_nccl, is_aware
        gpu._gpu.cache_clear()
        by_mpi.clear()
        assert fits(LOSSES if way == "nccl" and gpus > 1 else ["squared"]) == f"cuda:{index}"
        assert MACHINE.contexts == {index}
        assert ("nccl" in MACHINE.launches, bool(by_mpi)) == (way == "nccl", way == "mpi")
        for loss in LOSSES:
            steps.clear()
            X, y = problem(loss)
            model = estimator(loss, 4, solver=BiCADMM.bare(max_iter=5), device="cuda", comm=WORLD)
            with pytest.warns(ConvergenceWarning):
                model.fit(X[uneven(120)], y[uneven(120)])
            assert steps == [1] * 5


def errors():
    X, y = problem("squared")
    model = estimator("squared", 4, device="cuda", comm=WORLD)
    MACHINE.reset(gpus=0 if RANK == 1 else SIZE)
    with pytest.raises(RuntimeError, match="rank 1: no GPU is visible"):
        model.fit(X, y)
    MACHINE.reset(SIZE, memory=10**6 if RANK == 2 else 10**10)
    with pytest.raises(MemoryError, match="rank 2: there is no room for a 120 x 12"):
        model.fit(X, y)
    MACHINE.reset(gpus=1, memory=6 * 10**8)
    with pytest.raises(MemoryError, match="for other ranks"):
        model.fit(X, y)

    MACHINE.reset(SIZE)
    with pytest.MonkeyPatch.context() as patch:
        if RANK == 1:
            patch.setattr("psfit.problems.dense.DenseDesign.gram", lambda *_: MACHINE.claim(10**12))
        with pytest.raises(MemoryError, match=r"rank 1: Out of memory.*120 x 12"):
            model.fit(X, y)
    gpu_sums._started.clear()
    MACHINE.nccl_works = False
    assert model.fit(X, y).support_.sum() == 4
    os.environ["PSFIT_GPU_SUMS"] = "nccl"
    with pytest.raises(RuntimeError, match="NCCL_ERROR"):
        model.fit(X, y)
    os.environ["PSFIT_GPU_SUMS"] = "host"
    MACHINE.reset(SIZE)
    model.fit(X, y)
    assert "nccl" not in MACHINE.launches
    MACHINE.reset(gpus=1)
    for wanted, message in (("nccl", "each its own"), ("fast", "must be one of")):
        os.environ["PSFIT_GPU_SUMS"] = wanted
        with pytest.raises((RuntimeError, ValueError), match=message):
            model.fit(X, y)


def nccl_in_trouble_on_one_rank():
    X, y = problem("squared")
    alone, rows = estimator("squared", 4).fit(X, y), uneven(120)
    model = clone(alone).set_params(device="cuda", comm=WORLD)
    MACHINE.reset(SIZE)
    for stage, fault, victim in product(("summing", "joining"), ("fails", "hangs"), (0, SIZE - 1)):
        nccl.FAULTS = {stage: fault} if victim == RANK else {}
        # A failure must not wait for the deadline, which here lies beyond the test's own.
        os.environ["PSFIT_NCCL_TIMEOUT"] = "1" if fault == "hangs" else "1000"
        gpu_sums._started.clear()
        assert_same_model(model.fit(X[rows], y[rows]), alone)
        assert list(gpu_sums._started.values()) == [None]
        while nccl.OPEN:
            time.sleep(0.01)
        cause = "PSFIT_NCCL_TIMEOUT" if fault == "hangs" else f"rank {victim}: NCCL_ERROR_SYSTEM"
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PSFIT_GPU_SUMS", "nccl")
            with pytest.raises(RuntimeError, match=cause):
                model.fit(X[rows], y[rows])
    nccl.SHUT_DOWN.set()  # a rank that hangs in joining stays so, and must still be able to exit
    os.environ["PSFIT_NCCL_TIMEOUT"] = "soon" if RANK == 1 else "5"
    with pytest.raises(ValueError, match="rank 1: PSFIT_NCCL_TIMEOUT must be a positive number"):
        model.fit(X[rows], y[rows])
    while WORLD.iprobe():  # MPICH cannot end with the stand-in's unanswered messages
        WORLD.recv()


def aware_sums_in_pieces():
    MACHINE.reset(SIZE)
    MACHINE.mpi_is_aware, messages.MOST_BYTES, os.environ["PSFIT_GPU_SUMS"] = True, 56, "mpi"
    comm, device, numbers = connect(WORLD), gpu.open_gpu(RANK), np.arange(30.0).reshape(5, 6)
    comm.use_device(device)
    assert [piece.size for piece in messages.pieces(device.put(numbers))] == [7, 7, 7, 7, 2]
    for to_root in (False, True):
        total = device.get(comm.sum_in_place(device.put(numbers), to_root=to_root))
        assert (to_root and RANK) or np.array_equal(total, SIZE * numbers)


def grid_of_gpus():
    MACHINE.reset(gpus=2)
    grid = psfit.Grid()
    MACHINE.first_gpu = 2 * grid.position[0]
    for loss in LOSSES:
        X, y = problem(loss, n=300, p=11)
        rows, columns = grid.block(*X.shape)
        for matrix, solver in ((X, "auto"), (sparse.csr_array(X), "bicadmm")):
            alone = estimator(loss, 4, solver=solver, effort="low").fit(matrix, y)
            model = clone(alone).set_params(comm=grid, device="cuda")
            assert_same_model(model.fit(matrix[rows, columns], y[rows]), alone)
    if library.load == MODULES.__getitem__:
        assert model.result_.device == f"cuda:{grid.position[1]}"
        assert MACHINE.launches["nccl"]


def doctor():
    MACHINE.reset(SIZE)
    assert main(["doctor"]) == 0


if __name__ == "__main__":
    if sys.argv[2:] != ["real"]:
        library.load = MODULES.__getitem__
    globals()[sys.argv[1]]()
    if find_spec("cupy") and RANK == 0:
        require_in_cupy(MACHINE.names)
    if WORLD.allreduce(1) == SIZE and RANK == 0:
        print("all ranks passed")
