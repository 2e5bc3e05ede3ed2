"""n-step returns, priorities and hindsight goals. The conformance suite resumes them, on one rank and on two."""

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from voltrl.algorithms.sac import SAC
from voltrl.core import Box, Discrete, EnvConfig, Spec, td_errors, td_mean, td_target
from voltrl.data.buffers.hindsight import Hindsight
from voltrl.data.buffers.priorities import Priorities, SumTree
from voltrl.data.buffers.replay import Replay, blank_rows
from voltrl.data.buffers.steps import StepSampler
from voltrl.data.replay_options import ReplayOptions
from voltrl.envs.goals import Goals
from voltrl.envs.tasks.bits import Bits
from voltrl.errors import UserError

from support import POINT, last_checkpoint, metrics, result, train, train_until

PAIR = Box((2,))
SPEC = Spec({"achieved_goal": PAIR, "desired_goal": PAIR}, Discrete(2))
NEVER_REACHED = (-1, -1)


class Counter(gymnasium.Env):
    """Its goals are (episode, steps taken). A step earns its number, and 100 more if it reaches the goal."""

    observation_space = gymnasium.spaces.Dict(dict.fromkeys(SPEC.observation, gymnasium.spaces.Box(-99, 99, (2,))))
    action_space = gymnasium.spaces.Discrete(2)

    def compute_reward(self, achieved, desired, info):
        return achieved[1] + 100 * self.compute_terminated(achieved, desired, info)

    def compute_terminated(self, achieved, desired, info):
        return (achieved == desired).all()


class OnlyRewards(Counter):
    def compute_reward(self, achieved, desired, info):
        return achieved[1]

    def compute_terminated(self, achieved, desired, info):
        raise NotImplementedError


class NeedsInfo(Bits):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return -1.0 if achieved_goal is self.__dict__.get("_state") else info["distance"]


class OneStepSAC(SAC):
    """A loss as users wrote it before there were replay options."""

    def critic_loss(self, batch):
        return (self.critic(batch["observation"], batch["action"]) - batch["next", "reward"]).square().mean()


gymnasium.register("Counter-v0", Counter)
gymnasium.register("OnlyRewards-v0", OnlyRewards)
gymnasium.register("NeedsInfo-v0", NeedsInfo)
writes = st.lists(
    st.tuples(st.integers(0, 2), st.sampled_from(["", "", "", "", "terminated", "truncated"])), max_size=80
)


def write(replay, moves, after_each=lambda: None):
    """Interleave the episodes of three environments. Return each episode's last step and how it ended."""
    running, ends = {}, {}

    def append(env, episode, step, back, end):
        values = {"reward": step, "step_count": step, "back": back, end: True}
        rows = {name: column + column.dtype.type(values.get(name, 0)) for name, column in blank_rows(SPEC, 1).items()}
        goals = {"achieved_goal": np.float32([[episode, step]]), "desired_goal": np.float32([NEVER_REACHED])}
        running[env], ends[episode] = (episode, step, replay.append({**rows, "observation": goals})[0]), (step, end)

    for env, end in [*moves, (3, "")]:
        if env not in running:
            append(env, len(ends), 0, 0, "")
        episode, step, row = running[env]
        append(env, episode, step + 1, replay.written - row, end)
        if end:
            del running[env]
        after_each()
    return ends


@given(writes, st.integers(8, 60), st.integers(1, 4), st.booleans(), st.booleans())
def test_a_target_is_that_of_the_episode_s_own_next_steps(moves, capacity, n_step, prioritized, her):
    torch.manual_seed(0)
    replay = Replay(capacity)
    hindsight = Hindsight(replay, SPEC, Goals(EnvConfig("Counter-v0"), SPEC), 0.5) if her else None
    sampler = StepSampler(replay, n_step, Priorities(replay, 0.6) if prioritized else None, hindsight)
    ends = write(replay, moves, lambda: replay.written % 7 or sampler.sample(2))
    batch = sampler.sample(30)
    targets = td_target(batch, torch.full((30, 1), 1000.0), 0.5, lambda reward: reward - 1)
    for sample, target in zip(batch, targets, strict=True):
        (episode, start), goal = (tuple(sample["observation", key].long().tolist()) for key in SPEC.observation)
        last, end = ends[episode]
        stop, is_relabelled = min(start + n_step, last), goal != NEVER_REACHED
        if is_relabelled:
            assert (her, goal[0]) == (True, episode)
            assert start < goal[1] <= last
            stop = min(stop, goal[1])
        has_ended = stop == goal[1] or (stop, end) == (last, "terminated")
        rewards = [step - 1 + 100 * (step == goal[1]) for step in range(start + 1, stop + 1)]
        assert target.item() == pytest.approx(np.polyval([1000 * (not has_ended), *rewards[::-1]], 0.5))
        assert has_ended or sample["next", "observation", "achieved_goal"].tolist() == [episode, stop]
        assert sample["next", "observation", "desired_goal"].tolist() == list(goal)


def test_hindsight_draws_evenly_from_the_future_for_its_share_of_the_samples():
    torch.manual_seed(0)
    write(replay := Replay(20), [(0, "")] * 3 + [(0, "truncated")])
    batch = StepSampler(replay, 1, None, Hindsight(replay, SPEC, Goals(EnvConfig("Counter-v0"), SPEC), 0.8)).sample(
        5000
    )
    goals = batch["observation", "desired_goal"][(batch["observation", "achieved_goal"] == 0).all(1), 1]
    assert stats.chisquare(goals.unique(return_counts=True)[1]).pvalue > 0.01  # the real goal, and each of four steps
    assert goals.unique().tolist() == [-1, 1, 2, 3, 4]


def test_without_compute_terminated_an_end_is_refused_unless_it_is_said_to_stay():
    write(replay := Replay(20), [(0, ""), (0, "terminated")])
    goals = Goals(EnvConfig("OnlyRewards-v0"), SPEC)
    with pytest.raises(UserError, match="her_keeps_ends=true"):
        StepSampler(replay, 1, None, Hindsight(replay, SPEC, goals, 1)).sample(50)
    outcome = StepSampler(replay, 1, None, Hindsight(replay, SPEC, goals, 1, keeps_ends=True)).sample(50)["next"]
    assert outcome["terminated"].equal(outcome["reward"] == 2)


def test_reaching_the_real_goal_does_not_end_an_episode_under_another():
    replay, rows = Replay(9), blank_rows(SPEC, 3) | {"back": np.int32([0, 1, 1]), "step_count": np.int32([0, 1, 2])}
    goals = {"achieved_goal": np.float32([[0, 0], [0, 1], [0, 2]]), "desired_goal": np.float32([[0, 2]] * 3)}
    replay.append(rows | {"observation": goals, "reward": np.float32([0, 1, 102]), "terminated": np.arange(3) == 2})
    hindsight, terminated = Hindsight(replay, SPEC, Goals(EnvConfig("Counter-v0"), SPEC), 1), torch.arange(2) == 1
    hindsight.relabel(np.tile([1, 2], (40, 1)), torch.zeros(40, 2), ends := terminated.repeat(40, 1))
    assert set(map(tuple, ends.tolist())) == {(True, False), (False, True)}


@pytest.mark.parametrize("size", [1, 32, 33, 40_000])
def test_the_tree_draws_in_proportion_and_forgets_its_history(size):
    torch.manual_seed(0)
    tree, indices = SumTree(size), np.unique(np.linspace(0, size - 1, 9).astype(int))
    tree.set(np.arange(size), 1e18)
    tree.set(np.arange(size), 0)
    tree.set(indices, weights := np.arange(1.0, len(indices) + 1))
    drawn, counts = np.unique(tree.draw(20_000), return_counts=True)
    assert (tree.total, drawn.tolist()) == (weights.sum(), indices.tolist())
    np.testing.assert_allclose(counts / 20_000, weights / weights.sum(), atol=0.01)


def test_priorities_follow_the_errors_and_the_weights_undo_their_bias():
    torch.manual_seed(0)
    write(replay := Replay(20), [(0, "")] * 3)
    sampler = StepSampler(replay, 1, priorities := Priorities(replay, 0.5), None)
    batch = sampler.sample(100)
    assert batch["importance"].unique().tolist() == [1]
    errors = -(batch["next", "reward"] ** 2)
    td_mean(batch, errors, torch.stack([errors / 2, -1.5 * errors]))
    priorities.update(td_errors(batch)["td_error"].numpy().ravel())
    batch = sampler.sample(30_000, correction=1)
    rewards, weights = batch["next", "reward"], batch["importance"]  # four steps earn 1, 2, 3 and 1
    np.testing.assert_allclose(rewards.unique(return_counts=True)[1] / 30_000, [2 / 7, 2 / 7, 3 / 7], atol=0.01)
    assert (td_mean(batch, rewards, rewards) / weights.mean()).item() == pytest.approx(7 / 4, abs=0.02)
    write(replay, [])
    sampler.sample(1)
    assert priorities.state_dict()["weights"][-2:].tolist() == pytest.approx([0, 3])  # a start, and the highest so far


def test_the_importance_exponent_rises_to_1():
    assert [ReplayOptions().correction(update, 10) for update in (0, 5, 10)] == pytest.approx([0.4, 0.7, 1])


def test_sac_takes_all_three_on_a_robot_and_moves_to_two_devices(capsys):
    run = ["experiment=sac", "env.id=FetchReach-v4", "data.her=true", "data.n_step=3", "data.prioritized=true"]
    run += ["callbacks.evaluation.episodes=1", "trainer.max_steps=8"]
    (rank,) = last_checkpoint(train_until(4, "run", *run))["SACDataModule"]["ranks"]
    assert len(rank["priorities"]["weights"].unique()) > 10
    assert "with 3-step returns, priorities, hindsight goals" in " ".join(capsys.readouterr().out.split())
    assert result(train("run", *run, "trainer.devices=2"))["updates"] == 8


@pytest.mark.parametrize("option", ["data.n_step=3", "data.prioritized=true"])
def test_an_option_changes_what_sac_learns(option):
    runs = [train(name, *POINT, "trainer.max_steps=8", *words) for name, words in (("plain", []), ("new", [option]))]
    assert len({metrics(folder)[1]["train/critic_loss"] for folder in runs}) == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([*POINT, "data.n_step=0"], "data.n_step must be greater than 0"),
        ([*POINT, "data.her_fraction=0.5"], "no effect without data.her=true"),
        ([*POINT, "data.her=true"], "keys achieved_goal and desired_goal"),
        ([*POINT, "data.prioritized=true", f"model._target_={__name__}.OneStepSAC"], "needs the TD errors"),
        (["experiment=dqn_her", "env.action_repeat=2"], "earned -2 where compute_reward gives -1"),
        (["experiment=dqn_her", "env.id=NeedsInfo-v0"], "looked for 'distance'"),
        (["experiment=dreamer", "+data.n_step=3"], "DreamerDataModule does not take its batches as single steps"),
        (["experiment=gac", "+data.prioritized=true"], "GACDataModule does not take"),
        (["experiment=gac", "data.n_step=2"], "GACDataModule does not take"),
        (["experiment=bc", "data.n_step=2"], "no effect with BCDataModule"),
    ],
)
def test_an_option_that_cannot_work_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        train("run", *settings)


def test_a_loss_for_one_step_fails_on_several_and_is_told_why():
    with pytest.raises(KeyError, match="td_target adds them up"):
        train("run", *POINT, "data.n_step=3", f"model._target_={__name__}.OneStepSAC")
