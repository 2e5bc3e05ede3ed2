import ast
import json
import re
import sys
import tomllib
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest

import voltrl
from voltrl.cli.main import run
from voltrl.cli.project.copies import ALGORITHMS, Copies
from voltrl.errors import UserError

from support import ROOT, assert_same_run, differences, last_checkpoint, learned_state, report_table, shell, tiny, train

PACKAGES = sorted(path.parent.name for path in ALGORITHMS.glob("*/__init__.py"))
QUICK = ("trainer.max_steps=12", "callbacks.evaluation.max_length=5", "callbacks.evaluation.episodes=1")


@pytest.fixture
def project(monkeypatch, request):
    """Makes a project and goes into it. Each has a name of its own, as this process keeps what it has imported."""
    monkeypatch.setattr(sys, "path", [*sys.path])

    def make(experiment):
        name = "lab_" + re.sub(r"\W", "", request.node.name)[-20:]
        run(["new", name, f"from={experiment}"])
        monkeypatch.chdir(name)
        return name

    return make


def own(folder, *words):
    run(tiny(f"run_dir={folder}", *words), Path("configs").resolve())
    return Path(folder)


@pytest.mark.parametrize("package", PACKAGES)
def test_the_copy_gives_the_bundled_bits(package, project, capsys):
    name = project(package)
    words = [f"experiment={package}", *QUICK, *["env.id=Pendulum-v1"] * (package in ("tdmpc2", "ppo", "dcpg"))]
    assert_same_run(own("mine", *words), train("bundled", *words))
    assert re.search(rf"Algorithm +\w+ from {name}", said := capsys.readouterr().out)
    assert "in place of" not in said
    config = last_checkpoint("mine")["run"]["config"]
    assert config["model"]["_target_"].startswith(f"{name}.{package}.")
    assert f"voltrl.algorithms.{package}" not in json.dumps(config)
    assert {path.name for path in Path().iterdir()} >= {"src", "configs", "data", "notebooks", "tests", "README.md"}


def test_an_edited_loss_is_compared_with_the_baseline_and_starts_from_its_weights(project):
    name, words = project("tdmpc2"), ("experiment=tdmpc2", "env.id=Pendulum-v1", *QUICK)
    module = Path("src", name, "tdmpc2", "module.py")
    module.write_text(module.read_text().replace("(predicted - encoded).square()", "(predicted - encoded).abs()"))
    mine, bundled = own("runs/mine", *words), train("runs/bundled", *words)
    assert differences(learned_state(mine)["weights"], learned_state(bundled)["weights"])
    run(["report", "runs=runs", "out=out"])
    assert {row["Method"] for row in report_table("results")} == {"tdmpc2", f"tdmpc2 from {name}"}
    own("further", *words, "init_from=runs/bundled/checkpoints/last.ckpt")
    assert last_checkpoint("further")["voltrl"]["algorithm"] == f"{name}.tdmpc2.module.TDMPC2"


def test_fine_tuning_from_the_bundled_weights_trains_the_copy(project):
    name = project("iql")
    train("bundled", "experiment=iql", "data.dataset=pendulum-random-local", *QUICK)
    own("mine", "experiment=iql_finetune", "init_from=bundled/checkpoints/last.ckpt", *QUICK)
    assert last_checkpoint("mine")["voltrl"]["algorithm"] == f"{name}.iql.module.IQL"


def test_a_copy_s_reward_is_read_by_the_copy(project):
    name = project("gac")
    reward = Path("src", name, "gac", "reward.py")
    reward.write_text(reward.read_text().replace(".sigmoid()", ".sigmoid() + 5"))
    own("mine", "experiment=gac", *QUICK)
    for file in ("reward.pt", "checkpoints/last.ckpt"):
        assert voltrl.load_reward(f"mine/{file}").of([1, 0, 0], [0]) > 5
    own("again", "experiment=gac", *QUICK, "init_from=mine/reward.pt")


def test_the_project_s_own_script_and_tests_run(project):
    project("td3bc")
    assert "td3bc_finetune" in shell([sys.executable, "src/train.py"]).stdout
    tested = shell([sys.executable, "-m", "pytest", "-k", "settings or complete"])
    assert (tested.returncode, re.search(r"\d+ passed", tested.stdout)[0]) == (0, "4 passed"), tested.stdout
    assert shell([sys.executable, "-m", "ruff", "check", "."]).returncode == 0


def test_algorithms_import_only_the_names_of_the_manual():
    rows = re.findall(r"^\| `([\w.]+)` \| (.+) \|$", (ROOT / "docs/api.md").read_text(encoding="utf-8"), re.M)
    listed = {f"{module}.{name}" for module, names in rows for name in re.findall(r"`([\w.]+)`", names)}
    public = listed | {name.rpartition(".")[0] for name in listed}
    files = [item for name in PACKAGES for item in Copies(name, "lab").files().items() if item[0].endswith(".py")]
    files += [(path, path.read_text(encoding="utf-8")) for path in (ROOT / "examples").glob("*.py")]
    nodes = [node for _, text in files for node in ast.walk(ast.parse(text)) if isinstance(node, ast.ImportFrom)]
    imported = {f"{node.module}.{alias.name}" for node in nodes for alias in node.names}
    assert len(ours := {name for name in imported if name.startswith("voltrl.")}) > 100
    assert ours - public == set()


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        (
            {"url": "file:///wheels/voltrl-0.1.0-py3-none-any.whl", "archive_info": {}},
            "file:///wheels/voltrl-0.1.0-py3-none-any.whl",
        ),
        (
            {"url": "https://example.org/voltrl", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            "git+https://example.org/voltrl@abc",
        ),
        ({"url": "file:///my%20clone", "dir_info": {"editable": True}}, "file:///my%20clone"),
    ],
)
def test_the_project_names_the_place_that_voltrl_came_from(origin, source, monkeypatch):
    monkeypatch.setattr(metadata, "distribution", lambda _: SimpleNamespace(read_text=lambda _: json.dumps(origin)))
    run(["new", "my-lab", "from=tdmpc2"])
    project = tomllib.loads(Path("my-lab/pyproject.toml").read_text())["project"]
    assert (project["name"], project["dependencies"]) == ("my_lab", [f"voltrl[dmc] @ {source}"])


def test_an_unknown_origin_must_be_typed(monkeypatch):
    monkeypatch.setattr(metadata, "distribution", lambda _: SimpleNamespace(read_text=lambda _: None))
    with pytest.raises(UserError, match="Add source="):
        run(["new", "lab", "from=sac"])
    assert not Path("lab").exists()
    run(["new", "lab", "from=sac", f"source={ROOT}"])
    assert f"voltrl @ {ROOT.as_uri()}" in Path("lab/pyproject.toml").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["full", "from=sac"], "not an empty folder"),
        (["full/notes", "from=sac"], "not an empty folder"),
        (["lab", "from=tdmcp2"], "Did you mean tdmpc2"),
        (["lab"], "Name one folder and an algorithm"),
        (["2027", "from=sac"], "cannot import one named 2027"),
        (["torch", "from=sac"], "a module named torch already"),
    ],
)
def test_a_mistake_writes_nothing(words, message):
    Path("full").mkdir()
    Path("full/notes").write_text("mine")
    with pytest.raises(UserError, match=message):
        run(["new", *words])
    assert sorted(map(str, Path().rglob("*"))) == ["full", "full/notes"]
