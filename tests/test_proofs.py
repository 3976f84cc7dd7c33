"""Lower bounds and branch and bound, against enumeration and published tables."""

import json
import pickle
import signal
import warnings
from itertools import combinations

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

import psfit
from psfit import SparseClassifier, SparseRegressor, SparseRegressorCV, run_agents
from psfit.solvers import BiCADMM, BranchAndBound, DiHOA, DiPOA
from psfit.solvers.bounds import least_squares, nodes
from psfit.solvers.bounds.gram import eigenvalue_shift
from psfit.solvers.driver import Driver
from tests import models, truth


def from_nothing(**settings):
    return BranchAndBound(local_search=False, **settings)


def assert_honest(result, optimum, gap=1e-4, error=1e-7):
    slack = error * abs(optimum) + 1e-12
    assert result.objective >= optimum - slack
    assert result.lower_bound is None or result.lower_bound <= optimum + slack
    if result.status == "optimal":
        assert result.gap <= gap
        assert result.objective * (1 - gap) <= optimum + slack


@pytest.fixture
def no_leaps(monkeypatch):
    """Small problems would otherwise be finished at the root."""
    monkeypatch.setattr(least_squares, "_LEAPS_WORK", 0)
    monkeypatch.setattr(least_squares, "_NO_WORK", 0)


def awkward_regression(seed):
    """Wide or tall, with copies, near copies and sums of columns, and any ridge."""
    rng = np.random.default_rng(seed)
    n, p, k = rng.choice([7, 12, 60]), int(rng.integers(8, 11)), int(rng.integers(2, 5))
    X, y = truth.problem("squared", n, p, 4, seed, correlation=rng.choice([0.3, 0.95]), snr=2)
    if seed % 2:
        X[:, 1] = X[:, 5] + rng.choice([0, 1e-3]) * rng.normal(size=n)
    if seed % 3 == 0:
        X[:, 2] = X[:, 0] - 2 * X[:, 7]
    options = {"l2": rng.choice([0, 0, 1e-6, 0.01, 1]), "standardize": bool(seed % 5)}
    return X * rng.uniform(0.1, 10, p), y, k, options


@pytest.mark.parametrize("leaps", [True, False])
@pytest.mark.parametrize("first", range(0, 200, 50))
def test_least_squares_is_proven_from_nothing(request, first, leaps):
    if not leaps:
        request.getfixturevalue("no_leaps")
    for seed in range(first, first + 50):
        X, y, k, options = awkward_regression(seed + 1000 * leaps)
        optimum = truth.enumerated(X, y, k, "squared", **options)
        for solver in (from_nothing(node_limit=1 + seed % 3), "auto", from_nothing()):
            result = SparseRegressor(k, solver=solver, **options).fit(X, y).result_
            assert_honest(result, optimum)
        assert result.status == "optimal", seed


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("kind", models.KINDS)
def test_every_loss_with_groups_forced_features_and_bounds(no_leaps, kind, seed):
    n = 40 if seed % 4 or kind in ("softmax", "one_vs_rest") else 8
    p = 7 if n > 8 else 9
    data = models.case(kind, n, p, seed, weighted=seed % 2 == 0)
    data.X[:, 1] = data.X[:, 3] if seed % 3 == 0 else data.X[:, 1]
    options = models.random_options(seed, p) | {"k": 2 + (seed % 2)}
    optimum, error = models.enumerated(data, **options), 3e-6 if kind == "hinge" else 1e-7
    outer = (DiPOA, DiHOA)[seed % 2](local_search=False)
    for solver, closes in (from_nothing(node_limit=1), 0), (from_nothing(), 1), (outer, 1):
        result = data.fit(solver=solver, **options).result_
        assert_honest(result, optimum, error=error)
        assert result.status == "optimal" or (result.status == "node_limit" and not closes)
        assert result.lower_bound is not None


def test_a_difference_of_near_copies_is_not_pruned(no_leaps):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(80, 8)), rng.normal(size=80)
    X[:, 7] = X[:, 6] + 2e-5 * y
    X[:, 0] = y + 0.1 * rng.normal(size=80)
    with pytest.warns(ConvergenceWarning, match="gap stays open"):  # by rounding, at this scale
        model = SparseRegressor(2, solver=from_nothing()).fit(X, y + 1e-2 * rng.normal(size=80))
    assert model.get_support(indices=True).tolist() == [6, 7]


@pytest.mark.parametrize("longest", [60, 0.01])
@pytest.mark.parametrize(
    "settings", [{}, {"loss": "poisson"}, {"loss": "huber"}, {"bounds": (0, np.inf)}], ids=str
)
def test_a_fit_on_all_columns_is_no_proof_if_a_near_copy_hides_the_signal(settings, longest):
    rng = np.random.default_rng(0)
    start, duration = 1.7e9 + rng.uniform(0, 3e7, 200), rng.uniform(0, longest, 200)
    y, end, other = rng.poisson(1 + 60 * duration / longest), start + duration, rng.normal(size=200)
    model = SparseRegressor(3, **settings)
    # Whether such a refit converges is up to the processor's rounding.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        hidden = model.fit(np.c_[-start, end, other], y).result_
    plain = model.fit(np.c_[end - start, other], y).result_
    assert (hidden.lower_bound or 0.0) <= plain.objective
    assert hidden.status != "optimal" or hidden.objective <= plain.objective
    copies = model.fit(np.c_[duration, other, 3 * duration + other], y).result_
    assert (plain.status, copies.status) == ("optimal", "optimal")


def test_hitters_at_every_size(dataset, data_dir):
    X, y = dataset("hitters")
    for row in json.loads((data_dir / "best_subsets.json").read_text())["hitters"]["subsets"]:
        model = SparseRegressor(row["k"], solver=from_nothing(gap=0)).fit(X, y)
        assert model.get_support(indices=True).tolist() == row["indices"]
        assert model.result_.status == "optimal"
        assert model.result_.lower_bound == pytest.approx(row["rss"] / (2 * len(y)), rel=1e-8)


def test_diabetes_without_a_ridge(dataset):
    result = SparseRegressor(8, solver=from_nothing()).fit(*dataset("diabetes64")).result_
    assert result.status == "optimal"
    assert_honest(result, 1364.1781499338356)  # as abess, L0Learn and OMP all find


def test_the_shift_is_just_below_the_least_eigenvalue():
    for p in (20, 320):
        X = truth.problem("squared", 900, p, 3)[0]
        gram, ridge = X.T @ X / 900, np.linspace(0, 1, p)
        least = np.linalg.eigvalsh(gram)[0]
        assert 0.89 * least < eigenvalue_shift(gram + np.diag(ridge), ridge) < least
        X[:, 0] = X[:, 1]
        assert eigenvalue_shift(X.T @ X / 900 + np.diag(ridge), ridge) == 0


def test_the_shift_proves_a_tall_problem_in_a_few_nodes():
    X, y = truth.problem("squared", 2000, 320, 8, correlation=0.8)
    result = SparseRegressor(8, solver="exact").fit(X, y).result_
    assert result.status == "optimal"
    assert result.nodes < 40


def test_ordinary_fits_are_proven_when_that_is_cheap():
    X, y = truth.problem("squared", 100, 20, 4)
    small = SparseRegressor(4).fit(X, y).result_
    assert (small.status, small.gap) == ("optimal", 0)
    assert small.method.endswith("swaps + proof")
    for k in (0, 20):
        assert SparseRegressor(k).fit(X, y).result_.status == "optimal"
    path = psfit.fit_path(SparseRegressor(), X, y, ks=4)
    assert all(path.estimator(k).result_.status == "optimal" for k in path.ks)
    assert SparseRegressorCV(ks=4, cv=2).fit(X, y).result_.lower_bound is not None
    X, y = truth.problem("logistic", 2000, 400, 4, correlation=0.2)
    assert SparseClassifier(4, l2=1.0).fit(X, y).result_.gap < 0.01


def test_without_a_useful_bound_there_is_none(loss):
    X, y = truth.problem(loss, 60, 2000, 4)
    model = truth.estimator(loss, 4, l2=1e-6, effort="low").fit(X, y)
    assert (model.result_.status, model.result_.lower_bound) == ("converged", None)
    assert model.result_.gap is None
    assert "none is known" in str(model.summary())


def test_a_bound_covers_the_columns_outside_the_working_set():
    X, y = truth.problem("squared", 400, 5000, 3, correlation=0.2, snr=1)
    X[:, -1] = X[:, -2] + 0.02 * (y - y.mean())  # only together do these two help
    result = SparseRegressor(3, l2=0.2, effort="low").fit(X, y).result_
    proven = SparseRegressor(3, l2=0.2, solver=BranchAndBound(node_limit=40)).fit(X, y).result_
    assert 0 < result.lower_bound <= proven.lower_bound <= result.objective


@pytest.fixture
def hard():
    return truth.problem("squared", 60, 200, 8, correlation=0.9, snr=1)


@pytest.mark.parametrize("kind", [BranchAndBound, DiPOA, DiHOA])
def test_limits_return_a_model_and_a_bound(hard, kind):
    X, y = hard[0][:, :60], hard[1]
    fits = {
        "node_limit": {"solver": kind(node_limit=5)},
        "time_limit": {"solver": kind(time_limit=0.2)},
        "time_limit ": {"solver": kind(), "time_limit": 1e-6},
        "optimal": {"solver": kind(gap=0.9)},
    }
    best = SparseRegressor(8, l2=0.01).fit(X, y).result_.objective
    for status, settings in fits.items():
        result = SparseRegressor(8, l2=0.01, **settings).fit(X, y).result_
        assert result.status == status.strip()
        assert 0 <= result.lower_bound < min(best, result.objective)


@pytest.mark.parametrize("kind", [BranchAndBound(), DiHOA(), DiPOA(master="highs")], ids=repr)
def test_ctrl_c_returns_a_model_and_a_bound(hard, monkeypatch, kind):
    record = Driver.record

    def press(self, *arguments, **named):
        record(self, *arguments, **named)
        if named.get("lower_bound") and not self.interrupted:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Driver, "record", press)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.warns(ConvergenceWarning, match="Ctrl-C"):
        result = SparseRegressor(8, l2=0.01, solver=kind).fit(hard[0][:, :60], hard[1]).result_
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert result.status == "interrupted"
    assert 0 < result.lower_bound < result.objective


def test_open_nodes_stay_within_their_memory(no_leaps, monkeypatch):
    X, y = truth.problem("squared", 30, 20, 6, correlation=0.9, snr=1)
    push, most = nodes.OpenNodes.push, []
    monkeypatch.setattr(nodes.OpenNodes, "push", lambda s, n: (push(s, n), most.append(len(s))))
    free = SparseRegressor(5, l2=1e-3, solver=from_nothing()).fit(X, y).result_
    unlimited, most[:] = max(most), []
    capped = SparseRegressor(5, l2=1e-3, solver=from_nothing(max_memory="5k")).fit(X, y).result_
    assert max(most) <= 5 + 20 < unlimited
    assert (capped.status, capped.objective) == ("optimal", pytest.approx(free.objective, 1e-4))


@pytest.mark.parametrize("solver", [from_nothing(gap=0), DiPOA(), DiHOA()], ids=repr)
def test_agents_prove_what_one_process_does(no_leaps, loss, solver):
    X, y = truth.problem(loss, 90, 14 if solver.gap == 0 else 9, 5, snr=1)
    alone = truth.estimator(loss, 4, l2=0.01, solver=solver).fit(X, y)

    def agent(comm):
        rows = [slice(0, 30), slice(0, 0), slice(30, None)][comm.rank]
        return truth.estimator(loss, 4, l2=0.01, solver=solver, comm=comm).fit(X[rows], y[rows])

    for model in run_agents(3, agent):
        truth.assert_same_model(model, alone, 1e-6)
        assert model.result_.status == "optimal"


def test_a_shared_tree_stops_at_the_node_limit(hard):
    X, y = hard

    def agent(comm):
        model = SparseRegressor(8, l2=0.01, solver=BranchAndBound(node_limit=25), comm=comm)
        return model.fit(X[comm.rank :: 2], y[comm.rank :: 2]).result_

    one, other = run_agents(2, agent)
    assert (one.status, one.nodes) == ("node_limit", 25)
    assert 0 < one.lower_bound == other.lower_bound < one.objective


def test_the_numpy_kernels_prove_the_same(numpy_kernels):
    X, y = truth.problem("squared", 50, 10, 4)
    for options in ({"l2": 0}, {"l2": 0.1, "bounds": (-0.5, 0.7)}):
        result = SparseRegressor(3, solver=from_nothing(), **options).fit(X, y).result_
        assert result.status == "optimal"
        assert_honest(result, models.enumerated(models.Case("squared", X, y), 3, **options))


def test_a_proof_is_stored_and_logged(tmp_path, capsys):
    X, y = truth.problem("logistic")
    solver = DiPOA(gap=1e-3, formulation="indicators")
    model = SparseClassifier(3, l2=0.01, solver=solver, verbose=True).fit(X, y)
    assert "gap 0." in capsys.readouterr().err
    psfit.save(model, tmp_path / "model.json")
    for copy in psfit.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(model)):
        assert copy.solver == solver
        assert (copy.result_.status, copy.result_.gap) == ("optimal", model.result_.gap)


def test_the_bare_iteration_claims_nothing():
    result = SparseRegressor(3, solver=BiCADMM.bare()).fit(*truth.problem("squared")).result_
    assert (result.status, result.lower_bound) == ("converged", None)


def test_what_cannot_be_proven_is_refused():
    X, y = truth.problem("logistic")
    with pytest.raises(ValueError, match="logistic loss, a proof needs a ridge"):
        SparseClassifier(3, l2=0, solver="exact").fit(X, y)
    bounded = SparseClassifier(3, l2=0, bounds=(-2, 2), solver="exact").fit(X, y)
    assert bounded.result_.status == "optimal"
    for name, value in {"gap": 1, "time_limit": 0, "node_limit": 0, "max_memory": -1}.items():
        with pytest.raises(ValueError, match=name):
            BranchAndBound(**{name: value})


@pytest.mark.filterwarnings("ignore:The gap stays open")
@pytest.mark.parametrize("solver", ["auto", "exact", "dihoa"])
@pytest.mark.parametrize("seed", range(4))
def test_no_bound_claims_more_than_float64_can_show(solver, seed):
    rng = np.random.default_rng(seed)
    X, noise = rng.normal(size=(40, 7)), rng.normal(size=40)
    dominated = 10.0 ** (4 + seed) * X[:, 0] + X[:, 1:] @ rng.normal(size=6) + noise
    near_copy = np.column_stack([X[:, 1:], X[:, 1] + 1e-6 * noise])
    for matrix, y, k in ((X, dominated, 4), (near_copy, noise, 2 + seed % 2)):
        result = SparseRegressor(k, solver=solver).fit(matrix, y).result_
        designs = (np.c_[np.ones(40), matrix[:, s]] for s in combinations(range(7), k))
        best = min(np.mean((y - Z @ np.linalg.lstsq(Z, y)[0]) ** 2) / 2 for Z in designs)
        assert (result.lower_bound or 0.0) <= best * (1 + 1e-7)
        assert result.status != "optimal" or result.objective <= best * (1 + 1e-4)
    perfect = SparseRegressor(3, solver=solver).fit(X, X[:, :2] @ [0.3, 7.0]).result_
    assert (perfect.status, perfect.gap) == ("optimal", 0)
