"""What the compiled search asks of the rows, and the loops over vectors that both sides use."""

from psfit.kernels.records import Integers, Matrix, Record, Vector, vectorised

# The kinds of request:
#: the loss and its `gradient` at `point`;
GRADIENT = 0
#: those, and each output's `hessian`;
NEWTON = 1
#: at `point`, the `gradient` on all columns;
WHOLE_GRADIENT = 2
#: at `centre`, that gradient and each group's diagonal block of the Hessian;
EXPANSION = 3
#: at `centre`, the Hessian's `rows` for the columns `wanted`.
ROWS = 4


class Coefficients(Record):
    """A model on `size` columns of a working set. `theta` is (outputs, size), flattened."""

    size: int
    places: Integers
    theta: Vector


class Request(Record):
    """A question about a working set of `m` columns and `q` outputs, and room for the answer.

    The first columns stand for any parameters of the loss. If there are intercepts, the next is all
    ones. No answer includes the ridge. In `blocks` and `rows`, all outputs share one Hessian: their
    mean.
    """

    kind: int
    m: int
    q: int
    #: Group g has the columns from ``starts[g]`` to ``starts[g + 1]``.
    n_groups: int
    starts: Integers
    widest: int
    point: Coefficients
    #: The width over which a kink is rounded off at `point`.
    smoothing: float
    centre: Coefficients
    #: That width in the quadratic model, and so for every kind from `WHOLE_GRADIENT` on.
    model_smoothing: float
    n_wanted: int
    wanted: Integers

    value: float
    #: (q, point.size) or (q, m), flattened.
    gradient: Vector
    #: (n_hessians, point.size, point.size), flattened. Only the lower triangles count.
    n_hessians: int
    hessian: Vector
    #: Row j has the Hessian's entries between column j and its own group, up to j itself.
    blocks: Matrix
    #: The answer goes into the rows from `n_rows` on.
    rows: Matrix
    n_rows: int


@vectorised
def fill(out: Vector, value: float, n: int) -> None:
    for i in range(n):
        out[i] = value


@vectorised
def assign(out: Vector, factor: float, x: Vector, n: int) -> None:
    """``out = factor x``."""
    for i in range(n):
        out[i] = factor * x[i]


@vectorised
def scale(out: Vector, factor: float, n: int) -> None:
    for i in range(n):
        out[i] *= factor


@vectorised
def add(out: Vector, factor: float, x: Vector, n: int) -> None:
    """``out += factor x``."""
    for i in range(n):
        out[i] += factor * x[i]


@vectorised
def dot(x: Vector, y: Vector, n: int) -> float:
    total = 0.0
    for i in range(n):
        total += x[i] * y[i]
    return total
