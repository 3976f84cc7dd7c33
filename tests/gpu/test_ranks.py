"""The GPU code on real ranks under mpirun."""

import subprocess

import pytest

from tests.launching import on_two_nodes, run

pytestmark = pytest.mark.mpi

# As it behaves when built for CUDA with assertions on. It knows no HIP.
MPICH_3_4 = """
    #include <stdlib.h>
    int MPIX_Query_cuda_support() { abort(); }
    int MPIX_GPU_query_support(int kind, int *answer) { *answer = 1; return kind > 1 ? 12 : 0; }
"""


def scenario(*arguments, **options):
    job = run("-m", "tests.ranks.gpu_scenarios", *arguments, **options)
    assert job.returncode == 0, job.stderr
    assert "all ranks passed" in job.stdout
    return job.stdout


@pytest.mark.parametrize("name", ["every_way_of_summing", "errors", "aware_sums_in_pieces"])
def test_on_the_stand_in(machine, name):
    scenario(name, ranks=3)


def test_ranks_fall_back_together_from_nccl(machine):
    scenario("nccl_in_trouble_on_one_rank", ranks=3)


@pytest.mark.parametrize(
    ("source", "answers"),
    [
        (MPICH_3_4, "True False"),
        ("int MPIX_Query_cuda_support() { return 1; }", "True False"),
        ("int MPIX_Query_rocm_support() { return 1; }", "False True"),
    ],
    ids=["MPICH 3.4", "Open MPI for CUDA", "Open MPI for ROCm"],
)
def test_asking_a_library_whether_it_is_aware(machine, tmp_path, source, answers):
    build = "g++", "-x", "c", "-shared", "-fPIC", "-o", tmp_path / "mpi.so", "-"
    subprocess.run(build, input=source, text=True, check=True, timeout=60)
    code = (
        "import sys, types; from psfit.comm.gpu_sums import mpi_is_gpu_aware as ask;"
        "mpi = types.SimpleNamespace(__file__=sys.argv[1]); print(ask(mpi, False), ask(mpi, True))"
    )
    assert run("-c", code, tmp_path / "mpi.so").stdout.strip() == answers


def test_a_grid_on_the_stand_in(machine):
    scenario("grid_of_gpus", ranks=4, **on_two_nodes())


def test_doctor_names_the_devices_and_the_sums(machine):
    printed = scenario("doctor", ranks=2)
    assert "2 x stand-in (80 GB, kernels agree with the CPU)" in printed
    assert "GPU sums  NCCL" in printed


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fits", "grid_of_gpus"])
def test_on_real_gpus(real_gpu, name):
    scenario(name, "real", ranks=2)
