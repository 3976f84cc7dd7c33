"""Warm fits of generated problems, input checks included, against the peers."""

from itertools import product

from benchmarks.cases import TALL, WIDE, generated, scattered
from benchmarks.measuring import ESTIMATORS, above, header, row, verdict
from benchmarks.peers import entrants
from benchmarks.racing import BARE, CAN_KEEP_MEMORY, keeping_memory, race

TARGETS, RIVALS = {"squared": 30, "logistic": 15}, ("psfit", "abess")
TARGETS_WITH_MEMORY_KEPT = {"squared": 10, "logistic": 6}
# These problems are easy enough for L0Learn without its swaps, which only cost time.
OTHERS = ("OMP", "L0Learn", "skglm", "skscope")


def _compare(case, peers, cap, closely=()):
    """The outcomes, and each finished peer's objective above psfit's."""
    best = case.score(case.fit().coef)
    outcomes = race({"psfit": case.fit}, entrants(case, peers), X=case.X, cap=cap, closely=closely)
    finished = (name for name in peers if name in outcomes and outcomes[name].times)
    return outcomes, {name: above(case.score(outcomes[name].answer), best) for name in finished}


def _cells(outcomes, excess, peers):
    """The time of a bare pass, and a cell for psfit and for each of the peers."""
    ours, bare = outcomes["psfit"], outcomes[BARE]
    cells = [bare, f"{ours}<br>{ours.multiple(bare)} passes"]
    for name in peers:
        if peer := outcomes.get(name):
            facts = f"{peer.multiple(ours)}x" + (f", {excess[name]}" if peer.times else "")
            cells.append(f"{peer}<br>{peer.multiple(bare)} passes<br>{facts}")
        else:
            cells.append("")
    return cells


def _without_page_faults(case):
    runs = {"psfit": case.fit} | entrants(case, ["abess"])
    kept = {name: keeping_memory(run) for name, run in runs.items()}
    ours, peer = race(kept, closely=RIVALS).values()
    target = TARGETS_WITH_MEMORY_KEPT[case.loss]
    return ours, peer, peer.multiple(ours), verdict(target, peer.ratio(ours) >= target)


def headline():
    passes, against_others, memory_kept = "in bare passes", [], []
    header(
        *("problem", "loss", "seed", BARE, "psfit", passes, "abess", passes),
        *("times", "target", "abess's objective"),
    )
    for loss, size, seed in product(ESTIMATORS, (WIDE, TALL), (0, 1)):
        case, peers = generated(*size, loss, seed=seed), ("abess", *(() if seed else OTHERS))
        outcomes, excess = _compare(case, peers, cap=15, closely=RIVALS)
        bare, ours, peer = (outcomes[name] for name in (BARE, "psfit", "abess"))
        row(
            *(case.name, loss, seed, bare, ours, ours.multiple(bare), peer, peer.multiple(bare)),
            peer.multiple(ours),
            verdict(TARGETS[loss], peer.ratio(ours) >= TARGETS[loss]),
            excess.get("abess", ""),
        )
        if not seed:
            against_others.append((case.name, loss, *_cells(outcomes, excess, OTHERS)[1:]))
            if CAN_KEEP_MEMORY:
                memory_kept.append((case.name, loss, *_without_page_faults(case)))
    for titles, rows in (
        (("problem, seed 0, freed memory kept", "loss", *RIVALS, "times", "target"), memory_kept),
        (("problem, seed 0", "loss", "psfit", *OTHERS), against_others),
    ):
        if rows:
            print()
            header(*titles)
            for cells in rows:
                row(*cells)


def sparse():
    peers = ("abess", "L0Learn", "skglm", "skscope")
    header("problem", "loss", BARE, "psfit", *peers)
    for loss in ESTIMATORS:
        case = scattered(20_000, 50_000, 50, loss)
        row(case.name, loss, *_cells(*_compare(case, peers, cap=10), peers))


def large_k():
    peers = ("abess", *OTHERS)
    header("problem", BARE, "psfit", *peers)
    for size, entered, cap in ((5000, 2000, 200), peers, 10), ((20_000, 4000, 800), peers[:2], 30):
        case = generated(*size)
        row(case.name, *_cells(*_compare(case, entered, cap), peers))
