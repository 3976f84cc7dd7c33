"""Workbooks, tables with their variables in rows, and lists of columns."""

import datetime as dt
import json

import numpy as np
import openpyxl
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import psfit
from tests import launching
from tests.reading import cells, predictions, read_on, shares

FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 3)), columns=["a", "b", "c"]).round(
    3
)
FRAME["y"] = (2 * FRAME["a"] - FRAME["c"]).round(3)
GENES = FRAME.rename(index="s{}".format).T


@pytest.fixture
def workbook(tmp_path):
    def save(**sheets):
        book = openpyxl.Workbook()  # its first sheet stays empty
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            for row in rows:
                sheet.append(row)
        book.save(tmp_path / "book.xlsx")
        return tmp_path / "book.xlsx"

    return save


def test_a_sheet_as_people_fill_it(workbook, caplog):
    rows = [
        ["Visits"],
        [],
        [None, "dose", "town", "day", "stay", "paid"],
        [None, 1.234, 'a, "b"\nc', dt.date(1970, 1, 3), dt.timedelta(hours=36), True],
        [],
        [None, "n/a", "Köln", dt.datetime(1970, 1, 1, 6), None, False],
        [None, 1 / 3, None, None, dt.timedelta(hours=6), False],
    ]
    assert cells(read_on(3, workbook(visits=rows))[0]) == {
        "dose": [1.234, None, 1 / 3],
        "town": ['a, "b"\nc', "Köln", None],
        "day": [2, 0.25, None],
        "stay": [1.5, None, 0.25],
        "paid": ["TRUE", "FALSE", "FALSE"],
    }
    assert "took row 3 of" in caplog.text


def test_the_sheet_is_the_first_with_cells_unless_it_is_named(workbook, caplog):
    path = workbook(one=[["x"], [1]], two=[["z"], [2]])
    assert cells(psfit.read(path)[0]) == {"x": [1]}
    assert "read the sheet 'one'" in caplog.text
    assert (
        cells(psfit.read(path, sheet="two")[0]) == cells(psfit.read(path, sheet=2)[0]) == {"z": [2]}
    )
    assert list(psfit.read(path, target="z")[1]) == [2]
    with pytest.raises(ValueError, match="no sheet named 'three', only 'Sheet', 'one', 'two'"):
        shares(path, 2, sheet="three")


def test_a_failed_formula_or_a_damaged_workbook_is_refused(workbook):
    path = workbook(one=[["x", "y"], [1, 2], ["#DIV/0!", 3], [4, 5]])
    with pytest.raises(ValueError, match=r"'x' holds numbers, but row 3 of .* has '#DIV/0!'"):
        shares(path, 2)
    with pytest.raises(ValueError, match="formula has no value yet"):
        shares(workbook(one=[["x", "y"], ["=B2*2", 2]]), 2)
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(ValueError, match=r"book.xlsx is damaged"):
        shares(path, 2)


TURNED = {
    "a.csv": GENES.to_csv,
    "b.csv": lambda path: GENES.to_csv(path, sep=";", decimal=",", index_label="gene"),
    "from_r.txt": lambda path: GENES.to_csv(path, sep="\t", index_label=False),
    "titled.csv": lambda path: path.write_text("#1.2\n4,20\n" + GENES.to_csv()),
    "numbered.csv.gz": FRAME.T.to_csv,
    "a.xlsx": GENES.to_excel,
    "a.parquet": GENES.to_parquet,
    "a.feather": GENES.reset_index().to_feather,
}


@pytest.mark.parametrize("name", TURNED)
def test_variables_in_rows(tmp_path, name):
    TURNED[name](tmp_path / name)
    for n_ranks in (1, 3):
        X, y = read_on(n_ranks, tmp_path / name, target="y", transpose=True)
        assert cells(X.assign(y=y)) == cells(FRAME)


@pytest.mark.parametrize("corner", ["gene,", ",", ""])
def test_a_column_that_is_no_sample_can_be_excluded(written, corner):
    path = written(corner + "length,s1,s2\nTP53,900,1,2\nMYC,700,3,4\ny,0,5,6\n")
    X, y = read_on(2, path, target="y", transpose=True, exclude=["length", "MYC"])
    assert (cells(X), list(y)) == ({"TP53": [1, 2]}, [5, 6])


def test_a_variable_that_is_taken_for_the_samples_names_is_pointed_out(written, caplog):
    psfit.read(written("sex,m,f,m\nTP53,4,5,6\ny,7,8,9\n"), target="y", transpose=True)
    assert "--no-header" in caplog.text


def test_text_gaps_and_faults_among_variables_in_rows(written):
    path = written('class,ALL,AML,ALL\nTP53,1,NA,3\nsite,"a,b",c,\n')
    X, y = read_on(2, path, target="class", transpose=True)
    assert cells(X) == {"TP53": [1, None, 3], "site": ["a,b", "c", None]}
    assert list(y) == ["ALL", "AML", "ALL"]
    with pytest.raises(ValueError, match="give --transpose"):
        shares(path, 2, target="TP53")
    with pytest.raises(ValueError, match=r"sample 2 of .* has 'oops'"):
        shares(written(",s1,s2,s3\nTP53,1,oops,3\n"), 2, transpose=True)
    with pytest.raises(ValueError, match="2 rows named 'TP53'"):
        shares(written(",s1,s2\nTP53,1,2\nTP53,3,4\n"), 2, transpose=True)


@pytest.mark.parametrize("kind", ["csv", "parquet", "feather", "excel"])
def test_only_the_listed_columns_are_read(tmp_path, kind):
    path, spoiled = tmp_path / "data.xlsx", FRAME.assign(b=["oops", *"1" * 19]).rename_axis("id")
    getattr(spoiled, f"to_{kind}")(path)
    X, y = read_on(2, path, target="y", columns=["c", "a"])
    assert list(X) == ["c", "a"]
    assert_allclose(2 * X["a"] - X["c"], y, atol=1e-9)
    with pytest.raises(ValueError, match=r"'C' is not in the data. Did you mean 'c'"):
        shares(path, 2, columns="C")


def test_the_commands_take_these_options(tmp_path, command):
    path, model = tmp_path / "book.xlsx", tmp_path / "model.json"
    with pd.ExcelWriter(path) as book:
        FRAME.to_excel(book, sheet_name="other")
        GENES.to_excel(book, sheet_name="genes")
    data = path, "--sheet", "genes", "--transpose"
    fit = *data, "--target", "y", "-k", 2
    sizes = json.loads(command("path", *fit, "--columns", "b", "c", "--json").out)
    assert sizes[-1]["features"] == ["b", "c"]
    command("fit", *fit, "--out", model)
    assert_allclose(predictions(command("predict", model, *data)), FRAME["y"], atol=1e-9)
    assert (
        "'c', which is not in" in command("predict", model, *data, "--columns", "a", status=2).err
    )
    assert (
        "must be in --columns"
        in command("fit", *fit, "--columns", "a", "--include", "b", status=2).err
    )


def test_predict_matches_listed_columns_by_position(tmp_path, command):
    X, y = FRAME.to_numpy()[:, :3], FRAME["y"]
    psfit.save(psfit.SparseRegressor(2).fit(X, y), tmp_path / "model.json")
    np.save(tmp_path / "new.npy", np.c_[y, X])
    printed = command(
        "predict", tmp_path / "model.json", tmp_path / "new.npy", "--columns", 1, 2, 3
    )
    assert_allclose(predictions(printed), y, atol=1e-9)


@pytest.mark.mpi
def test_a_transposed_sheet_on_two_real_ranks(tmp_path):
    GENES.to_excel(path := tmp_path / "genes.xlsx")
    done = launching.psfit("fit", path, "--transpose", "--target", "y", "-k", 2, "--json", ranks=2)
    assert_allclose(json.loads(done.stdout)["coef"], [2, -1])
