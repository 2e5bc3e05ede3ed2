"""The batched simulators share this base class, which checks their results and follows their episodes."""

from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from voltrl.core import EnvConfig
from voltrl.envs.checks import Checks
from voltrl.envs.infos import BatchInfo, columns_of, success_in
from voltrl.envs.masks import Masks
from voltrl.envs.protocol import BatchedEnv, Outcome
from voltrl.envs.rendering import resized
from voltrl.errors import require
from voltrl.system.tree import Tree, leaves, map_tree


class NativeBatch(BatchedEnv):
    """A subclass calls `_begin` for each reset and `_record` for each step, with the rows of the copies concerned."""

    def __init__(
        self, config: EnvConfig, count: int, spaces: tuple[Any, Any], *, can_resume: bool, has_mask_method: bool = False
    ) -> None:
        """`spaces` are Gymnasium's observation and action space of one copy."""
        self.config, self.can_resume, self._masks = (
            config,
            can_resume,
            Masks(config, *spaces, has_method=has_mask_method),
        )
        self._checks = Checks(config.id, self._masks.other_observations, spaces[1])
        self.spec = self._checks.spec if self._masks.source is None else self._checks.spec.with_mask()
        self._running, self._lengths = np.zeros(count, bool), np.zeros(count, np.int64)
        self._infos = BatchInfo(count)

    def __len__(self) -> int:
        return len(self._running)

    def episode_infos(self, indices: Sequence[int]) -> list[dict[str, float]]:
        return [self._infos.summary(index) for index in indices]

    def use_info_masks(self) -> None:
        self._masks.source, self.spec = "info", self.spec.with_mask()

    def _require_running(self, indices: np.ndarray) -> None:
        require(self._running[indices].all(), f"An episode of {self.config.id} has ended. Reset it before a step.")

    def _begin(self, indices: np.ndarray) -> None:
        self._running[indices], self._lengths[indices] = True, 0
        self._infos.clear(indices)

    def _record(
        self, indices: np.ndarray, observation: Tree, results: Sequence[np.ndarray], numbers: dict[str, np.ndarray]
    ) -> Outcome:
        """`results` are the rewards and the two flags, and `numbers` the columns of the info."""
        self._running[indices] = ~(results[1] | results[2])
        self._lengths[indices] += 1
        self._infos.add(indices, numbers)
        success = success_in(numbers)
        return Outcome(observation, *map(torch.from_numpy, [*results, *([] if success is None else [success])]))

    def _episodes_state(self, observation: Tree) -> dict[str, Any]:
        """`observation` has each copy's latest one, by which a replay is checked."""
        on_host = map_tree(Tensor.cpu, observation)
        episodes = [
            {"observation": map_tree(itemgetter([index]), on_host)} if is_running else {}
            for index, is_running in enumerate(self._running)
        ]
        return {"episodes": episodes, "lengths": torch.tensor(self._lengths), "infos": self._infos.state_dict()}

    def _load_episodes(self, state: dict[str, Any], observation: Tree) -> Tensor:
        """Go on with each saved episode whose latest observation the replay has reached again."""
        self._lengths[:], on_host = state["lengths"].numpy(), map_tree(Tensor.cpu, observation)
        self._infos.load_state_dict(state["infos"])
        for index, episode in enumerate(state["episodes"]):
            now = map_tree(itemgetter([index]), on_host)
            self._running[index] = "observation" in episode and all(
                same for _, same in leaves(map_tree(torch.equal, now, episode["observation"]))
            )
        return torch.tensor(self._running)

    def _picture(self, observation: Tree, index: int, size: int) -> np.ndarray:
        """Return the newest frame of the first image that the copy observes."""
        for (_, space), (_, images) in zip(leaves(self.spec.observation), leaves(observation), strict=True):
            if space.image_shape:
                image = space.pixels(images[index].cpu())
                image = (255 * image).round().clamp(0, 255).byte() if image.is_floating_point() else image
                frame = image[-3:] if len(image) % 3 == 0 else image[-1:].expand(3, -1, -1)
                return resized(frame.permute(1, 2, 0).numpy(), size)
        return super().draw(index, size)


def numbers_in(info: Mapping[str, Any], count: int) -> dict[str, np.ndarray]:
    return dict(columns_of(info, count)) if info else {}


def refuse_settings(config: EnvConfig, reason: str, **neutral: Any) -> None:
    """Refuse each of these `env` settings, unless it is null or has the value given here."""
    for key, value in neutral.items():
        require(getattr(config, key) in (None, value), f"{config.id} {reason} Set env.{key}=null.")
