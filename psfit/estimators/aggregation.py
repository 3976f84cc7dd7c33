"""One p-value and one interval from those of many splits.

The rule is the adaptive quantile of Meinshausen, Meier and Bühlmann (2009). Each side of a
coefficient is tested by itself at half the level, so that the values that are not rejected form an
interval, which leaves out zero exactly when the p-value is below the level.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtr, stdtrit

from psfit.kernels.arrays import Floats, Mask

# The paper's least quantile: fewer splits than this share cannot make a finding.
_LEAST_SHARE = 0.05


@dataclass(frozen=True, eq=False)
class Splits:
    """Estimates and standard errors, (splits, coefficients). Untested ones are 0 and infinite."""

    estimates: Floats
    errors: Floats
    #: For each split, as a column: its degrees of freedom, and how many coefficients it tested.
    df: Floats
    n_tested: Floats

    def p_values(self) -> Floats:
        """Adjusted for all coefficients together."""
        t, least = self.estimates / self.errors, np.ones(self.errors.shape[1])
        ranks, factors = self._quantiles()
        for side in (t, -t):
            ordered = np.sort(2 * self.n_tested * stdtr(self.df, side), axis=0)
            least = np.minimum(least, (ordered[ranks] * factors[:, None]).min(axis=0))
        return least

    def intervals(self, alpha: float) -> tuple[Floats, Floats]:
        """The values that are not rejected. The ends can cross if splits contradict each other."""
        ends = np.full((2, self.errors.shape[1]), np.inf)
        for rank, factor in zip(*self._quantiles(), strict=True):
            reach = self._reach(alpha / factor / self.n_tested)
            both = np.array([reach - self.estimates, reach + self.estimates])
            ends = np.minimum(ends, np.partition(both, rank, axis=1)[:, rank])
        return -ends[0], ends[1]

    def disagree(self, lower: Floats, upper: Floats, alpha: float) -> Mask:
        """Which intervals are under half as wide as the best split's plain one, or empty.

        Splits that estimate the same number cannot gain so much on each other.
        """
        return upper - lower < self._reach(alpha).min(axis=0)

    def hull(self, alpha: float) -> tuple[Floats, Floats]:
        """The range of the estimates, widened by the reach of the most precise split."""
        tested = np.isfinite(self.errors)
        reach = self._reach(alpha / self.n_tested).min(axis=0)
        return (
            self.estimates.min(axis=0, where=tested, initial=np.inf) - reach,
            self.estimates.max(axis=0, where=tested, initial=-np.inf) + reach,
        )

    def _reach(self, alpha: Floats | float) -> Floats:
        """Half the width of each split's own interval."""
        return -stdtrit(self.df, alpha / 2) * self.errors

    def _quantiles(self) -> tuple[np.ndarray, Floats]:
        """The positions of the order statistics that count, and what each is multiplied by."""
        count = len(self.errors)
        ranks = np.arange(math.ceil(_LEAST_SHARE * count - 1e-9), count + 1)
        return ranks - 1, (1 + math.log(count / ranks[0])) * count / ranks
