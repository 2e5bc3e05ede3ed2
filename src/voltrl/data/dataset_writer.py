"""This file writes a policy's episodes as a dataset. Its memory does not grow with the number of steps."""

import itertools
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from voltrl.core.composite import Composite
from voltrl.core.env_config import EnvConfig
from voltrl.core.policy import Policy
from voltrl.core.seeding import episode_seed, seed_generators
from voltrl.core.spec import Spec
from voltrl.data.buffers.replay import row_bytes
from voltrl.data.collector import Collector, Transition
from voltrl.datasets.formats import d4rl
from voltrl.datasets.texts import STRINGS
from voltrl.envs import BatchedEnv, make_envs
from voltrl.errors import require
from voltrl.limits import DatasetSteps
from voltrl.system.arguments import convert
from voltrl.system.console import task_bar
from voltrl.system.files import write_error
from voltrl.system.memory import require_disk
from voltrl.system.tree import Tree, leaves, map_tree

_MAX_ENVS = 10
_CHUNK_BYTES = 1 << 22
_WRITTEN = ("observation", "action", "next_observation", "reward", "terminated", "truncated")

_Played = Iterator[tuple[np.ndarray, Transition]]


def record_dataset(
    path: Path,
    policy: Policy | Sequence[Policy],
    env: EnvConfig,
    *,
    steps: int,
    seed: int,
    explore: bool,
    origin: str,
    write: Callable[[Path, Iterator[Tree], int, Spec, dict[str, Any]], None] = d4rl.write,
    key: str = "steps",
) -> tuple[int, float]:
    """Write exactly `steps` steps of whole episodes, the last of which may be cut short.

    Return the number of episodes and their mean return. `origin` describes the policy, and `key` is the name of the
    `steps` setting in error messages. A task set divides the steps evenly among its tasks, and each task may have its
    own single-task policy.
    """
    steps = convert(key, steps, DatasetSteps)
    seed_generators(seed, "recording")
    episodes, total_reward = 0, 0.0

    def chunks() -> Iterator[Tree]:
        nonlocal episodes, total_reward
        for chunk in _play_steps(policy, envs, steps, seed, explore, path.parent):
            episodes += int((chunk["terminals"] | chunk["timeouts"]).sum())
            total_reward += chunk["rewards"].sum(dtype=np.float64)
            bar.advance(progress, len(chunk["rewards"]))
            yield chunk

    count = min(_MAX_ENVS, math.ceil(steps / 1000))
    with make_envs(env, count, can_resume=False, seed=seed) as envs, task_bar() as bar:
        progress, spec = bar.add_task(path.name, total=steps), envs.spec
        require(steps >= spec.task_count, f"{key}={steps} is less than one for each of the {spec.task_count} tasks.")
        size = steps * row_bytes(spec) * (2 if write is d4rl.write else 1)  # that layout has each observation twice
        require_disk(size, path.absolute().parent, f"{key}={steps}", "Lower it, or write to a larger disk.")
        facts = {"env": envs.config.to_dict(), "policy": origin, "explore": explore, "seed": seed}
        write(path, chunks(), steps, spec, facts)
    return episodes, total_reward / episodes


def _play_steps(
    policy: Policy | Sequence[Policy], envs: BatchedEnv, steps: int, seed: int, explore: bool, folder: Path
) -> Iterator[Tree]:
    """Yield chunks of consecutive steps, one episode at a time, in D4RL's layout and the environment's units."""
    count, waves = envs.spec.task_count, itertools.count()
    width = min(len(envs), math.ceil(steps / count / 1000))
    for task in range(count):
        actor = policy if isinstance(policy, Policy) else _ForOneTask(envs.spec, policy[task])
        remaining = (steps + task) // count
        while remaining > 0:
            wave = next(waves)
            seeds = [episode_seed(seed, "recording", wave, index) for index in range(width)]
            played = Collector(actor, envs, explore=explore).play(seeds, [task] * width, max_length=remaining)
            for chunk in _by_episode(_apart_from_writing(played), width, remaining, folder):
                remaining -= len(chunk["action"])
                chunk["truncated"][-1] |= remaining == 0
                yield _as_dataset(chunk, envs.spec, task)


class _ForOneTask(Policy):
    """Adapts a single-task policy to the padded spaces of a task set."""

    def __init__(self, spec: Spec, policy: Policy) -> None:
        super().__init__(spec)
        self.policy = policy

    def initial_state(self, count: int) -> TensorDict:
        return self.policy.initial_state(count)

    def forward(self, step: TensorDict, state: TensorDict, *, explore: bool) -> tuple[TensorDict, TensorDict]:
        own = step.exclude("task").set("observation", step["observation"][:, : self.policy.spec.feature_size])
        output, state = self.policy(own, state, explore=explore)
        padding = self.spec.action.size - self.policy.spec.action.size
        return output.set("action", torch.nn.functional.pad(output["action"], (0, padding))), state


def _apart_from_writing(played: _Played) -> _Played:
    """Steps are played while the file is written. Keep a simulator's `OSError` from being reported as a full disk."""
    try:
        yield from played
    except OSError as error:
        raise RuntimeError("The environment or the policy failed while the dataset was recorded.") from error


def _by_episode(played: _Played, width: int, limit: int, folder: Path) -> Iterator[Tree]:
    """Reorder the steps of parallel episodes so that one episode follows another, and yield the first `limit`.

    Each episode waits for its turn in a file of its own, as it may be of any length.
    """
    try:
        with ExitStack() as files:
            spools = [files.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in range(width)]
            lengths, layout = np.zeros(width, np.int64), None
            for episodes, step in played:
                require(
                    step.usable.all(),
                    "The simulator gives no final observation at a time limit, and a dataset needs it.\nLet it give "
                    'info["final_obs"]. Or set env.final_obs=previous to store the observation before in its place.',
                )
                steps = {name: getattr(step, name) for name in _WRITTEN}
                columns = dict(leaves(steps))
                layout = layout or np.dtype([(name, array.dtype, array.shape[1:]) for name, array in columns.items()])
                records = np.empty(len(episodes), layout)
                for name, array in columns.items():
                    records[name] = array
                is_wanted = lengths.cumsum()[episodes] < limit  # the earlier episodes may fill the limit alone
                lengths[episodes] += 1
                for episode, record in zip(episodes[is_wanted], records[is_wanted], strict=True):
                    spools[episode].write(record.tobytes())
            assert layout is not None
            rows, names = max(1, _CHUNK_BYTES // layout.itemsize), iter(columns)
            paths = map_tree(lambda _: next(names), steps)
            for spool in spools:
                spool.seek(0)
                while limit and len(records := np.frombuffer(spool.read(min(rows, limit) * layout.itemsize), layout)):
                    limit -= len(records)
                    yield map_tree(lambda name, records=records: records[name].copy(), paths)
    except OSError as error:
        raise write_error(folder, error) from None


def _as_dataset(steps: Tree, spec: Spec, task: int) -> Tree:
    arrays = {
        "observations": _observations(steps["observation"], spec),
        "next_observations": _observations(steps["next_observation"], spec),
        "actions": _actions(steps["action"], spec),
        "rewards": steps["reward"].astype(np.float32),
        "terminals": steps["terminated"],
        "timeouts": steps["truncated"] & ~steps["terminated"],
    }
    if spec.tasks:
        arrays["actions"][:, spec.tasks[task].spec.action.size :] = 0  # a policy may put anything in the padding
        arrays["tasks"] = np.full(len(steps["action"]), task)
    return arrays


def _observations(encoded: Tree, spec: Spec) -> Tree:
    return map_tree(lambda a: a.astype(STRINGS) if a.dtype.kind == "U" else a, spec.decode_observation(encoded))


def _actions(encoded: np.ndarray, spec: Spec) -> np.ndarray:
    space = spec.action
    if not isinstance(space, Composite):
        return space.decode(encoded)
    return space.flatten(space.decode(encoded)).astype(np.float32 if space.continuous else np.int64)
