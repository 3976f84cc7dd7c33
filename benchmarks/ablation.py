"""What each part of the default solver adds."""

from functools import partial

from benchmarks.cases import TALL, WIDE, generated, hard
from benchmarks.measuring import above, header, row, sized
from benchmarks.racing import race
from psfit.solvers import BiCADMM

PARTS = {
    "bare ADMM": BiCADMM.bare(),
    "+ working set": BiCADMM(swaps=False, perturb=False),
    "+ swaps": BiCADMM(route="auto", perturb=False),
    # Any setting of the iteration's own keeps it in.
    "+ perturbation": BiCADMM(route="auto", max_iter=2001),
    "without the ADMM (auto)": "auto",
    'solver="bicadmm"': "bicadmm",
}


def _cases():
    yield from (generated(*size) for size in (WIDE, TALL))
    correlated = generated(200, 2000, 25, correlation=0.9)
    correlated.name += ", correlation 0.9"
    yield correlated
    yield from list(hard().values())[1 :: sized(2, 8)]


def parts():
    header("problem", *PARTS)
    for case in _cases():
        case.fit(effort="low", solver="bicadmm")  # compile
        fits = {name: partial(case.fit, solver=solver) for name, solver in PARTS.items()}
        outcomes = race(fits, allowance=0.5).values()
        best = min(outcome.answer.objective for outcome in outcomes)
        row(case.name, *(f"{above(each.answer.objective, best)}<br>{each}" for each in outcomes))
