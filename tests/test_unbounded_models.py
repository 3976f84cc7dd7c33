"""CVXPY models without a minimum are refused, and those whose minimum is far off are not."""

import cvxpy as cp
import pytest
from sklearn.exceptions import ConvergenceWarning

from psfit import ConsensusProblem, CoupledProblem, run_agents, solve
from psfit.solvers import HybridADMM

SHORT = HybridADMM(max_iter=200)


def solved(model, solver, agents=2):
    def agent(comm):
        objective, constraints = model(x := cp.Variable(3), comm.rank)
        problem = ConsensusProblem(k=None, variable=x, objective=objective, constraints=constraints)
        return solve(problem, solver, comm=comm)

    return run_agents(agents, agent)[0]


@pytest.mark.parametrize("agents", [1, 2])
@pytest.mark.parametrize(
    "model",
    [
        lambda x, rank: (cp.sum(x), []),
        lambda x, rank: (-1e5 * cp.sum(x), [x >= -1e-5]),
        lambda x, rank: (cp.sum_squares(x[:2] - 100) - x[2], []),
        lambda x, rank: (cp.norm1(x - rank) - 3 * x[0] + cp.exp(x[1]), [x[0] >= x[1]]),
    ],
)
def test_an_unbounded_consensus_is_named(model, agents):
    with pytest.raises(ValueError, match="unbounded"):
        solved(model, SHORT, agents)


@pytest.mark.parametrize("kind", ["inequality", "equality"])
def test_an_unbounded_coupling_has_not_converged(kind):
    def agent(comm):
        w = cp.Variable(2)
        problem = CoupledProblem(variable=w, objective=(1 + comm.rank) * cp.sum(w), **{kind: w})
        with pytest.raises(ValueError, match="unbounded"):
            solve(problem, SHORT, comm=comm)

    run_agents(2, agent)


@pytest.mark.parametrize(
    "model",
    [
        lambda x, rank: (-cp.sum(x), [x <= 1e9] * rank),
        lambda x, rank: (-cp.sum(x), [cp.sum_squares(x) <= 1e18] * rank),
        lambda x, rank: (1e-9 * cp.sum_squares(x) if rank else -cp.sum(x), []),
        lambda x, rank: (2 * cp.sum(cp.pos(x - 1e9)) if rank else -cp.sum(x), []),
    ],
)
def test_a_long_way_to_a_minimum_is_no_ray(model):
    with pytest.warns(ConvergenceWarning, match="ran out of iterations"):
        solved(model, HybridADMM(max_iter=20, rho=1.0))


def test_a_far_limit_on_a_coupling_bounds_it():
    def agent(comm):
        w = cp.Variable(1)
        problem = CoupledProblem(variable=w, objective=-w[0], inequality=w, limit=1e7)
        return solve(problem, comm=comm).objective

    assert run_agents(2, agent) == pytest.approx([-1e7] * 2)


def test_a_ray_does_not_hide_that_no_point_is_feasible():
    with pytest.warns(ConvergenceWarning, match="Infeasible"):
        solved(lambda x, rank: (-x[2], [x[0] >= 2 if rank else x[0] <= 1]), SHORT)
