"""This file finds an environment's action masks, and joins them to its observations."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from voltrl.core.env_config import EnvConfig
from voltrl.core.spec import BESIDE_MASK, MASK
from voltrl.envs.actions import Actions
from voltrl.envs.mask_values import OR_IGNORE, MaskValues
from voltrl.envs.state.layers import layers_of
from voltrl.errors import require
from voltrl.system.console import say_once
from voltrl.system.tree import Tree


class Masks:
    """Says where the masks of one task come from. `observations` and `actions` are its Gymnasium spaces.

    Attributes:
        source: None if there are no masks, or if they are ignored. The spaces cannot show a mask in the info, so
            `make_envs` looks for that one.
        other_observations: The Gymnasium space of all but the mask.
    """

    def __init__(self, config: EnvConfig, observations: Any, actions: Any, *, has_method: bool) -> None:
        self._name, self._is_watching, self._has_warned = config.id, config.action_masks is None, False
        ours = Actions(config.id, actions)
        self._action, self.values, self.other_observations = ours.space, MaskValues(config.id, ours), observations
        self.warn: Callable[[str], None] = say_once
        self.source: Literal["observation", "method", "info"] | None = None
        if config.action_masks is False or not (has_method or has_mask_key(observations)):
            return
        if not self.values.choices:
            self._note_unused()
        elif has_mask_key(observations):
            self.source, self.other_observations = "observation", without_mask_key(observations)
            require(
                len(self.other_observations),
                f"{config.id} observes only its {MASK}, which is not an input of the networks.\n"
                f"Add a copy of it under another key, {OR_IGNORE}",
            )
        else:
            self.source = "method"

    def given(self, observation: Any, info: Mapping[str, Any], method: Callable[[], Any] | None) -> Any:
        """Return the mask as the environment gives it, or None if it gives none."""
        if self.source == "method":
            return None if method is None else method()
        holder = observation if self.source == "observation" else info
        return holder.get(MASK) if isinstance(holder, Mapping) else None

    def watch(self, infos: Sequence[Mapping[str, Any]]) -> None:
        """Refuse if one of these infos has a mask, although the task is taken to have none."""
        for info in infos:
            if MASK in info and self._is_watching and self.source is None:
                self._note_unused()

    def still_allow(self, method: Callable[[], Any] | None, action: Any, observation: Any, info: Any) -> bool:
        """Whether an action, in the environment's units, may be taken again after the step that gave these results."""
        mask = self.given(observation, info, method)
        return mask is not None and self.values.allows(self.values.row(mask)[None], self._action.encode(action))

    def check_taken(self, flags: np.ndarray, actions: np.ndarray) -> None:
        if not (self._has_warned or self.values.allows(flags, actions)):
            self._has_warned = True
            self.warn(
                f"Warning: the policy took an action that the mask of {self._name} forbids. A policy of your own gets "
                "the allowed actions from spec.action_mask(observation)."
            )

    def _note_unused(self) -> None:
        if self._is_watching:
            require(
                not self.values.choices,
                f'{self._name} gives info["{MASK}"], but did not after its first reset.\n'
                "Give one after every reset too, or set env.action_masks=false.",
            )
            self._is_watching = False
            self.warn(f"{self._name} has no discrete action, so its action mask does not limit the policy.")


def joined(observation: Tree, flags: Any) -> dict[str, Any]:
    """Return the observations with their masks, as `Spec.with_mask` lays them out."""
    parts = observation if isinstance(observation, dict) else {BESIDE_MASK: observation}
    return dict(sorted({**parts, MASK: flags}.items()))


def mask_method(env: Any) -> Callable[[], Any] | None:
    """Return the `action_masks` method of the outermost layer that has one."""
    methods = (getattr(layer, "action_masks", None) for layer in layers_of(env))
    return next((method for method in methods if callable(method)), None)


def has_mask_key(observations: Any) -> bool:
    return isinstance(parts := getattr(observations, "spaces", None), dict) and MASK in parts


def without_mask_key(observations: Any) -> Any:
    from gymnasium.spaces import Dict

    return Dict({key: part for key, part in observations.items() if key != MASK})
