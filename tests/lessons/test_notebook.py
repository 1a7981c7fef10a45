import re

import nbformat
import pytest
from nbclient import NotebookClient

from support import ROOT

NOTEBOOK = ROOT / "lab" / "images_to_model.ipynb"


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def figures_and_score(notebook):
    figures = sum("image/png" in output.get("data", {}) for output in outputs(notebook))
    printed = "".join(output.get("text", "") for output in outputs(notebook))
    return figures, float(re.search(r"result: loss \S+ +top-1 ([\d.]+)%", printed)[1])


@pytest.mark.slow
def test_the_notebook_runs_and_gives_what_it_shows(monkeypatch, tmp_path):
    monkeypatch.setenv("JUPYTER_RUNTIME_DIR", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    shown_figures, shown_score = figures_and_score(notebook)
    # As a student would, edit the network and run that cell again.
    (training,) = [cell.source for cell in notebook.cells if "train.main(" in cell.source]
    edited = training.replace("nn.ReLU()", "nn.Tanh()").replace("--epochs 6", "--epochs 1")
    notebook.cells.append(nbformat.v4.new_code_cell(edited))
    figures, score = figures_and_score(NotebookClient(notebook, timeout=600).execute())
    assert "epoch 1/1 " in "".join(output.get("text", "") for output in notebook.cells[-1].outputs)
    assert figures == shown_figures == 4
    assert score == pytest.approx(shown_score, abs=4)
    assert NOTEBOOK.stat().st_size < 150_000
