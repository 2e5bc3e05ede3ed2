"""A `Spec` describes a task's spaces."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from voltrl.core.composite import Action, Composite
from voltrl.core.spaces import Box, Discrete, Mask, MultiDiscrete, Space, Text
from voltrl.errors import UserError, require
from voltrl.system.console import say
from voltrl.system.tree import Tree, leaves, map_tree

MASK = "action_mask"
"""The key of an observation's `Mask`."""
BESIDE_MASK = "observation"
"""The key that an observation gets when it is no dict of its own, and a mask has to join it."""
PRIVILEGED = ("critic", "privileged_state")
"""The keys under which simulators give what only a critic may see: Isaac Lab and mjlab, and MuJoCo Playground."""


@dataclass(frozen=True)
class Task:
    """One task of a set, with its own spaces."""

    name: str
    spec: Spec


@dataclass(frozen=True)
class Spec:
    """The spaces that a model is built for.

    Attributes:
        observation: A space, or a nested dict of spaces. A tuple's parts have the keys "0", "1" and so on.
        tasks: The tasks of a task set, in id order. The spaces are then the widest task's, zero-padded on the right.
        episode_length: The time limit, in actions.
        terminates: Whether an episode can end before the time limit.
        statistics: What the environment's wrappers have learned in training, such as a normaliser's mean. An online
            DataModule keeps those of the model's spec up to date, and `envs/state/statistics.py` describes them.
        privileged_keys: The keys of the observation that are for a critic alone, if it has them.
    """

    observation: Space | dict[str, Any]
    action: Action
    tasks: tuple[Task, ...] = ()
    episode_length: int | None = field(default=None, compare=False)
    terminates: bool = field(default=False, compare=False)
    statistics: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    privileged_keys: tuple[str, ...] = field(default=PRIVILEGED, compare=False, repr=False)

    @classmethod
    def of_tasks(cls, tasks: tuple[Task, ...]) -> Spec:
        specs = [task.spec for task in tasks]
        features, actions = max(s.feature_size for s in specs), max(s.action.size for s in specs)
        lengths = [spec.episode_length or 0 for spec in specs]
        length, terminates = max(lengths) if all(lengths) else None, any(spec.terminates for spec in specs)
        return cls(Box((features,)), Box.unit(actions), tasks, length, terminates)

    @property
    def task_count(self) -> int:
        return len(self.tasks) or 1

    @cached_property
    def parts(self) -> dict[str, Space]:
        """The observation's spaces by their paths, such as `arm/joints`. A bare array has the path ""."""
        return dict(leaves(self.observation))

    @property
    def privileged(self) -> list[str]:
        """The paths of the parts that an actor does not read by default."""
        names = [name for name in self.parts if name.split("/")[0] in self.privileged_keys]
        return names if self.parts.keys() - {*names, MASK} else []

    def with_parts(self, paths: Collection[str]) -> Spec:
        """Return the spec of a network that reads only these parts of the observation."""
        return replace(self, observation=_pruned(self.observation, paths))

    @property
    def feature_size(self) -> int:
        return sum(space.feature_size for space in self.parts.values())

    @cached_property
    def has_mask(self) -> bool:
        return isinstance(self.parts.get(MASK), Mask)

    @cached_property
    def has_text(self) -> bool:
        return any(isinstance(space, Text) for space in self.parts.values())

    def features(self, observation: Tree) -> Tensor:
        """Flatten observations to floats `[..., feature_size]`. Categories become one-hot, and bytes span [0, 1].

        An `ObservationEncoder` does the same for vectors, and also has networks for images and text.
        """
        require(not self.has_text, "spec.features cannot read text. Use a voltrl.encoders.ObservationEncoder.")
        spaces: Any = self.observation
        if not isinstance(spaces, dict):
            return spaces.features(observation)
        pairs = zip(leaves(spaces), self.arrays(observation).values(), strict=True)
        return torch.cat([space.features(values) for (_, space), values in pairs if space.feature_size], -1)

    def action_mask(self, observation: Tree) -> Tensor | None:
        """Return which actions are allowed, `[..., sum(action.choices)]`, or None if the task has no masks."""
        return observation[MASK] if self.has_mask else None

    def require_continuous_actions(self, method: str) -> None:
        online = "experiment=ppo or experiment=dreamer"
        online = f"experiment=dqn, {online}" if isinstance(self.action, Discrete) else online
        require(
            not self.action.choices,
            f"{method} needs continuous actions, but this task has discrete ones ({self.action}).\n"
            f"To learn online, try {online}. To learn from a dataset, try experiment=qtransformer.",
        )

    def with_mask(self) -> Spec:
        """Return this spec with an action mask in its observation."""
        parts = self.observation if isinstance(self.observation, dict) else {BESIDE_MASK: self.observation}
        return replace(self, observation=dict(sorted({**parts, MASK: Mask(sum(self.action.choices))}.items())))

    def arrays(self, observation: Tree) -> dict[str, Tensor]:
        """Return an observation's arrays by the paths of `parts`."""
        if not isinstance(self.observation, dict):
            return {"": observation}
        return dict(leaves(map_tree(lambda _, values: values, self.observation, observation)))

    def encode_observation(self, observation: Tree) -> Tree:
        return _encode(self.observation, observation)

    def decode_observation(self, observation: Tree) -> Tree:
        return map_tree(lambda space, values: space.decode(values), self.observation, observation)

    def normalize_observation(self, observation: Tree) -> Tree:
        """Do to encoded observations, as arrays or tensors, what a normalising wrapper did in training."""
        if (moments := self.statistics.get("observation")) is None:
            return observation
        if isinstance(observation, dict):  # a mask has joined it
            return {**observation, BESIDE_MASK: self.normalize_observation(observation[BESIDE_MASK])}
        if isinstance(observation, Tensor):
            mean, scale = (observation.new_tensor(moments[key].tolist()) for key in ("mean", "scale"))
            return (observation - mean) / scale
        return ((observation - moments["mean"].numpy()) / moments["scale"].numpy()).astype(np.float32)

    def warn_of_wrappers(self) -> None:
        """Say so if a policy that runs without its environment cannot normalise observations as training did."""
        names = list(self.statistics.get("wrappers", ()))
        if names and "observation" not in self.statistics:
            say(
                f"Warning: this policy was trained behind {', '.join(names)}. If its wrappers changed the observations "
                "in a way that the policy does not repeat, give it observations from the same wrappers. "
                "voltrl.envs.freeze(env, policy.spec.statistics) gives them their state from training."
            )

    def set_statistics(self, statistics: dict[str, Any]) -> None:
        """Replace them in place, so that every policy that has this spec sees the new ones."""
        self.statistics.clear()
        self.statistics.update(statistics)

    def blank_observations(self, count: int) -> Tree:
        return map_tree(lambda space: np.zeros((count, *space.shape), space.dtype), self.observation)

    def blank_actions(self, count: int) -> np.ndarray:
        if isinstance(self.action, Discrete):
            return np.zeros(count, np.int64)
        return np.zeros((count, self.action.continuous + len(self.action.choices)), np.float32)

    def random_actions(self, count: int, mask: Tensor | None = None) -> Tensor:
        """Draw uniformly from the actions that `mask` allows."""
        choices = self.action.choices
        if mask is None:
            chosen = [torch.randint(options, (count,)) for options in choices]
        else:
            chosen = [part.argmax(-1) for part in (torch.rand(mask.shape) + mask.cpu()).split(list(choices), -1)]
        if isinstance(self.action, Discrete):
            return chosen[0]
        return torch.column_stack([torch.rand(count, self.action.continuous) * 2 - 1, *chosen])

    def to_dict(self) -> dict[str, Any]:
        """Return the spec as primitives, for checkpoints and datasets."""
        return {
            "observation": _dump(self.observation),
            "action": _dump(self.action),
            "tasks": [{"name": task.name, "spec": task.spec.to_dict()} for task in self.tasks],
            "episode_length": self.episode_length,
            "terminates": self.terminates,
            **({"statistics": dict(self.statistics)} if self.statistics else {}),
            **({"privileged_keys": list(self.privileged_keys)} if self.privileged else {}),
        }

    @classmethod
    def from_dict(cls, saved: dict[str, Any], file: object = "The file") -> Spec:
        try:
            tasks = tuple(Task(task["name"], cls.from_dict(task["spec"], file)) for task in saved.get("tasks", ()))
            facts: dict[str, Any] = {key: saved[key] for key in ("episode_length", "terminates") if key in saved}
            facts["statistics"] = {**saved.get("statistics", {})}
            facts["privileged_keys"] = tuple(saved.get("privileged_keys", ()))
            return cls(_load(saved["observation"]), _load(saved["action"]), tasks, **facts)
        except (KeyError, TypeError, AttributeError, ValueError):
            raise UserError(f"{file} is damaged: it has no usable spec.") from None

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {space}".strip() for name, space in leaves(self.observation))
        return f"observations {parts} and actions {self.action}" + (
            f", for {len(self.tasks)} tasks" if self.tasks else ""
        )


def _pruned(space: Any, paths: Collection[str], prefix: str = "") -> Any:
    if not isinstance(space, dict):
        return space
    kept = [key for key in space if any(f"{path}/".startswith(f"{prefix}{key}/") for path in paths)]
    return {key: _pruned(space[key], paths, f"{prefix}{key}/") for key in kept}


def _encode(space: Any, values: Any) -> Tree:
    if not isinstance(space, dict):
        return space.encode(values)
    if isinstance(values, tuple | list):
        values = {str(number): part for number, part in enumerate(values)}
    return {key: _encode(part, values[key]) for key, part in space.items()}


def _dump(space: Any) -> dict[str, Any]:
    if isinstance(space, dict):
        return {"type": "Dict", "spaces": {key: _dump(part) for key, part in space.items()}}
    if isinstance(space, tuple):
        return {"type": "Tuple", "spaces": [_dump(part) for part in space]}
    if isinstance(space, Composite):
        return {"type": "Composite", "parts": _dump(space.parts)}
    return {"type": type(space).__name__, **{key: value for key, value in asdict(space).items() if value is not None}}


def _load(saved: Mapping[str, Any]) -> Any:
    match saved["type"]:
        case "Dict":
            return {key: _load(part) for key, part in saved["spaces"].items()}
        case "Tuple":
            return tuple(map(_load, saved["spaces"]))
        case "Composite":
            return Composite(_load(saved["parts"]))
        case "Discrete":
            return Discrete(saved["size"], saved["start"])
        case "MultiDiscrete":
            return MultiDiscrete(tuple(saved["shape"]), tuple(saved["choices"]), tuple(saved["starts"]))
        case "Text":
            return Text(saved["length"])
        case "Mask":
            return Mask(saved["size"])
    low, high = saved.get("limits", (None, None))
    reading = None if low is None else (tuple(low), tuple(high)), saved.get("read_as"), saved.get("channels_last")
    return Box(tuple(saved["shape"]), saved["dtype"], tuple(saved["low"]), tuple(saved["high"]), *reading)
