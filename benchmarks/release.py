"""The bare consensus ADMM on a wide table, against the first release, which git has."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.cases import WIDE, generated
from benchmarks.measuring import Times, header, row, sized, verdict

ROOT, RELEASE = Path(__file__).parents[1], "37ad022"
_FIT = """
import json, sys, time
import numpy as np
import psfit
from psfit.solvers import BiCADMM

file, k, runs = sys.argv[1:]
X, y = np.load(file).values()
model, times = psfit.SparseRegressor(int(k), solver=BiCADMM.bare(), n_threads=1), []
model.fit(X[:, :200], y)  # compile
for _ in range(int(runs)):
    began = time.perf_counter()
    result = model.fit(X, y).result_
    times.append(time.perf_counter() - began)
print(json.dumps([times, result.objective]))
"""


def _fitted(source, *arguments):
    command = [sys.executable, "-c", _FIT, *map(str, arguments)]
    printed = subprocess.check_output(command, cwd=source, env=os.environ | {"PYTHONPATH": source})
    times, value = json.loads(printed)
    return Times(times), f"{value:.6f}"


def bare_admm():
    header("problem", "release", "objective", "now", "objective", "times", "target")
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", RELEASE, "psfit"], cwd=ROOT)
        subprocess.run(["tar", "x"], input=archive, cwd=folder, check=True)
        case = generated(*WIDE)
        np.savez(file := Path(folder) / "case.npz", case.X, case.y)
        before = _fitted(folder, file, case.k, 1)
        now = _fitted(str(ROOT), file, case.k, sized(3, 1))
    gain = before[0].median / now[0].median
    row(case.name, *before, *now, f"{gain:.1f}", verdict(10, gain >= 10))
