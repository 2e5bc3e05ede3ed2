"""What random and constant actions score, in `result.json` and on the screen."""

import sys
from pathlib import Path

import pytest

from voltrl.cli.main import run
from voltrl.core import EnvConfig, Spec
from voltrl.core.spaces import Box, Discrete
from voltrl.errors import UserError
from voltrl.evaluation import baselines
from voltrl.evaluation.baselines import baselines_for, constant_actions, measure_baselines

from support import POINT, result, train

BANDIT, ASKED = EnvConfig("toy_envs:Bandit-v0"), ["baseline_seconds=60"]
OWN = """
import gymnasium, toy_envs
class Own(toy_envs.Bandit):
    def step(self, action):
        {}
        return self.reset()[0], float(action[0]), True, False, {{}}
"""


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VOLTRL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.syspath_prepend(tmp_path)


def own_task(line):
    Path("own_task.py").write_text(OWN.format(line))
    sys.modules.pop("own_task", None)
    return EnvConfig("own_task:Own", max_episode_steps=1)


def test_the_best_constant_action_is_found_and_given_in_the_task_s_units():
    found = measure_baselines(BANDIT, 200)
    assert (found["constant"]["action"], found["constant"]["return_mean"]) == ([3.0], 1.0)
    assert found["random"]["return_mean"] == pytest.approx(1 - 7 / 3, abs=0.5)  # E (U(0, 4) − 3)² is 7/3


def test_a_constant_action_never_takes_a_masked_choice():
    constant = measure_baselines(EnvConfig("rich_envs:Gripper-v0"), 4)["constant"]  # its step() would refuse one
    assert len(constant["action"]) == 4
    assert constant["action"][-1] in (1, 2, 3)


@pytest.mark.parametrize(
    ("action", "count"), [(Discrete(18), 18), (Discrete(500), 32), (Box.unit(2), 9), (Box.unit(38), 16)]
)
def test_the_search_is_bounded_and_includes_doing_nothing(action, count):
    tried = constant_actions(Spec(Box((1,)), action))
    assert len(set(tried)) == count
    assert not any(tried[0])


def test_each_task_of_a_set_has_its_own_constant_action():
    found = measure_baselines(EnvConfig("both", tasks=["toy_envs:Bandit-v0", "toy_envs:Point-v0"]), 2)
    bandit, point = (task["constant"] for task in found["tasks"].values())
    assert bandit["action"] == [3.0] != point["action"]
    assert found["constant"]["return_mean"] == pytest.approx((1 + point["return_mean"]) / 2)


def test_a_task_is_measured_once_until_its_code_changes(capsys):
    first = baselines_for(own_task("pass"), 2, None, 60)
    assert baselines_for(EnvConfig("own_task:Own", max_episode_steps=1), 2, None, 60) == first
    assert capsys.readouterr().out.count("Playing") == 1
    changed = baselines_for(own_task("action = 4 - action"), 2, None, 60)
    assert (first["constant"]["action"], changed["constant"]["action"]) == ([4.0], [0.0])


def test_a_damaged_cache_is_measured_again():
    first = baselines_for(BANDIT, 2, None, 60)
    (file,) = Path("cache/baselines").iterdir()
    file.write_text("[")
    assert baselines_for(BANDIT, 2, None, 60) == first


def test_a_slow_task_is_given_up_once_and_tried_again_with_more_time(capsys):
    assert [baselines_for(BANDIT, 2, None, 1e-9) for _ in range(2)] == [None, None]
    said = capsys.readouterr().out
    assert (said.count("Playing"), said.count("larger baseline_seconds")) == (1, 2)
    assert baselines_for(BANDIT, 2, None, 60)["constant"]["return_mean"] == 1


def test_a_simulator_that_fails_gives_a_warning(capsys):
    assert baselines_for(own_task("assert action[0] < 4, 'the motor burns'"), 2, None, 60) is None
    assert "the motor burns" in capsys.readouterr().out


def test_train_and_eval_write_and_print_them(capsys):
    train("run", *POINT, *ASKED)
    found = result("run")["baselines"]
    assert found == measure_baselines(EnvConfig("toy_envs:Point-v0"), 2)
    assert f"a random policy returns {found['random']['return_mean']:.1f}" in capsys.readouterr().out
    run(["eval", "ckpt_path=run/checkpoints/last.ckpt", "run_dir=doubled", "+env.kwargs.reward_scale=2", *ASKED])
    doubled = result("doubled")["baselines"]["constant"]["return_mean"]
    assert doubled == pytest.approx(2 * found["constant"]["return_mean"])
    run(["eval", "ckpt_path=run/checkpoints/last.ckpt", "run_dir=unasked"])  # the run's own wish does not count
    assert result("unasked")["baselines"] is None


@pytest.mark.parametrize(
    ("env", "is_known"),
    [
        *((EnvConfig(name), True) for name in ("Pendulum-v1", "dmc/walker-walk", "procgen/maze", "voltrl/Reach-v0")),
        (EnvConfig("Pendulum-v1", wrappers=[{"entry_point": "gymnasium.wrappers:ClipAction"}]), True),
        (EnvConfig("Pendulum-v1", wrappers=[{"entry_point": "user_envs:Centered"}]), False),
        (EnvConfig("Arm-v0", entry_point="toy_envs:Point"), False),
        (EnvConfig("both", tasks=["Pendulum-v1", "toy_envs:Point-v0"]), False),
        *((EnvConfig(name), False) for name in ("toy_envs:Point-v0", "toy_envs:Point", "batched_envs:OneTorchRL")),
    ],
)
def test_only_a_known_simulator_gets_full_force_unasked(env, is_known, monkeypatch, capsys):
    monkeypatch.setattr(baselines, "measure_baselines", lambda *_: {"played": True})
    assert baselines_for(env, 2, None, None) == ({"played": True} if is_known else None)
    assert ("give baseline_seconds=60" in capsys.readouterr().out) != is_known


def test_the_result_is_kept_if_the_run_is_stopped_meanwhile(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(baselines, "measure_baselines", interrupt)
    with pytest.raises((KeyboardInterrupt, SystemExit)):
        train("run", *POINT, "baseline_seconds=60")
    assert (result("run")["updates"], result("run")["baselines"]) == (30, None)


def test_a_negative_time_is_refused_before_training():
    with pytest.raises(UserError, match="baseline_seconds"):
        train("run", *POINT, "baseline_seconds=-1")
    assert not Path("run").exists()
