"""Budgets on the nonzeros of a matrix of weights, and the projections on to them."""

import re
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from psfit.comm.base import Subgroup
from psfit.kernels.device import device_of
from psfit.kernels.reference_thresholds import DIGIT_BITS, Flags, Singles

_NAMES = "unstructured", "per_output", "inputs"


def n_in_m(pattern: Any) -> tuple[int, int]:
    """N and M from a text such as "2:4"."""
    found = (
        re.fullmatch(r"([0-9]{1,9}):([0-9]{1,9})", pattern) if isinstance(pattern, str) else None
    )
    if not found or not 0 < int(found[1]) <= int(found[2]):
        raise ValueError(f"pattern must be 'N:M' with 0 < N <= M, such as '2:4', not {pattern!r}")
    return int(found[1]), int(found[2])


@dataclass(frozen=True)
class Pattern:
    """A share of zeros: in all, in each output, as whole inputs, or in each run of m inputs."""

    name: str
    sparsity: float
    m: int = 1

    @classmethod
    def of(cls, sparsity: Any, pattern: Any) -> "Pattern":
        """From a user's arguments."""
        is_share = isinstance(sparsity, Real) and not isinstance(sparsity, bool)
        if sparsity is not None and not (is_share and 0 <= sparsity < 1):
            raise ValueError(f"sparsity must be a share from 0 to below 1, not {sparsity!r}")
        if isinstance(pattern, str) and ":" in pattern:
            n, m = n_in_m(pattern)
            if sparsity is not None and abs(sparsity - (1 - n / m)) > 1e-6:
                raise ValueError(
                    f"pattern {pattern!r} has a sparsity of {1 - n / m:.3g}, not {sparsity!r}. "
                    "Give only one of the two"
                )
            return cls(f"{n}:{m}", 1 - n / m, m)
        if not isinstance(pattern, str) or pattern not in _NAMES:
            raise ValueError(
                f"pattern must be {', '.join(map(repr, _NAMES))} or one such as '2:4', "
                f"not {pattern!r}"
            )
        if sparsity is None:
            raise ValueError("give a sparsity such as 0.7, or a pattern such as '2:4'")
        return cls(pattern, float(sparsity))

    def require_width(self, subject: str, width: int, remedy: str = "") -> None:
        """Whole runs fill this many inputs."""
        if width % self.m:
            raise ValueError(
                f"pattern {self.name!r} needs a multiple of {self.m} inputs, "
                f"but {subject} has {width}{remedy}"
            )

    def kept(self, size: int) -> int:
        """How many of `size` things stay."""
        return size - round(self.sparsity * size)

    def largest(self, scores: Singles, n_outputs: int, ranks: Subgroup) -> Flags:
        """The mask of the largest scores, shape (this rank's outputs, inputs). Collective."""
        device, width = device_of(scores), scores.shape[1]
        if self.name == "unstructured":
            return _largest_of_all(scores, self.kept(n_outputs * width), ranks)
        if self.name == "inputs":
            squares = ranks.sum((scores * scores).sum(axis=0, dtype=np.float64))
            row = device.kernels.largest_in_runs(
                squares.astype(np.float32), self.kept(width), width
            )
            return device.xp.ones((len(scores), 1), np.uint8) * row
        run = width if self.name == "per_output" else self.m
        return device.kernels.largest_in_runs(scores, self.kept(run), run)


def _largest_of_all(scores: Singles, count: int, ranks: Subgroup) -> Flags:
    """The threshold is settled a digit at a time, from histograms, so no score travels.

    All its numbers stay on the device.
    """
    device, digits = device_of(scores), 1 << DIGIT_BITS
    xp = device.xp
    if not count:
        return xp.zeros(scores.shape, np.uint8)
    threshold, room = xp.zeros(1, np.int64), xp.full(1, float(count))
    for shift in (2 * DIGIT_BITS, DIGIT_BITS, 0):
        own = device.kernels.digit_counts(scores, threshold, shift)[::-1]
        counts = ranks.sum(own.copy())
        above = xp.cumsum(counts) < room
        place = above.sum().astype(np.int64).reshape(1)
        threshold, room = threshold * digits + (digits - 1 - place), room - (counts * above).sum()
    ties = xp.zeros(ranks.size)
    ties[ranks.rank : ranks.rank + 1] = own[place]
    room = room - ranks.sum(ties)[: ranks.rank].sum()
    return device.kernels.above_threshold(scores, threshold, room)
