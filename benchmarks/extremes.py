"""Many outputs, classes, columns in a group or features in a model; and time limits."""

import time
import warnings
from functools import partial

import abess
import numpy as np

import psfit
from benchmarks.cases import generated
from benchmarks.measuring import above, figure, header, row, sized, verdict
from benchmarks.racing import race
from psfit import SparseClassifier, SparseCox, SparseRegressor


def _scores(q):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, 100))
    return X, X[:, :30] @ rng.normal(size=(30, q)) + rng.normal(size=(1000, q))


def _grouped(size):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 10 * size))
    return X, X[:, ::size].sum(axis=1) + 3 * rng.normal(size=3000), np.arange(10 * size) // size


def _cases():
    X, scores = _scores(q := sized(200, 5))
    yield f"{q} outputs", X, scores, SparseRegressor(20), abess.MultiTaskRegression, {}
    X, scores = _scores(q := sized(100, 5))
    yield (
        f"{q} classes",
        X,
        scores.argmax(axis=1),
        SparseClassifier(20),
        abess.MultinomialRegression,
        {},
    )
    X, y, groups = _grouped(size := sized(200, 5))
    for loss, kind, peer, target in (
        ("squared", SparseRegressor, abess.LinearRegression, y),
        ("logistic", SparseClassifier, abess.LogisticRegression, (y > 0) * 1),
    ):
        yield (
            f"groups of {size} columns, {loss}",
            X,
            target,
            kind(5, feature_groups=groups),
            peer,
            {"group": groups},
        )
    case = generated(10_000, 2000, 1000, "logistic")
    yield "logistic", case.X, case.y, SparseClassifier(case.k), abess.LogisticRegression, {}


def sizes():
    header("case", "X", "k", "psfit", "abess", "times", "target", "abess's objective")
    for name, X, y, model, kind, options in _cases():
        best = model.fit(X, y).result_.objective
        peer = kind(support_size=[model.k], thread=1, **options)
        fits = {"psfit": partial(model.fit, X, y)}, {"abess": partial(peer.fit, X, y)}
        ours, theirs = race(*fits, cap=30).values()
        excess = ""
        if theirs.times:
            support = theirs.answer.coef_.reshape(X.shape[1], -1).any(axis=1)
            refit = type(model)(int(support.sum())).fit(X[:, support], y)
            excess = above(refit.result_.objective, best)
        cells = ours, theirs, theirs.multiple(ours), verdict(1, theirs.ratio(ours) > 1), excess
        row(name, "{:,} x {:,}".format(*X.shape), model.k, *cells)
    case = generated(5000, 2000, 500)
    print()
    header("bounds", "problem", "bounded", "unbounded", "times", "target")
    for bounds in ((0, None), (-0.8, 0.8)):
        bounded, free = race(
            {"bounded": partial(case.fit, bounds=bounds), "free": case.fit}
        ).values()
        row(
            bounds,
            case.name,
            bounded,
            free,
            bounded.multiple(free),
            verdict(3, bounded.ratio(free) <= 3),
        )


def _limited_fits():
    rng = np.random.default_rng(0)
    (X, scores) = _scores(120)
    (wide, y, groups) = _grouped(sized(300, 5))
    hard, big = generated(200, 2000, 25, correlation=0.9), generated(10_000, 2000, 1000, "logistic")
    yield "120 outputs", SparseRegressor(20), X, scores
    yield "70 classes", SparseClassifier(20), X, scores[:, :70].argmax(axis=1)
    yield "groups of 300 columns", SparseClassifier(5, feature_groups=groups), wide, y > 0
    yield "logistic, k = 1,000", SparseClassifier(big.k), big.X, big.y
    yield "hinge", SparseClassifier(hard.k, loss="hinge"), hard.X, hard.y > 0
    yield (
        "Cox",
        SparseCox(hard.k),
        hard.X,
        np.column_stack([hard.y.argsort(), rng.random(len(hard.y)) < 0.7]),
    )
    for solver in ("bicadmm", "tracking", "gates", "exact", "dipoa", "dihoa"):
        yield solver, SparseRegressor(hard.k, l2=0.01, solver=solver), hard.X, hard.y
    for criterion in ("cv", "bic"):
        yield (
            f"70 classes, by {criterion}",
            psfit.SparseClassifierCV(criterion=criterion),
            X,
            scores[:, :70].argmax(axis=1),
        )
    for study in (psfit.fit_path, psfit.selection_frequencies):
        yield study.__name__, SparseClassifier(hard.k), hard.X, hard.y > 0, study


def time_limits():
    limit = sized(1.0, 0.1)
    header(f'`time_limit={limit:g}`, `effort="high"`', "seconds", "target")
    SparseClassifier(2, solver="bicadmm").fit(
        *(part := _scores(1))[:1], part[1][:, 0] > 0
    )  # compile
    for name, model, X, y, *study in _limited_fits():
        run = study[0] if study else type(model).fit
        with warnings.catch_warnings(action="ignore"):
            run(model.set_params(effort="high", time_limit=1e-3), X, y)  # compile
            began = time.perf_counter()
            run(model.set_params(time_limit=limit), X, y)
        seconds, most = time.perf_counter() - began, 1.2 * limit + 0.2
        row(name, figure(seconds), verdict(f"{most:g}", seconds <= most))
