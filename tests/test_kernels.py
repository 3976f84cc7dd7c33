"""Each compiled kernel against its NumPy reference, and the references against definitions."""

from itertools import combinations, pairwise

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse, special

from psfit.kernels import compiled, reference, threads
from psfit.kernels.arrays import top_k

both = pytest.mark.parametrize("module", [reference, compiled], ids=["numpy", "numba"])
LAYOUTS = {"C": np.ascontiguousarray, "F": np.asfortranarray, "strided": lambda X: X[::-1, ::2]}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_both_forms_have_the_same_kernels():
    assert compiled.__all__ == reference.__all__


@pytest.mark.parametrize("module", [reference, compiled])
@pytest.mark.parametrize("n_variants", [1, 4, 7])
def test_sums_by_code(module, rng, n_variants):
    codes, values = rng.integers(4, size=(n_variants, 52)), rng.normal(size=(3, 52))
    expected = np.einsum("vi,jic->vjc", values, codes[..., None] == np.arange(4))
    content = (codes.reshape(-1, 4) @ [1, 4, 16, 64]).astype(np.uint8)
    assert_allclose(module.genotype_sums(content, 13 * np.arange(n_variants), values), expected)
    assert_allclose(module.sums_by_code(codes[0].astype(np.int32), values, 4), expected[:, 0])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8])
@pytest.mark.parametrize(("n", "p"), [(0, 11), (1, 11), (7, 11), (203, 11), (9, 139)])
def test_dense_passes(rng, layout, dtype, n, p):
    X = LAYOUTS[layout]((rng.normal(size=(n, p)) + 50).astype(dtype))
    shift, weights, values = rng.normal(size=X.shape[1]), rng.random(n), rng.normal(size=n)
    D = X.astype(float) - shift
    columns, start = np.array([4, 0, 3]), n // 3
    for module in (reference, compiled):
        sums = module.dense_moments(X, shift, weights, values)
        assert_allclose(sums, [weights @ D, weights @ D**2, values @ D], rtol=1e-11)
        assert_allclose(module.dense_times(X, shift, shift), D @ shift, rtol=1e-11)
        for count in (1, 3, 4):
            several = rng.normal(size=(n, count)).T
            assert_allclose(module.dense_products(X, shift, several), several @ D, atol=1e-9)
        coef = rng.normal(size=(3, 2))
        picked = module.picked_times(X, columns, shift[columns], coef)
        assert_allclose(picked, D[:, columns] @ coef, atol=1e-11)
        for order in "CF":
            out = np.empty((n - start, 3), order=order)
            module.gather(X, start, columns, shift[columns], np.full(3, 2.0), weights[start:], out)
            assert_allclose(out, 2 * weights[start:, None] * D[start:, columns], rtol=1e-13)


@both
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_entry_shows_even_with_zero_weight(module, order, bad):
    X = np.ones((9, 5), order=order)
    X[2, 3] = bad
    sums = module.dense_moments(X, np.zeros(5), np.zeros(9), np.zeros(9))
    assert_array_equal(np.isfinite(sums[1]), np.arange(5) != 3)


@pytest.mark.parametrize("order", "CF")
def test_threads_change_nothing(rng, order):
    X, weights = np.asarray(rng.normal(size=(3001, 1001)), order=order), rng.random(3001)
    S = sparse.csc_array(X)
    columns, ones = np.arange(0, 1001, 3), np.ones(334)

    def passes():
        out = np.empty((3001, 334), order="F")
        compiled.gather(X, 0, columns, ones, ones, weights, out)
        return [
            out,
            compiled.dense_moments(X, X[0].copy(), weights, weights),
            compiled.dense_products(X, X[0].copy(), X.T[:4]),
            compiled.picked_times(X, np.arange(1001), X[0].copy(), X[:2].T),
            compiled.dense_times(X, X[0].copy(), X[1].copy()),
            compiled.sparse_moments(S, weights, weights),
            compiled.sparse_transposed_times(S, weights),
            compiled.sparse_gram(S[:, :3], weights, S.tocsr()),
        ]

    alone = passes()
    with threads.limit(3):
        for threaded, expected in zip(passes(), alone, strict=True):
            assert_allclose(threaded, expected, atol=1e-9)


@both
@pytest.mark.parametrize("n", [0, 40])
def test_sparse_products(module, rng, n):
    D = rng.normal(size=(n, 9)) * (rng.random((n, 9)) < 0.3)
    X, weights, values, coef = sparse.csc_array(D), rng.random(n), rng.random(n), rng.random(9)
    assert_allclose(
        module.sparse_moments(X, weights, values), [weights @ D, weights @ D**2, values @ D]
    )
    assert_allclose(module.sparse_times(X, coef), D @ coef)
    assert_allclose(module.sparse_transposed_times(X, values), values @ D)
    assert_allclose(module.sparse_gram(X[:, :4], weights, X.tocsr()), (D[:, :4].T * weights) @ D)


@both
def test_logistic_rows_keep_their_digits_far_into_the_tails(module, rng):
    eta = np.append(rng.normal(size=999) * 10 ** rng.uniform(-6, 2, 999), [0, 650, -650])
    y = rng.integers(0, 2, len(eta)).astype(float)
    value, slope, curvature = module.logistic_rows(y, eta)
    sign = 1 - 2 * y
    assert_allclose(value, np.logaddexp(0, sign * eta), rtol=1e-13)
    assert_allclose(slope, sign * special.expit(sign * eta), rtol=1e-13)
    assert_allclose(curvature, special.expit(eta) * special.expit(-eta), rtol=1e-13)
    assert np.isfinite(module.logistic_rows(np.array([0.0, 1.0]), np.full(2, 1e300))).all()


@pytest.mark.parametrize("k", [0, 1, 7, 50, 60])
def test_top_k_gives_ties_to_the_lowest(rng, k):
    exact = rng.integers(1, 6, 50).astype(float)
    exact[[3, 30]], exact[[5, 6]] = np.inf, -np.inf
    rounded = exact * (1 + 1e-13 * rng.normal(size=50))
    assert_array_equal(top_k(rounded, k), np.sort(np.argsort(-exact, kind="stable")[:k]))


@both
def test_the_l0_proximal_step(module):
    vector, starts = np.array([3.0, -4, 1, 0, 0, -5, 2]), np.array([0, 2, 3, 5, 6, 7])
    assert_allclose(module.l0_proximal(vector, starts, 1)[0], [3, -4, 0, 0, 0, 0, 0])
    assert_allclose(module.l0_proximal(vector, starts, 3)[1], [0.6, -0.8, 0, 0, 0, -1, 1])
    assert_allclose(module.l0_proximal(vector, starts, 9)[1], [0.6, -0.8, 1, 0, 0, -1, 1])


@both
@pytest.mark.parametrize("backwards", [False, True])
def test_running_totals(module, backwards):
    totals = module.running_totals(np.arange(1.0, 6)[:, None], np.array([0, 3, 3, 5]), backwards)
    assert totals[:, 0].tolist() == ([6, 5, 3, 9, 5] if backwards else [1, 3, 6, 4, 9])


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(
    "starts", [np.arange(9), np.array([0, 3, 4, 6, 8])], ids=["columns", "groups"]
)
def test_bilinear_step_is_the_minimiser(seed, starts):
    rng = np.random.default_rng(seed)

    def lengths(z):
        return np.sqrt(np.add.reduceat(z * z, starts[:-1]))

    w, s = rng.normal(size=(2, 8))
    s *= np.repeat(rng.integers(0, 2, len(starts) - 1) / lengths(s), np.diff(starts))
    v, ratio = rng.normal() * 4, 10 ** rng.uniform(-2, 1)

    def cost(z, t):
        return (z - w) @ (z - w) + ratio * (z @ s - t + v) ** 2

    z, t = compiled.bilinear_step(w, s, v, ratio, starts)
    assert_allclose(
        np.append(z, t), np.append(*reference.bilinear_step(w, s, v, ratio, starts)), atol=1e-10
    )
    assert lengths(z).sum() <= t + 1e-12
    rival = optimize.minimize(
        lambda z: cost(z, max(lengths(z).sum(), z @ s + v)), z, method="Powell"
    )
    assert cost(z, t) <= rival.fun + 1e-10


@both
@pytest.mark.parametrize("seed", range(12))
def test_leaps_find_the_best_subset(module, seed):
    rng = np.random.default_rng(seed)
    X, y = rng.normal(size=(15, 9)) + rng.normal(size=(15, 1)), rng.normal(size=15)
    X[:, 4] = X[:, 1] if seed % 3 == 0 else X[:, 4]
    starts, slots = np.array([0, 1, 3, 4, 7, 8, 9]) if seed % 2 else np.arange(10), 1 + seed % 5

    def gain(groups):
        part = X[:, np.concatenate([np.arange(starts[g], starts[g + 1]) for g in groups])]
        return y @ part @ np.linalg.lstsq(part, y)[0] / 2

    best = max(map(gain, combinations(range(len(starts) - 1), slots)))
    problem = X.T @ X, X.T @ y, np.full(9, 1e-10), 1e-22, starts, slots
    found, chosen, _ = module.leaps(*problem, 0.0, 1e9)
    assert_allclose([found, gain(chosen)], best)
    assert module.leaps(*problem, 2 * best, 1e9)[1].tolist() == [-1] * slots
    assert module.leaps(*problem, 0.0, 1.0)[0] == np.inf


@both
@pytest.mark.parametrize("seed", range(6))
def test_the_relaxation_matches_a_conic_solver(module, seed):
    import cvxpy as cp

    rng = np.random.default_rng(seed)
    A, linear = rng.normal(size=(6, 9)), 3 * rng.normal(size=9)
    starts = np.array([0, 2, 3, 6, 7, 9]) if seed % 2 else np.arange(10)
    curvature, forced = rng.uniform(0.2, 2, len(starts) - 1), seed % 3 // 2
    sides = [0, np.inf] if seed % 2 else [0, 0.3, 1, np.inf]
    box = np.array([-rng.choice(sides, 9), rng.choice(sides[1:], 9)])
    arguments = A.T @ A, linear, np.zeros(9), curvature, box, starts, forced, 2
    x, penalty, _ = module.relax(*arguments, np.nan, 1e-10, 400)

    v, z = cp.Variable(9), cp.Variable(len(curvature), bounds=[0, 1])
    shares = z[np.repeat(np.arange(len(curvature)), np.diff(starts))]
    lower, upper = (cp.multiply(side, shares) for side in box.clip(-100, 100))
    terms = [cp.quad_over_lin(v[a:b], z[g]) for g, (a, b) in enumerate(pairwise(starts))]
    cost = cp.sum_squares(A @ v) / 2 - linear @ v + curvature @ cp.hstack(terms) / 2
    least = cp.Problem(cp.Minimize(cost), [v >= lower, v <= upper, cp.sum(z[forced:]) <= 2]).solve()
    assert_allclose(np.sum((A @ x) ** 2) / 2 - linear @ x + penalty, least, rtol=1e-5)
