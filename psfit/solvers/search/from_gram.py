"""A refit's row sums for a quadratic whose Gram matrix the search holds whole."""

from psfit.kernels.records import compiled
from psfit.solvers.search.state import State


@compiled
def sums_from_gram(s: State) -> int:
    """The value, gradient and Hessian at the request's point. Nothing else is left to ask."""
    request, point, n = s.request, s.request.point, s.request.point.size
    request.value = s.null_value
    for i in range(n):
        row, at_zero, product = request.rows[point.places[i]], s.gradient[0, point.places[i]], 0.0
        for j in range(n):
            request.hessian[i * n + j] = row[point.places[j]]
            product += row[point.places[j]] * point.theta[j]
        request.gradient[i] = at_zero + product
        request.value += (at_zero + product / 2) * point.theta[i]
    return 0
