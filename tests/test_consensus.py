"""Users' own objectives, against enumeration with SciPy and CVXPY."""

from itertools import chain, combinations

import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from scipy.special import huber
from sklearn.exceptions import ConvergenceWarning

from psfit import ConsensusProblem, run_agents, solve
from psfit.solvers import BiCADMM, HybridADMM, TrackingAL
from tests.truth import problem

N = 3


def robust(rank, seed=0, scale=1.0):
    """An agent's pseudo-Huber regression, shifted so that its value is negative."""
    X, y = problem("squared", n=60, p=8, k=3, seed=seed)
    X, y = X[rank::N], y[rank::N]

    def value(x):
        return scale * (np.sqrt(1 + (X @ x - y) ** 2).sum() - 100)

    def gradient(x):
        return scale * X.T @ ((X @ x - y) / np.sqrt(1 + (X @ x - y) ** 2))

    return {"n_variables": 8, "value": value, "gradient": gradient}


def least_on(support, parts):
    def total(theta):
        x = np.zeros(8)
        x[list(support)] = theta
        return sum(p["value"](x) for p in parts), sum(p["gradient"](x) for p in parts)[
            list(support)
        ]

    return minimize(total, np.zeros(len(support)), jac=True, tol=1e-12).fun


@pytest.mark.parametrize(
    "solver", ["bicadmm", "tracking", BiCADMM.bare(), TrackingAL(drop_rate=0.3)]
)
@pytest.mark.parametrize(("seed", "scale"), [(0, 1), (1, 1e-6), (2, 1e6)])
def test_callables_reach_the_enumerated_optimum(solver, seed, scale):
    results = run_agents(
        N, lambda c: solve(ConsensusProblem(k=3, **robust(c.rank, seed, scale)), solver, comm=c)
    )
    best = min(
        least_on(S, [robust(rank, seed) for rank in range(N)]) for S in combinations(range(8), 3)
    )
    for result in results:
        assert result.objective == pytest.approx(scale * best, rel=1e-9)
        assert_array_equal(result.x, results[0].x)
        assert (result.status, np.count_nonzero(result.x)) == ("converged", 3)


@pytest.mark.parametrize("solver", ["bicadmm", "tracking"])
def test_groups_and_include_on_one_process(solver):
    groups, part = np.arange(8) % 4, robust(0)
    result = solve(ConsensusProblem(k=2, groups=groups, include=[1], **part), solver)
    best = min(least_on(np.flatnonzero(np.isin(groups, [1, other])), [part]) for other in (0, 2, 3))
    assert result.objective == pytest.approx(best)


def portfolio(x, rank, seed):
    returns = np.random.default_rng([seed, rank]).normal(0.02, 0.1, (20, 7))
    risk = cp.sum_squares((returns - returns.mean(0)) @ x) / 20 - 0.1 * returns.mean(0) @ x
    return risk, [cp.sum(x) == 1, x >= 0, x <= 0.7 - 0.1 * rank]


@pytest.mark.parametrize("seed", range(2))
def test_cvxpy_objectives_with_constraints_reach_the_enumerated_optimum(seed):
    def agent(comm):
        x = cp.Variable(7)
        objective, constraints = portfolio(x, comm.rank, seed)
        return solve(
            ConsensusProblem(k=3, variable=x, objective=objective, constraints=constraints),
            comm=comm,
        )

    x, off = cp.Variable(7), cp.Parameter(7)
    objectives, constraints = zip(*(portfolio(x, rank, seed) for rank in range(N)), strict=True)
    central = cp.Problem(
        cp.Minimize(sum(objectives)), [*chain(*constraints), cp.multiply(off, x) == 0]
    )
    values = []
    for support in combinations(range(7), 3):
        off.value = 1.0 - np.isin(np.arange(7), support)
        values.append(central.solve(solver=cp.CLARABEL))
    for result in run_agents(N, agent):
        assert result.objective == pytest.approx(min(values), abs=1e-7)
        assert np.count_nonzero(result.x) <= 3
        assert result.x.sum() == pytest.approx(1, abs=1e-6)


def test_a_cvxpy_model_is_compiled_once_and_follows_its_parameters(monkeypatch):
    from cvxpy.reductions.solvers.solving_chain import SolvingChain

    compilations, apply = [], SolvingChain.apply
    monkeypatch.setattr(
        SolvingChain, "apply", lambda *a, **k: compilations.append(1) or apply(*a, **k)
    )
    x, target = cp.Variable(4), cp.Parameter(4)
    task = ConsensusProblem(k=2, variable=x, objective=cp.Minimize(cp.norm1(x - target)))
    for values, expected in ([3, 0.1, -2, 1], [3, 0, -2, 0]), ([0, 5, 1, 4], [0, 5, 0, 4]):
        target.value = np.array(values)
        assert_allclose(solve(task).x, expected, atol=1e-6)
    assert len(compilations) == 1


@pytest.mark.parametrize(
    "constraints",
    [
        lambda x, rank: [x[0] >= 1, x[0] <= 1 - rank],
        lambda x, rank: [x[rank] >= 1],
        lambda x, rank: [x[0] == rank],
    ],
    ids=["on one agent", "with so few nonzeros", "between agents"],
)
def test_infeasible_constraints_give_that_status(constraints):
    def agent(comm):
        x = cp.Variable(3)
        task = ConsensusProblem(
            k=1, variable=x, objective=cp.sum_squares(x), constraints=constraints(x, comm.rank)
        )
        return solve(task, BiCADMM(max_iter=100), comm=comm, effort="low")

    with pytest.warns(ConvergenceWarning, match="Infeasible"):
        assert [result.status for result in run_agents(2, agent)] == ["infeasible"] * 2


CALLS_WITHOUT_A_FAULT = {}


def errors_of(task, solver):
    def agent(comm):
        with pytest.raises((ValueError, RuntimeError)) as caught:
            solve(task(comm.rank), solver, comm=comm)
        return str(caught.value)

    (message,) = set(run_agents(N, agent))
    return message


@pytest.mark.parametrize(
    ("solver", "k"), [("bicadmm", 3), ("tracking", 3), (HybridADMM(centres="path"), None)]
)
@pytest.mark.parametrize("after", [0, 0.3, 0.95])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: 1 / 0, "rank 1: the problem's gradient raised ZeroDivisionError"),
        (lambda: np.full(8, np.nan), "rank 1: the problem's gradient returned NaN"),
        (lambda: np.zeros(3), "rank 1: the problem's gradient must return an array of shape (8,)"),
    ],
)
def test_a_faulty_callable_gives_one_error_on_all_agents(solver, k, after, fault, message):
    calls, limit = [], np.inf

    def task(rank):
        part = robust(rank)

        def gradient(x):
            calls.append(1)
            return fault() if len(calls) > limit else part["gradient"](x)

        return ConsensusProblem(k=k, **part | ({"gradient": gradient} if rank == 1 else {}))

    if solver not in CALLS_WITHOUT_A_FAULT:
        run_agents(N, lambda comm: solve(task(comm.rank), solver, comm=comm))
    limit = after * CALLS_WITHOUT_A_FAULT.setdefault(solver, len(calls))
    calls.clear()
    assert errors_of(task, solver).startswith(message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"objective": -cp.sum_squares(x)}, "rank 1: objective is not convex"),
        (lambda x: {"constraints": [cp.norm(x) >= 1]}, "rank 1: constraints[0] is not convex"),
        (lambda x: {"objective": x}, "rank 1: objective must be a scalar"),
        (lambda x: {"objective": cp.Maximize(cp.sum(x))}, "rank 1: objective is minimised"),
        (lambda x: {"objective": cp.Variable(boolean=True)}, "rank 1: the problem has integer"),
        (lambda x: {"value": np.sum}, "rank 1: ConsensusProblem needs either"),
        (lambda x: {"k": 2}, "rank 1: k must be the same"),
        (lambda x: {"k": -1}, "rank 1: k must be an integer"),
    ],
)
def test_a_faulty_model_gives_one_error_on_all_agents(change, message):
    def task(rank):
        x = cp.Variable(3)
        return ConsensusProblem(
            **{"k": 1, "variable": x, "objective": cp.sum_squares(x)}
            | (change(x) if rank == 1 else {})
        )

    assert errors_of(task, "bicadmm").startswith(message)


def test_solvers_refuse_what_they_cannot_solve():
    x = cp.Variable(3)
    task = ConsensusProblem(k=1, variable=x, objective=cp.sum_squares(x))
    for solver, message in (
        ("tracking", "needs value and gradient"),
        (HybridADMM(), "convex problems only"),
    ):
        with pytest.raises(ValueError, match=message):
            solve(task, solver)
    with pytest.raises(TypeError, match="problem must be one of"):
        solve("task")


@pytest.mark.parametrize("solver", ["bicadmm", "tracking"])
@pytest.mark.parametrize("kind", ["flat at zero", "far steeper than at zero"])
def test_objectives_whose_curvature_at_zero_misleads(solver, kind):
    def part(rank):
        rng = np.random.default_rng(rank)
        A = np.column_stack([np.ones(30), rng.normal(size=(30, 7))])
        if kind == "flat at zero":
            b = 300 * (A[:, 0] - 2 * A[:, 5]) + rng.normal(size=30)
            return {
                "value": lambda x: huber(1, A @ x - b).sum(),
                "gradient": lambda x: A.T @ (A @ x - b).clip(-1, 1),
            }
        y = rng.poisson(50 * np.exp(0.3 * A[:, 5]))
        quiet = np.errstate(all="ignore")
        return {
            "value": quiet(lambda x: np.sum(np.exp(A @ x) - y * (A @ x))),
            "gradient": quiet(lambda x: A.T @ (np.exp(A @ x) - y)),
        }

    result = run_agents(
        N, lambda c: solve(ConsensusProblem(k=2, n_variables=8, **part(c.rank)), solver, comm=c)
    )[0]
    assert_allclose(
        result.x[[0, 5]], [300, -600] if kind == "flat at zero" else [np.log(50), 0.3], rtol=0.1
    )


def test_no_nonzeros_and_no_minimum():
    x = cp.Variable(3)
    for task in (
        robust(0),
        {"variable": x, "objective": cp.sum_squares(x - 1), "constraints": x >= 0},
    ):
        result = solve(ConsensusProblem(k=0, **task))
        assert (result.status, result.x.any()) == ("converged", False)
    slope = np.array([1.0, 2.0])
    with pytest.warns(ConvergenceWarning, match="no minimum"):
        solve(
            ConsensusProblem(k=2, n_variables=2, value=slope.dot, gradient=lambda x: slope),
            "tracking",
        )
