"""This module records OGBench's `play` data with the scripted oracles of its package, by the authors' procedure.

Each episode has its own seed, so the files do not depend on the number of cores, nor on where a recording was stopped.
"""

import functools
import math
import shutil
import warnings
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from voltrl.system.console import say, task_bar
from voltrl.system.files import replacing

EPISODE_STEPS = 1000


class Domain(NamedTuple):
    """`episodes` is the published size. Each episode draws its chance of a stacking target from within `stacking`."""

    episodes: int
    stacking: tuple[float, float] = (0.5, 0.5)


DOMAINS = {
    "cube-single": Domain(1000, (0.0, 0.0)),
    "cube-double": Domain(1000, (0.0, 0.25)),
    "cube-triple": Domain(3000, (0.05, 0.35)),
    "cube-quadruple": Domain(5000, (0.1, 0.5)),
    "scene": Domain(1000),
    "puzzle-3x3": Domain(1000),
    "puzzle-4x4": Domain(1000),
    "puzzle-4x5": Domain(3000),
    "puzzle-4x6": Domain(5000),
}


def generate(domain: str, episodes: int, file: Path, validation_file: Path) -> None:
    """Write so many episodes, and a tenth as many for validation. `file` comes last, so it stands for both."""
    import joblib

    folder = file.with_name(f".{file.stem}.episodes")
    training = [folder / f"training-{number}.npz" for number in range(episodes)]
    validation = [folder / f"validation-{number}.npz" for number in range(math.ceil(episodes / 10))]
    total, missing = len(training + validation), [path for path in training + validation if not path.exists()]
    cores = max(1, min(joblib.cpu_count(), len(missing) // 4))  # a process takes as long to start as a few episodes
    say(
        f"Generating {file}, once, with OGBench's oracles: {len(missing):,} of {total:,} episodes are left, on {cores} "
        f"of the cores. If it is stopped, the same command continues."
    )
    with task_bar() as bar:
        task = bar.add_task(domain, total=total, completed=total - len(missing))
        workers = joblib.Parallel(cores, backend="loky", return_as="generator_unordered")
        for _ in workers(joblib.delayed(_record)(domain, path) for path in missing):
            bar.advance(task)
    _join(validation, validation_file)
    _join(training, file)
    shutil.rmtree(folder)


def _record(domain: str, path: Path) -> None:
    outside = np.random.get_state()
    np.random.seed(zlib.crc32(path.stem.encode()))
    with warnings.catch_warnings(action="ignore"):  # of a missing screen, and of the precision of the spaces
        episode = _play(domain)
        while domain == "scene" and _hides_the_cube(episode["qpos"]):
            episode = _play(domain)
    np.random.set_state(outside)
    _save(episode, path)


def _play(domain: str) -> dict[str, np.ndarray]:
    """Return one episode's rows. The last is only a final observation."""
    env, oracles = _simulator(domain)
    observation, info = env.reset(seed=np.random.randint(2**31))
    stacking = env.np_random.uniform(*DOMAINS[domain].stacking)
    (oracle := oracles[info["privileged/target_task"]]).reset(observation, info)
    rows = []
    for _ in range(EPISODE_STEPS + 1):
        row = {"observations": observation, "actions": np.clip(oracle.select_action(observation, info), -1, 1)}
        observation, *_, info = env.step(row["actions"])
        rows.append(
            row | {key: info[f"prev_{key}"] for key in ("qpos", "qvel", "button_states") if f"prev_{key}" in info}
        )
        if oracle.done:
            seen, target = env.set_new_target(p_stack=stacking)
            (oracle := oracles[target["privileged/target_task"]]).reset(seen, target)
    types = {key: np.int64 if key == "button_states" else np.float32 for key in rows[0]}
    episode = {key: np.array([row[key] for row in rows], kind) for key, kind in types.items()}
    return episode | {"terminals": np.arange(len(rows)) == EPISODE_STEPS}


@functools.cache
def _simulator(domain: str) -> tuple[Any, dict[str, Any]]:
    """Return the environment, and an oracle for each kind of target."""
    import gymnasium
    from ogbench.manipspace.oracles.plan import button_plan, cube_plan, drawer_plan, window_plan

    env = gymnasium.make(f"{domain}-v0", terminate_at_goal=False, mode="data_collection").unwrapped
    settings = {"env": env, "noise": 0.1, "noise_smoothing": 0.5}
    return env, {
        "cube": cube_plan.CubePlanOracle(**settings),
        "button": button_plan.ButtonPlanOracle(**settings, gripper_always_closed=domain.startswith("puzzle")),
        "drawer": drawer_plan.DrawerPlanOracle(**settings),
        "window": window_plan.WindowPlanOracle(**settings),
    }


def _hides_the_cube(qpos: np.ndarray) -> bool:
    """The authors leave out a scene in which the cube leaves the camera's view, unless it is in the drawer."""
    side, height = qpos[:, 15], qpos[:, 16]
    return bool(((side >= 0.29) | (side <= -0.3) & ((height < 0.06) | (height > 0.08))).any())


def _join(paths: list[Path], file: Path) -> None:
    episodes = [dict(np.load(path)) for path in paths]
    _save({key: np.concatenate([episode[key] for episode in episodes]) for key in episodes[0]}, file)


def _save(arrays: dict[str, Any], file: Path) -> None:
    with replacing(file) as partial, partial.open("wb") as stream:
        np.savez(stream, **arrays)
