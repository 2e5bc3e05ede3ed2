"""With a batched simulator too, each stored step is a real one, and an episode ends on its true final observation."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from torchrl.envs import CatFrames, GymEnv, ObservationNorm, ParallelEnv, PendulumEnv, SerialEnv, TransformedEnv

from voltrl.algorithms.ppo import PPO
from voltrl.algorithms.sac import SAC
from voltrl.callbacks import Evaluation
from voltrl.cli.main import run
from voltrl.core import EnvConfig
from voltrl.core.policy import RandomPolicy
from voltrl.data import OfflineDataModule, ReplayDataModule, RolloutDataModule
from voltrl.data.collector import Collector
from voltrl.envs import make_envs
from voltrl.envs.batched import lockstep
from voltrl.errors import UserError
from voltrl.evaluation import evaluate
from voltrl.system.threads import keeping_thread_count

from batched_envs import CountingBatch, CountingTorchRL
from fake_cuda import fake_gpu
from support import (
    assert_same_run,
    differences,
    metrics,
    quiet_trainer,
    replay_rows,
    result,
    saved_rollouts,
    train,
    train_until,
)

MODES = ("NEXT_STEP", "SAME_STEP", "DISABLED")
OWN = [f"batched_envs:Batch_{mode}-v0" for mode in MODES]
SIMULATORS = [*OWN, *(f"batched_envs:Wrapped_{mode}-v0" for mode in MODES)]
SIMULATORS += ["batched_envs:Sync_SAME_STEP-v0", "batched_envs:CountingTorchRL"]


def length_of(tag):
    return np.where(tag % 2 == 0, 2 + tag % 5, 8)


def assert_true_steps(rows):
    tag, count = rows["observation"].T
    steps = np.flatnonzero(rows["back"])
    assert np.array_equal(rows["observation"][steps - rows["back"][steps]], rows["observation"][steps] - [0, 1])
    assert np.array_equal(rows["reward"], count * (rows["back"] > 0))
    assert np.array_equal(rows["step_count"], count)
    assert np.array_equal(rows["terminated"], (count == length_of(tag)) & (tag % 2 == 0))
    assert np.array_equal(rows["truncated"], count == 8)
    assert rows["terminated"].any()
    assert rows["truncated"].any()


@pytest.mark.parametrize("name", [*SIMULATORS, "batched_envs:OneTorchRL"])
def test_a_replay_holds_exactly_the_budget_s_true_steps_and_resumes_exactly(name, capsys):
    settings = ("experiment=sac", f"env.id={name}", "data.num_envs=3", "env_steps=83", "data.updates_per_step=0.25")
    (rows,) = replay_rows(whole := train("whole", *settings))
    assert_true_steps(rows)
    assert np.count_nonzero(rows["step_count"]) == result(whole)["env_steps"] == 83
    train_until(7, "stopped", *settings)
    assert_same_run(whole, train("stopped", *settings))
    assert "bit-identical" not in capsys.readouterr().out


@pytest.mark.parametrize("name", [*OWN, "batched_envs:CountingTorchRL"])
def test_a_rollout_holds_true_steps_and_resumes_exactly(name):
    settings = ("experiment=ppo", f"env.id={name}", "data.num_envs=4", "data.length=20", "data.batch_size=40")
    settings += ("data.epochs=1", "trainer.max_steps=7", "env.max_episode_steps=null")
    train_until(3, "stopped", *settings)
    (rollout,) = saved_rollouts("stopped")[0]["rollouts"].values()
    (tag, count), continues = rollout["observation"].numpy().transpose(2, 0, 1), rollout["continues"].numpy()[:, :-1]
    assert (count < length_of(tag)).all()  # no step begins at a final observation
    assert np.array_equal(count[:, 1:][continues], count[:, :-1][continues] + 1)
    if "NEXT_STEP" not in name:  # there, the place of each reset has a second sample of another step
        assert np.array_equal(continues, (count + 1 < length_of(tag))[:, :-1])
        assert not count[:, 1:][~continues].any()
    assert_same_run(train("whole", *settings), train("stopped", *settings))


def test_two_ranks_meet_the_budget_although_their_copies_wait_at_different_times():
    train("run", "experiment=sac", f"env.id={OWN[0]}", "data.num_envs=4", "env_steps=101", "trainer.devices=2")
    assert sum(np.count_nonzero(rows["step_count"]) for rows in replay_rows("run")) == 101


def test_a_larger_budget_goes_on_without_a_false_step():
    settings = (
        "experiment=dreamer",
        f"env.id={OWN[1]}",
        "data.num_envs=4",
        "data.train_ratio=2",
        "env.max_episode_steps=8",
    )
    train("run", *settings, "env_steps=101")
    (rows,) = replay_rows(train("run", *settings, "env_steps=141"))
    assert_true_steps(rows | {"back": rows["back"] * (rows["step_count"] > 0)})


@pytest.mark.parametrize("name", SIMULATORS)
def test_evaluation_and_collect_play_whole_episodes(name):
    with make_envs(name, 3) as envs:
        episodes = evaluate(RandomPolicy(envs.spec), envs, 7)
        assert episodes == evaluate(RandomPolicy(envs.spec), envs, 7)
    assert [each.length for each in episodes] == [length_of(each.first_observation[0]) for each in episodes]
    if name in OWN:
        assert [each.info for each in episodes] == [{"count": n, "count/per_step": (n + 1) / 2} for *_, n in episodes]
    run(["collect", "policy=random", f"env.id={name}", "steps=30", "out=steps.hdf5"])
    assert OfflineDataModule("steps.hdf5").episodes.steps == 30


def test_an_undeclared_autoreset_mode_is_refused_until_a_setting_declares_it():
    def undeclared():
        (env := CountingBatch(3, "SAME_STEP")).metadata = {}
        return env

    def final_counts(mode):
        with make_envs(replace(EnvConfig.of(undeclared), autoreset_mode=mode)) as envs:
            steps = Collector(RandomPolicy(envs.spec), envs, explore=False).play([0, 1, 2])
            ends = np.concatenate([step.next_observation[step.terminated | step.truncated] for _, step in steps])
        return ends[:, 1].tolist(), length_of(ends[:, 0]).tolist()

    with pytest.raises(UserError, match=r"set env.autoreset_mode to SAME_STEP"):
        final_counts(None)
    with pytest.raises(UserError, match=r"Set env.autoreset_mode=SAME_STEP"):
        final_counts("NEXT_STEP")
    stored, true = final_counts("SAME_STEP")
    assert (stored, len(stored)) == (true, 3)


def test_a_run_goes_on_after_its_autoreset_mode_is_corrected():
    def collector(mode):
        config = EnvConfig(OWN[1], {"gives_final": False}, autoreset_mode=mode, final_obs="previous")
        envs = make_envs(config, 3, is_training=True)
        return Collector(RandomPolicy(envs.spec), envs, explore=True, seed_of=lambda *_: 0)

    wrong = collector("NEXT_STEP")
    for _ in range(12):
        wrong.step()
        (right := collector("SAME_STEP")).load_state_dict(wrong.state_dict())
        assert right.step().valid.all()


def test_without_a_final_observation_the_step_into_a_time_limit_is_left_out_unless_the_one_before_may_stand_in():
    settings = ("experiment=sac", f"env.id={OWN[1]}", "data.num_envs=3", "+env.kwargs.gives_final=false")
    (rows,) = replay_rows(train("default", *settings))
    assert (rows["step_count"].max(), rows["truncated"].any(), rows["terminated"].any()) == (7, False, True)
    assert np.array_equal(rows["observation"][:, 1], rows["step_count"] - rows["terminated"])
    assert {float(row["collect/return_mean"]) for row in metrics("default") if "collect/return_mean" in row} > {36}
    with pytest.raises(UserError, match=r"env.final_obs=previous"):
        run(["collect", "policy=random", settings[1], settings[3], "steps=99", "out=steps.hdf5"])
    train("run", *settings, "env.final_obs=previous")
    (rows,) = replay_rows("run")
    assert np.array_equal(rows["observation"][:, 1], rows["step_count"] - (rows["terminated"] | rows["truncated"]))


@pytest.mark.parametrize(("kind", "is_exact"), [("Saving", True), ("Batch", False)])
@pytest.mark.parametrize("mode", MODES)
def test_a_long_history_is_replaced_by_the_simulator_s_own_state(kind, mode, is_exact, monkeypatch, capsys):
    monkeypatch.setattr(lockstep, "MOST_CALLS", 2)
    settings = ("experiment=sac", f"env.id=batched_envs:{kind}_{mode}-v0", "data.num_envs=8", "trainer.max_steps=9")
    settings += ("data.updates_per_step=0.1",)
    train_until(2, "stopped", *settings)
    assert_true_steps(replay_rows(train("stopped", *settings))[0])
    assert ("the open episodes restart" not in capsys.readouterr().out) == is_exact
    if is_exact:
        assert_same_run("stopped", train("whole", *settings))


def test_a_vector_normaliser_is_saved_and_frozen():
    settings = ("experiment=sac", f"env.id={OWN[0]}", "data.num_envs=3", "trainer.max_steps=20")
    settings += ("env.wrappers=[{entry_point:'gymnasium.wrappers.vector:NormalizeObservation'}]",)
    train_until(9, "stopped", *settings)
    assert_same_run(train("stopped", *settings), train("whole", *settings))


@pytest.mark.parametrize(
    "settings", [["experiment=sac", "data.storage=device"], ["experiment=sac"], ["experiment=ppo"]]
)
def test_a_simulator_on_a_gpu_trains_and_resumes(settings):
    settings = [*settings, f"env.id={OWN[1]}", "+env.kwargs.device=cuda", "data.num_envs=4", "trainer.accelerator=cuda"]
    with fake_gpu():
        train("run", *settings, "trainer.max_steps=10")
        train("run", *settings, "trainer.max_steps=30")
    for rows in replay_rows("run"):
        assert_true_steps(rows)
    assert result("run")["updates"] == 30


@pytest.mark.parametrize(
    "env",
    [
        PendulumEnv,
        lambda: CountingTorchRL(2),
        lambda: SerialEnv(2, CountingTorchRL),
        lambda: TransformedEnv(GymEnv("CartPole-v1"), CatFrames(2, dim=-1, in_keys=["observation"])),
        lambda: gym.make_vec("CartPole-v1", 2),
    ],
)
def test_a_script_may_give_a_function_that_makes_one(env):
    data = RolloutDataModule(env, num_envs=2, length=16, batch_size=16)
    evaluation = Evaluation(episodes=3, max_length=10)
    quiet_trainer(max_steps=2, callbacks=[evaluation]).fit(PPO(data.spec), data)
    assert 30 <= data.env_steps <= 32  # Gymnasium's own batch of CartPoles spends a step on each reset
    assert evaluation.latest["episodes"] == 3


def in_processes(is_started):
    env = ParallelEnv(1, CountingTorchRL, mp_start_method="fork", serial_for_single=False)
    if is_started:
        env.reset()
    return env


@pytest.mark.parametrize(
    ("make", "threads"),
    [
        (lambda: SerialEnv(2, CountingTorchRL), 1),
        (lambda: in_processes(is_started=False), 3),
        (lambda: in_processes(is_started=True), 3),
    ],
)
def test_torchrl_s_batches_leave_the_thread_count_alone(make, threads, monkeypatch):
    monkeypatch.setattr("torchrl._THREAD_POOL_INIT", 8)  # closing one raises the count, up to this
    with keeping_thread_count():
        torch.set_num_threads(threads)
        with make_envs(make) as envs:
            envs.reset(torch.ones(len(envs), dtype=torch.bool), [0] * len(envs))
            assert torch.get_num_threads() == threads
        assert torch.get_num_threads() == threads


def with_sampled_statistics():
    env = TransformedEnv(GymEnv("Pendulum-v1"), ObservationNorm(in_keys=["observation"]))
    env.transform.init_stats(20)
    return env


def with_normalizers_inside():
    wrappers = [gym.wrappers.NormalizeObservation, gym.wrappers.NormalizeReward]
    return gym.make_vec("Pendulum-v1", 2, wrappers=wrappers)


def from_a_generator():
    vector = with_normalizers_inside()
    vector.env_fns = iter(())  # as make_vec leaves it before Gymnasium 1.4
    return vector


@pytest.mark.parametrize("env", [with_sampled_statistics, with_normalizers_inside, from_a_generator])
def test_evaluation_takes_the_statistics_from_inside_the_simulator_too(env):
    data = RolloutDataModule(env, num_envs=2, length=16, batch_size=16)
    quiet_trainer(max_steps=1).fit(model := PPO(data.spec), data)
    assert len(model.spec.statistics["normalizers"]) == 1
    scores = [quiet_trainer(callbacks=[Evaluation(2)]).test(model, data, verbose=False)[0] for _ in range(2)]
    assert scores[0] == scores[1]
    assert scores[0]["eval/return_mean"] < -500  # in Pendulum's own units


@pytest.mark.parametrize("mode", MODES)
def test_a_time_limit_that_the_simulator_cannot_take_is_kept_for_it(mode, monkeypatch):
    def deaf(num_envs):
        return CountingBatch(num_envs, mode)

    monkeypatch.setitem(gym.registry, "Deaf-v0", gym.envs.registration.EnvSpec("Deaf-v0", vector_entry_point=deaf))
    with make_envs(EnvConfig("Deaf-v0", max_episode_steps=3), 3) as envs:
        collector = Collector(RandomPolicy(envs.spec), envs, explore=True, seed_of=lambda index, number: number)
        steps = [(step := collector.step()).rows(step.valid.nonzero()[0]).as_arrays() for _ in range(30)]
    for step in steps:
        assert step.next_observation[:, 1].tolist() == (step.step_count + 1).tolist()
        assert (step.terminated | step.truncated)[step.step_count == 2].all()
    assert max(step.step_count.max(initial=0) for step in steps) == 2


@pytest.mark.parametrize("name", [OWN[0], "batched_envs:OneTorchRL", "envpool/CartPole-v1"])
def test_only_a_gymnasium_environment_is_written_for_minari(name):
    with pytest.raises(UserError, match=r"of another kind. Write FILE.hdf5"):
        run(["collect", "policy=random", f"env.id={name}", "steps=30", "out=steps", "format=minari"])


def test_a_batch_of_a_fixed_size_names_that_size():
    data = ReplayDataModule("batched_envs:ThreeTorchRL", num_envs=2)
    with pytest.raises(UserError, match=r"batch of 3 copies. Set data.num_envs=3"):
        quiet_trainer(max_steps=1).fit(SAC(data.spec), data)


def test_a_simulator_that_ignores_the_reset_mask_is_refused():
    with pytest.raises(UserError, match="must reset only the copies"):
        train("run", "experiment=sac", f"env.id={OWN[2]}", "data.num_envs=3", "+env.kwargs.obeys_mask=false")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (EnvConfig(OWN[0], workers=2), "Set env.workers=null"),
        (EnvConfig(OWN[0], frame_stack=2), "Set env.frame_stack=null"),
        (EnvConfig(OWN[0], wrappers=[{"entry_point": "gymnasium.wrappers:ClipAction"}]), "VectorWrapper"),
        (EnvConfig("batched_envs:gymnasium_s_own"), "is a function, and env.id takes an id or a class"),
        (EnvConfig("envpool/CartPol-v1"), "no task CartPol-v1. Did you mean CartPole-v1"),
        (EnvConfig("envpool/Hopper-v4", action_repeat=2), r"(?s)\+env.kwargs.frame_skip.*env.action_repeat=null"),
        (EnvConfig("envpool/Hopper-v4", {"frame_skp": 2}), "Did you mean frame_skip"),
        (EnvConfig("envpool/Hopper-v4", {"frame_skip": "two"}), "wrong type"),
        (EnvConfig("envpool/Hopper-v4", {"base_path": "/"}), "does not take env.kwargs.base_path"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(config, message):
    with pytest.raises(UserError, match=message):
        make_envs(config)


def test_envpool_s_steps_are_gymnasium_s_own_down_to_the_final_observation():
    reference = gym.make("CartPole-v1").unwrapped
    reference.reset()
    with make_envs("envpool/CartPole-v1", 4) as envs:
        collector = Collector(RandomPolicy(envs.spec), envs, explore=True, seed_of=lambda index, number: index)
        steps = [collector.step().as_arrays() for _ in range(100)]
    for step in steps:
        for row in range(4):
            reference.state, reference.steps_beyond_terminated = step.observation[row].astype(float), None
            observation, reward, terminated, *_ = reference.step(step.action[row])
            assert observation == pytest.approx(step.next_observation[row], abs=1e-5)
            assert (reward, terminated) == (step.reward[row], step.terminated[row])
    assert sum(step.terminated.sum() for step in steps) > 8


@pytest.mark.parametrize("name", ["Pong-v5", "Hopper-v4", "WalkerWalk-v1", "MiniGrid-Empty-5x5-v0", "FrozenLake-v1"])
def test_envpool_s_families_play_and_are_restored(name):
    config = EnvConfig(f"envpool/{name}", max_episode_steps=5)
    with make_envs(config, 2) as envs, make_envs(replace(config, workers=2), 2) as other:
        assert envs.spec.episode_length == 5
        first, second = (Collector(RandomPolicy(envs.spec), each, explore=True, seed_of=max) for each in (envs, other))
        for mask in (None, np.array([True, False]), None, None):
            first.step(mask)
        assert second.load_state_dict(first.state_dict())
        steps = [torch.manual_seed(0) and each.step()._asdict() for each in (first, second)]
    assert differences(*steps) == []
    assert steps[0]["truncated"].any() or steps[0]["terminated"].any() or name == "FrozenLake-v1"


@pytest.mark.parametrize("name", ["envpool/CartPole-v1", "procgen/starpilot"])
def test_a_pool_is_replaced_without_cutting_an_episode_and_a_resume_replays_only_the_recent_steps(name):
    with make_envs(name, 6) as envs, make_envs(name, 6) as other:
        envs._lifetime = other._lifetime = 6 * 25
        seed_of = lambda index, number: 100 * index + number  # noqa: E731
        first, second = (
            Collector(RandomPolicy(envs.spec), each, explore=True, seed_of=seed_of) for each in (envs, other)
        )
        torch.manual_seed(0)
        steps = [first.step() for _ in range(400)]
        while len(envs._pools) < 2:
            steps.append(first.step())
        assert not any(step.truncated.any() for step in steps)
        state = first.state_dict()
        assert len(state["envs"]["pools"][0]["actions"]) < 6 * 250
        assert second.load_state_dict(state)
        for turn in range(100):
            both = [torch.manual_seed(turn) and each.step()._asdict() for each in (first, second)]
            assert differences(*both) == []


def test_an_envpool_run_resumes_exactly_and_logs_its_info():
    settings = ("experiment=sac", "env.id=envpool/Hopper-v4", "data.num_envs=3", "trainer.max_steps=30")
    train_until(13, "stopped", *settings)
    assert_same_run(train("stopped", *settings, "env.workers=2"), train("whole", *settings))
    assert result("whole")["info"].keys() == {"x_position", "x_position/per_step", "x_velocity", "x_velocity/per_step"}
    assert result("whole")["score"] is not None
