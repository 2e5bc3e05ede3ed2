import os
import sys
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import voltrl
from voltrl.checkpoint import save_policy
from voltrl.checkpoint.migrations import FORMAT_VERSION
from voltrl.core.seeding import episode_seed
from voltrl.errors import UserError

from support import result, shell, train


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = train(
        tmp_path_factory.mktemp("run"), "experiment=qtransformer_pendulum", "callbacks.evaluation.episodes=1"
    )
    return folder / "checkpoints" / "last.ckpt"


def test_a_loaded_policy_repeats_the_logged_episode_in_a_plain_gymnasium_loop(checkpoint):
    policy, env = voltrl.load_policy(checkpoint), gym.make("Pendulum-v1")
    for _ in range(2):
        policy.reset()
        observation, total = env.reset(seed=episode_seed(0, "evaluation", 0))[0], 0.0
        for _ in range(200):
            action = policy.act(observation)
            assert env.action_space.contains(action)
            observation, reward, *_ = env.step(action)
            total += reward
        assert total == result(checkpoint.parents[1])["return_mean"]


def test_loading_needs_no_simulator_dataset_or_hydra(checkpoint):
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['gymnasium', 'mujoco', 'hydra', 'omegaconf', 'wandb']));"
        "import voltrl; print(voltrl.load_policy(sys.argv[1]).act([1, 0, 0]).shape)"
    )
    done = shell([sys.executable, "-c", code, checkpoint], env={**os.environ, "VOLTRL_DATA_DIR": "nowhere"})
    assert (done.stdout, done.stderr) == ("(1,)\n", "")


def test_a_policy_file_acts_like_its_checkpoint(checkpoint):
    save_policy(checkpoint, "policy.ckpt")
    observations = np.random.default_rng(0).normal(size=(20, 3))
    assert np.array_equal(*(voltrl.load_policy(path).act(observations) for path in (checkpoint, "policy.ckpt")))
    assert Path("policy.ckpt").stat().st_size < checkpoint.stat().st_size / 2


@pytest.mark.parametrize("observation", [np.zeros(4), np.zeros((2, 2, 3)), {"a": 1}, (np.zeros(3), {})])
def test_a_wrong_observation_is_refused(checkpoint, observation):
    with pytest.raises(UserError, match=r"observations \[3\]"):
        voltrl.load_policy(checkpoint).act(observation)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("code-ran",)


def edit_header(**changes):
    def write(source, path):
        content = torch.load(source)
        torch.save({**content, "voltrl": {**content["voltrl"], **changes}}, path)

    return write


def flip_a_bit(source, path):
    content = bytearray(source.read_bytes())
    with zipfile.ZipFile(source) as archive:  # a bit of the padding between its members would do no harm
        largest = max(map(archive.read, archive.namelist()), key=len)
    content[content.index(largest) + len(largest) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda source, path: None, "no checkpoint at"),
        (lambda source, path: path.mkdir(), "is a folder"),
        (lambda source, path: path.write_text("hello"), "damaged"),
        (lambda source, path: path.write_bytes(source.read_bytes()[:-100]), "damaged"),
        (flip_a_bit, "damaged"),
        (lambda source, path: torch.save({"state_dict": {}}, path), "not a voltrl checkpoint"),
        (lambda source, path: torch.save(torch.ones(1), path), "not a voltrl checkpoint"),
        (lambda source, path: torch.save({"voltrl": MakesAFolder()}, path), "pickled Python objects"),
        (edit_header(format=FORMAT_VERSION + 1), "newer release"),
        (edit_header(algorithm="os.mkdir"), "not a voltrl algorithm"),
        (edit_header(algorithm="my_lab.Agent"), "my_lab.Agent.*PYTHONPATH"),
    ],
)
def test_unusable_checkpoints_say_why_and_run_no_code(checkpoint, write, message):
    write(checkpoint, Path("bad.ckpt"))
    with pytest.raises(UserError, match=message):
        voltrl.load_policy("bad.ckpt")
    assert not Path("code-ran").exists()
