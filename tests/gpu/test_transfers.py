"""What crosses between host and device, and how often the host waits, counted by the stand-in."""

import numpy as np
import pytest
from scipy import linalg, sparse
from sklearn.exceptions import ConvergenceWarning

from psfit import fit_path, kernels, sparsify
from psfit.comm.coordinator import Coordinator
from psfit.kernels.cuda import sources
from psfit.kernels.cuda.gpu import gpu_at, open_gpu
from psfit.solvers import BiCADMM, TrackingAL
from psfit.solvers.bicadmm.iteration import Iteration
from psfit.solvers.tracking.iteration import Tracking
from tests.gpu.standin.names import require_in_cupy
from tests.truth import assert_same_model, estimator, problem


def test_the_stand_in_refuses_to_mix(machine):
    machine.gpus = 2
    here, there = np.ones(3), open_gpu().put(np.ones(3))
    mixes = [
        lambda: there + here,
        lambda: here * there,
        lambda: here @ there,
        lambda: np.asarray(there),
        lambda: np.concatenate([there, there]),
        lambda: np.sqrt(there),
        lambda: there[np.arange(2)],
        lambda: there.__setitem__(slice(None), here),
        lambda: linalg.norm(there),
        lambda: memoryview(there),
    ]
    for mix in mixes:
        with pytest.raises(TypeError):
            mix()
    with pytest.raises(Exception, match=r"Cannot determine Numba type|device array"):
        kernels.l0_proximal(there, np.arange(4), 1)
    with gpu_at(1).current(), pytest.raises(AssertionError, match="current device"):
        there + 1


def test_the_check_of_names_can_fail():
    pytest.importorskip("cupy")
    require_in_cupy([("cupy.ndarray.get", 0, ("out",)), ("cupy.empty", 1, ("order",))])
    wrong = [
        ("cupy.linalg.cho_solve", None, ()),
        ("cupy.ndarray.get", 0, ("into",)),
        ("cupy.sqrt", 1, ("where",)),
        ("cupy.RawModule", 0, ("source",)),
        ("cupy.cuda.nccl.NcclCommunicator.allReduce", 5, ()),
        ("cupyx.scipy.sparse.csr_matrix.rows", None, ()),
    ]
    for use in wrong:
        with pytest.raises(AssertionError, match=use[0]):
            require_in_cupy([use])


def test_fits_use_every_kernel(machine, all_on_device):
    fit_path(
        estimator("squared", 16, device="cuda", effort="low"), *problem("squared", 1100, 1000, 16)
    )
    X, y = problem("logistic", n=80, p=40, correlation=0.9)
    for loss, matrix in (("squared", sparse.csr_array(X)), ("logistic", X.astype(np.float32))):
        estimator(loss, 6, device="cuda", effort="low", solver="bicadmm").fit(matrix, y)
    estimator("logistic", 3, device="cuda", solver="tracking").fit(X[:, :9].astype(np.float32), y)
    W, gram = map(open_gpu().upload, (X[:40, :3].copy(), X.T @ X))
    for pattern in ("unstructured", "per_output", "2:4"):
        sparsify(W, gram, 0.5, pattern=pattern)
    assert set(machine.launches) == {name for names, _ in sources.FILES.values() for name in names}


@pytest.mark.parametrize("solver", ["auto", "bicadmm", "tracking"])
@pytest.mark.parametrize("form", [np.asarray, np.float32, sparse.csr_array])
def test_x_crosses_once_and_no_row_comes_back(machine, loss, solver, form):
    n = 4001
    X, y = problem(loss, n=n, p=8, k=2)
    X = form(X * (np.abs(X) > 0.3))
    size = X.data.nbytes + X.indices.nbytes + X.indptr.nbytes if sparse.issparse(X) else X.nbytes
    model = estimator(loss, 2, device="cuda", solver=solver, effort="low")
    for given, expected in ((X, size), (open_gpu().upload(X), 0)):
        machine.uploads.clear()
        model.fit(given, y)
        assert sum(part for part in machine.uploads if part >= n) == expected + 2 * 8 * n
        assert max(machine.downloads) < n


@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, lambda X: X.repeat(2, 1)[:, ::2]])
@pytest.mark.parametrize("n_threads", [1, 3])
def test_the_first_pass_keeps_up_with_the_upload(machine, monkeypatch, form, n_threads):
    monkeypatch.setattr("psfit.kernels.cuda.transfer.PIECE_BYTES", 8 * 600 * 5)
    monkeypatch.setattr("psfit.kernels.threads.ENTRIES_PER_THREAD", 1000)
    X, y = problem("squared", n=600, p=99)
    model = estimator("squared", 4, device="cuda", effort="low", n_threads=n_threads)
    assert_same_model(model.fit(form(X), y), estimator("squared", 4, effort="low").fit(X, y))
    assert machine.launches["dense_moments"] >= 20
    assert model.result_.timings["transfer"] > 0


def waits_in(monkeypatch, machine, kind, name):
    """A list that gets the number of waits in each call of a method."""
    counts, method = [], getattr(kind, name)

    def counted(*arguments):
        before = machine.waits
        result = method(*arguments)
        counts.append(machine.waits - before)
        return result

    monkeypatch.setattr(kind, name, counted)
    return counts


@pytest.mark.parametrize("form", [np.asarray, np.float32, sparse.csr_array])
@pytest.mark.parametrize("widest_hessian", [5, 2048])
def test_one_wait_in_an_admm_iteration(machine, monkeypatch, loss, form, widest_hessian):
    monkeypatch.setattr("psfit.problems.proximal._LARGEST_LOCAL_HESSIAN", widest_hessian)
    counts = waits_in(monkeypatch, machine, Iteration, "_step")
    X, y = problem(loss)
    with pytest.warns(ConvergenceWarning):
        estimator(loss, 4, device="cuda", solver=BiCADMM.bare(max_iter=12, tol=0)).fit(form(X), y)
    # CuPy checks a sparse matrix before its first product.
    assert counts[0] <= 1 + (form is sparse.csr_array)
    assert counts[1:] == [1] * 11


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_one_wait_in_a_tracking_step(machine, monkeypatch, loss, form):
    counts = waits_in(monkeypatch, machine, Tracking, "_step")
    X, y = problem(loss)
    estimator(loss, 4, device="cuda", solver=TrackingAL()).fit(form(X), y)
    assert set(counts) == {1}


def test_one_wait_in_a_newton_step_or_any_other_request(machine, monkeypatch, loss):
    counts = waits_in(monkeypatch, machine, Coordinator, "sum")
    estimator(loss, 6, device="cuda", effort="low").fit(*problem(loss, n=1100, p=1000, k=6))
    assert max(counts) == 1


@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, np.float32])
def test_the_device_holds_no_second_copy(machine, monkeypatch, loss, form):
    monkeypatch.setattr("psfit.problems.dense._GPU_BLOCK_ENTRIES", 50_000)
    X, y = problem(loss, n=2500, p=3000, k=5)
    estimator(loss, 5, device="cuda", effort="low").fit(X := form(X), y)
    assert X.nbytes < machine.peak < 1.5 * X.nbytes
