"""The catalog finds a dataset's file and its environment, given the dataset's name or path."""

import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from voltrl.core.env_config import EnvConfig
from voltrl.datasets import ogbench_play
from voltrl.datasets.containers import open_arrays
from voltrl.datasets.d4rl_names import D4RL_FILES, adroit_env, d4rl_env, d4rl_hashes
from voltrl.datasets.download import download, download_minari
from voltrl.datasets.folders import d4rl_folder, data_folder, minari_folder, ogbench_folder
from voltrl.datasets.formats import (
    diffusion_policy,
    header,
    lerobot_meta,
    maniskill,
    minari,
    ogbench,
    robomimic,
    tdmpc2,
)
from voltrl.datasets.formats.minari import is_minari_id
from voltrl.datasets.formats.recognition import files_of
from voltrl.envs.task_sets import tasks_of
from voltrl.errors import did_you_mean, require
from voltrl.paths import user_path
from voltrl.system.files import write_error

D4RL_URL = "https://rail.eecs.berkeley.edu/datasets/offline_rl"
D4RL_MIRROR = "https://huggingface.co/datasets/imone/D4RL/resolve/main"  # a third party's copy, without folders
OGBENCH_URL = "https://rail.eecs.berkeley.edu/datasets/ogbench"
TDMPC2_URL = "https://huggingface.co/datasets/nicklashansen/tdmpc2/resolve/main"

_UNKNOWN = EnvConfig("unknown")


class _GeneratedDataset(NamedTuple):
    env: str
    policy: (
        str | dict[str, float]
    )  # a built-in one, a file in policies/, or such files with their shares of the episodes
    steps: int
    action_repeat: int | None = None
    recording_kwargs: dict[str, Any] | None = None  # the environment gets them only while it is recorded

    @property
    def config(self) -> EnvConfig:
        return EnvConfig(self.env, action_repeat=self.action_repeat)


# `data/generated.py` records these datasets by playing a policy.
GENERATED = {
    "hopper-medium-local": _GeneratedDataset("Hopper-v4", "hopper-medium.ckpt", 100_000),
    "hopper-mixed-local": _GeneratedDataset(
        "Hopper-v4", {"hopper-early.ckpt": 0.88, "hopper-medium.ckpt": 0.12}, 100_000
    ),
    "pendulum-random-local": _GeneratedDataset("Pendulum-v1", "random", 100_000),
    "pendulum-expert-local": _GeneratedDataset("Pendulum-v1", "pendulum-expert.ckpt", 2000),
    "cup-catch-expert-local": _GeneratedDataset("dmc/ball_in_cup-catch", "cup-catch-expert.ckpt", 10_000, 1),
    "reach-scripted-local": _GeneratedDataset("voltrl/Reach-v0", "table", 20_000),
    "instructed-scripted-local": _GeneratedDataset("voltrl/Instructed-v0", "table", 40_000),
    "crossing-scripted-local": _GeneratedDataset("voltrl/Crossing-v0", "routes", 12_000, None, {"side_door": 0.25}),
    "slalom-scripted-local": _GeneratedDataset("voltrl/Slalom-v0", "slalom", 12_000),
    "pendulum2-scripted-local": _GeneratedDataset("pendulum2", "scripted", 60_000),
    "mt3-scripted-local": _GeneratedDataset("mt3", "scripted", 90_000),
    "mt30-random-local": _GeneratedDataset("mt30", "random", 150_000),
    "mt80-random-local": _GeneratedDataset("mt80", "random", 400_000),
}
_NAMES = [*GENERATED, *tdmpc2.PUBLISHED_CHUNKS, *D4RL_FILES]


def dataset_file(dataset: str, generated_steps: int | None = None) -> Path:
    """Return the dataset's file or folder, after downloading it on its first use, or having OGBench generate it."""
    if name := ogbench.Name.of(dataset):
        return _ogbench_file(name, generated_steps)
    if dataset in D4RL_FILES:
        return create_once(d4rl_folder() / Path(D4RL_FILES[dataset]).name, lambda path: _download_d4rl(dataset, path))
    path = user_path(dataset)
    if dataset in tdmpc2.PUBLISHED_CHUNKS and not path.exists():
        for number in range(tdmpc2.PUBLISHED_CHUNKS[dataset]):
            create_once(data_folder() / dataset / f"chunk_{number}.pt", _download_tdmpc2_chunk)
        return data_folder() / dataset
    # Every id on Minari's server has a namespace. If that is a local folder, assume that the path is mistyped.
    is_remote = "/" in dataset and not path.parent.is_dir()
    if not path.exists() and is_minari_id(dataset) and (is_remote or (minari_folder() / dataset).exists()):
        return create_once(minari_folder() / dataset, lambda path: download_minari(dataset, path))
    task = "-singletask-".join(dataset.rsplit("-", 1))
    require(
        path.exists() or not ogbench.Name.of(task),
        f"{dataset} is OGBench's data for reaching any goal, and has no rewards. Name a task, as in {task}.",
    )
    require(
        dataset and path.exists(),
        f"There is no file {dataset}, and no dataset of that name.{did_you_mean(dataset, _NAMES)}\n"
        "Give a file, a folder, a D4RL name such as hopper-medium-v2, a Minari id such as D4RL/door/human-v2, or "
        "hopper-medium-local.",
    )
    return path


def dataset_env(datasets: str | Sequence[str], default: EnvConfig | None) -> EnvConfig | None:
    """Return the environment that the datasets' names, headers or D4RL file names point to, or else `default`.

    None means that the datasets are known to have no environment here. Only a Minari dataset is downloaded to find out.
    """
    found = {name: _env(name, default) for name in ([datasets] if isinstance(datasets, str) else datasets)}
    envs = [(name, env) for name, env in found.items() if env is not None and env != _UNKNOWN]
    if not envs:
        return None if None in found.values() else default
    (first, first_env), *others = envs
    for name, env in others:
        require(
            (env.id, env.kwargs) == (first_env.id, first_env.kwargs),
            f"{first} comes from {first_env.id}{first_env.kwargs or ''}, and {name} from {env.id}{env.kwargs or ''}.\n"
            "Choose the environment with env.id, or env.id=null for none.",
        )
    return first_env


def is_generated(dataset: object) -> bool:
    name = ogbench.Name.of(dataset)
    return name.version == "local" if name else isinstance(dataset, str) and dataset in GENERATED


def _env(dataset: str, default: EnvConfig | None) -> EnvConfig | None:
    if dataset in GENERATED:
        return GENERATED[dataset].config
    if name := ogbench.Name.of(dataset):
        return EnvConfig(name.env_id)
    if dataset in tdmpc2.PUBLISHED_CHUNKS:
        return EnvConfig(dataset)
    if dataset not in D4RL_FILES:
        path = dataset_file(dataset)
        if folder := minari.data_folder(path):
            return minari.read_env(folder)
        if lerobot_meta.root_folder(path):
            return None
        first = files_of(path)[0]
        with open_arrays(first) as arrays:
            if tdmpc2.recognizes(arrays) and "task" in arrays:
                return _UNKNOWN if default and tasks_of(default) else None
            if diffusion_policy.recognizes(arrays) or maniskill.recognizes(arrays):
                return None
            if robomimic.recognizes(arrays) and robomimic.env_name(arrays, first):
                return None
            if "voltrl" in getattr(arrays, "attrs", {}) and (env := header.load(arrays.attrs["voltrl"], first)[1]):
                return env
    if default and default.id == adroit_env(dataset):
        return default
    env_id = d4rl_env(Path(dataset).name, default=_UNKNOWN.id)
    return EnvConfig(env_id) if env_id else None


def create_once(path: Path, create: Callable[[Path], None]) -> Path:
    """Create the file unless it exists. If several ranks or jobs ask at once, one creates it while the others wait."""
    if not path.exists():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_name(f".{path.name}.lock")):
                if not path.exists():
                    create(path)
        except OSError as error:
            raise write_error(path, error) from None
    return path


def _download_d4rl(dataset: str, path: Path) -> None:
    """The user's own mirror replaces both servers. It is trusted, like a file that the user puts in place."""
    file, advice = (
        D4RL_FILES[dataset],
        f"Try again, set VOLTRL_D4RL_URL to a mirror, or put the file at {path} yourself.",
    )
    if own := os.environ.get("VOLTRL_D4RL_URL", "").rstrip("/"):
        download([f"{own}/{path.name}", f"{own}/{file}"], path, advice)
    else:
        download([f"{D4RL_URL}/{file}", f"{D4RL_MIRROR}/{path.name}"], path, advice, d4rl_hashes().get(dataset))


def _ogbench_file(name: ogbench.Name, generated_steps: int | None) -> Path:
    """All the tasks of an environment share one file."""
    from voltrl.envs.suites.ogbench import registration

    registration(name.env_id.partition("/")[2])  # a mistyped task stops here, and not after a long wait
    if name.version != "local":
        file = ogbench_folder() / f"{name.domain}-{name.kind}-v0.npz"
        create_once(ogbench.validation_file(file), _download_ogbench)
        return create_once(file, _download_ogbench)
    require(
        name.kind == "play" and name.domain in ogbench_play.DOMAINS,
        f"voltrl generates only OGBench's play data, for {', '.join(ogbench_play.DOMAINS)}.\n"
        "To download the published file, write -v0 in place of -local.",
    )
    length = ogbench_play.EPISODE_STEPS
    episodes = math.ceil(generated_steps / length) if generated_steps else ogbench_play.DOMAINS[name.domain].episodes
    file = data_folder() / "ogbench" / f"{name.domain}-play-local-{episodes * length}.npz"
    return create_once(
        file, lambda _: ogbench_play.generate(name.domain, episodes, file, ogbench.validation_file(file))
    )


def _download_ogbench(path: Path) -> None:
    url = f"{(os.environ.get('VOLTRL_OGBENCH_URL') or OGBENCH_URL).rstrip('/')}/{path.name}"
    download([url], path, f"Try again, set VOLTRL_OGBENCH_URL to a mirror, or put the file at {path} yourself.")


def _download_tdmpc2_chunk(path: Path) -> None:
    url = f"{(os.environ.get('VOLTRL_TDMPC2_URL') or TDMPC2_URL).rstrip('/')}/{path.parent.name}/{path.name}"
    download([url], path, f"Try again, set VOLTRL_TDMPC2_URL to a mirror, or put the file at {path} yourself.")
