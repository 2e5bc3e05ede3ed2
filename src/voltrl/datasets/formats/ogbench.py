"""OGBench's files hold states and no rewards. Its package labels them for the task that they are read for.

`terminals` marks an episode's last row, which is only a final observation. A solved step does not bootstrap, and the
episode goes on after it.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from voltrl.datasets.formats.source import BLOCK_BYTES, Block, Column, Source
from voltrl.datasets.settings import Reading
from voltrl.errors import require

_KEYS = {"observations", "actions", "terminals", "qpos", "qvel"}
_NAME = re.compile(r"([\w-]+)-(play|noisy|navigate|stitch|explore)-(singletask(?:-task\d+)?)-(v0|local)")
_NO_TASK = (
    "An OGBench file has rewards only for a task. Name one, as in env.id=ogbench/cube-single-singletask-task2-v0. "
    "With data.strict=false, all rewards are 0."
)


class Name(NamedTuple):
    """The parts of a name such as `cube-single-play-singletask-task2-v0`."""

    domain: str
    kind: str
    task: str
    version: str

    @classmethod
    def of(cls, dataset: object) -> "Name | None":
        found = _NAME.fullmatch(dataset) if isinstance(dataset, str) else None
        return cls(*found.groups()) if found else None

    @property
    def env_id(self) -> str:
        return f"ogbench/{self.domain}-{self.task}-v0"


def env_id_for(dataset: str, env_id: str | None) -> str | None:
    """Return the environment that a dataset is read for: the one in its name, if it has one."""
    if (name := Name.of(dataset)) is None:
        return env_id
    require(
        env_id == name.env_id or not str(env_id).startswith("ogbench/"),
        f"{dataset} has the rewards of {name.env_id}, and not of {env_id}. Set env.id=auto, or change data.dataset.",
    )
    return name.env_id


def validation_file(file: Path) -> Path:
    return file.with_name(f"{file.stem}-val.npz")


def recognizes(arrays: Any) -> bool:
    return isinstance(arrays, Mapping) and arrays.keys() - {"button_states"} == _KEYS


def read(arrays: Mapping[str, Any], file: object, reading: Reading) -> Source:
    columns = {key: Column(arrays[key], key, file).require_array() for key in arrays if key != "qvel"}
    for column in columns.values():
        column.require_rows(columns["actions"].rows, "actions")
    is_final = columns.pop("terminals").flags()
    stops = np.flatnonzero(is_final) + 1
    require(
        is_final[-1:].any() and np.diff(stops, prepend=0).min() > 1,
        f"{file} has OGBench's arrays, but terminals does not mark a final observation after each episode's steps.",
    )
    prefix, _, task = (reading.env_id or "").partition("/")
    task = task if prefix == "ogbench" else ""

    def blocks() -> Iterator[Block]:
        with ExitStack() as stack:
            env = stack.enter_context(_task_for(task, columns["observations"], file)) if task else None
            at_once = max(1, BLOCK_BYTES // columns["observations"].row_bytes)
            ends = stops[np.diff(stops // at_once, append=np.inf) > 0].tolist()
            for start, stop in zip([0, *ends], ends, strict=False):
                yield _block(
                    {key: column.read(start, stop) for key, column in columns.items()}, is_final[start:stop], env
                )

    return Source(
        "ogbench",
        len(is_final) - len(stops),
        columns["observations"].empty,
        columns["actions"].empty,
        blocks,
        normalized_actions=True,
        has_terminals=True,
        choices=task,
        notes=(f"The rewards are those of ogbench/{task}, whose solved steps do not bootstrap.",) if task else (),
        questions=() if task else (_NO_TASK,),
    )


def _task_for(task: str, observations: Column, file: object) -> Any:
    from voltrl.envs.suites.ogbench import OGBenchEnv

    env, shape = OGBenchEnv(task), observations.empty.shape[1:]
    require(
        env.observation_space.shape == shape,
        f"{file} has observations of shape {shape}, and ogbench/{task} has {env.observation_space.shape}.\n"
        "Set env.id to a task of the file's own environment.",
    )
    return env


def _block(rows: dict[str, np.ndarray], is_final: np.ndarray, env: Any) -> Block:
    steps = {key: values[~is_final] for key, values in rows.items()}
    last_steps = np.flatnonzero(is_final[1:][~is_final[:-1]])
    rewards, is_solved = env.label(steps) if env else np.zeros((2, len(steps["actions"])), bool)
    return Block(
        steps["observations"],
        steps["actions"],
        rewards,
        last_steps=last_steps,
        terminated=is_solved[last_steps],
        final_observations=rows["observations"][is_final],
        terminals=is_solved,
    )
