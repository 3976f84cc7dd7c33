"""Hard real cases, against the best known objectives and the peers."""

from collections import defaultdict
from functools import partial

import numpy as np

from benchmarks.cases import hard
from benchmarks.measuring import above, header, row, sized, verdict
from benchmarks.peers import PEERS, entrants
from benchmarks.racing import race

SEEDS = range(5)
TARGET = 0.002
DEFAULT, WORST, HIGH = "psfit", f"worst of {len(SEEDS)} seeds", 'effort="high"'


def hard_cases():
    columns, ratios = (DEFAULT, WORST, HIGH, *PEERS), defaultdict(list)
    header("case", *columns)
    cases = list(hard().values())[:: sized(1, 4)]
    for case in cases:
        values = {WORST: max(case.score(case.fit(random_state=seed).coef) for seed in SEEDS)}
        ours = {DEFAULT: case.fit, HIGH: partial(case.fit, effort="high")}
        outcomes = race(ours, entrants(case), cap=5, allowance=1.5)
        for name, outcome in outcomes.items():
            if outcome.times:
                values[name] = case.score(outcome.answer.coef if name in ours else outcome.answer)
        cells = defaultdict(list)
        for name, value in values.items():
            ratios[name].append(value / case.best_known)
            cells[name].append(above(value, case.best_known))
        for name, outcome in outcomes.items():
            cells[name].append(str(outcome))
        row(f"{case.name}, {case.loss}", *("<br>".join(cells[name]) for name in columns))
    row("mean", *(_mean(ratios[name], len(cases)) for name in columns))
    reached = np.mean(ratios[DEFAULT]) <= 1 + TARGET
    print(
        "\n" + verdict(f"The target for the defaults is a mean within {TARGET:.1%}", reached) + "."
    )


def _mean(ratios, cases):
    if not ratios:
        return ""
    return above(np.mean(ratios), 1) + f"<br>on {len(ratios)} of {cases}" * (len(ratios) < cases)
