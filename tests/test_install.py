"""voltrl, installed into another environment and run outside the checkout.

In the first test, that environment borrows the dependencies from this one, so nothing is downloaded.
"""

import json
import os
import re
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

from support import ROOT, result, shell

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")]


def succeed(*command):
    done = shell(command, env={name: value for name, value in os.environ.items() if name != "PYTHONPATH"})
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains_on_two_devices_and_with_a_user_s_configs(source, monkeypatch):
    environment, offline = Path("an environnement é").absolute(), ["--no-deps", "--no-index", "--no-build-isolation"]
    succeed(sys.executable, "-m", "venv", "--without-pip", environment)
    python, packages = environment / "bin/python", sysconfig.get_path("purelib", vars={"base": str(environment)})
    Path(packages, "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    if source == "wheel":
        succeed(sys.executable, "-m", "pip", "wheel", "--quiet", *offline, "--wheel-dir=dist", ROOT)
    origin = next(Path("dist").glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    succeed(python, "-m", "pip", "install", "--quiet", "--no-compile", "--ignore-installed", *offline, origin)
    assert succeed(python, "-c", "import voltrl; print(voltrl.__file__)").startswith(packages)
    shutil.copytree(ROOT / "examples", "mes idées/examples")
    monkeypatch.chdir("mes idées")
    train = [environment / "bin/voltrl", "train", "debug=tiny", "trainer.max_steps=3", "trainer.accelerator=cpu"]
    succeed(*train, "experiment=qtransformer", "trainer.devices=2", "run_dir=essai n°1")
    succeed(*train, "experiment=iql", "run_dir=essai n°2", "--config-dir", "examples")
    assert result("essai n°1")["updates"] == result("essai n°2")["updates"] == 3
    commit = json.loads(Path("essai n°1/provenance.json").read_text())["starts"][0]["git"]["voltrl"]
    assert (commit and commit["commit"]) == (
        succeed("git", "-C", ROOT, "rev-parse", "HEAD").strip() if source == "git" else None
    )


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_plain_install_into_an_empty_environment_runs_the_main_command_and_its_advice_works(source):
    """This one downloads the dependencies, at their pinned versions."""
    succeed(sys.executable, "-m", "venv", "empty")
    if source == "wheel":
        succeed(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir=dist", ROOT)
    origin = next(Path("dist").glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    succeed("empty/bin/pip", "install", "--quiet", "--no-compile", "--constraint", ROOT / "constraints.txt", origin)
    train = ["empty/bin/voltrl", "train", "debug=tiny", "trainer.max_steps=3", "env.max_episode_steps=20"]
    succeed(*train, "experiment=qtransformer", "run_dir=hopper")
    assert result("hopper")["env"] == "Hopper-v4"
    refusal = shell([*train, "experiment=tdmpc2", "run_dir=cartpole"]).stderr
    succeed("sh", "-c", re.search("To install it, run: (.+)", refusal)[1])
    succeed(*train, "experiment=tdmpc2", "run_dir=cartpole")
    assert result("cartpole")["updates"] == 3
