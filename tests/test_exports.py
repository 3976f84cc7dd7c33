"""Text files that could be misread: each is read rightly, or the doubt is said."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import psfit
from tests import launching
from tests.reading import cells, predictions, read_on, shares

PLAIN = {"a": [1.5, -20.25, 3], "town": ["New York", "Oslo", "Oslo"], "y": [4, None, 600]}
ROWS = "1.5,New York,4\n-20.25,Oslo,\n3,Oslo,600\n"


@pytest.mark.parametrize(
    "content",
    [
        '     a       town    y\n   1.5 "New York"    4\n-20.25       Oslo  NaN\n 3 Oslo  600 \n',
        '    a town y\n1 1.5 "New York"   4\n2 -20.25 Oslo NA\n3    3 Oslo 600\n',
        'Sales in May\na town y\n1.5 "New York" 4\n-20.25 Oslo NA\n3 Oslo 600\n',
        '# a town y\n1.5 "New York" 4\n-20.25 Oslo nan\n3 Oslo 600\n',
        "# made by hand\n# a,town,y\n" + ROWS,
        "Sales,north,draft\na,town,y\n" + ROWS,
        "Sales,2024,draft\na,town,y\n" + ROWS,
        "a,town,y\nkg,,EUR\n" + ROWS,
        ("| a | town | y |\n|---|---|---|\n|" + ROWS.replace(",", "|").replace("\n", "|\n|"))[:-1],
    ],
)
def test_aligned_columns_titles_and_units(written, content):
    for n_ranks in (1, 3):
        assert cells(read_on(n_ranks, written(content), columns=list(PLAIN))[0]) == PLAIN


def test_a_cell_that_equals_the_targets_name_is_no_header(written):
    path = written("native,english\nfrench,yes\ngerman,no\nenglish,yes\nfrench,no\n")
    X, y = psfit.read(path, target="english")
    assert (list(X), list(y)) == (["native"], ["yes", "no", "yes", "no"])


@pytest.mark.parametrize("first", ["n.d.,n.d.,yes\n", "n.d.,n.d.,\n" * 2, "g,g,\nlow,low,\n"])
def test_rows_of_data_are_not_skipped_as_units(written, first):
    with pytest.raises(ValueError, match="--na-values"):
        psfit.read(written("a,b,y\n" + first + "1,2,yes\n3,4,no\n" * 5), target="y")


@pytest.mark.parametrize("options", [{}, {"delimiter": "\t"}, {"fmt": "%9.3f"}, {"comments": "% "}])
def test_what_savetxt_writes(tmp_path, options):
    header = options.get("delimiter", " ").join("abc")
    np.savetxt(tmp_path / "a.txt", [[1, 2, 3], [40, -5, 6]], header=header, **options)
    assert cells(read_on(2, tmp_path / "a.txt")[0]) == {"a": [1, 40], "b": [2, -5], "c": [3, 6]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("0.5,Oslo,1\n" + ROWS, "line 1 .* holds data where the header should be. --no-header"),
        ("Sales,north,draft\na,town,y\n" + ROWS, "If the first is a title, give --skip-rows 1"),
        ("a,town,y\n" + ROWS + "a,town,y\n" + ROWS, "line 5 .* repeats the header"),
        (
            "a  town  y\n1  Oslo  2\n3  Oslo  4\n1  New York  2\n",
            "a cell with a space needs quotes",
        ),
        ("a,town,y\nkg,,\n" + ROWS, "line 2 .* has 'kg'. If that line holds units"),
        ("a,y\n(1.5),1\n(2),3\n", "without units, brackets"),
        ('[{"a": 1, "y": 2},\n{"a": 3, "y": 4}]', "is JSON"),
    ],
)
def test_a_refusal_names_the_cause(written, content, message):
    with pytest.raises(ValueError, match=message):
        shares(written(content), 2)


@pytest.mark.parametrize("cell", ["12 Main Street", "1 234 567", "Group 1"])
@pytest.mark.parametrize("name", ["place", "the place"])
def test_spaces_do_not_split_a_single_column(written, name, cell):
    path = written(f"{name}\n{cell}\n{cell}\n")
    assert list(psfit.read(path)[0]) == list(psfit.read(path, columns=name)[0]) == [name]


def test_what_was_assumed_comes_with_a_refusal(written, command):
    with pytest.raises(ValueError, match=r"is not in the data.*--encoding"):
        shares(written("вес,цена\n1,2\n".encode("cp1251")), 2, target="цена")
    path = written("day,y\n" + "".join(f"01.02.{year},1\n" for year in range(1950, 2000)))
    assert "looks like dates" in command("fit", path, "--target", "y", "-k", 1, status=2).err


def test_dates_may_name_columns_and_a_range_is_a_level(written):
    path = written("Sales, 2024\n\nage,2024-01-01,2024-02-01\n65-,1,2\n18-64,3,4\n")
    expected = {"age": ["65-", "18-64"], "2024-01-01": [1, 3], "2024-02-01": [2, 4]}
    assert cells(psfit.read(path)[0]) == expected


def test_a_first_row_that_may_be_data_is_pointed_out(written, caplog):
    psfit.read(written("0.5,Bern,1\n" + ROWS))
    assert "--no-header keeps it as a row" in caplog.text


@pytest.mark.parametrize(("word", "encoding"), [("Москва", "cp1251"), ("東京", "shift_jis")])
def test_another_encoding_is_pointed_out_however_late(written, caplog, word, encoding):
    path = written(("town,y\n" + "Riga,1\n" * 50_000 + f"{word},2\n").encode(encoding))
    shares(path, 3)
    assert "is not UTF-8" in caplog.text
    assert read_on(3, path, encoding=encoding)[0]["town"].iloc[-1] == word


@pytest.mark.parametrize("word", ["NA", "null", "NaN"])
def test_a_level_that_is_spelled_like_a_missing_value(written, command, caplog, word):
    path = written("g,y\n" + f"EU,1\n{word},2\nSA,3\n" * 3)
    fit = "fit", path, "--target", "y", "-k", 1, "--json"
    assert "--no-default-na keeps it" in command(*fit, status=2).err
    assert "--no-default-na keeps it" in command(*fit, "--missing", "drop").err
    assert json.loads(command(*fit, "--no-default-na").out)["n_samples"] == 9
    shares(path, 3, na_values=word)
    assert "--no-default-na" not in caplog.text


def test_iso_dates_are_days_and_other_dates_are_pointed_out(written, caplog):
    path = written("day,at,us\n1970-01-03,1970-01-01T14:00+02:00,01/02/2024\nNA,,01/03/2024\n")
    expected = {"day": [2, None], "at": [0.5, None], "us": ["01/02/2024", "01/03/2024"]}
    assert cells(read_on(2, path)[0]) == expected
    assert "column 'us' looks like dates, but is read as text" in caplog.text
    assert cells(psfit.read(path, text="day")[0])["day"] == ["1970-01-03", None]


@pytest.mark.parametrize("options", [[], ["--text", "day"]])
def test_predict_takes_dates_as_its_fit_did(written, command, tmp_path, options):
    path = written("day,y\n" + "2024-01-01,1\n2024-01-02,3\n2024-01-04,7\n" * 2)
    command("fit", path, "--target", "y", "-k", 1, *options, "--out", tmp_path / "model.json")
    assert_allclose(predictions(command("predict", tmp_path / "model.json", path)), [1, 3, 7] * 2)


@pytest.fixture
def cox(written, command):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=30), "time": rng.exponential(size=30)})

    def fit(seen, censored, untimed=0, status=0):
        table = frame.assign(seen=[censored] * 10 + [seen] * 20, time=frame["time"][untimed:])
        options = "--target", "time", "--event", "seen", "-k", 1, "--json", "--missing", "drop"
        return command("fit", written(table.to_csv(index=False)), *options, status=status)

    return fit


def test_events_in_words(cox):
    expected = json.loads(cox(1, 0).out)["coef"]
    for words in ("TRUE FALSE", "WAHR FALSCH", "Vrai Faux", "yes no", "T F", "Dead Alive"):
        assert json.loads(cox(*words.split()).out)["coef"] == expected
    assert "has 'lost'" in cox("yes", "lost", status=2).err


def test_censored_rows_are_not_lost_unsaid(cox):
    assert "no censored row has a value of 'time'" in cox(1, 0, untimed=10, status=2).err
    assert "3 of the rows without a time are censored" in cox("yes", "no", untimed=3).err
    assert "only events are left" in cox(1, None).err


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_an_identifier_is_refused_as_it_is_read(tmp_path, command, kind):
    frame = pd.DataFrame({"id": [f"p{i % 500}" for i in range(1000)], "y": np.arange(1000) % 7})
    fit = "fit", tmp_path / "data", "--target", "y", "-k", 1
    getattr(frame, f"to_{kind}")(tmp_path / "data", index=False)
    command(*fit)
    getattr(frame[:500], f"to_{kind}")(tmp_path / "data", index=False)
    assert "over 250 different values, such as 'p0'" in command(*fit, status=2).err


@pytest.mark.mpi
def test_ranks_count_an_identifier_together(written):
    path = written("id,y\n" + "".join(f"p{i},{i % 7}\n" for i in range(90)))
    done = launching.psfit("fit", path, "--target", "y", "-k", 1, ranks=3)
    assert done.returncode == 2
    assert done.stderr.count("over 45 different values") == 1


def test_a_text_column_may_have_thousands_of_levels(written):
    path = written("code,y\n" + "".join(f"c{i % 3000},{i % 3}\n" for i in range(9000)))
    parts = shares(path, 4, target="y")
    assert {len(X["code"].cat.categories) for X, _ in parts} == {3000}
