"""Reading files on several agents, for comparison with one."""

import io

import numpy as np
import pandas as pd
from scipy import sparse

import psfit


def shares(path, n_ranks, **options):
    return psfit.run_agents(n_ranks, lambda comm: psfit.read(path, comm=comm, **options))


def read_on(n_ranks, path, **options):
    """All ranks' shares, end to end."""
    Xs, ys = zip(*shares(path, n_ranks, **options), strict=True)
    y = None if ys[0] is None else pd.concat([y for y in ys if len(y)] or ys)
    if isinstance(Xs[0], pd.DataFrame):
        return pd.concat(Xs), y
    return (sparse.vstack if sparse.issparse(Xs[0]) else np.vstack)(Xs), y


def predictions(printed):
    return pd.read_csv(io.StringIO(printed.out), skip_blank_lines=False)["prediction"]


def cells(frame):
    """By column, with None for a missing cell."""
    return {name: [None if pd.isna(x) else x for x in frame[name]] for name in frame}
