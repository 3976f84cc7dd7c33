"""Fits on one process work without MPI, without Numba, and with nowhere to cache."""

from tests.launching import run

FIT = """
import numpy as np, psfit
X = np.random.default_rng(0).normal(size=(30, 5))
print(psfit.SparseRegressor(1, effort="low").fit(X, X[:, 3]).get_support(indices=True))
"""
DOCTOR = "from psfit.cli import main; assert main(['doctor']) == 0\n"


def test_without_an_mpi_library():
    ask = "psfit.SparseRegressor(comm='world').fit(X, X[:, 0])"
    job = run("-c", FIT + DOCTOR + ask, env={"MPI4PY_LIBMPI": "no-such-library"})
    assert job.stdout.startswith("[3]")
    assert "pip install mpich" in job.stdout
    assert "pip install mpich" in job.stderr.splitlines()[-1]


def test_without_numba():
    job = run("-c", "import sys; sys.modules['numba'] = None" + FIT + DOCTOR)
    assert job.stdout.startswith("[3]"), job.stderr
    assert "faster with Numba" in job.stdout


def test_with_no_folder_to_cache_in():
    # Permissions do not stop root, so refuse the write with which Numba probes each folder.
    read_only = """
import tempfile
def refuse(*args, **kwargs): raise PermissionError
tempfile.TemporaryFile = refuse
"""
    job = run("-c", read_only + FIT + DOCTOR)
    assert job.stdout.startswith("[3]"), job.stderr
    assert "NUMBA_CACHE_DIR" in job.stdout
