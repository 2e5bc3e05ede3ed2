"""Turning a policy's play into a dataset."""

import itertools
import math
from pathlib import Path

import numpy as np

from voltrl.core.console import task_bar
from voltrl.core.policy import Policy
from voltrl.core.seeding import episode_seed, seed_generators
from voltrl.core.spec import EnvConfig, Spec
from voltrl.core.tree import Tree, map_tree
from voltrl.data.episodes import Episodes
from voltrl.data.formats import d4rl
from voltrl.envs.rollout import Tick, play
from voltrl.envs.vector import VectorEnv
from voltrl.errors import require_positive

_MAX_ENVS = 10


def record_dataset(
    path: Path, policy: Policy, env: EnvConfig, *, steps: int, seed: int, explore: bool, origin: str
) -> Episodes:
    """Write exactly `steps` steps of whole episodes, the last of which may be cut short. `origin` names the policy."""
    require_positive(steps=steps)
    seed_generators(seed, "recording")
    waves: list[Tree] = []
    remaining = steps
    with VectorEnv(env, min(_MAX_ENVS, math.ceil(steps / 1000))) as envs, task_bar() as bar:
        task = bar.add_task(path.name, total=steps)
        while remaining > 0:
            seeds = [episode_seed(seed, "recording", len(waves), index) for index in range(len(envs))]
            ticks = list(itertools.islice(play(policy, envs, seeds, explore=explore), remaining))
            waves.append(_by_episode(ticks, remaining))
            remaining -= len(waves[-1]["action"])
            bar.update(task, completed=steps - remaining)
    episodes = _to_episodes(_join(waves), policy.spec)
    d4rl.write(path, episodes, {"env": env.to_dict(), "policy": origin, "explore": explore, "seed": seed})
    return episodes


def _join(parts: list[Tree]) -> Tree:
    return map_tree(lambda *arrays: np.concatenate(arrays), *parts)


def _by_episode(ticks: list[Tick], limit: int) -> Tree:
    """The first `limit` steps of episodes that ran side by side, one episode after another."""
    steps = _join([{"before": t.observation, "action": t.action, **t.outcome._asdict()} for t in ticks])
    order = np.argsort(np.concatenate([tick.episodes for tick in ticks]), kind="stable")[:limit]
    return map_tree(lambda column: column[order], steps)


def _to_episodes(steps: Tree, spec: Spec) -> Episodes:
    ends = steps["terminated"] | steps["truncated"]
    ends[-1] = True
    last_steps = np.flatnonzero(ends)
    return Episodes(
        observations=spec.decode_observation(steps["before"]),
        actions=spec.action.decode(steps["action"]),
        rewards=steps["reward"].astype(np.float32),
        lengths=np.diff(last_steps, prepend=-1),
        terminated=steps["terminated"][last_steps],
        final_observations=spec.decode_observation(map_tree(lambda column: column[last_steps], steps["observation"])),
        spec=spec,
    )
