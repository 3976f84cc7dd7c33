"""The psfit command, in a Slurm job whose time runs out in the middle of a fit, however fast it is.

At its third entry in the checkpoint, rank 0 moves the job's end to two minutes from now, and stands
still until Slurm's signal comes. PSFIT_RUNS has a word for each run of the job: one that "advances"
is stopped like that, one that "stalls" also keeps no entry, and any later run goes on to the end.
"""

import itertools
import os
import subprocess
import sys

from psfit.cli import main
from psfit.comm.launch import launcher_rank, termination
from psfit.solvers.checkpoint import CheckpointState

runs = os.environ["PSFIT_RUNS"].split()[int(os.environ.get("SLURM_RESTART_COUNT", "0")) :]
keep, entries = CheckpointState.keep, itertools.count(1)


def update(limit):
    subprocess.run(["scontrol", "update", f"JobId={os.environ['SLURM_JOB_ID']}", limit], check=True)


def keep_and_overrun(*arguments):
    if runs[0] == "advances":
        keep(*arguments)
    if next(entries) == 3:
        update("EndTime=now+120")
        while not termination.wait(0.1):
            pass
        update("TimeLimit=2:00:00")  # for the next run


if runs and launcher_rank() == 0:
    CheckpointState.keep = keep_and_overrun
sys.exit(main())
