"""Methods timed in turns, so that a drift in the machine's speed hits all of them alike.

Each runs in a forked process, which shares the data, keeps a method from changing it for the
others, and can be ended in the middle of compiled code. Compile before the race, so that the
forks inherit that; but leave OpenMP unused until then, since its threads do not survive a fork.
"""

import ctypes
import multiprocessing
import os
import platform
import signal
import sys
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from scipy import sparse

from benchmarks.measuring import PATIENCE, THREADS, Times, figure, repeated, sized

TURNS = sized(5, 2)
# Seconds. A turn repeats a quick method for this long, and counts the median.
_TURN = sized(0.1, 0.01)
# A first call shorter than this only warms the caches.
_WARM_UP = 1.0
# Idle BLAS and OpenMP threads spin for a while, which would slow the next method.
_SETTLE = 0.1 if THREADS > 1 else 0.0
BARE = "bare pass"
# glibc's numbers for two options of mallopt.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
CAN_KEEP_MEMORY = platform.libc_ver()[0] == "glibc"


@dataclass
class Outcome:
    """A method's times and what it returned. It has neither if it ran into its `cap`."""

    cap: float = 0.0
    times: Times = field(default_factory=Times)
    answer: object = None

    def __str__(self):
        return str(self.times) if self.times else f"over {self.cap:g} s"

    def ratio(self, other):
        """This time as a multiple of the other's. Past the cap, that is a lower bound."""
        return (self.times.median if self.times else self.cap) / other.times.median

    def multiple(self, other):
        return "more than " * (not self.times) + figure(self.ratio(other))


def keeping_memory(run):
    """`run`, in a process that keeps what it frees, and so has no page faults once it is warm."""

    def kept():
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, -1)
        return run()

    return kept


def _serve(run, cap, closely, clock, pipe, parents_end):
    parents_end.close()
    os.dup2(2, 1)  # standard output goes into the docs
    signal.setitimer(signal.ITIMER_REAL, cap)  # by default, the alarm ends the process
    times, answer = repeated(run, 1, warm=False, clock=clock)
    signal.setitimer(signal.ITIMER_REAL, 0)
    if closely or times[0] < _WARM_UP:
        times.clear()
    with suppress(EOFError):
        while True:
            while sum(times) < _TURN:
                more, answer = repeated(run, 1, warm=False, clock=clock)
                times += more
            pipe.send((times.median, answer))
            times.clear()
            pipe.recv()
            if closely:  # a virtual machine may have taken back the pages of an idle process
                run()


class _Runner:
    def __init__(self, name, run, cap, closely, clock):
        self._name, self._arguments, self._process = name, (run, cap, closely, clock), None
        self.outcome = Outcome(cap)

    def take_turn(self):
        time.sleep(_SETTLE)
        if self._process:
            self._pipe.send(None)
        else:
            sys.stdout.flush()
            self._pipe, theirs = multiprocessing.Pipe()
            self._process = multiprocessing.get_context("fork").Process(
                target=_serve, args=(*self._arguments, theirs, self._pipe)
            )
            self._process.start()
            theirs.close()
        try:
            seconds, self.outcome.answer = self._pipe.recv()
            self.outcome.times.append(seconds)
        except EOFError:
            self._process.join()
            if (status := self._process.exitcode) != -signal.SIGALRM:
                raise RuntimeError(f"{self._name} ended with status {status}") from None

    def close(self):
        if self._process:
            self._process.kill()
            self._process.join()
            self._pipe.close()


def _bare_passes(X):
    """Ways to read all of X once."""
    reads = [partial(X.T.dot, np.ones(X.shape[0])), partial(X.dot, np.ones(X.shape[1]))]
    if not sparse.issparse(X):
        reads.append(partial(np.dot, X.ravel("K"), X.ravel("K")))
    return {f"{BARE} {index}": read for index, read in enumerate(reads)}


def race(ours, peers=None, *, X=None, cap=0.0, allowance=4.0, closely=(), clock=time.perf_counter):
    """The `Outcome` of each function, by name, and of the fastest `BARE` pass if there is an X.

    A peer is stopped if its first call takes `cap` seconds. A method gets no more turns once they
    add up to `allowance` seconds. Those named in `closely` get at least three, and each of their
    turns begins with a call that is not timed.
    """
    passes, cap = {} if X is None else _bare_passes(X), sized(cap, min(cap, 2)) * PATIENCE
    runners = {
        name: _Runner(name, run, 0.0, name in closely, clock)
        for name, run in (passes | ours).items()
    }
    runners |= {
        name: _Runner(name, run, cap, name in closely, clock) for name, run in (peers or {}).items()
    }
    with ExitStack() as stack:
        for runner in runners.values():
            stack.enter_context(closing(runner))
        for turn in range(TURNS):
            for name, runner in runners.items():
                times, owed = runner.outcome.times, name in closely and turn < 3
                if len(times) == turn and (owed or sum(times) < allowance):
                    runner.take_turn()
    outcomes = {name: runner.outcome for name, runner in runners.items()}
    if passes:
        outcomes[BARE] = min(map(outcomes.pop, passes), key=lambda outcome: outcome.times.median)
    return outcomes
