"""Real ranks under mpirun."""

import json
import signal

import numpy as np
import pytest

from tests.launching import ROOT, on_two_nodes, psfit, run

pytestmark = pytest.mark.mpi


def scenario(name, ranks, *arguments):
    return run("-m", "tests.ranks.scenarios", name, *arguments, ranks=ranks)


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        *[("same_as_one_process", ranks) for ranks in (1, 2, 3, 4)],
        ("published_iteration", 3),
        ("traffic", 2),
        ("text_and_labels", 3),
        ("communicators", 3),
        ("errors", 3),
        ("networks", 4),
        ("every_model", 3),
        ("proofs", 2),
        ("shared_search", 3),
    ],
)
def test_scenario(name, ranks):
    job = scenario(name, ranks)
    assert job.returncode == 0, job.stderr
    assert "all ranks passed" in job.stdout


def test_columns_split_within_two_nodes():
    job = run("-m", "tests.ranks.scenarios", "grid", ranks=4, **on_two_nodes())
    assert job.returncode == 0, job.stderr
    assert "all ranks passed" in job.stdout


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("uncaught_on_one_rank", "KeyError: 'only here'"),
        ("uncaught_on_all_ranks", "ValueError: rank 1: k must"),
    ],
)
def test_an_uncaught_error_ends_the_job_with_one_message(name, message):
    job = scenario(name, 3)
    assert job.returncode != 0
    assert job.stderr.count(message) == job.stderr.count("Traceback") == 1


def test_a_rank_that_fails_before_mpi_starts_ends_the_job():
    code = (
        "import psfit; from psfit.comm.launch import launcher_rank; 1 / launcher_rank();"
        "psfit.SparseRegressor(comm='world').fit([[1], [2]], [1, 2])"
    )
    job = run("-c", code, ranks=2, timeout=60)
    assert job.returncode != 0
    assert job.stderr.count("ZeroDivisionError") == 1


def test_a_crash_on_one_rank_ends_the_command(tmp_path):
    (tmp_path / "data.csv").write_text("x,y\n1,2\n2,3\n3,5\n4,4\n")
    job = scenario(
        "crash_in_the_command", 3, "fit", tmp_path / "data.csv", "--target", "y", "-k", 1
    )
    assert job.returncode != 0
    assert job.stderr.count("Traceback") == job.stderr.count("TypeError") == 1


def test_a_launcher_from_another_mpi_is_refused():
    foreign = {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "0"}
    job = psfit("fit", "data.csv", "--target", "y", "-k", 1, env=foreign)
    assert job.returncode == 2
    assert "launcher belongs to another MPI" in job.stderr
    doctor = psfit("doctor", env=foreign)
    assert doctor.returncode == 1
    assert "launcher belongs to another MPI" in doctor.stdout


def test_doctor_reports_once():
    job = psfit("doctor", ranks=2)
    assert job.returncode == 0
    assert job.stdout.count("2 on 1 host") == 1


def test_the_column_split_example():
    job = run(ROOT / "examples" / "column_split.py", ranks=4)
    assert "2 x 2 ranks" in job.stdout
    assert "Chose [3, 700, 1200, 1999], with R^2 0.80" in job.stdout


def test_the_example():
    job = run(ROOT / "examples" / "mpi_fit.py", ranks=2)
    assert "on 2 ranks" in job.stdout
    assert "Held-out accuracy 9" in job.stdout


@pytest.mark.parametrize("ranks", [None, 2])
def test_ctrl_c_ends_a_proof_with_its_model(tmp_path, ranks):
    table = np.random.default_rng(0).normal(size=(60, 121))
    names = ",".join(["y", *(f"x{j}" for j in range(120))])
    np.savetxt(tmp_path / "hard.csv", table, delimiter=",", header=names, comments="")
    model = "--target", "y", "-k", 12, "--l2", 0.01, "--solver", "exact"
    output = "--verbose", "--json", "--out", tmp_path / "model.json"
    cue = "gap", signal.SIGINT
    job = psfit("fit", tmp_path / "hard.csv", *model, *output, ranks=ranks, cue=cue)
    result = json.loads(job.stdout[job.stdout.index("{") :])
    assert (result["status"], len(result["features"])) == ("interrupted", 12)
    assert 0 < result["lower_bound"] < result["objective"]
    assert (tmp_path / "model.json").exists()
