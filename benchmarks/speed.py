"""Warm fits, input checks included, on Toeplitz correlation 0.7 at a signal-to-noise ratio of 5."""

import json
import warnings
from functools import partial

from benchmarks.measuring import ESTIMATORS, above, data_folder, header, load, objective, row, timed
from benchmarks.peers import PEERS, run_abess
from psfit import SparseRegressor
from psfit.problems.synthetic import planted
from psfit.solvers import BiCADMM

HEADLINE = [(2000, 10_000, 30), (50_000, 1000, 50)]
PARTS = {
    "bare ADMM": BiCADMM.bare(),
    "+ working set": BiCADMM(swaps=False, perturb=False),
    "+ swaps": BiCADMM(route="auto", perturb=False),
    "+ perturbation (auto)": "auto",
    "auto, ADMM cut to 1 step": BiCADMM(route="auto", max_iter=1),
    'solver="bicadmm"': "bicadmm",
}


def _compare(n, p, k, loss, peers, seed=0, repeats=(5, 3)):
    data, model = planted(n, p, k, loss=loss, seed=seed), ESTIMATORS[loss](k)
    score = partial(objective, data.X, data.y, loss=loss, l2=model.l2)
    ours, _ = timed(partial(model.fit, data.X, data.y), repeats[0])
    best, cells = score(model.coef_), []
    for run in peers:
        if run is None:
            cells.append("")
            continue
        seconds, coef = timed(partial(run, data.X, data.y, k, loss), repeats[1], warm=False)
        cells.append(f"{seconds:.2f} s, {seconds / ours:.1f}x, {above(score(coef), best)}")
    row(
        f"{n:,} x {p:,}, k = {k}",
        loss,
        seed,
        f"{ours:.3f} s",
        f"{model.result_.passes:.1f}",
        *cells,
    )


def against_peers():
    print("Peers: seconds, multiple of psfit's time, objective above psfit's.\n")
    header("problem", "loss", "seed", "psfit", "passes over X", *PEERS["squared"])
    for loss, peers in PEERS.items():
        for size in HEADLINE:
            for seed in (0, 1):
                _compare(*size, loss, [peers.get(name) for name in PEERS["squared"]], seed)


def large_k():
    header("problem", "loss", "seed", "psfit", "passes over X", "abess")
    _compare(20_000, 4000, 800, "squared", [run_abess], repeats=(1, 1))


def _ablation_cases():
    for n, p, k in HEADLINE:
        data = planted(n, p, k)
        yield f"{n:,} x {p:,}, k = {k}", data.X, data.y, SparseRegressor(k)
    data = planted(200, 2000, 25, correlation=0.9)
    yield "200 x 2,000, k = 25, correlation 0.9", data.X, data.y, SparseRegressor(25)
    if folder := data_folder():
        for case in json.loads((folder / "best_known.json").read_text())["cases"][1::2]:
            model = ESTIMATORS[case["loss"]](case["k"], l2=case["l2"])
            yield f"{case['data']}, k = {case['k']}", *load(case["data"]), model


def ablation():
    print("Seconds, and objective above the best in the row.\n")
    header("problem", *PARTS)
    for name, X, y, model in _ablation_cases():
        model.set_params(solver="auto", effort="low").fit(X, y).set_params(effort="normal")
        runs = []
        for solver in PARTS.values():
            with warnings.catch_warnings(action="ignore"):  # one step is too few, on purpose
                seconds, _ = timed(
                    partial(model.set_params(solver=solver).fit, X, y), 1, warm=False
                )
            runs.append((seconds, model.result_.objective))
        best = min(value for _, value in runs)
        row(name, *(f"{seconds:.2f} s, {above(value, best)}" for seconds, value in runs))
