"""`QuadraticProblem`, against enumeration with CVXPY and the best known portfolios."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.optimize import LinearConstraint
from sklearn.exceptions import ConvergenceWarning

import psfit
from benchmarks.portfolios import cases
from psfit import QuadraticProblem, solve
from psfit.solvers import BranchAndBound
from tests.quadratics import KINDS, arguments_of, assert_feasible, optimum

BUDGET = LinearConstraint(np.ones(3), 1, 1)
LABELLED = pd.DataFrame(np.eye(3), [*"abc"], [*"abc"])


@pytest.mark.filterwarnings("ignore:.*nfeasible")
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", KINDS)
def test_small_problems_match_enumeration(kind, seed):
    pytest.importorskip("cvxpy")
    arguments = arguments_of(kind, seed, n=7)
    problem, best = QuadraticProblem(**arguments), optimum(**arguments)
    for solver in ("auto", "bicadmm", "exact", BranchAndBound(gap=0, local_search=False)):
        result = solve(problem, solver)
        assert result.objective == pytest.approx(best, abs=2e-6)
        if best == np.inf:
            assert result.status == "infeasible"
            continue
        x, c = result.x, arguments.get("c", np.zeros(7))
        assert_feasible(x, **arguments)
        assert x @ arguments["Q"] @ x / 2 + c @ x == pytest.approx(result.objective, abs=1e-10)
        assert result.status == "optimal" or solver in ("auto", "bicadmm")
    for limit in (1, 2, 5):
        cut = solve(problem, BranchAndBound(node_limit=limit, local_search=False))
        assert cut.lower_bound is None or cut.lower_bound <= best + 1e-6


@pytest.mark.parametrize("kind", ["portfolio", "long-short", "sizes"])
@pytest.mark.parametrize("size", [1e-7, 1e7])
def test_units_do_not_matter(kind, size):
    arguments, units = arguments_of(kind, 0, n=20), np.logspace(-4, 4, 20)
    plain = solve(QuadraticProblem(**arguments), "exact")
    arguments["Q"] = size * arguments["Q"] / units / units[:, None]
    arguments["c"] = size * arguments.get("c", 0) / units
    arguments["min_size"] = arguments.get("min_size", 0) * units
    arguments["bounds"] = arguments["bounds"] and [side * units for side in arguments["bounds"]]
    arguments["constraints"] = [
        LinearConstraint(size * each.A / units, size * each.lb, size * each.ub)
        for each in arguments["constraints"]
    ]
    result = solve(QuadraticProblem(**arguments), "exact")
    assert result.status == "optimal"
    np.testing.assert_allclose(result.x / units, plain.x, atol=1e-8)


@pytest.mark.parametrize("spread", [0, 1e-9, 1e-7, 1e-4])
@pytest.mark.parametrize("min_size", [0, 0.15])
def test_cash_among_stocks(spread, min_size):
    pytest.importorskip("cvxpy")
    returns = np.random.default_rng(1).normal(0.01, 0.04, (60, 7))
    returns[:, :2] = 0.002 + spread * returns[:, :2] / 0.04
    floor = LinearConstraint(100 * returns.mean(axis=0), 0.5, np.inf)
    arguments = {"k": 3, "bounds": (0, 1), "min_size": min_size}
    arguments["constraints"] = [LinearConstraint(np.ones(7), 1, 1), floor]
    best = optimum(1e4 * np.cov(returns.T), **arguments) / 1e4
    for solver in ("auto", BranchAndBound(local_search=False)):
        result = solve(QuadraticProblem(np.cov(returns.T), **arguments), solver)
        assert_feasible(result.x, **arguments)
        assert result.objective == pytest.approx(best, rel=1e-5)
    assert result.status == "optimal"


@pytest.mark.parametrize("bounds", [None, (0, 1)])
def test_a_portfolio_without_risk_is_optimal(bounds):
    returns = np.random.default_rng(0).normal(size=(4, 9))
    if bounds:
        returns[:, 0] = 0.1
    budget = LinearConstraint(np.ones(9), 1, 1)
    problem = QuadraticProblem(np.cov(returns.T), k=4, bounds=bounds, constraints=budget)
    result = solve(problem, "exact")
    assert (result.status, result.objective) == ("optimal", 0)
    assert np.ptp(returns @ result.x) < 1e-7


@pytest.mark.parametrize("bounds", [(0, 1), (-1, 1)])
def test_one_asset_that_must_sit_at_its_bound(bounds):
    for seed in range(40):
        returns = np.random.default_rng(seed).normal(0.01, 0.04, (30, 6))
        Q, c = np.cov(returns.T), -10 * returns.mean(axis=0)
        budget = LinearConstraint(np.ones(6), 1, 1)
        problem = QuadraticProblem(Q, c, k=1, bounds=bounds, constraints=budget)
        result = solve(problem, BranchAndBound(local_search=False))
        assert result.objective == pytest.approx((Q.diagonal() / 2 + c).min())


def test_a_copy_of_an_asset_changes_nothing():
    arguments, twice = arguments_of("long-short", 0), np.arange(9) % 8
    plain = solve(QuadraticProblem(**arguments), "exact")
    rows = [
        LinearConstraint(each.A[:, twice], each.lb, each.ub) for each in arguments["constraints"]
    ]
    Q, c = arguments["Q"][np.ix_(twice, twice)], arguments["c"][twice]
    result = solve(QuadraticProblem(Q, c, k=3, constraints=rows), "exact")
    assert result.status == "optimal"
    assert result.objective == pytest.approx(plain.objective)


@pytest.mark.parametrize("dtype", ["float32", "Float64"])
def test_a_singular_covariance_as_pandas_holds_it(dtype):
    Q = np.cov(np.random.default_rng(0).normal(size=(12, 30)).T)
    arguments = {"k": 3, "bounds": (0, 1), "constraints": LinearConstraint(np.ones(30), 1, 1)}
    result = solve(QuadraticProblem(pd.DataFrame(Q).astype(dtype), include=None, **arguments))
    np.testing.assert_allclose(result.x, solve(QuadraticProblem(Q, **arguments)).x, atol=1e-5)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("n_ranks", [1, 2])
def test_the_time_limit_holds_among_very_many_signs(n_ranks):
    Q = np.cov(np.random.default_rng(0).normal(size=(200, 70)).T)
    problem = QuadraticProblem(Q, k=62, min_size=1, include=range(60))
    for result in psfit.run_agents(
        n_ranks, lambda comm: solve(problem, "exact", comm=comm, time_limit=0.5)
    ):
        assert result.status == "time_limit"
        assert np.abs(result.x[:60]).min() >= 1 - 1e-12


def test_without_constraints_it_is_least_squares():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(60, 25)), rng.normal(size=60)
    model = psfit.SparseRegressor(5, fit_intercept=False, solver="exact").fit(X, y)
    result = solve(QuadraticProblem(sparse.csr_array(X.T @ X), -X.T @ y, k=5), "exact")
    assert result.status == "optimal"
    np.testing.assert_allclose(result.x, model.coef_, atol=1e-10)


def test_the_uncompiled_search_agrees(request):
    problem = QuadraticProblem(**arguments_of("signed sizes", 1))
    compiled = solve(problem, "exact")
    request.getfixturevalue("numpy_kernels")
    np.testing.assert_allclose(solve(problem, "exact").x, compiled.x, atol=1e-9)


def test_ranks_sum_their_matrices_and_share_the_tree():
    arguments = arguments_of("portfolio", 1, n=40) | {"k": 6}
    whole, Q = solve(QuadraticProblem(**arguments), BranchAndBound(gap=0)), arguments.pop("Q")
    parts = [np.triu(Q), 0 * Q, np.tril(Q, -1)]

    def agent(comm):
        problem = QuadraticProblem(parts[comm.rank], **arguments)
        return solve(problem, BranchAndBound(gap=0, local_search=False), comm=comm)

    for result in psfit.run_agents(3, agent):
        assert result.status == "optimal"
        np.testing.assert_allclose(result.x, whole.x, atol=1e-9)


def test_ranks_must_agree_on_the_constraints():
    def agent(comm):
        problem = QuadraticProblem(np.eye(3), k=2, bounds=(0, 1 + comm.rank), constraints=BUDGET)
        with pytest.raises(ValueError, match="bounds"):
            solve(problem, comm=comm)

    psfit.run_agents(2, agent)


@pytest.mark.parametrize("solver", ["auto", "exact"])
@pytest.mark.parametrize(
    "changes",
    [
        {"bounds": (0, 0.4)},
        {"k": 0},
        {"min_size": 0.6, "bounds": (0, 0.9)},
        {"constraints": [BUDGET, LinearConstraint(np.ones(3), 2, 3)]},
        {"bounds": (0, 0.6), "group_limits": (["a", "a", "a"], 1)},
    ],
)
def test_infeasible_constraints_say_so(changes, solver):
    problem = QuadraticProblem(np.eye(3), **{"k": 2, "constraints": [BUDGET]} | changes)
    with pytest.warns(ConvergenceWarning, match="nfeasible"):
        result = solve(problem, solver)
    assert result.status == "infeasible"
    assert np.isnan(result.x).all()
    assert result.lower_bound == np.inf or solver == "auto"
    assert "infeasible" in str(result)


def test_a_limit_does_not_pass_for_infeasibility():
    rng = np.random.default_rng(0)
    A = rng.normal(size=(6, 30))
    b = A[:, :3].sum(axis=1)
    problem = QuadraticProblem(np.eye(30), k=3, constraints=LinearConstraint(A, b, b))
    with pytest.warns(ConvergenceWarning, match="may be infeasible"):
        cut = solve(problem, BranchAndBound(node_limit=1, local_search=False))
    assert (cut.status, cut.lower_bound) == ("node_limit", None)
    np.testing.assert_allclose(solve(problem, "exact").x, np.arange(30) < 3, atol=1e-9)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"Q": np.triu(np.ones((3, 3)))}, r"not symmetric: Q\[0, 1\] is 1"),
        ({"Q": np.diag([1, -1, 1])}, "not positive semidefinite"),
        ({"Q": 2 - np.eye(3)}, "not positive semidefinite"),
        ({"Q": np.ones((3, 2))}, "square"),
        ({"Q": np.diag([1, np.nan, 1])}, r"Q contains NaN at \[1, 1\]"),
        ({"Q": np.diag([1, 0, 1]), "c": [0, 1, 0]}, "unbounded"),
        ({"Q": np.ones((2, 2)), "c": [-1, -1.005]}, "unbounded"),
        ({"Q": np.ones((2, 2)), "c": [1e-9, 0], "bounds": ([-np.inf, 0], None)}, "unbounded"),
        ({"Q": LABELLED, "c": LABELLED["a"][::-1]}, r"c.loc\[Q.columns\]"),
        ({"Q": LABELLED, "bounds": (0, LABELLED["a"][::-1])}, r"index of bounds\[1\]"),
        ({"c": [1, 2]}, r"c must have the shape \(3,\)"),
        ({"k": -1}, "k must be"),
        ({"bounds": (0.1, 1)}, "admit 0.*min_size"),
        ({"bounds": (0, [1, 1])}, "each side of bounds"),
        ({"constraints": [np.ones(3)]}, "LinearConstraint"),
        ({"constraints": LinearConstraint(np.ones(4), 0, 1)}, "4 columns"),
        ({"constraints": LinearConstraint(np.ones(3), 1, 0)}, "infeasible"),
        ({"min_size": -1}, "negative"),
        ({"min_size": 1, "groups": [0, 0, 1]}, "groups"),
        ({"min_size": 2, "bounds": (0, 1), "include": [0]}, "no room"),
        ({"group_limits": ([0, 0, 1], {2: 1})}, "labels no column"),
        ({"group_limits": ([0, 0, 1], 1), "include": [0, 1]}, "include forces"),
        ({"group_limits": ([0, 0, 1], 1), "groups": [0, 1, 1]}, "share their label"),
    ],
)
def test_bad_input_names_its_cause(changes, words):
    with pytest.raises(ValueError, match=words):
        solve(QuadraticProblem(**{"Q": np.eye(3), "k": 2} | changes))


def test_the_best_known_portfolios_are_found_and_proven(data_dir):
    for case in cases(data_dir):
        found, proven = solve(case.problem()), solve(case.problem(), "exact")
        assert found.objective == pytest.approx(case.best_known, rel=1e-6)
        assert proven.status == "optimal"
        assert proven.lower_bound <= case.best_known * (1 + 1e-7)
