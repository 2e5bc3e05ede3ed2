"""`voltrl collect` records a policy's episodes as a dataset."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Literal

from voltrl.checkpoint.format import Checkpoint
from voltrl.cli.commands.acting import acting_precision, choose_env, model_settings, open_policy
from voltrl.cli.config.build import quieten_libraries
from voltrl.cli.config.compose import Config, Job
from voltrl.cli.run.devices import acting_device
from voltrl.core.policy import Policy, RandomPolicy
from voltrl.data.dataset_writer import record_dataset
from voltrl.datasets.folders import minari_folder
from voltrl.datasets.formats import d4rl, minari
from voltrl.datasets.formats.minari import is_minari_id
from voltrl.envs import env_spec
from voltrl.envs.factory import is_gymnasium
from voltrl.envs.task_sets import tasks_of
from voltrl.errors import require
from voltrl.paths import user_path
from voltrl.system.arguments import call
from voltrl.system.console import say
from voltrl.system.files import locked
from voltrl.system.tree import Tree


def run(config: Config, job: Job) -> None:
    quieten_libraries()
    require(config["steps"] is not None and config["out"], "Say how much to record, and where: steps=N out=FILE.hdf5.")
    call(_collect, config)


def _collect(
    ckpt_path: Path | list[Path] | None,
    policy: Literal["checkpoint", "random"],
    steps: int,
    out: str,
    format: Literal["hdf5", "minari"],
    explore: bool,
    seed: int,
    overwrite: bool,
    device: str,
    matmul_precision: str | None,
    mpc: bool | None,
    model: Config,
    env: Config,
) -> None:
    require((policy == "random") == (ckpt_path is None), "Give either ckpt_path=FILE, or policy=random env.id=ID.")
    path, write = _minari_target(out) if format == "minari" else _hdf5_target(out)
    _require_free(path, overwrite)
    settings, place = model_settings(model, mpc), acting_device(device)
    checkpoint: Checkpoint = {}
    actor: Policy | list[Policy]
    if ckpt_path is None:
        chosen = choose_env(env, {})
        actor, origin = RandomPolicy(env_spec(chosen)), "random actions"
    elif isinstance(ckpt_path, list):
        chosen = choose_env(env, {})
        tasks = tasks_of(chosen)
        require(
            len(tasks) == len(ckpt_path),
            f"A list of checkpoints has one for each task of a task set, and {chosen.id} has {len(tasks)} for these "
            f"{len(ckpt_path)}.",
        )
        actor = [open_policy(file, task, settings, place)[0] for file, task in zip(ckpt_path, tasks, strict=True)]
        origin = f"one policy for each task, from {', '.join(map(str, ckpt_path))}"
    else:
        actor, chosen, checkpoint = open_policy(ckpt_path, env, settings, place)
        origin = f"{checkpoint['voltrl']['algorithm']} from {ckpt_path}"
    require(format == "hdf5" or not tasks_of(chosen), "Minari holds one environment. Write a task set as FILE.hdf5.")
    require(
        format == "hdf5" or is_gymnasium(chosen),
        f"Minari describes a Gymnasium environment, and {chosen.id} is a simulator of another kind. Write FILE.hdf5.",
    )

    def write_if_free(path: Path, chunks: Iterator[Tree], *facts: Any) -> None:
        def checked() -> Iterator[Tree]:
            yield from chunks
            _require_free(path, overwrite)  # another program may have put a file there by now

        write(path, checked(), *facts)

    lock, busy = path.with_name(f".{path.name}.lock"), f"Another command is writing {path}. Choose another name."
    with locked(lock, busy), acting_precision(matmul_precision, checkpoint), ExitStack() as cleanup:
        cleanup.callback(lock.unlink, missing_ok=True)
        _require_free(path, overwrite)
        episodes, mean_return = record_dataset(
            path, actor, chosen, steps=steps, seed=seed, explore=explore, origin=origin, write=write_if_free
        )
    say(f"Wrote {path}: {steps:,} steps in {episodes:,} episodes of {chosen.id}, mean return {mean_return:.1f}.")


def _require_free(path: Path, overwrite: bool) -> None:
    require(overwrite or not os.path.lexists(path), f"{path} exists. Choose another name, or add overwrite=true.")


def _hdf5_target(out: str) -> tuple[Path, Callable[..., None]]:
    path = user_path(out)
    require(path.suffix in (".hdf5", ".h5"), f"out={out} must end in .hdf5. For a Minari dataset, add format=minari.")
    return path, d4rl.write


def _minari_target(out: str) -> tuple[Path, Callable[..., None]]:
    """A Minari id goes under Minari's root, where `minari.load_dataset` finds it. Any other `out` is a folder."""
    path = minari_folder() / out if is_minari_id(out) else user_path(out).resolve()
    name = re.sub(r"[^\w-]", "_", path.name)
    require(
        not path.exists() or (minari.data_folder(path) and [item.name for item in path.iterdir()] == ["data"]),
        f"{path} exists, and is not just a Minari dataset. Choose another name.",
    )
    dataset_id = next(candidate for candidate in (out, name, f"{name}-v0") if is_minari_id(candidate))
    return path, partial(minari.write, dataset_id=dataset_id)
