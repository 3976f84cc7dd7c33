"""Hybrid ADMM against CVXPY's central answer."""

import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.exceptions import ConvergenceWarning

from psfit import ConsensusProblem, CoupledProblem, run_agents, solve
from psfit.solvers import HybridADMM

N = 5
CENTRES = ["star", "path", [[2, 0, 1], [2, 3], [4, 3, 0]]]


def quadratic(rank, scale=1.0):
    rng = np.random.default_rng(rank)
    w, tilt = cp.Variable(4), cp.Parameter(4, value=rng.normal(size=4))
    objective = scale * (cp.sum_squares(rng.normal(size=(7, 4)) @ w) / 7 + tilt @ w)
    return {
        "variable": w,
        "objective": objective,
        "constraints": [cp.abs(w) <= 1],
        "inequality": rng.normal(size=(3, 4)) @ w,
        "equality": rng.normal(size=4) @ w,
    }


def central(parts, limit, demand):
    coupling = [
        sum(p["inequality"] for p in parts) <= limit,
        sum(p["equality"] for p in parts) == demand,
    ]
    own = [constraint for p in parts for constraint in p["constraints"]]
    task = cp.Problem(cp.Minimize(sum(p["objective"] for p in parts)), coupling + own)
    value = task.solve(solver=cp.CLARABEL, tol_gap_abs=1e-12, tol_gap_rel=1e-12)
    return value, np.hstack([constraint.dual_value for constraint in coupling])


@pytest.mark.parametrize("centres", CENTRES)
@pytest.mark.parametrize("scale", [1, 1e3])
def test_coupled_quadratic_programs(centres, scale):
    limit, parts = np.array([-4.0, 50, -1]), [quadratic(rank, scale) for rank in range(N)]
    value, prices = central(parts, limit, 2.0)
    assert prices[0] > 0.01 > prices[1]

    def agent(comm):
        task = CoupledProblem(**quadratic(comm.rank, scale), limit=limit, demand=2.0)
        return solve(task, HybridADMM(centres=centres), comm=comm)

    for part, result in zip(parts, run_agents(N, agent), strict=True):
        assert result.status == "converged"
        assert_allclose(result.x, part["variable"].value, atol=1e-5)
        assert_allclose(result.prices, prices, atol=1e-5 * scale)
        assert result.objective == pytest.approx(value, rel=1e-5)


def test_a_coupling_that_does_not_bind():
    def agent(comm):
        w = cp.Variable()
        return solve(
            CoupledProblem(variable=w, objective=cp.square(w - comm.rank), inequality=w, limit=9),
            comm=comm,
        )

    for rank, result in enumerate(run_agents(3, agent)):
        assert_allclose([*result.x, *result.prices], [rank, 0], atol=1e-6)


def test_a_warm_start_saves_iterations_after_a_parameter_moves():
    def agent(comm):
        limit = cp.Parameter(3, value=np.array([-4.0, 50, -1]))
        task, solver = (
            CoupledProblem(**quadratic(comm.rank, 100), limit=limit),
            HybridADMM(centres="path"),
        )
        first = solve(task, solver, comm=comm)
        limit.value = limit.value + 0.01
        return (
            first,
            solve(task, solver, comm=comm),
            solve(task, solver, comm=comm, warm_start=first),
        )

    first, cold, warm = run_agents(3, agent)[0]
    assert_allclose(warm.x, cold.x, atol=1e-5)
    assert warm.objective < first.objective
    assert len(warm.history) < 0.8 * len(cold.history)


@pytest.mark.parametrize("centres", CENTRES)
@pytest.mark.parametrize(
    "kind", ["beyond the bounds", "contradictory rows", "equality", "own constraints"]
)
def test_an_infeasible_coupling_says_so(centres, kind):
    def agent(comm):
        w = cp.Variable(2)
        task = {
            "beyond the bounds": {"constraints": [w >= 1], "inequality": w, "limit": [4, 100]},
            "contradictory rows": {"inequality": cp.hstack([w[0], -w[0]]), "limit": [1, -2]},
            "equality": {"constraints": [cp.norm(w) <= 1], "equality": w, "demand": [4, 4]},
            "own constraints": {"constraints": [w >= comm.rank, w <= 3], "inequality": w},
        }[kind]
        return solve(
            CoupledProblem(variable=w, objective=cp.sum_squares(w), **task),
            HybridADMM(centres=centres),
            comm=comm,
        )

    with pytest.warns(ConvergenceWarning, match="Infeasible"):
        assert [result.status for result in run_agents(N, agent)] == ["infeasible"] * N


def test_prices_that_must_climb_far_are_not_mistaken_for_infeasibility():
    def agent(comm):
        w = cp.Variable(nonneg=True)
        task = CoupledProblem(
            variable=w,
            objective=cp.square(w) - 1e4 * w,
            constraints=[w <= 1],
            inequality=w,
            limit=1,
        )
        return solve(task, comm=comm)

    assert_allclose([result.x for result in run_agents(2, agent)], 0.5, atol=1e-5)


@pytest.mark.parametrize("centres", CENTRES)
@pytest.mark.parametrize("smooth", [True, False])
def test_consensus(centres, smooth):
    points = np.random.default_rng(0).normal(size=(N, 3))

    def agent(comm):
        x, a = cp.Variable(3), points[comm.rank]
        task = ConsensusProblem(
            k=None, variable=x, objective=cp.sum_squares(x - a), constraints=[x >= -0.1 * comm.rank]
        )
        if smooth:
            task = ConsensusProblem(
                k=None,
                n_variables=3,
                value=lambda x: (x - a) @ (x - a),
                gradient=lambda x: 2 * (x - a),
            )
        return solve(task, HybridADMM(centres=centres), comm=comm)

    expected = points.mean(0) if smooth else points.mean(0).clip(0)
    for result in run_agents(N, agent):
        assert_allclose(result.x, expected, atol=1e-5)
        assert result.objective == pytest.approx(((points - expected) ** 2).sum(), rel=1e-5)


def test_consensus_between_disjoint_sets_is_infeasible():
    def agent(comm):
        x = cp.Variable(2)
        task = ConsensusProblem(
            k=None, variable=x, objective=cp.sum(x), constraints=[cp.norm(x - 3 * comm.rank) <= 1]
        )
        return solve(task, HybridADMM(), comm=comm).status

    with pytest.warns(ConvergenceWarning, match="Infeasible"):
        assert run_agents(2, agent) == ["infeasible"] * 2


@pytest.mark.parametrize(
    ("settings", "limit", "message"),
    [
        ({"centres": [[0, 1], [2]]}, lambda rank: 0, r"disconnected: agents \[2\]"),
        ({"centres": [[0, 1, 2, 3]]}, lambda rank: 0, "names agent 3"),
        ({"centres": [[0, 0]]}, lambda rank: 0, "distinct ranks"),
        ({"relaxation": 1}, lambda rank: 0, "relaxation"),
        ({}, lambda rank: rank, "rank 1: limit and demand must be the same"),
        ({}, lambda rank: [1, 2], "limit must be finite, and a number or of shape"),
    ],
)
def test_bad_input(settings, limit, message):
    def agent(comm):
        return solve(
            CoupledProblem(**quadratic(comm.rank), limit=limit(comm.rank)),
            HybridADMM(**settings),
            comm=comm,
        )

    with pytest.raises(ValueError, match=message):
        run_agents(3, agent)


def test_limits():
    task = CoupledProblem(**quadratic(0), limit=-0.1)
    assert solve(task, time_limit=1e-9).status == "time_limit"
    with pytest.warns(ConvergenceWarning, match="HybridADMM ran out"):
        assert solve(task, HybridADMM(max_iter=3)).status == "max_iter"


@pytest.mark.parametrize("loose", [1e9, np.inf])
def test_a_loose_row_and_a_variable_that_threads_share(loose):
    w = cp.Variable(2)

    def agent(comm):
        task = CoupledProblem(
            variable=w, objective=cp.sum_squares(w - comm.rank - 1), inequality=w, limit=[3, loose]
        )
        return solve(task, comm=comm).x

    assert_allclose(run_agents(3, agent), [[0, 1], [1, 2], [2, 3]], atol=1e-6)


def test_an_answer_of_zero_and_a_bound_without_its_term():
    w = cp.Variable(2)
    model = {"variable": w, "objective": cp.sum_squares(w - 1), "equality": w}
    assert_allclose(solve(CoupledProblem(**model), HybridADMM(max_iter=300)).x, 0, atol=1e-7)
    with pytest.raises(ValueError, match="limit has no term"):
        solve(CoupledProblem(**model, limit=3))
