"""Federated gates, and the labels and clients that came with them."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale

import psfit
from psfit import SparseClassifier, SparseRegressor
from psfit.problems.synthetic import planted
from psfit.solvers import FederatedGates
from psfit.solvers.gates import gates
from tests import launching

DATA = planted(1200, 60, 4, correlation=0.5, snr=10)
X, TRUE = DATA.X, DATA.coef != 0
NOISY = X[:, TRUE] + 0.3 * np.random.default_rng(0).normal(size=(1200, 4))
CLIENTS = psfit.dirichlet_clients(DATA.y, 20)
QUICK = FederatedGates(rounds=100, participation=0.2, dropout=0.2)
KINDS = {
    "linear": (SparseRegressor(4), DATA.y),
    "tiny units": (SparseRegressor(4), 1e-7 * DATA.y),
    "logistic": (SparseClassifier(4), DATA.y > 1),
    "softmax": (SparseClassifier(4), NOISY.argmax(axis=1)),
    "labels": (SparseClassifier(4), NOISY > 0.5),
    "groups": (SparseRegressor(5, feature_groups=np.arange(60) // 2, include=[1]), DATA.y),
    "bounds": (SparseRegressor(4, bounds=(-0.9, 0.9), l2=0.1), DATA.y),
}


def test_gates_follow_their_formulas():
    logits, draws = np.linspace(-4, 4, 9), 20_000
    many, step = np.repeat(logits, draws), 1e-6
    (z, slopes), (moved, _) = (
        gates.sample(x, np.random.default_rng(0)) for x in (many, many + step)
    )
    assert_allclose((z > 0).reshape(9, -1).mean(axis=1), gates.activity(logits), atol=0.01)
    assert_allclose((moved - z) / step, slopes, atol=1e-5)
    change = gates.activity(logits + step) - gates.activity(logits)
    assert_allclose(change / step, gates.activity_slope(logits), atol=1e-6)


@pytest.mark.parametrize("exchange", ["gradients", "parameters"])
@pytest.mark.parametrize("kind", KINDS)
def test_unlike_clients_reach_the_central_fit(kind, exchange):
    model, y = KINDS[kind]
    central = clone(model).fit(X, y)
    model = clone(model).set_params(solver=replace(QUICK, exchange=exchange))
    model.fit(sparse.csr_array(X) if kind in ("logistic", "labels") else X, y, clients=CLIENTS)
    assert model.support_[TRUE].all()
    assert model.support_.sum() == central.support_.sum()
    assert model.result_.objective == pytest.approx(
        central.result_.objective, rel=1e-2 if kind == "groups" else 1e-7
    )
    assert (model.result_.status, model.result_.method) == ("converged", f"gates ({exchange})")


def test_the_activity_falls_to_the_budget_and_the_model_has_exactly_k():
    model = SparseRegressor(9, solver=replace(QUICK, rounds=300)).fit(X, DATA.y, clients=CLIENTS)
    active = [step.residuals["active"] for step in model.result_.history if step.phase == "gates"]
    assert active[0] > 50 > active[100] > 10 > active[-1] > 5
    assert model.support_.sum() == 9
    for k in (0, 60):
        assert SparseRegressor(k, solver="gates").fit(X, DATA.y).support_.sum() == k


@pytest.mark.parametrize("exchange", ["gradients", "parameters"])
def test_how_ranks_share_the_clients_changes_nothing(exchange):
    order, solver = np.argsort(CLIENTS, kind="stable"), replace(QUICK, exchange=exchange, rounds=30)

    def fit(comm, edges):
        rows = order[np.digitize(CLIENTS[order], edges) == (comm.rank if comm else 0)]
        model = SparseRegressor(7, solver=solver, comm=comm)
        return model.fit(X[rows], DATA.y[rows], clients=CLIENTS[rows].astype(str))

    alone, models = fit(None, []), psfit.run_agents(3, lambda comm: fit(comm, [3, 3]))
    assert_allclose(models[1].coef_, alone.coef_, rtol=1e-6)
    sent = [model.result_.traffic.levels["clients"].bytes for model in (alone, *models)]
    assert (sent[0], sent[2]) == (sum(sent[1:]), 0)


def test_bytes_follow_participation_dropout_and_the_exchange():
    wide = planted(400, 2000, 4)

    def per_round(**options):
        def sent(rounds):
            model = SparseRegressor(4, solver=FederatedGates(rounds=rounds, **options))
            return (
                model.fit(wide.X, wide.y, clients=np.arange(400) % 10)
                .result_.traffic.levels["clients"]
                .bytes
            )

        return (sent(41) - sent(1)) / 40

    vector = 4 * 2 * 2000
    assert per_round(participation=0.3) == pytest.approx(3 * 2 * vector, rel=0.01)
    assert per_round(participation=0.3, dropout=0.5) == pytest.approx(3 * 1.5 * vector, rel=0.1)
    assert per_round(participation=0.3, exchange="parameters") < 3 * vector / 40


def test_a_checkpoint_replays_the_rounds(tmp_path):
    model = SparseRegressor(7, solver=replace(QUICK, exchange="parameters"))
    expected = clone(model).fit(X, DATA.y, clients=CLIENTS).coef_
    model.set_params(checkpoint=tmp_path / "run.ckpt", time_limit=1e-9).fit(
        X, DATA.y, clients=CLIENTS
    )
    assert model.result_.status == "time_limit"
    assert_array_equal(
        model.set_params(time_limit=None).fit(X, DATA.y, clients=CLIENTS).coef_, expected
    )


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: FederatedGates(participation=1.5), "at most 1"),
        (lambda: FederatedGates(local_steps=2), "needs exchange='parameters'"),
        (lambda: SparseRegressor(2).fit(X, DATA.y, clients=CLIENTS), "solver='gates' only"),
        (lambda: SparseRegressor(solver="gates").fit(X, DATA.y, clients=[1]), "clients has shape"),
        (lambda: psfit.SparseCox(solver="gates").fit(X, np.c_[abs(DATA.y), np.ones(1200)]), "Cox"),
        (lambda: SparseClassifier().fit(X, NOISY), "a 0 or a 1 for each label"),
        (lambda: psfit.dirichlet_clients([1, 2], 3), "a row for each of 3 clients"),
    ],
)
def test_bad_input_is_refused_by_cause(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()


def test_the_splitter_makes_clients_as_unlike_as_asked():
    y = np.arange(5000) % 5

    def purity(alpha):
        table = pd.crosstab(psfit.dirichlet_clients(y, 50, alpha=alpha), y).to_numpy()
        assert len(table) == 50
        return table.max(axis=1).sum() / len(y)

    assert purity(0.01) > 0.8 > purity(0.5) > 0.4 > 0.3 > purity(1000)


def test_several_labels_are_a_logistic_regression_each(tmp_path, command):
    frame, labels = (
        pd.DataFrame(scale(X[:, :8])).add_prefix("c"),
        pd.DataFrame(NOISY[:, :2] > 0, columns=["a", "b"]),
    )
    model = SparseClassifier(8, l2=0.01).fit(frame, labels)
    for index, name in enumerate(labels):
        expected = LogisticRegression(C=1 / 12, tol=1e-10).fit(frame, labels[name])
        assert_allclose(
            model.predict_proba(frame)[:, index], expected.predict_proba(frame)[:, 1], atol=1e-6
        )
    assert model.global_score(frame, labels) == pytest.approx(model.score(frame, labels))
    psfit.save(model, tmp_path / "model.json")
    assert_array_equal(psfit.load(tmp_path / "model.json").predict(frame), model.predict(frame))
    frame.to_csv(tmp_path / "new.csv", index=False)
    printed = command("predict", tmp_path / "model.json", tmp_path / "new.csv", "--proba")
    assert printed.out.startswith("prediction(a),prediction(b),p(a),p(b)\n")
    assert psfit.SparseClassifierCV(ks=3, l2s=0.1, cv=2).fit(X, labels).support_[TRUE][:2].all()


def test_the_command(command, tmp_path):
    np.savez(tmp_path / "data.npz", X=X, y=DATA.y, site=CLIENTS.astype(str))
    options = "--solver", "gates", "--clients", "site", "--rounds", 100, "--participation", 0.2
    found = json.loads(command("fit", tmp_path / "data.npz", "-k", 4, *options, "--json").out)
    assert found["features"] == [f"x{j}" for j in np.flatnonzero(TRUE)]
    assert found["traffic"]["levels"]["clients"]["rounds"] > 100


@pytest.mark.mpi
def test_the_example():
    job = launching.run(launching.ROOT / "examples" / "federated_gates.py", ranks=2)
    assert job.stdout.count("10 of 10 words") == 2, job.stderr


@pytest.mark.parametrize("exchange", ["gradients", "parameters"])
def test_without_answers_it_warns_and_takes_the_first_gradient(exchange):
    solver = FederatedGates(exchange=exchange, rounds=5, dropout=0.99999)
    with pytest.warns(ConvergenceWarning, match="No client answered in 5 of 5"):
        model = SparseRegressor(3, solver=solver).fit(X, DATA.y)
    strongest = np.argsort(-np.abs(scale(X).T @ DATA.y))[:3]
    assert set(model.get_support(indices=True)) == set(strongest)


def test_the_limit_is_met_however_low_the_density():
    own, gradient = gates.Gates(30_000, 2, 200), np.append([-1.0, -1.0], np.zeros(29_998))
    for _ in range(200):
        own.step(gradient * gates.activity_slope(own.logits))
    assert gates.activity(own.logits[2:]).sum() < 0.5 < gates.activity(own.logits[:2]).min()
