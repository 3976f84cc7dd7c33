"""What a long fit shows in a log, a terminal and a notebook."""

import io
import re
import sys
import sysconfig
import time

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient
from numba.core.compiler_lock import global_compiler_lock
from numpy.testing import assert_array_equal

import psfit
from psfit.io import progress
from psfit.solvers import BranchAndBound, course
from psfit.solvers.driver import Control, Driver
from tests import launching
from tests.truth import problem


def percentages(log):
    return [int(found) for found in re.findall(r"(\d+)% done", log)]


def wait_for(text, stream):
    for _ in range(1000):
        time.sleep(0.01 * (text not in stream.getvalue()))
    assert text in stream.getvalue()


def stderr(monkeypatch, *, terminal):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    for name in ("_DELAY", "_REDRAW_EVERY", "_LINE_EVERY"):
        monkeypatch.setattr(progress, name, 0.01)
    return stream


def test_cross_validation_counts_its_folds_and_ridges(capsys):
    X, y = problem("squared")
    quiet = psfit.SparseRegressorCV(ks=4, l2s=[0, 0.1], cv=3).fit(X, y)
    assert not capsys.readouterr().err
    loud = psfit.SparseRegressorCV(ks=4, l2s=[0, 0.1], cv=3, verbose=True).fit(X, y)
    printed = capsys.readouterr()
    places = dict.fromkeys(re.findall(r"fold (\d) of 3, ridge (\d) of 2", printed.err))
    assert list(places) == [(fold, ridge) for fold in "123" for ridge in "12"]
    shares = percentages(printed.err)
    assert shares == sorted(shares)
    assert shares[0] == 0
    assert 80 < shares[-1] < 100
    assert not printed.out
    assert_array_equal(loud.coef_, quiet.coef_)


@pytest.mark.parametrize(
    ("study", "options", "expected"),
    [
        (psfit.selection_frequencies, {"n_subsamples": 4}, "75% done, subsample 4 of 4"),
        (psfit.best_subsets, {"n_best": 3}, "runners-up"),
        (psfit.fit_path, {"ks": [1, 2]}, "size 2 of 2"),
    ],
)
def test_studies_count_their_fits(capsys, study, options, expected):
    solver = BranchAndBound(node_limit=1000) if study is psfit.fit_path else "auto"
    study(psfit.SparseRegressor(2, solver=solver, verbose=2), *problem("squared"), **options)
    assert expected in capsys.readouterr().err


def test_a_proof_shows_its_gap_and_promises_no_time(capsys):
    rng = np.random.default_rng(0)
    solver = BranchAndBound(gap=0.01, time_limit=0.5)
    model = psfit.SparseRegressor(12, l2=0.01, effort="low", solver=solver, verbose=True)
    psfit.SparseRegressor(2, l2=0.01, solver="exact").fit(*problem("squared"))  # compiles
    model.fit(rng.normal(size=(60, 120)), rng.normal(size=60))
    lines = [line for line in capsys.readouterr().err.splitlines() if "gap" in line]
    assert f"gap {model.result_.gap:.3%} (ends at 1%)" in lines[-1]
    assert all(re.search("at most 1 s left|finishing", line) for line in lines)


def test_the_time_left_follows_the_pace_after_a_slow_start(monkeypatch):
    now, display = [0.0], progress.Progress()
    monkeypatch.setattr(course, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    texts = []
    with display.shown(driver := Driver()):
        for seconds in driver.course.each("fold", [500, 20, 20, 20, 20]):
            texts.append(display.reading().text)
            now[0] += seconds
            if len(texts) == 4:
                driver.control = Control(time_limit=10.4)
    assert "left" not in texts[0] + texts[1]
    assert "40% done, about 1 min 0 s left, fold 3 of 5" in texts[2]
    assert "60% done, about 40 s left, fold 4 of 5" in texts[3]
    assert re.search(r"80% done, at most \d+ s left, fold 5 of 5", texts[4])


@pytest.mark.parametrize("terminal", [True, False])
def test_it_stays_alive_while_nothing_reports(monkeypatch, terminal):
    stream, driver = stderr(monkeypatch, terminal=terminal), Driver()
    with progress.Progress(activity="reading").shown(driver):
        wait_for("reading", stream)
        with driver.course.item("fold", 0, 2), global_compiler_lock:
            wait_for("0% done, fold 1 of 2, preparing kernels", stream)
    assert ("\x1b[" in stream.getvalue()) == terminal
    assert sys.stderr is stream


def test_a_terminal_is_given_back_after_an_error(monkeypatch):
    stream = stderr(monkeypatch, terminal=True)
    X, y = problem("squared")
    with pytest.raises(ZeroDivisionError):
        psfit.SparseRegressorCV(ks=2, criterion=lambda model: 1 / 0, verbose=True).fit(X, y)
    assert "stopped after" in stream.getvalue()
    psfit.SparseRegressor(2, verbose=True).fit(X, y)
    assert "finished in" in stream.getvalue().splitlines()[-1]
    assert stream.getvalue().rfind("\x1b[?25h") > stream.getvalue().rfind("\x1b[?25l")  # the cursor


@pytest.mark.mpi
def test_rank_0_counts_the_folds_that_it_is_dealt(tmp_path):
    X, y = problem("squared")
    np.savez(tmp_path / "data.npz", X=X, y=y)
    job = launching.psfit("fit", tmp_path / "data.npz", "--max-k", 3, "--verbose", ranks=2)
    assert set(re.findall(r"fold (\d) of 5", job.stderr)) == set("135")
    assert percentages(job.stderr) == sorted(percentages(job.stderr))


def test_a_notebook_has_one_bar_and_then_the_features(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=":")
    code = """
import time, numpy as np, pandas as pd, psfit
X = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 2)), columns=["<i>dose", "age"])
slow = lambda model: time.sleep(0.3) or model.loss + model.size / 100
psfit.SparseRegressorCV(l2s=0, criterion=slow, verbose=True).fit(X, X["<i>dose"] + X.age**2 / 9)
"""
    notebook, updates = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)]), []

    class Client(NotebookClient):
        def process_message(self, message, *arguments):
            if message["msg_type"] == "update_display_data":
                updates.append(message["content"]["data"]["text/html"])
            return super().process_message(message, *arguments)

    Client(notebook, timeout=240).execute(cwd=tmp_path)
    bar, model = (out["data"]["text/html"] for out in notebook.cells[0].outputs if "data" in out)
    assert sum("<progress" in update for update in updates) > 1
    assert "finished in" in bar
    assert '<td style="text-align:left">&lt;i&gt;dose</td>' in model
    assert "<i>dose" not in model
