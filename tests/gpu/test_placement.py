"""Which device a fit takes, and what it says when it cannot have one."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import sparse

from psfit import SparseRegressor, run_agents
from psfit.kernels.cuda import library
from psfit.kernels.cuda.gpu import gpu_at, open_gpu
from psfit.problems import placement
from tests.gpu.standin import modules
from tests.launching import psfit, run
from tests.truth import assert_same_model, estimator, problem

X, y = problem("squared")


def fit(X=X, y=y, **settings):
    return SparseRegressor(4, effort="low", **settings).fit(X, y)


@pytest.fixture
def worth_it(monkeypatch):
    monkeypatch.setattr(placement, "_START", -1.0)


@pytest.mark.parametrize(
    ("shape", "k", "quadratic", "threads", "fits", "gains"),
    [
        ((1000, 100), 10, False, 1, 100, False),
        ((50_000, 1000), 50, True, 1, 1, False),
        ((1_000_000, 4000), 50, True, 16, 1, False),  # an H100 took 4.0 s, and its host 1.5 s
        ((1_000_000, 4000), 50, False, 1, 1, True),
        ((1_000_000, 4000), 50, False, 4, 10, True),
        ((100_000, 4000), 800, True, 1, 1, True),
    ],
)
def test_which_problems_gain(shape, k, quadratic, threads, fits, gains):
    X = np.broadcast_to(np.float32(0), shape)
    assert placement.gains_from_gpu(X, k, quadratic=quadratic, threads=threads, fits=fits) is gains


def test_auto_leaves_a_small_problem_on_the_cpu(machine):
    assert fit().result_.device == "cpu"
    assert not machine.uploads


def test_auto_takes_a_gpu_that_gains_unless_told_not_to(machine, worth_it):
    assert (fit().result_.device, fit(device="cpu").result_.device) == ("cuda:0", "cpu")


def test_a_small_fit_does_not_import_cupy():
    code = "import sys, psfit; psfit.SparseRegressor(1).fit([[1], [2]], [1, 2]);"
    assert run("-c", code + "print('cupy' in sys.modules)").stdout == "False\n"


def test_without_a_visible_gpu(machine, worth_it, monkeypatch):
    machine.gpus = 0
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert fit().result_.device == "cpu"
    with pytest.raises(RuntimeError, match=r"no GPU is visible.*CUDA_VISIBLE_DEVICES is ''"):
        fit(device="cuda")


def test_with_a_cuda_library_missing(machine, worth_it, monkeypatch):
    def missing(matrix):
        raise ImportError("libcusolver.so.12: cannot open shared object file")

    machine.gpus, machine.current = 9, 8
    monkeypatch.setattr(modules.Linalg, "inv", staticmethod(missing))
    assert fit().result_.device == "cpu"
    with pytest.raises(RuntimeError, match=r"libcusolver.*`cuda13` and `cuda12` extras"):
        fit(device="cuda")


def test_without_cupy(worth_it, monkeypatch):
    def absent(name):
        raise ModuleNotFoundError(name="cupy")

    monkeypatch.setattr(library, "import_module", absent)
    assert fit().result_.device == "cpu"
    with pytest.raises(RuntimeError, match=r"CuPy, which is not installed.*`cuda13` or `cuda12`"):
        fit(device="cuda")


def test_the_real_cupy_without_a_gpu(tmp_path):
    pytest.importorskip("cupy")
    (tmp_path / "data.csv").write_text("x,y\n1,2\n2,3\n3,5\n4,4\n")
    options = "--target", "y", "-k", 1, "--device", "cuda"
    job = psfit("fit", tmp_path / "data.csv", *options, env={"CUDA_VISIBLE_DEVICES": ""})
    assert job.returncode == 2
    assert "driver is missing" in job.stderr or "no GPU is visible" in job.stderr
    assert "Traceback" not in job.stderr


def test_an_unknown_device():
    with pytest.raises(ValueError, match="device must be one of 'auto', 'cpu', 'cuda', not 'gpu'"):
        fit(device="gpu")


@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, np.float32])
@pytest.mark.parametrize("solver", ["auto", "bicadmm"])
def test_a_dense_shard_that_is_too_large_is_streamed(
    machine, monkeypatch, worth_it, loss, form, solver
):
    monkeypatch.setattr(placement, "_WORKSPACE", 0)
    X, y = problem(loss, n=1000, p=1500)
    machine.memory = (X := form(X)).nbytes * 3 // 4
    models = {
        device: estimator(loss, 4, effort="low", solver=solver, device=device).fit(X, y)
        for device in ("auto", "cuda")
    }
    assert [model.result_.device for model in models.values()] == ["cpu", "cuda:0"]
    assert_same_model(*models.values())
    X[700, 3] = np.nan
    with pytest.raises(ValueError, match="NaN at row 700, column 3"):
        fit(X, y, device="cuda")


def test_a_sparse_shard_that_is_too_large_is_refused(machine, worth_it):
    machine.memory = 270 * 10**6
    X, y = problem("squared", n=10_000, p=100)
    X = sparse.csr_array(X)
    assert fit(X, y).result_.device == "cpu"
    sizes = r"10,000 x 100 float64 X of 12.0 MB on cuda:0.*needs \d+.\d MB, and 270.0 MB is free"
    with pytest.raises(MemoryError, match=sizes):
        fit(X, y, device="cuda")
    assert not machine.uploads


def test_long_sparse_indices_need_a_recent_cupy(machine, monkeypatch):
    monkeypatch.setattr(modules.Cupy, "__version__", "14.0.1")
    with pytest.raises(RuntimeError, match=r"64-bit indices, and so CuPy 14\.1"):
        open_gpu().upload(sparse.csr_array((1, 2**31)))


def test_a_gpu_with_a_wrong_kernel_is_not_used(machine, worth_it, command):
    machine.gpus, machine.current, machine.wrong = 8, 7, "dense_moments"
    fault = r"cuda:7 \(stand-in\) gives other results than the CPU in dense_moments\."
    for matrix in (X, gpu_at(7).put(X)):
        with pytest.warns(RuntimeWarning, match=fault):
            model = fit(matrix)
        assert model.result_.device == "cpu"
        assert_same_model(model, fit(device="cpu"))
    with pytest.raises(RuntimeError, match=fault):
        fit(device="cuda")
    assert "in dense_moments" in command("doctor").out.partition("To fix:")[2]


@pytest.mark.parametrize("solver", ["auto", "bicadmm", "tracking"])
@pytest.mark.parametrize("agents", [1, 2])
def test_memory_that_runs_out_later_is_explained(machine, monkeypatch, solver, agents):
    def starved(*arguments):
        machine.claim(10**12)

    def agent(comm):
        with pytest.raises(MemoryError, match=r"120 x 12 float64 X.*80.00 GB.*device='cpu'"):
            fit(device="cuda", solver=solver, comm=comm)

    monkeypatch.setattr("psfit.problems.dense.DenseDesign.gram", starved)
    run_agents(agents, agent)


def test_a_fit_runs_where_its_data_is(machine):
    machine.gpus = 3
    with gpu_at(2).current():
        there = open_gpu().put(X)
    model = fit(there)
    assert (model.result_.device, machine.current) == ("cuda:2", 0)
    np.testing.assert_allclose(model.predict(there), fit().predict(X))


@pytest.mark.parametrize("solver", ["bicadmm", "tracking"])
def test_agents_take_gpus_in_turn_and_may_mix_devices(machine, loss, solver):
    machine.gpus = 2
    X, y = problem(loss, n=200)

    def agent(comm, device):
        settings = {"device": "cpu" if comm.rank == 3 else device, "solver": solver, "comm": comm}
        return estimator(loss, 4, effort="low", **settings).fit(
            X[comm.rank :: 4], y[comm.rank :: 4]
        )

    models = run_agents(4, lambda comm: agent(comm, "cuda"))
    assert [model.result_.device for model in models] == ["cuda:0", "cuda:1", "cuda:0", "cpu"]
    assert_same_model(models[1], run_agents(4, lambda comm: agent(comm, "cpu"))[0])


def test_a_real_mpi_library_is_asked_whether_it_is_aware():
    from psfit.comm.gpu_sums import mpi_is_gpu_aware

    code = (
        "from mpi4py import MPI; import ctypes; from psfit.comm.gpu_sums import *;"
        "print(ctypes.CDLL(MPI.__file__).MPIX_Query_cuda_support() == mpi_is_gpu_aware(MPI, False))"
    )
    assert run("-c", code).stdout == "True\n"
    assert not mpi_is_gpu_aware(SimpleNamespace(__file__="no-such-library"), False)
