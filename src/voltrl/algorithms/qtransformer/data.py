"""Q-Transformer's samples."""

import math
from typing import Any, cast

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from voltrl.algorithms.qtransformer.module import QTransformer, QTransformerBase
from voltrl.core import say
from voltrl.data import FOR_SINGLE_STEPS, Episodes, EpisodeSampler, MixedDataModule, OfflineDataModule, Replay, Window
from voltrl.errors import require
from voltrl.functional import returns_to_go


class QTransformerDataModule(OfflineDataModule):
    """One window `[B, T]` for every step of the dataset: its history, the step itself, and what the target looks at.

    The window's size and the discount are the model's, so the two cannot disagree. For Q-learning, each step also has
    its `return_to_go` and `tail_discount`.
    """

    refused_settings = ("data.n_step",)

    @property
    def model(self) -> QTransformerBase:
        return cast(QTransformerBase, self.trainer.lightning_module)

    def window(self) -> Window:
        return _window(self.model)

    def bootstraps(self) -> bool:
        return isinstance(self.model, QTransformer)

    def extras(self) -> dict[str, np.ndarray]:
        return _return_columns(self.episodes, self.model.discount) if isinstance(self.model, QTransformer) else {}

    def setup(self, stage: str) -> None:
        super().setup(stage)
        _calibrate(self.model, self)


class QTransformerOnlineDataModule(MixedDataModule):
    """The same windows for Q-learning, from the dataset and from new episodes. The policy also plays the warm-up."""

    refused_settings = (*FOR_SINGLE_STEPS, "data.n_step")

    random_warmup = False

    @property
    def model(self) -> QTransformer:
        return cast(QTransformer, self.trainer.lightning_module)

    def window(self) -> Window:
        return _window(self.model)

    def dataset_sampler(self, dataset: OfflineDataModule) -> EpisodeSampler:
        require(
            isinstance(self.model, QTransformer), "Cloning its own actions teaches nothing. Set model=qtransformer."
        )
        if not self.model.calibrated and self.trainer.ckpt_path is None:
            say("There is no init_from=FILE, so this starts from new weights.")
        _calibrate(self.model, dataset)
        columns = _return_columns(dataset.episodes, self.model.discount)
        return EpisodeSampler(dataset.episodes, self.spec, self.window(), columns)

    def train_dataloader(self) -> Any:
        loader = super().train_dataloader()
        self._returns = ReplayReturns(self.replay, self.model.discount)
        return loader

    def sample_replay(self, count: int) -> TensorDict:
        windows = self.replay.draw(count)
        returns, tails = map(torch.from_numpy, self._returns.at(windows[:, 1:]))
        return self.replay.read(windows).update({"return_to_go": returns, "tail_discount": tails})


def _window(model: QTransformerBase) -> Window:
    return Window(before=model.history - 1, after=model.lookahead)


def _return_columns(episodes: Episodes, discount: float) -> dict[str, np.ndarray]:
    def columns(part: Episodes) -> dict[str, np.ndarray]:
        returns, tail = _returns(part, discount)
        return {"return_to_go": returns.float().numpy(), "tail_discount": tail.float().numpy()}

    return episodes.per_step(columns)


def _calibrate(model: QTransformerBase, dataset: OfflineDataModule) -> None:
    """Fit the model's scales to the data. Weights from another run keep their scales, if those cover the data."""
    fresh = not model.calibrated
    if fresh:
        encoder = model.network.encoder
        model.calibrate(cast(Tensor, encoder.vector(arrays)) for arrays in dataset.observations(encoder.vectors))
    if not isinstance(model, QTransformer):
        return
    scale = model.value_scale
    ends = torch.stack([end for part in dataset.episodes.parts() for end in _values(part, model.discount).aminmax()])
    if fresh:
        scale.fit(ends)
    elif ((scale.returns(ends.to(scale.span.device)) - 0.5).abs() > 0.51).any():
        say("The data's returns lie outside the range of these weights, so that range is widened.")
        scale.fit(torch.cat([ends, torch.stack([scale.minimum, scale.minimum + scale.span]).cpu()]))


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


class ReplayReturns:
    """Gives the return-to-go of the step that led to each row, and the weight of the value after its episode's end.

    The weight is γ^(steps left) if the episode was truncated, and 0 if it terminated. The steps of an open episode have
    return 0 and weight 1, which says nothing about their value. All of this is derived from the rows, so none of it is
    saved.
    """

    def __init__(self, replay: Replay, discount: float) -> None:
        self._replay, self._discount, self._seen = replay, discount, replay.oldest
        self._rewards, self._returns, self._tails = np.zeros((3, replay.capacity), np.float32)

    def at(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        while (first := max(self._seen, self._replay.oldest)) < self._replay.written:
            self._seen = min(first + 65_536, self._replay.written)
            self._add(first, self._seen)
        slots = rows % self._replay.capacity
        return self._returns[slots], self._tails[slots]

    def _add(self, first: int, stop: int) -> None:
        rows, slots = self._replay.rows(first, stop), np.arange(first, stop) % self._replay.capacity
        self._rewards[slots], self._returns[slots], self._tails[slots] = rows["reward"], 0, 1
        for last in np.flatnonzero(rows["terminated"] | rows["truncated"]).tolist():
            row, total, tail = first + last, 0.0, float(not rows["terminated"][last])
            while row >= self._replay.oldest and (back := int(self._replay.backs(np.array(row)))):
                slot = row % self._replay.capacity
                total, tail = float(self._rewards[slot]) + self._discount * total, self._discount * tail
                self._returns[slot], self._tails[slot] = total, tail
                row -= back
