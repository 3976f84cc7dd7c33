"""The exact solvers, against each other and against OKRidge and SCIP."""

import json
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.cases import generated
from benchmarks.machine import OKRIDGE
from benchmarks.measuring import (
    PATIENCE,
    THREADS,
    Times,
    above,
    data_folder,
    figure,
    header,
    load,
    repeated,
    row,
    sized,
)
from benchmarks.racing import BARE, race
from benchmarks.resources import job, output
from psfit import SparseRegressor, SparseRegressorCV, fit_path
from psfit.solvers import BranchAndBound, DiHOA, DiPOA


def _compile():
    for loss in ("squared", "logistic"):
        generated(60, 80, 3, loss, l2=0.1).fit(solver=BranchAndBound(time_limit=1))


def _cell(times, gap, closed=1e-4):
    return f"{times}" + (f", gap {gap:.2%}" if gap > closed * 1.001 else "")


def _once(run, closed=1e-4):
    return _cell(Times([run["seconds"]]), run["gap"], closed)


def real_data():
    header("data, l2 = 0", "k", "time", "nodes", "status")
    cases = [("hitters", range(1, 20)), *(("diabetes64", [k]) for k in sized((6, 8, 10), (6,)))]
    for name, ks in cases:
        X, y = load(name)
        models = [SparseRegressor(k, solver="exact") for k in ks]
        times, results = repeated(lambda: [m.fit(X, y).result_ for m in models], 3)  # noqa: B023
        sizes, statuses = f"{ks[0]}" + f" to {ks[-1]}" * (len(ks) > 1), {r.status for r in results}
        row(name, sizes, times, sum(r.nodes for r in results), ", ".join(statuses))


def all_sizes():
    header("every size of", "time", "nodes", "status")
    problems = {"ibk_temperature, 1,819 x 41": load("ibk_temperature")}
    for n_true, noise in ((20, 0.05), (20, 1), (20, 5), (0, 1)):
        rng = np.random.default_rng(0)
        X = rng.normal(size=(1000, 40))
        y = X[:, rng.permutation(40)[:n_true]].sum(axis=1) + noise * rng.normal(size=1000)
        problems[f"1,000 x 40, {n_true} true features, noise {noise}"] = X, y
    for name, (X, y) in problems.items():
        times, path = repeated(partial(fit_path, SparseRegressor(X.shape[1], solver="exact"), X, y))
        results = [path.estimator(k).result_ for k in path.ks]
        row(name, times, f"{results[0].nodes:,}", ", ".join({each.status for each in results}))
    print()
    header("the best AIC of", "time", "k", "objective", "bound", "published", "published bound")
    solver = BranchAndBound(time_limit=sized(900, 1) * PATIENCE)
    for name, known in json.loads((data_folder() / "published.json").read_text())["aic"][
        "sets"
    ].items():
        (X, y), published = load(f"aic_{name}"), known["published"]
        model = SparseRegressorCV(ks=X.shape[1], l2s=0, criterion="aic", solver=solver)
        times, _ = repeated(partial(model.fit, X, y), 1, warm=False)
        shift, scores = len(y) * np.log(len(y) / y.var(ddof=1)) - 2, model.validation_
        values = [np.nanmin(scores.scores) + shift, scores.lower_bound + shift]
        values += [published["objective"], published.get("lower_bound", published["objective"])]
        row(f"{name}, {len(y):,} x {X.shape[1]}", times, model.k_, *(f"{x:.4f}" for x in values))


def _okridge(Z, y, k, l2, seconds):
    with tempfile.TemporaryDirectory() as folder:
        np.savez(file := Path(folder) / "data.npz", X=Z, y=y)
        script = Path(__file__).with_name("okridge_job.py")
        python = OKRIDGE / "bin" / "python"
        found = output(python, "-P", script, file, *map(str, (k, l2 * len(y), seconds)))
    return json.loads(found)


def _scip(Z, y, k, l2, seconds):
    """A big-M model on the QR factor, with twice the largest coefficient of the full fit as M."""
    import cvxpy as cp

    began, (n, p) = time.perf_counter(), Z.shape
    R = np.linalg.qr(np.column_stack([Z, y]) / np.sqrt(n), mode="r")
    full = np.linalg.solve(Z.T @ Z / n + l2 * np.eye(p), Z.T @ y / n)
    reach = 2 * np.abs(full).max() if n > p else np.sqrt(y @ y / n / l2)
    coef, on = cp.Variable(p), cp.Variable(p, boolean=True)
    cost = (cp.sum_squares(R[:, :p] @ coef - R[:, p]) + l2 * cp.sum_squares(coef)) / 2
    problem = cp.Problem(cp.Minimize(cost), [cp.abs(coef) <= reach * on, cp.sum(on) <= k])
    limits = {"limits/time": seconds, "limits/gap": 1e-4}
    try:
        with warnings.catch_warnings(action="ignore"):
            problem.solve(solver=cp.SCIP, scip_params=limits)
    except (cp.SolverError, KeyError):
        return {"seconds": time.perf_counter() - began, "objective": np.inf, "gap": 1.0}
    bound = max(problem.solver_stats.extra_stats["model"].getDualbound(), 0.0)
    seconds = time.perf_counter() - began
    return {"seconds": seconds, "objective": problem.value, "gap": 1 - bound / problem.value}


def against_peers():
    _compile()
    header(
        *("problem", "psfit", "bare passes", "OKRidge", "times", "its objective"),
        *("CVXPY and SCIP", "its objective"),
    )
    tiny = 1e-3 / 5000
    # Sizes, correlation, l2, seed, the limit in seconds, and whether SCIP takes part.
    cases = [((5000, 1000, 10), c, tiny, 0, 30, c == 0.7) for c in (0.7, 0.9)]
    cases += [((500, 50, 5), 0.7, 1e-3, 0, 10, True)]
    if THREADS == 1:
        cases += [((5000, 1000, 10), c, tiny, 1, 30, False) for c in (0.7, 0.9)]
        cases += [((100, 500, 10), 0.7, l2, 0, 10, l2 == 0.1) for l2 in (1.0, 0.1, 1e-3)]
    for size, correlation, l2, seed, seconds, with_scip in cases:
        case = generated(*size, l2=l2, correlation=correlation, seed=seed)
        limit = sized(seconds, 1) * PATIENCE
        fit = partial(case.fit, solver=BranchAndBound(time_limit=limit))
        outcomes = race({"psfit": fit}, X=case.X)
        ours, own = outcomes["psfit"], outcomes["psfit"].answer
        prepared = case.standardised, case.y - case.y.mean(), case.k, l2, limit
        peer, proved = _okridge(*prepared), own.status == "optimal"
        times = "more than " * (peer["seconds"] >= limit) + figure(
            peer["seconds"] / ours.times.median
        )
        cells = [_cell(ours, own.gap), ours.multiple(outcomes[BARE]) * proved]
        cells += [
            _once(peer, 1e-3),
            times * proved,
            above(peer["objective"], own.objective),
            "",
            "",
        ]
        if with_scip and THREADS == 1:
            peer = _scip(*prepared)
            found = peer["objective"] < np.inf
            cells[-2:] = _once(peer), above(peer["objective"], own.objective) if found else "none"
        row(f"{case.name}, correlation {correlation}, l2 = {l2:g}, seed {seed}", *cells)


def on_ranks():
    header("problem", "gap asked", "1 rank", "2 ranks", "nodes on 2")
    for loss, n, p, k, l2, gap, snr in [
        ("logistic", 100_000, 200, 10, 1e-3, 1e-3, 5),
        ("logistic", 100_000, 200, 10, 1e-4, 1e-3, 5),
        ("squared", 200, 100, 8, 1e-2, 1e-4, 0.5),
    ]:
        runs = [job("proof", *map(str, (loss, n, p, k, l2, gap, snr)), ranks=r) for r in (1, 2)]
        cells = (_once(run, gap) for run in runs)
        row(f"{loss}, {runs[0]['name']}, l2 = {l2:g}", f"{gap:g}", *cells, runs[1]["nodes"])


def which_solver():
    _compile()
    limit = {"time_limit": sized(5, 0.5) * PATIENCE}
    solvers = {
        "exact": BranchAndBound(**limit),
        "dipoa": DiPOA(**limit),
        "dipoa, HiGHS": DiPOA(master="highs", **limit),
        "dihoa": DiHOA(**limit),
        "dihoa, indicators alone": DiHOA(formulation="indicators", **limit),
        "dihoa, no indicator cuts": DiHOA(indicator_cuts=False, **limit),
    }
    header("problem", *solvers, "objectives differ by")
    for loss, n, p, k, l2 in [
        ("logistic", 2000, 20, 5, 1e-3),
        ("logistic", 10_000, 50, 8, 1e-3),
        ("logistic", 500, 100, 5, 0.1),
        ("squared", 200, 40, 6, 1e-2),
    ]:
        case = generated(n, p, k, loss, l2, snr=2)
        case.fit(solver=DiHOA(time_limit=0.1))  # import
        fits = {name: partial(case.fit, solver=solver) for name, solver in solvers.items()}
        outcomes = race(fits, allowance=0.3).values()
        objectives = [outcome.answer.objective for outcome in outcomes]
        cells = (_cell(outcome, outcome.answer.gap) for outcome in outcomes)
        spread = f"{np.ptp(objectives) / min(objectives):.0e}"
        row(f"{loss}, {case.name}, l2 = {l2:g}", *cells, spread)
