"""Sparse aggregative optimisation against enumeration."""

from itertools import combinations, product

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.optimize import lsq_linear, minimize
from sklearn.exceptions import ConvergenceWarning

from psfit import AggregativeProblem, ColumnSplitProblem, run_agents, solve
from psfit.solvers import AggregativeAL
from tests.truth import enumerated, estimator, objective_on, problem

N = 3


def market(rank, seed, **changes):
    """Each agent has its own taste, and wants the aggregate near its own target."""
    rng = np.random.default_rng([seed, rank])
    A, taste, target = rng.normal(size=(5, 4)), rng.normal(size=4), 3 * rng.normal(size=5)
    return AggregativeProblem(
        **{
            "k": 3,
            "n_variables": 4,
            "cost": lambda x, s: (x - taste) @ (x - taste) / 2 + (s - target) @ (s - target) / 18,
            "gradient": lambda x, s: (x - taste, (s - target) / 9),
            "contribution": A,
        }
        | changes
    ), (A, taste, target)


def least_on(support, parts, bounds):
    A, tastes, targets = zip(*parts, strict=True)
    matrix = np.vstack([np.eye(4 * N), *[np.hstack(A) / 3] * N])
    return lsq_linear(
        matrix[:, list(support)], np.hstack([*tastes, *np.divide(targets, 3)]), bounds
    ).cost


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("bounds", [(-np.inf, np.inf), (0, 0.8)])
@pytest.mark.parametrize("budget", ["shared", "agent"])
def test_within_a_percent_of_enumeration(seed, bounds, budget):
    limits = [3] * N if budget == "shared" else [1, 2, 0]
    solver = AggregativeAL(graph=["ring", "path", "star"][seed], drop_rate=0.3 * (seed == 1))
    tasks, parts = zip(
        *(market(r, seed, k=limits[r], budget=budget, bounds=bounds) for r in range(N)), strict=True
    )
    results = run_agents(N, lambda comm: solve(tasks[comm.rank], solver, comm=comm))
    x = np.array([result.x for result in results])
    supports = combinations(range(4 * N), 3)
    if budget == "agent":
        own = (combinations(range(4 * r, 4 * r + 4), limits[r]) for r in range(N))
        supports = (sum(choice, ()) for choice in product(*own))
        assert (np.count_nonzero(x, axis=1) <= limits).all()
    assert np.count_nonzero(x) <= 3
    assert results[0].objective <= 1.01 * min(
        least_on(support, parts, bounds) for support in supports
    )
    assert results[0].objective == pytest.approx(
        least_on(np.flatnonzero(x), parts, bounds), rel=1e-7
    )
    assert {result.status for result in results} == {"converged"}


def test_a_nonlinear_contribution_with_groups_and_free_entries():
    tastes = np.array([[1.0, 0.2, 0.1, 2], [0.3, 1.5, 1.5, 0.1]])

    def agent(comm):
        a = tastes[comm.rank]
        task = AggregativeProblem(
            k=1,
            n_variables=4,
            cost=lambda x, s: (x - a) @ (x - a) + 0.01 * s[0] ** 2,
            gradient=lambda x, s: (2 * (x - a), 0.02 * s),
            contribution=lambda x: np.array([x @ x]),
            jacobian=lambda x: 2 * x[None],
            groups=[0, 1, 1, 2],
            free=[0],
        )
        return solve(task, comm=comm).x

    allowed = np.array([[1, 0, 0, 0], [1, 1, 1, 0]]).ravel()
    best = minimize(
        lambda x: ((x * allowed - tastes.ravel()) ** 2).sum() + 0.02 * (x**2 @ allowed) ** 2,
        0.0 * allowed,
    )
    assert_allclose(np.ravel(run_agents(2, agent)), best.x, atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_agents_that_hold_different_columns(loss, seed):
    X, y = problem(loss, n=80, p=10, k=3, seed=seed)
    X, edges, options = X * np.arange(1, 11) + 5, [0, 0, 3, 10], {"fit_intercept": seed != 1}
    X = X - 5 * (seed == 1)

    def agent(comm):
        own = X[:, edges[comm.rank] : edges[comm.rank + 1]]
        return solve(
            ColumnSplitProblem(
                sparse.csr_array(own) if seed == 2 else own, y, 3, loss=loss, l2=0.01, **options
            ),
            comm=comm,
        )

    results = run_agents(N, agent)
    coef = np.concatenate([result.x for result in results])
    assert results[0].objective <= 1.01 * enumerated(X, y, 3, loss, 0.01, **options)
    assert results[0].objective == pytest.approx(
        objective_on(np.flatnonzero(coef), X, y, loss, 0.01, **options)
    )
    central = estimator(loss, 3, l2=0.01, **options).fit(X[:, coef != 0], y)
    assert_allclose(coef[coef != 0], central.coef_.ravel(), atol=1e-3)
    assert_allclose(results[2].intercept, central.intercept_, atol=1e-2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cost": lambda x, s: np.nan}, "cost returned NaN"),
        ({"cost": lambda x, s: 1 / int(abs(x).max() < 0.1)}, "cost raised ZeroDivisionError"),
        (
            {"gradient": lambda x, s: (x - 1, s * (np.nan if x.max() > 0.1 else 1))},
            "in s returned NaN",
        ),
        ({"gradient": lambda x, s: x}, "must return a pair"),
        ({"contribution": np.ones((2, 4))}, "the length of s must be the same"),
        ({"contribution": np.sin}, "needs a jacobian"),
        ({"bounds": (1, 2)}, "allow zero"),
        ({"k": 1}, "a shared k must be the same"),
    ],
)
def test_a_fault_on_one_agent_is_one_error_on_all(changes, message):
    def agent(comm):
        with pytest.raises((ValueError, RuntimeError), match=f"^rank 1: .*{message}") as caught:
            solve(market(comm.rank, 0, **(changes if comm.rank == 1 else {}))[0], comm=comm)
        return str(caught.value)

    assert len(set(run_agents(N, agent))) == 1


def test_limits_and_refusals():
    task, _ = market(0, 0)
    assert solve(task, time_limit=1e-9).status == "time_limit"
    with pytest.warns(ConvergenceWarning, match="AggregativeAL ran out"):
        solve(task, AggregativeAL(max_iter=1))
    with pytest.raises(ValueError, match="BiCADMM cannot solve a AggregativeProblem"):
        solve(task, "bicadmm")
    with pytest.raises(ValueError, match="the checksum of y must be the same"):
        run_agents(
            2, lambda comm: solve(ColumnSplitProblem(np.eye(3), [0, 1, comm.rank], 1), comm=comm)
        )


def test_functions_are_called_within_the_bounds_only():
    task = AggregativeProblem(
        k=2,
        n_variables=2,
        cost=lambda x, s: np.sum(x**2.5) + (s[0] - 3.25) ** 2,
        gradient=lambda x, s: (2.5 * x**1.5, 2 * (s - 3.25)),
        contribution=np.ones((1, 2)),
        bounds=(0, 5),
    )
    assert_allclose(solve(task).x, 1, atol=1e-4)
