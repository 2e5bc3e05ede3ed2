"""Diffusion Policy's zarr, ManiSkill's trajectories and tables, each written as its project's own code does."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

from voltrl.data import OfflineDataModule
from voltrl.errors import UserError

from support import described, read

ROWS = np.arange(7, dtype=np.float32)
STATES = np.stack([ROWS + 0.5, -ROWS], 1)


def replay_buffer(version=2, ends=(3, 7), **arrays):
    root = pytest.importorskip("zarr").open_group("demos.zarr", mode="w", zarr_format=version)
    root.create_array("meta/episode_ends", data=np.array(ends))
    images = np.full((7, 16, 16, 3), 9, np.uint8)
    for key, values in {"state": STATES, "img": images, "action": STATES / 10, "timestamp": ROWS, **arrays}.items():
        root.create_array(f"data/{key}", data=values, chunks=(2, *values.shape[1:]))
    return "demos.zarr"


@pytest.mark.parametrize(("version", "is_zipped"), [(2, False), (2, True), (3, False)])
def test_a_replay_buffer_is_read_as_successful_demonstrations(version, is_zipped):
    path = replay_buffer(version)
    data = OfflineDataModule(shutil.make_archive(path, "zip", path) if is_zipped else path)
    episodes = data.episodes
    assert (data.env, list(episodes.observations), episodes.lengths.tolist()) == (None, ["img", "state"], [3, 4])
    assert np.array_equal(episodes.observations["state"], STATES)
    assert np.array_equal(episodes.actions, STATES / 10)
    assert (episodes.rewards.nonzero()[0].tolist(), episodes.terminated.tolist()) == ([2, 6], [True, True])


def test_its_own_rewards_and_flags_are_read_and_a_change_is_noticed():
    read(replay_buffer(reward=ROWS + 1, done=ROWS == 2), storage="disk", columns={"observations": "state"})
    pytest.importorskip("zarr").open_group("demos.zarr", mode="r+")["data/reward"][:] = ROWS
    episodes = read("demos.zarr", storage="disk", columns={"observations": "state"})
    assert (episodes.returns.tolist(), episodes.terminated.tolist()) == ([3, 18], [True, False])


def test_a_faulty_store_is_refused():
    with pytest.raises(UserError, match="episode_ends must rise, and end at the 7 rows"):
        read(replay_buffer(ends=(3, 6)))
    Path(replay_buffer(), "data/state/1.0").unlink()
    with pytest.raises(UserError, match="chunks of state are missing"):
        read("demos.zarr")
    header = Path(replay_buffer(), "data/state/.zarray")
    for codec, message in (("pickle", "pickle"), ("imagecodecs_jpegxl", "compression that zarr lacks")):
        header.write_text(json.dumps(json.loads(header.read_text()) | {"compressor": {"id": codec}}))
        with pytest.raises(UserError, match=message):
            read("demos.zarr")


def trajectories(observed=True):
    """The task is solved from an episode's third step on, and the recording goes on past that and past a time limit."""
    with h5py.File("trajectory.h5", "w") as file:
        for number, steps in ((10, 2), (2, 4)):
            group, time = file.create_group(f"traj_{number}"), np.arange(steps)
            states = np.full((steps + 1, 2), number) + np.arange(steps + 1.0)[:, None]
            group.update({"actions": states[:-1] / 20, "success": time > 1, "terminated": time > 1})
            group.update({"truncated": time > 0, "env_states/actors/cube": states})
            group.create_group("obs/extra" if observed else "obs")
            group.update({"obs/agent/qpos": states} if observed else {})
    return "trajectory.h5"


def test_maniskill_s_trajectories():
    data = OfflineDataModule(trajectories())
    episodes = data.episodes
    assert (data.env, list(data.spec.parts), episodes.lengths.tolist()) == (None, ["agent/qpos"], [4, 2])
    assert episodes.observations["agent"]["qpos"][:, 0].tolist() == [2, 3, 4, 5, 10, 11]
    assert episodes.final_observations["agent"]["qpos"][:, 0].tolist() == [6, 12]
    assert episodes.rewards.tolist() == episodes.flags()[0].tolist() == [0, 0, 1, 1, 0, 0]
    assert read("trajectory.h5", terminals="terminate").lengths.tolist() == [3, 2]


def test_maniskill_s_raw_demonstrations_need_a_replay():
    with pytest.raises(UserError, match="replay_trajectory"):
        read(trajectories(observed=False))
    assert read("trajectory.h5", columns={"observations": "env_states/actors/cube"}).observations.shape == (6, 2)


CSV = """episode,step,obs_10,obs_2,action,reward,terminated,truncated,remark
a,0,0.5,1,0.25,1,False,False,
a,1,1.5,2,0.5,2,True,False,"fell, hard"
b,0,2.5,3,0.75,4,False,True,
"""


def table(text=CSV):
    pytest.importorskip("pyarrow")
    Path("log.csv").write_bytes(text.encode())
    return "log.csv"


TYPED = CSV.replace('"fell, hard"', "").replace(",", ", ").replace("reward", "Reward") + "  \n"
SPREADSHEET = "\ufeff" + (CSV.replace(",", ";").replace(".", ",").replace("True", "TRUE") + ";" * 8 + "\n")


@pytest.mark.parametrize("text", [CSV, SPREADSHEET.replace("\n", "\r\n"), CSV.replace(",", "\t"), TYPED])
def test_numbered_columns_are_one_array(text):
    episodes = read(table(text))
    assert episodes.observations.tolist() == [[1, 0.5], [2, 1.5], [3, 2.5]]
    assert (episodes.actions.ravel().tolist(), episodes.returns.tolist()) == ([0.25, 0.5, 0.75], [3, 4])
    assert episodes.terminated.tolist() == [True, False]


def test_listed_columns_are_one_array(capsys):
    text = CSV.replace("obs_10,obs_2", "x,y").replace("remark", "instruction")
    path = table(text)
    for keys, first in ((["y", "x"], [1, 0.5]), (["x", "y"], [0.5, 1])):
        assert read(path, columns={"observations": keys}, storage="disk").observations[0].tolist() == first
    facts = described(capsys, "log.csv", "+data.columns.observations=[x,y,instruction]")
    assert (facts["format"], facts["observation_shape"]) == ("table", {"state": [2], "instruction": []})


def test_parquet_holds_lists():
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    columns = {"observation.state": STATES.tolist(), "action": (STATES / 8).tolist(), "next.reward": ROWS}
    Path("logs").mkdir()
    for name in "ab":
        ends = {"episode_index": ROWS // 4, "truncated": ROWS % 4 == 3, "terminated": ROWS == 6}
        parquet.write_table(pyarrow.table(columns | ends), f"logs/{name}.parquet", row_group_size=3)
    episodes = read("logs")
    assert (episodes.returns.tolist(), episodes.terminated.tolist()) == ([6, 15] * 2, [False, True] * 2)
    assert np.array_equal(episodes.observations, np.concatenate([STATES] * 2))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1.5", "1.5 m", "obs_10 has '1.5 m' in row 1"),
        ("0.75", "", "action has nothing in row 2"),
        ("0.75", '"[1, 2]"', r"action has '\[1, 2\]' in row 2"),
        ("b,0,2.5", "b,0,1,1,1,1,False,True,\na,2,2.5", "Sort the table by episode"),
        ("a,0", "a,2", "step may say how episodes end"),
        ("remark", "reward", "more than one column reward"),
        ("episode,", "Robot log\nepisode,", "names in the first line"),
    ],
)
def test_a_faulty_table_is_refused(old, new, message):
    with pytest.raises(UserError, match=message):
        read(table(CSV.replace(old, new)))
