"""Turning a policy's play into a dataset."""

import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from voltrl.core.console import task_bar
from voltrl.core.policy import Policy
from voltrl.core.seeding import episode_seed, seed_generators
from voltrl.core.spec import EnvConfig, Spec
from voltrl.core.tree import Tree, map_tree
from voltrl.data.episodes import Episodes
from voltrl.data.formats import d4rl
from voltrl.envs.rollout import Tick, play
from voltrl.envs.vector import VectorEnv
from voltrl.errors import require, require_positive

_MAX_ENVS = 10


def record_dataset(
    path: Path,
    policy: Policy | Sequence[Policy],
    env: EnvConfig,
    *,
    steps: int,
    seed: int,
    explore: bool,
    origin: str,
    write: Callable[[Path, Episodes, dict[str, Any]], None] = d4rl.write,
) -> Episodes:
    """Write exactly `steps` steps of whole episodes, the last of which may be cut short. `origin` names the policy.

    A task set's tasks share the steps evenly, and may each have a single-task policy of their own.
    """
    require_positive(steps=steps)
    seed_generators(seed, "recording")
    waves: list[Tree] = []
    with VectorEnv(env, min(_MAX_ENVS, math.ceil(steps / 1000))) as envs, task_bar() as bar:
        progress, count = bar.add_task(path.name, total=steps), envs.spec.task_count
        require(steps >= count, f"steps={steps} is less than one for each of the {count} tasks.")
        for task in range(count):
            actor = policy if isinstance(policy, Policy) else _ForOneTask(envs.spec, policy[task])
            remaining = (steps + task) // count
            while remaining > 0:
                width = min(len(envs), math.ceil(steps / count / 1000))
                seeds = [episode_seed(seed, "recording", len(waves), index) for index in range(width)]
                ticks = play(actor, envs, seeds, explore=explore, tasks=[task] * width)
                waves.append(_by_episode(list(itertools.islice(ticks, remaining)), remaining, task))
                remaining -= len(waves[-1]["action"])
                bar.advance(progress, len(waves[-1]["action"]))
    episodes = _to_episodes(_join(waves), envs.spec)
    write(path, episodes, {"env": envs.config.to_dict(), "policy": origin, "explore": explore, "seed": seed})
    return episodes


class _ForOneTask(Policy):
    """A single-task policy in a task set's padded spaces."""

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


def _join(parts: list[Tree]) -> Tree:
    return map_tree(lambda *arrays: np.concatenate(arrays), *parts)


def _by_episode(ticks: list[Tick], limit: int, task: int) -> Tree:
    """The first `limit` steps of episodes that ran side by side, one episode after another."""
    steps = _join([{"before": t.observation, "action": t.action, **t.outcome._asdict()} for t in ticks])
    order = np.argsort(np.concatenate([tick.episodes for tick in ticks]), kind="stable")[:limit]
    steps = map_tree(lambda column: column[order], steps)
    steps["truncated"][-1] = True
    return {**steps, "task": np.full(len(order), task)}


def _to_episodes(steps: Tree, spec: Spec) -> Episodes:
    last_steps, actions = np.flatnonzero(steps["terminated"] | steps["truncated"]), spec.action.decode(steps["action"])
    if spec.tasks:  # a policy may put anything in the padding
        used = np.array([task.spec.action.size for task in spec.tasks])[steps["task"], None]
        actions = np.where(np.arange(spec.action.size) < used, actions, np.float32(0))
    return Episodes(
        observations=spec.decode_observation(steps["before"]),
        actions=actions,
        rewards=steps["reward"].astype(np.float32),
        lengths=np.diff(last_steps, prepend=-1),
        terminated=steps["terminated"][last_steps],
        final_observations=spec.decode_observation(map_tree(lambda column: column[last_steps], steps["observation"])),
        spec=spec,
        tasks=steps["task"][last_steps] if spec.tasks else None,
    )
