"""Energy counters: RAPL for a host's processors, and NVML for a GPU. Both count every process."""

import ctypes
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from psfit.kernels.host import Device

_POWERCAP = Path("/sys/class/powercap")
# A RAPL counter wraps around within minutes under load, so it must be read more often.
_POLL_SECONDS = 20


class _Rapl:
    """The sum of the packages' counters, without their wrapping."""

    def __init__(self, zones: list[Path]) -> None:
        self._zones, self._lock, self._total = zones, threading.Lock(), 0
        self._ranges = self._read("max_energy_range_uj")
        self._last = self._read("energy_uj")
        threading.Thread(target=self._poll, daemon=True).start()

    def joules(self) -> float:
        with self._lock:
            now = self._read("energy_uj")
            steps = zip(now, self._last, self._ranges, strict=True)
            self._total += sum((new - old) % size for new, old, size in steps)
            self._last = now
            return self._total / 1e6

    def _read(self, name: str) -> list[int]:
        return [int((zone / name).read_text()) for zone in self._zones]

    def _poll(self) -> None:
        with suppress(OSError, ValueError):
            while True:
                time.sleep(_POLL_SECONDS)
                self.joules()


@cache
def _rapl() -> _Rapl | None:
    with suppress(OSError, ValueError):  # usually only root may read them
        zones = sorted(_POWERCAP.glob("intel-rapl:*"))
        packages = [zone for zone in zones if (zone / "name").read_text().startswith("package")]
        return _Rapl(packages) if packages else None
    return None


def host_joules() -> float | None:
    """Since some earlier moment; None if there is no counter to read."""
    with suppress(OSError, ValueError):
        return rapl.joules() if (rapl := _rapl()) else None
    return None


@cache
def _nvml() -> Any:
    with suppress(OSError):
        library = ctypes.CDLL("libnvidia-ml.so.1")
        return None if library.nvmlInit_v2() else library
    return None


def gpu_joules(device: Device) -> float | None:
    """Since the driver was loaded; None for the host, or without a counter."""
    if not device.bus or not (nvml := _nvml()):
        return None
    handle, millijoules = ctypes.c_void_p(), ctypes.c_ulonglong()
    failed = nvml.nvmlDeviceGetHandleByPciBusId_v2(device.bus.encode(), ctypes.byref(handle))
    failed = failed or nvml.nvmlDeviceGetTotalEnergyConsumption(handle, ctypes.byref(millijoules))
    return None if failed else millijoules.value / 1e3
