"""Answers to a `Request` from a dense copy of the working set, a chunk of rows at a time."""

from psfit.kernels.records import (
    Integers,
    Matrix,
    Pointer,
    Record,
    Vector,
    call,
    compiled,
    larger,
    smaller,
    tail,
    vectorised,
)
from psfit.kernels.request import (
    EXPANSION,
    NEWTON,
    ROWS,
    WHOLE_GRADIENT,
    Coefficients,
    Request,
    add,
    assign,
    fill,
)

#: A chunk of this many rows of a few columns stays in the first-level cache.
CHUNK = 512
#: The weighted columns of a chunk that are held at once.
BATCH = 48


class Chunk(Record):
    """Rows from `first` on. A loss turns `eta` into `value`, and weighted slopes and curvatures."""

    first: int
    n: int
    q: int
    #: Of all rows; y is (q, rows).
    y: Matrix
    weights: Vector
    #: Huber's delta, or the width of a kink.
    width: float
    constants: Vector
    #: The loss's own parameters. It fills `columns` and adds to `rest`, as in a `ParameterTerms`.
    n_parameters: int
    parameters: Vector
    columns: Matrix
    rest: Matrix
    eta: Matrix
    value: float
    slopes: Matrix
    curvatures: Matrix
    #: The curvatures' mean over the outputs.
    shared: Vector
    #: A column, and where a loss whose Hessian is not diagonal takes the rest off its product.
    column: Vector
    product: Vector


class Rows(Record):
    """`n` rows of the standardised columns `Z`, which are (m - lead, n)."""

    request: Request
    n: int
    lead: int
    Z: Matrix
    ones: Vector
    offset: Vector
    has_offset: int
    has_kink: int
    chunk: Chunk
    chunk_size: int
    loss: Pointer
    #: Only if `coupled`, as rows are by risk sets; a chunk then has all of them.
    coupling: Pointer
    coupling_of_diagonal: Pointer
    coupled: int
    #: Scratch: (BATCH, chunk_size), (larger(q, BATCH), m) and 0, 1, ..., m - 1.
    weighted: Matrix
    sums: Matrix
    every: Integers


@compiled
def _column(rows: Rows, j: int) -> Vector:
    if j < rows.chunk.n_parameters:
        return rows.chunk.columns[j]
    return rows.ones if j < rows.lead else tail(rows.Z[j - rows.lead], rows.chunk.first)


@vectorised
def _predict(rows: Rows, model: Coefficients) -> None:
    chunk, places, last = rows.chunk, model.places, model.size - 1
    for a in range(chunk.q):
        eta, theta = chunk.eta[a], tail(model.theta, a * model.size)
        if rows.has_offset:
            assign(eta, 1.0, tail(rows.offset, chunk.first), chunk.n)
        else:
            fill(eta, 0.0, chunk.n)
        for j in range(chunk.n_parameters, model.size, 3):
            z0, z1 = _column(rows, places[j]), _column(rows, places[smaller(j + 1, last)])
            z2 = _column(rows, places[smaller(j + 2, last)])
            t0, t1 = theta[j], theta[j + 1] if j < last else 0.0
            t2 = theta[j + 2] if j + 1 < last else 0.0
            for i in range(chunk.n):
                eta[i] += t0 * z0[i] + t1 * z1[i] + t2 * z2[i]


@vectorised
def _products(
    rows: Rows, left: Matrix, height: int, places: Integers, first: int, last: int, skew: int
) -> None:
    """``sums[a, j] = left[a] . Z[places[j]]``, for j from `first` to `last` and up to a + `skew`.

    Blocks of three by four fill the registers. At an edge they repeat a row or column.
    """
    n, sums = rows.chunk.n, rows.sums
    for j0 in range(first, last, 4):
        j1, j2, j3 = smaller(j0 + 1, last - 1), smaller(j0 + 2, last - 1), smaller(j0 + 3, last - 1)
        z0, z1 = _column(rows, places[j0]), _column(rows, places[j1])
        z2, z3 = _column(rows, places[j2]), _column(rows, places[j3])
        for a in range(larger(j0 - skew, 0), height, 3):
            u, u0, u1, u2, u3 = left[a], 0.0, 0.0, 0.0, 0.0
            if a + 1 == height:
                for i in range(n):
                    x = u[i]
                    u0, u1, u2, u3 = u0 + x * z0[i], u1 + x * z1[i], u2 + x * z2[i], u3 + x * z3[i]
            else:
                c = smaller(a + 2, height - 1)
                v, w = left[a + 1], left[c]
                v0 = v1 = v2 = v3 = w0 = w1 = w2 = w3 = 0.0
                for i in range(n):
                    x, y, t = u[i], v[i], w[i]
                    u0, v0, w0 = u0 + x * z0[i], v0 + y * z0[i], w0 + t * z0[i]
                    u1, v1, w1 = u1 + x * z1[i], v1 + y * z1[i], w1 + t * z1[i]
                    u2, v2, w2 = u2 + x * z2[i], v2 + y * z2[i], w2 + t * z2[i]
                    u3, v3, w3 = u3 + x * z3[i], v3 + y * z3[i], w3 + t * z3[i]
                v, w = sums[a + 1], sums[c]
                v[j0], v[j1], v[j2], v[j3] = v0, v1, v2, v3
                w[j0], w[j1], w[j2], w[j3] = w0, w1, w2, w3
            u = sums[a]
            u[j0], u[j1], u[j2], u[j3] = u0, u1, u2, u3


@vectorised
def _weigh(rows: Rows, curvature: Vector, j: int, out: Vector) -> None:
    """`out` becomes the loss's Hessian in eta times column j."""
    chunk, z = rows.chunk, _column(rows, j)
    for i in range(chunk.n):
        out[i] = curvature[i] * z[i]
    if rows.coupled:
        chunk.column, chunk.product = z, out
        call(rows.coupling)


@compiled
def _add_hessian(
    rows: Rows,
    curvature: Vector,
    left: Integers,
    top: int,
    height: int,
    right: Integers,
    width: int,
    out: Vector,
    stride: int,
    lower: bool,
) -> None:
    """Add the block of `left` and `right`, both from `top` on, or only its `lower` triangle."""
    for done in range(0, height, BATCH):
        count = smaller(BATCH, height - done)
        for a in range(count):
            _weigh(rows, curvature, left[top + done + a], rows.weighted[a])
        reach = done + count if lower else width
        skew = top + done if lower else top + width
        _products(rows, rows.weighted, count, right, top, top + reach, skew)
        for a in range(count):
            reach = done + a + 1 if lower else width
            add(tail(out, (done + a) * stride), 1.0, tail(rows.sums[a], top), reach)


@vectorised
def _add_blocks(rows: Rows) -> None:
    request, chunk, every, widest = rows.request, rows.chunk, rows.every, rows.request.widest
    for group in range(request.n_groups):
        j = request.starts[group]
        size, out = request.starts[group + 1] - j, request.blocks[j]
        if size > 1:
            _add_hessian(rows, chunk.shared, every, j, size, every, size, out, widest, True)
        else:
            z, shared, total = _column(rows, j), chunk.shared, 0.0
            for i in range(chunk.n):
                total += shared[i] * z[i] * z[i]
            out[0] += total
            if rows.coupled:
                chunk.column, chunk.product = z, out
                call(rows.coupling_of_diagonal)


@compiled
def _add_rest(rows: Rows, size: int) -> None:
    """What the columns of the loss's parameters leave of their gradient and Hessian."""
    request, rest, count = rows.request, rows.chunk.rest, rows.chunk.n_parameters
    for i in range(request.n_wanted if request.kind == ROWS else 0):
        j = request.wanted[i]
        if j < count:
            request.rows[request.n_rows + i, j] += rest[1, j]
    for j in range(0 if request.kind == ROWS else count):
        request.gradient[j] += rest[0, j]
        if request.kind == EXPANSION:
            request.blocks[j, 0] += rest[1, j]
        elif request.kind == NEWTON and request.n_hessians:
            request.hessian[j * size + j] += rest[1, j]


@compiled
def answer(rows: Rows) -> int:
    request, chunk = rows.request, rows.chunk
    kind, m, q = request.kind, request.m, request.q
    model = request.point if kind < EXPANSION else request.centre
    size, places = model.size, model.places
    columns, width = (places, size) if kind < WHOLE_GRADIENT else (rows.every, m)
    n_hessians = request.n_hessians if kind == NEWTON else 0
    if rows.has_kink:
        chunk.width = request.smoothing if kind < WHOLE_GRADIENT else request.model_smoothing
    if kind == ROWS:
        fill(request.rows[request.n_rows], 0.0, request.n_wanted * m)
    else:
        fill(request.gradient, 0.0, q * width)
    if kind == EXPANSION:
        fill(request.blocks[0], 0.0, m * request.widest)
    fill(request.hessian, 0.0, n_hessians * size * size)
    chunk.value, chunk.parameters = 0.0, model.theta
    for j in range(chunk.n_parameters):
        chunk.rest[0, j] = chunk.rest[1, j] = 0.0
    for first in range(0, rows.n, rows.chunk_size):
        chunk.first, chunk.n = first, smaller(rows.chunk_size, rows.n - first)
        _predict(rows, model)
        call(rows.loss)
        if kind == ROWS:
            out, wanted, count = request.rows[request.n_rows], request.wanted, request.n_wanted
            _add_hessian(rows, chunk.shared, wanted, 0, count, columns, m, out, m, False)
            continue
        _products(rows, chunk.slopes, q, columns, 0, width, width)
        for a in range(q):
            add(tail(request.gradient, a * width), 1.0, rows.sums[a], width)
        for a in range(n_hessians):
            out = tail(request.hessian, a * size * size)
            own = chunk.curvatures[a] if n_hessians > 1 else chunk.shared
            _add_hessian(rows, own, places, 0, size, places, size, out, size, True)
        if kind == EXPANSION:
            _add_blocks(rows)
    _add_rest(rows, size)
    request.value = chunk.value
    return 0
