"""What Dreamer's replay holds and hands out, and when."""

from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch

from voltrl.algorithms.dreamer import DreamerDataModule, DreamerV1, DreamerV3
from voltrl.core import Box, EnvConfig, Spec
from voltrl.data.buffers.replay import Replay, blank_rows, row_bytes
from voltrl.errors import UserError

from support import (
    SHARED,
    assert_same_run,
    last_checkpoint,
    needs_real_files,
    quiet_trainer,
    replay_rows,
    result,
    train,
    train_until,
)

SMALL = {"state_size": 8, "width": 8, "depth": 8, "latents": 2, "horizon": 2}
COUNTING = EnvConfig("toy_envs:Counting-v0")
POINT = ("experiment=dreamer", "env.id=toy_envs:Point-v0", "callbacks.dreams=null")


class Batches(pl.Callback):
    """Keeps each update's batch, what the update returned, and the simulator's steps so far."""

    def __init__(self):
        self.batches, self.states, self.steps = [], [], []

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.batches.append(batch)
        self.states.append(outputs["states"])
        self.steps.append(trainer.datamodule.env_steps)


def fit(env, updates, algorithm=DreamerV3, **settings):
    torch.manual_seed(0)
    data, seen = DreamerDataModule(env, **{"length": 5, "batch_size": 4, "num_envs": 2} | settings), Batches()
    agent = algorithm(data.spec, **SMALL)
    quiet_trainer(max_steps=updates, callbacks=[seen]).fit(agent, data)
    return agent, data, seen


def test_windows_go_on_into_their_environment_s_next_episode():
    _, data, _ = fit(COUNTING, 1, num_envs=3, warmup_steps=90)
    batch = data.replay.sample(3000)
    before, after, outcome = batch["observation"], batch["next", "observation"], batch["next"]
    assert len(after.flatten(0, 1).unique(dim=0)) == len(data.replay)  # first and final observations too
    assert torch.equal(batch["mask"], after[..., 1] > 0)
    assert torch.equal(after[batch["mask"]], before[batch["mask"]] + torch.tensor([0, 1]))
    assert torch.equal(outcome["reward"][..., 0], after[..., 1])  # the reward that came with the observation
    assert not batch["action"][~batch["mask"]].any()
    assert torch.equal(outcome["done"][:, :-1, 0], ~batch["mask"][:, 1:])
    ends_early = (after[..., 0] % 2 == 0) & (after[..., 1] == 2 + after[..., 0] % 5)
    assert torch.equal(outcome["terminated"][..., 0], ends_early)
    assert torch.equal(outcome["truncated"][..., 0], after[..., 1] == 8)


def test_v1_s_windows_stay_in_an_episode_and_reach_both_its_ends():
    _, data, seen = fit("toy_envs:Lamp-v0", 1, DreamerV1, warmup_steps=90, across_episodes=False, replay_context=False)
    counts = data.replay.sample(2000)["next", "observation", "count"]
    assert torch.equal(counts, counts[:, :1] + torch.arange(5))
    assert counts[:, 0].unique().tolist() == list(range(17))
    assert "context" not in seen.batches[0]


def test_each_new_row_is_trained_on_first_and_only_once_before_any_is_drawn():
    _, data, seen = fit(COUNTING, 12, warmup_steps=40, train_ratio=0.8)  # the queue never runs dry
    rows = torch.cat([batch["next", "observation"].flatten(0, 1) for batch in seen.batches])
    assert len(rows.unique(dim=0)) == len(rows) == 12 * 4 * 5
    oldest = {tuple(row) for row in data.replay.rows(0, 200)["observation"].tolist()}
    assert oldest <= {tuple(row) for row in rows.tolist()}


def test_a_window_starts_from_the_state_that_acting_or_the_latest_update_left():
    agent, data, seen = fit("toy_envs:Point-v0", 6, batch_size=1, num_envs=1, train_ratio=1, warmup_steps=0)
    rssm = agent.model.rssm
    for batch, earlier in zip(seen.batches[1:], seen.states, strict=False):  # fresh windows follow each other
        assert torch.equal(batch["context", "h"], earlier["h"][:, -1])
        assert torch.equal(batch["context", "z"], earlier["z"][:, -1])
    acting = data._collector.state
    latest = data.replay.states(np.array([data.replay.written - 2]))  # no update has reached this row
    assert acting["h"].any()
    assert np.array_equal(latest["h"], acting["h"].half())
    assert torch.equal(rssm.latent.unpack(latest["z"]), acting["z"])


def test_the_train_ratio_carries_its_fraction_and_steps_are_the_simulator_s():
    env = EnvConfig("Pendulum-v1", action_repeat=3)
    _, _, seen = fit(env, 6, num_envs=1, warmup_steps=10, train_ratio=8)  # 2.5 actions an update
    assert seen.steps == [3 * (10 + actions) for actions in (3, 5, 8, 10, 13, 15)]
    _, _, seen = fit(env, 6, DreamerV1, num_envs=1, warmup_steps=10, train_ratio=4, burst=4)
    assert seen.steps == [3 * 30] * 4 + [3 * 50] * 2


def test_a_million_frames_take_about_12_gb_and_can_be_on_disk(tmp_path):
    spec = Spec(Box((3, 64, 64), "uint8"), Box.unit(6))
    assert row_bytes(spec) == 12_330
    replay = Replay(1000, directory=tmp_path)
    frames = np.arange(256, dtype=np.uint8).repeat(48).reshape(1, 3, 64, 64)
    replay.append({"observation": frames, **blank_rows(spec, 1)})
    assert np.array_equal(replay.rows(0, 1)["observation"], frames)
    assert 12.28e6 < sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) < 12.4e6


def test_resume_is_exact_from_pixels_and_state_on_disk_after_the_ring_has_wrapped():
    settings = ("experiment=dreamer", "env.id=toy_envs:Lamp-v0", "env.obs=both", "env.image_size=16", "model.depth=8")
    settings += ("data.capacity=40", "data.storage=disk", "callbacks.dreams=null", "trainer.max_steps=20")
    stopped = last_checkpoint(train_until(13, "resumed", *settings))
    collector = stopped["DreamerDataModule"]["ranks"][0]["collector"]
    assert all("actions" in episode for episode in collector["envs"]["episodes"])
    assert collector["policy_state"]["h"].any()
    assert_same_run(train("straight", *settings), train("resumed", *settings))
    assert replay_rows("resumed")[0]["state"]["h"].shape == (40, 16)


def test_a_checkpoint_that_holds_its_replay_holds_the_states_too():
    _, data, _ = fit("toy_envs:Point-v0", 3)
    data.trainer.save_checkpoint("whole.ckpt")
    again = DreamerDataModule("toy_envs:Point-v0", length=5, batch_size=4, num_envs=2)
    agent = DreamerV3(again.spec, **SMALL)
    quiet_trainer(max_steps=6, callbacks=[Batches()]).fit(agent, again, ckpt_path="whole.ckpt")
    straight, _, _ = fit("toy_envs:Point-v0", 6)
    assert all(map(torch.equal, agent.parameters(), straight.parameters()))


def test_another_number_of_ranks_takes_over_episodes_with_their_states():
    [before] = replay_rows(train_until(25, "run", *POINT, "data.num_envs=1", "data.warmup_steps=100"))
    after = replay_rows(train_until(26, "run", *POINT, "data.num_envs=1", "data.warmup_steps=100", "trainer.devices=2"))
    assert abs(len(after[0]["back"]) - len(after[1]["back"])) <= 16
    assert all((rows["back"] == 0).sum() <= 2 for rows in after)  # one stream of the old episodes, and one of the new
    kept = {state.tobytes() for rows in after for state in rows["state"]["h"]}
    assert sum(state.tobytes() in kept for state in before["state"]["h"]) >= len(before["back"]) - 16 * 4


def write_episodes(count, steps=6):
    Path("episodes").mkdir()
    for number in range(count):
        observation = np.float32([[100 + number, step] for step in range(steps + 1)])
        rest = {"action": np.zeros((steps + 1, 1)), "reward": observation[:, 1], "discount": np.ones(steps + 1)}
        np.savez(f"episodes/{number}.npz", state=observation, **rest)
    return "episodes"


def test_the_replay_starts_from_a_dataset_with_no_warm_up():
    _, data, seen = fit("toy_envs:Point-v0", 2, dataset=write_episodes(3), length=10, train_ratio=20)
    assert seen.steps == [2, 4]
    observation = seen.batches[0]["next", "observation"]
    assert torch.equal(seen.batches[0]["next", "reward"][..., 0], observation[..., 1])
    assert (observation[:, -1, 0] > observation[:, 0, 0]).all()  # the episodes are one stream
    assert len(data.replay) == 3 * 7 + 2 + 4


def test_ranks_share_a_dataset_and_a_resumed_run_does_not_read_it_again():
    settings = (*POINT, f"data.dataset={write_episodes(5)}", "trainer.devices=2", "trainer.max_steps=4")
    train_until(2, "run", *settings)
    Path("episodes").rename("moved")
    tags = [set(rows["observation"][:, 0].tolist()) for rows in replay_rows(train("run", *settings))]
    assert [sorted(tag for tag in rank if tag >= 100) for rank in tags] == [[100, 101], [102, 103, 104]]


def test_a_dataset_that_does_not_fit_is_refused_and_not_cut():
    with pytest.raises(UserError, match=r"does not fit the replay.\nSet data.capacity=21"):
        fit("toy_envs:Point-v0", 1, dataset=write_episodes(3), capacity=20)


@needs_real_files
def test_dreamer_s_own_episodes_start_a_run_from_pixels_and_state():
    dataset = SHARED / "dreamer-episodes"
    settings = ("env.id=dmc/walker-walk", "env.obs=both", "+env.kwargs.fast_rendering=true", "env.max_episode_steps=8")
    folder = train("run", "experiment=dreamer", f"data.dataset={dataset}", *settings, "trainer.max_steps=1")
    rows, file = replay_rows(folder)[0], np.load(min(dataset.glob("*.npz")))
    assert np.array_equal(rows["observation"]["pixels"][:501], file["image"].transpose(0, 3, 1, 2))
    assert np.array_equal(rows["observation"]["state"][:501, :14], file["orientations"])
    assert np.array_equal(rows["reward"][:501], file["reward"])
    assert np.allclose(rows["action"][:501], file["action"].clip(-1, 1))
    assert result(folder)["updates"] == 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (("experiment=dreamer", "data.length=1"), "data.length must be at least 2"),
        (("experiment=dreamer", "+data.updates_per_step=1"), "Set data.train_ratio"),
        (("experiment=dreamer", "data.length=200", "data.across_episodes=false"), "enough consecutive steps"),
        (("experiment=sac", "data=dreamer"), "replay context does not suit SAC"),
        (("experiment=sac", "model=dreamer_v1", "~model.width", "~model.lr"), "Give it data=dreamer"),
        (("experiment=sac", "callbacks=dreamer"), "callbacks.dreams is for Dreamer"),
    ],
)
def test_what_cannot_work_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        train("run", *overrides)
