from dataclasses import replace

import h5py
import numpy as np
import pytest

from voltrl.core import Box, Discrete, Spec
from voltrl.data import OfflineDataModule
from voltrl.data.buffers.episode_sampler import EpisodeSampler
from voltrl.datasets.compatibility import fit_to_spec
from voltrl.errors import UserError

from support import read, write_hdf5

ROWS = np.arange(8)


def transitions(path, env=None):
    """The distinct (observation, next observation, terminated, truncated) that training draws."""
    data = OfflineDataModule(path, env)
    batch = EpisodeSampler(data.episodes, data.spec).sample(500)
    keys = ["observation", ("next", "observation"), ("next", "terminated"), ("next", "truncated")]
    return sorted(set(zip(*(batch[key][:, 0].tolist() for key in keys), strict=True)))


def test_without_next_observations_only_truncated_last_rows_are_dropped():
    path = write_hdf5("data.hdf5", terminals=ROWS == 2, timeouts=ROWS == 5)
    episodes = read(path)
    assert (episodes.lengths.tolist(), episodes.returns.tolist()) == ([3, 3, 2], [3, 12, 13])
    assert transitions(path) == [(0, 1, 0, 0), (1, 2, 0, 0), (2, 2, 1, 0), (3, 4, 0, 0), (4, 5, 0, 1), (6, 7, 0, 1)]


def test_stored_next_observations_end_each_episode():
    following = np.float32([1, 2, 20, 4, 5, 50, 7, 70])[:, None].repeat(3, 1)
    path = write_hdf5("data.hdf5", terminals=ROWS == 2, timeouts=ROWS == 5, next_observations=following)
    assert [step for step in transitions(path) if step[2] or step[3]] == [(2, 20, 1, 0), (5, 50, 0, 1), (7, 70, 0, 1)]
    assert len(transitions(path)) == 8


def test_a_jump_without_a_flag_ends_an_episode():
    following = np.float32([1, 2, 3, 30, 5, 6, 7, 8])[:, None].repeat(3, 1)
    episodes = read(write_hdf5("data.hdf5", next_observations=following))
    assert episodes.lengths.tolist() == [4, 4]
    assert "1 unflagged" in episodes.notes[0]


@pytest.mark.parametrize(("terminal_row", "lengths"), [(-1, [3, 3, 3, 1]), (1, [2, 3, 3, 2]), (2, [3, 3, 3, 1])])
def test_without_timeouts_steps_are_counted_up_to_the_limit(terminal_row, lengths):
    episodes = read(
        write_hdf5("data.hdf5", 10, timeouts=None, terminals=np.arange(10) == terminal_row), episode_length=3
    )
    assert episodes.lengths.tolist() == lengths
    assert "time limit of 3" in episodes.notes[0]


def test_column_vectors_float_flags_doubles_and_metadata():
    arrays = {
        "rewards": ROWS[:, None].astype(">f8"),
        "terminals": (ROWS == 2)[:, None] * 1.0,
        "timeouts": (ROWS == 5) * 1.0,
    }
    episodes = read(write_hdf5("data.hdf5", **arrays, **{"metadata/algorithm": b"SAC", "metadata/iteration": 3}))
    assert (episodes.rewards.shape, episodes.rewards.dtype) == ((8,), np.float32)
    assert (episodes.returns.tolist(), episodes.terminated.tolist()) == ([3, 12, 13], [True, False, False])


def test_actions_are_rescaled_from_the_environment_s_range_and_clipped_with_a_note():
    actions = np.float32([-2, -1, 0, 1, 2, 2, 2, 5])[:, None]
    data = OfflineDataModule(write_hdf5("data.hdf5", actions=actions, terminals=ROWS == 7), "Pendulum-v1")
    assert data.episodes.to_rows(data.spec)["action"][1:, 0].tolist() == [-1, -0.5, 0, 0.5, 1, 1, 1, 1]
    assert "12.50% of the action values" in data.episodes.notes[0]


def test_spaces_come_from_the_data_when_there_is_no_environment():
    wide = write_hdf5("wide.hdf5", actions=np.stack([ROWS / 10, ROWS - 3.0], 1))
    assert OfflineDataModule(wide, None).spec.action == Box((2,), low=(0, -3), high=(np.float32(0.7), 4))
    for actions in (ROWS % 3, ROWS[:, None] % 3):
        data = OfflineDataModule(write_hdf5("choices.hdf5", actions=actions), None)
        assert (data.spec.action, data.episodes.actions.shape) == (Discrete(3), (8,))


def test_images_as_fractions_do_not_fit_a_task_that_observes_bytes():
    episodes = read(write_hdf5("data.hdf5", observations=np.full((8, 2, 2), 0.5)))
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
        ({"terminals": with_value(0.5)}, r"terminals is 0\.5 in row 5"),
        ({"actions": None}, r"lacks actions.*\n.*\+data\.columns\.actions"),
        ({"next_observations": np.zeros((8, 2))}, "next_observations"),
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


def test_a_file_from_a_newer_release_is_refused():
    with h5py.File(write_hdf5("data.hdf5"), "a") as file:
        file.attrs["voltrl"] = '{"format": 99}'
    with pytest.raises(UserError, match="newer release"):
        OfflineDataModule("data.hdf5")


def antmaze(**changes):
    """Two trajectories of six steps. The first is at the goal in steps 2 and 3, and the second from step 4 on."""
    at_goal = np.isin(np.arange(12), [2, 3, 10, 11])
    arrays = {"actions": np.zeros((12, 8)), "rewards": at_goal * 1.0, "infos/goal": np.zeros((12, 2)), **changes}
    return write_hdf5("maze.hdf5", 12, 29, terminals=at_goal, timeouts=np.arange(12) % 6 == 5, **arrays)


@pytest.mark.parametrize("changes", [{}, {"infos/goal": None}, {"rewards": np.zeros(12)}])
def test_antmaze_s_terminals_stop_bootstrapping_and_do_not_end_episodes(changes):
    episodes = read(antmaze(**changes))
    assert (episodes.lengths.tolist(), episodes.terminated.tolist()) == ([6, 6], [False, True])
    assert "antmaze" in episodes.notes[0]
    steps = transitions("maze.hdf5")
    assert [step[:2] for step in steps if step[2]] == [(2, 3), (3, 4), (10, 11), (11, 11)]
    assert [step[0] for step in steps] == [0, 1, 2, 3, 4, 6, 7, 8, 9, 10, 11]


def test_other_goal_tasks_end_at_their_terminals_unless_told_otherwise():
    assert read(antmaze(), terminals="terminate").lengths.tolist() == [3, 1, 2, 5, 1]
    path = write_hdf5("goal.hdf5", terminals=ROWS == 3, timeouts=ROWS == 7, **{"infos/goal": np.zeros((8, 2))})
    assert read(path).lengths.tolist() == [4, 4]
    assert read(path, terminals="continue").lengths.tolist() == [8]


@pytest.mark.parametrize(("force", "words"), [(0, "all-zero"), (1, "not all zero")])
def test_ant_s_contact_forces_are_dropped_for_ant_v4(force, words):
    observations = np.hstack([np.ones((8, 27)), np.full((8, 84), force)])
    path = write_hdf5("ant_medium-v2.hdf5", observations=observations, actions=np.zeros((8, 8)), timeouts=ROWS == 7)
    episodes = OfflineDataModule(path).episodes
    assert np.array_equal(episodes.observations, np.ones((8, 27)))
    assert words in episodes.notes[0]


def test_d4rl_s_own_names_win_over_other_arrays():
    episodes = read(write_hdf5("data.hdf5", states=np.zeros((8, 3)), timeouts=ROWS == 7))
    assert (episodes.observations[:, 0].tolist(), episodes.lengths.tolist()) == (ROWS.tolist(), [8])


@pytest.mark.parametrize(
    ("arrays", "lengths_then", "setting"),
    [
        ({}, [450], {"episode_length": 450}),
        ({"timeouts": None, "truncations": np.arange(450) == 9}, [200, 200, 50], {"columns": {"timeouts": None}}),
    ],
)
def test_a_run_that_split_its_episodes_otherwise_continues_with_a_setting(arrays, lengths_then, setting):
    data = OfflineDataModule(write_hdf5("data.hdf5", 450, **arrays), "Pendulum-v1")
    stored = data.state_dict() | {"checksum": replace(data.episodes, lengths=np.array(lengths_then)).checksum()}
    with pytest.raises(UserError, match=rf"content differs.*\n.*data\.{next(iter(setting))}"):
        data.load_state_dict(stored)
    OfflineDataModule("data.hdf5", "Pendulum-v1", **setting).load_state_dict(stored)
