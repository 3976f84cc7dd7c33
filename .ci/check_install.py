"""Install psfit as a user would, in clean environments outside the checkout, and run it there.

`make check-wheel` tries the wheel on this Python, with the versions in requirements.lock.
`make check-installs` tries the wheel and the last commit's git URL: on each Python with the newest
versions, and on the first with the lowest. A Python that uv cannot get is a failure, not a skip.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
UV = [sys.executable, "-m", "uv", "--quiet"]
VERSIONS = {
    "locked": ["--constraints", ROOT / "requirements.lock"],
    "newest": [],
    # uv lowers only what it is asked for directly, which a wheel's own requirements are not.
    "lowest": ["--resolution=lowest-direct", "--extra=mpich", "-r", ROOT / "pyproject.toml"],
}
# Tests that between them use every dependency, for the lowest versions.
SAMPLE = [
    "test_cli.py::test_names_are_not_markup_or_terminal_codes",
    "test_cli.py::test_path_prints_every_size",
    "test_consensus.py",  # cvxpy
    "test_estimators.py",  # scikit-learn, pandas, threadpoolctl
    "test_formats.py",  # pyarrow, h5py
    "test_inspection.py::test_public_data_draw_no_warning",  # Parquet as others write it
    "test_kernels.py",  # numba, scipy
    "test_layouts.py",  # calamine
    "test_model_files.py",
    "test_outer.py",  # SCIP, HiGHS
    "test_plots.py",  # matplotlib
    "test_progress.py::test_it_stays_alive_while_nothing_reports",  # rich
    "test_proofs.py::test_ctrl_c_returns_a_model_and_a_bound",  # HiGHS's callbacks
    "test_text_files.py",  # pyarrow, Beautiful Soup
]
# Any of these could lead a program back to the checkout, or to kernels compiled elsewhere.
LEAKS = "PYTHONPATH", "VIRTUAL_ENV", "NUMBA_CACHE_DIR", "PSFIT_KERNELS"


def run(*command, folder, timeout=1800):
    variables = {name: value for name, value in os.environ.items() if name not in LEAKS}
    variables["PATH"] = f"{folder / 'env' / 'bin'}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(list(map(str, command)), cwd=folder, env=variables, timeout=timeout, check=True)


def check(python, source, versions, folder):
    own = folder / "env" / "bin" / "python"
    run(*UV, "venv", "--python", python, "env", folder=folder)
    wanted = f"psfit[mpich] @ {source}", *VERSIONS[versions]
    run(*UV, "pip", "install", "--python", own, *wanted, folder=folder)
    run(own, shutil.copy(ROOT / ".ci" / "installed_job.py", folder), ROOT, folder=folder)
    if versions == "lowest" and source.endswith(".whl"):
        run(*UV, "pip", "install", "--python", own, "pytest", "nbclient", "openpyxl", folder=folder)
        # Away from the checkout, the tests import the installed psfit.
        shutil.copytree(ROOT / "tests", folder / "tests")
        shutil.copy(ROOT / "pyproject.toml", folder)
        # Old libraries use what newer ones deprecate. Any other warning is an error.
        pytest = own, "-m", "pytest", "-q", "-m", "not mpi", "-W", "ignore::DeprecationWarning"
        run(*pytest, *(f"tests/{name}" for name in SAMPLE), folder=folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pythons", nargs="+", default=[sys.executable], help="versions or paths")
    parser.add_argument("--sources", nargs="+", choices=["wheel", "git"], default=["wheel"])
    parser.add_argument("--versions", nargs="+", choices=VERSIONS, default=["locked"])
    args = parser.parse_args()

    outcomes = {}
    with tempfile.TemporaryDirectory(prefix="psfit-") as scratch:
        # This builds the wheel from the source archive, and so tests both.
        run(*UV, "build", "--python", sys.executable, "-o", scratch, ROOT, folder=Path(scratch))
        (wheel,) = Path(scratch).glob("*.whl")
        sources = {"wheel": wheel.as_uri(), "git": f"git+{ROOT.as_uri()}"}
        for python, versions, source in product(args.pythons, args.versions, args.sources):
            case, began = f"{python}, {source}, {versions} versions", time.monotonic()
            print(f"\n== {case}", flush=True)
            try:
                with tempfile.TemporaryDirectory(dir=scratch) as folder:
                    check(python, sources[source], versions, Path(folder))
                outcomes[case] = f"passed in {time.monotonic() - began:.0f} s"
            except subprocess.SubprocessError as error:
                outcomes[case] = f"FAILED: {error}"
    print("", *(f"{case}: {outcome}" for case, outcome in outcomes.items()), sep="\n")
    sys.exit(any(outcome.startswith("FAILED") for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
