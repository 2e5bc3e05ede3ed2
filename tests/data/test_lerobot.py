"""The folders are from LeRobot's own writers. `robot_files/write.py` says what they hold."""

import json
import shutil
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest

from voltrl.core import Box, Spec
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


def test_a_snapshot_of_the_hub_s_cache_may_link_to_its_own_blobs_only():
    cache = Path("datasets--me--pick").absolute()
    snapshot = Path(shutil.copytree(V3, cache / "snapshots/abc"))
    (cache / "blobs").mkdir()
    for number, file in enumerate([path for path in snapshot.rglob("*") if path.is_file()]):
        file.symlink_to(file.rename(cache / f"blobs/{number}"))
    assert read(snapshot, columns=STATE).lengths.tolist() == [3, 4, 5]
    (cache / "blobs").symlink_to((cache / "blobs").rename("elsewhere").absolute())
    with pytest.raises(UserError, match="lies outside that folder"):
        read(snapshot, columns=STATE)


CODES = [0, 1, 2, 500, 501, 502, 2047, 2048, 3000, 4093, 4094, 4095]


def add_depth_camera(pixels, **info):
    """Replace the top camera by a lossless video whose frames hold `CODES`."""
    options = {"pix_fmt_in": pixels, "pix_fmt_out": pixels, "codec": "libx265", "quality": None, "fps": 30}
    video = imageio_ffmpeg.write_frames(
        str(next(V3.rglob("*.mp4"))), (32, 32), output_params=["-x265-params", "lossless=1:log-level=none"], **options
    )
    video.send(None)
    for code in CODES:
        video.send(np.full(32 * 32 * (2 if pixels == "gray12le" else 3) // 2, code, "<u2").tobytes())
    video.close()
    features = json.loads((V3 / "meta/info.json").read_text())["features"]
    camera = {"dtype": "video", "shape": [32, 32, 1], "info": {"is_depth_map": True, "video.pix_fmt": pixels} | info}
    set_info(V3, features=features | {"observation.images.top": camera})


@pytest.mark.parametrize("pixels", ["gray12le", "yuv420p12le"])
def test_a_depth_video_keeps_its_twelve_bits(pixels):
    add_depth_camera(pixels)
    assert read(V3).observations["top"][:, 9, 9, 0].tolist() == CODES


@pytest.mark.parametrize("use_log", [False, True])
def test_declared_depths_are_read_in_millimetres(use_log):
    add_depth_camera(
        "gray12le", **{"video.depth_min": 1, "video.depth_max": 8, "video.shift": 0, "video.use_log": use_log}
    )
    depths = read(V3).observations["top"][:, 9, 9, 0]
    assert depths[[0, 6, -1]].tolist() == pytest.approx([1000, 8**0.5 * 1000 if use_log else 4500, 8000], abs=1)


def test_a_model_that_was_trained_on_bytes_of_depth_still_gets_them():
    add_depth_camera("gray12le")
    data = OfflineDataModule(V3, columns={"observations": "top"})
    assert data.read_for(Spec(Box((32, 32, 1), "uint8"), data.spec.action))
    assert data.episodes.observations[:, 9, 9, 0].tolist() == pytest.approx(np.array(CODES) / 16, abs=1.5)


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
