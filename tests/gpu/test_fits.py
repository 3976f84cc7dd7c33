"""Whole fits through the GPU code, against the same fits on the CPU."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone

import psfit
from benchmarks import gpu as benchmark
from psfit.cli import main
from psfit.solvers import BiCADMM, FederatedGates
from tests import models, test_more_losses
from tests.truth import assert_same_model, estimator, objective_on, problem

FORMS = {
    "C": np.ascontiguousarray,
    "F": np.asfortranarray,
    "float32": lambda X: X.astype(np.float32),
    "strided": lambda X: np.repeat(X, 2, axis=1)[:, ::2],
    "csr": sparse.csr_array,
    "csc float32": lambda X: sparse.csc_matrix(X.astype(np.float32)),
}


def on_both(loss, k, X, y, weights=None, tolerance=1e-8, **settings):
    here = estimator(loss, k, device="cpu", **{"effort": "low", **settings}).fit(X, y, weights)
    there = clone(here).set_params(device="cuda").fit(X, y, weights)
    assert (here.result_.device, there.result_.device) == ("cpu", "cuda:0")
    assert_same_model(there, here, tolerance)
    assert there.result_.method == here.result_.method
    return there, here


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("solver", ["auto", "bicadmm", "tracking"])
def test_fits_equal_the_cpu(gpu, all_on_device, loss, solver, form):
    X, y = problem(loss, n=150, p=16)
    X = np.where(np.abs(X) > 0.4, X, 0) * np.arange(1, 17)
    X[:, 2] += 1e4
    X[:, 5], X[:, 6] = 0.0, 3.0
    on_both(loss, 4, FORMS[form](X), y, np.arange(150) % 3, solver=solver)


@pytest.mark.parametrize("form", ["C", "csr"])
@pytest.mark.parametrize(
    "settings",
    [
        {"feature_groups": np.arange(12) % 5, "include": [1], "solver": "bicadmm", "k": 2},
        {"feature_groups": np.arange(12) % 5, "solver": "tracking", "k": 2},
        {"fit_intercept": False, "standardize": False, "l2": 0.1},
        {"solver": BiCADMM.bare()},
        {"k": 0},
        {"k": 99},
    ],
    ids=["groups", "tracked groups", "no intercept", "bare", "k=0", "all"],
)
def test_settings_carry_over(gpu, all_on_device, loss, form, settings):
    X, y = problem(loss, n=300)
    on_both(loss, X=FORMS[form](X), y=y, **{"k": 4, **settings})


@pytest.mark.parametrize("form", ["C", "F", "float32", "csr"])
def test_a_working_set_in_blocks(gpu, monkeypatch, loss, form):
    monkeypatch.setattr("psfit.problems.dense._GPU_BLOCK_ENTRIES", 150_000)
    X, y = problem(loss, n=1100, p=1000, k=16)
    on_both(loss, 16, FORMS[form](X * (np.abs(X) > 1.5 * (form == "csr"))), y)


@pytest.mark.parametrize("kind", models.KINDS)
@pytest.mark.parametrize("seed", [0, 7])
def test_every_model(gpu, all_on_device, kind, seed):
    data, options = models.case(kind, p=6, weighted=True), models.random_options(seed, 6)
    data.X = sparse.csr_array(data.X) if seed else data.X
    solver = "auto" if kind in models.SURVIVAL else BiCADMM(tol=0.05, perturb=False)
    fits = [
        data.fit(**options, solver=solver, device=name, effort="low") for name in ("cuda", "cpu")
    ]
    assert_same_model(*fits, 1e-6)


@test_more_losses.every_kind
def test_losses_with_settings_or_parameters(gpu, all_on_device, kind):
    X, y = test_more_losses.drawn(kind, p=5)
    here = test_more_losses.estimator(kind, [2], tuned=True, cv=2, effort="low", device="cpu")
    there = clone(here.fit(X, y)).set_params(device="cuda").fit(X, y)
    assert there.result_.device == "cuda:0"
    assert_same_model(there, here, 1e-6)
    assert_allclose(there.validation_.scores, here.validation_.scores, rtol=1e-5)


@pytest.mark.parametrize("criterion", ["cv", "bic"])
@pytest.mark.parametrize(
    ("kind", "tuned"),
    [
        ("poisson", psfit.SparseRegressorCV),
        ("softmax", psfit.SparseClassifierCV),
        ("efron", psfit.SparseCoxCV),
    ],
)
def test_choosing_k(gpu, kind, tuned, criterion):
    data = models.case(kind, p=5)
    here = tuned(ks=3, l2s=[0.01, 0.1], cv=2, criterion=criterion, effort="low", device="cpu")
    here.set_params(**{"loss": kind} if kind == "poisson" else {}).fit(**data.rows(slice(None)))
    there = clone(here).set_params(device="cuda").fit(**data.rows(slice(None)))
    assert_allclose(there.validation_.scores, here.validation_.scores, rtol=1e-6)


def test_survival_curves_with_late_entry(gpu):
    data = models.case("efron", p=5)
    by_row = {"entry": data.y[:, 0] / 2 - 0.1, "offset": data.X[:, 0] / 3}
    here = psfit.SparseCox(3, l2=0.1, unpenalized=[1], effort="low", device="cpu")
    there = clone(here).set_params(device="cuda").fit(data.X, data.y, **by_row)
    expected = here.fit(data.X, data.y, **by_row).baseline_survival_
    assert_allclose(there.baseline_survival_, expected, rtol=1e-6)


def test_without_room_for_copies(gpu, monkeypatch, loss):
    monkeypatch.setattr(type(gpu), "spare_bytes", lambda self, X: 20_000)
    on_both(loss, 3, *problem(loss, n=900, p=10), solver="bicadmm")


def test_the_search_follows_the_same_path(gpu):
    X, y = problem("squared", n=50, p=200, k=10, correlation=0.9)
    there, here = on_both("squared", 8, X, y, include=[3])
    steps = ([step.objective or 0.0 for step in fit.result_.history] for fit in (there, here))
    assert_allclose(*steps, rtol=1e-7)


def test_an_iteration_too_wide_to_factorise(gpu, monkeypatch, loss):
    monkeypatch.setattr("psfit.problems.proximal._LARGEST_LOCAL_HESSIAN", 5)
    on_both(loss, 3, *problem(loss, n=200, k=3, correlation=0.3), solver=BiCADMM.bare())


def test_the_iterates_are_those_of_the_cpu(gpu):
    runs = {"cpu": [], "cuda": []}
    for device, states in runs.items():
        bare = BiCADMM.bare(callback=states.append)
        estimator("squared", 4, solver=bare, device=device).fit(*problem("squared"))
    for here, there in zip(*runs.values(), strict=True):
        for name in ("x", "z", "u", "s", "t", "v", "rho_c", "rho_b"):
            assert_allclose(getattr(there, name), getattr(here, name), atol=1e-9)


def test_float32_ends_with_a_float64_refit(gpu, loss):
    X, y = problem(loss, n=2000, p=30)
    X = (X + 1e4).astype(np.float32)
    model = estimator(loss, 4, l2=0.01, device="cuda", effort="low").fit(X, y)
    exact = objective_on(model.get_support(indices=True), X.astype(float), y, loss, 0.01)
    assert model.result_.objective == pytest.approx(exact, rel=1e-12)


class Foreign:
    """Another library's array, known by DLPack alone."""

    def __init__(self, array):
        self._array = array

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()

    def __dlpack__(self, **options):
        export = getattr(self._array, "__dlpack__", None)
        return export(**options) if export else self._array


@pytest.mark.parametrize("form", ["dense", "dlpack", "sparse", "integers"])
def test_data_already_on_the_gpu(gpu, loss, form):
    X, y = problem(loss)
    X, weights = np.round(4 * X), np.linspace(1, 2, len(y))
    there = gpu.upload(sparse.csr_array(X) if form == "sparse" else X)
    given = {"dlpack": Foreign, "integers": lambda X: X.astype(np.int8)}.get(form, lambda X: X)
    data = given(there), gpu.put(y), gpu.put(weights)
    expected = estimator(loss, 4, effort="low").fit(X, y, weights)
    for device, used in (("auto", "cuda:0"), ("cpu", "cpu")):
        model = clone(expected).set_params(device=device).fit(*data)
        assert model.result_.device == used
        assert_same_model(model, expected)
    assert_allclose(model.predict(data[0]), expected.predict(X))
    assert model.score(*data) == pytest.approx(expected.score(X, y, weights))
    assert model.global_score(*data) == pytest.approx(expected.score(X, y, weights))
    assert_array_equal(there.get().toarray() if form == "sparse" else there.get(), X)


@pytest.mark.parametrize("form", ["C", "float32", "csr"])
def test_bad_data_is_named(gpu, form):
    X, y = problem("squared")
    model = estimator("squared", 12, device="cuda").fit(X, y)
    X[7, 3] = np.nan
    there = gpu.upload(FORMS[form](X))
    with pytest.raises(ValueError, match="NaN at row 7, column 3"):
        model.fit(there, y)
    with pytest.raises(ValueError, match="NaN or infinity at row 7"):
        model.predict(there)
    with pytest.raises(ValueError, match="has 5 features, but the model expects 12"):
        model.predict(gpu.put(X[:, :5]))
    with pytest.raises(ValueError, match="two dimensions"):
        model.fit(gpu.put(y), y)


def test_the_benchmark_runs(machine, capsys):
    benchmark.main(["--rows", "1000", "--columns", "20"])
    printed = capsys.readouterr().out
    assert (printed.count("| four gradients |"), printed.count("| 0.00% above |")) == (3, 5)


def test_the_command_and_a_saved_model(gpu, tmp_path, capsys):
    X, y = problem("squared")
    frame = pd.DataFrame(X).add_prefix("x").assign(y=y, kind=np.where(y > 0, "up", "down"))
    frame.to_csv(tmp_path / "data.csv", index=False)
    printed = {}
    for device in ("cpu", "cuda"):
        options = f"--target y -k 3 --json --device {device} --out".split()
        assert main(["fit", str(tmp_path / "data.csv"), *options, str(tmp_path / "m.json")]) == 0
        printed[device] = json.loads(capsys.readouterr().out)
    assert printed["cuda"]["device"] == "cuda:0"
    assert_allclose(printed["cuda"]["coef"], printed["cpu"]["coef"])
    loaded = psfit.load(tmp_path / "m.json")
    assert (loaded.device, loaded.result_.device) == ("auto", "cuda:0")
    assert main(["doctor"]) == 0
    assert gpu.model() in capsys.readouterr().out


@pytest.mark.parametrize("form", ["C", "csr"])
@pytest.mark.parametrize("exchange", ["gradients", "parameters"])
def test_gates_with_a_checkpoint_equal_the_cpu(gpu, tmp_path, exchange, form):
    X, y = problem("logistic", n=90, p=8)
    solver, clients = FederatedGates(exchange=exchange, rounds=4), np.arange(90) % 2
    here = estimator("logistic", 3, solver=solver, device="cpu").fit(X, y, clients=clients)
    there = clone(here).set_params(device="cuda", checkpoint=tmp_path / "run.ckpt")
    assert_same_model(there.fit(FORMS[form](X), y, clients=clients), here, 1e-8)
    assert there.result_.timings["transfer"] > 0


def test_a_proof_equals_the_cpu(gpu, loss):
    X, y = problem(loss, n=200, p=10)
    there, here = on_both(loss, 3, X, y, l2=0.1, solver="exact")
    assert there.result_.status == "optimal"
    assert there.result_.lower_bound == pytest.approx(here.result_.lower_bound, rel=2e-4)
