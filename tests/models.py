"""Every kind of model: seeded data for it, its estimator, and its optimum without psfit."""

from dataclasses import dataclass, field
from itertools import combinations

import numpy as np
from scipy import optimize, special

from psfit import SparseClassifier, SparseCox, SparseRegressor
from psfit.losses import Huber
from psfit.problems.synthetic import planted

DELTA = 0.7
KINDS = {
    "squared": lambda: SparseRegressor(),
    "outputs": lambda: SparseRegressor(),
    "huber": lambda: SparseRegressor(loss=Huber(DELTA)),
    "poisson": lambda: SparseRegressor(loss="poisson"),
    "gamma": lambda: SparseRegressor(loss="gamma"),
    "logistic": lambda: SparseClassifier(),
    "softmax": lambda: SparseClassifier(),
    "hinge": lambda: SparseClassifier(loss="hinge"),
    "squared_hinge": lambda: SparseClassifier(loss="squared_hinge"),
    "one_vs_rest": lambda: SparseClassifier(loss="squared_hinge"),
    "breslow": lambda: SparseCox(),
    "efron": lambda: SparseCox(ties="efron"),
}
SURVIVAL = ("breslow", "efron")


@dataclass
class Case:
    kind: str
    X: np.ndarray
    y: np.ndarray
    #: The other arguments of `fit`, each an array over the rows.
    by_row: dict = field(default_factory=dict)

    def estimator(self, k, **settings):
        return KINDS[self.kind]().set_params(**{"k": k, "l2": 0.02, **settings})

    def rows(self, rows):
        """The arguments of `fit` for some rows."""
        by_row = {name: values[rows] for name, values in self.by_row.items()}
        return {"X": self.X[rows], "y": self.y[rows], **by_row}

    def fit(self, k, **settings):
        return self.estimator(k, **settings).fit(**self.rows(slice(None)))


def case(kind, n=60, p=8, seed=0, *, true=4, correlation=0.8, weighted=False, extras=True):
    """With `extras`, counts and amounts have an offset, and survival has strata."""
    rng = np.random.default_rng(seed)
    data = planted(n, p, true, seed=seed, correlation=correlation)
    X, signal = data.X, data.X @ data.coef / np.std(data.X @ data.coef)
    scores = np.column_stack([signal, X[:, data.coef != 0] @ rng.normal(size=(true, 2)) / 2])
    by_row = {"sample_weight": rng.uniform(0.2, 3, n)} if weighted else {}
    if kind in ("poisson", "gamma"):
        by_row |= {"offset": rng.normal(size=n) / 3} if extras else {}
        mean = np.exp(1 + 0.7 * signal + by_row.get("offset", 0))
        y = rng.poisson(mean) if kind == "poisson" else mean * rng.gamma(3, 1 / 3, n)
    elif kind in ("squared", "huber"):
        y = 3 + 1.5 * signal + rng.standard_t(3, n)
    elif kind == "outputs":
        y = scores + rng.normal(size=(n, 3)) + np.array([1, 20, -3])
    elif kind in ("softmax", "one_vs_rest"):
        y = np.argmax(1.5 * scores + rng.gumbel(size=(n, 3)), axis=1)
    elif kind in SURVIVAL:
        times = np.ceil(8 * rng.exponential(np.exp(-signal)))
        y = np.column_stack([times, rng.random(n) < 0.75])
        by_row |= {"strata": rng.choice(["a", "b"], n)} if extras else {}
    else:
        y = (2 * signal + rng.logistic(size=n) > 0.3).astype(int)
    return Case(kind, X * rng.uniform(0.2, 5, p) + rng.normal(size=p), y, by_row)


def _cox(data, eta, w):
    """The definition, one death at a time."""
    times, events = data.y.T
    strata = data.by_row.get("strata", np.zeros(len(w)))
    dead = np.flatnonzero(events)
    same = strata[dead, None] == strata
    tied = same & (times[dead, None] == times) & (events > 0)
    earlier = (tied & (np.arange(len(w)) < dead[:, None])).sum(axis=1)
    gone = earlier / tied.sum(axis=1) * (data.kind == "efron")
    member = (same & (times >= times[dead, None])) - gone[:, None] * tied
    mass, hazard = tied @ w / tied.sum(axis=1), w * np.exp(eta)
    value = mass @ np.log(member @ hazard / ((1 - gone) * (tied @ w))) - (w * events) @ eta
    return value, (mass / (member @ hazard)) @ member * hazard - w * events


def loss_of(data, eta, w):
    """The weighted loss and its gradient, for eta of shape (n, outputs)."""
    kind, y = data.kind, data.y.reshape(len(eta), -1)
    if kind in SURVIVAL:
        value, slope = _cox(data, eta[:, 0], w)
        return value, slope[:, None]
    y = y == np.arange(3) if kind in ("softmax", "one_vs_rest") else y
    if kind == "softmax":
        values, slopes = -(y * special.log_softmax(eta, axis=1)), special.softmax(eta, axis=1) - y
    elif kind == "logistic":
        values, slopes = np.logaddexp(0, eta) - y * eta, special.expit(eta) - y
    elif kind in ("squared_hinge", "one_vs_rest", "hinge"):
        short = np.maximum(1 - (2 * y - 1) * eta, 0)
        values, slopes = short ** (1 + (kind != "hinge")), -2 * (2 * y - 1) * short
    elif kind == "poisson":
        values, slopes = special.kl_div(y, np.exp(eta)), np.exp(eta) - y
    elif kind == "gamma":
        values, slopes = y * np.exp(-eta) - np.log(y) + eta - 1, 1 - y * np.exp(-eta)
    elif kind == "huber":
        values, slopes = special.huber(DELTA, eta - y), np.clip(eta - y, -DELTA, DELTA)
    else:
        values, slopes = (eta - y) ** 2 / 2, eta - y
    return w @ values.sum(axis=1), w[:, None] * slopes


def _hinge(Z, y, w, l2, box, intercept=True):
    import clarabel
    from scipy import sparse

    (n, m), sign = Z.shape, 2.0 * y - 1
    pick = np.eye(1 + m + n)
    margins = -np.column_stack([sign * intercept, sign[:, None] * Z, np.eye(n)])
    limits = np.concatenate([-np.ones(n), np.zeros(n), -box[0], box[1]])
    rows = np.vstack([margins, -pick[1 + m :], -pick[1 : 1 + m], pick[1 : 1 + m]])
    finite, settings = np.isfinite(limits), clarabel.DefaultSettings()
    settings.verbose, settings.tol_gap_abs, settings.tol_gap_rel = False, 1e-11, 1e-11
    quadratic = sparse.diags_array(np.r_[0, np.full(m, l2), np.zeros(n)], format="csc")
    constraints = sparse.csc_array(rows[finite]), limits[finite]
    cones, linear = [clarabel.NonnegativeConeT(finite.sum())], np.r_[np.zeros(1 + m), w]
    return clarabel.DefaultSolver(quadratic, linear, *constraints, cones, settings).solve().obj_val


def least_objective(data, columns, l2, bounds=(-np.inf, np.inf)):
    """On these columns, with an intercept and standardised, by general-purpose optimisers."""
    w = data.by_row.get("sample_weight", np.ones(len(data.y)))
    w, q = w / w.sum(), 3 if data.kind in ("outputs", "softmax", "one_vs_rest") else 1
    Z = data.X[:, columns] - w @ data.X[:, columns]
    spread = np.sqrt(w @ Z**2)
    box = np.array([np.broadcast_to(side, data.X.shape[1])[columns] * spread for side in bounds])
    if data.kind == "hinge":
        return _hinge(Z / spread, data.y, w, l2, box)
    A, offset = np.column_stack([np.ones(len(w)), Z / spread]), data.by_row.get("offset", 0 * w)

    def objective(flat):
        theta = flat.reshape(-1, q)
        value, slopes = loss_of(data, A @ theta + offset[:, None], w)
        gradient = A.T @ slopes + l2 * np.vstack([np.zeros(q), theta[1:]])
        return value + l2 / 2 * np.sum(theta[1:] ** 2), gradient.ravel()

    limits = optimize.Bounds(*np.repeat(np.hstack([[[-np.inf], [np.inf]], box]), q, axis=1))
    options = {"ftol": 1e-15, "gtol": 1e-9, "maxcor": 30}
    start = np.zeros(A.shape[1] * q)
    return optimize.minimize(objective, start, jac=True, bounds=limits, options=options).fun


def enumerated(data, k, l2, feature_groups=None, include=(), **options):
    """The least objective over every choice of k groups."""
    groups = np.arange(data.X.shape[1]) if feature_groups is None else np.asarray(feature_groups)
    forced = set(groups[list(include)])
    choices = combinations(sorted(set(groups) - forced), k - len(forced))
    supports = (np.flatnonzero(np.isin(groups, [*forced, *choice])) for choice in choices)
    return min(least_objective(data, support, l2, **options) for support in supports)


def random_options(seed, p):
    """k, the ridge and the constraints; the bits of the seed choose which there are."""
    rng, options = np.random.default_rng(seed), {}
    if seed & 1:
        options["feature_groups"] = rng.permutation(np.arange(p) % (p - 2))
    if seed & 2:
        options["include"] = [int(rng.integers(p))]
    if seed & 4:
        lower = rng.choice([0, 0, -0.1, -np.inf], p)
        options["bounds"] = (0, np.inf) if seed % 3 else (lower, rng.choice([0.1, np.inf], p))
    return {"k": int(rng.integers(2, 5)), "l2": rng.choice([0.003, 0.1]), **options}
