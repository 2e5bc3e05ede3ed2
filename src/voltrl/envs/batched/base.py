"""The batched simulators share this base class, which checks their results and follows their episodes."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from voltrl.core import EnvConfig
from voltrl.core.record import on_host, to_device
from voltrl.core.spec import MASK
from voltrl.envs.checks import Checks
from voltrl.envs.infos import BatchInfo, success_in
from voltrl.envs.masks import Masks, joined
from voltrl.envs.protocol import BatchedEnv, Chosen, Outcome
from voltrl.envs.rendering import resized
from voltrl.envs.spaces import within_bounds
from voltrl.errors import require
from voltrl.system.tree import Tree, leaves, map_tree


class NativeBatch(BatchedEnv):
    """A subclass keeps the observations of all copies in `_latest`, and ends each step with `_outcome`."""

    def _use_spaces(self, observations: Any, actions: Any, *, has_mask_method: bool, has_info_mask: bool) -> None:
        """Settle the spec from Gymnasium's spaces of one copy."""
        self._masks = Masks(self.config, observations, actions, has_method=has_mask_method)
        self._masks.look_in(lambda: has_info_mask)
        self._checks = Checks(self.config.id, self._masks.other_observations, within_bounds(actions, self.config))
        self.spec = self._checks.spec if self._masks.source is None else self._checks.spec.with_mask()
        self._infos, blank = BatchInfo(len(self), self.device), self.spec.blank_observations(len(self))
        if self.spec.has_mask:
            blank[MASK][:] = True
        self._latest = map_tree(self._send, blank)

    def episode_infos(self, indices: np.ndarray) -> dict[str, Tensor]:
        return self._infos.summary(indices)

    def _send(self, array: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(array), self.device)

    def _stepping(self, mask: Chosen | None) -> np.ndarray:
        chosen = self._chosen(mask)
        require(not (chosen > self.is_running).any(), f"An episode of {self.config.id} has ended. Reset it first.")
        return chosen

    def _count_reset(self, chosen: np.ndarray) -> None:
        super()._count_reset(chosen)
        self._infos.clear(chosen)

    def _check_taken(self, actions: Tensor, valid: np.ndarray) -> None:
        if self._masks.source is not None:
            self._masks.check_taken(on_host(self._latest[MASK]).numpy()[valid], on_host(actions).numpy()[valid])

    def _with_masks(self, observation: Tree, flags: np.ndarray, is_given: np.ndarray, steps: Any, is_over: Any) -> Tree:
        return joined(observation, self._send(self._masks.checked(flags, is_given, steps, is_over)))

    def _outcome(
        self, observation: Tree, reward: Tensor, flags: list[np.ndarray], numbers: dict[str, Tensor], **others: Any
    ) -> Outcome:
        """`flags` are `valid`, `terminated` and `truncated`, and `numbers` the columns of the info."""
        valid, terminated, truncated = flags
        if not valid.all():
            terminated, truncated, kept = terminated & valid, truncated & valid, self._send(valid)
            reward, numbers = (
                reward.where(kept, 0),
                {name: each.where(kept, math.nan) for name, each in numbers.items()},
            )
        if numbers:
            self._infos.add(numbers)
        counted = self._count_step(valid, terminated, truncated)
        return Outcome(observation, reward, *counted, success=success_in(numbers), **others)

    def _episodes_state(self) -> dict[str, Any]:
        """A replay is checked by the latest observations."""
        self._checks.settle()
        counts = {"is_running": torch.tensor(self.is_running), "lengths": torch.tensor(self.step_count)}
        return {**counts, "observation": map_tree(Tensor.cpu, self._latest), "infos": self._infos.state_dict()}

    def _load_episodes(self, state: dict[str, Any]) -> None:
        """Go on with each saved episode whose latest observation the replay has reached again."""
        self.is_running, self.step_count = state["is_running"].numpy(), state["lengths"].numpy()
        self._infos.load_state_dict(state["infos"])
        if self.is_running.any():
            for _, same in leaves(map_tree(lambda now, was: now.cpu() == was, self._latest, state["observation"])):
                self.is_running = self.is_running & same.reshape(len(self), -1).all(1).numpy()

    def _picture(self, index: int, size: int) -> np.ndarray | None:
        """Return the newest frame of the first image that the copy observes."""
        for (_, space), (_, images) in zip(leaves(self.spec.observation), leaves(self._latest), strict=True):
            if space.image_shape:
                image = space.pixels(images[index].cpu())
                image = (255 * image).round().clamp(0, 255).byte() if image.is_floating_point() else image
                frame = image[-3:] if len(image) % 3 == 0 else image[-1:].expand(3, -1, -1)
                return resized(frame.permute(1, 2, 0).numpy(), size)
        return None


def refuse_settings(config: EnvConfig, reason: str, **neutral: Any) -> None:
    """Refuse each of these `env` settings, unless it is null or has the value given here."""
    for key, value in neutral.items():
        require(getattr(config, key) in (None, value), f"{config.id} {reason} Set env.{key}=null.")
