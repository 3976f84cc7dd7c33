"""Track an index with ten stocks, of which each has from 2% to 25% of the money.

python examples/index_tracking.py
python examples/index_tracking.py indtrack1.txt     # weekly prices from the OR-Library
"""

import sys
from pathlib import Path

import numpy as np
from scipy.optimize import LinearConstraint

import psfit


def weekly_returns(file=None):
    """Those of the index, and those of its stocks as (weeks, stocks)."""
    if file:
        n_stocks, _, *prices = Path(file).read_text().split()
        prices = np.array(prices, float).reshape(int(n_stocks) + 1, -1).T
        returns = prices[1:] / prices[:-1] - 1
        return returns[:, 0], returns[:, 1:]
    rng = np.random.default_rng(0)
    stocks = 0.02 * rng.normal(size=(290, 1)) * rng.uniform(0.5, 1.5, 31)
    stocks += 0.02 * rng.normal(size=(290, 31))
    return stocks @ rng.dirichlet(np.ones(31)), stocks


def tracking_error(excess, weights):
    """The root mean square of the difference from the index, over a year."""
    return np.sqrt(52 * np.mean((excess @ weights) ** 2))


if __name__ == "__main__":
    index, stocks = weekly_returns(*sys.argv[1:])
    # Since the weights add up to 1, the portfolio's excess return is theirs times the stocks'.
    past, future = np.array_split(stocks - index[:, None], 2)
    problem = psfit.QuadraticProblem(
        past.T @ past,
        k=10,
        bounds=(0, 0.25),
        min_size=0.02,
        constraints=[LinearConstraint(np.ones(stocks.shape[1]), 1, 1)],
    )
    result = psfit.solve(problem, "exact")
    weights, evenly = result.x, np.full(stocks.shape[1], 1 / stocks.shape[1])
    print(result.status, *(f"{j}: {weights[j]:.1%}" for j in np.flatnonzero(weights)), sep="\n")
    print(f"tracking error: {tracking_error(past, weights):.2%} in the first half,")
    print(f"{tracking_error(future, weights):.2%} in the second,")
    print(f"and there {tracking_error(future, evenly):.2%} with all stocks in equal parts")
