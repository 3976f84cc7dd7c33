"""The notebooks run from top to bottom, without a warning, and draw their pictures."""

import sysconfig

import nbformat
import pytest
from nbclient import NotebookClient

from tests.launching import ROOT

PICTURES = {"first_fit": 3, "against_the_lasso": 2, "agents_on_a_graph": 3}
FOLDER = ROOT / "examples" / "notebooks"


def test_every_notebook_is_listed():
    assert {path.stem for path in FOLDER.glob("*.ipynb")} == set(PICTURES)


@pytest.mark.parametrize("name", PICTURES)
def test_notebook(name, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=":")
    notebook = nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)
    NotebookClient(notebook, timeout=240).execute(cwd=tmp_path)
    nbformat.write(notebook, tmp_path / f"{name}.ipynb")
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == PICTURES[name]
    assert not [output["text"] for output in outputs if "Warning" in output.get("text", "")]
