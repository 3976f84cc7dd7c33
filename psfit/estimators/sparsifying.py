"""Pruning one matrix of weights."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from psfit.comm.mpi import connect
from psfit.kernels import threads
from psfit.kernels.cuda.gpu import adopt, tried_out
from psfit.kernels.device import device_of, is_on_gpu
from psfit.kernels.host import HOST, Device
from psfit.problems.checks import require_choice, require_number
from psfit.problems.factor import is_definite
from psfit.problems.patterns import Pattern
from psfit.solvers.many_targets import SCHEDULES, ManyTargets, unit_diagonal

# How far rounding, also that of half precision, may take a unit-diagonal Gram matrix from being
# symmetric and semi-definite.
_ROUNDING = 1e-2


@dataclass(frozen=True)
class Pruning:
    """The arguments that `sparsify` and `psfit.torch.prune` share."""

    pattern: Pattern
    damping: float
    effort: str

    def __post_init__(self) -> None:
        require_number("damping", self.damping)
        require_choice("effort", self.effort, SCHEDULES)

    def solver(self, gram: Any) -> ManyTargets:
        """For any weights on these inputs."""
        return ManyTargets(gram, float(self.damping), self.effort)

    def plain(self) -> dict[str, Any]:
        """For comparing between ranks, and with a checkpoint."""
        budget = {"pattern": self.pattern.name, "sparsity": self.pattern.sparsity}
        return budget | {"damping": float(self.damping), "effort": self.effort}


def sparsify(
    W: Any,
    gram: Any,
    sparsity: float | None = None,
    *,
    pattern: str = "unstructured",
    damping: float = 0.01,
    effort: str = "normal",
    comm: Any = None,
) -> Any:
    """Sparse weights V whose outputs ``X @ V`` are close to ``X @ W``. Collective.

    It is a heuristic for the least ``trace((V - W)' gram (V - W))`` within the budget.

    Parameters
    ----------
    W : NumPy or CuPy array of shape (inputs, outputs), or (inputs,)
        The same on every rank.
    gram : array of shape (inputs, inputs)
        ``X.T @ X`` of this rank's rows. The ranks' are summed.
    sparsity : float, optional
        The share of zeros, to the nearest count. An N:M pattern needs none.
    pattern : "unstructured", "per_output", "inputs", or one such as "2:4"
        One budget for the matrix, one for each output, whole inputs left out, or N kept in each M
        consecutive inputs of each output.
    damping : float, default 0.01
        This share of its diagonal is added to `gram`, which keeps V near W where rows are few.
    effort : "low", "normal" or "high"
    comm : None, "world", an mpi4py communicator, or the one from `run_agents`

    Returns
    -------
    array
        A new one of W's shape, on its device, and of its type if that is a float.
    """
    comm = connect(comm)
    with comm.agreed():
        settings = Pruning(Pattern.of(sparsity, pattern), damping, effort)
        device = tried_out(device_of(adopt(W))) if is_on_gpu(W) else HOST
        with device.current():
            W, gram = _numbers("W", W, device), _numbers("gram", gram, device)
            _check(W, gram, settings.pattern)
            size = float(f"{float(device.xp.abs(W).sum(dtype=np.float64)):.6g}")
    comm.require_same(settings.plain() | {"the shape of W": W.shape, "the sum of |W|": size})
    if not (settings.pattern.sparsity and W.size):
        return W.copy()
    count = threads.default_count(comm.share_of_cores())
    with device.current(), threads.limit(count, long_products=True):
        comm.use_device(device)
        gram, ranks = comm.sum_in_place(gram.astype(np.float64)), comm.subgroup()
        with comm.agreed():
            _require_gram(gram)
            # A power of two brings W into the range of float32 without rounding it.
            unit = np.float64(2.0) ** (np.frexp(float(device.xp.abs(W).max()))[1] - 1)
            rows = W.reshape(len(W), -1).T / unit
            sparse = settings.solver(gram).solve(rows, settings.pattern, ranks)
            with np.errstate(over="ignore"):
                sparse = device.xp.ascontiguousarray(sparse.T * unit, W.dtype).reshape(W.shape)
            if not device.xp.isfinite(sparse).all():
                raise ValueError("the sparse weights overflow. Give W in smaller units")
    return sparse


def _numbers(name: str, data: Any, device: Device) -> Any:
    """Finite floats on the device."""
    if is_on_gpu(data) and device_of(data := adopt(data)) is not device:
        raise ValueError(f"{name} is on {device_of(data).name}, but W is on {device.name}")
    try:
        array = data if is_on_gpu(data) else np.asarray(data)
    except (TypeError, ValueError, RuntimeError) as error:  # as for a tensor in bfloat16
        raise ValueError(f"{name} must be a NumPy or CuPy array: {error}") from error
    if array.dtype.kind not in "fiub":
        raise ValueError(f"{name} must be a dense array of real numbers, not of {array.dtype}")
    array = device.put(array if array.dtype.kind == "f" else array.astype(np.float64))
    if not device.xp.isfinite(array).all():
        raise ValueError(f"{name} contains NaN or infinity")
    return array


def _check(W: Any, gram: Any, pattern: Pattern) -> None:
    if W.ndim not in (1, 2):
        raise ValueError(f"W must be inputs by outputs, but has shape {W.shape}")
    if gram.shape != (len(W), len(W)):
        hint = ". Transpose it" if gram.shape == W.shape[-1:] * 2 else ". Give X.T @ X"
        raise ValueError(
            f"gram has shape {gram.shape}, but W, which is inputs by outputs, has {W.shape}{hint}"
        )
    pattern.require_width("W", len(W))


def _require_gram(gram: Any) -> None:
    xp, H = device_of(gram).xp, unit_diagonal(gram)[0]
    if xp.abs(H - H.T).max() > _ROUNDING:
        raise ValueError("gram is not symmetric. It must be X.T @ X")
    if xp.diag(gram).min() < 0 or not is_definite(H, _ROUNDING):
        raise ValueError("gram is not positive semi-definite. It must be X.T @ X")
