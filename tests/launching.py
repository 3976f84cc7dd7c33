"""Running programs, alone and under the MPI launcher, always with a timeout."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import threading
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# MPICH then treats the even and the odd ranks as two hosts.
_TWO_NODES = {"MPIR_CVAR_NUM_CLIQUES": "2"}
# Open MPI must be told to run as root, as in a container, or with more ranks than cores.
_OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "PRTE_ALLOW_RUN_AS_ROOT": "1",
    "PRTE_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}
_IS_OPEN_MPI = "PSFIT_MPIRUN" in os.environ
_PATH = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])


def launcher():
    """`make test-openmpi` names another than the environment's own."""
    return (
        os.environ.get("PSFIT_MPIRUN")
        or shutil.which("mpirun", path=_PATH)
        or pytest.skip("no mpirun")
    )


def in_namespaces(*kinds):
    unshare = ["unshare", "--user", "--map-root-user", *kinds]
    if (
        not shutil.which("unshare")
        or subprocess.run([*unshare, "true"], capture_output=True).returncode
    ):
        pytest.skip("this machine gives no user namespaces")
    return unshare


def on_hosts(count, delay=0.0):
    """Options of `run` that deal the ranks to hosts, between which a packet takes `delay` s."""
    if not os.access("/dev/net/tun", os.R_OK | os.W_OK):
        pytest.skip("this machine gives no virtual network devices")
    helper = sys.executable, "-m", "tests.ranks.two_hosts", count, delay
    return {"under": [*in_namespaces("--net", "--uts"), *helper]}


def on_two_hosts():
    """The even and the odd ranks on two hosts with a network between."""
    return on_hosts(2)


def on_two_nodes():
    """The same as far as MPI can tell, which MPICH can pretend."""
    return on_two_hosts() if _IS_OPEN_MPI else {"env": _TWO_NODES}


def start(*arguments, ranks=None, env=None, under=()):
    """Start Python with these arguments, perhaps `under` another program."""
    command = [*under, *([launcher(), "-n", ranks] if ranks else []), sys.executable, *arguments]
    variables = {**_OPEN_MPI, **os.environ, "PATH": _PATH, "PYTHONPATH": str(ROOT), **(env or {})}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(
        list(map(str, command)), env=variables, text=True, start_new_session=True, **pipes
    )


def ranks_of(job):
    import psutil

    children = psutil.Process(job.pid).children(recursive=True)
    return [child for child in children if "psfit" in child.cmdline()[1:3]]


def run(*arguments, timeout=240, cue=None, meanwhile=None, **options):
    """Run it to its end. The timeout allows for compiling the kernels.

    `cue` is some words and a signal, which is sent once they have appeared on standard error.
    `meanwhile` is called with the process.
    """
    with start(*arguments, **options) as job:
        watchdog = threading.Timer(timeout, os.killpg, (job.pid, signal.SIGTERM))
        watchdog.start()
        if cue and any(cue[0] in line for line in job.stderr):
            # Open MPI's launcher ends the job itself, and passes no signal on.
            for process in ranks_of(job) if options.get("ranks") and _IS_OPEN_MPI else [job]:
                process.send_signal(cue[1])
        if meanwhile:
            meanwhile(job)
        out, err = job.communicate()
        late = watchdog.finished.is_set()
        watchdog.cancel()
    if late:
        pytest.fail(f"{job.args} did not end within {timeout} s")
    return subprocess.CompletedProcess(job.args, job.returncode, out, err)


def psfit(*arguments, **options):
    return run("-m", "psfit", *arguments, **options)
