"""Growth with size, memory and start-up time."""

import json
import subprocess
import sys
import sysconfig
import tempfile
import tracemalloc
from functools import partial
from itertools import product
from pathlib import Path

from benchmarks.cases import TALL, WIDE, generated
from benchmarks.measuring import (
    ESTIMATORS,
    Times,
    data_folder,
    header,
    repeated,
    row,
    sized,
    verdict,
)
from benchmarks.racing import race

SCRIPTS = Path(sysconfig.get_path("scripts"))


def output(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=1200).stdout


def job(*arguments, ranks=None, module="jobs"):
    launcher = [SCRIPTS / "mpirun", "-n", str(ranks)] if ranks else []
    return json.loads(output(*launcher, sys.executable, "-m", f"benchmarks.{module}", *arguments))


def growth():
    header("loss", "5,000 x 2,000, k = 20", "10 times the rows", "10 times the columns")
    sizes = [(5000, 2000), (50_000, 2000), (5000, 20_000)]
    for loss in ESTIMATORS:
        cases = [generated(n, p, 20, loss) for n, p in sizes]
        cases[0].fit()  # compile
        base, *larger = race({case.name: case.fit for case in cases}).values()
        row(loss, base, *(f"{outcome}, {outcome.multiple(base)}x" for outcome in larger))


def memory():
    header("problem", "loss", "X", "most allocated by the fit", "share of X")
    for size, loss in product((WIDE, TALL), ESTIMATORS):
        case = generated(*size, loss)
        case.fit()
        tracemalloc.start()
        case.fit()
        peak, held = tracemalloc.get_traced_memory()[1], case.X.nbytes
        tracemalloc.stop()
        row(case.name, loss, f"{held / 1e6:.0f} MB", f"{peak / 1e6:.0f} MB", f"{peak / held:.0%}")
    print()
    header(
        "sparse, 10 million entries", "loss", "fit", "peak of the whole process", "planted found"
    )
    for loss in ESTIMATORS:
        fit = job("wide", loss)
        row(fit["name"], loss, Times(fit["times"]), f"{fit['peak'] / 1e9:.2f} GB", fit["found"])


_FIRST_FITS = """
import time
began = time.perf_counter()
import numba, sklearn.base
imported = time.perf_counter()
import psfit
from sklearn.datasets import load_breast_cancer, load_diabetes
psfit.SparseRegressor(5).fit(*load_diabetes(return_X_y=True))
psfit.SparseClassifierCV(ks=5).fit(*load_breast_cancer(return_X_y=True))
print(imported - began, time.perf_counter() - imported)
"""


def startup():
    fit = [SCRIPTS / "psfit", "fit", data_folder() / "hitters.csv", "--target", "Salary", "-k", "7"]
    commands = {
        "psfit --help": [SCRIPTS / "psfit", "--help"],
        "psfit fit hitters.csv --target Salary -k 7": fit,
        **{f"the same on {n} ranks": [SCRIPTS / "mpirun", "-n", str(n), *fit] for n in (2, 3)},
    }
    header("command", "wall time, kernels cached")
    for name, command in commands.items():
        row(name, repeated(partial(output, *command), sized(5, 1))[0])
    print()
    header("importing Numba and scikit-learn", "first regression and classifier", "times", "target")
    runs = []
    for _ in range(sized(3, 1)):
        with tempfile.TemporaryDirectory() as empty:
            runs.append(
                output("env", f"NUMBA_CACHE_DIR={empty}", sys.executable, "-c", _FIRST_FITS).split()
            )
    imports, fits = (Times(map(float, column)) for column in zip(*runs, strict=True))
    row(
        imports,
        fits,
        f"{fits.median / imports.median:.1f}",
        verdict(5, fits.median <= 5 * imports.median),
    )
