"""The file is from robomimic's own writer. `robot_files/write.py` says what it holds."""

import json
import shutil
from pathlib import Path

import h5py
import pytest

from voltrl.data import OfflineDataModule
from voltrl.datasets.formats import source
from voltrl.errors import UserError

from support import described, read

FILE = "robomimic.hdf5"


@pytest.fixture(autouse=True)
def unpacked(working_folder):
    shutil.unpack_archive(Path(__file__).parents[1] / "robot_files" / f"{FILE}.tar.xz", filter="data")


def edit():
    return h5py.File(FILE, "r+")


@pytest.mark.parametrize("block_bytes", [2000, 1 << 24])
def test_episodes_come_in_the_order_of_their_numbers(monkeypatch, block_bytes):
    monkeypatch.setattr(source, "BLOCK_BYTES", block_bytes)
    data = OfflineDataModule(FILE)
    episodes = data.episodes
    assert (data.env, episodes.lengths.tolist(), episodes.returns.tolist()) == (None, [3, 4, 5], [1, 0, 2])
    assert episodes.observations["place"][:, 0].tolist() == (episodes.actions[:, 0] * 16).tolist() == [*range(12)]
    assert episodes.final_observations["camera_image"][:, 0, 0, 0].tolist() == [60, 140, 240]
    assert episodes.flags()[0].nonzero()[0].tolist() == [2, 10, 11]
    assert episodes.store.entry is not None
    assert all(words in " ".join(episodes.notes) for words in ("mask/train", "Counter"))


def test_an_episode_can_end_at_its_first_success():
    episodes = read(FILE, terminals="terminate")
    assert (episodes.lengths.tolist(), episodes.terminated.tolist()) == ([3, 4, 4], [True, False, True])
    assert episodes.final_observations["place"][:, 0].tolist() == [3, 7, 11]


@pytest.mark.parametrize("key", ["place", "obs/place"])
def test_keys_and_filter_keys_choose_what_is_read(key):
    episodes = read(FILE, columns={"observations": [key], "episode_ids": "mask/train"})
    assert (list(episodes.observations), episodes.store.on_disk) == (["place"], False)
    assert episodes.final_observations["place"][:, 0].tolist() == [3, 12]
    with pytest.raises(UserError, match=r"no filter key mask/valid\. It has mask/train"):
        read(FILE, columns={"episode_ids": "mask/valid"})


def test_instructions_and_no_next_observations(capsys):
    with edit() as file:
        for name, episode in file["data"].items():
            del episode["next_obs"]
            episode.attrs["ep_meta"] = json.dumps({"lang": "wait" if name == "demo_2" else "lift"})
    episodes = read(FILE)
    assert (episodes.texts, episodes.final_observations) == ({"instruction": ("lift", "wait")}, None)
    assert episodes.observations["instruction"].tolist() == [0] * 3 + [1] * 4 + [0] * 5
    assert (
        described(capsys, FILE, "+data.columns.observations=[place,instruction]")["texts"]["instruction"]["count"] == 2
    )
    assert "instructions are left out" in " ".join(read(FILE, columns={"observations": ["place"]}).notes)


def test_one_episode_can_still_be_named_by_its_paths():
    keys = {"observations": "obs/place", "actions": "actions", "rewards": "rewards", "dones": "dones"}
    assert read(FILE, columns={role: f"data/demo_1/{key}" for role, key in keys.items()}).steps == 3


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("rewards", None, "data/demo_2 has no array rewards"),
        ("obs/place", [[0.0, 0.0]], "data/demo_2: obs/place has 1 rows"),
        ("obs/place", [[0.0]] * 4, "change shape"),
        ("actions", h5py.ExternalLink("other.hdf5", "actions"), "demo_2/actions is a link to another file"),
        ("actions", "outside", "demo_2/actions has its values in another file"),
    ],
)
def test_a_faulty_episode_is_named(key, value, message):
    with edit() as file:
        del file[f"data/demo_2/{key}"]
        if value == "outside":
            file.create_dataset(f"data/demo_2/{key}", (4, 2), "f4", external=[("other.bin", 0, 32)])
        elif value is not None:
            file[f"data/demo_2/{key}"] = value
    with pytest.raises(UserError, match=message):
        read(FILE)
