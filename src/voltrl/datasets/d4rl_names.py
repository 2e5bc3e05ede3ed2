"""This module maps D4RL's dataset names to the files on its server, and to the environments that replace its own.

Every command imports it, for `${for_data:…}`, so it must not import torch.
"""

import re
from collections.abc import Iterator
from pathlib import Path

# D4RL recorded in Gym's v2 tasks, which no longer run. The v4 tasks are the closest. Other families have none.
_LOCOMOTION = {"hopper": "Hopper-v4", "halfcheetah": "HalfCheetah-v4", "walker2d": "Walker2d-v4", "ant": "Ant-v4"}
_HAND = ("pen", "door", "hammer", "relocate")

_ANTMAZES = {  # Each has the maze's name in the file name, whether it has many starts, and whether it has many goals.
    "umaze": ("u-maze", False, False),
    "umaze-diverse": ("u-maze", True, True),
    "medium-play": ("big-maze", True, False),
    "medium-diverse": ("big-maze", True, True),
    "large-play": ("hardest-maze", True, False),
    "large-diverse": ("hardest-maze", True, True),
}
_KITCHENS = {
    "complete": "mini_kitchen_microwave_kettle_light_slider",
    "partial": "kitchen_microwave_kettle_light_slider",
    "mixed": "kitchen_microwave_kettle_bottomburner_light",
}


def d4rl_env(name: str, default: str) -> str | None:
    """Return the environment's id for a D4RL name or file name, or None if it has none. Other names get `default`."""
    named = re.match(r"([a-z2]+)[-_](random|medium|expert|mixed|full|human|cloned)", name)
    task = {"walker": "walker2d"}.get(named[1], named[1]) if named else None
    if task in _LOCOMOTION:
        return _LOCOMOTION[task]
    return None if task in _HAND or re.match(r"antmaze[-_]|Ant_maze_|maze2d[-_]|(mini_)?kitchen[-_]", name) else default


def adroit_env(dataset: str) -> str | None:
    """Return the id of Gymnasium-Robotics' relative of a hand task. It is used only if a recipe names it."""
    task = (d4rl_name(dataset) or "").partition("-")[0]
    return f"AdroitHand{task.title()}-v1" if task in _HAND else None


def d4rl_name(dataset: str) -> str | None:
    """Return D4RL's name for one of its datasets, given that name, its file's path, or the id of Minari's copy."""
    if copy := re.search(r"(?:^|/)D4RL/(\w+)/([\w-]+-v\d+)/?$", dataset):
        return f"{copy[1]}-{copy[2]}"
    by_file = {Path(file).name: name for name, file in D4RL_FILES.items()}
    return dataset if dataset in D4RL_FILES else by_file.get(Path(dataset).name)


def d4rl_hashes() -> dict[str, str]:
    """Return the SHA-256 of each dataset for which one is published."""
    lines = Path(__file__).with_name("d4rl_hashes.txt").read_text(encoding="utf-8").splitlines()
    return {name: digest for digest, name in (line.split() for line in lines if not line.startswith("#"))}


def _locomotion() -> Iterator[tuple[str, str]]:
    for task in _LOCOMOTION:
        for quality in ("random", "medium", "expert", "medium-expert", "medium-replay", "full-replay"):
            stem = f"{task}_{quality.replace('-', '_')}"
            for version in ("v1", "v2"):
                yield f"{task}-{quality}-{version}", f"gym_mujoco_{version}/{stem}-{version}"
            if quality == "medium-replay":
                stem = f"{task.removesuffix('2d')}_mixed"
            if quality != "full-replay":
                yield f"{task}-{quality}-v0", f"gym_mujoco/{stem}"


def _mazes() -> Iterator[tuple[str, str]]:
    for name, (maze, starts, goals) in _ANTMAZES.items():
        stem = f"Ant_maze_{maze}_noisy_multistart_{starts}_multigoal_{goals}_sparse"
        yield f"antmaze-{name}-v0", f"ant_maze_new/{stem}"
        yield f"antmaze-{name}-v2", f"ant_maze_v2/{stem}_fixed"
    for suffix, reward in (("", "sparse"), ("-dense", "dense")):
        yield f"maze2d-open{suffix}-v0", f"maze2d/maze2d-open-{reward}"
        for maze in ("umaze", "medium", "large"):
            yield f"maze2d-{maze}{suffix}-v1", f"maze2d/maze2d-{maze}-{reward}-v1"


def _manipulation() -> Iterator[tuple[str, str]]:
    for name in (f"{task}-{quality}-v1" for task in _HAND for quality in ("human", "cloned", "expert")):
        yield name, f"hand_dapg_v1/{name}"
    for name, stem in _KITCHENS.items():
        yield f"kitchen-{name}-v0", f"kitchen/{stem}-v0"


D4RL_FILES = {name: f"{path}.hdf5" for family in (_locomotion, _mazes, _manipulation) for name, path in family()}
