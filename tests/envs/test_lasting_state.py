"""State that lasts from one episode to the next is saved, and evaluation uses the statistics of training."""

import re
from collections import Counter, deque
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import voltrl
from voltrl.algorithms.sac import SAC
from voltrl.checkpoint import save_policy
from voltrl.checkpoint.format import read_tensors, write_tensors
from voltrl.cli.main import run
from voltrl.core import EnvConfig
from voltrl.core.policy import RandomPolicy
from voltrl.core.seeding import episode_seed
from voltrl.data import ReplayDataModule
from voltrl.envs import freeze, make_envs
from voltrl.envs.state.storable import restored, storable
from voltrl.errors import UserError
from voltrl.evaluation import evaluate

from support import assert_same_run, last_checkpoint, metrics, quiet_trainer, replay_rows, result, train, train_until
from toy_envs import Point
from user_envs import Centered, Normalizing

POINT, NORMALIZE = "env.id=toy_envs:Point-v0", "gymnasium.wrappers:NormalizeObservation"


def wrappers(*names):
    return "env.wrappers=[" + ",".join(f"{{entry_point:'{name}'}}" for name in names) + "]"


def first_return(act, env, seed=0):
    """Play the first episode of an evaluation, as a user would."""
    observation, total, is_over = env.reset(seed=episode_seed(seed, "evaluation", 0))[0], 0, False
    while not is_over:
        observation, reward, *flags, _ = env.step(act(observation))
        total, is_over = total + reward, any(flags)
    return total


@pytest.mark.parametrize(
    "settings",
    [
        ("experiment=sac", POINT, wrappers(NORMALIZE), "env.max_episode_steps=10"),
        ("experiment=ppo", POINT, wrappers(NORMALIZE, "gymnasium.wrappers:NormalizeReward"), "env.workers=2"),
        ("experiment=sac", POINT, wrappers("gymnasium.wrappers:MaxAndSkipObservation"), "data.num_envs=3"),
        ("experiment=sac", POINT, wrappers("user_envs:Centered"), "env.frame_stack=2"),
        ("experiment=sac", "env.id=user_envs:Curriculum-v0", "env.max_episode_steps=7"),
        ("experiment=sac", "env.id=user_envs:Late-v0", "env.max_episode_steps=7"),
        ("experiment=sac", "env.id=user_envs:Stubborn-v0", "env.max_episode_steps=7"),
    ],
    ids=["observations", "rewards", "max and skip", "a user's wrapper", "a curriculum", "late draws", "own generator"],
)
def test_a_resumed_run_has_the_same_bits(settings, capsys):
    settings = (*settings, "trainer.max_steps=24")
    for update in (10, 13):  # at an episode's end, and within one
        train_until(update, "stopped", *settings)
    assert_same_run(train("stopped", *settings), train("whole", *settings))
    assert "Warning" not in (said := capsys.readouterr().out)
    assert "bit-identical" not in said


@pytest.mark.parametrize("update", [10, 13])
def test_a_count_that_is_not_saved_is_named(update, capsys):
    settings = ("experiment=sac", "env.id=user_envs:Forgetful-v0", "env.max_episode_steps=10", "trainer.max_steps=20")
    train_until(update, "run", *settings)
    train("run", *settings)
    said = capsys.readouterr().out
    assert re.search(r"does not hold: .*Forgetful.episodes was \d and is now 1", said)
    assert "state_dict and load_state_dict" in said


def test_another_number_of_ranks_keeps_each_environment_s_state():
    settings = ("experiment=sac", "env.id=user_envs:Curriculum-v0", "env.max_episode_steps=2", "data.num_envs=2")

    def episodes():
        ranks = last_checkpoint("run")["SACDataModule"]["ranks"]
        return [
            restored(copy["now"])["Curriculum"]["episodes"]
            for rank in ranks
            for copy in rank["collector"]["envs"]["copies"]
        ]

    train("run", *settings, "trainer.max_steps=10", "trainer.devices=2")
    before = episodes()
    train("run", *settings, "trainer.max_steps=12")
    assert min(before) > 3
    assert episodes() == [count + 1 for count in before]


def test_the_statistics_are_those_of_all_the_observations_of_training():
    settings = ("experiment=sac", "env.id=toy_envs:Counting-v0", "data.num_envs=3", "trainer.max_steps=10")
    raw = replay_rows(train("raw", *settings))[0]["observation"]  # Counting does not depend on the actions
    moments = voltrl.load_policy(train("run", *settings, wrappers(NORMALIZE)) / "checkpoints/last.ckpt").spec.statistics
    np.testing.assert_allclose(moments["observation"]["mean"], raw.mean(0), rtol=1e-3)
    np.testing.assert_allclose(moments["observation"]["scale"], raw.std(0), rtol=1e-3)


@pytest.mark.parametrize("stack", [1, 3])
def test_evaluation_a_loaded_policy_and_an_export_all_use_them_frozen(stack):
    scaled = wrappers(NORMALIZE, "gymnasium.wrappers:NormalizeReward")
    train("run", "experiment=sac", POINT, scaled, f"env.frame_stack={stack}", "data.num_envs=2")
    logged, path = result("run")["returns"], "run/checkpoints/last.ckpt"
    run(["eval", f"ckpt_path={path}", "run_dir=again", "seed=0", "env.workers=2"])
    assert result("again")["returns"] == logged
    run(["export", f"ckpt_path={path}", "out=policy.pt2"])
    exported, _ = torch.export.load("policy.pt2").module(), save_policy(path, "policy.ckpt")
    env = gym.wrappers.FlattenObservation(gym.wrappers.FrameStackObservation(gym.make("Point-v0"), stack))
    assert first_return(voltrl.load_policy("policy.ckpt").act, env) == pytest.approx(logged[0], abs=1e-4)
    assert first_return(lambda seen: exported(torch.tensor(seen[None]))[0][0].numpy(), env) == pytest.approx(
        logged[0], abs=1e-4
    )
    (unaware := voltrl.load_policy(path)).spec.set_statistics({})
    assert first_return(unaware.act, env) != pytest.approx(logged[0], abs=1e-3)


@pytest.mark.parametrize("kind", [Centered, Normalizing])
def test_a_user_s_normaliser_is_frozen_in_evaluation_and_named_by_load_policy(kind, capsys):
    train("run", "experiment=sac", POINT, wrappers(f"user_envs:{kind.__name__}"))
    policy, env = voltrl.load_policy("run/checkpoints/last.ckpt"), kind(gym.make("Point-v0"))
    assert f"trained behind {kind.__name__}" in capsys.readouterr().out
    freeze(env, policy.spec.statistics)
    trained = env.count
    assert first_return(policy.act, env) == pytest.approx(result("run")["returns"][0], abs=1e-5)
    assert trained > 20
    assert env.count == trained + 1


def test_fine_tuning_starts_from_the_statistics():
    def count(folder):
        return last_checkpoint(folder)["voltrl"]["spec"]["statistics"]["wrappers"]["NormalizeObservation"][
            "obs_rms.count"
        ]

    settings = ("experiment=sac", POINT, wrappers(NORMALIZE), "trainer.max_steps=5")
    first = count(train("first", *settings))
    assert count(train("second", *settings, "init_from=first/checkpoints/last.ckpt")) == pytest.approx(2 * first, 1e-3)


def test_a_wrapper_without_statistics_and_statistics_without_their_wrapper_are_refused():
    train("plain", "experiment=sac", POINT, "trainer.max_steps=1")
    train("normalized", "experiment=sac", POINT, "trainer.max_steps=1", wrappers(NORMALIZE))
    with pytest.raises(UserError, match="no statistics for NormalizeObservation"):
        run(["eval", "ckpt_path=plain/checkpoints/last.ckpt", wrappers(NORMALIZE)])
    with pytest.raises(UserError, match="trained behind NormalizeObservation, which toy_envs:Point-v0 lacks"):
        run(["eval", "ckpt_path=normalized/checkpoints/last.ckpt", "env.wrappers=[]"])
    run(["collect", "policy=random", POINT, "steps=20", "out=steps.hdf5"])
    with pytest.raises(UserError, match="only online training"):
        train("offline", "experiment=bc", "data.dataset=steps.hdf5", wrappers(NORMALIZE))
    assert not Path("offline").exists()


def test_a_script_s_models_each_keep_their_own_statistics():
    data = ReplayDataModule(lambda: gym.wrappers.NormalizeObservation(Point()), warmup_steps=20, batch_size=4)
    first, second = SAC(data.spec, width=8), SAC(data.spec, width=8)
    (trainer := quiet_trainer(max_steps=3)).fit(first, data)
    trainer.save_checkpoint("after.ckpt")
    assert first.policy().spec.statistics["normalizers"] == ["NormalizeObservation"]
    assert not second.spec.statistics
    observation = np.float32([1, 1])
    assert SAC.load_from_checkpoint("after.ckpt").policy().act(observation) == first.policy().act(observation)


def test_a_state_comes_back_from_a_checkpoint_with_its_own_types():
    generator = np.random.default_rng(0)
    state = {"array": np.arange(6, dtype=np.uint16).reshape(2, 3), "scalar": np.float32(0.1), "bytes": b"\0\1"}
    state |= {
        "recent": deque([1.5], 4),
        "seen": {(1, 2)},
        (3, np.int64(4)): [None, ("text", True)],
        "empty": np.zeros(0),
    }
    state |= {"generator": generator.bit_generator.state, "tensor": torch.ones(2)}
    state |= {"counts": Counter(a=2)}
    write_tensors(Path("state.pt"), storable(state, "Env"))
    assert repr(restored(read_tensors(Path("state.pt")), {"counts": Counter(b=1)})) == repr(state).replace(
        "np.int64(4)", "4"
    )


def test_a_state_that_cannot_be_stored_is_refused_at_the_first_reset():
    class Holding(Point):
        def state_dict(self):
            return {"folder": Path()}

        def load_state_dict(self, state):
            self.folder = state["folder"]

    with pytest.raises(UserError, match=r"Holding.state_dict\(\) holds a PosixPath, which a checkpoint cannot store"):
        make_envs(Holding).reset(torch.tensor([True]), [0])


def test_each_evaluation_starts_from_the_same_state_and_its_episodes_differ():
    with make_envs("user_envs:Stubborn-v0") as envs:
        first, second = (evaluate(RandomPolicy(envs.spec), envs, 4) for _ in range(2))
    assert first == second
    assert len({episode.first_observation.tobytes() for episode in first}) == 4


def test_draws_in_a_constructor_are_mentioned_once(capsys):
    train("run", "experiment=sac", "trainer.max_steps=1", "env.id=user_envs:Careless-v0")
    assert capsys.readouterr().out.count("draws random numbers when it is built") == 1


def test_an_environment_s_draws_leave_the_global_generators_alone():
    with make_envs(EnvConfig("user_envs:Careless-v0")) as envs:
        np.random.seed(0)
        envs.reset(torch.tensor([True]), [0])
        envs.step(torch.zeros(1, 1))
    assert np.random.rand() == np.random.RandomState(0).rand()


def test_a_curriculum_is_evaluated_on_the_same_task_each_time():
    train("run", "experiment=sac", "env.id=user_envs:Curriculum-v0", "trainer.max_steps=40")
    assert sum("eval/return_mean" in row for row in metrics("run")) > 2
    run(["eval", "ckpt_path=run/checkpoints/last.ckpt", "run_dir=again", "seed=0"])
    assert result("again")["returns"] == result("run")["returns"]
