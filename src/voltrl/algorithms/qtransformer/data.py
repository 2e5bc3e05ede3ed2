"""Q-Transformer's samples."""

import math
from collections.abc import Iterator
from typing import cast

import numpy as np
import torch
from torch import Tensor

from voltrl.algorithms.qtransformer.module import QTransformer, QTransformerBase
from voltrl.core.console import say
from voltrl.core.tree import map_tree
from voltrl.data import OfflineDataModule, Window
from voltrl.functional.returns import returns_to_go

_CHUNK = 4096


class QTransformerDataModule(OfflineDataModule):
    """One window `[B, T]` for every step of the dataset: its history, the step itself, and what the target looks at.

    The window's size and the discount are the model's, so the two cannot disagree. For Q-learning, each step also has
    its `return_to_go` and `tail_discount`.
    """

    @property
    def model(self) -> QTransformerBase:
        return cast(QTransformerBase, self.trainer.lightning_module)

    def window(self) -> Window:
        return Window(before=self.model.history - 1, after=self.model.lookahead)

    def bootstraps(self) -> bool:
        return isinstance(self.model, QTransformer)

    def extras(self) -> dict[str, np.ndarray]:
        if not isinstance(self.model, QTransformer):
            return {}
        returns, tail = self._returns(self.model.discount)
        return {"return_to_go": returns.float().numpy(), "tail_discount": tail.float().numpy()}

    def setup(self, stage: str) -> None:
        super().setup(stage)
        model = self.model
        fresh = not model.calibrated  # weights from another run keep the scales that they were trained with
        if fresh:
            model.calibrate(self._states())
        if isinstance(model, QTransformer):
            values = self._values(model.discount)
            if fresh:
                model.value_scale.fit(values)
            outside = ((model.value_scale.returns(values) - 0.5).abs() > 0.51).float().mean()
            if outside > 0:
                say(f"Warning: {outside:.1%} of the data's returns lie outside the range of these weights.")

    def _returns(self, discount: float) -> tuple[Tensor, Tensor]:
        """Each step's return G, and the weight of what follows: γ^(steps left) if the episode was cut short, or 0."""
        episodes = self.episodes
        last = torch.from_numpy(np.logical_or(*episodes.flags()))
        steps_left = np.repeat(episodes.lengths, episodes.lengths) - episodes.step_counts
        tail = discount**steps_left * np.repeat(~episodes.terminated, episodes.lengths)
        return returns_to_go(torch.from_numpy(episodes.rewards), last, discount), torch.from_numpy(tail)

    def _values(self, discount: float) -> Tensor:
        """The values that Q must be able to reach.

        Bootstrapping through a time limit leads beyond the logged returns. G / (1 − tail) is the value if the rest of
        the episode went on repeating, and counts where that rest is at least one horizon long, or the whole episode.
        """
        returns, tail = self._returns(discount)
        long_enough = (tail <= 1 / math.e) | torch.from_numpy(self.episodes.step_counts == 0)
        return torch.cat([returns, (returns / (1 - tail))[long_enough & (tail > 0) & (tail < 1)]]).float()

    def _states(self) -> Iterator[Tensor]:
        observations = map_tree(torch.from_numpy, self.spec.encode_observation(self.episodes.observations))
        for start in range(0, self.episodes.steps, _CHUNK):
            yield self.spec.features(map_tree(lambda column, at=start: column[at : at + _CHUNK], observations))
