"""Q-Transformer's samples."""

from collections.abc import Iterator
from typing import cast

import numpy as np
import torch
from torch import Tensor

from voltrl.algorithms.qtransformer.module import QTransformer, QTransformerBase
from voltrl.core.tree import map_tree
from voltrl.data import OfflineDataModule, Window
from voltrl.functional.returns import returns_to_go

_CHUNK = 4096


class QTransformerDataModule(OfflineDataModule):
    """One window `[B, T]` for every step of the dataset: its history, the step itself, and what the target looks at.

    The window's size and the discount are the model's, so the two cannot disagree.
    """

    @property
    def model(self) -> QTransformerBase:
        return cast(QTransformerBase, self.trainer.lightning_module)

    def window(self) -> Window:
        return Window(before=self.model.history - 1, after=self.model.lookahead)

    def extras(self) -> dict[str, np.ndarray]:
        """For Q-learning: `return_to_go`, and `tail_discount`, which is γ^(steps left) if the episode was cut short."""
        if not isinstance(self.model, QTransformer):
            return {}
        episodes, discount = self.episodes, self.model.discount
        last = torch.from_numpy(np.logical_or(*episodes.flags()))
        returns = returns_to_go(torch.from_numpy(episodes.rewards), last, discount)
        steps_left = np.repeat(episodes.lengths, episodes.lengths) - episodes.step_counts
        tail = discount**steps_left * np.repeat(~episodes.terminated, episodes.lengths)
        return {"return_to_go": returns.float().numpy(), "tail_discount": tail.astype(np.float32)}

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if not self.model.calibrated:  # weights from another run keep the scales that they were trained with
            returns = self.extras().get("return_to_go")
            self.model.calibrate(self._states(), None if returns is None else torch.from_numpy(returns))

    def _states(self) -> Iterator[Tensor]:
        observations = map_tree(torch.from_numpy, self.spec.encode_observation(self.episodes.observations))
        for start in range(0, self.episodes.steps, _CHUNK):
            yield self.spec.features(map_tree(lambda column, at=start: column[at : at + _CHUNK], observations))
