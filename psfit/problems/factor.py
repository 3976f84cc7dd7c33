"""Solving with symmetric positive semi-definite matrices."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.linalg import blas, lapack

from psfit.kernels.arrays import DEPENDENT, Floats
from psfit.kernels.device import device_of

Solve = Callable[[Floats], Floats]

# Above this many columns nothing square is formed, and systems go to conjugate gradients.
LARGEST_FACTOR = 4096
_STRIP = 64


class Cholesky:
    """A factorisation of the rows and columns `kept`, which span all the others."""

    def __init__(self, matrix: Floats) -> None:
        self.size = len(matrix)
        self.kept = np.arange(self.size)
        if not self.size:
            return
        diagonal = matrix.diagonal()
        self._lower, failed = lapack.dpotrf(matrix.T, lower=True)
        if failed or not (self._lower.diagonal() ** 2 > 1e4 * DEPENDENT * diagonal).all():
            # Pivot on the unit-diagonal form, tilted so that the lowest of equal columns wins.
            tilt = 1 - 1e-4 * self.kept / self.size
            scale = np.where(diagonal > 1e-200, tilt / np.sqrt(np.maximum(diagonal, 1e-300)), 0.0)
            scaled = matrix * scale * scale[:, None]
            lower, order, rank, _ = lapack.dpstrf(scaled, tol=DEPENDENT, lower=True)
            self.kept = order[:rank].astype(np.intp) - 1
            self._lower = np.asfortranarray(np.tril(lower[:rank, :rank]) / scale[self.kept, None])

    def __call__(self, right: Floats) -> Floats:
        """A solution of ``matrix @ x = right`` that is zero outside `kept`."""
        solution = np.zeros(right.shape)
        if len(self.kept) and right.ndim == 1:
            forward = blas.dtrsv(self._lower, right[self.kept], lower=True)
            solution[self.kept] = blas.dtrsv(self._lower, forward, lower=True, trans=1)
        elif len(self.kept):
            solution[self.kept] = lapack.dpotrs(self._lower, right[self.kept], lower=True)[0]
        return solution

    def root(self) -> Floats:
        """L such that ``LL'`` is the matrix on `kept`, and zero elsewhere; shape (size, kept)."""
        root = np.zeros((self.size, len(self.kept)))
        root[self.kept] = self._lower
        return root

    def inverse_root(self) -> Floats:
        """R such that ``R'R`` is the inverse of ``matrix[kept][:, kept]``."""
        return lapack.dtrtri(self._lower, lower=True)[0] if len(self.kept) else np.empty((0, 0))


def damped(hessian: Floats, gradient: Floats, point: Floats) -> Floats:
    """A Hessian made definite, for a function that may still descend where it is flat."""
    damping = np.abs(gradient).max() / (3 * max(1.0, np.abs(point).max()))
    return hessian + damping * np.eye(len(point))


def damped_cholesky(hessian: Floats, gradient: Floats, point: Floats) -> Cholesky:
    """The factorisation of a Hessian, `damped` if it is singular."""
    factor = Cholesky(hessian)
    return factor if len(factor.kept) == len(point) else Cholesky(damped(hessian, gradient, point))


def shifted_solver(matrix: Floats, shift: Floats | float) -> Solve:
    """A solver for ``matrix + diag(shift)``, on the matrix's device, for a positive `shift`."""
    if not device_of(matrix).is_gpu:
        return Cholesky(_shifted(matrix, shift))
    # Triangular solves are serial, while a product with the inverse keeps a GPU busy.
    inverse = shifted_inverse(matrix, shift)
    return lambda right: inverse @ right


def shifted_inverse(matrix: Any, shift: Any) -> Any:
    """The inverse of a definite ``matrix + diag(shift)``, in its precision and on its device."""
    device, shifted = device_of(matrix), _shifted(matrix, shift)
    if device.is_gpu:
        return device.xp.linalg.inv(shifted)
    potrf, potri = lapack.get_lapack_funcs(("potrf", "potri"), (shifted,))
    upper = potri(potrf(shifted.T, lower=True, overwrite_a=True)[0], True, overwrite_c=True)[0].T
    # In strips, which the cache holds.
    for first in range(0, len(upper), _STRIP):
        last = first + _STRIP
        upper[last:, first:last] = upper[first:last, last:].T
        upper[first:last, first:last] += np.triu(upper[first:last, first:last], 1).T
    return upper


def is_definite(matrix: Any, shift: float) -> bool:
    """Whether ``matrix + shift I`` is positive definite. This waits for its device."""
    xp = device_of(matrix).xp
    try:
        return bool(xp.isfinite(xp.linalg.cholesky(_shifted(matrix, shift))).all())
    except np.linalg.LinAlgError:  # where CuPy gives NaN
        return False


def _shifted(matrix: Any, shift: Any) -> Any:
    shifted = matrix.copy()
    shifted.reshape(-1)[:: len(shifted) + 1] += shift
    return shifted


def conjugate_gradients(times: Solve, size: int, max_steps: int = 200) -> Solve:
    """An inexact solver for a matrix known by its products, accurate enough for Newton steps."""
    from scipy.sparse.linalg import LinearOperator, cg

    operator = LinearOperator((size, size), times, dtype=np.float64)
    return lambda right: cg(operator, right, rtol=1e-2, maxiter=max_steps)[0]
