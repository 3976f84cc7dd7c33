"""The code and the commands in the documentation run, and print what it says they do."""

import re
import shlex
import shutil
import tomllib

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split

from tests.language import LICENCE, tiny_folder
from tests.launching import ROOT, psfit, run
from tests.test_genotypes import IDS, write

PAGES = {
    path.stem: path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
}
# These need a cluster, or would change the environment.
NOT_RUN = "module load", "python -m venv", "srun", "sbatch", "MPICC=", "CUPY_INSTALL_USE_HIP="


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)


def commands(page):
    """Each command's words, and the lines that are shown as its output."""
    for block in blocks(page, "console"):
        for entry in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
            line, *shown = entry.splitlines()
            yield shlex.split(line, comments=True), [text for text in shown if text != "..."]


def on_ranks(page):
    return any('psfit.read("' in code and 'comm="world"' in code for code in blocks(page, "python"))


def pages_with(language, needs_mpi):
    return [
        pytest.param(page, marks=[pytest.mark.mpi] * needs_mpi(page))
        for page in PAGES
        if blocks(page, language)
    ]


@pytest.fixture
def files(tmp_path, monkeypatch, request):
    """The files that the pages name."""
    monkeypatch.chdir(tmp_path)
    X, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
    X.assign(progress=y).to_csv("diabetes.csv", index=False)
    X.assign(y=y).to_parquet("data.parquet")
    X.assign(progress=y).T.to_csv("genes.csv")
    if "study.xlsx" in PAGES.get(request.node.callspec.id, ""):
        X.assign(progress=y).to_excel("study.xlsx", sheet_name="visits", index=False)
    if "mice.bed" in PAGES.get(request.node.callspec.id, ""):
        write(tmp_path / "mice.bed")
        pd.DataFrame({"IID": IDS, "weight": y[: len(IDS)]}).to_csv("traits.txt", index=False)
        X[["age", "sex"]][: len(IDS)].assign(IID=IDS).to_csv("cages.txt", index=False)
    if "trial.csv" in PAGES.get(request.node.callspec.id, ""):
        trial = X.rename(columns={"age": "entry", "sex": "treated"})
        trial = trial.assign(exit=X.age + 2000 / y, died=X.index % 4 > 0, site=X.index % 3)
        trial.to_csv("trial.csv", index=False)
    if request.node.callspec.id == "one-shot":
        tiny_folder("my-model")
        shutil.copy(LICENCE, "text.txt")
    if "train.csv" in PAGES.get(request.node.callspec.id, ""):
        train, test = train_test_split(X.assign(progress=y), random_state=0)
        train.to_csv("train.csv", index=False)
        test.to_csv("test.csv", index=False)
    np.save("X.npy", X)
    np.save("y.npy", y)
    for folder, table in {
        "shards": X.assign(price=y, id=X.index, bp=X.bp.mask(X.index == 5)),
        "sites": X.assign(y=y, site=X.index % 10),
    }.items():
        (tmp_path / folder).mkdir()
        for part in range(2):
            table[part::2].to_csv(f"{folder}/part-{part}.csv", index=False)


def test_no_block_escapes_these_tests():
    for page, text in PAGES.items():
        openings = re.findall(r"^ *```(.*)", text, re.MULTILINE)[::2]
        assert set(openings) <= {"python", "console", "text", "{eval-rst}"}, page


@pytest.mark.parametrize("page", pages_with("python", on_ranks))
def test_python(page, files, capsys):
    code = "\n".join(blocks(page, "python"))
    if "import torch" in code:
        pytest.importorskip("torch")
    if on_ranks(page):
        # With buffers, the ranks' lines cannot run into each other.
        job = run("-W", "error", "-c", code, ranks=2, env={"PYTHONUNBUFFERED": ""})
        assert job.returncode == 0, job.stderr
        printed = job.stdout
    else:
        exec(code, {})
        printed = capsys.readouterr().out
    for comment in re.findall(r"print\(.*\)  # (.*)", code):
        assert any(line.startswith(comment) for line in printed.splitlines()), printed


@pytest.mark.parametrize("page", pages_with("console", lambda page: page in ("README", "command")))
def test_commands(page, files, command):
    """Ranks are slow to start, so only the command's own page gets them."""
    for words, shown in commands(page):
        ranks, words = (words[2], words[3:]) if words[0] == "mpirun" else (None, words)
        if words[0] != "psfit":
            check_without_running(words)
            continue
        if words[1:] == ["doctor"] and page != "README":
            continue
        # The doctor starts MPI, which this process must not.
        if words[1] == "doctor" or (ranks and page == "command"):
            job = psfit(*words[1:], ranks=ranks)
            assert job.returncode == 0, job.stderr
            printed = job.stdout
        else:
            printed = command(*words[1:]).out
        assert set(shown) <= {line.rstrip() for line in printed.splitlines()}


def check_without_running(words):
    """What the command names exists. Other tests and CI run the examples and the installs."""
    line = " ".join(words)
    if words[0] == "make":
        assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text()
    elif line.startswith("pip install"):
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        extras = re.search(r"\[(.*)\]", line)[1].split(",")
        assert set(extras) <= set(project["optional-dependencies"])
    elif line.startswith("python examples/"):
        assert (ROOT / words[1]).is_file()
    elif line.startswith("python -m benchmarks"):
        assert list(ROOT.glob(f"{words[2].replace('.', '/')}*"))
    else:
        assert line.startswith(NOT_RUN), f"nothing checks `{line}`"


@pytest.mark.parametrize("name", ["amd", "nvidia"])
def test_the_fit_in_a_slurm_script(name, files, command):
    script = (ROOT / "examples" / "slurm" / f"{name}.sbatch").read_text().replace("\\\n", "")
    line = re.search(r"psfit (fit .*)", script)[1]
    assert (
        "442 rows"
        in command(*line.replace("shards/", "sites/").replace('"$device"', "cpu").split()).out
    )


def test_every_example_is_listed():
    examples = [*(ROOT / "examples").glob("*.py"), *(ROOT / "examples").glob("*/*.ipynb")]
    assert {path.name for path in examples if path.name not in PAGES["examples"]} == {"launch.py"}
