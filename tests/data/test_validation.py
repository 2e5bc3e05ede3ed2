"""Held-out episodes are whole, are never learned from, and measure every offline method."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from tensordict import TensorDict

from voltrl.algorithms.bc import BC, BCDataModule
from voltrl.callbacks import MetricsCSV
from voltrl.checkpoint.format import read_checkpoint
from voltrl.core import Box, Discrete, Policy, Spec
from voltrl.data import OfflineDataModule
from voltrl.errors import UserError
from voltrl.training.validation import action_error

from layouts import npz
from support import (
    assert_same_run,
    differences,
    learned_state,
    metrics,
    quiet_trainer,
    result,
    train,
    train_until,
)


def numbered(count=20, first=0, length=5):
    """Each episode's observations, rewards and (in hundredths) actions are its number."""
    numbers = np.arange(first, first + count, dtype=np.float32).repeat(length)
    ends = np.arange(len(numbers)) % length == length - 1
    steps = {"observations": numbers[:, None].repeat(3, 1), "actions": numbers[:, None] / 100 + 0.005}
    return steps | {"rewards": numbers, "timeouts": ends}


def numbers_in(data):
    return (data.episodes.returns / 5).tolist()


def column(folder, name):
    return {int(row["step"]): float(row[name]) for row in metrics(folder) if row.get(name)}


@pytest.mark.parametrize("storage", ["memory", "disk"])
def test_whole_episodes_are_held_out_alike_for_every_seed(storage):
    file = npz("data.npz", numbered())
    data, other = (OfflineDataModule(file, None, validation=0.25, seed=seed, storage=storage) for seed in (0, 1))
    held = numbers_in(data.held_out)
    assert (len(held), sorted(held + numbers_in(data))) == (5, list(range(20)))
    assert data.held_out.episodes.observations[:, 0].tolist() == np.repeat(held, 5).tolist()
    assert (numbers_in(other.held_out), data.data_return) == (held, 47.5)


@pytest.mark.parametrize(
    ("count", "env", "validation", "held"),
    [(20, None, "auto", 2), (20, "Pendulum-v1", "auto", 0), (20, None, 0, 0), (3, None, "auto", 0), (3, None, 0.1, 1)],
)
def test_how_many_are_held_out(count, env, validation, held):
    assert len(OfflineDataModule(numbered(count), env, validation=validation).episodes.lengths) == count - held


def test_one_episode_cannot_be_split():
    with pytest.raises(UserError, match=r"too few episodes.*data\.validation=0"):
        OfflineDataModule(numbered(1), None, validation=0.1).prepare_data()


def test_each_listed_dataset_gives_its_share():
    held = numbers_in(OfflineDataModule([numbered(10), numbered(30, 10)], None, validation=0.1).held_out)
    assert [number < 10 for number in held] == [True, False, False, False]


def test_no_scale_depends_on_the_held_out_episodes():
    def fitted(steps):
        data = BCDataModule(steps, None, validation=0.25)
        model = BC(data.spec)
        model.measure_dataset(data)
        return data, {name: buffer.tolist() for name, buffer in model.named_buffers()}

    (data, scales), steps = fitted(numbered()), numbered()
    is_held = np.isin(steps["rewards"], numbers_in(data.held_out))
    steps["observations"][is_held], steps["actions"][is_held] = 1e6, 50.5
    other, other_scales = fitted(steps)
    assert (other.spec, other_scales) == (data.spec, scales)
    assert np.mean(numbers_in(data)) == pytest.approx(next(v for k, v in scales.items() if k.endswith("mean"))[0])


def test_a_choice_that_only_a_held_out_episode_makes_is_in_the_space():
    steps = numbered() | {"actions": np.arange(100) % 2}
    held = numbers_in(OfflineDataModule(steps, None, validation=0.1).held_out)
    steps["actions"][int(5 * held[0])] = 2
    assert OfflineDataModule(steps, None, validation=0.1).held_out.spec.action == Discrete(3)


@pytest.mark.parametrize("storage", ["memory", "disk"])
def test_robomimic_s_own_split_is_used(storage):
    shutil.unpack_archive(Path(__file__).parents[1] / "robot_files/robomimic.hdf5.tar.xz", filter="data")
    with h5py.File("robomimic.hdf5", "r+") as file:
        file["mask/valid"] = [b"demo_2"]
    data = OfflineDataModule("robomimic.hdf5", validation=0.5, storage=storage)
    assert (data.episodes.lengths.tolist(), data.held_out.episodes.lengths.tolist()) == ([3, 5], [4])
    assert data.held_out.episodes.observations["place"][:, 0].tolist() == [3, 4, 5, 6]
    assert OfflineDataModule("robomimic.hdf5", storage=storage).episodes.lengths.tolist() == [3, 4, 5]


@pytest.mark.parametrize(
    ("space", "taken", "error"), [(Box.unit(2), [[0.5, 0], [1, 1], [1, 0]], 0.5625), (Discrete(3), [0, 2, 1], 0.5)]
)
def test_the_action_error_leaves_out_padding(space, taken, error):
    class Zero(Policy):
        def forward(self, step, state, *, explore):
            return TensorDict(action=torch.zeros(1, *space.shape), batch_size=[1]), state

    steps = {"observation": torch.zeros(1, 3, 1), "action": torch.tensor([taken]), "mask": torch.arange(3)[None] < 2}
    assert action_error(Zero(Spec(Box((1,)), space)), TensorDict(steps, [1, 3])) == error


def test_validate_gives_the_loss_of_the_held_out_episodes():
    data = BCDataModule(numbered(2), None, validation=0.5, action_bounds=[-1, 1])
    (logged,) = quiet_trainer().validate(model := BC(data.spec), data, verbose=False)
    held = data.held_out.episodes
    expected = float((model.policy().act(held.observations[0]) - held.actions[0])[0] ** 2)
    assert (logged["val/actor_loss"], logged["val/action_error"]) == pytest.approx((expected, expected), rel=1e-4)


def test_with_no_environment_the_least_error_chooses_the_best_and_training_is_as_without_it():
    """TD3+BC has target networks and noise, which a validation could disturb."""
    npz("all.npz", steps := numbered())
    command = ["experiment=td3bc", "env.id=null", "trainer.max_steps=25", "callbacks.checkpoints.keep=all"]
    folder = train("held", *command, "data.dataset=all.npz")
    errors = column(folder, "val/action_error")
    assert list(errors) == list(column(folder, "val/critic_loss")) == [10, 20, 25]
    assert read_checkpoint(folder / "checkpoints/best.ckpt")["global_step"] == min(errors, key=errors.get)
    kept = np.isin(steps["rewards"], numbers_in(OfflineDataModule(steps, None, validation=0.1)))
    npz("rest.npz", {name: values[kept] for name, values in steps.items()})
    alone = train("alone", *command, "data.dataset=rest.npz", "data.validation=0")
    assert differences(learned_state(folder), learned_state(alone)) == []
    assert (column(alone, "val/action_error"), result(folder)["data_return"]) == ({}, 47.5)
    for update in (10, 13):
        train_until(update, "stopped", *command, "data.dataset=all.npz")
    assert_same_run(folder, train("stopped", *command, "data.dataset=all.npz"))


def test_self_log_stays_on_its_rows_after_a_resume():
    class Logging(BC):
        def training_step(self, batch):
            super().training_step(batch)
            self.log("update", float(self.global_step))

    for updates, start in ((2, None), (4, "last.ckpt")):
        data = BCDataModule(numbered(), None, validation=0.1, eval_every=2)
        trainer = quiet_trainer(max_steps=updates, log_every_n_steps=1, logger=MetricsCSV("."))
        trainer.fit(Logging(data.spec), data, ckpt_path=start)
        trainer.save_checkpoint("last.ckpt")
    assert column(".", "update") == {1: 1, 2: 2, 3: 3, 4: 4}


def test_two_ranks_validate_together_and_resume():
    command = ["experiment=bc", f"data.dataset={npz('all.npz', numbered())}", "env.id=null", "trainer.devices=2"]
    train_until(20, "stopped", *command)
    assert_same_run(train("whole", *command), train("stopped", *command))
    assert list(column("whole", "val/action_error")) == [10, 20, 30]


@pytest.mark.parametrize(
    ("experiment", "name"),
    [
        ("iql", "critic_loss"),
        ("fql", "action_error"),
        ("qtransformer", "action_error"),
        ("tdmpc2_multitask", "reward_loss"),
    ],
)
def test_every_offline_method_is_validated(experiment, name):
    command = [f"data.dataset={npz('all.npz', numbered())}", "env.id=null", "trainer.max_steps=1"]
    folder = train("run", f"experiment={experiment}", *command)
    assert 0 < column(folder, f"val/{name}")[1] < np.inf
    assert read_checkpoint(folder / "checkpoints/best.ckpt")["run"]["best"]["monitor"].startswith("val/")
