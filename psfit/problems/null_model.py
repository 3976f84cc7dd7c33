"""The best model without features."""

import numpy as np

from psfit.comm.base import Communicator
from psfit.comm.coordinator import Coordinator
from psfit.kernels.arrays import Floats
from psfit.problems import newton
from psfit.problems.factor import Solve, damped_cholesky
from psfit.problems.losses.base import Terms
from psfit.problems.objective import LocalObjective


def terms_without_features(local: LocalObjective, intercepts: Floats) -> Terms:
    """The loss's terms where every coefficient is zero, without reading X."""
    eta = local.plus_intercepts(local.device.xp.zeros(local.y.shape), local.device.put(intercepts))
    return local.terms_at(eta)


def best_intercepts(local: LocalObjective, guess: Floats, comm: Communicator) -> Floats:
    """By Newton's method from a guess. Collective."""
    lead = len(guess)

    def sums(intercepts: Floats) -> Floats:
        value, slopes, curvature = terms_without_features(local, intercepts)
        rows = map(local.in_intercepts, (slopes, *local.along_intercepts(curvature)))
        return local.device.xp.concatenate([value[None], *rows])

    def evaluate(intercepts: Floats, _: bool) -> tuple[float, Floats, Solve | None]:
        total = coordinator.sum("sums", intercepts)
        gradient, hessian = total[1 : 1 + lead], total[1 + lead :].reshape(lead, lead)
        if intercepts is guess and not (np.isfinite(total).all() and hessian.trace() >= 0):
            raise ValueError(
                f"the {local.loss.name} loss must be finite and convex, but is not at the model "
                "without features. If y or the offset is very large, rescale it"
            )
        return float(total[0]), gradient, damped_cholesky(hessian, gradient, intercepts)

    coordinator = Coordinator(comm, {"sums": sums})
    return coordinator.run_on_root(
        lambda: newton.minimise(evaluate, guess, relative=1e-20, absolute=1e-28).point
    )
