"""What a cluster does to a job: launchers, several hosts, long messages, signals and full disks."""

import json
import os
import re
import signal
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose

from psfit.io.checkpoint_file import read_checkpoint
from psfit.problems.synthetic import planted
from tests import launching

pytestmark = pytest.mark.mpi

KILLS = int(os.environ.get("PSFIT_KILLS", "3"))
JOBS = {
    "folds": "fit --loss logistic --max-k 8 --l2 0.01 --folds 4",
    "proof": "fit --loss logistic -k 5 --l2 0.01 --solver exact --effort low",
}


@pytest.fixture
def data(tmp_path):
    problem = planted(3000, 100, 8, loss="logistic", snr=1)
    np.savez(tmp_path / "data.npz", X=problem.X, y=problem.y)
    return tmp_path / "data.npz"


def answer(job):
    assert job.returncode == 0, job.stderr
    return json.JSONDecoder().raw_decode(job.stdout[job.stdout.index("{") :])[0]


def assert_same_answer(found, expected):
    assert found["features"] == expected["features"]
    assert_allclose(found["coef"], expected["coef"], rtol=1e-8)


@pytest.mark.parametrize(("count", "delay"), [(2, 0), (4, 0.001)], ids=["two_hosts", "four_hosts"])
def test_a_fit_across(command, data, count, delay):
    options = "fit", data, "-k", 6, "--json", "--profile"
    job = launching.psfit(*options, ranks=count, **launching.on_hosts(count, delay))
    found = answer(job)
    assert [rank["host"] for rank in found["profile"]] == [f"host{i}" for i in range(count)]
    assert int(job.stderr.split()[-1]) > found["profile"][1]["bytes"]
    assert_same_answer(found, json.loads(command(*options).out))


def test_the_delay_between_four_hosts_is_real():
    code = """if True:
        import itertools, timeit
        from mpi4py.MPI import COMM_WORLD as world
        trips = []
        for one, other in itertools.combinations(range(4), 2):
            if world.rank == one:
                trips += timeit.repeat(lambda: world.sendrecv(0, other, source=other), number=1)
            for _ in range(5 * (world.rank == other)):
                world.send(world.recv(source=one), one)
        if trips := world.reduce(trips):
            print(min(trips))
    """
    job = launching.run("-c", code, ranks=4, timeout=60, **launching.on_hosts(4, 0.02))
    assert float(job.stdout) >= 0.04


def test_prterun_gives_the_model_that_mpirun_gives(data):
    prterun = Path(launching.launcher()).with_name("prterun")
    if not prterun.exists():
        pytest.skip("prterun comes with Open MPI 5")
    options = "fit", data, "-k", 6, "--json"
    job = launching.psfit(*options, under=[prterun, "-n", 2])
    assert job.stdout.count("n_ranks") == 1
    assert answer(job)["n_ranks"] == 2
    assert_same_answer(answer(job), answer(launching.psfit(*options, ranks=2)))
    assert answer(launching.psfit(*options, under=[prterun, "-n", 1]))["n_ranks"] == 1


def test_a_rank_known_only_to_pmix_does_not_fit_alone(data):
    job = launching.psfit("fit", data, "-k", 2, env={"PMIX_RANK": "1"})
    assert job.returncode != 0
    assert not job.stdout
    # MPICH refuses to start, and Open MPI starts alone.
    assert re.search(cause := "launcher (not compatible|belongs to another MPI)", job.stderr)
    doctor = launching.psfit("doctor", env={"PMIX_RANK": "1"})
    assert doctor.returncode != 0
    assert re.search(cause, doctor.stdout + doctor.stderr)


@pytest.mark.parametrize(
    ("length", "piece", "ranks"),
    [(5000, [64], 5), (5000, [], 3), pytest.param(2**31 + 2**20, [], 2, marks=pytest.mark.large)],
    ids=["in_pieces", "in_one_piece", "over_2_gib"],
)
def test_long_messages(length, piece, ranks):
    job = launching.run("-m", "tests.ranks.long_messages", length, *piece, ranks=ranks, timeout=600)
    assert job.returncode == 0, job.stderr
    assert "all ranks passed" in job.stdout


@pytest.mark.parametrize("name", JOBS)
def test_a_job_killed_at_random_moments_resumes_to_its_answer(data, name):
    subcommand, *options = JOBS[name].split()
    arguments, checkpoint = [subcommand, data, *options, "--json"], data.with_name("run.ckpt")
    expected = answer(launching.psfit(*arguments, ranks=2))
    arguments += ["--checkpoint", checkpoint, "--checkpoint-every", 0.05, "--resume"]
    rng, seconds, kills = np.random.default_rng(len(name)), sum(expected["phases"].values()), 0

    def kill(job):
        """At any moment after the first write; the ranks' start-up would use up most tries."""
        while job.poll() is None and not checkpoint.exists():
            time.sleep(0.01)
        time.sleep(rng.uniform(0, 0.8 * seconds))
        with suppress(psutil.Error, IndexError):  # it may just have ended
            victim = launching.ranks_of(job)[rng.integers(2)]
            whom, number = [
                (victim, signal.SIGKILL),
                (job, signal.SIGTERM),
                (victim, signal.SIGTERM),
            ][kills % 3]
            whom.send_signal(number)

    for _ in range(3 * KILLS):
        checkpoint.unlink(missing_ok=True)
        stopped = launching.psfit(*arguments, ranks=2, meanwhile=kill)
        assert "Traceback" not in stopped.stderr
        if not read_checkpoint(checkpoint).finished:
            if kills % 3 == 2:
                assert stopped.stderr.count("stopped by SIGTERM") == 1
            kills += 1
        found = answer(launching.psfit(*arguments, ranks=2))
        assert (found["features"], found["status"]) == (expected["features"], expected["status"])
        assert_allclose(found["coef"], expected["coef"], rtol=1e-7)
        if kills == KILLS:
            break
    assert kills == KILLS
    assert sorted(path.name for path in data.parent.iterdir()) == ["data.npz", "run.ckpt"]


def test_a_full_disk_leaves_the_model_and_the_checkpoint(data, tmp_path):
    """On a real file system, which is filled between two runs."""
    (tmp_path / "disk").mkdir()
    script = f"""
        mount -t tmpfs -o size=1m none {tmp_path}/disk || exit 99
        cd {tmp_path}/disk
        "$@" -k 2 > /dev/null && cp model.json run.ckpt .. || exit 1
        cat /dev/zero > filler 2> /dev/null
        "$@" -k 3
        echo status $?
        cmp model.json ../model.json && cmp run.ckpt ../run.ckpt && ls -A
    """
    under = [*launching.in_namespaces("--mount"), "sh", "-c", script, "sh"]
    job = launching.psfit(
        "fit", data, "--out", "model.json", "--checkpoint", "run.ckpt", under=under
    )
    if job.returncode == 99:
        pytest.skip("this machine mounts no file system for a user")
    assert "3 of 100 features" in job.stdout
    assert job.stdout.endswith("status 2\nfiller\nmodel.json\nrun.ckpt\n")
    for name in ("model.json", "run.ckpt"):
        assert f"cannot write {name}: No space left" in job.stderr
