"""`data.rewards` changes what is learned from, and `data.weights` how often each dataset is drawn."""

import numpy as np
import pytest
import torch

from voltrl.data import OfflineDataModule, ReplayDataModule
from voltrl.errors import UserError

from layouts import npz
from support import last_checkpoint, replay_rows, result, train


def log(rewards, length=4):
    rows = np.arange(len(rewards))
    steps = {"obs": np.ones((len(rows), 3)), "actions": np.full((len(rows), 1), 0.5)}
    return steps | {"rewards": np.float32(rewards), "timeouts": rows % length == length - 1}


@pytest.mark.parametrize("storage", ["memory", "disk"])
@pytest.mark.parametrize(
    ("rewards", "changed"),
    [({"scale": 2, "shift": -1}, [-7, -3, -1, 3]), ({"sparse_at": 0, "shift": -1}, [-1, -1, 0, 0])],
)
def test_a_dataset_s_rewards_change_and_its_return_does_not(rewards, changed, storage):
    data = OfflineDataModule(npz("log.npz", log([-3, -1, 0, 2])), None, rewards=rewards, storage=storage)
    assert (data.episodes.rewards.tolist(), data.episodes.rewards.dtype) == (changed, np.float32)
    assert (data.episodes.returns.tolist(), data.data_return) == ([sum(changed)], -2)


def test_new_steps_get_the_same_change_and_evaluation_does_not():
    command = ["experiment=td3bc_finetune", f"data.dataset={npz('log.npz', log([-1] * 8))}", "env.id=Pendulum-v1"]
    folder = train(
        "run", *command, "data.rewards={sparse_at:-100,shift:6}", "trainer.max_steps=2", "env.max_episode_steps=9"
    )
    (rows,) = replay_rows(folder, last_checkpoint(folder))
    assert set(rows["reward"].tolist()) == {0, 7}  # an episode's first row has no reward
    assert (result(folder)["return_mean"] < 0, result(folder)["data_return"]) == (True, -4)


@pytest.mark.parametrize(("weights", "share"), [(None, 0.9), ([1, 1], 0.5), ([3, 1], 0.25)])
def test_weights_are_shares_of_the_samples(weights, share):
    data = OfflineDataModule([log([0] * 40), log([1] * 360)], None, weights=weights, validation=0.1)
    torch.manual_seed(0)
    for part in (data, data.held_out):
        halves = part.sampler().sample(8000)["next", "reward"].view(2, -1).mean(1)
        assert halves.tolist() == pytest.approx([share, share], abs=0.03)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weights": [1]}, "one for each of the 2"),
        ({"weights": [1, 0]}, r"data\.weights"),
        ({"weights": [1, 1], "num_episodes": 1}, "keeps no episode"),
        ({"rewards": {"offset": 1}}, r"data\.rewards"),
        ({"validation": 1}, r"data\.validation"),
    ],
)
def test_settings_that_cannot_hold_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        OfflineDataModule([log([0] * 4)] * 2, None, **settings).prepare_data()


def test_a_replay_cannot_weigh_its_datasets():
    with pytest.raises(UserError, match=r"leave out data\.weights"):
        ReplayDataModule("Pendulum-v1", dataset=[log([0] * 4)] * 2, weights=[1, 2])


def test_a_run_does_not_continue_with_other_terminations():
    steps = log([1] * 8) | {"terminals": np.arange(8) == 1}
    with pytest.raises(UserError, match=r"Set data\.terminals back"):
        OfflineDataModule(steps, None, terminals="truncate").load_state_dict(
            OfflineDataModule(steps, None).state_dict()
        )
