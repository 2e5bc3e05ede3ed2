"""Each page's commands run in their order, under `debug=tiny` and with smaller amounts, and its links lead somewhere.

Each command must leave what it promises. A block with no language holds commands. Files that a page takes the
reader to have are stood in for.
"""

import functools
import importlib
import math
import operator
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import voltrl
from scripts.site_links import line_of
from voltrl.cli.main import run

from support import ROOT, read, report_table, result, train

PAGES = {path.stem: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")))}
PROGRAMS = {"voltrl": [], "python src/train.py": ["train"], "python src/eval.py": ["eval"]}
DOWNLOADS = ("hopper-medium-v2", "D4RL/door", "mt30-48M.pt", "cheetah-run-1.pt", "experiment=tdmpc2_mt80")
"""Commands with these need a network, or minutes. tests/data and test_tdmpc2_released.py cover them with stand-ins."""
SMALLER = {
    r"\bsteps=\d+": "steps=400",
    r"env_steps=\d+": "",
    r" episodes=\d+": " episodes=3",
    r"trainer\.devices=\d+": "trainer.devices=2",
    r"seed=\d+(,\d+)+": "seed=1",
    r"hydra/launcher=joblib hydra\.launcher\.n_jobs=2": "",
    r"n_trials=\d+": "n_trials=1",
    r"data\.num_episodes=\d+": "data.num_episodes=1",
    r"data\.(eval_every|capacity)=\d+": "",
}


def blocks(page):
    """Each block's language, the line before it, and its text."""
    found = re.findall(r"([^\n]*)\n+ *```(\w*)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    return [(language, lead, text) for lead, language, text in found]


def commands(text):
    lines = [line.partition("  #")[0].strip() for line in text.replace("\\\n", " ").splitlines()]
    return [line.removeprefix("OMP_NUM_THREADS=1 ") for line in lines]


def stand_in_for(page):
    if page in ("README", "datasets"):
        run(["collect", "policy=random", "env.id=Pendulum-v1", "steps=400", "out=p.hdf5"])
        data = read("p.hdf5")
        np.savez(
            "demos.npz", obs=data.observations, actions=data.actions, rewards=data.rewards, timeouts=data.flags()[1]
        )
    if page == "dreamer":
        pixels = ["env.id=dmc/walker-walk", "env.obs=pixels", "env.image_size=32", "+env.kwargs.fast_rendering=true"]
        run(["collect", "policy=random", *pixels, "steps=20", "out=episodes/0.hdf5"])
    if page == "environments":
        for name, task in {
            "walker": "dmc/walker-walk",
            "cartpole": "dmc/cartpole-swingup",
            "reach": "metaworld/reach",
        }.items():
            folder = train(name, "experiment=sac", f"env.id={task}", "trainer.max_steps=1", "env.max_episode_steps=8")
            shutil.copy(folder / "checkpoints/last.ckpt", f"{name}.ckpt")
    for name in ("examples", "src"):
        Path(name).symlink_to(ROOT / name)


def run_command(line, capsys):
    program = next(program for program in PROGRAMS if line.startswith(program))
    for pattern, smaller in SMALLER.items():
        line = re.sub(pattern, smaller, line)
    words = [*PROGRAMS[program], *shlex.split(line.removeprefix(program))]
    if words[0] == "train" and len(words) > 1:
        words += ["debug=tiny", "trainer.max_steps=2", "trainer.accelerator=cpu", "callbacks.evaluation.episodes=1"]
        words += ["env.max_episode_steps=20"] * bool(re.search(r"dmc/|_paper|mine\.hdf5|video=true", line))
        words += ["trainer.log_every_n_steps=1", "callbacks.evaluation.max_length=10"]
    before = results()
    capsys.readouterr()
    run(words)
    folders = [path.parent for path, _ in results() - before]
    typed = dict(word.lstrip("+").split("=", 1) for word in words if "=" in word)
    if words == ["train"]:
        assert "experiment=NAME" in capsys.readouterr().out
    elif words[0] in ("train", "eval"):
        assert folders
        for folder in folders:
            assert_has_its_result(folder, words[0], typed)
    elif words[0] == "status":
        assert re.search(r"\n[1-9]\d* finished\n", capsys.readouterr().out)
    elif words[0] == "describe":
        assert re.search(r"[1-9]\d* (steps|episodes)", capsys.readouterr().out)
    else:
        assert_has_its_output(words[0], typed)


def results():
    return {(path, path.stat().st_mtime_ns) for path in Path().rglob("result.json")}


def assert_has_its_result(folder, command, typed):
    """A run must also have used each number that was typed."""
    outcome = result(folder)
    assert math.isfinite(outcome["return_mean"])
    assert outcome["env"] == typed.get("env.id", outcome["env"])
    if command == "eval":
        assert outcome["episodes"] == int(typed.get("episodes", outcome["episodes"]))
        return
    assert (outcome["experiment"], outcome["updates"]) == (typed["experiment"], 2)
    config = yaml.safe_load((folder / "config.yaml").read_text(encoding="utf-8"))
    for key, value in typed.items():
        if re.fullmatch(r"\d[\d.e-]*", value) and not key.startswith("hydra"):
            assert float(functools.reduce(operator.getitem, key.split("."), config)) == float(value), key


def assert_has_its_output(command, typed):
    out = Path(typed["out"])
    if command == "collect":
        assert read(typed["out"]).steps == int(typed["steps"])
    elif command == "report":
        runs = len(list(Path(typed["runs"]).rglob("metrics.csv")))
        assert sum(int(row["Seeds"]) for row in report_table("results", out)) == runs
    elif out.suffix == ".pt2":
        assert torch.export.load(out).graph_signature.user_outputs
    else:
        assert out.stat().st_size > 0  # the page's own code runs this ONNX file


def has_commands(page):
    return any(
        line.startswith(tuple(PROGRAMS)) for kind, _, text in blocks(page) if not kind for line in commands(text)
    )


@pytest.mark.parametrize("page", [name for name, path in PAGES.items() if has_commands(path)])
def test_the_commands_run(page, monkeypatch, capsys):
    for name in ("my_envs", "my_encoders", "my_sac"):  # several pages and tests have a module of that name
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setattr(sys, "path", [*sys.path])
    stand_in_for(page)
    before = results()
    for _, lead, text in blocks(PAGES[page]):
        if saved := re.search(r"Save this as `([^`]+)`.*:$", lead):
            Path(saved[1]).write_text(text, encoding="utf-8")
    for language, _, text in blocks(PAGES[page]):
        if language == "python" and page in ("gac", "export", "lightning"):
            exec(text, {"voltrl": voltrl, "observation": [1, 0, 0], "action": [0.5]})
        for line in commands(text) if not language else []:
            if line.startswith(tuple(PROGRAMS)) and not any(name in line for name in DOWNLOADS):
                run_command(line, capsys)
            elif re.fullmatch(r"python \w+\.py", line):
                runpy.run_path(line.split()[1])
    assert results() > before


@pytest.mark.parametrize("page", PAGES)
def test_the_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)]+)\)", PAGES[page].read_text(encoding="utf-8")):
        name, _, anchor = target.partition("#")
        path = PAGES[page].parent / name if name else PAGES[page]
        assert path.exists(), target
        if anchor and path.suffix == ".py":
            assert line_of(path, anchor), target
        elif anchor:
            titles = re.findall(r"^#+ (.+)", path.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], target


def test_the_public_api_is_what_the_packages_export():
    table = PAGES["api"].read_text(encoding="utf-8")
    rows = re.findall(r"^\| `([\w.]+)` \| (.+) \|$", table, re.M)
    assert len(rows) > 20
    for module, names in rows:
        package, listed = importlib.import_module(module), re.findall(r"`([\w.]+)`", names)
        assert all(operator.attrgetter(name)(package) for name in listed)
        assert set(getattr(package, "__all__", ())) <= {name.partition(".")[0] for name in listed}, module
