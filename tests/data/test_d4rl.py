import h5py
import numpy as np
import pytest

from voltrl.core import Box, Discrete, Spec
from voltrl.data import OfflineDataModule
from voltrl.data.fitting import fit_to_spec
from voltrl.data.formats import d4rl
from voltrl.data.replay import Replay
from voltrl.errors import UserError

from support import ROOT, result, train, write_hdf5

SHARED = ROOT.parent / "shared" / "data"
ROWS = np.arange(8)


def transitions(path, env=None):
    """The distinct (observation, next observation, terminated, truncated) that training draws."""
    data = OfflineDataModule(path, env)
    rows = data.episodes.to_rows(data.spec)
    replay = Replay(len(rows["back"]))
    replay.append(rows)
    batch = replay.sample(500)
    keys = ["observation", ("next", "observation"), ("next", "terminated"), ("next", "truncated")]
    return sorted(set(zip(*(batch[key][:, 0].tolist() for key in keys), strict=True)))


def test_without_next_observations_only_truncated_last_rows_are_dropped():
    path = write_hdf5("data.hdf5", terminals=ROWS == 2, timeouts=ROWS == 5)
    episodes = d4rl.read(path)
    assert (episodes.lengths.tolist(), episodes.returns.tolist()) == ([3, 3, 2], [3, 12, 13])
    assert transitions(path) == [(0, 1, 0, 0), (1, 2, 0, 0), (2, 2, 1, 0), (3, 4, 0, 0), (4, 5, 0, 1), (6, 7, 0, 1)]


def test_stored_next_observations_end_each_episode():
    following = np.float32([1, 2, 20, 4, 5, 50, 7, 70])[:, None].repeat(3, 1)
    path = write_hdf5("data.hdf5", terminals=ROWS == 2, timeouts=ROWS == 5, next_observations=following)
    assert [step for step in transitions(path) if step[2] or step[3]] == [(2, 20, 1, 0), (5, 50, 0, 1), (7, 70, 0, 1)]
    assert len(transitions(path)) == 8


def test_a_jump_without_a_flag_ends_an_episode():
    following = np.float32([1, 2, 3, 30, 5, 6, 7, 8])[:, None].repeat(3, 1)
    episodes = d4rl.read(write_hdf5("data.hdf5", next_observations=following))
    assert episodes.lengths.tolist() == [4, 4]
    assert "1 unflagged" in episodes.notes[0]


@pytest.mark.parametrize(("terminal_row", "lengths"), [(-1, [3, 3, 3, 1]), (1, [2, 3, 3, 2]), (2, [3, 3, 3, 1])])
def test_without_timeouts_steps_are_counted_up_to_the_limit(terminal_row, lengths):
    episodes = d4rl.read(write_hdf5("data.hdf5", 10, timeouts=None, terminals=np.arange(10) == terminal_row), 3)
    assert episodes.lengths.tolist() == lengths
    assert "time limit of 3" in episodes.notes[0]


def test_column_vectors_float_flags_doubles_and_metadata():
    arrays = {
        "rewards": ROWS[:, None].astype(">f8"),
        "terminals": (ROWS == 2)[:, None] * 1.0,
        "timeouts": (ROWS == 5) * 1.0,
    }
    episodes = d4rl.read(write_hdf5("data.hdf5", **arrays, **{"metadata/algorithm": b"SAC", "metadata/iteration": 3}))
    assert (episodes.rewards.shape, episodes.rewards.dtype) == ((8,), np.float32)
    assert (episodes.returns.tolist(), episodes.terminated.tolist()) == ([3, 12, 13], [True, False, False])


def test_actions_are_rescaled_from_the_environment_s_range_and_clipped_with_a_note():
    actions = np.float32([-2, -1, 0, 1, 2, 2, 2, 5])[:, None]
    data = OfflineDataModule(write_hdf5("data.hdf5", actions=actions, terminals=ROWS == 7), "Pendulum-v1")
    assert data.episodes.to_rows(data.spec)["action"][1:, 0].tolist() == [-1, -0.5, 0, 0.5, 1, 1, 1, 1]
    assert "12.50% of the action values" in data.episodes.notes[0]


def test_spaces_come_from_the_data_when_there_is_no_environment():
    wide = write_hdf5("wide.hdf5", actions=np.stack([ROWS / 10, ROWS - 3.0], 1))
    assert OfflineDataModule(wide, None).spec.action == Box((2,), low=(-1, -3), high=(1, 4))
    for actions in (ROWS % 3, ROWS[:, None] % 3):
        data = OfflineDataModule(write_hdf5("choices.hdf5", actions=actions), None)
        assert (data.spec.action, data.episodes.actions.shape) == (Discrete(3), (8,))


def test_images_as_fractions_do_not_fit_a_task_that_observes_bytes():
    episodes = d4rl.read(write_hdf5("data.hdf5", observations=np.full((8, 2, 2), 0.5)))
    with pytest.raises(UserError, match=r"row 0 is 0\.5, not one of 0 to 255"):
        fit_to_spec(episodes, Spec(Box((2, 2), "uint8"), Discrete(2)), "data", "task")


def with_value(value, row=5):
    return np.where(row == ROWS, value, 0.0)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"observations": with_value(np.nan)[:, None].repeat(3, 1)}, "observations has a NaN in row 5"),
        ({"rewards": with_value(np.inf, 2)}, "rewards has an infinite value in row 2"),
        ({"actions": with_value(1e300)}, "actions has an infinite value in row 5"),
        ({"terminals": with_value(np.nan)}, "terminals has a NaN in row 5"),
        ({"rewards": np.zeros(7)}, "rewards has 7 rows and actions has 8"),
        ({"rewards": np.zeros((8, 2))}, "not one value a step"),
        ({"rewards": np.array([b"x"] * 8)}, "rewards must be an array of numbers"),
        ({"terminals": None}, "lacks terminals"),
        ({"next_observations": np.zeros((8, 2))}, "next_observations"),
        ({"episode_terminals": ROWS == 3}, "d3rlpy's layout"),
        ({"infos/goal": np.zeros((8, 2)), "terminals": ROWS > 3}, "antmaze's layout"),
        ({"rows": 0}, "holds no steps"),
        ({"observation_size": 4}, r"does not fit Pendulum-v1.*observations \[4\].*observations \[3\].*\n.*env\.id"),
        ({"actions": np.zeros((8, 2))}, r"actions \[2\].*actions \[1\]"),
    ],
)
def test_bad_content_is_named(arrays, message):
    with pytest.raises(UserError, match=message):
        OfflineDataModule(write_hdf5("data.hdf5", **arrays), "Pendulum-v1").prepare_data()


def test_continuous_actions_do_not_fit_a_discrete_task():
    with pytest.raises(UserError, match=r"row 5 is 0\.5, not one of 0 to 1"):
        OfflineDataModule(
            write_hdf5("data.hdf5", observation_size=4, actions=with_value(0.5)), "CartPole-v1"
        ).prepare_data()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content[: len(content) // 2], "is truncated"),
        (lambda content: content[:20], "is truncated"),
        (lambda _: b"", "is empty"),
        (lambda _: b"\n<!DOCTYPE html><html>Not found", "is a web page"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        (lambda _: b"a,b\n1,2\n", "is not an HDF5 file"),
    ],
)
def test_bad_files_are_called_what_they_are(change, message):
    path = write_hdf5("data.hdf5")
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(UserError, match=message):
        d4rl.read(path)


def test_a_file_from_a_newer_release_is_refused():
    with h5py.File(write_hdf5("data.hdf5"), "a") as file:
        file.attrs["voltrl"] = '{"format": 99}'
    with pytest.raises(UserError, match="newer release"):
        OfflineDataModule("data.hdf5")


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the excerpts of D4RL's files")
@pytest.mark.parametrize(
    ("name", "env", "steps", "terminations", "mean_return"),
    [
        ("hopper_medium-v2", "Hopper-v4", 911, 2, 1438.95),
        ("hopper_medium", "Hopper-v4", 524, 2, 860.02),
        ("hopper_medium_replay-v1", "Hopper-v4", 49, 2, 24.12),
        ("hopper_random-v1", "Hopper-v4", 50, 2, 24.23),
        ("halfcheetah_medium-v2", "HalfCheetah-v4", 2000, 0, 4774.75),
        ("halfcheetah_medium", "HalfCheetah-v4", 1898, 1, 3986.30),
        ("halfcheetah_medium_replay-v1", "HalfCheetah-v4", 2000, 0, -304.30),
        ("halfcheetah_random-v1", "HalfCheetah-v4", 2000, 0, -299.68),
        ("ant_medium_replay-v1", "Ant-v4", 70, 2, -42.80),
        ("door-human-v0", None, 300, 1, 260.21),
        ("door-human-v1", None, 600, 0, 375.28),
        ("door-cloned-v1", None, 400, 0, -62.38),
    ],
)
def test_real_files_read_right_and_train(name, env, steps, terminations, mean_return):
    path = SHARED / "d4rl" / f"{name}.hdf5"
    episodes = OfflineDataModule(path).episodes
    assert (episodes.steps, len(episodes.lengths), episodes.terminated.sum()) == (steps, 2, terminations)
    folder = train(
        "run", "experiment=qtransformer", f"data.dataset={path}", "trainer.max_steps=2", "env.max_episode_steps=5"
    )
    assert (result(folder)["env"], result(folder)["updates"]) == (env, 2)
    assert result(folder)["data_return"] == pytest.approx(mean_return, abs=0.01)
    assert (result(folder)["score"] is None) == (env is None)
