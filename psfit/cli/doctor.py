"""``psfit doctor``."""

import os
import platform
import shutil
import subprocess
import sysconfig
from argparse import Namespace
from collections import Counter
from importlib.metadata import PackageNotFoundError, version

from psfit import kernels
from psfit._version import __version__
from psfit.comm.base import Communicator
from psfit.comm.launch import (
    MPIUnavailableError,
    launcher_rank,
    launcher_size,
    reports_a_foreign_launcher,
)
from psfit.comm.mpi import connect, library_name
from psfit.kernels import threads
from psfit.kernels.cuda.gpu import open_gpu
from psfit.kernels.cuda.library import GpuFaultError, GpuUnavailableError
from psfit.kernels.host import HOST, Device
from psfit.problems.placement import rank_on_node
from psfit.text import printable

_PACKAGES = ("numpy", "scipy", "numba", "scikit-learn", "pandas", "pyarrow", "mpi4py")


def run(args: Namespace) -> int:
    """Print what psfit finds, and what to fix. Fails only if a job's ranks cannot connect."""
    fixes: list[str] = []
    facts = {
        "psfit": f"{__version__} on Python {platform.python_version()}, {platform.platform()}",
        "packages": ", ".join(f"{name} {_version(name)}" for name in _PACKAGES),
    }
    comm = _check_mpi(facts, fixes)
    _check_threads(comm, facts, fixes)
    _check_kernels(facts, fixes)
    _check_gpus(comm, facts, fixes)
    apart = comm.size < launcher_size()
    if reports_a_foreign_launcher() if apart else launcher_rank() == 0:
        for name, fact in facts.items():
            print(f"{name:<10}{printable(fact)}")
        print("\nTo fix:" if fixes else "\nNothing to fix.")
        for fix in fixes:
            print(f"- {printable(fix)}")
    return int(apart)


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "missing"


def _output(*command: str) -> str:
    """What a program prints, or nothing if it is absent or fails."""
    try:
        return subprocess.run(
            command, capture_output=True, text=True, timeout=10, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def _check_mpi(facts: dict[str, str], fixes: list[str]) -> Communicator:
    comm, facts["MPI"] = Communicator(), "none; fits on one process still work"
    try:
        facts["MPI"] = library_name()
        comm = connect("world")
    except MPIUnavailableError as error:
        fixes.append(str(error))
    launcher = shutil.which("mpirun") or shutil.which("mpiexec")
    own = shutil.which("mpirun", path=sysconfig.get_path("scripts"))
    facts["launcher"] = launcher or "no mpirun on PATH"
    if own and launcher != own:
        fixes.append(
            f"this environment's launcher is {own}: "
            "activate the environment, or call it by that path"
        )
    elif launcher and not fixes:
        about = _output(launcher, "--version")
        if about and ("Open MPI" in facts["MPI"]) != ("Open MPI" in about or "OpenRTE" in about):
            fixes.append(
                f"{launcher} belongs to another MPI than the library: "
                "put the library's own mpirun first on PATH"
            )
    return comm


def _check_threads(comm: Communicator, facts: dict[str, str], fixes: list[str]) -> None:
    cores, count = len(threads.usable_cores()), threads.default_count(comm.share_of_cores())
    ranks = comm.collect((platform.node(), count))
    hosts = Counter(host for host, _ in ranks)
    facts["ranks"] = f"{comm.size} on {len(hosts)} host{'s' * (len(hosts) > 1)}"
    counts = " or ".join(map(str, sorted({count for _, count in ranks})))
    facts["threads"] = f"{counts} per rank; this process may use {cores} core{'s' * (cores > 1)}"
    libraries = threads.blas().info()
    described = (
        f"{item['internal_api']} {item['version']} ({item.get('architecture', 'generic')})"
        for item in libraries
    )
    facts["BLAS"] = ", ".join(described) or "not identified, so its threads cannot be limited"
    if (crowd := max(hosts.values())) > (os.cpu_count() or crowd):
        fixes.append(
            f"{crowd} ranks share {os.cpu_count()} cores, and waiting ranks spin: "
            "start at most one rank per core"
        )


def _check_gpus(comm: Communicator, facts: dict[str, str], fixes: list[str]) -> None:
    index, trouble, faulty = rank_on_node(comm), "", False
    device: Device
    try:
        device = gpu = open_gpu(index)
        about = f"{gpu.model()} ({gpu.memory()[1] / 1e9:.0f} GB, kernels agree with the CPU)"
    except GpuUnavailableError as error:
        device, about, trouble = HOST, "CPU", str(error)
        faulty = isinstance(error, GpuFaultError)
    found = comm.collect((about, device.identity, trouble))
    kinds = Counter(about for about, _, _ in found)
    facts["devices"] = ", ".join(
        f"{count} x " * (count > 1) + kind for kind, count in kinds.items()
    )
    gpus = [identity for _, identity, _ in found if identity]
    if trouble := next((trouble for _, _, trouble in found if trouble), ""):
        facts["GPU"] = trouble
        if gpus or faulty or _output("nvidia-smi", "--list-gpus"):
            fixes.append(trouble)
    if len(set(gpus)) < len(gpus):
        fixes.append(f"{len(gpus)} ranks share {len(set(gpus))} GPU(s): start one rank per GPU")
    if gpus and comm.size > 1:
        with device.current():
            comm.use_device(device)
        facts["GPU sums"] = comm.gpu_sums.name if comm.gpu_sums else "through host buffers"


def _check_kernels(facts: dict[str, str], fixes: list[str]) -> None:
    if kernels.backend() == "numpy":
        facts["kernels"] = "NumPy"
        fixes.append(
            "fits are several times faster with Numba: install it, and unset PSFIT_KERNELS"
        )
        return
    from psfit.kernels.compiled.cache import cache_folder

    folder = cache_folder()
    facts["kernels"] = f"Numba, cached in {folder}" if folder else "Numba, not cached"
    if not folder:
        fixes.append(
            "every run compiles the kernels again: set NUMBA_CACHE_DIR to a folder you can write"
        )
