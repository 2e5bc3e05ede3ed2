"""`--help` explains every setting, and the manual and the error messages name only settings that exist."""

import functools
import re
from contextlib import suppress
from pathlib import Path

import pytest

from scripts.site_reference import settings
from voltrl.cli.config.compose import CONFIGS
from voltrl.cli.config.help import described_arguments
from voltrl.cli.main import COMMANDS, run
from voltrl.errors import UserError

from support import ROOT, train

MINE = '''
from voltrl.algorithms.sac import SAC

class Mine(SAC):
    """Mine.

    Args:
        cost: What an action
            costs.
        lr (float): My own rate.
    """

    def __init__(self, spec, *, cost=0.5, **settings):
        super().__init__(spec, **settings)
'''


@functools.cache
def every_setting():
    """The recipes that are named after a model have every class, apart from the DataModules of the four added here."""
    models = [path.stem for path in CONFIGS.glob("model/*.yaml") if (CONFIGS / "experiment" / path.name).exists()]
    names = [*models, "qtransformer_finetune", "iql_finetune", "tdmpc2_multitask", "tdmpc2_paper"]
    lines = [*(("train", f"experiment={name}") for name in names), ("train", "logger=wandb"), *zip(COMMANDS)]
    return [row for line in lines for rows in settings(*line).values() for row in rows]


def test_every_setting_has_a_meaning():
    assert {"model.conservative_weight", "+data.burst", "env.id", "out"} <= {row.key for row in every_setting()}
    assert {row.key for row in every_setting() if not row.meaning} == set()


def test_the_manual_and_the_messages_name_only_settings_that_exist():
    known = {row.key.lstrip("+") for row in every_setting()}
    files = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md"), *(ROOT / "src").rglob("*.py")]
    pattern = r"(?<![\w./])((?:model|data|env|callbacks\.\w+)\.\w+)=[^=]"
    named = {key for path in files for key in re.findall(pattern, path.read_text(encoding="utf-8"))}
    assert len(named) > 60
    examples = ("model.NAME", "model.action_cost", "model.mix", "callbacks.stop.")
    assert {key for key in named - known if not key.startswith(examples)} == set()


def test_help_shows_the_values_of_the_command_and_a_user_s_own_arguments(capsys):
    Path("my_helped.py").write_text(MINE)
    run(["train", "experiment=sac", "model._target_=my_helped.Mine", "model.discount=0.5", "--help"])
    shown = capsys.readouterr().out
    for line in (r"model.discount=0.5 +γ", r"\+model.cost=0.5 +What an action costs\.", r"model.lr=0.001 +My own rate"):
        assert re.search(rf"^  {line}", shown, re.M), line
    assert not Path("runs").exists()


@pytest.mark.parametrize("command", COMMANDS)
def test_what_help_shows_can_be_typed_back(command):
    recipe = ["experiment=qtransformer_finetune"] * (command == "train")
    rows = [row for rows in settings(command, *recipe).values() for row in rows if row.key != "experiment"]
    again = settings(command, *recipe, *(f"{key}={value}" for key, value, _ in rows))
    values = {row.key.lstrip("+"): row.value for rows in again.values() for row in rows}
    assert [key for key, value, _ in rows if values[key.lstrip("+")] != value] == []


def test_one_line_of_a_docstring_can_describe_several_arguments():
    def function():
        """Args are below.

        Args:
            width, layers: The size: in units.

        Returns:
            nothing: At all.
        """

    assert described_arguments(function) == dict.fromkeys(["width", "layers"], "The size: in units.")


OTHER_VALUES = {
    **{"data.n_step": 2, "data.prioritized": "true", "data.updates_per_step": 0.5, "data.aux_every": 2},
    **{"model.recurrent": "true", "model.random_shift": 1, "env.num_levels": 5, "env_steps": 2000},
}
PENDULUM, LOGGED = "env.id=Pendulum-v1", "data.dataset=pendulum-random-local"


@pytest.mark.parametrize(
    "recipe",
    [
        *(f"{name} {PENDULUM}" for name in ("sac", "tdmpc2", "dreamer", "gac", "ppo", "dcpg")),
        *(
            f"{name} {LOGGED}"
            for name in ("qtransformer", "qtransformer_finetune", "iql_finetune", "bc", "dreamer_offline")
        ),
    ],
)
def test_a_setting_is_listed_if_and_only_if_the_experiment_accepts_it(recipe, capsys):
    words = [*f"experiment={recipe}".split(), "trainer.max_steps=2", "callbacks.evaluation.max_length=2"]
    run(["train", *words, "--help"])
    listed = set(re.findall(r"^  \+?([\w.]+)=", capsys.readouterr().out, re.M))
    accepted = set()
    for key, value in OTHER_VALUES.items():
        with suppress(UserError):
            train(key, *words, f"++{key}={value}")
            accepted.add(key)
    assert accepted == listed & OTHER_VALUES.keys()
