"""A model of a fit's time on many ranks, its check, and a projection; see docs/scaling.md.

The serial part is the processor time of a rank 0 without rows, while a second thread holds them
all. That includes pickling, so it is a little high. P pilots run at once, since ranks share their
host's memory bandwidth. Pilots and fits take turns, since the machine's speed drifts.
"""

import math
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.optimize import nnls

from benchmarks.measuring import ESTIMATORS, header, row, verdict
from benchmarks.resources import job
from psfit.kernels.threads import usable_cores
from psfit.problems.synthetic import planted


@dataclass(frozen=True)
class Case:
    """A problem, checked on `rows` rows and calibrated on others."""

    loss: str
    rows: int
    columns: int
    k: int
    #: The rows and ranks to project to.
    projected: tuple[tuple[int, int], ...]

    @property
    def pilot(self):
        """The rows to calibrate on."""
        return self.rows * 2 // 3

    def __str__(self):
        return f"{self.loss}, {self.columns:,} columns, k = {self.k}"

    def estimator(self, comm=None):
        return ESTIMATORS[self.loss](self.k, comm=comm, n_threads=1, device="cpu")

    def files(self, folder):
        return [folder / f"{self.loss}-{self.columns}-{name}.npy" for name in "Xy"]


@dataclass(frozen=True)
class Link:
    """Seconds for one step of a collective, and for each byte in it."""

    latency: float
    per_byte: float

    @classmethod
    def fitted(cls, trials, ranks):
        """From the rounds, bytes and seconds on some ranks, with the least relative errors."""
        terms = np.array(
            [[t["rounds"] / t["replayed"], t["bytes"] / t["replayed"]] for t in trials]
        )
        return cls(*nnls(steps(ranks) * terms, np.ones(len(terms)))[0])

    def __add__(self, other):
        return Link(self.latency + other.latency, self.per_byte + other.per_byte)

    def seconds(self, traffic, ranks):
        return steps(ranks) * (traffic["rounds"] * self.latency + traffic["bytes"] * self.per_byte)


@dataclass(frozen=True)
class Work:
    """Seconds of a fit that no ranks share, and seconds for each row."""

    serial: float
    per_row: float

    @classmethod
    def fitted(cls, serial, seconds, rows, ranks):
        """From the seconds in which each of `ranks` processes has fitted `rows` rows by itself."""
        serial *= max(1, ranks / len(usable_cores()))
        return cls(serial, (seconds - serial) / rows)

    def seconds(self, rows, ranks):
        return self.serial + self.per_row * rows / ranks


_TALL = ((10**7, 32), (10**7, 1024), (10**9, 128), (10**9, 1024))
CASES = [
    Case("squared", 240_000, 200, 20, _TALL),
    Case("logistic", 240_000, 200, 20, _TALL),
    Case("squared", 4_500, 10_000, 30, ((10**6, 32), (10**6, 1024))),
]
ASSUMED = {"InfiniBand": Link(2e-6, 1 / 10e9), "Ethernet": Link(30e-6, 1 / 1e9)}


def steps(ranks):
    return math.ceil(math.log2(ranks))


def model():
    with tempfile.TemporaryDirectory() as folder:
        for case in CASES:
            data = planted(case.rows + case.pilot, case.columns, case.k, loss=case.loss)
            for path, values in zip(case.files(Path(folder)), (data.X, data.y), strict=True):
                np.save(path, values)
        runs = {ranks: job(folder, ranks=ranks, module="scaling_jobs") for ranks in (1, 2, 4)}
    links = {ranks: Link.fitted(runs[ranks]["requests"], ranks) for ranks in (2, 4)}
    works = {
        ranks: [
            Work.fitted(alone["serial"], fit["pilot"], case.pilot, ranks)
            for case, alone, fit in zip(CASES, runs[1]["fits"], run["fits"], strict=True)
        ]
        for ranks, run in runs.items()
    }
    print_constants(works, links)
    print_check(works, links, runs)
    print_projection(works[2], links[2], runs[2]["fits"])


def print_constants(works, links):
    print(f"**Constants.** This machine has {len(usable_cores())} cores.\n")
    header("link", "latency of a step", "bandwidth")
    named = {f"measured on {ranks} ranks": link for ranks, link in links.items()}
    named |= {f"assumed for {name}": link for name, link in ASSUMED.items()}
    for name, link in named.items():
        row(name, f"{1e6 * link.latency:.0f} µs", f"{1e-9 / link.per_byte:.2f} GB/s")
    print()
    header("problem", "pilot", "serial", *(f"for each row, {ranks} at once" for ranks in works))
    for case, *own in zip(CASES, *works.values(), strict=True):
        per_row = (f"{1e6 * work.per_row:.2f} µs" for work in own)
        row(case, f"{case.pilot:,} rows", span(own[0].serial), *per_row)


def print_check(works, links, runs):
    print("\n**Check**, on other rows. Ranks marked * share cores.\n")
    header(
        *("problem", "rows", "ranks", "rounds", "kB"),
        *("messages: predicted", "replayed", "error", "fit: predicted", "measured", "error"),
    )
    worst = 0.0
    for index, case in enumerate(CASES):
        for ranks, run in runs.items():
            fit, messages, cells = run["fits"][index], 0.0, [""] * 5
            assert fit["support"] == runs[1]["fits"][index]["support"]
            if ranks > 1:
                messages = links[ranks].seconds(fit, ranks)
                counts = fit["rounds"], f"{fit['bytes'] / 1e3:,.0f}"
                cells = [*counts, *compared(messages, fit["replayed"])]
            total = works[ranks][index].seconds(case.rows, ranks) + messages
            worst = max(worst, abs(total / fit["seconds"] - 1))
            label = f"{ranks}{'*' * (ranks > len(usable_cores()))}"
            row(case, f"{case.rows:,}", label, *cells, *compared(total, fit["seconds"]))
    print(f"\nThe largest error for a fit is {worst:.0%}. Target {verdict('20%', worst <= 0.2)}.")


def print_projection(works, link, fits):
    print("\n**Projection: none of this was run.** Efficiency is in brackets.\n")
    links = {"this machine's link": link} | {name: link + more for name, more in ASSUMED.items()}
    header(
        *("problem", "rows", "ranks", "work on rows", "serial"),
        *(f"{part}, {name}" for name in links for part in ("messages", "fit")),
    )
    for case, work, fit in zip(CASES, works, fits, strict=True):
        for rows, ranks in case.projected:
            cells = [span(work.per_row * rows / ranks), span(work.serial)]
            for each in links.values():
                messages = each.seconds(fit, ranks)
                total = work.seconds(rows, ranks) + messages
                efficiency = work.seconds(rows, 1) / (ranks * total)
                cells += [span(messages), f"{span(total)} ({efficiency:.0%})"]
            row(case, f"{rows:,}", f"{ranks:,}", *cells)


def compared(predicted, measured):
    return span(predicted), span(measured), f"{predicted / measured - 1:+.0%}"


def span(seconds):
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1e3 * seconds:.{int(seconds < 0.1)}f} ms"
