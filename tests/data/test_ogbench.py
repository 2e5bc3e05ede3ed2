"""OGBench's files are held to what its own package reads from them."""

import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

from voltrl.core import EnvConfig
from voltrl.data import OfflineDataModule
from voltrl.datasets import ogbench_play
from voltrl.datasets.catalog import dataset_file
from voltrl.datasets.formats import ogbench as reader
from voltrl.datasets.formats.recognition import read_path
from voltrl.datasets.settings import Reading
from voltrl.envs import env_spec
from voltrl.errors import UserError

from support import metrics, result, train

ogbench = pytest.importorskip("ogbench")
pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")
NAME, ENV = "cube-single-play-singletask-task2-v0", "ogbench/cube-single-singletask-task2-v0"


@pytest.fixture
def file():
    """Three episodes of 5 steps. The cube is at the goal of task 2 in rows 2, 3 and 10."""
    random, path = np.random.default_rng(0), Path("files/cube-single-play-v0.npz")
    sizes = {"observations": 28, "actions": 5, "qpos": 21, "qvel": 20}
    rows = {key: random.uniform(-1, 1, (18, size)).astype(np.float32) for key, size in sizes.items()}
    rows["qpos"][[2, 3, 10], 14:17], rows["terminals"] = (0.5, 0, 0.02), np.arange(18) % 6 == 5
    path.parent.mkdir()
    np.savez(path, **rows)
    np.savez(reader.validation_file(path), **{key: values[:6] for key, values in rows.items()})
    return path


def test_a_file_is_read_as_the_package_reads_it(file, monkeypatch):
    monkeypatch.setattr(reader, "BLOCK_BYTES", 13 * 28 * 4)
    _, theirs, held_out = ogbench.make_env_and_datasets(NAME, dataset_path=str(file))
    ours = OfflineDataModule(file.parent, ENV).episodes
    assert ours.lengths.tolist() == [5, 5, 5]
    assert np.flatnonzero(ours.flags()[0]).tolist() == np.flatnonzero(theirs["masks"] == 0).tolist() == [2, 3, 9]
    for key in ("observations", "actions", "rewards"):
        assert np.array_equal(getattr(ours, key), theirs[key])
    assert np.array_equal(ours.final_observations, theirs["next_observations"][theirs["terminals"] == 1])
    (block,) = read_path(file, Reading(env_id=ENV, validation="auto")).validation.blocks()
    assert np.array_equal(block.rewards, held_out["rewards"])


def test_the_cache_keeps_each_task_s_rewards_apart(file):
    envs = (ENV, ENV.replace("task2", "task1"))
    assert [OfflineDataModule(file, env, storage="disk").episodes.rewards.sum() for env in envs] == [-12, -15]


def test_a_name_downloads_both_files_and_gives_its_task(file, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=file.parent)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("VOLTRL_OGBENCH_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("VOLTRL_OGBENCH_DIR", "downloads")
        rewards = OfflineDataModule(NAME, None).episodes.rewards
        server.shutdown()
    assert (rewards.sum(), OfflineDataModule(NAME).env.id) == (-12, ENV)
    assert sorted(path.name for path in Path("downloads").glob("*.npz")) == sorted(
        p.name for p in file.parent.iterdir()
    )


@pytest.mark.parametrize(
    ("dataset", "env", "message"),
    [
        ("files", None, "has rewards only for a task"),
        ("files", "ogbench/cube-double-singletask-v0", r"observations of shape \(28,\)"),
        ("files", "ogbench/cube-single-v0", "no single task cube-single-v0"),
        (NAME, ENV.replace("task2", "task1"), "has the rewards of"),
        ("cube-single-play-v0", None, "Name a task, as in cube-single-play-singletask-v0"),
        ("cube-singel-play-singletask-local", None, "no single task"),
        ("antmaze-large-navigate-singletask-local", None, "generates only"),
    ],
)
def test_mistakes_are_named(file, dataset, env, message):
    with pytest.raises(UserError, match=message):
        _ = OfflineDataModule(dataset, env).episodes


def test_generation_continues_after_a_stop_and_gives_the_same_files(monkeypatch):
    name, played, play = "cube-single-play-singletask-local", [], ogbench_play._play
    monkeypatch.setattr(ogbench_play, "EPISODE_STEPS", 10)
    monkeypatch.setenv("VOLTRL_DATA_DIR", "data")
    straight = dict(np.load(dataset_file(name, 30)))
    shutil.rmtree("data")

    def stopping_once(domain):
        played.append(domain)
        if len(played) == 3:
            raise KeyboardInterrupt
        return play(domain)

    monkeypatch.setattr(ogbench_play, "_play", stopping_once)
    with pytest.raises(KeyboardInterrupt):
        dataset_file(name, 30)
    data = OfflineDataModule(name, generated_steps=30)
    assert "generated here" in data.summary()
    assert (len(played), data.episodes.lengths.tolist()) == (3 + 2, [10] * 3)
    continued, held_out = (np.load(path) for path in sorted(Path("data/ogbench").glob("*.npz"), reverse=True))
    assert all(np.array_equal(straight[key], continued[key]) for key in straight)
    assert len({row.tobytes() for file in (continued, held_out) for row in file["observations"][::11]}) == 4


@pytest.mark.slow
@pytest.mark.parametrize("domain", ["cube-double", "scene", "puzzle-3x3"])
def test_the_oracles_change_the_world(domain, monkeypatch):
    monkeypatch.setattr(ogbench_play, "EPISODE_STEPS", 200)
    monkeypatch.setenv("VOLTRL_DATA_DIR", "data")
    rows = np.load(dataset_file(f"{domain}-play-singletask-local", 200))
    assert np.ptp(rows["qpos"][:, 14:], axis=0).max() > 0.1 or np.ptp(rows["button_states"], axis=0).any()
    assert OfflineDataModule(f"{domain}-play-singletask-local", generated_steps=200).episodes.rewards.min() < 0


def test_a_task_has_its_own_time_limit_and_terminates():
    specs = [
        env_spec(each)
        for each in (ENV, "ogbench/pointmaze-medium-singletask-v0", EnvConfig(ENV, max_episode_steps=300))
    ]
    assert [(spec.episode_length, spec.terminates) for spec in specs] == [(200, True), (1000, True), (300, True)]


@pytest.mark.slow
def test_a_generated_puzzle_trains_on_sparse_rewards_with_validation_and_video():
    settings = ["data.dataset=puzzle-3x3-play-singletask-task4-local", "env.max_episode_steps=6", "video=true"]
    folder = train("run", "experiment=qc", *settings, "trainer.max_steps=2")
    assert (result(folder)["data_return"] >= -1000, result(folder)["success"], result(folder)["score"]) == (True, 0, 0)
    assert "val/critic_loss" in {name for row in metrics(folder) for name in row}
    assert list(folder.rglob("*.mp4"))
