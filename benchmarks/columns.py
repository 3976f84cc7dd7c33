"""Text columns, small integers and genotypes."""

import json
import tracemalloc
import warnings
from functools import partial

import numpy as np
import pandas as pd

from benchmarks.files import in_a_folder, job
from benchmarks.measuring import data_folder, header, repeated, row, sized, verdict
from benchmarks.racing import race
from psfit import SparseRegressor


def _peak(run):
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def text():
    warnings.filterwarnings("ignore", "The chosen features single out")
    _claims()
    n, levels, rng = sized(300_000, 3000), sized(5000, 200), np.random.default_rng(0)
    X, codes = pd.DataFrame(rng.normal(size=(n, 10))).add_prefix("x"), rng.integers(levels, size=n)
    eta = (X["x0"] - X["x1"] + rng.normal(size=levels)[codes]) / 2
    X["place"] = pd.array(np.char.add("p", codes.astype(str)), "string")
    print()
    header(f"{n:,} rows, 10 numbers and {levels:,} levels, k = 5", "time", "memory", "target")
    for loss, y in (("squared", eta + rng.normal(size=n)), ("poisson", rng.poisson(np.exp(eta)))):
        times, model = repeated(fit := partial(SparseRegressor(5, loss=loss).fit, X, y), 3)
        assert model.support_[-1]
        met = (peak := _peak(fit)) <= 3e8 and times.median <= 5
        row(loss, times, f"{peak / 1e6:.0f} MB", verdict("5 s and 300 MB", met))


def _claims():
    from glum import GeneralizedLinearRegressor

    policies = pd.read_parquet(data_folder() / "bemtpl97.parquet")[:: sized(1, 4)]
    y, offset = policies["nclaims"].to_numpy(), np.log(policies["expo"].to_numpy())
    X = policies.drop(columns=["nclaims", "expo", "amount"])

    def ours(k, X):
        return SparseRegressor(k, loss="poisson").fit(X, y, offset=offset)

    header("Poisson on bemtpl97", "psfit", "glum", "times", "coefficients differ by", "target")
    times, _ = repeated(partial(ours, 5, X))
    row("k = 5", times, "", "", "", verdict("1 s", times.median < 1))
    # The postcode spans these two, and glum needs a matrix of full rank.
    X = X.drop(columns=["long", "lat"])
    X = X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category"))
    peer = GeneralizedLinearRegressor(family="poisson", drop_first=True)
    fits = {"psfit": partial(ours, X.shape[1], X)}, {"glum": partial(peer.fit, X, y, offset=offset)}
    own, theirs = race(*fits).values()
    claimed = pd.Series(y).groupby("postcode=" + X["postcode"].to_numpy(str).astype(object)).any()
    finite = ~np.isin(own.answer.coef_names_, claimed.index[~claimed])
    exact = peer.set_params(gradient_tol=1e-10).fit(X, y, offset=offset).coef_
    difference = f"{np.abs(own.answer.coef_ - exact)[finite].max():.0e}"
    met = verdict("no slower", theirs.ratio(own) >= 1)
    row("all columns", own, theirs, theirs.multiple(own), difference, met)


@in_a_folder
def genotypes(folder):
    (n, p), rng = sized((20_000, 10_000), (500, 300)), np.random.default_rng(0)
    X = rng.integers(3, size=(n, p), dtype=np.int8)
    y, wide = X[:, :: p // 50].sum(axis=1) + 5 * rng.normal(size=n), X.astype(np.float64)
    fit = SparseRegressor(50).fit
    small, large = race({"int8": partial(fit, X, y), "float64": partial(fit, wide, y)}).values()
    share = _peak(partial(fit, X, y)) / X.nbytes
    header("X, k = 50", "int8", "float64", "times", "memory beside the int8 X", "target")
    met = verdict("faster, and 50%", large.ratio(small) > 1 and share <= 0.5)
    row(f"{n:,} x {p:,}", small, large, large.multiple(small), f"{share:.0%}", met)
    del X, wide

    n = sized(100_000, 1000)
    _write_bed(folder / "g", n, n, rng)
    print()
    header(f"a .bed of {n:,} x {n:,}, k = 50", "time", "peak", "true variants found", "target")
    options = "fit", folder / "g.bed", "-k", "50", "--json", "--max-memory", "1G"
    for ranks in (1, 2):
        run = job("command", *options, ranks=ranks)
        found = {f"v{j}" for j in range(0, n, n // 50)} & set(
            json.loads(run["printed"])["features"]
        )
        cells = f"{run['seconds']:.1f} s", f"{run['peak'] / 1e9:.2f} GB", f"{len(found)} of 50"
        row(f"{ranks} rank{'s' * (ranks > 1)}", *cells, verdict("1 GB", run["peak"] <= 1e9))


def _write_bed(stem, n, p, rng):
    """Random bytes, so that a quarter of the calls are missing. Fifty variants add up to y."""
    copies, y = np.array([2, 1, 1, 0]), 5 * rng.normal(size=n)
    with open(stem.with_suffix(".bed"), "wb") as file:
        file.write(b"\x6c\x1b\x01")
        for _ in range(50):
            file.write(block := rng.bytes(p // 50 * n // 4))
            y += copies[
                np.frombuffer(block[: n // 4], np.uint8)[:, None] >> [0, 2, 4, 6] & 3
            ].ravel()
    stem.with_suffix(".bim").write_text("".join(f"1 v{j} 0 {j + 1} A G\n" for j in range(p)))
    stem.with_suffix(".fam").write_text("".join(f"f s{i} 0 0 0 {y[i]}\n" for i in range(n)))
