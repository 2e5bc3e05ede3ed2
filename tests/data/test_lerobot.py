"""The folders are from LeRobot's own writers. `robot_files/write.py` says what they hold."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from voltrl.data import OfflineDataModule
from voltrl.datasets.formats import source
from voltrl.errors import UserError

from support import described, read

pytest.importorskip("pyarrow")

V2, V3 = Path("lerobot-v2.1"), Path("lerobot-v3.0")
STATE = {"observations": "state"}


@pytest.fixture(autouse=True)
def unpacked(working_folder):
    for folder in (V2, V3):
        shutil.unpack_archive(Path(__file__).parents[1] / "robot_files" / f"{folder}.tar.xz", filter="data")


def replace_in(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def set_info(folder, **values):
    path = folder / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.mark.parametrize(("folder", "block_bytes"), [(V2, 1 << 24), (V3, 1 << 24), (V3, 40_000)])
def test_each_row_gets_its_own_frames_and_instruction(monkeypatch, folder, block_bytes):
    monkeypatch.setattr(source, "BLOCK_BYTES", block_bytes)
    data = OfflineDataModule(folder)
    episodes, numbers = data.episodes, np.arange(12)
    seen = episodes.observations
    assert (data.env, episodes.lengths.tolist(), episodes.store.on_disk) == (None, [3, 4, 5], True)
    assert [space.kind for space in data.spec.parts.values()] == ["text", "vector", "image", "image"]
    assert seen["state"][:, 0].tolist() == (episodes.actions[:, 0] * 16).tolist() == numbers.tolist()
    assert seen["wrist"][:, 0, 0].tolist() == [[20 * number, 0, 0] for number in numbers]
    np.testing.assert_allclose(seen["top"][:, 32, 8, 0], 20 * numbers, atol=6)  # the video is lossy
    np.testing.assert_allclose(seen["top"][:, 32, 72], [[0, 0, 200]] * 12, atol=15)
    assert episodes.texts == {"instruction": ("lift the cube", "öffne die Tür")}
    assert seen["instruction"].tolist() == [0] * 3 + [1] * 4 + [0] * 5


def test_without_rewards_each_episode_is_said_to_succeed(capsys):
    facts = described(capsys, V3, "+data.columns.observations=[observation.state,instruction]")
    assert (facts["observation_shape"], facts["terminated"]) == ({"instruction": [], "state": [2]}, 3)
    assert "its last step gets 1. +data.columns.rewards=KEY" in facts["assumed"][0]
    assert read(V3, columns=STATE).rewards.nonzero()[0].tolist() == [2, 6, 11]
    plain = read(V3, columns=STATE | {"rewards": None}, terminals="truncate")
    assert (plain.rewards.any(), plain.terminated.any()) == (False, False)


def test_rewards_and_flags_are_read_where_there_are_any():
    episodes = read(V2, columns=STATE)
    assert (episodes.returns.tolist(), episodes.terminated.tolist()) == ([1.5, 9, 22.5], [True, False, True])
    assert read(V2, columns=STATE | {"dones": "next.done"}).terminated.all()
    assert read(V2, columns=STATE | {"actions": ["action", "next.reward"]}).actions[4].tolist() == [0.25, 0.5, 2]
    replace_in(V2 / "meta/info.json", "next.reward", "other")
    assert read(V2, columns=STATE).rewards.nonzero()[0].tolist() == [2, 11]


def test_a_changed_video_is_decoded_again():
    before = read(V2).observations["top"][0].copy()
    first, _, last = sorted(V2.rglob("*.mp4"))
    shutil.copy(last, first)
    assert (before[32, 8, 0], read(V2).observations["top"][0, 32, 8, 0]) == pytest.approx((0, 140), abs=6)


@pytest.mark.parametrize(
    ("info", "message"),
    [
        ({"data_path": "../lerobot-v2.1/meta/info.json"}, "lies outside that folder"),
        ({"video_path": "{video_key.__class__}"}, "must be a path with the fields"),
        ({"data_path": "{chunk_index:0999999999d}"}, "must be a path with the fields"),
        ({"codebase_version": "v1.6"}, "version v1.6"),
        ({"total_episodes": 4}, "declares 4 episodes, and meta lists 3"),
        ({"fps": 20}, "timestamps that match no frame"),
        ({"features": None}, "info.json is truncated or damaged"),
    ],
)
def test_faulty_metadata_is_refused(info, message):
    set_info(V3, **info)
    with pytest.raises(UserError, match=message):
        read(V3)


@pytest.mark.parametrize("suffix", ["mp4", "parquet"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("missing", "It is incomplete"),
        ("cut", "truncated or damaged"),
        ("pointer", "git lfs pull"),
        ("link", "lies outside that folder"),
        ("another", "it has 3 frames, and needs 4|has 0 of the 4 rows of episode 1"),
    ],
)
def test_a_faulty_file_is_named(suffix, fault, message):
    first, path, _ = sorted(V2.rglob(f"episode_*.{suffix}"))
    content = path.read_bytes()
    outside = path.rename("outside")
    if fault == "link":
        path.symlink_to(outside.absolute())
    elif fault != "missing":
        path.write_bytes({"cut": content[:400], "pointer": b"version https://git-lfs"}.get(fault, first.read_bytes()))
    with pytest.raises(UserError, match=message) as refusal:
        read(V2)
    assert path.name in str(refusal.value)


def test_a_playlist_that_poses_as_a_video_is_not_followed():
    path = next(V3.rglob("*.mp4"))
    path.rename(path.with_name("real.mp4"))
    path.write_text("ffconcat version 1.0\nfile real.mp4\n")
    with pytest.raises(UserError, match="truncated or damaged"):
        read(V3)


@pytest.mark.parametrize(("key", "shape"), [("images.top", [64, 64, 3]), ("images.wrist", [3, 20, 20]), ("state", [3])])
def test_a_shape_must_be_as_declared(key, shape):
    features = json.loads((V3 / "meta/info.json").read_text())["features"]
    features[f"observation.{key}"]["shape"] = shape
    set_info(V3, features=features)
    with pytest.raises(UserError, match="the dataset declares"):
        read(V3)
