"""Hard real cases, against the best known objectives and the peers' recorded ones."""

import json
from functools import partial

import numpy as np

from benchmarks.measuring import ESTIMATORS, above, data_folder, header, load, objective, row, timed

SEEDS = range(5)


def hard_cases():
    if not (folder := data_folder()):
        return
    print("Objective above the best known.\n")
    header("case", "default", f"worst of {len(SEEDS)} seeds", 'effort="high"', "abess", "best peer")
    ratios = []
    for case in json.loads((folder / "best_known.json").read_text())["cases"]:
        (X, y), best = load(case["data"]), case["best_known"]
        model = ESTIMATORS[case["loss"]](case["k"], l2=case["l2"])
        score = partial(objective, X, y, loss=case["loss"], l2=case["l2"])
        seconds, _ = timed(partial(model.fit, X, y), 3)
        seeded = [score(model.set_params(random_state=seed).fit(X, y).coef_) for seed in SEEDS]
        long, _ = timed(
            partial(model.set_params(random_state=0, effort="high").fit, X, y), 1, False
        )
        peers = case["peers"]
        values = [seeded[0], max(seeded), score(model.coef_), peers["abess"], min(peers.values())]
        cells = [above(value, best) for value in values]
        cells[0] += f" in {seconds:.2f} s"
        cells[2] += f" in {long:.1f} s"
        row(f"{case['data']}, k = {case['k']}, {case['loss']}", *cells)
        ratios.append(np.array(values) / best)
    row("mean", *(above(ratio, 1) for ratio in np.mean(ratios, axis=0)))
