"""Fine-mapping from summary statistics: which variants are causal, and which cannot be told apart?

python examples/finemapping.py
python examples/finemapping.py genotypes.npz    # with the arrays X, y and causal
"""

import argparse

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import psfit


def simulated(n=600, p=60):
    """Allele counts that are alike in blocks of five, and a trait with three causal variants."""
    rng, causal = np.random.default_rng(0), np.array([12, 31, 53])
    founders = (rng.random((2, n, p // 5)) < 0.3).repeat(5, axis=2)
    X = (founders ^ (rng.random(founders.shape) < 0.002)).sum(axis=0)
    return {"X": X, "y": X[:, causal] @ [0.6, -0.5, 0.5] + rng.normal(size=n), "causal": causal}


def published(X, y):
    """All that a study shares: the variants' correlations, their z-scores and its size."""
    n, both = len(y), np.corrcoef(X.T, y)
    r = both[-1, :-1]
    return both[:-1, :-1], r * np.sqrt((n - 2) / (1 - r**2)), n


def fine_map(R, z, n, n_best=40):
    """The best subsets of the size that EBIC chooses."""
    # With unit variances, X'X is n R, y'y is n, and X'y is n times the correlation behind z.
    gram = pd.DataFrame(n * R).rename(columns=str)
    Xy = n * z / np.sqrt(z**2 + n - 2)
    chosen = psfit.SparseRegressorCV(ks=6, l2s=0, criterion="ebic")
    chosen.fit_gram(gram, Xy, n_samples=n, yy=n)
    return psfit.best_subsets(chosen.best_estimator_, gram, Xy, n_best, n_samples=n, yy=n)


def signals(best, R):
    """For each variant of the best model, those that stand in for it in the runners-up."""
    leads = best[0].get_support(indices=True)
    listed = np.flatnonzero(np.any([model.support_ for model in best], axis=0))
    nearest = leads[np.abs(R[np.ix_(leads, listed)]).argmax(axis=0)]
    return {int(lead): listed[nearest == lead].tolist() for lead in leads}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", nargs="?", help="by default, simulated genotypes")
    parser.add_argument("--plot", default="finemapping.png")
    args = parser.parse_args()
    study = np.load(args.data) if args.data else simulated()
    R, z, n = published(study["X"], study["y"])
    best = fine_map(R, z, n)
    print(best, end="\n\n")
    for lead, alike in signals(best, R).items():
        print(
            f"One of {alike}, whose |r| with {lead} is {np.abs(R[lead, alike]).min():.2f} or more"
        )
    print(f"The causal variants are {study['causal'].tolist()}")
    figure = Figure(figsize=(8, 5), layout="constrained")
    psfit.plots.plot_best_subsets(best, most=25, ax=figure.subplots())
    figure.savefig(args.plot)
    print(f"Wrote {args.plot}")
