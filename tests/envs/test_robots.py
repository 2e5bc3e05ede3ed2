"""Simulators with thousands of copies are taken as they are, and their tensors stay where they are."""

from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from gymnasium import spaces
from gymnasium.vector import VectorWrapper
from gymnasium.wrappers import vector

import voltrl
from voltrl.algorithms.ppo import PPO
from voltrl.callbacks import Evaluation
from voltrl.cli.main import run
from voltrl.core import EnvConfig
from voltrl.core.policy import RandomPolicy
from voltrl.data import RolloutDataModule
from voltrl.data.collector import Collector
from voltrl.envs import env_spec, make_envs
from voltrl.envs.actions import Actions
from voltrl.envs.batched import simulator
from voltrl.envs.state.statistics import merged
from voltrl.errors import DivergedError, UserError
from voltrl.evaluation import evaluate

from batched_envs import CountingBatch
from fake_cuda import fake_gpu
from robot_envs import IsaacLike, PureLike, RslLike, Scene
from support import (
    SignalAfter,
    assert_same_run,
    last_checkpoint,
    metrics,
    quiet_trainer,
    replay_rows,
    result,
    train,
    train_until,
)

ISAAC = "env.id=robot_envs:Isaac-v0"
PPO_ON = ("experiment=ppo_hopper", "data.length=4", "data.epochs=1", "data.eval_every=2", "trainer.max_steps=5")


@pytest.fixture(autouse=True)
def no_scene(monkeypatch):
    monkeypatch.setattr(simulator, "_SHARED", [])
    Scene.built, Scene.is_open = [], False


def collector_of(envs):
    return Collector(RandomPolicy(envs.spec), envs, explore=True, seed_of=lambda index, number: number)


@pytest.mark.parametrize("name", ["Isaac-v0", "IsaacVector-v0", "IsaacLike", "Rsl-v0", "RslLike", "Hidden-v0"])
def test_a_batch_is_known_by_what_it_declares_and_ends_on_its_true_observations(name):
    with make_envs(f"robot_envs:{name}", 4) as envs:
        assert (len(envs), envs.spec.episode_length, envs.spec.action.is_unbounded) == (4, 6, True)
        collector = collector_of(envs)
        for step in (collector.step().as_arrays() for _ in range(30)):
            (tag, count), before = step.next_observation["policy"].T, step.observation["policy"]
            assert np.array_equal(before, np.stack([tag, count - 1], 1))
            assert (step.reward.tolist(), step.step_count.tolist()) == (count.tolist(), (count - 1).tolist())
            assert (step.terminated == ((tag % 3 == 0) & (count == 4))).all()
            assert (step.truncated == (count == 6)).all()
    assert not Scene.is_open


@pytest.mark.parametrize("name", ["Isaac-v0", "Rsl-v0", "Pure-v0"])
def test_a_run_builds_one_simulator_evaluates_in_it_and_logs_its_numbers(name):
    train("run", *PPO_ON, f"env.id=robot_envs:{name}", "data.num_envs=8", "data.batch_size=32")
    assert (Scene.built, Scene.is_open) == ([8], False)
    assert {*result("run")["returns"]} <= {10, 21}
    assert (result("run")["env_steps"], Path("run/checkpoints/best.ckpt").exists()) == (5 * 32, True)
    row = next(row for row in metrics("run") if "collect/return_mean" in row)
    assert [float(row[f"collect/info/{name}"]) for name in ("Metrics/seven", "level")] == [7, 2]
    assert float(row["collect/info/count"]) == float(row["collect/length_mean"])
    run(["eval", "ckpt_path=run/checkpoints/best.ckpt", "run_dir=again"])
    assert {*result("again")["returns"]} <= {10, 21}


@pytest.mark.parametrize("as_function", [False, True])
@pytest.mark.parametrize("kind", [IsaacLike, RslLike])
def test_a_script_may_give_the_simulator_itself_which_then_stays_open(kind, as_function):
    data = RolloutDataModule((lambda: kind(4)) if as_function else kind(4), num_envs=4, length=4, batch_size=16)
    quiet_trainer(max_steps=1, callbacks=[evaluation := Evaluation(3)]).fit(PPO(data.spec), data)
    assert (evaluation.latest["episodes"], Scene.is_open, len(Scene.built)) == (3, not as_function, 1 + as_function)


def test_frequent_evaluations_keep_no_part_of_an_episode_from_training_and_a_resume_is_exact(capsys):
    """There are two steps between evaluations, and episodes have six."""
    settings = ("experiment=sac", ISAAC, "data.num_envs=4", "data.warmup_steps=4", "data.updates_per_step=0.25")
    settings += ("data.eval_every=2", "trainer.max_steps=9")
    (rows,) = replay_rows(train("whole", *settings))
    seen, steps = rows["observation"]["policy"], np.flatnonzero(rows["back"])
    assert np.array_equal(seen[steps - rows["back"][steps]], seen[steps] - [0, 1])
    assert np.array_equal(seen[:, 1], rows["step_count"])
    assert ({*rows["step_count"][steps]}, len(steps)) == ({1, 2, 3, 4, 5, 6}, result("whole")["env_steps"])
    for update in (4, 7):  # after an evaluation, and between two
        train_until(update, "stopped", *settings)
    assert_same_run("whole", train("stopped", *settings))
    assert "bit-identical" not in capsys.readouterr().out


class Tensors(VectorWrapper):
    def reset(self, **arguments):
        return torch.tensor(self.env.reset(**arguments)[0]), {}

    def step(self, actions):
        observation, *others = self.env.step(actions.numpy())
        return torch.tensor(observation), *others


def test_evaluation_leaves_a_shared_normaliser_as_training_had_it():
    def make():
        made.append(vector.NormalizeObservation(CountingBatch(3, "NEXT_STEP")))
        return Tensors(made[-1])

    made = []
    with make_envs(make, is_training=True) as training, make_envs(training.config) as playing:
        (collector := collector_of(training)).step()
        policy, count = RandomPolicy(playing.spec), made[-1].obs_rms.count
        policy.spec.set_statistics(merged(training.statistics()))
        evaluate(policy, playing, 3)
        assert made[-1].obs_rms.count == count
        collector.step()
        assert made[-1].obs_rms.count == pytest.approx(count + 3 * 3)  # a reset, the lost step and a new one


def test_a_checkpoint_holds_no_record_of_the_steps_of_thousands_of_copies():
    settings = (*PPO_ON, ISAAC, "data.num_envs=4096", "data.batch_size=16384", "model.width=4")
    train_until(3, "run", *settings)
    assert Path("run/checkpoints/last.ckpt").stat().st_size < 4096 * 40
    assert_same_run(train("run", *settings), train("whole", *settings))


class Values(PPO):
    """Its critic reads the step count, so a target shows which observation it has bootstrapped from."""

    def value(self, observation):
        return 100 * observation["policy"][:, 1]

    def prepare(self, rollout, observations):
        self.rollout, self.counts = dict(rollout), observations["policy"][..., 1].T.clone()
        return super().prepare(rollout, observations)


@pytest.mark.parametrize("name", ["Isaac-v0", "Pure-v0"])
@pytest.mark.parametrize("gives_final", [True, False])
def test_a_rollout_bootstraps_only_from_true_observations(gives_final, name):
    env = EnvConfig(f"robot_envs:{name}", {"gives_final": gives_final})
    data = RolloutDataModule(env, num_envs=16, length=15, batch_size=240)
    quiet_trainer(max_steps=1).fit(model := Values(data.spec), data)
    rollout, goes_on = model.rollout, ~model.rollout["terminated"]
    assert rollout["next_value"][goes_on].equal(100 * (model.counts[goes_on] + 1))
    assert rollout["reward"].equal(model.counts.double() + 1)
    assert rollout["truncated"][:-1][model.counts[:-1] == 4 + gives_final].all()
    assert (model.counts.max(), data.env_steps) == (4 + gives_final, 240)


PURE = (*PPO_ON, "env.id=robot_envs:Pure-v0", "data.num_envs=4", "data.batch_size=16")


@pytest.mark.parametrize("recurrent", [False, True])
def test_a_pure_simulator_steps_in_the_policy_s_graph_as_it_does_eagerly_and_resumes_exactly(recurrent, capsys):
    settings = (*PURE, f"model.recurrent={recurrent}", "data.eval_every=3")
    whole = train("whole", *settings, "compile=eager")
    assert "eagerly" not in capsys.readouterr().out
    for update in (2, 3):  # between two evaluations, and after one
        train_until(update, "stopped", *settings, "compile=eager", when=SignalAfter)
    assert_same_run(whole, train("stopped", *settings, "compile=eager"))
    assert "bit-identical" not in capsys.readouterr().out
    compiled, eager = (last_checkpoint(each)["state_dict"] for each in (whole, train("eager", *settings)))
    torch.testing.assert_close(compiled, eager, atol=1e-4, rtol=1e-3)


def test_a_pure_simulator_s_faults_are_named():
    with pytest.raises(UserError, match="non-finite reward at step 3"):
        train("run", *PURE, "+env.kwargs.fails_at=3")

    class Aliased(PureLike):
        def reset(self, **arguments):
            result = super().reset(**arguments)
            self.first_tag = self.tag
            return result

    data = RolloutDataModule(lambda: Aliased(4), num_envs=4, length=4, batch_size=16)
    with pytest.raises(UserError, match="share one tensor's memory"):
        quiet_trainer(max_steps=1).fit(PPO(data.spec), data)


def test_every_step_of_a_next_step_simulator_is_counted_and_every_step_of_a_rollout_is_used():
    class Tally(CountingBatch):
        def step(self, actions):
            results = super().step(actions)
            taken.extend(tuple(row) for row in (self.now - [0, 1]).tolist() if row[1] >= 0)
            return results

    class Noting(PPO):
        def training_step(self, batch):
            trained.update(map(tuple, batch["observation"].tolist()))
            return super().training_step(batch)

    taken, trained = [], set()
    data = RolloutDataModule(lambda: Tally(4, "NEXT_STEP"), num_envs=4, length=20, epochs=1, batch_size=40)
    quiet_trainer(max_steps=6).fit(Noting(data.spec), data)
    assert trained == set(taken)
    assert data.env_steps == len(taken) < 3 * 80


def test_unbounded_actions_reach_the_simulator_as_they_are_unless_a_setting_bounds_them():
    for bounds, expected in ((None, [-7.5, 0.5]), ((-2, 4), [-2, 2.5])):
        with make_envs(EnvConfig("robot_envs:Isaac-v0", action_bounds=bounds)) as envs:
            envs.reset(torch.tensor([True]), [0])
            envs.step(torch.tensor([[-7.5, 0.5]]))
            assert Scene.actions[0].tolist() == [expected]
    assert env_spec(EnvConfig("Pendulum-v1", action_bounds=(-1, 0.5))).action.high == (0.5,)
    with pytest.raises(UserError, match=r"within the actions of Pendulum-v1"):
        env_spec(EnvConfig("Pendulum-v1", action_bounds=(-3, 3)))


def test_ppo_s_actions_are_not_clipped_where_there_are_no_bounds():
    train("run", *PPO_ON, ISAAC, "data.num_envs=2", "data.batch_size=8", "trainer.max_steps=1")
    torch.manual_seed(0)
    actions = voltrl.load_policy("run/checkpoints/last.ckpt").act({"policy": np.zeros((99, 2))}, explore=True)
    assert np.abs(actions).max() > 1.5


class Waits(pl.Callback):
    """Notes what waits for the GPU from the end of the fourth update to the end of the eighth."""

    only_observes = True

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 4:
            self.gpu.waits.clear()
            self.first = trainer.datamodule.env_steps
        if trainer.global_step == 8:
            Waits.seen, Waits.steps = list(self.gpu.waits), (trainer.datamodule.env_steps - self.first) // 4


@pytest.mark.parametrize(
    "settings",
    [
        ("experiment=ppo_hopper", "data.length=4", "data.epochs=1", "+env.kwargs.gives_final=false"),
        ("experiment=ppo_hopper", "data.length=4", "data.epochs=1", "model.recurrent=true", "env.id=robot_envs:Rsl-v0"),
        ("experiment=sac", "data.updates_per_step=0.125", "data.n_step=2"),
        ("experiment=dreamer", "data.length=3", "model.horizon=2", "data.batch_size=2", "data.train_ratio=0.75"),
    ],
)
def test_a_step_waits_for_the_gpu_once_and_nothing_else_does(settings):
    words = (ISAAC, "+env.kwargs.device=cuda", "trainer.accelerator=cuda", "data.num_envs=4", "trainer.max_steps=9")
    rarely = ("data.eval_every=99", "trainer.log_every_n_steps=99", "callbacks.checkpoints.every_seconds=null")
    with fake_gpu() as Waits.gpu:
        train("run", *words, *rarely, *settings, f"+callbacks.waits._target_={__name__}.Waits")
    assert Waits.seen == ["copy to cpu"] * Waits.steps
    assert Waits.steps >= 8


def test_a_fault_on_the_gpu_is_named_in_the_same_step():
    with fake_gpu(), make_envs(EnvConfig("robot_envs:Isaac-v0", {"device": "cuda", "fails_at": 2}), 2) as envs:
        envs.reset(torch.tensor([True, True]), [0, 1])
        with pytest.raises(DivergedError, match="not finite"):
            envs.step(torch.full((2, 2), torch.nan, device="cuda"))
        assert Scene.actions[0].isfinite().all()
        with pytest.raises(UserError, match="non-finite reward"):
            envs.step(torch.zeros(2, 2, device="cuda"))


@pytest.mark.parametrize("name", ["sac", "tdmpc2", "dreamer", "dreamer_v1"])
def test_a_replay_too_small_for_its_copies_gives_the_values(name):
    with pytest.raises(UserError, match=r"4,096 environments need data.capacity=\d+ or more and env_steps=\d+ or more"):
        train("run", f"experiment={name}", ISAAC, "data.num_envs=4096", "data.capacity=9999", "env_steps=4000",
              "data.warmup_steps=100")  # fmt: skip


def test_the_warm_up_grows_until_each_copy_has_a_window(capsys):
    settings = (
        "data.num_envs=64",
        "data.warmup_steps=10",
        "data.capacity=1000",
        "data.length=3",
        "trainer.max_steps=1",
    )
    assert result(train("run", "experiment=dreamer", ISAAC, *settings))["env_steps"] >= 192
    assert "raised from 10 to 192" in capsys.readouterr().out


def test_a_discrete_action_is_checked_on_the_gpu():
    with fake_gpu() as gpu:
        choices, actions = torch.tensor([[0, 2], [0, 3]], device="cuda"), Actions("Env", spaces.Discrete(3, start=5))
        gpu.waits.clear()
        (is_right, sent), (is_wrong, _) = map(actions.on_device, choices)
        assert (list(gpu.waits), is_right.item(), is_wrong.item(), sent.tolist()) == ([], True, False, [5, 7])
