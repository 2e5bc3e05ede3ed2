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
from voltrl.data import Episodes, OfflineDataModule, Window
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
        discount = self.model.discount

        def columns(part: Episodes) -> dict[str, np.ndarray]:
            returns, tail = _returns(part, discount)
            return {"return_to_go": returns.float().numpy(), "tail_discount": tail.float().numpy()}

        return self.episodes.per_step(columns)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        model = self.model
        fresh = not model.calibrated  # weights from another run keep the scales that they were trained with
        if fresh:
            model.calibrate(self._states())
        if not isinstance(model, QTransformer):
            return
        values = (_values(part, model.discount) for part in self.episodes.parts())
        if fresh:
            model.value_scale.fit(torch.tensor([float(extreme) for part in values for extreme in part.aminmax()]))
            return
        counts = [(int(((model.value_scale.returns(part) - 0.5).abs() > 0.51).sum()), len(part)) for part in values]
        outside, total = np.sum(counts, 0)
        if outside:
            say(f"Warning: {outside / total:.1%} of the data's returns lie outside the range of these weights.")

    def _states(self) -> Iterator[Tensor]:
        for start in range(0, self.episodes.steps, _CHUNK):
            rows = self.episodes.take(("observations",), slice(start, start + _CHUNK))["observations"]
            yield self.spec.features(map_tree(torch.tensor, self.spec.encode_observation(rows)))


def _returns(episodes: Episodes, discount: float) -> tuple[Tensor, Tensor]:
    """Each step's return G, and the weight of what follows: γ^(steps left) if the episode was cut short, or 0."""
    terminated, truncated = episodes.flags()
    last = terminated | truncated
    stops = np.flatnonzero(last)
    stop = np.repeat(stops, np.diff(stops, prepend=-1))
    tail = discount ** (stop + 1 - np.arange(episodes.steps)) * truncated[stop]
    return returns_to_go(torch.tensor(episodes.rewards), torch.from_numpy(last), discount), torch.from_numpy(tail)


def _values(episodes: Episodes, discount: float) -> Tensor:
    """The values that Q must be able to reach.

    Bootstrapping through a time limit leads beyond the logged returns. G / (1 − tail) is the value if the rest of the
    episode went on repeating, and counts where that rest is at least one horizon long, or the whole episode.
    """
    returns, tail = _returns(episodes, discount)
    long_enough = (tail <= 1 / math.e) | torch.from_numpy(episodes.step_counts == 0)
    return torch.cat([returns, (returns / (1 - tail))[long_enough & (tail > 0) & (tail < 1)]]).float()
