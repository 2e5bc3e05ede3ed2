"""Each notebook runs in a real kernel, with a smaller budget."""

import nbformat
import pytest
from nbclient import NotebookClient

from support import ROOT

CASES = {
    "train_from_python": ("ENV_STEPS = 6000", "ENV_STEPS = 1010", ["Return -", "image/png"]),
    "look_into_a_dataset": ("STEPS = 100_000", "STEPS = 1000", ["1,000 steps in", "image/png"]),
    "compare_runs": ("[1, 2, 3], 5000", "[1], 1010", ["lr=0.0001", "image/png"]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "notebooks").glob("*.ipynb")))
def test_a_notebook_runs_and_shows_its_results(name, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.delenv("MPLBACKEND", raising=False)  # EnvPool sets it when another test imports it
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    text, (budget, smaller, shown) = (ROOT / "notebooks" / f"{name}.ipynb").read_text(encoding="utf-8"), CASES[name]
    assert budget in text
    notebook = NotebookClient(nbformat.reads(text.replace(budget, smaller), 4), timeout=200).execute()
    outputs = str([cell.get("outputs") for cell in notebook.cells])
    assert [part for part in shown if part not in outputs] == []


@pytest.mark.parametrize("name", CASES)
def test_a_notebook_is_small_and_shows_its_figures_when_opened(name):
    path = ROOT / "notebooks" / f"{name}.ipynb"
    outputs = [output for cell in nbformat.read(path, 4).cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert [output for output in outputs if output.get("name") == "stderr" or output.output_type == "error"] == []
    assert path.stat().st_size < 200_000
