"""CVXPY models in any units, and at limits, against enumeration on a well-scaled twin."""

import itertools
import json
import time
from functools import cache
from types import SimpleNamespace

import cvxpy as cp
import numpy as np
import pytest
from cvxpy.reductions.solvers.conic_solvers.clarabel_conif import CLARABEL
from numpy.testing import assert_allclose
from sklearn.exceptions import ConvergenceWarning

from psfit import ConsensusProblem, CoupledProblem, run_agents, solve
from psfit.solvers import BiCADMM, DiHOA, DiPOA, HybridADMM
from tests import truth
from tests.test_proofs import assert_honest

P = 5
UNITS = {
    "large data": {"data": 1e5},
    "small data": {"data": 1e-6},
    "large objective, small constraints": {"objective": 1e9, "rows": 1e-8},
    "small objective, large constraints": {"objective": 1e-9, "rows": 1e8},
    "unlike variables": {"entries": np.array([1e7, 1, 1e-4, 1e3, 1e-7])},
}
KINDS = ["demand", "ball", "budget", "risk", "absolute", "logarithm", "loose"]


def model(kind, x, rank=0, data=1.0, objective=1.0, rows=1.0, entries=1.0):
    """An objective and constraints, and what x and the objective are multiplied by."""
    rng, per = np.random.default_rng(rank), np.ones(P) / entries
    A = rng.normal(size=(20, P))
    b = data * (A @ [0.5, 1, 0, 2, 0] + 0.3 * rng.normal(size=20))
    A, plain = A * per, cp.multiply(per, x)
    misfit, total = cp.sum_squares(A @ x - b), (rows * per) @ x
    cost, limits, degree = {
        "demand": (cp.sum_squares(plain), [(rows * abs(A[:3])) @ x >= rows * data], 2),
        "ball": (misfit, [rows * cp.norm(plain) <= 2 * rows * data], 2),
        "budget": (misfit, [total == 3 * rows * data, x >= 0], 2),
        "risk": (-b @ A @ x, [rows * cp.sum_squares(A @ x) <= 20 * rows * data**2], 2),
        "absolute": (cp.norm1(A @ x - b), [cp.abs(x) <= 1.5 * data * entries], 1),
        "logarithm": (
            np.log(data) - cp.mean(cp.log(abs(A) @ x)),
            [total <= rows * data, x >= 0],
            0,
        ),
        "loose": (misfit, [cp.abs(x) <= 1e4 * data * entries], 2),
    }[kind]
    return objective * cost, limits, data * entries, objective * data**degree


@cache
def enumerated(kind, k=2, agents=1):
    """The optimum and its x, in units of 1."""
    x, found = cp.Variable(P), []
    costs, limits, *_ = zip(*(model(kind, x, rank) for rank in range(agents)), strict=True)
    for off in itertools.combinations(range(P), P - k):
        rows = [*itertools.chain(*limits), *(x[j] == 0 for j in off)]
        found.append((cp.Problem(cp.Minimize(sum(costs)), rows).solve("CLARABEL"), x.value))
    return min(found, key=lambda pair: pair[0])


def posed(kind, rank=0, k=2, **units):
    cost, limits, *factors = model(kind, x := cp.Variable(P), rank, **units)
    return ConsensusProblem(k=k, variable=x, objective=cost, constraints=limits), *factors


def assert_solved(kind, solver, units, agents=1):
    k = P if isinstance(solver, HybridADMM) else 2
    optimum, best = enumerated(kind, k, agents)

    def agent(comm):
        problem, length, height = posed(kind, comm.rank, k, **units)
        result = solve(problem, solver, comm=comm, effort="low" if agents > 1 else "normal")
        proves = solver in ("dipoa", "dihoa")
        assert result.status == ("optimal" if proves else "converged")
        assert result.objective / height == pytest.approx(optimum, rel=1e-5)
        assert not proves or result.lower_bound / height <= optimum + 1e-6 * abs(optimum)
        assert_allclose(result.x / length, best, atol=1e-3)
        assert_allclose(problem.variable.value / length, best, atol=1e-3)

    run_agents(agents, agent)


@pytest.mark.parametrize("turn", range(20))
def test_a_lone_agent_in_other_units(turn):
    # 4, 5 and 7 are coprime, so each solver meets all units, and the kinds take turns.
    solvers = ["bicadmm", "dipoa", "dihoa", HybridADMM()]
    assert_solved(KINDS[turn % 7], solvers[turn % 4], [*UNITS.values()][turn % 5])


@pytest.mark.parametrize(
    ("kind", "solver", "units"),
    [
        ("ball", "bicadmm", "large data"),
        ("budget", "dihoa", "unlike variables"),
        ("demand", HybridADMM(), "unlike variables"),
    ],
)
def test_two_agents_in_other_units(kind, solver, units):
    assert_solved(kind, solver, UNITS[units], agents=2)


def test_a_stated_curvature_holds_in_the_users_units():
    x, weights = cp.Variable(4), np.array([1.0, 1, 1e8, 1])
    cost = cp.sum_squares(cp.multiply(weights**0.5, x) - [1, 2, 3, 4])
    result = solve(
        ConsensusProblem(k=2, variable=x, objective=cost, strong_convexity=2),
        DiHOA(local_search=False),
    )
    assert result.status == "optimal"
    assert_honest(result, 5)
    assert_allclose(result.x, [0, 0, 3e-4, 4], atol=1e-9)


@pytest.mark.parametrize("linear", [False, True])
@pytest.mark.parametrize(
    ("data", "height", "rows"), [(1e6, 1e12, [1, 1]), (1e-6, 1e-9, [1, 1]), (1, 1, [1e6, 1e-5])]
)
def test_a_coupling_in_other_units(linear, data, height, rows):
    costs = np.array([[1.0, 4], [3, 2]])

    def agent(comm):
        w = cp.Variable(2, nonneg=True)
        cost = height * costs[comm.rank] @ (w / data if linear else cp.square(w) / data**2)
        coupling = {"equality": cp.multiply(rows, w), "demand": data * np.multiply(rows, [4, 6])}
        result = solve(CoupledProblem(variable=w, objective=cost, **coupling), comm=comm)
        assert result.status == "converged"
        assert_allclose(w.value, result.x)
        assert_allclose(-result.prices * rows * data / height, [1, 2] if linear else [6, 16], 1e-5)
        return result.x / data

    expected = [[4, 0], [0, 6]] if linear else [[3, 2], [1, 4]]
    assert_allclose(run_agents(2, agent), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("solver", "data"), [(BiCADMM(max_iter=20), 1e8), (DiHOA(local_search=False), 1e-8)]
)
def test_infeasible_and_unbounded_models_are_so_in_any_units(solver, data):
    x, private = cp.Variable(3), cp.Variable()
    shared = {"k": 1, "variable": x}
    for limits in [x[:2] >= data], [cp.sum(x) >= 2 * data, cp.norm(x) <= data]:
        problem = ConsensusProblem(**shared, objective=cp.sum_squares(x), constraints=limits)
        with pytest.warns(ConvergenceWarning, match="Infeasible"):
            assert solve(problem, solver).status == "infeasible"
    with pytest.raises(ValueError, match="unbounded"):
        solve(
            ConsensusProblem(**shared, objective=cp.sum_squares(x - data) + data * private), solver
        )


def test_a_consensus_that_runs_away_has_not_converged():
    def agent(comm):
        x = cp.Variable(3)
        with pytest.raises(ValueError, match="unbounded"):
            solve(ConsensusProblem(k=3, variable=x, objective=cp.sum(x)), comm=comm)

    run_agents(2, agent)


@pytest.mark.parametrize(
    "limits",
    [
        lambda x: [x >= 1e-12, x <= np.inf],
        lambda x: [cp.sum_squares(x) <= 1e18],
        lambda x: [np.array([1, 1, 1e-17]) @ x <= 4],
        lambda x: [cp.diag(x) >> 0, cp.geo_mean(x) >= 1],
    ],
)
def test_a_stray_number_is_not_taken_for_a_unit(limits):
    x = cp.Variable(3)
    problem = ConsensusProblem(
        k=3, variable=x, objective=cp.sum_squares(x - [1, 2, 3]), constraints=limits(x)
    )
    assert_allclose(solve(problem).x, [1, 2, 3], rtol=1e-6)


def assert_feasible_and_honest(result, agents=1):
    x = cp.Variable(P)
    x.value = result.x
    assert np.count_nonzero(result.x) <= 2
    assert (result.x.sum(), result.x.min()) == pytest.approx((3, 0), abs=1e-5)
    value = sum(model("budget", x, rank)[0].value for rank in range(agents))
    assert result.objective == pytest.approx(value, rel=1e-5)
    assert_honest(result, enumerated("budget", 2, agents)[0], error=1e-5)


@pytest.mark.parametrize(("solver", "agents"), [("dihoa", 1), ("dipoa", 2)])
def test_a_time_limit_leaves_the_heuristics_model(solver, agents):
    def agent(comm):
        problem = posed("budget", comm.rank)[0]
        return [solve(problem, name, comm=comm, time_limit=1e-9) for name in ("bicadmm", solver)]

    heuristic, result = run_agents(agents, agent)[0]
    assert heuristic.status == result.status == "time_limit"
    assert result.objective <= heuristic.objective * (1 + 1e-6)
    assert_feasible_and_honest(heuristic, agents)
    assert_feasible_and_honest(result, agents)


@pytest.mark.parametrize("solver", [DiPOA, DiHOA])
def test_a_time_limit_leaves_the_heuristics_model_on_data(solver, loss):
    X, y = truth.problem(loss, 50, 8, 4, correlation=0.9, snr=1)
    heuristic, result = (
        truth.estimator(loss, 3, l2=0.02, solver=choice, time_limit=1e-9).fit(X, y).result_
        for choice in ("auto", solver())
    )
    assert result.status == "time_limit"
    assert result.objective <= heuristic.objective * (1 + 1e-6)
    assert_honest(result, truth.enumerated(X, y, 3, loss, 0.02))


def test_iteration_and_node_limits_leave_a_feasible_model():
    with pytest.warns(ConvergenceWarning, match="ran out of iterations"):
        result = solve(posed("budget")[0], BiCADMM(max_iter=1))
    assert result.status == "max_iter"
    assert_feasible_and_honest(result)
    result = solve(posed("demand")[0], DiPOA(node_limit=1))
    assert result.status == "node_limit"
    assert result.objective <= solve(posed("demand")[0]).objective * (1 + 1e-6)
    assert_honest(result, enumerated("demand")[0], error=1e-6)


def solved_with_needs(needs, solver, **options):
    """One nonzero entry, where each agent `needs` some entries that the costs may not favour."""

    def agent(comm):
        x = cp.Variable(3)
        limits = [x[entry] >= 0.01 for entry in needs[comm.rank]]
        cost = cp.sum_squares(x - [9, 5, 0])
        problem = ConsensusProblem(k=1, variable=x, objective=cost, constraints=limits)
        return solve(problem, solver, comm=comm, **options)

    return run_agents(2, agent)[0]


def test_a_limit_before_any_feasible_point_is_not_called_infeasible():
    with pytest.warns(ConvergenceWarning, match="Allow more time"):
        result = solved_with_needs([[], [2]], "bicadmm", time_limit=1e-9)
    assert (result.status, result.objective) == ("time_limit", np.inf)


def test_a_slow_admm_leaves_time_to_find_a_feasible_model():
    slow = BiCADMM(callback=lambda _: time.sleep(0.2))
    result = solved_with_needs([[], [2]], slow, time_limit=3)
    assert result.status == "time_limit"
    assert_allclose(result.x, [0, 0, 0.01], atol=1e-6)


def test_an_admm_that_cannot_settle_leaves_time_to_prove_why():
    with pytest.warns(ConvergenceWarning, match="Infeasible"):
        assert solved_with_needs([[1], [2]], DiHOA(time_limit=3)).status == "infeasible"


@pytest.fixture
def clarabel(monkeypatch):
    """Counts its `calls`, and fails in all of them after the `last`."""
    real, state = CLARABEL.solve_via_data, SimpleNamespace(calls=0, last=np.inf)

    def failing(*arguments, **options):
        state.calls += 1
        if state.calls > state.last:
            return SimpleNamespace(status="NumericalError")
        return real(*arguments, **options)

    monkeypatch.setattr(CLARABEL, "solve_via_data", failing)
    return state


@pytest.mark.parametrize("solver", ["dipoa", "dihoa"])
def test_failed_subproblems_leave_the_heuristics_model(solver, clarabel):
    heuristic = solve(posed("budget")[0])
    clarabel.calls, clarabel.last = 0, clarabel.calls
    with pytest.warns(ConvergenceWarning, match="The gap stays open"):
        result = solve(posed("budget")[0], solver)
    clarabel.last = np.inf
    assert (result.objective, result.lower_bound) == (heuristic.objective, None)
    assert result.status == "max_iter"
    assert_feasible_and_honest(result)


@pytest.mark.parametrize("solver", ["bicadmm", "dihoa"])
def test_failures_during_the_search_leave_the_best_model_so_far(solver, clarabel):
    solve(posed("budget")[0])
    clarabel.calls, clarabel.last = 0, clarabel.calls // 2
    with pytest.warns(ConvergenceWarning):
        result = solve(posed("budget")[0], solver)
    clarabel.last = np.inf
    assert result.status == "max_iter"
    assert "Clarabel failed" in " ".join(result.warnings)
    assert_feasible_and_honest(result)


@pytest.mark.parametrize("solver", ["bicadmm", "dihoa"])
def test_failures_alone_are_not_called_infeasible(solver, clarabel):
    clarabel.last = 0
    with pytest.warns(ConvergenceWarning, match="No subproblem converged"):
        result = solve(posed("budget")[0], solver)
    assert (result.status, result.objective, result.lower_bound) == ("max_iter", np.inf, None)


@pytest.mark.parametrize("index", [0, 3])
def test_or_library_portfolios_at_a_node_limit(data_dir, index):
    if not (data_dir / "portfolios.json").exists():
        pytest.skip("PSFIT_DATA has no OR-Library portfolios")
    case = json.loads((data_dir / "portfolios.json").read_text())["cases"][index]
    numbers = np.array((data_dir / case["file"]).read_text().split(), float)
    n = int(numbers[0])
    mean, spread = 100 * numbers[1 : 1 + 2 * n].reshape(n, 2).T
    i, j, correlation = numbers[1 + 2 * n :].reshape(-1, 3).T
    S, i, j = np.zeros((n, n)), i.astype(int) - 1, j.astype(int) - 1
    S[i, j] = S[j, i] = correlation * spread[i] * spread[j]
    x = cp.Variable(n)
    limits = [cp.sum(x) == 1, x >= 0, mean @ x >= case["floor"]]
    risk = cp.quad_form(x, cp.psd_wrap(S))
    problem = ConsensusProblem(k=case["k"], variable=x, objective=risk, constraints=limits)
    result = solve(problem, DiHOA(node_limit=5))
    assert result.lower_bound <= case["best_known"] * (1 + 1e-7)
    assert result.x @ S @ result.x == pytest.approx(case["best_known"], rel=1e-4)
    assert max(np.max(limit.violation()) for limit in limits) < 1e-7
