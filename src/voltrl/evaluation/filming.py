"""This file films a policy, and reads and writes MP4 files."""

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from voltrl.core.policy import Policy
from voltrl.core.seeding import episode_seed, seed_generators
from voltrl.data.collector import Collector
from voltrl.envs import BatchedEnv
from voltrl.envs.suites.defaults import action_repeat
from voltrl.envs.task_sets import tasks_of
from voltrl.system.files import replacing


def film(
    policy: Policy,
    envs: BatchedEnv,
    stem: Path,
    seed: int,
    task: int = 0,
    *,
    size: int = 256,
    max_frames: int = 1000,
    before_step: Callable[[], None] = lambda: None,
) -> Path:
    """Write an MP4 of the task's first evaluation episode, at its own speed. A task set's files get the task's name."""
    envs.rewind()
    name = "-" + re.sub(r"[^\w-]+", "-", envs.spec.tasks[task].name) if envs.spec.tasks else ""
    path, collector = stem.with_name(f"{stem.name}{name}.mp4"), Collector(policy, envs, explore=False)
    seed_generators(seed, "video", task)
    first = np.arange(len(envs)) == 0
    collector.reset(first, [episode_seed(seed, "evaluation", task)], [task])

    def frames() -> Iterator[np.ndarray]:
        yield envs.draw(0, size)
        for _ in range(max_frames - 1):
            before_step()
            collector.step(first)
            yield envs.draw(0, size)
            if not envs.is_running[0]:
                return

    repeat = action_repeat((tasks_of(envs.config) or [envs.config])[task])
    write_mp4(path, frames(), (size, size), envs.frames_per_second(0) / repeat)
    return path


def write_mp4(path: Path, frames: Iterable[np.ndarray], size: tuple[int, int], rate: float) -> None:
    """`frames` are `[height, width, 3]` uint8, and `size` is (width, height). The file appears whole or not at all."""
    import imageio_ffmpeg

    with replacing(path) as partial:
        options = {"fps": rate, "macro_block_size": 2, "output_params": ["-f", "mp4"], "ffmpeg_log_level": "error"}
        # ffmpeg would take a relative path's `-` for an option, and its `name:` for a protocol.
        writer = imageio_ffmpeg.write_frames(str(partial.absolute()), size, **options)
        try:
            writer.send(None)
            for frame in frames:
                writer.send(np.ascontiguousarray(frame))
        finally:
            writer.close()


def read_mp4(path: Path) -> tuple[np.ndarray, float]:
    """The frames `[T, height, width, 3]`, and their rate."""
    import imageio_ffmpeg

    facts, *frames = imageio_ffmpeg.read_frames(str(path.absolute()))
    return np.frombuffer(b"".join(frames), np.uint8).reshape(-1, *facts["size"][::-1], 3), facts["fps"]
