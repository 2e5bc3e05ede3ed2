"""`benchmarks/claims.py` and the data behind its rows. tests/test_learning.py trains the rows themselves."""

import importlib
import inspect
import json
import re
from pathlib import Path

import numpy as np
import pytest

from voltrl.algorithms.qtransformer import QTransformer
from voltrl.core import EnvConfig
from voltrl.envs.tasks.crossing import START
from voltrl.evaluation.baselines import measure_baselines
from voltrl.system.arguments import defaults_of

from support import ROOT, last_checkpoint, read, train


@pytest.fixture
def claims(monkeypatch):
    """The script, with two made-up claims beside its own."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    script, kind = importlib.import_module("claims"), importlib.import_module("claim_rows").Claim
    for name, measure in {
        "rising": lambda trial: {"method": trial.seed, "control": 0.5, "more": 7},
        "bad": lambda trial: trial.evaluate("method", Path("missing.ckpt")),
    }.items():
        monkeypatch.setitem(script.CLAIMS, name, kind(measure, lambda seed: seed["method"] > seed["control"], "", ""))
    return script


@pytest.mark.parametrize(("seeds", "holds"), [([1, 2], True), ([0, 1], False)])
def test_a_claim_holds_only_if_it_does_for_every_seed(claims, seeds, holds):
    assert claims.main(["--seeds", ",".join(map(str, seeds)), "--json", "out/claims.json", "ris*"]) == (not holds)
    (row,) = json.loads(Path("out/claims.json").read_text())
    assert (row["name"], row["method"], row["control"], row["holds"]) == ("rising", seeds, [0.5, 0.5], holds)
    assert row["details"] == {"more": [7, 7]}


def test_a_command_that_fails_is_shown_and_stops_no_other_row(claims, capsys):
    with pytest.raises(SystemExit, match="2"):
        claims.main(["--seeds", "1", "--json", "claims.json", "--runs", "a, b", "bad", "rising"])
    assert "There is no checkpoint at missing.ckpt" in capsys.readouterr().err
    assert [row["name"] for row in json.loads(Path("claims.json").read_text())] == ["rising"]


@pytest.mark.parametrize("arguments", [["stiching"], ["--seeds", "0,0"], ["--seeds", "a"], ["--jobs", "0"]])
def test_a_mistake_is_refused_before_any_run(claims, arguments):
    with pytest.raises(SystemExit, match="2"):
        claims.main(arguments)


def test_the_manual_shows_each_setting_in_which_a_claim_leaves_its_recipe(claims):
    text = (ROOT / "docs/results.md").read_text(encoding="utf-8")
    for name in claims.CLAIMS.keys() - {"rising", "bad"}:
        rows = "".join(re.findall(rf"^\| `{name}` \|.*\n(?:\| \|.*\n)*", text, re.MULTILINE))
        source = inspect.getsource(claims.CLAIMS[name].measure)
        settings = re.findall(r'"([+~]?(?:experiment=|(?:env|model|data|trainer)\.)[^"{]*)"', source)
        assert settings, name
        assert set(settings) <= set(re.split(r"[\s`']", rows)), name


def test_no_logged_episode_and_no_blind_policy_gets_from_the_start_to_the_goal():
    data = read("crossing-scripted-local")
    is_from_start = np.abs(data.observations[data.first_steps] - START).max(1) < 0.4
    assert 0.6 < is_from_start.mean() < 0.9
    assert data.returns[is_from_start].max() == 0
    assert data.returns[~is_from_start].mean() > 0.9
    blind = measure_baselines(EnvConfig("voltrl/Crossing-v0"), 100)
    assert max(blind["constant"]["success"], blind["random"]["success"]) < 0.1


def test_the_hopper_data_has_many_early_falls_and_some_long_episodes():
    returns = read("hopper-mixed-local", generated_steps=10_000).returns
    assert np.median(returns) < 400
    assert returns.max() > 800


def test_the_settings_for_that_data_do_not_reach_another_dataset():
    def arguments(folder, *overrides):
        run = train(folder, "experiment=qtransformer", "trainer.max_steps=1", "callbacks.evaluation=null", *overrides)
        return last_checkpoint(run)["voltrl"]["arguments"]

    own, other = arguments("own"), arguments("other", "data.dataset=pendulum-random-local")
    changed = {key: other[key] for key in own if own[key] != other[key]}
    assert "n_step" in changed
    assert changed.items() <= defaults_of(QTransformer).items()
