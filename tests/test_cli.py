"""The command, in this process where it can be and as a program where it must be."""

import io
import json
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import psfit
from psfit.losses import Huber
from psfit.solvers import DiHOA, TrackingAL
from tests import launching

HITTERS = ["Hits", "Walks", "CAtBat", "CHits", "CHmRun", "Division=W", "PutOuts"]


@pytest.fixture
def houses(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(90, 3)), columns=["area", "age", "noise"])
    frame["town"] = np.repeat(["Ys", "Avalon", "Camelot, East"], 30)
    frame["price"] = 2 * frame["area"] + 5 * (frame["town"] == "Ys") + rng.normal(size=90)
    frame["sold"] = np.where(frame["age"] + rng.normal(size=90) > 0, "yes", "=no")
    frame["count"] = rng.integers(0, 3, 90)
    frame.loc[[3, 70], "price"] = np.nan
    frame.to_csv(tmp_path / "houses.csv", index=False)
    return tmp_path / "houses.csv"


def notes(err):
    """Without the lines of progress, which appear when kernels have to be compiled."""
    return re.sub(r"(?m)^psfit: \d+ s: .*\n", "", err)


def test_fit_prints_a_table_and_counts_dropped_rows(command, houses):
    printed = command("fit", houses, "--target", "price", "-k", 2)
    assert notes(printed.err) == "psfit: dropped 2 rows without 'price'\n"
    for expected in (
        "2 of 6 features, 88 rows",
        "area",
        "town=Ys",
        "town=Camelot, East",
        "optimal",
        "a gap of 0.000%",
    ):
        assert expected in printed.out
    assert "noise" not in printed.out


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ([], {}),
        (["--l2", 0.5, "--no-standardize"], {"l2": 0.5, "standardize": False}),
        (["--no-intercept", "--solver", "bicadmm"], {"fit_intercept": False, "solver": "bicadmm"}),
        (["--solver", "tracking", "--graph", "path"], {"solver": TrackingAL(graph="path")}),
        (["--solver", "exact", "--time-limit", 9], {"solver": "exact", "time_limit": 9}),
        (
            ["--solver", "dihoa", "--gap", 0.5, "--node-limit", 9],
            {"solver": DiHOA(gap=0.5, node_limit=9)},
        ),
        (["--include", "noise", "--effort", "low"], {"include": ["noise"], "effort": "low"}),
        (
            ["--time-limit", 60, "--random-state", 3, "--n-threads", 1],
            {"time_limit": 60, "random_state": 3},
        ),
    ],
)
def test_the_command_and_the_estimator_agree(command, houses, tmp_path, options, settings):
    shared = ["--target", "price", "-k", 2, "--sample-weight", "count", "--exclude", "sold"]
    printed = command("fit", houses, *shared, "--json", "--out", tmp_path / "model.json", *options)
    X, y = psfit.read(houses, target="price", exclude="sold")
    model = psfit.SparseRegressor(2, **settings).fit(X.drop(columns="count"), y, X["count"])
    result = json.loads(printed.out)
    assert result["features"] == list(model.coef_names_[model.coef_ != 0])
    assert_allclose(result["coef"], model.coef_[model.coef_ != 0])
    assert result["intercept"] == pytest.approx(model.intercept_)
    assert result["objective"] == pytest.approx(model.result_.objective)
    assert (result["status"], result["gap"]) == (model.result_.status, model.result_.gap)
    assert (result["n_samples"], result["n_dropped"]) == (88, 2)
    assert psfit.load(tmp_path / "model.json").get_params() == model.get_params()


def test_predict_needs_only_the_chosen_columns_in_any_order(command, houses, tmp_path):
    X, y = psfit.read(houses, target="price")
    model = psfit.SparseRegressor(2).fit(X, y)
    psfit.save(model, tmp_path / "model.json")
    (tmp_path / "new.csv").write_text("town,extra,area\nYs,,1.5\nNowhere,x,0\nAvalon,,0\n")
    printed = command("predict", tmp_path / "model.json", tmp_path / "new.csv")
    expected = model.predict(
        pd.DataFrame({"area": [1.5, 0, 0], "town": ["Ys", "Avalon", "Avalon"]})
    )
    assert_allclose(pd.read_csv(io.StringIO(printed.out))["prediction"], expected)
    assert "'Nowhere'" in printed.err


def test_a_model_without_features_predicts_every_row(command, houses, tmp_path):
    command("fit", houses, "--target", "price", "-k", 0, "--out", tmp_path / "model.json")
    assert len(command("predict", tmp_path / "model.json", houses).out.splitlines()) == 91


def test_a_text_target_is_classified_and_its_labels_stay_text(command, houses, tmp_path):
    model, out = tmp_path / "model.json", tmp_path / "out.csv"
    printed = command(
        "fit", houses, "--target", "sold", "-k", 1, "--exclude", "price", "--out", model
    )
    assert "log-odds of sold = yes" in printed.out
    command("predict", model, houses, "--proba", "--out", out)
    predicted, raw = pd.read_csv(out), pd.read_csv(houses)
    assert list(predicted["prediction"].str.lstrip("'")) == list(psfit.load(model).predict(raw))
    assert set(predicted["prediction"]) == {"yes", "'=no"}
    assert_allclose(predicted[["p(=no)", "p(yes)"]], psfit.load(model).predict_proba(raw))


def test_two_numbers_are_classes_unless_the_loss_says_otherwise(command, tmp_path):
    data, model = tmp_path / "data.csv", tmp_path / "model.json"
    data.write_text("x,y\n1,10\n2,50\n3,10\n4,50\n")
    command("fit", data, "--target", "y", "-k", 1, "--out", model)
    assert command("predict", model, data).out.split() == ["prediction", "10", "10", "50", "50"]
    assert "squared loss" in command("fit", data, "--target", "y", "-k", 1, "--loss", "squared").out
    data.write_text("x,y\n1,0\n2,0\n3,1\n4,1\n")
    assert "Set l2 above 0" in command("fit", data, "--target", "y", "-k", 1, "--l2", 0).err


def test_names_are_not_markup_or_terminal_codes(command, tmp_path):
    (tmp_path / "data.csv").write_text("[/bold]:smile:\x1b[2J,y\n1,2\n2,3\n3,5\n")
    printed = command("fit", tmp_path / "data.csv", "--target", "y", "-k", 1)
    assert "[/bold]:smile:\\x1b[2J" in printed.out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--target", "Prise"], "Did you mean 'price'?"),
        (["--target", "area"], "missing value (NaN) at line 5 of"),
        (["--target", "price", "--loss", "hinge"], "too many values to be classes"),
        (["--target", "price", "--loss", "poisson"], "needs y >= 0"),
        (["--target", "price", "--loss", "gamma"], "needs y > 0, but y is not at line"),
        (["--target", "price", "--loss", "cox"], "--loss cox and --event go together"),
        (["--target", "price", "--event", "count"], "--event must be 0 or 1"),
        (["--target", "price", "--strata", "town"], "need --event"),
        (
            ["--target", "sold", "--offset", "age", "--loss", "hinge", "--missing", "drop"],
            "--offset does not apply",
        ),
        (["--target", "price", "--class-weight", "balanced"], "needs a classifier"),
        (["--target", "price", "--huber-delta", "1"], "needs --loss huber"),
        (["--target", "price", "--lower", "1"], "bounds must admit 0"),
        (["--target", "price", "--criterion", "bic"], "when -k is left out"),
        (["--target", "price", "--plot", "no/such/folder"], "there is no folder"),
        (["--target", "sold", "--loss", "squared", "--missing", "drop"], "needs a numeric target"),
        (["--target", "price", "--l2", "-1"], "l2 must be"),
        (["--target", "price", "--exclude", "x"], "'x' is not in the data"),
        (["--target", "price", "--sample-weight", "area"], "negative at line"),
        (["--target", "price", "--sample-weight", "town"], "not numeric"),
        (["--target", "price", "--out", "no/such/folder.json"], "there is no folder"),
    ],
)
def test_bad_input_gets_one_line(command, houses, options, message):
    printed = command("fit", houses, "-k", 2, *options, status=2)
    assert message in printed.err
    assert (printed.out, printed.err.count("\n")) == ("", 1)


def test_the_data_cannot_be_overwritten(command, houses):
    before = houses.read_bytes()
    command("fit", houses, "--target", "price", "-k", 1, "--out", houses, status=2)
    assert houses.read_bytes() == before


def test_a_fit_imports_neither_scikit_learn_nor_pandas_nor_mpi(houses):
    code = (
        "import sys; from psfit.cli import main; main(sys.argv[1:]);"
        "print({'sklearn', 'pandas', 'mpi4py'} & set(sys.modules))"
    )
    job = launching.run("-c", code, "fit", houses, "--target", "price", "-k", 2)
    assert job.stdout.endswith("set()\n")


@pytest.mark.mpi
def test_hitters_on_three_ranks(data_dir):
    job = launching.psfit(
        "fit", data_dir / "hitters.csv", "--target", "Salary", "-k", 7, "--json", ranks=3
    )
    assert json.loads(job.stdout)["features"] == HITTERS
    assert notes(job.stderr) == "psfit: dropped 59 rows without 'Salary'\n"


@pytest.mark.mpi
def test_ranks_agree_on_levels_and_speak_once(command, houses, tmp_path):
    arguments = [
        "fit",
        houses,
        "--target",
        "price",
        "-k",
        2,
        "--json",
        "--out",
        tmp_path / "model.json",
    ]
    alone, together = (
        json.loads(command(*arguments).out),
        json.loads(launching.psfit(*arguments, ranks=3).stdout),
    )
    assert (together["features"], together["n_ranks"]) == (alone["features"], 3)
    assert_allclose(together["coef"], alone["coef"], rtol=1e-8)
    predicted = launching.psfit("predict", tmp_path / "model.json", houses, ranks=2)
    assert len(predicted.stdout.splitlines()) == 91


@pytest.mark.mpi
def test_types_are_judged_on_all_ranks_rows(tmp_path):
    (tmp_path / "data.csv").write_text("code,y\n1.0,1\nb,2\nb,2\nb,2\nb,2\nc,4\n")
    job = launching.psfit("fit", tmp_path / "data.csv", "--target", "y", "-k", 1, "--json", ranks=4)
    assert json.loads(job.stdout)["features"] == ["code=b", "code=c"]


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--target", "area", "-k", 1], "rank 0: X contains a missing value"),
        (["-k", "x"], "invalid int value"),
    ],
)
def test_an_error_under_mpirun_is_printed_once(houses, options, message):
    late = (  # a slow rank 0 must still get to speak
        "import sys, time, psfit.cli as cli; time.sleep(1 - min(cli.launcher_rank(), 1));"
        "sys.exit(cli.main())"
    )
    job = launching.run("-c", late, "fit", houses, *options, ranks=3)
    assert job.returncode != 0
    assert job.stderr.count(message) == 1
    assert "Traceback" not in job.stderr


def test_without_k_it_is_chosen_and_drawn(command, houses, tmp_path):
    options = "--target", "price", "--exclude", "sold", "count", "--one-standard-error"
    printed = command("fit", houses, *options, "--stability", 8, "--plot", tmp_path / "plots")
    assert "k = 2 of 0 to 4, by 5-fold cross-validation" in printed.out
    assert re.search(r"area +100%", printed.out)
    written = {path.name: path.read_bytes()[:4] for path in (tmp_path / "plots").iterdir()}
    assert written == dict.fromkeys(["path.png", "validation.png", "stability.png"], b"\x89PNG")
    options = *options[:-1], "--criterion", "bic", "--l2", 0, "--json", "--out", tmp_path / "m.json"
    found = json.loads(command("fit", houses, *options).out)
    assert (found["k"], found["l2"], found["validation"]["ks"]) == (2, 0, [0, 1, 2, 3, 4])
    assert psfit.load(tmp_path / "m.json").k == 2
    command("fit", houses, "--target", "price", "-k", 2, "--plot", tmp_path)
    assert (tmp_path / "convergence.png").exists()


def test_path_prints_every_size(command, houses):
    lines = command("path", houses, "--target", "price", "-k", 3).out.splitlines()
    assert [line.split()[0] for line in lines[4:]] == ["0", "1", "2", "3"]
    assert {lines[5].split()[3], lines[6].split()[3]} == {"+town", "+area"}
    sizes = json.loads(command("path", houses, "--target", "price", "--json").out)
    assert [size["k"] for size in sizes] == list(range(7))


@pytest.mark.parametrize(
    ("options", "model", "by_row"),
    [
        ("--target town --class-weight balanced", {"class_weight": "balanced"}, {}),
        (
            "--target sold --loss hinge --lower 0 --reference town=Ys",
            {"loss": "hinge", "bounds": (0, None), "reference": {"town": "Ys"}},
            {},
        ),
        ("--target count --loss poisson --offset age", {"loss": "poisson"}, {"offset": "age"}),
        ("--target area --loss huber --huber-delta 0.5", {"loss": Huber(0.5)}, {}),
        (
            "--target count --event seen --strata town --ties efron",
            {"ties": "efron"},
            {"strata": "town"},
        ),
    ],
)
def test_other_losses_equal_the_estimators(command, houses, tmp_path, options, model, by_row):
    frame = pd.read_csv(houses).dropna().assign(seen=lambda rows: (rows["noise"] > -1) * 1)
    frame.to_csv(houses, index=False)
    options = options.split()
    command("fit", houses, "-k", 2, "--l2", 0.01, *options, "--out", tmp_path / "model.json")
    loaded, targets = psfit.load(tmp_path / "model.json"), options[1]
    targets = [targets, "seen"] if "--event" in options else targets
    X = frame.drop(columns=targets).drop(columns=list(by_row.values()))
    by_row = {name: frame[column] for name, column in by_row.items()}
    expected = type(loaded)(2, l2=0.01, **model).fit(X, frame[targets], **by_row)
    np.testing.assert_allclose(loaded.coef_, expected.coef_, atol=1e-7)
    by_row.pop("strata", None)
    written = pd.read_csv(io.StringIO(command("predict", tmp_path / "model.json", houses).out))
    predicted = expected.predict(X, **by_row)
    if predicted.dtype.kind == "f":
        np.testing.assert_allclose(written["prediction"], predicted, atol=1e-6)
    else:
        assert written["prediction"].str.lstrip("'").tolist() == predicted.tolist()
