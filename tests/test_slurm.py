"""Jobs under the real Slurm that `make test-slurm` starts."""

import json
import os
import re
import shlex
import subprocess
import sys
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose

import psfit
from psfit.cli import main
from psfit.io.checkpoint_file import read_checkpoint
from psfit.problems.synthetic import planted
from tests.launching import ROOT

pytestmark = pytest.mark.skipif("PSFIT_SLURM" not in os.environ, reason="run `make test-slurm`")

OPEN_MPI = os.environ.get("PSFIT_OPEN_MPI")
# By srun's --mpi.
LIBRARIES = {"pmi2": "", "pmix": f"export MPI4PY_LIBMPI={OPEN_MPI}/lib/libmpi.so.40"}
SITE_LINES = re.compile(r"# The site's lines:.*# End of the site's lines", re.DOTALL)
# The script, the MPI, what each run does (see `overrunning`), and the most requeues.
JOBS = {
    "resumed": ("nvidia", "pmix", "advances advances", 20),
    "stalled": ("amd", "pmi2", "advances stalls", 20),
    "capped": ("amd", "pmi2", "advances advances", 1),
}


def output(*command, **options):
    variables = os.environ | {"PYTHONPATH": str(ROOT), "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(
        command, env=variables, capture_output=True, text=True, timeout=120, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def script(name):
    return (ROOT / "examples" / "slurm" / f"{name}.sbatch").read_text()


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """Beside them lies the model of an uninterrupted run, which also compiles the kernels."""
    folder, problem = tmp_path_factory.mktemp("shards"), planted(3000, 80, 50, loss="logistic")
    for index, rows in enumerate(np.array_split(np.arange(3000), 2)):
        np.savez(folder / f"{index}.npz", X=problem.X[rows], y=problem.y[rows])
    out = folder.with_name("model.json")
    assert main(["fit", str(folder), "--target", "y", "-k", "50", "--out", str(out)]) == 0
    return folder


@pytest.fixture(scope="module")
def ended(shards, tmp_path_factory):
    """A job's folder, log and record, once it has ended.

    All are submitted at once, since Slurm looks at time limits only every 30 s.
    """
    jobs = {}
    for name, (site, mpi, runs, most_requeues) in JOBS.items():
        (folder := tmp_path_factory.mktemp(name)).joinpath("shards").symlink_to(shards)
        command = folder / "psfit"
        command.write_text(f'#!/bin/sh\nexec {sys.executable} -m tests.ranks.overrunning "$@"\n')
        command.chmod(0o700)
        own = f"""#SBATCH --ntasks=2
            {LIBRARIES[mpi]}
            export PATH={folder}:$PATH PSFIT_RUNS="{runs}"
            device=cpu most_requeues={most_requeues} launch=(srun --mpi={mpi})
        """
        text, replaced = SITE_LINES.subn(own + "#", script(site))
        assert replaced == 1
        jobs[name] = folder, output("sbatch", "--parsable", input=text, cwd=folder).strip()

    def wait(name):
        (folder, job), deadline = jobs[name], time.monotonic() + 400
        while output("squeue", "--noheader", "--jobs", job) and time.monotonic() < deadline:
            time.sleep(0.5)
        record = dict(re.findall(r"(\w+)=(\S*)", output("scontrol", "show", "job", job)))
        return folder, (folder / f"slurm-{job}.out").read_text(), record

    return wait


def test_slurm_listens_on_the_loopback_only():
    listening = output("ss", "--listening", "--tcp", "--udp", "--numeric", "--no-header")
    assert {line.split()[4] for line in listening.splitlines()} == {
        "127.0.0.1:6817",
        "127.0.0.1:6818",
    }
    # srun and MPI open ports too, on whatever networks there are.
    assert [link["ifname"] for link in json.loads(output("ip", "-json", "link"))] == ["lo"]


def test_the_scripts_differ_in_the_sites_lines_only():
    nvidia, amd = (SITE_LINES.sub("", script(name)).splitlines()[2:] for name in ("nvidia", "amd"))
    assert nvidia == amd


@pytest.mark.parametrize("mpi", LIBRARIES)
def test_at_the_prompt_of_a_larger_allocation(shards, tmp_path, mpi):
    fit = f"{sys.executable} -m psfit fit {shards} --target y -k 2 --json"
    # Left to itself, MPICH's would call srun, and wait for the cores that the shell holds.
    launchers = {
        "pmi2": "mpirun -launcher fork",
        "pmix": f"{OPEN_MPI}/bin/prterun --allow-run-as-root",
    }
    (tmp_path / "typed").write_text(f"""
        {LIBRARIES[mpi]}
        {fit} > alone.json
        {sys.executable} -m psfit doctor > doctor.txt
        srun --overlap -n 2 --mpi={mpi} {fit} > srun.json
        {launchers[mpi]} -n 2 {fit} > launcher.json
        exit
    """)
    srun = f"srun -n 2 --mpi={mpi} --pty"
    shell = f"{srun} bash --norc"
    direct = f"{LIBRARIES[mpi]}\n{srun} sh -c {shlex.quote(f'{fit} >> direct.json')}"
    # `script` gives srun a terminal.
    printed = output("script", "-ec", shell, "/dev/null", input="source typed\n", cwd=tmp_path)
    printed += output("script", "-ec", direct, "/dev/null", input="", cwd=tmp_path)
    for name, n_ranks in {"alone": 1, "srun": 2, "launcher": 2, "direct": 2}.items():
        assert f'"n_ranks": {n_ranks}' in (tmp_path / f"{name}.json").read_text(), (name, printed)
    assert "1 on 1 host" in (tmp_path / "doctor.txt").read_text()


def test_srun_without_the_librarys_mpi_is_refused(shards):
    fit = sys.executable, "-m", "psfit", "fit", shards, "-k", "2"
    job = subprocess.run(
        ["srun", "-n", "2", "--mpi=none", *fit], capture_output=True, text=True, timeout=120
    )
    assert job.returncode == 2
    assert job.stderr.count("give srun the library's --mpi") == 1


def test_a_job_is_signalled_and_requeued_and_ends_at_the_same_model(ended, shards):
    folder, log, record = ended("resumed")
    assert (record["JobState"], record["Restarts"]) == ("COMPLETED", "2"), log
    assert log.count("2 on 1 host") == 3
    assert log.count("stopped by SIGTERM; run.ckpt holds") == log.count("resuming from") == 2
    assert read_checkpoint(folder / "run.ckpt").finished
    found, expected = (psfit.load(place / "model.json") for place in (folder, shards.parent))
    assert_allclose(found.coef_, expected.coef_, rtol=1e-7)
    assert_allclose(found.intercept_, expected.intercept_, rtol=1e-7)


@pytest.mark.parametrize(
    ("name", "cause"), [("stalled", "added nothing to run.ckpt"), ("capped", "after 1 requeues")]
)
def test_a_job_is_not_requeued_without_end(ended, name, cause):
    folder, log, record = ended(name)
    assert (record["JobState"], record["Restarts"]) == ("FAILED", "1"), log
    assert log.count("stopped by SIGTERM") == 2
    assert log.count(cause) == 1
    assert read_checkpoint(folder / "run.ckpt").entries
    assert not (folder / "model.json").exists()
