"""What a loss is."""

from typing import Any, NamedTuple, Self

import numpy as np

from psfit.comm.base import Communicator
from psfit.kernels.arrays import LARGEST_EXPONENT, Floats, Mask
from psfit.kernels.device import device_of
from psfit.problems.curvature import Curvature, OutputCurvature, ParameterCurvature, RowCurvature

#: The weighted sum of a rank's losses, without dimensions; its gradient in eta; and its Hessian.
Terms = tuple[Floats, Floats, Curvature]


class ParameterTerms(NamedTuple):
    """The terms of a loss that has parameters, each of which acts as one more column of X would."""

    #: The weighted sum of the losses, and each row's slope and curvature in eta, unweighted.
    value: float
    slopes: Floats
    curvatures: Floats
    #: Shape (parameters, n): the second derivative in eta and a parameter, over the curvature.
    columns: Floats
    #: Shape (2, parameters): what those columns leave of the gradient, and of the Hessian, which
    #: must be diagonal.
    rest: Floats


class Loss:
    """A convex loss of one row. To add your own, subclass this and write `derivatives`.

    With several outputs, or more than two classes, it is applied to each and added up.

    Attributes
    ----------
    link : "identity" or "log"
        With "log", a regressor predicts ``exp(eta)``.
    classifies : bool
        Whether it is for `SparseClassifier`, where y is 1 for a class and 0 for the rest.
    """

    link = "identity"
    classifies = False

    # What solvers may assume. These defaults are safe for any loss, and are not public.
    name = "custom"
    #: A value that the loss cannot go below.
    least = -np.inf
    #: Whether the curvature is 1 everywhere, so that one Gram matrix serves the whole fit.
    quadratic = False
    #: Whether the curvature changes by a bounded factor as eta moves by one (Bach, 2010). A
    #: quadratic model can then rule a move out.
    self_concordant = False
    #: A bound on the curvature, for a loss that is not self_concordant.
    most_curvature: float | None = None
    #: Above zero if `derivatives` rounds off a kink over this width; see `smoothed`.
    smoothing = 0.0
    #: Whether `first_intercepts` are the best ones, unless there is an offset.
    knows_intercepts = False
    #: Whether the minimum can lie at infinity.
    may_diverge = False
    #: Whether it is a sum over rows. If not, it also ignores a constant added to eta.
    separable = True
    #: Whether its likelihood has an unknown scale, as the variance is for the squared loss.
    has_dispersion = False
    #: Whether `derivatives` takes arrays on a GPU.
    runs_on_gpu = False
    #: Whether it depends on ``y - eta`` alone, so that an offset can be taken off y.
    of_residuals = False
    #: What a model calls the numbers that are `reported`.
    parameter_name: str | None = None
    #: How many it estimates. With any, `with_parameters` takes the place of `derivatives`.
    n_parameters = 0
    #: Whether it is convex in those too, as every lower bound assumes.
    convex = True
    #: What its compiled form needs to know.
    constants: tuple[float, ...] = ()

    def derivatives(self, y: Floats, eta: Floats) -> tuple[Floats, Floats, Floats]:
        """Value, slope and curvature in eta. All five are NumPy vectors with an entry per row."""
        raise NotImplementedError(f"{type(self).__name__} needs a method derivatives(y, eta)")

    def outside_domain(self, y: Floats) -> tuple[Mask, str] | None:
        """Which targets the loss cannot take, and what it needs; None if it takes any."""
        return None

    def prepared(self, y: Floats, weights: Floats, comm: Communicator) -> "Loss":
        """The loss for one fit, with whatever it takes from the targets. Collective."""
        return self

    def first_intercepts(self, mean: Floats) -> Floats:
        """A guess at the intercepts that are variables, from each output's mean target."""
        if self.link == "log":
            return np.log(np.maximum(mean, 1e-100))
        return np.zeros(len(mean)) if self.classifies else mean

    def first_parameters(self) -> Floats:
        """A guess at the parameters of a `prepared` loss, for the model without features."""
        return np.zeros(0)

    def with_parameters(
        self, y: Floats, eta: Floats, weights: Floats, parameters: Floats
    ) -> ParameterTerms:
        """For one output, from NumPy vectors."""
        raise NotImplementedError

    def reported(self, parameters: Floats) -> Floats | None:
        """The parameters as users know them."""
        return None

    def internal(self, reported: Floats) -> Floats:
        """The inverse of `reported`."""
        raise NotImplementedError

    def usual_curvature(self, y: Floats, weights: Floats, comm: Communicator) -> float | None:
        """The scale of the ridges that are worth trying, if it depends on y. Collective."""
        return None

    def dispersion_counts(self, y: Floats) -> Floats:
        """If it `has_dispersion`, each row's factor on that one's logarithm in the deviance."""
        return np.ones(y.shape)

    def smoothed(self, width: float) -> Self:
        """The loss with its kink rounded over another width, which is convex in that too."""
        return self

    def excess(self, y: Floats, eta: Floats) -> Floats:
        """How far to lower each row's tangent, if it has `smoothing`, to be below the true loss."""
        raise NotImplementedError

    def normalised(self, coef: Floats, intercept: Floats, bounded: bool) -> None:
        """Among models that predict alike, change this one in place to the usual one."""

    def terms(self, y: Floats, eta: Floats, weights: Floats) -> Terms:
        """For y and eta of shape (n,) or (outputs, n), on either device."""
        if eta.ndim == 1 and self.runs_on_gpu:
            values, slopes, curvatures = self.derivatives(y, eta)
            return weights @ values, weights * slopes, RowCurvature(weights * curvatures)
        device = device_of(eta)
        flat = (array if self.runs_on_gpu else device.get(array) for array in (y, eta))
        parts = self.derivatives(*(array.ravel() for array in flat))
        values, slopes, curvatures = (weights * device.put(self._like(eta, p)) for p in parts)
        kind = RowCurvature if eta.ndim == 1 else OutputCurvature
        return values.sum(), slopes, kind(curvatures)

    def terms_with(self, y: Floats, eta: Floats, weights: Floats, parameters: Floats) -> Terms:
        """`terms` at these parameters, which head the gradient. The arithmetic is the host's."""
        device = device_of(eta)
        y, eta, weights, parameters = map(device.get, (y, eta, weights, parameters))
        own, put = self.with_parameters(y, eta, weights, parameters), device.put
        slopes, rows = weights * own.slopes, RowCurvature(put(weights * own.curvatures))
        gradient = np.append(own.columns @ slopes + own.rest[0], slopes)
        curvature = ParameterCurvature(rows, put(own.columns), put(own.rest[1]))
        return put(np.array([own.value]))[0], put(gradient), curvature

    def _like(self, eta: Floats, part: Any) -> Floats:
        if getattr(part, "shape", None) != (eta.size,):
            raise ValueError(
                f"{type(self).__name__}.derivatives must return three arrays of the shape of y"
            )
        return part.reshape(eta.shape)

    def __repr__(self) -> str:
        settings = (f"{name}={value!r}" for name, value in vars(self).items() if name[0] != "_")
        return f"{type(self).__name__}({', '.join(settings)})"


class BuiltInLoss(Loss):
    """Never negative, and written for either device."""

    least = 0.0
    self_concordant = True
    runs_on_gpu = True
    #: The name of the one argument that users may give it, and of the attribute that keeps it.
    setting = ""

    def __repr__(self) -> str:
        if "setting" not in vars(type(self)):  # a subclass may have others
            return super().__repr__()
        return f"{type(self).__name__}({self.setting}={getattr(self, self.setting)!r})"


def mean_of(y: Floats, weights: Floats, comm: Communicator) -> float:
    """The weighted mean over all ranks and outputs, kept above zero. Collective."""
    total, weighted = comm.sum(np.array([weights.sum(), np.mean(y @ weights)]))
    return max(float(weighted / total), 1e-9)


def tally(y: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """The distinct targets, none of which is negative, and the total weight of each."""
    if y.max(initial=0) <= len(y) and ((whole := y.astype(np.intp)) == y).all():  # without a sort
        totals = np.bincount(whole, weights).astype(np.float64)
        return totals.nonzero()[0].astype(np.float64), totals[totals != 0]
    values, places = np.unique(y, return_inverse=True)
    return values, np.bincount(places, weights).astype(np.float64)


def bounded_exp(eta: Floats) -> Floats:
    """``exp(eta)``, cut off before it could overflow."""
    xp = device_of(eta).xp
    return xp.exp(xp.minimum(eta, LARGEST_EXPONENT))
