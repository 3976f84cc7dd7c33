"""Every size at once, and the choice among them by cross-validation, against abess."""

from functools import partial

import abess
import numpy as np

from benchmarks.cases import generated
from benchmarks.measuring import THREADS, above, header, row, verdict
from benchmarks.racing import BARE, race
from psfit import SparseRegressorCV, fit_path

TARGET = 20
PATH, PLAIN, RIDGES = "path", "5-fold CV, no ridge, like abess", "5-fold CV, six ridges (default)"


def paths():
    case = generated(20_000, 1000, 40)
    X, y, ks = case.X, case.y, list(range(1, case.k + 1))

    def path(X=X, y=y):
        return fit_path(case.model(), X, y, ks).objectives

    def tuned(l2s, X=X, y=y):
        return SparseRegressorCV(ks=ks, l2s=l2s, n_threads=THREADS).fit(X, y).coef_

    def peer(cv):
        return abess.LinearRegression(support_size=ks, cv=cv, thread=THREADS).fit(X, y).coef_

    case.fit()
    path()
    tuned(None, X[:2000, : len(ks)], y[:2000])  # compile
    ours = {"one": case.fit, PATH: path, PLAIN: partial(tuned, 0), RIDGES: partial(tuned, None)}
    peers = {"abess path": partial(peer, 1), "abess CV": partial(peer, 5)}
    outcomes = race(ours, peers, X=X, cap=40)
    one, bare = outcomes["one"], outcomes[BARE]
    print(f"A bare pass takes {bare}, and one fit at k = {case.k} takes {one}.\n")
    header(f"k = 1 to {case.k}", "psfit", "single fits", "bare passes", "abess", "times", "answers")
    for job in (PATH, PLAIN, RIDGES):
        own, theirs = outcomes[job], outcomes["abess path" if job == PATH else "abess CV"]
        answers = [] if job == PATH else [f"psfit keeps k = {np.count_nonzero(own.answer)}"]
        if theirs.times:
            size = np.count_nonzero(theirs.answer)
            excess = above(case.score(theirs.answer), outcomes[PATH].answer[size - 1])
            answers.append(f"abess keeps k = {size}, {excess} above psfit's path")
        cells = own, own.multiple(one), own.multiple(bare), theirs, theirs.multiple(own)
        if job == PLAIN:
            answers.append("target " + verdict(TARGET, theirs.ratio(own) >= TARGET))
        row(job, *cells, "; ".join(answers))
