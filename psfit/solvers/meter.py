"""Where one rank's time and energy go."""

import copy
import time
from collections.abc import Iterator
from contextlib import contextmanager

from psfit.comm.base import Communicator
from psfit.kernels.energy import gpu_joules, host_joules
from psfit.kernels.host import HOST, Device
from psfit.solvers.result import Result


class Meter:
    """Runs from when it is made."""

    def __init__(self, comm: Communicator) -> None:
        self._comm, self._began = comm, time.perf_counter()
        self._seconds = {"reading": 0.0, "transfer": 0.0}
        self._host = host_joules()
        self.watch(HOST)

    def watch(self, device: Device) -> None:
        """Count this device's energy from now on."""
        self._device, self._gpu = device, gpu_joules(device)

    def add(self, kind: str, seconds: float) -> None:
        """Count time as "reading" or "transfer"."""
        self._seconds[kind] += seconds

    @contextmanager
    def timing(self, kind: str) -> Iterator[None]:
        """`add` the time in the block, apart from that in exchanges."""
        began = self._outside_exchanges()
        yield
        self.add(kind, self._outside_exchanges() - began)

    def stamp(self, result: Result, phases: dict[str, float]) -> None:
        """Put the figures so far on a result."""
        clock, own = self._comm.clock, self._seconds
        result.timings = {
            "reading": own["reading"],
            "compute": max(self._outside_exchanges() - sum(own.values()), 0.0),
            "transfer": own["transfer"],
            "communication": clock.communication,
            "waiting": clock.waiting,
        }
        result.energy = {
            "cpu": _since(self._host, host_joules()),
            "gpu": _since(self._gpu, gpu_joules(self._device)),
        }
        result.phases, result.device = dict(phases), self._device.name
        result.traffic = copy.copy(self._comm.traffic)

    def _outside_exchanges(self) -> float:
        clock = self._comm.clock
        return time.perf_counter() - self._began - clock.communication - clock.waiting


def _since(before: float | None, now: float | None) -> float | None:
    return None if before is None or now is None else now - before
