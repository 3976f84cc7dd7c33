"""Like `jobs`, but importing only what is measured, since the peak memory counts it."""

import json
import os
import re
import sys
import time
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path


def peak():
    """Resident bytes. getrusage would report the parent's, which survive exec."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def arrow_csv(path):
    import pyarrow.csv

    pyarrow.set_cpu_count(len(os.sched_getaffinity(0)))  # as many threads as psfit takes
    began = time.perf_counter()
    pyarrow.csv.read_csv(path)
    return {"seconds": time.perf_counter() - began}


def read(path):
    from mpi4py.MPI import COMM_WORLD as comm

    import psfit.io.readers.share

    reader, began = psfit.read, time.perf_counter()
    reader(path, target="y", comm=comm)
    seconds, peaks = time.perf_counter() - began, comm.allgather(peak())
    return None if comm.rank else {"seconds": seconds, "peak": max(peaks)}


def command(*arguments):
    from psfit.cli import main
    from psfit.comm.launch import launcher_size
    from psfit.comm.mpi import connect

    began = time.perf_counter()
    with redirect_stdout(StringIO()) as printed:
        assert main(arguments) == 0
    seconds, ranks = time.perf_counter() - began, connect("world" if launcher_size() > 1 else None)
    report = {"seconds": seconds, "peak": max(ranks.collect(peak())), "printed": printed.getvalue()}
    return None if ranks.rank else report


if __name__ == "__main__" and (report := globals()[sys.argv[1]](*sys.argv[2:])):
    print(json.dumps(report))
