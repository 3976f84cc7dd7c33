"""Runs that are stopped and go on."""

import errno
import json
import os
import shutil
import signal
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone

import psfit
from psfit.comm.coordinator import Coordinator
from psfit.estimators.fingerprint import part_of_fingerprint
from psfit.io.checkpoint_file import read_checkpoint, write_checkpoint
from psfit.problems.synthetic import planted
from psfit.solvers import BranchAndBound, DiPOA, checkpoint
from psfit.solvers.bounds.tree import Tree
from tests.test_stored import STORED, stored_proof
from tests.truth import problem

WIDE, SMALL = planted(400, 3000, 6, snr=2), planted(60, 30, 5, snr=1)
RUNS = {
    "fit": (psfit.SparseRegressor(6, effort="low"), WIDE.X, WIDE.y),
    "logistic": (psfit.SparseClassifier(4, effort="low"), WIDE.X, WIDE.y > 0),
    "consensus": (psfit.SparseRegressor(4, solver="bicadmm", effort="low"), WIDE.X, WIDE.y),
    "cox": (psfit.SparseCox(2, effort="low"), SMALL.X, np.c_[SMALL.y.argsort(), SMALL.y > -2]),
    "folds": (psfit.SparseRegressorCV(ks=5, l2s=[0, 0.1], cv=3), SMALL.X, SMALL.y),
    "criterion": (psfit.SparseRegressorCV(ks=5, l2s=[0, 0.1], criterion="bic"), WIDE.X, WIDE.y),
    "exact": (
        psfit.SparseClassifier(3, l2=0.1, solver="exact", effort="low"),
        SMALL.X,
        SMALL.y > 0,
    ),
    "dipoa": (psfit.SparseRegressor(2, l2=1, solver=DiPOA(local_search=False)), SMALL.X, SMALL.y),
}


class Counter:
    """Counts the calls of a method, and sends this process SIGTERM at one of them."""

    def __init__(self, monkeypatch, kind, method):
        self.calls, self.fatal, real = 0, None, getattr(kind, method)

        def counted(*arguments):
            self.calls += 1
            if self.calls == self.fatal:
                signal.raise_signal(signal.SIGTERM)
            return real(*arguments)

        monkeypatch.setattr(kind, method, counted)

    def of(self, run):
        self.calls, self.fatal = 0, None
        return run(), self.calls

    def stop(self, run, fatal):
        self.calls, self.fatal, before = 0, fatal, signal.getsignal(signal.SIGTERM)
        with pytest.raises(SystemExit, match="143"):
            run()
        signal.signal(signal.SIGTERM, before)
        self.fatal = None


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.ckpt"


@pytest.mark.parametrize("name", RUNS)
def test_a_stopped_fit_goes_on_to_the_same_answer_with_less_work(monkeypatch, path, name):
    model, X, y = RUNS[name]
    sums = Counter(monkeypatch, Coordinator, "sum")
    expected = clone(model).fit(X, y)

    def fit():
        return clone(model).set_params(checkpoint=path).fit(X, y)

    total = sums.of(fit)[1]
    for share in (0.4, 0.9):
        path.unlink(missing_ok=True)
        sums.stop(fit, max(1, int(share * total)))
        resumed, left = sums.of(fit)
        assert_allclose(resumed.coef_, expected.coef_, rtol=1e-8)
        assert resumed.result_.status == expected.result_.status
    assert left < 0.6 * total
    again, left = sums.of(fit)
    assert_array_equal(again.coef_, resumed.coef_)
    assert left <= 6  # the first pass, and the rank of the columns


@pytest.mark.parametrize("change", ["other requests", "other answers"])
@pytest.mark.parametrize("name", ["logistic", "consensus"])
def test_sums_that_no_longer_suit_the_search_are_made_afresh(monkeypatch, path, name, change):
    (model, X, y), sums = RUNS[name], Counter(monkeypatch, Coordinator, "sum")
    X = X[:, :300]
    model = clone(model).set_params(checkpoint=path)
    expected, total = sums.of(lambda: clone(model).fit(X, y))
    path.unlink()
    sums.stop(lambda: model.fit(X, y), total // 2)
    saved = read_checkpoint(path)
    keys = [key for key, value in saved.entries.items() if isinstance(value, np.ndarray)]
    assert keys
    for key in keys[::2]:
        if change == "other requests":
            saved.entries[f"{key}0"] = saved.entries.pop(key)
        else:  # as from a version in which the same request means something else
            saved.entries[key] = np.full(3, np.nan)
            monkeypatch.setattr(checkpoint, "code_digest", lambda: "later")
    write_checkpoint(saved, path)
    assert_allclose(model.fit(X, y).coef_, expected.coef_, rtol=1e-8)


@pytest.mark.parametrize("solver", ["auto", "exact"])
def test_paths_and_subsamples_go_on(monkeypatch, path, solver):
    model = psfit.SparseRegressor(4, solver=solver, random_state=None, checkpoint=path)
    sums = Counter(monkeypatch, Coordinator, "sum")
    studies = {
        "coefs": lambda: psfit.fit_path(
            model, *((WIDE.X, WIDE.y) if solver == "auto" else (SMALL.X, SMALL.y))
        ),
        "frequencies": lambda: psfit.selection_frequencies(model, SMALL.X, SMALL.y, n_subsamples=6),
    }
    for field, study in studies.items():
        path.unlink(missing_ok=True)
        expected, total = sums.of(study)
        write_checkpoint(replace(read_checkpoint(path), entries={}), path)  # keeps the seed
        sums.stop(study, total)
        resumed, left = sums.of(study)
        assert_allclose(getattr(resumed, field), getattr(expected, field))
        assert left < total


def on_ranks(n_ranks, model, X, y):
    def fit(comm):
        rows = np.array_split(np.arange(len(y)), comm.size)[comm.rank]
        return clone(model).set_params(comm=comm).fit(X[rows], y[rows])

    return psfit.run_agents(n_ranks, fit)[-1]


@pytest.mark.parametrize("name", ["fit", "folds", "logistic"])
def test_other_ranks_can_go_on(monkeypatch, path, name):
    (model, X, y), sums = RUNS[name], Counter(monkeypatch, Coordinator, "sum")
    model = clone(model).set_params(checkpoint=path)
    expected, total = sums.of(lambda: clone(model).fit(X, y))
    path.unlink()
    sums.stop(lambda: model.fit(X, y), int(0.9 * total))
    resumed, left = sums.of(lambda: on_ranks(3, model, X, y))
    assert_allclose(resumed.coef_, expected.coef_, rtol=1e-8)
    assert left < 0.6 * total


def hard_proof(**limits):
    solver = BranchAndBound(local_search=False, **limits)
    return psfit.SparseClassifier(4, l2=0.04, solver=solver), SMALL.X[:, :16], SMALL.y > 0


def test_a_tree_stopped_within_any_node_loses_no_model(monkeypatch, path):
    (model, X, y), branches = hard_proof(), Counter(monkeypatch, Tree, "_branch")
    expected, total = branches.of(lambda: clone(model).fit(X, y))
    assert total > 4
    model.set_params(checkpoint=path)
    for _ in range(total - 1):
        branches.stop(lambda: model.fit(X, y), 2)
    resumed, left = branches.of(lambda: model.fit(X, y))
    assert (resumed.result_.status, left) == ("optimal", pytest.approx(1, abs=2))
    assert_allclose(resumed.coef_, expected.coef_)


def test_a_proof_at_its_limit_goes_on_under_a_higher_one(path):
    model, X, y = hard_proof(node_limit=4)
    assert model.set_params(checkpoint=path).fit(X, y).result_.status == "node_limit"
    expected, model = hard_proof()[0].fit(X, y), hard_proof()[0].set_params(checkpoint=path)
    result = on_ranks(2, model, X, y).result_
    assert (result.status, result.objective) == (
        "optimal",
        pytest.approx(expected.result_.objective),
    )
    assert result.nodes == pytest.approx(expected.result_.nodes, abs=2)


def test_a_checkpoint_is_tied_to_its_data_and_settings(path):
    X, y = problem("squared")
    model = psfit.SparseRegressor(
        3, solver="bicadmm", checkpoint=psfit.Checkpoint(path, resume=True)
    )
    model.fit(X, y)
    nudged = X.copy()
    nudged[7, 3] = np.nextafter(nudged[7, 3], 9)
    for change, message in [
        (lambda: model.fit(nudged, y), "the data differ"),
        (lambda: model.fit(X[::-1], y[::-1]), "the data differ"),
        (lambda: model.fit(X, y, 1 + (y > 0)), "the data differ"),
        (lambda: model.fit(X[1:], y[1:]), "the number of rows is"),
        (lambda: clone(model).set_params(k=4).fit(X, y), "k is 3 there and 4 here"),
        (lambda: on_ranks(2, model, X, y), "the number of ranks is 1 there and 2 here"),
    ]:
        with pytest.raises(
            ValueError, match=f"run.ckpt is the checkpoint of another run: {message}"
        ):
            change()
    model.fit(sparse.csr_array(X), y)
    model.set_params(checkpoint=path, k=4).fit(X, y)  # a finished one gives way
    assert model.support_.sum() == 4


def test_a_loss_of_your_own_is_known_by_its_attributes(path):
    class Shifted(psfit.losses.Loss):
        def __init__(self, shift):
            self.shift = shift

        def derivatives(self, y, eta):
            return (eta - y - self.shift) ** 2 / 2, eta - y - self.shift, np.ones(len(y))

    models = (psfit.SparseRegressor(2, loss=Shifted(shift), checkpoint=path) for shift in (0, 5))
    first, second = (model.fit(*problem("squared")).intercept_ for model in models)
    assert second == pytest.approx(first + 5)


@pytest.mark.parametrize("seed", range(5))
def test_a_fingerprint_adds_up_over_any_blocks_and_sees_any_change(seed):
    rng = np.random.default_rng(seed)
    X = rng.integers(-2, 3, (20, 9)).astype(np.float32)
    i, j, whole = rng.integers(21), rng.integers(10), part_of_fingerprint(X, 0, 0)
    blocks = [(X[:i], 0, 0), (sparse.csr_array(X[i:, :j]), i, 0), (X[i:, j:].astype(float), i, j)]
    assert sum(part_of_fingerprint(*block) for block in blocks) % 2**64 == whole
    for other in (-X, X[::-1], X[:, ::-1], X + (np.arange(180).reshape(20, 9) == 7 * seed)):
        assert part_of_fingerprint(other, 0, 0) != whole


def test_a_damaged_or_later_checkpoint_is_refused_by_name(path):
    whole = (STORED / "checkpoint-v1.ckpt").read_bytes()
    for position in np.random.default_rng(0).integers(50, len(whole) - 300, 30):
        for content in (
            whole[:position],
            whole[:position] + b"\0\xff" * 20 + whole[position + 40 :],
        ):
            path.write_bytes(content)
            with pytest.raises(ValueError, match=r"run.ckpt is .*damaged"):
                read_checkpoint(path)
    with zipfile.ZipFile(STORED / "checkpoint-v1.ckpt") as archive:
        header = json.loads(archive.read("checkpoint.json"))
    code = {"entries": {"dict": {"fit": {"os.system": {"command": "true"}}}}}
    for change, message in (({"version": 9}, "version 9.*Upgrade"), (code, "damaged")):
        with zipfile.ZipFile(path, "w") as archive:
            for name in ("checkpoint.json", "floats", "integers"):
                archive.writestr(name, json.dumps(header | change) if "." in name else "")
        with pytest.raises(ValueError, match=message):
            read_checkpoint(path)


def test_a_full_disk_costs_neither_the_checkpoint_nor_the_fit(monkeypatch, path, caplog):
    shutil.copy(STORED / "checkpoint-v1.ckpt", path)

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert stored_proof(psfit.Checkpoint(path, every=0)).result_.status == "optimal"
    assert caplog.text.count("No space left") == 1
    assert path.read_bytes() == (STORED / "checkpoint-v1.ckpt").read_bytes()
    assert list(path.parent.iterdir()) == [path]


def test_the_command_replaces_no_unfinished_run_and_no_other_file(command, tmp_path, path):
    np.savez(data := tmp_path / "data.npz", X=SMALL.X[:, :16], y=SMALL.y > 0)
    options = "fit", data, "-k", 4, "--l2", 0.1, "--solver", "exact", "--checkpoint"
    assert "starts afresh" in command(*options, path, "--resume", "--node-limit", 2).err
    assert "unfinished run. Go on with --resume" in command(*options, path, status=2).err
    assert "not a psfit checkpoint" in command(*options, data, status=2).err
    printed = command(*options, path, "--resume")
    assert "resuming from" in printed.err
    assert "optimal" in printed.out
    assert "optimal" in command(*options, path).out
    assert "need --checkpoint" in command(*options[:-1], "--resume", status=2).err
