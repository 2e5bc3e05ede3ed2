from pathlib import Path

import pytest
import yaml

from voltrl.cli.main import run
from voltrl.errors import UserError

from support import result

RECIPE = """# @package _global_
# Une expérience à moi
defaults:
  - sac
  - _self_
env:
  id: toy_envs:Point-v0
my_width: 8
env_steps: 2.4e1
model:
  width: ${my_width}
data:
  warmup_steps: 2e1
  capacity: 1e6
"""


def train_on(text, *words, encoding="utf-8"):
    path = Path("mes réglages/experiment/mine.yaml")
    path.parent.mkdir(parents=True)
    path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    run(["train", *words, "--config-dir", "mes réglages", "run_dir=un résultat", "trainer.accelerator=cpu"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(encoding, capsys):
    train_on(RECIPE, "experiment=mine", encoding=encoding)
    assert (result("un résultat")["env_steps"], result("un résultat")["updates"]) == (24, 4)
    assert yaml.safe_load(Path("un résultat/config.yaml").read_text())["model"]["width"] == 8
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("env_steps:", "env_step:", "no setting env_step. Did you mean env_steps"),
        ("model:", "modle:", "no setting modle. Did you mean model"),
        ("  width:", "  widht:", "no setting model.widht. Did you mean model.width"),
        ("data:", "callbacks:\n  evaluaton:\n    episodes: 1\ndata:", "no setting callbacks.evaluaton"),
        ("data:", "trainer:\n  max_step: 5\ndata:", "no setting trainer.max_step"),
        ("  capacity:", "  warmup_steps:", r"mine\.yaml, line 14: found duplicate key warmup_steps"),
        ("# @package _global_\n", "", "first line must be: # @package _global_"),
        ("1e6", "1.5", "data.capacity=1.5 is not valid"),
    ],
)
def test_a_mistake_is_named(old, new, message):
    with pytest.raises(UserError, match=message):
        train_on(RECIPE.replace(old, new), "experiment=mine")


def test_an_unused_key_is_pointed_out_and_the_user_s_experiments_are_listed(capsys):
    with pytest.raises(UserError, match="Set env_steps"):
        train_on(RECIPE + "remark: 1\n", "experiment=mine", "data.env_steps=5")
    assert "nothing uses the setting remark" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"(?s)Did you mean mine.*Une expérience à moi"):
        run(["train", "--config-dir=mes réglages", "experiment=mien"])


def test_a_section_with_nothing_under_it_changes_nothing():
    empty = "data:\ntrainer:\n  # devices: 2\ncallbacks:\n  evaluation:\n"
    train_on(RECIPE.partition("data:")[0] + empty, "experiment=mine", "data.warmup_steps=20")
    assert (result("un résultat")["updates"], result("un résultat")["episodes"]) == (4, 10)


@pytest.mark.parametrize(
    ("line", "words", "message"),
    [
        ("data: null", [], "data is a group of settings"),
        ("lr: 0.1", [], "no setting lr. Did you mean model.lr"),
        ("", ["+max_steps=5"], "Did you mean trainer.max_steps"),
        ("", ["hydra.run.dir=chosen"], "hydra.run.dir does not apply here. Set run_dir"),
        ("hydra: {run: {dir: chosen}}", [], "hydra.run.dir=chosen does not apply here. Set run_dir"),
    ],
)
def test_a_setting_that_would_have_no_effect_is_refused(line, words, message):
    with pytest.raises(UserError, match=message):
        train_on(RECIPE.partition("data:")[0] + line, "experiment=mine", *words)


def test_a_byte_order_mark_is_named_in_a_file_that_hydra_reads_itself():
    Path("theirs/experiment").mkdir(parents=True)
    Path("theirs/experiment/mine.yaml").write_text("# @package _global_\ndefaults: [sac, _self_]\nseed: 5", "utf-8-sig")
    with pytest.raises(UserError, match="byte-order mark"):
        run(["train", "hydra.searchpath=[file://theirs]", "experiment=mine", "debug=tiny"])
