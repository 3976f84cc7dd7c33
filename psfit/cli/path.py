"""``psfit path``."""

import json
from argparse import Namespace

from psfit.cli.figures import write_figures
from psfit.cli.job import job, ranks
from psfit.cli.report import as_json
from psfit.cli.terminal import note, show
from psfit.estimators.paths import largest_size, path_of


def run(args: Namespace) -> int:
    """Print the best model of every size."""
    comm = ranks()
    with job(args, comm, largest_size(args.k), 3) as (ready, _):
        sizes = path_of(ready, args.k, ready.settings.l2)
    if comm.rank > 0:
        return 0
    for message in sizes.warnings():
        note(f"warning: {message}")
    if args.json:
        print(json.dumps([as_json(sizes.model(index)) for index in range(len(sizes.ks))], indent=1))
    else:
        show(sizes.summary())
    if args.plot:
        write_figures(args.plot, {"path": sizes})
    return 0
