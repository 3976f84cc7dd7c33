"""Tweedie's loss, for amounts that are often exactly zero."""

from psfit.comm.base import Communicator
from psfit.kernels.arrays import Floats, Mask
from psfit.problems.checks import require_number
from psfit.problems.losses.base import BuiltInLoss, Loss, bounded_exp, mean_of
from psfit.problems.losses.regression import Gamma, Poisson


class Tweedie(BuiltInLoss):
    """Half the deviance of a variance proportional to ``mu^power``, with ``mu = exp(eta)``.

    With ``a = power - 1`` and ``b = 2 - power``, it is ``y mu^-a / a + mu^b / b - y^b / (a b)``.

    Parameters
    ----------
    power : float, default 1.5
        From 1, which is the Poisson loss, to 2, which is the gamma loss.
    """

    name, setting, link = "tweedie", "power", "log"
    may_diverge = has_dispersion = knows_intercepts = True

    def __init__(self, power: float = 1.5) -> None:
        require_number("power", power)
        if not 1 <= power <= 2:
            raise ValueError(f"power must be from 1 to 2, where the loss is convex, not {power!r}")
        self.power = float(power)
        self.constants = (self.power,)

    def outside_domain(self, y: Floats) -> tuple[Mask, str]:
        return (y <= 0, "y > 0") if self.power == 2 else (y < 0, "y >= 0")

    def prepared(self, y: Floats, weights: Floats, comm: Communicator) -> Loss:
        """At either end the formula is a limit."""
        return {1.0: Poisson(), 2.0: Gamma()}.get(self.power, self)

    def usual_curvature(self, y: Floats, weights: Floats, comm: Communicator) -> float:
        return mean_of(y, weights, comm) ** (2 - self.power)

    def dispersion_counts(self, y: Floats) -> Floats:
        """A zero has a probability and no density, so its likelihood has no factor of the scale."""
        return (y > 0).astype(float)

    def derivatives(self, y: Floats, eta: Floats) -> tuple[Floats, Floats, Floats]:
        a, b = self.power - 1, 2 - self.power
        falling, rising = y * bounded_exp(-a * eta), bounded_exp(b * eta)
        value = falling / a + rising / b - y**b / (a * b)
        return value, rising - falling, a * falling + b * rising
