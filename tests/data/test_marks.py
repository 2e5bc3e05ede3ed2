"""An array that marks ends, episodes or bootstrapping is read rightly, or named in a refusal."""

import h5py
import numpy as np
import pytest

from voltrl.checkpoint.migrations import upgrade_config
from voltrl.errors import UserError

from layouts import npz
from support import read

ROWS = np.arange(12)
ENDS = ROWS % 4 == 3
STEPS = {"observations": ROWS[:, None] + 0.5, "actions": (ROWS[:, None] + 1) / 20, "rewards": ROWS * 1.0}
NEVER = np.zeros(12, bool)


def hdf5(name, arrays):
    with h5py.File(name, "w") as file:
        file.update(arrays)
    return name


@pytest.mark.parametrize("save", [npz, hdf5])
@pytest.mark.parametrize("ends", ["terminals", "dones", "timeouts"])
@pytest.mark.parametrize("dtype", [float, bool, np.int8])
def test_masks_stop_bootstrapping_and_the_other_flag_ends_episodes(save, ends, dtype):
    solved = np.isin(ROWS, (1, 2, 7))
    episodes = read(
        save("data.h5" if save is hdf5 else "data.npz", STEPS | {ends: ENDS, "masks": (~solved).astype(dtype)})
    )
    assert (episodes.lengths.tolist(), episodes.flags()[0].tolist()) == ([4, 4, 4], solved.tolist())
    assert "Bootstrapping stops where masks is 0." in episodes.notes


@pytest.mark.parametrize(("key", "usual"), [("masks", 1), ("discount", 0.99), ("nonterminal", 1)])
def test_the_advice_for_a_flag_that_is_0_at_the_end_reads_it_rightly(key, usual):
    arrays = STEPS | {"terminals": NEVER, "timeouts": ENDS, key: np.where(ROWS == 5, 0, usual)}
    with pytest.raises(UserError, match=rf"If it holds the terminals.*\+data\.columns\.terminals={key}"):
        read(arrays)
    episodes = read(arrays, columns={"terminals": key, "ignore": ["terminals"]})
    assert (episodes.lengths.tolist(), episodes.flags()[0].nonzero()[0].tolist()) == ([4, 4, 4], [5])


@pytest.mark.parametrize("save", [npz, hdf5])
@pytest.mark.parametrize(
    ("key", "values", "advice"),
    [
        ("is_terminal", ROWS == 3, "terminals=is_terminal"),
        ("infos/TimeLimit.truncated", ROWS == 5, "timeouts=infos/TimeLimit.truncated"),
        ("traj_id", ROWS // 2, "episode_ids=traj_id"),
        ("episode", np.array([b"a"] * 6 + [b"b"] * 6), "In its place"),
        ("episode_ends", np.arange(2, 13, 2), "In its place"),
        ("timestep", ROWS % 2, "In its place"),
        ("valids", ROWS != 5, "In its place"),
    ],
)
def test_a_mark_that_says_more_than_the_flags_is_refused(save, key, values, advice):
    path = save("data.h5" if save is hdf5 else "data.npz", STEPS | {"terminals": NEVER, "timeouts": ENDS, key: values})
    with pytest.raises(UserError, match=f"{key} may say how episodes end.*\n.*{advice}"):
        read(path)
    assert read(path, columns={"ignore": [key]}).lengths.tolist() == [4, 4, 4]


def test_marks_that_repeat_the_flags_and_other_arrays_are_left_alone():
    others = {
        "is_first": ROWS % 4 == 0,
        "is_last": ENDS,
        "discount": 1.0 - (ROWS == 3),
        "traj_id": ROWS // 4,
        "timestep": ROWS % 4,
        "episode_lengths": np.array([4, 4, 4]),
        "start_time": ROWS / 7,
        "last_action": ROWS % 2,
    }
    episodes = read(STEPS | {"terminals": ROWS == 3, "timeouts": ENDS & (ROWS != 3)} | others)
    assert (episodes.lengths.tolist(), episodes.terminated.tolist()) == ([4, 4, 4], [True, False, False])


def test_d4rl_s_layout_does_not_hide_other_flags():
    path = hdf5("data.h5", STEPS | {"terminals": NEVER, "dones": ENDS})
    with pytest.raises(UserError, match="dones may say how episodes end"):
        read(path)
    assert read(path, columns={"dones": "dones"}).lengths.tolist() == [4, 4, 4]


def test_time_limits_as_terminals_are_a_question_in_any_hdf5_but_d4rl_s_own():
    with pytest.raises(UserError, match="may be a time limit"):
        read(hdf5("mine.hdf5", STEPS | {"terminals": ENDS}))
    assert read(hdf5("kitchen_microwave_kettle_light_slider-v0.hdf5", STEPS | {"terminals": ENDS})).terminated.all()


@pytest.mark.parametrize(
    ("key", "blank"), [("is_first", ROWS % 4 == 0), ("is_last", ENDS), ("discount", ROWS % 4 == 0)]
)
def test_no_role_is_offered_for_rows_that_are_not_whole_steps(key, blank):
    arrays = STEPS | {"actions": 0.5 * ~blank, key: np.ones(12) if key == "discount" else blank}
    for columns in ({}, {"dones": key}):
        with pytest.raises(UserError, match=f"has {key}, and a blank action"):
            read(arrays, columns=columns)


def test_a_run_of_format_1_goes_on_reading_its_file_as_it_did():
    path = npz("data.npz", STEPS | {"timeouts": ENDS, "masks": ROWS != 5, "valids": ROWS != 6})
    runs = [{"config": {"data": {"dataset": name, "columns": {}}}} for name in (str(path), "hopper-medium-v2")]
    for run in runs:
        upgrade_config(run["config"])
    assert not read(path, columns=runs[0]["config"]["data"]["columns"]).flags()[0].any()
    assert runs[1]["config"]["data"]["columns"] == {}


def time_steps(**changes):
    time = (ROWS % 4).astype(np.float32)
    kinds = {"step_type": (time > 0).astype(int) + (time == 3), "discount": 1.0 - (ROWS == 7)}
    return {"observation": time[:, None], "action": time[:, None] / 10, "reward": time} | kinds | changes


@pytest.mark.parametrize("save", [npz, hdf5])
@pytest.mark.parametrize("columns", [{}, {"terminals": "discount"}, {"dones": None}])
def test_a_time_step_holds_the_action_that_led_to_it(save, columns):
    episodes = read(save("data.h5" if save is hdf5 else "data.npz", time_steps()), columns=columns)
    assert episodes.observations[:, 0].tolist() == [0, 1, 2] * 3
    assert episodes.rewards.tolist() == pytest.approx(episodes.actions[:, 0] * 10) == [1, 2, 3] * 3
    assert (episodes.terminated.tolist(), episodes.final_observations.tolist()) == ([False, True, False], [[3]] * 3)


@pytest.mark.parametrize("changes", [{"action": np.ones((12, 1))}, {"step_type": np.ones(12)}])
def test_time_steps_of_another_convention_are_refused(changes):
    with pytest.raises(UserError, match="dm_env's"):
        read(time_steps(**changes))
