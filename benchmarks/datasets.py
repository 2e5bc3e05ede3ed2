"""How loading and sampling a dataset scale: python benchmarks/datasets.py [--rows 1e8] [--folder DIR] [PART...]

The data is TD-MPC2 chunks of mt30's shapes (24 observations, 6 actions, 500-step episodes), with random values. At 1e8
rows they and their cache take 25 GB of disk, and the warm figures need 13 GB of free RAM. Linux only; one thread.
"""

import argparse
import gc
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import h5py
import numpy as np
import psutil
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, ReplayBuffer, SliceSampler

from voltrl.cli.config.build import quieten_libraries
from voltrl.core import Box, Spec
from voltrl.data import OfflineDataModule, Window
from voltrl.data.buffers.episode_sampler import EpisodeSampler, Prefetcher
from voltrl.data.buffers.replay import Replay, blank_rows

OBSERVATIONS, ACTIONS, LENGTH, BATCH, WINDOW = 24, 6, 500, 256, Window(4)
SPEC = Spec(Box((OBSERVATIONS,)), Box((ACTIONS,), low=(-1,) * ACTIONS, high=(1,) * ACTIONS))


def chunks(root: Path, rows: int) -> Path:
    folder, episodes = root / f"chunks-{rows}", rows // LENGTH
    if not folder.exists():
        folder.mkdir()
        shape = (min(episodes, 10_000), LENGTH + 1)
        values = {"obs": torch.rand(*shape, OBSERVATIONS), "action": torch.rand(*shape, ACTIONS)}
        chunk = TensorDict(
            {**values, "reward": torch.rand(shape), "task": torch.zeros(shape, dtype=torch.int32)}, shape
        )
        for number in range(episodes // shape[0]):
            torch.save(chunk, folder / f"chunk_{number}.pt")
    return folder


def sampler_of(folder: Path) -> EpisodeSampler:
    data = OfflineDataModule(folder, None, storage="disk")
    return EpisodeSampler(data.episodes, data.spec, WINDOW)


def evict(root: Path) -> None:
    """Drop the files under `root` from the page cache, as far as no process has them mapped."""
    gc.collect()
    os.sync()
    for path in root.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def medians(functions: dict[str, Callable[[], object]], rounds: int, repeats: int) -> dict[str, float]:
    """Milliseconds a call. The functions take turns, so that a change in the machine's speed reaches all of them."""
    times: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(rounds):
        for name, function in functions.items():
            for _ in range(repeats):
                start = time.perf_counter()
                function()
                times[name].append(1000 * (time.perf_counter() - start))
    return {name: statistics.median(values) for name, values in times.items()}


def sampling(root: Path, most: int) -> None:
    sizes = sorted({10**5, min(10**7, most), most})
    for rows in sizes:
        sampler_of(chunks(root, rows))
    print("\nms for a 256×4 batch\n| Rows | Cold | Cold: wait beside a 50 ms update | Warm | Warm, against the first |")
    cold, waits = {}, {}
    for rows in sizes:
        cold[rows], waits[rows] = (_cold(root, rows, overlap) for overlap in (False, True))
    evict(root)
    samplers = {rows: sampler_of(chunks(root, rows)) for rows in sizes}
    for sampler in samplers.values():
        for array in (sampler.episodes.observations, sampler.episodes.actions, sampler.episodes.rewards):
            array.reshape(-1)[::1024].sum()  # one value of each page
    warm = medians({rows: lambda s=sampler: s.sample(BATCH) for rows, sampler in samplers.items()}, 30, 50)
    for rows in sizes:
        ratio = warm[rows] / warm[sizes[0]]
        print(f"| {rows:.0e} | {cold[rows]:.1f} | {waits[rows]:.1f} | {warm[rows]:.2f} | {ratio:.2f}× |")


def _cold(root: Path, rows: int, overlap: bool) -> float:
    """The median wait for the first batches after the data has left the page cache."""
    evict(root)
    sampler = sampler_of(chunks(root, rows))
    prefetcher, waits = Prefetcher(lambda generator: sampler.sample(BATCH, generator), lambda update: update), []
    for update in range(21 if overlap else 5):
        torch.manual_seed(update)
        start = time.perf_counter()
        prefetcher.batch(update) if overlap else sampler.sample(BATCH)
        waits.append(1000 * (time.perf_counter() - start))
        time.sleep(0.05)  # as when a GPU does the update
    prefetcher.close()
    return statistics.median(waits)


def writes(root: Path, most: int) -> None:
    """Online replay against TorchRL's `SliceSampler`, with a row written before each sample."""
    rows = min(10**7, most)
    ours = Replay(rows + 10**5, WINDOW)
    peers = {
        f"SliceSampler(cache_values={cached})": ReplayBuffer(
            storage=LazyTensorStorage(rows + 10**5),
            sampler=SliceSampler(slice_len=WINDOW.length + 1, traj_key="episode", cache_values=cached),
        )
        for cached in (False, True)
    }

    def write(buffer: Replay | ReplayBuffer, count: int) -> None:
        start = buffer.written if isinstance(buffer, Replay) else len(buffer)
        episode, step = np.divmod(np.arange(start, start + count), LENGTH + 1)
        columns = {**blank_rows(SPEC, count), "observation": np.ones((count, OBSERVATIONS), np.float32)}
        if isinstance(buffer, Replay):
            buffer.append({**columns, "back": (step > 0).astype(np.int32), "step_count": step.astype(np.int32)})
        else:
            del columns["back"], columns["step_count"]
            buffer.extend(TensorDict({**columns, "episode": episode}, [count]))

    buffers = {"voltrl": ours, **peers}
    for buffer in buffers.values():
        for _ in range(rows // 10**5):
            write(buffer, 10**5)
    times: dict[str, list[float]] = {name: [] for name in buffers}
    for _ in range(10):
        for name, buffer in buffers.items():
            for _ in range(10):
                write(buffer, 1)
                start = time.perf_counter()
                buffer.sample(BATCH if buffer is ours else BATCH * (WINDOW.length + 1))
                times[name].append(1000 * (time.perf_counter() - start))
    print(f"\nms for a 256×4 batch of {rows:.0e} rows, with writes in between\n| Sampler | Time | Against voltrl |")
    for name, values in times.items():
        median = statistics.median(values)
        print(f"| {name} | {median:.2f} | {median / statistics.median(times['voltrl']):.1f}× |")


def memory(root: Path, most: int) -> None:
    """Two ranks of Q-Transformer, from conversion to the last update. Private is what no file backs (RssAnon)."""
    settings = ["experiment=qtransformer", f"data.dataset={chunks(root, most)}", "env.id=null", "trainer.devices=2"]
    settings += ["trainer.accelerator=cpu", "trainer.max_steps=300", f"run_dir={root / 'run'}"]
    peaks: dict[int, int] = {}
    shutil.rmtree(root / "cache", ignore_errors=True)
    start, job = time.perf_counter(), subprocess.Popen([sys.executable, "-m", "voltrl", "train", *settings])
    while job.poll() is None:
        try:
            for child in psutil.Process(job.pid).children():
                info = child.memory_info()
                peaks[child.pid] = max(peaks.get(child.pid, 0), info.rss - info.shared)
        except psutil.NoSuchProcess:
            pass
        time.sleep(0.05)
    assert job.returncode == 0
    ranks = " and ".join(f"{peak / 1e9:.2f}" for peak in sorted(peaks.values())[-2:])
    print(
        f"\nTraining on {most:.0e} rows: private memory peaks at {ranks} GB a rank; {time.perf_counter() - start:.0f} s"
    )


def loading(root: Path, most: int) -> None:
    """A D4RL-style file with next observations, from opening it to the first batch."""
    print("\nSeconds to load\n| Rows | To RAM | To the cache | From the cache |")
    for rows in sorted({min(size, most) for size in (10**6, 2 * 10**6, 5 * 10**6, 10**7)}):
        path, times = root / "flat.hdf5", {"memory": [], "disk": [], "cached": []}
        values = np.random.default_rng(0).random((rows + 1, OBSERVATIONS), np.float32)
        with h5py.File(path, "w") as file:
            file.update(observations=values[:-1], next_observations=values[1:], actions=values[1:, :ACTIONS])
            file.update(
                rewards=values[1:, 0], terminals=np.zeros(rows, bool), timeouts=np.arange(1, rows + 1) % LENGTH == 0
            )
        del values
        os.sync()
        for kind in [*times] * 3:
            if kind == "disk":
                path.touch()
            start = time.perf_counter()
            data = OfflineDataModule(path, None, storage="memory" if kind == "memory" else "disk")
            _ = data.episodes.checksum(), data.data_return
            EpisodeSampler(data.episodes, data.spec, WINDOW).sample(BATCH)
            times[kind].append(time.perf_counter() - start)
            del data
        print(f"| {rows:.0e} | " + " | ".join(f"{statistics.median(values):.2f}" for values in times.values()) + " |")


PARTS = {part.__name__: part for part in (loading, writes, memory, sampling)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--rows", type=float, default=1e8, help="the largest dataset")
    parser.add_argument("--folder", type=Path, help="a disk for the temporary files")
    arguments = parser.parse_args()
    quieten_libraries()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        os.environ.update(VOLTRL_CACHE_DIR=str(Path(scratch) / "cache"), OMP_NUM_THREADS="1")
        for name in arguments.parts or PARTS:
            PARTS[name](Path(scratch), int(arguments.rows))
