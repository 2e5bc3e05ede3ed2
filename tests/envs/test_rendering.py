"""Pixels and videos."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from voltrl.cli.main import run
from voltrl.core import EnvConfig
from voltrl.envs import make_envs, rendering
from voltrl.errors import UserError
from voltrl.evaluation.filming import read_mp4

from support import POINT, assert_same_run, differences, learned_state, shell, train, train_until

FIRST = torch.tensor([True])


@pytest.mark.parametrize("name", ["dmc/cartpole-swingup", "Pendulum-v1", "InvertedPendulum-v5", "metaworld/reach"])
def test_pixels_are_a_stack_with_the_newest_last(name):
    with make_envs(EnvConfig(name, obs="pixels", frame_stack=3, image_size=48, action_repeat=8)) as envs:
        first = envs.reset(FIRST, [0])[0].numpy()
        second = envs.step(torch.ones(1, envs.spec.action.size)).observation[0].numpy()
        now = envs.draw(0, 48)
    assert (first.shape, first.dtype) == ((9, 48, 48), np.uint8)
    assert np.array_equal(first, np.tile(first[:3], (3, 1, 1)))
    assert np.array_equal(second, np.concatenate([first[3:], now.transpose(2, 0, 1)]))
    assert not np.array_equal(second[6:], second[:3])


def test_tdmpc2_trains_from_pixels_and_resumes_exactly():
    command = ["experiment=tdmpc2", "env.obs=pixels", "env.image_size=40", "+env.kwargs.fast_rendering=true"]
    command += ["trainer.max_steps=8", "data.num_envs=1", "callbacks.evaluation.episodes=1", "data.warmup_steps=6"]
    train_until(6, "run", *command)
    assert_same_run(train("straight", *command), train("run", *command))


@pytest.mark.parametrize(
    ("variables", "working", "expected"),
    [
        ({}, ["egl", "osmesa"], {"MUJOCO_GL": "egl"}),
        ({}, ["osmesa"], {"MUJOCO_GL": "osmesa"}),
        ({"LOCAL_RANK": "1"}, ["egl", "egl1"], {"MUJOCO_GL": "egl", "MUJOCO_EGL_DEVICE_ID": "1"}),
        ({"LOCAL_RANK": "1"}, ["egl"], {"MUJOCO_GL": "egl"}),
        (
            {"LOCAL_RANK": "1", "CUDA_VISIBLE_DEVICES": "4,6"},
            ["egl6"],
            {"MUJOCO_GL": "egl", "MUJOCO_EGL_DEVICE_ID": "6"},
        ),
        ({"MUJOCO_GL": "osmesa"}, ["egl", "osmesa"], {}),
        ({"MUJOCO_GL": "osmesa"}, ["egl"], "MUJOCO_GL=osmesa does not work"),
        ({}, [], r"Neither EGL nor OSMesa.*\n.*libegl1.*libosmesa6"),
    ],
)
def test_the_back_end_and_device_are_chosen_by_trying_them(variables, working, expected, monkeypatch):
    def probe(_, env, **options):
        return SimpleNamespace(returncode=env["MUJOCO_GL"] + env.get("MUJOCO_EGL_DEVICE_ID", "") not in working)

    monkeypatch.setattr(rendering, "os", SimpleNamespace(environ=dict(variables)))
    monkeypatch.setattr(rendering, "sys", SimpleNamespace(executable="python", platform="linux", modules={}))
    monkeypatch.setattr(rendering, "subprocess", SimpleNamespace(run=probe))
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            rendering._choose_back_end.__wrapped__()
    else:
        rendering._choose_back_end.__wrapped__()
        assert rendering.os.environ == variables | expected


def test_the_back_end_outlasts_the_command_that_chose_it(monkeypatch):
    monkeypatch.setattr(rendering, "_choose_back_end", lambda: {"MUJOCO_GL": "osmesa"})
    monkeypatch.setattr(rendering, "os", SimpleNamespace(environ={}))
    assert rendering.enable_opengl() == "osmesa"
    assert rendering.os.environ == {"MUJOCO_GL": "osmesa"}


def test_state_tasks_load_no_opengl(monkeypatch):
    monkeypatch.delenv("MUJOCO_GL", raising=False)
    script = """
import json, sys
from voltrl.envs.gym import EnvConfig, make_env
for name in ("dmc/cheetah-jump", "metaworld/reach"):
    env = make_env(EnvConfig(name))
    env.reset()
    env.step(env.action_space.sample())
print(json.dumps([name for name in sys.modules if name.startswith("OpenGL")]))
"""
    done = shell([sys.executable, "-c", script])
    assert (json.loads(done.stdout), done.stderr) == ([], "")


def test_videos_go_to_the_folder_and_the_logger_and_leave_training_alone():
    command = ["experiment=sac", "env.max_episode_steps=12", "trainer.max_steps=20"]
    folder = train("run", *command, "video=true", "logger=tensorboard", "callbacks.video.size=64")
    assert differences(learned_state(folder), learned_state(train("plain", *command))) == []
    frames, rate = read_mp4(folder / "media" / "eval-00000020.mp4")
    assert (frames.shape, rate) == ((13, 64, 64, 3), 30)
    assert np.abs(frames[0].astype(int) - frames[-1]).max() > 50
    assert [event.step for event in EventAccumulator(str(folder / "tensorboard")).Reload().Images("eval/video")] == [
        10,
        20,
    ]
    run(["eval", f"ckpt_path={folder}/checkpoints/last.ckpt", "video=true", "episodes=1", "run_dir=evaluated"])
    assert read_mp4(Path("evaluated/media/eval.mp4"))[0].shape == (13, 256, 256, 3)


@pytest.mark.slow
def test_two_ranks_film_each_task_of_a_set_for_wandb():
    settings = ["trainer.max_steps=2", "trainer.devices=2", "logger=wandb", "callbacks.video.size=32"]
    folder = train("run", "experiment=tdmpc2_multitask", "video=true", *settings)
    names = [f"eval-00000002-dmc-{name}.mp4" for name in ("cartpole-swingup", "pendulum-spin", "point_mass-easy")]
    assert sorted(path.name for path in folder.glob("media/*.mp4")) == names
    assert len(list(folder.glob("wandb/offline-run-*/files/**/*.mp4"))) == 3


@pytest.mark.filterwarnings("ignore:.*render_mode")
def test_an_environment_that_cannot_render_is_refused_before_training():
    with pytest.raises(UserError, match="no pixels and no videos"):
        train("run", *POINT, "video=true")
    assert not Path("run").exists()
