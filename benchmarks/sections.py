"""The sections, and what each needs. ``python -m benchmarks.sections NAME`` prints one."""

import sys
from dataclasses import dataclass
from pkgutil import resolve_name

from benchmarks.machine import CORES

ONE, ALL, BOTH = (1,), (CORES,), tuple(sorted({1, CORES}))
PEERS = ("abess", "fastsparsegams", "skglm", "skscope", "scikit-learn")
LANGUAGE = ("torch", "transformers")


@dataclass(frozen=True)
class Section:
    #: "module:function", which prints Markdown. It is imported only in the process that runs it.
    function: str
    #: The distributions that it compares with.
    peers: tuple[str, ...] = ()
    #: It runs once for each of these.
    threads: tuple[int, ...] = ONE
    needs_data: bool = False


SECTIONS = {
    "tasks": Section("tasks:everyday", ("abess",), needs_data=True),
    "speed": Section("speed:headline", PEERS, BOTH),
    "small": Section("small:small_fits", ("abess", "scikit-learn")),
    "quality": Section("quality:hard_cases", PEERS, needs_data=True),
    "objective-against-time": Section("curves:against_time", PEERS, needs_data=True),
    "sparse": Section("speed:sparse", PEERS[:4], BOTH),
    "large-k": Section("speed:large_k", PEERS, BOTH),
    "sizes": Section("extremes:sizes", ("abess",)),
    "time-limits": Section("extremes:time_limits"),
    "paths": Section("paths:paths", ("abess",), BOTH),
    "inference": Section("inference:error_rates"),
    "exact": Section("proofs:against_peers", ("okridge", "cvxpy", "pyscipopt"), BOTH),
    "proofs": Section("proofs:real_data", needs_data=True),
    "all-sizes": Section("proofs:all_sizes", needs_data=True),
    "portfolios": Section("portfolios:against_scip", ("pyscipopt",), needs_data=True),
    "proof-ranks": Section("proofs:on_ranks"),
    "proof-solvers": Section("proofs:which_solver", ("pyscipopt", "highspy")),
    "losses": Section("models:other_losses", ("abess",), needs_data=True),
    "ordinal": Section("ordinal:against_abess", ("abess",), needs_data=True),
    "text": Section("columns:text", ("glum",), needs_data=True),
    "interactions": Section("interactions:planted_pairs"),
    "genotypes": Section("columns:genotypes"),
    "ablation": Section("ablation:parts", needs_data=True),
    "bare-admm": Section("release:bare_admm"),
    "ranks": Section("two_ranks:against_one", needs_data=True),
    "growth": Section("resources:growth"),
    "memory": Section("resources:memory"),
    "startup": Section("resources:startup", needs_data=True),
    "scaling": Section("scaling:model"),
    "csv": Section("files:reading", ("pyarrow",), ALL),
    "streaming": Section("files:streaming", ("pyarrow",)),
    "prediction": Section("models:prediction", ("abess", "scikit-learn"), needs_data=True),
    "tracking": Section("networks:against_published", needs_data=True),
    "graphs": Section("networks:by_graph"),
    "gates": Section("slow_links:gates"),
    "gates-text": Section("slow_links:basehock", needs_data=True),
    "pruning": Section("slow_links:pruning", ("torch", "torch-pruning")),
    "one-shot-gpt2": Section("one_shot:distilgpt2", LANGUAGE, needs_data=True),
    "one-shot-llama": Section("one_shot:smollm2", LANGUAGE, needs_data=True),
    "one-shot-layers": Section("one_shot_layers:against_greedy", LANGUAGE, needs_data=True),
    "one-shot-bilinear": Section("one_shot_layers:against_bilinear", LANGUAGE, needs_data=True),
    "many-outputs": Section("many_outputs:against_search"),
    "one-shot-ranks": Section("one_shot:two_ranks", LANGUAGE, needs_data=True),
}
#: Measured on another machine by ``python -m benchmarks.gpu``, and put in from its saved output.
GPU = "gpu"

if __name__ == "__main__":
    resolve_name(f"benchmarks.{SECTIONS[sys.argv[1]].function}")()
