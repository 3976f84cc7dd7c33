"""The examples; those with agents both in one process and under mpirun."""

import runpy
from importlib import import_module
from itertools import combinations

import cvxpy as cp
import numpy as np
import pytest

from psfit import run_agents
from tests.launching import ROOT, run

EXAMPLES = ROOT / "examples"


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("name", "agents", "options", "expected"),
    [
        ("sensor_ring", 4, [], "4 sensors agree: True"),
        ("portfolio", 2, [], "at most 4 assets: converged"),
        ("microgrids", 2, ["--hours", 2, "-k", 2], "feeder limit 4.400 MW"),
    ],
)
def test_threads_and_ranks_print_the_same(tmp_path, name, agents, options, expected):
    arguments = [EXAMPLES / f"{name}.py", *options, "--plot", tmp_path / "picture.png"]
    threads = run(*arguments, "--agents", agents)
    assert expected in threads.stdout, threads.stderr
    (tmp_path / "picture.png").unlink()
    assert (
        run(*arguments, ranks=agents).stdout.split(" after ")[0]
        == threads.stdout.split(" after ")[0]
    )
    assert (tmp_path / "picture.png").stat().st_size > 5000


@pytest.fixture
def microgrids(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr("microgrids.FIRST_HOUR", 17)  # the evening peak, when the feeder binds
    return import_module("microgrids")


@pytest.mark.parametrize("lyapunov", [False, True])
def test_the_microgrids_plan_well_and_respect_the_feeder(microgrids, lyapunov):
    logs = run_agents(3, lambda comm: microgrids.control(comm, 3, 3, lyapunov))
    grids = [microgrids.Microgrid(rank, 3, lyapunov) for rank in range(3)]
    coupling = sum(grid.imported for grid in grids) <= grids[0].feeder
    own = [constraint for grid in grids for constraint in grid.dispatch.constraints]
    central = cp.Problem(
        cp.Minimize(sum(grid.dispatch.objective for grid in grids)), [coupling, *own]
    )
    values = []
    for chosen in combinations(range(9), 3):
        for grid, on in zip(grids, np.isin(np.arange(9), chosen).reshape(3, 3), strict=True):
            grid.prepare(grid.forecast(17), on)
        values.append(central.solve(solver=cp.CLARABEL))
    assert logs[0]["plan"][0] == pytest.approx(min(values), rel=0.01)
    assert np.median(values) > 1.02 * min(values)  # the choice matters

    imported = sum(log["import"] for log in logs)
    assert grids[0].feeder - 0.01 < imported.max() <= grids[0].feeder
    assert (np.hstack([log["output"] for log in logs]) > 0).sum(axis=1).max() <= 3
    for grid, log in zip(grids, logs, strict=True) if lyapunov else ():
        errors = np.abs(np.append(grid.charge, log["charge"]) - microgrids.REFERENCE_CHARGE)
        assert (errors[1:] <= microgrids.SHRINK * errors[:-1] + 1e-6).all()


def as_script(monkeypatch, name, *arguments):
    """An example's variables, once it has run in this process."""
    monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
    return runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")


@pytest.mark.parametrize("real", [False, True])
def test_fine_mapping_has_one_causal_variant_in_each_set(monkeypatch, tmp_path, request, real):
    data = [request.getfixturevalue("data_dir") / "finemapping.npz"] if real else []
    ran = as_script(monkeypatch, "finemapping", *data, "--plot", tmp_path / "picture.png")
    sets, causal = ran["signals"](ran["best"], ran["R"]), ran["study"]["causal"]
    assert [np.intersect1d(own, causal).tolist() for own in sets.values()] == [[j] for j in causal]
    assert all(np.abs(ran["R"][lead, own]).min() > 0.9 for lead, own in sets.items())
    assert (tmp_path / "picture.png").stat().st_size > 5000


@pytest.mark.parametrize("real", [False, True])
def test_ten_stocks_track_the_index(monkeypatch, request, real):
    data = [request.getfixturevalue("data_dir") / "indtrack1.txt"] if real else []
    ran = as_script(monkeypatch, "index_tracking", *data)
    weights, error = ran["weights"], ran["tracking_error"]
    held, x = np.flatnonzero(weights), cp.Variable(10)
    assert (ran["result"].status, len(held)) == ("optimal", 10)
    limits = [cp.sum(x) == 1, x >= 0.02, x <= 0.25]
    cp.Problem(cp.Minimize(cp.sum_squares(100 * ran["past"][:, held] @ x)), limits).solve()
    np.testing.assert_allclose(weights[held], x.value, atol=1e-4)
    assert error(ran["future"], weights) < error(ran["future"], ran["evenly"])


def test_the_lorenz_equations_are_found(monkeypatch, capsys):
    ran = as_script(monkeypatch, "lorenz")
    assert ran["terms"](ran["model"]) == [pytest.approx(own, rel=0.02) for own in ran["TRUTH"]]
    assert "PySINDy's default: " in capsys.readouterr().out
