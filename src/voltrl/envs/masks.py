"""This file finds an environment's action masks, checks them, and joins them to its observations."""

from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any, Literal

import numpy as np
from torch import Tensor

from voltrl.core.composite import Composite, mask_rows, named_parts
from voltrl.core.env_config import EnvConfig
from voltrl.core.record import on_host
from voltrl.core.spec import BESIDE_MASK, MASK
from voltrl.envs.arrays import describe
from voltrl.envs.spaces import action_space
from voltrl.envs.state.layers import layers_of
from voltrl.errors import UserError, require
from voltrl.system.console import say_once
from voltrl.system.tree import Tree, leaves, map_tree

OR_IGNORE = "or set env.action_masks=false to ignore the masks."


class Masks:
    """Reads the masks of one task as rows of flags. `observations` and `actions` are its Gymnasium spaces.

    Attributes:
        source: None if there are no masks, or if they are ignored. The spaces cannot show a mask in the info, so
            `look_in` decides on that one.
        other_observations: The Gymnasium space of all but the mask.
    """

    def __init__(self, config: EnvConfig, observations: Any, actions: Any, *, has_method: bool) -> None:
        self._name, self._setting, self._action = config.id, config.action_masks, action_space(actions, config.id)
        self._parts = self._action.parts if isinstance(self._action, Composite) else self._action
        self._choices, self._has_one_order = self._action.choices, _has_one_order(self._parts, actions)
        self.size, self._firsts = sum(self._choices), np.cumsum([0, *self._choices[:-1]])
        self._is_watching, self._has_warned, self.other_observations = self._setting is None, False, observations
        self.warn: Callable[[str], None] = say_once
        self.source: Literal["observation", "method", "info"] | None = None
        if self._setting is False or not (has_method or has_mask_key(observations)):
            return
        if not self._choices:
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

    def look_in(self, has_info_mask: Callable[[], bool]) -> None:
        """Settle the `source`. The function says whether a reset's info has a mask, and is called only if needed."""
        if self.source is None and self._setting is not False and self._choices and has_info_mask():
            self.source = "info"
        cause = "gives no action mask" if self._choices else "has no discrete action to mask"
        require(
            self.source or not self._setting,
            f"env.action_masks=true, but {self._name} {cause}. A mask is the {MASK} key of the observation or of the "
            "info, also after a reset, or comes from an action_masks() method.\nGive one of those, or set "
            "env.action_masks=null.",
        )

    def given(self, observation: Any, info: Mapping[str, Any], method: Callable[[], Any] | None) -> Any:
        """Return the mask as the environment gives it, or None if it gives none."""
        if self.source == "method":
            return None if method is None else method()
        holder = observation if self.source == "observation" else info
        return holder.get(MASK) if isinstance(holder, Mapping) else None

    def parse(self, given: Any, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the flags `[count, size]` and which copies gave any, from a batch's mask or a list of the copies'."""
        if isinstance(given := _plain(given), dict) and any(isinstance(part, list) for _, part in leaves(given)):
            given = [map_tree(itemgetter(row), given) for row in range(count)]
        if isinstance(given, list):
            flags = np.concatenate([self._flags(each, 1) for each in given])
            return flags, np.array([each is not None for each in given])
        return self._flags(given, count), np.full(count, given is not None)

    def checked(self, flags: np.ndarray, is_given: np.ndarray, steps: Any, is_over: Any) -> np.ndarray:
        """Where an episode `is_over`, a mask may be missing or leave a choice no option. It then allows all."""
        has_option = np.logical_or.reduceat(flags, self._firsts, 1) & is_given[:, None]
        if has_option.all():
            return flags
        for row, choice in np.argwhere(~has_option & ~np.asarray(is_over)[:, None]):
            require(
                is_given[row],
                f"{self._name} gave no action mask at step {steps[row]} of an episode.\n"
                f"Give one after every reset and every step, {OR_IGNORE}",
            )
            which = "no action" if len(self._choices) == 1 else f"no option of choice {choice}"
            raise UserError(
                f"The action mask of {self._name} allows {which} at step {steps[row]} of an episode that goes on.\n"
                "End the episode there, or always allow one option, such as waiting."
            )
        return flags | ~has_option.repeat(self._choices, 1)

    def first_allowed(self, flags: np.ndarray) -> np.ndarray:
        """Return the first allowed option of each choice, `[count, choices]`."""
        return np.stack([part.argmax(1) for part in np.split(flags, self._firsts[1:], 1)], 1)

    def watch(self, infos: Sequence[Mapping[str, Any]]) -> None:
        """Refuse if one of these infos has a mask, although the task is taken to have none."""
        for info in infos:
            if MASK in info and self._is_watching and self.source is None:
                self._note_unused()

    def still_allow(self, method: Callable[[], Any] | None, action: Any, observation: Any, info: Any) -> bool:
        """Whether an action, in the environment's units, may be taken again after the step that gave these results."""
        mask = self.given(observation, info, method)
        return mask is not None and self._allows(self._flags(mask, 1), self._action.encode(action))

    def check_taken(self, flags: np.ndarray, actions: np.ndarray) -> None:
        if not (self._has_warned or self._allows(flags, actions)):
            self._has_warned = True
            self.warn(
                f"Warning: the policy took an action that the mask of {self._name} forbids. A policy of your own gets "
                "the allowed actions from spec.action_mask(observation)."
            )

    def _allows(self, flags: np.ndarray, actions: np.ndarray) -> bool:
        width = self._action.continuous + len(self._choices)
        chosen = actions.reshape(len(flags), width)[:, self._action.continuous :].astype(np.int64)
        return bool(flags[np.arange(len(flags))[:, None], chosen + self._firsts].all())

    def _flags(self, mask: Any, count: int) -> np.ndarray:
        try:
            require(
                self._has_one_order or mask is None or isinstance(mask, Mapping | tuple),
                "The keys of its actions are not in alphabetical order, so it must be a dict with a mask for each key.",
            )
            return mask_rows(self._parts, _plain(mask), count)
        except UserError as error:
            message = f"{self._name} gave {describe(mask)} as its action mask. {error}\nCorrect it, {OR_IGNORE}"
            raise UserError(message) from None

    def _note_unused(self) -> None:
        if self._is_watching:
            require(
                not self._choices,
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


def _plain(mask: Any) -> Any:
    """Move tensors to the host, and drop the `_NAME` entries by which a vector environment says who has a `NAME`."""
    if isinstance(mask, Mapping):
        return {key: _plain(part) for key, part in mask.items() if not str(key).startswith("_")}
    if isinstance(mask, tuple):
        return tuple(map(_plain, mask))
    if isinstance(mask, np.ndarray) and mask.dtype == object:
        return mask.tolist()
    return on_host(mask).numpy() if isinstance(mask, Tensor) else mask


def _has_one_order(parts: Any, declared: Any) -> bool:
    """Whether the choices come in the same order in the environment's space as in ours, whose keys are sorted."""
    if isinstance(parts, tuple):
        return all(map(_has_one_order, parts, declared))
    if not isinstance(parts, dict):
        return True
    keys = [key for key in declared.spaces if any(part.choices for _, part in named_parts(parts[key]))]
    return keys == sorted(keys) and all(_has_one_order(parts[key], declared[key]) for key in keys)
