"""Tests here run on the stand-in for CuPy, and under the `gpu` marker on a real GPU."""

import shutil
from importlib.util import find_spec

import pytest

from psfit.kernels.cuda import library
from psfit.kernels.cuda.gpu import open_gpu
from tests.gpu.standin.machine import MACHINE
from tests.gpu.standin.modules import MODULES
from tests.gpu.standin.names import require_in_cupy


@pytest.fixture
def machine(monkeypatch):
    """The stand-in. Afterwards, all that the test used of it must exist in the real CuPy."""
    if not shutil.which("g++"):
        pytest.skip("emulating CUDA kernels needs g++")
    monkeypatch.setattr(library, "load", MODULES.__getitem__)
    MACHINE.reset()
    open_gpu()
    MACHINE.reset()
    yield MACHINE
    if find_spec("cupy"):
        require_in_cupy(MACHINE.names)


@pytest.fixture
def real_gpu():
    try:
        return open_gpu()
    except library.GpuUnavailableError as error:
        if "cannot be used:" in str(error):  # it is there, and psfit fails on it
            raise
        pytest.skip(str(error)[:60])


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    request.getfixturevalue("machine" if request.param == "stand-in" else "real_gpu")
    return open_gpu()


@pytest.fixture
def all_on_device(monkeypatch):
    """Even small Gram blocks go to the GPU."""
    monkeypatch.setattr("psfit.solvers.bicadmm.on_data._DEVICE_GRAM_COLUMNS", 0)
