"""What policies that never look at the observation score: a random one, and the best constant action."""

import hashlib
import itertools
import json
import math
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from voltrl.core import EnvConfig, Policy, Spec
from voltrl.core.policy import RandomPolicy
from voltrl.core.spaces import Discrete
from voltrl.datasets.folders import cache_folder
from voltrl.envs import make_envs
from voltrl.envs.factory import is_in_envpool
from voltrl.envs.gym import resolve
from voltrl.envs.suites.defaults import suite_of
from voltrl.envs.task_sets import task_names, tasks_of
from voltrl.errors import UserError
from voltrl.evaluation.playing import evaluate
from voltrl.evaluation.result import splits_of, summarize, versions
from voltrl.limits import parse_json
from voltrl.system.console import say
from voltrl.system.files import write_file

FORMAT_VERSION = 2
SECONDS = 60

_MOST_CHOICES, _MOST_COMBINATIONS, _FINALISTS, _SIDE_BY_SIDE = 32, 16, 3, 10
_SIMULATORS = ("voltrl", "gymnasium", "gymnasium_robotics", "ale_py", "minigrid", "ogbench")
_KEPT = ("return_mean", "return_std", "score", "success", "episodes")


class ConstantPolicy(RandomPolicy):
    """A blind policy that always takes `action`, a row in our units. For a masked choice it takes the first allowed."""

    def __init__(self, spec: Spec, action: Sequence[float]) -> None:
        super().__init__(spec)
        self.action = torch.tensor(action, dtype=torch.float32)

    def forward(self, step: TensorDict, state: TensorDict, *, explore: bool) -> tuple[TensorDict, TensorDict]:
        space, action = self.spec.action, self.action.repeat(len(step), 1)
        if (mask := self.spec.action_mask(step["observation"])) is not None:
            for column, allowed in enumerate(mask.split(list(space.choices), -1), space.continuous):
                is_allowed = allowed[:, int(self.action[column])].bool()
                action[:, column] = action[:, column].where(is_allowed, allowed.int().argmax(-1))
        return TensorDict({"action": action[:, 0].long() if isinstance(space, Discrete) else action}, step.shape), state


def constant_actions(spec: Spec) -> list[tuple[float, ...]]:
    """The actions to try: each choice, and the ends and the middle of each range. Of many, a fixed sample."""
    space = spec.action
    levels = [0.0, -1.0, 1.0] if space.continuous > 1 else [0.0, -1.0, 1.0, -0.5, 0.5]
    options: list[Sequence[float]] = [*[levels] * space.continuous, *map(range, space.choices)]
    most = _MOST_CHOICES if isinstance(space, Discrete) else _MOST_COMBINATIONS
    if math.prod(map(len, options)) <= most:
        return list(itertools.product(*options))
    rows = dict.fromkeys(tuple(values[level % len(values)] for values in options) for level in range(3))
    generator = np.random.default_rng(0)
    while len(rows) < most:
        rows[tuple(values[int(generator.integers(len(values)))] for values in options)] = None
    return list(rows)


def measure_baselines(
    env: EnvConfig, episodes: int, max_length: int | None = None, before_step: Callable[[], None] | None = None
) -> dict[str, Any]:
    """Return `random` and `constant`, each from `episodes` episodes. A task set has a constant action for each task."""
    if tasks := tasks_of(env):
        each = [measure_baselines(task, episodes, max_length, before_step) for task in tasks]
        means = {
            name: {"return_mean": float(np.mean([task[name]["return_mean"] for task in each])), "episodes": episodes}
            for name in ("random", "constant")
        }
        return means | {"tasks": dict(zip(task_names(tasks), each, strict=True))}
    with make_envs(env, min(episodes, _SIDE_BY_SIDE), can_resume=False) as envs, torch.random.fork_rng(devices=[]):
        spec = envs.spec

        def play(policy: Policy, count: int, seed: int) -> dict[str, Any]:
            summary = summarize(
                evaluate(policy, envs, count, seed, max_length=max_length, before_step=before_step), env
            )
            return {key: summary[key] for key in _KEPT if key in summary}

        def best(actions: list[tuple[float, ...]], count: int, seed: int) -> list[tuple[float, ...]]:
            return sorted(actions, key=lambda action: -play(ConstantPolicy(spec, action), count, seed)["return_mean"])

        # The winner is measured on episodes that it was not chosen on, so that its luck does not count.
        finalists = best(constant_actions(spec), 1 + math.ceil(episodes / 10), seed=1)[:_FINALISTS]
        winner = best(finalists, math.ceil(episodes / 3), seed=2)[0]
        return {
            "random": play(RandomPolicy(spec), episodes, seed=0),
            "constant": play(ConstantPolicy(spec, winner), episodes, seed=0) | {"action": _as_given(spec, winner)},
        }


def is_known_simulator(env: EnvConfig) -> bool:
    """Whether all of the environment's code is from simulators that we know. Any other code may move real hardware."""
    import gymnasium

    if tasks := tasks_of(env):
        return all(map(is_known_simulator, tasks))
    names = [wrapper["entry_point"] for wrapper in env.wrappers or ()]
    if not (suite_of(env) or is_in_envpool(env)):
        if not isinstance(found := resolve(env), gymnasium.envs.registration.EnvSpec):
            return False
        names += [found.entry_point or found.vector_entry_point, *(w.entry_point for w in found.additional_wrappers)]
    modules = [name if isinstance(name, str) else getattr(name, "__module__", "") for name in names]
    return all(re.split("[.:]", module)[0] in _SIMULATORS for module in modules)


def baselines_for(
    env: EnvConfig, episodes: int, max_length: int | None, seconds: float | None
) -> dict[str, Any] | None:
    """Return the baselines of a run that trains in `env`. In Procgen they are those of the unseen levels."""
    return baselines_in(splits_of(env)[0], episodes, max_length, seconds)


def baselines_in(env: EnvConfig, episodes: int, max_length: int | None, seconds: float | None) -> dict[str, Any] | None:
    """Measure a task's baselines, or take them from the cache. If they cannot be had, say why and return None.

    The actions include full force, so without `seconds` they are sent only to a simulator that we know.
    """
    if seconds is None and not is_known_simulator(env):
        say(
            f"No baselines are measured, as they use full force and {env.id} may be real hardware. If it is a "
            f"simulator, give baseline_seconds={SECONDS} to `voltrl train` or `voltrl eval`."
        )
        return None
    env, seconds = _without_rendering(env), seconds or SECONDS
    deadline = time.monotonic() + seconds

    def check() -> None:
        if time.monotonic() > deadline:
            raise _TooSlowError

    try:
        path = _cache_file(env, episodes, max_length)
        known = _read(path)
        if not known or (known["baselines"] is None and known["seconds"] < seconds):
            say(f"Playing random and constant actions in {env.id}, once for this task. baseline_seconds=0 skips this.")
            known = {"format": FORMAT_VERSION, "env": env.id, "seconds": seconds, "baselines": None}
            with suppress(_TooSlowError):
                known["baselines"] = measure_baselines(env, episodes, max_length, check)
            with suppress(UserError):  # a cache that cannot be written only costs time
                write_file(path, json.dumps(known).encode())
    except Exception as error:  # a simulator may fail on actions that no policy of ours took, and the result stands
        say(f"Warning: the baselines could not be measured. {type(error).__name__}: {error}")
        return None
    if known["baselines"] is None:
        fix = "To get them, run `voltrl eval` with a larger baseline_seconds."
        say(f"Warning: the baselines are left out, as they take more than {known['seconds']:g} seconds. {fix}")
    return known["baselines"]


class _TooSlowError(Exception):
    pass


def _as_given(spec: Spec, action: tuple[float, ...]) -> Any:
    """The action in the environment's units. One with several parts is a flat list, in their order."""
    space = spec.action
    if isinstance(space, Discrete):
        return int(action[0]) + space.start
    decoded = space.decode(np.array([action], np.float32))
    return (space.flatten(decoded) if hasattr(space, "flatten") else decoded).ravel().tolist()


def _without_rendering(env: EnvConfig) -> EnvConfig:
    """These policies do not look, so they need no rendered images. A wrapper may."""
    return replace(env, obs=None, image_size=None, frame_stack=None) if env.has_pixels and not env.wrappers else env


def _cache_file(env: EnvConfig, episodes: int, max_length: int | None) -> Path:
    """Its name changes with the task's settings, the simulators' versions, and the code that the settings name."""
    members = tasks_of(env) or [env]
    names = [name for task in members for name in (task.id, task.entry_point or "")]
    names += [wrapper["entry_point"] for task in members for wrapper in task.wrappers or ()]
    packages = {name.partition(":")[0].partition(".")[0] for name in names if ":" in name}
    packages |= {"voltrl.envs.tasks"} if any(name.startswith("voltrl/") for name in names) else set()
    code = [
        (str(file), file.stat().st_size, file.stat().st_mtime_ns) for each in sorted(packages) for file in _files(each)
    ]
    facts = [FORMAT_VERSION, [task.to_dict() for task in members], episodes, max_length, versions(), code]
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True, default=repr).encode()).hexdigest()
    return cache_folder() / "baselines" / f"{digest[:24]}.json"


def _files(package: str) -> list[Path]:
    if (found := find_spec(package)) is None:
        return []
    folders = found.submodule_search_locations or ()
    return sorted(file for folder in folders for file in Path(folder).rglob("*.py")) or [Path(found.origin or "")]


def _read(path: Path) -> dict[str, Any]:
    """A missing or damaged file is as good as none."""
    with suppress(OSError, ValueError, KeyError, TypeError, UserError):
        known = parse_json(path.read_bytes(), path.name)
        return {"seconds": float(known["seconds"]), "baselines": known["baselines"]}
    return {}
