import json

from support import ROOT, last_checkpoint


def test_training_from_python_runs_with_a_smaller_budget():
    cells = json.loads((ROOT / "notebooks" / "train_from_python.ipynb").read_text())["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    names = {}
    exec(code.replace("ENV_STEPS = 6000", "ENV_STEPS = 1010"), names)
    assert last_checkpoint(names["folder"])["global_step"] == 10
    assert -2000 < names["episode_return"] < 0
