"""The memory-mapped cache, and selection."""

import json
import os
import shutil
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest

from voltrl.algorithms.qtransformer import QTransformer, QTransformerDataModule
from voltrl.data.buffers.episode_sampler import EpisodeSampler
from voltrl.datasets import episodes as episodes_module
from voltrl.datasets import pipeline as loading
from voltrl.datasets.formats import source
from voltrl.errors import UserError

import layouts
from layouts import flat, make_episodes
from support import (
    assert_same_run,
    callback,
    differences,
    learned_state,
    probes,
    quiet_trainer,
    read,
    train,
    train_until,
)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VOLTRL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def path():
    return layouts.d4rl(Path("data.hdf5"), make_episodes([30, 40, 20], [False, True, False], action_size=1))


def steps_folder(cache):
    (folder,) = cache.glob("*/steps")
    return folder


def test_large_data_is_converted_once_by_one_reader_and_mapped_by_all(path, cache, capsys, monkeypatch):
    small = read(path)
    assert not cache.exists()
    monkeypatch.setattr(loading, "LARGE_BYTES", 1000)
    with ThreadPoolExecutor(3) as pool:
        readers = list(pool.map(read, [path] * 3))
    assert capsys.readouterr().out.count("Converting") == 1
    assert {episodes.checksum() for episodes in readers} == {small.checksum()}
    with (steps_folder(cache) / "0.bin").open("r+b") as file:
        file.write(np.float32(-7).tobytes())
    assert [episodes.observations[0, 0] for episodes in readers] == [-7] * 3


def test_a_changed_source_is_noticed_even_with_its_size_and_time_kept(path, cache):
    before, stat = read(path, storage="disk"), path.stat()
    old_returns, changed = before.returns.copy(), make_episodes([30, 40, 20], action_size=1, seed=1)
    layouts.d4rl(path, changed)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert path.stat().st_size == stat.st_size
    assert read(path, storage="disk").returns.tolist() == [episode["rewards"].sum() for episode in changed]
    assert len(list(cache.iterdir())) == 1
    assert before.rewards.sum() == old_returns.sum()  # a job that is running keeps its data


def test_a_new_file_in_a_folder_is_noticed():
    folder = layouts.dreamer(Path("episodes"), make_episodes([3, 4]))
    assert read(folder, storage="disk").steps == 7
    shutil.copy(next(folder.glob("8-*")), folder / "99.npz")
    assert read(folder, storage="disk").steps == 10


def other_version(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps({**manifest, "format": 0}))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda folder: (folder / "manifest.json").unlink(),  # all that a kill can leave
        lambda folder: os.truncate(folder / "1.bin", 8),
        lambda folder: (folder / "0.bin").unlink(),
        other_version,
    ],
)
def test_an_unusable_cache_is_made_again(path, cache, capsys, spoil):
    read(path, storage="disk")
    spoil(steps_folder(cache))
    assert np.array_equal(read(path, storage="disk").actions, read(path).actions)
    assert capsys.readouterr().out.count("Converting") == 2


def test_a_refused_file_leaves_no_steps_in_the_cache(cache, monkeypatch):
    monkeypatch.setattr(source, "BLOCK_BYTES", 100)
    episodes = make_episodes([30])
    episodes[0]["rewards"][-1] = np.nan
    with pytest.raises(UserError, match="row 29"):
        read(layouts.d4rl("data.hdf5", episodes), storage="disk")
    assert list(cache.rglob("*.bin")) == []


def test_each_reading_of_one_file_gets_its_own_derived_values(path):
    readings = [
        {},
        {"episode_length": 7},
        {"num_episodes": 2},
        {"num_episodes": 2, "select": "best"},
        {"columns": {"rewards": "terminals", "terminals": None}},
        {"env": "Pendulum-v1", "action_units": "normalized"},
    ]
    for settings in readings * 2:
        cached, plain = read(path, storage="disk", **settings), read(path, **settings)
        assert (cached.checksum(), cached.returns.tolist()) == (plain.checksum(), plain.returns.tolist())


@pytest.mark.parametrize("storage", ["memory", "disk"])
def test_selection_keeps_whole_episodes_in_their_order(storage, monkeypatch):
    monkeypatch.setattr("voltrl.datasets.selection.CHUNK_BYTES", 70)
    episodes = make_episodes([2, 3, 4, 5, 6, 7], [True, False] * 3)
    for episode, total in zip(episodes, [5, 9, 1, 8, 7, 0], strict=True):
        episode["rewards"][:] = total / len(episode["rewards"])
    path = layouts.tdmpc2("data", episodes, tasks=[0, 1, 2, 3, 4, 5])

    def kept(**settings):
        found = read(path, num_episodes=3, storage=storage, **settings)
        chosen = [episodes[length - 2] for length in found.lengths]
        assert np.array_equal(found.observations, flat(chosen)["observations"])
        assert np.array_equal(found.final_observations, [episode["observations"][-1] for episode in chosen])
        return tuple(found.tasks.tolist())

    assert (kept(), kept(select="best")) == ((0, 1, 2), (1, 3, 4))
    draws = [kept(select="random", seed=seed) for seed in (0, 0, 1, 2, 3, 4, 5, 6)]
    assert draws[0] == draws[1]
    assert {task for draw in draws for task in draw} == set(range(6))
    with pytest.raises(UserError, match="has only 6 episodes"):
        read(path, num_episodes=7)
    with pytest.raises(UserError, match=r"needs data\.num_episodes"):
        read(path, select="best")


def test_training_from_disk_gives_the_bits_of_training_from_memory_and_resumes(path, monkeypatch):
    command = ["experiment=qtransformer", f"data.dataset=[{path},{path}]", "env.id=Pendulum-v1"]
    threads, sample = set(), EpisodeSampler.sample
    straight = train("straight", *command)

    def watched(*arguments):
        threads.add(threading.current_thread())
        return sample(*arguments)

    monkeypatch.setattr(EpisodeSampler, "sample", watched)
    train_until(7, "run", *command, "data.storage=disk")
    assert_same_run(straight, train("run", *command, "data.storage=disk"))
    assert threading.main_thread() not in threads
    assert not any(thread.is_alive() for thread in threads)


def test_two_ranks_share_one_conversion(path, cache):
    command = ["experiment=qtransformer", f"data.dataset={path}", "env.id=null", "trainer.devices=2"]
    first, second = probes(train("disk", *command, "data.storage=disk", *callback("Probe")))
    assert differences(first["batch"], second["batch"])
    assert differences(learned_state("disk"), learned_state(train("memory", *command))) == []
    assert (steps_folder(cache) / "manifest.json").exists()


def test_no_step_of_the_way_holds_the_data_in_memory(monkeypatch):
    rows = 1_000_000  # enough to outweigh the buffers of the open files
    arrays = {
        "obs": np.ones((rows, 3), np.float32),
        "actions": np.resize(np.float32([0, 5]), rows),
        "rewards": np.ones(rows),
    }
    path = layouts.npz("data.npz", {**arrays, "timeouts": np.arange(rows) % 200 == 199}, compressed=True)
    monkeypatch.setattr(source, "BLOCK_BYTES", 50_000)
    monkeypatch.setattr(episodes_module, "CHUNK_BYTES", 50_000)
    monkeypatch.setattr(episodes_module.Episodes.parts, "__defaults__", (4000,))
    data = QTransformerDataModule(path, "Pendulum-v1", storage="disk")
    model, data.trainer = QTransformer(data.spec, width=8, heads=1), quiet_trainer()
    data.trainer.strategy.connect(model)
    tracemalloc.start()
    try:
        data.prepare_data()
        data.setup("fit")
        batch, peak = data.replay.sample(64), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3 * rows  # less than one float for each step
    assert batch["action"].max() == 1


def test_a_change_in_place_stays_in_its_process(path):
    edited, before = read(path, storage="disk"), read(path)
    edited.rewards[:] -= 1
    assert np.array_equal(edited.rewards, before.rewards - 1)
    fresh = read(path, storage="disk")
    assert (fresh.rewards.tolist(), fresh.returns.tolist()) == (before.rewards.tolist(), before.returns.tolist())


def test_a_change_behind_a_link_is_noticed():
    arrays = flat(make_episodes([5]))
    layouts.hdf5("main.hdf5", {**arrays, "rewards": h5py.ExternalLink("part.hdf5", "rewards")})
    for reward in (1, 2):
        layouts.hdf5("part.hdf5", {"rewards": np.full(5, reward)})
        assert read("main.hdf5", storage="disk").returns.tolist() == [5 * reward]
