"""Harrell's concordance index."""

import numpy as np

from psfit.kernels.arrays import Floats, Indices


def concordance(
    risks: Floats,
    times: Floats,
    events: Floats,
    weights: Floats,
    strata: np.ndarray | None,
    entry: Floats | None = None,
) -> float:
    """The weighted share of comparable pairs in which the higher risk has the earlier event.

    An event is comparable with each row of its stratum that lasts longer, or is censored at the
    same time, and has entered before. Equal risks count half. Without any such pair the result is
    NaN. Each row with a weight must enter before its time.
    """
    stratum = np.zeros(len(risks), np.intp) if strata is None else _ranks(strata)
    if entry is not None:  # until it enters, a censored twin of opposite weight cancels a row
        risks, stratum, times = np.tile(risks, 2), np.tile(stratum, 2), np.append(times, entry)
        events, weights = np.append(events, 0 * events), np.append(weights, -weights)
    keys = 2 * (stratum * len(risks) + _ranks(times)) + (events == 0)
    order = np.argsort(keys)
    keys, stratum, ranks, weights = (
        keys[order],
        stratum[order],
        _ranks(risks)[order],
        weights[order],
    )
    dead = np.flatnonzero(events[order])
    first = np.searchsorted(keys, keys[dead], side="right")
    last = np.searchsorted(stratum, stratum[dead], side="right")
    before, rows = (np.append(0, np.cumsum(part)) for part in (weights, np.sign(weights)))
    if not weights[dead] @ (rows[last] - rows[first]):  # weights may cancel only to rounding
        return np.nan
    pairs = weights[dead] @ (before[last] - before[first])
    right = weights[dead] @ _weight_below(ranks, weights, ranks[dead], first, last)
    return float(right / pairs)


def _ranks(values: np.ndarray) -> Indices:
    return np.unique(values, return_inverse=True)[1]


def _weight_below(
    ranks: Indices, weights: Floats, limits: Indices, first: Indices, last: Indices
) -> Floats:
    """In each range ``first:last``, the weight of ranks below its limit, and half of equal ones.

    Ranks are sorted stably by one bit at a time, and each range follows its limit's bit.
    """
    below = np.zeros(len(limits))
    for bit in reversed(range(int(ranks.max(initial=0)).bit_length())):
        low, high = (ranks >> bit) & 1 == 0, (limits >> bit) & 1 == 1
        lows, low_weight = (np.append(0, np.cumsum(part)) for part in (low, weights * low))
        below += high * (low_weight[last] - low_weight[first])
        first, last = (
            np.where(high, lows[-1] + end - lows[end], lows[end]) for end in (first, last)
        )
        order = np.argsort(~low, kind="stable")
        ranks, weights = ranks[order], weights[order]
    before = np.append(0, np.cumsum(weights))
    return below + (before[last] - before[first]) / 2
