"""From a dataset's name or path to its file and its environment."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from filelock import FileLock

from voltrl.core.console import say
from voltrl.core.files import write_error
from voltrl.core.loading import load_policy
from voltrl.core.policy import RandomPolicy
from voltrl.core.spec import EnvConfig
from voltrl.data.download import download
from voltrl.data.formats import d4rl
from voltrl.data.recording import record_dataset
from voltrl.envs.vector import env_spec
from voltrl.errors import did_you_mean, require

D4RL_URL = "http://rail.eecs.berkeley.edu/datasets/offline_rl"

# D4RL recorded in Gym's v2 tasks, which no longer run. The v4 tasks are the closest; its hand tasks have no stand-in.
_LOCOMOTION = {"hopper": "Hopper-v4", "halfcheetah": "HalfCheetah-v4", "walker2d": "Walker2d-v4", "ant": "Ant-v4"}
_HAND = ("pen", "door", "hammer", "relocate")


class _Local(NamedTuple):
    env: str
    policy_file: str | None  # None acts at random
    steps: int


_LOCAL = {
    "hopper-medium-local": _Local("Hopper-v4", "hopper-medium.ckpt", 100_000),
    "pendulum-random-local": _Local("Pendulum-v1", None, 100_000),
}


def _d4rl_files() -> dict[str, str]:
    """Each D4RL dataset's path on its server, by name."""
    files: dict[str, str] = {}
    for task in _LOCOMOTION:
        for quality in ("random", "medium", "expert", "medium-expert", "medium-replay", "full-replay"):
            stem = f"{task}_{quality.replace('-', '_')}"
            files |= {f"{task}-{quality}-{v}": f"gym_mujoco_{v}/{stem}-{v}.hdf5" for v in ("v1", "v2")}
            if quality == "medium-replay":
                stem = f"{task.removesuffix('2d')}_mixed"
            if quality != "full-replay":
                files[f"{task}-{quality}-v0"] = f"gym_mujoco/{stem}.hdf5"
    for name in (f"{task}-{quality}-v1" for task in _HAND for quality in ("human", "cloned", "expert")):
        files[name] = f"hand_dapg_v1/{name}.hdf5"
    return files


_D4RL = _d4rl_files()


def dataset_file(dataset: str, generated_steps: int | None = None) -> Path:
    """The dataset's file, downloaded or generated first if this is its first use."""
    if dataset in _D4RL:
        folder = Path(os.environ.get("D4RL_DATASET_DIR") or "~/.d4rl/datasets").expanduser()
        return _once(folder / Path(_D4RL[dataset]).name, lambda path: _download(dataset, path))
    if dataset in _LOCAL:
        steps = _LOCAL[dataset].steps if generated_steps is None else generated_steps
        return _once(data_folder() / f"{dataset}-{steps}.hdf5", lambda path: _generate(dataset, path, steps))
    path = Path(dataset).expanduser()
    require(
        path.exists(),
        f"There is no file {path}, and no dataset of that name.{did_you_mean(dataset, [*_LOCAL, *_D4RL])}\n"
        f"Set data.dataset to an HDF5 file, a D4RL name such as hopper-medium-v2, or {' or '.join(_LOCAL)}.",
    )
    return path


def dataset_env(dataset: str, default: EnvConfig | None) -> EnvConfig | None:
    """The environment that the dataset's name, header or D4RL file name points to, and otherwise `default`.

    None means that the dataset is known to have no environment here. Nothing is downloaded or generated.
    """
    if dataset in _LOCAL:
        return EnvConfig(_LOCAL[dataset].env)
    if dataset not in _D4RL and (recorded := d4rl.read_header(dataset_file(dataset)).get("env")):
        return EnvConfig(**recorded)
    named = re.match(r"([a-z2]+)[-_](random|medium|expert|mixed|full|human|cloned)", Path(dataset).name)
    task = {"walker": "walker2d"}.get(named[1], named[1]) if named else None
    if task in _LOCOMOTION:
        return EnvConfig(_LOCOMOTION[task])
    return None if task in _HAND else default


def is_generated(dataset: str) -> bool:
    return dataset in _LOCAL


def data_folder() -> Path:
    """Where generated datasets are kept: `$VOLTRL_DATA_DIR`, the checkout's `data/`, or the user's cache."""
    if folder := os.environ.get("VOLTRL_DATA_DIR"):
        return Path(folder).expanduser()
    checkout = Path(__file__).resolve().parents[3]
    return checkout / "data" if (checkout / "src" / "voltrl").is_dir() else Path.home() / ".cache" / "voltrl"


def _once(path: Path, create: Callable[[Path], None]) -> Path:
    """Create the file unless it exists. Of several ranks or jobs, one works while the others wait."""
    if not path.exists():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_name(f".{path.name}.lock")):
                if not path.exists():
                    create(path)
        except OSError as error:
            raise write_error(path, error) from None
    return path


def _download(dataset: str, path: Path) -> None:
    mirror = os.environ.get("VOLTRL_D4RL_URL", "").rstrip("/")
    urls = [f"{mirror}/{path.name}", f"{mirror}/{_D4RL[dataset]}"] if mirror else [f"{D4RL_URL}/{_D4RL[dataset]}"]
    download(urls, path, f"Try again, set VOLTRL_D4RL_URL to a mirror, or put the file at {path} yourself.")


def _generate(dataset: str, path: Path, steps: int) -> None:
    env, policy_file = EnvConfig(_LOCAL[dataset].env), _LOCAL[dataset].policy_file
    spec = env_spec(env)
    policy = load_policy(Path(__file__).parent / "policies" / policy_file) if policy_file else RandomPolicy(spec)
    origin = f"voltrl's own SAC policy {policy_file}" if policy_file else "random actions"
    say(f"Generating {dataset}, once: {steps:,} steps of {env.id} from {origin}.")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # or the file would depend on the thread count of whichever run came first
    try:
        record_dataset(path, policy, env, steps=steps, seed=0, explore=True, origin=origin)
    finally:
        torch.set_num_threads(threads)
