"""Each `env` setting has its effect, or says that it has none."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from voltrl.checkpoint.format import write_tensors
from voltrl.checkpoint.migrations import upgrade_env
from voltrl.cli.main import run
from voltrl.core import Box, EnvConfig
from voltrl.envs import env_spec, make_envs
from voltrl.envs.scores import normalized_score
from voltrl.envs.task_sets import tasks_of
from voltrl.errors import UserError

from support import last_checkpoint, metrics, result, train
from user_envs import Scripted

ONE = torch.tensor([True])


def first_observation(space, observation, **settings):
    with make_envs(replace(EnvConfig.of(partial(Scripted, space, observation)), **settings)) as envs:
        return envs.reset(ONE, [0])[0].numpy()


def test_a_frame_stack_joins_the_latest_observations_of_each_part():
    with make_envs(EnvConfig("toy_envs:Counting-v0", {"observations": "dict"}, frame_stack=3)) as envs:
        assert envs.reset(ONE, [0])["pair"][0, 1::2].tolist() == [0, 0, 0]
        seen = envs.step(torch.zeros(1, 2)).observation
        assert seen["pair"][0, 1::2].tolist() == [0, 0, 1]
        assert seen["more"]["count"].view(3, 50).argmax(1).tolist() == [0, 0, 1]
        assert seen["more"]["image"][0, ::2, 0].tolist() == [0, 0, 1]
        assert envs.reset(ONE, [1])["pair"][0, 1::2].tolist() == [0, 0, 0]


def test_an_environment_s_own_image_is_resized_and_stacked_with_its_channels_first():
    with make_envs(EnvConfig("toy_envs:Lamp-v0", {"side": 40}, image_size=16, frame_stack=2)) as envs:
        envs.reset(ONE, [0])
        image = envs.step(torch.zeros(1, 1)).observation["image"][0]
    assert envs.spec.observation["image"] == Box((6, 16, 16), "uint8")
    assert image[:, 5, 5].tolist() == [0, 0, 0, 10, 10, 10]


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [((40, 60, 3), 0, "uint8"), ((3, 40, 60), 1, "float32"), ((40, 60), 0, "float64"), ((4, 40, 60, 1), 1, "uint8")],
)
def test_resizing_keeps_an_image_s_layout_and_content(shape, axis, dtype):
    image = np.zeros(shape, dtype)
    np.moveaxis(image, axis, 0)[:20] = 200  # the upper half
    small = first_observation(spaces.Box(0, 255, shape, dtype), image, image_size=20)
    assert small.shape == (*shape[:axis], 20, 20, *shape[axis + 2 :])
    assert np.moveaxis(small, axis, 0)[:9] == pytest.approx(200)
    assert np.moveaxis(small, axis, 0)[11:] == pytest.approx(0)


def test_dreamer_trains_on_an_image_that_is_resized():
    task = ("experiment=dreamer", "env.id=toy_envs:Lamp-v0", "+env.kwargs.side=21", "trainer.max_steps=1")
    assert result(train("run", *task, "env.image_size=64"))["updates"] == 1


def test_an_image_size_without_an_image_is_mentioned_once(capsys):
    train("run", "experiment=sac", "env.image_size=64", "trainer.max_steps=1")
    assert capsys.readouterr().out.count("env.image_size=64 has no effect") == 1


def test_a_setting_without_an_environment_is_mentioned(capsys):
    train("run", "experiment=qtransformer_pendulum", "env.id=null", "env.workers=2", "trainer.max_steps=1")
    assert capsys.readouterr().out.count("so env.workers has no effect") == 1


class Strict(gym.Wrapper):
    def __init__(self, env, pair):
        super().__init__(env)
        self.observation_space = spaces.Box(0, 1, pair + (1,))  # noqa: RUF005


@pytest.mark.parametrize(
    ("wrapper", "kwargs", "shape"),
    [
        ("gymnasium.wrappers:ResizeObservation", {"shape": [8, 9]}, (8, 9, 3)),
        ("gymnasium.wrappers:ReshapeObservation", {"shape": [400, 3]}, (400, 3)),
        ("tests.envs.test_settings:Strict", {"pair": [2, 3]}, (2, 3, 1)),
    ],
)
def test_a_wrapper_that_wants_a_tuple_takes_a_list(wrapper, kwargs, shape):
    images = EnvConfig.of(partial(Scripted, spaces.Box(0, 255, (20, 20, 3), np.uint8), None))
    assert env_spec(replace(images, wrappers=[{"entry_point": wrapper, "kwargs": kwargs}])).observation.shape == shape


def test_a_task_set_passes_its_settings_on():
    tasks = [{"id": "Pendulum-v1", "kwargs": {"g": 3}}, "toy_envs:Point-v0"]
    config = EnvConfig("set", tasks=tasks, frame_stack=2, reference_returns=(0, 1), kwargs={"extra": 1})
    assert [(task.kwargs, task.reference_returns) for task in tasks_of(config)] == [
        ({"g": 3, "extra": 1}, (0, 1)),
        ({"extra": 1}, (0, 1)),
    ]
    assert env_spec(replace(config, kwargs={})).observation.shape == (6,)


def test_tdmpc2_stacks_only_pixels():
    assert (
        last_checkpoint(train("run", "experiment=tdmpc2", "trainer.max_steps=1"))["run"]["env"]["frame_stack"] is None
    )


def test_what_the_first_release_ignored_stays_ignored_in_what_it_stored():
    settings = ("experiment=sac", "env.id=toy_envs:Point-v0")
    checkpoint = last_checkpoint(train("run", *settings, "trainer.max_steps=4"))
    for env in (checkpoint["run"]["env"], checkpoint["run"]["config"]["env"]):
        del env["workers"]
        env["frame_stack"] = 3
    checkpoint["voltrl"]["format"] = 1
    del checkpoint["run"]["config"]["stored"]
    write_tensors(Path("run/checkpoints/last.ckpt"), checkpoint)
    run(["eval", "ckpt_path=run/checkpoints/last.ckpt", "run_dir=again", "seed=0"])
    assert result("again")["returns"] == result("run")["returns"]
    run(["collect", "ckpt_path=run/checkpoints/last.ckpt", "steps=10", "out=steps.hdf5"])
    assert result(train("run", *settings, "trainer.max_steps=8"))["updates"] == 8
    with pytest.raises(UserError, match=r"env.frame_stack is 2, but was null"):
        train("run", *settings, "trainer.max_steps=10", "env.frame_stack=2")
    pixels = {"id": "A-v0", "obs": "pixels", "frame_stack": 3}
    old_set = {"id": "set", "tasks": [{"id": "A-v0", "frame_stack": 3}], "kwargs": {"g": 1}, "wrappers": [{}]}
    for env in (pixels, old_set):
        upgrade_env(env)
    assert (pixels["frame_stack"], tasks_of(EnvConfig(**old_set))) == (3, [EnvConfig("A-v0")])


@pytest.mark.parametrize("workers", [0, 2])
def test_the_numbers_in_info_are_logged_and_can_be_monitored(workers):
    monitor = ("callbacks.checkpoints.monitor=eval/info/push", "callbacks.checkpoints.mode=min")
    train("run", "experiment=sac", "env.id=user_envs:Reporting-v0", f"env.workers={workers}", *monitor)
    expected = {"success": 1, "info/distance": 1, "info/distance/per_step": 2, "info/costs/effort": 0.5}
    expected |= {"info/early": 7, "info/early/per_step": 7, "info/is_success/per_step": 1 / 3}
    logged = {name: float(value) for row in metrics("run") for name, value in row.items()}
    for prefix in ("collect", "eval"):
        assert {name: logged[f"{prefix}/{name}"] for name in expected} == pytest.approx(expected)
    assert not any(name.endswith(("name", "joints", "gap")) for name in logged)
    pushes = [float(row["eval/info/push"]) for row in metrics("run") if "eval/info/push" in row]
    assert min(pushes) < max(pushes)
    assert last_checkpoint("run")["run"]["best"]["score"] == pytest.approx(min(pushes))
    assert result("run")["info"]["distance"] == 1


def test_the_pen_has_a_score_only_at_d4rl_s_time_limit():
    assert normalized_score(3076.83, EnvConfig("AdroitHandPen-v1")) is None
    assert normalized_score(3076.83, EnvConfig("AdroitHandPen-v1", max_episode_steps=100)) == pytest.approx(
        100, abs=0.01
    )
